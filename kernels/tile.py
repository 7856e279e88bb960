"""Reading and writing one tile of a matrix, by TMA or by pointers.

Either way, reads outside the matrix give zero and writes there are dropped.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl


class Matrix(NamedTuple):
    """Under TMA the base is a descriptor, and the strides are unused."""

    base: Any
    row_stride: Any
    column_stride: Any


@triton.jit
def _pointers(
    matrix: Matrix, shape: tl.tuple, row: tl.tensor, column: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> Any:
    height, width = shape
    rows = row + tl.arange(0, ROWS)
    columns = column + tl.arange(0, COLUMNS)
    pointers = (
        matrix.base
        + rows.to(tl.int64)[:, None] * matrix.row_stride
        + columns.to(tl.int64)[None, :] * matrix.column_stride
    )
    return pointers, (rows < height)[:, None] & (columns < width)[None, :]


@triton.jit
def read(
    matrix: Matrix,
    shape: tl.tuple,
    row: tl.tensor,
    column: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TMA: tl.constexpr = False,
    TRANSPOSED: tl.constexpr = False,  # the descriptor is of the matrix's transpose
) -> Any:
    if not TMA:
        pointers, inside = _pointers(matrix, shape, row, column, ROWS, COLUMNS)
        tile = tl.load(pointers, inside, other=0.0)
    elif TRANSPOSED:
        tile = matrix.base.load([column, row]).T
    else:
        tile = matrix.base.load([row, column])
    return tile


@triton.jit
def write(
    matrix: Matrix, shape: tl.tuple, row: tl.tensor, column: tl.tensor, tile: tl.tensor, TMA: tl.constexpr = False
) -> None:
    if TMA:
        matrix.base.store([row, column], tile.to(matrix.base.dtype))
    else:
        pointers, inside = _pointers(matrix, shape, row, column, tile.shape[0], tile.shape[1])
        tl.store(pointers, tile.to(matrix.base.dtype.element_ty), inside)


@triton.jit
def read_vector(
    vector: tl.tensor, stride: tl.tensor, length: tl.tensor, start: tl.tensor, COLUMNS: tl.constexpr
) -> Any:
    """A piece of a bias or a norm's weight, as an fp32 row."""
    columns = start + tl.arange(0, COLUMNS)
    return tl.load(vector + columns.to(tl.int64) * stride, columns < length, other=0.0).to(tl.float32)[None, :]


@triton.jit
def write_sums(sums: tl.tensor, index: tl.tensor, length: tl.tensor, start: tl.tensor, tile: tl.tensor) -> None:
    """The tile's column sums, into row `index` of `sums`. A row for each writer, so no atomics and the same bits."""
    columns = start + tl.arange(0, tile.shape[1])
    tl.store(sums + index.to(tl.int64) * length + columns, tl.sum(tile, 0), columns < length)


@triton.jit
def subtile(tile: tl.tensor, INDEX: tl.constexpr, COUNT: tl.constexpr) -> Any:
    """Column piece `INDEX` of `COUNT`. In the accumulator's layout this only renames registers."""
    if COUNT == 1:
        piece = tile
    else:
        left, right = tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1).split()
        piece = subtile(left if INDEX < COUNT // 2 else right, INDEX % (COUNT // 2), COUNT // 2)
    return piece
