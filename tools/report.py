"""Files new results in bench/results, and from all that is there rewrites the manual's tables and plots."""

import argparse
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import torch

from bench.common import results, summary
from bench.common.results import Row
from bench.common.shapes import FULL, HEADLINE
from tools import pictures, plots
from tp_triton.models.sizes import Sizes
from tp_triton.schedule import chunks as schedule
from tp_triton.schedule import cost, profiles, transports
from tp_triton.schedule.cards import CARDS
from tp_triton.tuning import estimates
from tp_triton.tuning.shard import Shard

_FOLDERS = {
    "machine-code": "compiler",
    "launch-path": "host",
    "host-time": "host",
    "layer-traffic": "traffic",
    "generate-host": "generate",
}  # the top of bench/results is for GPUs alone
_TITLES = {
    "overlap-emulated": "overlap, with an emulated link",
    "overlap": "overlap, on real ranks",
    "all-reduce": "one all-reduce over peer memory, on real ranks",
    "model-emulated": "a model, with an emulated link",
    "model": "a model, on real ranks",
    "generate": "generate(), on real ranks",
}
_MODELLED_TOKENS = (128, 512, 1024, 2048, 4096, 8192, 16384)
_SHOWN_TOKENS = (512, 2048, 8192)


def _measured(path: Path) -> dict[str, Any]:
    document = results.load(path)
    if document.get("dry_run"):
        raise SystemExit(f"{path} is from a dry run, whose figures count for nothing")
    return document


def file_results(paths: Sequence[Path], folder: Path) -> None:
    for path, document in [(path, _measured(path)) for path in paths]:  # all are read before any is filed
        if kind := next((_FOLDERS.get(row["suite"]) for row in document["rows"]), None):
            results.save(folder / kind / path.name, document)
        else:
            home = folder / results.file_name(document)
            results.save(home, results.merged(_measured(home), document) if home.exists() else document)


def _documents(folder: Path, sources: Sequence[str]) -> Iterator[dict[str, Any]]:
    current = results.source_hash(sources)
    for document in map(_measured, sorted(folder.glob("*.json"))):
        for row in (*document["rows"], *document.get("checks", ())):
            if row.get("source_hash", document["source_hash"]) != current:
                row["stale"] = document["stale"] = True
        yield document


def _origin(verb: str, document: dict[str, Any]) -> str:
    versions, device = document["versions"], document["device"].partition(" at a load average")[0]
    text = f"{verb} {device}, with torch {versions['torch']} and Triton {versions['triton']}."
    return text + (" **Stale:** the sources have changed since." if document.get("stale", False) else "")


def gpu(folder: Path, page: Path) -> Iterator[str]:
    documents = list(_documents(folder, results.PIPELINE))
    if not documents:
        yield "**No GPU figure exists yet.** Nothing in this project has been timed on a GPU."
    for document in documents:
        device, rows = document["device"], document["rows"]
        yield from (f"### {device}", _origin("Measured on", document))
        if "checks" in document:  # from `gpu_pass`
            yield summary.checks(document["checks"])
        for suite in dict.fromkeys(row["suite"] for row in rows):
            title, plot = _TITLES.get(suite, suite), f"plots/{Path(results.file_name(document)).stem}-{suite}.svg"
            own = [row for row in rows if row["suite"] == suite]
            stale = " (stale)" if any(row.get("stale") for row in own) else ""
            plots.speedups(page.parent / plot, f"{title}: measured on {device}{stale}", own)
            yield from (f"#### {title}", f"![{title}]({plot})", summary.table(suite, own))


def _by_tokens(heading: str, gains: dict[str, list[str]]) -> str:
    header = heading, *(f"{tokens} tokens" for tokens in _SHOWN_TOKENS)
    return results.table(header, ((name, *gains[name]) for name in sorted(gains, key=str.lower)))


