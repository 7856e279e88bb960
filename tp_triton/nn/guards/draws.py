"""Random operators on our tensors. Each rank draws the whole tensor, and keeps its slice of the first rank's.

On a CPU mesh DTensor would draw each shard by itself: equal shards would repeat, and uneven ones would leave the ranks'
generators apart. This way the values are the dense model's, on any device and with any rank count.
"""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate
from torch.utils._pytree import tree_map_only

from tp_triton import private
from tp_triton.nn.guards.meshes import is_ours, require_all_ranks
from tp_triton.nn.guards.patching import guard_operator
from tp_triton.nn.guards.writes import split_with_axes
from tp_triton.nn.state import fill_from_first_rank, slice_of_first_rank, to_dense

_IN_PLACE = "bernoulli_ cauchy_ exponential_ geometric_ log_normal_ normal_ random_ uniform_"
_BY_SHAPE = "rand_like randint_like randn_like"
_BY_VALUE = "bernoulli normal poisson"


def install() -> None:
    for names, guard in ((_IN_PLACE, _draw_in_place), (_BY_SHAPE, _draw_like), (_BY_VALUE, _draw_by_value)):
        for packet in (getattr(torch.ops.aten, name) for name in names.split()):
            for op in (getattr(packet, overload) for overload in packet.overloads()):
                if guard is _draw_in_place or not private.mutates(op):
                    guard_operator(op, guard)


def _call_on_wholes(op: Any, like: DTensor, *args: Any, **kwargs: Any) -> Tensor:
    require_all_ranks(like, op.overloadpacket.__name__)
    args, kwargs = tree_map_only(DTensor, lambda tensor: to_dense(tensor, None), (args, kwargs))
    return op(*args, **kwargs)


def _draw_for(op: Any, tensor: DTensor, *args: Any, **kwargs: Any) -> Tensor:
    """In the dense model's order, also for a weight that keeps an axis."""
    split = None if any(isinstance(each, Tensor) for each in args) else split_with_axes(tensor)
    blank = private.own_part(tensor).new_empty((split and split.dense_shape) or tensor.shape)
    whole = _call_on_wholes(op, tensor, blank, *args, **kwargs)
    return split.from_dense(whole) if split else whole


def _placed_as(like: DTensor, whole: Tensor) -> Tensor:
    placements = [Replicate() if place.is_partial() else place for place in like.placements]
    return slice_of_first_rank(whole, like.device_mesh, placements)


def _draw_in_place(op: Any, tensor: DTensor, *args: Any, **kwargs: Any) -> Tensor:
    if not tensor.is_meta:
        fill_from_first_rank(tensor, _draw_for(op, tensor, *args, **kwargs))
    return tensor


def _draw_like(op: Any, tensor: DTensor, *args: Any, **kwargs: Any) -> Tensor:
    return _placed_as(tensor, _draw_for(op, tensor, *args, **kwargs))


def _draw_by_value(op: Any, *args: Any, **kwargs: Any) -> Tensor:
    like = max(filter(is_ours, args), key=Tensor.dim)
    return _placed_as(like, _call_on_wholes(op, like, *args, **kwargs))
