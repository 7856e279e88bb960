"""LayerNorm and RMSNorm with the residual add fused in. A program holds whole rows; the matrices are contiguous."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tp_triton.kernels.config import cdiv
from tp_triton.kernels.device import card_of
from tp_triton.kernels.launcher import launch
from tp_triton.kernels.tile import Matrix, read, read_vector, write, write_sums

MAX_WIDTH = 65536
_SUM_TILE = (64, 32)


@triton.jit
def _standardise(x: tl.tensor, n: tl.tensor, eps: tl.tensor, CENTRE: tl.constexpr) -> Any:
    if CENTRE:
        x = tl.where(tl.arange(0, x.shape[1])[None, :] < n, x - tl.sum(x, 1)[:, None] / n, 0.0)
    scale = tl.rsqrt(tl.sum(x * x, 1)[:, None] / n + eps)
    return x * scale, scale


# fmt: off
@triton.jit(do_not_specialize=["m"])
def norm(
    x: tl.tensor, branch: tl.tensor, total: tl.tensor, weight: tl.tensor, bias: tl.tensor,
    out: tl.tensor, m: tl.tensor, n: tl.tensor, eps: tl.tensor,
    CENTRE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0) * ROWS
    value = read(Matrix(x, n, 1), (m, n), row, 0, ROWS, COLUMNS).to(tl.float32)
    if branch is not None:
        value += read(Matrix(branch, n, 1), (m, n), row, 0, ROWS, COLUMNS).to(tl.float32)
        value = value.to(total.dtype.element_ty).to(tl.float32)  # backward sees the rounded sum, so forward does too
        write(Matrix(total, n, 1), (m, n), row, 0, value)
    value, _ = _standardise(value, n, eps, CENTRE)
    value *= read_vector(weight, 1, n, 0, COLUMNS)
    if bias is not None:
        value += read_vector(bias, 1, n, 0, COLUMNS)
    write(Matrix(out, n, 1), (m, n), row, 0, value)


@triton.jit(do_not_specialize=["m"])
def norm_backward(
    d_out: tl.tensor, x: tl.tensor, weight: tl.tensor, d_skip: tl.tensor, dx: tl.tensor,
    sums: tl.tensor, m: tl.tensor, n: tl.tensor, eps: tl.tensor,
    CENTRE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:
    d_weight = tl.zeros((ROWS, COLUMNS), tl.float32)
    d_bias = tl.zeros((ROWS, COLUMNS), tl.float32)
    for row in range(tl.program_id(0) * ROWS, m, tl.num_programs(0) * ROWS):
        unit, scale = _standardise(read(Matrix(x, n, 1), (m, n), row, 0, ROWS, COLUMNS).to(tl.float32), n, eps, CENTRE)
        grad = read(Matrix(d_out, n, 1), (m, n), row, 0, ROWS, COLUMNS).to(tl.float32)
        d_weight += tl.where((row + tl.arange(0, ROWS) < m)[:, None], grad * unit, 0.0)  # with eps = 0, padding is NaN
        d_bias += grad
        grad *= read_vector(weight, 1, n, 0, COLUMNS)
        along = tl.sum(grad * unit, 1)[:, None] / n
        if CENTRE:
            grad -= tl.sum(grad, 1)[:, None] / n
        grad = (grad - unit * along) * scale
        if d_skip is not None:
            grad += read(Matrix(d_skip, n, 1), (m, n), row, 0, ROWS, COLUMNS).to(tl.float32)
        write(Matrix(dx, n, 1), (m, n), row, 0, grad)
    write_sums(sums, tl.program_id(0), n, 0, d_weight)
    write_sums(sums, tl.num_programs(0) + tl.program_id(0), n, 0, d_bias)


@triton.jit(do_not_specialize=["m"])
def norm_sums(
    sums: tl.tensor, d_weight: tl.tensor, d_bias: tl.tensor, m: tl.tensor, n: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:
    """Adds up the `[2, m, n]` that the programs of `norm_backward` left, and rounds each gradient to its own dtype."""
    column, grads = tl.program_id(0) * COLUMNS, (d_weight, d_bias)
    for which in tl.static_range(2):
        if grads[which] is not None:
            total = tl.zeros((ROWS, COLUMNS), tl.float32)
            for row in range(0, m, ROWS):
                total += read(Matrix(sums + m.to(tl.int64) * n * which, n, 1), (m, n), row, column, ROWS, COLUMNS)
            write(Matrix(grads[which], 0, 1), (1, n), 0, column, tl.sum(total, 0)[None, :])
# fmt: on


def launch_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    out: Tensor,
    eps: float,
    centre: bool,
    branch: Tensor | None = None,
    total: Tensor | None = None,
) -> None:
    """`out = norm(x)`; or, with a branch, `total = x + branch` and `out = norm(total)`."""
    rows, columns, warps = _tiling(x.shape[1])
    arguments = x, branch, total, weight, bias, out, *x.shape, eps, centre, rows, columns
    launch(norm, cdiv(len(x), rows), x.device, *arguments, num_warps=warps)


def launch_norm_backward(
    d_out: Tensor,
    x: Tensor,
    weight: Tensor,
    d_skip: Tensor | None,
    dx: Tensor,
    d_parameters: Sequence[Tensor | None],
    eps: float,
    centre: bool,
    sms: int,
) -> None:
    """`dx` is the norm's input gradient plus `d_skip`. `d_parameters` are the weight's and the bias's, if wanted."""
    (rows, columns, warps), width = _tiling(x.shape[1]), x.shape[1]
    programs = max(1, min(cdiv(len(x), rows), card_of(x.device).most_blocks(sms, 2)))
    sums = x.new_empty((2, programs, width), dtype=torch.float32)
    arguments = d_out, x, weight, d_skip, dx, sums, *x.shape, eps, centre, rows, columns
    launch(norm_backward, programs, x.device, *arguments, num_warps=warps)
    if any(grad is not None for grad in d_parameters):
        launch(norm_sums, cdiv(width, _SUM_TILE[1]), x.device, sums, *d_parameters, programs, width, *_SUM_TILE)


def _tiling(width: int) -> tuple[int, int, int]:
    if width > MAX_WIDTH:
        raise ValueError(f"a norm over {width} features is past the limit of {MAX_WIDTH}")
    columns = triton.next_power_of_2(width)
    return max(1, 2048 // columns), columns, min(16, max(4, columns // 512))
