"""All of a transformer block after the attention core, as one token pipeline:

    h = x + o_proj(attended)           the first reduction, behind an earlier chunk's MLP
    y = h + mlp(norm(h))               the second, behind a later chunk's

Each of the two branches may have a norm of its own, and a scale, before it is added.
Under autocast `x`, the norms' parameters, `h` and `y` keep their own dtypes.
"""

from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tp_triton.comm.pipeline import Program
from tp_triton.compute.backend import backend_for
from tp_triton.ops import flops, lora, mlp, norm, parallel, row
from tp_triton.ops.checks import autocast
from tp_triton.ops.flow import NO_TERM, Flow, Rest
from tp_triton.ops.library import Op, Results, empty_like
from tp_triton.ops.lora import Lora
from tp_triton.ops.parallel import Description, Parallel
from tp_triton.ops.tensors import Adapters, Block, Norm
from tp_triton.ops.tokens import Chunk, matrix, take
from tp_triton.schedule.work import Needed


class Inputs(NamedTuple):
    x: Tensor
    attended: Tensor  # this rank's heads, over the whole sequence
    block: Block
    adapters: Adapters | None = None


class Settings(NamedTuple):
    parallel: Parallel
    activation: str
    eps: float
    centre: bool  # LayerNorm, not RMSNorm
    scale: float = 1.0  # of both branches


class Saved(NamedTuple):
    h: Tensor
    normed: Tensor
    branches: Tensor  # `[count, tokens, hidden]`: the input of `after_attention`, then of `after_mlp`, where they exist
    mlp: mlp.Saved
    o_low: Tensor | None  # LoRA's `u`


def describe(inputs: Inputs, settings: Settings) -> Description:
    o_proj, (first, up, _) = inputs.block.o_proj, inputs.block.mlp
    widths = o_proj.weight.shape[1], first.weight.shape[0]
    gated = up is not None
    return parallel.describe("block", settings.parallel, inputs.x.shape, widths, o_proj.weight, gated, inputs.adapters)


def allocate(inputs: Inputs, settings: Settings, save: bool) -> tuple[Results, Saved | None]:
    x, attended, block, adapters = inputs
    y = x.new_empty(x.shape, dtype=torch.promote_types(x.dtype, attended.dtype))
    if not save:
        return [y], None
    shards = mlp.new_saved(mlp.Inputs(x, block.mlp, adapters), settings.parallel.slices, first=1)
    low = lora.new_low(attended, prod(attended.shape[:-1]), adapters, range(1))
    count = (block.after_attention is not None) + (block.after_mlp is not None)
    branches = attended.new_empty((count, prod(x.shape[:-1]), x.shape[-1]))
    return [y], Saved(torch.empty_like(y), attended.new_empty(x.shape), branches, shards, low)


def replicated(inputs: Inputs) -> dict[str, Tensor | None]:
    block = inputs.block
    return {
        "norm2's weight": block.norm.weight,
        "norm2's bias": block.norm.bias,
        "o_proj's bias": block.o_proj.bias,
        "the MLP's output bias": block.mlp.out.bias,
    }


def forward(inputs: Inputs, settings: Settings, results: Results, saved: Saved | None) -> None:
    call, which = describe(inputs, settings), parallel.forward_pass(saved)
    flow = parallel.begin(call, settings.parallel, inputs.x, which, replicated(inputs))
    run_forward(flow, inputs, settings, results[0], saved)


def run_forward(
    flow: Flow,
    inputs: Inputs,
    settings: Settings,
    y: Tensor,
    saved: Saved | None,
    experts: Callable[[Chunk, Tensor, Tensor], Rest] | None = None,
) -> None:
    """`experts` add to the MLP's result. They are given its input and its activated shard, which they may scale."""
    x, y, block = matrix(inputs.x.contiguous()), matrix(y), inputs.block
    scale, shift = norm.packed(block.norm)
    (attended,) = flow.tokens.to_gathered_order([inputs.attended])
    o_weight, o_bias, inner = flow.readable(block.o_proj.weight), block.o_proj.bias, mlp.readable(flow, block.mlp)
    adapted, shards = Lora(flow, settings.parallel, inputs.adapters), None if saved is None else saved.mlp
    o_group = adapted.forward(0, [block.o_proj], None if saved is None else saved.o_low, row=True)
    column_group, out_group = mlp.groups(adapted, inner, shards, first=1)

    def finished(branch: Tensor, after: Norm | None, kept: int, chunk: Chunk) -> Tensor:
        """A summed branch, as it is added. `kept` is its place in `saved.branches`."""
        if after is not None:
            source = branch if saved is None else take(saved.branches[kept], chunk.held).copy_(branch)
            branch = torch.empty_like(branch)
            backend_for(x).norm(source, *norm.packed(after), branch, settings.eps, settings.centre)
        return branch if settings.scale == 1 else branch.mul_(settings.scale)

    def program(chunk: Chunk) -> Program:
        out = take(y, chunk.held)
        branch = out.new_empty(out.shape, dtype=flow.reduce_dtype)
        products = [(take(attended, chunk.rows), o_weight.t())]
        term = NO_TERM if o_group is None else o_group.term(products[0][0], chunk.rows)
        branch = yield from flow.reduce(products, branch, o_bias, needed=Needed.NEXT, anywhere=True, term=term)
        branch = finished(branch, block.after_attention, 0, chunk)
        if saved is None:
            h, normed = torch.empty_like(out), attended.new_empty(out.shape)
        else:
            h, normed = take(matrix(saved.h), chunk.held), take(matrix(saved.normed), chunk.held)
        backend_for(x).norm(take(x, chunk.held), scale, shift, normed, settings.eps, settings.centre, branch, h)
        normed = yield from flow.gather(normed)
        products = mlp.first_half(flow, chunk, mlp.Inputs(normed, inner), settings.activation, shards, column_group)
        rest = None if experts is None else experts(chunk, normed, products[0][0])
        del normed
        plain = block.after_mlp is None and settings.scale == 1
        term = NO_TERM if out_group is None else out_group.term(products[0][0], chunk.rows)
        branch, skip = (out, h) if plain else (torch.empty_like(branch), None)
        branch = yield from flow.reduce(
            products, branch, inner.out.bias, skip, anywhere=not plain, term=term, rest=rest
        )
        if not plain:
            torch.add(h, finished(branch, block.after_mlp, -1, chunk), out=out)

    flow.run(program)


