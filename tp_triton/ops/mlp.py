"""The MLP, plain or gated: `out(activation(first(x)) * up(x))`, summed over the ranks.

Training saves `x` and the shards from before the activation. Backward rebuilds the rest.
"""

from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from tp_triton.comm.pipeline import Program
from tp_triton.compute.backend import backend_for
from tp_triton.kernels.epilogue import Epilogue
from tp_triton.kernels.pitch import by_rows, new_matrix, pitch_for
from tp_triton.ops import flops, lora, parallel
from tp_triton.ops.checks import autocast, check_activation, check_input
from tp_triton.ops.flow import NO_TERM, Flow
from tp_triton.ops.gradients import bias_gradient, new_bias_sums, weight_gradient
from tp_triton.ops.library import Op, Results, empty_like
from tp_triton.ops.lora import Lora
from tp_triton.ops.parallel import Description, Parallel
from tp_triton.ops.tensors import MLP, Adapters
from tp_triton.ops.tokens import Chunk, cut, matrix, take, take_any
from tp_triton.schedule.work import Needed


class Inputs(NamedTuple):
    x: Tensor
    mlp: MLP
    adapters: Adapters | None = None


class Settings(NamedTuple):
    parallel: Parallel
    activation: str


class Saved(NamedTuple):
    """`[tokens, width]`, in gathered order. Rows are padded where TMA needs it."""

    pre: Tensor  # the activation's argument
    up: Tensor | None  # what the activation is multiplied by
    column_low: Tensor | None  # LoRA's `u`
    out_low: Tensor | None


class Shards(NamedTuple):
    """A chunk's rows, once backward has gone through the activation."""

    d_pre: Tensor
    d_up: Any
    up: Any
    hidden: Tensor | None


class Beside(Protocol):
    """Backward, experts that have the MLP's input and add to its result. `dy` and `x` have all ranks' tokens."""

    def backward(self, chunk: Chunk, dy: Tensor, x: Tensor, shared: Shards, needs_x: bool) -> Program:
        """It may scale the MLP's shards. Returns the `Rest` of the input's gradient, if that is needed."""

    def gradients(self, dy: Tensor, x: Tensor) -> list[Callable[[], None]]:
        """Of the weights, as `Flow.run` takes them."""

    def finish(self, dy: Tensor) -> None:
        """The remaining gradients."""


def _places(mlp: MLP, first: int) -> tuple[range, range]:
    """Among the op's linear layers: of the column layers, which start at `first`, and of the output layer."""
    last = first + len(mlp.columns)
    return range(first, last), range(last, last + 1)


def new_saved(inputs: Inputs, slices: int, first: int = 0) -> Saved:
    x, mlp, adapters = inputs
    weight, tokens = mlp.first.weight, prod(x.shape[:-1]) * slices
    pre = new_matrix(weight, tokens, weight.shape[0])
    lows = [lora.new_low(weight, tokens, adapters, places) for places in _places(mlp, first)]
    return Saved(pre, None if mlp.up is None else new_matrix(weight, *pre.shape), *lows)


def flags(mlp: MLP, adapters: Adapters | None, first: int = 0) -> tuple[bool, tuple[bool, ...]]:
    """As `Op.reads` has them, of `x` and of `Saved`."""
    columns, out = _places(mlp, first)
    x = any([column.weight.requires_grad for column in mlp.columns]) or lora.trains(adapters, columns, 0)
    return x, (True, True, lora.trains(adapters, columns, 1), lora.trains(adapters, out, 1))


def groups(adapted: Lora, mlp: MLP, saved: Saved | None, first: int = 0) -> tuple[Any, Any]:
    """The forward pass's `lora.Forward` of the column layers and of the output layer, or None for either."""
    if adapted.adapters is None:
        return None, None
    column_low, out_low = (None, None) if saved is None else (saved.column_low, saved.out_low)
    columns = adapted.forward(first, mlp.columns, column_low)
    return columns, adapted.forward(first + len(mlp.columns), [mlp.out], out_low, row=True)


def _as_saved(saved: Saved) -> Saved:
    """A hook that packs saved tensors may have changed their strides, which the epilogue's other shards share."""
    strides = pitch_for(saved.pre.shape[1], saved.pre.dtype), 1
    pre, up = (t if t is None or t.stride() == strides or not t.numel() else by_rows(t) for t in (saved.pre, saved.up))
    return Saved._make((pre, up, saved.column_low, saved.out_low))


def readable(flow: Flow, mlp: MLP) -> MLP:
    """A shard of odd width gives the output layer's weight rows that TMA refuses."""
    return mlp._replace(out=mlp.out._replace(weight=flow.readable(mlp.out.weight)))


