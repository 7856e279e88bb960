"""What `parallelize` adds to the modules that it keeps. They keep their names, attributes, hooks and class name."""

from functools import cache, update_wrapper
from typing import Any

from torch import nn


def mix_in(module: nn.Module, mixin: type, **attributes: Any) -> None:
    if not isinstance(module, mixin):
        base: Any = type(module)
        module.__class__ = _mixed(mixin, base)
    vars(module).update(attributes)


@cache
def _mixed(mixin: type, base: Any) -> type:
    """transformers finds a model's code by its class's name and module, and its arguments by inspecting `forward`."""
    members: dict[str, Any] = {"__module__": base.__module__, "__qualname__": base.__qualname__}
    if (function := vars(mixin).get("forward")) is not None:

        def forward(*args: Any, **kwargs: Any) -> Any:
            return function(*args, **kwargs)

        members["forward"] = update_wrapper(forward, base.forward, updated=())
    return type(base.__name__, (mixin, base), members)


def find(module: Any, path: str) -> Any:
    for name in path.split("."):
        module = getattr(module, name)
    return module


class View:
    """Stands for `module` as the `self` of its class's forward, with other attributes in place of some.

    The module does not change, so other threads see nothing, and a compiled checkpoint has no side effect to refuse.
    """

    def __init__(self, module: nn.Module, stand_ins: dict[str, Any]) -> None:
        object.__setattr__(self, "_viewed", (module, stand_ins))

    def __getattr__(self, name: str) -> Any:
        module, stand_ins = self._viewed
        return stand_ins[name] if name in stand_ins else getattr(module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._viewed[0], name, value)
