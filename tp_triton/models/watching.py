"""What a replayed step would miss: the program's own code inside it, its draws, and changes to the model."""

import sys
from collections.abc import Callable, Iterable
from itertools import chain
from operator import attrgetter, is_
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from tp_triton import private
from tp_triton.models import compat
from tp_triton.models.roles import dense_class_of
from tp_triton.nn.base import ParallelModule
from tp_triton.ops.dropout import default_generator

# Their code does nothing in a step but launch its kernels.
LIBRARIES = {"torch", "transformers", "kernels", "huggingface_hub", "peft", "tp_triton"}
LIBRARIES |= {"triton", "packaging", "typing_extensions", *sys.stdlib_module_names}
_OPS = ("tp_triton.ops.", "tp_triton.compute.", "tp_triton.comm.", "tp_triton.kernels.")  # and all that they call
_IDLE_HOOKS = (compat.RECORDING, compat.REQUIRING_GRAD)


def is_foreign(thing: Any) -> bool:
    return not type(thing).__module__.startswith(("transformers.", "tp_triton."))


def has_foreign_loop(model: Any) -> bool:
    """Whether the program has put code of its own around the model's step."""
    preparing = str(getattr(model.prepare_inputs_for_generation, "__module__", "")).partition(".")[0]
    return is_foreign(model) or preparing not in LIBRARIES or private.has_hooks(model) or "forward" in vars(model)


def is_all_library_code(model: nn.Module) -> bool:
    modules = list(model.modules())
    kinds = {dense_class_of(module) for module in modules}
    return all(_is_of_a_library(kind.forward) for kind in kinds) and not any("forward" in vars(m) for m in modules)


def _is_of_a_library(function: Any) -> bool:
    """With all that it wraps. `functools.wraps` forges `__module__`, and cannot forge the globals."""
    if getattr(function, "__globals__", {}).get("__name__", "").partition(".")[0] not in LIBRARIES:
        return False
    return not hasattr(function, "__wrapped__") or _is_of_a_library(function.__wrapped__)


def observer(model: nn.Module, group: str, with_own_hooks: bool) -> str | None:
    """What wants to see the steps of the model's parts, or sends among other ranks than the group's."""
    if private.has_global_hooks():
        return "a hook is registered for all modules"
    if private.dispatch_modes() or private.function_modes_but_device():
        return "a dispatch mode or a function mode is on"
    for name, module in model.named_modules():
        if (name or with_own_hooks) and private.has_hooks(module, _IDLE_HOOKS):
            return f"{name or 'the model'} has a hook"
        if isinstance(module, ParallelModule) and module.group != group:
            return f"{name} is on another mesh"
    return None


class Snapshot:
    """Which objects a model's modules and configs hold, and where its tensors are. It keeps their memory alive."""

    def __init__(self, model: nn.Module, others: Iterable[Any] = ()) -> None:
        self._modules = list(model.modules())
        configs = {id(config): config for module in self._modules if (config := vars(module).get("config"))}
        owners = [vars(each) for each in (*self._modules, *configs.values(), *others) if hasattr(each, "__dict__")]
        held = [value for owner in owners for value in owner.values()]
        self._dicts = [*owners, *private.GLOBAL_HOOKS, *(value for value in held if isinstance(value, dict))]
        self._lists = [value for value in held if isinstance(value, list)]
        self._classes = list({type(module): None for module in self._modules})
        self._classes += [base for kind in self._classes for base in kind.__bases__ if issubclass(base, nn.Module)]
        self._objects = self._now()
        self._tensors = [value for value in self._objects if type(value) in (Tensor, nn.Parameter, DTensor)]
        self._memory = [tensor.untyped_storage() for tensor in self._locals()]
        self._addresses = [*map(Tensor.data_ptr, self._locals())]

    def _now(self) -> list[Any]:
        inside = chain.from_iterable(chain(map(dict.values, self._dicts), self._lists))
        return [*inside, *map(type, self._modules), *map(attrgetter("forward"), self._classes)]

    def _locals(self) -> list[Tensor]:
        return [private.own_part(tensor) if isinstance(tensor, DTensor) else tensor for tensor in self._tensors]

    def holds(self) -> bool:
        now = self._now()
        same = len(now) == len(self._objects) and all(map(is_, now, self._objects))
        return same and [*map(Tensor.data_ptr, self._locals())] == self._addresses


def watched(step: Callable[[], Any], device: torch.device) -> tuple[Any, str | None]:
    """The step's result, and what it did besides launching kernels.

    A function can be patched in at any depth, so this listens to the calls that Python makes.
    """
    seen: set[Any] = set()
    foreign: list[str] = []

    def on_call(frame: FrameType, event: str, argument: Any) -> None:
        if event == "call" and (name := frame.f_globals.get("__name__")) not in seen:
            if str(name).partition(".")[0] in LIBRARIES or str(name).startswith("namedtuple_"):
                seen.add(name)
            elif not foreign and not _is_inside_an_op(frame):
                foreign.append(f"{name}.{frame.f_code.co_qualname}")

    generators = [default_generator(each) for each in {torch.device("cpu"), device}]
    states = [generator.get_state() for generator in generators]
    listen: Any
    listen, before = (sys.setprofile, None) if sys.getprofile() is None else (sys.settrace, sys.gettrace())
    listen(on_call)
    try:
        result = step()
    finally:
        listen(before)
    if foreign:
        return result, f"the step calls {foreign[0]}, which a replay would skip"
    drew = any(not torch.equal(generator.get_state(), state) for generator, state in zip(generators, states))
    return result, "the step draws random numbers" if drew else None


def _is_inside_an_op(frame: FrameType | None) -> bool:
    """By the nearest of our own frames, since a layer's replay calls back into the model."""
    while frame is not None:
        if (name := str(frame.f_globals.get("__name__"))).startswith(("tp_triton.", *_OPS)):
            return name.startswith(_OPS)
        frame = frame.f_back
    return False
