"""Finding out whether all of a group's ranks have come to a call that a dense script may make on one rank alone.

A collective would hang there, or be paired with another one. A meeting goes through the store, and one that some
ranks never come to leaves the group as it was.
"""

import json
import time
from typing import Any
from weakref import WeakKeyDictionary

import torch.distributed as dist

from tp_triton.comm.agreement import has_peers, wait_until

PATIENCE_SECONDS = 30.0
_HELD, _MISSED = b"held", b"missed"
_missed: WeakKeyDictionary[dist.ProcessGroup, set[str]] = WeakKeyDictionary()  # purposes whose last meeting failed


def meet(group: dist.ProcessGroup, purpose: str, note: str = "", seconds: float | None = None) -> list[str] | None:
    """Every rank's `note`, by group rank, or None if some did not come in time. All that come get the same answer."""
    if not has_peers(group) or group.size() == 1:
        return [note]
    store: Any = dist.PrefixStore(f"tp_triton/meeting/{purpose}", group.get_group_store())
    missed = _missed.setdefault(group, set())
    if seconds is None:  # a loop that catches the error would otherwise wait in full for each parameter
        seconds = PATIENCE_SECONDS / 10 if purpose in missed else PATIENCE_SECONDS
    deadline = time.monotonic() + seconds
    # A turn that others gave up before the deadline was one of their earlier calls, which this rank never made.
    while (notes := _take_turn(store, group, note, deadline)) is None:
        if time.monotonic() >= deadline:
            missed.add(purpose)
            return None
    missed.discard(purpose)
    return notes


def _take_turn(store: Any, group: dist.ProcessGroup, note: str, deadline: float) -> list[str] | None:
    turn = store.add(f"turn/{group.rank()}", 1)
    keys, outcome = [f"{turn}/{peer}" for peer in range(group.size())], f"{turn}/outcome"
    store.set(keys[group.rank()], json.dumps(note))
    wait_until(lambda: store.check(keys) or store.check([outcome]), deadline - time.monotonic())
    if store.compare_set(outcome, "", _HELD if store.check(keys) else _MISSED) != _HELD:  # the first to ask decides
        return None
    store.delete_key(f"{turn - 1}/{group.rank()}")  # everyone has left that turn
    if group.rank() == 0:
        store.delete_key(f"{turn - 1}/outcome")
    return [json.loads(value) for value in store.multi_get(keys)]
