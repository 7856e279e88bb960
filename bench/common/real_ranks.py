"""Running a benchmark's cases on torchrun's ranks. Without a GPU each, it is a dry run at tiny sizes on gloo."""

import argparse
import copy
import gc
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from bench.common import results, summary
from bench.common.race import Rig
from bench.common.results import Row
from bench.common.shapes import FULL
from tp_triton.cli import ranks
from tp_triton.comm.groups import link_named, locate
from tp_triton.comm.link import Link
from tp_triton.schedule import transports
from tp_triton.tuning import processes

Case = tuple[str, str, int, Callable[[], Row]]  # the suite, the name, the tokens, and what measures it
Cases = Callable[[DeviceMesh, Rig], list[Case]]


def over_peer(mesh: DeviceMesh) -> Link | str:
    """A second link of the group, which sends through peer memory; or why there can be none. A collective."""
    with processes.environment({transports.TRANSPORT: "nccl"}):
        link, nbytes = copy.copy(link_named(locate(mesh)[0])), transports.settings()[1]
    link.replays = {}
    if not link.open_peer(nbytes):
        return str(link.peer_fault)
    assert link.buffer is not None
    link.profile = transports.in_use(link.profile, "peer", nbytes, link.buffer.peers.multicast is not None)
    return link


def _run(name: str, cases: Cases, out: Path, dry_run: bool, mesh: DeviceMesh) -> tuple[Path, dict[str, Any]]:
    rig = Rig(torch.empty(0, device=mesh.device_type).device, dry_run)
    document = results.new(f"{mesh.size()} x {rig.name}", results.PIPELINE, dry_run)
    path = out / f"{name}-{results.file_name(document)}"
    for suite, case, tokens, measured in cases(mesh, rig):
        document["rows"].append({"suite": suite, "case": case, "tokens": tokens} | measured())
        gc.collect()  # the case's closures hold its tensors in cycles
        if mesh.get_local_rank() == 0:
            results.save(path, document)
            print(f"measured {case} at {tokens} tokens", file=sys.stderr)
    return path, document


def run_on_ranks(name: str, about: str | None, cases: Cases) -> None:
    parser = argparse.ArgumentParser(prog=f"torchrun --nproc-per-node N -m bench.{name}", description=about)
    parser.add_argument("--out", type=Path, default=Path("out"), help="the folder for the result file")
    parser.add_argument("--dry-run", action="store_true", help="tiny sizes, whose figures count for nothing")
    arguments = parser.parse_args()
    count = ranks.launched_ranks() or 1
    if count not in (2, 4, 8):
        parser.error(f"start it by torchrun on 2, 4 or 8 ranks, which split {FULL.heads} heads evenly, not on {count}")
    dry_run = arguments.dry_run or not torch.cuda.is_available() or ranks.shares_gpus(count)
    if finished := ranks.run(partial(_run, name, cases, arguments.out, dry_run), count):
        path, document = finished
        rows = document["rows"]
        tables = [f"{suite}\n{summary.table(suite, rows)}" for suite in dict.fromkeys(row["suite"] for row in rows)]
        print(f"Measured on {document['device']}", *tables, f"Saved in {path}", sep="\n\n")
