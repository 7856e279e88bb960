"""All of a transformer block after the attention core, as one token pipeline:

    h = x + attended W_oᵀ + b_o        the first reduction, behind an earlier chunk's MLP
    y = h + mlp(norm(h))               the second, behind a later chunk's

Inputs are `x, norm weight, norm bias, attended, W_o, b_o` and then the MLP's `Weights`. Under autocast the first three,
`h` and `y` keep their own dtypes.
"""

import torch
from torch import Tensor

from tp_triton.comm.pipeline import Needed, Program
from tp_triton.compute.backend import backend_for
from tp_triton.ops import mlp, norm, row
from tp_triton.ops.checks import check_activation, operands
from tp_triton.ops.flops import Product, count
from tp_triton.ops.flow import Chunk, Flow, matrix, take
from tp_triton.ops.library import Tensors, define
from tp_triton.ops.options import Options


def allocate(inputs: Tensors, options: Options, save: bool) -> list[Tensor]:
    x, attended = inputs[0], inputs[3]
    y = x.new_empty(x.shape, dtype=torch.promote_types(x.dtype, attended.dtype))
    if not save:
        return [y]
    h, normed = torch.empty_like(y), attended.new_empty(x.shape)
    return [y, h, normed, *mlp.new_stripes(x, mlp.Weights(*inputs[6:]), options)]


def forward(inputs: Tensors, outputs: list[Tensor], options: Options) -> None:
    x, scale, shift = norm.packed(inputs[:3])
    w_o, b_o, w = inputs[4], inputs[5], mlp.Weights(*inputs[6:])
    replicated = {"norm2's weight": scale, "norm2's bias": shift, "o_proj's bias": b_o, "the MLP's output bias": w.b2}
    flow = Flow("block", x, w_o.dtype, options, gated=w.gated, replicated=replicated)
    (attended,), x, y = flow.to_gathered_order(inputs[3:4]), matrix(x), matrix(outputs[0])
    kept = [matrix(tensor) for tensor in outputs[1:3]]

    def program(chunk: Chunk) -> Program:
        out = take(y, chunk.own)
        branch = out.new_empty(out.shape, dtype=flow.reduce_dtype)
        yield from flow.reduce([(take(attended, chunk.rows), w_o.t())], branch, b_o, needed=Needed.NEXT)
        h, normed = [take(t, chunk.own) for t in kept] or [torch.empty_like(out), attended.new_empty(out.shape)]
        backend_for(x).norm(take(x, chunk.own), scale, shift, normed, options.eps, options.centre, branch, h)
        steps = mlp.forward_steps(flow, chunk, normed, w, options.activation, outputs[3:], out, skip=h)
        del branch, normed
        yield from steps

    flow.run(program)


def backward(grads: Tensors, inputs: Tensors, saved: Tensors, d_inputs: Tensors, options: Options) -> None:
    (dy,), (h, normed, *stripes), w = grads, saved, mlp.Weights(*inputs[6:])
    flow = Flow("block", h, normed.dtype, options, gated=w.gated, backward=True)
    d_normed, dh = torch.empty_like(normed), torch.empty_like(h)
    mlp.run_backward(
        flow, matrix(dy.to(normed.dtype)), matrix(normed), w, options.activation, stripes,
        matrix(d_normed), mlp.Weights(*d_inputs[6:]),
    )  # fmt: skip
    if d_inputs[0] is not None and d_inputs[0].dtype == h.dtype:
        dh = d_inputs[0]
    norm.backward([d_normed, dy], [h, *inputs[1:3]], [], [dh, *d_inputs[1:3]], options)
    if d_inputs[0] is not None and d_inputs[0] is not dh:
        d_inputs[0].copy_(dh)
    row.backward([dh.to(normed.dtype)], inputs[3:6], [], d_inputs[3:6], options._replace(widths=options.widths[:1]))


def gemms(inputs: Tensors, options: Options) -> list[Product]:
    (projection,), inner = row.gemms(inputs[3:6], options), mlp.gemms([inputs[0], *inputs[6:]], options)
    return [Product(projection.flops, 3, 4), *(Product(flops, None, 5 + weight) for flops, _, weight in inner)]


_apply = define("block", allocate, forward, backward)
count("block", gemms)


def block(x: Tensor, norm_parameters: Tensors, attended: Tensor, parameters: Tensors, options: Options) -> Tensor:
    """`parameters` are `W_o, b_o` and the MLP's."""
    check_activation(options.activation)
    norm.check(x, norm_parameters[0], options)
    return _apply([x, *norm_parameters, *operands(attended, parameters)], options)[0]
