"""The cost model: a layer's steps played on one compute stream and one link, in the order that the pipeline has."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Literal, NamedTuple

from tp_triton.kernels.config import cdiv
from tp_triton.kernels.tilings import modelled_tiles
from tp_triton.schedule.profiles import Profile
from tp_triton.schedule.work import Elementwise, Gemm, Needed, Send, Stage, Step, Work

_GAP_US = 3.0  # assumed, between kernels on a stream


class Span(NamedTuple):
    lane: Literal["compute", "link"]
    chunk: int  # -1 for a weight's gradient
    start_us: float
    end_us: float


def gemm_us(m: int, n: int, k: int, itemsize: int, sms: int, profile: Profile) -> float:
    """Whole waves of tiles on `sms` SMs, or the memory traffic where that takes longer."""
    sm_rate = profile.tflops * 1e6 / profile.sms / (1 if itemsize == 2 else 8)  # operations a microsecond
    memory_us = (m * k + n * k + m * n) * itemsize / profile.memory_gbps / 1e3
    return _GAP_US + max(_operations_on_an_sm(m, n, sms) * k / sm_rate, memory_us)


@lru_cache(maxsize=4096)
def _operations_on_an_sm(m: int, n: int, sms: int) -> float:
    """For each step of K, on the busiest SM, under the best tiling."""
    return min(
        cdiv(cdiv(m, rows) * cdiv(n, columns), sms) * 2 * min(m, rows) * columns / rate
        for rows, columns, rate in modelled_tiles()
    )


def elementwise_us(step: Elementwise, tokens: int, profile: Profile) -> float:
    return _GAP_US + step.bytes_per_token * tokens / profile.memory_gbps / 1e3


class _Clock:
    """Where the compute stream and the link have got to."""

    def __init__(self, work: Work, profile: Profile) -> None:
        self.work, self.profile = work, profile
        self.compute_us = self.link_us = 0.0
        self.spans: list[Span] = []
        self.flying: dict[tuple[int, Needed], float] = {}  # when each transfer that is not yet waited for ends

    def compute(self, chunk: int, us: float) -> None:
        self.spans.append(Span("compute", chunk, self.compute_us, self.compute_us + us))
        self.compute_us += us

    def gemm(self, chunk: int, m: int, n: int, k: int) -> None:
        sms = self.profile.sms - (self.profile.link_sms if self.flying else 0)
        self.compute(chunk, gemm_us(m, n, k, self.work.itemsize, sms, self.profile))

    def wait(self, chunk: int, needed: Needed) -> None:
        self.compute_us = max(self.compute_us, self.flying.pop((chunk, needed), 0.0))

    def advance(self, chunk: int, tokens: int, steps: Iterator[Step]) -> bool:
        """Plays steps up to the next transfer that the chunk waits for. Returns whether more compute follows."""
        self.wait(chunk, Needed.NEXT)
        for step in steps:
            if isinstance(step, Gemm):
                self.gemm(chunk, tokens, *step)
            elif isinstance(step, Elementwise):
                self.compute(chunk, elementwise_us(step, tokens, self.profile))
            else:
                start = max(self.compute_us, self.link_us)
                self.link_us = start + self.profile.link_us(step.kind, self.work.message_bytes(step.kind, tokens))
                self.spans.append(Span("link", chunk, start, self.link_us))
                self.flying[chunk, step.needed] = self.link_us
                if step.needed is not Needed.BY_WEIGHTS:
                    return step.needed is Needed.NEXT
        return False

    def play(self, stage: Stage, sizes: Sequence[int], beside: int) -> None:
        """The first `beside` of the weights' gradients run beside the last transfers."""
        chunks = [(number, tokens, iter(stage.steps)) for number, tokens in enumerate(sizes)]
        active, waiting = chunks[:0], chunks[::-1]
        while waiting or active:
            active = [chunk for chunk in waiting[-1:] + active if self.advance(*chunk)]
            del waiting[-1:]
        for number in range(len(sizes)):
            self.wait(number, Needed.BY_WEIGHTS)
        for weight in stage.weights[:beside]:
            self.gemm(-1, *weight, sum(sizes))
        for chunk in chunks:
            self.wait(chunk[0], Needed.LAST)
            self.advance(*chunk)
        for weight in stage.weights[beside:]:
            self.gemm(-1, *weight, sum(sizes))


def timeline(work: Work, sizes: Sequence[int], profile: Profile, beside: int | None = None) -> list[Span]:
    """The forward pass; or with `beside`, as `_Clock.play` takes it, the backward. `sizes` count all ranks' tokens."""
    clock = _Clock(work, profile)
    for stage in work.forward() if beside is None else work.backward():
        clock.play(stage, sizes, beside or 0)
    return clock.spans


def total_us(work: Work, sizes: Sequence[int], profile: Profile, beside: int | None = None) -> float:
    """The device's time for that timeline, or the host's where launching takes longer."""
    host_us = 0.0
    for steps, weights in work.forward() if beside is None else work.backward():
        launches = sum(profile.collective_launch_us if isinstance(s, Send) else profile.launch_us for s in steps)
        host_us += len(sizes) * launches + len(weights) * profile.launch_us
    return max(host_us, *(span.end_us for span in timeline(work, sizes, profile, beside)))


def best_backward(work: Work, sizes: Sequence[int], profile: Profile) -> tuple[float, int]:
    """Its time, and how many of the weights' gradients run beside the input's reduction.

    Each of those gives up the link's SMs for all of its length, so it pays only while there is a transfer to hide.
    """
    most = len(work.backward()[0].weights) if work.ranks > 1 else 0
    ends = [max(span.end_us for span in timeline(work, sizes, profile, beside)) for beside in range(most + 1)]
    beside = ends.index(min(ends))
    return total_us(work, sizes, profile, beside), beside
