"""Hugging Face models of any type: recognised by structure, and verified when they are sharded."""

import copy
import re
import sys
import types
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import tp_triton as tp
from tests.support.helpers import assert_equal, assert_same_on_all_ranks
from tests.support.model_results import assert_as_dense, inputs_for, results, sharded, tokens
from tests.support.models import (
    adam,
    adapted,
    as_loaded,
    assert_close,
    assert_unchanged_by_refusal,
    first_ranks,
    gradients,
    save_dense,
    tiny_config,
    train,
    transformers,
    wait,
)
from tests.support.ranks import DEVICE

pytestmark = pytest.mark.fallback

BLOCKS = ["gemma3_text", "phi3", "olmo2", "cohere", "starcoder2"]
NAMED = [
    *[(family, "CausalLM") for family in (*BLOCKS, "opt", "mixtral", "qwen3_moe", "gpt_oss", "deepseek_v3", "bloom")],
    ("modernbert", "MaskedLM"),
    ("t5", "Seq2SeqLM"),
    ("whisper", "SpeechSeq2Seq"),
]


def assert_generates_as_dense(ours, dense, **options):
    prompt = {dense.main_input_name: inputs_for(dense)[dense.main_input_name]}
    if "input_ids" in prompt:
        prompt["attention_mask"] = (torch.arange(9) >= torch.arange(3)[:, None]).long().to(DEVICE)
    options |= dict(max_new_tokens=3, min_new_tokens=3, output_logits=True, return_dict_in_generate=True)
    mine, theirs = (model.generate(**prompt, **options).logits for model in (ours, dense))
    assert_as_dense(dict(enumerate(mine)), dict(enumerate(theirs)))


@pytest.mark.ranks(3)
@pytest.mark.parametrize(("family", "task"), NAMED)
def test_a_family_matches_dense_where_a_rank_has_no_heads(mesh, family, task):
    ours = sharded(dense := as_loaded(family, task), mesh)
    assert not tp.sharding_report(ours).whole
    assert_as_dense(results(ours, inputs_for(dense)), results(dense, inputs_for(dense)))
    assert_equal(tp.full_state_dict(ours), dict(dense.state_dict()))
    if dense.can_generate():
        assert_generates_as_dense(ours, dense)
        assert_generates_as_dense(ours, dense, num_beams=2)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("family", BLOCKS)
def test_a_layer_of_the_blocks_shape_gets_both_options(mesh, family):
    """Two ranks share each KV head."""
    ours = sharded(dense := as_loaded(family), mesh, sequence_parallel=True, fused_loss=True)
    ours.training, expected = True, results(dense, tokens())
    with tp.explain() as trace:
        assert_as_dense(results(ours, tokens()) | {"output": expected["output"]}, expected)
    assert ours(**tokens()).logits is None and "reduce_scatter" in {event.kind for event in trace.collectives}
    assert_generates_as_dense(ours.eval(), dense, cache_implementation="static", disable_compile=True)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["phi3", "olmo2", "gpt_oss", "deepseek_v3"])
def test_a_model_compiles_as_one_graph(mesh, family):
    depth = 2 if family == "deepseek_v3" else 1  # its first layer has no experts
    ours = sharded(dense := as_loaded(family, num_hidden_layers=depth), mesh)
    ours.set_experts_implementation("batched_mm")
    ours.compile(backend="aot_eager", fullgraph=True)
    assert_as_dense(results(ours, tokens()), results(dense, tokens()))


@pytest.mark.parametrize(("attention", "maps"), [("eager", 2), ("sdpa", 0)])
def test_the_position_bias_that_t5_passes_on_is_not_taken_for_attention_weights(mesh, attention, maps):
    """SDPA returns no weights, which leaves the bias as the last output with an axis of heads."""
    ours = sharded(dense := as_loaded("t5", "Seq2SeqLM"), mesh)
    assert not tp.sharding_report(ours).whole
    for part in (part for model in (ours, dense) for part in (model, model.encoder, model.decoder)):
        part.set_attn_implementation(attention)
    mine, theirs = (model(**inputs_for(dense), output_attentions=True) for model in (ours, dense))
    mine, theirs = ([each.logits, *[y for y in each.encoder_attentions if y is not None]] for each in (mine, theirs))
    assert len(mine) == 1 + maps
    assert_as_dense(dict(enumerate(mine)), dict(enumerate(theirs)))


