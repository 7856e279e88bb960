"""A block whose MLP is a mixture of experts, each split by width. It adds the experts to each chunk of `block`.

    y = h + scale * shared(x) + Σ weight * expert(x)          with x = norm(h), and the sum over a token's picks

The shared expert is the block's own MLP, which has no width if there is none. Every rank routes all the tokens.
Backward, the routing weights' gradient is summed over the ranks first, so the router's own is complete on each.
"""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tp_triton import trace
from tp_triton.comm.pipeline import Program, Transfer
from tp_triton.compute.backend import backend_for
from tp_triton.compute.grouped import grouped
from tp_triton.compute.grouped_torch import in_halves
from tp_triton.kernels import launcher
from tp_triton.kernels.grouped import Gating, Grouped, Groups
from tp_triton.ops import block, flops, mlp, parallel, routers
from tp_triton.ops.checks import autocast, check_device
from tp_triton.ops.flow import Flow, Rest
from tp_triton.ops.library import Op, Results
from tp_triton.ops.parallel import Description
from tp_triton.ops.routers import Routed
from tp_triton.ops.tensors import Adapters, Block, Experts, Router
from tp_triton.ops.tokens import Chunk, take, take_any
from tp_triton.schedule.work import Mixture


class Inputs(NamedTuple):
    block: block.Inputs
    experts: Experts
    router: Router


class Mixing(NamedTuple):
    code: int  # the router's, from `routers.register`
    top_k: int
    width: int  # of an expert on the widest rank
    gate_activation: str  # with the next three, a `Gating`
    alpha: float = 1.0
    limit: float | None = None
    closed: bool = True
    transposed: bool = False  # an expert's weights are `[in, out]`
    alternating: bool = False  # gate and up do, feature by feature
    autocast: bool = False  # the router runs under it, to the GEMMs' dtype
    logits: torch.dtype | None = None  # if the router's logits are a second result, for all the tokens


class Settings(NamedTuple):
    block: block.Settings
    mixing: Mixing


class Saved(NamedTuple):
    """The first four are in gathered order."""

    indices: Tensor
    weights: Tensor
    pre: Tensor  # `[picks, 2 * width]`
    scales: Tensor | None
    block: block.Saved


def _stacks(experts: Experts, mixing: Mixing) -> list[Any]:
    """The two weights, or their gradients, as `[experts, in, out]`."""
    return [weight if weight is None or mixing.transposed else weight.mT for weight in experts[:2]]


def _work_of(inputs: Inputs, settings: Settings, width: int) -> Description:
    call, count = block.describe(inputs.block, settings.block), len(inputs.experts.first)
    return call._replace(work=call.work._replace(mixture=Mixture(count, settings.mixing.top_k, width)))


def describe(inputs: Inputs, settings: Settings) -> Description:
    return _work_of(inputs, settings, _stacks(inputs.experts, settings.mixing)[1].shape[1])


def _new_routing(inputs: Inputs, mixing: Mixing, tokens: int) -> Routed:
    like = inputs.block.attended
    wide = torch.promote_types(like.dtype, torch.float32)
    weights, indices = (like.new_empty((tokens, mixing.top_k), dtype=dtype) for dtype in (wide, torch.int32))
    return Routed(None, weights, indices, None if inputs.router.shared_gate is None else weights.new_empty((tokens, 1)))


def allocate(inputs: Inputs, settings: Settings, save: bool) -> tuple[Results, Saved | None]:
    (results, saved), mixing, like = block.allocate(inputs.block, settings.block, save), settings.mixing, inputs.block.x
    tokens, first = prod(like.shape[:-1]) * settings.block.parallel.slices, _stacks(inputs.experts, mixing)[0]
    if mixing.logits is not None:
        results = [*results, like.new_empty((tokens, first.shape[0]), dtype=mixing.logits)]
    if saved is None:
        return results, None
    routed, pre = _new_routing(inputs, mixing, tokens), first.new_empty((tokens * mixing.top_k, first.shape[2]))
    return results, Saved(routed.indices, routed.weights, pre, routed.scales, saved)


