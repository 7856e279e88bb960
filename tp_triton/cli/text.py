"""How reports are laid out in a terminal."""

from collections.abc import Sequence
from typing import Any


def table(rows: Sequence[Sequence[object]], align: str) -> str:
    """`align` has `<` or `>` for each column."""
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows)]
    lines = ["  ".join(f"{cell!s:{side}{width}}" for cell, side, width in zip(row, align, widths)) for row in rows]
    return "\n".join(f"  {line}".rstrip() for line in lines)


def size(nbytes: float) -> str:
    power = max((power for power in range(5) if nbytes >= 1024**power), default=0)
    return f"{nbytes / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def overlap(rows: Sequence[dict[str, Any]]) -> str:
    """Rows of `link.race`."""
    cells = [
        (
            r["layer"],
            r["tokens"],
            f"{r['one_chunk_us']:.0f}",
            f"{r['us']:.0f}",
            f"{r['one_chunk_us'] / r['us']:.2f}x",
            r["chunks"],
        )
        for r in rows
    ]
    lines = [table([("layer", "tokens", "one chunk, us", "best, us", "gain", "chunks"), *cells], "<>>>><")]
    lines += [
        f"  {r['layer']} in chunks of {sizes} was left out: {why}" for r in rows for sizes, why in r["rejected"].items()
    ]
    return "\n".join(lines)
