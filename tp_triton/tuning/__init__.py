"""The autotuner. It finds a layer's GEMMs (`shard`), checks and times their configurations (`tuner`), and on real ranks
measures the link and the schedules (`link`). `estimates` models the same layer's memory, traffic and time.
"""
