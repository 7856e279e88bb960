"""Result rows as tables, and the targets that they are held to."""

from collections.abc import Callable, Sequence
from statistics import geometric_mean
from typing import Any, NamedTuple

from bench.common import results
from bench.common.results import Row, failed
from bench.common.shapes import EXPERT_TRAINING, FULL, HEADLINE, LORA_TRAINING


def speedup(row: Row, peer: str | None = None) -> float:
    """Over that peer, or over the fastest."""
    return (row["peers_us"][peer] if peer else min(row["peers_us"].values())) / row["ours_us"]


class Target(NamedTuple):
    suite: str
    about: str
    least: float
    cases: int  # that it covers, in a whole run
    covers: Callable[[Row], bool] = lambda row: True
    combine: Callable[[list[float]], float] = geometric_mean
    peer: str | None = None


def _overlap(about: str, least: float, covers: Callable[[Row], bool], combine: Any = geometric_mean) -> Target:
    cases = [{"case": call.name, "tokens": call.tokens} for call in FULL.layer_calls()]
    return Target("overlap-emulated", f"emulated link: {about}", least, sum(map(covers, cases)), covers, combine)


def _headline(layer: str) -> Callable[[Row], bool]:
    return lambda row: (row["case"], row["tokens"]) == (f"{HEADLINE.name} {layer}", 8192)


def model_targets(suite: str) -> tuple[Target, ...]:
    """`suite` is "model" or "model-emulated"."""
    where = "real ranks: over transformers' own" if suite == "model" else "emulated link: over plain PyTorch's"
    others = (LORA_TRAINING, EXPERT_TRAINING)
    cases = sum(call.tokens == 8192 and call.step not in others for call in FULL.model_calls())

    def covers(row: Row) -> bool:
        return (row["tokens"], row.get("ranks", 8)) == (8192, 8) and not row["case"].endswith(others)

    return tuple(
        Target(suite, f"{where} TP, {how}, at 8192 tokens on 8 ranks", least, cases, covers, peer=peer)
        for how, peer, least in (("eager", "eager", 1.5), ("compiled", "compile", 1.2))
    )


_CALLS, _DECODES = (len(FULL.shapes) * len(tokens) for tokens in (FULL.tokens, FULL.decode_tokens))
_LAYERS = 2 * sum(bool(shape.heads) for shape in FULL.shapes) * len(FULL.tokens)
TARGETS = (
    Target("gemm", "our kernel in three layouts, over cuBLAS", 0.97, 3 * _CALLS),
    Target("mlp", "a rank's shard, over the fastest of eager, torch.compile and cuBLASLt", 1.05, 2 * _CALLS),
    Target("layer", "a rank's whole block, over eager PyTorch", 1.25, _LAYERS, peer="eager"),
    Target("layer", "a rank's whole block, over torch.compile", 1.05, _LAYERS, peer="compile"),
    Target("decode", "1 to 64 tokens in a CUDA graph, over cuBLAS", 1.0, _DECODES),
    Target("mlp", "the worst case, over eager PyTorch", 0.98, 2 * _CALLS, combine=min, peer="eager"),
    Target("layer", "the worst case, over eager PyTorch", 0.98, _LAYERS, combine=min, peer="eager"),
    Target("decode", "the worst case, over cuBLAS", 0.98, _DECODES, combine=min),
    _overlap("MLPs from 2048 tokens up", 1.15, lambda row: row["case"].endswith("mlp") and row["tokens"] >= 2048),
    _overlap("the headline MLP at 8192 tokens", 1.25, _headline("mlp")),
    _overlap("the headline block at 8192 tokens", 1.3, _headline("block")),
    _overlap("the worst case at any token count", 0.98, lambda row: True, min),
    *model_targets("model-emulated"),
)


def _standing(target: Target, rows: list[Row]) -> str:
    # The peer that is missing may be the fastest.
    rows = [row for row in rows if (target.peer in row["peers_us"] if target.peer else not row.get("absent"))]
    if not rows:
        return "unmeasured"
    figure = target.combine([speedup(row, target.peer) for row in rows])
    verdict = "met" if figure >= target.least else "missed"
    text = f"{figure:.3f}x: " + (verdict if len(rows) >= target.cases else f"only {len(rows)} of {target.cases} cases")
    if all("in_graph" in row for row in rows):
        text += f" ({target.combine([speedup(row['in_graph'], target.peer) for row in rows]):.3f}x in a graph)"
    text += " (untuned)" if any(row.get("after_tuning") is False for row in rows) else ""
    return text + (" (stale)" if any(row.get("stale") for row in rows) else "")


