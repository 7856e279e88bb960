"""Input checks and autocast. They run before the op, and so before any collective."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from tp_triton import private
from tp_triton.compute.backend import backend_for
from tp_triton.kernels.activation import ACTIVATIONS
from tp_triton.ops import flat


def check_tensor(name: str, tensor: Any) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if isinstance(tensor, DTensor):
        raise TypeError(f"{name} must be an ordinary tensor, not a DTensor: pass its to_local() or full_tensor()")
    if tensor.is_nested or tensor.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, not {'a nested one' if tensor.is_nested else tensor.layout}")


def check_integers(name: str, tensor: Any) -> None:
    check_tensor(name, tensor)
    if tensor.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"{name} must be int64 or int32, not {tensor.dtype}")


def check_activation(activation: Any, optional: bool = False) -> None:
    if activation not in ACTIVATIONS and not (optional and activation is None):
        raise ValueError(f"unknown activation {activation!r}: choose from {ACTIVATIONS}")


def check_input(x: Tensor, width: int, sequence_parallel: bool, what: str = "the layer takes") -> None:
    check_tensor("the input", x)
    if x.dim() == 0 or x.shape[-1] != width:
        raise ValueError(f"the input has shape {list(x.shape)}, but {what} {width} features in the last dimension")
    if sequence_parallel and x.dim() < 2:
        raise ValueError(f"sequence parallelism needs [..., sequence, features], not shape {list(x.shape)}")


def check_sequence(length: int, ranks: int) -> None:
    if length % ranks:
        raise ValueError(
            f"a sequence of {length} tokens does not split evenly over {ranks} ranks: pad it to a multiple of {ranks}"
        )


def check_dtype(x: Tensor) -> None:
    backend = backend_for(x)
    if x.dtype not in backend.dtypes:
        raise TypeError(f"{x.dtype} is not supported by the {backend.name} backend: use one of {backend.dtypes}")


def check_device(x: Tensor, other: Tensor, name: str = "a parameter") -> None:
    if other.device != x.device:
        hint = ": call to_empty() and load or reset the parameters first" if other.is_meta else ""
        raise ValueError(f"the input is on {x.device}, but {name} is on {other.device}{hint}")


def check_ids(ids: Tensor, valid: Tensor, what: str, size: int | Tensor) -> None:
    """A shard cannot tell a bad index from another rank's, so without this a bad one would count as zeros."""
    if not ids.is_cpu or torch.compiler.is_compiling():
        private.assert_on_device(valid.all(), f"a {what} is outside the vocabulary")
    elif not valid.all():
        raise IndexError(f"{what} {int(ids[~valid][0])} is outside the vocabulary of {int(size)}")


def compute_dtype(x: Tensor) -> torch.dtype:
    """What autocast would make of `x` on its way into a GEMM."""
    device = "cuda" if x.is_cuda else "cpu" if x.is_cpu else None
    if device and torch.is_autocast_enabled(device) and x.is_floating_point() and x.itemsize < 8:
        return torch.get_autocast_dtype(device)
    return x.dtype


def autocast(x: Tensor, parameters: flat.Named) -> tuple[Tensor, flat.Named]:
    """`x` and the parameters, cast as autocast would cast them, and checked to be alike."""
    dtype, device = compute_dtype(x), x.device
    cast = x if x.dtype == dtype else x.to(dtype)
    check_dtype(cast)
    tensors, changed = flat.flatten(parameters), False
    for place, parameter in enumerate(tensors):
        if parameter is not None and (parameter.dtype != dtype or parameter.device != device):
            check_device(x, parameter)
            if compute_dtype(parameter) != dtype:
                raise TypeError(f"the input is {x.dtype}, but a parameter is {parameter.dtype}")
            tensors[place], changed = parameter.to(dtype), True
    return cast, flat.refilled(parameters, tensors) if changed else parameters
