"""The MLP, plain or gated: `(activation(x W1ᵀ + b1) * (x W_upᵀ + b_up)) W2ᵀ + b2`, summed over the ranks.

Inputs are `x` and then `Weights`. Training saves `x` and the pre-activation stripes; backward rebuilds the rest.
"""

from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tp_triton.comm.pipeline import HAND_OVER, Needed, Program
from tp_triton.kernels.epilogue import Epilogue
from tp_triton.ops.checks import check_activation, check_input, operands
from tp_triton.ops.column import new_bias_grads
from tp_triton.ops.flops import Product, count
from tp_triton.ops.flow import Chunk, Flow, matrix, take
from tp_triton.ops.library import Tensors, define, empty_like
from tp_triton.ops.options import Options


class Weights(NamedTuple):
    """This rank's parameters, or their gradients. None where there is none."""

    w1: Any  # [stripe, hidden]; the gate, if there is a `w_up`
    b1: Any
    w_up: Any
    b_up: Any
    w2: Any  # [hidden, stripe]
    b2: Any  # whole on every rank

    @property
    def gated(self) -> bool:
        return self.w_up is not None


def new_stripes(x: Tensor, w: Weights, options: Options) -> list[Tensor]:
    tokens = prod(x.shape[:-1]) * options.fan
    return [w.w1.new_empty((tokens, w.w1.shape[0])) for _ in range(1 + w.gated)]


def forward_steps(
    flow: Flow,
    chunk: Chunk,
    x: Tensor,
    w: Weights,
    activation: str | None,
    stripes: Tensors,
    out: Tensor,
    skip: Tensor | None = None,
) -> Program:
    """`x`, `out` and `skip` are the chunk's own rows. `stripes` are whole, and there are none in inference."""
    x = yield from flow.gather(x)
    hidden = x.new_empty(x.shape[0], w.w1.shape[0])
    pre, up = _two([take(stripe, chunk.rows) for stripe in stripes])
    flow.matmul(
        x, w.w1.t(), hidden, Epilogue(activation, w.b1, w.b_up, pre=pre, up=up), w.w_up.t() if w.gated else None
    )
    yield HAND_OVER
    products = [(hidden, w.w2.t())]
    del x, hidden  # or each chunk would keep them until the end
    yield from flow.reduce(products, out, w.b2, skip)


def run_backward(
    flow: Flow, dy: Tensor, x: Tensor, w: Weights, activation: str | None, stripes: Tensors, dx: Any, dw: Weights
) -> None:
    """The input's gradient is reduced behind the weight gradients."""
    d_stripes = [torch.empty_like(stripe) for stripe in stripes]
    hidden = None if dw.w2 is None else torch.empty_like(stripes[0])
    needs_x = dw.w1 is not None or dw.w_up is not None
    whole_dy, whole_x = flow.for_gathering(dy), flow.for_gathering(x) if needs_x else x
    sums = None if dw.b1 is None and dw.b_up is None else new_bias_grads(stripes[0], len(flow.chunks), len(stripes))

    def program(chunk: Chunk) -> Program:
        gathered = yield from flow.gather(take(dy, chunk.own), take(whole_dy, chunk.rows))
        if needs_x:
            yield from flow.gather(take(x, chunk.own), take(whole_x, chunk.rows), Needed.MEANWHILE)
        pre, up = _two([take(stripe, chunk.rows) for stripe in stripes])
        d_pre, d_up = _two([take(stripe, chunk.rows) for stripe in d_stripes])
        epilogue = Epilogue(
            activation, pre=pre, up=up, backward=True, d_up=d_up,
            hidden=None if hidden is None else take(hidden, chunk.rows),
            bias_grads=None if sums is None else sums[chunk.number],
        )  # fmt: skip
        flow.matmul(gathered, w.w2, d_pre, epilogue)
        if dx is not None:
            yield HAND_OVER
            yield from flow.reduce([(d_pre, w.w1), (d_up, w.w_up)][: len(stripes)], take(dx, chunk.own))

    def meanwhile() -> None:
        flow.weight_gradients(whole_dy, stripes[0] if hidden is None else hidden, dw.w2, dw.b2)
        for way, (d_stripe, d_weight, d_bias) in enumerate(zip(d_stripes, (dw.w1, dw.w_up), (dw.b1, dw.b_up))):
            flow.weight_gradients(d_stripe, whole_x, d_weight)
            if sums is not None and d_bias is not None:
                d_bias.copy_(sums[:, way].sum(0))

    flow.run(program, meanwhile)


def _two(tensors: list[Tensor]) -> list[Any]:
    return [*tensors, None, None][:2]


def allocate(inputs: Tensors, options: Options, save: bool) -> list[Tensor]:
    x = inputs[0]
    return [empty_like(x), *(new_stripes(x, Weights(*inputs[1:]), options) if save else ())]


def forward(inputs: Tensors, outputs: list[Tensor], options: Options) -> None:
    x, w, out = matrix(inputs[0]), Weights(*inputs[1:]), matrix(outputs[0])
    replicated = {"the input": None if options.scattered else x, "the output bias": w.b2}
    flow = Flow("mlp", inputs[0], x.dtype, options, gated=w.gated, replicated=replicated)
    flow.run(lambda c: forward_steps(flow, c, take(x, c.own), w, options.activation, outputs[1:], take(out, c.own)))


def backward(grads: Tensors, inputs: Tensors, saved: Tensors, d_inputs: Tensors, options: Options) -> None:
    x, w = inputs[0], Weights(*inputs[1:])
    flow = Flow("mlp", x, x.dtype, options, gated=w.gated, backward=True)
    dx = None if d_inputs[0] is None else matrix(d_inputs[0])
    run_backward(flow, matrix(grads[0]), matrix(x), w, options.activation, saved, dx, Weights(*d_inputs[1:]))


def gemms(inputs: Tensors, options: Options) -> list[Product]:
    x, w = inputs[0], Weights(*inputs[1:])
    flops = 2 * x.numel() * options.fan * w.w1.shape[0]
    return [Product(flops, 0, 1), Product(flops * w.gated, 0, 3), Product(flops, None, 5)]


_apply = define("mlp", allocate, forward, backward)
count("mlp", gemms)


def mlp(x: Tensor, w: Weights, options: Options) -> Tensor:
    check_activation(options.activation)
    check_input(x, w.w1.shape[1], options)
    return _apply(operands(x, w), options)[0]
