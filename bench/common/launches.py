"""Calls of the layers on meta tensors. Under `offline.compiling_for` they compile what a card would run."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bench.common.link import imaginary_peers
from bench.common.shapes import HEADLINE, LLAMA_8B, LLAMA_70B, MIXTRAL, QWEN3_30B, Shape
from tp_triton.compute.backend import TRITON
from tp_triton.kernels import exchange
from tp_triton.kernels.activation import ACTIVATIONS
from tp_triton.kernels.config import cdiv
from tp_triton.kernels.epilogue import Epilogue
from tp_triton.kernels.launch import launch_finish
from tp_triton.kernels.lora import Mask
from tp_triton.models.sizes import ExpertSizes, Sizes
from tp_triton.tuning.shard import Lora, Shard


def meta(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def run(
    layer: str, shape: Shape, tokens: int, train: bool, dtype: torch.dtype = torch.bfloat16, bias: bool = False
) -> None:
    """One rank's shard of `shape`, on its own and in one chunk."""
    heads, bias = cdiv(shape.hidden // shape.ranks, 128), bias or not shape.gated
    sizes = Sizes(shape.hidden, shape.width, heads, heads, 128, 1, 0, shape.activation, shape.gated, bias, shape.norm)
    shard = Shard(sizes, 1, dtype)
    shard.call(layer, shard.inputs(layer, tokens, "meta"), "", train)()


def _run_tf32() -> None:
    before, torch.backends.cuda.matmul.fp32_precision = torch.backends.cuda.matmul.fp32_precision, "tf32"
    try:
        run("mlp", HEADLINE, 8192, False, torch.float32)
    finally:
        torch.backends.cuda.matmul.fp32_precision = before


def _run_attention_input(tokens: int, train: bool) -> None:
    """Q, K and V of Llama 3 8B on 4 ranks, with biases, and their rotary positions."""
    shard = Shard(Sizes(4096, 1, 8, 2, 128, 1, 0, "silu", True, True, "rms"), 1, torch.bfloat16)
    shard.call("column", shard.inputs("column", tokens, "meta"), "", train)()
    q, k = meta(tokens, 1024), meta(tokens, 256)
    TRITON.rotary(q, k, q, k, meta(1, tokens, dtype=torch.int64), tokens, 128, 5e5, 1)


def _run_rotary_tables() -> None:
    """Llama 3 70B's heads on 8 ranks: in bf16, with fp32 tables as under autocast, and with a quarter turned."""
    for tokens, width, dtype in ((8192, 128, None), (1, 128, None), (8192, 128, torch.float32), (8192, 32, None)):
        given = [meta(1, tokens, heads, 128).transpose(1, 2) for heads in (8, 1)]
        results = [torch.empty_like(x, dtype=dtype) for x in given]
        table = meta(1, tokens, width, dtype=results[0].dtype)
        TRITON.rotary_tables(*given, *results, table, table, width // 2, False)
        TRITON.rotary_tables(*results, *given, table, table, width // 2, True)


def _run_adapted(layers: tuple[str, ...], tokens: int, lora: Lora, train: bool) -> None:
    """Of Llama 3 70B on 8 ranks."""
    sizes = Sizes(8192, LLAMA_70B.width, 8, 1, 128, 1, 0, "silu", True, False, "rms")
    shard = Shard(sizes, 1, torch.bfloat16, lora=lora)
    for layer in layers:
        shard.call(layer, shard.inputs(layer, tokens, "meta"), "", train)()


def _run_experts(shape: Shape, tokens: int, train: bool, clamped: bool = False, dtype: Any = torch.bfloat16) -> None:
    kind = ExpertSizes(shape.experts, shape.top_k, clamped=clamped)
    sizes = Sizes(shape.hidden, shape.width, 4, 4, 128, 1, 0, "silu", True, clamped, "rms", experts=kind)
    shard = Shard(sizes, 1, dtype)
    shard.call("block", shard.inputs("block", tokens, "meta"), "", train)()


def _run_masked() -> None:
    """The thin products under LoRA's dropout."""
    mask = Mask(meta(1, dtype=torch.int64), meta(8192, dtype=torch.int64), 0, 1)
    for rank, dtype in ((16, torch.bfloat16), (256, torch.bfloat16), (16, torch.float32)):
        wide, low, a = meta(8192, 8192, dtype=dtype), meta(8192, rank, dtype=dtype), meta(rank, 8192, dtype=dtype)
        for result in ("low", "wide", "a"):
            TRITON.masked(wide, low, a.float() if result == "a" else a, mask, result)


def _run_head(layer: str) -> None:
    """GPT-2's vocabulary on 2 ranks."""
    shard = Shard(Sizes(4096, 1, 1, 1, 128, 1, 25129, "silu", True, False, "rms"), 1, torch.bfloat16)
    shard.call(layer, shard.inputs(layer, 4096, "meta"), "", True)()


def _run_elementwise() -> None:
    shard, sums = meta(8192, HEADLINE.width), meta(1, HEADLINE.width, dtype=torch.float32)
    TRITON.activation_backward(shard, shard, Epilogue("gelu", pre=shard, backward=True, bias_grads=sums))
    TRITON.dropout(shard, shard, meta(1, dtype=torch.int64), 0.1, 1 / 0.9)


def _run_epilogue_pass(dtype: torch.dtype) -> None:
    """What follows cuBLAS's products, which are in `dtype`."""
    width = HEADLINE.width
    product, shard, bias = meta(1, 8192, width, dtype=dtype), meta(8192, width), meta(width)
    sums = meta(2, width, dtype=torch.float32)
    backward = Epilogue("gelu", pre=shard, up=shard, backward=True, d_up=shard, hidden=shard, bias_grads=sums)
    for up_product, epilogue in (
        (None, Epilogue("gelu", bias, pre=shard)),
        (None, Epilogue(None, bias, residual=shard)),
        (product, Epilogue("silu", pre=shard, up=shard)),
        (None, backward),
    ):
        launch_finish(product, up_product, shard, epilogue, shard.dtype)


def _run_exchange(ranks: int, multicast: bool) -> None:
    peers = imaginary_peers(2**20, ranks, "meta", multicast)[1]
    for dtype in exchange.DTYPES:
        message = meta(8, dtype=dtype)
        exchange.request(peers, "all_reduce", message, message, 0, 2**20, False, False).run()


def cases() -> dict[str, Callable[[], None]]:
    """By name. All are at the headline's hidden size, in bf16 and for 8192 tokens unless the name says otherwise."""
    found: dict[str, Callable[[], None]] = {}
    mlp = partial(run, "mlp")
    for base in (HEADLINE, LLAMA_70B):
        kind = "gated-" if base.gated else ""
        for activation in ACTIVATIONS:
            shape = base._replace(activation=activation)
            found[f"{kind}{activation}-inference"] = partial(mlp, shape, 8192, False)
            found[f"{kind}{activation}-training"] = partial(mlp, shape, 8192, True)
        for tokens in (1, 64, 256, 384, 512):  # small batches, and the narrower tiles that short chunks get
            found[f"{kind}{base.activation}-{tokens}-tokens"] = partial(mlp, base, tokens, False)
        found[f"{kind}block"] = partial(run, "block", base, 8192, True)
    gpt_oss = Shape("gpt-oss-120b", 2880, 2880, 8, "silu", True, experts=128, top_k=4)
    return found | {
        "gated-gelu-biased": partial(mlp, LLAMA_70B._replace(activation="gelu"), 8192, True, bias=True),
        "gated-silu-biased": partial(mlp, LLAMA_70B, 8192, True, bias=True),
        "gated-silu-fp32": partial(mlp, LLAMA_70B, 8192, True, torch.float32),
        "gelu-tf32": _run_tf32,
        "gelu-unaligned": partial(mlp, HEADLINE._replace(hidden=8191), 128, False),
        "gelu-16-tokens-unvectorised": partial(mlp, HEADLINE._replace(hidden=8184), 16, False),
        "gated-silu-4779-wide": partial(mlp, LLAMA_8B._replace(intermediate=4779, ranks=1), 4096, True),
        "gated-silu-128-tokens": partial(mlp, LLAMA_8B, 128, True),
        "gated-silu-8b-1-token": partial(mlp, LLAMA_8B, 1, False),
        "head-25129-rows": partial(_run_head, "head"),
        "head-and-loss-25129-rows": partial(_run_head, "loss"),
        "qkv": partial(_run_attention_input, 8192, True),
        "qkv-1-token": partial(_run_attention_input, 1, False),
        "qkv-128-tokens": partial(_run_attention_input, 128, False),
        "rotary-tables": _run_rotary_tables,
        "epilogue-pass": partial(_run_epilogue_pass, torch.bfloat16),
        "epilogue-pass-fp32-products": partial(_run_epilogue_pass, torch.float32),
        "elementwise": _run_elementwise,
        "peer-multimem": partial(_run_exchange, 8, True),
        "peer-loads-and-stores": partial(_run_exchange, 8, False),
        "lora": partial(_run_adapted, ("column", "mlp"), 8192, Lora(16), True),
        "lora-384-tokens": partial(_run_adapted, ("mlp",), 384, Lora(16, ("gate", "up")), False),
        "lora-dropout": _run_masked,
        "experts-mixtral": partial(_run_experts, MIXTRAL, 8192, True),
        "experts-qwen3": partial(_run_experts, QWEN3_30B, 8192, True),
        "experts-qwen3-512-tokens": partial(_run_experts, QWEN3_30B, 512, True),
        "experts-qwen3-1-token": partial(_run_experts, QWEN3_30B, 1, False),
        "experts-gpt-oss": partial(_run_experts, gpt_oss, 8192, True, clamped=True),
        "experts-odd-width": partial(_run_experts, MIXTRAL._replace(ranks=3), 64, True),
        "experts-fp32": partial(_run_experts, MIXTRAL, 8192, True, dtype=torch.float32),
    }
