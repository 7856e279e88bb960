"""One tiny model of any type that the installed transformers has, held to the dense model."""

import copy
import inspect
import warnings

import torch

import tp_triton as tp
from tests.ranks import DEVICE
from tests.tiny_models import gradients, transformers

VOCAB = 131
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
_IMAGE_TOKEN = 120
_CHANGES = {
    "llava": dict(image_token_index=_IMAGE_TOKEN),
    "gemma3": dict(image_token_index=_IMAGE_TOKEN, mm_tokens_per_image=4),
    "qwen2_5_vl": dict(image_token_id=_IMAGE_TOKEN, video_token_id=121, vision_start_token_id=122),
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


def build_any(family, task="CausalLM", **changes):
    """`task` ends the name of an auto class. Raises if the type does not build from these sizes."""
    auto = getattr(transformers, f"AutoModelFor{task}" if task else "AutoModel")
    config = tiny_config(transformers.CONFIG_MAPPING[family], **_CHANGES.get(family, {}) | changes)
    if family == "qwen2_5_vl":
        config.text_config.rope_parameters["mrope_section"] = [2, 1, 1]
        config.vision_config.fullatt_block_indexes = [1]
    with torch.device("meta"):
        assert sum(parameter.numel() for parameter in auto.from_config(config).parameters()) < 3e6, "it is not tiny"
    torch.manual_seed(0)
    model = auto.from_config(config, dtype=torch.float32)
    with torch.no_grad():
        for parameter in model.parameters():  # biases start as zeros and norms as ones, which would hide faults
            parameter += torch.randn_like(parameter) / 8
    return model.to(DEVICE).eval().requires_grad_()  # as loading leaves even the tables that a model froze


def tokens(rows=3, length=9):
    """Of another shape than those with which `parallelize` tries its small copy."""
    ids = torch.randint(3, 100, (rows, length), generator=torch.Generator().manual_seed(5)).to(DEVICE)
    return dict(input_ids=ids, labels=ids)


def inputs_for(model):
    """Tokens, images or speech. A vision-language model gets an image in each row."""
    given, generator = tokens(), torch.Generator().manual_seed(5)

    def numbers(*shape):
        return torch.randn(shape, generator=generator).to(DEVICE)

    if model.main_input_name == "input_features":
        return dict(input_features=numbers(3, 8, 16), labels=given["labels"])
    if model.main_input_name == "pixel_values":
        return dict(pixel_values=numbers(3, 3, 8, 8), labels=given["labels"][:, 0] % 2)
    if model.config.model_type == "qwen2_5_vl":  # whose four patches are merged into one token
        given["input_ids"][:, :2] = torch.tensor([122, _IMAGE_TOKEN])
        grid = torch.tensor([[1, 2, 2]] * 3, device=DEVICE)
        kinds = (given["input_ids"] == _IMAGE_TOKEN).int()
        return given | dict(pixel_values=numbers(12, 96), image_grid_thw=grid, mm_token_type_ids=kinds)
    if model.config.model_type in ("llava", "gemma3"):
        given["input_ids"][:, 1:5] = _IMAGE_TOKEN
        return given | dict(pixel_values=numbers(3, 3, 8, 8))
    return given


def results(model, inputs):
    """The logits, or without labels the first output; the loss; and every gradient."""
    model.zero_grad()
    out = model(**inputs)
    first = out.get("logits") if "labels" in inputs else out[0]
    loss = out.loss if "labels" in inputs else (first * torch.arange(first.shape[-1], device=DEVICE).cos()).mean()
    loss.backward()
    return {"loss": loss.detach()} | ({"output": first.detach()} if torch.is_tensor(first) else {}) | gradients(model)


def assert_as_dense(found, expected):
    """fp32 sums in another order. A misplaced or unsummed shard is off by a thousand times this."""
    assert found.keys() == expected.keys()
    floor = 1e-6 * max(value.abs().max().item() for name, value in expected.items() if name not in ("loss", "output"))
    for name, value in expected.items():
        atol = 2e-4 * value.abs().max().item() + floor
        torch.testing.assert_close(found[name], value, rtol=0, atol=atol, msg=lambda text: f"{name}: {text}")  # noqa: B023


def sharded(dense, mesh, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*stay whole on every rank")
        return tp.parallelize(copy.deepcopy(dense), mesh, **options)
