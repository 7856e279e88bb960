"""A Hugging Face model's sizes, from its config alone."""

from typing import Any, NamedTuple

import torch

from tp_triton.comm.agreement import describe
from tp_triton.models import experts
from tp_triton.models.attention import head_counts
from tp_triton.models.compat import is_conv1d
from tp_triton.models.io.config import on_meta, read_config
from tp_triton.models.linear import features_of
from tp_triton.models.mlp import activation_in
from tp_triton.models.plan import MLP, Attention, BertMLP, Layer, Mixture, find, join
from tp_triton.models.recognise import compose, parts_of
from tp_triton.nn.base import check_sizes

_SIZES = (
    "hidden_size", "num_attention_heads", "num_key_value_heads", "num_hidden_layers", "head_dim", "vocab_size"
)  # fmt: skip
_BY_HAND = "Give the sizes of a similar layer instead, starting with --hidden."


class ExpertSizes(NamedTuple):
    number: int
    top_k: int
    shared: int = 0  # the width of the shared expert
    shared_gate: bool = False
    clamped: bool = False  # as gpt-oss's are, which also have biases, are `[in, out]`, and alternate gate and up


class LatentSizes(NamedTuple):
    """Of attention whose heads are projected from narrow vectors, which every rank computes."""

    query_inputs: int
    query_dim: int  # of a head
    kv_inputs: int
    kv_dim: int  # of a head's key and value together
    replicated: int  # the outputs of the layers that compute those vectors


class Sizes(NamedTuple):
    hidden: int
    intermediate: int  # with experts, of one of them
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
    packed_qkv: bool = False  # that one layer computes all of Q, then K, then V, so its bias is replicated
    transposed: bool = False  # a layer's weights are `[in, out]`, as GPT-2's are
    experts: ExpertSizes | None = None
    latent: LatentSizes | None = None


def model_sizes(name: str) -> Sizes:
    """Those of the layers that most of the model's weights are in, if they run as blocks or are BERT's."""
    config = read_config(name)
    text = config.get_text_config()
    check_sizes(**{key: value for key in _SIZES if (value := getattr(text, key, None)) is not None})
    try:
        model = on_meta(config, torch.float32)
    except Exception as error:  # the model's own code
        raise ValueError(f"the config of {name} does not build a model: {describe(error)}") from error
    parts = parts_of(model)
    recipe = compose(model, parts, {part.key: 0 for part in parts})
    shapes: dict[str, Layer | None] = {key: None for key, s in recipe.styles.items() if isinstance(s, BertMLP)}
    shapes |= recipe.layers
    for key, style in () if shapes else recipe.styles.items():
        if isinstance(style, MLP) and activation_in(owner := model.get_submodule(key), style) is None:
            kind = type(find(owner, str(style.activation))).__name__
            raise ValueError(f"the activation of {name}, {kind}, is not fused, so its cost is not modelled. {_BY_HAND}")
    stacks = [key for key, style in recipe.styles.items() if style == "experts"]
    if not shapes or not all(key.startswith(tuple(f"{path}." for path in shapes)) for key in stacks):
        raise ValueError(f"the layers of {name} do not all run as blocks, so their cost is not modelled. {_BY_HAND}")
    path = max(shapes, key=lambda key: sum(p.numel() for p in model.get_submodule(key).parameters()))
    layer, module, stack = shapes[path], model.get_submodule(path), model.get_submodule(path.rpartition(".")[0])
    inside = {key: style for key, style in recipe.styles.items() if f"{key}.".startswith(f"{path}.")}
    at, attention = next((pair for pair in inside.items() if isinstance(pair[1], Attention)), ("", None))
    inner = _inner_sizes(model, inside)
    if not isinstance(attention, Attention) or attention.gates or inner["activation"] is None:
        raise ValueError(f"the cost of the attention or the activation of {name} is not modelled. {_BY_HAND}")

    def features(owner: str, key: str) -> Any:
        return features_of(model.get_submodule(join(owner, key)))

    (width, hidden), size = features(at, attention.out), getattr(model.get_submodule(at), str(attention.head_dim), 0)
    size = size or width // config.get_text_config().num_attention_heads
    latent, counts = None, [width // size] * 2
    if attention.latent:
        (q_in, q_out), (kv_in, kv_out) = (features(at, key) for key in attention.qkv)
        replicated = features(at, attention.latent)[1] + (q_in if q_in != hidden else 0)
        latent = LatentSizes(q_in, q_out // counts[0], kv_in, kv_out // counts[0], replicated)
    else:
        found: Any = head_counts([features(at, key)[1] for key in attention.qkv], width, size, attention.interleaved)
        counts = found
    centres = any(kind.centres for key, kind in recipe.norms.items() if key.startswith(f"{path}."))
    sizes = Sizes(
        hidden, heads=counts[0], kv_heads=counts[1], head_dim=size, layers=len(stack),
        vocab=getattr(text, "vocab_size", 0) if "embedding" in recipe.styles.values() else 0, latent=latent, **inner,
        norm="layer" if centres else "rms", fused_qkv=len(attention.qkv) == 1,
        packed_qkv=len(attention.qkv) == 1 and not attention.interleaved,
    )  # fmt: skip
    if layer is None:
        return sizes._replace(residual="post-norm")
    rates = [find(module, key) for key in (layer.attention_dropout, layer.mlp_dropout, *layer.rates) if key]
    return sizes._replace(
        residual="parallel" if layer.parallel or layer.mlp_norm is None else "pre-norm",
        branch_norms=layer.after_mlp is not None and layer.mlp_norm is not None,
        scale=float(getattr(module, layer.scale)) if layer.scale else 1.0,
        dropout=any(getattr(rate, "p", rate) for rate in rates),
    )


def _inner_sizes(model: Any, styles: dict[str, Any]) -> dict[str, Any]:
    """The fields of `Sizes` that a layer's MLP or experts give. `styles` are that layer's."""
    where, mlp = next(((key, style) for key, style in styles.items() if isinstance(style, MLP)), ("", None))
    out: Any = model.get_submodule(join(where, mlp.out)) if mlp else None
    features: Any = features_of(out) if mlp else (0, 0)
    for path, style in styles.items():
        if isinstance(style, Mixture):
            _, mixing = experts.reading_of(module := model.get_submodule(path), style, 1)
            count, clamped = len(find(module, style.experts).down_proj), mixing.limit is not None
            sizes = ExpertSizes(count, mixing.top_k, features[0], bool(style.gate), clamped)
            own = dict(intermediate=mixing.width, activation=mixing.gate_activation, experts=sizes)
            return own | dict(gated=True, bias=clamped)
    assert mlp is not None
    own = dict(intermediate=features[0], activation=activation_in(model.get_submodule(where), mlp))
    return own | dict(gated=bool(mlp.up or mlp.packed), bias=out.bias is not None, transposed=is_conv1d(out))


def check_options(sizes: Sizes, sequence_parallel: bool, fused_loss: bool) -> None:
    """Refuses what `parallelize` would refuse for the family of a model with these sizes."""
    for flag, given in (("--sequence-parallel", sequence_parallel), ("--fused-loss", fused_loss)):
        if given and (not sizes.vocab or sizes.residual == "post-norm"):
            raise ValueError(f"{flag} is for decoders, and this model is not one")
