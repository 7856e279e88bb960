"""The steps of `gpu_pass` that are whole commands."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from bench.common.results import ROOT
from tp_triton.tuning.processes import cores

_PYTHON = (sys.executable, "-m")
_PYTEST = (*_PYTHON, "pytest", "-q", "-rf", "--tb=short", "-p", "no:cacheprovider")
_KERNELS, _STREAMS = "kernels/test_gemm*.py", "test_streams_gpu.py"
_PARTS = 4  # pytest cannot go on where it stopped, so the many other tests are several steps


class Command(NamedTuple):
    name: str
    words: tuple[Any, ...]
    environment: Mapping[str, str] = {}
    optional: bool = False  # not every machine can run it


def _files(pattern: str) -> list[str]:
    return sorted(str(path.relative_to(ROOT)) for path in (ROOT / "tests").rglob(pattern))


def _pytest(name: str, files: Sequence[str], workers: int) -> Command:
    """Nearly all of the time goes to compiling, so there are as many workers as the cores can feed."""
    return Command(name, (*_PYTEST, "-n", max(1, workers), "-m", "not gpu and not slow and not hub", *files))


def kernel_tests(dry_run: bool) -> Command:
    if dry_run:
        return Command("the link's tests", (*_PYTEST, "tests/bench/test_link.py", "-k", "refuses"))
    return _pytest("the kernels' tests", _files(_KERNELS), min(12, cores()))


def stream_tests() -> list[Command]:
    return [
        _pytest("the streams' tests", _files(_STREAMS), min(8, cores())),
        Command("the CUDA-only tests", (*_PYTEST, "-m", "gpu")),
    ]


def other_tests() -> list[Command]:
    files = [name for name in _files("test_*.py") if name not in _files(_KERNELS) + _files(_STREAMS)]
    workers = min(8, cores() // 2)  # each starts ranks of its own
    return [_pytest(f"the other tests, part {n + 1} of {_PARTS}", files[n::_PARTS], workers) for n in range(_PARTS)]


def sanitizer(dry_run: bool) -> Command:
    tool: tuple[Any, ...] = ("compute-sanitizer", "--tool", "memcheck", "--error-exitcode", 1, "--print-limit", 20)
    # PyTorch probes for driver features, which is no fault, and Triton starts ptxas, which needs no watching.
    tool += ("--report-api-errors", "no", "--target-processes", "application-only")
    ragged = (*_PYTHON, "tools.ragged")
    # With the caching allocator, a stray access would land in memory that the sanitizer counts as ours.
    uncached = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    return Command("memcheck", (*ragged, "--dry-run") if dry_run else (*tool, *ragged), uncached)


def shared_card(dry_run: bool) -> list[Command]:
    ragged = (*_PYTHON, "tools.ragged", *(["--dry-run"] if dry_run else []), "--backend")
    gloo = Command("gloo", (*ragged, "gloo"))
    nccl = Command("nccl", (*ragged, "nccl"), {"NCCL_DEBUG": "WARN", "NCCL_MAX_CTAS": "4"}, optional=True)
    check = (*_PYTHON, "tp_triton", "check", "--tp", 2)
    peer = Command("tp-triton check over peer memory", (*check, "--transport", "peer"))
    return [gloo] if dry_run else [Command("tp-triton check", check), peer, gloo, nccl]
