"""What a GEMM is (`Problem`), where it runs (`Card`), and how it is tiled (`Config`)."""

from dataclasses import dataclass
from typing import NamedTuple

import triton


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


class Card(NamedTuple):
    name: str
    capability: int  # 90 for sm_90
    sms: int
    shared_memory: int  # bytes that one block may use

    @property
    def specialises_warps(self) -> bool:
        """Whether Triton can build our GEMM with `warp_specialize` for it. That takes sm_100's matrix instructions."""
        return 100 <= self.capability < 120 and tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 8)

    def most_blocks(self, sms: int, blocks_per_sm: int) -> int:
        """The largest grid that keeps to `sms` multiprocessors.

        The card gives every idle SM a block before it gives any a second. So SMs stay free only at one block each.
        """
        return sms if sms < self.sms else sms * blocks_per_sm


class Problem(NamedTuple):
    """`[m, k] @ [k, n]`, with all else that bears on the choice of tiles."""

    m: int
    n: int
    k: int
    dtype: str  # "bfloat16", "float16", "float32" or "tf32"
    layout: str  # a letter an operand: N is row-major, T its transpose. Forward is NT, dgrad NN, wgrad TN.
    epilogue: str = "none"  # `Epilogue.name`, and "+fp32" if the residual is wider than the operands
    ways: int = 1  # 2 when gate and up share the kernel
    aligned: bool = True  # whether TMA takes the operands
    widths: tuple[int, ...] = ()  # of several outputs in one launch, which add up to `n`
    depths: tuple[int, ...] = ()  # of several products in one sum, which add up to `k`
    rank: int = 0  # of LoRA's term, which is that many more of K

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
    warp_specialize: bool = False  # under TMA on sm_100: loads, products and the epilogue get warps of their own

    def __post_init__(self) -> None:
        allowed = {
            "block_m": (16, 32, 64, 128, 256),
            "block_n": (16, 32, 64, 96, 128, 256),
            "block_k": (16, 32, 64, 128, 256),
            "warps": (1, 2, 4, 8, 16),
            "stages": range(1, 9),
            "subtiles": (3, 6) if self.block_n == 96 else (1, 2, 4, 8),
            "split_k": range(1, 33),
            "blocks_per_sm": range(1, 9),
            "group_m": range(1, 65),
        }
        for name, values in allowed.items():
            if type(value := getattr(self, name)) is not int or value not in values:
                raise ValueError(f"{name} must be one of {values}, not {value!r}")
        for name in ("tma", "warp_specialize"):
            if type(value := getattr(self, name)) is not bool:
                raise ValueError(f"{name} must be true or false, not {value!r}")
        if self.warp_specialize and not self.tma:
            raise ValueError("warp_specialize needs tma")
        if self.block_n < 16 * self.subtiles:
            raise ValueError(f"{self.subtiles} subtiles of block_n={self.block_n} would be under 16 columns wide")

    def __str__(self) -> str:
        text = f"{self.block_m}x{self.block_n}x{self.block_k} w{self.warps} s{self.stages} e{self.subtiles}"
        text += f" x{self.blocks_per_sm}" if self.blocks_per_sm > 1 else ""
        text += f" g{self.group_m}" if self.group_m != 8 else ""
        text += f" split{self.split_k}" if self.split_k > 1 else ""
        return text + (" tma" if self.tma else "") + (" ws" if self.warp_specialize else "")

    def tiles(self, problem: Problem) -> int:
        columns = sum(cdiv(width, self.block_n) for width in problem.widths or (problem.n,))
        return cdiv(problem.m, self.block_m) * columns * self.split_k

    def suits(self, problem: Problem) -> bool:
        """Only the gated kernel has tiles of 96 columns."""
        return self.block_n != 96 or problem.ways == 2

    def buffers(self, problem: Problem, card: Card) -> int:
        """How many steps of K the compiler keeps in shared memory.

        The matrix instructions of Hopper and sm_100 read their operands there. Every other product has its current
        step in registers, and needs one buffer fewer: on other cards, under 64 rows or 4 warps, and in full fp32.
        """
        in_place = 90 <= card.capability < 120 and self.block_m >= 64 and self.warps >= 4 and problem.dtype != "float32"
        return self.stages if in_place else max(1, self.stages - 1)

    def shared_bytes(self, problem: Problem, card: Card) -> int:
        """Of one block, without the few bytes of its barriers."""
        elements = self.buffers(problem, card) * (self.block_m + self.block_n * problem.ways) * self.block_k
        if self.tma:  # the epilogue of one tile runs while the next tile's operands load
            elements += self.block_m * self.block_n // self.subtiles
        return elements * problem.itemsize

    def fits(self, problem: Problem, card: Card) -> bool:
        """An estimate from shared memory and accumulator registers. The compiler has the last word."""
        reserved = 1024 * (self.blocks_per_sm - 1)  # CUDA's own for each block; the card's limit allows for the first
        return (
            self.shared_bytes(problem, card) * self.blocks_per_sm + reserved <= card.shared_memory
            and self.block_m * self.block_n * problem.ways <= 128 * 32 * self.warps
            and (card.capability >= 90 or not self.tma)
            and (not self.warp_specialize or card.specialises_warps)
            and self.suits(problem)
        )


SMALL_BATCH = 64  # up to this many rows a GEMM is bound by reading its weight
