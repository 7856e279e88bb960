"""LayerNorm or RMSNorm over the last dimension."""

from typing import NamedTuple

import torch
from torch import Tensor

from tp_triton.comm.groups import link_named
from tp_triton.compute.backend import backend_for
from tp_triton.ops.checks import check_device, check_dtype, check_input
from tp_triton.ops.library import Nothing, Op, Results, empty_like
from tp_triton.ops.tensors import Norm
from tp_triton.ops.tokens import matrix


class Inputs(NamedTuple):
    x: Tensor
    norm: Norm


class Settings(NamedTuple):
    group: str
    scattered: bool  # each rank sees only its own tokens, so the parameters' gradients are summed
    eps: float
    centre: bool  # LayerNorm, not RMSNorm
    residual: bool = False  # the input is a second result, and its gradient is added in the norm's backward kernel
    dtype: torch.dtype | None = None  # of the result, if not the input's


def packed(norm: Norm) -> Norm:
    return Norm(norm.weight.contiguous(), None if norm.bias is None else norm.bias.contiguous())


def allocate(inputs: Inputs, settings: Settings, save: bool) -> tuple[Results, Nothing | None]:
    return [inputs.x.new_empty(inputs.x.shape, dtype=settings.dtype)], Nothing() if save else None


def forward(inputs: Inputs, settings: Settings, results: Results, saved: Nothing | None) -> None:
    x, (weight, bias) = matrix(inputs.x.contiguous()), packed(inputs.norm)
    link_named(settings.group).compare("norm", {}, {"the weight": weight, "the bias": bias})
    backend_for(x).norm(x, weight, bias, matrix(results[0]), settings.eps, settings.centre)


def backward(inputs: Inputs, settings: Settings, saved: Nothing, grads: Results, d: Inputs) -> None:
    run_backward(inputs, settings, grads[0], grads[1] if settings.residual else None, d)


def run_backward(inputs: Inputs, settings: Settings, d_out: Tensor, d_skip: Tensor | None, d: Inputs) -> None:
    """`d_skip` is the gradient of a residual that bypasses the norm, and is added to the input's."""
    x, d_out, weight = matrix(inputs.x.contiguous()), matrix(d_out.contiguous()), inputs.norm.weight.contiguous()
    d_skip = None if d_skip is None else matrix(d_skip.contiguous())
    dx = empty_like(x) if d.x is None else matrix(d.x)
    summed = settings.scattered and any(grad is not None for grad in d.norm)
    sums = x.new_empty((2, x.shape[1]), dtype=torch.promote_types(x.dtype, torch.float32)) if summed else None
    d_parameters = d.norm if sums is None else (sums[0], sums[1])
    backend_for(x).norm_backward(d_out, x, weight, d_skip, dx, d_parameters, settings.eps, settings.centre)
    if sums is not None:
        link_named(settings.group).run("all_reduce", sums)
        for place, grad in enumerate(d.norm):
            if grad is not None:
                grad.copy_(sums[place])


OP = Op(
    "norm",
    allocate,
    forward,
    backward,
    sends_forward=lambda settings: False,
    returns_input=lambda settings: settings.residual,
    repeatable=True,
)


def check(x: Tensor, norm: Norm, sequence_parallel: bool) -> None:
    check_input(x, norm.weight.shape[0], sequence_parallel)
    check_dtype(x)
    check_device(x, norm.weight)


def norm(x: Tensor, weights: Norm, settings: Settings) -> Results:
    check(x, weights, settings.scattered)
    return OP.apply(Inputs(x, weights), settings)