def first_half(
    flow: Flow, chunk: Chunk, inputs: Inputs, activation: str, saved: Saved | None, group: lora.Forward | None
) -> list[tuple[Tensor, Tensor]]:
    """Up to the activation. `inputs.x` is all ranks' rows of the chunk, and `saved` is whole.

    Returns the last GEMM's operands, as `Flow.reduce` takes them.
    """
    x, (first, up, last), _ = inputs
    hidden = new_matrix(x, x.shape[0], first.weight.shape[0])
    pre, product = (None, None) if saved is None else (take(saved.pre, chunk.rows), take_any(saved.up, chunk.rows))
    up_weight, up_bias = (None, None) if up is None else (up.weight.t(), up.bias)
    epilogue = Epilogue(activation, first.bias, up_bias, pre=pre, up=product, padded=True)
    if group is not None:
        low, factors, _ = group.term(x, chunk.rows)
        epilogue = epilogue._replace(low=low, factor=factors[0], up_factor=None if up is None else factors[1])
    flow.matmul(x, first.weight.t(), hidden, epilogue, up_weight)
    return [(hidden, last.weight.t())]


def run_backward(
    flow: Flow,
    inputs: Inputs,
    settings: Settings,
    saved: Saved,
    dy: Tensor,
    d: Inputs,
    first: int = 0,
    beside: Callable[[Flow], Beside] | None = None,
) -> None:
    """The input's gradient is reduced behind the weights', or if those are frozen behind the next chunk's."""
    flow, dy, columns, d_columns = flow.uncut() if d.x is None else flow, matrix(dy), inputs.mlp.columns, d.mlp.columns
    adapted, experts = Lora(flow, settings.parallel, inputs.adapters), None if beside is None else beside(flow)
    column_group = adapted.backward(first, columns, saved.column_low)
    out_group = adapted.backward(first + len(columns), [inputs.mlp.out], saved.out_low, row=True)
    for_column_a, for_out_a = (bool(group and group.wants(d.adapters, 0)) for group in (column_group, out_group))
    saved, out_weight = _as_saved(saved), flow.readable(inputs.mlp.out.weight)
    d_shards = [new_matrix(saved.pre, *saved.pre.shape) for _ in columns]
    hidden = new_matrix(saved.pre, *saved.pre.shape) if for_out_a or d.mlp.out.weight is not None else None
    for_weights = experts is not None or any(d_column.weight is not None for d_column in d_columns)
    needs_x = for_weights or for_column_a
    gathers_x = for_weights or bool(for_column_a and column_group and not column_group.scatters)
    x = matrix(inputs.x) if needs_x else inputs.x
    whole_dy, whole_x = flow.for_gathering(dy), flow.for_gathering(x) if gathers_x else x
    biased = any(d_column.bias is not None for d_column in d_columns)
    sums = new_bias_sums(saved.pre, len(flow.tokens.chunks), len(columns)) if biased else None
    needs_shards = d.x is not None or needs_x or biased or bool(column_group and column_group.wants(d.adapters, 1))

    def program(chunk: Chunk) -> Program:
        gathered = yield from flow.gather(take(dy, chunk.held), take(whole_dy, chunk.rows))
        if gathers_x:
            needed = Needed.BY_WEIGHTS if experts is None else Needed.NEXT
            yield from flow.gather(take(x, chunk.held), take(whole_x, chunk.rows), needed)
        d_pre, *d_up = pieces = [take(d_shard, chunk.rows) for d_shard in d_shards]
        epilogue = Epilogue(
            settings.activation,
            pre=take(saved.pre, chunk.rows),
            up=take_any(saved.up, chunk.rows),
            backward=True,
            d_up=d_up[0] if d_up else None,
            hidden=take_any(hidden, chunk.rows),
            bias_grads=None if sums is None else sums[chunk.number],
            padded=True,
        )
        term = out_group.term([gathered], chunk.rows) if out_group and (needs_shards or for_out_a) else NO_TERM
        if needs_shards and term.add is None:
            flow.add_up([(gathered, out_weight)], d_pre, epilogue, term)
        elif needs_shards:  # the mask comes between the product and the activation's slope
            flow.add_up([(gathered, out_weight)], d_pre, Epilogue(padded=True), term)
            _epilogue_alone(d_pre, d_pre, epilogue)
        elif hidden is not None:  # which is the same for any gradient
            _epilogue_alone(take(saved.pre, chunk.rows), d_pre, epilogue)
        rest = None
        if experts is not None:
            shards = Shards(d_pre, epilogue.d_up, epilogue.up, epilogue.hidden)
            rest = yield from experts.backward(chunk, gathered, take(whole_x, chunk.rows), shards, d.x is not None)
        term = column_group.term(pieces, chunk.rows) if column_group and (for_column_a or d.x is not None) else NO_TERM
        if column_group and for_column_a and not gathers_x:
            yield from column_group.scatter(chunk)
        if d.x is not None:
            products = [(piece, column.weight) for piece, column in zip(pieces, columns)]
            yield from flow.reduce(products, take(matrix(d.x), chunk.held), term=term, rest=rest)

    weights = [] if experts is None else experts.gradients(whole_dy, whole_x)
    weights += weight_gradient(flow, whole_dy, hidden, d.mlp.out)
    for d_shard, d_column in zip(d_shards, d_columns):
        weights += weight_gradient(flow, d_shard, whole_x, d_column)
    weights += out_group.gradients(hidden, [whole_dy], d.adapters) if out_group else []
    weights += column_group.gradients(whole_x, d_shards, d.adapters) if column_group else []
    flow.run(program, weights)
    if experts is not None:
        experts.finish(whole_dy)
    bias_gradient(whole_dy, d.mlp.out)
    for way, d_column in enumerate(d_columns):
        if sums is not None and d_column.bias is not None:
            d_column.bias.copy_(sums[:, way].sum(0))


