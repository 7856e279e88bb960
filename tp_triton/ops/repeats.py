"""An op's call as a `replay`, kept on its group's link. `fields` are the op's settings, the group's key first."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from tp_triton import private
from tp_triton.comm.agreement import debugging
from tp_triton.comm.groups import link_named, report_failure
from tp_triton.compute import replay


def _what(name: Hashable, fields: Sequence[Any], serial: bool) -> Hashable:
    return name, serial, *[tuple(field) if type(field) is list else field for field in fields]


def run(name: Hashable, fields: Sequence[Any], tensors: list[Any], call: Callable[[], list[Tensor]]) -> list[Tensor]:
    """`call()`, from inside the op."""
    if fields[0] and debugging():
        return call()
    link = link_named(fields[0])
    return replay.run(link.replays, _what(name, fields, link.serial), tensors, call)


def attempt(name: Hashable, fields: Sequence[Any], tensors: list[Any]) -> list[Tensor] | None:
    """In place of an op that needs no gradient: its results if it has a replay, which saves the dispatcher's time."""
    if torch.compiler.is_compiling() or private.profiling() or (fields[0] and debugging()):
        return None
    link = link_named(fields[0])
    found = replay.find(link.replays, _what(name, fields, link.serial), tensors)
    try:
        return found and found(tensors)
    except BaseException as error:
        report_failure(fields[0], error)
        raise