class _Experts:
    """What a call's two passes have in common."""

    def __init__(self, flow: Flow, inputs: Inputs, mixing: Mixing) -> None:
        self.flow, self.inputs, self.mixing = flow, inputs, mixing
        self.experts = Experts._make(None if tensor is None else tensor.contiguous() for tensor in inputs.experts)
        self.first, self.out = _stacks(self.experts, mixing)
        self.gating = Gating(mixing.gate_activation, mixing.alpha, mixing.limit, mixing.closed)
        self.backend, self.is_first_rank = backend_for(self.first), flow.link.rank == 0

    def picks(self, rows: slice) -> slice:
        return slice(rows.start * self.mixing.top_k, rows.stop * self.mixing.top_k)

    def halves(self, axis: int) -> int:
        return 0 if self.mixing.alternating else axis

    def sorted(self, indices: Tensor) -> Groups:
        groups = Groups(indices.new_empty(indices.numel()), indices.new_empty(len(self.first) + 1))
        self.backend.sort(indices, groups)
        return groups

    def multiply(self, call: Grouped) -> None:
        """A rank with an empty shard must call it too, as it must `Flow.matmul`."""
        grouped(call._replace(spare_sms=self.flow.before_gemm(call.a)))


class _Forward(_Experts):
    def __init__(self, flow: Flow, inputs: Inputs, mixing: Mixing, saved: Saved | None, logits: Tensor | None) -> None:
        super().__init__(flow, inputs, mixing)
        self.saved, self.logits = saved, logits

    def __call__(self, chunk: Chunk, x: Tensor, shared: Tensor) -> Rest:
        """`x` has all ranks' rows of the chunk, and `shared` is the shared expert's activated shard."""
        saved, mixing, pre = self.saved, self.mixing, None
        if saved is None:
            routed = _new_routing(self.inputs, mixing, len(x))
        else:
            routed = Routed(
                None, *(take_any(each, chunk.rows) for each in (saved.weights, saved.indices, saved.scales))
            )
            pre = take(saved.pre, self.picks(chunk.rows))
        given = mixing.code, mixing.autocast, x, *self.inputs.router, take_any(self.logits, chunk.rows), *routed[1:]
        if (watcher := launcher.this_thread.watcher) is not None:
            watcher.call(routers.route, *given)
        elif trace.this_thread.rehearsing:  # whose backward pass may go on to index by them
            routed.indices.zero_()
        else:
            routers.route(*given)
        if routed.scales is not None:
            shared.mul_(routed.scales)
        groups, weights = self.sorted(routed.indices), routed.weights.view(-1)
        hidden, rows = (x.new_empty((len(weights), width)) for width in self.out.shape[1:])
        bias = self.experts.first_bias
        self.multiply(Grouped(groups, x, self.first, hidden, self.halves(2), self.gating, weights, bias, pre))
        self.multiply(Grouped(groups, hidden, self.out, rows))
        biased = self.is_first_rank and self.experts.out_bias is not None
        terms = [(rows, self.experts.out_bias, routed.indices, weights) if biased else (rows,)]

        def add(out: Tensor, start: Tensor | None) -> None:
            rows, *bias = terms.pop()  # so that they are freed before the transfer
            self.backend.combine(rows, out, start, None, *bias)

        return add


def forward(inputs: Inputs, settings: Settings, results: Results, saved: Saved | None) -> None:
    call, (y, *wanted) = _work_of(inputs, settings, settings.mixing.width), results
    replicated = block.replicated(inputs.block) | {"the router's weight": inputs.router.first}
    flow = parallel.begin(call, settings.block.parallel, inputs.block.x, parallel.forward_pass(saved), replicated)
    logits, restore = flow.tokens.in_gathered_order(wanted)
    mix = _Forward(flow, inputs, settings.mixing, saved, logits[0] if logits else None)
    block.run_forward(flow, inputs.block, settings.block, y, None if saved is None else saved.block, mix)
    restore()


