"""Tiny models of families that are sharded in part, by a plan. Their checkpoints differ from their state dicts."""

import torch

from tests.tiny_models import VOCAB, transformers

_TEXT = dict(
    vocab_size=VOCAB, hidden_size=32, intermediate_size=38, num_attention_heads=4, num_key_value_heads=2, head_dim=8,
    num_hidden_layers=2, pad_token_id=0, bos_token_id=1, eos_token_id=None,
)  # fmt: skip
_VISION = dict(hidden_size=16, intermediate_size=24, num_attention_heads=2, num_hidden_layers=2, image_size=8)
_MLP = dict(style="mlp", first="gate_proj", activation="act_fn", out="down_proj", up="up_proj")
_ATTENTION = dict(
    style="attention", qkv=("q_proj", "k_proj", "v_proj"), out="o_proj", head_dim="head_dim",
    counts={"num_key_value_groups": "groups"},
)  # fmt: skip
PLANS = {
    "gemma2": {"model.layers.*.mlp": _MLP},  # its embedding has a buffer that no checkpoint holds
    "llava": {"model.language_model": "auto", "lm_head": "head"},  # its checkpoints have other names
    "mixtral": {"model.layers.*.self_attn": _ATTENTION},  # its checkpoints hold each expert apart
}


def build_other(family):
    if family == "llava":
        vision = transformers.CLIPVisionConfig(patch_size=4, **_VISION)
        config = transformers.LlavaConfig(
            vision_config=vision, text_config=transformers.LlamaConfig(**_TEXT), image_token_index=1
        )
        model = transformers.LlavaForConditionalGeneration(config)
    else:
        experts = dict(num_local_experts=12) if family == "mixtral" else {}  # 10 sorts before 2
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(family, **_TEXT, **experts)
        )
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) / 8
    return model
