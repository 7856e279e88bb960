"""The persistent GEMM, and the kernel that finishes a product which is already in memory.

One launch can read up to three weights, `b`, `b2` and `b3`. Joined along N, they share `a` and each has its own output.
Joined along K, each has its own `a`, and one accumulator adds up the products.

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


@triton.jit
def _pick(index: tl.tensor, starts: tl.tuple, first: tl.tensor, second: tl.tensor, third: tl.tensor) -> Any:
    """That of the part which `index` lies in. The second and the third begin at `starts`, or are None."""
    value = first
    if second is not None:  # noqa: SIM102 (the outer test is the compiler's, and the inner one the GPU's)
        if index >= starts[0]:
            value = second
    if third is not None:  # noqa: SIM102
        if index >= starts[1]:
            value = third
    return value


@triton.jit
def _choose(index: tl.tensor, starts: tl.tuple, first: tl.tensor, second: tl.tensor, third: tl.tensor) -> Any:
    """`_pick` for integers, which the launcher may have made constants."""
    value = first
    if second is not None:
        value = tl.where(index >= starts[0], second, value)
    if third is not None:
        value = tl.where(index >= starts[1], third, value)
    return value


@triton.jit
def _starts(first: tl.tensor, second: tl.tensor, third: tl.tensor, BLOCK: tl.constexpr) -> Any:
    """The blocks at which the second and the third part begin, and at which the last ends. Parts share no block."""
    start2 = tl.cdiv(first, BLOCK)
    start3 = start2 if second is None else start2 + tl.cdiv(second, BLOCK)
    return start2, start3, start3 if third is None else start3 + tl.cdiv(third, BLOCK)


@triton.jit
def _within(index: tl.tensor, starts: tl.tuple, second: tl.tensor, third: tl.tensor) -> Any:
    """`index`, counted from the start of its part."""
    return index - _choose(
        index, starts, 0, None if second is None else starts[0], None if third is None else starts[1]
    )


# fmt: off
@triton.jit
def _read_weight(
    weight: tl.tensor, place: tl.tuple, column: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    TMA: tl.constexpr, TRANSPOSED: tl.constexpr, PRECISION: tl.constexpr,
) -> Any:
    """`place` is the weight's two strides, its shape, and the tile's first row."""
    matrix, shape = (weight, place[0], place[1]), (place[2], place[3])
    return _rounded(read(matrix, shape, place[4], column, ROWS, COLUMNS, TMA, TRANSPOSED), PRECISION)


@triton.jit(do_not_specialize=["m", "k", "k2", "k3", "k_steps", "splits"])  # any of the first four can count tokens
def gemm(
    a: tl.tensor, b: tl.tensor, b_up: tl.tensor, a_row: tl.tensor,
    a_column: tl.tensor, b_row: tl.tensor, b_column: tl.tensor,
    m: tl.tensor, n: tl.tensor, k: tl.tensor, k_steps: tl.tensor, splits: tl.tensor,
    partials: tl.tensor,  # fp32 [ways, splits, m, n] under a split over K, and then the epilogue is `finish`'s
    b_tail: tl.tensor, b_up_tail: tl.tensor,  # `b` and `b_up` again, for the last third of a tile of 96 columns
    b2: tl.tensor, a2: tl.tensor, a2_row: tl.tensor, k2: tl.tensor,
    out2: tl.tensor, out2_row: tl.tensor, n2: tl.tensor, bias2: tl.tensor,
    b3: tl.tensor, a3: tl.tensor, a3_row: tl.tensor, k3: tl.tensor,
    out3: tl.tensor, out3_row: tl.tensor, n3: tl.tensor, bias3: tl.tensor,
    out: tl.tensor, out_row: tl.tensor, out_column: tl.tensor,
    residual: tl.tensor, residual_row: tl.tensor, residual_column: tl.tensor,
    bias: tl.tensor, bias_stride: tl.tensor, up_bias: tl.tensor, up_bias_stride: tl.tensor,
    pre: tl.tensor, up: tl.tensor, d_up: tl.tensor, hidden: tl.tensor, pitch: tl.tensor, sums: tl.tensor,
    ACTIVATION: tl.constexpr, BACKWARD: tl.constexpr, DTYPE: tl.constexpr, TMA_OUT: tl.constexpr,
    TMA_IN: tl.constexpr, A_TRANSPOSED: tl.constexpr, B_TRANSPOSED: tl.constexpr, PRECISION: tl.constexpr,
    M_DIVISOR: tl.constexpr, K_DIVISOR: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, GROUP_M: tl.constexpr, SUBTILES: tl.constexpr,
) -> None:
    # A tensor's sides are powers of two, so a tile of 96 columns is one of 64 and a tail of 32.
    TAIL: tl.constexpr = 0 if b_tail is None else BLOCK_N // 3
    HEAD: tl.constexpr = BLOCK_N - TAIL
    PIECES: tl.constexpr = SUBTILES * HEAD // BLOCK_N
    m = m // M_DIVISOR * M_DIVISOR  # the same number, now known to allow wide loads
    n_starts, k_starts = _starts(n, n2, n3, BLOCK_N), _starts(k, k2, k3, BLOCK_K)
    tiles_m = tl.cdiv(m, BLOCK_M)
    tiles_n = n_starts[2]
    tiles = tiles_m * tiles_n
    jobs = tiles if partials is None else tiles * splits
    tl.assume(k_steps > 0)  # or the flattened loop holds the epilogue twice
    # The loads run ahead into the next tile. A counter of its own keeps the epilogue out of that part of the loop.
    finished = tl.program_id(0) - tl.num_programs(0)
    # With two accumulators, a flattened loop clears them while a wgmma is in flight, and ptxas serialises it.
    for job in tl.range(tl.program_id(0), jobs, tl.num_programs(0), flatten=TMA_IN and b_up is None):
        tile_m, tile_n = _corner(job if partials is None else job % tiles, tiles_m, tiles_n, GROUP_M)
        row, column = tile_m * BLOCK_M, _within(tile_n, n_starts, n2, n3) * BLOCK_N
        width = _choose(tile_n, n_starts, n, n2, n3)
        first_step = 0 if partials is None else job // tiles * k_steps
        acc = tl.zeros((BLOCK_M, HEAD), tl.float32)
        up_acc = tl.zeros((BLOCK_M, HEAD), tl.float32)
        tail_acc = tl.zeros((BLOCK_M, HEAD // 2), tl.float32)
        up_tail_acc = tl.zeros((BLOCK_M, HEAD // 2), tl.float32)
        for count in range(k_steps):
            step = first_step + count
            depth = _within(step, k_starts, k2, k3) * BLOCK_K
            length = _choose(step, k_starts, k, k2, k3) // K_DIVISOR * K_DIVISOR
            weight = _pick(tile_n, n_starts, b, b2, b3) if k2 is None else _pick(step, k_starts, b, b2, b3)
            source = (_pick(step, k_starts, a, a2, a3), _choose(step, k_starts, a_row, a2_row, a3_row), a_column)
            left = read(source, (m, length), row, depth, BLOCK_M, BLOCK_K, TMA_IN, A_TRANSPOSED)
            left, place = _rounded(left, PRECISION), (b_row, b_column, length, width, depth)
            right = _read_weight(weight, place, column, BLOCK_K, HEAD, TMA_IN, B_TRANSPOSED, PRECISION)
            if b_up is not None:
                other = _read_weight(b_up, place, column, BLOCK_K, HEAD, TMA_IN, B_TRANSPOSED, PRECISION)
                up_acc = tl.dot(left, other, up_acc, input_precision=PRECISION)
            acc = tl.dot(left, right, acc, input_precision=PRECISION)
            if b_tail is not None:
                tail = _read_weight(b_tail, place, column + HEAD, BLOCK_K, TAIL, TMA_IN, B_TRANSPOSED, PRECISION)
                tail_acc = tl.dot(left, tail, tail_acc, input_precision=PRECISION)
                tail = _read_weight(b_up_tail, place, column + HEAD, BLOCK_K, TAIL, TMA_IN, B_TRANSPOSED, PRECISION)
                up_tail_acc = tl.dot(left, tail, up_tail_acc, input_precision=PRECISION)

        finished += tl.num_programs(0)
        tile_m, tile_n = _corner(finished if partials is None else finished % tiles, tiles_m, tiles_n, GROUP_M)
        row, column = tile_m * BLOCK_M, _within(tile_n, n_starts, n2, n3) * BLOCK_N
        for piece in tl.static_range(SUBTILES):
            start = column + piece * (BLOCK_N // SUBTILES)
            if piece < PIECES:
                product, up_product = subtile(acc, piece, PIECES), subtile(up_acc, piece, PIECES)
            else:
                product = subtile(tail_acc, piece - PIECES, SUBTILES - PIECES)
                up_product = subtile(up_tail_acc, piece - PIECES, SUBTILES - PIECES)
            if partials is None:
                apply_epilogue(
                    product, None if b_up is None else up_product,
                    (m, _choose(tile_n, n_starts, n, n2, n3)), row, start,
                    (_pick(tile_n, n_starts, out, out2, out3), _choose(tile_n, n_starts, out_row, out2_row, out3_row),
                     out_column),
                    (residual, residual_row, residual_column),
                    (None if bias is None else _pick(tile_n, n_starts, bias, bias2, bias3), bias_stride, up_bias,
                     up_bias_stride),
                    (pre, up, d_up, hidden, pitch), sums, ACTIVATION, BACKWARD, DTYPE, TMA_OUT,
                )
            else:
                layer = (finished // tiles).to(tl.int64)
                write((partials + layer * m * n, n, 1), (m, n), row, start, product)
                if b_up is not None:
                    write((partials + (layer + splits) * m * n, n, 1), (m, n), row, start, up_product)


@triton.jit(do_not_specialize=["m", "splits"])
def finish(
    partials: tl.tensor, way_stride: tl.tensor, split_stride: tl.tensor,
    row_stride: tl.tensor, column_stride: tl.tensor,
    m: tl.tensor, n: tl.tensor, splits: tl.tensor,
    out: tl.tensor, out_row: tl.tensor, out_column: tl.tensor,
    residual: tl.tensor, residual_row: tl.tensor, residual_column: tl.tensor,
    bias: tl.tensor, bias_stride: tl.tensor, up_bias: tl.tensor, up_bias_stride: tl.tensor,
    pre: tl.tensor, up: tl.tensor, d_up: tl.tensor, hidden: tl.tensor, pitch: tl.tensor, sums: tl.tensor,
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
            (bias, bias_stride, up_bias, up_bias_stride), (pre, up, d_up, hidden, pitch), sums,
            ACTIVATION, BACKWARD, DTYPE, TMA_OUT,
        )
# fmt: on
