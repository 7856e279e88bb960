"""Everything between ranks: a group's `Link`, its capped NCCL communicator and its peer memory, what the ranks agree on
the host, and the pipeline that overlaps transfers with compute.
"""
