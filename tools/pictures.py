"""The manual's pictures. The two timelines are the cost model's, for the headline shape at 8192 tokens on 8 H100s."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bench.common.shapes import HEADLINE
from tools import plots
from tp_triton.schedule import chunks as schedule
from tp_triton.schedule import cost, profiles

_TOKENS, _PROFILE = 8192, profiles.preset("nvlink", HEADLINE.ranks)
_COLOURS = ("#8ecae6", "#ffb703", "#95d5b2", "#f4a6b7", "#cdb4db", "#e9c46a", "#a8dadc", "#d4a373")
_STEPS = {
    "mlp": {"compute": ("fc1", "fc2"), "link": ("all-reduce",)},
    "block": {"compute": ("o_proj", "norm", "fc1", "fc2", "add"), "link": ("attention's sum", "MLP's sum")},
}
_WIDTH = 9.0  # inches


def _timeline(axes: Any, layer: str, sizes: Sequence[int], end_ms: float) -> None:
    """A box for each step, in its chunk's colour, and with its name where that fits."""
    done = Counter[tuple[str, int]]()
    for stream, chunk, start, end in cost.timeline(HEADLINE.work(layer), sizes, _PROFILE):
        name, row, width = _STEPS[layer][stream][done[stream, chunk]], int(stream == "compute"), (end - start) / 1e3
        done[stream, chunk] += 1
        axes.barh(row, width, 0.8, start / 1e3, color=_COLOURS[chunk], edgecolor="white", linewidth=0.8)
        inches = 0.87 * _WIDTH * width / end_ms
        label = name if inches > 0.07 * len(name) else name.replace(" ", "\n")
        if (across := inches > 0.07 * max(map(len, label.split()))) or (inches > 0.13 and len(name) < 7):
            where = (start + end) / 2e3, row
            axes.text(*where, label, ha="center", va="center", fontsize=9, rotation=0 if across else 90)
    axes.set(xlim=(0, end_ms), yticks=(0, 1), yticklabels=("link", "compute"))
    axes.tick_params(left=False)
    axes.spines[["top", "right", "left"]].set_visible(False)


def timelines(path: Path, layer: str, title: str) -> None:
    """In one chunk, and in the schedule's chunks."""
    work, figure = HEADLINE.work(layer), plots.figure(_WIDTH, 3.7)
    cuts = (_TOKENS,), schedule.plan(work, _TOKENS, None, _PROFILE).sizes
    times = [cost.total_us(work, sizes, _PROFILE) / 1e3 for sizes in cuts]
    names = "Without overlap", f"In {len(cuts[1])} chunks of tokens, each with its own colour"
    for axes, sizes, ms, name in zip(figure.subplots(2, sharex=True), cuts, times, names):
        _timeline(axes, layer, sizes, times[0])
        axes.set_title(f"{name}: {ms:.2f} ms", loc="left", fontsize=10)
    axes.set_xlabel("milliseconds, modelled from public timings of cuBLAS and NCCL, and not measured")
    figure.suptitle(title, fontsize=11)
    plots.save(figure, path)


def sequence_parallel(path: Path) -> None:
    """What each of two ranks holds on the way through an MLP."""
    figure = plots.figure(_WIDTH, 3.3)
    axes = figure.subplots()
    # A tensor's name, the step that leads to it, and the axis of which a rank holds only its half.
    stages = (
        ("norm's output", "", "tokens"),
        ("MLP's input", "all-gather", ""),
        ("activations", "fc1", "features"),
        ("partial sum", "fc2", ""),
        ("output", "reduce-\nscatter", "tokens"),
    )
    for rank, top in enumerate((2.5, 1.0)):
        axes.text(-0.15, top - 0.5, f"rank {rank}", ha="right", va="center")
        for place, (name, step, halved) in enumerate(stages):
            left, width, height = 2 * place, 0.5 if halved == "features" else 1, 0.5 if halved == "tokens" else 1
            axes.bar(left, -1, 1, top, align="edge", fill=False, edgecolor="grey", linestyle=":")
            corner = left + rank * (1 - width), top - rank * (1 - height)
            axes.bar(corner[0], -height, width, corner[1], align="edge", color=_COLOURS[rank], edgecolor="black")
            sends = step not in ("fc1", "fc2")
            for target in ((2.0, 0.5) if sends else (top - 0.5,)) if step else ():
                arrow = dict(arrowstyle="->", color="firebrick" if sends else "black")
                axes.annotate("", (left - 0.05, target), (left - 0.95, top - 0.5), arrowprops=arrow)
            if not rank:
                axes.text(left + 0.5, top + 0.1, name, ha="center")
                axes.text(left - 0.5, top - 0.4, step, ha="center", va="bottom", fontsize=9)
    axes.set(xlim=(-0.9, 9.2), ylim=(-0.1, 2.9))
    axes.set_axis_off()
    figure.suptitle("Rows are tokens, and columns are features. A rank holds the coloured part.", fontsize=11)
    plots.save(figure, path)


def draw(folder: Path) -> None:
    timelines(folder / "overlap.svg", "mlp", "An MLP's forward pass: hidden size 8192, 8192 tokens, 8 H100s")
    timelines(folder / "block.svg", "block", "A block after the attention core: hidden size 8192, 8192 tokens, 8 H100s")
    sequence_parallel(folder / "sequence-parallel.svg")
