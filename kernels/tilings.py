"""The one list of tilings. The untuned defaults, the tuner's candidates and the cost model all read it."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from tp_triton.kernels.config import SMALL_BATCH, Card, Config, Problem, cdiv


class Tiling(NamedTuple):
    """Rates are assumed, against the family's best, and only rank the defaults. A tiling with neither is only tuned."""

    config: Config  # its columns are the accumulators', so a gated kernel gets half of them
    rate: float = 0.0  # on the whole card
    beside_rate: float = 0.0  # beside a transfer, where each SM gets one block


_TMA = (
    Tiling(Config(128, 256, 64, 8, 4, subtiles=4, tma=True), 1.0, 1.0),
    Tiling(Config(128, 128, 64, 8, 4, subtiles=2, tma=True), 0.85, 0.85),
    Tiling(Config(128, 64, 64, 4, 3, subtiles=2, tma=True), 0.6, 0.6),
    Tiling(Config(64, 64, 128, 4, 4, tma=True), 0.4, 0.4),  # fills the card at up to 128 tokens, with no split over K
    Tiling(Config(128, 256, 64, 8, 3, subtiles=2, tma=True)),
    Tiling(Config(128, 256, 64, 8, 3, subtiles=4, tma=True)),
    Tiling(Config(256, 128, 64, 8, 4, subtiles=4, tma=True)),
    Tiling(Config(128, 128, 64, 4, 5, subtiles=2, tma=True)),
    Tiling(Config(128, 128, 128, 8, 3, subtiles=2, tma=True)),
    # With two blocks an SM, one's epilogue hides behind the other's main loop.
    Tiling(Config(128, 128, 64, 4, 3, subtiles=4, blocks_per_sm=2, tma=True)),
    Tiling(Config(128, 64, 64, 4, 4, subtiles=2, blocks_per_sm=2, tma=True)),
    Tiling(Config(64, 128, 64, 4, 3, subtiles=2, blocks_per_sm=2, tma=True)),
)
# Three rows of the widest gated tiles, at 257 to 384 tokens, leave a third of an H100 idle. These are of the output.
_GATED_TMA = (Tiling(Config(128, 96, 64, 8, 4, subtiles=3, tma=True), 0.88, 0.88),)
# Only tuned: they have never run, and a default must not rest on that. Four warps would spill in most epilogues.
_SPECIALISED = (
    Config(128, 256, 64, 8, 4, subtiles=4, tma=True, warp_specialize=True),
    Config(128, 128, 64, 8, 5, subtiles=2, tma=True, warp_specialize=True),
)
_POINTER = (  # with 8 warps, two blocks would not fit an SM's registers
    Tiling(Config(128, 128, 32, 4, 4, subtiles=4, blocks_per_sm=2), 1.0),
    Tiling(Config(128, 128, 32, 4, 3, subtiles=4, blocks_per_sm=2), 0.9),
    Tiling(Config(64, 64, 64, 4, 4, blocks_per_sm=2), 0.6),
    Tiling(Config(128, 128, 32, 4, 3, subtiles=2, blocks_per_sm=2)),
    Tiling(Config(128, 64, 32, 4, 4, subtiles=2, blocks_per_sm=2)),
    Tiling(Config(64, 128, 32, 4, 4, subtiles=2, blocks_per_sm=2)),
    Tiling(Config(128, 256, 32, 8, 4, subtiles=4), 0.95, 1.0),
    Tiling(Config(128, 128, 64, 8, 4, subtiles=4), beside_rate=0.85),
    Tiling(Config(128, 64, 64, 8, 4), beside_rate=0.6),
    Tiling(Config(128, 256, 64, 8, 3, subtiles=4)),
    Tiling(Config(128, 256, 32, 8, 3, subtiles=4)),
    Tiling(Config(256, 128, 32, 8, 3, subtiles=4)),
)
# Up to 256 rows there are too few tiles to give an SM two. So one block has all the warps and the bytes in flight.
_MID_POINTER = (
    Tiling(Config(128, 256, 32, 8, 4, subtiles=4), 0.95, 0.95),
    Tiling(Config(128, 128, 64, 8, 4, subtiles=4), 0.85, 0.85),
    Tiling(Config(128, 64, 64, 8, 4), 0.6, 0.6),
    Tiling(Config(64, 128, 64, 8, 4), 0.6, 0.6),
    Tiling(Config(64, 64, 128, 8, 4), 0.4, 0.4),
    Tiling(Config(128, 256, 64, 8, 3, subtiles=4)),
    Tiling(Config(256, 128, 32, 8, 4, subtiles=4)),
    Tiling(Config(128, 128, 32, 4, 4, subtiles=4, blocks_per_sm=2)),
    Tiling(Config(128, 64, 64, 4, 3, subtiles=2, blocks_per_sm=2)),
    Tiling(Config(64, 128, 64, 4, 3, subtiles=2, blocks_per_sm=2)),
    Tiling(Config(64, 64, 64, 4, 4, blocks_per_sm=2)),
)
_NARROW = (  # fp32, and loads that cannot vectorise
    Tiling(Config(64, 64, 32, 4, 3, subtiles=2, blocks_per_sm=2), 1.0),
    Tiling(Config(64, 64, 16, 4, 3, blocks_per_sm=4)),
    Tiling(Config(64, 128, 32, 8, 3, subtiles=2), beside_rate=1.0),
    Tiling(Config(128, 128, 32, 8, 3, subtiles=2)),
    Tiling(Config(128, 64, 32, 4, 3, subtiles=2)),
    Tiling(Config(64, 128, 32, 4, 3, subtiles=2)),
)
# Reading the weight is the work, so these differ in the bytes in flight. They take 16 rows or 64.
# The narrow ones fill the card with an output that would otherwise need a split over K, and its second launch.
_SMALL = (
    Tiling(Config(16, 64, 128, 4, 4, blocks_per_sm=2), 1.0),
    Tiling(Config(16, 64, 64, 4, 4, blocks_per_sm=2), 0.9),
    Tiling(Config(16, 64, 32, 4, 4, blocks_per_sm=2), 0.8),
    Tiling(Config(16, 32, 256, 4, 4), 0.88),
    Tiling(Config(16, 32, 128, 4, 4), 0.85),
    Tiling(Config(16, 16, 256, 4, 4), 0.8),
    Tiling(Config(16, 64, 256, 4, 4)),
    Tiling(Config(16, 128, 64, 4, 4, blocks_per_sm=3)),
)
_SMALL_BESIDE = (  # one block keeps as many bytes in flight as two of those
    Tiling(Config(16, 64, 256, 8, 4), beside_rate=1.0),
    Tiling(Config(16, 64, 128, 8, 4), beside_rate=0.9),
    Tiling(Config(16, 64, 64, 8, 4), beside_rate=0.8),
    Tiling(Config(16, 32, 256, 8, 4), beside_rate=0.85),
    Tiling(Config(16, 128, 64, 8, 4)),
)
_SMALL_TMA = (
    Tiling(Config(16, 64, 128, 4, 4, blocks_per_sm=2, tma=True)),
    Tiling(Config(16, 64, 256, 4, 4, tma=True)),
    Tiling(Config(16, 128, 64, 4, 4, blocks_per_sm=3, tma=True)),
)
_LAST_RESORT = Config(32, 32, 16, 4, 2)

