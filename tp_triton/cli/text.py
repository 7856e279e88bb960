"""How reports are laid out in a terminal."""

from collections.abc import Sequence
from textwrap import indent
from typing import Any

from tabulate import tabulate


def table(rows: Sequence[Sequence[object]], align: str) -> str:
    """`align` has `<` or `>` for each column."""
    cells, sides = [map(str, row) for row in rows], [{"<": "left", ">": "right"}[side] for side in align]
    laid_out = tabulate(cells, tablefmt="plain", colalign=sides, disable_numparse=True)
    return indent(laid_out, "  ")


def size(nbytes: float) -> str:
    power = max((power for power in range(5) if nbytes >= 1024**power), default=0)
    return f"{nbytes / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def overlap(rows: Sequence[dict[str, Any]]) -> str:
    """Rows of `link.race`."""
    cells = [
        (
            r["layer"]
            + (", by peer memory" if r["transport"] == "peer" else "")
            + (", last GEMM chunked" if r["last_gemm_only"] else ""),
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
