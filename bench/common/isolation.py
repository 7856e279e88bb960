"""Runs cases and commands in other processes, so that a crash, a hang or a lost CUDA context costs only its case."""

import gc
import os
import signal
import subprocess
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO, Any, NamedTuple

from bench.common.results import ROOT, Row
from tp_triton.tuning import processes

Job = Callable[[], Iterator[Row]]


class Ended(NamedTuple):
    fault: str | None = None
    timed_out: bool = False


def _work(pipe: Connection, environment: Mapping[str, str], log: Path | None) -> None:
    processes.become_child()
    os.environ.update(environment)  # the fork server's may be older
    if log:
        with log.open("a") as file:
            for stream in (1, 2):
                os.dup2(file.fileno(), stream)
    try:
        for job in iter(pipe.recv, None):
            for row in job():
                pipe.send(row)
            pipe.send(Ended())
            gc.collect()  # a job's closures may hold gigabytes in cycles
    except Exception as error:
        pipe.send(Ended(f"{type(error).__name__}: {error}\n{traceback.format_exc()}"))


class Worker:
    """A process that jobs share until one fails: after a CUDA error or a broken capture it cannot be trusted."""

    def __init__(self, log: Path | None = None) -> None:
        """`log` gets what the jobs print."""
        self._log = log
        self._process: Any = None

    def run(self, job: Job, seconds: float, report: Callable[[Row], None]) -> Ended:
        """Reports each row as it comes. Starting the process counts towards `seconds`."""
        deadline = time.monotonic() + seconds
        if not self._process:
            context = processes.context()
            self._pipe, theirs = context.Pipe()
            process = context.Process(target=_work, args=(theirs, dict(os.environ), self._log))
            process.start()
            self._process = process
            theirs.close()
        ended = Ended(f"stopped after {seconds:.0f} s", timed_out=True)
        try:
            self._pipe.send(job)
            while (left := deadline - time.monotonic()) > 0 and self._pipe.poll(left):
                if isinstance(news := self._pipe.recv(), Ended):
                    ended = news
                    break
                report(news)
        except (EOFError, ConnectionError):
            self._process.join()
            ended = Ended(f"the process died with status {self._process.exitcode}")
        finally:
            if ended.fault:
                self._kill()
        return ended

    def close(self) -> None:
        if self._process:
            with suppress(ConnectionError):
                self._pipe.send(None)
            self._process.join(1)  # one that is killed leaves its semaphores behind, and Python warns of them
            self._kill()

    def _kill(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()
        self._process = None


def run_command(command: Sequence[Any], environment: Mapping[str, str], seconds: float, log: IO[str]) -> Ended:
    """Returns within `seconds`. Whatever the command started ends with it."""
    try:
        process = subprocess.Popen(
            [str(word) for word in command], cwd=ROOT, env=os.environ | dict(environment),
            stdin=subprocess.DEVNULL, stdout=log, stderr=log, process_group=0,
        )  # fmt: skip
    except OSError as error:
        return Ended(f"cannot be started: {error}")
    grace = min(5, seconds / 10)
    try:
        status = process.wait(seconds - grace)
        return Ended(f"exit status {status}" if status else None)
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGINT)  # pytest then prints the failures so far
        with suppress(subprocess.TimeoutExpired):
            process.wait(grace)
        return Ended(f"stopped after {seconds:.0f} s", timed_out=True)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