def targets(rows: Sequence[Row], which: Sequence[Target] = TARGETS) -> str:
    lines = [
        (t.suite, t.about, f"{t.least}x", _standing(t, [r for r in rows if r["suite"] == t.suite and t.covers(r)]))
        for t in which
    ]
    return results.table(("suite", "speed-up of", "target", "result"), lines)


# The columns that only some suites have: the row's key, the heading, and how to write the value.
_EXTRAS: tuple[tuple[str, str, Callable[[Any], str]], ...] = (
    ("fusion_gain", "from fusion", "{:.2f}x".format),
    ("overlap_gain", "from overlap", "{:.2f}x".format),
    ("default_nccl_speedup", "at NCCL's defaults", "{:.2f}x".format),
    ("ring_speedup", "on a ring", "{:.2f}x".format),
    ("peer_speedup", "by peer memory", "{:.2f}x".format),
    ("in_graph", "in a graph", lambda timed: f"{speedup(timed):.2f}x"),
    ("tflops", "TFLOP/s", "{:.0f}".format),
    ("bandwidth_share", "of memory bandwidth", "{:.0%}".format),
    ("compute_us", "compute alone, µs", "{:.0f}".format),
    ("link_us", "link alone, µs", "{:.0f}".format),
    ("hidden_share", "of the link hidden", "{:.0%}".format),
    ("chunks", "chunks", lambda sizes: " ".join(map(str, sizes))),
    ("options_us", "with other options, µs", lambda times: ", ".join(f"{n} {us:.0f}" for n, us in times.items())),
    ("tokens_per_s", "tokens a second", lambda rates: ", ".join(f"{name} {n:.0f}" for name, n in rates.items())),
    ("peak_bytes", "peak MiB", lambda peaks: ", ".join(f"{name} {n / 2**20:.0f}" for name, n in peaks.items())),
    ("after_tuning", "tuned", lambda tuned: "yes" if tuned else "no"),
    ("stale", "sources", lambda stale: "stale" if stale else "current"),
)


def table(suite: str, rows: Sequence[Row]) -> str:
    rows = [row for row in rows if row["suite"] == suite]
    peers = list(dict.fromkeys(name for row in rows for name in row["peers_us"]))
    extras = [extra for extra in _EXTRAS if any(extra[0] in row for row in rows)]
    header = ["case", "tokens", *(f"{name}, µs" for name in ("ours", *peers)), "speed-up", *(e[1] for e in extras)]
    lines = [
        [
            row["case"],
            row["tokens"],
            *(f"{us:.1f}" if us else "" for us in (row["ours_us"], *map(row["peers_us"].get, peers))),
            f"{speedup(row):.2f}x" if row["peers_us"] else "",
            *(write(row[key]) if key in row else "" for key, _, write in extras),
        ]
        for row in rows
    ]
    absent = {name: why for row in rows for name, why in row.get("absent", {}).items()}
    return results.table(header, lines) + "".join(f"\n\n{name} did not run: `{why}`" for name, why in absent.items())


def checks(outcomes: Sequence[Row]) -> str:
    lines = []
    for phase in dict.fromkeys(outcome["suite"] for outcome in outcomes):
        own = [outcome for outcome in outcomes if outcome["suite"] == phase]
        failures = [o["case"] + (" (optional)" if o["optional"] else "") for o in own if failed(o)]
        failures += [f"{o['case']} (on an earlier try)" for o in own if "earlier_fault" in o and not failed(o)]
        passed, cut_off, seconds = (sum(o.get(key, 0) for o in own) for key in ("passed", "cut_off", "seconds"))
        lines.append((phase, f"{passed} of {len(own)}", cut_off, round(seconds), "; ".join(failures[:5])))
    return results.table(("phase", "passed", "cut off", "seconds", "first failures"), lines)
