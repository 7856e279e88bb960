"""The one description of a layer: its weights, and what it does with a chunk of tokens in each direction.

Its FLOPs, its modelled time and the tuner's problems all follow from this.
"""

from collections.abc import Sequence
from enum import Enum, auto
from typing import Literal, NamedTuple

Kind = Literal["all_reduce", "all_gather", "reduce_scatter", "broadcast"]


class Needed(Enum):
    """When a chunk needs the result of a transfer."""

    NEXT = auto()  # by its next step
    BY_WEIGHTS = auto()  # only by the weights' gradients, which come after every chunk, so it goes straight on
    LAST = auto()  # only by a closing add or cast, which can wait until all else is launched


class Gemm(NamedTuple):
    """`[tokens, inputs]` to `[tokens, outputs]`. It is also the shape of the weight."""

    outputs: int
    inputs: int

    @property
    def reversed(self) -> "Gemm":
        """The GEMM that gives its input's gradient."""
        return Gemm(self.inputs, self.outputs)


def _joined(weights: Sequence[Gemm]) -> Gemm:
    """Projections of one input share a launch, and so do their terms of its gradient."""
    return Gemm(sum(weight.outputs for weight in weights), weights[0].inputs)


class Elementwise(NamedTuple):
    """A norm, an add or a cast, whose time is that of its memory traffic."""

    bytes_per_token: float


class Send(NamedTuple):
    kind: Kind
    needed: Needed


Step = Gemm | Elementwise | Send


class Stage(NamedTuple):
    """One run of the pipeline."""

    steps: tuple[Step, ...]  # of each chunk
    weights: tuple[Gemm, ...] = ()  # whose gradients follow, over all tokens
    whole: bool = False  # it is not cut, and sends nothing


class Work(NamedTuple):
    """One rank's part of a layer. A schedule goes by the widest rank's, so that it is the same on all of them."""

    layer: str  # "column", "row", "mlp" or "block"
    hidden: int
    widths: tuple[int, ...]  # of the shards: one for each of a column layer's weights; a block's o_proj, then its MLP
    ranks: int
    gated: bool = False
    sequence_parallel: bool = False
    itemsize: int = 2
    reduce_itemsize: int = 2
    # How it runs, as `ways.Way` sets it.
    peer: bool = False
    copies: bool = False  # what has to outlast the peer buffer is copied out of it by a kernel of its own
    last_only: bool = False

    @property
    def slices(self) -> int:
        """How many ranks' tokens a shard is applied to: each rank holds a slice under sequence parallelism."""
        return self.ranks if self.sequence_parallel else 1

    def weights(self) -> tuple[Gemm, ...]:
        """In the order of the op's `Linear`s."""
        if self.layer == "column":
            return tuple(Gemm(width, self.hidden) for width in self.widths)
        row, first = (Gemm(self.hidden, self.widths[0]),), Gemm(self.widths[-1], self.hidden)
        mlp = (first, first, first.reversed) if self.gated else (first, first.reversed)
        return {"row": row, "mlp": mlp, "block": row + mlp}[self.layer]

    def message_bytes(self, kind: str, tokens: int) -> int:
        return tokens * self.hidden * (self.itemsize if kind == "all_gather" else self.reduce_itemsize)

    def norm(self, tensors: int) -> Elementwise:
        """A kernel that reads and writes this many full-width tensors in all."""
        return Elementwise(tensors * self.hidden * self.itemsize / self.slices)

    def forward(self) -> tuple[Stage, ...]:
        weights, gather = self.weights(), self._gather(Needed.NEXT)
        if self.layer == "column":
            return (Stage((*gather, _joined(weights))),)
        if self.layer == "row":
            return (Stage((*weights, *self._reduce())),)
        *firsts, down = weights[self.layer == "block" :]
        mlp = (*gather, _joined(firsts), down)
        if self.last_only:
            return Stage(mlp[:1], whole=True), Stage((down, *self._reduce()))
        if self.layer == "mlp":
            return (Stage((*mlp, *self._reduce())),)
        add_and_norm = self.norm(4)
        return (Stage((weights[0], *self._send_sum(Needed.NEXT), add_and_norm, *mlp, *self._reduce(residual=True))),)

    def backward(self) -> tuple[Stage, ...]:
        """With every weight trained. A rank saves only its slice of an input, and gathers it again for the weights."""
        weights, dy, x = self.weights(), self._gather(Needed.NEXT, True), self._gather(Needed.BY_WEIGHTS, True)
        if self.layer == "column":
            return (Stage((*x, _joined(weights).reversed, *self._reduce()), weights),)
        row = Stage((*dy, weights[0].reversed), weights[:1])
        if self.layer == "row":
            return (row,)
        *firsts, down = weights[self.layer == "block" :]
        mlp = Stage((*dy, *x, down.reversed, _joined(firsts).reversed, *self._reduce()), (down, *firsts))
        return (mlp,) if self.layer == "mlp" else (mlp, Stage((self.norm(4),)), row)

    def _gather(self, needed: Needed, kept: bool = False) -> tuple[Step, ...]:
        copy = (Elementwise(2 * self.hidden * self.itemsize),) if kept and self.copies else ()
        return (Send("all_gather", needed), *copy) if self.slices > 1 else ()

    def _send_sum(self, needed: Needed) -> tuple[Step, ...]:
        return (Send("reduce_scatter" if self.sequence_parallel else "all_reduce", needed),) if self.ranks > 1 else ()

    def _reduce(self, residual: bool = False) -> tuple[Step, ...]:
        """A layer's last sum, and the add, cast or copy after it that `Flow.reduce` cannot put in a kernel."""
        adds = residual and (self.sequence_parallel or self.reduce_itemsize <= 2)
        copies = self.copies and not self.sequence_parallel
        if self.ranks == 1 or not (adds or copies or self.reduce_itemsize != self.itemsize):
            return self._send_sum(Needed.LAST)
        moved = self.hidden * (self.reduce_itemsize + (1 + adds) * self.itemsize) / self.slices
        return (*self._send_sum(Needed.LAST), Elementwise(moved))
