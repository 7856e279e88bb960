"""What LoRA needs besides the GEMM: its factors packed for one launch, and its thin products under dropout.

A dropout mask is never stored. It is a function of a seed, a token's place and a column, so every kernel that needs it
computes it again, however the tokens have been cut into chunks.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tp_triton.kernels.config import cdiv
from tp_triton.kernels.launcher import in_order, launch
from tp_triton.kernels.tile import Matrix, read, write

RANK_STEP = 16  # an adapter takes a multiple of this many columns, so that each one's start on 16 bytes
MASK_STEPS = 2**16  # an element gets 16 random bits
_PACKED_ROWS = 64


def padded(rank: int) -> int:
    return cdiv(rank, RANK_STEP) * RANK_STEP


class Factors(NamedTuple):
    """Those of one of the linear layers that share an input. Both are contiguous."""

    a: Tensor | None  # `[rank, inputs]`. None if the layer has no adapter, or shares the one before it.
    b: Tensor | None  # `[width, rank]`
    width: int
    start: int = 0  # its first column among all the adapters'
    a_scale: float = 1.0
    b_scale: float = 1.0


class Mask(NamedTuple):
    seed: Tensor  # one int64
    places: Tensor  # int64: the number of each row's token
    stream: int  # sets apart the masks of one seed
    threshold: int  # out of `MASK_STEPS`, below which an element is dropped


# fmt: off
@triton.jit
def _pack_one(
    a: tl.tensor, b: tl.tensor, rank: tl.tensor, width: tl.tensor, start: tl.tensor, a_scale: tl.tensor,
    b_scale: tl.tensor, stacked: Matrix, diagonal: Matrix, inputs: tl.tensor, total: tl.tensor,
    ROWS: tl.constexpr, STEP: tl.constexpr,
) -> None:
    """A program has some of the inputs and outputs, and one step of the packed rank."""
    row, column = tl.program_id(0) // (total // STEP) * ROWS, tl.program_id(0) % (total // STEP) * STEP
    own = tl.where(column >= start, column - start, rank)  # past the end, where a read gives zeros
    if a is not None:  # noqa: SIM102 (the outer test is the compiler's, and the inner one the GPU's)
        if own < rank:
            rows = read(Matrix(a, inputs, 1), (rank, inputs), own, row, STEP, ROWS).to(tl.float32)
            write(stacked, (total, inputs), column, row, rows * a_scale)
    block = tl.zeros((ROWS, STEP), tl.float32)
    if b is not None:
        block = read(Matrix(b, rank, 1), (width, rank), row, own, ROWS, STEP).to(tl.float32) * b_scale
    write(diagonal, (width, total), row, column, block)


@triton.jit(do_not_specialize=[f"{name}{slot}" for name in ("rank", "width", "start") for slot in (1, 2, 3)])
def pack(
    stacked: tl.tensor, stacked_row: tl.tensor, stacked_column: tl.tensor, inputs: tl.tensor, total: tl.tensor,
    diagonal: tl.tensor, diagonal_layer: tl.tensor, diagonal_row: tl.tensor, diagonal_column: tl.tensor,
    a1: tl.tensor, b1: tl.tensor, rank1: tl.tensor, width1: tl.tensor, start1: tl.tensor,
    a_scale1: tl.tensor, b_scale1: tl.tensor,
    a2: tl.tensor, b2: tl.tensor, rank2: tl.tensor, width2: tl.tensor, start2: tl.tensor,
    a_scale2: tl.tensor, b_scale2: tl.tensor,
    a3: tl.tensor, b3: tl.tensor, rank3: tl.tensor, width3: tl.tensor, start3: tl.tensor,
    a_scale3: tl.tensor, b_scale3: tl.tensor,
    ROWS: tl.constexpr, STEP: tl.constexpr,
) -> None:
    target = Matrix(stacked, stacked_row, stacked_column)
    first = Matrix(diagonal, diagonal_row, diagonal_column)
    _pack_one(a1, b1, rank1, width1, start1, a_scale1, b_scale1, target, first, inputs, total, ROWS, STEP)
    if width2 is not None:
        second = Matrix(diagonal + diagonal_layer, diagonal_row, diagonal_column)
        _pack_one(a2, b2, rank2, width2, start2, a_scale2, b_scale2, target, second, inputs, total, ROWS, STEP)
    if width3 is not None:
        third = Matrix(diagonal + diagonal_layer + diagonal_layer, diagonal_row, diagonal_column)
        _pack_one(a3, b3, rank3, width3, start3, a_scale3, b_scale3, target, third, inputs, total, ROWS, STEP)
# fmt: on


def launch_pack(stacked: Tensor, diagonal: Tensor, layers: Sequence[Factors]) -> None:
    """Scales and casts the factors of up to three layers, with zeros in all that they leave of their rank.

    `stacked` is `[total rank, inputs]`, and gets each A. `diagonal` is `[layers, rows, total rank]`, and gets each B.
    """
    total, inputs = stacked.shape
    slots = dict.fromkeys(f"{name}{slot}" for name in (*Factors._fields, "rank") for slot in (1, 2, 3))
    for slot, layer in enumerate(layers, 1):
        fields = layer._asdict() | {"rank": 0 if layer.b is None else layer.b.shape[1]}
        slots |= {f"{name}{slot}": value for name, value in fields.items()}
    arguments = in_order(
        pack, stacked=stacked, stacked_row=stacked.stride(0), stacked_column=stacked.stride(1), inputs=inputs,
        total=total, diagonal=diagonal, diagonal_layer=diagonal.stride(0), diagonal_row=diagonal.stride(1),
        diagonal_column=diagonal.stride(2), **slots, ROWS=_PACKED_ROWS, STEP=RANK_STEP,
    )  # fmt: skip
    if blocks := cdiv(max(inputs, *(layer.width for layer in layers)), _PACKED_ROWS) * total // RANK_STEP:
        launch(pack, blocks, stacked.device, *arguments)


class _Mask(NamedTuple):
    seed: Any
    places: Any
    stream: Any
    threshold: Any


@triton.jit
def _kept(
    mask: _Mask, tokens: tl.tensor, row: tl.tensor, column: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> Any:
    """One Philox counter gives eight columns, which are what a thread loads at once."""
    rows = row + tl.arange(0, ROWS)
    zeros = tl.zeros((ROWS, COLUMNS // 8), tl.int32)
    token = tl.load(mask.places + rows, rows < tokens, other=0).to(tl.int32)[:, None] + zeros
    group = (column // 8 + tl.arange(0, COLUMNS // 8))[None, :] + zeros
    first, second, third, fourth = tl.philox(mask.seed, token, group, zeros + mask.stream, zeros)
    words = tl.join(tl.join(first, third), tl.join(second, fourth))
    return tl.join(words & 0xFFFF, words >> 16).reshape(ROWS, COLUMNS).to(tl.int32) >= mask.threshold


@triton.jit
def _dropped(
    x: Matrix,
    shape: tl.tuple,
    mask: _Mask,
    row: tl.tensor,
    column: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> Any:
    """It multiplies, as PyTorch does, so a NaN stays one."""
    tile = read(x, shape, row, column, ROWS, COLUMNS)
    return tl.where(_kept(mask, shape[0], row, column, ROWS, COLUMNS), tile, (tile.to(tl.float32) * 0.0).to(tile.dtype))


# fmt: off
@triton.jit(do_not_specialize=["tokens", "stream", "threshold"], do_not_specialize_on_alignment=["seed", "places"])
def masked(
    wide: tl.tensor, wide_row: tl.tensor, wide_column: tl.tensor,
    low: tl.tensor, low_row: tl.tensor, a: tl.tensor, a_row: tl.tensor, a_column: tl.tensor,
    tokens: tl.tensor, inputs: tl.tensor, rank: tl.tensor,
    seed: tl.tensor, places: tl.tensor, stream: tl.tensor, threshold: tl.tensor,
    RESULT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, RANKS: tl.constexpr,
) -> None:
    """A program has a tile of the result, and loops over the side that the result lacks."""
    mask, program = _Mask(tl.load(seed), places, stream, threshold), tl.program_id(0)
    x, u, factor = Matrix(wide, wide_row, wide_column), Matrix(low, low_row, 1), Matrix(a, a_row, a_column)
    if RESULT == "low":
        row, first = program // tl.cdiv(rank, RANKS) * ROWS, program % tl.cdiv(rank, RANKS) * RANKS
        acc = tl.zeros((ROWS, RANKS), tl.float32)
        for column in range(0, inputs, COLUMNS):
            left = _dropped(x, (tokens, inputs), mask, row, column, ROWS, COLUMNS)
            right = read(Matrix(a, a_column, a_row), (inputs, rank), column, first, COLUMNS, RANKS)
            acc = tl.dot(left, right, acc, input_precision="ieee")
        write(u, (tokens, rank), row, first, acc)
    elif RESULT == "a":
        column, first = program // tl.cdiv(rank, RANKS) * COLUMNS, program % tl.cdiv(rank, RANKS) * RANKS
        acc = tl.zeros((RANKS, COLUMNS), tl.float32)
        for row in range(0, tokens, ROWS):
            left = read(Matrix(low, 1, low_row), (rank, tokens), first, row, RANKS, ROWS)
            right = _dropped(x, (tokens, inputs), mask, row, column, ROWS, COLUMNS)
            acc = tl.dot(left, right, acc, input_precision="ieee")
        write(factor, (rank, inputs), first, column, acc)
    else:
        row, column = program // tl.cdiv(inputs, COLUMNS) * ROWS, program % tl.cdiv(inputs, COLUMNS) * COLUMNS
        acc = tl.zeros((ROWS, COLUMNS), tl.float32)
        for first in range(0, rank, RANKS):
            left = read(u, (tokens, rank), row, first, ROWS, RANKS)
            acc = tl.dot(left, read(factor, (rank, inputs), first, column, RANKS, COLUMNS), acc, input_precision="ieee")
        acc *= _kept(mask, tokens, row, column, ROWS, COLUMNS).to(tl.float32)
        write(x, (tokens, inputs), row, column, acc + read(x, (tokens, inputs), row, column, ROWS, COLUMNS))
# fmt: on


# Rows and columns of the wide matrix. The side that the programs share out is short, so that there are many.
_MASKED_TILES = {"low": (16, 256), "a": (128, 32), "wide": (32, 128)}


def launch_masked(wide: Tensor, low: Tensor, a: Tensor, mask: Mask, result: str) -> None:
    """One of the three, as `result` names it, from the other two. The mask does not scale.

    `low = (wide * mask) @ a.T`; `a = low.T @ (wide * mask)`; or `wide += (low @ a) * mask`. `low` has contiguous rows.
    """
    (tokens, inputs), rank, (rows, columns) = wide.shape, low.shape[1], _MASKED_TILES[result]
    ranks = min(64, triton.next_power_of_2(padded(rank)))
    if low.dtype == torch.float32:  # with no tensor cores, a thread holds whole rows of the operands
        rows, columns, ranks = min(rows, 32), 32, 16
    counts = cdiv(tokens, rows), cdiv(inputs, columns), cdiv(rank, ranks)
    blocks = {"low": counts[0] * counts[2], "a": counts[1] * counts[2], "wide": counts[0] * counts[1]}[result]
    arguments = in_order(
        masked, wide=wide, wide_row=wide.stride(0), wide_column=wide.stride(1), low=low, low_row=low.stride(0), a=a,
        a_row=a.stride(0), a_column=a.stride(1), tokens=tokens, inputs=inputs, rank=rank, **mask._asdict(),
        RESULT=result, ROWS=rows, COLUMNS=columns, RANKS=ranks,
    )  # fmt: skip
    if blocks:  # with no limit given, ptxas may spill a register to fit one more block on an SM
        launch(masked, blocks, wide.device, *arguments, num_stages=2 if ranks == 64 else 3, maxnreg=255)
