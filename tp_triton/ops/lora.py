"""LoRA as more columns of K. With `s` the scale, and `x` the full input of column layers or a row layer's shard:

    forward     u = s x Aᵀ      y = [x u] [W B]ᵀ
    backward    du = s dy B     dx = [dy du] [W; A]     dA = duᵀ x     dB = dyᵀ u

A row layer's `u` and a column layer's `du` are partial, and the layer's own reduction sums their
products. So the replicated factor gets only this rank's term of its gradient, and the caller sums those.
Under sequence parallelism a rank has only its own tokens of a column layer's `x`. Unless a weight's gradient has them
all gathered again, `du` is reduced and scattered to meet them, which is far less to send.

Under dropout, `x` is masked inside the thin products, and the mask keeps `du A` out of the GEMM that gives `dx`.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tp_triton.comm.pipeline import Program, Transfer
from tp_triton.compute.backend import backend_for
from tp_triton.compute.operands import new_factors
from tp_triton.kernels.lora import MASK_STEPS, Factors, Mask, padded
from tp_triton.kernels.pitch import transposed
from tp_triton.ops.checks import check_device
from tp_triton.ops.flow import Flow, Term
from tp_triton.ops.parallel import Parallel
from tp_triton.ops.tensors import Adapter, Adapters, Linear
from tp_triton.ops.tokens import Chunk, take
from tp_triton.schedule.work import Needed


def of(adapters: Adapters | None, places: range) -> list[Adapter | None]:
    """Those of some of an op's linear layers."""
    return [None if adapters is None else adapters.each[place] for place in places]


def check(adapters: Adapters | None, linears: Sequence[Linear], packed: int | None = None) -> None:
    """A kernel would read past the end of a factor that is too small. The layer at `packed` may share its adapter."""
    for place, adapter in enumerate(of(adapters, range(len(linears)))):
        if adapter is not None:
            weight, (a, b) = linears[place].weight, adapter
            check_device(weight, a, "a LoRA factor")
            check_device(weight, b, "a LoRA factor")
            covers = b.shape[0] == weight.shape[0] or (place == packed and b.shape[0] == 2 * weight.shape[0])
            if not covers or a.shape != (b.shape[1], weight.shape[1]):
                raise ValueError(
                    f"LoRA factors whose shards have the shapes {list(a.shape)} and {list(b.shape)} do not fit a "
                    f"weight whose shard is {list(weight.shape)}"
                )


def trains(adapters: Adapters | None, places: range, factor: int) -> bool:
    """Whether any of those layers' A (0) or B (1) is to get a gradient."""
    return any([adapter is not None and adapter[factor].requires_grad for adapter in of(adapters, places)])


def new_low(like: Tensor, tokens: int, adapters: Adapters | None, places: range) -> Tensor | None:
    """Room for `u`, with the layers' adapters side by side."""
    total = sum(padded(adapter.a.shape[0]) for adapter in of(adapters, places) if adapter is not None)
    return like.new_empty((tokens, total)) if total else None


class _Member(NamedTuple):
    place: int  # among the op's linear layers
    adapter: Adapter
    outputs: list[tuple[int, slice]]  # the group's layers that it adds to, each with its rows of B
    start: int  # among the columns of `u`
    scale: float
    rate: float

    @property
    def columns(self) -> slice:
        return slice(self.start, self.start + len(self.adapter.a))

    @property
    def room(self) -> slice:
        """Its columns, and the zeros after them."""
        return slice(self.start, self.start + padded(len(self.adapter.a)))


