"""The configurations worth timing for a GEMM, and compiling them side by side."""

import multiprocessing
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

from tp_triton.kernels import offline
from tp_triton.kernels.config import SMALL_BATCH, Card, Config, Problem, defaults
from tp_triton.tuning import processes
from tp_triton.tuning.trial import Trial

# Columns are the accumulators', so a gated kernel gets half of them.
_TMA = (
    Config(128, 256, 64, 8, 4, subtiles=4, tma=True),
    Config(128, 256, 64, 8, 3, subtiles=2, tma=True),
    Config(128, 256, 64, 8, 3, subtiles=4, tma=True),
    Config(256, 128, 64, 8, 4, subtiles=4, tma=True),
    Config(128, 128, 64, 4, 3, subtiles=4, blocks_per_sm=2, tma=True),  # one's epilogue hides behind the other's loop
    Config(128, 128, 64, 4, 5, subtiles=2, tma=True),
    Config(128, 128, 64, 8, 4, subtiles=2, tma=True),
    Config(128, 128, 128, 8, 3, subtiles=2, tma=True),
    Config(128, 64, 64, 4, 4, subtiles=2, blocks_per_sm=2, tma=True),
    Config(64, 128, 64, 4, 3, subtiles=2, blocks_per_sm=2, tma=True),
)
_POINTER = (
    Config(128, 256, 64, 8, 3, subtiles=4),
    Config(128, 256, 32, 8, 3, subtiles=4),
    Config(256, 128, 32, 8, 3, subtiles=4),
    Config(128, 128, 64, 8, 3, subtiles=2),
    Config(128, 128, 32, 4, 3, subtiles=2, blocks_per_sm=2),
    Config(128, 64, 32, 4, 4, subtiles=2, blocks_per_sm=2),
    Config(64, 128, 32, 4, 4, subtiles=2, blocks_per_sm=2),
)
_NARROW = (  # fp32, and loads that cannot vectorise
    Config(128, 128, 32, 8, 3, subtiles=2),
    Config(128, 64, 32, 4, 3, subtiles=2),
    Config(64, 128, 32, 4, 3, subtiles=2),
    Config(64, 64, 16, 4, 3, blocks_per_sm=4),
)
# Columns, depth and stages. Reading the weight is the work, so they differ in the bytes in flight.
_SMALL = ((32, 128, 4), (32, 256, 3), (64, 64, 4), (64, 128, 4), (64, 256, 4), (128, 64, 4))


def candidates(problem: Problem, card: Card, sms: int) -> list[Config]:
    """Those within the card's limits, as far as can be told before compiling. The untuned defaults come first."""
    fast = problem.aligned and problem.itemsize == 2
    if problem.m <= SMALL_BATCH:
        rows = max(16, 1 << (problem.m - 1).bit_length())
        tilings = [Config(rows, n, k if fast else k // 4, 4, s, blocks_per_sm=4) for n, k, s in _SMALL]
        tilings += [replace(config, tma=True) for config in tilings[3:] if fast]
    else:
        tilings = list(_NARROW if not fast else _TMA if card.capability >= 90 else _POINTER)
    tilings = [replace(config, block_n=config.block_n // problem.ways) for config in tilings]
    found = defaults(problem, card, sms)
    found = found[:-1] or found  # the last resort is not worth its time beside another
    for tiling in tilings:
        roomier = (replace(tiling, blocks_per_sm=blocks) for blocks in range(tiling.blocks_per_sm, 0, -1))
        if fitting := next((config for config in roomier if config.fits(problem, card)), None):
            found += _variants(fitting, problem, sms)
    return list(dict.fromkeys(found))


def _variants(config: Config, problem: Problem, sms: int) -> Iterator[Config]:
    yield config
    slots, tiles = sms * config.blocks_per_sm, config.tiles(problem)
    most = min(slots // tiles, problem.k // (2 * config.block_k), 32)
    for split_k in sorted({most, most // 2}):  # a split over K fills the SMs that would idle
        if split_k > 1:
            yield replace(config, split_k=split_k)
    if tiles > 2 * slots and config.block_m * config.block_n * problem.ways == 128 * 256 and config.stages == 4:
        yield replace(config, group_m=16)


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
