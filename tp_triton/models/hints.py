"""The names by which the parts of Hugging Face models are recognised. Each match is verified before it is used."""

import re
from typing import Any

import torch.nn.functional as F
from torch import nn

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
ROUTERS = ("gate", "router")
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
ROTARY = re.compile(r"apply_\w*rotary\w*")  # a function that attention's forward calls
RESIDUAL_DROPOUT = "resid_dropout"  # in transformers' own attention modules, it comes last

_STATES = ("training", "gradient_checkpointing", "name_or_path")  # attributes that are not part of a module's structure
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


def constants_of(module: nn.Module) -> dict[str, Any]:
    """Its switches and its numbers."""
    numbers = {key: value for key, value in vars(module).items() if type(value) in (int, float)}
    return switches_of(module) | {key: value for key, value in numbers.items() if not key.startswith("_")}


def switches_of(module: nn.Module) -> dict[str, Any]:
    """The attributes that may decide which of its code runs."""
    plain = {key: value for key, value in vars(module).items() if value is None or type(value) in (bool, str)}
    return {key: value for key, value in plain.items() if not key.startswith("_") and key not in _STATES}
