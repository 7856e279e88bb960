"""Column-parallel projections of one input: `x [..., hidden]` to a shard `[..., width]` for each `Linear`.

Up to three projections share one gather and one GEMM forward. Their terms of the input's gradient share one GEMM
and one reduction.
"""

from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tp_triton.comm.pipeline import Program
from tp_triton.compute.backend import backend_for
from tp_triton.compute.operands import readable
from tp_triton.kernels.epilogue import Epilogue
from tp_triton.kernels.launch import Joined
from tp_triton.ops import flops, lora, parallel
from tp_triton.ops.checks import autocast, check_activation, check_input, check_tensor
from tp_triton.ops.flow import NO_TERM
from tp_triton.ops.gradients import bias_gradient, new_bias_sums, weight_gradient
from tp_triton.ops.library import Op, Results
from tp_triton.ops.lora import Lora
from tp_triton.ops.parallel import Description, Parallel
from tp_triton.ops.tensors import Adapter, Adapters, Linear
from tp_triton.ops.tokens import Chunk, matrix, take, take_any
from tp_triton.schedule.work import Needed

SHARDED = -1


class Inputs(NamedTuple):
    x: Tensor
    adapters: Adapters | None
    linears: tuple[Linear, ...]


class Settings(NamedTuple):
    parallel: Parallel
    # For each `Linear`, SHARDED; or, if it is replicated, the rows that this one uses. Its gradient is summed.
    starts: list[int]
    stops: list[int]
    activation: str | None = None  # only a lone projection can have one


class Saved(NamedTuple):
    pre: Tensor | None  # the activation's argument, in gathered order
    low: Tensor | None  # LoRA's `u`, likewise


def _used(linears: tuple[Linear, ...], settings: Settings) -> list[Linear]:
    """The rows of each that this rank computes with."""
    return [
        linear if start == SHARDED else Linear._make(None if t is None else t[start:stop] for t in linear)
        for linear, start, stop in zip(linears, settings.starts, settings.stops)
    ]


def _used_adapters(adapters: Adapters | None, settings: Settings) -> Adapters | None:
    """`_used`, of their B."""
    if adapters is None:
        return None
    used = [
        one if one is None or one.b is None or start == SHARDED else Adapter(one.a, one.b[start:stop])
        for one, start, stop in zip(adapters.each, settings.starts, settings.stops)
    ]
    return Adapters(adapters.seed, *used)


def _replicated(linears: tuple[Linear, ...], settings: Settings) -> list[Tensor]:
    """The tensors that are not sharded."""
    replicated = [linear for linear, start in zip(linears, settings.starts) if start != SHARDED]
    return [tensor for linear in replicated for tensor in linear if tensor is not None]


def describe(inputs: Inputs, settings: Settings) -> Description:
    widths = [weight.shape[0] for weight, _ in _used(inputs.linears, settings)]
    weight = inputs.linears[0].weight
    return parallel.describe("column", settings.parallel, inputs.x.shape, widths, weight, adapters=inputs.adapters)


def allocate(inputs: Inputs, settings: Settings, save: bool) -> tuple[Results, Saved | None]:
    x, slices = inputs.x, settings.parallel.slices
    tokens = (*x.shape[:-2], x.shape[-2] * slices) if slices > 1 else x.shape[:-1]
    outs = [x.new_empty((*tokens, weight.shape[0])) for weight, _ in _used(inputs.linears, settings)]
    if not save:
        return outs, None
    low = lora.new_low(x, prod(tokens), inputs.adapters, range(len(outs)))
    return outs, Saved(torch.empty_like(outs[0]) if settings.activation else None, low)


def forward(inputs: Inputs, settings: Settings, results: Results, saved: Saved | None) -> None:
    x, linears = matrix(inputs.x), _used(inputs.linears, settings)
    replicated: dict[str, Tensor | None] = {"the input": None if settings.parallel.scattered else x}
    replicated |= {f"replicated parameter {i}": t for i, t in enumerate(_replicated(inputs.linears, settings))}
    flow = parallel.begin(describe(inputs, settings), settings.parallel, x, parallel.forward_pass(saved), replicated)
    outs, restore = flow.tokens.in_gathered_order(results)
    pre = None if saved is None or saved.pre is None else matrix(saved.pre)
    weights = [(flow.readable(weight).t(), bias) for weight, bias in linears]
    adapters = _used_adapters(inputs.adapters, settings)
    group = Lora(flow, settings.parallel, adapters).forward(0, linears, saved.low if saved else None)

    def program(chunk: Chunk) -> Program:
        gathered = yield from flow.gather(take(x, chunk.held))
        pieces = [take(out, chunk.rows) for out in outs]
        low, factors, _ = NO_TERM if group is None else group.term(gathered, chunk.rows)
        parts = [Joined(b, None, out, bias, factor) for (b, bias), out, factor in zip(weights, pieces, factors)]
        first, *others = [number for number, out in enumerate(pieces) if out.numel()] or [0]
        b, _, _, bias, factor = parts[first]
        epilogue = Epilogue(settings.activation, bias, pre=take_any(pre, chunk.rows), low=low, factor=factor)
        flow.matmul(gathered, b, pieces[first], epilogue, joined=tuple(parts[number] for number in others))

    flow.run(program)
    restore()


