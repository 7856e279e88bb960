"""A message from a group's first rank to the others, from host to host.

No device is waited for, and the first rank seldom waits at all. The others wait until its host has come as far as
theirs, which their next collective would need anyway.
"""

import uuid
from typing import Any
from weakref import WeakKeyDictionary

import torch.distributed as dist

from tp_triton.comm import agreement
from tp_triton.comm.health import Health
from tp_triton.comm.link import Link

# Deleting a message would double its cost, so they take turns in a ring of keys. The ranks meet before each lap.
_RING = 128
_laps: WeakKeyDictionary[Health, list[tuple[str, bytes]]] = WeakKeyDictionary()  # the keys left, with their stamps


def announce(link: Link, message: bytes, what: str) -> bytes:
    """The first rank's `message`. One of the group's steps, for a link to real peers."""
    assert link.group is not None and link.health is not None
    if not (lap := _laps.get(link.health)):
        stamp = link.exchange(what, uuid.uuid4().hex)[0].encode()
        lap = _laps[link.health] = [(f"tp_triton/announcement/{turn}", stamp) for turn in range(_RING)]
    link.health.step()
    key, stamp = lap.pop()
    store: Any = link.group.get_group_store()
    if link.rank == 0:
        store.set(key, stamp + message)
        return message

    def arrived() -> bool:
        nonlocal message
        message = store.compare_set(key, "-", "-")  # a read that takes one round trip, and does not block
        return message.startswith(stamp)

    patience = store.timeout.total_seconds()
    if not agreement.wait_until(arrived, patience, link.health.watch):
        raise RuntimeError(f"rank {dist.get_global_rank(link.group, 0)} did not reach {what} within {patience:g} s")
    return message.removeprefix(stamp)