class Group:
    """The adapters of the linear layers that read one input, in one pass. They share each thin GEMM."""

    def __init__(
        self, flow: Flow, parallel: Parallel, adapters: Adapters, places: range, weights: Sequence[Tensor], low: Any
    ) -> None:
        """`low` is `u` for all the tokens, in gathered order, or None in inference."""
        assert parallel.scales is not None and parallel.rates is not None
        self.flow, self.weights, self.low, self.seed = flow, weights, low, adapters.seed
        self.members: list[_Member] = []
        self.total = 0
        for number, (place, adapter) in enumerate(zip(places, of(adapters, places))):
            if adapter is None:
                continue
            width, rate = len(weights[number]), parallel.rates[place]
            outputs = [(number, slice(0, width))]
            if len(adapter.b) > width:  # gate and up are one layer
                outputs.append((number + 1, slice(width, 2 * width)))
            scale = parallel.scales[place] / (1 - rate) if rate < 1 else 0.0
            self.members.append(_Member(place, adapter, outputs, self.total, scale, rate))
            self.total = self.members[-1].room.stop
        self.drops = any(member.rate for member in self.members)
        self.stream = 0  # added to a member's place, for its mask

    def _pack(self, adapters: Sequence[Adapter], backward: bool) -> tuple[Tensor, list[Tensor]]:
        """Every A stacked, `[total, inputs]`, and for each layer its rows of a block-diagonal B, `[total, width]`.

        The scale goes into the one that the thin GEMM reads. The other is laid out as the weight that it follows.
        """
        weight, widths = self.weights[0], [len(weight) for weight in self.weights]
        layers = [Factors(None, None, width) for width in widths]
        for member, (a, b) in zip(self.members, adapters):
            scales = (1.0, member.scale) if backward else (member.scale, 1.0)
            for part, (number, rows) in enumerate(member.outputs):
                own = None if part else a.contiguous()
                layers[number] = Factors(own, take(b, rows).contiguous(), widths[number], member.start, *scales)
        stacked = new_factors(weight, 1, self.total, weight.shape[1], backward and transposed(weight))[0]
        diagonal = new_factors(weight, len(widths), self.total, max(widths), backward or not transposed(weight))
        backend_for(weight).pack(stacked, diagonal.mT, layers)
        return stacked, [diagonal[number, :, :width] for number, width in enumerate(widths)]

    @cached_property
    def _places(self) -> Tensor:
        return self.flow.tokens.places(self.seed.device)

    def _masked(self, member: _Member, wide: Tensor, low: Tensor, a: Tensor, places: Tensor, result: str) -> None:
        self.flow.pipeline.before_gemm()
        mask = Mask(self.seed, places, self.stream + member.place, round(member.rate * MASK_STEPS))
        backend_for(wide).masked(wide, low, a, mask, result)


class Forward(Group):
    @cached_property
    def _packed(self) -> tuple[Tensor, list[Tensor]]:
        return self._pack([member.adapter for member in self.members], backward=False)

    def term(self, x: Tensor, rows: slice) -> Term:
        """What the layers' products gain from `x`, which is those `rows` of their input."""
        stacked, factors = self._packed
        low = x.new_empty((len(x), self.total)) if self.low is None else take(self.low, rows)
        if self.drops:
            for member in self.members:
                self._masked(member, x, low[:, member.room], stacked[member.room], take(self._places, rows), "low")
        else:
            self.flow.matmul(x, stacked.t(), low)
        return Term(low, factors)


