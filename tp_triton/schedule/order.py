"""The order in which the pipeline issues a stage's steps, on one compute stream and one link.

The order depends on the number of chunks and not on their sizes. So it is recorded once, and played with any costs.
"""

from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

from tp_triton.schedule.profiles import Numbers, Profile
from tp_triton.schedule.work import PRODUCTS, Gradient, Needed, Send, Stage, Step

Part = tuple[Step | Gradient, ...]  # one transfer, or kernels that run back to back

# (chunk, row, compute, transfer): a part starts when the events numbered `compute` and `transfer` have both ended.
# Events count from 1, and 0 is the start of the stage. Work on all tokens has the chunk -1. The row of costs is twice
# the part's number, plus one for kernels that run while a transfer is in flight, and for a transfer that overlaps with
# a GEMM. Part 0 is empty, and ends a stage.
Event = tuple[int, int, int, int]


class Order(NamedTuple):
    events: list[Event]
    last: list[int]  # the event that ends the stage, by how many weights' gradients overlap with the last transfers


class Pass:
    """A layer's forward or backward pass. It adds its stages' parts to `parts`, which gives them their numbers."""

    def __init__(self, stages: Sequence[Stage], parts: list[Part]) -> None:
        self.stages, self.cut_parts = list[tuple[Stage, int]](), list[int]()
        for stage in stages:
            self.stages.append((stage, first := len(parts)))
            parts += _parts(stage)
            self.cut_parts += () if stage.whole else range(first, len(parts))
        sends = [isinstance(step, Send) for stage in stages if not stage.whole for step in stage.steps]
        once = sum(len(stage.weights) + (len(stage.steps) if stage.whole else 0) for stage in stages)
        self._launches = sends.count(False), sends.count(True), once
        self._besides = range(len(stages[0].weights) + 1)
        self.orders = lru_cache(maxsize=32)(self._record)

    def _record(self, count: int) -> list[Order]:
        return [record(stage, first, count, self._besides) for stage, first in self.stages]

    def device_us(self, costs: Sequence[Sequence[float]]) -> list[float]:
        """By how many weights' gradients overlap with the last transfers. `costs` are as `play` takes them."""
        times = [0.0] * len(self._besides)
        for events, last in self.orders(len(costs) - 1):
            ends = play(events, costs)
            times = [us + ends[event] for us, event in zip(times, last)]
        return times

    def host_us(self, count: Numbers, profile: Profile) -> Numbers:
        """Of the launches for `count` chunks."""
        kernels, transfers, once = self._launches
        chunk_us = kernels * profile.launch_us + transfers * profile.collective_launch_us
        return count * chunk_us + once * profile.launch_us


def record(stage: Stage, first: int, count: int, besides: Sequence[int]) -> Order:
    """`count` chunks, and then an ending for each of `besides`. The stage's parts are numbered from `first`."""
    if stage.whole:
        events = [(-1, 2 * (first + number), number, 0) for number in range(len(_parts(stage)))]
        return Order(events, [len(events)] * len(besides))
    recorder = _Recorder(stage, first, count)
    active, waiting = list[int](), list(reversed(range(count)))
    while waiting or active:
        active = [chunk for chunk in waiting[-1:] + active if recorder.advance(chunk)]
        del waiting[-1:]
    for chunk in range(count):
        recorder.wait(chunk, Needed.BY_WEIGHTS)
    if not (recorder.queued or recorder.flying):  # there is nothing to overlap with, so one ending does for all
        return Order(recorder.events, [recorder.finish(0)] * len(besides))
    return Order(recorder.events, [recorder.fork().finish(beside) for beside in besides])


def play(events: Iterable[Event], costs: Sequence[Sequence[float] | Mapping[int, float]]) -> list[float]:
    """When each event ends, if it takes `costs[chunk][row]`. So the costs at all the tokens come last."""
    ends = [0.0]
    for chunk, row, compute, transfer in events:
        one, other = ends[compute], ends[transfer]
        ends.append((one if one > other else other) + costs[chunk][row])  # `max` would double the time
    return ends


def _parts(stage: Stage) -> list[Part]:
    """A chunk's, and then one for each weight."""
    found: list[Part] = []
    for sends, group in groupby(stage.steps, lambda step: isinstance(step, Send)):
        steps = tuple(group)
        found += [(step,) for step in steps] if sends else [steps]
    return found + [(gradient,) for gradient in stage.weights]


class _Recorder:
    """As in the pipeline, a transfer is launched by the next GEMM, capped, or else by the wait for it."""

    def __init__(self, stage: Stage, first: int, count: int) -> None:
        self.parts = dict(enumerate(_parts(stage), first))
        self.gradients = [number for number, part in self.parts.items() if isinstance(part[0], Gradient)]
        self.unissued = [first] * count  # the number of each chunk's next part
        self.end = first + len(self.parts) - len(self.gradients)  # of a chunk's parts
        self.events: list[Event] = []
        # Transfers that are not yet launched: the part's number, and the event that wrote the message.
        self.queued: dict[tuple[int, Needed], tuple[int, int]] = {}
        self.flying: dict[tuple[int, Needed], int] = {}  # the event of each transfer that is not yet waited for
        self.last_compute = self.last_transfer = self.awaited = 0

    def fork(self) -> "_Recorder":
        """It goes on from here by itself, and adds to the same list of events."""
        fork = copy(self)
        fork.unissued, fork.queued, fork.flying = [*self.unissued], {**self.queued}, {**self.flying}
        return fork

    def compute(self, chunk: int, number: int) -> None:
        if any(isinstance(step, PRODUCTS) for step in self.parts.get(number, ())):
            while self.queued:
                self.launch(capped=True)
        self.events.append((chunk, 2 * number + bool(self.flying), self.last_compute, self.awaited))
        self.last_compute = len(self.events)

    def launch(self, capped: bool) -> None:
        """The oldest queued transfer."""
        chunk, needed = next(iter(self.queued))
        number, ready = self.queued.pop((chunk, needed))
        self.events.append((chunk, 2 * number + capped, ready, self.last_transfer))
        self.flying[chunk, needed] = self.last_transfer = len(self.events)

    def wait(self, chunk: int, needed: Needed) -> None:
        """Transfers end in the order of their events, so only the latest counts."""
        while (chunk, needed) in self.queued:
            self.launch(capped=False)
        self.awaited = max(self.awaited, self.flying.pop((chunk, needed), 0))

    def advance(self, chunk: int) -> bool:
        """Issues parts up to the next transfer that the chunk waits for. Returns whether more compute follows."""
        self.wait(chunk, Needed.NEXT)
        for number in range(self.unissued[chunk], self.end):
            self.unissued[chunk] += 1
            step = self.parts[number][0]
            if not isinstance(step, Send):
                self.compute(chunk, number)
                continue
            self.queued[chunk, step.needed] = number, self.last_compute
            if step.needed is not Needed.BY_WEIGHTS:
                return step.needed is Needed.NEXT
        return False

    def finish(self, beside: int) -> int:
        """The first `beside` of the weights' gradients overlap with the last transfers. Returns the last event."""
        for number in self.gradients[:beside]:
            self.compute(-1, number)
        for chunk in range(len(self.unissued)):
            self.wait(chunk, Needed.LAST)
            self.advance(chunk)
        for number in (*self.gradients[beside:], 0):
            self.compute(-1, number)
        return len(self.events)
