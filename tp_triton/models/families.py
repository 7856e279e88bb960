"""The Hugging Face families, each as a plan. Patterns start at the model's `base_model`."""

import sys
from dataclasses import replace
from types import ModuleType
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import nn

from tp_triton.models.plan import HOW_TO_PLAN, MLP, Attention, BertMLP, Layer, Style, join, matches


class Family(NamedTuple):
    plan: dict[str, Style]
    layers: str  # the list of them
    layer: Layer | None  # None for BERT's, which normalises after each add
    norm: str = "layer"  # "rms"; or "gemma", an RMSNorm whose weight is stored less one
    softcap: str | None = None  # the config's names for what is done to the logits
    divisor: str | None = None
    dropout: str | None = None  # the config's name for the rate before the layer's adds

    @property
    def mlp(self) -> tuple[str, MLP]:
        return next((pattern, style) for pattern, style in self.plan.items() if isinstance(style, MLP))

    @property
    def fused_qkv(self) -> bool:
        return any(isinstance(style, Attention) and len(style.qkv) == 1 for style in self.plan.values())


_QKVO = Attention(("q_proj", "k_proj", "v_proj"), "o_proj", "head_dim", dropout="attention_dropout")
_GROUPED = replace(_QKVO, counts={"num_key_value_groups": "groups"})
_LLAMA: dict[str, Style] = {
    "embed_tokens": "embedding",
    "layers.*.self_attn": _GROUPED,
    "layers.*.mlp": MLP("gate_proj", "act_fn", "down_proj", up="up_proj"),
}
_PRE_NORM = Layer("input_layernorm", "self_attn", "post_attention_layernorm")
_SANDWICH = Layer(
    "input_layernorm",
    "self_attn",
    "pre_feedforward_layernorm",
    after_attention="post_attention_layernorm",
    after_mlp="post_feedforward_layernorm",
)
FAMILIES = {
    "gpt2": Family({
        "wte": "embedding",
        "h.*.attn": Attention(
            ("c_attn",), "c_proj", "head_dim", dropout="attn_dropout",
            counts={"num_heads": "heads", "split_size": "width"},
        ),
        "h.*.mlp": MLP("c_fc", "act", "c_proj", then=("dropout",)),
    }, "h", Layer(
        "ln_1", "attn", "ln_2", attention_dropout="attn.resid_dropout", mlp_dropout="mlp.dropout"
    ), dropout="resid_pdrop"),
    "gpt_neox": Family({
        "embed_in": "embedding",
        "layers.*.attention": Attention(
            ("query_key_value",), "dense", "head_size", interleaved=True, dropout="attention_dropout"
        ),
        "layers.*.mlp": MLP("dense_h_to_4h", "act", "dense_4h_to_h"),
    }, "layers", replace(
        _PRE_NORM, attention="attention", parallel="use_parallel_residual",
        attention_dropout="post_attention_dropout", mlp_dropout="post_mlp_dropout",
    ), dropout="hidden_dropout"),
    "bert": Family({
        "embeddings.word_embeddings": "embedding",
        "encoder.layer.*.attention.self": Attention(
            ("query", "key", "value"), "../output.dense", "attention_head_size", dropout="dropout",
            counts={"num_attention_heads": "heads", "all_head_size": "width"},
        ),
        "encoder.layer.*": BertMLP("intermediate.dense", "intermediate.intermediate_act_fn", "output.dense"),
    }, "encoder.layer", None),
    "vit": Family({
        "layers.*.attention": replace(_QKVO, counts={"num_attention_heads": "heads"}),
        "layers.*.mlp": MLP("fc1", "activation_fn", "fc2"),
    }, "layers", Layer(
        "layernorm_before", "attention", "layernorm_after", attention_dropout="dropout", mlp_dropout="dropout"
    ), dropout="hidden_dropout_prob"),
    "llama": Family(_LLAMA, "layers", _PRE_NORM, "rms"),
    "mistral": Family(_LLAMA, "layers", _PRE_NORM, "rms"),
    "qwen2": Family(_LLAMA, "layers", _PRE_NORM, "rms"),
    "qwen3": Family(
        _LLAMA | {"layers.*.self_attn": replace(_GROUPED, head_norms=("q_norm", "k_norm"))}, "layers", _PRE_NORM, "rms"
    ),
    "gemma2": Family(_LLAMA, "layers", _SANDWICH, "gemma", softcap="final_logit_softcapping"),
    "granite": Family(
        _LLAMA, "layers", replace(_PRE_NORM, scale="residual_multiplier"), "rms", divisor="logits_scaling"
    ),
}  # fmt: skip

