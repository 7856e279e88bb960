"""The two steps of a cross entropy over one rank's classes, by their kernels or in plain PyTorch.

With a `cap`, both read each logit as `cap * tanh(logit / cap)`. All but the logits and their gradient is contiguous,
and of the `wide` dtype.
"""

import torch
from torch import Tensor

from tp_triton.compute.backend import backend_for
from tp_triton.kernels.loss import Labels


def wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def statistics(logits: Tensor, labels: Labels, cap: float | None, out: Tensor) -> None:
    """Fills `out [rows, 3]`: the maximum, the sum of `exp(logit - maximum)`, and the logits' sum weighted by `labels`.

    The maximum is never -inf, but at least the lowest finite number.
    """
    if logits.numel():
        backend_for(logits).loss_statistics(logits, labels, cap, out)
    else:
        out.zero_()[:, 0].fill_(torch.finfo(out.dtype).min)


def gradient(
    logits: Tensor, labels: Labels, cap: float | None, normaliser: Tensor, d_loss: Tensor, out: Tensor
) -> None:
    """Fills `out`, which may be `logits`, and whose columns are adjacent.

    `normaliser [rows, 2]` has the maximum over all ranks' classes, and the log of their sum of `exp(logit - maximum)`.
    """
    if logits.numel():
        backend_for(logits).loss_gradient(logits, labels, cap, normaliser, d_loss, out)
