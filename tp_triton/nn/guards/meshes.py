"""Which DTensors the guards apply to, and how a guard makes sure that all their ranks take part."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from tp_triton import private
from tp_triton.comm import meeting
from tp_triton.comm.agreement import require_alike

_Axis = tuple[str, str | None, tuple[int, ...]]  # the device type, the axis's name, and the ranks along it
_claimed: set[_Axis] = set()
_live: WeakValueDictionary[int, DeviceMesh] = WeakValueDictionary()
# Not by identity: DTensor caches by equal meshes, so a result can be on another mesh object than its inputs.
_answers: WeakKeyDictionary[DeviceMesh, bool] = WeakKeyDictionary()


class _Thread(threading.local):
    in_collective = False

    def __init__(self) -> None:
        # What each optimizer step that is under way holds. A step that raises calls no hook that could reset a flag.
        self.steps: WeakValueDictionary[int, Any] = WeakValueDictionary()


thread = _Thread()


def _axes(mesh: DeviceMesh) -> set[_Axis]:
    if (place := mesh.get_coordinate()) is None:
        return set()
    names = mesh.mesh_dim_names or (None,) * mesh.ndim
    through: list[Any] = [(*place[:dim], slice(None), *place[dim + 1 :]) for dim in range(mesh.ndim)]
    with private.unwatched():
        lines = [mesh.mesh[index].tolist() for index in through]
    return {(mesh.device_type, name, tuple(ranks)) for name, ranks in zip(names, lines)}


def claim(mesh: DeviceMesh) -> None:
    if id(mesh) not in _live:
        _live[id(mesh)] = mesh
        _claimed.update(_axes(mesh))
        _answers.clear()


def live_mesh(unpickled: DeviceMesh) -> DeviceMesh:
    """The claimed mesh that equals it, if there is one. A mesh from a file has the place of the rank that saved it."""
    return next((mesh for mesh in list(_live.values()) if mesh == unpickled), unpickled)


def is_ours(tensor: Any) -> bool:
    """Whether it is a DTensor on a mesh that we have sharded over, or on a larger one with that axis, as FSDP2's."""
    if not isinstance(tensor, DTensor):
        return False
    if (answer := _answers.get(mesh := tensor.device_mesh)) is None:
        answer = _answers[mesh] = not _claimed.isdisjoint(_axes(mesh))
    return answer


def split_axes(tensor: DTensor) -> list[int]:
    """The axes of its mesh along which ranks hold different parts of it, or different terms of a sum."""
    mesh = tensor.device_mesh
    return [dim for dim, place in enumerate(tensor.placements) if not place.is_replicate() and mesh.size(dim) > 1]


def require_all_ranks(tensor: DTensor, what: str, axes: Iterable[int] | None = None) -> None:
    """Before a collective that nothing in the program shows to be one. By default, over all of the mesh's axes."""
    if thread.in_collective or thread.steps or tensor.is_meta or private.tracing() or private.in_backward():
        return
    mesh, what = tensor.device_mesh, f"{what} of a sharded tensor of shape {list(tensor.shape)}"
    for group in map(mesh.get_group, range(mesh.ndim) if axes is None else axes):
        if (calls := meeting.meet(group, "tensor", what)) is None:
            raise RuntimeError(
                f"{what} needs all of ranks {dist.get_process_group_ranks(group)}, and they did not all call it within "
                f"{meeting.PATIENCE_SECONDS:g} s. Call it on every rank, after a barrier if one can be that late. For "
                "work on one rank alone, first call full_tensor() or tp_triton.full_state_dict on every rank."
            )
        require_alike(group, "which call comes next", calls, "Make the same calls on sharded tensors on every rank.")


@contextmanager
def in_collective() -> Iterator[None]:
    """Inside, all ranks are known to take part, so none waits for the others on the host."""
    before, thread.in_collective = thread.in_collective, True
    try:
        yield
    finally:
        thread.in_collective = before