# From the model itself, where it has them. Other task heads are small, and stay whole.
_HEADS = {"lm_head": "head", "embed_out": "head", "cls.predictions.decoder": "head", "cls.predictions": "alias"}

_ACTIVATIONS = {
    "GELUActivation": "gelu",
    "AccurateGELUActivation": "gelu_tanh",
    "FastGELUActivation": "gelu_tanh",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
    "ReLU": "relu",
    "SiLU": "silu",
    "SiLUActivation": "silu",
}


def activation_of(function: Any, where: str) -> str:
    """Our name for an activation module or function."""
    kind = type(function)
    if kind is nn.GELU:
        return "gelu_tanh" if function.approximate == "tanh" else "gelu"
    if kind.__module__.startswith(("torch.", "transformers.")) and kind.__name__ in _ACTIVATIONS:
        return _ACTIVATIONS[kind.__name__]
    if function in (F.gelu, F.relu, F.silu):
        return function.__name__
    raise ValueError(
        f"{where} is {getattr(function, '__name__', kind.__name__)}, and the fused MLP has only GELU, ReLU and SiLU. "
        "Any element-wise activation works in a plan that makes the layers around it 'column' and 'row'."
    )


def family_of(config: Any) -> Family:
    if config.model_type not in FAMILIES:
        raise ValueError(f"the family {config.model_type!r} is not one of {', '.join(FAMILIES)}. {HOW_TO_PLAN}")
    return FAMILIES[config.model_type]


def source_of(model: Any) -> str:
    """The Python module with the family's own code."""
    return f"transformers.models.{model.config.model_type}.modeling_{model.config.model_type}"


def styles_of(model: Any) -> dict[str, Style]:
    """A style for each module that the model's family shards."""
    if not is_pretrained(model):
        raise ValueError(f"{type(model).__name__} is not a Hugging Face model. {HOW_TO_PLAN}")
    family, base = family_of(model.config), model.base_model
    if getattr(model.config, "add_cross_attention", False):
        raise ValueError(f"{type(model).__name__} with add_cross_attention=True has no built-in plan. {HOW_TO_PLAN}")
    prefix = next(name for name, module in model.named_modules() if module is base)
    source = source_of(model)
    styles: dict[str, Style] = {name: style for name, style in _HEADS.items() if matches(model, name)}
    for pattern, style in family.plan.items():
        names = matches(model, join(prefix, pattern))
        if not names:
            raise ValueError(f"{type(model).__name__} lacks its family's {join(prefix, pattern)}. {HOW_TO_PLAN}")
        for name in names:
            kind = type(model.get_submodule(name))
            if not isinstance(style, str) and kind.__module__ != source:
                raise ValueError(f"{name} is a {kind.__name__}, which is not its family's own. {HOW_TO_PLAN}")
            styles[name] = style
    return styles


def is_pretrained(module: nn.Module) -> bool:
    """Imports nothing: there is no such model until transformers has been imported."""
    source = sys.modules.get("transformers.modeling_utils")
    return source is not None and isinstance(module, source.PreTrainedModel)


def pretrained_around(model: nn.Module) -> dict[str, Any]:
    """For each module's name, the innermost Hugging Face model that it is or is part of, or None."""
    found: dict[str, Any] = {}
    for name, module in model.named_modules():
        found[name] = module if is_pretrained(module) else found.get(name.rpartition(".")[0])
    return found


def import_transformers() -> ModuleType:
    try:
        import transformers
    except ImportError as error:
        raise ValueError("Hugging Face models need transformers: pip install 'tp-triton[models]'") from error
    return transformers