class Backward(Group):
    _held: Tensor | None = None  # `du` summed over the ranks, for this rank's own tokens

    @property
    def scatters(self) -> bool:
        """Whether `scatter` can stand in for a gathering of `x`. In fp16, each rank has scaled `du` in its own way."""
        return self.flow.scattered and self.weights[0].dtype != torch.float16

    def scatter(self, chunk: Chunk) -> Program:
        """After the chunk's `term`. `gradients` then takes only this rank's tokens of `x`."""
        flow = self.flow
        if self._held is None:
            shape = flow.tokens.total // flow.tokens.slices, self.total
            self._held = self._d_low.new_empty(shape, dtype=flow.reduce_dtype)
        source = take(self._d_low, chunk.rows).to(flow.reduce_dtype)
        yield Transfer("reduce_scatter", take(self._held, chunk.held), source, Needed.BY_WEIGHTS)

    def wants(self, d: Adapters | None, factor: int) -> bool:
        """Whether any A (0) or B (1) gets a gradient."""
        return any(self._gradient(d, member)[factor] is not None for member in self.members)

    def _gradient(self, d: Any, member: _Member) -> Adapter:
        return d.each[member.place]

    @cached_property
    def _sizes(self) -> list[Tensor | None]:
        """B starts at zero and stays small, so in fp16 `du` would underflow where peft's fp32 does not.

        So each wider B is divided by the size of its columns, and its A and A's gradient are multiplied by that.
        """
        return [
            (torch.linalg.vector_norm(b, dtype=torch.float32) * (abs(scale) / len(a) ** 0.5)).clamp_(2**-24, 1)
            if self.weights[0].dtype == torch.float16 != b.dtype
            else None
            for _, (a, b), _, _, scale, _ in self.members
        ]

    @cached_property
    def _packed(self) -> tuple[Tensor, list[Tensor]]:
        adapters = [
            member.adapter if size is None else Adapter(member.adapter.a * size, member.adapter.b / size)
            for member, size in zip(self.members, self._sizes)
        ]
        return self._pack(adapters, backward=True)

    @cached_property
    def _d_low(self) -> Tensor:
        return self.weights[0].new_empty((self.flow.tokens.total, self.total))

    def term(self, grads: Sequence[Tensor], rows: slice) -> Term:
        """What the input's gradient gains from those `rows` of each layer's. A's gradient needs it for every row."""
        (stacked, factors), d_low = self._packed, take(self._d_low, rows)
        adapted = [number for member in self.members for number, _ in member.outputs]
        self.flow.add_up([(grads[number], factors[number].t()) for number in adapted], d_low)
        if not self.drops:
            return Term(d_low, [stacked])

        def add(dx: Tensor) -> None:
            for member in self.members:
                self._masked(member, dx, d_low[:, member.room], stacked[member.room], take(self._places, rows), "wide")

        return Term(add=add)

    def gradients(self, x: Any, grads: Sequence[Tensor], d: Adapters | None) -> list[Callable[[], None]]:
        """The steps for `Flow.run` that compute those that are wanted: each B's, and then the A's."""
        steps: list[Callable[[], None]] = []
        wanted = []
        for number, member in enumerate(self.members):
            d_a, d_b = self._gradient(d, member)
            for output, rows in () if d_b is None else member.outputs:
                steps.append(partial(self.flow.matmul, grads[output].t(), self.low[:, member.columns], take(d_b, rows)))
            if d_a is not None:
                wanted.append((number, d_a))
        if self.drops:  # each has a mask of its own
            return steps + [partial(self._a_gradients, x, [one]) for one in wanted]
        return [*steps, partial(self._a_gradients, x, wanted)] if wanted else steps

    def _a_gradients(self, x: Tensor, wanted: Sequence[tuple[int, Tensor]]) -> None:
        """In one pass over `x`, for the members of those numbers."""
        first, d_first = self.members[wanted[0][0]], wanted[0][1]
        flow, d_low = self.flow, self._d_low if self._held is None else self._held.to(x.dtype)
        if self.drops:
            places = self._places if self._held is None else flow.tokens.held_places(x.device, flow.link.rank)
            self._masked(first, x, d_low[:, first.columns], d_first, places, "a")
        elif len(d_first) == self.total:
            flow.matmul(d_low.t(), x, d_first)
        else:
            dtype = max((d_a.dtype for _, d_a in wanted), key=lambda dtype: dtype.itemsize)
            flow.matmul(d_low.t(), x, stacked := x.new_empty((self.total, x.shape[1]), dtype=dtype))
            for number, d_a in wanted:
                d_a.copy_(stacked[self.members[number].columns])
        for number, d_a in wanted:
            if (size := self._sizes[number]) is not None:
                d_a.mul_(size)


class Lora(NamedTuple):
    """An op's adapters in one call."""

    flow: Flow
    parallel: Parallel
    adapters: Adapters | None

    def forward(self, first: int, linears: Sequence[Linear], low: Tensor | None, row: bool = False) -> Forward | None:
        """For `linears`, of which the first has that place in the op. None if they have no adapter."""
        return self._group(Forward, first, linears, low, row)

    def backward(self, first: int, linears: Sequence[Linear], low: Tensor | None, row: bool = False) -> Backward | None:
        return self._group(Backward, first, linears, low, row)

    def _group(self, kind: type[Group], first: int, linears: Sequence[Linear], low: Tensor | None, row: bool) -> Any:
        if self.adapters is None or not any(of(self.adapters, places := range(first, first + len(linears)))):
            return None
        group = kind(self.flow, self.parallel, self.adapters, places, [linear.weight for linear in linears], low)
        if row:  # each rank has other features, so it needs another mask
            group.stream = len(self.adapters.each) * self.flow.link.rank
        return group
