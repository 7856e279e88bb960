"""From tensors and a `Config` to a launch of the GEMM."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from tp_triton.kernels import gemm
from tp_triton.kernels.config import SMALL_BATCH, Card, Config, Problem, cdiv
from tp_triton.kernels.device import card_of
from tp_triton.kernels.epilogue import Epilogue
from tp_triton.kernels.launcher import in_order, launch
from tp_triton.kernels.pitch import tma_reads, tma_writes, transposed

DTYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}
MAX_SIZE = 2**31 - 2**16  # offsets have 64 bits, but a tile's coordinates have 32
MOST_JOINED = 2
# Rows, columns and warps, at 16 elements a thread. The large tile keeps memory busy with one block an SM, as beside a
# transfer, and leaves a quarter as many rows of column sums.
_FINISH_SMALL, _FINISH_LARGE = (16, 128, 4), (64, 128, 16)
_NO_LORA = dict.fromkeys((
    "low", "low_row", "low_column", "rank", "factor", "factor2", "factor3", "up_factor", "factor_tail",
    "up_factor_tail", "factor_row", "factor_column",
))  # fmt: skip


class Joined(NamedTuple):
    """One more weight in a GEMM's launch, with the first one's strides. Those of one launch are all of one kind:

    - with an `a`, `a @ b` is added to the first product, before the epilogue;
    - with an `out`, that gets the first `a` times `b`, plus `bias`. The epilogue then has a bias and
      LoRA's term at most. With that term, each has a `factor`.

    Its `a` or `out` has the first one's column stride, and its bias the first one's stride.
    """

    b: Tensor
    a: Tensor | None = None
    out: Tensor | None = None
    bias: Tensor | None = None
    factor: Tensor | None = None


def factors_of(epilogue: Epilogue, joined: Sequence[Joined]) -> list[Tensor]:
    return [t for t in (epilogue.factor, epilogue.up_factor, *(part.factor for part in joined)) if t is not None]


def precision_of(a: Tensor) -> str:
    """As `Problem.dtype`."""
    tf32 = a.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return "tf32" if tf32 else str(a.dtype).removeprefix("torch.")


def describe(
    a: Tensor, b: Tensor, epilogue: Epilogue, b_up: Tensor | None = None, joined: Sequence[Joined] = ()
) -> Problem:
    widths = (b.shape[1], *(part.b.shape[1] for part in joined if part.out is not None))
    depths = (b.shape[0], *(part.b.shape[0] for part in joined if part.a is not None))
    m, n, k = a.shape[0], sum(widths), sum(depths)
    if max(m, n, k) > MAX_SIZE:
        raise ValueError(f"a {m} x {n} x {k} product is past the limit of {MAX_SIZE} a side")
    layout = "NT"[transposed(a)] + "NT"[transposed(b)]
    operands = (a, b, b_up, *(operand for part in joined for operand in (part.a, part.b)))
    aligned = all(tma_reads(operand, transposed(operand)) for operand in operands if operand is not None)
    rank = 0
    if (low := epilogue.low) is not None:  # its tiles go into the same buffers as the other operands'
        rank, aligned = low.shape[1], aligned and tma_reads(low, transposed(a))
        aligned = aligned and all(tma_reads(factor, transposed(b)) for factor in factors_of(epilogue, joined))
    widths, depths = (sizes if len(sizes) > 1 else () for sizes in (widths, depths))
    wide = epilogue.residual is not None and epilogue.residual.itemsize > a.itemsize
    name = f"{epilogue.name}+fp32" if wide else epilogue.name
    return Problem(m, n, k, precision_of(a), layout, name, 1 if b_up is None else 2, aligned, widths, depths, rank)


def launch_gemm(
    a: Tensor,
    b: Tensor,
    out: Tensor,
    epilogue: Epilogue,
    b_up: Tensor | None,
    problem: Problem,
    config: Config,
    sms: int,
    joined: Sequence[Joined] = (),
) -> None:
    """`out = epilogue(a @ b, a @ b_up)` on `sms` SMs. `problem` is `describe`'s, and `b_up` has `b`'s strides."""
    (m, k), n, splits = a.shape, b.shape[1], config.split_k
    if not config.suits(problem):
        raise ValueError(f"{config} cannot compute {problem}")
    tma = config.tma and problem.aligned
    a_transposed, b_transposed = (tma and letter == "T" for letter in problem.layout)
    tail = config.block_n // 3 if config.block_n % 3 == 0 else 0

    def left(matrix: Tensor | None) -> Any:
        return _descriptor(matrix, config.block_m, config.block_k, a_transposed) if tma else matrix

    def right(matrix: Tensor | None, columns: int = config.block_n - tail) -> Any:
        return _descriptor(matrix, config.block_k, columns, b_transposed) if tma else matrix

    partials = sums = tile = None
    if splits > 1:
        partials = a.new_empty((problem.ways, splits, m, problem.n), dtype=torch.float32)
        stores = _stores(partials[0, 0], Epilogue(), None, a.dtype, None)
    else:
        sums = _new_sums(epilogue, m, config.block_m)
        if tma and _tma_stores(out, epilogue, joined):
            tile = config.block_m, config.block_n // config.subtiles
        stores = _stores(out, epilogue, sums, a.dtype, tile)
    more = _absent("b{}", "a{}", "a{}_row", "k{}", "out{}", "out{}_row", "n{}", "bias{}")
    for number, part in enumerate(joined, 2):
        more[f"b{number}"] = right(part.b)
        if part.a is not None:
            more |= {f"a{number}": left(part.a), f"a{number}_row": None if tma else part.a.stride(0)}
            more[f"k{number}"] = part.a.shape[1]
        more |= _joined_output(number, part, tile)
    more |= _NO_LORA
    if (low := epilogue.low) is not None and (factor := epilogue.factor) is not None:
        strides = (0, 0, 0, 0) if tma else (*low.stride(), *factor.stride())
        more |= dict(zip(("low_row", "low_column", "factor_row", "factor_column"), strides))
        more |= dict(low=left(low), rank=problem.rank, factor=right(factor), up_factor=right(epilogue.up_factor))
        more |= {f"factor{number}": right(part.factor) for number, part in enumerate(joined, 2)}
        if tail:
            more |= dict(factor_tail=right(factor, tail), up_factor_tail=right(epilogue.up_factor, tail))
    depths = (*(problem.depths or (k,)), problem.rank)
    k_steps = max(1, cdiv(sum(cdiv(depth, config.block_k) for depth in depths), splits))  # with k = 0, one of nothing
    # Triton is told only what widens a load, or it would compile again for each kind of token count.
    m_divisor = 16 if not tma and problem.layout[0] == "T" and m % 16 == 0 else 1
    k_divisor = 16 if not tma and problem.layout != "TN" and not any(depth % 16 for depth in depths) else 1
    (a_row, a_column), (b_row, b_column) = ((0, 0), (0, 0)) if tma else (a.stride(), b.stride())
    arguments = in_order(
        gemm.gemm, a=left(a), b=right(b), b_up=right(b_up), a_row=a_row, a_column=a_column, b_row=b_row,
        b_column=b_column, m=m, n=n, k=k, k_steps=k_steps, splits=splits, partials=partials,
        b_tail=right(b, tail) if tail else None, b_up_tail=right(b_up, tail) if tail else None, **more, **stores,
        TMA_IN=tma, A_TRANSPOSED=a_transposed, B_TRANSPOSED=b_transposed,
        PRECISION="tf32" if problem.dtype == "tf32" else "ieee", M_DIVISOR=m_divisor, K_DIVISOR=k_divisor,
        BLOCK_M=config.block_m, BLOCK_N=config.block_n, BLOCK_K=config.block_k, GROUP_M=config.group_m,
        SUBTILES=config.subtiles, WARP_SPECIALIZE=tma and config.warp_specialize,
    )  # fmt: skip
    blocks = min(config.tiles(problem), card_of(a.device).most_blocks(sms, config.blocks_per_sm))
    launch(gemm.gemm, blocks, a.device, *arguments, num_warps=config.warps, num_stages=config.stages)
    if partials is not None:
        outputs = joined if problem.widths else ()
        launch_finish(partials[0], None if b_up is None else partials[1], out, epilogue, a.dtype, sms, outputs)
    elif sums is not None:
        torch.sum(sums, 1, out=epilogue.bias_grads)


def launch_finish(
    partials: Tensor,
    up_partials: Tensor | None,
    out: Tensor,
    epilogue: Epilogue,
    dtype: torch.dtype,
    sms: int | None = None,
    joined: Sequence[Joined] = (),
) -> None:
    """`out = epilogue(partials.sum(0), up_partials.sum(0))`, on `sms` SMs or on all.

    Both are `[splits, m, n]`, with the same strides. With one split, `partials` may be `out` or the `pre` that is to be
    written, and `up_partials` may be that `up`. The columns for the `joined` outputs come after those for `out`.
    """
    (splits, m, _), card = partials.shape, card_of(out.device)
    outs = [out, *(part.out for part in joined if part.out is not None)]
    widths = [matrix.shape[1] for matrix in outs]
    if splits == 1 and not epilogue.backward:  # a product that is already in its place is not written again
        if epilogue.bias is None and _is(partials, epilogue.pre):
            epilogue = epilogue._replace(pre=None)
        if epilogue.up_bias is None and _is(up_partials, epilogue.up):
            epilogue = epilogue._replace(up=None)

    rows, columns, warps = tile = finish_tile(splits, m, widths, card)
    tiles = _count(tile, m, widths)
    sums = _new_sums(epilogue, m, rows)
    split_stride = partials.stride(0) if splits > 1 else 0
    matrices = [*outs, epilogue.residual, epilogue.pre, epilogue.up, epilogue.d_up, epilogue.hidden]
    strides = [split_stride, partials.stride(1), *(matrix.stride(0) for matrix in matrices if matrix is not None)]
    divisor = 1 if any(stride % 8 for stride in strides) else 8  # Triton itself sees only multiples of 16
    more = _absent("out{}", "out{}_row", "n{}", "bias{}")
    for number, part in enumerate(joined, 2):
        more |= _joined_output(number, part, None)
    arguments = in_order(
        gemm.finish, partials=partials, up_partials=up_partials, split_stride=split_stride,
        row_stride=partials.stride(1), column_stride=partials.stride(2), m=m, n=widths[0],
        splits=splits if splits > 1 else None, **more, **_stores(out, epilogue, sums, dtype, None),
        DIVISOR=divisor, RAGGED=any(width % divisor for width in widths), BLOCK_M=rows, BLOCK_N=columns,
    )  # fmt: skip
    launch(gemm.finish, min(tiles, card.most_blocks(sms or card.sms, tiles)), out.device, *arguments, num_warps=warps)
    if sums is not None:
        torch.sum(sums, 1, out=epilogue.bias_grads)


def finish_tile(splits: int, m: int, widths: Sequence[int], card: Card) -> tuple[int, int, int]:
    """Several splits already keep many loads in flight, and would spill registers at the large tile's 16 warps."""
    large = splits == 1 and m > SMALL_BATCH and _count(_FINISH_LARGE, m, widths) >= card.sms
    return _FINISH_LARGE if large else _FINISH_SMALL


