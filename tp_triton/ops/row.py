"""A row-parallel projection: this rank's shard `[..., width]` to the sum over ranks, `[..., hidden]`."""

from math import prod
from typing import Any, NamedTuple

from torch import Tensor

from tp_triton.comm.pipeline import Program
from tp_triton.ops import flops, lora, parallel
from tp_triton.ops.checks import autocast, check_input, check_sequence
from tp_triton.ops.flow import NO_TERM, Flow
from tp_triton.ops.gradients import bias_gradient, weight_gradient
from tp_triton.ops.library import Op, Results
from tp_triton.ops.lora import Lora
from tp_triton.ops.parallel import Description, Parallel
from tp_triton.ops.tensors import Adapters, Linear
from tp_triton.ops.tokens import Chunk, matrix, take


class Inputs(NamedTuple):
    shard: Tensor
    linear: Linear
    adapters: Adapters | None = None


class Saved(NamedTuple):
    low: Tensor | None  # LoRA's `u`


def _result_shape(inputs: Inputs, settings: Parallel) -> tuple[int, ...]:
    shape = inputs.shard.shape
    tokens = (*shape[:-2], shape[-2] // settings.ranks) if settings.scattered else shape[:-1]
    return (*tokens, inputs.linear.weight.shape[0])


def describe(inputs: Inputs, settings: Parallel) -> Description:
    weight = inputs.linear.weight
    shape = _result_shape(inputs, settings)
    return parallel.describe("row", settings, shape, weight.shape[1:], weight, adapters=inputs.adapters)


def allocate(inputs: Inputs, settings: Parallel, save: bool) -> tuple[Results, Saved | None]:
    shard = inputs.shard
    saved = Saved(lora.new_low(shard, prod(shard.shape[:-1]), inputs.adapters, range(1))) if save else None
    return [shard.new_empty(_result_shape(inputs, settings))], saved


def forward(inputs: Inputs, settings: Parallel, results: Results, saved: Saved | None) -> None:
    weight, bias = inputs.linear
    flow = parallel.begin(
        describe(inputs, settings), settings, weight, parallel.forward_pass(saved), {"the bias": bias}
    )
    (shard,), out = flow.tokens.to_gathered_order([inputs.shard]), matrix(results[0])
    b = flow.readable(weight).t()
    group = Lora(flow, settings, inputs.adapters).forward(0, [inputs.linear], saved.low if saved else None, row=True)

    def program(chunk: Chunk) -> Program:
        rows = take(shard, chunk.rows)
        term = NO_TERM if group is None else group.term(rows, chunk.rows)
        yield from flow.reduce([(rows, b)], take(out, chunk.held), bias, term=term)

    flow.run(program)


def backward(inputs: Inputs, settings: Parallel, saved: Saved, grads: Results, d: Inputs) -> None:
    flow = parallel.begin(describe(inputs, settings), settings, inputs.shard, "backward")
    run_backward(flow, settings, inputs, saved, grads[0], d)


def run_backward(flow: Flow, settings: Parallel, inputs: Inputs, saved: Saved, dy: Tensor, d: Inputs) -> None:
    flow, dy = flow.uncut(), matrix(dy)
    group = Lora(flow, settings, inputs.adapters).backward(0, [inputs.linear], saved.low, row=True)
    for_a = group is not None and group.wants(d.adapters, 0)
    whole_dy = flow.for_gathering(dy)
    weight = inputs.linear.weight if d.shard is None else flow.readable(inputs.linear.weight)
    d_shards, restore = flow.tokens.in_gathered_order([] if d.shard is None else [d.shard])

    def program(chunk: Chunk) -> Program:
        gathered = yield from flow.gather(take(dy, chunk.held), take(whole_dy, chunk.rows))
        term = group.term([gathered], chunk.rows) if group and (d_shards or for_a) else NO_TERM
        for d_shard in d_shards:
            flow.add_up([(gathered, weight)], take(d_shard, chunk.rows), term=term)

    flow.run(program)
    restore()
    shard = flow.tokens.to_gathered_order([inputs.shard])[0] if for_a or d.linear.weight is not None else None
    steps = weight_gradient(flow, whole_dy, shard, d.linear)
    for step in steps + (group.gradients(shard, [whole_dy], d.adapters) if group else []):
        step()
    bias_gradient(whole_dy, d.linear)  # every rank has all of dy by now, so all get the same bits


def reads(inputs: Inputs, settings: Parallel) -> tuple[list[bool], Any] | None:
    if not settings.frozen or inputs.linear.weight.requires_grad:
        return None
    return [lora.trains(inputs.adapters, range(1), 0)], (lora.trains(inputs.adapters, range(1), 1),)


OP = Op("row", allocate, forward, backward, reads=reads, repeatable=True, rehearsed=True)
flops.count(OP, describe, lambda inputs: [(inputs.shard, inputs.linear.weight)])


def row(shard: Tensor, linear: Linear, settings: Parallel, adapters: Adapters | None = None) -> Tensor:
    check_input(shard, linear.weight.shape[1], settings.sequence_parallel, "this rank's shard of the layer's input has")
    if settings.scattered:
        check_sequence(shard.shape[-2], settings.ranks)
    if adapters is not None:
        lora.check(adapters, [linear])
    return OP.apply(Inputs(*autocast(shard, linear), adapters), settings)[0]
