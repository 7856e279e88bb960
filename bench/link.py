"""A stand-in for NVLink on one GPU. It holds NCCL's SMs, moves the message's bytes, and lasts as long as a curve says.

The other ranks are imaginary and contribute zeros, so an all-reduce leaves its message as it was.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
import triton
import triton.language as tl
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.testing._internal.distributed.fake_pg import FakeStore
from triton.language.extra.cuda import globaltimer

from tp_triton.comm.link import Kind, Link
from tp_triton.kernels.device import launching_on
from tp_triton.kernels.interpreter import INTERPRETED
from tp_triton.schedule.profiles import Profile

WARPS = 32
_HAS_CLOCK = tl.constexpr(not INTERPRETED)


@triton.jit(do_not_specialize=["duration_ns"])
def carry(source: tl.tensor, out: tl.tensor, size: tl.tensor, duration_ns: tl.tensor) -> None:
    """Copies at an even pace. A piece waits in registers and fills the SM's, so no GEMM block fits beside it."""
    FIRST: tl.constexpr = 65536
    PIECE: tl.constexpr = FIRST + 16384
    stride = tl.num_programs(0) * PIECE
    steps = tl.cdiv(size, stride)
    if _HAS_CLOCK:
        due = globaltimer()
    for step in range(steps):
        start = step * stride + tl.program_id(0) * PIECE
        first, second = start + tl.arange(0, FIRST), start + tl.arange(FIRST, PIECE)
        held, also_held = tl.load(source + first, first < size), tl.load(source + second, second < size)
        if _HAS_CLOCK:
            due += duration_ns // steps
            now = globaltimer()
            while now < due:
                now = globaltimer()
        tl.store(out + first, held, first < size)
        tl.store(out + second, also_held, second < size)


class EmulatedLink(Link):
    def __init__(self, group: dist.ProcessGroup | None, profile: Profile) -> None:
        super().__init__(group)
        self.profile = profile

    def send(self, kind: Kind, out: Tensor, source: Tensor) -> None:
        if kind != "all_reduce" or out.itemsize != 2 or out.numel() > 2**30:
            raise ValueError(f"the emulated link all-reduces up to 2 GiB of 16-bit numbers: no {kind} of {out.dtype}")
        duration_ns = round(1e3 * self.profile.link_us(kind, out.nbytes))
        with launching_on(out.device):
            carry[(self.profile.link_sms,)](source, out, out.numel(), duration_ns, num_warps=WARPS)


@contextmanager
def imaginary_mesh(device: torch.device, ranks: int) -> Iterator[DeviceMesh]:
    """This process as the first of `ranks`, in a group that sends nothing."""
    dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    try:
        assert dist.group.WORLD is not None
        yield DeviceMesh.from_group(dist.group.WORLD, device.type)
    finally:
        dist.destroy_process_group()
