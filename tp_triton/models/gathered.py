"""Running a library's code on a sharded module, through a dense stand-in that gathers a weight when it is read."""

from collections import UserDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tp_triton.models.compat import INITIALISED
from tp_triton.nn.base import ShardedLayer
from tp_triton.nn.state import dense_shape, fill_from_first_rank, split_of, to_dense

Values = Callable[[nn.Module, str], Tensor]  # what stands for a module's parameter of that name


class _OnDemand(UserDict[str, Any]):
    """A module's parameters or children. Each is converted when it is first read."""

    def __init__(self, real: Mapping[str, Any], convert: Callable[[str], Any]) -> None:
        super().__init__(real)
        self.convert, self.read = convert, set[str]()

    def __getitem__(self, name: str) -> Any:
        if name not in self.read and self.data[name] is not None:
            self.data[name] = self.convert(name)
            self.read.add(name)
        return self.data[name]


def stand_in(module: nn.Module, values: Values, made: list[tuple[nn.Module, _OnDemand]] | None = None) -> Any:
    """Of the dense class, since a library's code goes by `isinstance`. It shares the module's buffers."""
    kind: Any = type(module)
    if isinstance(module, nn.Embedding) and isinstance(module, ShardedLayer):
        kind = nn.Embedding
    elif isinstance(module, ShardedLayer):
        from transformers.pytorch_utils import Conv1D

        kind = Conv1D if module.splits["weight"].with_axes.transposed else nn.Linear
    dense, parameters = object.__new__(kind), _OnDemand(module._parameters, partial(values, module))
    children = _OnDemand(module._modules, lambda name: stand_in(module.get_submodule(name), values, made))
    vars(dense).update(vars(module), _parameters=parameters, _modules=children, tp_sharding=None)
    if made is not None:
        made.append((module, parameters))
    return dense


def blank(module: nn.Module, name: str) -> Tensor:
    """On the meta device."""
    shard = getattr(module, name)
    return torch.empty(dense_shape(shard, split_of(module, name)), dtype=shard.dtype, device="meta")


def zeros(module: nn.Module, name: str) -> Tensor:
    """On the parameter's device, in no memory."""
    shard = getattr(module, name)
    zero = torch.zeros((), dtype=shard.dtype, device=shard.device)
    return nn.Parameter(zero.expand(dense_shape(shard, split_of(module, name))), False)


def whole(module: nn.Module, name: str) -> Tensor:
    """A collective."""
    shard = getattr(module, name)
    value = blank(module, name) if shard.is_meta else to_dense(shard, split_of(module, name)).clone()
    parameter = nn.Parameter(value, False)
    setattr(parameter, INITIALISED, getattr(shard, INITIALISED, False))
    return parameter


@contextmanager
def gathered(module: nn.Module, keeps: Callable[[nn.Module, str], bool] | None = None) -> Iterator[Any]:
    """The stand-in. Afterwards each parameter that was read takes the first rank's values, unless it `keeps` its own.

    All ranks must read the same parameters in the same order.
    """
    made: list[tuple[nn.Module, _OnDemand]] = []
    try:
        yield stand_in(module, whole, made)
    finally:  # what was changed before an error stays changed, as in the dense module
        for owner, parameters in made:
            for name in sorted(parameters.read):
                if not (getattr(owner, name).is_meta or (keeps and keeps(owner, name))):
                    value = split_of(owner, name).from_dense(parameters[name].detach())
                    fill_from_first_rank(getattr(owner, name), value)
