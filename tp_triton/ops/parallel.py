"""What the pipelined layers have in common: their settings, and how a call gets its schedule and its `Flow`."""

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from tp_triton import trace
from tp_triton.comm.groups import link_named
from tp_triton.ops.flow import Flow
from tp_triton.ops.tensors import Adapters
from tp_triton.ops.tokens import Chunk, Tokens, cut
from tp_triton.schedule import chunks as schedules
from tp_triton.schedule.profiles import Profile
from tp_triton.schedule.work import Work

Pass = Literal["inference", "training", "backward"]


class Parallel(NamedTuple):
    """How a layer is spread over its group. It is the same on every rank, but for the rank in the group's key."""

    group: str
    ranks: int
    widths: list[int]  # `Work.widths` of the widest rank
    chunks: int | None = None
    sequence_parallel: bool = False
    reduce_dtype: torch.dtype | None = None
    # If not, a replicated parameter that a rank uses for its own tokens or heads gets only that rank's gradient.
    sums_gradients: bool = True
    frozen: bool = False  # none of its weights is trained, though their adapters may be
    scales: list[float] | None = None  # of each of its `Adapters`
    rates: list[float] | None = None  # of their dropout

    @property
    def slices(self) -> int:
        """How many ranks' tokens a shard has, for each one that a rank holds at full width."""
        return self.ranks if self.sequence_parallel else 1

    @property
    def scattered(self) -> bool:
        """Whether a rank holds only a slice of the tokens."""
        return self.slices > 1


class Description(NamedTuple):
    """One call of a layer, on this rank."""

    work: Work
    shape: Sequence[int]  # `[..., sequence]`, of the tokens that this rank holds at full width
    dtype: torch.dtype  # of the GEMMs


def describe(
    layer: str,
    parallel: Parallel,
    shape: Sequence[int],
    widths: Sequence[int],
    weight: Tensor,
    gated: bool = False,
    adapters: Adapters | None = None,
) -> Description:
    """`shape` is that of the layer's full-width side, and `weight` any of its weights."""
    sizes = weight.itemsize, (parallel.reduce_dtype or weight.dtype).itemsize
    work = Work(layer, shape[-1], tuple(widths), parallel.ranks, gated, parallel.scattered, *sizes, parallel.frozen)
    if adapters is not None:
        ranks = tuple(0 if adapter is None else adapter.a.shape[0] for adapter in adapters.each)
        work = work._replace(adapters=ranks[: len(work.weights())], dropout=any(parallel.rates or ()))
    return Description(work, shape[:-1], weight.dtype)


def begin(
    call: Description, parallel: Parallel, x: Tensor, which: Pass, replicated: dict[str, Tensor | None] | None = None
) -> Flow:
    """`x` is any of the call's tensors. In debug mode, the ranks compare the `replicated` ones."""
    link, work = link_named(parallel.group), call.work
    choice, chunks, found = _plan(work, tuple(parallel.widths), prod(call.shape), parallel.chunks, link.profile, which)
    trace.record(choice)
    reduce_dtype = parallel.reduce_dtype or call.dtype
    facts: dict[str, object] = {
        "the shape of a rank's tokens": [*call.shape, work.hidden],
        "the dtypes": (call.dtype, reduce_dtype),
        "chunks": choice.sizes,
    }
    if work.adapters:
        facts["the adapters' ranks, scales and dropout"] = work.adapters, parallel.scales, parallel.rates
    link.compare(choice.layer, facts, replicated or {}, x if parallel.scattered and which != "backward" else None)
    return Flow(link, x.device, Tokens(call.shape, parallel.slices, chunks), reduce_dtype, found.way, found.beside)


def chunks_of(call: Description, parallel: Parallel, which: Pass) -> list[Chunk]:
    """Those of that pass's `Flow`."""
    profile = link_named(parallel.group).profile
    return _plan(call.work, tuple(parallel.widths), prod(call.shape), parallel.chunks, profile, which)[1]


def forward_pass(saved: object) -> Pass:
    return "inference" if saved is None else "training"


@lru_cache(maxsize=4096)
def _plan(
    work: Work, widths: tuple[int, ...], tokens: int, chunks: int | None, profile: Profile, which: Pass
) -> tuple[trace.ScheduleChoice, list[Chunk], schedules.Schedule]:
    work = work._replace(widths=widths)
    name = work.layer if work.mixture is None else "block of experts"
    if which == "backward":
        name, schedule = f"{name} backward", schedules.plan_backward(work, tokens, chunks, profile)
    else:
        schedule = schedules.plan(work, tokens, chunks, profile, training=which == "training")
    return trace.ScheduleChoice(name, schedule.sizes, schedule.reason), cut(schedule.sizes, work.slices), schedule
