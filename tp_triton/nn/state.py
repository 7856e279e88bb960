"""Dense state in and out of sharded modules."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from tp_triton.comm.groups import link_for_state
from tp_triton.ops import pairs
from tp_triton.sharding import Split


def splits_of(module: nn.Module) -> dict[str, Split]:
    """How the module's own parameters split. One that is not listed has its dense shape."""
    splits = vars(module).get("splits")  # on a module that is not ours, it could be anything
    return splits if isinstance(splits, dict) and all(isinstance(s, Split) for s in splits.values()) else {}


def split_of(module: nn.Module, name: str) -> Split:
    return splits_of(module).get(name) or Split(tuple(getattr(module, name).shape))


def splits_by_id(module: nn.Module) -> dict[int, Split]:
    """The splits of all the layers inside, by the `id` of their parameters."""
    return {id(getattr(owner, name)): split for owner in module.modules() for name, split in splits_of(owner).items()}


def dense_shape(tensor: Tensor, split: Split | None) -> tuple[int, ...]:
    return (split and split.dense_shape) or tuple(tensor.shape)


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
    # FSDP2 has cut it again, or the module is not ours. The result may be a view of its input.
    return distribute_tensor(whole.detach(), like.device_mesh, like.placements, src_data_rank=None).clone()


def shard_dense_entries(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A `load_state_dict` pre-hook that turns dense tensors into this rank's shards."""
    for name, _parameter in module.named_parameters(recurse=False, remove_duplicate=False):
        value = state.get(prefix + name)
        if not isinstance(value, Tensor) or isinstance(value, DTensor):
            continue
        split = split_of(module, name)
        if value.shape != (split.dense_shape or split.shape) and (value.shape != split.shape or split.transposed):
            raise RuntimeError(
                f"size mismatch for {prefix}{name}: the state dict has {list(value.shape)}, "
                f"and the dense layer has {list(split.dense_shape or split.shape)}"
            )
        state[prefix + name] = shard_like(value, module, name)


def restore_transposed_entries(model: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A `load_state_dict` pre-hook for whole tensors in our own layout, as a consolidated checkpoint has them.

    A square weight looks the same either way round, so all the transposed ones must be in our layout, or none.
    """
    splits = {
        f"{prefix}{path}.{name}": split
        for path, owner in model.named_modules()
        for name, split in splits_of(owner).items()
        if split.transposed and type(state.get(f"{prefix}{path}.{name}")) in (Tensor, nn.Parameter)
    }
    ours = all(state[key].shape == split.shape for key, split in splits.items())
    if ours and any(split.shape != split.dense_shape for split in splits.values()):
        state.update({key: split.to_dense(state[key]) for key, split in splits.items()})


def full_state_dict(module: nn.Module) -> dict[str, Any]:
    """The dense model's state dict, on every rank. A collective. Tied weights stay one tensor.

    Args:
        module: A sharded model, or any module that holds our layers.
    """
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
    """A parameter or its gradient, whole and in the dense model's shape. A collective."""
    whole = _joined(tensor) if isinstance(tensor, DTensor) else tensor.detach()
    return split.to_dense(whole) if split else whole


@torch.no_grad()
def _joined(tensor: DTensor) -> Tensor:
    """`full_tensor`, whose all-gather gloo cannot do on CUDA tensors. Ranks that share a GPU use gloo."""
    mesh, placement = tensor.device_mesh, tensor.placements[0]
    if mesh.ndim > 1 or mesh.size() == 1 or type(placement) is not Shard:
        return tensor.full_tensor().detach()
    return pairs.gather_over(link_for_state(mesh), tensor.to_local(), placement.dim, tensor.shape[placement.dim])
