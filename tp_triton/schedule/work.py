"""The one description of a layer: its weights, and what it does with a chunk of tokens in each direction.

Its FLOPs, its modelled time and the tuner's problems all follow from this.
"""

from collections.abc import Sequence
from enum import Enum, auto
from itertools import pairwise
from typing import Literal, NamedTuple

from tp_triton.kernels.lora import padded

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


class Mixture(NamedTuple):
    experts: int
    top_k: int
    width: int  # of one expert's shard


class Grouped(NamedTuple):
    """A GEMM with a weight for each expert, and a row for each token and each expert that it is routed to."""

    weight: Gemm
    mixture: Mixture


class Gradient(NamedTuple):
    """A weight's, over all tokens, or over one of so many `slices` of them."""

    weight: Gemm | Grouped
    slices: int = 1


class _Group(NamedTuple):
    """Projections of one input share a launch, and so do their terms of its gradient."""

    weights: Sequence[Gemm]
    ranks: Sequence[int]  # of their adapters, with the padding

    @property
    def joined(self) -> Gemm:
        return Gemm(sum(weight.outputs for weight in self.weights), self.weights[0].inputs)


class Elementwise(NamedTuple):
    """A norm, an add or a cast, whose time is that of its memory traffic."""

    bytes_per_token: float
    kernels: int = 1  # several small ones of PyTorch's, which together cost the host as much as one launch of ours


class Send(NamedTuple):
    kind: Kind
    needed: Needed
    width: int = 0  # of a message that is not as wide as the layer. Those go by the process group.


Step = Gemm | Grouped | Elementwise | Send
PRODUCTS = Gemm, Grouped, Gradient
# From a router's logits to tokens sorted by expert, and back. These are Mixtral's. Each moves a few bytes a token.
_ROUTER_KERNELS, _ROUTER_BACKWARD_KERNELS = 9, 12
# Each takes 3 to 5 us on a CPU, and is assumed to take 10 more to launch, where a GEMM's launch is taken to be 45.
_KERNELS_A_LAUNCH = 3


