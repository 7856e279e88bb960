"""From tensors and a `Config` to a launch of the GEMM."""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from tp_triton.kernels import gemm
from tp_triton.kernels.config import Config, Problem, cdiv
from tp_triton.kernels.device import card_of, launching_on
from tp_triton.kernels.epilogue import Epilogue

DTYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}
MAX_SIZE = 2**31 - 2**16  # offsets have 64 bits, but a tile's coordinates have 32
_FINISH_TILE = (16, 128)


def describe(a: Tensor, b: Tensor, epilogue: Epilogue, b_up: Tensor | None = None) -> Problem:
    (m, k), n = a.shape, b.shape[1]
    if max(m, n, k) > MAX_SIZE:
        raise ValueError(f"a {m} x {n} x {k} product is past the limit of {MAX_SIZE} a side")
    tf32 = a.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    dtype = "tf32" if tf32 else str(a.dtype).removeprefix("torch.")
    layout = "NT"[_transposed(a)] + "NT"[_transposed(b)]
    aligned = all(_tma_reads(operand, _transposed(operand)) for operand in (a, b, b_up) if operand is not None)
    return Problem(m, n, k, dtype, layout, epilogue.name, 1 if b_up is None else 2, aligned)


def launch_gemm(
    a: Tensor,
    b: Tensor,
    out: Tensor,
    epilogue: Epilogue,
    b_up: Tensor | None,
    problem: Problem,
    config: Config,
    sms: int,
) -> None:
    """`out = epilogue(a @ b, a @ b_up)` on `sms` SMs. `problem` is `describe`'s, and `b_up` has `b`'s strides."""
    m, n, k = problem[:3]
    splits = config.split_k
    tma = config.tma and problem.aligned
    a_transposed, b_transposed = (tma and letter == "T" for letter in problem.layout)
    operands: list[Any] = [a, b, b_up]
    if tma:
        operands = [
            _descriptor(a, config.block_m, config.block_k, a_transposed),
            *(_descriptor(w, config.block_k, config.block_n, b_transposed) for w in (b, b_up)),
        ]
    partials = sums = None
    if splits > 1:
        partials = a.new_empty((problem.ways, splits, m, n), dtype=torch.float32)
        stores = _stores(partials[0, 0], Epilogue(), None, a.dtype, None)
    else:
        sums = _new_sums(epilogue, m, config.block_m)
        stores = _stores(
            out, epilogue, sums, a.dtype, (config.block_m, config.block_n // config.subtiles) if tma else None
        )
    k_steps = max(1, cdiv(k, config.block_k * splits))  # with k = 0, one step that reads nothing
    strides = (0, 0, 0, 0) if tma else (*a.stride(), *b.stride())
    card = card_of(a.device)
    with launching_on(a.device):
        gemm.gemm[(min(config.tiles(problem), card.most_blocks(sms, config.blocks_per_sm)),)](
            *operands, *strides, m, n, k, k_steps, splits, partials, *stores,
            tma, a_transposed, b_transposed, "tf32" if problem.dtype == "tf32" else "ieee",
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
    with launching_on(out.device):
        gemm.finish[(min(tiles, card.most_blocks(sms or card.sms, tiles)),)](
            partials, *partials.stride(), m, n, splits, *stores, ways > 1, *_FINISH_TILE
        )  # fmt: skip
    if sums is not None:
        torch.sum(sums, 1, out=epilogue.bias_grads)


def _new_sums(epilogue: Epilogue, m: int, block_m: int) -> Tensor | None:
    grads = epilogue.bias_grads
    return None if grads is None else grads.new_empty((grads.shape[0], cdiv(m, block_m), grads.shape[1]))


def _stores(
    out: Tensor, e: Epilogue, sums: Tensor | None, dtype: torch.dtype, tma_tile: tuple[int, int] | None
) -> tuple[Any, ...]:
    """The epilogue's arguments, which both kernels take in the same order."""
    matrices: list[Any] = [out, e.residual, e.pre, e.up, e.d_up, e.hidden]
    tma = False
    if tma_tile is not None and all(_tma_writes(matrix) for matrix in matrices if matrix is not None):
        tma, matrices = True, [_descriptor(matrix, *tma_tile) for matrix in matrices]
    out_strides, residual_strides = ((0, 0) if tma or t is None else t.stride() for t in (out, e.residual))
    bias_stride, up_bias_stride = (0 if bias is None else bias.stride(0) for bias in (e.bias, e.up_bias))
    return (
        matrices[0], *out_strides, matrices[1], *residual_strides, e.bias, bias_stride, e.up_bias, up_bias_stride,
        *matrices[2:], sums, e.activation, e.backward, DTYPES[dtype], tma,
    )  # fmt: skip


def _transposed(matrix: Tensor) -> bool:
    rows, columns = matrix.stride()
    return rows == 1 and columns != 1


def _tma_reads(matrix: Tensor, transposed: bool = False) -> bool:
    """What cuTensorMapEncodeTiled asks of a matrix."""
    inner = 0 if transposed else 1
    pitch, width = matrix.stride(1 - inner), matrix.shape[inner]
    return (
        matrix.stride(inner) == 1
        and matrix.numel() > 0
        and width <= pitch < 2**40 // matrix.itemsize
        and (matrix.data_ptr() | pitch * matrix.itemsize) % 16 == 0
    )


def _tma_writes(matrix: Tensor) -> bool:
    """A descriptor store can run on to the next 16-byte boundary, so a row must end on one."""
    return _tma_reads(matrix) and matrix.shape[1] * matrix.itemsize % 16 == 0


def _descriptor(matrix: Tensor | None, rows: int, columns: int, transposed: bool = False) -> Any:
    if matrix is None:
        return None
    order = slice(None, None, -1 if transposed else 1)
    return TensorDescriptor(matrix, list(matrix.shape)[order], list(matrix.stride())[order], [rows, columns][order])
