"""Whether a group's ranks are still in step after one of them has raised.

A rank that leaves a layer early has skipped collectives, and its next one would be summed with an unrelated one of its
peers'. So each rank counts the collectives that it starts, and one that raises leaves its count in the store. If all
of them raise at the same count, as when a batch is too large for any, they go on. Otherwise the group is broken.

A meeting on the host counts as a collective. A rank that is kept waiting at one leaves its count too, so that a peer
which has started something else in its place can tell. So does a rank that ends.
"""

import atexit
import json
import threading
import time
import uuid
from contextlib import suppress
from operator import gt
from typing import Any

import torch.distributed as dist

from tp_triton import private
from tp_triton.comm.agreement import WATCH_SECONDS, describe, exchange, wait_until

PATIENCE_SECONDS = 60.0  # for the other ranks to raise as well
STUCK_SECONDS = 30.0  # in a collective of the program's own, which could otherwise be asynchronous


class Health:
    def __init__(self, group: dist.ProcessGroup) -> None:
        """A collective."""
        # A store can outlive a group, and a later group can have the same name.
        token = exchange(group, uuid.uuid4().hex, "the group's first layer")[0]
        self._store = dist.PrefixStore(f"tp_triton/failures/{token}", group.get_group_store())
        self._name, self._rank, self._members = group.group_name, group.rank(), dist.get_process_group_ranks(group)
        self._steps = self._meetings = self._announced = self._round = 0
        self._groups = [group, dist.group.WORLD or group]  # on which a program has its barriers
        self._stuck: tuple[Any, float] = (None, 0.0)
        self._closed = threading.Event()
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

    def meet(self) -> int:
        """Call before each meeting, in place of `step`. Returns the count, which must be the same on every rank."""
        self._meetings += 1
        self.step()
        return self._steps

    def wait(self, what: str, remedy: str) -> None:
        """Call again and again while the others keep this rank waiting at a meeting."""
        if self._announced != self._meetings:
            self._announced = self._meetings
            note = [self._steps, self._meetings, self._counts(), self._members[self._rank], what, remedy]
            self._store.set("waiting", json.dumps(note))
        if self._store.check(["ended"]):
            meetings, rank = json.loads(self._store.get("ended"))
            if meetings < self._meetings:
                self.part_ways(f"rank {self._members[self._rank]} came to {what}, but rank {rank} has ended. {remedy}")
        self.watch()

    def answer_in_background(self) -> None:
        """This rank's host may be waiting for a collective that the waiting rank will never start."""

        def answer() -> None:
            with suppress(dist.DistError):  # the store's host has gone
                while not self._closed.wait(2 * WATCH_SECONDS):
                    self._answer()

        thread = threading.Thread(target=answer, daemon=True)
        thread.start()
        atexit.register(thread.join)  # a thread that is inside the store as Python exits aborts the process
        atexit.register(self.close)

    def close(self) -> None:
        if not self._closed.is_set():
            self._closed.set()
            with suppress(dist.DistError):  # the store's host has gone
                self._store.set("ended", json.dumps([self._meetings, self._members[self._rank]]))

    def _counts(self) -> list[int]:
        return [count for group in self._groups for count in private.collectives_started(group)]

    def _is_stuck(self, counts: list[int]) -> bool:
        """Whether this rank has long been in a collective that the waiting one, with those `counts`, has not begun."""
        own = self._counts()
        if self._stuck[0] != (own, counts):
            self._stuck = (own, counts), time.monotonic()
        return any(map(gt, own, counts)) and time.monotonic() - self._stuck[1] > STUCK_SECONDS

    def _answer(self) -> None:
        if self._store.check(["waiting"]):
            steps, meetings, counts, rank, what, remedy = json.loads(self._store.get("waiting"))
            if self._meetings < meetings and (self._steps >= steps or self._is_stuck(counts)):
                passed = f"rank {rank} came to {what}, but rank {self._members[self._rank]} did not. {remedy}"
                self._store.set("passed", passed.strip())

    def break_group(self, cause: str) -> None:
        """Raises here, and on the other ranks at their next collective."""
        self._store.set("passed", cause := f"on rank {self._members[self._rank]}, {cause}")
        self.part_ways(cause)

    def part_ways(self, cause: str) -> None:
        self.broken = f"process group {self._name!r} of ranks {self._members} is out of step: {cause.strip()}"
        raise RuntimeError(self.broken)

    def watch(self) -> None:
        """Raises if this rank has started a collective, or come to a meeting, that another one will never join."""
        self._next_watch = time.monotonic() + WATCH_SECONDS
        self._answer()
        if self._store.check(["passed"]):
            self.part_ways(self._store.get("passed").decode())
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
        self.part_ways(
            f"rank {self._members[rank]} left a layer early ({cause}) while others went on, so their sums would be "
            "wrong. Restart from a checkpoint."
        )
