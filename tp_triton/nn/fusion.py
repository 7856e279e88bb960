"""The one rule for whether a module may use its parts' weights in one op, in place of calling the parts."""

from collections.abc import Callable, Sequence
from operator import attrgetter, methodcaller
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from tp_triton import private, trace
from tp_triton.nn.base import SETTINGS, ParallelModule
from tp_triton.nn.dropout import Dropout
from tp_triton.ops.inputs import choose_together

Answer = TypeVar("Answer")
_DECORATING = ("transformers.", "kernels.", "tp_triton.")  # whose decorators leave what a method computes as it is


class Part(NamedTuple):
    name: str
    module: Any
    kinds: tuple[type, ...] = ()  # that the op computes the same as. If there are none, the caller has seen to that.
    ignored: tuple[str, ...] = ()  # of its `unfusable_options`, those that make no difference to this op
    called: tuple[str, ...] = ()  # if the part is still called: the libraries whose hooks on it the op does not upset


def undecorated(function: Any) -> Any:
    """Without transformers' decorators and ours. Anyone else's wrapper stays."""
    while hasattr(function, "__wrapped__") and _defined_in(function).startswith(_DECORATING):
        function = function.__wrapped__
    return function


def _defined_in(function: Any) -> str:
    """`functools.wraps` forges `__module__`, and cannot forge this."""
    return getattr(function, "__globals__", {}).get("__name__", "")


def is_patched(kind: type, method: str = "forward") -> bool:
    """Whether the class's method is not the one that its source defines."""
    return any([_is_foreign(kind, method, getattr(base, method)) for base in _defining(kind, method)])


def patch_of(module: nn.Module, method: str = "forward") -> str | None:
    """`is_patched`, as a reason not to stand in for the module's method."""
    return f"{type(module).__name__} has a patched {method}" if is_patched(type(module), method) else None


def _defining(kind: type, method: str) -> list[type]:
    return [base for base in kind.__mro__ if base is not nn.Module and hasattr(base, method)]


@private.constant_when_compiled
def _is_foreign(kind: type, method: str, function: Any) -> bool:
    function = undecorated(function)
    if not hasattr(function, "__code__"):
        return True
    written_as = _defined_in(function), function.__code__.co_qualname
    own = any(written_as == (base.__module__, f"{base.__qualname__}.{method}") for base in kind.__mro__)
    return not own and function is not getattr(nn.Module, method, None)


def obstacle(parts: Sequence[Part], leader: Any) -> str | None:
    """Why one op, with `leader`'s settings, would not do all that calling the parts does. None if it would."""
    if parts and private.has_global_hooks():
        return "a hook is registered for all modules"
    for name, module, kinds, _, _ in parts:
        if kinds and type(module) not in kinds:
            return f"{name} has been replaced or wrapped by a {type(module).__module__}.{type(module).__name__}"
    for name, module, _, ignored, called in parts:
        if not isinstance(module, nn.Module):
            continue
        if private.has_hooks(module, called):
            return f"{name} has a hook"
        if "forward" in module.__dict__ or is_patched(type(module)):
            return f"{name} has a patched forward"
        if isinstance(module, ParallelModule):
            if module.group != leader.group:
                return f"{name} is on another mesh"
            for setting in SETTINGS if module is not leader and not isinstance(module, Dropout) else ():
                if getattr(module, setting) != getattr(leader, setting):
                    return f"{name} has its own {setting}={getattr(module, setting)}"
            for option in module.unfusable_options:
                if getattr(module, option) and option not in ignored:
                    return f"{name} has {option}={getattr(module, option)!r}"
    return None


def fuses_unless(layer: str, reason: str | None, owner: Any = None, group: str = "") -> bool:
    """Whether there is no `reason` not to fuse. If there is, `tp.explain()` shows it.

    Where the choice changes what is sent, all ranks of the `group` must make it alike for the module `owner`.
    """
    choose_together(owner, group, layer, reason)
    if reason is not None and not torch.compiler.is_compiling():
        trace.record(trace.Unfused(layer, reason))
    return reason is None


class Decision:
    """Keeps what was decided about a module's parts until one of them changes. Compiled code has guards for that."""

    def __init__(self, method: str = "forward") -> None:
        """`method` is the module's own, which the op stands for."""
        self.method = method
        self.kept: tuple[_Watch, Any, Any] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Decision, (self.method,)

    def about(self, module: nn.Module, decide: Callable[[Any], Answer]) -> Answer:
        """`decide(module)`, which may look at all that `obstacle` does. Its result must not hold the module."""
        if torch.compiler.is_compiling():
            return decide(module)
        if (kept := self.kept) is None or kept[0].state(module) != kept[1]:
            watch = _Watch(module, self.method)
            kept = self.kept = watch, watch.state(module), decide(module)
        return kept[2]


_own_forward, _class_forward = methodcaller("get", "forward"), attrgetter("forward")


class _Watch:
    """PyTorch tells nobody of a removed hook or a patched method, so the tables that would show one are kept to hand.

    It holds no reference to the module itself, which would keep the weights alive until a garbage collection.
    """

    def __init__(self, module: nn.Module, method: str) -> None:
        self.parts = list(module.modules())[1:]
        self.attributes = [vars(part) for part in self.parts]
        self.hooks = [*private.GLOBAL_HOOKS, *(table for part in self.parts for table in private.hooks_of(part))]
        self.children = [each._modules for each in (module, *self.parts) if each._modules]
        self.classes = list({base: None for part in self.parts for base in _defining(type(part), "forward")})
        self.own_classes, self.own_method = _defining(type(module), method), attrgetter(method)

    def state(self, module: nn.Module) -> tuple[Any, ...]:
        return (
            type(module),
            ParallelModule.changes,
            [*map(tuple, filter(None, self.hooks))],
            [*map(type, self.parts)],
            [*map(dict, self.children)],
            [*map(_own_forward, self.attributes)],
            [*map(_class_forward, self.classes)],
            [*map(self.own_method, self.own_classes)],
        )
