"""The persistent GEMM, and the kernel that finishes a product which is already in memory.

Arguments are flat because Triton's launcher finds descriptors only at the top level.
"""

from typing import Any

import triton
import triton.language as tl

from tp_triton.kernels.epilogue import apply_epilogue
from tp_triton.kernels.tile import read, subtile, write


@triton.jit
def _corner(tile: tl.tensor, tiles_m: tl.tensor, tiles_n: tl.tensor, GROUP_M: tl.constexpr) -> Any:
    """Tiles go down bands of GROUP_M rows, so that blocks running together share operands in L2."""
    first = tile // (GROUP_M * tiles_n) * GROUP_M
    height = tl.minimum(tiles_m - first, GROUP_M)
    within = tile % (GROUP_M * tiles_n)
    return first + within % height, within // height


@triton.jit
def _rounded(operand: tl.tensor, PRECISION: tl.constexpr) -> Any:
    """Tensor cores ignore a TF32 operand's low 13 bits. Adding half of that step first rounds it to nearest.

    Infinity gains only ignored bits. NaN is replaced, since the sum could carry out of it or leave infinity's bits.
    """
    if PRECISION == "tf32":
        bits = tl.where(operand == operand, operand.to(tl.int32, bitcast=True) + 0x1000, 0x7FFFFFFF)
        operand = bits.to(tl.float32, bitcast=True)
    return operand


# fmt: off
@triton.jit(do_not_specialize=["k_steps", "splits"])
def gemm(
    a: tl.tensor, b: tl.tensor, b_up: tl.tensor, a_row: tl.tensor,
    a_column: tl.tensor, b_row: tl.tensor, b_column: tl.tensor,
    m: tl.tensor, n: tl.tensor, k: tl.tensor, k_steps: tl.tensor, splits: tl.tensor,
    partials: tl.tensor,  # fp32 [ways, splits, m, n] under a split over K, and then the epilogue is `finish`'s
    out: tl.tensor, out_row: tl.tensor, out_column: tl.tensor,
    residual: tl.tensor, residual_row: tl.tensor, residual_column: tl.tensor,
    bias: tl.tensor, bias_stride: tl.tensor, up_bias: tl.tensor, up_bias_stride: tl.tensor,
    pre: tl.tensor, up: tl.tensor, d_up: tl.tensor, hidden: tl.tensor, sums: tl.tensor,
    ACTIVATION: tl.constexpr, BACKWARD: tl.constexpr, DTYPE: tl.constexpr, TMA_OUT: tl.constexpr,
    TMA_IN: tl.constexpr, A_TRANSPOSED: tl.constexpr, B_TRANSPOSED: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, GROUP_M: tl.constexpr, SUBTILES: tl.constexpr,
) -> None:
    tiles_m = tl.cdiv(m, BLOCK_M)
    tiles_n = tl.cdiv(n, BLOCK_N)
    tiles = tiles_m * tiles_n
    jobs = tiles if partials is None else tiles * splits
    tl.assume(k_steps > 0)  # or the flattened loop holds the epilogue twice
    # The loads run ahead into the next tile. A counter of its own keeps the epilogue out of that part of the loop.
    finished = tl.program_id(0) - tl.num_programs(0)
    # With two accumulators, a flattened loop clears them while a wgmma is in flight, and ptxas serialises it.
    for job in tl.range(tl.program_id(0), jobs, tl.num_programs(0), flatten=TMA_IN and b_up is None):
        tile_m, tile_n = _corner(job if partials is None else job % tiles, tiles_m, tiles_n, GROUP_M)
        row, column = tile_m * BLOCK_M, tile_n * BLOCK_N
        first_step = 0 if partials is None else job // tiles * k_steps
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        up_acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for step in range(k_steps):
            depth = (first_step + step) * BLOCK_K
            left = read((a, a_row, a_column), (m, k), row, depth, BLOCK_M, BLOCK_K, TMA_IN, A_TRANSPOSED)
            right = read((b, b_row, b_column), (k, n), depth, column, BLOCK_K, BLOCK_N, TMA_IN, B_TRANSPOSED)
            left = _rounded(left, PRECISION)
            if b_up is not None:
                other = read((b_up, b_row, b_column), (k, n), depth, column, BLOCK_K, BLOCK_N, TMA_IN, B_TRANSPOSED)
                up_acc = tl.dot(left, _rounded(other, PRECISION), up_acc, input_precision=PRECISION)
            acc = tl.dot(left, _rounded(right, PRECISION), acc, input_precision=PRECISION)

        finished += tl.num_programs(0)
        tile_m, tile_n = _corner(finished if partials is None else finished % tiles, tiles_m, tiles_n, GROUP_M)
        row, column = tile_m * BLOCK_M, tile_n * BLOCK_N
        for piece in tl.static_range(SUBTILES):
            start = column + piece * (BLOCK_N // SUBTILES)
            if partials is None:
                apply_epilogue(
                    subtile(acc, piece, SUBTILES), None if b_up is None else subtile(up_acc, piece, SUBTILES),
                    (m, n), row, start, (out, out_row, out_column), (residual, residual_row, residual_column),
                    (bias, bias_stride, up_bias, up_bias_stride), (pre, up, d_up, hidden), sums,
                    ACTIVATION, BACKWARD, DTYPE, TMA_OUT,
                )
            else:
                layer = (finished // tiles).to(tl.int64)
                write((partials + layer * m * n, n, 1), (m, n), row, start, subtile(acc, piece, SUBTILES))
                if b_up is not None:
                    layer += splits
                    write((partials + layer * m * n, n, 1), (m, n), row, start, subtile(up_acc, piece, SUBTILES))


@triton.jit(do_not_specialize=["splits"])
def finish(
    partials: tl.tensor, way_stride: tl.tensor, split_stride: tl.tensor,
    row_stride: tl.tensor, column_stride: tl.tensor,
    m: tl.tensor, n: tl.tensor, splits: tl.tensor,
    out: tl.tensor, out_row: tl.tensor, out_column: tl.tensor,
    residual: tl.tensor, residual_row: tl.tensor, residual_column: tl.tensor,
    bias: tl.tensor, bias_stride: tl.tensor, up_bias: tl.tensor, up_bias_stride: tl.tensor,
    pre: tl.tensor, up: tl.tensor, d_up: tl.tensor, hidden: tl.tensor, sums: tl.tensor,
    ACTIVATION: tl.constexpr, BACKWARD: tl.constexpr, DTYPE: tl.constexpr, TMA_OUT: tl.constexpr,
    GATED: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:
    """Adds `partials[way, split]` in the order of the splits, so the same bits come of every run."""
    tiles_n = tl.cdiv(n, BLOCK_N)
    for tile in range(tl.program_id(0), tl.cdiv(m, BLOCK_M) * tiles_n, tl.num_programs(0)):
        row, column = tile // tiles_n * BLOCK_M, tile % tiles_n * BLOCK_N
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        up_acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        layer = partials
        for _ in range(splits):
            acc += read((layer, row_stride, column_stride), (m, n), row, column, BLOCK_M, BLOCK_N).to(tl.float32)
            if GATED:
                up_acc += read((layer + way_stride, row_stride, column_stride), (m, n), row, column, BLOCK_M, BLOCK_N)
            layer += split_stride
        apply_epilogue(
            acc, up_acc if GATED else None,
            (m, n), row, column, (out, out_row, out_column), (residual, residual_row, residual_column),
            (bias, bias_stride, up_bias, up_bias_stride), (pre, up, d_up, hidden), sums,
            ACTIVATION, BACKWARD, DTYPE, TMA_OUT,
        )
# fmt: on
