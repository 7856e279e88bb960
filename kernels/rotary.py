"""Rotary positions on the queries and the keys together. Feature i pairs with i + half, as in Llama.

One kernel works out its angles from positions. The other reads a model's own tables of cosines and sines.
"""

from math import log2, pi
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from tp_triton.kernels.config import cdiv
from tp_triton.kernels.launcher import launch
from tp_triton.kernels.tile import Matrix, read, write

_HEADS = 4  # that share a program's sines and cosines
_TURN = tl.constexpr(2 * pi)


@triton.jit
def _cos_sin(turns: tl.tensor) -> Any:
    """In fp32, of float64 fractions of a circle. An fp32 angle would be off by 0.004 at position 100,000."""
    quarters = tl.floor(4 * turns + 0.5)
    x = (turns - 0.25 * quarters).to(tl.float32) * _TURN
    y = x * x  # within an eighth of a turn, these terms of the series are exact in fp32
    sin = x + x * y * (-1 / 6 + y * (1 / 120 + y * (-1 / 5040 + y * (1 / 362880))))
    cos = 1 + y * (-1 / 2 + y * (1 / 24 + y * (-1 / 720 + y * (1 / 40320 + y * (-1 / 3628800)))))
    quarter = quarters.to(tl.int64).to(tl.int32)
    cos, sin = tl.where(quarter & 1 == 0, cos, -sin), tl.where(quarter & 1 == 0, sin, cos)
    sign = tl.where(quarter & 2 == 0, 1.0, -1.0)
    return cos * sign, sin * sign


@triton.jit
def _turn(x: tl.tuple, out: tl.tuple, shape: tl.tuple, row: tl.tensor, cos: tl.tensor, sin: tl.tensor) -> None:
    """One head. `x` and `out` are its first feature's address and a row's stride, and `shape` is that of a half."""
    first = read(Matrix(x[0], x[1], 1), shape, row, 0, cos.shape[0], cos.shape[1]).to(tl.float32)
    second = read(Matrix(x[0] + shape[1], x[1], 1), shape, row, 0, cos.shape[0], cos.shape[1]).to(tl.float32)
    write(Matrix(out[0], out[1], 1), shape, row, 0, first * cos - second * sin)
    write(Matrix(out[0] + shape[1], out[1], 1), shape, row, 0, second * cos + first * sin)


