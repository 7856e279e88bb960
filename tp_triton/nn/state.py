"""Dense state in and out of sharded modules."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard, distribute_tensor

from tp_triton import private
from tp_triton.comm.groups import link_for_state, link_named, locate, meet
from tp_triton.nn.guards.files import require_own_shard
from tp_triton.nn.guards.replaced import remember
from tp_triton.nn.layouts import Stored, is_own, splits_of, stored_layouts
from tp_triton.ops import pairs
from tp_triton.sharding import Split, local


def split_of(module: nn.Module, name: str) -> Split:
    return splits_of(module).get(name) or Split(tuple(getattr(module, name).shape))


def splits_by_id(module: nn.Module) -> dict[int, Split]:
    """The splits of all the layers inside, by the `id` of their parameters."""
    return {id(getattr(owner, name)): split for owner in module.modules() for name, split in splits_of(owner).items()}


def dense_shape(tensor: Tensor, split: Split | None) -> tuple[int, ...]:
    return (split and split.dense_shape) or tuple(tensor.shape)


def bias_in_use(bias: Tensor, split: Split, group: str, ranks: int, rank: int) -> Tensor:
    """Of a local bias, what goes with this rank's part of the weight. If that is a slice, the gradients are summed."""
    return split.used_slice(pairs.sum_gradient(bias, group), ranks, rank) if split.is_used_in_slices else bias


def shard_of_first_rank(whole: Tensor, split: Split, mesh: DeviceMesh | None) -> Tensor:
    """`split.distribute`, of the first rank's `whole`: ranks that were seeded apart have drawn different ones.

    A collective, unless `whole` is on the meta device. One slice is sent at a time, so that no device holds them all.
    """
    shard, (group, ranks, rank) = split.distribute(whole, mesh), locate(mesh)
    if not group or whole.is_meta:
        return shard
    own = local(shard)
    for peer in range(1, 2 if split.dim is None else ranks):
        message = own
        if split.dim is not None and peer != rank:
            piece = split.slice(whole.detach(), ranks, peer)
            message = own.new_empty(piece.shape).copy_(piece) if rank == 0 else own.new_empty(piece.shape)
        link_named(group).run("broadcast", message.view(-1).view(torch.uint8))
    return shard


def widest_mesh(module: nn.Module) -> DeviceMesh | None:
    """The mesh that the module's parameters lie on. Under FSDP2 it has the data-parallel axes too."""
    meshes = (parameter.device_mesh for parameter in module.parameters() if isinstance(parameter, DTensor))
    return max(meshes, key=lambda mesh: mesh.ndim, default=None)


def shard_like(dense: Tensor, module: nn.Module, name: str) -> Tensor:
    """`dense`, shaped and placed as the module's tensor `name` is. Only this rank's slice is read, and nothing sent."""
    split, like = split_of(module, name), getattr(module, name)
    whole = split.from_dense(dense) if dense.shape == (split.dense_shape or split.shape) else dense
    if not isinstance(like, DTensor):
        return whole
    if splits_of(module) and like.device_mesh == module.mesh:
        return split.distribute(whole, like.device_mesh)
    # FSDP2 has sharded it again, or the module is not ours. The result may be a view of its input.
    return distribute_tensor(whole.detach(), like.device_mesh, like.placements, src_data_rank=None).clone()


def slice_of_first_rank(whole: Tensor, mesh: DeviceMesh, placements: Sequence[Placement]) -> DTensor:
    """This rank's slice of the first rank's `whole`, which is overwritten. A collective, except in compiled code."""
    whole = whole.detach().contiguous()
    if private.tracing():
        return DTensor.from_local(whole, mesh).redistribute(placements=placements)
    for group in mesh.get_all_groups():
        if group.size() > 1 and whole.numel() and not whole.is_meta:
            dist.broadcast(whole.view(-1).view(torch.uint8), group=group, group_src=0)
    return distribute_tensor(whole, mesh, placements, src_data_rank=None)


