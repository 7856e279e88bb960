"""`generate()` on a sharded Llama.

Under torchrun: tokens a second of Llama 3 8B, beside the dense model and transformers' own tensor parallelism. Without
a GPU for each rank that is a dry run at tiny sizes, on gloo. Under `python`: the host's time for a step, with no GPU.
"""

import argparse
import copy
import os
import platform
import time
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

import tp_triton as tp
from bench.common import llama, race, real_ranks, results, step_time
from bench.common.race import DTYPE, Rig, WrongResult
from bench.common.results import Row
from bench.common.shapes import LLAMA_8B
from tp_triton.cli import ranks
from tp_triton.comm.capture import SETTING
from tp_triton.kernels.interpreter import INTERPRETED
from tp_triton.tuning import processes

BATCHES = (1, 16, 64)


def measure(models: dict[str, Any], rows: int, mesh: DeviceMesh, rig: Rig) -> Row:
    """Whole calls by the clock, so the prefill and each capture count."""
    prompt, tokens, rounds = (2, 2, 1) if rig.dry_run else (128, 256, 3)
    call = partial(step_time.generate, rows=rows, prompt=prompt, tokens=tokens)
    absent = {name: model for name, model in models.items() if isinstance(model, str)}
    calls = {name: partial(call, model) for name, model in models.items() if name not in absent}

    def eagerly() -> None:
        with processes.environment({SETTING: "0"}):
            call(models["ours"])

    def timed_us(function: Any) -> float:
        torch.get_device_module(rig.device).synchronize()
        start = time.perf_counter()
        function()
        torch.get_device_module(rig.device).synchronize()
        return 1e6 * (time.perf_counter() - start) / tokens

    with tp.explain() as trace:
        output = calls["ours"](output_logits=True, return_dict_in_generate=True)
    with torch.no_grad():  # on our tokens, since a near tie may send the dense model another way
        expected = models["dense"](output.sequences[:, :-1], logits_to_keep=1).logits[:, 0].float()
    if not (error := float((output.logits[-1] - expected).norm() / expected.norm())) < 0.1:
        raise WrongResult(f"our last logits are off by {error:.2g} of their size")
    del output
    samples = [{name: timed_us(f) for name, f in (calls | {"no graphs": eagerly}).items()} for _ in range(1 + rounds)]
    us = race.slowest({name: median(sample[name] for sample in samples[1:]) for name in samples[0]}, mesh.get_group())
    rates = {name: round(1e6 * rows / each) for name, each in us.items()}
    row: Row = {"options_us": {"no graphs": us.pop("no graphs")}, "tokens_per_s": rates, "absent": absent}
    return row | race.timings(us) | {"decoding": [str(event) for event in trace.decoding]}


def cases(mesh: DeviceMesh, rig: Rig) -> list[real_ranks.Case]:
    shape, layers = (rig.sizes.shapes[-1], 1) if rig.dry_run else (LLAMA_8B, 32)
    dense = llama.dense(shape, layers, rig.sizes.vocab, rig.device, DTYPE).eval()
    models = {"ours": tp.parallelize(copy.deepcopy(dense), mesh), "dense": dense}
    models["transformers"] = race.unless_it_fails(partial(llama.by_transformers, dense, mesh), mesh.get_group())
    return [("generate", shape.name, rows, partial(measure, models, rows, mesh, rig)) for rows in BATCHES]


def main() -> None:
    if ranks.launched_ranks():
        return real_ranks.run_on_ranks("generate", __doc__, cases)
    parser = argparse.ArgumentParser(prog="python -m bench.generate", description=__doc__)
    parser.add_argument("--out", type=Path, help="the folder for generate-host.json")
    parser.add_argument("--dry-run", action="store_true", help="one round on few layers; figures count for nothing")
    arguments = parser.parse_args()
    if INTERPRETED:
        parser.error("the launch path cannot be timed under TRITON_INTERPRET=1: unset it")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    machine = f"{processes.cores()} {platform.machine()} CPU cores at a load average of {os.getloadavg()[0]:.1f}"
    document = results.new(machine, results.MODELS, arguments.dry_run)
    rounds, deep = (1, 3) if arguments.dry_run else (15, 32)
    document["rows"] = [ranks.run(partial(step_time.on_gloo, rounds), 2), *step_time.alone(rounds, deep)]
    if arguments.out:
        results.save(arguments.out / "generate-host.json", document)
    print(f"Measured on {document['device']}\n\n{step_time.table(document['rows'])}")
    return None


if __name__ == "__main__":
    main()
