"""The one timer, for first use, the autotuner and the benchmarks."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from statistics import median
from typing import Any

import torch
from torch import Tensor

from tp_triton import private

Call = Callable[[], object]
Timer = Callable[[Any], float]  # from a `Call` to microseconds
Race = Callable[[Sequence[Call], float], list[float]]  # from rivals, and microseconds to spend, to each one's time
_WARM_UPS, _MOST_ROUNDS = 3, 10
_LEAD_CYCLES = 600_000  # a third of a millisecond, in which the host can queue a few launches


def time_us(call: Call, device: torch.device | str, repeats: int = 20, graph: bool = True) -> float:
    """The median of `samples_us`."""
    return median(samples_us(call, device, repeats, graph))


def samples_us(call: Call, device: torch.device | str, repeats: int = 20, graph: bool = True) -> list[float]:
    """Microseconds for each of `repeats` calls. The number of calls is fixed, so `call` may hold collectives.

    On CUDA: device time between events, after a warm-up, each call starting from a cold L2 cache. With `graph`, the
    call is captured once and replayed, which keeps the host's launch cost out, and the graph is freed before this
    returns or raises. Without, each call starts on an idle card, so its time includes the wait for the host's launches.
    On the CPU: the wall clock, after one warm-up. That is for dry runs, and says nothing about a GPU.
    """
    device = torch.device(device)
    if device.type != "cuda":
        call()
        return [_wall_us(call) for _ in range(repeats)]
    with torch.cuda.device(device):
        return _cuda_samples_us(call, repeats, graph)


def racer(device: torch.device) -> Race | None:
    """A quick timer for the middle of a user's program. The CPU has none, since its times say nothing of a kernel."""
    return partial(_race_us, device) if device.type == "cuda" else None


def _race_us(device: torch.device, calls: Sequence[Call], budget_us: float) -> list[float]:
    """Each call's least device time from a cold L2 cache, over as many turns as fit the budget, and at least one.

    It captures no graph, which would take longer than the timing. Nor does it wait for any stream but the current one:
    another may hold a receive that only our result will end.
    """
    best, spent = [float("inf")] * len(calls), 0.0
    with torch.cuda.device(device):
        ballast = torch.empty(
            torch.cuda.get_device_properties(device).L2_cache_size // 2, dtype=torch.float32, device=device
        )
        events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in calls]
        torch.cuda.current_stream().synchronize()
        for _ in range(_MOST_ROUNDS):
            began = time.perf_counter()
            for call, (start, end) in zip(calls, events):
                private.spin(_LEAD_CYCLES)  # or the time would be that of the host's launches
                ballast.sum()
                start.record()
                call()
                end.record()
            events[-1][1].synchronize()
            best = [min(least, start.elapsed_time(end) * 1e3) for least, (start, end) in zip(best, events)]
            took = (time.perf_counter() - began) * 1e6
            if (spent := spent + took) + took > budget_us:
                break
    return best


def _wall_us(call: Call) -> float:
    start = time.perf_counter()
    call()
    return (time.perf_counter() - start) * 1e6


def _cuda_samples_us(call: Call, repeats: int, graph: bool) -> list[float]:
    stream, ballast = _workbench(torch.cuda.current_device())
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(_WARM_UPS + repeats)]
    with _replaying(call, stream) if graph else nullcontext(call) as timed:
        for start, end in events:
            ballast.sum()  # reading evicts L2 and, unlike writing, leaves no dirty lines for the call to pay for
            if not graph:  # or the host would queue the call while the card is still busy, at no cost
                torch.cuda.synchronize()
            start.record()
            timed()
            end.record()
        torch.cuda.synchronize()
    return [start.elapsed_time(end) * 1e3 for start, end in events[_WARM_UPS:]]


@contextmanager
def _replaying(call: Call, stream: torch.cuda.Stream) -> Iterator[Call]:
    """A live graph that holds a collective blocks `destroy_process_group`, and a traceback would keep one alive."""
    torch.cuda.synchronize()
    captured = torch.cuda.CUDAGraph()
    try:
        with torch.cuda.stream(stream):
            for _ in range(_WARM_UPS):  # kernels compile, and cuBLAS and NCCL set themselves up, outside the capture
                call()
            # NCCL's watchdog thread queries events meanwhile, which the default mode would take for an error.
            with torch.cuda.graph(captured, stream=stream, capture_error_mode="thread_local"):
                call()
        yield captured.replay
    finally:
        captured.reset()


@cache
def _workbench(index: int) -> tuple[torch.cuda.Stream, Tensor]:
    """One stream for all captures, since cuBLAS keeps a workspace for each; and a buffer of four times L2."""
    floats = torch.cuda.get_device_properties(index).L2_cache_size
    return torch.cuda.Stream(index), torch.ones(floats, dtype=torch.float32, device=f"cuda:{index}")
