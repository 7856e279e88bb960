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
_POINTER = (  # with 8 warps, two blocks would not fit an SM's registers
    Tiling(Config(128, 128, 32, 4, 4, subtiles=4, blocks_per_sm=2), 1.0),
    Tiling(Config(128, 128, 32, 4, 3, subtiles=4, blocks_per_sm=2), 0.9),
    Tiling(Config(64, 64, 32, 4, 3, blocks_per_sm=2), 0.6),
    Tiling(Config(128, 128, 32, 4, 3, subtiles=2, blocks_per_sm=2)),
    Tiling(Config(128, 64, 32, 4, 4, subtiles=2, blocks_per_sm=2)),
    Tiling(Config(64, 128, 32, 4, 4, subtiles=2, blocks_per_sm=2)),
    Tiling(Config(128, 256, 32, 8, 4, subtiles=4), beside_rate=1.0),
    Tiling(Config(128, 128, 64, 8, 3, subtiles=2), beside_rate=0.85),
    Tiling(Config(128, 64, 64, 8, 3), beside_rate=0.6),
    Tiling(Config(128, 256, 64, 8, 3, subtiles=4)),
    Tiling(Config(128, 256, 32, 8, 3, subtiles=4)),
    Tiling(Config(256, 128, 32, 8, 3, subtiles=4)),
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


def modelled_tiles() -> tuple[tuple[int, int, float], ...]:
    """The rows, columns and rate of each of Hopper's defaults."""
    return tuple((tiling.config.block_m, tiling.config.block_n, tiling.rate) for tiling in _TMA if tiling.rate)


def prefers_tma(card: Card) -> bool:
    """sm_120 has TMA, but neither the matrix instructions nor the shared memory that those tilings are for."""
    return 90 <= card.capability < 120


def defaults(problem: Problem, card: Card, sms: int) -> list[Config]:
    """Untuned configurations for `sms` free multiprocessors, best first. The last fits any card."""
    times = {}
    for tiling in _family(problem, card, sms):
        config, rate = _within_registers(tiling.config, problem), tiling.beside_rate if sms < card.sms else tiling.rate
        if rate and config.fits(problem, card):
            times[config] = cdiv(config.tiles(problem), sms) * config.block_m * config.block_n / rate
    return [*(_fill_card(config, problem, sms) for config in sorted(times, key=times.__getitem__)), _LAST_RESORT]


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
    return list(dict.fromkeys(found))


def _family(problem: Problem, card: Card, sms: int) -> list[Tiling]:
    """The tilings that suit the card, its free SMs and the operands, shaped to the problem."""
    fast = problem.aligned and problem.itemsize == 2
    tma = fast and prefers_tma(card)
    # Pointer loads are vectorised only along a side that Triton sees is a multiple of 16. Scalar ones need small tiles.
    sides = (problem.k if problem.layout[0] == "N" else problem.m, problem.n if problem.layout[1] == "N" else problem.k)
    vectorised = fast and not any(side % 16 for side in (*sides, *problem.depths))
    small, beside = problem.m <= SMALL_BATCH, sms < card.sms

    def shaped(config: Config) -> Config:
        if small:
            depth = config.block_k if vectorised or config.tma else max(16, config.block_k // 4)
            config = replace(config, block_m=16 if problem.m <= 16 else 64, block_k=depth)
        return replace(config, block_n=config.block_n // problem.ways)

    family: tuple[Tiling, ...] = _TMA if tma else _POINTER if vectorised else _NARROW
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
    if problem.layout != "NT" and not config.tma and config.block_m == config.block_n == 128:
        config = replace(config, stages=3, subtiles=2 if problem.layout == "TN" else config.subtiles)
    return config


def _fill_card(config: Config, problem: Problem, sms: int) -> Config:
    """Split K where a quarter of the SMs would idle, keeping 512 of K a split to pay for the second launch."""
    tiles = max(1, config.tiles(problem))
    if 4 * tiles > 3 * sms or problem.widths:
        return config
    return replace(config, split_k=max(1, min(sms * config.blocks_per_sm // tiles, problem.k // 512, 16)))


def _variants(config: Config, problem: Problem, sms: int) -> Iterator[Config]:
    yield config
    slots, tiles = sms * config.blocks_per_sm, config.tiles(problem)
    most = min(slots // tiles, problem.k // (2 * config.block_k), 32)
    for split_k in sorted({most, most // 2}):  # a split over K fills the SMs that would idle
        if split_k > 1 and not problem.widths:
            yield replace(config, split_k=split_k)
    if tiles > 2 * slots and config.block_m * config.block_n * problem.ways == 128 * 256 and config.stages == 4:
        yield replace(config, group_m=16)
