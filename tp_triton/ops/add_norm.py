"""A residual add and the norm after it, as one kernel each way: `total = x + branch`, and `norm(total)`.

Training saves the total, and neither of its terms. The parameters' gradients are those of this rank's tokens.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tp_triton.compute.backend import backend_for
from tp_triton.ops import norm
from tp_triton.ops.checks import check_dtype
from tp_triton.ops.library import Op, Results
from tp_triton.ops.tensors import Norm
from tp_triton.ops.tokens import matrix


class Inputs(NamedTuple):
    x: Tensor
    norm: Norm
    branch: Tensor


class Saved(NamedTuple):
    total: Tensor | None  # unless it is a result


def _new_total(inputs: Inputs) -> Tensor:
    return inputs.x.new_empty(inputs.x.shape, dtype=torch.promote_types(inputs.x.dtype, inputs.branch.dtype))


def allocate(inputs: Inputs, settings: norm.Settings, save: bool) -> tuple[Results, Saved | None]:
    out = inputs.x.new_empty(inputs.x.shape, dtype=settings.dtype)
    if settings.residual:
        return [out, _new_total(inputs)], None
    return [out], Saved(_new_total(inputs)) if save else None


def forward(inputs: Inputs, settings: norm.Settings, results: Results, saved: Saved | None) -> None:
    total: Any = results[1] if settings.residual else saved.total if saved else _new_total(inputs)
    x, branch, weights = matrix(inputs.x.contiguous()), matrix(inputs.branch.contiguous()), norm.packed(inputs.norm)
    backend_for(x).norm(x, *weights, matrix(results[0]), settings.eps, settings.centre, branch, matrix(total))


def backward(inputs: Inputs, settings: norm.Settings, saved: Saved, grads: Results, d: Inputs) -> None:
    d_total = grads[1] if settings.residual else None
    norm.run_backward(norm.Inputs(inputs.x, inputs.norm), settings, grads[0], d_total, norm.Inputs(d.x, d.norm))


OP = Op("add_norm", allocate, forward, backward, count_results=lambda _, settings: 1 + settings.residual, adds=True)


def add_norm(x: Tensor, branch: Tensor, weights: Norm, settings: norm.Settings) -> Results:
    """The norm of the total and, with `settings.residual`, the total. `settings.dtype` must be given."""
    norm.check(x, weights, False)
    check_dtype(branch)
    if branch.shape != x.shape or branch.device != x.device:
        raise ValueError(f"a branch {list(branch.shape)} on {branch.device} does not fit {list(x.shape)} on {x.device}")
    # With no group, since it sends nothing.
    alone = norm.Settings("", False, settings.eps, settings.centre, settings.residual, settings.dtype)
    return OP.apply(Inputs(x, weights, branch), alone)