def modelled(folder: Path, page: Path) -> Iterator[str]:
    rows: list[Row] = []
    for layer, shape, tokens in FULL._replace(overlap_tokens=_MODELLED_TOKENS).overlaps():
        work, profile = shape.work(layer), profiles.preset("nvlink", shape.ranks)
        sizes = schedule.plan(work, tokens, None, profile).sizes
        times = {"ours_us": cost.total_us(work, sizes, profile)}
        whole = {"peers_us": {"cuBLAS, then NCCL": cost.total_us(work, (tokens,), profile)}}
        name = f"{shape.name} {'block, after the attention core' if layer == 'block' else 'MLP'}"
        rows.append({"suite": "modelled", "case": name, "tokens": tokens, "chunks": sizes} | times | whole)
    title = "Modelled, not measured: the schedule over cuBLAS and then NCCL, from public timings of 8 H100s"
    plots.speedups(page.parent / "plots/modelled.svg", title, rows)
    yield "![Modelled speed-up against tokens](plots/modelled.svg)"
    gains: dict[str, list[str]] = {}
    for row in rows:
        if row["tokens"] in _SHOWN_TOKENS:
            gains.setdefault(row["case"], []).append(f"{summary.speedup(row):.2f}x")
    yield _by_tokens("layer", gains)


def cards(folder: Path, page: Path) -> Iterator[str]:
    def gain(card: str, layer: str, ranks: int, tokens: int, plans_cautiously: bool, pays: bool) -> float:
        work, free = HEADLINE._replace(ranks=ranks).work(layer), profiles.preset(CARDS[card].link, ranks, card)
        both = free, profiles.cautious(free, card, ranks)
        sizes = schedule.plan(work, tokens, None, both[plans_cautiously]).sizes
        return cost.total_us(work, (tokens,), free) / cost.total_us(work, sizes, both[pays])

    def cell(card: str, layer: str, ranks: int) -> str:
        free, cautious = (gain(card, layer, ranks, 8192, priced, priced) for priced in (False, True))
        return f"{free:.2f}x ({cautious:.2f}x)"

    cases = list(product(("mlp", "block"), (2, 4, 8)))
    yield results.table(
        ("card", *(f"{layer}, {ranks} ranks" for layer, ranks in cases)),
        ((card, *(cell(card, *case) for case in cases)) for card in CARDS),
    )
    every = list(product(CARDS, cases, _MODELLED_TOKENS))
    free, cautious, mistaken = (
        [gain(card, layer, ranks, tokens, plans, pays) for card, (layer, ranks), tokens in every]
        for plans, pays in ((False, False), (True, True), (False, True))
    )
    yield (
        f"Over these cases at {min(_MODELLED_TOKENS)} to {max(_MODELLED_TOKENS)} tokens, the geometric mean is "
        f"{geometric_mean(free):.2f}x ({geometric_mean(cautious):.2f}x). A schedule that was planned optimistically, "
        f"on a machine that follows the cautious assumptions, loses over 2% in {sum(x < 0.98 for x in mistaken)} of "
        f"{len(every)} cases, and at worst runs at {min(mistaken):.2f}x."
    )


