"""How contenders are compared: each is checked against float64, and then they are timed in turns."""

import os
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Mapping
from statistics import median
from typing import NamedTuple, TypeVar
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor

from bench.common.memory import peak_bytes
from bench.common.plain import fused
from bench.common.results import Row
from bench.common.shapes import FULL, TINY, Sizes
from tp_triton.comm.agreement import describe
from tp_triton.compute import backend, first_use
from tp_triton.kernels.interpreter import INTERPRETED
from tp_triton.sharding import local
from tp_triton.timer import samples_us
from tp_triton.verification import rounding

Results = Mapping[str, Tensor]
Contender = Callable[[], Results]
DTYPE = torch.bfloat16
Made = TypeVar("Made")


class WrongResult(Exception):
    pass


@torch.no_grad()
def check(name: str, results: Results, plain: Results, exact: Results) -> None:
    """The accuracy rule. It trusts `plain`, so that is held to a few roundings itself."""
    if faults := first_use.faults():  # or PyTorch would stand in for the kernel, and be timed as ours
        raise WrongResult(f"wrong at first use: {'; '.join(faults)}")
    theirs = fused({what: local(tensor) for what, tensor in results.items()})
    for what in exact:
        verdict = rounding.judge(theirs[what], plain[what].flatten(), exact[what].flatten())
        if not (verdict.passed and verdict.pytorch < 4 * torch.finfo(DTYPE).eps):
            raise WrongResult(f"the {what} of {name} is off: {verdict}")


def unless_it_fails(make: Callable[[], Made], group: dist.ProcessGroup | None) -> Made | str:
    """Its result, or on every rank the reason why it failed on one. For a peer, which need not run everywhere."""
    try:
        made, fault = make(), None
    except Exception as error:
        fault = describe(error)
    faults = [fault] * (group.size() if group else 1)
    if group:
        dist.all_gather_object(faults, fault, group)
    return next(filter(None, faults), None) or made


def slowest(figures: Mapping[str, float], group: dist.ProcessGroup | None) -> dict[str, float]:
    """The largest of each figure over the ranks."""
    values = torch.tensor(list(figures.values()), dtype=torch.float64)
    if group is not None:
        dist.all_reduce(values, dist.ReduceOp.MAX, group)
    return dict(zip(figures, values.tolist()))


def in_turns(
    contenders: Mapping[str, Callable[[], object]], device: torch.device, rounds: int, repeats: int, graph: bool = False
) -> dict[str, float]:
    """Median microseconds. Taking turns shares out the drift of clocks, heat and other load."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    names = list(contenders)
    for turn in range(rounds):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            samples[name] += samples_us(contenders[name], device, repeats, graph)
    return {name: round(median(times), 2) for name, times in samples.items()}


class Rig(NamedTuple):
    device: torch.device
    dry_run: bool

    @property
    def sizes(self) -> Sizes:
        return TINY if self.dry_run else FULL

    @property
    def name(self) -> str:
        return torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else "CPU"

    def randn(self, *shape: int) -> Tensor:
        """Drawn on the device from a seed of its own, so that every rank gets the same."""
        generator = torch.Generator(self.device).manual_seed(hash(shape) % 2**32)
        return torch.randn(shape, generator=generator, device=self.device, dtype=DTYPE)

    def time(self, contenders: Mapping[str, Callable[[], object]], graph: bool) -> dict[str, float]:
        if not self.dry_run:
            return in_turns(contenders, self.device, 3, 10, graph)
        # The checks have been through the kernels, and timing the interpreter would take three times as long again.
        with mock.patch.object(backend, "ON_CPU", backend.FALLBACK):
            return in_turns(contenders, self.device, 1, 1, graph)

    def peak_bytes(self, call: Callable[[], object]) -> int:
        with mock.patch.object(backend, "ON_CPU", backend.FALLBACK):
            return peak_bytes(call, self.device)


def parse_with_rig(parser: ArgumentParser) -> tuple[Namespace, Rig]:
    """Adds `--dry-run`. Triton is imported by now, so only child processes get the interpreter that it asks for."""
    parser.add_argument("--dry-run", action="store_true", help="on the CPU at tiny sizes; figures count for nothing")
    arguments = parser.parse_args()
    if arguments.dry_run:
        os.environ.update(CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1")
    elif INTERPRETED or not torch.cuda.is_available():
        parser.error("this needs a CUDA GPU, and TRITON_INTERPRET unset. Without them, add --dry-run.")
    return arguments, Rig(torch.device("cpu" if arguments.dry_run else "cuda:0"), arguments.dry_run)


def timings(times: Mapping[str, float]) -> Row:
    return {"ours_us": times["ours"], "peers_us": {name: us for name, us in times.items() if name != "ours"}}
