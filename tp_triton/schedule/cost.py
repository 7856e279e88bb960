"""The cost model: a layer's forward pass as GEMMs and collectives, and their timeline for given chunk sizes."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from tp_triton.kernels.config import cdiv
from tp_triton.schedule.profiles import Profile

# Tile rows, columns and assumed rate against the largest tile; and the assumed gap between kernels on a stream.
_TILES = ((128, 256, 1.0), (128, 128, 0.85), (128, 64, 0.6))
_GAP_US = 3.0


class Phase(NamedTuple):
    """What a chunk computes between two collectives."""

    gemms: tuple[tuple[int, int], ...]  # (n, k) of each
    collective: str | None


class Work(NamedTuple):
    """A layer, in sizes that are the same on every rank."""

    layer: str  # "column", "row", "mlp" or "block"
    hidden: int
    widths: tuple[int, ...]  # the largest rank's stripe; for a block, attention's and then the MLP's
    ranks: int
    gated: bool = False
    sequence_parallel: bool = False
    itemsize: int = 2
    reduce_itemsize: int = 2

    def phases(self) -> list[Phase]:
        hidden, stripe = self.hidden, self.widths[-1]
        gather = [Phase((), "all_gather")] if self.sequence_parallel else []
        reduce = None if self.ranks == 1 else "reduce_scatter" if self.sequence_parallel else "all_reduce"
        column = [*gather, Phase(((stripe, hidden),), None)]
        row = [Phase(((hidden, self.widths[0]),), reduce)]
        mlp = [*gather, Phase(((stripe * (1 + self.gated), hidden), (hidden, stripe)), reduce)]
        return {"column": column, "row": row, "mlp": mlp, "block": row + mlp}[self.layer]

    def message_bytes(self, collective: str, tokens: int) -> int:
        return tokens * self.hidden * (self.itemsize if collective == "all_gather" else self.reduce_itemsize)


class Span(NamedTuple):
    lane: Literal["compute", "link"]
    chunk: int
    start_us: float
    end_us: float


def gemm_us(m: int, n: int, k: int, itemsize: int, sms: int, profile: Profile) -> tuple[float, float]:
    """A GEMM's time in whole waves of tiles, and its time if other work fills the last wave."""
    sm_rate = profile.tflops * 1e6 / profile.sms / (1 if itemsize == 2 else 8)  # operations a microsecond
    memory_us = (m * k + n * k + m * n) * itemsize / profile.memory_gbps / 1e3
    whole = filled = float("inf")
    for rows, columns, efficiency in _TILES:
        tiles = cdiv(m, rows) * cdiv(n, columns)
        tile_us = 2 * min(m, rows) * columns * k / (sm_rate * efficiency)
        if (time := cdiv(tiles, sms) * tile_us) < whole:
            whole, filled = time, tiles / sms * tile_us
    return _GAP_US + max(whole, memory_us), _GAP_US + max(filled, memory_us)


def timeline(work: Work, sizes: Sequence[int], profile: Profile) -> list[Span]:
    """Plays the chunks in the pipeline's order. `sizes` count the tokens of all ranks."""
    phases = work.phases()
    steps = [(chunk, phase) for chunk in range(len(sizes)) for phase in range(len(phases))]
    ready = [0.0] * len(sizes)
    compute_free = link_free = 0.0
    spans = []
    for chunk, index in sorted(steps, key=lambda step: (sum(step), step[1])):
        gemms, collective = phases[index]
        sms = profile.sms - (profile.link_sms if link_free and len(sizes) > 1 else 0)
        if gemms:
            start = max(ready[chunk], compute_free)
            times = [gemm_us(sizes[chunk], n, k, work.itemsize, sms, profile) for n, k in gemms]
            ready[chunk] = compute_free = start + sum(whole for whole, _ in times)
            if len(gemms) > 1:  # the next chunk starts in the last GEMM's last wave
                compute_free -= times[-1][0] - times[-1][1]
            spans.append(Span("compute", chunk, start, ready[chunk]))
        if collective:
            start = max(ready[chunk], link_free)
            ready[chunk] = link_free = start + profile.link_us(collective, work.message_bytes(collective, sizes[chunk]))
            spans.append(Span("link", chunk, start, link_free))
    return spans


def total_us(work: Work, sizes: Sequence[int], profile: Profile) -> float:
    """The device's time, or the host's where launching takes longer."""
    host_us = sum(
        len(gemms) * profile.launch_us + bool(collective) * profile.collective_launch_us
        for gemms, collective in work.phases()
    )
    return max(len(sizes) * host_us, *(span.end_us for span in timeline(work, sizes, profile)))
