"""Modules whose parameters are replicated on every rank.

The parameters are DTensors, as optimizers and checkpoints need, but a module's own code expects plain tensors. A thread
is given those while it runs the module's forward. Nothing is written to the module, so other threads see no change.
"""

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import MethodType
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from tp_triton.models import compat
from tp_triton.models.plan import join, part_of
from tp_triton.models.roles import Role, overrides, role_of
from tp_triton.models.surgery import Surgery
from tp_triton.models.tracing import attributes_read
from tp_triton.ops import pairs
from tp_triton.sharding import local

# Their parent reads their parameters, and never calls them.
_PASSIVE = (nn.ParameterList, nn.ParameterDict, nn.modules.linear.NonDynamicallyQuantizableLinear)


class HeadSlice(NamedTuple):
    """Some heads of a tensor that has `size` entries for each along `dim`."""

    dim: int
    size: int
    heads: tuple[int, ...]  # in which one may come twice

    def of(self, x: Tensor) -> Tensor:
        first, count = self.heads[0] if self.heads else 0, len(self.heads)
        if self.heads == tuple(range(first, first + count)):
            return x.narrow(self.dim, first * self.size, count * self.size)
        return torch.cat([x.narrow(self.dim, head * self.size, self.size) for head in self.heads], self.dim)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.running: tuple[nn.Module, ...] = ()  # the modules whose forward it is in, and their passive children


_thread = _Thread()


def _is_running(module: nn.Module) -> bool:
    return any([each is module for each in _thread.running])


@dataclass(eq=False)
class Replicated(Role):
    """Inside the module's forward, attributes and `parameters()` give plain tensors for its parameters."""

    # A library's layer is traced with no write to the thread's state, since a compiled checkpoint allows none.
    is_leaf: bool
    summed_over: str = ""  # a group whose ranks each use the parameters on their own heads
    # What this rank uses of those with an entry for each head.
    slices: dict[str, HeadSlice] = field(default_factory=dict)
    reads: tuple[str, ...] = ()  # the modules inside it whose parameters it reads without calling them

    def plain(self, parameter: Any, name: str = "") -> Tensor:
        plain = pairs.sum_gradient(local(parameter), self.summed_over) if self.summed_over else local(parameter)
        return self.slices[name].of(plain) if name in self.slices else plain

    @overrides("forward")
    def forward(self, module: nn.Module, dense: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.is_leaf and torch.compiler.is_dynamo_compiling():
            return dense(*args, **kwargs)
        outer = _thread.running
        try:
            read: list[nn.Module] = [child for child in module.children() if isinstance(child, _PASSIVE)]
            read += [inner for name in self.reads for inner in module.get_submodule(name).modules()]
            _thread.running = (*outer, module, *read)
            return dense(*args, **kwargs)
        finally:
            _thread.running = outer

    @overrides("__getattr__")
    def attribute(self, module: nn.Module, dense: Callable[[str], Any], name: str) -> Any:
        value = dense(name)
        if isinstance(value, DTensor) and (
            (self.is_leaf and torch.compiler.is_dynamo_compiling()) or _is_running(module)
        ):
            return self.plain(value, name)
        return value

    @overrides("named_parameters")
    def named_parameters(
        self, module: nn.Module, dense: Callable[..., Any], /, prefix: str = "", *args: Any, **kwargs: Any
    ) -> Iterator[tuple[str, Any]]:
        for path, parameter in dense("", *args, **kwargs):
            child = path.rpartition(".")[0]
            read_here = not child or isinstance(module._modules.get(child), _PASSIVE)
            value = self.plain(parameter, path) if read_here and _is_running(module) else parameter
            yield f"{prefix}.{path}" if prefix else path, value


def _flat_weights(rnn: Any) -> list[Any]:
    if role_of(rnn, Replicated) and _is_running(rnn):
        return [getattr(rnn, name) for name in rnn._flat_weights_names]
    return vars(rnn)["_flat_weights"]


class ReplicatedRNN(Replicated):
    """PyTorch's RNNs compute from a list of their weights, which they would fill with one thread's plain tensors."""

    properties: ClassVar[dict[str, property]] = {
        "_flat_weights": property(_flat_weights, lambda rnn, weights: vars(rnn).update(_flat_weights=weights))
    }

    @overrides("_update_flat_weights")
    def update_weights(self, module: nn.Module, dense: Callable[[], None]) -> None:
        if not _is_running(module):
            dense()


def replicate(surgery: Surgery, name: str) -> Replicated:
    """That module's role, which it is given if it has none yet."""
    if (role := surgery.role(name, Replicated)) is None:
        module = surgery.get(name)
        if isinstance(module, nn.RNNBase):
            role = ReplicatedRNN(is_leaf=False)
        else:
            of_library = type(module).__module__.startswith(("torch.", "transformers."))
            role = Replicated(is_leaf=of_library and not list(module.children()))
        surgery.add(name, role)
    return role


def sum_gradients(surgery: Surgery, name: str) -> None:
    """For a module, with all inside it, that each rank applies to its own heads or features."""
    for path, module in surgery.get(name).named_modules(prefix=name):
        if _holds_parameters(module):
            replicate(surgery, path).summed_over = surgery.group


def use_heads(surgery: Surgery, parameter: str, heads: HeadSlice) -> None:
    """For a parameter that has an entry for each head."""
    owner, _, key = parameter.rpartition(".")
    role = replicate(surgery, owner)
    role.summed_over, role.slices[key] = surgery.group, heads


def replicate_the_rest(surgery: Surgery) -> None:
    """After the styles. The role wraps the module's others, since they may run the dense forward themselves."""
    readers = {join(name, key): read for name in surgery.proved for key, read in _readers(surgery.get(name)).items()}
    for name, module in surgery.modules():
        if name in surgery.layers or name in surgery.kept or name in surgery.in_place:
            continue
        reads = tuple(key for key in readers.get(name, ()) if join(name, key) not in surgery.layers)
        if reads or (name not in surgery.aliases and _holds_parameters(module)):
            role = replicate(surgery, name)
            role.reads += reads
            surgery.add(name, role)


def _holds_parameters(module: nn.Module) -> bool:
    holders = [module, *(child for child in module.children() if isinstance(child, _PASSIVE))]
    return any(list(each.parameters(recurse=False)) for each in holders)


def _readers(model: nn.Module) -> dict[str, tuple[str, ...]]:
    """The modules inside each module whose parameters it reads, itself or through a method other than their call."""
    found = {}
    for name, module in model.named_modules():
        # A mixer hands its convolution to a function that reads the weight.
        read = {key for key, child in module.named_children() if isinstance(child, nn.Conv1d)}
        read &= {path[0] for path in attributes_read(module)}
        for path in attributes_read(module):
            owner = module
            for depth, key in enumerate(path):
                value = part_of(owner, key)
                uses = isinstance(value, nn.Parameter) and not set(path[depth:]) & {"dtype", "device", "shape"}
                calls = isinstance(value, MethodType) and not hasattr(nn.Module, key)
                if depth and (uses or calls) and list(owner.parameters()) and not compat.is_pretrained(owner):
                    read.add(".".join(path[:depth]))
                if not isinstance(value, nn.Module):
                    break
                owner = value
        if read:
            found[name] = tuple(sorted(read))
    return found
