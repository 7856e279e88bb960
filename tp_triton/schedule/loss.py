"""The chunks of a head and its loss, which exist to save memory. A pure function of sizes, so all ranks agree."""

from itertools import pairwise

from tp_triton.kernels.config import cdiv
from tp_triton.schedule.chunks import TILE_ROWS, even_sizes

_LEAST_ROWS = 256  # each chunk reads the whole weight, and fewer tokens would leave its GEMMs waiting for that


def plan_loss(tokens: int, hidden: int, slices: int, chunks: int | None) -> tuple[tuple[int, ...], str]:
    """How many of a rank's `tokens` each chunk has, and why. Its logits have `slices` times as many rows.

    With as many rows as the hidden size, a chunk's logits take as much memory as the rank's weight.
    """
    if chunks is not None:
        return even_sizes(tokens, chunks, slices), f"chunks={chunks}"
    by_width, quarter = max(hidden, _LEAST_ROWS), cdiv(tokens * slices, 4)
    rows = TILE_ROWS * cdiv(max(1, min(by_width, quarter)), TILE_ROWS)
    edges = [*range(0, tokens, max(1, rows // slices)), tokens]
    limit = "a quarter of them" if quarter < by_width else f"the hidden size or {_LEAST_ROWS}"
    reason = f"logits for {rows} tokens at a time: {limit}, in whole tiles"
    return tuple(stop - start for start, stop in pairwise(edges)), reason
