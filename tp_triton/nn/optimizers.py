"""The hook before each optimizer's step, and what it has to know of parameters whose layout is not the dense one."""

import weakref
from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tp_triton.nn.guards import meshes, replaced
from tp_triton.nn.layouts import (
    Holder,
    Stored,
    enlist,
    has_unasked_axes,
    holders,
    is_listed,
    is_own,
    listed,
    stored_layouts,
)
from tp_triton.nn.state import shard_like, to_dense

# For each optimizer that has taken a step: the sizes of its groups, and the steps since those last changed.
_stepped: weakref.WeakKeyDictionary[Optimizer, tuple[list[int], int]] = weakref.WeakKeyDictionary()
_BY_MATRIX = ("muon", "adafactor", "shampoo", "soap", "galore")  # whose update depends on a weight's rows and columns


@cache
def watch_optimizers() -> None:
    """Once a process."""
    register_optimizer_step_pre_hook(_before_step)


@cache
def watch_parents() -> None:
    """Once a process. Lists the modules that a program builds around ours, which tell what a weight's layer is."""

    def adopt(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if child is not None and is_listed(child) and not is_listed(parent) and _keeps_an_axis(child):
            enlist(parent)

    nn.modules.module.register_module_module_registration_hook(adopt)


def _keeps_an_axis(module: nn.Module) -> bool:
    return any(map(has_unasked_axes, module.modules()))


def states() -> Iterator[tuple[Tensor, Tensor]]:
    """Each parameter with each tensor of its shape that an optimizer keeps for it."""
    for optimizer in list(_stepped):
        for parameter, state in optimizer.state.items():
            for value in state.values() if isinstance(parameter, Tensor) and isinstance(state, dict) else ():
                if isinstance(value, Tensor) and value.shape == parameter.shape:
                    yield parameter, value


class _Keywords(dict[str, Any]):
    """A step's, which live as long as it runs. A plain dict cannot have a weak reference."""


def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if torch.compiler.is_compiling():
        return torch.compiler.disable(_look_at)(optimizer)
    _look_at(optimizer)
    held = _Keywords(kwargs)
    meshes.thread.steps[id(held)] = held  # so that no guard waits on the host: Muon gathers many times for each weight
    return args, held


def _look_at(optimizer: Optimizer) -> None:
    replaced.require_live_parameters(optimizer)
    sizes = [len(group["params"]) for group in optimizer.param_groups]
    known, steps = _stepped.get(optimizer, (None, 0))
    steps = steps if known == sizes else 0
    if steps < 2:  # by its second step, the program's other optimizers have taken their first
        _check_groups(optimizer, others_known=steps == 1)
        if known is None:
            _convert_state(optimizer)
            optimizer.register_load_state_dict_post_hook(_convert_state)
        _stepped[optimizer] = sizes, steps + 1


def _convert_state(optimizer: Optimizer) -> None:
    """State that was loaded from another layout gets its parameter's. A collective, if that state is distributed."""
    held = {id(holder.parameter): holder for holder in holders()}
    places = [
        (held[id(parameter)], optimizer.state[parameter], key)
        for group in optimizer.param_groups
        for parameter in group["params"]
        if id(parameter) in held and parameter in optimizer.state
        for key, value in optimizer.state[parameter].items()
        if isinstance(value, Tensor)
    ]
    entries = {number: Stored.of(holder.split, state[key]) for number, (holder, state, key) in enumerate(places)}
    for number, layout in stored_layouts(entries).items():
        holder, state, key = places[number]
        if not is_own(layout, holder.split):
            shard = shard_like(to_dense(state[key], layout), holder.module, holder.name)
            state[key] = torch.empty_like(holder.parameter, dtype=shard.dtype).copy_(shard)


def _groups(optimizer: Optimizer) -> list[set[int]]:
    return [set(map(id, group["params"])) for group in optimizer.param_groups]


def _check_groups(optimizer: Optimizer, others_known: bool) -> None:
    """Raises if a weight that keeps an axis was not taken for the matrix that it is in the dense model."""
    kept = [holder for holder in holders() if holder.split.dense_shape and has_unasked_axes(holder.module)]
    if not (kept := [holder for holder in kept if holder.parameter.requires_grad]):
        return
    groups, kind = _groups(optimizer), type(optimizer).__name__
    whole: set[int] = set().union(*groups)
    by_matrix = any(word in kind.lower() for word in _BY_MATRIX)
    everyone = [group for other in list(_stepped) for group in _groups(other)] if others_known else []
    parents = {id(child): owner for root in listed() for owner in root.modules() for child in owner.children()}
    dimensions = {id(holder.parameter): len(holder.split.dense_shape or ()) for holder in kept}
    for holder in kept:
        weight, layer = id(holder.parameter), _Layer(holder, parents, dimensions)
        if weight in whole and by_matrix:
            _refuse(holder, layer, f"{kind} goes by a weight's rows and columns")
        if any(weight in unit and layer.holds_vectors_only(unit) for unit in (*groups, whole)):
            _refuse(holder, layer, f"{kind} has it with its layer's vectors and apart from its layer's matrices")
        if not (layer.matrices and any(layer.matrices <= group for group in groups)):
            continue
        if by_matrix:
            _refuse(holder, layer, f"{kind} has its layer's other matrices, and not this one")
        left_out = holder.parameter.grad is not None and not any(weight in group for group in everyone)
        if left_out and any(map(layer.holds_vectors_only, everyone)):
            _refuse(holder, layer, "The optimizers have its layer's vectors and its other matrices, and not this one")


class _Layer:
    """The trained parameters, by `id`, of the smallest module around a weight that has both vectors and matrices."""

    def __init__(self, holder: Holder, parents: dict[int, nn.Module], dimensions: dict[int, int]) -> None:
        module, rank = holder.module, dimensions[id(holder.parameter)]
        while True:
            trained = {id(p): p for p in module.parameters() if p.requires_grad and id(p) not in dimensions}
            self.vectors = {key for key, p in trained.items() if p.dim() == 1}
            self.matrices = {key for key, p in trained.items() if p.dim() == rank}
            if (self.vectors and self.matrices) or id(module) not in parents:
                break
            module = parents[id(module)]
        owners = [set(map(id, owner.parameters(recurse=False))) for owner in module.modules()]
        self.biases = {key for own in owners if own & self.matrices for key in own & self.vectors}  # of the matrices
        self.name = next(name for name, parameter in module.named_parameters() if parameter is holder.parameter)
        self.kind = type(module).__name__

    def holds_vectors_only(self, unit: set[int]) -> bool:
        """A choice by name, such as all of attention, takes only some vectors, and no bias without its matrix."""
        if not (self.vectors and self.matrices) or unit & self.matrices:
            return False
        return self.vectors <= unit or bool(self.biases & unit)


def _refuse(holder: Holder, layer: _Layer, how: str) -> None:
    raise ValueError(
        f"{layer.name} of a {layer.kind} has shape {list(holder.split.shape)}, where the dense model's has "
        f"{list(holder.split.dense_shape or ())}, since that shape cannot be sharded over these ranks. {how}, "
        "so it would not be trained as in the dense model. For weight decay, pick matrices by `ndim >= 2`. Muon and "
        "its like need a rank count at which the weight has no extra axis: see 'Dense shapes' in docs/training.md. If "
        "the optimizer is as you mean it, pass dense_shapes=False when you shard the model."
    )
