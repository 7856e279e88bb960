"""The MLP, plain or gated: `out(activation(first(x)) * up(x))`, summed over the ranks.

Training saves `x` and the shards from before the activation. Backward rebuilds the rest.
"""

from math import prod
from typing import Any, NamedTuple

from torch import Tensor

from tp_triton.comm.pipeline import Program
from tp_triton.kernels.epilogue import Epilogue
from tp_triton.kernels.pitch import by_rows, new_matrix, pitch_for
from tp_triton.ops import flops, parallel
from tp_triton.ops.checks import autocast, check_activation, check_input
from tp_triton.ops.flow import Flow
from tp_triton.ops.gradients import bias_gradient, new_bias_sums, weight_gradient
from tp_triton.ops.library import Op, Results, empty_like
from tp_triton.ops.parallel import Description, Parallel
from tp_triton.ops.tensors import MLP
from tp_triton.ops.tokens import Chunk, cut, matrix, take, take_any
from tp_triton.schedule.work import Needed


class Inputs(NamedTuple):
    x: Tensor
    mlp: MLP


class Settings(NamedTuple):
    parallel: Parallel
    activation: str


class Saved(NamedTuple):
    """`[tokens, width]`, in gathered order. Rows are padded where TMA needs it."""

    pre: Tensor  # the activation's argument
    up: Tensor | None  # what the activation is multiplied by


def new_saved(x: Tensor, mlp: MLP, slices: int) -> Saved:
    weight, tokens = mlp.first.weight, prod(x.shape[:-1]) * slices
    pre = new_matrix(weight, tokens, weight.shape[0])
    return Saved(pre, None if mlp.up is None else new_matrix(weight, *pre.shape))


def _as_saved(saved: Saved) -> Saved:
    """A hook that packs saved tensors may have changed their strides, which the epilogue's other shards share."""
    strides = pitch_for(saved.pre.shape[1], saved.pre.dtype), 1
    return Saved._make(t if t is None or t.stride() == strides else by_rows(t) for t in saved)


def readable(flow: Flow, mlp: MLP) -> MLP:
    """A shard of odd width gives the output layer's weight rows that TMA refuses."""
    return mlp._replace(out=mlp.out._replace(weight=flow.readable(mlp.out.weight)))


def first_half(flow: Flow, chunk: Chunk, inputs: Inputs, activation: str, saved: Saved | None) -> Program:
    """Up to the activation. `inputs.x` is this rank's rows of the chunk, and `saved` is whole.

    Returns the last GEMM's operands, as `Flow.reduce` takes them.
    """
    x, (first, up, last) = inputs
    x = yield from flow.gather(x)
    hidden = new_matrix(x, x.shape[0], first.weight.shape[0])
    pre, product = (None, None) if saved is None else (take(saved.pre, chunk.rows), take_any(saved.up, chunk.rows))
    up_weight, up_bias = (None, None) if up is None else (up.weight.t(), up.bias)
    epilogue = Epilogue(activation, first.bias, up_bias, pre=pre, up=product, padded=True)
    flow.matmul(x, first.weight.t(), hidden, epilogue, up_weight)
    return [(hidden, last.weight.t())]