class _Backward(_Experts):
    """It is an `mlp.Beside`."""

    def __init__(
        self, flow: Flow, inputs: Inputs, mixing: Mixing, saved: Saved, d: Inputs, routed: list[Chunk], d_logits: Any
    ) -> None:
        """`routed` are the chunks of the forward pass. Those of this one are the same, or it has only one."""
        super().__init__(flow, inputs, mixing)
        self.saved, self.d, self.routed, self.d_logits = saved, d, routed, d_logits
        self.pre, self.indices, self.weights = (each.contiguous() for each in (saved.pre, saved.indices, saved.weights))
        self.d_pre = torch.empty_like(self.pre)
        self.hidden = None if d.experts.out is None else self.pre.new_empty((len(self.pre), self.out.shape[1]))
        self.groups: Groups | None = None  # of all the tokens
        self.d_router: list[list[Tensor]] = [[] for _ in d.router]  # each chunk's term

    def backward(self, chunk: Chunk, dy: Tensor, x: Tensor, shared: mlp.Shards, needs_x: bool) -> Program:
        picks, dy, top_k = self.picks(chunk.rows), dy.contiguous(), self.mixing.top_k
        indices, scales = take(self.indices, chunk.rows), take_any(self.saved.scales, chunk.rows)
        groups, d_pre = self.sorted(indices), take(self.d_pre, picks)
        if len(indices) == len(self.indices):
            self.groups = groups
        message = self.weights.new_empty(len(dy) * (top_k + (scales is not None)))
        d_weights, d_scales = message[: len(d_pre)], message[len(d_pre) :]
        given = self.gating, take(self.weights, chunk.rows).view(-1), None, take(self.pre, picks)
        self.multiply(Grouped(groups, dy, self.out.mT, d_pre, 0, *given, take_any(self.hidden, picks), d_weights))
        if self.is_first_rank and (bias := self.experts.out_bias) is not None:
            by_expert = torch.mm(dy, bias.T, out=dy.new_empty((len(dy), len(bias))))
            d_weights += by_expert.gather(1, indices.long()).view(-1)
        if scales is not None:  # the gradient of up, times up, is that of the gated value times that value
            torch.sum(shared.d_up.to(scales.dtype) * shared.up, 1, out=d_scales)
            for shard in (shared.d_pre, shared.d_up, shared.hidden):
                if shard is not None:
                    shard.mul_(scales)
        if self.flow.link.ranks > 1:
            yield Transfer("all_reduce", message, message)
        grads = Routed(take_any(self.d_logits, chunk.rows), d_weights.view(-1, top_k), None, None)
        pieces = self._router(chunk, x, grads if scales is None else grads._replace(scales=d_scales[:, None]), needs_x)
        if not needs_x:
            return None
        terms = [dy.new_empty((len(d_pre), dy.shape[1]))]
        self.multiply(Grouped(groups, d_pre, self.first.mT, terms[0], self.halves(1)))

        def add(out: Tensor, start: Tensor | None) -> None:
            rows = terms.pop()
            while pieces:
                own, d_x = pieces.pop()
                self.backend.combine(take(rows, self.picks(own)), take(out, own), take_any(start, own), d_x)

        return add

    def _router(self, chunk: Chunk, x: Tensor, grads: Routed, needs_x: bool) -> list[tuple[slice, Tensor | None]]:
        """The router's term of the input's gradient, in pieces of the chunk. The first rank adds it to its own."""
        needs, start = [needs_x and self.is_first_rank, *(grad is not None for grad in self.d.router)], chunk.rows.start
        inside = [each.rows for each in self.routed if start <= each.rows.start < chunk.rows.stop]
        pieces = []
        for rows in (slice(each.start - start, each.stop - start) for each in inside):
            d_x, *terms = [torch.empty_like(take(x, rows)) if needs[0] else None]
            if any(needs) and not trace.this_thread.rehearsing:
                own = Routed._make(take_any(grad, rows) for grad in grads)
                given = self.mixing.code, self.mixing.autocast, take(x, rows), self.inputs.router, own, needs
                d_x, *terms = routers.route_backward(*given)
            for held, term in zip(self.d_router, terms):
                held += [] if term is None else [term]
            pieces.append((rows, None if d_x is None else d_x.contiguous()))
        return pieces

    def gradients(self, dy: Tensor, x: Tensor) -> list[Callable[[], None]]:
        def step(a: Tensor, b: Tensor, out: Tensor, halves: int) -> None:
            self.groups = self.groups or self.sorted(self.indices)
            self.multiply(Grouped(self.groups, a.contiguous(), b.contiguous(), out, halves))

        d_first, d_out = _stacks(self.d.experts, self.mixing)
        steps = [(self.hidden, dy, d_out, 0), (x, self.d_pre, d_first, self.halves(2))]
        return [partial(step, *arguments) for arguments in steps if arguments[2] is not None]

    def finish(self, dy: Tensor) -> None:
        for grad, terms in zip(self.d.router, self.d_router):
            if grad is not None:
                _add_up(terms, grad)
        if (d_bias := self.d.experts.first_bias) is not None:
            chosen = self.d_pre.new_zeros((len(self.d_pre), len(d_bias))).scatter_(
                1, self.indices.long().view(-1, 1), 1
            )
            d_pre = self.d_pre if self.mixing.alternating else in_halves(self.d_pre)
            torch.mm(chosen.T, d_pre, out=d_bias)
        if (d_bias := self.d.experts.out_bias) is not None:
            weights = dy.new_zeros((len(dy), len(d_bias))).scatter_add_(
                1, self.indices.long(), self.weights.to(dy.dtype)
            )
            torch.mm(weights.T, dy, out=d_bias)


