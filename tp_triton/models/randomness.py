"""Randomness in a model's own code, such as `F.dropout`, among ranks that may have been seeded alike or apart.

A replicated activation needs the same draws on every rank, so a model's call draws from the first rank's generators.
A rank's heads or features need draws of their own, so between a column layer and a row layer it reseeds. A graph cannot
do that, so roles hold those functions `uncompiled`.
"""

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from tp_triton import private
from tp_triton.kernels.device import capturing
from tp_triton.models import compat, draws
from tp_triton.models.linear import ModelDropout
from tp_triton.models.plan import find, join
from tp_triton.models.roles import Role, overrides
from tp_triton.models.surgery import Surgery
from tp_triton.nn.base import ShardedLayer
from tp_triton.nn.linear import ColumnParallelLinear, RowParallelLinear
from tp_triton.ops import generators
from tp_triton.ops.dropout import default_generator, draw_seed, reseed

Modes = tuple[bool, ...]  # the values of a module's `training` in which something applies
_ALWAYS, _IN_TRAINING = (True, False), (True,)
_HOOKING = ("torch.", "transformers.", "tp_triton.")  # whose hooks draw only from PyTorch's generators
_KNOWN = ("torch.", "peft.", "transformers.activations", "transformers.pytorch_utils")  # whose code need not be read