@pytest.mark.parametrize(
    ("family", "task", "option", "cause"),
    [
        ("opt", "CausalLM", "sequence_parallel", "all run as blocks"),
        ("t5", "Seq2SeqLM", "fused_loss", "T5ForConditionalGeneration"),
        ("phi3", "CausalLM", "dense_shapes", "qkv_proj"),
        ("mixtral", "CausalLM", "dense_shapes", "experts"),
    ],
)
def test_an_option_is_refused_by_name(mesh, family, task, option, cause):
    assert_unchanged_by_refusal(as_loaded(family, task), mesh, f"{option}=True.*{cause}", **{option: True})


@pytest.mark.parametrize("activation", ["quick_gelu", "mish", "relu2", "prelu"])
@pytest.mark.parametrize("family", ["llama", "olmo"])
def test_an_activation_that_the_epilogue_lacks_runs_by_itself(mesh, family, activation):
    ours = sharded(dense := as_loaded(family, hidden_act=activation), mesh)
    assert_as_dense(results(ours, tokens()), results(dense, tokens()))
    assert tp.sharding_report(ours).nbytes < 0.55 * tp.sharding_report(dense).nbytes


def test_a_mixer_stays_whole_and_the_report_says_so(mesh):
    dense = as_loaded("jamba", attn_layer_period=2, attn_layer_offset=1, mamba_expand=4)
    with pytest.warns(UserWarning, match="are replicated on every rank, such as model.layers.0.mamba"):
        ours = tp.parallelize(copy.deepcopy(dense), mesh)
    assert "model.layers.*.mamba is replicated: no style splits a JambaMambaMixer" in str(tp.sharding_report(ours))
    assert_as_dense(results(ours, tokens()), results(dense, tokens()))


@pytest.mark.parametrize(("family", "task"), [("phi3", "CausalLM"), ("olmo2", "CausalLM"), ("t5", "Seq2SeqLM")])
def test_lora(mesh, family, task):
    ours = sharded(dense := adapted(as_loaded(family, task)), mesh)
    assert not tp.sharding_report(ours).whole
    assert_as_dense(results(ours, tokens()), results(dense, tokens()))


@pytest.mark.parametrize(
    ("family", "task", "rates"),
    [
        ("opt", "CausalLM", dict(dropout=0.3, attention_dropout=0.3, layerdrop=0.3)),
        ("bart", "Seq2SeqLM", dict(dropout=0.3, attention_dropout=0.3, activation_dropout=0.3)),
        ("starcoder2", "CausalLM", dict(residual_dropout=0.3, embedding_dropout=0.3)),
        ("mixtral", "CausalLM", dict(router_jitter_noise=0.3)),
        ("dinov2", "ImageClassification", dict(drop_path_rate=0.5)),
    ],
)
def test_ranks_that_are_seeded_apart_agree_in_training_and_checkpointing_replays(mesh, family, task, rates):
    ours, runs = sharded(as_loaded(family, task, **rates), mesh).train(), []
    ours.config.use_cache = False
    for checkpointing in (False, True):
        if checkpointing:
            ours.gradient_checkpointing_enable()
        torch.manual_seed(mesh.get_local_rank())
        runs.append(results(ours, inputs_for(ours)))
        for value in runs[-1].values():
            assert_same_on_all_ranks(value, mesh)
    assert_as_dense(*runs)
    assert not torch.equal(results(ours, inputs_for(ours))["output"], runs[0]["output"])


@pytest.mark.ranks(4)
@pytest.mark.parametrize("family", ["phi3", "gpt_oss", "deepseek_v3"])
def test_two_steps_on_two_ranks_resume_on_three(mesh, family, tmp_path):
    dense = as_loaded(family)
    for count in (2, 3):
        if part := first_ranks(count):
            model = sharded(dense, part)
            optimizer, where = adam(model), dict(checkpoint_id=tmp_path, process_group=part.get_group())
            train(model, optimizer, range(2 if count == 2 else 0))
            state = dict(zip("mo", get_state_dict(model, optimizer)))
            if count == 2:
                dcp.save(state, **where)
            else:
                dcp.load(state, **where)
                set_state_dict(model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])
                train(model, optimizer, [2])
                train(dense, adam(dense), range(3))
                assert_close(tp.full_state_dict(model), dict(dense.state_dict()))
        wait(mesh)


