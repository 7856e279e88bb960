"""An op's first call of a kind is rehearsed, and its later ones are a `replay`, kept on the group's link."""

import threading
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from tp_triton import trace
from tp_triton.comm.agreement import debugging
from tp_triton.comm.groups import link_named, substitute
from tp_triton.comm.link import Link, SilentLink
from tp_triton.compute import replay
from tp_triton.kernels.device import capturing

Body = Callable[..., list[Tensor]]  # takes the op's settings


def run(
    name: Hashable,
    fields: Sequence[Any],
    tensors: list[Any],
    body: Body,
    repeatable: bool = True,
    rehearsed: bool = False,
) -> list[Tensor]:
    """`body(*fields)`, from inside the op. `fields` are its settings, the group's key first."""
    if not (repeatable or rehearsed) or not replay.launches_kernels(tensors[0]):
        return body(*fields)
    link = link_named(fields[0])
    what = name, link.serial, *[tuple(field) if type(field) is list else field for field in fields]
    first = partial(_rehearse, link, fields, body) if rehearsed and link.ranks > 1 else None
    repeatable = repeatable and not (fields[0] and debugging())
    return replay.run(link.replays, what, tensors, partial(body, *fields), first, repeatable)


def _rehearse(link: Link, fields: Sequence[Any], body: Body) -> None:
    """Goes through the op with nothing sent and no kernel launched, so that its new kernels are measured now.

    In the real call they would be timed during a transfer, while the other ranks' cards spin in that transfer.
    """
    if capturing():
        return
    silent, key = SilentLink(link.rank, link.ranks, link.profile), f"rehearsal {threading.get_ident()} of {fields[0]}"
    silent.serial = link.serial
    with substitute(key, silent), trace.rehearsal():
        body(key, *fields[1:])
