"""Child processes that start fast, leave Ctrl-C and standard output to their parent, and never outlive it."""

import multiprocessing
import multiprocessing.forkserver
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.context import ForkServerContext
from typing import Any


def context() -> ForkServerContext:
    """Forks from a server that has imported torch once, and that has no CUDA context even if this process has."""
    forking = multiprocessing.get_context("forkserver")
    forking.set_forkserver_preload([__name__])
    with handling(signal.SIG_IGN, signal.SIGINT):  # the server inherits this, and so do its children
        multiprocessing.forkserver.ensure_running()
    return forking


def stop_server() -> None:
    """For a process on its way out. The server ends by itself, but not before it has finished importing."""
    if pid := multiprocessing.forkserver._forkserver._forkserver_pid:  # type: ignore[attr-defined]
        os.kill(pid, signal.SIGKILL)


def become_child() -> None:
    """A child's first call."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    exit_after(parent.join)
    os.dup2(2, 1)


def exit_after(waiting: Callable[[], object]) -> None:
    """Ends this process once `waiting` returns, whatever its main thread is blocked in."""

    def watch() -> None:
        waiting()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


@contextmanager
def handling(handler: Any, *signals: signal.Signals) -> Iterator[None]:
    before = [signal.signal(number, handler) for number in signals]
    try:
        yield
    finally:
        for number, old in zip(signals, before):
            signal.signal(number, old)


@contextmanager
def environment(values: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


def how_it_ended(exit_code: int) -> str:
    return f"was killed by {signal.Signals(-exit_code).name}" if exit_code < 0 else f"exited with status {exit_code}"


def cores() -> int:
    return len(os.sched_getaffinity(0))
