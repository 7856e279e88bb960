"""Cross entropy over logits `[tokens, this rank's classes]`. Two numbers a token travel, never the logits.

Inputs are `logits, target, counted`. The result is each token's loss, in fp32 or wider, and zero where not counted.
"""

import torch
from torch import Tensor

from tp_triton.comm import agreement
from tp_triton.comm.link import link_named
from tp_triton.ops.checks import check_ids
from tp_triton.ops.library import Tensors, define
from tp_triton.ops.options import Options

_PIECE = 2**26  # elements that are held in fp32 at a time


def _wide(logits: Tensor) -> torch.dtype:
    return torch.promote_types(logits.dtype, torch.float32)


def _pieces(logits: Tensor, *others: Tensor) -> zip:
    rows = max(1, _PIECE // max(1, logits.shape[1]))
    return zip(*(tensor.split(rows) for tensor in (logits, *others)))


def allocate(inputs: Tensors, options: Options, save: bool) -> list[Tensor]:
    logits, target, _ = inputs
    loss = logits.new_empty(target.shape, dtype=_wide(logits))
    return [loss, torch.empty_like(loss), target.new_empty(target.shape)] if save else [loss]


def forward(inputs: Tensors, outputs: list[Tensor], options: Options) -> None:
    logits, target, counted = inputs
    link, (tokens, width) = link_named(options.group), logits.shape
    agreement.compare(link, "cross entropy", {"the number of tokens": tokens}, {"the target": target})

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
    for output, value in zip(outputs, (torch.where(counted, log_sum - everyone[:, 1].sum(0), 0), log_sum, column)):
        output.copy_(value)


def backward(grads: Tensors, inputs: Tensors, saved: Tensors, d_inputs: Tensors, options: Options) -> None:
    logits, _, counted = inputs
    if not logits.shape[1]:
        return
    for piece, out, grad, log_sum, column in _pieces(logits, d_inputs[0], torch.where(counted, grads[0], 0), *saved):
        softmax = (piece - log_sum[:, None]).exp_()
        softmax.scatter_add_(1, column.clamp(min=0)[:, None], -(column >= 0).to(softmax.dtype)[:, None])
        torch.mul(softmax, grad[:, None], out=out)


_apply = define("cross_entropy", allocate, forward, backward)


def cross_entropy(logits: Tensor, target: Tensor, counted: Tensor, options: Options) -> Tensor:
    return _apply([logits, target, counted], options)[0]