class Stage(NamedTuple):
    """One run of the pipeline."""

    steps: tuple[Step, ...]  # of each chunk
    weights: tuple[Gradient, ...] = ()  # which follow the chunks
    whole: bool = False  # it is not chunked, and sends nothing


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
    frozen: bool = False  # the weights have no gradients
    adapters: tuple[int, ...] = ()  # LoRA's rank for each of the weights, or 0
    dropout: bool = False  # of the adapters' inputs
    mixture: Mixture | None = None  # a block's experts. Its MLP is then the shared one, which may have no width.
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

    def products(self) -> tuple[Gemm, ...]:
        """What a token is multiplied by: the `weights`, and then the router and its experts' two."""
        if (mixture := self.mixture) is None:
            return self.weights()
        inner = Gemm(mixture.top_k * mixture.width, self.hidden)
        return *self.weights(), Gemm(mixture.experts, self.hidden), Gemm(2 * inner.outputs, self.hidden), inner.reversed

    @property
    def keeps_chunks(self) -> bool:
        """Whether backward takes the forward pass's chunks: for the saved shards' order, or for the router's bits."""
        return self.sequence_parallel or (self.frozen and self.mixture is not None)

    def message_bytes(self, kind: str, tokens: int, width: int = 0) -> int:
        return tokens * (width or self.hidden) * (self.itemsize if kind == "all_gather" else self.reduce_itemsize)

    def norm(self, tensors: int) -> Elementwise:
        """A kernel that reads and writes this many full-width tensors in all."""
        return Elementwise(tensors * self.hidden * self.itemsize / self.slices)

    def forward(self) -> tuple[Stage, ...]:
        groups, gather = self._groups(), self._gather(Needed.NEXT)
        if self.layer == "column":
            return (*self._packing(), Stage((*gather, *self._product(groups[0]))))
        if self.layer == "row":
            return (*self._packing(), Stage((*self._product(groups[0]), *self._reduce())))
        firsts, down = (self._product(group) for group in groups[-2:])
        if self.last_only:
            return (*self._packing(), Stage(firsts, whole=True), Stage((*down, *self._reduce())))
        mlp = (*gather, *firsts, *self._experts(), *down, *self._reduce(residual=self.layer == "block"))
        if self.layer == "mlp":
            return (*self._packing(), Stage(mlp))
        add_and_norm = self.norm(4)
        return (*self._packing(), Stage((*self._product(groups[0]), *self._send_sum(Needed.NEXT), add_and_norm, *mlp)))

    def backward(self) -> tuple[Stage, ...]:
        """With every adapter trained, and every weight unless they are `frozen`.

        A rank saves only its slice of an input, and gathers it again for the weights' gradients. For those of LoRA's A
        alone, it is sent its slice of the thin `du` instead.
        """
        groups, dy = self._groups(), self._gather(Needed.NEXT, True)
        whole = not self.sequence_parallel and self.frozen  # of what has no transfer, in a pass that may be chunked
        x = () if self.frozen else self._gather(Needed.BY_WEIGHTS, True)
        slices = self.slices if self.frozen else 1  # of the tokens, for the gradient of a column layer's A
        if self.layer == "column":
            steps = (*x, *self._input_gradient(groups[0], slices), *self._reduce())
            return (Stage(steps, self._weights(groups[0]) + self._factors(groups[0], slices)), *self._packing())
        row = Stage((*dy, *self._input_gradient(groups[0])), self._weights(groups[0]) + self._factors(groups[0]), whole)
        if self.layer == "row":
            return (row, *self._packing())
        firsts, down = groups[-2:]
        experts, stacks = self._experts_backward()
        if self.mixture is not None:  # the router reads all the tokens again
            x, slices = self._gather(Needed.NEXT, True), 1
        mlp = Stage(
            (*dy, *x, *self._input_gradient(down), *experts, *self._input_gradient(firsts, slices), *self._reduce()),
            stacks + self._weights(down) + self._weights(firsts) + self._factors(down) + self._factors(firsts, slices),
        )
        rest = (Stage((self.norm(4),), whole=whole), row) if self.layer == "block" else ()
        return (mlp, *rest, *self._packing())

    def _routing(self, mixture: Mixture, kernels: int) -> tuple[Step, ...]:
        small = Elementwise(8 * mixture.experts * _KERNELS_A_LAUNCH, _KERNELS_A_LAUNCH)
        return Gemm(mixture.experts, self.hidden), *[small] * (kernels // _KERNELS_A_LAUNCH)

    def _combining(self, mixture: Mixture, terms: int) -> Elementwise:
        return Elementwise((mixture.top_k + 1 + terms + (self.widths[-1] > 0)) * self.hidden * self.itemsize)

    def _experts(self) -> tuple[Step, ...]:
        if (mixture := self.mixture) is None:
            return ()
        first, out = Gemm(2 * mixture.width, self.hidden), Gemm(self.hidden, mixture.width)
        routing = self._routing(mixture, _ROUTER_KERNELS)
        return *routing, Grouped(first, mixture), Grouped(out, mixture), self._combining(mixture, 0)

    def _experts_backward(self) -> tuple[tuple[Step, ...], tuple[Gradient, ...]]:
        """A chunk's steps, and the weights' gradients. The router runs again, after a sum of fp32 numbers."""
        if (mixture := self.mixture) is None:
            return (), ()
        first, out = Gemm(2 * mixture.width, self.hidden), Gemm(self.hidden, mixture.width)
        total = [Send("all_reduce", Needed.NEXT, 4 * mixture.top_k // self.reduce_itemsize)] if self.ranks > 1 else []
        router = Gemm(mixture.experts, self.hidden)
        steps = (
            Grouped(out.reversed, mixture), *total, *self._routing(mixture, _ROUTER_KERNELS + _ROUTER_BACKWARD_KERNELS),
            router.reversed, *([] if self.frozen else [router]), Grouped(first.reversed, mixture),
            self._combining(mixture, 1),
        )  # fmt: skip
        return steps, () if self.frozen else (Gradient(Grouped(out, mixture)), Gradient(Grouped(first, mixture)))

    def _groups(self) -> list[_Group]:
        weights = self.weights()
        ranks, last = [padded(rank) for rank in self.adapters or [0] * len(weights)], len(weights) - 1
        edges = {"mlp": (0, last), "block": (0, 1, last)}.get(self.layer, (0,))
        return [_Group(weights[start:stop], ranks[start:stop]) for start, stop in pairwise((*edges, len(weights)))]

    def _packing(self) -> tuple[Stage, ...]:
        """One short kernel for each group that has an adapter."""
        count = sum(any(group.ranks) for group in self._groups())
        return (Stage((Elementwise(0),) * count, whole=True),) if count else ()

    def _masked(self, group: _Group, passes: int) -> tuple[Step, ...]:
        """Under dropout, each adapter makes passes of its own over its input or that input's gradient."""
        return tuple(Elementwise(passes * group.joined.inputs * self.itemsize) for rank in group.ranks if rank)

    def _is_absent(self, group: _Group) -> bool:
        return self.mixture is not None and 0 in group.joined

    def _product(self, group: _Group) -> tuple[Step, ...]:
        (outputs, inputs), total = group.joined, sum(group.ranks)
        if self._is_absent(group):
            return ()
        thin = self._masked(group, 1) if self.dropout or not total else (Gemm(total, inputs),)
        return (*thin, Gemm(outputs, inputs + total))

    def _input_gradient(self, group: _Group, slices: int = 1) -> tuple[Step, ...]:
        (outputs, inputs), total = group.joined, sum(group.ranks)
        if not total:
            return () if self._is_absent(group) else (Gemm(inputs, outputs),)
        thin: tuple[Step, ...] = (Gemm(total, sum(weight.outputs for weight, rank in zip(*group) if rank)),)
        if slices > 1:
            thin += (Send("reduce_scatter", Needed.BY_WEIGHTS, total),)
        if self.dropout:
            return (*thin, Gemm(inputs, outputs), *self._masked(group, 2))
        return (*thin, Gemm(inputs, outputs + total))

    def _weights(self, group: _Group) -> tuple[Gradient, ...]:
        return () if self.frozen or self._is_absent(group) else tuple(map(Gradient, group.weights))

    def _factors(self, group: _Group, slices: int = 1) -> tuple[Gradient, ...]:
        """Each B's, and then the A's."""
        each_b = [Gradient(Gemm(weight.outputs, rank)) for weight, rank in zip(*group) if rank]
        stacks = group.ranks if self.dropout else [sum(group.ranks)]
        return (*each_b, *(Gradient(Gemm(rank, group.joined.inputs), slices) for rank in stacks if rank))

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
