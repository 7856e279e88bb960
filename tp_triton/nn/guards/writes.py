"""Writes that DTensor ignores or refuses: to `.data`, through an index, and of ordinary tensors.

Ranks that were seeded apart write different ordinary values, so all take the first rank's.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_leaves, tree_map_only

from tp_triton import private
from tp_triton.nn.guards.files import require_own_shard
from tp_triton.nn.guards.meshes import is_ours, require_all_ranks, split_axes
from tp_triton.nn.guards.patching import guard_method, put_around
from tp_triton.nn.layouts import has_unasked_axes, holder_of
from tp_triton.nn.state import fill_from_first_rank, to_dense
from tp_triton.sharding import Split

_AT_PLACES = "index_add_ index_copy_ index_fill_ index_put_ put_ scatter_ scatter_add_ fill_diagonal_ tril_ triu_"
_data: Any = Tensor.data


def install() -> None:
    DTensor.data = property(_data.__get__, _set_data)  # type: ignore[assignment]
    private.never_compile(_set_data)
    guard_method("copy_", _copy)
    guard_method("__getitem__", _get_item)
    guard_method("__setitem__", _set_item)
    guard_method("narrow", _narrow)
    guard_method("masked_fill_", _fill_masked)
    guard_method("masked_scatter_", _write_whole)
    for name in _AT_PLACES.split():
        guard_method(name, _write_at_places)
    put_around(nn.utils.parameters_to_vector, _to_vector)
    put_around(nn.utils.vector_to_parameters, _from_vector)


def split_with_axes(tensor: Tensor) -> Split | None:
    """None unless it is a parameter of ours in another layout than the dense one."""
    if (not isinstance(tensor, DTensor) and tensor.dim() < 3) or torch.compiler.is_compiling() or private.tracing():
        return None
    holder = holder_of(tensor)
    return holder.split if holder and holder.split.dense_shape else None


def _is_recorded(*values: Any) -> bool:
    """Autograd has to see such a write, or to refuse it."""
    return torch.is_grad_enabled() and any(isinstance(v, Tensor) and v.requires_grad for v in tree_leaves(values))


def _fill(tensor: DTensor, values: Tensor, split: Split | None, what: str) -> None:
    """From ordinary `values`, of the tensor's shape or of the dense model's. A collective."""
    if split and values.shape != tensor.shape and values.shape == split.dense_shape:
        values = split.from_dense(values)
    whole = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(values.detach())
    require_all_ranks(tensor, what)
    fill_from_first_rank(tensor, whole)


def _set_data(tensor: DTensor, value: Any) -> None:
    if not (is_ours(tensor) and isinstance(value, Tensor)):
        _data.__set__(tensor, value)
        return
    if isinstance(value, DTensor):
        require_own_shard("the new .data", value, tensor)
        if value.device_mesh != tensor.device_mesh:
            raise ValueError(
                f".data of a tensor on {tensor.device_mesh} cannot be set to one on {value.device_mesh}: assign its "
                "full_tensor(), on every rank"
            )
        if value.shape == tensor.shape and value.placements != tensor.placements:
            require_all_ranks(tensor, "setting .data")
            value = value.redistribute(placements=tensor.placements)
        shard = value.detach()
    else:
        split = split_with_axes(tensor)
        if value.shape != tensor.shape and not (split and value.shape == split.dense_shape):
            raise ValueError(
                f".data of a sharded tensor of shape {list(tensor.shape)} cannot be set to an ordinary one of shape "
                f"{list(value.shape)}. Assign the whole tensor, on every rank, and resize a model before you shard it."
            )
        device = value.device if value.is_meta else tensor.device_mesh.device_type if tensor.is_meta else tensor.device
        shard = torch.empty_like(tensor.detach(), dtype=value.dtype, device=device)
        _fill(shard, value, split, "setting .data")  # type: ignore[arg-type]
    _data.__set__(tensor, shard)
    private.take_own_part(tensor, shard)


def _copy(original: Callable[..., Any], tensor: DTensor, *args: Any, **kwargs: Any) -> Any:
    source = args[0] if args else kwargs.get("other")
    if isinstance(source, DTensor):
        require_own_shard("the source of copy_", source, tensor)
        if source.device_mesh.ndim != tensor.device_mesh.ndim and not _is_recorded(tensor, source):  # one is FSDP2's
            require_all_ranks(source, "copy_")
            _fill(tensor, to_dense(source, None), None, "copy_")
            return tensor
    elif isinstance(source, Tensor) and source.dim() and not _is_recorded(tensor, source):
        _fill(tensor, source, split_with_axes(tensor), "copy_")
        return tensor
    return original(tensor, *args, **kwargs)


def _write_whole(original: Callable[..., Any], tensor: DTensor, *args: Any, **kwargs: Any) -> Any:
    """Gathers the tensor, writes to that, and keeps this rank's slice. A collective."""
    if _is_recorded(tensor, args, kwargs) or any(place.is_partial() for place in tensor.placements):
        return original(tensor, *args, **kwargs)
    require_all_ranks(tensor, original.__name__)
    whole, args, kwargs = tree_map_only(DTensor, lambda each: to_dense(each, None), (tensor, args, kwargs))
    original(whole, *args, **kwargs)
    fill_from_first_rank(tensor, whole)
    return tensor


