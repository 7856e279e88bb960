"""What a step costs, for one token count or for an array of them.

Every rank has to get the same bits, so the arithmetic is element-wise: no BLAS, and no sum that NumPy may reorder.
"""

from collections.abc import Sequence
from functools import cache, reduce
from itertools import zip_longest
from operator import add
from typing import Any

import numpy as np

from tp_triton.kernels.tilings import modelled_tiles
from tp_triton.schedule.order import Part
from tp_triton.schedule.profiles import Numbers, Profile
from tp_triton.schedule.work import Elementwise, Gemm, Gradient, Grouped, Send, Work

GAP_US = 3.0  # between kernels on a stream: about the time of the smallest GEMMs in the public timings
# What filling and draining the card adds to a GEMM, as more outputs for each SM. One value suits all the known cards.
_RAMP_OUTPUTS = 2048
# Assumed of a grouped GEMM, which gathers its rows by pointers: its rate over a plain one's, and the rows of its tiles.
GROUPED_RATE, _GROUPED_ROWS = 0.85, 128


def gemm_us(m: Numbers, n: Numbers, k: Numbers, itemsize: int, sms: Numbers, profile: Profile) -> Numbers:
    """The arithmetic, or the memory traffic where that takes longer.

    With the whole card it is the faster of cuBLAS and our kernel. cuBLAS has so many tilings that its measured times
    show no waves. On fewer SMs it overlaps a transfer, and is our kernel, in whole waves of its best tiling.
    """
    rows, columns, row_operations = _tiles(np.broadcast(m, n, sms).ndim)
    waves = np.ceil(np.ceil(m / rows) * np.ceil(n / columns) / sms)
    # Both are on the busiest SM, for each step of K.
    alone = 2 * (m * n / sms + _RAMP_OUTPUTS)
    beside = np.maximum(alone, (waves * (np.minimum(m, rows) * row_operations)).min(0)) / min(profile.beside_rate, 1.0)
    operations = np.where(sms < profile.sms, beside, alone)
    sm_rate = profile.tflops * 1e6 / profile.sms / (1 if itemsize == 2 else 8)  # operations a microsecond
    memory_us = ((m + n) * k + m * n) * (itemsize / profile.memory_gbps / 1e3)
    us = GAP_US + np.maximum(operations * (k / sm_rate), memory_us)
    return us if us.ndim else float(us)


def grouped_us(
    step: Grouped | Gradient, tokens: Numbers, itemsize: int, sms: Numbers, profile: Profile, rate: float = GROUPED_RATE
) -> Numbers:
    """With the tokens routed evenly. Each expert that gets any has its weight read, and leaves half a tile empty."""
    grouped = step.weight if isinstance(step, Gradient) else step
    assert isinstance(grouped, Grouped)
    (n, k), (experts, top_k, _) = grouped.weight, grouped.mixture
    picks = tokens * top_k
    used = np.minimum(picks, experts)
    rows = picks + np.minimum(used * (_GROUPED_ROWS / 2), picks)
    sm_rate = rate * profile.tflops * 1e6 / profile.sms / (1 if itemsize == 2 else 8)
    weights = experts if isinstance(step, Gradient) else used
    memory_us = (picks * (n + k) + weights * (n * k)) * (itemsize / profile.memory_gbps / 1e3)
    us = GAP_US + np.maximum(2 * (rows * n / sms + _RAMP_OUTPUTS) * (k / sm_rate), memory_us)
    return us if us.ndim else float(us)


def is_grouped(step: object) -> bool:
    return isinstance(step.weight if isinstance(step, Gradient) else step, Grouped)


@cache
def _tiles(ndim: int) -> list[np.ndarray]:
    """Rows, columns, and a row's operations weighted by the tiling's rate; on an axis in front of `ndim` others."""
    tiles = [(rows, columns, 2 * columns / rate) for rows, columns, rate in modelled_tiles()]
    return [np.array(values, float).reshape(-1, *[1] * ndim) for values in zip(*tiles)]


def elementwise_us(step: Elementwise, tokens: Numbers, profile: Profile) -> Numbers:
    return GAP_US * step.kernels + tokens * (step.bytes_per_token / profile.memory_gbps / 1e3)


def sides(step: Any, tokens: int) -> tuple[int, int, float]:
    """M, N and K, of a GEMM or a gradient that is not grouped."""
    return (tokens, *step) if isinstance(step, Gemm) else (*step.weight, tokens / step.slices)


class Steps:
    """A layer's distinct steps as arrays, so that one call times all those of a sort."""

    def __init__(self, work: Work, parts: Sequence[Part]) -> None:
        steps = dict.fromkeys(step for part in parts for step in part)
        gemms = [step for step in steps if isinstance(step, Gemm | Gradient) and not is_grouped(step)]
        self._grouped: list[Any] = [step for step in steps if is_grouped(step)]
        sends = [step for step in steps if isinstance(step, Send)]
        others = [step for step in steps if isinstance(step, Elementwise)]
        none, one = (np.array([sides(step, tokens) for step in gemms], float).T[..., None].copy() for tokens in (0, 1))
        self._itemsize, self._fixed_sides, self._sides_per_token = work.itemsize, none, one - none
        self._sent = [(step.kind, float(work.message_bytes(step.kind, 1, step.width))) for step in sends]
        self._elementwise = Elementwise(*np.array(others, float).reshape(-1, 2).T[..., None])
        # Where `table` has each step's time. `None` is the zero that pads the shorter parts.
        paired = (gemms, self._grouped, sends)
        kernels = [*(step for group in paired for step in (*group, *[None] * len(group))), *others, None]
        alone = {step: row for row, step in enumerate(kernels)}
        crowded = alone | {step: alone[step] + len(group) for group in paired for step in group}
        padded = zip_longest(*parts)
        self._terms = np.array([[rows[step] for step in nth for rows in (alone, crowded)] for nth in padded])

    def table(self, tokens: np.ndarray, profile: Profile) -> np.ndarray:
        """`[2 * len(parts), len(tokens)]`: each part's time alone, and then with a transfer and a GEMM side by side."""
        shape = (self._fixed_sides + self._sides_per_token * tokens).reshape(3, -1)
        sms = np.array([profile.sms, profile.sms - profile.link_sms], float)[:, None]
        times = (
            gemm_us(shape[0], shape[1], shape[2], self._itemsize, sms, profile).reshape(-1, len(tokens)),
            *(grouped_us(step, tokens[None], self._itemsize, own, profile) for own in sms for step in self._grouped),
            *(
                profile.link_us(kind, size * tokens[None], capped)
                for capped in (False, True)
                for kind, size in self._sent
            ),
            elementwise_us(self._elementwise, tokens, profile),
            np.zeros((1, len(tokens))),
        )
        return reduce(add, np.concatenate(times).take(self._terms, 0))
