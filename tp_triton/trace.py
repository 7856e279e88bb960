"""`tp.explain()`: a record of what the layers chose, and why."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from tp_triton.kernels.config import Config, Problem


class ScheduleChoice(NamedTuple):
    layer: str
    sizes: tuple[int, ...]  # this rank's tokens in each chunk
    reason: str

    def __str__(self) -> str:
        return f"{self.layer}: chunks of {list(self.sizes)} tokens ({self.reason})"


class GemmChoice(NamedTuple):
    problem: Problem
    backend: str  # "triton-cuda", "triton-interpreter", "cublas" or "torch"
    config: Config | None
    sms: int
    reason: str

    def __str__(self) -> str:
        p = self.problem
        how = f"{self.backend} {self.config} on {self.sms} SMs" if self.config else self.backend
        n, k = (
            f"({'+'.join(map(str, parts))})" if parts else size for size, parts in ((p.n, p.widths), (p.k, p.depths))
        )
        lora = f"+{p.rank} of LoRA" if p.rank else ""
        return f"  gemm {p.m}x{n}x{k}{lora} {p.layout} {p.dtype} {p.epilogue}: {how} ({self.reason})"


class Collective(NamedTuple):
    kind: str
    nbytes: int  # of the whole message: an all-gather's output, a reduce-scatter's input
    transport: str  # "nccl" or "peer", or the process group's other backend, such as "gloo"
    overlapped: bool  # with compute

    def __str__(self) -> str:
        how = "peer memory" if self.transport == "peer" else self.transport
        return f"  {self.kind} {self.nbytes:,} bytes by {how}{', overlapped with compute' if self.overlapped else ''}"


class Unfused(NamedTuple):
    layer: str
    reason: str

    def __str__(self) -> str:
        return f"{self.layer}: not fused, so its parts run one by one ({self.reason})"


class Decoding(NamedTuple):
    replayed: bool  # from this step of `generate()` on
    reason: str

    def __str__(self) -> str:
        return f"generate: steps {'are replayed as a CUDA graph' if self.replayed else 'run eagerly'} ({self.reason})"


Event = ScheduleChoice | GemmChoice | Collective | Unfused | Decoding


@dataclass(eq=False)
class Trace:
    events: list[Event] = field(default_factory=list)

    @property
    def schedules(self) -> list[ScheduleChoice]:
        return [event for event in self.events if isinstance(event, ScheduleChoice)]

    @property
    def gemms(self) -> list[GemmChoice]:
        return [event for event in self.events if isinstance(event, GemmChoice)]

    @property
    def collectives(self) -> list[Collective]:
        return [event for event in self.events if isinstance(event, Collective)]

    @property
    def unfused(self) -> list[Unfused]:
        return [event for event in self.events if isinstance(event, Unfused)]

    @property
    def decoding(self) -> list[Decoding]:
        return [event for event in self.events if isinstance(event, Decoding)]

    def __str__(self) -> str:
        return "\n".join(map(str, self.events))


open_traces: list[Trace] = []  # of the process, not of a thread: on CUDA, backward has a thread of its own


@contextmanager
def explain() -> Iterator[Trace]:
    """A context in which the layers record what they choose and why, in the order of their calls.

    Print the result, or read its lists: `schedules`, `gemms`, `collectives`, `unfused` and `decoding`.
    """
    open_traces.append(trace := Trace())
    try:
        yield trace
    finally:
        open_traces.remove(trace)


class _Thread(threading.local):
    rehearsing = False


this_thread = _Thread()


@contextmanager
def rehearsal(on: bool = True) -> Iterator[None]:
    """Inside, this thread's layers choose their kernels, measuring any that are new, but launch and record none."""
    before, this_thread.rehearsing = this_thread.rehearsing, on
    try:
        yield
    finally:
        this_thread.rehearsing = before


def record(event: Event) -> None:
    if not this_thread.rehearsing:
        for trace in open_traces:
            trace.events.append(event)
