"""Rotary positions on this rank's queries and keys: from positions, or from a model's tables of cosines and sines.

Backward needs neither the queries nor the keys, so they are not saved.
"""

from typing import NamedTuple

import torch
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
    """On `[batch, sequence, heads * head_dim]`. `positions` broadcasts to `[batch, sequence]`. None counts from 0."""
    return OP.apply(Inputs(q, k, positions), Settings("", head_dim, theta, 1))


class TableInputs(NamedTuple):
    q: Tensor  # [batch, heads, sequence, head_dim]
    k: Tensor | None
    cos: Tensor  # [batch or 1, sequence, half or 2 * half]
    sin: Tensor


class TableSettings(NamedTuple):
    group: str
    width: int  # of the tables for each pair of features: 1 or 2
    transposed: bool
    by_token: bool  # a result's memory is in the projections' order, with the heads inside the tokens
    dtype: torch.dtype | None  # of the results
    given_dtype: torch.dtype | None


def allocate_for_tables(inputs: TableInputs, settings: TableSettings, save: bool) -> tuple[Results, None]:
    def result(x: Tensor) -> Tensor:
        if not settings.by_token:
            return x.new_empty(x.shape, dtype=settings.dtype)
        _, heads, length, size = x.shape
        return x.new_empty_strided(x.shape, (length * heads * size, size, heads * size, 1), dtype=settings.dtype)

    return [result(x) for x in inputs[:2] if x is not None], None


def forward_by_tables(inputs: TableInputs, settings: TableSettings, results: Results, saved: None) -> None:
    if any([result.numel() for result in results]):
        q, k, cos, sin = [x if x is None or x.stride(-1) == 1 else x.contiguous() for x in inputs]
        k_out, half = None if k is None else results[1], inputs.cos.shape[2] // settings.width
        backend_for(inputs.q).rotary_tables(q, k, results[0], k_out, cos, sin, half, settings.transposed)


def transpose(settings: TableSettings) -> TableSettings:
    """The gradients are on their way to the projections, which then need not copy them."""
    return TableSettings("", settings.width, not settings.transposed, True, settings.given_dtype, settings.dtype)


TABLES_OP = Op(
    "rotary_tables", allocate_for_tables, forward_by_tables, reverse=transpose, repeatable=True,
    count_results=lambda inputs, settings: 1 if inputs.k is None else 2,
)  # fmt: skip


def rotate_by_tables(inputs: TableInputs, width: int, by_token: bool, dtype: torch.dtype) -> Results:
    """The tables get no gradient. Features beyond those that they cover pass unchanged."""
    # Slices of one projection overlap, and so cannot be replayed. At one token a copy costs the host less than that.
    if inputs.k is not None and inputs.k.shape[2] == 1 and not inputs.k.is_contiguous():
        inputs = TableInputs(inputs.q, inputs.k.contiguous(), inputs.cos, inputs.sin)
    return TABLES_OP.apply(inputs, TableSettings("", width, False, by_token, dtype, inputs.q.dtype))
