"""Modules whose parameters every rank holds whole."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from tp_triton.ops import pairs
from tp_triton.sharding import local

# Their parent reads their parameters, and never calls them.
PASSIVE = (nn.ParameterList, nn.ParameterDict, nn.modules.linear.NonDynamicallyQuantizableLinear)


class Replicated(nn.Module):
    """Its parameters are DTensors, as optimizers and checkpoints need, and plain tensors while its forward runs."""

    tp_summed_over = ""  # a group whose ranks each use the parameters on their own heads

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        tables: list[Any] = [self._parameters]
        tables += [child._parameters for child in self.children() if isinstance(child, PASSIVE)]
        held = [(table, name, value) for table in tables for name, value in table.items() if value is not None]
        try:
            for table, name, value in held:
                table[name] = self.tp_local(name, value)
            return super().forward(*args, **kwargs)
        finally:
            for table, name, value in held:
                table[name] = value

    def tp_local(self, name: str, parameter: Tensor) -> Tensor:
        if not self.tp_summed_over:
            return local(parameter)
        return pairs.sum_gradient(local(parameter), self.tp_summed_over)


class ReplicatedLeaf(Replicated):
    """A library's layer, which compiles without a break. It is traced with no write to the module, since compiled
    activation checkpointing allows none.
    """

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return super(Replicated, self).forward(*args, **kwargs)
        return Replicated.forward(self, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        value = super().__getattr__(name)
        traced = torch.compiler.is_dynamo_compiling() and isinstance(value, DTensor)
        return self.tp_local(name, value) if traced else value  # type: ignore[arg-type]
