"""A Hugging Face model's layers as blocks: what is fused, and what unfuses it."""

import pytest
import torch
from torch import nn

import tp_triton as tp
from tests.support.models import (
    CONFIGS,
    adapted,
    assert_close,
    assert_step_as_dense,
    assert_unchanged_by_refusal,
    batch,
    build,
    gradients,
    pair,
)
from tests.support.ranks import DEVICE

pytestmark = pytest.mark.fallback
BLOCKS = [family for family in CONFIGS if family not in ("gpt_neox", "bert")]


def explained(model, **inputs):
    with tp.explain() as trace:
        model(**inputs or batch())
    return trace


def blocks(trace):
    return [choice.layer for choice in trace.schedules].count("block")


@pytest.mark.parametrize("family", BLOCKS)
def test_layers_are_blocks_also_after_transformers_has_hooked_them(mesh, family):
    model = pair(mesh, family)[0]
    model.set_attn_implementation("eager")
    for asked in ({}, dict(output_hidden_states=True, output_attentions=True), {}):
        trace = explained(model, **batch(family), **asked)
        assert (blocks(trace), trace.unfused) == (2, [])


@pytest.mark.parametrize("family", ["gemma2", "granite"])
def test_a_block_with_more_norms_or_a_scale_runs_in_chunks(mesh, family):
    ours, dense = pair(mesh, family, options=dict(chunks=3))
    assert_step_as_dense(ours, dense, batch())
    assert {len(choice.sizes) for choice in explained(ours).schedules if choice.layer == "block"} == {3}


def test_gpt2_is_a_block_while_its_dropout_is_off(mesh):
    model = pair(mesh, "gpt2", resid_pdrop=0.1)[0]
    assert blocks(explained(model.eval())) == 2
    trace = explained(model.train())
    assert not blocks(trace) and {event.reason for event in trace.unfused} == {"attn.resid_dropout is on"}


@pytest.mark.parametrize("family", CONFIGS)
@pytest.mark.parametrize("lora", [False, True])
def test_no_norm_is_left_to_pytorch(mesh, family, lora):
    model = tp.parallelize(adapted(build(family)) if lora else build(family), mesh)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        model(**batch(family))

    def outside_our_ops(event):
        return event is None or ("tp_triton" not in event.name and outside_our_ops(event.cpu_parent))

    left = {event.name for event in profile.events() if outside_our_ops(event)}
    assert "aten::view" in left and not left & {"aten::layer_norm", "aten::rsqrt"}


@pytest.mark.parametrize(
    "part", ["input_layernorm", "self_attn", "self_attn.o_proj", "post_attention_layernorm", "mlp", "mlp.act_fn"]
)
def test_a_hook_on_a_part_takes_effect_and_is_named(mesh, part):
    def doubled(module, args, out):
        return (out[0] * 2, *out[1:]) if isinstance(out, tuple) else out * 2

    ours, dense = pair(mesh, "llama")
    handle, _ = (model.model.layers[1].get_submodule(part).register_forward_hook(doubled) for model in (ours, dense))
    assert_step_as_dense(ours, dense, batch())
    trace = explained(ours)
    assert blocks(trace) == 1 and f"{part} has a hook" in str(trace)
    handle.remove()
    assert blocks(explained(ours)) == 2


def test_a_replaced_or_patched_part_takes_effect(mesh):
    for change, cause in [
        (lambda layer: setattr(layer, "post_attention_layernorm", nn.Tanh()), "replaced"),
        (lambda layer: setattr(layer, "mlp", nn.Sequential(layer.mlp, nn.Tanh())), "wrapped"),
        (lambda layer: setattr(layer.mlp, "act_fn", nn.ReLU()), "replaced"),
        (lambda layer: setattr(layer.input_layernorm, "forward", torch.tanh), "patched forward"),
    ]:
        models = pair(mesh, "qwen2")
        for model in models:
            change(model.model.layers[0])
        assert_step_as_dense(*models, batch())
        assert cause in explained(models[0]).unfused[0].reason


def test_neox_without_a_parallel_residual_is_a_block(mesh):
    ours, dense = pair(mesh, "gpt_neox", use_parallel_residual=False)
    assert_step_as_dense(ours, dense, batch())
    assert blocks(explained(ours)) == 2


@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_trained_mask_for_each_head(mesh, family):
    """Llama's 9 heads leave the last of 4 ranks none."""
    models, masks = pair(mesh, family), []
    drawn = torch.randn(2, models[1].config.num_attention_heads, 7, 7).to(DEVICE)
    for model in models:
        masks.append(drawn.clone().requires_grad_())
        model(**batch(), attention_mask=masks[-1]).loss.backward()
    assert_close(*[(mask.grad, gradients(model)) for mask, model in zip(masks, models)])
    with pytest.raises(ValueError, match="does not fit"):
        models[0](**batch(), attention_mask=drawn[:, :2])


def test_reduce_dtype_is_that_of_every_sum_in_the_layers(mesh):
    sizes = []
    for dtype in (None, torch.float32):
        model = tp.parallelize(build("qwen2").bfloat16(), mesh, reduce_dtype=dtype, chunks=1)
        embedded = torch.zeros(2, 7, 32, dtype=torch.bfloat16, device=DEVICE)
        sizes.append([event.nbytes for event in explained(model.model, inputs_embeds=embedded).collectives])
    assert [nbytes for nbytes in sizes[0] if nbytes >= embedded.nbytes] == [embedded.nbytes] * 4
    assert [nbytes for nbytes in sizes[1] if nbytes >= embedded.nbytes] == [2 * embedded.nbytes] * 4


def test_an_option_that_is_not_supported_is_refused(mesh):
    custom = build("llama")
    custom.loss_function = lambda **_: 0
    foreign = build("llama")
    foreign.model.layers[1].input_layernorm = nn.RMSNorm(36)
    for model, options, cause in [
        (build("bert"), dict(sequence_parallel=True), "sequence_parallel=True.*BertForMaskedLM"),
        (build("vit"), dict(sequence_parallel=True), "sequence_parallel=True.*ViTForImageClassification"),
        (foreign, dict(sequence_parallel=True), "sequence_parallel=True.*model.layers.1 does not"),
        (build("bert"), dict(fused_loss=True), "fused_loss=True.*BertForMaskedLM"),
        (build("llama", ""), dict(fused_loss=True), "fused_loss=True.*LlamaModel"),
        (custom, dict(fused_loss=True), "fused_loss=True.*lambda"),
        (adapted(build("qwen2"), target_modules=["lm_head"]), dict(fused_loss=True), "lm_head has an adapter"),
        (
            nn.Sequential(nn.Linear(2, 2)),
            dict(plan={"0": "head"}, fused_loss=True),
            "fused_loss=True.*Hugging Face",
        ),
        (build("llama"), dict(chunks=0), "chunks"),
        (build("llama"), dict(fused_loss="no"), "fused_loss"),
        (build("llama"), dict(reduce_dtype=torch.int8), "reduce_dtype"),
        (build("llama"), dict(sequence_parallel=bool(mesh.get_local_rank())), "in the options"),
    ]:
        assert_unchanged_by_refusal(model, mesh, cause, **options)
