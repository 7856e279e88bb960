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
FIRST_RANKS_PATIENCE_SECONDS = 45.0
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


def await_others(group: Any, what: str) -> None:
    """Before a collective that a dense script may leave to its main process, where it would wait for ever.

    Only the group's first rank counts the time, since it is also the one that others are often kept waiting by.
    """
    if not has_peers(group):
        return
    store = dist.PrefixStore("tp_triton/saves", group.get_group_store())
    if group.rank():
        store.add(str(group.rank()), 1)
        return
    done = store.add("0", 0)

    def absent() -> list[int]:
        peers = [peer for peer in range(1, group.size()) if store.add(str(peer), 0) <= done]
        return [dist.get_global_rank(group, peer) for peer in peers]

    if not wait_until(lambda: not absent(), FIRST_RANKS_PATIENCE_SECONDS):
        raise RuntimeError(
            f"ranks {absent()} did not call {what} within {FIRST_RANKS_PATIENCE_SECONDS:g} s of the first. Each "
            "holds a part of the weights, so call it on every rank, not under `if rank == 0`. Only the first writes."
        )
    store.add("0", 1)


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