def _epilogue_alone(grad: Tensor, out: Tensor, epilogue: Epilogue) -> None:
    if out.numel():
        backend_for(out).activation_backward(grad, out, epilogue)


def describe(inputs: Inputs, settings: Settings) -> Description:
    weight, gated = inputs.mlp.first.weight, inputs.mlp.up is not None
    return parallel.describe("mlp", settings.parallel, inputs.x.shape, weight.shape[:1], weight, gated, inputs.adapters)


def allocate(inputs: Inputs, settings: Settings, save: bool) -> tuple[Results, Saved | None]:
    return [empty_like(inputs.x)], new_saved(inputs, settings.parallel.slices) if save else None


def forward(inputs: Inputs, settings: Settings, results: Results, saved: Saved | None) -> None:
    x, out = matrix(inputs.x), matrix(results[0])
    replicated = {"the input": None if settings.parallel.scattered else x, "the output bias": inputs.mlp.out.bias}
    flow = parallel.begin(describe(inputs, settings), settings.parallel, x, parallel.forward_pass(saved), replicated)
    weights = readable(flow, inputs.mlp)
    column_group, out_group = groups(Lora(flow, settings.parallel, inputs.adapters), weights, saved)
    whole: list[tuple[Tensor, Tensor]] = []

    def front(chunk: Chunk) -> Program:
        gathered = yield from flow.gather(take(x, chunk.held))
        return first_half(flow, chunk, Inputs(gathered, weights), settings.activation, saved, column_group)

    def all_tokens() -> Program:
        whole.extend((yield from front(*cut([len(x)], 1))))

    def program(chunk: Chunk) -> Program:
        products = [(take(a, chunk.rows), b) for a, b in whole] or (yield from front(chunk))
        term = NO_TERM if out_group is None else out_group.term(products[0][0], chunk.rows)
        yield from flow.reduce(products, take(out, chunk.held), weights.out.bias, term=term)

    if flow.way.last_only:
        flow.run_programs([all_tokens()], overlaps=False)
    flow.run(program)


def backward(inputs: Inputs, settings: Settings, saved: Saved, grads: Results, d: Inputs) -> None:
    flow = parallel.begin(describe(inputs, settings), settings.parallel, inputs.x, "backward")
    run_backward(flow, inputs, settings, saved, grads[0], d)


def reads(inputs: Inputs, settings: Settings) -> tuple[list[bool], Any] | None:
    if not settings.parallel.frozen:
        return None
    x, saved = flags(inputs.mlp, inputs.adapters)
    return [x], saved


def operands(x: Any, mlp: MLP) -> list[tuple[Any, Any]]:
    """As `flops.count` takes them."""
    return [*((x, column.weight) for column in mlp.columns), (True, mlp.out.weight)]


OP = Op("mlp", allocate, forward, backward, reads=reads, repeatable=True, rehearsed=True)
flops.count(OP, describe, lambda inputs: operands(inputs.x, inputs.mlp))


def check(mlp: MLP, activation: str) -> None:
    """A module's layers can be replaced one at a time, and a kernel would read past the end of a smaller one."""
    check_activation(activation)
    shape = mlp.first.weight.shape
    if mlp.out.weight.shape != shape[::-1] or (mlp.up is not None and mlp.up.weight.shape != shape):
        shapes = [list(linear.weight.shape) for linear in (*mlp.columns, mlp.out)]
        raise ValueError(f"weights whose shards have the shapes {shapes} do not make an MLP")


def mlp(x: Tensor, weights: MLP, settings: Settings, adapters: Adapters | None = None) -> Tensor:
    check(weights, settings.activation)
    check_input(x, weights.first.weight.shape[1], settings.parallel.sequence_parallel)
    if adapters is not None:
        lora.check(adapters, [*weights.columns, weights.out], None if weights.up is None else 0)
    return OP.apply(Inputs(*autocast(x, weights), adapters), settings)[0]
