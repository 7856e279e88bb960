"""The transport that bypasses the process group: one buffer on each rank, which all of the group's ranks can address.

`memory` makes it, `buffer` sends through it, and `opening` tests it on this machine before any layer uses it.
"""