_MID_BATCH = 256  # up to this many rows, a tiling is ranked together with its split over K
# Assumed, in the multiply-adds that an SM does in the same time.
_WEIGHT_READ = 200  # for each element: a card's multiply-adds over the 16-bit elements that it reads a second
_PARTIAL_SUM = 512  # of an H100, for each element that is written in fp32 and read again
_SECOND_LAUNCH = 10**7  # of an H100: about 4 microseconds
_OLDER_SM_RATE = 0.35  # an SM with the A100's matrix instructions, against the H100's


def modelled_tiles() -> tuple[tuple[int, int, float], ...]:
    """The rows, columns and rate of each of Hopper's defaults."""
    return tuple((tiling.config.block_m, tiling.config.block_n, tiling.rate) for tiling in _TMA if tiling.rate)


def prefers_tma(card: Card) -> bool:
    """sm_120 has TMA, but neither the matrix instructions nor the shared memory that those tilings are for."""
    return 90 <= card.capability < 120


def defaults(problem: Problem, card: Card, sms: int) -> list[Config]:
    """Untuned configurations for `sms` free multiprocessors, best first. The last fits any card."""
    times: dict[Config, float] = {}
    for tiling in _family(problem, card, sms):
        config, rate = _within_registers(tiling.config, problem), tiling.beside_rate if sms < card.sms else tiling.rate
        if not rate or not config.fits(problem, card):
            continue
        if SMALL_BATCH < problem.m <= _MID_BATCH and any(_fast_loads(problem, card)):
            counts = range(1, _most_splits(problem) + 1)
            time, split_k = min((_mid_batch_time(config, count, rate, problem, card, sms), count) for count in counts)
            times[_split(config, problem, split_k)] = time
        else:
            waves = cdiv(config.tiles(problem), sms)
            times[_fill_card(config, problem, sms)] = waves * config.block_m * config.block_n / rate
    return [*sorted(times, key=times.__getitem__), _LAST_RESORT]


