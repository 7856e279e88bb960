"""A stand-in for NVLink on one GPU. It holds NCCL's SMs, moves the message's bytes, and lasts as long as a curve says.

This process is the first rank, and the others are imaginary. They add zeros to a sum, so an all-reduce leaves its
message as it was and a reduce-scatter keeps the first slice. To an all-gather they give copies of this rank's slice,
since a GEMM runs faster on zeros than on real data.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
import torch.distributed as dist
import triton
import triton.language as tl
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.testing._internal.distributed.fake_pg import FakeStore
from triton.language.extra.cuda import globaltimer

from tp_triton.comm.link import SilentLink
from tp_triton.comm.nccl import DEFAULT_SMS, uncapped_sms
from tp_triton.comm.peer.buffer import Buffer
from tp_triton.comm.peer.memory import Memory
from tp_triton.kernels.barrier import FLAG_BYTES
from tp_triton.kernels.config import cdiv
from tp_triton.kernels.device import card_of, launching_on
from tp_triton.kernels.exchange import Peers
from tp_triton.kernels.interpreter import INTERPRETED
from tp_triton.schedule import profiles, tables, transports
from tp_triton.schedule.profiles import Profile
from tp_triton.schedule.work import Kind

WARPS = 32
PIECE_WORDS = tl.constexpr(5120 if INTERPRETED else 81920)  # of 16 bits, that a block holds at a time
_HAS_CLOCK = tl.constexpr(not INTERPRETED)
# By default, NCCL's blocks come in clusters from sm_90 on. An all-reduce in the switch (NVLS) takes fewer than a ring.
_CLUSTER, _NVLS_SMS = 4, 16


@triton.jit(do_not_specialize=["slices", "duration_ns"])
def carry(
    source: tl.tensor,
    out: tl.tensor,
    size: tl.tensor,
    slices: tl.tensor,
    duration_ns: tl.tensor,
    GATHER: tl.constexpr,
    CLUSTER: tl.constexpr,
) -> None:
    """Moves `slices` slices of `size` words at an even pace: one to all if `GATHER`, and else all in and the first out.

    A piece waits in registers and fills the SM's, so no GEMM block fits beside it. A program is a whole cluster.
    """
    PIECE: tl.constexpr = PIECE_WORDS * CLUSTER
    FIRST: tl.constexpr = PIECE // 5 * 4  # a range's length is a power of two, so a piece is two ranges
    pieces = tl.cdiv(size, PIECE)  # of a slice
    steps = tl.cdiv(pieces * slices, tl.num_programs(0))
    if _HAS_CLOCK:
        due, pace = globaltimer(), duration_ns // steps
    for step in range(steps):
        piece = step * tl.num_programs(0) + tl.program_id(0)
        part, start = piece // pieces, piece % pieces * PIECE
        read = tl.where(part < slices, size - start, 0)
        written = read if GATHER else tl.where(part == 0, read, 0)
        here, there = (start, part * size + start) if GATHER else (part * size + start, start)
        first, second = tl.arange(0, FIRST), tl.arange(FIRST, PIECE)
        held, also_held = tl.load(source + here + first, first < read), tl.load(source + here + second, second < read)
        if _HAS_CLOCK:
            due += pace
            now = globaltimer()
            while now < due:
                now = globaltimer()
        tl.store(out + there + first, held, first < written)
        tl.store(out + there + second, also_held, second < written)


def _carry(
    kind: str, out: Tensor, source: Tensor, ranks: int, profile: Profile, blocks: int, clustered: bool = False
) -> None:
    nbytes, gather = max(out.nbytes, source.nbytes), kind == "all_gather"
    if nbytes > 2**31:
        raise ValueError(f"the emulated link carries up to 2 GiB, not {nbytes:,} bytes")
    cluster = _CLUSTER if clustered and card_of(out.device).capability >= 90 and not INTERPRETED else 1
    slices = ranks if gather or kind == "reduce_scatter" else 1
    size, duration_ns = nbytes // 2 // slices, round(1e3 * profile.link_us(kind, nbytes))
    if INTERPRETED:  # it has no SMs to hold, and an idle block costs it as much as a busy one
        blocks = min(blocks, slices * cdiv(size, PIECE_WORDS.value))
    source, out = (tensor.view(-1).view(torch.int16) for tensor in (source, out))
    with launching_on(out.device):
        launch = carry[(blocks // cluster,)]
        launch(source, out, size, slices, duration_ns, gather, cluster, num_warps=WARPS, num_ctas=cluster)


def imaginary_peers(
    nbytes: int, ranks: int, device: torch.device | str, multicast: bool = True
) -> tuple[Memory, Peers]:
    """The first rank's buffer, and addresses for the others' that no kernel may really use."""
    own = torch.zeros(FLAG_BYTES + nbytes, dtype=torch.uint8, device=device)
    *addresses, shared = (2**46 + rank * 2**36 for rank in range(ranks + 1))
    memory = Memory(own, tuple(addresses), shared if multicast else None, None)
    blocks = transports.assumed_peer(profiles.preset("nvlink", ranks), multicast).sms
    return memory, Peers(memory.addresses, memory.multicast, own.new_zeros(1, dtype=torch.int32), 0, blocks, 1000, True)


class EmulatedBuffer(Buffer):
    """Its slots and its copies are the real ones, and only the kernel is a stand-in."""

    def __init__(self, ranks: int, profile: Profile, device: torch.device) -> None:
        assert profile.peer is not None
        super().__init__(*imaginary_peers(profile.peer.nbytes, ranks, device), range(ranks))
        self.profile = profile.over_peer

    def exchange(self, kind: str, out: Tensor | None, source: Tensor | None, slot: Tensor) -> None:
        out, source = (slot if tensor is None else tensor for tensor in (out, source))
        _carry(kind, out, source, len(self.members), self.profile, self.profile.link_sms)


class EmulatedLink(SilentLink):
    """A capped transfer holds `profile.link_sms` SMs wherever they are free, and any other runs as NCCL's would."""

    def __init__(self, ranks: int, profile: Profile, can_cap: bool = True, ring: bool = False) -> None:
        super().__init__(0, ranks, profile)
        self.can_cap, self.ring = can_cap, ring

    def uncapped(self, ring: bool = False) -> "EmulatedLink":
        """The link of a group whose capped communicator could not be made. Its GEMMs leave room for a ring."""
        sms = uncapped_sms(self.profile)
        return EmulatedLink(self.ranks, replace(self.profile, link_sms=sms), can_cap=False, ring=ring)

    def over_peer(self, device: torch.device, nbytes: int) -> "EmulatedLink":
        """The link with a peer buffer of `nbytes`, on the published multimem curve."""
        link = EmulatedLink(self.ranks, transports.in_use(self.profile, "peer", nbytes, multicast=True))
        link.buffer = EmulatedBuffer(self.ranks, link.profile, device)
        return link

    def send(self, kind: Kind, out: Tensor, source: Tensor, capped: bool) -> None:
        if capped and self.can_cap:
            _carry(kind, out, source, self.ranks, self.profile, self.profile.link_sms)
        else:
            blocks = _NVLS_SMS if kind == "all_reduce" and not self.ring else DEFAULT_SMS
            _carry(kind, out, source, self.ranks, self.profile, blocks, clustered=True)


def nvlink_profile(device: torch.device, ranks: int) -> Profile:
    """This card on the NVLink curves that were measured on H100s, whatever link it has."""
    nvlink, known = profiles.preset("nvlink", ranks), tables.known_profile(card_of(device), ranks)
    sms = max(1, min(nvlink.link_sms, known.sms // 4))
    return replace(nvlink, sms=known.sms, link_sms=sms, tflops=known.tflops, memory_gbps=known.memory_gbps)


@contextmanager
def imaginary_mesh(device: torch.device, ranks: int) -> Iterator[DeviceMesh]:
    """This process as the first of `ranks`, in a group that sends nothing."""
    dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    try:
        assert dist.group.WORLD is not None
        yield DeviceMesh.from_group(dist.group.WORLD, device.type)
    finally:
        dist.destroy_process_group()
