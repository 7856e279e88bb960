"""A few layers of Llama 3 8B and 70B with the head: time and peak memory of prefill, decoding, training and LoRA.

On real ranks it also times a training step of a few layers of Mixtral.
Under torchrun it runs beside transformers' own tensor parallelism, eager and compiled. Alone on a GPU, it runs as the
first of 8 ranks over the emulated link. Without a GPU for each rank it is a dry run at tiny sizes, on gloo.
"""

import argparse
import gc
import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from bench.common import model_row, results, summary
from bench.common.race import Rig
from tp_triton.cli import ranks


def run(out: Path, only: str, dry_run: bool, mesh: DeviceMesh | None) -> tuple[Path, dict[str, Any]]:
    """With no mesh, over the emulated link."""
    rig = Rig(torch.empty(0, device=mesh.device_type if mesh else "cuda").device, dry_run)
    document = results.new(f"{mesh.size()} x {rig.name}" if mesh else rig.name, results.PIPELINE, dry_run)
    path = out / f"model-{results.file_name(document)}"
    every = rig.sizes.model_calls(real=mesh is not None)
    if not (calls := [call for call in every if only.lower() in call.name.lower()]):
        raise ValueError(f"no case has {only!r} in its name: {[call.name for call in every]}")
    for call in calls:
        case = {"suite": "model" if mesh else "model-emulated", "case": call.name, "tokens": call.tokens}
        for row in model_row.rows(call, mesh, rig, real=True) if mesh else model_row.emulated(call, rig):
            results.put(document["rows"], case | ({"ranks": mesh.size()} if mesh else {}) | row)
            if not mesh or mesh.get_local_rank() == 0:
                results.save(path, document)
        gc.collect()  # the case's closures hold its models in cycles
        print(f"measured {call.name} at {call.tokens} tokens", file=sys.stderr)
    return path, document


def main() -> None:
    parser = argparse.ArgumentParser(prog="[torchrun --nproc-per-node N | python] -m bench.model", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("out"), help="the folder for the result file")
    parser.add_argument("--only", default="", metavar="TEXT", help="only the cases whose name holds this")
    parser.add_argument("--dry-run", action="store_true", help="a dry run, whose figures count for nothing")
    arguments = parser.parse_args()
    count = ranks.launched_ranks() or 1
    if count not in (1, 2, 4, 8):
        parser.error(f"Llama's 8 KV heads split evenly over 2, 4 or 8 ranks, not over {count}")
    dry_run = arguments.dry_run or not torch.cuda.is_available() or ranks.shares_gpus(count)
    measure = partial(run, arguments.out, arguments.only, dry_run)
    if finished := ranks.run(measure, max(count, 2)) if dry_run or count > 1 else measure(None):
        path, document = finished
        rows, suite = document["rows"], document["rows"][0]["suite"]
        print(f"Measured on {document['device']}\n\n{summary.table(suite, rows)}\n")
        print(f"{summary.targets([] if dry_run else rows, summary.model_targets(suite))}\n\nSaved in {path}")


if __name__ == "__main__":
    main()
