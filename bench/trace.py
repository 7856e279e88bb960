"""Writes a profiler trace of the headline block over the emulated link. Each chunk's kernels are under `chunk N`."""

import argparse
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

import torch

from bench.common import isolation
from bench.common.link import imaginary_mesh
from bench.common.race import Rig, parse_with_rig
from bench.common.results import Row
from bench.overlap_emulated import emulated_overlap


def record(path: Path, rig: Rig) -> Iterator[Row]:
    call = rig.sizes.layer_calls()[0]
    with imaginary_mesh(rig.device, call.shape.ranks) as mesh:
        overlap = emulated_overlap(call, mesh, rig)
        contenders = overlap.variants if rig.dry_run else overlap.contenders  # a tiny layer is not cut by choice
        with torch.profiler.profile() as profiler:
            for name, contender in contenders.items():
                for _ in range(1 if rig.dry_run else 3):  # after the first, the host is ahead of the card
                    with torch.profiler.record_function(name):
                        contender()
            torch.get_device_module(rig.device).synchronize()
    profiler.export_chrome_trace(str(path))
    yield {"case": call.name, "tokens": call.tokens}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.trace", description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="the folder for trace.json")
    arguments, rig = parse_with_rig(parser)
    arguments.out.mkdir(parents=True, exist_ok=True)
    path = arguments.out / "trace.json"

    def announce(row: Row) -> None:
        print(f"Traced the {row['case']} at {row['tokens']} tokens on {rig.name}. Open {path} in Perfetto.")

    with closing(isolation.Worker()) as worker:
        if fault := worker.run(partial(record, path, rig), 300, announce).fault:
            raise SystemExit(fault)


if __name__ == "__main__":
    main()