# fmt: off
@triton.jit(do_not_specialize=["tokens", "length", "batch_stride", "token_stride", "direction"])
def rotary(
    q: tl.tensor, q_row: tl.tensor, q_out: tl.tensor, k: tl.tensor, k_row: tl.tensor, k_out: tl.tensor,
    positions: tl.tensor, batch_stride: tl.tensor, token_stride: tl.tensor,
    tokens: tl.tensor, length: tl.tensor, direction: tl.tensor,
    Q_HEADS: tl.constexpr, K_HEADS: tl.constexpr, HALF: tl.constexpr, FIRST_RATE: tl.constexpr, RATE_STEP: tl.constexpr,
    HEADS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:
    # fmt: on
    """The rates are logarithms to base 2, of turns for each position."""
    GROUPS: tl.constexpr = (Q_HEADS + K_HEADS + HEADS - 1) // HEADS
    row = tl.program_id(0) // GROUPS * ROWS
    rows = row + tl.arange(0, ROWS)
    position = (rows % length).to(tl.int64)
    if positions is not None:
        offsets = (rows // length).to(tl.int64) * batch_stride + position * token_stride
        position = tl.load(positions + offsets, rows < tokens, other=0).to(tl.int64)
    steps = tl.arange(0, COLUMNS).to(tl.float64) * tl.full((COLUMNS,), RATE_STEP, tl.float64)
    rates = tl.exp2(tl.full((COLUMNS,), FIRST_RATE, tl.float64) + steps)
    cos, sin = _cos_sin((position * direction).to(tl.float64)[:, None] * rates[None, :])
    for count in tl.static_range(HEADS):
        head = tl.program_id(0) % GROUPS * HEADS + count
        if head < Q_HEADS:
            start = head * 2 * HALF
            _turn((q + start, q_row), (q_out + start, Q_HEADS * 2 * HALF), (tokens, HALF), row, cos, sin)
        elif head < Q_HEADS + K_HEADS:
            start = (head - Q_HEADS) * 2 * HALF
            _turn((k + start, k_row), (k_out + start, K_HEADS * 2 * HALF), (tokens, HALF), row, cos, sin)


def launch_rotary(
    q: Tensor,
    k: Tensor,
    q_out: Tensor,
    k_out: Tensor,
    positions: Tensor | None,
    length: int,
    head_dim: int,
    theta: float,
    direction: int,
) -> None:
    """Matrices are `[batch * length, heads * head_dim]` with contiguous rows, and the results are contiguous.

    `positions` is `[batch, length]`, or None to count from 0. A `direction` of -1 turns back, as the gradient does.
    """
    half, heads = head_dim // 2, [x.shape[1] // head_dim for x in (q, k)]
    columns = triton.next_power_of_2(half)
    rows = max(1, 1024 // columns)
    launch(
        rotary, cdiv(len(q), rows) * cdiv(sum(heads), _HEADS), q.device,
        q, q.stride(0), q_out, k, k.stride(0), k_out, positions, *((0, 0) if positions is None else positions.stride()),
        len(q), length, direction, *heads, half, -log2(2 * pi), -log2(theta) / half, _HEADS, rows, columns,
    )  # fmt: skip


@triton.jit
def _rows(x: tl.tensor, batch_stride: tl.tensor, token_stride: tl.tensor, place: tl.tuple) -> Any:
    """A column of pointers, to each token's first feature."""
    return (x + place[0] * batch_stride + place[1] * token_stride)[:, None]


@triton.jit
def _load(rows: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr) -> Any:
    columns = tl.arange(0, triton.next_power_of_2(WIDTH))[None, :]
    return tl.load(rows + columns, live & (columns < WIDTH), other=0.0).to(tl.float32)


@triton.jit
def _store(rows: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr, tile: tl.tensor) -> None:
    columns = tl.arange(0, tile.shape[1])[None, :]
    tl.store(rows + columns, tile.to(rows.dtype.element_ty), live & (columns < WIDTH))


@triton.jit
def _turn_by(
    x: tl.tensor, out: tl.tensor, live: tl.tensor, factors: tl.tuple, HALF: tl.constexpr, REST: tl.constexpr
) -> None:
    """One head. `factors` are each pair's 2x2 matrix, row by row."""
    first, second = _load(x, live, HALF), _load(x + HALF, live, HALF)
    _store(out, live, HALF, first * factors[0] + second * factors[1])
    _store(out + HALF, live, HALF, first * factors[2] + second * factors[3])
    if REST > 0:
        _store(out + 2 * HALF, live, REST, _load(x + 2 * HALF, live, REST))


# fmt: off
@triton.jit(do_not_specialize=["tokens", "length"])
def rotary_tables(
    q: tl.tensor, q_batch: tl.tensor, q_head: tl.tensor, q_token: tl.tensor,
    q_out: tl.tensor, q_out_batch: tl.tensor, q_out_head: tl.tensor, q_out_token: tl.tensor,
    k: tl.tensor, k_batch: tl.tensor, k_head: tl.tensor, k_token: tl.tensor,
    k_out: tl.tensor, k_out_batch: tl.tensor, k_out_head: tl.tensor, k_out_token: tl.tensor,
    cos: tl.tensor, cos_batch: tl.tensor, cos_token: tl.tensor,
    sin: tl.tensor, sin_batch: tl.tensor, sin_token: tl.tensor,
    tokens: tl.tensor, length: tl.tensor,
    Q_HEADS: tl.constexpr, K_HEADS: tl.constexpr, HALF: tl.constexpr, REST: tl.constexpr, SECOND: tl.constexpr,
    TRANSPOSED: tl.constexpr, HEADS: tl.constexpr, ROWS: tl.constexpr,
) -> None:
    # fmt: on
    """`SECOND` is the tables' column for the second half. The last `REST` features of a head pass unchanged."""
    GROUPS: tl.constexpr = (Q_HEADS + K_HEADS + HEADS - 1) // HEADS
    rows = tl.program_id(0) // GROUPS * ROWS + tl.arange(0, ROWS)
    place, live = ((rows // length).to(tl.int64), (rows % length).to(tl.int64)), (rows < tokens)[:, None]
    cosines, sines = _rows(cos, cos_batch, cos_token, place), _rows(sin, sin_batch, sin_token, place)
    upper, lower = -_load(sines, live, HALF), _load(sines + SECOND, live, HALF)
    if TRANSPOSED:
        upper, lower = lower, upper
    factors = _load(cosines, live, HALF), upper, lower, _load(cosines + SECOND, live, HALF)
    for count in tl.static_range(HEADS):
        head = (tl.program_id(0) % GROUPS * HEADS + count).to(tl.int64)
        if head < Q_HEADS:
            x = _rows(q + head * q_head, q_batch, q_token, place)
            _turn_by(x, _rows(q_out + head * q_out_head, q_out_batch, q_out_token, place), live, factors, HALF, REST)
        elif head < Q_HEADS + K_HEADS:
            own = head - Q_HEADS
            x = _rows(k + own * k_head, k_batch, k_token, place)
            _turn_by(x, _rows(k_out + own * k_out_head, k_out_batch, k_out_token, place), live, factors, HALF, REST)


def launch_rotary_tables(
    q: Tensor,
    k: Tensor | None,
    q_out: Tensor,
    k_out: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    half: int,
    transposed: bool,
) -> None:
    """Heads are `[batch, heads, length, head_dim]`, and tables `[batch or 1, length, half or 2 * half]`.

    All have a last stride of 1. `transposed` is for the gradient.
    """
    batch, q_heads, length, head_dim = q.shape
    k_heads, rest = 0 if k is None else k.shape[1], head_dim - 2 * half
    rows = max(1, 1024 // triton.next_power_of_2(max(half, rest // 4)))  # short rows need many for wide accesses
    heads = (q, q_out, q, q_out) if k is None or k_out is None else (q, q_out, k, k_out)
    launch(
        rotary_tables, cdiv(batch * length, rows) * cdiv(q_heads + k_heads, _HEADS), q.device,
        *[value for x in heads for value in (x, *x.stride()[:3])],
        *[value for x in (cos, sin) for value in (x, x.stride(0) if len(x) > 1 else 0, x.stride(1))],
        batch * length, length, q_heads, k_heads, half, rest, cos.shape[2] - half, transposed, _HEADS, rows,
    )  # fmt: skip