def run_backward(flow: Flow, inputs: Inputs, activation: str, saved: Saved, dy: Tensor, d: Inputs) -> None:
    """The input's gradient is reduced behind the weights'."""
    x, dy, columns, d_columns = matrix(inputs.x), matrix(dy), inputs.mlp.columns, d.mlp.columns
    saved, out_weight = _as_saved(saved), flow.readable(inputs.mlp.out.weight)
    d_shards = [new_matrix(saved.pre, *saved.pre.shape) for _ in columns]
    hidden = None if d.mlp.out.weight is None else new_matrix(saved.pre, *saved.pre.shape)
    needs_x = any(d_column.weight is not None for d_column in d_columns)
    whole_dy, whole_x = flow.for_gathering(dy), flow.for_gathering(x) if needs_x else x
    biased = any(d_column.bias is not None for d_column in d_columns)
    sums = new_bias_sums(saved.pre, len(flow.tokens.chunks), len(columns)) if biased else None

    def program(chunk: Chunk) -> Program:
        gathered = yield from flow.gather(take(dy, chunk.held), take(whole_dy, chunk.rows))
        if needs_x:
            yield from flow.gather(take(x, chunk.held), take(whole_x, chunk.rows), Needed.BY_WEIGHTS)
        d_pre, *d_up = pieces = [take(d_shard, chunk.rows) for d_shard in d_shards]
        epilogue = Epilogue(
            activation,
            pre=take(saved.pre, chunk.rows),
            up=take_any(saved.up, chunk.rows),
            backward=True,
            d_up=d_up[0] if d_up else None,
            hidden=take_any(hidden, chunk.rows),
            bias_grads=None if sums is None else sums[chunk.number],
            padded=True,
        )
        flow.matmul(gathered, out_weight, d_pre, epilogue)
        if d.x is not None:
            products = [(piece, column.weight) for piece, column in zip(pieces, columns)]
            yield from flow.reduce(products, take(matrix(d.x), chunk.held))

    weights = weight_gradient(flow, whole_dy, hidden, d.mlp.out)
    for d_shard, d_column in zip(d_shards, d_columns):
        weights += weight_gradient(flow, d_shard, whole_x, d_column)
    flow.run(program, weights)
    bias_gradient(whole_dy, d.mlp.out)
    for way, d_column in enumerate(d_columns):
        if sums is not None and d_column.bias is not None:
            d_column.bias.copy_(sums[:, way].sum(0))


def describe(inputs: Inputs, settings: Settings) -> Description:
    weight, gated = inputs.mlp.first.weight, inputs.mlp.up is not None
    return parallel.describe("mlp", settings.parallel, inputs.x.shape, weight.shape[:1], weight, gated)


def allocate(inputs: Inputs, settings: Settings, save: bool) -> tuple[Results, Saved | None]:
    return [empty_like(inputs.x)], new_saved(inputs.x, inputs.mlp, settings.parallel.slices) if save else None


def forward(inputs: Inputs, settings: Settings, results: Results, saved: Saved | None) -> None:
    x, out = matrix(inputs.x), matrix(results[0])
    replicated = {"the input": None if settings.parallel.scattered else x, "the output bias": inputs.mlp.out.bias}
    flow = parallel.begin(describe(inputs, settings), settings.parallel, x, parallel.forward_pass(saved), replicated)
    weights = readable(flow, inputs.mlp)
    whole: list[tuple[Tensor, Tensor]] = []

    def front(chunk: Chunk) -> Program:
        return first_half(flow, chunk, Inputs(take(x, chunk.held), weights), settings.activation, saved)

    def all_tokens() -> Program:
        whole.extend((yield from front(*cut([len(x)], 1))))

    def program(chunk: Chunk) -> Program:
        products = [(take(a, chunk.rows), b) for a, b in whole] or (yield from front(chunk))
        yield from flow.reduce(products, take(out, chunk.held), weights.out.bias)

    if flow.way.last_only:
        flow.run_programs([all_tokens()], overlaps=False)
    flow.run(program)


def backward(inputs: Inputs, settings: Settings, saved: Saved, grads: Results, d: Inputs) -> None:
    flow = parallel.begin(describe(inputs, settings), settings.parallel, inputs.x, "backward")
    run_backward(flow, inputs, settings.activation, saved, grads[0], d)


def operands(x: Any, mlp: MLP) -> list[tuple[Any, Any]]:
    """As `flops.count` takes them."""
    return [*((x, column.weight) for column in mlp.columns), (True, mlp.out.weight)]


OP = Op("mlp", allocate, forward, backward, repeatable=True, rehearsed=True)
flops.count(OP, describe, lambda inputs: operands(*inputs))


def check(mlp: MLP, activation: str) -> None:
    """A module's layers can be replaced one at a time, and a kernel would read past the end of a smaller one."""
    check_activation(activation)
    shape = mlp.first.weight.shape
    if mlp.out.weight.shape != shape[::-1] or (mlp.up is not None and mlp.up.weight.shape != shape):
        shapes = [list(linear.weight.shape) for linear in (*mlp.columns, mlp.out)]
        raise ValueError(f"weights whose shards have the shapes {shapes} do not make an MLP")


def mlp(x: Tensor, weights: MLP, settings: Settings) -> Tensor:
    check(weights, settings.activation)
    check_input(x, weights.first.weight.shape[1], settings.parallel.sequence_parallel)
    return OP.apply(Inputs(*autocast(x, weights)), settings)[0]
