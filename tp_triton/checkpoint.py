"""Dense state in and out of sharded modules."""

from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from tp_triton.sharding import Split


def splits_of(module: nn.Module) -> dict[str, Split]:
    """How the module's own parameters split. One that is not listed has its dense shape."""
    return getattr(module, "splits", {})


def shard_dense_entries(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A `load_state_dict` pre-hook that turns dense tensors into this rank's shards. Nothing is sent."""
    for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
        value = state.get(prefix + name)
        if not isinstance(value, Tensor) or isinstance(value, DTensor):
            continue
        split = splits_of(module).get(name) or Split(tuple(parameter.shape))
        if value.shape == (split.dense_shape or split.shape):
            value = split.from_dense(value)
        elif value.shape != split.shape or split.transposed:
            raise RuntimeError(
                f"size mismatch for {prefix}{name}: the state dict has {list(value.shape)}, "
                f"and the dense layer has {list(split.dense_shape or split.shape)}"
            )
        if isinstance(parameter, DTensor):
            if (mesh := parameter.device_mesh) == getattr(module, "mesh", None):
                value = split.distribute(value, mesh)
            else:  # FSDP2 has cut it again
                value = distribute_tensor(value.detach(), mesh, parameter.placements, src_data_rank=None)
        state[prefix + name] = value


def full_state_dict(module: nn.Module) -> dict[str, Any]:
    """The dense model's state dict, on every rank. A collective. Tied weights stay one tensor."""
    state = module.state_dict(keep_vars=True)
    splits = {
        id(parameter): splits_of(owner).get(name)
        for owner in module.modules()
        for name, parameter in owner.named_parameters(recurse=False)
    }
    dense: dict[int, Any] = {}
    for value in state.values():
        if id(value) not in dense:
            dense[id(value)] = to_dense(value, splits.get(id(value))) if isinstance(value, Tensor) else value
    return {name: dense[id(value)] for name, value in state.items()}


def to_dense(tensor: Tensor, split: Split | None) -> Tensor:
    """A parameter or its gradient, whole and in the dense model's shape. A collective."""
    whole = tensor.detach()
    if isinstance(whole, DTensor):
        whole = whole.full_tensor()
    return split.to_dense(whole) if split else whole
