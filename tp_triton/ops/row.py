"""A row-parallel projection: this rank's shard `[..., width]` to the sum over ranks, `[..., hidden]`."""

from typing import NamedTuple

from torch import Tensor

from tp_triton.comm.pipeline import Program
from tp_triton.ops import flops, parallel
from tp_triton.ops.checks import autocast, check_input, check_sequence
from tp_triton.ops.flow import Flow
from tp_triton.ops.gradients import bias_gradient, weight_gradient
from tp_triton.ops.library import Nothing, Op, Results
from tp_triton.ops.parallel import Description, Parallel
from tp_triton.ops.tensors import Linear
from tp_triton.ops.tokens import Chunk, matrix, take


class Inputs(NamedTuple):
    shard: Tensor
    linear: Linear


def _result_shape(inputs: Inputs, settings: Parallel) -> tuple[int, ...]:
    shape = inputs.shard.shape
    tokens = (*shape[:-2], shape[-2] // settings.ranks) if settings.scattered else shape[:-1]
    return (*tokens, inputs.linear.weight.shape[0])


def describe(inputs: Inputs, settings: Parallel) -> Description:
    weight = inputs.linear.weight
    return parallel.describe("row", settings, _result_shape(inputs, settings), weight.shape[1:], weight)


def allocate(inputs: Inputs, settings: Parallel, save: bool) -> tuple[Results, Nothing | None]:
    return [inputs.shard.new_empty(_result_shape(inputs, settings))], Nothing() if save else None


def forward(inputs: Inputs, settings: Parallel, results: Results, saved: Nothing | None) -> None:
    weight, bias = inputs.linear
    flow = parallel.begin(
        describe(inputs, settings), settings, weight, parallel.forward_pass(saved), {"the bias": bias}
    )
    (shard,), out = flow.tokens.to_gathered_order([inputs.shard]), matrix(results[0])
    b = flow.readable(weight).t()
    flow.run(lambda chunk: flow.reduce([(take(shard, chunk.rows), b)], take(out, chunk.held), bias))


def backward(inputs: Inputs, settings: Parallel, saved: Nothing, grads: Results, d: Inputs) -> None:
    run_backward(parallel.begin(describe(inputs, settings), settings, inputs.shard, "backward"), inputs, grads[0], d)


def run_backward(flow: Flow, inputs: Inputs, dy: Tensor, d: Inputs) -> None:
    dy = matrix(dy)
    whole_dy = flow.for_gathering(dy)
    weight = inputs.linear.weight if d.shard is None else flow.readable(inputs.linear.weight)
    d_shards, restore = flow.tokens.in_gathered_order([] if d.shard is None else [d.shard])

    def program(chunk: Chunk) -> Program:
        gathered = yield from flow.gather(take(dy, chunk.held), take(whole_dy, chunk.rows))
        for d_shard in d_shards:
            flow.matmul(gathered, weight, take(d_shard, chunk.rows))

    flow.run(program)
    restore()
    (shard,) = flow.tokens.to_gathered_order([inputs.shard])
    for step in weight_gradient(flow, whole_dy, shard, d.linear):
        step()
    bias_gradient(whole_dy, d.linear)  # every rank has all of dy by now, so all get the same bits


OP = Op("row", allocate, forward, backward, repeatable=True, rehearsed=True)
flops.count(OP, describe, lambda inputs: [(inputs.shard, inputs.linear.weight)])


def row(shard: Tensor, linear: Linear, settings: Parallel) -> Tensor:
    check_input(shard, linear.weight.shape[1], settings.sequence_parallel, "this rank's shard of the layer's input has")
    if settings.scattered:
        check_sequence(shard.shape[-2], settings.ranks)
    return OP.apply(Inputs(*autocast(shard, linear)), settings)[0]
