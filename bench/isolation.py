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
from typing import IO, Any, NamedTuple

from bench.results import ROOT, Row
from tp_triton.tuning import processes

OUT_OF_TIME = "not reached: the phase ran out of time"


class Ended(NamedTuple):
    fault: str | None


def _work(pipe: Connection, jobs: Sequence[Callable[[], Iterator[Row]]]) -> None:
    processes.become_child()
    for job in jobs:
        try:
            for row in job():
                pipe.send(row)
        except Exception as error:  # after a CUDA error or a broken capture, this process cannot be trusted
            pipe.send(Ended(f"{type(error).__name__}: {error}\n{traceback.format_exc()}"))
            return
        pipe.send(Ended(None))
        gc.collect()  # a job's closures may hold gigabytes in cycles


def run_jobs(
    jobs: Sequence[Callable[[], Iterator[Row]]], deadline: float, patience: float
) -> Iterator[tuple[int, Row | Ended]]:
    """Each job's rows and then its end, by the job's place. The jobs share a worker until one of them fails."""
    place = 0
    while place < len(jobs) and time.monotonic() < deadline:
        context = processes.context()
        ours, theirs = context.Pipe()
        worker = context.Process(target=_work, args=(theirs, jobs[place:]))
        worker.start()
        theirs.close()
        try:
            fault = None
            while place < len(jobs) and not fault:
                seconds = max(0, min(patience, deadline - time.monotonic()))
                try:
                    news = ours.recv() if ours.poll(seconds) else Ended(f"stopped after {seconds:.0f} s of silence")
                except EOFError:
                    worker.join()
                    news = Ended(f"the process died with status {worker.exitcode}")
                yield place, news
                if isinstance(news, Ended):
                    place, fault = place + 1, news.fault
        finally:
            worker.kill()
            worker.join()
    for left in range(place, len(jobs)):
        yield left, Ended(OUT_OF_TIME)


def run_command(command: Sequence[Any], environment: Mapping[str, str], seconds: float, log: IO[str]) -> int | str:
    """Its exit status, or why it has none. Whatever it started ends with it."""
    try:
        process = subprocess.Popen(
            [str(word) for word in command], cwd=ROOT, env=os.environ | dict(environment),
            stdin=subprocess.DEVNULL, stdout=log, stderr=log, process_group=0,
        )  # fmt: skip
    except OSError as error:
        return f"cannot be started: {error}"
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGINT)  # pytest then prints the failures so far
        with suppress(subprocess.TimeoutExpired):
            process.wait(10)
        return f"stopped after {seconds:.0f} s"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
