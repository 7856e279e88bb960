"""An all-reduce, or either of its halves, through memory that all ranks can address.

A message lies at the same offset of every rank's buffer, as vectors of 16 bytes, and each rank owns a slice of it:

    copy in | barrier | sum the own slice over all ranks, and write it to all of them | barrier | copy out

One rank computes each element, so all get the same bits. A reduce-scatter writes the sum to `out` instead, and an
all-gather writes `source` in its place. Block b has the same tiles of a slice on every rank, in all three phases, so it
waits only for the other ranks' block b.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tp_triton.kernels import barrier, multimem
from tp_triton.kernels.config import cdiv
from tp_triton.kernels.interpreter import INTERPRETED
from tp_triton.kernels.launcher import Request

VECTOR_BYTES = 16
KINDS = ("all_reduce", "reduce_scatter", "all_gather")
DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_REDUCE_SCATTER, _ALL_GATHER = tl.constexpr(1), tl.constexpr(2)  # places in `KINDS`
_START = tl.constexpr(barrier.FLAG_BYTES // VECTOR_BYTES)


@triton.jit
def _words(address: tl.tensor, vectors: tl.tensor) -> Any:
    base = tl.multiple_of(address.to(tl.pointer_type(tl.int32)), 16)
    return base + vectors.to(tl.int64)[:, None] * 4 + tl.arange(0, 4)[None, :]


@triton.jit
def _widen(words: tl.tensor, DTYPE: tl.constexpr) -> Any:
    """The low halves and the high halves in fp32; or in fp32 the words themselves, twice."""
    if tl.float32 == DTYPE:
        low, high = words.to(tl.float32, bitcast=True), words.to(tl.float32, bitcast=True)
    else:
        low = words.to(tl.int16).to(DTYPE, bitcast=True).to(tl.float32)
        high = (words >> 16).to(tl.int16).to(DTYPE, bitcast=True).to(tl.float32)
    return low, high


@triton.jit
def _narrow(low: tl.tensor, high: tl.tensor, DTYPE: tl.constexpr) -> Any:
    if tl.float32 == DTYPE:
        words = low.to(tl.int32, bitcast=True)
    else:
        words = low.to(DTYPE).to(tl.uint16, bitcast=True).to(tl.int32)
        words |= high.to(DTYPE).to(tl.uint16, bitcast=True).to(tl.int32) << 16
    return words


@triton.jit
def _sum(buffers: tl.tuple, multicast: tl.tensor, vectors: tl.tensor, mask: tl.tensor, DTYPE: tl.constexpr) -> Any:
    if multicast is not None:
        words = multimem.load_sum(multicast + vectors.to(tl.int64) * 16, mask, DTYPE)
    else:
        low, high = _widen(tl.load(_words(buffers[0], vectors), mask[:, None]), DTYPE)
        for peer in tl.static_range(1, len(buffers)):
            more_low, more_high = _widen(tl.load(_words(buffers[peer], vectors), mask[:, None]), DTYPE)
            low, high = low + more_low, high + more_high
        words = _narrow(low, high, DTYPE)
    return words


@triton.jit
def _spread(buffers: tl.tuple, multicast: tl.tensor, vectors: tl.tensor, words: tl.tensor, mask: tl.tensor) -> None:
    if multicast is not None:
        multimem.store(multicast + vectors.to(tl.int64) * 16, words, mask)
    else:
        for peer in tl.static_range(len(buffers)):
            tl.store(_words(buffers[peer], vectors), words, mask[:, None])


@triton.jit
def _copy(source: tl.tensor, out: tl.tensor, size: tl.tensor, RANKS: tl.constexpr, TILE: tl.constexpr) -> None:
    """This block's tiles of every slice. A step takes a little of each, so a small message needs only one."""
    SLICES: tl.constexpr = triton.next_power_of_2(RANKS)
    STEP: tl.constexpr = TILE // SLICES
    share, lanes = tl.cdiv(size, RANKS), tl.arange(0, TILE)
    for tile in range(tl.program_id(0) * TILE, share, tl.num_programs(0) * TILE):
        for start in range(tile, tl.minimum(tile + TILE, share), STEP):
            within = start + lanes % STEP
            vectors = lanes // STEP * share + within
            mask = ((within < share) & (vectors < size))[:, None]
            tl.store(_words(out, vectors), tl.load(_words(source, vectors), mask), mask)


