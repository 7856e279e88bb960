"""The configurations worth timing for a GEMM, and compiling them side by side."""

import multiprocessing
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor

from tp_triton.kernels import offline
from tp_triton.kernels.config import Card, Config, Problem
from tp_triton.kernels.tilings import worth_timing
from tp_triton.schedule import tables
from tp_triton.tuning import processes
from tp_triton.tuning.trial import Trial


def candidates(problem: Problem, card: Card, sms: int) -> list[Config]:
    """The card's tilings, with the untuned default first, and what has won under another Triton or on other SMs."""
    earlier = [point.config for point in tables.loaded().starting_points(card, problem, sms)]
    return list(dict.fromkeys(worth_timing(problem, card, sms) + earlier))


def compile_all(trials: list[Trial], card: Card) -> Iterator[str | None]:
    """Fills Triton's disk cache from trials on meta tensors. Yields for each, in order, why it failed, or None."""
    others = set(multiprocessing.active_children())
    with ProcessPoolExecutor(processes.cores(), processes.context(), processes.become_child) as pool:
        try:
            for job in [pool.submit(_compile, trial, card) for trial in trials]:
                yield job.result()
        except BaseException:  # or Ctrl-C would wait for the kernels that are under way
            for worker in set(multiprocessing.active_children()) - others:
                worker.kill()
            raise


def _compile(trial: Trial, card: Card) -> str | None:
    try:
        with offline.compiling_for(card):
            trial()
    except Exception as error:  # Triton's failures share no narrower base
        return f"{type(error).__name__}: {error}"
    return None
