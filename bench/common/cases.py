"""A benchmark's cases on one GPU, and running them as a command."""

import argparse
import sys
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path

from bench.common import isolation, results, summary
from bench.common.race import Rig, parse_with_rig
from bench.common.results import Row
from bench.common.shapes import Shape, Sizes

_SECONDS = 600  # after which a case has hung


@dataclass(frozen=True)
class Case:
    """It yields its row as soon as it has one, and again when it has added to it."""

    suite: str
    name: str
    tokens: int
    run: Callable[[Rig], Iterator[Row]]

    def __str__(self) -> str:
        return f"{self.name} at {self.tokens} tokens"

    def __call__(self, rig: Rig) -> Iterator[Row]:
        return ({"suite": self.suite, "case": self.name, "tokens": self.tokens} | row for row in self.run(rig))


def run_alone(name: str, about: str | None) -> None:
    """Runs the `cases` of `bench.<name>` in a worker, and prints their tables. One that fails costs only itself."""
    parser = argparse.ArgumentParser(prog=f"python -m bench.{name}", description=about)
    parser.add_argument("--out", type=Path, help="a folder for the result file")
    parser.add_argument("--only", default="", metavar="TEXT", help="only the cases whose name or shape holds this")
    arguments, rig = parse_with_rig(parser)
    cases: Callable[[Sizes, Shape, int], list[Case]] = import_module(f"bench.{name}").cases
    chosen = [
        case
        for shape in rig.sizes.shapes
        for tokens in rig.sizes.token_counts()
        for case in cases(rig.sizes, shape, tokens)
        if arguments.only.lower() in f"{shape.name} {case}".lower()
    ]
    if not chosen:
        parser.error(f"no case has {arguments.only!r} in its name")
    document, faults = results.new(rig.name, results.PIPELINE, rig.dry_run), []
    with closing(isolation.Worker()) as worker:
        for case in chosen:
            if fault := worker.run(partial(case, rig), _SECONDS, partial(results.put, document["rows"])).fault:
                faults.append(f"{case}: {fault}")
            print(f"{case}: {'failed' if fault else 'ok'}", file=sys.stderr)
    print(f"Measured on {document['device']}")
    for suite in dict.fromkeys(row["suite"] for row in document["rows"]):
        print(f"\n{suite}\n{summary.table(suite, document['rows'])}")
    if arguments.out:
        results.save(arguments.out / f"{name}-{results.file_name(document)}", document)
    if faults:
        raise SystemExit("\n".join(faults))
