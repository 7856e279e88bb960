"""A residual add and the norm after it, as one kernel each way: `total = x + branch`, and `norm(total)`.

Training saves the total, and neither of its terms. The parameters' gradients are those of this rank's tokens.
"""

from typing import Any

import torch
from torch import Tensor

from tp_triton.compute.backend import backend_for
from tp_triton.ops import norm
from tp_triton.ops.checks import check_dtype
from tp_triton.ops.library import empty_like, refuse_second_order, refuse_transforms, register
from tp_triton.ops.tensors import Norm
from tp_triton.ops.tokens import matrix


def _allocate(x: Tensor, branch: Tensor, weight: Tensor, bias: Any, eps: float, centre: bool, dtype: Any) -> Any:
    return x.new_empty(x.shape, dtype=dtype), x.new_empty(x.shape, dtype=torch.promote_types(x.dtype, branch.dtype))


def _forward(x: Tensor, branch: Tensor, weight: Tensor, bias: Any, eps: float, centre: bool, dtype: Any) -> Any:
    out, total = _allocate(x, branch, weight, bias, eps, centre, dtype)
    x, branch, weights = matrix(x.contiguous()), matrix(branch.contiguous()), norm.packed(Norm(weight, bias))
    backend_for(x).norm(x, *weights, matrix(out), eps, centre, branch, matrix(total))
    return out, total


def _new_gradients(d_out: Tensor, d_total: Any, total: Tensor, weight: Tensor, bias: Any, *_: Any) -> list[Tensor]:
    return [empty_like(tensor) for tensor in (total, weight, bias) if tensor is not None]


def _backward(d_out: Tensor, d_total: Any, total: Tensor, weight: Tensor, bias: Any, eps: float, centre: bool) -> Any:
    grads = _new_gradients(d_out, d_total, total, weight, bias)
    inputs, d = norm.Inputs(total, Norm(weight, bias)), norm.Inputs(grads[0], Norm(*grads[1:]))
    norm.run_backward(inputs, norm.Settings("", False, eps, centre), d_out, d_total, d)
    return grads


_NORM = "Tensor weight, Tensor? bias, float eps, bool centre"
_op = register(
    "add_norm", f"(Tensor x, Tensor branch, {_NORM}, ScalarType dtype) -> (Tensor, Tensor)", _forward, _allocate
)
_backward_op = register(
    "add_norm_backward",
    f"(Tensor d_out, Tensor? d_total, Tensor total, {_NORM}) -> Tensor[]",
    _backward,
    _new_gradients,
)


class _AddNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, branch: Tensor, weight: Tensor, bias: Any, settings: Any) -> tuple[Tensor, ...]:
        out, total = _op(x, branch, weight, bias, settings.eps, settings.centre, settings.dtype)
        ctx.settings = settings
        ctx.save_for_backward(total, weight, bias)
        return (out, total) if settings.residual else (out,)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, d_total: Tensor | None = None) -> tuple[Tensor | None, ...]:
        refuse_second_order()
        grad, d_weight, *d_bias = _backward_op(
            d_out, d_total, *ctx.saved_tensors, ctx.settings.eps, ctx.settings.centre
        )
        return grad, grad, d_weight, d_bias[0] if d_bias else None, None


def add_norm(x: Tensor, branch: Tensor, weights: Norm, settings: norm.Settings) -> tuple[Tensor, ...]:
    """The norm of the total and, with `settings.residual`, the total. `settings.dtype` must be given."""
    norm.check(x, weights, False)
    check_dtype(branch)
    if branch.shape != x.shape or branch.device != x.device:
        raise ValueError(f"a branch {list(branch.shape)} on {branch.device} does not fit {list(x.shape)} on {x.device}")
    refuse_transforms()
    return _AddNorm.apply(x, branch, weights.weight, weights.bias, settings)
