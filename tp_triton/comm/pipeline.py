"""Runs chunks so that one's transfer hides behind another's compute. It owns every stream, event and lifetime.

A chunk's compute is a generator that launches kernels and yields a `Transfer` when it has something to send. All
compute stays on the caller's stream, and transfers go on one other:

    caller's stream   0: fc1 fc2 | 1: fc1 fc2 | 2: fc1 fc2
    link stream                  | send 0     | send 1     | send 2

A transfer is launched by whichever comes first: the next GEMM, which it then overlaps on a few SMs, or the wait for
its result, in which case it has the card to itself.

Memory needs no `record_stream`: all of it is allocated on the caller's stream, and a transfer's tensors are held until
that stream has waited for it. On the CPU the streams do nothing, and gloo's own threads give the overlap.
"""

from collections.abc import Callable, Generator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tp_triton import private
from tp_triton.comm.link import Link
from tp_triton.schedule.work import Kind, Needed


class Transfer(NamedTuple):
    kind: Kind
    out: Tensor
    source: Tensor
    needed: Needed = Needed.NEXT
    slot: Tensor | None = None  # its place in the peer buffer, if it goes that way


Program = Generator[Transfer, None, Any]


class Streams(NamedTuple):
    api: Any  # `torch.cuda`, or something with its `current_stream` and `stream`
    link: Any


@cache
def streams_for(device: torch.device) -> Streams:
    if device.type != "cuda":
        return Streams(torch.cpu, torch.cpu.Stream())
    return Streams(torch.cuda, torch.cuda.Stream(device, priority=-1))


@dataclass(eq=False)
class _Flight:
    transfer: Transfer  # held, so that the allocator cannot hand out its tensors while the link uses them
    ready: Any  # the event after the kernel that wrote the source
    work: Any = None
    done: Any = None


@dataclass
class _Chunk:
    index: int
    program: Program
    flight: _Flight | None = None


class Pipeline:
    def __init__(self, link: Link, device: torch.device) -> None:
        self.link, self.device = link, device
        self._queued: list[_Flight] = []  # yielded, and not yet launched
        self._flying: list[_Flight] = []  # launched, and not yet waited for

    def run_serial(self, programs: Sequence[Program], beside: Sequence[Callable[[], None]] = ()) -> None:
        """The same work with no overlap, all on the caller's stream."""
        for program in programs:
            for kind, out, source, _, slot in program:
                self.link.run_through(kind, out, source, slot)
        for step in beside:
            step()

    def run(self, programs: Sequence[Program], beside: Sequence[Callable[[], None]] = ()) -> None:
        """`beside` runs after every chunk's compute, during the last transfers. The host never waits on CUDA."""
        self._streams = streams_for(self.device)
        self._compute = self._streams.api.current_stream(self.device)
        chunks = [_Chunk(index, program) for index, program in enumerate(programs)]
        try:
            active, waiting = chunks[:0], chunks[::-1]
            while waiting or active:
                # Newest first: a chunk's short first step starts its transfer before an older chunk's long step.
                active = [chunk for chunk in waiting[-1:] + active if self._advance(chunk)]
                del waiting[-1:]
            for flight in self._flying + self._queued:
                if flight.transfer.needed is Needed.BY_WEIGHTS:
                    self._land(flight)
            for step in beside:
                step()
            while self._queued:  # before the closing adds, which can then overlap with them
                self._launch(capped=False)
            for chunk in chunks:
                if chunk.flight:
                    self._advance(chunk)
        finally:  # after an error, the buffers of the transfers that nobody waited for are about to be freed
            for flight in self._flying:
                self._compute.wait_event(flight.done)

    def before_gemm(self) -> int:
        """Launches the transfers that will overlap with it. Returns how many SMs it has to leave them."""
        while self._queued:
            self._launch(capped=True)
        profile, slots = self.link.profile, [flight.transfer.slot for flight in self._flying]
        return max([(profile if slot is None else profile.over_peer).link_sms for slot in slots], default=0)

    def _advance(self, chunk: _Chunk) -> bool:
        """Runs the chunk up to the next transfer that it has to wait for. Returns whether more compute follows."""
        with torch.profiler.record_function(f"chunk {chunk.index}") if private.profiling() else nullcontext():
            if chunk.flight:
                self._land(chunk.flight)
                chunk.flight = None
            for transfer in chunk.program:
                self._queued.append(_Flight(transfer, self._compute.record_event()))
                if transfer.needed is not Needed.BY_WEIGHTS:
                    chunk.flight = self._queued[-1]
                    return transfer.needed is Needed.NEXT
        return False

    def _launch(self, capped: bool) -> None:
        """The oldest queued transfer. They share a stream, so two communicators never run at once."""
        (api, stream), flight = self._streams, self._queued.pop(0)
        stream.wait_event(flight.ready)
        with api.stream(stream):
            flight.work = self.link.start(*flight.transfer[:3], capped, flight.transfer.slot)
        flight.done = stream.record_event()
        self._flying.append(flight)

    def _land(self, flight: _Flight) -> None:
        while flight in self._queued:
            self._launch(capped=False)
        if flight.work:
            flight.work.wait()
        self._compute.wait_event(flight.done)
        self._flying.remove(flight)
