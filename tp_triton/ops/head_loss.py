"""A column-parallel head and its cross entropy: `x [..., hidden]` to each token's loss, or zero where not counted.

One buffer holds one chunk's logits at a time. Backward computes them again, and turns them into their gradient there:

    compute   logits 0 | d logits | d x | d weight           | logits 1 | ...
    link                                | reduce 0, gather 1 |
"""

from collections.abc import Callable
from functools import partial
from itertools import zip_longest
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from tp_triton import trace
from tp_triton.comm.groups import link_named
from tp_triton.comm.pipeline import Program
from tp_triton.compute import loss
from tp_triton.kernels.epilogue import Epilogue
from tp_triton.kernels.loss import Labels
from tp_triton.kernels.pitch import new_matrix
from tp_triton.ops import flops, parallel
from tp_triton.ops.checks import autocast
from tp_triton.ops.cross_entropy import Options, combine
from tp_triton.ops.flow import Flow
from tp_triton.ops.library import Op, Results
from tp_triton.ops.parallel import Description, Parallel
from tp_triton.ops.tensors import Linear
from tp_triton.ops.tokens import Chunk, Tokens, cut, matrix, take
from tp_triton.schedule.loss import plan_loss
from tp_triton.schedule.ways import Way
from tp_triton.schedule.work import Needed
from tp_triton.sharding import span


class Inputs(NamedTuple):
    x: Tensor
    target: Tensor  # int64 `[tokens]`, of all ranks
    counted: Tensor
    head: Linear


class Settings(NamedTuple):
    parallel: Parallel
    vocabulary: int
    options: Options = Options()


class Saved(NamedTuple):
    normaliser: Tensor  # as `loss.gradient` takes it, in gathered order


def describe(inputs: Inputs, settings: Settings) -> Description:
    weight = inputs.head.weight
    return parallel.describe("column", settings.parallel, inputs.x.shape, weight.shape[:1], weight)


class _Pass:
    """What the two directions share: the chunks, their labels, and their logits."""

    def __init__(self, name: str, inputs: Inputs, settings: Settings) -> None:
        (x, target, _, self.head), (shared, vocabulary, options) = inputs, settings
        link, shape, self.x = link_named(shared.group), x.shape[:-1], matrix(x)
        sizes, reason = plan_loss(prod(shape), x.shape[-1], shared.slices, shared.chunks)
        trace.record(trace.ScheduleChoice(name, sizes, reason))
        tokens = Tokens(shape, shared.slices, cut(sizes, shared.slices))
        dtype, kind = shared.reduce_dtype or x.dtype, "reduce_scatter" if shared.scattered else "all_reduce"
        messages = {size * shared.slices * x.shape[-1] * dtype.itemsize for size in sizes}
        way = Way(all(link.profile.by_peer(kind, nbytes, copies=1) for nbytes in messages))
        self.flow = Flow(link, x.device, tokens, dtype, way)
        column = self.in_order(target - span(vocabulary, link.ranks, link.rank).start)
        self.labels: Labels = options.labels(column, x.new_full((), vocabulary, dtype=loss.wide(x)))
        self._buffer = new_matrix(x, max(sizes, default=0) * shared.slices, len(self.head.weight))

    def in_order(self, values: Tensor) -> Tensor:
        """A number for each token, in gathered order."""
        return self.flow.tokens.to_gathered_order([values[:, None]])[0][:, 0]

    def gather(self, chunk: Chunk, needed: Needed = Needed.NEXT) -> Program:
        return self.flow.gather(take(self.x, chunk.held), needed=needed)

    def held_logits(self, rows: int) -> Tensor:
        return take(self._buffer, slice(0, rows))

    def logits(self, gathered: Tensor) -> Tensor:
        """They last until the next call."""
        out = self.held_logits(len(gathered))
        self.flow.matmul(gathered, self.head.weight.t(), out, Epilogue(bias=self.head.bias, padded=True))
        return out


def allocate(inputs: Inputs, settings: Settings, save: bool) -> tuple[Results, Saved | None]:
    losses = inputs.x.new_empty(inputs.target.shape, dtype=loss.wide(inputs.x))
    return [losses], Saved(losses.new_empty((*losses.shape, 2))) if save else None


