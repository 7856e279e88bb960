"""Differentiable collectives for use between layers. Each moves a tensor one way forward, and its gradient back.

A replicated tensor has the same gradient on every rank, so the reverse of a gather is a slice, not a sum.
"""

from typing import Any

import torch
from torch import Tensor

from tp_triton import private
from tp_triton.comm import agreement
from tp_triton.comm.link import Link, link_named
from tp_triton.kernels.config import cdiv
from tp_triton.ops.library import refuse_second_order, refuse_transforms, register
from tp_triton.sharding import span

_REVERSE = {
    "keep": "all_reduce",
    "all_reduce": "keep",
    "slice": "all_gather",
    "all_gather": "slice",
    "reduce_scatter": "all_gather",
}


def _allocate(x: Tensor, move: str, group: str, dim: int, size: int) -> Tensor:
    link = link_named(group)
    shape: list[Any] = list(x.shape)
    if move == "all_gather":
        shape[dim] = size
    elif move != "all_reduce":
        step = cdiv(size, link.ranks)  # `span`, for sizes that may be symbolic
        shape[dim] = torch.sym_min((link.rank + 1) * step, size) - torch.sym_min(link.rank * step, size)
    return x.new_empty(shape)


def _run(x: Tensor, move: str, group: str, dim: int, size: int) -> Tensor:
    """`size` is the whole length of `dim`; or, for an all-reduce, a tag or 0."""
    link, out = link_named(group), _allocate(x, move, group, dim, size)
    if move == "slice":
        return out.copy_(x.narrow(dim, span(size, link.ranks, link.rank).start, out.shape[dim]))
    facts = {"the whole shape": (out if move == "all_gather" else x).shape, "the dtype": x.dtype}
    agreement.compare(link, move, facts, {}, x if dim == -2 else None)
    if move == "all_reduce":
        return _sum_tagged(link, x, size, out) if size else link.run("all_reduce", out.copy_(x))
    if move == "reduce_scatter":
        by_rank = x.unflatten(dim, (link.ranks, size // link.ranks)).movedim(dim - 1, 0).contiguous()
        link.run("reduce_scatter", out.view(-1), by_rank.view(-1))
        return out
    shape = list(x.shape)
    shape[dim] = step = cdiv(size, link.ranks)
    padded = x.contiguous()
    if x.shape[dim] != step:  # gloo refuses uneven pieces
        padded = x.new_zeros(shape)
        padded.narrow(dim, 0, x.shape[dim]).copy_(x)
    pieces = x.new_empty((link.ranks, *shape))
    link.run("all_gather", pieces.view(-1), padded.view(-1))
    lengths = [len(span(size, link.ranks, rank)) for rank in range(link.ranks)]
    return torch.cat([piece.narrow(dim, 0, length) for piece, length in zip(pieces, lengths)], dim, out=out)


def _sum_tagged(link: Link, x: Tensor, tag: int, out: Tensor) -> Tensor:
    """The tag's bits are summed with `x`, which shows whether every rank sent the same one."""
    bits = (tag >> torch.arange(32, device=x.device) & 1).to(x.dtype)
    total, tags = link.run("all_reduce", torch.cat([x.flatten(), bits])).split([x.numel(), 32])
    message = "the ranks summed different gradients with one another: they ran, or were compiled, in different orders"
    private.assert_on_device((tags == bits * link.ranks).all(), message)
    return out.copy_(total.view(x.shape))


_op = register("move", "(Tensor x, str move, str group, int dim, SymInt size) -> Tensor", _run, _allocate)


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, move: str, group: str, dim: int, size: int) -> Tensor:
        ctx.move, ctx.group, ctx.dim, ctx.size = move, group, dim, size
        return x.view_as(x) if move == "keep" else _op(x, move, group, dim, size)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_order()
        move = _REVERSE[ctx.move]
        return grad if move == "keep" else _op(grad, move, ctx.group, ctx.dim, ctx.size), None, None, None, None


def _move(x: Tensor, move: str, group: str, dim: int = -1, size: int = 0) -> Tensor:
    refuse_transforms()
    return _Move.apply(x, move, group, dim, size) if group else x


def sum_gradient(x: Tensor, group: str, tag: int = 0) -> Tensor:
    """`x` itself. For a replicated tensor that each rank uses in its own way, so that their gradients add.

    Nothing waits for a parameter's gradient, so ranks that compile different graphs might order two such sums
    differently. A 32-bit `tag` for each parameter turns that into an error.
    """
    return _move(x, "keep", group, -1, tag) if x.requires_grad else x


def sum_partials(x: Tensor, group: str) -> Tensor:
    return _move(x, "all_reduce", group)


def scatter_partials(x: Tensor, group: str) -> Tensor:
    """This rank's slice of the sequence, of the sum. The sequence must divide evenly."""
    return _move(x, "reduce_scatter", group, -2, x.shape[-2])


def split(x: Tensor, group: str, dim: int) -> Tensor:
    """`dim` counts from the end."""
    return _move(x, "slice", group, dim, x.shape[dim])


def gather(x: Tensor, group: str, dim: int, size: int) -> Tensor:
    return _move(x, "all_gather", group, dim, size)
