"""What the ranks of a group settle or compare on the host. It goes through their store, not through a collective,
which would itself hang or misread when the ranks disagree.
"""

import json
import os
import textwrap
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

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
    require_alike(group, "which call comes next", places, "Every rank needs the same calls, hooks and settings.")
    return list(values)


def exchange_over(groups: Sequence[dist.ProcessGroup], value: Any, what: str) -> list[Any]:
    """The `value` of every rank of a mesh whose axes are those groups."""
    found = [value]
    for group in groups:
        if group.size() > 1:
            found = [each for theirs in exchange(group, found, what) for each in theirs]
    return found


def describe(error: BaseException) -> str:
    """On one short line, for another rank to report."""
    return textwrap.shorten(f"{type(error).__name__}: {error}", 300)


def first_failure(groups: Sequence[dist.ProcessGroup], own: Any, what: str) -> tuple[int, Any] | None:
    """The lowest rank whose `own` failure is not None, and that failure. `groups` are the axes of a mesh."""
    everyone = exchange_over(groups, [dist.get_rank() if groups else 0, own], what)
    return next(((rank, failure) for rank, failure in everyone if failure is not None), None)


def first_fault(group: dist.ProcessGroup, fault: str | None, what: str) -> str | None:
    """`first_failure`, as a sentence."""
    found = first_failure([group], fault or None, what)
    return None if found is None else f"rank {found[0]}: {found[1]}"


@contextmanager
def failing_together(mesh: DeviceMesh | None, what: str, kind: type[Exception] | None = None) -> Iterator[None]:
    """For work on files. If the body raises on any rank of the mesh, the others raise OSError.

    A collective, so the body may have none. The rank that failed raises its own error, as a `kind` if that is given.
    """
    groups = [] if mesh is None else mesh.get_all_groups()
    try:
        yield
    except Exception as error:  # whatever it is, the other ranks are waiting to hear
        first_failure(groups, cause := f"{type(error).__name__}: {error}", "the work on files")
        if kind:
            raise kind(f"cannot {what}: {cause}") from error
        raise
    if found := first_failure(groups, None, "the work on files"):
        raise OSError(f"cannot {what}: on rank {found[0]}, {found[1]}")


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
