"""Numbers read from a DTensor. PyTorch gives this rank's share of a sum or a norm as if it were all of it.

One rank alone may ask for a number, so a share is refused and not summed.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate

from tp_triton import private
from tp_triton.nn.guards.meshes import in_collective, is_ours, require_all_ranks, split_axes
from tp_triton.nn.guards.patching import guard_method, guard_operator
from tp_triton.nn.state import to_dense

aten = torch.ops.aten


def install() -> None:
    guard_operator(private.read_number, lambda op, tensor: op(_own_whole(tensor)))
    guard_operator(aten.mean.default, _mean)
    guard_operator(aten.max.default, _extreme)
    guard_operator(aten.min.default, _extreme)
    guard_operator(aten.any.default, _any)
    guard_operator(aten.equal.default, _compare)
    guard_operator(aten.allclose.default, _compare)
    guard_method("tolist", lambda _, tensor: _own_whole(tensor).tolist())
    # PyTorch would give a view's offset as its address, and `deepcopy` would then take it for an ordinary tensor.
    guard_method("data_ptr", lambda *_: 0)
    guard_method("__format__", _format)
    guard_method("__repr__", _represent)
    private.around_clipping_norm(_summed_norm)


def _own_whole(tensor: DTensor) -> Tensor:
    if split_axes(tensor):
        raise RuntimeError(
            f"this rank holds only its share of a tensor that is placed as {list(tensor.placements)}, so a number read "
            "from it would be wrong. Call full_tensor() on every rank first, as in p.grad.norm().full_tensor().item()."
        )
    return private.own_part(tensor)


def _format(original: Callable[..., str], tensor: DTensor, spec: str) -> str:
    return format(_own_whole(tensor), spec) if tensor.dim() == 0 and not private.tracing() else original(tensor, spec)


def _represent(original: Callable[..., str], tensor: DTensor) -> str:
    """It shows no number, and does not raise, since debuggers and error messages call it."""
    if not any(tensor.placements[dim].is_partial() for dim in split_axes(tensor)):
        return original(tensor)
    return f"DTensor(shape={list(tensor.shape)}, not summed over the ranks yet: call full_tensor() on every rank)"


def _mean(op: Any, tensor: DTensor, *, dtype: torch.dtype | None = None) -> Any:
    """DTensor would gather uneven shards, and one rank alone would wait for that."""
    places, own = tensor.placements, private.own_part(tensor)
    if any(place.is_partial() for place in places) or not (dtype or tensor.dtype).is_floating_point:
        return private.dispatch_as_usual(op, (tensor,), {"dtype": dtype} if dtype else {})
    share = own.sum(dtype=torch.promote_types(dtype or own.dtype, torch.float32)) / tensor.numel()
    placed = [Replicate() if place.is_replicate() else Partial() for place in places]
    return DTensor.from_local(share.to(dtype or own.dtype), tensor.device_mesh, placed)


def _extreme(op: Any, tensor: DTensor) -> Any:
    """DTensor would raise on a rank whose shard is empty, and on that rank alone."""
    places, own, largest = tensor.placements, private.own_part(tensor), op is aten.max.default
    if any(place.is_partial() for place in places) or not (tensor.numel() and tensor.is_floating_point()):
        return private.dispatch_as_usual(op, (tensor,), {})
    share = op(own) if own.numel() else own.new_full((), -torch.inf if largest else torch.inf)
    placed = [Replicate() if place.is_replicate() else Partial("max" if largest else "min") for place in places]
    return DTensor.from_local(share, tensor.device_mesh, placed)


def _any(op: Any, tensor: DTensor) -> Any:
    """torch 2.11 would leave it as each rank's own answer, which no `if` could read."""
    require_all_ranks(tensor, "any", split_axes(tensor))
    with in_collective():
        return _replicated(private.dispatch_as_usual(op, (tensor,), {}))


def _compare(op: Any, first: Tensor, second: Tensor, *args: Any, **kwargs: Any) -> bool:
    """DTensor would sum its verdicts over the whole world, and not over the mesh."""
    for tensor in (first, second):
        if isinstance(tensor, DTensor):
            require_all_ranks(tensor, op.overloadpacket.__name__, split_axes(tensor))
    return op(to_dense(first, None), to_dense(second, None), *args, **kwargs)


def _summed_norm(original: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """Every rank clips, and any may then read the norm. If all gradients are sharded, PyTorch returns a share."""
    if torch.compiler.is_compiling():
        return _replicated(original(*args, **kwargs))
    with in_collective():
        norm = original(*args, **kwargs)
    return _replicated(norm) if is_ours(norm) else norm


def _replicated(norm: Tensor) -> Tensor:
    return norm.redistribute(placements=[Replicate()] * len(norm.placements)) if isinstance(norm, DTensor) else norm
