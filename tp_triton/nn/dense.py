"""What `from_dense` takes from a dense layer, and what it has to refuse because a copy would lose it."""

from typing import Any

from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.utils import parametrize

from tp_triton import private


def check_dense(name: str, layer: Any, kind: type[nn.Module]) -> None:
    if not isinstance(layer, kind) or type(layer).forward is not kind.forward:
        raise TypeError(f"{name} must be a plain nn.{kind.__name__}, not {type(layer).__name__}")
    if isinstance(layer.weight, DTensor):
        raise TypeError(f"{name} is already distributed: its weight is a DTensor")
    check_nothing_lost(name, layer, "sharding")


def check_nothing_lost(name: str, layer: nn.Module, step: str, kept: tuple[str, ...] = ()) -> None:
    """For a layer that one of ours will replace. The caller keeps the forward hooks of the Python modules `kept`."""
    if private.has_hooks(layer, kept) or "forward" in vars(layer):
        raise ValueError(f"{name} has a hook or a patched forward, which would be lost: add it after {step}")
    for key, parameter in layer.named_parameters(recurse=False):
        if private.has_gradient_hooks(parameter):
            raise ValueError(f"{name}.{key} has a hook, which would be lost: add it after {step}")
    if parametrize.is_parametrized(layer):
        raise ValueError(f"{name} has a parametrization, which would be lost: add it after {step}")


def copy_options(options: dict[str, Any]) -> dict[str, Any]:
    """Takes out of `from_dense`'s keywords those that say what to do to the copied weights."""
    return {name: options.pop(name, None) for name in ("device", "dtype", "bias")}