def forward(inputs: Inputs, settings: Settings, results: Results, saved: Saved | None) -> None:
    call, (losses,), x = _Pass("head and loss", inputs, settings), results, inputs.x
    flow = call.flow
    facts = {
        "the shape of a rank's tokens": list(x.shape),
        "the dtypes": (x.dtype, flow.reduce_dtype),
        "chunks": settings.parallel.chunks,
        "the options": settings.options,
    }
    replicated = {"the input": None if flow.scattered else x, "the target": inputs.target, "its mask": inputs.counted}
    flow.link.compare("head and loss", facts, replicated, x if flow.scattered else None)
    statistics = losses.new_empty((len(losses), 3))

    def program(chunk: Chunk) -> Program:
        logits = call.logits((yield from call.gather(chunk)))
        loss.statistics(logits, call.labels.of(chunk.rows), settings.options.cap, statistics[chunk.rows])

    flow.run(program)
    (out,), restore = flow.tokens.in_gathered_order([losses[:, None]])
    out.copy_(combine(flow.link, statistics, saved.normaliser if saved else None)[:, None])
    restore()
    losses.masked_fill_(~inputs.counted, 0)


def backward(inputs: Inputs, settings: Settings, saved: Saved, grads: Results, d: Inputs) -> None:
    call = _Pass("head and loss backward", inputs, settings)
    flow, d_loss = call.flow, call.in_order(torch.where(inputs.counted, grads[0], 0))
    d_bias = None if d.head.bias is None else d_loss.new_zeros(d.head.bias.shape)

    def to_input(chunk: Chunk, gathered: Tensor) -> Program:
        """Leaves the gradient of the chunk's logits in their place."""
        grad, rows = call.logits(gathered), chunk.rows
        loss.gradient(grad, call.labels.of(rows), settings.options.cap, saved.normaliser[rows], d_loss[rows], grad)
        if d_bias is not None:
            d_bias.add_(grad.sum(0, dtype=d_bias.dtype))
        if d.x is not None:
            yield from flow.reduce([(grad, inputs.head.weight)], take(matrix(d.x), chunk.held))

    def frozen(chunk: Chunk) -> Program:
        yield from to_input(chunk, (yield from call.gather(chunk)))

    if d.head.weight is None:
        flow.run(frozen)  # a chunk's reduction overlaps with the next one's GEMMs
    else:
        _with_weight_gradient(call, to_input, d.head.weight)
    if d.head.bias is not None and d_bias is not None:
        d.head.bias.copy_(d_bias)


def _with_weight_gradient(call: _Pass, to_input: Callable[[Chunk, Tensor], Program], d_weight: Tensor) -> None:
    """Each chunk is a run of the pipeline, whose weight gradient overlaps with its reduction and the next gather.

    A run waits for its transfers as it ends, so a chunk's other two GEMMs have all the SMs.
    """
    flow, chunks, gathered = call.flow, call.flow.tokens.chunks, {}
    if not chunks:
        d_weight.zero_()
        return
    in_place = len(chunks) == 1 or d_weight.dtype == loss.wide(d_weight)
    total = d_weight if in_place else torch.empty_like(d_weight, dtype=torch.float32)

    def fetch(chunk: Chunk) -> Program:
        gathered[chunk.number] = yield from call.gather(chunk, Needed.LAST)

    flow.run_programs([fetch(chunks[0])])
    for chunk, following in zip_longest(chunks, chunks[1:]):
        x = gathered.pop(chunk.number)
        epilogue, out = Epilogue(residual=total if chunk.number else None), total if following else d_weight
        step = partial(flow.matmul, call.held_logits(len(x)).t(), x, out, epilogue)
        flow.run_programs([to_input(chunk, x), *([fetch(following)] if following else [])], [step])


OP = Op("head_loss", allocate, forward, backward, rehearsed=True)
flops.count(OP, describe, lambda inputs: [(inputs.x, inputs.head.weight)], recomputes=True)


def head_loss(x: Tensor, target: Tensor, counted: Tensor, head: Linear, settings: Settings) -> Tensor:
    x, head = autocast(x, head)
    return OP.apply(Inputs(x, target, counted, head), settings)[0]
