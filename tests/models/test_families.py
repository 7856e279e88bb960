"""Each Hugging Face family, sharded, against its dense self."""

import copy

import pytest
import torch
from torch.distributed.tensor import DTensor

import tp_triton as tp
from tests.support.helpers import assert_equal, assert_same_on_all_ranks, from_all_ranks
from tests.support.model_results import sharded
from tests.support.models import (
    CONFIGS,
    as_loaded,
    assert_close,
    assert_step_as_dense,
    assert_unchanged_by_refusal,
    batch,
    build,
    gradients,
    pair,
)
from tests.support.ranks import DEVICE
from tp_triton.models.attention import ShardedAttention
from tp_triton.models.roles import role_of

fallback = pytest.mark.fallback


@fallback
@pytest.mark.ranks(1, 2, 3, 4)
@pytest.mark.parametrize("family", CONFIGS)
def test_a_family_matches_dense_in_logits_gradients_and_state(mesh, family):
    """On 3 and 4 ranks some have no heads, and KV heads are shared unevenly."""
    ours, dense = pair(mesh, family)
    assert_step_as_dense(ours, dense, batch(family))
    assert list(tp.full_state_dict(ours)) == list(dense.state_dict())
    assert_equal(tp.full_state_dict(ours), dict(dense.state_dict()))
    assert all(isinstance(parameter, DTensor) for parameter in ours.parameters())
    assert [name for name, _ in ours.named_parameters()] == [name for name, _ in dense.named_parameters()]
    assert ours.config.to_dict() == dense.config.to_dict()


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_family_matches_dense_through_the_kernels(mesh, family):
    assert_step_as_dense(*pair(mesh, family, num_hidden_layers=1), batch(family))


def test_packed_layers_match_dense_through_the_kernels(mesh):
    ours = sharded(dense := as_loaded("phi3", num_hidden_layers=1), mesh)
    assert_step_as_dense(ours, dense, batch())


@fallback
@pytest.mark.parametrize(
    ("family", "task"),
    [
        *[(family, "") for family in ("gpt2", "bert", "vit", "llama")],
        *[(family, "SequenceClassification") for family in ("gpt2", "gpt_neox", "bert", "mistral")],
        *[(family, "TokenClassification") for family in ("gpt2", "bert", "qwen2")],
        *[(family, "QuestionAnswering") for family in ("gpt_neox", "bert", "qwen3")],
        ("gpt2", "GPT2DoubleHeadsModel"),
        ("bert", "PreTraining"),
        ("bert", "NextSentencePrediction"),
        ("vit", "MaskedImageModeling"),
    ],
)
def test_task_heads(mesh, family, task):
    models, outputs = pair(mesh, family, task), []
    for model in models:
        outputs.append([t for t in model.eval()(**batch(family, labels=False)).values() if isinstance(t, torch.Tensor)])
        sum(tensor.sin().mean() for tensor in outputs[-1]).backward()
    assert_close(*outputs)
    assert_close(*map(gradients, models))


@fallback
@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "bert", "vit", "qwen2"])
def test_a_layer_has_two_all_reduces_each_way_and_a_fused_mlp(mesh, family):
    counts = []
    for layers in (1, 3):
        model = pair(mesh, family, num_hidden_layers=layers)[0]
        with tp.explain() as forward:
            loss = model(**batch(family)).loss
        with tp.explain() as backward:
            loss.backward()
        counts.append([len(forward.collectives), len(backward.collectives)])
        assert [choice.layer for choice in forward.schedules].count(
            "mlp" if family in ("bert", "gpt_neox") else "block"
        ) == layers
    packed_biases = 2 if family == "gpt2" else 0  # which are whole, so that their gradients are summed too
    assert [more - fewer for fewer, more in zip(*counts)] == [4, 4 + packed_biases]


@fallback
@pytest.mark.parametrize("name", ["gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh", "gelu_python", "relu", "swish"])
def test_the_mlp_has_the_activation_that_the_model_asks_for(mesh, name):
    ours, dense = pair(mesh, "gpt2", activation_function=name)
    x = torch.randn(50, 32).to(DEVICE) * 3  # the GELUs are 5e-4 apart near -2.7
    torch.testing.assert_close(ours.transformer.h[0].mlp(x), dense.transformer.h[0].mlp(x))


@fallback
@pytest.mark.parametrize(("family", "mlp", "part"), [
    ("vit", "vit.layers.0.mlp", "fc1"),
    ("gpt2", "transformer.h.0.mlp", "act"),
    ("llama", "model.layers.0.mlp", "down_proj"),
    ("llama", "model.layers.0.self_attn", "k_proj"),
    ("bert", "bert.encoder.layer.0", "intermediate"),
])  # fmt: skip
def test_hooks_take_effect_as_in_dense(mesh, family, mlp, part):
    models = pair(mesh, family)
    for model in models:
        model.get_submodule(f"{mlp}.{part}").register_forward_hook(lambda module, args, out: out * 2)
        model.get_submodule(f"{mlp}.{part}").register_forward_pre_hook(lambda module, args: args[0] + 1)
    assert_step_as_dense(*models, batch(family))


@fallback
@pytest.mark.ranks(3)
@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "bert", "vit", "llama"])
def test_attention_weights_and_hidden_states_are_whole(mesh, family):
    models = pair(mesh, family)
    for model in models:
        model.set_attn_implementation("eager")
    mine, theirs = (model(**batch(family), output_attentions=True, output_hidden_states=True) for model in models)
    assert len(mine.attentions) == 2
    assert_close((mine.attentions, mine.hidden_states), (theirs.attentions, theirs.hidden_states))


