"""The first contact with peer memory on a machine, made by child processes so that a crash or a hang costs only them.

Each rank starts one child on its own GPU. The children form a group of their own, run the self-test, and time the
kernel at each size.
"""

import os
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from tp_triton.comm.agreement import attempt, describe, exchange
from tp_triton.comm.groups import link_named, locate
from tp_triton.comm.peer.memory import Unusable, require_one_host
from tp_triton.kernels.exchange import VECTOR_BYTES
from tp_triton.schedule.profiles import Curve, Peer
from tp_triton.schedule.transports import TRANSPORT, assumed_peer
from tp_triton.schedule.work import Kind
from tp_triton.timer import Timer
from tp_triton.tuning import processes
from tp_triton.tuning.link import MESSAGE_BYTES, slowest

PATIENCE_SECONDS = 600.0
_WHAT = "trying peer memory"


class _Place(NamedTuple):
    """Where a child stands among the others."""

    rank: int
    ranks: int
    backend: str
    address: str
    device: torch.device


def try_in_children(mesh: DeviceMesh, nbytes: int, timer: Timer, sizes: Sequence[int] = MESSAGE_BYTES) -> Peer:
    """A collective. The measured curves of a buffer of `nbytes`, or `Unusable` on every rank. `timer` must pickle."""
    group, context, found = mesh.get_group(), processes.context(), list[Peer]()
    require_one_host(group)
    with tempfile.TemporaryDirectory(prefix="tp-triton-") as folder:
        address = f"file://{exchange(group, folder, _WHAT)[0]}/store"
        device = torch.empty(0, device=mesh.device_type).device
        place = _Place(group.rank(), group.size(), dist.get_backend_config(group), address, device)
        ours, theirs = context.Pipe()
        child = context.Process(target=_serve, args=(theirs, place, dict(os.environ), nbytes, timer, sizes))
        child.start()
        theirs.close()

        def wait() -> None:
            try:
                outcome = ours.recv()
            except (EOFError, ConnectionError):
                child.join()
                outcome = f"its child process {processes.how_it_ended(child.exitcode or 0)}"
            if isinstance(outcome, str):
                raise Unusable(outcome)
            found.append(outcome)

        try:
            fault = attempt(group, _WHAT, wait, PATIENCE_SECONDS)
        finally:
            child.kill()
            child.join()
    if fault:
        raise Unusable(fault.replace(f"{Unusable.__name__}: ", ""))
    return found[0]


def _serve(
    pipe: Connection, place: _Place, environment: dict[str, str], nbytes: int, timer: Timer, sizes: Sequence[int]
) -> None:
    processes.become_child()
    os.environ.update(environment | {TRANSPORT: "nccl"})
    try:
        if place.device.type == "cuda":
            torch.cuda.set_device(place.device)
        dist.init_process_group(place.backend, place.address, rank=place.rank, world_size=place.ranks)
        assert dist.group.WORLD is not None
        pipe.send(measure(DeviceMesh.from_group(dist.group.WORLD, place.device.type), nbytes, timer, sizes))
    except Exception as error:
        pipe.send(describe(error))
    pipe.recv()  # it waits to be killed, since the others would take its leaving for a failure


def measure(mesh: DeviceMesh, nbytes: int, timer: Timer, sizes: Sequence[int]) -> Peer:
    """Messages that lie in the buffer already, as a GEMM's partial sums do."""
    link, device = link_named(locate(mesh)[0]), torch.device(mesh.device_type)
    if not link.open_peer(nbytes):
        raise Unusable(link.peer_fault)
    assert link.buffer is not None
    unit = link.ranks * VECTOR_BYTES

    def curve(kind: Kind) -> Curve:
        points = []
        for size in (size // unit * unit for size in sizes if unit <= size <= nbytes):
            slot = link.slot(0, (link.ranks, size // 2 // link.ranks), torch.bfloat16, device).zero_()
            out = slot if kind == "all_reduce" else torch.empty_like(slot[:1])
            points.append((size, slowest(mesh, timer(partial(link.run_through, kind, out, slot, slot)))))
        return tuple(points)

    known = assumed_peer(link.profile, link.buffer.peers.multicast is not None)
    source = "peer memory measured by tp-triton tune"
    return replace(known, source=source, all_reduce=curve("all_reduce"), scatter=curve("reduce_scatter"))
