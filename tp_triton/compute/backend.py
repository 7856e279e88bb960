"""The one place that chooses between the Triton kernels and their PyTorch fallbacks."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tp_triton.compute import checked, fallback, grouped_torch
from tp_triton.kernels import dropout, launch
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
    rotary_tables: Callable[..., None]
    dropout: Callable[[Tensor, Tensor, Tensor, float, float], None]
    loss_statistics: Callable[..., None]
    loss_gradient: Callable[..., None]
    pack: Callable[..., None]
    masked: Callable[..., None]
    sort: Callable[..., None]
    combine: Callable[..., None]


TRITON = Backend(
    "triton-interpreter" if INTERPRETED else "triton-cuda",
    tuple(launch.DTYPES),
    checked.activation_backward,
    checked.norm,
    checked.norm_backward,
    checked.rotary,
    checked.rotary_tables,
    dropout.launch_dropout,
    checked.loss_statistics,
    checked.loss_gradient,
    checked.pack,
    checked.masked,
    checked.sort,
    checked.combine,
)
FALLBACK = Backend(
    "torch",
    (*launch.DTYPES, torch.float64),
    fallback.activation_backward,
    fallback.norm,
    fallback.norm_backward,
    fallback.rotary,
    fallback.rotary_tables,
    fallback.dropout,
    fallback.loss_statistics,
    fallback.loss_gradient,
    fallback.pack,
    fallback.masked,
    grouped_torch.sort,
    grouped_torch.combine,
)
ON_CPU = TRITON if INTERPRETED else FALLBACK
dry_runs: list[list[Any]] = []
_plain_runs: list[None] = []  # of the process, not of a thread: on CUDA, backward has a thread of its own


@contextmanager
def without_kernels() -> Iterator[None]:
    """Inside, PyTorch computes everything. For a model's small copy, whose kernels would be compiled for nothing."""
    _plain_runs.append(None)
    try:
        yield
    finally:
        _plain_runs.pop()


@contextmanager
def dry_run() -> Iterator[list[Any]]:
    """Inside, meta tensors compile no kernel. Yields the list that `matmul` adds the arguments of their GEMMs to."""
    dry_runs.append([])
    try:
        yield dry_runs[-1]
    finally:
        dry_runs.pop()


def backend_for(tensor: Tensor) -> Backend:
    if _plain_runs and (tensor.is_cpu or tensor.is_cuda):
        return FALLBACK
    if tensor.is_cpu:
        return ON_CPU
    if tensor.is_cuda:
        return TRITON
    if tensor.is_meta:
        return FALLBACK if dry_runs else TRITON
    raise ValueError(f"tp-triton runs on CUDA devices and on the CPU, not on {tensor.device}")


def forced_gemm() -> str | None:
    """Either "triton" or "cublas", if `TP_TRITON_GEMM` takes the choice from the measurements."""
    value = os.environ.get("TP_TRITON_GEMM") or "auto"
    if value not in ("auto", "triton", "cublas"):
        raise ValueError(f"TP_TRITON_GEMM must be auto, triton or cublas, not {value!r}")
    return None if value == "auto" else value
