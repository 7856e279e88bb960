"""Cross entropy over one rank's classes: a row's statistics, and its gradient once all ranks' have been combined.

The logits may have any strides. Both kernels take a row's ragged end apart from its whole tiles, whose loads the
compiler can then vectorise at any width.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tp_triton.kernels.config import cdiv
from tp_triton.kernels.interpreter import INTERPRETED
from tp_triton.kernels.launcher import launch
from tp_triton.kernels.tile import Matrix, read, write

_TILE = 4096
_STATISTICS_WARPS, _GRADIENT_WARPS = 16, 8  # the other way round, each spills at some widths
_LOWEST = tl.constexpr(-3.4028234663852886e38)  # a maximum starts here, since -inf less -inf is NaN
_COMPILED = tl.constexpr(not INTERPRETED)


class Labels(NamedTuple):
    """The distribution that each row is scored against."""

    column: Tensor  # contiguous: each row's target among these classes, or anything outside them
    smoothing: float = 0.0
    share: Tensor | None = None  # with smoothing, a scalar: what each class gets of it

    def of(self, rows: slice) -> "Labels":
        return self._replace(column=self.column[rows])


@triton.jit
def _cap(x: tl.tensor, cap: tl.tensor) -> Any:
    """cap tanh(x / cap), and its slope. Near zero 1 - exp would cancel, so a Padé approximant takes over."""
    u = x / cap
    square, decay = u * u, tl.exp(-2.0 * tl.abs(u))
    near = square < 0.4
    above = tl.where(near, u * (945.0 + square * (105.0 + square)), tl.where(u < 0.0, decay - 1.0, 1.0 - decay))
    tanh = above / tl.where(near, 945.0 + square * (420.0 + square * 15.0), 1.0 + decay)
    return cap * tanh, 1.0 - tanh * tanh


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> Any:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


# fmt: off
@triton.jit
def _fold(
    logits: Matrix, shape: tl.tuple, row: tl.tensor, start: tl.tensor, cap: tl.tensor,
    top: tl.tensor, mass: tl.tensor, total: tl.tensor,
) -> Any:
    """Adds a tile. Each place in it has a running maximum of its own, so threads meet only at the row's end."""
    x = read(logits, shape, row, start, top.shape[0], top.shape[1]).to(tl.float32)
    if cap is not None:
        x, _ = _cap(x, cap)
    total += x
    x = tl.where((start + tl.arange(0, top.shape[1]) < shape[1])[None, :], x, float("-inf"))
    ratio = tl.exp(-tl.abs(x - top))  # of the smaller to the larger, so that one exp serves either way
    return _larger(x, top), tl.where(x > top, mass * ratio + 1.0, mass + ratio), total


