"""Dropout among ranks that may have been seeded alike or apart.

Each call draws a seed from PyTorch's default generator, which activation checkpointing rewinds. A replicated tensor
uses the first rank's seed, and a sharded one mixes its rank into its own.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tp_triton.compute.backend import backend_for
from tp_triton.ops import pairs
from tp_triton.ops.checks import check_dtype, check_tensor
from tp_triton.ops.library import empty_like, refuse_second_order, refuse_transforms, register

_RANK_STRIDE = 0x9E3779B97F4A7  # differs in the low 32 bits too, which are all that the CPU's generator reads


def default_generator(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


def draw_seed(device: torch.device | str, rank: int) -> Tensor:
    return torch.randint(2**62, (1,), device=device) + rank * _RANK_STRIDE


def _run(x: Tensor, seed: Tensor, p: float) -> Tensor:
    out = empty_like(x)
    backend_for(x).dropout(x.contiguous(), out, seed, p, 1 / (1 - p) if p < 1 else 0.0)
    return out


_op = register("dropout", "(Tensor x, Tensor seed, float p) -> Tensor", _run, lambda x, *_: empty_like(x))


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, seed: Tensor, p: float) -> Tensor:
        ctx.p = p
        ctx.save_for_backward(seed)
        return _op(x, seed, p)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_order()
        return _op(grad, ctx.saved_tensors[0], ctx.p), None, None


def dropout(x: Tensor, p: float, group: str, rank: int, sharded: bool) -> Tensor:
    check_tensor("the input", x)
    check_dtype(x)
    refuse_transforms()
    seed = draw_seed(x.device, rank) if sharded else pairs.from_first_rank(draw_seed(x.device, 0), group)
    return _Dropout.apply(x, seed, p)


def reseed(device: torch.device, seed: Tensor) -> Callable[[], Any]:
    """Makes PyTorch's own dropout follow `seed`, a CPU tensor. Returns what puts the generator back as it was."""
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise NotImplementedError("PyTorch's dropout in a sharded model cannot be captured in a CUDA graph")
    generator = default_generator(device)
    state = generator.get_state()
    generator.manual_seed(int(seed))
    return partial(generator.set_state, state)


@contextmanager
def seeded(device: torch.device, seed: Tensor) -> Iterator[None]:
    restore = reseed(device, seed)
    try:
        yield
    finally:
        restore()