_RUNTIME = ["rank", "offset", "size", "kind", "copies_in", "copies_out", "tag", "patience_ms", "fatal"]


# With `debug`, the compiler keeps the assertions in `barrier.fail`.
# fmt: off
@triton.jit(do_not_specialize=_RUNTIME, debug=not INTERPRETED)
def exchange(
    source: tl.tensor, out: tl.tensor, report: tl.tensor, buffers: tl.tuple, multicast: tl.tensor, rank: tl.tensor,
    offset: tl.tensor, size: tl.tensor, kind: tl.tensor, copies_in: tl.tensor, copies_out: tl.tensor, tag: tl.tensor,
    patience_ms: tl.tensor, fatal: tl.tensor, TILE: tl.constexpr,
) -> None:
    """`offset` and `size` count vectors. Only the dtype makes another kernel, so the self-test loads all there are."""
    DTYPE: tl.constexpr = source.dtype.element_ty
    RANKS: tl.constexpr = len(buffers)
    share = tl.cdiv(size, RANKS)
    first, length = offset + _START + rank * share, tl.minimum(share, size - rank * share)
    message = barrier.address_of(buffers, rank) + (offset + _START).to(tl.int64) * 16
    if copies_in != 0:
        _copy(source, message, size, RANKS, TILE)
    faults = barrier.meet(buffers, rank, tag, patience_ms, multicast is not None, True)
    if faults == 0:
        for tile in range(tl.program_id(0) * TILE, length, tl.num_programs(0) * TILE):
            vectors = tile + tl.arange(0, TILE)
            mask = vectors < length
            if kind == _ALL_GATHER:
                words = tl.load(_words(source, vectors), mask[:, None])
            else:
                words = _sum(buffers, multicast, first + vectors, mask, DTYPE)
            if kind == _REDUCE_SCATTER:
                tl.store(_words(out, vectors), words, mask[:, None])
            else:
                _spread(buffers, multicast, first + vectors, words, mask)
        faults = barrier.meet(buffers, rank, tag, patience_ms, multicast is not None, False)
    if faults != 0:
        tl.store(report, faults)
        if fatal != 0:
            barrier.fail(faults, RANKS)
    elif copies_out != 0:
        _copy(message, out, size, RANKS, TILE)
# fmt: on


class Peers(NamedTuple):
    """What stays the same for all of a group's messages."""

    buffers: tuple[int, ...]  # the address of each rank's
    multicast: int | None  # the address that stands for all of them
    report: Tensor  # int32 `[1]`: what `barrier.meet` returned, if a barrier has failed
    rank: int
    blocks: int  # at most
    patience_ms: int
    fatal: bool  # a failed barrier stops the device

    @property
    def tile(self) -> int:
        """Vectors that a block has in flight. Without multicast each of them is one load for each rank."""
        return 512 if INTERPRETED else 32 * barrier.WARPS * (4 if self.multicast else 1)


def request(
    peers: Peers, kind: str, source: Tensor, out: Tensor, offset: int, nbytes: int, copies_in: bool, copies_out: bool
) -> Request:
    """`source` and `out` start on 16 bytes and have the message's dtype, even where they are not used."""
    size, number = cdiv(nbytes, VECTOR_BYTES), KINDS.index(kind)
    tag = hash((number, offset, nbytes, DTYPES.index(source.dtype))) % barrier.TAGS
    arguments = (
        *(source, out, peers.report, peers.buffers, peers.multicast, peers.rank, offset // VECTOR_BYTES, size, number),
        *(int(copies_in), int(copies_out), tag, peers.patience_ms, int(peers.fatal), peers.tile),
    )
    blocks = min(peers.blocks, cdiv(size, len(peers.buffers) * peers.tile))
    return Request(exchange, blocks, source.device, arguments, dict(num_warps=barrier.WARPS, sanitize_overflow=False))
