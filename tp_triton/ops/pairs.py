"""Differentiable collectives for use between layers. Each moves a tensor one way forward, and its gradient back.

A replicated tensor has the same gradient on every rank, so the reverse of a gather is a slice, not a sum.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tp_triton.comm.groups import link_named, place_in
from tp_triton.comm.link import Link
from tp_triton.kernels.config import cdiv
from tp_triton.ops.library import Op, Results, refuse_second_order, refuse_transforms
from tp_triton.sharding import span

_SMALL = 2**20  # elements. Past this, sending a tensor in fp32 would cost more than an all-reduce of its own.
# The gradient of a sum is the same on every rank already.
_REVERSE = {"slice": "all_gather", "all_gather": "slice", "reduce_scatter": "all_gather"}


class Inputs(NamedTuple):
    x: Tensor


class Settings(NamedTuple):
    group: str
    move: str
    dim: int
    size: torch.SymInt  # the full length of `dim`


def allocate(inputs: Inputs, settings: Settings, save: bool) -> tuple[Results, None]:
    shape: list[Any] = list(inputs.x.shape)
    size: Any = settings.size
    if settings.move == "all_gather":
        shape[settings.dim] = size
    elif settings.move in ("slice", "reduce_scatter"):
        rank, ranks = place_in(settings.group)
        step = cdiv(size, ranks)  # `span`, for sizes that may be symbolic
        shape[settings.dim] = torch.sym_min((rank + 1) * step, size) - torch.sym_min(rank * step, size)
    return [inputs.x.new_empty(shape)], None


def forward(inputs: Inputs, settings: Settings, results: Results, saved: None) -> None:
    (x,), (out,), (group, move, dim, _), size = inputs, results, settings, int(settings.size)
    if move == "slice":
        rank, ranks = place_in(group)
        share = span(size, ranks, rank)
        out.copy_(x.narrow(dim, share.start, len(share)))
        return
    link, shape = link_named(group), list(out.shape if move == "all_gather" else x.shape)
    link.compare(move, {"the full shape": shape, "the dtype": x.dtype}, {}, x if dim == -2 else None)
    if move == "all_gather":
        gather_over(link, x, dim, size, out)
    elif move == "reduce_scatter":
        by_rank = x.unflatten(dim, (link.ranks, size // link.ranks)).movedim(dim - 1, 0).contiguous()
        link.run("reduce_scatter", out.view(-1), by_rank.view(-1))
    else:
        link.run("all_reduce" if move == "all_reduce" else "broadcast", out.copy_(x))


def reverse(settings: Settings) -> Settings | None:
    group, move, dim, size = settings
    return Settings(group, _REVERSE[move], dim, size) if move in _REVERSE else None


OP = Op("move", allocate, forward, reverse=reverse, sends_forward=lambda settings: settings.move != "slice")


def gather_over(link: Link, x: Tensor, dim: int, size: int, out: Tensor | None = None) -> Tensor:
    """Joins the ranks' pieces, which follow `torch.chunk`. It is not differentiable."""
    shape = list(x.shape)
    shape[dim] = step = cdiv(size, link.ranks)
    padded = x.contiguous()
    if x.shape[dim] != step:  # gloo refuses uneven pieces
        padded = x.new_zeros(shape)
        padded.narrow(dim, 0, x.shape[dim]).copy_(x)
    pieces = x.new_empty((link.ranks, *shape))
    link.run("all_gather", pieces.view(-1), padded.view(-1))
    lengths = [len(span(size, link.ranks, rank)) for rank in range(link.ranks)]
    return torch.cat(
        [piece.narrow(dim, 0, length) for piece, length in zip(pieces, lengths)], dim, out=out
    ).contiguous()


def _move(x: Tensor, move: str, group: str, dim: int = -1, size: Any = 0) -> Tensor:
    refuse_transforms()
    return OP.apply(Inputs(x), Settings(group, move, dim, size))[0] if group else x


def sum_gradient(x: Tensor, group: str) -> Tensor:
    """`x` itself. For a replicated tensor that each rank uses in its own way, so that their gradients add."""
    if x.requires_grad:
        refuse_transforms()
    return sum_together([x], group, x.dtype)[0]


class _SumTogether(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, group: str, dtype: torch.dtype, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.group, ctx.dtype = group, dtype
        return tuple([tensor.view_as(tensor) for tensor in tensors])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_order()
        dtype = grads[0].dtype if all([grad.dtype == grads[0].dtype for grad in grads]) else ctx.dtype  # cast together
        terms = [grad.flatten().to(dtype) for grad in grads]
        together = (torch.cat(terms) if len(terms) > 1 else terms[0]).to(ctx.dtype)
        sums = sum_partials(together, ctx.group).to(dtype).split([grad.numel() for grad in grads])
        return None, None, *[total.view_as(grad).to(grad.dtype) for total, grad in zip(sums, grads)]


def sum_together(tensors: Sequence[Tensor], group: str, dtype: torch.dtype) -> list[Tensor]:
    """`sum_gradient` of each, with one all-reduce in `dtype` for all of them."""
    trained = [place for place, tensor in enumerate(tensors) if tensor.requires_grad]
    if not (group and trained and torch.is_grad_enabled()):
        return list(tensors)
    summed = dict(zip(trained, _SumTogether.apply(group, dtype, *[tensors[place] for place in trained])))
    return [summed.get(place, tensor) for place, tensor in enumerate(tensors)]


def sum_gradients(tensors: Sequence[Tensor], group: str) -> list[Tensor]:
    """`sum_gradient` of each, with one all-reduce in fp32 for all that are small."""
    if not group or not torch.is_grad_enabled():
        return list(tensors)
    small = [place for place, tensor in enumerate(tensors) if tensor.requires_grad and tensor.numel() < _SMALL]
    together = dict(zip(small, sum_together([tensors[place] for place in small], group, torch.float32)))
    return [together[place] if place in together else sum_gradient(x, group) for place, x in enumerate(tensors)]


def from_first_rank(x: Tensor, group: str) -> Tensor:
    """The first rank's `x`, which has no gradient."""
    return _move(x, "broadcast", group)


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
