"""The phases of the GPU pass that are whole commands."""

import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from bench.shapes import FULL, TINY, Shape
from tp_triton.tuning.processes import cores

_PYTHON = (sys.executable, "-m")


class Command(NamedTuple):
    name: str
    words: tuple[Any, ...]
    seconds: float = float("inf")  # so that a hang leaves time for the phase's other commands
    environment: Mapping[str, str] = {}
    optional: bool = False  # not every machine can run it
    refusal: str | None = None  # in a rehearsal, what a command that needs a GPU must say once it has read its flags


def tests(rehearsal: bool) -> list[Command]:
    pytest = (*_PYTHON, "pytest", "-q", "-rf", "--tb=short", "-p", "no:cacheprovider")
    if rehearsal:
        return [Command("the link's tests", (*pytest, "tests/test_bench_link.py"))]
    workers = max(1, min(8, cores() // 2))  # nearly all of the time goes to compiling
    shared = (*pytest, "-n", workers, "-m", "not gpu and not slow and not hub")
    first = ("tests/test_kernels.py", "tests/test_streams_gpu.py")  # the rest may not fit in the phase
    return [
        Command("the kernels' and the streams' tests", (*shared, *first), 180),
        Command("the CUDA-only tests", (*pytest, "-m", "gpu"), 150),
        Command("the other tests that CPUs run too", (*shared, *(f"--ignore={path}" for path in first))),
    ]


def sanitizer(rehearsal: bool) -> list[Command]:
    tool: tuple[Any, ...] = ("compute-sanitizer", "--tool", "memcheck", "--error-exitcode", 1, "--print-limit", 20)
    # PyTorch probes for driver features, which is no fault, and Triton starts ptxas, which needs no watching.
    tool += ("--report-api-errors", "no", "--target-processes", "application-only")
    ragged = (*_PYTHON, "bench.ragged")
    # With the caching allocator, a stray access would land in memory that the sanitizer counts as ours.
    uncached = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    return [Command("memcheck", (*ragged, "--rehearse") if rehearsal else (*tool, *ragged), environment=uncached)]


def shared_card(rehearsal: bool) -> list[Command]:
    ragged = (*_PYTHON, "bench.ragged", *["--rehearse"] * rehearsal, "--backend")
    found = [
        Command("gloo", (*ragged, "gloo"), 200),
        Command("tp-triton check", (*_PYTHON, "tp_triton", "check", "--tp", 2), 150),
        Command("nccl", (*ragged, "nccl"), 90, {"NCCL_DEBUG": "WARN", "NCCL_MAX_CTAS": "4"}, optional=True),
    ]
    return found[:1] if rehearsal else found


def tuning(rehearsal: bool) -> list[Command]:
    sizes = TINY if rehearsal else FULL

    def tune(shape: Shape) -> Command:
        flags = ("--hidden", shape.hidden, "--intermediate", shape.intermediate, "--tp", shape.ranks)
        kind = ("--activation", shape.activation, *["--gated"] * shape.gated)
        words = (*_PYTHON, "tp_triton", "tune", *flags, *kind)
        return Command(shape.name, words, 240, {"TQDM_DISABLE": "1"}, refusal="on a CUDA GPU" if rehearsal else None)

    return [tune(shape) for shape in (sizes.shapes[-1:] if rehearsal else sizes.shapes)]


PHASES = {"tests": tests, "sanitizer": sanitizer, "shared-card": shared_card, "tuning": tuning}
