"""The flags that the commands share, and their limits."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from math import gcd

import torch

from tp_triton.kernels.activation import ACTIVATIONS
from tp_triton.models.plan import Options
from tp_triton.models.sizes import Sizes, check_options, model_sizes
from tp_triton.schedule.transports import TRANSPORTS
from tp_triton.tuning.shard import TARGETS, Lora, Shard

MAX_RANKS, MAX_WIDTH, MAX_TOKENS, MAX_LORA_RANK = 1024, 2**20, 2**24, 4096
DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
_SHORT_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
_SIZE_FLAGS = ("intermediate", "heads", "kv_heads", "activation", "gated")


def count(limit: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and len(text) < 20 and 1 <= int(text) <= limit):
            raise ArgumentTypeError(f"must be a whole number from 1 to {limit}, not {text!r}")
        return int(text)

    return parse


def add_dtype(
    parser: ArgumentParser, default: str | None = "bfloat16", about: str = "default: bfloat16", flag: str = "--dtype"
) -> None:
    parser.add_argument(
        flag, type=lambda text: _SHORT_DTYPES.get(text, text), choices=DTYPES, default=default, help=about
    )


def add_options(parser: ArgumentParser) -> None:
    """The keywords of `parallelize`."""
    parser.add_argument("--chunks", type=count(MAX_TOKENS), metavar="N", help="default: the cost model's choice")
    parser.add_argument("--sequence-parallel", action="store_true", help="a rank holds a slice of the tokens")
    add_dtype(parser, None, "of the sums between ranks (default: --dtype)", "--reduce-dtype")
    parser.add_argument("--fused-loss", action="store_true", help="with --model: the head and the loss are one op")


def add_transport(parser: ArgumentParser, about: str, default: str | None = None) -> None:
    parser.add_argument("--transport", choices=TRANSPORTS, default=default, help=about)


def options_of(arguments: Namespace) -> Options:
    reduce_dtype = DTYPES.get(arguments.reduce_dtype)
    if arguments.fused_loss and arguments.model is None:
        raise ValueError("--fused-loss needs --model")
    return Options(arguments.chunks, arguments.sequence_parallel, reduce_dtype, arguments.fused_loss)


def shard_of(arguments: Namespace, ranks: int) -> Shard:
    sizes, options = sizes_of(arguments), options_of(arguments)
    if arguments.model is not None:
        check_options(sizes, options.sequence_parallel, options.fused_loss)
    scattered, lora = options.sequence_parallel and ranks > 1, _lora_of(arguments, sizes)
    return Shard(sizes, ranks, DTYPES[arguments.dtype], scattered, options.reduce_dtype, options.chunks, lora)


def _lora_of(arguments: Namespace, sizes: Sizes) -> Lora | None:
    if arguments.lora_rank is None:
        if arguments.lora_targets or arguments.lora_dropout:
            raise ValueError("--lora-targets and --lora-dropout need --lora-rank")
        return None
    if "gate" in (arguments.lora_targets or ()) and not sizes.gated:
        raise ValueError("--lora-targets has gate, but the MLP is not gated: its layers are up and down")
    return Lora(arguments.lora_rank, tuple(arguments.lora_targets or TARGETS), arguments.lora_dropout)


def add_sizes(parser: ArgumentParser) -> None:
    source, width = parser.add_mutually_exclusive_group(required=True), count(MAX_WIDTH)
    source.add_argument("--model", metavar="NAME", help="a Hugging Face name or folder; only its config is read")
    source.add_argument("--hidden", type=width, metavar="H", help="the hidden size")
    parser.add_argument("--intermediate", type=width, metavar="N", help="the MLP's width (default: 4 H)")
    parser.add_argument("--heads", type=width, metavar="N", help="default: as many as make heads of up to 128")
    parser.add_argument("--kv-heads", type=width, metavar="N", help="default: --heads")
    parser.add_argument("--gated", action="store_true", help="as in Llama: a gated MLP, RMSNorm and no biases")
    parser.add_argument("--activation", choices=ACTIVATIONS, help="default: gelu, or silu if gated")
    add_dtype(parser)
    add_options(parser)
    parser.add_argument("--lora-rank", type=count(MAX_LORA_RANK), metavar="R", help="train LoRA, on frozen weights")
    parser.add_argument(
        "--lora-targets", choices=TARGETS, nargs="+", metavar="LAYER", help=f"of {' '.join(TARGETS)} (default: all)"
    )
    parser.add_argument("--lora-dropout", action="store_true", help="the adapters' inputs have dropout")


def sizes_of(arguments: Namespace) -> Sizes:
    if arguments.model is not None:
        if given := [f"--{flag.replace('_', '-')}" for flag in _SIZE_FLAGS if getattr(arguments, flag)]:
            raise ValueError(f"--model sets every size, so it cannot go with {', '.join(given)}")
        sizes = model_sizes(arguments.model)
    else:
        hidden, gated = arguments.hidden, arguments.gated
        heads = arguments.heads or hidden // gcd(hidden, 128)
        if hidden % heads:
            raise ValueError(f"a hidden size of {hidden} does not divide into {heads} heads")
        sizes = Sizes(
            hidden, arguments.intermediate or 4 * hidden, heads, arguments.kv_heads or heads, hidden // heads, 1, 0,
            arguments.activation or ("silu" if gated else "gelu"), gated, not gated, "rms" if gated else "layer",
        )  # fmt: skip
    if sizes.heads % sizes.kv_heads:
        raise ValueError(f"{sizes.heads} heads are not a multiple of {sizes.kv_heads} KV heads")
    if (widest := max(sizes.hidden, sizes.intermediate, sizes.heads * sizes.head_dim, sizes.vocab)) > MAX_WIDTH:
        raise ValueError(f"a layer {widest} wide is past the limit of {MAX_WIDTH}")
    return sizes
