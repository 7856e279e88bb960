"""Result files: what was measured, on what, and from which sources."""

import hashlib
import json
import platform
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
import triton
from tabulate import tabulate

ROOT = Path(__file__).parents[2]
Row = dict[str, Any]

# What each kind of figure depends on.
KERNELS = ("kernels/*.py",)
PIPELINE = (*KERNELS, *(f"tp_triton/{package}/*.py" for package in ("schedule", "comm", "comm/peer", "compute", "ops")))
MODULES = (*PIPELINE, "tp_triton/nn/*.py", "tp_triton/private.py", "tp_triton/sharding.py")
MODELS = (*MODULES, "tp_triton/models/*.py")
EVERYTHING = (*KERNELS, "tp_triton/**/*.py", "bench/**/*.py", "tools/*.py")


def with_section(page: Path, text: str, name: str, parts: Iterable[str]) -> str:
    """The page's `text`, with `parts` between the marks of that name."""
    begin, end = (f"<!-- {edge} {name} -->" for edge in ("begin", "end"))
    if not (found := re.search(f"{begin}.*{end}", text, re.DOTALL)):
        raise SystemExit(f"{page} lacks the marks {begin} and {end}")
    return text[: found.start()] + "\n\n".join([begin, *parts, end]) + text[found.end() :]


def source_hash(patterns: Sequence[str]) -> str:
    paths = sorted(path for pattern in patterns for path in ROOT.glob(pattern))
    return hashlib.sha256("\0".join(path.read_text("utf-8") for path in paths).encode()).hexdigest()[:16]


def new(device: str, sources: Sequence[str], dry_run: bool = False) -> dict[str, Any]:
    versions = {"python": platform.python_version(), "torch": torch.__version__, "triton": triton.__version__}
    return {
        "device": f"DRY RUN on {device}" if dry_run else device,
        "dry_run": dry_run,
        "versions": versions,
        "source_hash": source_hash(sources),
        "rows": [],
    }


def file_name(document: dict[str, Any]) -> str:
    return re.sub(r"[^a-z0-9]+", "-", document["device"].lower()).strip("-") + ".json"


def put(rows: list[Row], row: Row) -> None:
    """Adds `row`, in place of an earlier one for the same case."""
    keys = [(other["suite"], other["case"], other.get("tokens")) for other in (*rows, row)]
    place = keys.index(keys[-1])
    rows[place : place + 1] = [row]


def failed(outcome: Row) -> bool:
    """Of a step of `gpu_pass`. Running out of time is no failure, short of the step's own limit."""
    return "fault" in outcome and not outcome.get("cut_off")


def merged(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    """A later run over an earlier one. Earlier rows keep their source hash, and go if the libraries have changed."""
    if old["versions"] != new["versions"]:
        return new
    document = dict(new)
    stamp = {} if old["source_hash"] == new["source_hash"] else {"source_hash": old["source_hash"]}
    for section in ("rows", "checks"):
        document[section] = [stamp | row for row in old.get(section, [])]
        for row in new.get(section, []):
            put(document[section], row)
    return document


def load(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(path.read_bytes())
        missing = {"device", "versions", "source_hash", "rows"} - set(document)
    except (OSError, ValueError, TypeError) as error:
        raise SystemExit(f"{path} is not a result file: {error}") from error
    if missing:
        raise SystemExit(f"{path} is not a result file: it lacks {sorted(missing)}")
    return document


def save(path: Path, document: dict[str, Any]) -> None:
    """Atomically, since a run may be stopped at any moment. A row a line, so that a new run's diff can be read."""

    def text(value: Any) -> str:
        return "[\n" + ",\n".join(map(json.dumps, value)) + "\n]" if isinstance(value, list) else json.dumps(value)

    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".draft")
    draft.write_text("{" + ",\n".join(f'"{name}": {text(value)}' for name, value in document.items()) + "}\n", "utf-8")
    draft.replace(path)


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """Markdown, padded so that it also reads in a terminal."""
    head, *cells = ([" ".join(str(cell).splitlines()).replace("|", "\\|") for cell in row] for row in (header, *rows))
    return tabulate(cells, head, tablefmt="github", disable_numparse=True)
