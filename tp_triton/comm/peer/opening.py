"""Making a group's buffer, and comparing its sums with the process group's before any layer uses it."""

from collections.abc import Iterator
from itertools import product

import torch
import torch.distributed as dist
from torch import Tensor

from tp_triton import private
from tp_triton.comm import collectives
from tp_triton.comm.agreement import describe
from tp_triton.comm.peer import memory
from tp_triton.comm.peer.buffer import ALIGNMENT, Buffer
from tp_triton.kernels.exchange import DTYPES, VECTOR_BYTES, Peers
from tp_triton.kernels.interpreter import INTERPRETED
from tp_triton.schedule.profiles import Profile
from tp_triton.schedule.transports import assumed_peer
from tp_triton.schedule.work import Kind

TEST_SECONDS = 30.0  # that a rank waits for the others in the self-test, which includes their compiling
_KINDS: tuple[Kind, ...] = ("all_reduce", "reduce_scatter", "all_gather")


def open_buffer(group: dist.ProcessGroup, device: torch.device, nbytes: int, profile: Profile) -> Buffer:
    """A collective. Raises `memory.Unusable` on all ranks, or on none."""
    shared = memory.share(group, device, nbytes)
    # The interpreter has no SMs to leave free, and two blocks are enough to show that they divide the work correctly.
    blocks = 2 if INTERPRETED else assumed_peer(profile, shared.multicast is not None).sms
    with torch.inference_mode(False), torch.autocast(device.type, enabled=False):
        report = torch.zeros(1, dtype=torch.int32, device=device)
        peers = Peers(shared.addresses, shared.multicast, report, group.rank(), blocks, int(TEST_SECONDS * 1e3), False)
        buffer = Buffer(shared, peers, dist.get_process_group_ranks(group))
        for case in _cases(buffer):
            memory.require(group, _fault(group, buffer, *case))
    patience_ms = 1e3 * private.timeout_of(private.backend_of(group, device)).total_seconds()
    buffer.peers = peers._replace(patience_ms=int(min(patience_ms, 2**31 - 1)), fatal=not INTERPRETED)
    return buffer


def _cases(buffer: Buffer) -> Iterator[tuple[Kind, torch.dtype, int, int]]:
    """Each kind in each dtype, so that every kernel is loaded before a graph capture; with a size and an offset."""
    peers, unit = buffer.peers, len(buffer.members) * VECTOR_BYTES
    # One vector a rank; a ragged few; and more than all the blocks take in one step.
    sizes = [min(count, buffer.nbytes // unit // 2) * unit for count in (1, 37, peers.blocks * peers.tile + 3)]
    for (k, kind), (d, dtype) in product(enumerate(_KINDS), enumerate(DTYPES)):
        nbytes = sizes[(k + d) % 3]
        yield kind, dtype, nbytes, (0, ALIGNMENT, (buffer.nbytes - nbytes) // ALIGNMENT * ALIGNMENT)[(k + 2 * d) % 3]
    yield "all_reduce", DTYPES[0], 26, ALIGNMENT  # it ends inside a vector, and leaves ranks without a slice


def _fault(
    group: dist.ProcessGroup, buffer: Buffer, kind: Kind, dtype: torch.dtype, nbytes: int, offset: int
) -> str | None:
    """Two messages through one slot, back to back and during a GEMM. Their sums are small integers, and so exact."""
    device, count, api = buffer.device, nbytes // dtype.itemsize, torch.get_device_module(buffer.device)
    given, wanted = (count // group.size() if kind == half else count for half in ("all_gather", "reduce_scatter"))
    generator = torch.Generator().manual_seed(nbytes + group.rank())
    source = torch.randint(-8, 9, (given,), generator=generator, device="cpu").to(device, dtype)
    expected = source.clone() if kind == "all_reduce" else source.new_empty(wanted)
    if work := collectives.start(kind, expected, source, group, lambda: None):
        work.wait()
    try:
        found, sources = source.new_full((2, wanted), torch.nan), (-source, source.clone())
        (side := api.Stream()).wait_stream(api.current_stream(device))
        with api.stream(side):
            slot = buffer.slot(offset, (count,), dtype)
        _busy(device)  # on the caller's stream, as in a layer: cuBLAS would keep a workspace for each new one
        with api.stream(side):
            for out, signed in zip(found, sources):
                buffer.send(kind, out, signed, slot)
        api.synchronize(device)
        if fault := buffer.fault():
            return f"in its self-test, {fault}"
        if wrong := int((found != torch.stack([-expected, expected])).sum()):
            return f"in its self-test, {wrong} values of a {nbytes:,}-byte {kind} in {dtype} were wrong"
    except Exception as error:  # the compiler's, or the driver's
        return describe(error)
    return None


def _busy(device: torch.device) -> Tensor:
    square = torch.ones((4096 if device.type == "cuda" else 8,) * 2, dtype=torch.bfloat16, device=device)
    return square @ square
