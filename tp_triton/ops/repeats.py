"""An op's call as a `replay`, kept on its group's link."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import Tensor

from tp_triton.comm.agreement import debugging
from tp_triton.comm.groups import link_named
from tp_triton.compute import replay


def run(name: Hashable, fields: Sequence[Any], tensors: list[Any], call: Callable[[], list[Tensor]]) -> list[Tensor]:
    """`call()`, from inside the op. `fields` are its settings, the group's key first."""
    if not replay.launches_kernels(tensors[0]) or (fields[0] and debugging()):
        return call()
    link = link_named(fields[0])
    what = name, link.serial, *[tuple(field) if type(field) is list else field for field in fields]
    return replay.run(link.replays, what, tensors, call)
