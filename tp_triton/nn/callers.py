"""Who is asking. Trainers and wrappers read a model's attributes, but never hand themselves to it."""

import inspect
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any


def callers() -> Iterator[FrameType]:
    """The frames that led to this package's code, innermost first, but for those that only pass on an attribute."""
    frame = inspect.currentframe()
    while frame is not None:
        ours = frame.f_globals.get("__name__", "").startswith("tp_triton.")
        if not ours and frame.f_code.co_name != "__getattr__":
            yield frame
        frame = frame.f_back


def calling_method(module: str, name: str) -> dict[str, Any] | None:
    """The caller's variables, if it is a method of the class `name` in `module`. Imports nothing."""
    kind = getattr(sys.modules.get(module), name, None)
    if kind is None or (frame := next(callers(), None)) is None:
        return None
    return frame.f_locals if isinstance(frame.f_locals.get("self"), kind) else None
