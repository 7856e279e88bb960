"""Rotary positions on this rank's queries and keys, `[batch, sequence, heads * head_dim]`. It saves only positions."""

from typing import NamedTuple

from torch import Tensor

from tp_triton.compute.backend import backend_for
from tp_triton.ops.library import Op, Results, empty_like
from tp_triton.ops.tokens import matrix


class Inputs(NamedTuple):
    q: Tensor
    k: Tensor
    positions: Tensor | None


class Settings(NamedTuple):
    group: str  # empty, since nothing is sent
    head_dim: int
    theta: float
    direction: int


def allocate(inputs: Inputs, settings: Settings, save: bool) -> tuple[Results, None]:
    return [empty_like(inputs.q), empty_like(inputs.k)], None


def forward(inputs: Inputs, settings: Settings, results: Results, saved: None) -> None:
    q, k, positions = inputs
    if q.numel() or k.numel():
        rows = [m if m.stride(1) == 1 else m.contiguous() for m in (matrix(q), matrix(k))]
        places = None if positions is None else positions.expand(q.shape[:2])
        backend_for(q).rotary(*rows, *map(matrix, results), places, q.shape[1], *settings[1:])


def reverse(settings: Settings) -> Settings:
    return Settings("", settings.head_dim, settings.theta, -settings.direction)


OP = Op("rotary", allocate, forward, reverse=reverse, count_results=lambda inputs, settings: 2, repeatable=True)


def rotate(q: Tensor, k: Tensor, positions: Tensor | None, head_dim: int, theta: float) -> Results:
    """`positions` broadcasts to `[batch, sequence]`. None counts from 0."""
    return OP.apply(Inputs(q, k, positions), Settings("", head_dim, theta, 1))
