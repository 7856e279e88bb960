"""The persistent GEMM, and the kernel that finishes a product which is already in memory.

One launch can read up to three weights, `b`, `b2` and `b3`. Joined along N, they share `a` and each has its own output.
Joined along K, each has its own `a`, and one accumulator adds up the products.
LoRA's term, `low @ factor`, is more steps of K after those, with a factor for each output.

Arguments are flat because Triton's launcher finds descriptors only at the top level.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tp_triton.kernels.epilogue import Biases, Shards, Sums, apply_epilogue
from tp_triton.kernels.tile import Matrix, read, subtile, write


class _Starts(NamedTuple):
    """The blocks at which the second and the third part begin, and at which the last ends. Parts share no block."""

    second: Any
    third: Any
    end: Any


class _Place(NamedTuple):
    """What the weights of one step have in common: their strides and shape, and the tile's first row."""

    row_stride: Any
    column_stride: Any
    height: Any
    width: Any
    row: Any


class _Strides(NamedTuple):
    split: Any
    row: Any
    column: Any


@triton.jit
def corner(tile: tl.tensor, tiles_m: tl.tensor, tiles_n: tl.tensor, GROUP_M: tl.constexpr) -> Any:
    """Tiles go down bands of GROUP_M rows, so that blocks running together share operands in L2."""
    first = tile // (GROUP_M * tiles_n) * GROUP_M
    height = tl.minimum(tiles_m - first, GROUP_M)
    within = tile % (GROUP_M * tiles_n)
    return first + within % height, within // height


@triton.jit
def rounded(operand: tl.tensor, PRECISION: tl.constexpr) -> Any:
    """Tensor cores ignore a TF32 operand's low 13 bits. Adding half of that step first rounds it to nearest.

    Infinity gains only ignored bits. NaN is replaced, since the sum could carry out of it or leave infinity's bits.
    """
    if PRECISION == "tf32":
        bits = tl.where(operand == operand, operand.to(tl.int32, bitcast=True) + 0x1000, 0x7FFFFFFF)
        operand = bits.to(tl.float32, bitcast=True)
    return operand


@triton.jit
def _pick(index: tl.tensor, starts: _Starts, first: tl.tensor, second: tl.tensor, third: tl.tensor) -> Any:
    """That of the part which `index` lies in. The second and the third begin at `starts`, or are None."""
    value = first
    if second is not None:  # noqa: SIM102 (the outer test is the compiler's, and the inner one the GPU's)
        if index >= starts.second:
            value = second
    if third is not None:  # noqa: SIM102
        if index >= starts.third:
            value = third
    return value


@triton.jit
def _choose(index: tl.tensor, starts: _Starts, first: tl.tensor, second: tl.tensor, third: tl.tensor) -> Any:
    """`_pick` for integers, which the launcher may have made constants."""
    value = first
    if second is not None:
        value = tl.where(index >= starts.second, second, value)
    if third is not None:
        value = tl.where(index >= starts.third, third, value)
    return value


@triton.jit
def _instead(condition: tl.tensor, own: tl.tensor, other: tl.tensor) -> Any:
    """`other`, if there is one and the condition holds. `tl.where` takes no descriptors."""
    if other is not None:  # noqa: SIM102
        if condition:
            own = other
    return own


@triton.jit
def _starts(first: tl.tensor, second: tl.tensor, third: tl.tensor, BLOCK: tl.constexpr) -> Any:
    start2 = tl.cdiv(first, BLOCK)
    start3 = start2 if second is None else start2 + tl.cdiv(second, BLOCK)
    return _Starts(start2, start3, start3 if third is None else start3 + tl.cdiv(third, BLOCK))


@triton.jit
def _within(index: tl.tensor, starts: _Starts, second: tl.tensor, third: tl.tensor) -> Any:
    """`index`, counted from the start of its part."""
    return index - _choose(
        index, starts, 0, None if second is None else starts.second, None if third is None else starts.third
    )


@triton.jit
def _side_by_side(index: tl.tensor, starts: _Starts, n: tl.tensor, n2: tl.tensor, n3: tl.tensor) -> Any:
    """Where the columns of `index`'s part begin in a matrix that holds all the parts, and that matrix's width."""
    two = n if n2 is None else n + n2
    first = _choose(index, starts, 0, None if n2 is None else n, None if n3 is None else two)
    return first, two if n3 is None else two + n3


