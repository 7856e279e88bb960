"""Refuses a trainer whose own code sums or gathers over all the ranks by `torch.distributed`, not accelerate."""

import dis
import inspect
from collections.abc import Iterator
from itertools import pairwise
from types import CodeType
from typing import Any

from tp_triton.models.bytecode import names_in, nested

_GATHERS = {"all_gather", "all_gather_into_tensor", "all_gather_single", "all_gather_object"}
_NOT_SUMS = {"AVG", "MAX", "MIN"}
_LIBRARIES = {"torch", "transformers", "accelerate", "peft", "tp_triton"}


def check(kind: type, ranks: int) -> None:
    """Reads the trainer's methods, and the functions that they name."""
    seen: set[Any] = set()
    for base in kind.__mro__:
        for name, method in vars(base).items():
            for function in _reached(getattr(method, "__func__", method), seen):
                if any(map(_counts_each_rank, nested(function.__code__))):
                    where = "" if function.__name__ == name else f" in {function.__name__}"
                    raise ValueError(
                        f"{base.__name__}.{name} sums or gathers over all the ranks{where}, so it would count a batch "
                        f"once for each of the {ranks} that share it: call self.accelerator.reduce or gather, or pass "
                        "group="
                    )


def _reached(function: Any, seen: set[Any]) -> Iterator[Any]:
    function = inspect.unwrap(function) if inspect.isfunction(function) else None
    if not inspect.isfunction(function) or function in seen or _is_library(function.__module__):
        return
    seen.add(function)
    yield function
    names = sorted(set(names_in(function.__code__)))
    for value in map(function.__globals__.get, names):
        for named in map(vars(value).get, names) if inspect.ismodule(value) else [value]:
            yield from _reached(named, seen)


def _is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


def _counts_each_rank(code: CodeType) -> bool:
    names = set(code.co_names)
    if any(isinstance(keywords, tuple) and "group" in keywords for keywords in code.co_consts):
        return False
    return bool(names & _GATHERS) or ("all_reduce" in names and not (names & _NOT_SUMS or _scales_by_ranks(code)))


def _scales_by_ranks(code: CodeType) -> bool:
    """Whether `get_world_size()` is an operand, as in a mean. A mean over the ranks is that over the groups."""
    steps = [step for step in dis.get_instructions(code) if "CALL" not in step.opname and step.opname != "PUSH_NULL"]
    return any(
        step.argval == "get_world_size" and following.opname.startswith(("BINARY_", "INPLACE_"))
        for step, following in pairwise(steps)
    )