def worth_timing(problem: Problem, card: Card, sms: int) -> list[Config]:
    """Those within the card's limits, as far as can be told before compiling. The defaults come first."""
    found = defaults(problem, card, sms)
    found = found[:-1] or found  # the last resort is not worth its time beside another
    for config, *_ in _family(problem, card, sms):
        if 16 < problem.m <= 32:  # the defaults do without, to have fewer kernels to compile
            config = replace(config, block_m=32)
        roomier = (replace(config, blocks_per_sm=blocks) for blocks in range(config.blocks_per_sm, 0, -1))
        if fitting := next((option for option in roomier if option.fits(problem, card)), None):
            found += _variants(fitting, problem, sms)
    if card.specialises_warps and problem.m > SMALL_BATCH and _fast_loads(problem, card)[0]:
        found += [config for config in _specialised(problem) if config.fits(problem, card)]
    return list(dict.fromkeys(found))


def _specialised(problem: Problem) -> Iterator[Config]:
    """Shaped so that Triton 3.8 builds them, and without spills."""
    backward, activated = problem.epilogue.startswith("d"), not problem.epilogue.startswith("none")
    for config in _SPECIALISED:
        config = replace(config, block_n=config.block_n // problem.ways)
        if backward or problem.epilogue.endswith("+fp32"):
            config = replace(config, subtiles=2 * config.subtiles)
        if (activated and not backward) or problem.ways == 2:
            # Triton gives each subtile's exponential warps of its own, and runs out of registers or fails in a pass.
            config = replace(config, subtiles=1)
        yield config


def _fast_loads(problem: Problem, card: Card) -> tuple[bool, bool]:
    """Whether 16-bit operands can go by TMA, and whether by vectorised pointer loads."""
    fast = problem.aligned and problem.itemsize == 2
    # Pointer loads are vectorised only along a side that Triton sees is a multiple of 16. Scalar ones need small tiles.
    sides = (problem.k if problem.layout[0] == "N" else problem.m, problem.n if problem.layout[1] == "N" else problem.k)
    return fast and prefers_tma(card), fast and not any(side % 16 for side in (*sides, *problem.depths, problem.rank))


def _family(problem: Problem, card: Card, sms: int) -> list[Tiling]:
    """The tilings that suit the card, its free SMs and the operands, shaped to the problem."""
    tma, vectorised = _fast_loads(problem, card)
    small, beside = problem.m <= SMALL_BATCH, sms < card.sms

    def shaped(config: Config) -> Config:
        if small:
            depth = config.block_k if vectorised or config.tma else max(16, config.block_k // 4)
            config = replace(config, block_m=16 if problem.m <= 16 else 64, block_k=depth)
        return replace(config, block_n=config.block_n // problem.ways)

    family: tuple[Tiling, ...] = _TMA if tma else _POINTER if vectorised else _NARROW
    if family is _POINTER and problem.m <= _MID_BATCH:
        family = _MID_POINTER
    if small:
        family = (*(_SMALL_BESIDE if beside else _SMALL), *_SMALL_TMA * tma)
    usable = [tiling for tiling in family if not beside or tiling.config.blocks_per_sm == 1]
    wide = [tiling for tiling in usable if tiling.config.block_n >= 16 * problem.ways * tiling.config.subtiles]
    gated = _GATED_TMA if tma and problem.ways == 2 and not small else ()
    return [*(tiling._replace(config=shaped(tiling.config)) for tiling in wide), *gated]


def _within_registers(config: Config, problem: Problem) -> Config:
    """Each change keeps a default from spilling or overflowing shared memory, as `bench.machine_code` shows."""
    if problem.dtype == "float32" and problem.m > SMALL_BATCH:
        config = replace(config, block_k=16, stages=2 if config.warps == 8 else config.stages)
    backward = problem.epilogue == "dgelu+gated" or (problem.epilogue.startswith("d") and not config.tma)
    if (backward or problem.epilogue.endswith("+fp32")) and config.subtiles == 4 and config.block_n >= 128:
        config = replace(config, subtiles=8)
    if config.tma or config.block_m * config.block_n < 128 * 32 * config.warps:
        return config
    # The accumulators take half of each thread's registers, and pointers most of the rest.
    if problem.rank and problem.ways == 2 and config.warps == 8:
        return replace(config, block_n=64, block_k=64)
    if problem.layout == "TN":
        return replace(config, subtiles=1) if config.warps == 8 else replace(config, stages=3, subtiles=2)
    if backward and config.warps == 4:
        return replace(config, stages=3)
    return replace(config, subtiles=8) if problem.depths else config


def _split(config: Config, problem: Problem, split_k: int) -> Config:
    if split_k > 1 and problem.ways == 2 and not config.tma and config.block_n == 128:
        config = replace(config, subtiles=8)  # or storing both products in fp32 spills registers
    return replace(config, split_k=split_k)


def _most_splits(problem: Problem) -> int:
    """Each keeps 512 of K, to pay for the second launch."""
    return max(1, min(problem.k // 512, 16))


def _mid_batch_time(config: Config, split_k: int, rate: float, problem: Problem, card: Card, sms: int) -> float:
    """The busiest SM's. Small tiles fill the card but read their operands more often; large ones need a split."""
    elements = cdiv(config.tiles(problem) * split_k, sms) * config.block_m * config.block_n * problem.ways
    products = elements * problem.k / split_k / rate
    time = max(products, problem.n * problem.ways * problem.k * _WEIGHT_READ / sms)
    if split_k > 1:
        time += (elements * _PARTIAL_SUM + _SECOND_LAUNCH) * (1.0 if prefers_tma(card) else _OLDER_SM_RATE)
    return time


def _fill_card(config: Config, problem: Problem, sms: int) -> Config:
    """Split K where a quarter of the SMs would idle."""
    tiles = max(1, config.tiles(problem))
    if 4 * tiles > 3 * sms:
        return config
    return _split(config, problem, max(1, min(sms * config.blocks_per_sm // tiles, _most_splits(problem))))


def _variants(config: Config, problem: Problem, sms: int) -> Iterator[Config]:
    yield config
    slots, tiles = sms * config.blocks_per_sm, config.tiles(problem)
    most = min(slots // tiles, problem.k // (2 * config.block_k), 32)
    for split_k in sorted({most, most // 2}):  # a split over K fills the SMs that would idle
        if split_k > 1:
            yield _split(config, problem, split_k)
    if tiles > 2 * slots and config.block_m * config.block_n * problem.ways == 128 * 256 and config.stages == 4:
        yield replace(config, group_m=16)
