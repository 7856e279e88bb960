"""Randomness in a model's own code, such as `F.dropout`, among ranks that may have been seeded alike or apart.

A whole activation needs the same draws on every rank, and a rank's heads or features need draws of their own. A graph
cannot reseed a generator, so modules are given these functions through `uncompiled`.
"""

import threading
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tp_triton.models.runtime.mixins import find
from tp_triton.ops import pairs
from tp_triton.ops.dropout import draw_seed, reseed


class _Thread(threading.local):
    def __init__(self) -> None:
        self.restore: dict[int, Callable[[], Any]] = {}  # by the id of the row layer at which a rank's own draws end


_thread = _Thread()


@cache
def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Not a decorator, since it imports the compiler."""
    return torch.compiler.disable(function, reason="a sharded model's dropout reseeds the generators")


def drops(module: nn.Module, name: str) -> bool:
    """Whether that attribute, a rate or an nn.Dropout, applies now."""
    rate = find(module, name)
    if isinstance(rate, nn.Module):
        return rate.training and getattr(rate, "p", 0) > 0
    return module.training and bool(rate)


def begin_own(row: Any) -> None:
    """From here to the call of that row layer, this rank draws its own numbers."""
    _thread.restore[id(row)] = reseed(row.weight.device, draw_seed("cpu", row.rank))


def end_own(row: nn.Module) -> None:
    if not torch.compiler.is_compiling() and (restore := _thread.restore.pop(id(row), None)):
        restore()


def with_own_seed(forward: Callable[..., Any], row: nn.Module, args: Any, kwargs: Any) -> Any:
    begin_own(row)
    try:
        return forward(*args, **kwargs)
    finally:
        end_own(row)


class BeginsOwnSeed(nn.Module):
    """On the column layer of an MLP whose own code drops some of its features."""

    tp_row: list[Any]  # in a list, or it would become a child
    tp_begin: Callable[..., Any]

    def forward(self, input: Tensor) -> Tensor:
        y = super().forward(input)
        if self.training:
            self.tp_begin(self.tp_row[0])
        return y


class EndsOwnSeed(nn.Module):
    tp_end: Callable[..., Any]

    def forward(self, input: Tensor) -> Tensor:
        if self.training:
            self.tp_end(self)
        return super().forward(input)


def begin_shared(group: str, device: torch.device) -> list[Callable[[], Any]]:
    """Gives every rank's generators a seed of the first rank's. Returns what puts them back. A collective."""
    seed = pairs.from_first_rank(draw_seed("cpu", 0).to(device), group).cpu()
    restores = [reseed(each, seed) for each in {device, torch.device("cpu")}]
    state = np.random.get_state()  # transformers' audio models mask their input with NumPy
    np.random.seed(int(seed) % 2**32)
    return [*restores, lambda: np.random.set_state(state)]


def end_shared(restores: list[Callable[[], Any]]) -> None:
    for restore in restores:
        restore()


class SharesSeed(nn.Module):
    """On a model whose own code draws random numbers in training."""

    tp_seed_group = ""  # none in a new instance of the class, which is dense
    tp_begin: Callable[..., Any]
    tp_end: Callable[..., Any]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not (self.tp_seed_group and self.training):
            return super().forward(*args, **kwargs)
        restores = self.tp_begin(self.tp_seed_group, next(self.parameters()).device)
        try:
            return super().forward(*args, **kwargs)
        finally:
            self.tp_end(restores)
