"""The one factory of tiny Hugging Face models with random weights, and what tests commonly do with them."""

import copy
import inspect
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

import tp_triton as tp
from tests.support.ranks import DEVICE
from tp_triton.nn.state import split_of, to_dense

transformers = pytest.importorskip("transformers")

VOCAB = 131
_TEXT = dict(vocab_size=VOCAB, max_position_embeddings=64, pad_token_id=0, bos_token_id=1, eos_token_id=None)
_QUIET = dict(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
CONFIGS = {
    "gpt2": _TEXT | dict(attn_pdrop=0.0, resid_pdrop=0.0, embd_pdrop=0.0, summary_first_dropout=0.0, n_inner=38),
    "gpt_neox": _TEXT | dict(classifier_dropout=0.0),
    "bert": _TEXT | _QUIET,
    "vit": _QUIET | dict(image_size=8, patch_size=4, encoder_stride=4),
    "llama": _TEXT | dict(hidden_size=36, num_attention_heads=9, num_key_value_heads=3, tie_word_embeddings=True),
    "mistral": _TEXT | dict(num_key_value_heads=1, sliding_window=4),
    "qwen2": _TEXT | dict(num_key_value_heads=2),
    "qwen3": _TEXT | dict(num_attention_heads=8, num_key_value_heads=2, head_dim=6),
    "gemma2": _TEXT | dict(num_key_value_heads=2, head_dim=6, sliding_window=4, final_logit_softcapping=2.0),
    "granite": _TEXT | dict(residual_multiplier=0.3, logits_scaling=3.0, embedding_multiplier=2.0),
}
_TASKS = {"bert": "MaskedLM", "vit": "ImageClassification"}
DECODERS = [family for family in CONFIGS if family not in _TASKS]


# One config for every type. A type takes those of the names that its own config has.
_SIZES = {
    VOCAB: "vocab_size vocab_size_per_layer_input",
    32: "hidden_size d_model n_embd dim embed_dim emb_dim word_embed_proj_dim embedding_size hidden_dim "
    "out_hidden_size",
    48: "intermediate_size ffn_dim d_ff n_inner dff decoder_ffn_dim encoder_ffn_dim ffn_hidden_size "
    "intermediate_size_mlp dense_intermediate_size shared_intermediate_size",
    24: "moe_intermediate_size shared_expert_intermediate_size expert_ffn_hidden_size "
    "moe_shared_expert_intermediate_size",
    4: "num_attention_heads num_heads n_head n_heads decoder_attention_heads encoder_attention_heads "
    "num_experts num_local_experts n_routed_experts moe_num_experts qk_rope_head_dim rotary_dim patch_size",
    2: "num_hidden_layers num_layers n_layer n_layers decoder_layers encoder_layers num_decoder_layers depth "
    "num_key_value_heads num_experts_per_tok moe_k moe_topk",
    8: "head_dim d_kv v_head_dim qk_nope_head_dim q_lora_rank kv_lora_rank image_size num_mel_bins "
    "max_source_positions",
    1: "n_group topk_group first_k_dense_replace bos_token_id decoder_start_token_id n_shared_experts",
    64: "max_position_embeddings n_positions",
    0: "pad_token_id",
    130: "eos_token_id",
}
SIZES = {name: size for size, names in _SIZES.items() for name in names.split()}
# With the end of the name of each one's auto class.
OTHER_KINDS = (
    *[(family, "MaskedLM") for family in ("bert", "roberta", "distilbert", "modernbert", "deberta-v2")],
    *[(family, "Seq2SeqLM") for family in ("t5", "bart")],
    ("whisper", "SpeechSeq2Seq"),
    *[(family, "ImageClassification") for family in ("vit", "deit", "beit", "dinov2", "clip", "siglip")],
    *[(family, "ImageTextToText") for family in ("llava", "qwen2_5_vl", "gemma3")],
)
IMAGE_TOKEN = 120
_CHANGES = {
    "llava": dict(image_token_index=IMAGE_TOKEN),
    "gemma3": dict(image_token_index=IMAGE_TOKEN, mm_tokens_per_image=4),
    "qwen2_5_vl": dict(image_token_id=IMAGE_TOKEN, video_token_id=121, vision_start_token_id=122),
    "deit": dict(architectures=["DeiTForImageClassification"]),
    "t5": dict(decoder_start_token_id=1),
    "modernbert": dict(cls_token_id=1, sep_token_id=2),
}


def tiny_config(kind, **changes):
    """`kind` is a config class. Its sub-configs are tiny too."""
    takes = inspect.signature(kind).parameters
    sizes = {name: size for name, size in SIZES.items() if name in takes}
    if "kv_lora_rank" in sizes:  # latent attention has a key for each head
        sizes = {name: size for name, size in sizes.items() if name != "head_dim"} | {"num_key_value_heads": 4}
    for name, inner in kind.sub_configs.items():
        if inner in (transformers.AutoConfig, transformers.PreTrainedConfig):
            inner = type(getattr(kind(), name))
        if name not in changes and hasattr(inner, "sub_configs"):
            sizes[name] = tiny_config(inner)
    return kind(**sizes | changes)


def build(family, task=None, config=None, **changes):
    """`task` ends the name of an auto class, or is the name of a model class. `changes` go to the config.

    The families of CONFIGS have sizes that split badly. Any other type takes its `tiny_config`.
    """
    if config is None and family in CONFIGS:
        sizes = dict(hidden_size=32, num_attention_heads=4, num_hidden_layers=2, intermediate_size=38)
        config = transformers.AutoConfig.for_model(family, **sizes | CONFIGS[family] | changes)
    config = config or _config_of(family, changes)
    task = _TASKS.get(family, "CausalLM") if task is None else task
    auto = getattr(transformers, f"AutoModelFor{task}" if task else "AutoModel", None)
    make = partial(auto.from_config, dtype=config.dtype or torch.float32) if auto else getattr(transformers, task)
    if family not in CONFIGS:
        with torch.device("meta"):
            assert sum(parameter.numel() for parameter in make(config).parameters()) < 3e6, "it is not tiny"
    if (model := make(config)).device.type == "meta":
        return model
    with torch.no_grad():
        for parameter in model.parameters():  # biases start as zeros and norms as ones, which would hide faults
            parameter += torch.randn_like(parameter) / 8
    return model.to(DEVICE)


def _config_of(family, changes):
    config = tiny_config(transformers.CONFIG_MAPPING[family], **_CHANGES.get(family, {}) | changes)
    if family == "qwen2_5_vl":
        config.text_config.rope_parameters["mrope_section"] = [2, 1, 1]
        config.vision_config.fullatt_block_indexes = [1]
    return config


def as_loaded(family, task="CausalLM", **changes):
    """`build`, seeded, at the sizes that all types share, in evaluation mode and with nothing frozen."""
    torch.manual_seed(0)
    return build(family, task, _config_of(family, changes)).float().eval().requires_grad_()


def pair(mesh, family, task=None, options=None, **changes):
    """`options` go to `parallelize`, and `changes` to the config."""
    dense = build(family, task, **changes)
    return tp.parallelize(copy.deepcopy(dense), mesh, **options or {}), dense


def adapted(model, **options):
    """With LoRA. Both factors start nonzero, or A would have no gradient."""
    peft = pytest.importorskip("peft")
    options = dict(r=3, target_modules="all-linear", init_lora_weights=False) | options
    return peft.get_peft_model(model, peft.LoraConfig(fan_in_fan_out=model.config.model_type == "gpt2", **options))


def batch(family="llama", rows=2, seed=0, labels=True):
    generator = torch.Generator().manual_seed(seed)
    if family == "vit":
        inputs = dict(pixel_values=torch.randn(rows, 3, 8, 8, generator=generator), labels=torch.arange(rows) % 2)
    else:
        ids = torch.randint(2, VOCAB, (rows, 7), generator=generator)
        inputs = dict(input_ids=ids, labels=ids)
    return {name: value.to(DEVICE) for name, value in inputs.items() if labels or name != "labels"}


def gradients(model):
    """Whole, and under the dense model's names and shapes."""
    found = {}
    for name, parameter in model.named_parameters():
        if parameter.grad is not None:
            path, _, key = name.rpartition(".")
            found[name] = to_dense(parameter.grad, split_of(model.get_submodule(path), key))
    return found


def sharded_names(model):
    return {entry.name for entry in tp.sharding_report(model).entries if entry.sharded}


def assert_close(actual, expected):
    """fp32 sums in another order, through two layers. A misplaced or unsummed shard is off by a thousand times this."""
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=2e-5)


