"""The mesh of all the job's ranks, for a script that sets up nothing itself."""

import atexit
import os
from contextlib import suppress

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from tp_triton.comm import meeting

_EXIT_PATIENCE_SECONDS = 5.0


def device_type() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def mesh() -> DeviceMesh | None:
    """None in a process that is alone: no launcher has started it, and it has no process group."""
    if not dist.is_initialized() and "WORLD_SIZE" not in os.environ:
        return None
    if (device := device_type()) == "cuda":
        _take_own_gpu()
    if not dist.is_initialized():
        dist.init_process_group("cpu:gloo,cuda:nccl" if device == "cuda" else "gloo")
        atexit.register(_end)
    assert dist.group.WORLD is not None
    return DeviceMesh.from_group(dist.group.WORLD, device)


def _take_own_gpu() -> None:
    """A launcher that shows each rank one GPU has chosen it already."""
    rank, gpus = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())), torch.cuda.device_count()
    if (ranks := int(os.environ.get("LOCAL_WORLD_SIZE", 1))) > gpus > 1:
        raise ValueError(f'mesh="auto" gives each rank its own GPU, but this host has {ranks} ranks and {gpus} GPUs')
    torch.cuda.set_device(rank % gpus)


def _end() -> None:
    """A dense script never destroys the group, and NCCL warns of one that is left.

    Closing it could wait for ranks that are still at work, as after an error here, and torchrun would not stop them.
    """
    with suppress(dist.DistError):  # the store's host has gone
        if dist.group.WORLD is not None and meeting.meet(dist.group.WORLD, "exit", seconds=_EXIT_PATIENCE_SECONDS):
            dist.destroy_process_group()