def _count(tile: tuple[int, int, int], m: int, widths: Sequence[int]) -> int:
    return cdiv(m, tile[0]) * sum(cdiv(width, tile[1]) for width in widths)


def _is(product: Tensor | None, matrix: Tensor | None) -> bool:
    """Whether `product[0]` is `matrix`. Meta tensors have no addresses to compare."""
    if product is None or matrix is None or product.untyped_storage() is not matrix.untyped_storage():
        return False
    return (product.storage_offset(), product.stride()[1:]) == (matrix.storage_offset(), matrix.stride())


def _new_sums(epilogue: Epilogue, m: int, block_m: int) -> Tensor | None:
    grads = epilogue.bias_grads
    return None if grads is None else grads.new_empty((grads.shape[0], cdiv(m, block_m), grads.shape[1]))


def _tma_stores(out: Tensor, e: Epilogue, joined: Sequence[Joined]) -> bool:
    """Whether TMA takes all of the epilogue's matrices."""
    saved = [e.pre, e.up]
    written = [out, e.d_up, e.hidden, *(part.out for part in joined), *(() if e.backward else saved)]
    return all(tma_writes(matrix, e.padded) for matrix in written if matrix is not None) and all(
        tma_reads(matrix) for matrix in (e.residual, *saved) if matrix is not None
    )