@torch.no_grad()
def fill_from_first_rank(shard: Tensor, whole: Tensor) -> None:
    """Gives `shard` its slice of the first rank's `whole`, which has its shape and is overwritten. A collective."""
    if isinstance(shard, DTensor):
        placements = [Replicate() if place.is_partial() else place for place in shard.placements]
        whole = slice_of_first_rank(whole, shard.device_mesh, placements)
    shard.copy_(whole)


def shard_dense_entries(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A `load_state_dict` pre-hook that turns dense tensors, and those of another layout, into this rank's shards."""
    for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
        if not isinstance(value := state.get(prefix + name), Tensor):
            continue
        if isinstance(value, DTensor):
            require_own_shard(prefix + name, value, parameter)
        remember(parameter, module, name)  # `assign=True` replaces it
        split = split_of(module, name)
        layout = stored_layouts({name: Stored.of(split, value)}).get(name)
        if isinstance(value, DTensor) and (layout is None or is_own(layout, split)):
            continue
        if layout is None and value.shape != split.shape:
            raise RuntimeError(
                f"size mismatch for {prefix}{name}: the state dict has {list(value.shape)}, "
                f"and the dense layer has {list(split.dense_shape or split.shape)}"
            )
        state[prefix + name] = shard_like(value if layout is None else to_dense(value, layout), module, name)


def restore_transposed_entries(model: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A `load_state_dict` pre-hook for square transposed weights, of which only all layers together tell the layout.

    If one has to be converted, all entries are made dense, so that a model inside does not convert it again.
    """
    entries, placed = {}, set()
    for path, owner in model.named_modules():
        for name, split in splits_of(owner).items():
            if isinstance(value := state.get(key := f"{prefix}{path}.{name}"), Tensor):
                entries[key] = Stored.of(split, value)
                if isinstance(value, DTensor):
                    require_own_shard(key, value, getattr(owner, name))
                if isinstance(value, DTensor) and value.placements == getattr(getattr(owner, name), "placements", None):
                    placed.add(key)
    layouts = stored_layouts(entries)
    squares = [key for key in layouts if entries[key].split.with_axes.shape == entries[key].split.with_axes.dense_shape]
    if not all(key in placed and is_own(layouts[key], entries[key].split) for key in squares):
        state.update({key: to_dense(state[key], layout) for key, layout in layouts.items()})


def full_state_dict(module: nn.Module) -> dict[str, Any]:
    """The dense model's state dict, on every rank. A collective. Tied weights stay one tensor.

    Args:
        module: A sharded model, or any module that holds our layers.
    """
    meet(widest_mesh(module), "tp.full_state_dict()")
    dense = {name: value for names, value in dense_entries(module) for name in names}
    return {name: dense[name] for name in module.state_dict(keep_vars=True)}


def dense_entries(module: nn.Module) -> Iterator[tuple[list[str], Any]]:
    """Each dense value with all its names, gathered one at a time. A collective."""
    entries = state_entries(module)  # first: FSDP2 puts its sharded parameters back when asked for its state
    splits = splits_by_id(module)
    for names, value in entries:
        yield names, to_dense(value, splits.get(id(value))) if isinstance(value, Tensor) else value


def state_entries(module: nn.Module) -> list[tuple[list[str], Any]]:
    """The state dict, with the names of a tied tensor together."""
    entries: dict[int, tuple[list[str], Any]] = {}
    for name, value in module.state_dict(keep_vars=True).items():
        entries.setdefault(id(value), ([], value))[0].append(name)
    return list(entries.values())


def to_dense(tensor: Tensor, split: Split | None) -> Tensor:
    """A parameter or its gradient, gathered and in the dense model's shape. A collective."""
    whole = _joined(tensor) if isinstance(tensor, DTensor) else tensor.detach()
    return split.to_dense(whole) if split else whole


@torch.no_grad()
def _joined(tensor: DTensor) -> Tensor:
    """`full_tensor`, whose all-gather gloo cannot do on CUDA tensors. Ranks that share a GPU use gloo."""
    mesh, placement = tensor.device_mesh, tensor.placements[0]
    if mesh.ndim > 1 or mesh.size() == 1 or type(placement) is not Shard or private.tracing():
        return tensor.full_tensor().detach()
    return pairs.gather_over(link_for_state(mesh), tensor.to_local(), placement.dim, tensor.shape[placement.dim])