@fallback
@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "llama", "mistral", "qwen3"])
@pytest.mark.ranks(2, 3)
def test_generation_as_dense(mesh, family):
    ours, dense = (model.eval() for model in pair(mesh, family))
    ids = batch()["input_ids"]
    ids[0, :3] = 0
    for options in [
        {},
        dict(use_cache=False),
        dict(num_beams=3),
        dict(cache_implementation="static", disable_compile=True),
        dict(cache_implementation="static", disable_compile=True, prefill_chunk_size=3),
    ]:
        options |= dict(attention_mask=ids != 0, max_new_tokens=4)
        assert_equal(ours.generate(ids, **options), dense.generate(ids, **options))


@fallback
@pytest.mark.parametrize("beams", [1, 2])
def test_ranks_that_are_seeded_apart_sample_what_the_first_would_alone(mesh, beams):
    models, tokens = pair(mesh, "llama"), []
    for model, seed in zip(models, (5 + mesh.get_local_rank(), 5)):
        torch.manual_seed(seed)
        ids = batch()["input_ids"]
        tokens.append([model.generate(ids, do_sample=True, num_beams=beams, max_new_tokens=5) for _ in range(2)])
    assert_equal(*tokens)
    assert not torch.equal(*tokens[0])


@fallback
@pytest.mark.parametrize("family", ["gpt2", "bert"])
def test_a_copy_and_a_retied_model_stay_tied_and_independent(mesh, family):
    first, dense = pair(mesh, family)
    ours = copy.deepcopy(first)
    ours.tie_weights()
    assert ours.get_input_embeddings().weight is ours.get_output_embeddings().weight
    assert_step_as_dense(ours, dense, batch())
    assert not gradients(first)


@fallback
def test_a_new_head_is_the_same_on_ranks_that_were_seeded_apart(mesh):
    torch.manual_seed(mesh.get_local_rank())
    model = tp.parallelize(build("bert", "SequenceClassification"), mesh)
    assert_same_on_all_ranks(model(**batch(labels=False)).logits, mesh)


@fallback
@pytest.mark.parametrize("apart", [False, True])
@pytest.mark.parametrize(("family", "rates"), [
    ("gpt2", dict(attn_pdrop=0.5, resid_pdrop=0.5, embd_pdrop=0.5)),
    ("bert", dict(hidden_dropout_prob=0.5, attention_probs_dropout_prob=0.5)),
    ("qwen2", dict(attention_dropout=0.5)),
])  # fmt: skip
def test_dropout_agrees_when_replicated_differs_by_head_and_replays(mesh, family, rates, apart):
    model, runs = pair(mesh, family, **rates)[0], []
    model.set_attn_implementation("eager")
    attention = next(module for module in model.modules() if role_of(module, ShardedAttention))
    attention.register_forward_hook(lambda module, args, out: runs.append(out[1] == 0))
    results = []
    for checkpointing in (False, True):
        if checkpointing:
            model.gradient_checkpointing_enable()
        torch.manual_seed(apart * mesh.get_local_rank())
        model.zero_grad()
        out = model(**batch(), use_cache=False)
        out.loss.backward()
        assert_same_on_all_ranks(out.logits, mesh)
        results.append(gradients(model))
    assert not torch.equal(*from_all_ranks(runs[0], mesh))
    assert_close(*results)
    assert not torch.equal(model(**batch()).logits, out.logits)


@fallback
def test_the_report_counts_a_tied_weight_once(mesh):
    with torch.device("meta"):
        model = build("llama")
    dense_bytes = sum(parameter.nbytes for parameter in model.parameters())
    report = tp.sharding_report(tp.parallelize(model, mesh))
    entries = {entry.name: entry for entry in report.entries}
    assert report.dense_nbytes == dense_bytes
    assert entries["model.embed_tokens.weight"].nbytes == (66, 65)[mesh.get_local_rank()] * 36 * 4
    whole = {name.split(".")[-2] for name, entry in entries.items() if not entry.sharded}
    assert whole == {"k_proj", "v_proj", "norm", "input_layernorm", "post_attention_layernorm"}
    assert "model.layers.*.mlp.up_proj.weight" in str(report)


@fallback
def test_a_module_of_another_kind_stays_whole(mesh):
    dense = build("llama")
    dense.model.layers[1].mlp = torch.nn.Linear(36, 36, device=DEVICE)
    assert_step_as_dense(ours := tp.parallelize(copy.deepcopy(dense), mesh), dense, batch())
    assert type(ours.model.layers[1].mlp.weight.placements[0]).__name__ == "Replicate"


def _with_hook():
    model = build("llama")
    model.lm_head.register_forward_hook(print)
    return model


@fallback
def test_what_is_not_understood_is_refused_with_the_model_unchanged(mesh):
    for model, cause in [
        (torch.nn.Sequential(torch.nn.Linear(2, 2)), "Sequential is not a Hugging Face model.*plan="),
        (_with_hook(), "lm_head has a hook"),
        (pair(mesh, "gpt2")[0], "already"),
        (build("gpt2", num_hidden_layers=1 + mesh.get_local_rank()), r"ranks \[1\] of the mesh differ"),
    ]:
        assert_unchanged_by_refusal(model, mesh, cause)


@fallback
@pytest.mark.parametrize("family", ["gpt2", "bert"])
def test_cross_attention_matches_dense(mesh, family):
    ours, dense = pair(mesh, family, "CausalLM", add_cross_attention=True, is_decoder=True)
    assert not tp.sharding_report(ours).whole
    assert_step_as_dense(ours, dense, batch() | dict(encoder_hidden_states=torch.randn(2, 5, 32).to(DEVICE)))


@fallback
def test_no_mesh_means_one_device():
    assert_step_as_dense(*pair(None, "gpt2"), batch())
