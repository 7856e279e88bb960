"""Writes a profiler trace of the headline block over the emulated link. Each chunk's kernels are under `chunk N`."""

import argparse
import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch

from bench import isolation
from bench.link import imaginary_mesh
from bench.race import Rig, parse_with_rig
from bench.results import Row
from bench.suites import emulated_overlap


def record(path: Path, rig: Rig) -> Iterator[Row]:
    layer, shape, tokens = rig.sizes.overlaps()[0]
    with imaginary_mesh(rig.device, shape.ranks) as mesh:
        overlap = emulated_overlap(layer, shape, tokens, mesh, rig)
        contenders = overlap.variants if rig.rehearsal else overlap.contenders  # a tiny layer is not cut by choice
        with torch.profiler.profile() as profiler:
            for name, contender in contenders.items():
                for _ in range(1 if rig.rehearsal else 3):  # after the first, the host is ahead of the card
                    with torch.profiler.record_function(name):
                        contender()
            torch.get_device_module(rig.device).synchronize()
    profiler.export_chrome_trace(str(path))
    yield {"case": f"{shape.name} {layer}", "tokens": tokens}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.trace", description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="the folder for trace.json")
    arguments, rig = parse_with_rig(parser)
    arguments.out.mkdir(parents=True, exist_ok=True)
    path = arguments.out / "trace.json"
    for _, news in isolation.run_jobs([partial(record, path, rig)], math.inf, patience=300):
        if not isinstance(news, isolation.Ended):
            print(f"Traced the {news['case']} at {news['tokens']} tokens on {rig.name}. Open {path} in Perfetto.")
        elif news.fault:
            raise SystemExit(news.fault)


if __name__ == "__main__":
    main()
