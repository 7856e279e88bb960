"""What DTensor's operators do unseen: they gather their arguments, and they change tensors without telling autograd.

A view that indexes the sharded dimension, such as `w[5]`, is a view of a gathered copy. So the copy is remembered, and
what is written to it goes back to the shard.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage
from torch.distributed.tensor import DTensor

from tp_triton import private
from tp_triton.nn.guards.meshes import is_ours, require_all_ranks
from tp_triton.nn.guards.patching import put_around

aten = torch.ops.aten
_OVERWRITING = (aten.copy_, aten.fill_, aten.zero_)


@dataclass
class _Copy:
    shard: Tensor  # the local tensor that it was gathered from
    to_shard: Callable[[Tensor], Tensor]  # this rank's part of a tensor that is laid out as the copy is
    geometry: tuple[Any, ...]  # the copy's shape, strides and offset in its memory
    stale: bool = False


_copies: WeakKeyDictionary[UntypedStorage, _Copy] = WeakKeyDictionary()


def install() -> None:
    for function, guard in ((private.compute_locally, _compute), (private.finish_operator, _finish)):
        put_around(function, guard)
        private.never_compile(guard)


def _compute(original: Callable[..., Any], dispatcher: Any, op: Any, args: tuple[Any, ...], call: Any) -> Any:
    moves = [move for move in private.moves_for(args, call) if is_ours(move.tensor)]
    for tensor, placements in moves:
        pairs = enumerate(zip(tensor.placements, placements))
        gathered = [dim for dim, (now, then) in pairs if now != then and not now.is_replicate()]
        require_all_ranks(tensor, op.overloadpacket.__name__, gathered)
    if not moves or moves[0].tensor is not args[0]:
        return original(dispatcher, op, args, call)
    if any(written is args[0] for written in private.written_arguments(op, args, {})):
        raise RuntimeError(
            f"{op} would have to gather the sharded tensor that it changes, so the change would be lost. Compute the "
            "new values from full_tensor() on every rank, and write them with copy_."
        )
    result = original(dispatcher, op, args, call)
    if op.is_view:
        shard, (copy, to_shard) = private.own_part(args[0]), private.moved_first_argument(args[0], call)
        if copy.untyped_storage() is not shard.untyped_storage():
            _copies[copy.untyped_storage()] = _Copy(shard, to_shard, (copy.shape, copy.stride(), copy.storage_offset()))
    return result


def _finish(original: Callable[..., Any], dispatcher: Any, op: Any, args: Any, kwargs: Any, *rest: Any) -> Any:
    """Runs after each operator that writes, so the usual case has to be quick."""
    first = args[0] if args else None
    if type(first) is list or _copies or private.is_parameter(first):
        for written in private.written_arguments(op, args, kwargs):
            tensors = written if isinstance(written, list) else [written]
            if tensors and is_ours(tensors[0]):
                _note_writes(op, [each for each in tensors if isinstance(each, DTensor)], written is tensors)
    return original(dispatcher, op, args, kwargs, *rest)


def _note_writes(op: Any, tensors: list[DTensor], in_one_call: bool) -> None:
    if not private.tracing():
        # Our layers save local tensors for backward. A foreach or fused operator counts no change to its DTensors.
        shards = [private.own_part(tensor) for tensor in tensors if private.is_parameter(tensor)]
        torch.autograd.graph.increment_version([*shards, *tensors] if in_one_call else shards)
    if _copies and torch.Tag.inplace_view not in op.tags:
        for tensor in tensors:
            _write_back(private.own_part(tensor), op.overloadpacket in _OVERWRITING)


def _write_back(written: Tensor, overwritten: bool) -> None:
    memory = written.untyped_storage()
    for other in list(_copies.values()):
        other.stale = other.stale or other.shard.untyped_storage() is memory
    if (copy := _copies.get(memory)) is None:
        return
    if private.tracing() or (copy.stale and not overwritten):
        why = "in compiled code" if private.tracing() else "after the tensor has changed"
        raise RuntimeError(
            f"a view that indexes a tensor's sharded dimension is a copy, and cannot be changed in place {why}. "
            "Assign to the tensor itself, as in w[5] = w[5] * 2."
        )
    count = memory.nbytes() // written.itemsize
    changed = torch.zeros(count, dtype=torch.bool, device=written.device)
    changed.as_strided(written.shape, written.stride(), written.storage_offset()).fill_(True)
    values, changed = (copy.to_shard(each.as_strided(*copy.geometry)) for each in (written, changed))
    copy.shard.copy_(torch.where(changed, values, copy.shard))
    stale = copy.stale
    _write_back(copy.shard, overwritten=False)  # which can be a part of a copy too
    copy.stale = stale
