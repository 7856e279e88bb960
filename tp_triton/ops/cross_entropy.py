"""Cross entropy over logits `[tokens, this rank's classes]`. Two numbers a token travel, never the logits.

The result is each token's loss, in fp32 or wider, and zero where not counted.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from tp_triton.comm.groups import link_named
from tp_triton.ops.checks import check_ids
from tp_triton.ops.library import Results, define

_PIECE = 2**26  # elements that are held in fp32 at a time


class Inputs(NamedTuple):
    logits: Tensor
    target: Tensor
    counted: Tensor


class Settings(NamedTuple):
    group: str


class Saved(NamedTuple):
    log_sum: Tensor  # over all ranks' classes
    column: Tensor  # the target among this rank's classes, or -1


def _wide(logits: Tensor) -> torch.dtype:
    return torch.promote_types(logits.dtype, torch.float32)


def _pieces(logits: Tensor, *others: Tensor) -> zip:
    rows = max(1, _PIECE // max(1, logits.shape[1]))
    return zip(*(tensor.split(rows) for tensor in (logits, *others)))


def allocate(inputs: Inputs, settings: Settings, save: bool) -> tuple[Results, Saved | None]:
    logits, target, _ = inputs
    loss = logits.new_empty(target.shape, dtype=_wide(logits))
    return [loss], Saved(torch.empty_like(loss), target.new_empty(target.shape)) if save else None


def forward(inputs: Inputs, settings: Settings, results: Results, saved: Saved | None) -> None:
    logits, target, counted = inputs
    link, (tokens, width) = link_named(settings.group), logits.shape
    link.compare("cross entropy", {"the number of tokens": tokens}, {"the target": target})

    def from_all(mine: Tensor) -> Tensor:
        if link.ranks == 1:
            return mine[None]
        return link.run("all_gather", mine.new_empty((link.ranks, *mine.shape)), mine[None])

    widths = from_all(target.new_full((), width))  # the shards may be uneven, and the host need not know how
    size = widths.sum()
    check_ids(target, ~counted | ((target >= 0) & (target < size)), "target", size)
    column = target - widths[: link.rank].sum()
    column = torch.where(counted & (column >= 0) & (column < width), column, -1)
    mine = logits.new_zeros((2, tokens), dtype=_wide(logits))
    for piece, log_sum in _pieces(logits, mine[0]):
        torch.logsumexp(piece.to(mine.dtype), 1, out=log_sum)
    if width:
        mine[1] = torch.where(column >= 0, logits.gather(1, column.clamp(min=0)[:, None])[:, 0], 0)
    everyone = from_all(mine)
    log_sum = everyone[:, 0].logsumexp(0)
    results[0].copy_(torch.where(counted, log_sum - everyone[:, 1].sum(0), 0))
    if saved is not None:
        saved.log_sum.copy_(log_sum)
        saved.column.copy_(column)


def backward(inputs: Inputs, settings: Settings, saved: Saved, grads: Results, d: Inputs) -> None:
    logits, _, counted = inputs
    if not logits.shape[1]:
        return
    for piece, out, grad, log_sum, column in _pieces(logits, d.logits, torch.where(counted, grads[0], 0), *saved):
        softmax = (piece - log_sum[:, None]).exp_()
        softmax.scatter_add_(1, column.clamp(min=0)[:, None], -(column >= 0).to(softmax.dtype)[:, None])
        torch.mul(softmax, grad[:, None], out=out)


OP = define("cross_entropy", allocate, forward, backward)


def cross_entropy(logits: Tensor, target: Tensor, counted: Tensor, group: str) -> Tensor:
    return OP.apply(Inputs(logits, target, counted), Settings(group))[0]
