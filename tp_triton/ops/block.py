"""All of a transformer block after the attention core, as one token pipeline:

    h = x + o_proj(attended)           the first reduction, behind an earlier chunk's MLP
    y = h + mlp(norm(h))               the second, behind a later chunk's

Under autocast `x`, the norm's parameters, `h` and `y` keep their own dtypes.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from tp_triton.comm.pipeline import Program
from tp_triton.compute.backend import backend_for
from tp_triton.ops import flops, mlp, norm, parallel, row
from tp_triton.ops.checks import autocast
from tp_triton.ops.library import Results, define
from tp_triton.ops.parallel import Description, Parallel
from tp_triton.ops.tensors import Block
from tp_triton.ops.tokens import Chunk, matrix, take
from tp_triton.schedule.work import Needed


class Inputs(NamedTuple):
    x: Tensor
    attended: Tensor  # this rank's heads, over the whole sequence
    block: Block


class Settings(NamedTuple):
    parallel: Parallel
    activation: str
    eps: float
    centre: bool  # LayerNorm, not RMSNorm


class Saved(NamedTuple):
    h: Tensor
    normed: Tensor
    mlp: mlp.Saved


def describe(inputs: Inputs, settings: Settings) -> Description:
    o_proj, _, (first, up, _) = inputs.block
    widths = o_proj.weight.shape[1], first.weight.shape[0]
    return parallel.describe("block", settings.parallel, inputs.x.shape, widths, o_proj.weight, up is not None)


def allocate(inputs: Inputs, settings: Settings, save: bool) -> tuple[Results, Saved | None]:
    x, attended, block = inputs
    y = x.new_empty(x.shape, dtype=torch.promote_types(x.dtype, attended.dtype))
    if not save:
        return [y], None
    shards = mlp.new_saved(x, block.mlp, settings.parallel.slices)
    return [y], Saved(torch.empty_like(y), attended.new_empty(x.shape), shards)


def forward(inputs: Inputs, settings: Settings, results: Results, saved: Saved | None) -> None:
    x, y, block = matrix(inputs.x.contiguous()), matrix(results[0]), inputs.block
    scale, shift = norm.packed(block.norm)
    replicated = {
        "norm2's weight": scale,
        "norm2's bias": shift,
        "o_proj's bias": block.o_proj.bias,
        "the MLP's output bias": block.mlp.out.bias,
    }
    flow = parallel.begin(describe(inputs, settings), settings.parallel, x, parallel.forward_pass(saved), replicated)
    (attended,) = flow.tokens.to_gathered_order([inputs.attended])
    o_weight, inner = flow.readable(block.o_proj.weight), mlp.readable(flow, block.mlp)

    def program(chunk: Chunk) -> Program:
        out = take(y, chunk.held)
        branch = out.new_empty(out.shape, dtype=flow.reduce_dtype)
        products = [(take(attended, chunk.rows), o_weight.t())]
        yield from flow.reduce(products, branch, block.o_proj.bias, needed=Needed.NEXT)
        if saved is None:
            h, normed = torch.empty_like(out), attended.new_empty(out.shape)
        else:
            h, normed = take(matrix(saved.h), chunk.held), take(matrix(saved.normed), chunk.held)
        backend_for(x).norm(take(x, chunk.held), scale, shift, normed, settings.eps, settings.centre, branch, h)
        shards = None if saved is None else saved.mlp
        steps = mlp.forward_steps(flow, chunk, mlp.Inputs(normed, inner), settings.activation, shards, out, skip=h)
        del branch, normed
        yield from steps

    flow.run(program)


def backward(inputs: Inputs, settings: Settings, saved: Saved, grads: Results, d: Inputs) -> None:
    (dy,), (h, normed, shards), block = grads, saved, inputs.block
    flow = parallel.begin(describe(inputs, settings), settings.parallel, h, "backward")
    d_normed = torch.empty_like(normed)
    mlp_inputs, d_mlp_inputs = mlp.Inputs(normed, block.mlp), mlp.Inputs(d_normed, d.block.mlp)
    mlp.run_backward(flow, mlp_inputs, settings.activation, shards, dy.to(normed.dtype), d_mlp_inputs)

    dh = d.x if d.x is not None and d.x.dtype == h.dtype else torch.empty_like(h)
    norm_settings = norm.Settings(settings.parallel.group, settings.parallel.scattered, settings.eps, settings.centre)
    norm.run_backward(norm.Inputs(h, block.norm), norm_settings, d_normed, dy, norm.Inputs(dh, d.block.norm))
    if d.x is not None and d.x is not dh:
        d.x.copy_(dh)

    projection, d_projection = row.Inputs(inputs.attended, block.o_proj), row.Inputs(d.attended, d.block.o_proj)
    row.run_backward(flow, projection, dh.to(normed.dtype), d_projection)


OP = define("block", allocate, forward, backward, repeatable=True)
flops.count(
    OP, describe, lambda inputs: [(inputs.attended, inputs.block.o_proj.weight), *mlp.operands(True, inputs.block.mlp)]
)


def block(x: Tensor, attended: Tensor, weights: Block, settings: Settings) -> Tensor:
    mlp.check(weights.mlp, settings.activation)
    norm.check(x, weights.norm, settings.parallel.sequence_parallel)
    shapes = [list(weights.o_proj.weight.shape), list(weights.mlp.out.weight.shape)]
    if shapes[0] != [x.shape[-1], attended.shape[-1]] or shapes[1][0] != x.shape[-1]:
        raise ValueError(
            f"o_proj and the MLP's output layer, whose shards have the shapes {shapes}, do not fit "
            f"{attended.shape[-1]} features from attention and a hidden size of {x.shape[-1]}"
        )
    attended, (o_proj, inner) = autocast(attended, (weights.o_proj, weights.mlp))
    return OP.apply(Inputs(x, attended, Block(o_proj, weights.norm, inner)), settings)[0]
