"""The experts' kernels: sorting the picks by expert, the grouped GEMMs, and adding up each token's picks.

A pick is one of a token's `top_k` experts, and has the row `token * top_k + slot` in every matrix. Nothing is stored in
sorted order: a GEMM gathers the rows of one expert's tile, and scatters its result. So backward may cut the tokens
otherwise than forward did, and no size depends on the routing. Rows are read by pointers, since TMA cannot gather.

Between the GEMMs, gate and up alternate column by column, so that one accumulator holds both.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tp_triton.kernels.activation import activate
from tp_triton.kernels.config import SMALL_BATCH, Card, Config, Problem, cdiv
from tp_triton.kernels.device import card_of
from tp_triton.kernels.gemm import corner, multiple, rounded
from tp_triton.kernels.launch import DTYPES, MAX_SIZE, precision_of
from tp_triton.kernels.launcher import in_order, launch
from tp_triton.kernels.tile import Matrix, read, subtile, write

SORT_BLOCK, _COMBINE_TILE = 4096, (4, 512)
ALIGNMENT = 8  # elements. PyTorch's grouped GEMM needs rows of a multiple of 16 bytes, and ours is slow without.


class Groups(NamedTuple):
    order: Tensor  # int32: the picks, sorted by expert and then by row
    starts: Tensor  # int32: where each expert's picks begin in `order`, and where the last one's end


class Gating(NamedTuple):
    """`activation(gate) * up`. With a `limit`, it is gpt-oss's: both are clamped, SiLU is steeper, and up gains one."""

    activation: str
    alpha: float = 1.0
    limit: float | None = None
    closed: bool = True  # a value that is on the limit gets a gradient. PyTorch's releases differ in that.


class Grouped(NamedTuple):
    """`out[pick] = a[pick] @ b[expert]`. Or, where `out` is the stack of matrices, `out[expert] = Σ a[pick]ᵀ b[pick]`.

    `a`, and in that sum `b`, may have a row for each token in place of one for each pick. They are contiguous, and so
    is the stack or its transpose.

    With `gating`, `out` is the gated product times the routing `weights`. With `d_weights` too, the product is the
    gradient of the gated value before that weight, and `out` becomes the gradient of `pre`.
    """

    groups: Groups
    a: Tensor
    b: Tensor
    out: Tensor
    halves: int = 0  # the axis of the stack, 1 or 2, along which it has all of gate and then all of up
    gating: Gating | None = None
    weights: Tensor | None = None  # fp32, for each pick
    bias: Tensor | None = None  # `[experts, n]`, in the stack's order
    pre: Tensor | None = None  # gate and up: written forward, read backward
    hidden: Tensor | None = None  # backward: the forward's `out`, computed again
    d_weights: Tensor | None = None
    spare_sms: int = 0  # that it leaves to a transfer

    @property
    def is_gradient(self) -> bool:
        return self.out.dim() == 3

    @property
    def stack(self) -> Tensor:
        return self.out if self.is_gradient else self.b

    @property
    def written(self) -> list[str]:
        names = ("out", "pre") if self.d_weights is None else ("out", "hidden", "d_weights")
        return [name for name in names if getattr(self, name) is not None]

    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in self._asdict().items() if isinstance(value, Tensor)}

    def results(self) -> dict[str, Tensor]:
        return {name: getattr(self, name) for name in self.written}

    def map(self, change: Callable[[str, Tensor], Tensor]) -> "Grouped":
        changed: dict[str, Any] = {name: change(name, tensor) for name, tensor in self.tensors().items()}
        return self._replace(**changed)

    @property
    def problem(self) -> Problem:
        """Its `epilogue` says that it is grouped, and over how many experts."""
        picks, (experts, rows, columns) = len(self.groups.order), self.stack.shape
        if picks > MAX_SIZE:
            raise ValueError(f"{picks} picks of experts are past the limit of {MAX_SIZE}")
        name = "none" if self.gating is None else self.gating.activation + "+clamp" * (self.gating.limit is not None)
        name = f"d{name}" if self.d_weights is not None else name + "+save" * (self.pre is not None)
        sides = (rows, columns, picks) if self.is_gradient else (picks, columns, rows)
        layout = "TN" if self.is_gradient else "NN" if self.b.is_contiguous() else "NT"
        aligned = rows % ALIGNMENT == columns % ALIGNMENT == 0
        return Problem(*sides, precision_of(self.a), layout, f"{name} in {experts} groups", aligned=aligned)