@triton.jit(do_not_specialize=["m", "column", "out"])
def loss_statistics(
    logits: tl.tensor, row_stride: tl.tensor, column_stride: tl.tensor, m: tl.tensor, n: tl.tensor,
    column: tl.tensor, keep: tl.tensor, share: tl.tensor, cap: tl.tensor, out: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:
    row, matrix = tl.program_id(0) * ROWS, Matrix(logits, row_stride, column_stride)
    top = tl.full((ROWS, COLUMNS), _LOWEST, tl.float32)
    mass = tl.zeros((ROWS, COLUMNS), tl.float32)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    whole = n // COLUMNS * COLUMNS
    for start in range(0, whole, COLUMNS):
        top, mass, total = _fold(matrix, (m, whole), row, start, cap, top, mass, total)
    if whole < n:
        top, mass, total = _fold(matrix, (m, n), row, whole, cap, top, mass, total)
    # The interpreter would call `_larger` for each element. There, a NaN still gets out through `mass`.
    maximum = tl.reduce(top, 1, _larger) if _COMPILED else tl.max(top, 1)

    rows = (row + tl.arange(0, ROWS)).to(tl.int64)
    target = tl.load(column + rows, rows < m, other=-1)
    here = (target >= 0) & (target < n)
    score = tl.load(logits + rows * row_stride + target * column_stride, here, other=0.0).to(tl.float32)
    if cap is not None:
        score, _ = _cap(score, cap)
    if share is not None:
        score = keep * score + tl.load(share) * tl.sum(total, 1)
    tl.store(out + 3 * rows, maximum, rows < m)
    tl.store(out + 3 * rows + 1, tl.sum(mass * tl.exp(top - maximum[:, None]), 1), rows < m)
    tl.store(out + 3 * rows + 2, score, rows < m)


@triton.jit
def _gradient_tile(
    logits: Matrix, out: Matrix, shape: tl.tuple, row: tl.tensor, start: tl.tensor,
    column: tl.tensor, keep: tl.tensor, share: tl.tensor, cap: tl.tensor, normaliser: tl.tensor, d_loss: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:
    rows = (row + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    inside = rows < shape[0]
    x = read(logits, shape, row, start, ROWS, COLUMNS).to(tl.float32)
    scale = tl.load(d_loss + rows, inside)
    if cap is not None:
        x, slope = _cap(x, cap)
        scale = scale * slope
    grad = tl.exp(x - tl.load(normaliser + 2 * rows, inside) - tl.load(normaliser + 2 * rows + 1, inside))
    grad -= tl.where(tl.arange(0, COLUMNS)[None, :] == tl.load(column + rows, inside) - start, keep, 0.0)
    if share is not None:
        grad -= tl.load(share)
    write(out, shape, row, start, grad * scale)


@triton.jit(do_not_specialize=["m", "column", "normaliser", "d_loss"])
def loss_gradient(
    logits: tl.tensor, row_stride: tl.tensor, column_stride: tl.tensor, m: tl.tensor, n: tl.tensor,
    column: tl.tensor, keep: tl.tensor, share: tl.tensor, cap: tl.tensor, normaliser: tl.tensor, d_loss: tl.tensor,
    out: tl.tensor, out_stride: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:
    across = tl.cdiv(n, COLUMNS)
    row, start = tl.program_id(0) // across * ROWS, tl.program_id(0) % across * COLUMNS
    source, result = Matrix(logits, row_stride, column_stride), Matrix(out, out_stride, 1)
    whole = n // COLUMNS * COLUMNS
    # At most one turn. As a branch, it would be merged with the one below and lose its vector loads.
    for _ in range(start, whole, across * COLUMNS):
        _gradient_tile(
            source, result, (m, whole), row, start, column, keep, share, cap, normaliser, d_loss, ROWS, COLUMNS
        )
    if start >= whole:
        _gradient_tile(source, result, (m, n), row, start, column, keep, share, cap, normaliser, d_loss, ROWS, COLUMNS)
# fmt: on


def launch_statistics(logits: Tensor, labels: Labels, cap: float | None, out: Tensor) -> None:
    rows, columns = _tiling(logits.shape[1])
    arguments = *_shared(logits, labels, cap), out, rows, columns
    launch(loss_statistics, cdiv(len(logits), rows), logits.device, *arguments, num_warps=_STATISTICS_WARPS)


def launch_gradient(
    logits: Tensor, labels: Labels, cap: float | None, normaliser: Tensor, d_loss: Tensor, out: Tensor
) -> None:
    rows, columns = _tiling(logits.shape[1])
    blocks = cdiv(len(logits), rows) * cdiv(logits.shape[1], columns)
    arguments = *_shared(logits, labels, cap), normaliser, d_loss, out, out.stride(0), rows, columns
    launch(loss_gradient, blocks, logits.device, *arguments, num_warps=_GRADIENT_WARPS)


def _shared(logits: Tensor, labels: Labels, cap: float | None) -> tuple[Any, ...]:
    """The arguments that both kernels begin with."""
    return logits, *logits.stride(), *logits.shape, labels.column, 1.0 - labels.smoothing, labels.share, cap


def _tiling(width: int) -> tuple[int, int]:
    columns = min(_TILE, max(128, triton.next_power_of_2(width)))
    return _TILE // columns, columns
