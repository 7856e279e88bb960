"""Modules whose parameters every rank holds whole.

The parameters are DTensors, as optimizers and checkpoints need, but a module's own code expects plain tensors. A thread
is given those while it runs the module's forward. Nothing is written to the module, so other threads see no change.
"""

import threading
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from tp_triton.ops import pairs
from tp_triton.sharding import local

# Their parent reads their parameters, and never calls them.
PASSIVE = (nn.ParameterList, nn.ParameterDict, nn.modules.linear.NonDynamicallyQuantizableLinear)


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


class Replicated(nn.Module):
    """Inside its forward, attributes and `parameters()` give plain tensors for its parameters."""

    tp_summed_over = ""  # a group whose ranks each use the parameters on their own heads
    tp_slices: ClassVar[dict[str, HeadSlice]] = {}  # what this rank uses of those that have an entry for each head
    tp_reads: tuple[str, ...] = ()  # the modules inside it whose parameters it reads without calling them

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        outer = _thread.running
        try:
            read: list[nn.Module] = [child for child in self.children() if isinstance(child, PASSIVE)]
            read += [module for name in self.tp_reads for module in self.get_submodule(name).modules()]
            _thread.running = (*outer, self, *read)
            return super().forward(*args, **kwargs)
        finally:
            _thread.running = outer

    def tp_running(self) -> bool:
        return any([module is self for module in _thread.running])

    def tp_local(self, parameter: Tensor, name: str = "") -> Tensor:
        plain = pairs.sum_gradient(local(parameter), self.tp_summed_over) if self.tp_summed_over else local(parameter)
        return self.tp_slices[name].of(plain) if name in self.tp_slices else plain

    def __getattr__(self, name: str) -> Any:
        value = super().__getattr__(name)
        return self.tp_local(value, name) if isinstance(value, DTensor) and self.tp_running() else value

    def named_parameters(self, prefix: str = "", *args: Any, **kwargs: Any) -> Iterator[tuple[str, Any]]:
        for path, parameter in super().named_parameters("", *args, **kwargs):
            child = path.rpartition(".")[0]
            read_here = not child or isinstance(self._modules.get(child), PASSIVE)
            plain = read_here and Replicated.tp_running(self)
            yield f"{prefix}.{path}" if prefix else path, self.tp_local(parameter, path) if plain else parameter


class ReplicatedLeaf(Replicated):
    """A library's layer, which compiles without a break. It is traced with no write to the thread's state either, since
    compiled activation checkpointing allows none.
    """

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return super(Replicated, self).forward(*args, **kwargs)
        return Replicated.forward(self, *args, **kwargs)

    def tp_running(self) -> bool:
        return torch.compiler.is_dynamo_compiling() or Replicated.tp_running(self)


class ReplicatedRNN(Replicated):
    """PyTorch's RNNs compute from a list of their weights, which they would fill with one thread's plain tensors."""

    @property
    def _flat_weights(self) -> list[Any]:
        if self.tp_running():
            return [getattr(self, name) for name in self._flat_weights_names]
        return vars(self)["_flat_weights"]

    @_flat_weights.setter
    def _flat_weights(self, weights: list[Any]) -> None:
        vars(self)["_flat_weights"] = weights

    def _update_flat_weights(self) -> None:
        if not self.tp_running():
            super()._update_flat_weights()  # type: ignore[misc]


def mixin_for(module: nn.Module) -> type[Replicated]:
    if isinstance(module, nn.RNNBase):
        return ReplicatedRNN
    library = type(module).__module__.startswith(("torch.", "transformers."))
    return ReplicatedLeaf if library and not list(module.children()) else Replicated
