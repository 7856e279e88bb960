"""The two steps of a cross entropy over one rank's classes, by their kernels or in plain PyTorch.

With a `cap`, both read each logit as `cap * tanh(logit / cap)`. All but the logits and their gradient is contiguous,
and of the `wide` dtype.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from tp_triton.compute.backend import FALLBACK, backend_for
from tp_triton.kernels.loss import Labels, launch_gradient, launch_statistics

_PIECE = 2**19  # elements that the PyTorch versions widen at a time


def wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def statistics(logits: Tensor, labels: Labels, cap: float | None, out: Tensor) -> None:
    """Fills `out [rows, 3]`: the maximum, the sum of `exp(logit - maximum)`, and the logits' sum weighted by `labels`.

    The maximum is never -inf, but at least the lowest finite number.
    """
    lowest = torch.finfo(out.dtype).min
    if not logits.numel():
        out.zero_()[:, 0].fill_(lowest)
    elif backend_for(logits) is not FALLBACK:
        launch_statistics(logits, labels, cap, out)
    else:
        for rows, x in _pieces(logits, cap):
            column, here = _targets(labels.column[rows], x)
            score = torch.where(here, x.gather(1, column), 0)
            if labels.share is not None:
                score = (1 - labels.smoothing) * score + labels.share * x.sum(1, keepdim=True)
            maximum = x.amax(1, keepdim=True).clamp(min=lowest)
            torch.cat([maximum, (x - maximum).exp_().sum(1, keepdim=True), score], 1, out=out[rows])


def gradient(
    logits: Tensor, labels: Labels, cap: float | None, normaliser: Tensor, d_loss: Tensor, out: Tensor
) -> None:
    """Fills `out`, which may be `logits`, and whose columns are adjacent.

    `normaliser [rows, 2]` has the maximum over all ranks' classes, and the log of their sum of `exp(logit - maximum)`.
    """
    if not logits.numel():
        return
    if backend_for(logits) is not FALLBACK:
        launch_gradient(logits, labels, cap, normaliser, d_loss, out)
        return
    for rows, x in _pieces(logits, cap):
        column, here = _targets(labels.column[rows], x)
        grad = (x - normaliser[rows, :1]).sub_(normaliser[rows, 1:]).exp_()
        grad.scatter_add_(1, column, here.to(grad.dtype) * (labels.smoothing - 1))
        if labels.share is not None:
            grad -= labels.share
        if cap is not None:
            grad *= 1 - (x / cap).square_()
        torch.mul(grad, d_loss[rows, None], out=out[rows])


def _pieces(logits: Tensor, cap: float | None) -> Iterator[tuple[slice, Tensor]]:
    """A few rows at a time, widened and capped. They may be views of `logits`."""
    step = len(logits) if logits.is_meta else max(1, _PIECE // logits.shape[1])
    for start in range(0, len(logits), step):
        x = logits[rows := slice(start, start + step)].to(wide(logits))
        yield rows, x if cap is None else (x / cap).tanh_().mul_(cap)


def _targets(column: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    """`[rows, 1]` each: an index that is safe to read, and whether it is the target."""
    safe = column.clamp(0, logits.shape[1] - 1)
    return safe[:, None], (safe == column)[:, None]
