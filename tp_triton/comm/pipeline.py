"""Runs chunks so that one's transfer hides behind another's compute. It owns every stream, event and lifetime.

A chunk's compute is a generator that launches kernels and yields a `Transfer` when it has something to send.
Chunks alternate between two lanes, the caller's stream and a side stream, and transfers go on a third:

    caller's stream   0: fc1 fc2        2: fc1 fc2
    side stream                1: fc1 fc2        3: fc1 fc2
    link stream                 send 0   send 1   send 2   send 3

Memory needs no `record_stream`, given two rules. What a chunk allocates stays on its lane and dies with the chunk.
What outlives a chunk is allocated before `run`, on the caller's stream.
On the CPU the streams do nothing, and gloo's own threads give the overlap.
"""

from collections.abc import Callable, Generator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tp_triton import private
from tp_triton.comm.link import Kind

Communicate = Callable[[Kind, Tensor, Tensor], Any]  # `Link.start`


class Needed(Enum):
    NEXT = auto()  # by the chunk's next step
    MEANWHILE = auto()  # only by `meanwhile`, so the chunk goes straight on
    LAST = auto()  # by nothing but the chunk's tidying up, which can wait until all else is launched


class Transfer(NamedTuple):
    kind: Kind
    out: Tensor
    source: Tensor
    needed: Needed = Needed.NEXT


# A chunk yields this before its last GEMM, so that the next chunk may fill that GEMM's last wave. Any sooner and the
# two would share the card, finish together, and leave nothing to hide the first one's transfer behind.
HAND_OVER = None

Program = Generator[Transfer | None, None, Any]


class Streams(NamedTuple):
    api: Any  # `torch.cuda`, or something with its `current_stream` and `stream`
    side: Any
    link: Any


@cache
def streams_for(device: torch.device) -> Streams:
    if device.type != "cuda":
        return Streams(torch.cpu, torch.cpu.Stream(), torch.cpu.Stream())
    return Streams(torch.cuda, torch.cuda.Stream(device), torch.cuda.Stream(device, priority=-1))


class _Flight(NamedTuple):
    transfer: Transfer  # held, so that the allocator cannot hand out its tensors while the link uses them
    work: Any
    done: Any


@dataclass
class _Chunk:
    index: int
    program: Program
    lane: Any
    flight: _Flight | None = None


class Pipeline:
    def __init__(self, communicate: Communicate, device: torch.device) -> None:
        self.communicate = communicate
        self.device = device
        self.in_flight = 0  # transfers started and not yet waited for
        self._for_meanwhile: list[_Flight] = []
        self._turn: Any = None  # the event after which the next chunk's kernels may start

    def run_serial(self, programs: Sequence[Program], meanwhile: Callable[[], None] | None = None) -> None:
        """The same work with no overlap, all on the caller's stream."""
        for program in programs:
            for transfer in program:
                if transfer and (work := self.communicate(*transfer[:3])):
                    work.wait()
        if meanwhile:
            meanwhile()

    def run(self, programs: Sequence[Program], meanwhile: Callable[[], None] | None = None) -> None:
        """`meanwhile` runs after every chunk's compute and behind the last transfers. The host never waits on CUDA."""
        self._streams = api, side, link = streams_for(self.device)
        caller = api.current_stream(self.device)
        chunks = [_Chunk(index, program, (caller, side)[index % 2]) for index, program in enumerate(programs)]
        # Turns put every chunk behind the inputs. This is so that a graph capture takes in a stream left unused too.
        begun = caller.record_event()
        side.wait_event(begun)
        link.wait_event(begun)
        try:
            active: list[_Chunk] = []
            waiting = chunks[::-1]
            while waiting or active:
                # Newest first: a chunk's short first step starts its transfer before an older chunk's long step.
                if waiting:
                    active.insert(0, waiting.pop())
                active = [chunk for chunk in active if self._advance(chunk)]
            if meanwhile:
                caller.wait_stream(side)  # for what the chunks computed
                for flight in self._for_meanwhile:
                    self._land(flight, caller)
                meanwhile()
            for chunk in chunks:
                if chunk.flight:
                    self._advance(chunk)
        finally:  # also after an error, when the buffers are about to be freed
            caller.wait_stream(side)  # for the outputs
            caller.wait_stream(link)  # for transfers that nobody waited for

    def _advance(self, chunk: _Chunk) -> bool:
        """Runs the chunk up to the next transfer that it has to wait for. Returns whether more compute follows."""
        lane = chunk.lane
        label = torch.profiler.record_function(f"chunk {chunk.index}") if private.profiling() else nullcontext()
        with self._streams.api.stream(lane), label:
            if chunk.flight:
                self._land(chunk.flight, lane)
                chunk.flight = None
            if self._turn is not None:
                lane.wait_event(self._turn)
            self._turn = None
            for transfer in chunk.program:
                if transfer is HAND_OVER:
                    self._turn = lane.record_event()
                elif transfer.needed is Needed.MEANWHILE:
                    self._for_meanwhile.append(self._launch(transfer, lane))
                else:
                    chunk.flight = self._launch(transfer, lane)
                    break
            if self._turn is None:
                self._turn = lane.record_event()
        return chunk.flight is not None and chunk.flight.transfer.needed is Needed.NEXT

    def _launch(self, transfer: Transfer, lane: Any) -> _Flight:
        api, _, link = self._streams
        link.wait_stream(lane)  # for the kernel that wrote the source
        with api.stream(link):
            work = self.communicate(*transfer[:3])
        self.in_flight += 1
        return _Flight(transfer, work, link.record_event())

    def _land(self, flight: _Flight, stream: Any) -> None:
        if flight.work:
            flight.work.wait()
        stream.wait_event(flight.done)
        self.in_flight -= 1
