"""What the ranks of a group settle or compare on the host. It goes through their store, not through a collective,
which would itself hang or misread when the ranks disagree.
"""

import json
import os
import textwrap
import threading
import time
import uuid
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from tp_triton import private

WATCH_SECONDS = 0.5  # how often a waiting rank looks for another's failure


@private.constant_when_compiled
def debugging() -> bool:
    return os.environ.get("TP_TRITON_DEBUG", "0") not in ("", "0")


def has_peers(group: dist.ProcessGroup) -> bool:
    """False for PyTorch's stand-in group."""
    return dist.get_backend(group) != "fake"


def wait_until(done: Callable[[], bool], seconds: float, watch: Callable[[], None] | None = None) -> bool:
    """Returns whether it came in time. Unlike a store's own wait, this lets `watch` raise meanwhile."""
    start = time.monotonic()
    while not done():
        if (waited := time.monotonic() - start) > seconds:
            return False
        if watch and waited > WATCH_SECONDS:
            watch()
        time.sleep(min(waited / 8, 0.05))
    return True


def exchange(group: dist.ProcessGroup, value: Any, what: str, watch: Callable[[], None] | None = None) -> list[Any]:
    """Every rank's `value`, by group rank. Values must survive JSON."""
    if not has_peers(group):
        return [value] * group.size()
    store: Any = group.get_group_store()
    rank = group.rank()
    turn = store.add(f"tp_triton/turn/{rank}", 1)
    keys = [f"tp_triton/{turn}/{peer}" for peer in range(group.size())]
    store.set(keys[rank], json.dumps([what, value]))
    patience = float(os.environ.get("TP_TRITON_DEBUG_TIMEOUT", 60)) if debugging() else store.timeout.total_seconds()
    if not wait_until(lambda: store.check(keys), patience, watch):
        absent = [dist.get_global_rank(group, peer) for peer, key in enumerate(keys) if not store.check([key])]
        raise RuntimeError(f"ranks {absent} did not reach {what} within {patience:g} s")
    places, values = zip(*(json.loads(store.get(key)) for key in keys))
    store.delete_key(f"tp_triton/{turn - 1}/{rank}")  # everyone has read it, or they would not be at this turn
    require_alike(group, "which call comes next", places)
    return list(values)


def describe(error: BaseException) -> str:
    """On one short line, for another rank to report."""
    return textwrap.shorten(f"{type(error).__name__}: {error}", 300)


def first_fault(group: dist.ProcessGroup, fault: str | None, what: str) -> str | None:
    """The lowest rank's `fault`, with that rank's number."""
    faults = enumerate(exchange(group, fault, what))
    return next((f"rank {dist.get_global_rank(group, rank)}: {theirs}" for rank, theirs in faults if theirs), None)


def attempt(group: dist.ProcessGroup, what: str, work: Callable[[], None], seconds: float) -> str | None:
    """Runs `work` on every rank, and returns the first failure on all of them.

    It may wait for a missing rank for ever, so it runs on a thread that can be left behind.
    """
    store: Any = group.get_group_store()
    failed = f"tp_triton/attempt/{exchange(group, uuid.uuid4().hex, what)[0]}"
    outcome: list[str | None] = []

    def run() -> None:
        try:
            work()
            outcome.append(None)
        except Exception as error:
            outcome.append(describe(error))
            store.set(failed, "")

    threading.Thread(target=run, daemon=True).start()
    ended = wait_until(lambda: bool(outcome) or store.check([failed]), seconds)
    return first_fault(group, outcome[0] if outcome else None if ended else f"no connection within {seconds:g} s", what)


def require_alike(group: dist.ProcessGroup, what: str, values: Any, remedy: str = "") -> None:
    holders: dict[Any, list[int]] = {}
    for peer, value in enumerate(values):
        holders.setdefault(value, []).append(dist.get_global_rank(group, peer))
    if len(holders) > 1:
        sides = "; ".join(f"rank {', '.join(map(str, ranks))}: {value}" for value, ranks in holders.items())
        message = f"the ranks disagree on {what} ({sides}), and it must be the same on all of them"
        raise ValueError(f"{message}. {remedy}" if remedy else message)
