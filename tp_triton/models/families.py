"""All that is known of Hugging Face families: a plan for each listed one, and the names by which others are recognised.

A plan's patterns start at the model's `base_model`. The names are hints: what they suggest is verified at the call.
"""

import re
import sys
from dataclasses import replace
from types import ModuleType
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import nn

from tp_triton.models.plan import MLP, Attention, BertMLP, Layer, Style


class Family(NamedTuple):
    plan: dict[str, Style]
    layers: str  # the list of them
    layer: Layer | None  # None for BERT's, which normalises after each add
    norm: str = "layer"  # or "rms"
    softcap: str | None = None  # the config's names for what is done to the logits
    divisor: str | None = None
    dropout: str | None = None  # the config's name for the rate before the layer's adds

    @property
    def mlp(self) -> tuple[str, MLP]:
        return next((pattern, style) for pattern, style in self.plan.items() if isinstance(style, MLP))

    @property
    def fused_qkv(self) -> bool:
        return any(isinstance(style, Attention) and len(style.qkv) == 1 for style in self.plan.values())


_QKVO = Attention(("q_proj", "k_proj", "v_proj"), "o_proj", "head_dim", dropout=("attention_dropout",))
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
            ("c_attn",), "c_proj", "head_dim", dropout=("attn_dropout",),
            counts={"num_heads": "heads", "split_size": "width"},
        ),
        "h.*.mlp": MLP("c_fc", "act", "c_proj", then=("dropout",)),
    }, "h", Layer(
        "ln_1", "attn", "ln_2", attention_dropout="attn.resid_dropout", mlp_dropout="mlp.dropout"
    ), dropout="resid_pdrop"),
    "gpt_neox": Family({
        "embed_in": "embedding",
        "layers.*.attention": Attention(
            ("query_key_value",), "dense", "head_size", interleaved=True, dropout=("attention_dropout",)
        ),
        "layers.*.mlp": MLP("dense_h_to_4h", "act", "dense_4h_to_h"),
    }, "layers", replace(
        _PRE_NORM, attention="attention", parallel="use_parallel_residual",
        attention_dropout="post_attention_dropout", mlp_dropout="post_mlp_dropout",
    ), dropout="hidden_dropout"),
    "bert": Family({
        "embeddings.word_embeddings": "embedding",
        "encoder.layer.*.attention.self": Attention(
            ("query", "key", "value"), "../output.dense", "attention_head_size", dropout=("dropout",),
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
    "gemma2": Family(_LLAMA, "layers", _SANDWICH, "rms", softcap="final_logit_softcapping"),
    "granite": Family(
        _LLAMA, "layers", replace(_PRE_NORM, scale="residual_multiplier"), "rms", divisor="logits_scaling"
    ),
}  # fmt: skip

# From the model itself, where it has them. Other task heads are small, and stay whole.
HEADS = {"lm_head": "head", "embed_out": "head", "cls.predictions.decoder": "head", "cls.predictions": "alias"}

# An MLP's activated layer, the layer that it gates, and its row layer.
MLPS = (
    ("gate_proj", "up_proj", "down_proj"), ("wi_0", "wi_1", "wo"), ("w1", "w3", "w2"), ("fc1", "fc3", "fc2"),
    ("gate_up_proj", None, "down_proj"), ("up_proj", None, "down_proj"), ("fc1", None, "fc2"), ("wi", None, "wo"),
    ("c_fc", None, "c_proj"), ("fc_in", None, "fc_out"), ("dense_h_to_4h", None, "dense_4h_to_h"), ("Wi", None, "Wo"),
    ("lin1", None, "lin2"), ("input_linear", None, "output_linear"), ("linear_fc1", None, "linear_fc2"),
    ("intermediate.dense", None, "output.dense"), ("intermediate_dense", None, "output_dense"),
    ("weights_in", None, "weights_out"), ("linear1", None, "linear2"),
)  # fmt: skip
INNER_DROPOUTS = ("activation_dropout", "intermediate_dropout")  # modules between an MLP's layers
EXPERT_LIST = re.compile(r"(?<!shared_)experts\.")  # one module for each would need an all-reduce for each
SHARED_EXPERTS, SHARED_EXPERT_GATE = ("shared_experts", "shared_expert", "shared_mlp"), "shared_expert_gate"

PROJECTIONS = (
    ("q_proj", "k_proj", "v_proj"), ("query", "key", "value"), ("q", "k", "v"), ("q_lin", "k_lin", "v_lin"),
    ("Wq", "Wk", "Wv"), ("query_proj", "key_proj", "value_proj"), ("q_b_proj", "kv_b_proj"), ("q_proj", "kv_b_proj"),
    ("q_attn", "c_attn"), ("qkv_proj",), ("query_key_value",), ("c_attn",), ("Wqkv",), ("qkv",), ("W_pack",),
)  # fmt: skip
INTERLEAVED = ("query_key_value", "kv_b_proj")  # those that usually compute head by head
OUTS = ("o_proj", "out_proj", "dense", "c_proj", "o", "out_lin", "Wo", "proj", "projection", "../output.dense")
GATES = ("gate_proj", "g_proj")
LATENT, BEFORE_LATENT = "kv_a_proj_with_mqa", ("q_a_proj", "q_a_layernorm", "kv_a_layernorm", "indexer")
BIASES = ("alibi", "position_bias")
HEAD_DIMS = ("head_dim", "head_size", "attention_head_size", "key_value_proj_dim", "depth", "v_head_dim")
GROUP_COUNTS = ("num_key_value_groups", "num_queries_per_kv")
WIDTHS = (
    "all_head_size",
    "split_size",
    "embed_dim",
    "hidden_size",
    "inner_dim",
    "d_model_size",
    "attention_hidden_size",
)
WEIGHT_DROPOUTS = ("attention_dropout", "attn_dropout", "attn_drop", "dropout", "dropout_prob", "attn_dropout_p")

STATES = ("training", "gradient_checkpointing", "name_or_path")  # attributes that are not part of a module's structure
LINEARS = ("FalconLinear",)  # subclasses that compute the same
# What is done to the logits, as `Logits` has it.
MULTIPLIERS, DIVISORS = ("logit_scale", "lm_head_multiplier", "logits_scaling"), ("logits_scaling",)
SOFTCAPS = ("final_logit_softcapping", "logits_soft_cap")
# Those of a decoder's forward that nothing between its layers depends on.
DECODER_ARGUMENTS = (
    "input_ids", "attention_mask", "position_ids", "past_key_values", "cache", "inputs_embeds", "use_cache",
    "token_type_ids",
)  # fmt: skip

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


def activation_of(function: Any) -> str | None:
    """Our name for an activation module or function. None if the GEMM's epilogue lacks it."""
    kind = type(function)
    if kind is nn.GELU:
        return "gelu_tanh" if function.approximate == "tanh" else "gelu"
    if kind.__module__.startswith(("torch.", "transformers.")) and kind.__name__ in _ACTIVATIONS:
        return _ACTIVATIONS[kind.__name__]
    return function.__name__ if function in (F.gelu, F.relu, F.silu) else None


def listed(config: Any) -> Family | None:
    return None if getattr(config, "add_cross_attention", False) else FAMILIES.get(config.model_type)


def source_of(model: Any) -> str:
    """The Python module with a listed family's own code."""
    return f"transformers.models.{model.config.model_type}.modeling_{model.config.model_type}"


def is_builtin(module: nn.Module) -> bool:
    return type(module).__module__.startswith("transformers.models.")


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
