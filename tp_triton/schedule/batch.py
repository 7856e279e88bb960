"""`order.play` for many schedules at once: the events of every number of chunks, each with an array of sizes.

A NumPy call costs far more than its arithmetic here. So the events are sorted by the longest chain that leads to them,
and all those of one depth are played together, whatever their pass, stage or number of chunks.
"""

from collections.abc import Sequence
from functools import reduce
from itertools import accumulate, pairwise
from operator import add

import numpy as np

from tp_triton.schedule.order import Pass
from tp_triton.schedule.profiles import Profile

COUNTS = range(1, 9)  # of chunks
# Sizes are `[slots, cuts]`, with a slot for each chunk of each count. The first, a lone chunk, has all the tokens.
SLOTS = [slice(*edges) for edges in pairwise(accumulate(COUNTS, initial=0))]


class Batch:
    def __init__(self, passes: Sequence[Pass], profile: Profile) -> None:
        events, depths, lasts = [(0, 0, 0, 0)], [0], []  # numbered through, with one start for all the stages
        for which in passes:
            for count, slots in zip(COUNTS, SLOTS):
                for order in which.orders(count):
                    numbers = [0, *range(len(events), len(events) + len(order.events))]
                    for chunk, row, compute, transfer in order.events:
                        one, other = numbers[compute], numbers[transfer]
                        events.append((slots.start + chunk if chunk >= 0 else 0, row, one, other))
                        depths.append(1 + max(depths[one], depths[other]))
                    lasts.append((which, [numbers[event] for event in order.last]))
        by_depth = np.argsort(depths, kind="stable")
        places, fields = by_depth.argsort(), np.array(events)[by_depth].T.copy()
        self._slots, self._rows, awaited = fields[0], fields[1, :, None], places[fields[2:]]
        edges = pairwise(np.bincount(depths).cumsum().tolist())
        self._levels = [(slice(start, stop), awaited[:, start:stop].copy()) for start, stop in edges]
        self._passes = []
        for which in passes:
            last = np.array([ends for own, ends in lasts if own is which]).reshape(len(COUNTS), len(which.stages), -1)
            host_us = which.host_us(np.array(COUNTS)[:, None], profile)
            self._passes.append((places[last].transpose(1, 2, 0).copy(), host_us))  # [stages, besides, counts]
        self.depth, self.events = len(self._levels), len(events)

    def times_us(self, sizes: np.ndarray, table: np.ndarray) -> np.ndarray:
        """`[counts, cuts]`: the passes together, each at its best. `sizes` are columns of a `Steps.table`."""
        cells = sizes.take(self._slots, 0)
        cells += self._rows * table.shape[1]
        ends = table.take(cells, mode="clip")  # each event's cost, until its start is added
        for level, awaited in self._levels:
            both, own = ends.take(awaited, 0), ends[level]
            own += np.maximum(both[0], both[1])
        times = [np.maximum(reduce(add, ends.take(last, 0)).min(0), host_us) for last, host_us in self._passes]
        return reduce(add, times)
