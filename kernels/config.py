"""What a GEMM is (`Problem`), where it runs (`Card`), how it is tiled (`Config`), and the untuned choice of tiles."""

from dataclasses import dataclass, replace
from typing import NamedTuple


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


class Card(NamedTuple):
    name: str
    capability: int  # 90 for sm_90
    sms: int
    shared_memory: int  # bytes that one block may use


class Problem(NamedTuple):
    """`[m, k] @ [k, n]`, with all else that bears on the choice of tiles."""

    m: int
    n: int
    k: int
    dtype: str  # "bfloat16", "float16", "float32" or "tf32"
    layout: str  # a letter an operand: N is row-major, T its transpose. Forward is NT, dgrad NN, wgrad TN.
    epilogue: str = "none"  # `Epilogue.name`
    ways: int = 1  # 2 when gate and up share the kernel
    aligned: bool = True  # whether TMA takes the operands

    @property
    def itemsize(self) -> int:
        return 2 if self.dtype in ("bfloat16", "float16") else 4


@dataclass(frozen=True)
class Config:
    block_m: int
    block_n: int  # of the output, so a gated kernel holds twice this many accumulator columns
    block_k: int
    warps: int
    stages: int
    subtiles: int = 1  # column pieces that the epilogue works in, to bound its registers and shared memory
    split_k: int = 1
    blocks_per_sm: int = 1
    group_m: int = 8  # tile rows that are walked together, for L2 reuse
    tma: bool = False  # a permission: each launch looks at its operands again

    def __post_init__(self) -> None:
        allowed = {
            "block_m": (16, 32, 64, 128, 256),
            "block_n": (16, 32, 64, 128, 256),
            "block_k": (16, 32, 64, 128, 256),
            "warps": (1, 2, 4, 8, 16),
            "stages": range(1, 9),
            "subtiles": (1, 2, 4, 8),
            "split_k": range(1, 33),
            "blocks_per_sm": range(1, 9),
            "group_m": range(1, 65),
        }
        for name, values in allowed.items():
            if type(value := getattr(self, name)) is not int or value not in values:
                raise ValueError(f"{name} must be one of {values}, not {value!r}")
        if type(self.tma) is not bool:
            raise ValueError(f"tma must be true or false, not {self.tma!r}")
        if self.block_n < 16 * self.subtiles:
            raise ValueError(f"{self.subtiles} subtiles of block_n={self.block_n} would be under 16 columns wide")

    def __str__(self) -> str:
        text = f"{self.block_m}x{self.block_n}x{self.block_k} w{self.warps} s{self.stages} e{self.subtiles}"
        text += f" x{self.blocks_per_sm}" * (self.blocks_per_sm > 1) + f" g{self.group_m}" * (self.group_m != 8)
        return text + f" split{self.split_k}" * (self.split_k > 1) + " tma" * self.tma

    def tiles(self, problem: Problem) -> int:
        return cdiv(problem.m, self.block_m) * cdiv(problem.n, self.block_n) * self.split_k

    def fits(self, problem: Problem, card: Card) -> bool:
        """An estimate from shared memory and accumulator registers. The compiler has the last word."""
        columns = self.block_n * problem.ways
        shared = self.stages * (self.block_m + columns) * self.block_k * problem.itemsize
        if self.tma:  # the epilogue of one tile runs while the next tile's operands load
            shared += self.block_m * self.block_n // self.subtiles * problem.itemsize
        return (
            shared * self.blocks_per_sm <= card.shared_memory
            and self.block_m * columns <= 128 * 32 * self.warps
            and (card.capability >= 90 or not self.tma)
        )


SMALL_BATCH = 64  # up to this many rows a GEMM is bound by reading its weight

# Each tiling with its assumed rate against the largest. They only rank the tilings; `tp-triton tune` measures.
_TMA = (
    (Config(128, 256, 64, 8, 4, subtiles=4, tma=True), 1.0),
    (Config(128, 128, 64, 8, 4, subtiles=2, tma=True), 0.85),
    (Config(128, 64, 64, 4, 3, subtiles=2, tma=True), 0.6),
)
_POINTER = (  # with 8 warps, two blocks would not fit an SM's registers
    (Config(128, 128, 32, 4, 4, subtiles=4, blocks_per_sm=2), 1.0),
    (Config(128, 128, 32, 4, 3, subtiles=4, blocks_per_sm=2), 0.9),
    (Config(64, 64, 32, 4, 3, blocks_per_sm=2), 0.6),
)
_NARROW = ((Config(64, 64, 32, 4, 3, subtiles=2, blocks_per_sm=2), 1.0),)  # fp32, and loads that cannot vectorise
_LAST_RESORT = Config(32, 32, 16, 4, 2)


def defaults(problem: Problem, card: Card, sms: int) -> list[Config]:
    """Untuned configurations for `sms` free multiprocessors, best first. The last fits any card."""
    fast = problem.aligned and problem.itemsize == 2
    # Pointer loads are vectorised only along a side that Triton sees is a multiple of 16. Scalar ones need small tiles.
    sides = (problem.k if problem.layout[0] == "N" else problem.m, problem.n if problem.layout[1] == "N" else problem.k)
    vectorised = fast and sides[0] % 16 == sides[1] % 16 == 0
    if problem.m <= SMALL_BATCH:
        rows = max(16, 1 << (problem.m - 1).bit_length())
        depths = (128, 64, 32) if vectorised else (32, 16)
        ranked = [Config(rows, 64 // problem.ways, depth, 4, 4, blocks_per_sm=2) for depth in depths]
    else:
        # sm_120 has TMA, but neither the matrix instructions nor the shared memory that those tilings are for.
        family = _TMA if fast and 90 <= card.capability < 120 else _POINTER if vectorised else _NARROW
        rated = [(_adapted(config, problem), rate) for config, rate in family]
        rated.sort(key=lambda entry: _relative_time(entry[0], problem, sms) / entry[1])
        ranked = [config for config, _ in rated]
    return [_fill_card(config, problem, sms) for config in ranked if config.fits(problem, card)] + [_LAST_RESORT]


def _adapted(config: Config, problem: Problem) -> Config:
    """Each change keeps a kernel within its registers, as `bench.machine_code` shows."""
    if problem.dtype == "float32":
        config = replace(config, block_k=16)
    if problem.epilogue == "dgelu+gated" and config.subtiles == 4:
        config = replace(config, subtiles=8)
    return replace(config, block_n=config.block_n // problem.ways)


def _relative_time(config: Config, problem: Problem, sms: int) -> int:
    return cdiv(config.tiles(problem), sms) * config.block_m * config.block_n


def _fill_card(config: Config, problem: Problem, sms: int) -> Config:
    """Split K where a quarter of the SMs would idle, keeping 512 of K a split to pay for the second launch."""
    tiles = max(1, config.tiles(problem))
    if 4 * tiles > 3 * sms:
        return config
    return replace(config, split_k=max(1, min(sms * config.blocks_per_sm // tiles, problem.k // 512, 16)))
