"""The cost model: a layer's steps played on one compute stream and one link, in the order that the pipeline has."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Literal, NamedTuple

import numpy as np

from tp_triton.schedule.order import Part, Pass, play, record
from tp_triton.schedule.profiles import Profile
from tp_triton.schedule.steps import Steps, elementwise_us, gemm_us, grouped_us, is_grouped, sides
from tp_triton.schedule.work import Elementwise, Gemm, Gradient, Send, Step, Work


class Span(NamedTuple):
    stream: Literal["compute", "link"]
    chunk: int  # -1 for work on all the tokens
    start_us: float
    end_us: float


class Layer(NamedTuple):
    """What the model can work out before it has a token count or a profile."""

    parts: list[Part]
    steps: Steps
    forward: Pass
    backward: Pass


@lru_cache(maxsize=256)
def layer_of(work: Work) -> Layer:
    parts: list[Part] = [()]
    forward, backward = Pass(work.forward(), parts), Pass(work.backward(), parts)
    return Layer(parts, Steps(work, parts), forward, backward)


def timeline(work: Work, sizes: Sequence[int], profile: Profile, beside: int | None = None) -> list[Span]:
    """The forward pass; or the backward, with `beside` of the weights' gradients overlapping the last transfers.

    `sizes` count all ranks' tokens.
    """
    layer, tokens, spans, stage_us = layer_of(work), (*sizes, sum(sizes)), list[Span](), 0.0
    for stage, first in (layer.forward if beside is None else layer.backward).stages:
        events = record(stage, first, len(sizes), [beside or 0]).events
        costs, offsets = [dict[int, float]() for _ in tokens], []
        for chunk, row, _, _ in events:
            steps_us = (_step_us(work, step, tokens[chunk], row % 2 == 1, profile) for step in layer.parts[row // 2])
            offsets.append([0.0, *accumulate(steps_us)])
            costs[chunk][row] = offsets[-1][-1]
        ends = play(events, costs)
        for (chunk, row, compute, transfer), own in zip(events, offsets):
            edges = [stage_us + (max(ends[compute], ends[transfer]) + offset) for offset in own]
            for step, times in zip(layer.parts[row // 2], pairwise(edges)):
                spans.append(Span("link" if isinstance(step, Send) else "compute", chunk, *times))
        stage_us += ends[-1]
    return spans


def total_us(work: Work, sizes: Sequence[int], profile: Profile, beside: int | None = None) -> float:
    """The device's time for that timeline, or the host's where launching takes longer."""
    ends_us, host_us = _pass_us(work, tuple(sizes), profile, beside is not None)
    return max(ends_us[min(beside or 0, len(ends_us) - 1)], host_us)


def device_us(work: Work, sizes: Sequence[int], profile: Profile, backward: bool) -> float:
    """The device's time for the forward or the backward pass at its best, however long the host takes to launch it."""
    return min(_pass_us(work, tuple(sizes), profile, backward)[0])


def best_backward(work: Work, sizes: Sequence[int], profile: Profile) -> tuple[float, int]:
    """Its time, and how many of the weights' gradients overlap with the input's reduction.

    Each of those gives up the link's SMs for all of its length, so it pays only while there is a transfer to hide.
    """
    ends_us, host_us = _pass_us(work, tuple(sizes), profile, True)
    return max(min(ends_us), host_us), ends_us.index(min(ends_us))


def forget() -> None:
    """Drops the results for particular token counts, and keeps what is known of each layer."""
    _pass_us.cache_clear()
    _columns.cache_clear()


def _step_us(work: Work, step: Step | Gradient, tokens: int, overlapped: bool, profile: Profile) -> float:
    if isinstance(step, Elementwise):
        return elementwise_us(step, tokens, profile)
    if isinstance(step, Send):
        return profile.link_us(step.kind, work.message_bytes(step.kind, tokens, step.width), overlapped)
    sms = profile.sms - profile.link_sms if overlapped else profile.sms
    if not isinstance(step, Gemm) and is_grouped(step):
        return grouped_us(step, tokens, work.itemsize, sms, profile)
    return gemm_us(*sides(step, tokens), work.itemsize, sms, profile)


@lru_cache(maxsize=64)
def _pass_us(work: Work, sizes: tuple[int, ...], profile: Profile, backward: bool) -> tuple[list[float], float]:
    """The end of the timeline for each `beside`, and the host's time."""
    layer, tokens = layer_of(work), (*sizes, sum(sizes))
    which, columns = layer.backward if backward else layer.forward, _columns(work, tokens[-1], profile)
    if missing := list({*tokens}.difference(columns)):
        columns.update(zip(missing, layer.steps.table(np.array(missing, float), profile).T.tolist()))
    return which.device_us([columns[size] for size in tokens]), which.host_us(len(sizes), profile)


@lru_cache(maxsize=16)
def _columns(work: Work, tokens: int, profile: Profile) -> dict[int, list[float]]:
    """Those of `Steps.table` that the schedules of `tokens` have needed so far, by size. Both passes share them."""
    return {}