def _fill_masked(original: Callable[..., Any], tensor: DTensor, mask: Tensor, value: Any) -> Any:
    return original(tensor, mask, value) if isinstance(mask, DTensor) else _write_whole(original, tensor, mask, value)


def _write_at_places(original: Callable[..., Any], tensor: DTensor, *args: Any, **kwargs: Any) -> Any:
    _require_dense_axes(tensor, tensor.dim())
    return _write_whole(original, tensor, *args, **kwargs)


def _set_item(original: Callable[..., Any], tensor: DTensor, index: Any, value: Any) -> None:
    _require_dense_axes(tensor, _axes_indexed(tensor, index))
    _write_whole(original, tensor, index, value)


def _get_item(original: Callable[..., Any], tensor: DTensor, index: Any) -> Any:
    """DTensor takes no list or ordinary tensor as an index. Those pick a copy, which can be an ordinary tensor."""
    _require_dense_axes(tensor, _axes_indexed(tensor, index))
    items = index if isinstance(index, tuple) else (index,)
    picks = any(isinstance(item, list) or (type(item) is Tensor and item.dim()) for item in items)
    if not picks or _is_recorded(tensor):
        return original(tensor, index)
    require_all_ranks(tensor, "indexing", split_axes(tensor))
    return original(*tree_map_only(DTensor, lambda each: to_dense(each, None), (tensor, index)))


def _narrow(original: Callable[..., Any], tensor: DTensor, dim: int, start: Any, length: Any) -> Any:
    _require_dense_axes(tensor, dim % max(1, tensor.dim()) + 1)
    return original(tensor, dim, start, length)


def _axes_indexed(tensor: Tensor, index: Any) -> int:
    """How many of the first axes the index reaches into. A mask of the tensor's shape means the same in any layout."""
    if isinstance(index, Tensor) and index.dtype == torch.bool and index.shape == tensor.shape:
        return 0
    items = list(index) if isinstance(index, tuple) else [index]
    while items and (items[-1] is ... or (isinstance(items[-1], slice) and items[-1] == slice(None))):
        items.pop()
    return tensor.dim() if any(item is ... for item in items) else len(items)


def _require_dense_axes(tensor: DTensor, axes: int) -> None:
    """An index that was meant for the dense weight would pick other values of one that keeps an axis."""
    if not axes or tensor.dim() < 3 or private.tracing() or (holder := holder_of(tensor)) is None:
        return
    split = holder.split
    if split.dense_shape and has_unasked_axes(holder.module) and (split.transposed or axes > split.axis):
        raise ValueError(
            f"this weight has shape {list(split.shape)}, where the dense model's has {list(split.dense_shape)}, since "
            "these ranks cannot shard that shape. An index would pick other values. Index it before you shard "
            "the model, or in tp_triton.full_state_dict, which load_state_dict takes back. If the index is meant for "
            "this shape, pass dense_shapes=False when you shard the model."
        )


def _to_vector(original: Callable[..., Tensor], parameters: Any) -> Tensor:
    """An ordinary tensor, in the dense model's order. A collective."""
    return original([_dense(parameter) if is_ours(parameter) else parameter for parameter in parameters])


def _dense(parameter: DTensor) -> Tensor:
    require_all_ranks(parameter, "parameters_to_vector", split_axes(parameter))
    whole = parameter.full_tensor() if _is_recorded(parameter) else to_dense(parameter, None)
    return (split.to_dense(whole) if (split := split_with_axes(parameter)) else whole).contiguous()


def _from_vector(original: Callable[..., None], vec: Any, parameters: Any) -> None:
    parameters = list(parameters)
    if isinstance(vec, Tensor) and any(map(is_ours, parameters)):
        sizes = [parameter.numel() for parameter in parameters]
        pieces = list(to_dense(vec, None)[: sum(sizes)].split(sizes))
        for place, split in enumerate(map(split_with_axes, parameters)):
            if split and split.dense_shape:
                pieces[place] = split.from_dense(pieces[place].view(split.dense_shape)).flatten()
        vec = torch.cat(pieces)
    original(vec, parameters)