def backward(inputs: Inputs, settings: Settings, saved: Saved, grads: Results, d: Inputs) -> None:
    flow = parallel.begin(describe(inputs, settings), settings.parallel, inputs.x, "backward")
    flow, linears = flow.uncut() if d.x is None else flow, _used(inputs.linears, settings)
    summed, d_linears = _replicated(d.linears, settings), _used(d.linears, settings)
    for grad in summed:
        grad.zero_()
    for d_adapter, start in zip(d.adapters.each if d.adapters else (), settings.starts):
        if d_adapter is not None and d_adapter.b is not None and start != SHARDED:
            d_adapter.b.zero_()
    adapters, d_adapters = _used_adapters(inputs.adapters, settings), _used_adapters(d.adapters, settings)
    group = Lora(flow, settings.parallel, adapters).backward(0, linears, saved.low)
    for_a = group is not None and group.wants(d_adapters, 0)
    grads = flow.tokens.to_gathered_order(grads)
    if saved.pre is not None:
        grads = [_through_activation(grads[0], matrix(saved.pre), settings.activation, d_linears[0].bias)]
    grads = [readable(grad, inputs.x.shape[-1]) for grad in grads]  # each is an operand of two GEMMs
    for_weights = any(d_linear.weight is not None for d_linear in d_linears)
    gathers_x = for_weights or bool(for_a and group and not group.scatters)
    x = matrix(inputs.x) if for_a or for_weights else inputs.x
    whole_x = flow.for_gathering(x) if gathers_x else x

    def program(chunk: Chunk) -> Program:
        if gathers_x:
            yield from flow.gather(take(x, chunk.held), take(whole_x, chunk.rows), Needed.BY_WEIGHTS)
        pieces = [take(grad, chunk.rows) for grad in grads]
        term = group.term(pieces, chunk.rows) if group and (for_a or d.x is not None) else NO_TERM
        if group and for_a and not gathers_x:
            yield from group.scatter(chunk)
        if d.x is not None:
            products = [(piece, weight) for piece, (weight, _) in zip(pieces, linears)]
            yield from flow.reduce(products, take(matrix(d.x), chunk.held), term=term)

    pairs = list(zip(grads, d_linears))
    steps = [step for grad, d_linear in pairs for step in weight_gradient(flow, grad, whole_x, d_linear)]
    flow.run(program, steps + (group.gradients(whole_x, grads, d_adapters) if group else []))
    if saved.pre is None:
        for grad, d_linear in pairs:
            bias_gradient(grad, d_linear)
    for grad in summed if settings.parallel.sums_gradients else ():
        flow.link.run("all_reduce", grad)


def _through_activation(grad: Tensor, pre: Tensor, activation: str | None, d_bias: Tensor | None) -> Tensor:
    """The gradient of `pre`, and of the bias. No GEMM of ours made `grad`, so the epilogue runs on its own."""
    sums, d_pre = None if d_bias is None else new_bias_sums(pre, 1, 1)[0], torch.empty_like(pre)
    backend_for(pre).activation_backward(grad, d_pre, Epilogue(activation, pre=pre, backward=True, bias_grads=sums))
    if d_bias is not None and sums is not None:
        d_bias.copy_(sums[0])
    return d_pre


def reads(inputs: Inputs, settings: Settings) -> tuple[list[bool], Any] | None:
    if not settings.parallel.frozen or any([linear.weight.requires_grad for linear in inputs.linears]):
        return None
    places = range(len(inputs.linears))
    return [lora.trains(inputs.adapters, places, 0)], (True, lora.trains(inputs.adapters, places, 1))


OP = Op(
    "column",
    allocate,
    forward,
    backward,
    sends_forward=lambda settings: settings.parallel.scattered,
    count_results=lambda inputs, settings: len(inputs.linears),
    reads=reads,
    repeatable=True,
    rehearsed=True,
)
flops.count(OP, describe, lambda inputs: [(inputs.x, linear.weight) for linear in inputs.linears])


def column(x: Tensor, linears: tuple[Linear, ...], settings: Settings, adapters: Adapters | None = None) -> Results:
    check_activation(settings.activation, optional=True)
    check_input(x, linears[0].weight.shape[1], settings.parallel.sequence_parallel)
    if adapters is not None:
        lora.check(adapters, linears)
    x, linears = autocast(x, linears)
    return OP.apply(Inputs(x, adapters, linears), settings)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, activation: str | None = None) -> Tensor:
    """`activation(F.linear(x, weight, bias))` in one kernel, on one device.

    Args:
        x: `[..., in_features]`.
        weight: `[out_features, in_features]`, or `[in_features]` for a result with no last dimension.
        bias: `[out_features]`, one number, or None.
        activation: "gelu", "gelu_tanh", "relu" or "silu", or None.
    """
    check_tensor("the weight", weight)
    if weight.dim() not in (1, 2):
        raise ValueError(f"the weight must be [out_features, in_features] or [in_features], not {list(weight.shape)}")
    rows = weight if weight.dim() == 2 else weight[None]
    if bias is not None:
        check_tensor("the bias", bias)
        if bias.shape not in ((), (1,), rows.shape[:1]):
            raise ValueError(f"the bias has shape {list(bias.shape)}, but the weight has {rows.shape[0]} outputs")
        bias = bias if bias.shape == rows.shape[:1] else bias.expand(rows.shape[0])
    (y,) = column(x, (Linear(rows, bias),), Settings(Parallel("", 1, [0]), [SHARDED], [SHARDED], activation))
    return y if weight.dim() == 2 else y.squeeze(-1)
