"""Whether a group's ranks are still in step after one of them has raised.

A rank that leaves a layer early has skipped collectives, and its next one would be summed with an unrelated one of its
peers'. So each rank counts the collectives that it starts, and one that raises leaves its count in the store. If all
of them raise at the same count, as when a batch is too large for any, they go on. Otherwise the group is broken.
"""

import json
import time
import uuid
from contextlib import suppress

import torch.distributed as dist

from tp_triton.comm.agreement import WATCH_SECONDS, describe, exchange, wait_until

PATIENCE_SECONDS = 60.0  # for the other ranks to raise as well


class Health:
    def __init__(self, group: dist.ProcessGroup) -> None:
        """A collective."""
        # A store can outlive a group, and a later group can have the same name.
        token = exchange(group, uuid.uuid4().hex, "the group's first layer")[0]
        self._store = dist.PrefixStore(f"tp_triton/failures/{token}", group.get_group_store())
        self._name, self._rank, self._members = group.group_name, group.rank(), dist.get_process_group_ranks(group)
        self._steps = self._round = 0
        self._next_watch = 0.0
        self._cause: str | None = None  # of this rank's own failure, until it is known whether the others shared it
        self.broken: str | None = None

    def step(self) -> None:
        """Call before each collective. Raises if the ranks are out of step."""
        if self._cause is not None and not self.broken:
            self._settle(self._cause)
        if self.broken:
            raise RuntimeError(self.broken)
        self._steps += 1
        if time.monotonic() > self._next_watch:
            self.watch()

    def watch(self) -> None:
        """Raises if this rank has started a collective that a failed one will never join."""
        self._next_watch = time.monotonic() + WATCH_SECONDS
        if self._store.check([f"{self._round}/any"]):
            notes = self._notes()
            if any(steps < self._steps for steps, _ in notes.values()):
                self.failed(None)
                self._blame_first(notes)

    def failed(self, error: BaseException | None) -> None:
        """This rank is leaving a layer early: with an error of its own, or with None because of another rank's."""
        if self._cause is None:
            self._cause = "" if error is None else describe(error)
            with suppress(dist.DistError):  # the store's host has gone, and `error` says more than that would
                self._store.set(f"{self._round}/{self._rank}", json.dumps([self._steps, self._cause]))
                self._store.set(f"{self._round}/any", "")

    def _keys(self) -> list[str]:
        return [f"{self._round}/{rank}" for rank in range(len(self._members))]

    def _notes(self) -> dict[int, tuple[int, str]]:
        keys = enumerate(self._keys())
        return {rank: json.loads(self._store.get(key)) for rank, key in keys if self._store.check([key])}

    def _settle(self, cause: str) -> None:
        def differ() -> None:
            notes = self._notes()
            if any(steps != self._steps for steps, _ in notes.values()):
                self._blame_first(notes)

        if not wait_until(lambda: self._store.check(self._keys()), PATIENCE_SECONDS, differ):
            self._break(self._rank, cause)
        differ()
        self._cause, self._round = None, self._round + 1

    def _blame_first(self, notes: dict[int, tuple[int, str]]) -> None:
        """The rank with the lowest count is the cause. The others may have stopped only because of it."""
        first = min(notes, key=lambda rank: notes[rank][0])
        self._break(first, notes[first][1])

    def _break(self, rank: int, cause: str) -> None:
        self.broken = (
            f"process group {self._name!r} of ranks {self._members} is out of step: rank {self._members[rank]} left a "
            f"layer early ({cause}) while others went on, so their sums would be wrong. Restart from a checkpoint."
        )
        raise RuntimeError(self.broken)
