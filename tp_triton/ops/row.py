"""A row-parallel projection: this rank's stripe `[..., width]` to the sum over ranks, `[..., hidden]`.

Inputs are `stripe, weight, bias`.
"""

from torch import Tensor

from tp_triton.comm.pipeline import Program
from tp_triton.ops.checks import check_input, check_sequence, operands
from tp_triton.ops.flops import Product, count
from tp_triton.ops.flow import Chunk, Flow, matrix, take
from tp_triton.ops.library import Tensors, define
from tp_triton.ops.options import Options


def allocate(inputs: Tensors, options: Options, save: bool) -> list[Tensor]:
    stripe, weight, _ = inputs
    tokens = (*stripe.shape[:-2], stripe.shape[-2] // options.ranks) if options.scattered else stripe.shape[:-1]
    return [stripe.new_empty((*tokens, weight.shape[0]))]


def forward(inputs: Tensors, outputs: list[Tensor], options: Options) -> None:
    _, weight, bias = inputs
    flow = Flow("row", outputs[0], weight.dtype, options, replicated={"the bias": bias})
    (stripe,), out = flow.to_gathered_order(inputs[:1]), matrix(outputs[0])
    flow.run(lambda chunk: flow.reduce([(take(stripe, chunk.rows), weight.t())], take(out, chunk.own), bias))


def backward(grads: Tensors, inputs: Tensors, saved: Tensors, d_inputs: Tensors, options: Options) -> None:
    weight, dy = inputs[1], matrix(grads[0])
    flow = Flow("row", grads[0], weight.dtype, options, backward=True)
    whole_dy = flow.for_gathering(dy)
    d_stripes, restore = flow.in_gathered_order([] if d_inputs[0] is None else d_inputs[:1])

    def program(chunk: Chunk) -> Program:
        gathered = yield from flow.gather(take(dy, chunk.own), take(whole_dy, chunk.rows))
        for d_stripe in d_stripes:
            flow.matmul(gathered, weight, take(d_stripe, chunk.rows))

    flow.run(program)
    restore()
    # Every rank has all of dy by now, so the replicated bias gets its whole gradient, to the same bits.
    flow.weight_gradients(whole_dy, flow.to_gathered_order(inputs[:1])[0], *d_inputs[1:])


def gemms(inputs: Tensors, options: Options) -> list[Product]:
    return [Product(2 * inputs[0].numel() * inputs[1].shape[0], 0, 1)]


_apply = define("row", allocate, forward, backward)
count("row", gemms)


def row(stripe: Tensor, weight: Tensor, bias: Tensor | None, options: Options) -> Tensor:
    check_input(stripe, weight.shape[1], options, "this rank's stripe of the layer's input has")
    if options.scattered:
        check_sequence(stripe.shape[-2], options.ranks)
    return _apply(operands(stripe, (weight, bias)), options)[0]
