"""Looks for the best schedule of each length, in a fixed amount of work, since a layer's call waits for it.

Sizes are counted in units, of which the tokens make at most 64, so every cost is read from a table made beforehand.
The first round tries a family of shapes, and each later one moves a few units between the chunks of the best so far.
"""

from collections.abc import Iterator
from functools import cache, lru_cache, reduce
from itertools import accumulate, permutations, product
from operator import add, mul

import numpy as np

from tp_triton.schedule.batch import COUNTS, SLOTS, Batch
from tp_triton.schedule.cost import layer_of
from tp_triton.schedule.profiles import Profile
from tp_triton.schedule.work import Gemm, Grouped, Work

TILE_ROWS = 128
_UNITS = 64
_PREPARED_TOKENS = 2**20  # a table for more is made when it is first needed

_RATIOS = (1.0, 0.85, 0.7, 0.5, 0.3, 1.2, 1.5, 2.2)  # of each chunk to the one before
# Nothing hides the last chunk's transfer, nor the first's where compute waits for it. So either end may be smaller.
_ENDS = (1.0, 0.35)
_CUTS = len(_RATIOS) * len(_ENDS) ** 2  # of each length, in a round

# For all the rounds of a search, in levels of a `Batch`. A round costs its depth, and about as much as a level for
# each 35 events and 9 levels for its own set-up. `bench.common.search_time` shows what that comes to.
_BUDGET, _EVENTS_A_LEVEL, _SET_UP = 80, 35, 9
_THOROUGH_ROUNDS = 24  # for the tuner, which has time

_STARTS = np.array([slots.start for slots in SLOTS])
_LENGTHS: np.ndarray = np.repeat(np.arange(len(COUNTS)), COUNTS)  # each slot's place in `COUNTS`
_EACH_SLOT = np.arange(len(_LENGTHS))


class Search:
    """For one kind of layer on one machine: one of its passes, or the two together."""

    def __init__(self, work: Work, profile: Profile, backward: bool, forward: bool = True) -> None:
        self._layer, self._profile = layer_of(work), profile
        passes = [
            which for which, wanted in ((self._layer.forward, forward), (self._layer.backward, backward)) if wanted
        ]
        self._batch = Batch(passes, profile)
        self.rounds = max(1, _BUDGET // (self._batch.depth + self._batch.events // _EVENTS_A_LEVEL + _SET_UP))
        numbers = [number for which in passes for number in which.cut_parts]
        parts, products = self._layer.parts, (Gemm, Grouped)
        self._gemm_rows = [2 * n + 1 for n in numbers if any(isinstance(step, products) for step in parts[n])]
        self._tables = cache(self._tabulate)
        for octave in range(_PREPARED_TOKENS.bit_length()):  # now, so that no later token count pays for one
            self._tables(_unit(1 << octave))

    def best_cuts(self, tokens: int, thorough: bool = False) -> list[tuple[float, tuple[int, ...]]]:
        """The modelled time and sizes of the best schedule of each length, from one chunk up. `tokens` is a bucket."""
        unit = _unit(tokens)
        units, (table, fitted), (edges, largest) = tokens // unit, self._tables(unit), _shapes()
        ends = np.rint(edges * units).astype(int)
        sizes = fitted.take(shaped := ends[1] - ends[0])
        sizes += largest * (units - np.add.reduceat(sizes, _STARTS)).take(_LENGTHS, 0)
        if units <= _CUTS:  # every split in two is there, and fitting them to waves would only lose some
            sizes[SLOTS[1]] = shaped[SLOTS[1]]
        times, best = self._round(sizes, table)
        for _ in range((_THOROUGH_ROUNDS if thorough else self.rounds) - 1):
            times, best = self._round(best[:, None] + _moves(), table)
        found = (best * unit).tolist()
        return [(us, tuple(found[slots])) for us, slots in zip(times.min(1).tolist(), SLOTS) if us < np.inf]

    def _round(self, sizes: np.ndarray, table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The times of `sizes`, and the best schedule of each length."""
        times = self._batch.times_us(np.maximum(sizes, 0), table)
        return times, sizes[_EACH_SLOT, times.argmin(1).take(_LENGTHS)]

    def _tabulate(self, unit: int) -> tuple[np.ndarray, np.ndarray]:
        """The costs by units; and for each size, the one nearby that leaves the least of its last waves empty."""
        sizes = np.arange(_UNITS + 1)
        table = self._layer.steps.table(sizes * float(unit), self._profile)
        table[:, 0] = np.inf  # a schedule with an empty chunk is never the best
        gemms_us = reduce(add, table[self._gemm_rows])
        unit_us = (gemms_us[1:] / sizes[1:]).min()
        moves = np.array([0, -1, 1, -2, 2])[:, None]
        nearby = np.where(4 * abs(moves) <= sizes + 2, sizes + moves, sizes).clip(1, _UNITS)
        # A tenth of a unit's time for each one moved keeps the shape where waves hardly matter.
        wasted_us = gemms_us[nearby] - (nearby - abs(moves) / 10) * unit_us
        return table, nearby[wasted_us.argmin(0), sizes]


search_for = lru_cache(maxsize=256)(Search)


def _unit(tokens: int) -> int:
    """It divides every bucket of that octave."""
    return max(TILE_ROWS, (1 << (tokens - 1).bit_length()) // _UNITS)


@cache
def _shapes() -> tuple[np.ndarray, np.ndarray]:
    """The fractions at which each chunk starts and ends, `[2, slots, cuts]`; and 1 for a schedule's largest."""
    edges, largest = [], []
    for count in COUNTS:
        shapes = list(_weights(count))
        ends = np.array([[0.0, *accumulate(weights)] for weights in shapes]).T
        edges.append(np.stack([ends[:-1], ends[1:]]) / ends[-1])
        largest.append(np.arange(count)[:, None] == np.argmax(shapes, 1))
    return np.concatenate(edges, 1), np.concatenate(largest).astype(int)


def _weights(count: int) -> Iterator[list[float]]:
    if count == 2:  # there is only one edge, so it can be tried all the way along
        yield from ([cut + 0.5, _CUTS - cut - 0.5] for cut in range(_CUTS))
        return
    for ratio, head, tail in product(_RATIOS, _ENDS, _ENDS):
        weights = list(accumulate([ratio] * count, mul))  # not `**`, whose last bit depends on the C library
        weights[0] *= head
        weights[-1] *= tail
        yield weights


@cache
def _moves() -> np.ndarray:
    """`[slots, cuts]`: no change, and then the smallest moves of units between two chunks, neighbours first."""
    moves: np.ndarray = np.zeros((len(_LENGTHS), _CUTS), int)
    for count, slots in zip(COUNTS[1:], SLOTS[1:]):
        options = product(range(1, _CUTS // count + 1), permutations(range(slots.start, slots.stop), 2))
        ranked = sorted((units + 1.5 * (abs(i - j) > 1), units, i, j) for units, (i, j) in options)
        for cut, (_, units, i, j) in enumerate(ranked[: _CUTS - 1], 1):
            moves[i, cut], moves[j, cut] = units, -units
    return moves
