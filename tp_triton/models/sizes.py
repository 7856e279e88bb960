"""A Hugging Face model's sizes, from its config alone."""

from typing import NamedTuple

from tp_triton.models.families import activation_of, listed
from tp_triton.models.io.config import read_config
from tp_triton.nn.base import check_sizes


class Sizes(NamedTuple):
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    layers: int
    vocab: int  # 0 for a model of images
    activation: str
    gated: bool
    bias: bool  # in the MLP
    norm: str  # "layer" or "rms"
    fused_qkv: bool = False  # one layer computes Q, K and V
    residual: str = "pre-norm"  # which runs as a block; or "parallel" or "post-norm", whose branches run one by one
    branch_norms: bool = False  # each branch has a norm before its add
    scale: float = 1.0  # of each branch
    dropout: bool = False  # before the adds, so that in training mode the branches run one by one


def model_sizes(name: str) -> Sizes:
    config = read_config(name)
    from transformers.activations import ACT2FN

    family, gpt2 = listed(config), config.model_type == "gpt2"
    hidden, heads, layers = config.hidden_size, config.num_attention_heads, config.num_hidden_layers
    inner = (config.n_inner or 4 * hidden) if gpt2 else config.intermediate_size
    check_sizes(hidden_size=hidden, intermediate_size=inner, num_attention_heads=heads, num_hidden_layers=layers)
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    head_dim = getattr(config, "head_dim", None) or hidden // heads
    check_sizes(num_key_value_heads=kv_heads, head_dim=head_dim)
    asked = config.activation_function if gpt2 else getattr(config, "hidden_activation", None) or config.hidden_act
    if asked not in ACT2FN:
        raise ValueError(f"the config of {name} asks for the unknown activation {asked!r}")
    activation = activation_of(ACT2FN[asked])
    gated = family.mlp[1].up is not None
    bias = getattr(config, "mlp_bias", not gated)
    vocab = 0
    if "embedding" in family.plan.values():
        check_sizes(vocab_size=(vocab := config.vocab_size))
    norm = "layer" if family.norm == "layer" else "rms"
    sizes = Sizes(hidden, inner, heads, kv_heads, head_dim, layers, vocab, activation, gated, bias, norm)
    if (layer := family.layer) is None:
        return sizes._replace(residual="post-norm")
    return sizes._replace(
        fused_qkv=family.fused_qkv,
        residual="parallel" if layer.parallel and getattr(config, layer.parallel) else "pre-norm",
        branch_norms=layer.after_mlp is not None,
        scale=float(getattr(config, layer.scale)) if layer.scale else 1.0,
        dropout=bool(family.dropout and getattr(config, family.dropout)),
    )


def check_options(sizes: Sizes, sequence_parallel: bool, fused_loss: bool) -> None:
    """Refuses what `parallelize` would refuse for the family of a model with these sizes."""
    for flag, given in (("--sequence-parallel", sequence_parallel), ("--fused-loss", fused_loss)):
        if given and (not sizes.vocab or sizes.residual == "post-norm"):
            raise ValueError(f"{flag} is for decoders, and this model is not one")
