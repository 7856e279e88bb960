"""What a function's code names and what its closure holds, read without running it."""

from collections.abc import Iterator
from contextlib import suppress
from types import CodeType
from typing import Any


def nested(code: CodeType) -> Iterator[CodeType]:
    """The code, and that of the functions and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


def names_in(code: CodeType) -> list[str]:
    """Of globals and attributes, at any depth."""
    return [name for each in nested(code) for name in each.co_names]


def closure_of(function: Any) -> list[Any]:
    held = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # an empty one
            held.append(cell.cell_contents)
    return held
