"""Column-parallel projections of one input: `x [..., hidden]` to a stripe `[..., width]` for each weight.

Inputs are `x, weight, bias, weight, bias, ...`. The projections share one gather forward and one reduction backward.
`options.windows` has a (start, stop) for each weight: (-1, -1) for a shard, and otherwise the rows that this rank uses
of a weight that all ranks hold whole. Such a weight's gradient is summed over the ranks.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tp_triton.comm.pipeline import Needed, Program
from tp_triton.compute.backend import backend_for
from tp_triton.kernels.epilogue import Epilogue
from tp_triton.ops.checks import check_activation, check_input, check_tensor, operands
from tp_triton.ops.flops import Product, count
from tp_triton.ops.flow import Chunk, Flow, matrix, take
from tp_triton.ops.library import Tensors, define
from tp_triton.ops.options import Options

SHARD = (-1, -1)


def _window(options: Options, place: int) -> slice | None:
    """The window on `inputs[1 + place]`."""
    start, stop = options.windows[place // 2 * 2 :][:2] or SHARD
    return None if start < 0 else slice(start, stop)


def _windowed(parameters: Tensors, options: Options) -> list[Any]:
    windows = [_window(options, place) for place in range(len(parameters))]
    return [tensor if tensor is None or rows is None else tensor[rows] for tensor, rows in zip(parameters, windows)]


def allocate(inputs: Tensors, options: Options, save: bool) -> list[Tensor]:
    x = inputs[0]
    tokens = (*x.shape[:-2], x.shape[-2] * options.ranks) if options.scattered else x.shape[:-1]
    outs = [x.new_empty((*tokens, weight.shape[0])) for weight in _windowed(inputs[1:], options)[::2]]
    return outs + [torch.empty_like(out) for out in outs if save and options.activation]


def forward(inputs: Tensors, outputs: list[Tensor], options: Options) -> None:
    x, parameters = matrix(inputs[0]), _windowed(inputs[1:], options)
    replicated = {f"parameter {i}": tensor for i, tensor in enumerate(inputs[1:]) if _window(options, i)}
    replicated["the input"] = None if options.scattered else x
    flow = Flow("column", inputs[0], x.dtype, options, replicated=replicated)
    ways = len(parameters) // 2
    outs, restore = flow.in_gathered_order(outputs[:ways])
    pres = [matrix(pre) for pre in outputs[ways:]]

    def program(chunk: Chunk) -> Program:
        gathered = yield from flow.gather(take(x, chunk.own))
        for i, out in enumerate(outs):
            pre = take(pres[i], chunk.rows) if pres else None
            epilogue = Epilogue(options.activation, parameters[2 * i + 1], pre=pre)
            flow.matmul(gathered, parameters[2 * i].t(), take(out, chunk.rows), epilogue)

    flow.run(program)
    restore()


def backward(grads: Tensors, inputs: Tensors, saved: Tensors, d_inputs: Tensors, options: Options) -> None:
    x, weights = matrix(inputs[0]), _windowed(inputs[1:], options)[::2]
    flow = Flow("column", inputs[0], x.dtype, options, backward=True)
    shared = [grad for i, grad in enumerate(d_inputs[1:]) if grad is not None and _window(options, i)]
    for grad in shared:
        grad.zero_()
    d_parameters = _windowed(d_inputs[1:], options)
    d_weights, d_biases = d_parameters[::2], d_parameters[1::2]
    grads = flow.to_gathered_order(grads)
    for i, pre in enumerate(map(matrix, saved)):
        # No GEMM of ours made this gradient, so the epilogue runs on its own.
        sums = None if d_biases[i] is None else new_bias_grads(pre, 1, 1)[0]
        grad, grads[i] = grads[i], torch.empty_like(pre)
        epilogue = Epilogue(options.activation, pre=pre, backward=True, bias_grads=sums)
        backend_for(x).activation_backward(grad, grads[i], epilogue)
        if sums is not None:
            d_biases[i].copy_(sums[0])
            d_biases[i] = None
    needs_x = any(grad is not None for grad in d_weights)
    whole_x = flow.for_gathering(x) if needs_x else x

    def program(chunk: Chunk) -> Program:
        if needs_x:
            yield from flow.gather(take(x, chunk.own), take(whole_x, chunk.rows), Needed.MEANWHILE)
        if d_inputs[0] is not None:
            products = [(take(grad, chunk.rows), weight) for grad, weight in zip(grads, weights)]
            yield from flow.reduce(products, take(matrix(d_inputs[0]), chunk.own))

    def meanwhile() -> None:
        for grad, d_weight, d_bias in zip(grads, d_weights, d_biases):
            flow.weight_gradients(grad, whole_x, d_weight, d_bias)

    flow.run(program, meanwhile)
    for grad in shared:
        flow.link.run("all_reduce", grad)


def new_bias_grads(stripe: Tensor, chunks: int, ways: int) -> Tensor:
    """An `Epilogue.bias_grads` for each chunk. Zeros, since with no tokens no kernel runs."""
    return stripe.new_zeros((chunks, ways, stripe.shape[1]), dtype=torch.promote_types(stripe.dtype, torch.float32))


def gemms(inputs: Tensors, options: Options) -> list[Product]:
    flops, weights = 2 * inputs[0].numel() * options.fan, _windowed(inputs[1:], options)[::2]
    return [Product(flops * weight.shape[0], 0, 1 + 2 * i) for i, weight in enumerate(weights)]


_apply = define("column", allocate, forward, backward, results=lambda inputs: len(inputs) // 2)
count("column", gemms)


def column(x: Tensor, parameters: Tensors, options: Options) -> Sequence[Tensor]:
    check_input(x, parameters[0].shape[1], options)
    return _apply(operands(x, parameters), options)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, activation: str | None = None) -> Tensor:
    """`activation(F.linear(x, weight, bias))` in one kernel, on one device."""
    check_activation(activation, optional=True)
    check_tensor("the weight", weight)
    if weight.dim() not in (1, 2):
        raise ValueError(f"the weight must be [out_features, in_features] or [in_features], not {list(weight.shape)}")
    rows = weight if weight.dim() == 2 else weight[None]
    if bias is not None:
        check_tensor("the bias", bias)
        if bias.shape not in ((), (1,), rows.shape[:1]):
            raise ValueError(f"the bias has shape {list(bias.shape)}, but the weight has {rows.shape[0]} outputs")
        bias = bias if bias.shape == rows.shape[:1] else bias.expand(rows.shape[0])
    (y,) = column(x, [rows, bias], Options(activation=activation))
    return y if weight.dim() == 2 else y.squeeze(-1)