def tilings(call: Grouped, card: Card) -> list[Config]:
    """Those that fit the card, the default first. A tile holds one expert's picks, so few picks get short tiles."""
    problem, each = call.problem, len(call.groups.order) / len(call.stack)
    short = [Config(16, 64, 128, 4, 4, blocks_per_sm=2), Config(16, 128, 64, 4, 4, blocks_per_sm=2)]
    medium = [Config(64, 128, 64, 4, 3, 2, blocks_per_sm=2), Config(64, 64, 32, 4, 3, blocks_per_sm=2)]
    depth = 64 if card.capability >= 90 and card.shared_memory > 2**17 else 32
    square = Config(128, 128, depth, 8, 4, 4)
    wide = [Config(128, 256, depth, 8, stages, 4) for stages in (4, 3)]
    if problem.itemsize > 2 or not problem.aligned:  # whose loads take many registers
        found = [Config(16 if each <= 16 and not call.is_gradient else 64, 64, 16, 4, 3, blocks_per_sm=2)]
    elif each <= 16 and not call.is_gradient:
        found = short + medium
    elif each <= 64:
        found = [*medium, square]
    elif problem.n % 256 == 0 or problem.n > 1024:
        found = [*wide, square, *medium]
    else:
        found = [square, *wide, *medium]
    if call.d_weights is not None:  # that epilogue holds gate, up and their gradients, so it works in narrow pieces
        found = [replace(config, subtiles=config.block_n // 16) for config in found if config.block_n < 256]
    return [config for config in found if config.fits(problem, card)]


def pads_width(tokens: int) -> bool:
    """Whether that many tokens pay for a copy of the weights, where an expert's shard has an odd width."""
    return tokens > SMALL_BATCH


def launch_grouped(call: Grouped, config: Config, sms: int) -> None:
    """No operand is empty."""
    problem, (order, starts), device = call.problem, call.groups, call.a.device
    picks, a, b, out, halves = len(order), call.a, call.b, call.out, call.halves
    most = card_of(device).most_blocks(sms, config.blocks_per_sm)
    shared = dict(
        order=order, starts=starts, PRECISION="tf32" if problem.dtype == "tf32" else "ieee", BLOCK_M=config.block_m,
        BLOCK_N=config.block_n, BLOCK_K=config.block_k, GROUP_M=config.group_m, SUBTILES=config.subtiles,
    )  # fmt: skip
    if call.is_gradient:
        if not out.is_contiguous():
            a, b, out, halves = b, a, out.mT, -halves % 3
        experts, m, n = out.shape
        arguments = in_order(
            grouped_gradient, a=a, b=b, out=out, experts=experts, m=m, n=n, HALVES=halves, A_PICKS=picks // len(a),
            B_PICKS=picks // len(b), M_DIVISOR=_divisor(m), N_DIVISOR=_divisor(n), **shared,
        )  # fmt: skip
        blocks = min(most, experts * cdiv(m, config.block_m) * cdiv(n, config.block_n))
        stages = 2 * config.stages - 1  # the compiler gives half of them to the loads of the rows' numbers
        return launch(grouped_gradient, blocks, device, *arguments, num_warps=config.warps, num_stages=stages)
    gating, tiles_n, experts = call.gating or Gating(""), cdiv(problem.n, config.block_n), len(starts) - 1
    sums = None if call.d_weights is None else call.d_weights.new_empty((tiles_n, picks))
    narrows = call.gating is not None and sums is None
    arguments = in_order(
        grouped, a=a, b=b, out=out, experts=experts, picks=picks, n=problem.n, k=problem.k, weights=call.weights,
        bias=call.bias, pre=call.pre, hidden=call.hidden, sums=sums, ACTIVATION=gating.activation or None,
        ALPHA=gating.alpha, LIMIT=gating.limit, CLOSED=gating.closed,
        DTYPE=DTYPES[a.dtype], HALVES=halves, A_PICKS=picks // len(a),
        B_TRANSPOSED=problem.layout == "NT", EXPERTS=triton.next_power_of_2(experts),
        N_DIVISOR=_divisor(problem.n, 16 if narrows else 8), K_DIVISOR=_divisor(problem.k), **shared,
    )  # fmt: skip
    blocks = min(most, min(picks, picks // config.block_m + experts) * tiles_n)
    launch(grouped, blocks, device, *arguments, num_warps=config.warps, num_stages=config.stages)
    if sums is not None:
        torch.sum(sums, 0, out=call.d_weights)
    return None


def _divisor(size: int, wanted: int = 8) -> int:
    """Triton itself sees only multiples of 16, and a row of 8 elements already allows wide loads."""
    return 1 if size % wanted else wanted


def launch_sort(indices: Tensor, groups: Groups) -> None:
    """`indices` is each pick's expert, as int32."""
    launch(sort, len(groups.starts), indices.device, indices, *groups, indices.numel(), SORT_BLOCK, num_warps=8)


def launch_combine(
    rows: Tensor,
    out: Tensor,
    start: Tensor | None = None,
    more: Tensor | None = None,
    bias: Tensor | None = None,
    indices: Tensor | None = None,
    weights: Tensor | None = None,
) -> None:
    """`out = start + more + Σ (rows[pick] + weights[pick] * bias[indices[pick]])` over a token's picks, in their order.

    All are contiguous, and `start` may be `out`.
    """
    (tokens, width), (height, columns) = out.shape, _COMBINE_TILE
    blocks, given = cdiv(tokens, height) * cdiv(width, columns), (rows, out, start, more, bias, indices, weights)
    launch(combine, blocks, out.device, *given, tokens, width, len(rows) // tokens, _divisor(width), height, columns)


@triton.jit(do_not_specialize=["picks"], do_not_specialize_on_alignment=["indices"])
def sort(indices: tl.tensor, order: tl.tensor, starts: tl.tensor, picks: tl.tensor, BLOCK: tl.constexpr) -> None:
    """A block for each expert counts the picks of the experts before it, and then lists its own."""
    expert, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    before = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, picks, BLOCK):
        before += (tl.load(indices + first + lanes, first + lanes < picks, other=expert) < expert).to(tl.int32)
    place = tl.sum(before, 0)
    tl.store(starts + expert, place)
    for first in range(0, picks, BLOCK):
        own = (tl.load(indices + first + lanes, first + lanes < picks, other=-1) == expert).to(tl.int32)
        tl.store(order + place + tl.cumsum(own, 0) - 1, first + lanes, own == 1)
        place += tl.sum(own, 0)


@triton.jit
def _stored(index: tl.tensor, size: tl.tensor, HALVES: tl.constexpr) -> Any:
    """Where the stack has a feature, if gate and up alternate in `index`."""
    return (index % 2 * (size // 2) + index // 2 if HALVES else index).to(tl.int64)


@triton.jit
def _scattered(base: tl.tensor, rows: tl.tensor, width: tl.tensor, column: tl.tensor, COLUMNS: tl.constexpr) -> Any:
    """Pointers to a tile of a matrix that has a row for each pick, and its mask. A row of -1 is none."""
    columns = column + tl.arange(0, COLUMNS)
    return base + rows.to(tl.int64)[:, None] * width + columns[None, :], (rows >= 0)[:, None] & (columns < width)[
        None, :
    ]


@triton.jit
def _scatter(base: tl.tensor, rows: tl.tensor, width: tl.tensor, column: tl.tensor, tile: tl.tensor) -> None:
    pointers, inside = _scattered(base, rows, width, column, tile.shape[1])
    tl.store(pointers, tile.to(base.dtype.element_ty), inside)


@triton.jit
def _gated(
    pre: tl.tensor,
    ACTIVATION: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    CLOSED: tl.constexpr,
    DTYPE: tl.constexpr,
) -> Any:
    """The gated value, and its derivatives by gate and by up."""
    gate, up = pre.reshape(pre.shape[0], pre.shape[1] // 2, 2).split()
    if LIMIT is None:
        value, slope = activate(gate, ACTIVATION, DTYPE)
        by_gate, by_up = slope * up, value
    else:
        value, slope = activate(tl.minimum(gate, LIMIT, tl.PropagateNan.ALL) * ALPHA, ACTIVATION, DTYPE)
        value *= 1.0 / ALPHA
        by_up = tl.where(tl.abs(up) <= LIMIT if CLOSED else tl.abs(up) < LIMIT, value, 0.0)
        up = tl.maximum(tl.minimum(up, LIMIT, tl.PropagateNan.ALL), -LIMIT, tl.PropagateNan.ALL) + 1.0
        by_gate = tl.where(gate <= LIMIT if CLOSED else gate < LIMIT, slope * up, 0.0)
    return value * up, by_gate, by_up


# fmt: off
@triton.jit(do_not_specialize=["experts", "picks"], do_not_specialize_on_alignment=["weights"])
def grouped(
    a: tl.tensor, b: tl.tensor, out: tl.tensor, order: tl.tensor, starts: tl.tensor,
    experts: tl.tensor, picks: tl.tensor, n: tl.tensor, k: tl.tensor,
    weights: tl.tensor, bias: tl.tensor, pre: tl.tensor, hidden: tl.tensor,
    sums: tl.tensor,  # backward: fp32 [tiles along n, picks], each tile's term of the routing weights' gradient
    ACTIVATION: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr, CLOSED: tl.constexpr, DTYPE: tl.constexpr,
    PRECISION: tl.constexpr, HALVES: tl.constexpr, B_TRANSPOSED: tl.constexpr,
    A_PICKS: tl.constexpr,  # for each row of `a`
    EXPERTS: tl.constexpr, N_DIVISOR: tl.constexpr, K_DIVISOR: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, GROUP_M: tl.constexpr, SUBTILES: tl.constexpr,
) -> None:
    PIECE: tl.constexpr = BLOCK_N // SUBTILES
    n, k = multiple(n, N_DIVISOR), multiple(k, K_DIVISOR)
    each, tiles_n = tl.arange(0, EXPERTS), tl.cdiv(n, BLOCK_N)
    counts = tl.load(starts + each + 1, each < experts, other=0) - tl.load(starts + each, each < experts, other=0)
    tiles = tl.cdiv(counts, BLOCK_M) * tiles_n
    ends = tl.cumsum(tiles, 0)
    for job in range(tl.program_id(0), tl.sum(tiles, 0), tl.num_programs(0)):
        expert, done = tl.sum((ends <= job).to(tl.int32), 0), tl.sum(tl.where(ends <= job, tiles, 0), 0)
        begin, end = tl.load(starts + expert), tl.load(starts + expert + 1)
        tile_m, tile_n = corner(job - done, tl.cdiv(end - begin, BLOCK_M), tiles_n, GROUP_M)
        places = begin + tile_m * BLOCK_M + tl.arange(0, BLOCK_M)
        # A row past the end reads the last one again, which needs no mask and is never stored.
        sources = tl.load(order + tl.minimum(places, end - 1)) // A_PICKS
        depths, columns = tl.arange(0, BLOCK_K), tile_n * BLOCK_N + tl.arange(0, BLOCK_N)
        left = a + sources.to(tl.int64)[:, None] * k + depths[None, :]
        b_row, b_column = (1, k) if B_TRANSPOSED else (n, 1)
        right = b + expert.to(tl.int64) * n * k + _stored(depths, k, HALVES == 1)[:, None] * b_row
        right += _stored(columns, n, HALVES == 2)[None, :] * b_column
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for depth in range(0, k, BLOCK_K):
            inside = depths < k - depth
            one = tl.load(left + depth, inside[None, :], other=0.0)
            down = tl.cast(depth // 2 if HALVES == 1 else depth, tl.int64) * b_row
            other = tl.load(right + down, inside[:, None] & (columns < n)[None, :], other=0.0)
            acc = tl.dot(rounded(one, PRECISION), rounded(other, PRECISION), acc, input_precision=PRECISION)

        rows = tl.load(order + places, places < end, other=-1)
        if ACTIVATION is not None:
            weight = tl.load(weights + rows, rows >= 0, other=0.0)[:, None]
            d_weight = tl.zeros((BLOCK_M,), tl.float32)
        for piece in tl.static_range(SUBTILES):
            column, product = tile_n * BLOCK_N + piece * PIECE, subtile(acc, piece, SUBTILES)
            if ACTIVATION is None:
                _scatter(out, rows, n, column, product)
            elif sums is None:
                if bias is not None:
                    features = column + tl.arange(0, PIECE)
                    held = bias + expert.to(tl.int64) * n + _stored(features, n, HALVES == 2)
                    product += tl.load(held, features < n, other=0.0).to(tl.float32)[None, :]
                if pre is not None:
                    _scatter(pre, rows, n, column, product)
                value, _, _ = _gated(product, ACTIVATION, ALPHA, LIMIT, CLOSED, DTYPE)
                half = tile_n * (BLOCK_N // 2) + piece * (PIECE // 2)
                _scatter(out, rows, multiple(n // 2, N_DIVISOR // 2), half, value * weight)
            else:
                pointers, within = _scattered(pre, rows, 2 * n, 2 * column, 2 * PIECE)
                saved = tl.load(pointers, within, other=0.0).to(tl.float32)
                value, by_gate, by_up = _gated(saved, ACTIVATION, ALPHA, LIMIT, CLOSED, DTYPE)
                d_weight += tl.sum(product * value, 1)
                if hidden is not None:
                    _scatter(hidden, rows, n, column, value * weight)
                product *= weight
                both = tl.join(product * by_gate, product * by_up).reshape(BLOCK_M, 2 * PIECE)
                _scatter(out, rows, 2 * n, 2 * column, both)
        if sums is not None:
            tl.store(sums + tile_n.to(tl.int64) * picks + rows, d_weight, rows >= 0)


@triton.jit(do_not_specialize=["experts"])
def grouped_gradient(
    a: tl.tensor, b: tl.tensor, out: tl.tensor, order: tl.tensor, starts: tl.tensor,
    experts: tl.tensor, m: tl.tensor, n: tl.tensor,
    PRECISION: tl.constexpr, HALVES: tl.constexpr, A_PICKS: tl.constexpr, B_PICKS: tl.constexpr,
    M_DIVISOR: tl.constexpr, N_DIVISOR: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, GROUP_M: tl.constexpr, SUBTILES: tl.constexpr,
) -> None:
    """One block sums all of an expert's picks for a tile, in their order. An expert with none gets zeros."""
    PIECE: tl.constexpr = BLOCK_N // SUBTILES
    m, n = multiple(m, M_DIVISOR), multiple(n, N_DIVISOR)
    tiles_m, tiles_n = tl.cdiv(m, BLOCK_M), tl.cdiv(n, BLOCK_N)
    for job in range(tl.program_id(0), experts * tiles_m * tiles_n, tl.num_programs(0)):
        expert = job // (tiles_m * tiles_n)
        tile_m, tile_n = corner(job % (tiles_m * tiles_n), tiles_m, tiles_n, GROUP_M)
        begin, end = tl.load(starts + expert), tl.load(starts + expert + 1)
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for first in range(begin, end, BLOCK_K):
            places = first + tl.arange(0, BLOCK_K)
            picks, inside = tl.load(order + places, places < end, other=0), (places < end)[:, None]
            rows, columns = tile_m * BLOCK_M + tl.arange(0, BLOCK_M), tile_n * BLOCK_N + tl.arange(0, BLOCK_N)
            left = a + (picks // A_PICKS).to(tl.int64)[:, None] * m + rows[None, :]
            right = b + (picks // B_PICKS).to(tl.int64)[:, None] * n + columns[None, :]
            one = tl.load(left, inside & (rows < m)[None, :], other=0.0)
            other = tl.load(right, inside & (columns < n)[None, :], other=0.0)
            acc = tl.dot(rounded(one, PRECISION).T, rounded(other, PRECISION), acc, input_precision=PRECISION)
        for piece in tl.static_range(SUBTILES):
            down = tile_m * BLOCK_M + tl.arange(0, BLOCK_M)
            across = tile_n * BLOCK_N + piece * PIECE + tl.arange(0, PIECE)
            pointers = out + (expert.to(tl.int64) * m + _stored(down, m, HALVES == 1))[:, None] * n
            pointers += _stored(across, n, HALVES == 2)[None, :]
            tile = subtile(acc, piece, SUBTILES).to(out.dtype.element_ty)
            tl.store(pointers, tile, (down < m)[:, None] & (across < n)[None, :])


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["indices", "weights"])
def combine(
    rows: tl.tensor, out: tl.tensor, start: tl.tensor, more: tl.tensor,
    bias: tl.tensor, indices: tl.tensor, weights: tl.tensor, tokens: tl.tensor, width: tl.tensor,
    TOP_K: tl.constexpr, DIVISOR: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:
    width = multiple(width, DIVISOR)
    tiles_n, shape = tl.cdiv(width, COLUMNS), (tokens, width)
    row, column = tl.program_id(0) // tiles_n * ROWS, tl.program_id(0) % tiles_n * COLUMNS
    total, own = tl.zeros((ROWS, COLUMNS), tl.float32), row + tl.arange(0, ROWS)
    for slot in tl.static_range(TOP_K):
        total += read(Matrix(rows + slot * width, TOP_K * width, 1), shape, row, column, ROWS, COLUMNS).to(tl.float32)
        if bias is not None:
            expert = tl.load(indices + own * TOP_K + slot, own < tokens, other=-1)
            pointers, inside = _scattered(bias, expert, width, column, COLUMNS)
            weight = tl.load(weights + own * TOP_K + slot, own < tokens, other=0.0)
            total += weight[:, None] * tl.load(pointers, inside, other=0.0).to(tl.float32)
    if more is not None:
        total += read(Matrix(more, width, 1), shape, row, column, ROWS, COLUMNS).to(tl.float32)
    if start is not None:
        total += read(Matrix(start, width, 1), shape, row, column, ROWS, COLUMNS).to(tl.float32)
    write(Matrix(out, width, 1), shape, row, column, total)
# fmt: on
