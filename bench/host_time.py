"""Host time: of one token on the real launch path, of the schedule's search, and of a tiny MLP on two gloo ranks beside
PyTorch's ColwiseParallel + RowwiseParallel. It uses no GPU.
"""

import argparse
import os
import platform
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from bench.common import launch_path, layers, peers, race, results, search_time
from bench.common.results import Row
from bench.common.shapes import Shape
from tp_triton.cli import ranks
from tp_triton.comm.groups import link_named
from tp_triton.compute import backend
from tp_triton.kernels.interpreter import INTERPRETED
from tp_triton.tuning.processes import cores

SHAPE, TOKENS = Shape("tiny", 64, 256, 2, "gelu"), 8
TARGETS = {"inference": 0.5, "training step": 0.8}  # ours over DTensor's, at most
# With fewer cores than threads, Linux's default lets gloo's polling thread preempt the thread that it waits for, and
# many calls stall for a time slice. The batch policy differs in that a thread which wakes up preempts nothing.
POLICIES = {"batch": os.SCHED_BATCH, "default": os.SCHED_OTHER}


def _schedule_threads(policy: str) -> None:
    for thread in os.listdir("/proc/self/task"):
        os.sched_setscheduler(int(thread), POLICIES[policy], os.sched_param(0))


@mock.patch.object(backend, "ON_CPU", backend.FALLBACK)  # the interpreter's time would drown the host's
def measure(rounds: int, mesh: DeviceMesh) -> list[Row]:
    torch.set_num_threads(1)
    ours = layers.our_layer("mlp", SHAPE, mesh=mesh)
    modules = {"ours": ours, "dtensor": peers.dtensor("mlp", SHAPE, 1, ours)}
    x, dy, message = torch.randn(3, TOKENS, SHAPE.hidden)
    all_reduce = partial(link_named(ours.group).run, "all_reduce", message.zero_())
    with torch.no_grad():
        w = ours._weights()

    def bare(x: Tensor) -> Tensor:
        """The same arithmetic and all-reduce with no library around them."""
        return link_named(ours.group).run("all_reduce", F.linear(F.gelu(F.linear(x, *w.first)), *w.out))

    rows = []
    steps = zip(TARGETS, (partial(layers.inference, x=x), partial(layers.training, x=x, dy=dy)))
    for policy, (case, step) in product(POLICIES, steps):
        _schedule_threads(policy)
        calls = {name: step(module) for name, module in modules.items()}
        torch.testing.assert_close(*(list(call().values())[:2] for call in calls.values()))
        floors = {"link": all_reduce} | ({"bare": step(bare)} if case == "inference" else {})
        times = race.in_turns(calls | floors, x.device, rounds, repeats=10)
        rows.append(
            {
                "suite": "host-time",
                "case": case,
                "policy": policy,
                "tokens": TOKENS,
                "ours_us": times["ours"],
                "peers_us": {"dtensor": times["dtensor"]},
                "link_us": times["link"],
                "bare_us": times.get("bare"),
            }
        )
    return rows


def tables(rows: list[Row]) -> dict[str, str]:
    """By suite."""
    writers = {"launch-path": launch_path.table, "schedule-search": _search_table, "host-time": table}
    writers["transfer-launch"] = launch_path.transfer_table
    return {suite: write([row for row in rows if row["suite"] == suite]) for suite, write in writers.items()}


def _search_table(rows: list[Row]) -> str:
    lines = [
        (r["case"], round(r["median_us"]), round(r["worst_us"]), "met" if r["worst_us"] < 1000 else "missed")
        for r in rows
    ]
    return results.table(("layer", "median, µs", "worst, µs", "target of 1 ms"), lines)


def table(rows: list[Row]) -> str:
    header = (
        "call",
        "scheduling",
        "ours, µs",
        "DTensor TP, µs",
        "ours / DTensor",
        "target",
        "no library / DTensor",
        "all-reduce, µs",
    )
    lines = []
    for row in rows:
        ours, theirs, target = row["ours_us"], row["peers_us"]["dtensor"], TARGETS[row["case"]]
        verdict = f"at most {target}: {'met' if ours <= target * theirs else 'missed'}"
        bare = f"{row['bare_us'] / theirs:.2f}" if row.get("bare_us") else ""
        ratio = f"{ours / theirs:.2f}"
        lines.append(
            (row["case"], row["policy"], round(ours), round(theirs), ratio, verdict, bare, round(row["link_us"]))
        )
    return results.table(header, lines)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.host_time", description=__doc__)
    parser.add_argument("--out", type=Path, help="the folder for host-time.json")
    parser.add_argument("--dry-run", action="store_true", help="one round, whose figures count for nothing")
    arguments = parser.parse_args()
    if INTERPRETED:
        parser.error("the launch path cannot be timed under TRITON_INTERPRET=1: unset it")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    machine = f"{cores()} {platform.machine()} CPU cores at a load average of {os.getloadavg()[0]:.1f}"
    document = results.new(machine, results.MODULES, arguments.dry_run)
    rounds = 1 if arguments.dry_run else 100
    on_gloo: Any = ranks.run(partial(measure, rounds), SHAPE.ranks)
    document["rows"] = [
        *launch_path.measure(rounds),
        launch_path.measure_transfer(rounds),
        *search_time.rows(),
        *on_gloo,
    ]
    if arguments.out:
        results.save(arguments.out / "host-time.json", document)
    print(f"Measured on {document['device']}")
    for suite, text in tables(document["rows"]).items():
        print(f"\n{suite}\n{text}")


if __name__ == "__main__":
    main()