@pytest.mark.parametrize(
    ("family", "task"), [("gemma2", "CausalLM"), ("llava", "ImageTextToText"), ("mixtral", "CausalLM")]
)
def test_a_checkpoint_loads_into_a_meta_model(mesh, family, task, tmp_path):
    """Mixtral's holds each expert apart, and 10 sorts before 2."""
    changes = dict(num_local_experts=12) if family == "mixtral" else {}
    save_dense(dense := as_loaded(family, task, **changes), tmp_path, mesh)
    with torch.device("meta"):
        ours = tp.parallelize(type(dense)(dense.config), mesh)
    tp.load_pretrained(ours, tmp_path).eval()
    assert_as_dense(results(ours, inputs_for(dense)), results(dense, inputs_for(dense)))


def test_weights_that_transformers_keeps_in_fp32_are_kept_so(mesh, tmp_path):
    save_dense(dense := as_loaded("t5", "Seq2SeqLM"), tmp_path, mesh)
    ours, dense = tp.from_pretrained(tmp_path, mesh, dtype="float16"), dense.from_pretrained(tmp_path, dtype="float16")
    assert_equal(tp.full_state_dict(ours), dict(dense.to(DEVICE).state_dict()))
    assert {parameter.dtype for parameter in ours.parameters()} == {torch.float16, torch.float32}
    mine, theirs = (model(**tokens()).logits for model in (ours, dense))
    assert mine.dtype == theirs.dtype and (mine - theirs).norm() < 0.01 * theirs.norm()


def remote(*edits):
    """OLMo's code under another module's name, as a checkpoint's own code would be, with some lines changed."""
    original = transformers.models.olmo.modeling_olmo
    source = Path(original.__file__).read_text().replace("from ...", "from transformers.")
    source = source.replace("from .config", "from transformers.models.olmo.config")
    source = re.sub(r" *@auto_docstring\n", "", source)
    for old, new in edits:
        assert old in source
        source = source.replace(old, new)
    module = sys.modules["remote_modeling"] = types.ModuleType("remote_modeling")
    module.__file__ = original.__file__
    exec(source, vars(module))
    model = module.OlmoForCausalLM(tiny_config(transformers.OlmoConfig))
    model.load_state_dict(as_loaded("olmo").state_dict())
    return model.to(DEVICE).eval()


_QUERIES, _PRODUCT = "self.q_proj(hidden_states)", "self.act_fn(self.gate_proj(x)) * self.up_proj(x)"
# An edit, and what must then be replicated.
EDITS = {
    "none": ((_QUERIES, _QUERIES), set()),
    "heads that are mixed": ((_QUERIES, f"{_QUERIES}.flip(-1)"), {"self_attn"}),
    "a gradient that is not summed": ((_QUERIES, f"{_QUERIES} * hidden_states[..., :1]"), {"self_attn"}),
    "features that are mixed": ((_PRODUCT, f"({_PRODUCT}).softmax(-1)"), {"gate_proj", "up_proj", "down_proj"}),
    "a clamp that small inputs never reach": ((_PRODUCT, f"({_PRODUCT}).clamp(max=50)"), set()),
}


@pytest.mark.parametrize("edit", EDITS)
def test_unknown_code_is_sharded_only_where_a_small_copy_matches(mesh, edit):
    ours = sharded(dense := remote(EDITS[edit][0]), mesh)
    whole = tp.sharding_report(ours).whole
    assert {name.rpartition(".")[2] for name in whole} == EDITS[edit][1]
    assert all("a small copy" in reason for reason in whole.values())
    assert_as_dense(results(ours, tokens()), results(dense, tokens()))
    large = torch.randn(5, 32, device=DEVICE) * 100
    assert_as_dense(*[{"y": model.model.layers[0].mlp(large)} for model in (ours, dense)])


def test_an_mlp_that_was_edited_to_mix_its_features_stays_whole(mesh):
    dense = as_loaded("olmo")
    dense.model.layers[1].mlp.act_fn = nn.Softmax(-1)
    ours = sharded(dense, mesh)
    assert "a small copy" in tp.sharding_report(ours).whole["model.layers.1.mlp.down_proj"]
    assert_as_dense(results(ours, tokens()), results(dense, tokens()))


def test_the_trial_leaves_the_generators_alone(mesh):
    model, state = as_loaded("opt"), torch.get_rng_state()
    tp.parallelize(model, mesh)
    assert torch.equal(state, torch.get_rng_state()) and not gradients(model)