def backward(inputs: Inputs, settings: Settings, saved: Saved, grads: Results, d: Inputs) -> None:
    flow = parallel.begin(describe(inputs, settings), settings.parallel, saved.h, "backward")
    run_backward(flow, inputs, settings, saved, grads[0], d)


def run_backward(
    flow: Flow,
    inputs: Inputs,
    settings: Settings,
    saved: Saved,
    dy: Tensor,
    d: Inputs,
    experts: Callable[[Flow], mlp.Beside] | None = None,
) -> None:
    (h, normed, branches, shards, o_low), block, shared = saved, inputs.block, settings.parallel
    summed = shared.scattered and shared.sums_gradients
    norm_settings = norm.Settings(shared.group, summed, settings.eps, settings.centre)

    def of_branch(grad: Tensor, after: Norm | None, d_after: Any, kept: int) -> Tensor:
        """The gradient of a summed branch, from that of what it was added to."""
        grad = grad if settings.scale == 1 else grad * settings.scale
        if after is None:
            return grad.to(normed.dtype)
        result = empty_like(normed)
        norm.run_backward(norm.Inputs(branches[kept], after), norm_settings, grad, None, norm.Inputs(result, d_after))
        return result

    d_o_adapter = d.adapters.first if d.adapters else None
    in_attention = _any(d.attended, *d.block.o_proj, *d_o_adapter or (), *d.block.after_attention or ())
    d_normed: Any = empty_like(normed) if in_attention or _any(d.x, *d.block.norm) else None
    d_branch = of_branch(dy, block.after_mlp, d.block.after_mlp, -1)
    given, wanted = mlp.Inputs(normed, block.mlp, inputs.adapters), mlp.Inputs(d_normed, d.block.mlp, d.adapters)
    mlp.run_backward(flow, given, mlp.Settings(shared, settings.activation), shards, d_branch, wanted, 1, experts)
    del d_branch
    if d_normed is None:
        return

    dh = d.x if d.x is not None and d.x.dtype == h.dtype else torch.empty_like(h)
    norm.run_backward(norm.Inputs(h, block.norm), norm_settings, d_normed, dy, norm.Inputs(dh, d.block.norm))
    if d.x is not None and d.x is not dh:
        d.x.copy_(dh)

    if in_attention:
        d_branch = of_branch(dh, block.after_attention, d.block.after_attention, 0)
        projection = row.Inputs(inputs.attended, block.o_proj, inputs.adapters)
        d_projection = row.Inputs(d.attended, d.block.o_proj, d.adapters)
        row.run_backward(flow, shared, projection, row.Saved(o_low), d_branch, d_projection)


def _any(*grads: Tensor | None) -> bool:
    return any(grad is not None for grad in grads)


def reads(inputs: Inputs, settings: Settings) -> tuple[list[bool], Any] | None:
    if not settings.parallel.frozen:
        return None
    normed, shards = mlp.flags(inputs.block.mlp, inputs.adapters, first=1)
    attended = inputs.block.o_proj.weight.requires_grad or lora.trains(inputs.adapters, range(1), 0)
    return [False, attended], (True, normed, True, shards, lora.trains(inputs.adapters, range(1), 1))


def operands(inputs: Inputs) -> list[tuple[Any, Any]]:
    """As `flops.count` takes them."""
    return [(inputs.attended, inputs.block.o_proj.weight), *mlp.operands(True, inputs.block.mlp)]


OP = Op("block", allocate, forward, backward, reads=reads, repeatable=True, rehearsed=True)
flops.count(OP, describe, operands)


def block(x: Tensor, attended: Tensor, weights: Block, settings: Settings, adapters: Adapters | None = None) -> Tensor:
    return OP.apply(checked(x, attended, weights, settings, adapters), settings)[0]


def checked(x: Tensor, attended: Tensor, weights: Block, settings: Settings, adapters: Adapters | None) -> Inputs:
    """And cast, as autocast would."""
    mlp.check(weights.mlp, settings.activation)
    for each in (weights.norm, weights.after_attention, weights.after_mlp):
        if each is not None:
            norm.check(x, each, settings.parallel.sequence_parallel)
    shapes = [list(weights.o_proj.weight.shape), list(weights.mlp.out.weight.shape)]
    if shapes[0] != [x.shape[-1], attended.shape[-1]] or shapes[1][0] != x.shape[-1]:
        raise ValueError(
            f"o_proj and the MLP's output layer, whose shards have the shapes {shapes}, do not fit "
            f"{attended.shape[-1]} features from attention and a hidden size of {x.shape[-1]}"
        )
    if adapters is not None:
        linears = [weights.o_proj, *weights.mlp.columns, weights.mlp.out]
        lora.check(adapters, linears, None if weights.mlp.up is None else 1)
    attended, (o_proj, inner) = autocast(attended, (weights.o_proj, weights.mlp))
    cast = Block(o_proj, weights.norm, inner, weights.after_attention, weights.after_mlp)
    return Inputs(x, attended, cast, adapters)
