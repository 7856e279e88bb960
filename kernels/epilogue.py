"""The one epilogue: what becomes of a tile of a product before it is stored."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tp_triton.kernels.activation import activate
from tp_triton.kernels.tile import Matrix, read, read_vector, write, write_sums


class Epilogue(NamedTuple):
    """Forward, `out = activation(product + bias) * (up_product + up_bias) + residual`; each part is optional.

    Backward, the product is the gradient of that activated value, and `out` becomes the gradient of `pre`.
    `pre`, `up`, `d_up` and `hidden` have the output's shape, contiguous rows, and one row stride.

    Either way, the product first gains LoRA's `low @ factor`, and the second product `low @ up_factor`. The GEMM adds
    those in its loop over K, so `finish` takes none.
    """

    activation: str | None = None
    bias: Tensor | None = None
    up_bias: Tensor | None = None
    residual: Tensor | None = None  # may be the output itself
    pre: Tensor | None = None  # the activation's argument: written forward, read backward
    up: Tensor | None = None  # what the activation is multiplied by: likewise
    backward: bool = False
    d_up: Tensor | None = None
    hidden: Tensor | None = None  # backward: the forward's output, computed again
    bias_grads: Tensor | None = None  # backward: fp32 `[1 or 2, n]`, the column sums of `out` and of `d_up`
    padded: bool = False  # all that is written came of `pitch.new_matrix`, so the room after each row is free to use
    low: Tensor | None = None  # `[m, rank]`
    factor: Tensor | None = None  # `[rank, n]`. All of a launch's factors have the same strides.
    up_factor: Tensor | None = None

    @property
    def without_lora(self) -> "Epilogue":
        return self if self.low is None else self._replace(low=None, factor=None, up_factor=None)

    @property
    def written(self) -> tuple[str, ...]:
        """The fields that are results, where they are given."""
        return ("d_up", "hidden", "bias_grads") if self.backward else ("pre", "up")

    @property
    def name(self) -> str:
        """Its name in tuning tables. Biases are left out: they cost too little to change the best tiles."""
        if self.backward:
            return f"d{self.activation}" + ("+gated" if self.up is not None else "")
        return (
            (self.activation or "none")
            + ("+save" if self.pre is not None else "")
            + ("+add" if self.residual is not None else "")
        )


class Biases(NamedTuple):
    """This and the next two are the parts of an `Epilogue` inside a kernel. What is not given is None."""

    first: Any
    first_stride: Any
    up: Any
    up_stride: Any


class Shards(NamedTuple):
    pre: Any
    up: Any
    d_up: Any
    hidden: Any
    pitch: Any  # their row stride


class Sums(NamedTuple):
    rows: Any  # of column sums
    length: Any


@triton.jit
def _beside(acc: tl.tensor, tile: tl.tensor) -> Any:
    """`tile` in fp32, tied to the accumulator's register layout by a select that LLVM later folds away.

    Left free, Triton computes the activation twice: in that layout for the slope, and in the load's for `hidden`.
    """
    return tl.where(tl.program_id(0) >= 0, tile.to(tl.float32), acc)


@triton.jit
def apply_epilogue(
    acc: tl.tensor,
    up_acc: tl.tensor,  # None unless gated
    shape: tl.tuple,
    row: tl.tensor,
    column: tl.tensor,
    out: Matrix,
    residual: Matrix,
    biases: Biases,
    shards: Shards,
    sums: Sums,
    ACTIVATION: tl.constexpr,
    BACKWARD: tl.constexpr,
    DTYPE: tl.constexpr,
    TMA: tl.constexpr,
) -> None:
    ROWS: tl.constexpr = acc.shape[0]
    COLUMNS: tl.constexpr = acc.shape[1]
    m, n = shape
    pitch = shards.pitch
    if BACKWARD:
        pre = _beside(acc, read(Matrix(shards.pre, pitch, 1), shape, row, column, ROWS, COLUMNS, TMA))
        hidden, slope = activate(pre, ACTIVATION, DTYPE)
        d_up = acc * hidden
        if ACTIVATION != "relu":  # before `up` is read: with it, the slope and `hidden` all live, registers spill
            acc *= slope
        if shards.up is not None:
            write(Matrix(shards.d_up, pitch, 1), shape, row, column, d_up, TMA)
            if sums.rows is not None:
                write_sums(sums.rows, tl.cdiv(m, ROWS) + row // ROWS, sums.length, column, d_up)
            up = _beside(acc, read(Matrix(shards.up, pitch, 1), shape, row, column, ROWS, COLUMNS, TMA))
            acc *= up
            hidden *= up
        if shards.hidden is not None:
            write(Matrix(shards.hidden, pitch, 1), shape, row, column, hidden, TMA)
        if ACTIVATION == "relu":  # it selects, as torch does, so that an infinite gradient behind a dead unit stays out
            acc = tl.where(slope > 0.0, acc, 0.0)
        if sums.rows is not None:
            write_sums(sums.rows, row // ROWS, sums.length, column, acc)
    else:
        if biases.first is not None:
            acc += read_vector(biases.first, biases.first_stride, n, column, COLUMNS)
        if shards.pre is not None:
            write(Matrix(shards.pre, pitch, 1), shape, row, column, acc, TMA)
        if ACTIVATION is not None:
            acc, _ = activate(acc, ACTIVATION, DTYPE)
        if up_acc is not None:
            if biases.up is not None:
                up_acc += read_vector(biases.up, biases.up_stride, n, column, COLUMNS)
            if shards.up is not None:
                write(Matrix(shards.up, pitch, 1), shape, row, column, up_acc, TMA)
            acc *= up_acc
        if residual.base is not None:
            acc += read(residual, shape, row, column, ROWS, COLUMNS, TMA).to(tl.float32)
    write(out, shape, row, column, acc, TMA)
