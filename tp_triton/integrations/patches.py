"""The ways in which another library is changed, each after checking that its names are still there."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

from torch import nn

from tp_triton.models.model import Model
from tp_triton.models.roles import require_methods, role_of
from tp_triton.nn.guards.patching import put_around

lacking: list[tuple[Any, str]] = []  # methods and functions that could not be wrapped


def wrap(kind: type, name: str, wrapper: Callable[..., Any]) -> None:
    """The method calls `wrapper`, with the original first.

    This runs inside the program's import, which may have nothing to do with us. So a missing method raises only once a
    model is sharded.
    """
    if (original := getattr(kind, name, None)) is None:
        lacking.append((kind, name))
        return

    @wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(kind, name, wrapped)


def around(module: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """`wrap` for a module's function, which others may have imported by name."""
    if (original := getattr(module, name, None)) is None:
        lacking.append((module, name))
    else:
        put_around(original, wrapper)


def require_wrapped(_: Any = None) -> None:
    for kind, name in lacking:
        require_methods(kind, [name])


def extend(target: Any, outer: tuple[type, ...], inner: tuple[type, ...] = (), base: type = object) -> None:
    """Gives the object one subclass, with its class's name.

    `outer` come before its class. `inner` come between that and the library's `base`, which they derive from.
    """
    require_wrapped()
    kind: Any = type(target)
    if not issubclass(kind, outer[0]):
        target.__class__ = _subclass(kind, outer, inner, base)


@cache
def _subclass(kind: Any, outer: tuple[type, ...], inner: tuple[type, ...], base: Any) -> Any:
    for mixin in (*outer, *inner):
        methods = [name for name, value in vars(mixin).items() if callable(value) and not name.startswith("tp_")]
        require_methods(kind, [name for name in methods if name not in vars(mixin).get("tp_optional", ())])
    below = [type(each.__name__, (each, base), {}) for each in inner]
    bases = (*outer, *below) if below and kind is base else (*outer, kind, *below)
    return type(kind.__name__, bases, {"__module__": kind.__module__, "__qualname__": kind.__qualname__})


def sharded_model(model: Any) -> Model | None:
    """The role of the outermost sharded model in it, if it is a module."""
    roles = (role_of(module, Model) for module in model.modules()) if isinstance(model, nn.Module) else ()
    return next(filter(None, roles), None)
