"""The one place that chooses between the Triton kernels and their PyTorch fallbacks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tp_triton import private
from tp_triton.compute import fallback
from tp_triton.kernels import dropout, launch, norm, rotary
from tp_triton.kernels.device import card_of
from tp_triton.kernels.epilogue import Epilogue
from tp_triton.kernels.interpreter import INTERPRETED


class Backend(NamedTuple):
    """GEMMs go through `matmul`, which also chooses their configuration."""

    name: str
    dtypes: tuple[torch.dtype, ...]
    activation_backward: Callable[[Tensor, Tensor, Epilogue], None]
    norm: Callable[..., None]
    norm_backward: Callable[..., None]
    rotary: Callable[..., None]
    dropout: Callable[[Tensor, Tensor, Tensor, float, float], None]


def _norm_backward(
    d_out: Tensor,
    x: Tensor,
    weight: Tensor,
    d_skip: Tensor | None,
    dx: Tensor,
    d_parameters: Sequence[Tensor | None],
    eps: float,
    centre: bool,
    spare_sms: int = 0,
) -> None:
    """Persistent, like the GEMM, so it leaves the same SMs free."""
    sms = max(1, card_of(x.device).sms - spare_sms - private.sm_carveout())
    norm.launch_norm_backward(d_out, x, weight, d_skip, dx, d_parameters, eps, centre, sms)


TRITON = Backend(
    "triton-interpreter" if INTERPRETED else "triton-cuda",
    tuple(launch.DTYPES),
    lambda grad, out, epilogue: launch.launch_finish(grad[None, None], out, epilogue, grad.dtype),
    norm.launch_norm,
    _norm_backward,
    rotary.launch_rotary,
    dropout.launch_dropout,
)
FALLBACK = Backend(
    "torch",
    (*launch.DTYPES, torch.float64),
    fallback.activation_backward,
    fallback.norm,
    fallback.norm_backward,
    fallback.rotary,
    fallback.dropout,
)
ON_CPU = TRITON if INTERPRETED else FALLBACK
dry_runs: list[list[Any]] = []


@contextmanager
def dry_run() -> Iterator[list[Any]]:
    """Inside, meta tensors compile no kernel. Yields the list that `matmul` adds the arguments of their GEMMs to."""
    dry_runs.append([])
    try:
        yield dry_runs[-1]
    finally:
        dry_runs.pop()


def backend_for(tensor: Tensor) -> Backend:
    if tensor.is_cpu:
        return ON_CPU
    if tensor.is_cuda:
        return TRITON
    if tensor.is_meta:
        return FALLBACK if dry_runs else TRITON
    raise ValueError(f"tp-triton runs on CUDA devices and on the CPU, not on {tensor.device}")
