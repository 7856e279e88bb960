"""A model's and an optimizer's state as the dense model's trainer would save it, so that it resumes on any ranks."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from tp_triton.nn.state import dense_entries, shard_like, split_of, to_dense


def reshard(model: nn.Module) -> None:
    """After a forward pass with no backward, FSDP2 leaves gathered copies where the optimizer's parameters belong."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def leave_fsdp(copy: nn.Module, mesh: DeviceMesh | None) -> None:
    """FSDP2 does not know of a copy of one of its modules, and would not gather it. So each group holds all of it."""
    for owner in copy.modules():
        for name, shard in list(owner.named_parameters(recurse=False)):
            if isinstance(shard, DTensor) and shard.device_mesh != mesh:
                whole = split_of(owner, name).distribute(to_dense(shard, None), mesh)
                setattr(owner, name, nn.Parameter(whole, shard.requires_grad))


def dense_weights(model: nn.Module, keep: bool) -> dict[str, Any]:
    """In host memory, on the ranks that `keep` it. A collective. Tied weights stay one tensor."""
    state: dict[str, Any] = OrderedDict()  # accelerate drops a tied weight's second name only from one of these
    for names, value in dense_entries(model):
        if keep:
            state |= dict.fromkeys(names, value.cpu() if isinstance(value, Tensor) else value)
    return state


def dense_optimizer_state(optimizer: Optimizer, models: Iterable[nn.Module], keep: bool) -> dict[str, Any]:
    """In host memory, on the ranks that `keep` it. A collective, which gathers one tensor at a time."""

    def gather(value: Tensor, owner: nn.Module, name: str) -> Tensor | None:
        whole = to_dense(value, split_of(owner, name)) if value.shape == getattr(owner, name).shape else value
        return whole.cpu() if keep else None

    return _converted(optimizer.state_dict(), optimizer, models, gather)


def sharded_optimizer_state(dense: dict[str, Any], optimizer: Optimizer, models: Iterable[nn.Module]) -> dict[str, Any]:
    """This rank's slices of it. Nothing is sent."""

    def cut(value: Tensor, owner: nn.Module, name: str) -> Tensor:
        split = split_of(owner, name)
        if value.shape == (shape := split.dense_shape or split.shape):
            # In the parameter's own layout, since a fused optimizer reads both as flat memory.
            return torch.empty_like(getattr(owner, name), dtype=value.dtype).copy_(shard_like(value, owner, name))
        if value.dim():
            raise ValueError(
                f"the checkpoint has optimizer state of shape {list(value.shape)} for a {type(owner).__name__}'s "
                f"{name} of shape {list(shape)}: it is of another model, or another choice of trained parameters"
            )
        return value

    state = _converted(dense, optimizer, models, cut)
    # `dense` may map a file that a later save overwrites.
    copied = {
        number: {key: value.clone() if type(value) is Tensor else value for key, value in entry.items()}
        for number, entry in state["state"].items()
    }
    return state | {"state": copied}


def _converted(
    state: dict[str, Any], optimizer: Optimizer, models: Iterable[nn.Module], convert: Callable[..., Any]
) -> dict[str, Any]:
    """`state`, with `convert(tensor, the parameter's module, its name there)` in place of each parameter's tensors."""
    owners: dict[int, tuple[nn.Module, str]] = {}
    for model in models:
        reshard(model)
        for module in model.modules():
            owners |= {id(parameter): (module, name) for name, parameter in module.named_parameters(recurse=False)}
    numbers = [number for group in state["param_groups"] for number in group["params"]]
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    if len(numbers) != len(parameters):
        raise ValueError(f"the checkpoint's optimizer had {len(numbers)} parameters, but this has {len(parameters)}")
    entries = dict(state["state"])
    for number, parameter in zip(numbers, parameters):
        if number in entries and (owner := owners.get(id(parameter))):
            entries[number] = {
                key: convert(value, *owner) if isinstance(value, Tensor) and key != "step" else value
                for key, value in entries[number].items()
            }
    return state | {"state": entries}


@contextmanager
def answering(target: Any, method: str, answer: Any) -> Iterator[None]:
    """Inside, that object's method returns `answer`. For a collective's result, which one rank then asks for alone."""
    own = vars(target).get(method)
    vars(target)[method] = lambda *args, **kwargs: answer
    try:
        yield
    finally:
        del vars(target)[method]
        if own is not None:
            vars(target)[method] = own