def _absent(*names: str) -> dict[str, Any]:
    """None for those arguments of each weight that could be joined."""
    return {name.format(number): None for number in range(2, 2 + MOST_JOINED) for name in names}


def _joined_output(number: int, part: Joined, tma_tile: tuple[int, int] | None) -> dict[str, Any]:
    if part.out is None:
        return {}
    out, row = (_descriptor(part.out, *tma_tile), None) if tma_tile else (part.out, part.out.stride(0))
    return {f"out{number}": out, f"out{number}_row": row, f"n{number}": part.out.shape[1], f"bias{number}": part.bias}


def _stores(
    out: Tensor, e: Epilogue, sums: Tensor | None, dtype: torch.dtype, tma_tile: tuple[int, int] | None
) -> dict[str, Any]:
    """The epilogue's arguments, which both kernels take."""
    shards = dict(pre=e.pre, up=e.up, d_up=e.d_up, hidden=e.hidden)
    pitches = {shard.stride(0) for shard in shards.values() if shard is not None and len(shard) > 1}
    if len(pitches) > 1:
        raise ValueError(f"an epilogue's shards must have one row stride, not {sorted(pitches)}")
    found: dict[str, Any] = dict(out=out, residual=e.residual, **shards)
    if tma_tile is not None:
        found = {name: _descriptor(matrix, *tma_tile) for name, matrix in found.items()}
    for name, matrix in (("out", out), ("residual", e.residual)):
        found[f"{name}_row"], found[f"{name}_column"] = (0, 0) if tma_tile or matrix is None else matrix.stride()
    for name, bias in (("bias", e.bias), ("up_bias", e.up_bias)):
        found[name], found[f"{name}_stride"] = bias, 0 if bias is None else bias.stride(0)
    found |= dict(pitch=0 if tma_tile else max(pitches, default=0), sums=sums, ACTIVATION=e.activation)
    return found | dict(BACKWARD=e.backward, DTYPE=DTYPES[dtype], TMA_OUT=tma_tile is not None)


def _descriptor(matrix: Tensor | None, rows: int, columns: int, by_columns: bool = False) -> Any:
    if matrix is None:
        return None
    order = slice(None, None, -1 if by_columns else 1)
    return TensorDescriptor(matrix, list(matrix.shape)[order], list(matrix.stride())[order], [rows, columns][order])