def _add_up(terms: Sequence[Tensor], out: Tensor) -> None:
    if len(terms) > 1:
        torch.sum(torch.stack(list(terms)), 0, out=out)
    elif terms:
        out.copy_(terms[0])
    else:
        out.zero_()


def backward(inputs: Inputs, settings: Settings, saved: Saved, grads: Results, d: Inputs) -> None:
    launcher.unrepeatable()  # autograd runs inside
    call, shared = _work_of(inputs, settings, settings.mixing.width), settings.block.parallel
    flow = parallel.begin(call, shared, saved.block.h, "backward")
    d_logits = next(iter(flow.tokens.to_gathered_order(grads[1:])), None)
    beside = partial(
        _Backward, inputs=inputs, mixing=settings.mixing, saved=saved, d=d, d_logits=d_logits,
        routed=parallel.chunks_of(call, shared, "training"),
    )  # fmt: skip
    block.run_backward(flow, inputs.block, settings.block, saved.block, grads[0], d.block, beside)


def reads(inputs: Inputs, settings: Settings) -> tuple[list[bool], Any] | None:
    if (found := block.reads(inputs.block, settings.block)) is None:
        return None
    given, (h, _, *others) = found
    return given, (True, True, True, True, (h, True, *others))


def _operands(inputs: Inputs) -> list[tuple[Any, Any]]:
    routed = [(True, weight) for weight in (inputs.router.first, inputs.experts.first, inputs.experts.out)]
    return [*block.operands(inputs.block), *routed]


OP = Op(
    "expert_block",
    allocate,
    forward,
    backward,
    count_results=lambda _, settings: 1 + int(settings.mixing.logits is not None),
    reads=reads,
    repeatable=True,
    rehearsed=True,
)
flops.count(OP, describe, _operands, adapters=lambda inputs: inputs.block.adapters)


def expert_block(
    x: Tensor,
    attended: Tensor,
    weights: Block,
    experts: Experts,
    router: Router,
    settings: Settings,
    adapters: Adapters | None = None,
) -> Results:
    """The block's result, and the router's logits if they are asked for. The shared expert has no biases."""
    given, (first, out) = (
        block.checked(x, attended, weights, settings.block, adapters),
        _stacks(experts, settings.mixing),
    )
    count, width, hidden = out.shape
    biases = [(experts.first_bias, (count, 2 * width)), (experts.out_bias, (count, hidden))]
    fits = all([bias is None or bias.shape == shape for bias, shape in biases]) and router.first.shape[0] == count
    if not fits or first.shape != (count, hidden, 2 * width) or hidden != x.shape[-1]:
        shapes = [list(tensor.shape) for tensor in (*experts, router.first) if tensor is not None]
        raise ValueError(f"experts and a router with the shapes {shapes} do not fit a hidden size of {x.shape[-1]}")
    check_device(x, router.first)
    return OP.apply(Inputs(given, autocast(given.attended, experts)[1], router), settings)