def peer(folder: Path, page: Path) -> Iterator[str]:
    nccl, (_, hidden, inner, ranks, activation, _, heads, *_) = profiles.preset("nvlink", HEADLINE.ranks), HEADLINE
    sizes = Sizes(hidden, inner, heads, heads, hidden // heads, 1, 0, activation, False, True, "layer")
    shard, gains = Shard(sizes, ranks, torch.bfloat16), defaultdict(list)
    ours = transports.in_use(nccl, "peer", transports.DEFAULT_MIB << 20, multicast=True)
    for tokens in _SHOWN_TOKENS:
        ms = estimates.forward(shard, tokens, ours)["overlapped_ms"]
        gains["layer"].append(f"{estimates.forward(shard, tokens, nccl)['serial_ms'] / ms:.2f}x")
        for layer in ("mlp", "block"):
            plan = schedule.plan(work := HEADLINE.work(layer), tokens, None, ours)
            us = cost.total_us(*estimates.as_run(work, plan, tokens, ours))
            gains[layer].append(f"{cost.total_us(work, (tokens,), nccl) / us:.2f}x")
    yield _by_tokens("part", gains)


def _host_line(row: Row) -> tuple[str, float, str, float] | None:
    """What was timed and its microseconds, then the same of its baseline. None for a row that has no baseline."""
    if row["suite"] == "host-time":
        what = f"a tiny MLP's {row['case']}, {row['policy']} scheduling"
        return what, row["ours_us"], "PyTorch's TP", row["peers_us"]["dtensor"]
    if row["suite"] == "launch-path":
        return f"one token through our {row['case']}", row["ours_us"], "a tiny eager MLP", row["peers_us"]["eager"]
    if row["suite"] == "transfer-launch":
        return "launching a peer-memory all-reduce", row["ours_us"], "launching a GEMM", row["peers_us"]["gemm"]
    return None


def host(folder: Path, page: Path) -> Iterator[str]:
    for document in _documents(folder / _FOLDERS["host-time"], results.MODULES):
        rows = document["rows"]
        lines = [
            (what, round(ours), baseline, round(theirs), f"{ours / theirs:.2f}")
            for what, ours, baseline, theirs in filter(None, map(_host_line, rows))
        ]
        search_us = max(row["worst_us"] for row in rows if row["suite"] == "schedule-search")
        yield _origin("Measured on", document)
        yield results.table(("host time", "µs", "baseline", "its µs", "ratio"), lines)
        yield f"Choosing the chunks for a token count that has not been seen before takes at most {search_us:.0f} µs."


def generating(folder: Path, page: Path) -> Iterator[str]:
    for document in _documents(folder / _FOLDERS["generate-host"], results.MODELS):
        times = [(row, row["ours_us"], row["peers_us"]["base"]) for row in document["rows"]]
        lines = [(row["case"], ours, base, f"{ours / base:.2f}", row.get("note", "")) for row, ours, base in times]
        yield _origin("Measured on", document)
        yield results.table(("host time", "µs", "baseline, µs", "ratio", "note"), lines)


def traffic(folder: Path, page: Path) -> Iterator[str]:
    def gib(launches: list[tuple[str, int]]) -> str:
        return f"{sum(nbytes for _, nbytes in launches) / 2**30:.1f}"

    for document in _documents(folder / _FOLDERS["layer-traffic"], results.MODELS):
        passes, steps = ([row for row in document["rows"] if key in row] for key in ("dtensor", "modelled_ms"))
        mixtures, steps = [row for row in steps if "unfused" in row], [row for row in steps if "unfused" not in row]
        yield _origin("Counted on", document)
        yield results.table(
            ("Llama 3 8B, 2 ranks", "our launches", "PyTorch's", "our GiB", "PyTorch's GiB"),
            ((r["case"], len(r["ours"]), len(r["dtensor"]), gib(r["ours"]), gib(r["dtensor"])) for r in passes),
        )
        lines = []
        for row in steps:
            names = [name for name, _ in row["ours"]]
            counts = len(names), names.count("all_reduce"), gib(row["ours"])
            lines.append((row["case"], *counts, f"{row['modelled_ms']:.1f}"))
        yield results.table(("Llama 3 70B, 8 ranks", "launches", "all-reduces", "GiB", "modelled ms"), lines)
        ways = ("transformers' code", "unfused", "unfused_ms"), ("a block", "ours", "modelled_ms")
        yield results.table(
            ("mixture", "experts as", "launches", "GiB", "modelled ms"),
            (
                (f"{row['case']}, {row['ranks']} ranks", way, len(row[key]), gib(row[key]), f"{row[ms]:.1f}")
                for row in mixtures
                for way, key, ms in ways
            ),
        )


def compiler(folder: Path, page: Path) -> Iterator[str]:
    for document in _documents(folder / _FOLDERS["machine-code"], results.KERNELS):
        rows = document["rows"]
        passed = sum(not row["faults"] for row in rows)
        yield f"{_origin('Compiled for', document)} {passed} of {len(rows)} kernels pass."


def rewrite(folder: Path, page: Path) -> None:
    text = page.read_text("utf-8")
    for section in (gpu, modelled, cards, peer, traffic, host, generating, compiler):
        text = results.with_section(page, text, section.__name__, section(folder, page))
    page.write_text(text, "utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.report", description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, metavar="FILE", help="a result file of any benchmark")
    folder, page = results.ROOT / "bench/results", results.ROOT / "docs/performance.md"
    file_results(parser.parse_args().files, folder)
    rewrite(folder, page)
    pictures.draw(page.parent / "plots")
    print(f"Rewrote {page}")


if __name__ == "__main__":
    main()
