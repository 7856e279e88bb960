"""The one place that chooses between the Triton kernels and their PyTorch twins."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from tp_triton import twin
from tp_triton.kernels import dropout, launch, norm
from tp_triton.kernels.epilogue import Epilogue
from tp_triton.kernels.interpreter import INTERPRETED


class Backend(NamedTuple):
    """GEMMs go through `matmul`, which also chooses their configuration."""

    name: str
    dtypes: tuple[torch.dtype, ...]
    activation_backward: Callable[[Tensor, Tensor, Epilogue], None]
    norm: Callable[..., None]
    norm_backward: Callable[..., Tensor]
    dropout: Callable[[Tensor, Tensor, Tensor, float, float], None]


TRITON = Backend(
    "triton-interpreter" if INTERPRETED else "triton-cuda",
    tuple(launch.DTYPES),
    lambda grad, out, epilogue: launch.launch_finish(grad[None, None], out, epilogue, grad.dtype),
    norm.launch_norm,
    norm.launch_norm_backward,
    dropout.launch_dropout,
)
TWIN = Backend(
    "torch", (*launch.DTYPES, torch.float64), twin.activation_backward, twin.norm, twin.norm_backward, twin.dropout
)
ON_CPU = TRITON if INTERPRETED else TWIN


def backend_for(tensor: Tensor) -> Backend:
    if tensor.is_cpu:
        return ON_CPU
    if tensor.is_cuda or tensor.is_meta:
        return TRITON
    raise ValueError(f"tp-triton runs on CUDA devices and on the CPU, not on {tensor.device}")
