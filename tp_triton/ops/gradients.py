"""The gradients of a linear layer's own parameters."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from tp_triton.ops.flow import Flow
from tp_triton.ops.tensors import Linear


def weight_gradient(flow: Flow, grad: Tensor, x: Tensor | None, d: Linear) -> list[Callable[[], None]]:
    """The step for `Flow.run` that computes it, or none if it is not wanted."""
    return [] if d.weight is None or x is None else [partial(flow.matmul, grad.t(), x, d.weight)]


def bias_gradient(grad: Tensor, d: Linear) -> None:
    if d.bias is not None:
        torch.sum(grad, 0, out=d.bias)


def new_bias_sums(shard: Tensor, chunks: int, ways: int) -> Tensor:
    """An `Epilogue.bias_grads` for each chunk. Zeros, since with no tokens no kernel runs."""
    return shard.new_zeros((chunks, ways, shard.shape[1]), dtype=torch.promote_types(shard.dtype, torch.float32))
