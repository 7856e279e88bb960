"""Calls of the layers on meta tensors. Under `offline.compiling_for` they compile what a card would run."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from bench.shapes import HEADLINE, LLAMA_70B, Shape
from tp_triton.kernels.activation import ACTIVATIONS
from tp_triton.kernels.dropout import launch_dropout
from tp_triton.ops import block, column, mlp
from tp_triton.ops.options import Options


def meta(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _call(op: ModuleType, inputs: list[Any], options: Options, train: bool) -> None:
    """The op's plain functions, since the dispatcher would give meta tensors to its fake."""
    outputs = op.allocate(inputs, options, train)
    op.forward(inputs, outputs, options)
    if train:
        d_inputs = [None if tensor is None else meta(*tensor.shape, dtype=tensor.dtype) for tensor in inputs]
        op.backward(outputs[:1], inputs, outputs[1:], d_inputs, options)


def _weights(shape: Shape, bias: bool, dtype: torch.dtype) -> list[Tensor | None]:
    def layer(rows: int, columns: int) -> list[Tensor | None]:
        return [meta(rows, columns, dtype=dtype), meta(rows, dtype=dtype) if bias else None]

    first = layer(shape.stripe, shape.hidden)
    return [*first, *(first if shape.gated else (None, None)), *layer(shape.hidden, shape.stripe)]


def run_mlp(shape: Shape, tokens: int, train: bool, dtype: torch.dtype = torch.bfloat16, bias: bool = False) -> None:
    inputs = [meta(tokens, shape.hidden, dtype=dtype), *_weights(shape, bias or not shape.gated, dtype)]
    _call(mlp, inputs, Options(activation=shape.activation), train)


def _run_block(shape: Shape, tokens: int) -> None:
    hidden, width = shape.hidden, shape.hidden // shape.ranks
    bias = None if shape.gated else meta(hidden)
    inputs = [meta(tokens, hidden), meta(hidden), bias, meta(tokens, width), meta(hidden, width), bias]
    options = Options(activation=shape.activation, eps=1e-5, centre=not shape.gated)
    _call(block, inputs + _weights(shape, not shape.gated, torch.bfloat16), options, True)


def _run_linear(shape: Shape, tokens: int) -> None:
    inputs = [meta(tokens, shape.hidden), meta(shape.stripe, shape.hidden), meta(shape.stripe)]
    _call(column, inputs, Options(activation=shape.activation), True)


def _run_tf32() -> None:
    before, torch.backends.cuda.matmul.fp32_precision = torch.backends.cuda.matmul.fp32_precision, "tf32"
    try:
        run_mlp(HEADLINE, 8192, False, torch.float32)
    finally:
        torch.backends.cuda.matmul.fp32_precision = before


def cases() -> dict[str, Callable[[], None]]:
    """By name. All are one rank's shard at the headline's width, in bf16 unless the name says otherwise."""
    found: dict[str, Callable[[], None]] = {}
    for base in (HEADLINE, LLAMA_70B):
        kind = "gated-" * base.gated
        for activation in ACTIVATIONS:
            shape = base._replace(activation=activation)
            found[f"{kind}{activation}-inference"] = partial(run_mlp, shape, 8192, False)
            found[f"{kind}{activation}-training"] = partial(run_mlp, shape, 8192, True)
        for tokens in (1, 16, 64, 256, 512):  # small batches, and the narrower tiles that short chunks get
            found[f"{kind}{base.activation}-{tokens}-tokens"] = partial(run_mlp, base, tokens, False)
        found[f"{kind}block"] = partial(_run_block, base, 8192)
    return found | {
        "gated-gelu-biased": partial(run_mlp, LLAMA_70B._replace(activation="gelu"), 8192, True, bias=True),
        "gated-silu-fp32": partial(run_mlp, LLAMA_70B, 8192, True, torch.float32),
        "gelu-tf32": _run_tf32,
        "gelu-unaligned": partial(run_mlp, HEADLINE._replace(hidden=8191), 8192, False),
        "linear": partial(_run_linear, HEADLINE, 8192),
        "dropout": lambda: launch_dropout(meta(8192, 8192), meta(8192, 8192), meta(1, dtype=torch.int64), 0.1, 1 / 0.9),
    }
