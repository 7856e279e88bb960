"""Speed-up against tokens, as SVG files that change only when the figures do."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bench.common.results import Row
from bench.common.summary import speedup


def figure(width: float, height: float) -> Any:
    from matplotlib.figure import Figure  # only the plots need it

    return Figure(figsize=(width, height), layout="constrained")


def save(drawn: Any, path: Path) -> None:
    import matplotlib

    path.parent.mkdir(exist_ok=True)
    with matplotlib.rc_context({"svg.hashsalt": "tp-triton", "svg.fonttype": "none"}):
        drawn.savefig(path, metadata={"Date": None, "Creator": None})


def speedups(path: Path, title: str, rows: Sequence[Row]) -> None:
    """A line for each case. A GEMM's name holds its sizes, so those are points, by layout."""
    series: dict[str, list[tuple[int, float]]] = {}
    for row in rows:
        name = row["case"].split()[-1] if row["suite"] == "gemm" else row["case"]
        series.setdefault(name, []).append((row["tokens"], speedup(row)))
    axes = (drawn := figure(8, 3.8)).subplots()
    for place, (name, points) in enumerate(series.items()):
        style = "" if rows[0]["suite"] == "gemm" else "-" if place < 10 else "--"  # the colours repeat after ten
        axes.plot(*zip(*sorted(points)), "o" + style, markersize=4, label=name)
    axes.axhline(1, color="grey", linewidth=0.8)
    axes.set_xscale("log", base=2)
    counts = sorted({row["tokens"] for row in rows})
    axes.set_xticks(counts, [str(count) for count in counts])
    axes.set(xlabel="tokens", ylabel="speed-up")
    drawn.suptitle(title, fontsize="medium", parse_math=False)
    drawn.legend(loc="outside right center", fontsize="small", frameon=False)
    save(drawn, path)