def assert_step_as_dense(ours, dense, inputs, call=None):
    mine, theirs = (ours if call is None else call)(**inputs), dense(**inputs)
    assert_close((mine.loss, mine.logits), (theirs.loss, theirs.logits))
    mine.loss.backward()
    theirs.loss.backward()
    assert_close(gradients(ours), gradients(dense))


def assert_unchanged_by_refusal(model, mesh, cause, **options):
    before = [(module, type(module)) for module in model.modules()], [id(p) for p in model.parameters()]
    with pytest.raises(ValueError, match=cause):
        tp.parallelize(model, mesh, **options)
    assert before == ([(module, type(module)) for module in model.modules()], [id(p) for p in model.parameters()])


def adam(model, **options):
    """A large eps, or a gradient that is zero but for rounding would move its weight by the whole rate."""
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-2, eps=1e-3, **options)


def train(model, optimizer, steps, family="llama", rows=slice(None)):
    for step in steps:
        model(**{name: value[rows] for name, value in batch(family, 4, step).items()}).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()


def grid(*names):
    """The four ranks as a 2x2 mesh."""
    return DeviceMesh(DEVICE, torch.arange(4).view(2, 2), mesh_dim_names=names)


def first_ranks(count):
    """All four ranks call this. Those that are left out get None."""
    group = dist.new_group(list(range(count)))
    return DeviceMesh.from_group(group, DEVICE) if dist.get_rank() < count else None


def wait(mesh):
    dist.barrier(mesh.get_group())


def on_meta(mesh, family, task=None, **changes):
    with torch.device("meta"):
        return tp.parallelize(build(family, task, **changes), mesh)


def save_dense(model, folder, mesh, **options):
    if mesh.get_local_rank() == 0:
        model.save_pretrained(folder, **options)
    wait(mesh)


def with_tokenizer(parent):
    """The folder of a tiny GPT-2 with dropout, and a tokenizer with a token for each letter."""
    vocabulary = {chr(code): place for place, code in enumerate([*range(33, 33 + VOCAB - 1), ord("Ġ")])}
    special = dict.fromkeys(("unk_token", "bos_token", "eos_token"), "~")
    transformers.GPT2Tokenizer(vocab=vocabulary, merges=[], **special).save_pretrained(parent / "tiny")
    build("gpt2", attn_pdrop=0.1, resid_pdrop=0.1).save_pretrained(parent / "tiny")
    return parent / "tiny"


# Families that are sharded in part, by a plan. Their checkpoints differ from their state dicts.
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


def build_for_plan(family):
    changes = dict(num_local_experts=12) if family == "mixtral" else {}  # 10 sorts before 2
    return as_loaded(family, "ImageTextToText" if family == "llava" else "CausalLM", **changes)
