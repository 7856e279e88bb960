"""Refuses an optimizer that holds a parameter which a module has since replaced, and so would train nothing.

Parameters are found by their memory, since `swap_tensors`, which `to()` uses, refuses one with a weak reference.
"""

import weakref
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from tp_triton import private


class _Place(NamedTuple):
    module: weakref.ref[nn.Module]
    name: str
    copied: bool  # by `from_dense`, whose dense layer may still be trained itself


_places: weakref.WeakKeyDictionary[UntypedStorage, dict[int, list[_Place]]] = weakref.WeakKeyDictionary()  # by `id`
# For each optimizer that has stepped since `remember` last ran: its count of parameters, and the replaced ones.
_suspects: weakref.WeakKeyDictionary[Optimizer, tuple[int, list[tuple[Tensor, _Place]]]] = weakref.WeakKeyDictionary()


def _memory(parameter: Tensor) -> UntypedStorage | None:
    plain = private.own_part(parameter) if isinstance(parameter, DTensor) else parameter
    return plain.untyped_storage() if type(plain) in (Tensor, nn.Parameter) and plain.layout == torch.strided else None


def remember(parameter: Tensor, module: nn.Module, name: str, copied: bool = False) -> None:
    """From now on, the module's parameter of that name is the one to train in place of `parameter`."""
    if (memory := _memory(parameter)) is not None:
        places = _places.setdefault(memory, {}).setdefault(id(parameter), [])
        places[:] = {*(place for place in places if place.module()), _Place(weakref.ref(module), name, copied)}
        _suspects.clear()


def _successor(place: _Place) -> Tensor | None:
    return None if (module := place.module()) is None else module._parameters.get(place.name)


def _replaced_in(parameters: list[Tensor]) -> list[tuple[Tensor, _Place]]:
    held, found = set(map(id, parameters)), []
    for parameter in parameters:
        memory = _memory(parameter)
        places = [] if memory is None else _places.get(memory, {}).get(id(parameter), [])
        found += [(parameter, place) for place in places if id(_successor(place)) not in held]
    return found


def require_live_parameters(optimizer: Optimizer) -> None:
    count = sum(len(group["params"]) for group in optimizer.param_groups)
    if _suspects.get(optimizer, (None,))[0] != count:
        _suspects[optimizer] = count, _replaced_in([p for group in optimizer.param_groups for p in group["params"]])
    for parameter, place in _suspects[optimizer][1]:
        if (successor := _successor(place)) is None or successor is parameter or successor.grad is None:
            continue
        if not place.copied or (parameter.requires_grad and (parameter.grad is None or not parameter.grad.any())):
            raise ValueError(
                f"{type(optimizer).__name__} holds a parameter of shape {list(parameter.shape)} that "
                f"{type(place.module()).__name__}.{place.name} has replaced, so it would not train the model. Make the "
                "optimizer last: after parallelize, from_dense, fully_shard, and loading with assign=True."
            )
