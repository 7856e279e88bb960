"""LayerNorm or RMSNorm over the last dimension. Inputs are `x, weight, bias`."""

from torch import Tensor

from tp_triton.comm import agreement
from tp_triton.comm.link import link_named
from tp_triton.compute.backend import backend_for
from tp_triton.ops.checks import check_device, check_dtype, check_input
from tp_triton.ops.flow import matrix
from tp_triton.ops.library import Tensors, define
from tp_triton.ops.options import Options


def allocate(inputs: Tensors, options: Options, save: bool) -> list[Tensor]:
    return [inputs[0].new_empty(inputs[0].shape)]


def forward(inputs: Tensors, outputs: list[Tensor], options: Options) -> None:
    x, weight, bias = packed(inputs)
    agreement.compare(link_named(options.group), "norm", {}, {"the weight": weight, "the bias": bias})
    backend_for(x).norm(matrix(x), weight, bias, matrix(outputs[0]), options.eps, options.centre)


def backward(grads: Tensors, inputs: Tensors, saved: Tensors, d_inputs: Tensors, options: Options) -> None:
    """A second gradient is that of a residual which goes round the norm."""
    x, weight = packed(inputs[:2])
    d_out, d_skip = [*(matrix(grad) for grad in packed(grads)), None][:2]
    dx = x.new_empty(x.shape) if d_inputs[0] is None else d_inputs[0]
    sums = backend_for(x).norm_backward(d_out, matrix(x), weight, d_skip, matrix(dx), options.eps, options.centre)
    wanted = [(grad, place) for place, grad in enumerate(d_inputs[1:]) if grad is not None]
    if wanted and options.scattered:  # each rank has seen only its own tokens
        link_named(options.group).run("all_reduce", sums)
    for grad, place in wanted:
        grad.copy_(sums[place])


def packed(tensors: Tensors) -> Tensors:
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]


_apply = define("norm", allocate, forward, backward)


def check(x: Tensor, weight: Tensor, options: Options) -> None:
    check_input(x, weight.shape[0], options)
    check_dtype(x)
    check_device(x, weight)


def norm(x: Tensor, weight: Tensor, bias: Tensor | None, options: Options) -> Tensor:
    check(x, weight, options)
    return _apply([x, weight, bias], options)[0]