@triton.jit
def multiple(value: tl.tensor, DIVISOR: tl.constexpr) -> Any:
    """The same number, now known to allow wide loads and stores."""
    if DIVISOR > 1:
        value = value // DIVISOR * DIVISOR
    return value


# fmt: off
@triton.jit
def _read_weight(
    weight: tl.tensor, place: _Place, column: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    TMA: tl.constexpr, TRANSPOSED: tl.constexpr, PRECISION: tl.constexpr,
) -> Any:
    matrix, shape = Matrix(weight, place.row_stride, place.column_stride), (place.height, place.width)
    return rounded(read(matrix, shape, place.row, column, ROWS, COLUMNS, TMA, TRANSPOSED), PRECISION)


@triton.jit(do_not_specialize=["m", "k", "k2", "k3", "k_steps", "splits", "rank"])  # the first four may count tokens
def gemm(
    a: tl.tensor, b: tl.tensor, b_up: tl.tensor, a_row: tl.tensor,
    a_column: tl.tensor, b_row: tl.tensor, b_column: tl.tensor,
    m: tl.tensor, n: tl.tensor, k: tl.tensor, k_steps: tl.tensor, splits: tl.tensor,
    partials: tl.tensor,  # fp32 [ways, splits, m, n + n2 + n3] under a split over K; the epilogue is then `finish`'s
    b_tail: tl.tensor, b_up_tail: tl.tensor,  # `b` and `b_up` again, for the last third of a tile of 96 columns
    b2: tl.tensor, a2: tl.tensor, a2_row: tl.tensor, k2: tl.tensor,
    out2: tl.tensor, out2_row: tl.tensor, n2: tl.tensor, bias2: tl.tensor,
    b3: tl.tensor, a3: tl.tensor, a3_row: tl.tensor, k3: tl.tensor,
    out3: tl.tensor, out3_row: tl.tensor, n3: tl.tensor, bias3: tl.tensor,
    low: tl.tensor, low_row: tl.tensor, low_column: tl.tensor, rank: tl.tensor,
    factor: tl.tensor, factor2: tl.tensor, factor3: tl.tensor, up_factor: tl.tensor,
    factor_tail: tl.tensor, up_factor_tail: tl.tensor, factor_row: tl.tensor, factor_column: tl.tensor,
    out: tl.tensor, out_row: tl.tensor, out_column: tl.tensor,
    residual: tl.tensor, residual_row: tl.tensor, residual_column: tl.tensor,
    bias: tl.tensor, bias_stride: tl.tensor, up_bias: tl.tensor, up_bias_stride: tl.tensor,
    pre: tl.tensor, up: tl.tensor, d_up: tl.tensor, hidden: tl.tensor, pitch: tl.tensor, sums: tl.tensor,
    ACTIVATION: tl.constexpr, BACKWARD: tl.constexpr, DTYPE: tl.constexpr, TMA_OUT: tl.constexpr,
    TMA_IN: tl.constexpr, A_TRANSPOSED: tl.constexpr, B_TRANSPOSED: tl.constexpr, PRECISION: tl.constexpr,
    M_DIVISOR: tl.constexpr, K_DIVISOR: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, GROUP_M: tl.constexpr, SUBTILES: tl.constexpr,
    WARP_SPECIALIZE: tl.constexpr,
) -> None:
    # A tensor's sides are powers of two, so a tile of 96 columns is one of 64 and a tail of 32.
    TAIL: tl.constexpr = 0 if b_tail is None else BLOCK_N // 3
    HEAD: tl.constexpr = BLOCK_N - TAIL
    PIECES: tl.constexpr = SUBTILES * HEAD // BLOCK_N
    m = m // M_DIVISOR * M_DIVISOR  # the same number, now known to allow wide loads
    n_starts, k_starts = _starts(n, n2, n3, BLOCK_N), _starts(k, k2, k3, BLOCK_K)
    tiles_m = tl.cdiv(m, BLOCK_M)
    tiles_n = n_starts.end
    tiles = tiles_m * tiles_n
    jobs = tiles if partials is None else tiles * splits
    tl.assume(k_steps > 0)  # or the flattened loop holds the epilogue twice
    # The loads run ahead into the next tile. A counter of its own keeps the epilogue out of that part of the loop.
    finished = tl.program_id(0) - tl.num_programs(0)
    # With two accumulators, a flattened loop clears them while a wgmma is in flight, and ptxas serialises it.
    FLATTEN: tl.constexpr = TMA_IN and b_up is None
    # Without TMA, LoRA's steps have a loop of their own, so the main one can keep its pointers. Two weights leave too
    # few registers for that.
    APART: tl.constexpr = low is not None and not TMA_IN and a2 is None and b_up is None
    for job in tl.range(tl.program_id(0), jobs, tl.num_programs(0), flatten=FLATTEN, warp_specialize=WARP_SPECIALIZE):
        tile_m, tile_n = corner(job if partials is None else job % tiles, tiles_m, tiles_n, GROUP_M)
        row, column = tile_m * BLOCK_M, _within(tile_n, n_starts, n2, n3) * BLOCK_N
        width = _choose(tile_n, n_starts, n, n2, n3)
        first_step = 0 if partials is None else job // tiles * k_steps
        acc = tl.zeros((BLOCK_M, HEAD), tl.float32)
        up_acc = tl.zeros((BLOCK_M, HEAD), tl.float32)
        tail_acc = tl.zeros((BLOCK_M, HEAD // 2), tl.float32)
        up_tail_acc = tl.zeros((BLOCK_M, HEAD // 2), tl.float32)
        for loop in tl.static_range(2 if APART else 1):
            begin, end = 0, k_steps
            if APART:
                middle = tl.minimum(tl.maximum(k_starts.end - first_step, 0), k_steps)
                begin, end = (middle, k_steps) if loop == 1 else (0, middle)
            for count in tl.range(begin, end, num_stages=1 if loop == 1 else None):
                step = first_step + count
                depth = _within(step, k_starts, k2, k3) * BLOCK_K
                length = _choose(step, k_starts, k, k2, k3) // K_DIVISOR * K_DIVISOR
                weight = _pick(tile_n, n_starts, b, b2, b3) if k2 is None else _pick(step, k_starts, b, b2, b3)
                source = Matrix(_pick(step, k_starts, a, a2, a3), _choose(step, k_starts, a_row, a2_row, a3_row),
                                a_column)
                place = _Place(b_row, b_column, length, width, depth)
                thin = loop == 1 if APART else step >= k_starts.end
                if low is not None:
                    depth = tl.where(thin, (step - k_starts.end) * BLOCK_K, depth)
                    length = multiple(tl.where(thin, rank, length), K_DIVISOR)
                    weight = _instead(thin, weight, _pick(tile_n, n_starts, factor, factor2, factor3))
                    source = Matrix(_instead(thin, source.base, low), tl.where(thin, low_row, source.row_stride),
                                    tl.where(thin, low_column, a_column))
                    place = _Place(tl.where(thin, factor_row, b_row), tl.where(thin, factor_column, b_column), length,
                                   width, depth)
                left = read(source, (m, length), row, depth, BLOCK_M, BLOCK_K, TMA_IN, A_TRANSPOSED)
                left = rounded(left, PRECISION)
                right = _read_weight(weight, place, column, BLOCK_K, HEAD, TMA_IN, B_TRANSPOSED, PRECISION)
                if b_up is not None:
                    weight = _instead(thin, b_up, up_factor)
                    other = _read_weight(weight, place, column, BLOCK_K, HEAD, TMA_IN, B_TRANSPOSED, PRECISION)
                    up_acc = tl.dot(left, other, up_acc, input_precision=PRECISION)
                acc = tl.dot(left, right, acc, input_precision=PRECISION)
                if b_tail is not None:
                    narrow = _instead(thin, b_tail, factor_tail)
                    tail = _read_weight(narrow, place, column + HEAD, BLOCK_K, TAIL, TMA_IN, B_TRANSPOSED, PRECISION)
                    tail_acc = tl.dot(left, tail, tail_acc, input_precision=PRECISION)
                    narrow = _instead(thin, b_up_tail, up_factor_tail)
                    tail = _read_weight(narrow, place, column + HEAD, BLOCK_K, TAIL, TMA_IN, B_TRANSPOSED, PRECISION)
                    up_tail_acc = tl.dot(left, tail, up_tail_acc, input_precision=PRECISION)

        finished += tl.num_programs(0)
        tile_m, tile_n = corner(finished if partials is None else finished % tiles, tiles_m, tiles_n, GROUP_M)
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
                    Matrix(_pick(tile_n, n_starts, out, out2, out3),
                           _choose(tile_n, n_starts, out_row, out2_row, out3_row), out_column),
                    Matrix(residual, residual_row, residual_column),
                    Biases(None if bias is None else _pick(tile_n, n_starts, bias, bias2, bias3), bias_stride, up_bias,
                           up_bias_stride),
                    Shards(pre, up, d_up, hidden, pitch), Sums(sums, n), ACTIVATION, BACKWARD, DTYPE, TMA_OUT,
                )
            else:
                layer = (finished // tiles).to(tl.int64)
                first, total = _side_by_side(tile_n, n_starts, n, n2, n3)
                shape = (m, _choose(tile_n, n_starts, n, n2, n3))
                write(Matrix(partials + layer * m * total + first, total, 1), shape, row, start, product)
                if b_up is not None:
                    write(Matrix(partials + (layer + splits) * m * total, total, 1), shape, row, start, up_product)


@triton.jit
def _sum_of_splits(
    partials: tl.tensor, strides: _Strides, splits: tl.tensor, shape: tl.tuple, row: tl.tensor, column: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> Any:
    """In the order of the splits, so the same bits come of every run."""
    total = read(Matrix(partials, strides.row, strides.column), shape, row, column, ROWS, COLUMNS).to(tl.float32)
    if splits is not None:
        for split in range(1, splits):
            source = Matrix(partials + tl.cast(split, tl.int64) * strides.split, strides.row, strides.column)
            total += read(source, shape, row, column, ROWS, COLUMNS).to(tl.float32)
    return total


@triton.jit(do_not_specialize=["m", "splits"])
def finish(
    partials: tl.tensor, up_partials: tl.tensor, split_stride: tl.tensor,
    row_stride: tl.tensor, column_stride: tl.tensor,
    m: tl.tensor, n: tl.tensor, splits: tl.tensor,  # None for one
    out2: tl.tensor, out2_row: tl.tensor, n2: tl.tensor, bias2: tl.tensor,
    out3: tl.tensor, out3_row: tl.tensor, n3: tl.tensor, bias3: tl.tensor,
    out: tl.tensor, out_row: tl.tensor, out_column: tl.tensor,
    residual: tl.tensor, residual_row: tl.tensor, residual_column: tl.tensor,
    bias: tl.tensor, bias_stride: tl.tensor, up_bias: tl.tensor, up_bias_stride: tl.tensor,
    pre: tl.tensor, up: tl.tensor, d_up: tl.tensor, hidden: tl.tensor, pitch: tl.tensor, sums: tl.tensor,
    ACTIVATION: tl.constexpr, BACKWARD: tl.constexpr, DTYPE: tl.constexpr, TMA_OUT: tl.constexpr,
    DIVISOR: tl.constexpr,  # of every stride between rows or splits
    RAGGED: tl.constexpr,  # some width is no multiple of it
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:
    """An element is stored only after the product at its place is read, so the two may share memory."""
    n_starts = _starts(n, n2, n3, BLOCK_N)
    strides = _Strides(multiple(split_stride, DIVISOR), multiple(row_stride, DIVISOR), column_stride)
    for tile in range(tl.program_id(0), tl.cdiv(m, BLOCK_M) * n_starts.end, tl.num_programs(0)):
        row, tile_n = tile // n_starts.end * BLOCK_M, tile % n_starts.end
        column, width = _within(tile_n, n_starts, n2, n3) * BLOCK_N, _choose(tile_n, n_starts, n, n2, n3)
        first, _ = _side_by_side(tile_n, n_starts, n, n2, n3)
        if not RAGGED:
            first = multiple(first, DIVISOR)
        # A mask that ends inside a vector makes every access scalar, so a ragged last tile has its own copy of this.
        for edge in tl.static_range(2 if RAGGED else 1):
            if not RAGGED or (column + BLOCK_N > width) == (edge == 1):
                shape = (m, multiple(width, 1 if edge else DIVISOR))
                apply_epilogue(
                    _sum_of_splits(partials + first, strides, splits, shape, row, column, BLOCK_M, BLOCK_N),
                    None if up_partials is None
                    else _sum_of_splits(up_partials, strides, splits, shape, row, column, BLOCK_M, BLOCK_N),
                    shape, row, column,
                    Matrix(_pick(tile_n, n_starts, out, out2, out3),
                           multiple(_choose(tile_n, n_starts, out_row, out2_row, out3_row), DIVISOR), out_column),
                    Matrix(residual, multiple(residual_row, DIVISOR), residual_column),
                    Biases(None if bias is None else _pick(tile_n, n_starts, bias, bias2, bias3), bias_stride, up_bias,
                           up_bias_stride),
                    Shards(pre, up, d_up, hidden, multiple(pitch, DIVISOR)), Sums(sums, n),
                    ACTIVATION, BACKWARD, DTYPE, TMA_OUT,
                )
# fmt: on
