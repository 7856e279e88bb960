"""Files new results in bench/results, and from all that is there rewrites the manual's tables and plots."""

import argparse
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import torch

from bench import host_time, layer_traffic
from bench.common import results, step_time, summary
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
_PEER_TARGETS = {512: 1.2, 2048: 1.3, 8192: 1.35}  # by tokens, for the whole layer
_SHOWN_CASES = ("gelu-", "gelu_tanh-", "gated-silu-")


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
    versions = document["versions"]
    text = f"{verb} {document['device']}, with torch {versions['torch']} and Triton {versions['triton']}."
    return text + (" **Stale:** the sources have changed since." if document.get("stale", False) else "")


def gpu(folder: Path, page: Path) -> Iterator[str]:
    documents = list(_documents(folder, results.PIPELINE))
    if not documents:
        yield "**No GPU figure exists yet.** Nothing in this project has been timed on a GPU."
    if not any("H100" in document["device"] and "checks" in document for document in documents):
        yield summary.targets([])
    on_ranks = [row for document in documents for row in document["rows"] if row["suite"] == "model"]
    yield summary.targets(on_ranks, summary.model_targets("model"))
    for document in documents:
        device, rows = document["device"], document["rows"]
        yield from (f"### {device}", _origin("Measured on", document))
        if "checks" in document:  # from `gpu_pass`, which the targets are for
            yield from (summary.targets(rows), summary.checks(document["checks"]))
        for suite in dict.fromkeys(row["suite"] for row in rows):
            title, plot = _TITLES.get(suite, suite), f"plots/{Path(results.file_name(document)).stem}-{suite}.svg"
            own = [row for row in rows if row["suite"] == suite]
            stale = " (stale)" if any(row.get("stale") for row in own) else ""
            plots.speedups(page.parent / plot, f"{title}: measured on {device}{stale}", own)
            yield from (f"#### {title}", f"![{title}]({plot})", summary.table(suite, own))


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
    shown = [row for row in rows if row["tokens"] in (512, 2048, 8192)]
    yield summary.table("modelled", sorted(shown, key=lambda row: row["case"].lower()))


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
    every, lines, names = list(product(CARDS, cases, _MODELLED_TOKENS)), [], ("free", "cautious")
    for plans, pays in product((False, True), repeat=2):
        gains = [gain(card, layer, ranks, tokens, plans, pays) for card, (layer, ranks), tokens in every]
        losses = f"{sum(each < 0.98 for each in gains)} of {len(gains)}"
        lines.append((names[plans], names[pays], f"{geometric_mean(gains):.2f}x", f"{min(gains):.2f}x", losses))
    yield results.table(("planned as", "played as", "geometric mean", "worst", "under 0.98x"), lines)


def peer(folder: Path, page: Path) -> Iterator[str]:
    nccl, (_, hidden, inner, ranks, activation, _, heads, _) = profiles.preset("nvlink", HEADLINE.ranks), HEADLINE
    sizes = Sizes(hidden, inner, heads, heads, hidden // heads, 1, 0, activation, False, True, "layer")
    shard, lines = Shard(sizes, ranks, torch.bfloat16), []
    ours = transports.in_use(nccl, "peer", transports.DEFAULT_MIB << 20, multicast=True)
    for tokens, target in _PEER_TARGETS.items():
        us = 1e3 * estimates.forward(shard, tokens, ours)["overlapped_ms"]
        gain = 1e3 * estimates.forward(shard, tokens, nccl)["serial_ms"] / us
        lines.append(("layer", tokens, us, gain, f"{target}x: {'met' if gain >= target else 'missed'}"))
        for layer in ("mlp", "block"):
            plan = schedule.plan(work := HEADLINE.work(layer), tokens, None, ours)
            us = cost.total_us(*estimates.as_run(work, plan, tokens, ours))
            lines.append((layer, tokens, us, cost.total_us(work, (tokens,), nccl) / us, ""))
    yield results.table(
        ("part", "tokens", "by peer memory, µs", "over cuBLAS, then NCCL", "target"),
        ((part, tokens, f"{us:.0f}", f"{gain:.2f}x", target) for part, tokens, us, gain, target in sorted(lines)),
    )


def _host_table(suite: str, folder: Path) -> Iterator[str]:
    for document in _documents(folder / _FOLDERS["host-time"], results.MODULES):
        yield from (_origin("Measured on", document), host_time.tables(document["rows"])[suite])


def launch(folder: Path, page: Path) -> Iterator[str]:
    return _host_table("launch-path", folder)


def transfer(folder: Path, page: Path) -> Iterator[str]:
    return _host_table("transfer-launch", folder)


def search(folder: Path, page: Path) -> Iterator[str]:
    return _host_table("schedule-search", folder)


def host(folder: Path, page: Path) -> Iterator[str]:
    return _host_table("host-time", folder)


def generating(folder: Path, page: Path) -> Iterator[str]:
    for document in _documents(folder / _FOLDERS["generate-host"], results.MODELS):
        yield from (_origin("Measured on", document), step_time.table(document["rows"]))


def traffic(folder: Path, page: Path) -> Iterator[str]:
    for document in _documents(folder / _FOLDERS["layer-traffic"], results.MODELS):
        yield from (_origin("Counted on", document), layer_traffic.totals(document["rows"]))


def compiler(folder: Path, page: Path) -> Iterator[str]:
    documents = list(_documents(folder / _FOLDERS["machine-code"], results.KERNELS))
    for document in documents:
        rows = document["rows"]
        passed = sum(not row["faults"] for row in rows)
        yield f"{_origin('Compiled for', document)} {passed} of {len(rows)} kernels pass the gates."
    kernels: dict[tuple[str, str], dict[int, Row]] = {}
    for place, document in enumerate(documents):
        for row in document["rows"]:
            if row["case"].startswith(_SHOWN_CASES) and row["case"].endswith(("inference", "training")):
                kernels.setdefault((row["kernel"], row["config"]), {}).setdefault(place, row)
    keys = ("registers", "spill_bytes", "shared_bytes", "instructions")
    lines = [
        (*kernel, *(" / ".join(str(row[key]) for row in found.values()) for key in keys))
        for kernel, found in kernels.items()
    ]
    yield results.table(("kernel", "configuration", *(key.replace("_", " ") for key in keys)), lines)


def rewrite(folder: Path, page: Path) -> None:
    text = page.read_text("utf-8")
    for section in (gpu, modelled, cards, peer, traffic, launch, transfer, search, host, generating, compiler):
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
