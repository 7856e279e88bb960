"""The transport that goes round the process group: one buffer on each rank, which all of the group's ranks can address.

`memory` makes it, `buffer` sends through it, and `opening` proves it on this machine before any layer uses it.
"""
