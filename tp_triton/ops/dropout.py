"""Dropout among ranks that may have been seeded alike or apart.

Each call draws a seed from PyTorch's default generator, which activation checkpointing rewinds. A replicated tensor
uses the first rank's seed, and a sharded one mixes its rank into its own.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tp_triton.compute.backend import backend_for
from tp_triton.ops import pairs
from tp_triton.ops.checks import check_dtype, check_tensor
from tp_triton.ops.library import Op, Results, empty_like, refuse_transforms

_RANK_STRIDE = 0x9E3779B97F4A7  # differs in the low 32 bits too, which are all that the CPU's generator reads


def default_generator(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


def draw_seed(device: torch.device | str, rank: int) -> Tensor:
    return torch.randint(2**62, (1,), device=device) + rank * _RANK_STRIDE


class Inputs(NamedTuple):
    x: Tensor
    seed: Tensor


class Settings(NamedTuple):
    group: str  # empty, since nothing is sent
    p: float


def allocate(inputs: Inputs, settings: Settings, save: bool) -> tuple[Results, None]:
    return [empty_like(inputs.x)], None


def forward(inputs: Inputs, settings: Settings, results: Results, saved: None) -> None:
    (x, seed), p = inputs, settings.p
    backend_for(x).dropout(x.contiguous(), results[0], seed, p, 1 / (1 - p) if p < 1 else 0.0)


OP = Op("dropout", allocate, forward, reverse=lambda settings: settings)


def dropout(x: Tensor, p: float, group: str, rank: int, sharded: bool) -> Tensor:
    check_tensor("the input", x)
    check_dtype(x)
    refuse_transforms()
    seed = draw_seed(x.device, rank) if sharded else pairs.from_first_rank(draw_seed(x.device, 0), group)
    return OP.apply(Inputs(x, seed), Settings("", p))[0]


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
