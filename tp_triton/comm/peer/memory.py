"""Memory that every rank of a group can address: PyTorch's symmetric memory on CUDA, and shared memory on CPUs."""

import os
import socket
import uuid
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from tp_triton import private
from tp_triton.comm.agreement import attempt, exchange, first_fault
from tp_triton.kernels.barrier import FLAG_BYTES, MAX_RANKS
from tp_triton.kernels.interpreter import INTERPRETED

PATIENCE_SECONDS = 120.0
SHARED_GPU = "TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"
_WHAT = "sharing memory"


class Unusable(Exception):
    """Why peer memory cannot be used. All ranks raise it together."""


class Memory(NamedTuple):
    own: Tensor  # bytes, of which the flags at the start are zero
    addresses: tuple[int, ...]  # of each rank's, in this process
    multicast: int | None
    owners: Any  # what keeps the others' mapped


def require(group: dist.ProcessGroup, fault: str | None) -> None:
    """A collective."""
    if found := first_fault(group, fault, _WHAT):
        raise Unusable(found)


def require_one_host(group: dist.ProcessGroup) -> None:
    """A collective. Containers on two machines can have one host name, but not one boot id."""
    if group.size() > MAX_RANKS:
        raise Unusable(f"it joins up to {MAX_RANKS} ranks, and the group has {group.size()}")
    host = socket.gethostname(), Path("/proc/sys/kernel/random/boot_id").read_text(encoding="ascii")
    hosts = exchange(group, host, _WHAT)
    if any(other != hosts[0] for other in hosts):
        raise Unusable(f"the ranks are on several hosts: {', '.join(name for name, _ in hosts)}")


def share(group: dist.ProcessGroup, device: torch.device, nbytes: int) -> Memory:
    """A collective. A rendezvous of ranks that cannot reach each other may hang or crash, so that is checked first."""
    require_one_host(group)
    if device.type == "cuda":
        require(group, _out_of_reach(device.index, exchange(group, (device.index, _uuid(device.index)), _WHAT)))
        return _symmetric(group, device, FLAG_BYTES + nbytes)
    require(group, None if INTERPRETED else "on CPUs its kernel needs TRITON_INTERPRET=1")
    return _shared(group, FLAG_BYTES + nbytes)


def _uuid(index: int) -> str:
    return str(torch.cuda.get_device_properties(index).uuid)


def _out_of_reach(own: int, gpus: list[Any]) -> str | None:
    """`gpus` has each rank's device index and UUID. Symmetric memory tells GPUs apart by their index."""
    for index, name in gpus:
        if index >= torch.cuda.device_count() or _uuid(index) != name:
            return "the ranks do not all see the group's GPUs under the same numbers (CUDA_VISIBLE_DEVICES)"
        if index != own and not torch.cuda.can_device_access_peer(own, index):
            return f"GPU {own} has no peer access to GPU {index}"
    if len({index for index, _ in gpus}) < len(gpus) and os.environ.get(SHARED_GPU) != "1":
        return f"ranks share a GPU, which needs {SHARED_GPU}=1"
    return None


def _symmetric(group: dist.ProcessGroup, device: torch.device, nbytes: int) -> Memory:
    made: list[Any] = []

    def allocate() -> None:
        torch.cuda.set_device(device)
        made.append(private.symmetric_empty(nbytes, device))
        made[0][:FLAG_BYTES].zero_()
        torch.cuda.synchronize(device)

    def meet() -> None:
        torch.cuda.set_device(device)
        made.append(private.symmetric_rendezvous(made[0], group))

    for step in (allocate, meet):  # a rank that is out of memory must not leave the others in the rendezvous
        if fault := attempt(group, _WHAT, step, PATIENCE_SECONDS):
            raise Unusable(fault)
    own, handle = made
    offset = own.data_ptr() - handle.buffer_ptrs[group.rank()]  # of the tensor, in a block of PyTorch's pool
    multicasts, offsets = zip(*exchange(group, (bool(handle.multicast_ptr), offset), _WHAT))
    addresses = tuple(address + offset for address, offset in zip(handle.buffer_ptrs, offsets))
    # Releases differ in whether `multicast_ptr` counts the offset. By default PyTorch's pool gives none.
    multicast = handle.multicast_ptr if all(multicasts) and not any(offsets) else None
    return Memory(own, addresses, multicast, handle)


def _shared(group: dist.ProcessGroup, nbytes: int) -> Memory:
    """A memfd has no name in any folder, so not even a kill leaves a file behind. Others open it through /proc."""
    name, maps = f"tp-triton-{uuid.uuid4().hex}", list[Tensor]()

    def map_all() -> None:
        for path, expected in everyone:
            if expected not in os.readlink(path):
                raise OSError(f"{path} is another process's file, so the ranks do not share their process ids")
            maps.append(torch.from_file(path, shared=True, size=nbytes, dtype=torch.uint8, device="cpu"))

    with open(os.memfd_create(name), "rb") as file:
        os.ftruncate(file.fileno(), nbytes)
        everyone = exchange(group, (f"/proc/{os.getpid()}/fd/{file.fileno()}", name), _WHAT)
        if fault := attempt(group, _WHAT, map_all, PATIENCE_SECONDS):
            raise Unusable(fault)
    return Memory(maps[group.rank()], tuple(tensor.data_ptr() for tensor in maps), None, maps)
