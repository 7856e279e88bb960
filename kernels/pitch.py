"""What TMA asks of a matrix's place in memory, and matrices that are laid out to meet it."""

import torch
from torch import Tensor

from tp_triton.kernels.config import cdiv


def transposed(matrix: Tensor) -> bool:
    rows, columns = matrix.stride()
    return rows == 1 and columns != 1


def tma_reads(matrix: Tensor, by_columns: bool = False) -> bool:
    """What cuTensorMapEncodeTiled asks of a matrix, or with `by_columns` of its transpose."""
    inner = 0 if by_columns else 1
    pitch, width = matrix.stride(1 - inner), matrix.shape[inner]
    return (
        matrix.stride(inner) == 1
        and matrix.numel() > 0
        and width <= pitch < 2**40 // matrix.itemsize
        and (matrix.data_ptr() | pitch * matrix.itemsize) % 16 == 0
    )


def tma_writes(matrix: Tensor, padded: bool) -> bool:
    """A descriptor store can run on to the next 16-byte boundary, so a row must end on one, or be `padded` up to it."""
    return tma_reads(matrix) and (padded or matrix.shape[1] * matrix.itemsize % 16 == 0)


def pitch_for(columns: int, dtype: torch.dtype) -> int:
    """Only 16-bit GEMMs use TMA. Rows that need padding start on 32 bytes, the unit in which memory is read."""
    return cdiv(columns, 16) * 16 if dtype.itemsize == 2 and columns % 8 else columns


def new_matrix(like: Tensor, rows: int, columns: int) -> Tensor:
    """An empty `[rows, columns]` that TMA can read and write, with `like`'s dtype and device."""
    pitch = pitch_for(columns, like.dtype)
    return like.new_empty((rows, columns)) if pitch == columns else like.new_empty((rows, pitch))[:, :columns]


def by_rows(matrix: Tensor) -> Tensor:
    """A copy that is laid out as a `new_matrix`."""
    return new_matrix(matrix, *matrix.shape).copy_(matrix)


def repitched(matrix: Tensor) -> Tensor:
    """A copy that TMA can read, with the same side contiguous."""
    return by_rows(matrix.T).T if transposed(matrix) else by_rows(matrix)