@dataclass(eq=False)
class SharesGenerators(Role):
    """On a model, and on the modules inside it that a program may call by themselves."""

    group: str
    is_model: bool  # in a graph only a model shares, and does so for its parts
    draws_in_evaluation: bool
    draws_outside_torch: bool  # from NumPy's or Python's generator
    hooked: tuple[int, bool] = (-1, False)  # the number of hooks ever registered when it looked, and if it found any

    def needs_all_generators(self, module: nn.Module) -> bool:
        if self.hooked[0] != RemovableHandle.next_id:
            self.hooked = RemovableHandle.next_id, any(private.has_hooks(each, _HOOKING) for each in module.modules())
        return self.draws_outside_torch or self.hooked[1]

    @overrides("forward")
    def forward(self, module: nn.Module, dense: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # a graph that only decodes is left free of the host
            due = self.is_model and (module.training or self.draws_in_evaluation)
            if due and not (private.exporting() or private.compiling_a_checkpoint()):
                generators.stay_in_step(self.group, self.draws_outside_torch)
            return dense(*args, **kwargs)
        if not generators.borrow(self.group, lambda: self.needs_all_generators(module)):
            return dense(*args, **kwargs)
        try:
            return dense(*args, **kwargs)
        finally:
            generators.give_back(self.group)


class _Thread(threading.local):
    def __init__(self) -> None:
        # By the id of the row layer at which a rank's own draws end: their seed, and what puts the generator back.
        self.own: dict[int, tuple[int, Callable[[], Any]]] = {}


_thread = _Thread()


@cache
def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Not a decorator, since it imports the compiler."""
    return torch.compiler.disable(function, reason="a sharded model's dropout reseeds the generators")


def drops(module: nn.Module, name: str) -> bool:
    """Whether that attribute, a rate or an nn.Dropout, applies now."""
    rate = find(module, name)
    if isinstance(rate, nn.Module):
        return rate.training and getattr(rate, "p", 0) > 0
    return module.training and bool(rate)


def _draws_own(row: Any) -> bool:
    """A call that raised, as a checkpoint's does to stop early, leaves an entry that no longer holds."""
    entry = _thread.own.get(id(row))
    return entry is not None and entry[0] == default_generator(row.weight.device).initial_seed()


def begin_own(row: Any) -> None:
    """From here to the call of that row layer, this rank draws its own numbers."""
    if not _draws_own(row):
        seed = draw_seed("cpu", row.rank)
        _thread.own[id(row)] = int(seed), reseed(row.weight.device, seed)


def end_own(row: nn.Module) -> None:
    if not torch.compiler.is_compiling() and id(row) in _thread.own:
        holds, (_, restore) = not capturing() and _draws_own(row), _thread.own.pop(id(row))
        if holds:
            restore()


def with_own_seed(forward: Callable[..., Any], row: nn.Module, args: Any, kwargs: Any) -> Any:
    begin_own(row)
    try:
        return forward(*args, **kwargs)
    finally:
        end_own(row)


class OwnDraws(NamedTuple):
    """A module's draws on this rank's features."""

    owner: nn.Module
    row: nn.Module
    rates: tuple[str, ...] = ()  # the owner's attributes, if a plan names them. They are read at each call.
    unnamed: Modes = ()  # in which its code draws at a rate that nothing names

    def due(self) -> bool:
        if any([drops(self.owner, name) for name in self.rates]):
            return True
        # An unnamed rate may well be 0, which must not cost the model its graph.
        return self.owner.training in self.unnamed and not torch.compiler.is_compiling() and not capturing()


@dataclass(eq=False)
class BeginsOwnSeed(Role):
    """On a column layer after which the model's own code draws."""

    draws: OwnDraws
    begin: Callable[..., Any]

    @overrides("forward")
    def forward(self, module: nn.Module, dense: Callable[[Tensor], Tensor], /, input: Tensor) -> Tensor:
        y = dense(input)
        if self.draws.due():
            self.begin(self.draws.row)
        return y


@dataclass(eq=False)
class EndsOwnSeed(Role):
    draws: OwnDraws
    end: Callable[..., Any]

    @overrides("forward")
    def forward(self, module: nn.Module, dense: Callable[[Tensor], Tensor], /, input: Tensor) -> Tensor:
        if self.draws.due():
            self.end(self.draws.row)
        return dense(input)


@dataclass(eq=False)
class HasOwnSeed(Role):
    """On attention, whose projections must stay plain to run as one op. Its output projection ends the draws."""

    draws: OwnDraws

    @overrides("forward")
    def forward(self, module: nn.Module, dense: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return with_own_seed(dense, self.draws.row, args, kwargs) if self.draws.due() else dense(*args, **kwargs)


def apply(surgery: Surgery) -> None:
    """After the styles, and before the other roles of a model as a whole."""
    if surgery.group:
        for name, layers in _owners(surgery).items():
            _own_draws(surgery, name, layers)
        _share(surgery)


def own_seed(surgery: Surgery, columns: list[str], rows: list[str], own: OwnDraws) -> None:
    """From those column layers to those row layers, each rank draws its own numbers."""
    for name in columns:
        surgery.add(name, BeginsOwnSeed(own, uncompiled(begin_own)))
    for name in rows:
        surgery.add(name, EndsOwnSeed(own, uncompiled(end_own)))


def _share(surgery: Surgery) -> None:
    """Every eager call shares, since hooks, modules and rates that are added later may draw too."""
    modules = dict(surgery.model.named_modules())
    foreign = {module for module in modules.values() if not type(module).__module__.startswith(_KNOWN)}
    handled = {*surgery.layers, *surgery.kept, *surgery.in_place}
    drawing = {
        module: name
        for name, module in modules.items()
        if name not in handled and (module in foreign or _package(module) == "torch") and draws.may_draw(module)
    }
    outside_torch = set(filter(draws.may_draw_outside_torch, drawing))
    # A family that drew in evaluation would not have matched its dense copy.
    unproved = {
        each for each, name in drawing.items() if _package(each) != "transformers" or not surgery.is_proved(name)
    }
    sharded = {surgery.get(name) for name, layer in surgery.layers.items() if isinstance(layer, ShardedLayer)}
    for name, module in modules.items():
        is_model = module is compat.unwrapped(surgery.model) or compat.is_pretrained(module)
        if not is_model and (module not in foreign or surgery.is_proved(name)):
            continue
        inside = set(module.modules())
        if is_model or (inside & drawing.keys() and inside & sharded):
            role = SharesGenerators(surgery.group, is_model, bool(inside & unproved), bool(inside & outside_torch))
            surgery.add(name, role, may_be_patched=True)


def _package(module: nn.Module) -> str:
    return type(module).__module__.partition(".")[0]


def _around(name: str) -> Iterator[str]:
    while name:
        yield (name := name.rpartition(".")[0])


def _owners(surgery: Surgery) -> dict[str, dict[str, bool]]:
    """The innermost modules that call both column and row layers, with whether each of those layers is a row layer.

    Only for a plan, since a recipe names every rate. An adapter's factors go with the layer that they adapt.
    """
    layers = {
        name: isinstance(layer, RowParallelLinear)
        for name, layer in surgery.layers.items()
        if isinstance(layer, RowParallelLinear) or (isinstance(layer, ColumnParallelLinear) and not layer.gather_output)
        if not (surgery.is_proved(name) or ".lora_" in name)
    }
    held: dict[str, set[bool]] = {}
    for name, is_row in layers.items():
        for outer in _around(name):
            if not isinstance(surgery.get(outer), nn.ModuleList | nn.ModuleDict):
                held.setdefault(outer, set()).add(is_row)
    found: dict[str, dict[str, bool]] = {}
    for name, is_row in layers.items():
        if (owner := next((outer for outer in _around(name) if len(held.get(outer, ())) == 2), None)) is not None:
            found.setdefault(owner, {})[name] = is_row
    return found


def _own_draws(surgery: Surgery, name: str, layers: dict[str, bool]) -> None:
    """For draws between a module's column and row layers that the plan does not name.

    A shared mask on a replicated activation matters more than separate ones on the shards. So if both come between the
    layers, or the code cannot be followed, the ranks go on drawing alike.
    """
    module = surgery.get(name)
    columns, rows = ([path for path, is_row in layers.items() if is_row == wanted] for wanted in (False, True))
    drawing = {key: part for key, part in module.named_modules() if ".lora_" not in key and draws.may_draw(part)}
    if not (columns and rows and drawing) or name in surgery.fused or surgery.role(rows[0], EndsOwnSeed):
        return
    found = draws.read(module, [*map(surgery.get, columns)], [*map(surgery.get, rows)]) or []
    for key, part in drawing.items():
        uses = [draw.on_shard and draw.between for draw in found if draw.by is part]
        if uses and all(uses) and isinstance(ours := surgery.layers.get(join(name, key)), ModelDropout):
            ours.sharded = True
    attention = name in surgery.attentions
    functional = [draw for draw in found if type(draw.by) is not nn.Dropout]
    covered = [draw.on_shard for draw in functional if (draw.before_row if attention else draw.between)]
    if not (covered and all(covered)):
        return
    in_training = any(draws.reads_mode(part) for part in drawing.values() if type(part) is not nn.Dropout)
    own = OwnDraws(module, surgery.layers[rows[0]], unnamed=_IN_TRAINING if in_training else _ALWAYS)
    if attention:
        surgery.add(name, HasOwnSeed(own))
    else:
        own_seed(surgery, columns, rows, own)
