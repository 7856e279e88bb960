"""Every Hugging Face model is proved once, with no kernel, and gets one class and one object for each module."""

import copy
import os
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn

import tp_triton as tp
from tests.support.models import assert_close, assert_step_as_dense, batch, build, transformers, wait
from tests.support.ranks import DEVICE
from tp_triton.compute import matmul
from tp_triton.integrations import patches
from tp_triton.models import proof, roles


def proofs_in(folder):
    return mock.patch.dict(os.environ, TP_TRITON_CACHE=str(folder))


def is_proved_anew(dense, mesh, **options):
    with mock.patch.object(proof, "_prove", wraps=proof._prove) as prove:
        tp.parallelize(copy.deepcopy(dense), mesh, **options)
    return prove.called


def test_a_proof_is_stored_and_holds_for_one_config_code_and_set_of_options(mesh, tmp_path):
    dense, source = build("llama", num_hidden_layers=1), transformers.models.llama.modeling_llama
    with proofs_in(tmp_path), mock.patch.object(matmul, "launch_gemm", side_effect=AssertionError("a kernel ran")):
        with tp.explain() as trace:
            assert is_proved_anew(dense, mesh) and not is_proved_anew(dense, mesh, chunks=2)
        assert not trace.schedules and not trace.gemms
        assert is_proved_anew(dense, mesh, fused_loss=True)
        assert is_proved_anew(build("llama", num_hidden_layers=1, attention_bias=True), mesh)
        with mock.patch.object(source, "rotate_half", lambda x: x.flip(-1)):
            assert is_proved_anew(dense, mesh)
        assert not is_proved_anew(dense, mesh)


def helper(x):
    return x


def test_patches_that_differ_only_in_what_they_call_have_proofs_of_their_own():
    def calling(function):
        return repr(proof.code_of(lambda x: function(helper(x)), set()))

    called = [torch.tanh, torch.relu, nn.Tanh(), nn.ReLU(), *(partial(torch.softmax, dim=dim) for dim in (0, 1))]
    found = [*map(calling, called)]
    assert found == [*map(calling, called)]
    with mock.patch(f"{__name__}.helper", lambda x: -x):
        found.append(calling(torch.tanh))
    assert len(set(found)) == len(found)


def test_a_damaged_proof_or_a_folder_that_cannot_be_written_costs_only_a_proof(mesh, tmp_path):
    dense = build("llama", num_hidden_layers=1)
    with proofs_in(tmp_path):
        assert is_proved_anew(dense, mesh)
        if mesh.get_local_rank() == 0:
            (file,) = tmp_path.glob("proofs/*")
            file.write_text('{"kept": ')
        wait(mesh)
        assert is_proved_anew(dense, mesh) and not is_proved_anew(dense, mesh)
    with proofs_in(os.devnull):
        assert is_proved_anew(dense, mesh)


@pytest.mark.fallback
def test_a_model_that_was_edited_after_it_was_built_is_sharded(mesh):
    dense = build("llama", num_hidden_layers=3)
    first, second, _ = layers = dense.model.layers
    first.input_layernorm, first.mlp.act_fn = nn.RMSNorm(36, 1e-6, device=DEVICE), nn.GELU()
    second.self_attn.is_causal = False
    del layers[2]
    ours = tp.parallelize(copy.deepcopy(dense), mesh)
    with tp.explain() as trace:
        assert_step_as_dense(ours, dense, batch())
    assert not tp.sharding_report(ours).whole and [choice.layer for choice in trace.schedules].count("block") == 2


@pytest.mark.fallback
def test_a_subclass_that_takes_other_arguments_is_proved_by_the_class_that_it_rests_on(mesh):
    class Scaled(transformers.LlamaForCausalLM):
        def __init__(self, config, scale):
            super().__init__(config)
            self.scale = scale

        def forward(self, text):
            return self.scale * super().forward(text).logits

    dense = Scaled(build("llama").config, 3).to(DEVICE)
    ours = tp.parallelize(copy.deepcopy(dense), mesh)
    assert_close(*(model(batch()["input_ids"]) for model in (ours, dense)))
    assert tp.sharding_report(ours).nbytes < 0.7 * tp.sharding_report(dense).nbytes


@pytest.mark.fallback
def test_a_module_gets_at_most_one_class_and_one_object(mesh):
    dense = build("llama")
    ours = tp.parallelize(copy.deepcopy(dense), mesh, sequence_parallel=True, fused_loss=True)
    for (name, mine), theirs in zip(ours.named_modules(), dense.modules(), strict=True):
        if not isinstance(theirs, nn.Linear | nn.Embedding):
            assert type(mine).__mro__[-len(type(theirs).__mro__) :] == type(theirs).__mro__, name
            assert len(type(mine).__mro__) <= len(type(theirs).__mro__) + 1, name
            assert vars(mine).keys() - vars(theirs).keys() <= {"tp_sharding", "tp_listing"}, name
    assert isinstance(ours.tp_sharding, roles.Sharding) and type(ours)(dense.config).tp_sharding is None


@pytest.mark.fallback
def test_a_method_that_a_library_has_dropped_is_named(monkeypatch):
    model = build("llama", num_hidden_layers=1)
    with monkeypatch.context() as patched, pytest.raises(RuntimeError, match="has no push_to_hub"):
        for kind in type(model).__mro__:
            if "push_to_hub" in vars(kind):
                patched.delattr(kind, "push_to_hub")
        tp.parallelize(model, None)
    monkeypatch.setattr(patches, "lacking", [])
    patches.wrap(torch.optim.SGD, "renamed", print)
    with pytest.raises(RuntimeError, match="SGD has no renamed"):
        tp.parallelize(model, None)
