"""Adapting an optional library when the program imports it. Importing it ourselves would cost seconds."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

_waiting: dict[str, list[Callable[[Any], None]]] = {}


def when_imported(name: str, adapt: Callable[[Any], None]) -> None:
    """Calls `adapt` with the module of that name: now if it has been imported, and otherwise as soon as it is."""
    if name in sys.modules:
        adapt(sys.modules[name])
    else:
        _waiting.setdefault(name, []).append(adapt)


class _Finder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name in _waiting else None
        if spec is not None:
            execute = spec.loader.exec_module

            def exec_module(module: Any) -> None:
                execute(module)
                for adapt in _waiting.pop(name, ()):
                    adapt(module)

            spec.loader.exec_module = exec_module
        return spec


sys.meta_path.insert(0, _Finder())
