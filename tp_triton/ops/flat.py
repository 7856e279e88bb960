"""Named tuples to and from the flat arguments that `torch.library` takes. No other file knows their order.

A tuple is flattened in place of itself, and anything else, a list too, is one argument. An absent inner tuple is one
None, so the first field of one that is present must not be None. A field of type `tuple[X, ...]` must come last.
"""

from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

import torch

Named = TypeVar("Named", bound=tuple[Any, ...])

_SCHEMA_TYPES = {
    str: "str",
    int: "int",
    torch.SymInt: "SymInt",
    bool: "bool",
    float: "float",
    str | None: "str?",
    float | None: "float?",
    int | None: "int?",
    torch.dtype | None: "ScalarType?",
    list[int]: "int[]",
    list[float] | None: "float[]?",
}


def flatten(value: tuple[Any, ...]) -> list[Any]:
    leaves = []
    for field in value:
        if isinstance(field, tuple):
            leaves += flatten(field)
        else:
            leaves.append(field)
    return leaves


def unflatten(kind: type[Named], leaves: Iterable[Any]) -> Named:
    """Fields past the last of `leaves` are None."""
    return _build(kind, [*leaves][::-1])


def refilled(template: Named, leaves: Iterable[Any]) -> Named:
    """`template` with other leaves, of which any may be None. Where it has None, so has the result."""
    return _refill(template, iter(leaves))


def schema(kind: type) -> str:
    """The arguments that a tuple of settings flattens to."""
    hints = get_type_hints(kind).items()
    return ", ".join(schema(hint) if _is_named(hint) else f"{_SCHEMA_TYPES[hint]} {name}" for name, hint in hints)


def _is_named(hint: Any) -> bool:
    return hasattr(hint, "_fields")


@cache
def _fields(kind: type) -> list[tuple[Any, bool]]:
    """For each field, the named tuple that it holds, if any, and whether it holds several."""
    return [
        (next(filter(_is_named, (hint, *get_args(hint))), None), get_origin(hint) is tuple)
        for hint in get_type_hints(kind).values()
    ]


def _build(kind: Any, stack: list[Any]) -> Any:
    values: list[Any] = []
    for inner, several in _fields(kind):
        if several:
            items = []
            while stack:
                items.append(_build(inner, stack))
            values.append(tuple(items))
        elif inner and stack and stack[-1] is not None:
            values.append(_build(inner, stack))
        else:
            values.append(stack.pop() if stack else None)
    return kind(*values)


def _refill(template: Any, leaves: Iterator[Any]) -> Any:
    values = []
    for field in template:
        value = _refill(field, leaves) if isinstance(field, tuple) else next(leaves)
        values.append(None if field is None else value)
    return type(template)(*values) if _is_named(template) else tuple(values)
