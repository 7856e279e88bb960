"""From tensors and a `Config` to a launch of the GEMM."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from tp_triton.kernels import gemm
from tp_triton.kernels.config import Config, Problem, cdiv
from tp_triton.kernels.device import card_of
from tp_triton.kernels.epilogue import Epilogue
from tp_triton.kernels.launcher import launch
from tp_triton.kernels.pitch import tma_reads, tma_writes, transposed

DTYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}
MAX_SIZE = 2**31 - 2**16  # offsets have 64 bits, but a tile's coordinates have 32
MOST_JOINED = 2
_FINISH_TILE = (16, 128)


class Joined(NamedTuple):
    """One more weight in a GEMM's launch, with the first one's strides. Those of one launch are all of one kind:

    - with an `a`, `a @ b` is added to the first product, before the epilogue;
    - with an `out`, that gets the first `a` times `b`, plus `bias`. The epilogue then has a bias at most.

    Its `a` or `out` has the first one's column stride, and its bias the first one's stride.
    """

    b: Tensor
    a: Tensor | None = None
    out: Tensor | None = None
    bias: Tensor | None = None


def describe(
    a: Tensor, b: Tensor, epilogue: Epilogue, b_up: Tensor | None = None, joined: Sequence[Joined] = ()
) -> Problem:
    widths = (b.shape[1], *(part.b.shape[1] for part in joined if part.out is not None))
    depths = (b.shape[0], *(part.b.shape[0] for part in joined if part.a is not None))
    m, n, k = a.shape[0], sum(widths), sum(depths)
    if max(m, n, k) > MAX_SIZE:
        raise ValueError(f"a {m} x {n} x {k} product is past the limit of {MAX_SIZE} a side")
    tf32 = a.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    dtype = "tf32" if tf32 else str(a.dtype).removeprefix("torch.")
    layout = "NT"[transposed(a)] + "NT"[transposed(b)]
    operands = (a, b, b_up, *(operand for part in joined for operand in (part.a, part.b)))
    aligned = all(tma_reads(operand, transposed(operand)) for operand in operands if operand is not None)
    parts = (sizes if len(sizes) > 1 else () for sizes in (widths, depths))
    wide = epilogue.residual is not None and epilogue.residual.itemsize > a.itemsize
    return Problem(m, n, k, dtype, layout, epilogue.name + "+fp32" * wide, 1 if b_up is None else 2, aligned, *parts)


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
        partials = a.new_empty((problem.ways, splits, m, n), dtype=torch.float32)
        stores = _stores(partials[0, 0], Epilogue(), None, a.dtype, None)
    else:
        sums = _new_sums(epilogue, m, config.block_m)
        if tma and _tma_stores(out, epilogue, joined):
            tile = config.block_m, config.block_n // config.subtiles
        stores = _stores(out, epilogue, sums, a.dtype, tile)
    more: list[Any] = []
    for part in joined:
        more += [right(part.b), left(part.a)]
        more += [None] * 2 if part.a is None else [None if tma else part.a.stride(0), part.a.shape[1]]
        if part.out is None:
            more += [None] * 4
        else:
            place = (_descriptor(part.out, *tile), None) if tile else (part.out, part.out.stride(0))
            more += [*place, part.out.shape[1], part.bias]
    depths = problem.depths or (k,)
    k_steps = max(1, cdiv(sum(cdiv(depth, config.block_k) for depth in depths), splits))  # with k = 0, one of nothing
    # Triton is told only what widens a load, or it would compile again for each kind of token count.
    m_divisor = 16 if not tma and problem.layout[0] == "T" and m % 16 == 0 else 1
    k_divisor = 16 if not tma and problem.layout != "TN" and not any(depth % 16 for depth in depths) else 1
    launch(
        gemm.gemm, min(config.tiles(problem), card_of(a.device).most_blocks(sms, config.blocks_per_sm)), a.device,
        left(a), right(b), right(b_up), *((0, 0, 0, 0) if tma else (*a.stride(), *b.stride())),
        m, n, k, k_steps, splits, partials, *(right(weight, tail) if tail else None for weight in (b, b_up)),
        *more, *[None] * 8 * (MOST_JOINED - len(joined)), *stores,
        tma, a_transposed, b_transposed, "tf32" if problem.dtype == "tf32" else "ieee", m_divisor, k_divisor,
        config.block_m, config.block_n, config.block_k, config.group_m, config.subtiles,
        num_warps=config.warps, num_stages=config.stages,
    )  # fmt: skip
    if partials is not None:
        launch_finish(partials, out, epilogue, a.dtype, sms)
    elif sums is not None:
        torch.sum(sums, 1, out=epilogue.bias_grads)


def launch_finish(
    partials: Tensor, out: Tensor, epilogue: Epilogue, dtype: torch.dtype, sms: int | None = None
) -> None:
    """`out = epilogue(partials.sum(1))` on `sms` SMs or on all, for `partials` of shape `[ways, splits, m, n]`."""
    ways, splits, m, n = partials.shape
    sums = _new_sums(epilogue, m, _FINISH_TILE[0])
    stores = _stores(out, epilogue, sums, dtype, None)
    card, tiles = card_of(out.device), cdiv(m, _FINISH_TILE[0]) * cdiv(n, _FINISH_TILE[1])
    blocks = min(tiles, card.most_blocks(sms or card.sms, tiles))
    launch(
        gemm.finish, blocks, out.device, partials, *partials.stride(), m, n, splits, *stores, ways > 1, *_FINISH_TILE
    )
    if sums is not None:
        torch.sum(sums, 1, out=epilogue.bias_grads)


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


def _stores(
    out: Tensor, e: Epilogue, sums: Tensor | None, dtype: torch.dtype, tma_tile: tuple[int, int] | None
) -> tuple[Any, ...]:
    """The epilogue's arguments, which both kernels take in the same order."""
    matrices: list[Any] = [out, e.residual, e.pre, e.up, e.d_up, e.hidden]
    pitches = {shard.stride(0) for shard in matrices[2:] if shard is not None and len(shard) > 1}
    if len(pitches) > 1:
        raise ValueError(f"an epilogue's shards must have one row stride, not {sorted(pitches)}")
    if tma := tma_tile is not None:
        matrices = [_descriptor(matrix, *tma_tile) for matrix in matrices]
    out_strides, residual_strides = ((0, 0) if tma or t is None else t.stride() for t in (out, e.residual))
    bias_stride, up_bias_stride = (0 if bias is None else bias.stride(0) for bias in (e.bias, e.up_bias))
    return (
        matrices[0], *out_strides, matrices[1], *residual_strides, e.bias, bias_stride, e.up_bias, up_bias_stride,
        *matrices[2:], 0 if tma else max(pitches, default=0), sums, e.activation, e.backward, DTYPES[dtype], tma,
    )  # fmt: skip


def _descriptor(matrix: Tensor | None, rows: int, columns: int, by_columns: bool = False) -> Any:
    if matrix is None:
        return None
    order = slice(None, None, -1 if by_columns else 1)
    return TensorDescriptor(matrix, list(matrix.shape)[order], list(matrix.stride())[order], [rows, columns][order])
