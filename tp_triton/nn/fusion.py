"""The one rule for whether a module may use its parts' weights in one op, in place of calling the parts."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from tp_triton import private, trace
from tp_triton.nn.base import SETTINGS, ParallelModule
from tp_triton.nn.dropout import Dropout


class Part(NamedTuple):
    name: str
    module: Any
    kinds: tuple[type, ...] = ()  # that the op computes the same as. If there are none, the caller has seen to that.
    original: Any = None  # if given, it must still be this very object
    ignored: tuple[str, ...] = ()  # of its `unfusable_options`, those that make no difference to this op
    called: tuple[str, ...] = ()  # if the part is still called: the libraries whose hooks on it the op does not upset


def obstacle(parts: Sequence[Part], leader: Any) -> str | None:
    """Why one op, with `leader`'s settings, would not do all that calling the parts does. None if it would."""
    for name, module, kinds, original, _, _ in parts:
        if (kinds and type(module) not in kinds) or (original is not None and module is not original):
            return f"{name} has been replaced or wrapped by a {type(module).__module__}.{type(module).__name__}"
    for name, module, _, _, ignored, called in parts:
        if not isinstance(module, nn.Module):
            continue
        if private.has_hooks(module, called):
            return f"{name} has a hook"
        if "forward" in module.__dict__:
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


def may_fuse(layer: str, parts: Sequence[Part], leader: Any) -> bool:
    """Whether there is no `obstacle`. If there is, `tp.explain()` shows it."""
    return fuses_unless(layer, obstacle(parts, leader))


def fuses_unless(layer: str, reason: str | None) -> bool:
    """Whether there is no `reason` not to fuse. If there is, `tp.explain()` shows it."""
    if reason is not None and not torch.compiler.is_compiling():
        trace.record(trace.Unfused(layer, reason))
    return reason is None
