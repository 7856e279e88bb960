"""Saving and loading DTensors as a dense script does. A pickled DTensor holds one rank's shard, and looks complete."""

import dataclasses
import os
import socket
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from tp_triton import private
from tp_triton.comm import meeting
from tp_triton.nn.guards.meshes import is_ours, live_mesh, split_axes
from tp_triton.nn.guards.patching import put_around

_REMEDY = (
    "For one file with everything, call tp_triton.full_state_dict(model) on every rank and save that on one, or call "
    "tp_triton.save_pretrained. For an optimizer, use torch.distributed.checkpoint, or one file for each rank."
)
_unpickled: WeakValueDictionary[int, DeviceMesh] = WeakValueDictionary()  # of files that are not yet known to be right


def install() -> None:
    put_around(torch.save, _save)
    put_around(private.broadcast_state, _broadcast_contiguous)
    DTensor.__setstate__ = _set_state  # type: ignore[assignment,method-assign]
    private.around_optimizer_load(_load_optimizer)
    with suppress(ImportError):
        import safetensors.torch

        for function in (safetensors.torch.save, safetensors.torch.save_file, safetensors.torch.save_model):
            put_around(function, _refuse_shards)


def _shards_in(value: Any, seen: set[int]) -> Iterator[DTensor]:
    if isinstance(value, DTensor):
        yield from [value] if is_ours(value) and split_axes(value) else []
    elif not isinstance(value, Tensor | str | int | float) and id(value) not in seen:
        seen.add(id(value))
        for part in _parts_of(value):
            yield from _shards_in(part, seen)


def _parts_of(value: Any) -> Any:
    if isinstance(value, Mapping):
        return value.values()
    if isinstance(value, nn.Module | Optimizer) or dataclasses.is_dataclass(value):
        return getattr(value, "__dict__", {}).values()
    return value if isinstance(value, list | tuple) else ()


def _save(original: Callable[..., None], obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
    """Refuses before it opens the file, unless every rank saves its shards to a file of its own."""
    groups = {shard.device_mesh.get_group(dim): None for shard in _shards_in(obj, set()) for dim in split_axes(shard)}
    path = f if isinstance(f, str | os.PathLike) else getattr(f, "name", None)
    named = isinstance(path, str | os.PathLike) and path != os.devnull
    place = f"{socket.gethostname()}:{os.path.realpath(path)}" if named else ""  # type: ignore[arg-type]
    for group in groups:
        ranks = dist.get_process_group_ranks(group)
        if (places := meeting.meet(group, "save", place)) is None:
            raise RuntimeError(
                f"torch.save would store only this rank's shards, and ranks {ranks} did not all save theirs within "
                f"{meeting.PATIENCE_SECONDS:g} s. {_REMEDY} If a rank is only late, put a barrier before the save."
            )
        if any(each and places.count(each) > 1 for each in places):
            raise RuntimeError(f"several of ranks {ranks} would save their own shards to one file. {_REMEDY}")
    try:
        original(obj, f, *args, **kwargs)
    finally:
        for group in groups:  # so that a slow disk does not make a rank late for the next file
            store: Any = group.get_group_store()
            meeting.meet(group, "saved", seconds=store.timeout.total_seconds())


def _refuse_shards(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if next(_shards_in((args, kwargs), set()), None) is not None:
        raise RuntimeError(f"safetensors cannot store a sharded tensor, of which this rank holds a part. {_REMEDY}")
    return original(*args, **kwargs)


def _broadcast_contiguous(original: Callable[..., None], whole: Any, own: Any, keys: Any, *rest: Any) -> None:
    """torch 2.11 gathers uneven shards into a strided tensor, and gloo broadcasts that as if it were contiguous."""
    for key in keys:
        if is_ours(own.get(key)) and isinstance(whole[key], Tensor):
            whole[key] = whole[key].contiguous()
    original(whole, own, keys, *rest)


def _set_state(tensor: DTensor, state: Any) -> None:
    private.set_pickled_state(tensor, state)
    if not is_ours(tensor):
        return
    if not split_axes(tensor):
        private.set_mesh(tensor, live_mesh(tensor.device_mesh))
        return
    if (saver := _saved_by_other(tensor)) is not None:  # or a cast could hand back its values on this rank's mesh
        private.set_mesh(tensor, private.unequal_copy(tensor.device_mesh, saver))
    _unpickled[id(tensor.device_mesh)] = tensor.device_mesh


def _saved_by_other(tensor: DTensor) -> int | None:
    """The rank whose shard it holds, if that is another shard than this rank's. Its mesh remembers where it stood."""
    mesh, axes = tensor.device_mesh, split_axes(tensor)
    if not axes or private.tracing() or (saved := mesh.get_coordinate()) is None:
        return None
    with private.unwatched():
        ranks = mesh.mesh
        if (saver := int(ranks[tuple(saved)])) == dist.get_rank():
            return None
        own = (ranks == dist.get_rank()).nonzero().tolist()
    return saver if own and any(own[0][dim] != saved[dim] for dim in axes) else None


def require_own_shard(name: str, value: DTensor, target: Tensor) -> None:
    """Raises if `value` is another rank's shard. For the first shard from a file, all ranks raise if one does."""
    mesh = value.device_mesh
    if not isinstance(target, DTensor) or mesh is target.device_mesh:
        return
    saver = _saved_by_other(value)
    faults = ["" if saver is None else f"rank {dist.get_rank()} was given rank {saver}'s shard of {name}"]
    if id(mesh) in _unpickled and split_axes(value):
        for dim in split_axes(target):
            faults = meeting.meet(target.device_mesh.get_group(dim), "load", max(faults)) or faults
    if fault := max(faults):
        raise RuntimeError(f"{fault}: torch.save stores only the shards of the rank that calls it. {_REMEDY}")
    if split_axes(value):
        _unpickled.pop(id(mesh), None)


def _load_optimizer(original: Callable[..., None], optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
    numbers = [number for group in state_dict.get("param_groups", ()) for number in group["params"]]
    for number, parameter in zip(numbers, [p for group in optimizer.param_groups for p in group["params"]]):
        entry = state_dict.get("state", {}).get(number) if is_ours(parameter) else None
        for key, value in entry.items() if isinstance(entry, Mapping) else ():
            if isinstance(value, DTensor):
                require_own_shard(f"the optimizer's {key}", value, parameter)
    original(optimizer, state_dict)
