"""Calls of the layers on meta tensors. Under `offline.compiling_for` they compile what a card would run."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from bench.shapes import HEADLINE, LLAMA_70B, Shape
from tp_triton.compute.backend import TRITON
from tp_triton.kernels.activation import ACTIVATIONS
from tp_triton.kernels.config import cdiv
from tp_triton.kernels.epilogue import Epilogue
from tp_triton.models.sizes import Sizes
from tp_triton.tuning.shard import Shard


def meta(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def run(
    layer: str, shape: Shape, tokens: int, train: bool, dtype: torch.dtype = torch.bfloat16, bias: bool = False
) -> None:
    """One rank's shard of `shape`, on its own and in one chunk."""
    heads, bias = cdiv(shape.hidden // shape.ranks, 128), bias or not shape.gated
    sizes = Sizes(shape.hidden, shape.stripe, heads, heads, 128, 1, 0, shape.activation, shape.gated, bias, shape.norm)
    shard = Shard(sizes, 1, dtype)
    shard.call(layer, shard.inputs(layer, tokens, "meta"), "", train)()


def _run_tf32() -> None:
    before, torch.backends.cuda.matmul.fp32_precision = torch.backends.cuda.matmul.fp32_precision, "tf32"
    try:
        run("mlp", HEADLINE, 8192, False, torch.float32)
    finally:
        torch.backends.cuda.matmul.fp32_precision = before


def _run_elementwise() -> None:
    stripe, sums = meta(8192, HEADLINE.stripe), meta(1, HEADLINE.stripe, dtype=torch.float32)
    TRITON.activation_backward(stripe, stripe, Epilogue("gelu", pre=stripe, backward=True, bias_grads=sums))
    TRITON.dropout(stripe, stripe, meta(1, dtype=torch.int64), 0.1, 1 / 0.9)


def cases() -> dict[str, Callable[[], None]]:
    """By name. All are at the headline's hidden size, in bf16 and for 8192 tokens unless the name says otherwise."""
    found: dict[str, Callable[[], None]] = {}
    mlp = partial(run, "mlp")
    for base in (HEADLINE, LLAMA_70B):
        kind = "gated-" * base.gated
        for activation in ACTIVATIONS:
            shape = base._replace(activation=activation)
            found[f"{kind}{activation}-inference"] = partial(mlp, shape, 8192, False)
            found[f"{kind}{activation}-training"] = partial(mlp, shape, 8192, True)
        for tokens in (1, 16, 64, 256, 512):  # small batches, and the narrower tiles that short chunks get
            found[f"{kind}{base.activation}-{tokens}-tokens"] = partial(mlp, base, tokens, False)
        found[f"{kind}block"] = partial(run, "block", base, 8192, True)
    return found | {
        "gated-gelu-biased": partial(mlp, LLAMA_70B._replace(activation="gelu"), 8192, True, bias=True),
        "gated-silu-biased": partial(mlp, LLAMA_70B, 8192, True, bias=True),
        "gated-silu-fp32": partial(mlp, LLAMA_70B, 8192, True, torch.float32),
        "gelu-tf32": _run_tf32,
        "gelu-unaligned": partial(mlp, HEADLINE._replace(hidden=8191), 8192, False),
        "gelu-16-tokens-unvectorised": partial(mlp, HEADLINE._replace(hidden=8184), 16, False),
        "elementwise": _run_elementwise,
    }
