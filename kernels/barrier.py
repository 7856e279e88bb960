"""A barrier between the blocks of the same number on all ranks, through flags in each other's memory.

Each rank's memory starts with a flag for each block and rank, which only that block of that rank writes. A flag's high
bits count the barriers that the block has reached, and its low bits are a tag that stands for the message. The count
lives on the device, so a CUDA graph can replay the kernel. A peer can be at most one barrier ahead.
"""

import threading
import time
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl
from triton.language.extra.cuda import globaltimer

from tp_triton.kernels import multimem
from tp_triton.kernels.interpreter import INTERPRETED

MAX_BLOCKS, MAX_RANKS, TAGS = 32, 16, 2**24
FLAG_BYTES = 8 * MAX_BLOCKS * MAX_RANKS
WARPS = 32
# One lane for each thread. A sum over them is then the same in the whole block, and so is every branch on it.
_LANES = tl.constexpr(MAX_RANKS if INTERPRETED else 32 * WARPS)
_RANKS, _TAG_BITS = tl.constexpr(MAX_RANKS), tl.constexpr(TAGS - 1)
_LATE, _OTHER = tl.constexpr(2**MAX_RANKS - 1), tl.constexpr(2**MAX_RANKS)


class _Host(threading.local):
    watch: Callable[[], None] | None = None  # the interpreter calls it while a block waits, and it may raise


host = _Host()


@triton.jit
def _pause_on_device(waited_ns: tl.tensor) -> Any:
    """Returns a lower bound of the time since the last poll. Threads' clocks differ, so none of them may decide."""
    pause_ns = tl.minimum(waited_ns // 64, 65536)
    now = globaltimer()
    end = now + pause_ns
    while now < end:
        now = globaltimer()
    return pause_ns + 128


def _pause_on_host(waited_ns: tl.tensor) -> int:
    """Ranks may outnumber the cores, so this one gives its core up."""
    start, seconds = time.monotonic_ns(), int(waited_ns.handle.data.item()) / 1e9
    time.sleep(min(2e-4 + seconds / 8, 0.05))
    if host.watch and seconds > 0.5:
        host.watch()
    return min(time.monotonic_ns() - start, 2**30)


_pause = _pause_on_host if INTERPRETED else _pause_on_device


@triton.jit
def address_of(buffers: tl.tuple, rank: tl.tensor) -> Any:
    """`buffers[rank]`, where `rank` is not a constant."""
    found = tl.zeros_like(rank).to(tl.int64)
    for peer in tl.static_range(len(buffers)):
        found = tl.where(rank == peer, buffers[peer], found)
    return found


# fmt: off
@triton.jit
def meet(
    buffers: tl.tuple, rank: tl.tensor, tag: tl.tensor, patience_ms: tl.tensor,
    MULTICAST: tl.constexpr, COMPARE: tl.constexpr,
) -> Any:
    """What any of the blocks wrote before it, all of them can read after it. `buffers` has each rank's address.

    Returns 0; or bit r for each rank r that did not come in time, and bit 16 + r for each that has another tag.
    """
    lanes, row = tl.arange(0, _LANES), tl.program_id(0) * _RANKS
    peers = lanes < len(buffers)
    mine = address_of(buffers, rank).to(tl.pointer_type(tl.int64)) + row
    theirs = address_of(buffers, lanes).to(tl.pointer_type(tl.int64)) + row + rank
    count = (tl.load(mine + rank, volatile=True) | _TAG_BITS) + 1
    tl.debug_barrier()  # a release covers other threads' stores only if a barrier has ordered them before it
    if MULTICAST:
        multimem.fence(peers)
    tl.atomic_xchg(theirs, count + tag, peers, sem="release", scope="sys")

    faults, waited_ns = tl.full((), 1, tl.int32), tl.zeros((), tl.int64)
    while ((faults & _LATE) != 0) & (waited_ns <= patience_ms.to(tl.int64) * 1000000):
        ahead = tl.atomic_add(mine + lanes, 0, peers, sem="acquire", scope="sys") - count  # counts may wrap
        other = (ahead >= 0) & ((ahead & _TAG_BITS) != tag) & COMPARE
        bits = tl.where(ahead < 0, 1, tl.where(other, _OTHER, 0))
        faults = tl.sum(tl.where(peers, bits << (lanes % _RANKS), 0))
        if (faults & _LATE) != 0:
            waited_ns += _pause(waited_ns)
    if MULTICAST:
        multimem.fence(peers)
    tl.debug_barrier()
    return faults
# fmt: on


@triton.jit
def fail(faults: tl.tensor, RANKS: tl.constexpr) -> None:
    """Stops the device with a message, since the work that is queued behind the kernel would take its sum as right."""
    silent = tl.arange(0, _LANES) > 0
    for peer in tl.static_range(RANKS):
        tl.device_assert(silent | ((faults >> peer & 1) == 0), f"tp-triton: rank {peer} of the group did not come")
    for peer in tl.static_range(RANKS):
        differs = faults >> (peer + _RANKS) & 1
        tl.device_assert(silent | (differs == 0), f"tp-triton: rank {peer} of the group sent another message")


def decode(faults: int) -> tuple[list[int], list[int]]:
    """The ranks that did not come, and those that have another tag."""
    late, other = ([rank for rank in range(MAX_RANKS) if faults >> (start + rank) & 1] for start in (0, MAX_RANKS))
    return late, other
