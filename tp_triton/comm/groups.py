"""Finding a group's `Link`. Layers hold a key and not the link, because ops take strings and modules get copied.

PyTorch uses a destroyed group's name again, and caches compiled code across runs. So a key also says where this rank
stands in its group: "name/device/rank/members". The empty key is one rank alone.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from tp_triton import private
from tp_triton.comm import agreement, machine, measuring
from tp_triton.comm.link import Link
from tp_triton.comm.lockstep import EVERY_RANK
from tp_triton.comm.pipeline import streams_for
from tp_triton.schedule import profiles

_links: dict[str, Link] = {"": Link(None, profiles.flat_link(1.0, 1.0, 1, "one rank"))}


def locate(mesh: DeviceMesh | None) -> tuple[str, int, int]:
    """The key of the mesh's group, its size, and this rank's place in it. Nothing is sent."""
    if mesh is None:
        return "", 1, 0
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"mesh must be a DeviceMesh or None, not {type(mesh).__name__}: see init_device_mesh")
    if mesh.ndim != 1:
        raise ValueError(f"the mesh must be 1-D, not of shape {tuple(mesh.shape)}: pass one axis, such as mesh['tp']")
    if mesh.get_coordinate() is None:
        raise ValueError(f"rank {mesh.get_rank()} is not in {mesh}")
    if mesh.size() == 1:
        return "", 1, 0
    group = mesh.get_group()
    if group.size() != mesh.size():
        raise RuntimeError(
            f"the mesh has {mesh.size()} ranks, but its process group {group.group_name!r} was destroyed, and the one "
            f"of that name now has {group.size()}: make a new mesh"
        )
    return _key(group, mesh.device_type), mesh.size(), mesh.get_local_rank()


def _key(group: dist.ProcessGroup, device_type: str) -> str:
    members = ",".join([str(rank) for rank in dist.get_process_group_ranks(group)])
    return f"{group.group_name}/{device_type}/{group.rank()}/{members}"


def place_in(key: str) -> tuple[int, int]:
    """This rank's place in the group and the group's size, from the key alone."""
    _, rank, members = key.rsplit("/", 2)
    return int(rank), members.count(",") + 1


def link_named(key: str) -> Link:
    """The first call for a group is a collective."""
    return _links.get(key) or _open(key)


def link_for_state(mesh: DeviceMesh) -> Link:
    """The group's link if layers use it. A data-parallel group, which needs no profile, gets one that does not last."""
    return _links.get(locate(mesh)[0]) or Link(mesh.get_group(), _links[""].profile)


def meet(mesh: DeviceMesh | None, what: str) -> None:
    """Before the collectives of `what`, which a dense program may leave to one rank. That rank then raises."""
    groups = [] if mesh is None else mesh.get_all_groups()
    for link in list(_links.values()):
        if link.health and any(link.group is group for group in groups):
            link.exchange(what, None, EVERY_RANK)


def report_failure(key: str, error: BaseException) -> None:
    if link := _links.get(key):
        link.failed(error)


def _open(key: str) -> Link:
    name, device_type, rank, members = key.rsplit("/", 3)
    try:
        group = private.group_named(name)
    except RuntimeError:
        group = None
    if group is None or _key(group, device_type) != key:
        raise RuntimeError(
            f"this layer was built as rank {rank} of process group {name!r}, of ranks [{members.replace(',', ', ')}], "
            "which has been destroyed. Build it again on a new mesh, and load its state."
        )
    found = machine.survey(group, device_type)
    link = Link(group, machine.agreed_profile(group, found))
    if real := agreement.has_peers(group):
        link.connect(torch.empty(0, device=device_type).device)
    else:
        link.profile = replace(link.profile, peer=None)

    def close() -> None:
        _links.pop(key, None)
        on_gpu = link.device.type == "cuda"  # a CUDA graph's transfers are on the stream that replays it
        link.close([streams_for(link.device).link, torch.cuda.current_stream(link.device)] if on_gpu else [])

    private.when_destroyed(group, close)
    _links[key] = link  # already, so that a group which breaks while it is measured stays broken
    if real:
        measuring.measure_once(link, found)
        link.choose_transport()
    return link


@contextmanager
def substitute(key: str, link: Link) -> Iterator[None]:
    """Inside, the layers of that key schedule by `link`'s profile and send through it."""
    before = _links.get(key)
    _links[key] = link
    try:
        yield
    finally:
        if _links.pop(key, None) and before:  # unless the group was destroyed meanwhile
            _links[key] = before
