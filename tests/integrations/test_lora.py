"""LoRA through peft."""

import copy
import weakref
from unittest import mock

import pytest
import torch

import tp_triton as tp
from tests.support.helpers import assert_equal, assert_same_on_all_ranks, from_all_ranks
from tests.support.models import adam, adapted, assert_close, assert_step_as_dense, batch, build, gradients, pair, train
from tests.support.ranks import DEVICE
from tp_triton.models import attention

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.fallback


@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "bert", "llama", "qwen3"])
def test_trains_as_dense_and_the_adapter_loads_into_the_dense_model(mesh, family, tmp_path):
    base = build(family)
    dense = adapted(copy.deepcopy(base))
    ours = tp.parallelize(copy.deepcopy(dense), mesh)
    assert_step_as_dense(ours, dense, batch())
    assert gradients(ours) and all("lora_" in name for name in gradients(ours))
    for model in (ours, dense):
        train(model, adam(model), range(2))
    tp.save_pretrained(ours, tmp_path)
    assert_close(peft.PeftModel.from_pretrained(base, tmp_path)(**batch()).logits, dense(**batch()).logits)


@pytest.mark.parametrize(
    ("task", "options"),
    [
        ("CausalLM", dict(target_modules=["v_proj", "lm_head", "down_proj"], use_rslora=True)),
        ("CausalLM", dict(target_modules=["q_proj", "o_proj"], lora_bias=True, bias="all")),
        ("SequenceClassification", dict(task_type="SEQ_CLS")),
    ],
)
def test_options(mesh, task, options, tmp_path):
    base = build("qwen2", task)
    dense = adapted(copy.deepcopy(base), **options)
    ours = tp.parallelize(copy.deepcopy(dense), mesh)
    inputs = batch() | ({} if task == "CausalLM" else dict(labels=torch.tensor([0, 1], device=DEVICE)))
    assert_step_as_dense(ours, dense, inputs)
    with ours.disable_adapter(), dense.disable_adapter():
        assert_close(ours(**inputs).logits, dense(**inputs).logits)
    tp.save_pretrained(ours, tmp_path)
    assert_close(peft.PeftModel.from_pretrained(base, tmp_path)(**inputs).logits, dense(**inputs).logits)


def test_saving_takes_every_adapter_and_keeps_the_model_card(tmp_path):
    base = build("llama")
    dense = adapted(copy.deepcopy(base))
    dense.add_adapter("second", peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    (tmp_path / "README.md").write_text("Trained on my own notes.")
    tp.save_pretrained(tp.parallelize(copy.deepcopy(dense), None), tmp_path)
    assert "Trained on my own notes." in (tmp_path / "README.md").read_text()
    for name, folder in (("default", tmp_path), ("second", tmp_path / "second")):
        dense.set_adapter(name)
        loaded = peft.PeftModel.from_pretrained(copy.deepcopy(base), folder)
        assert_close(loaded(**batch()).logits, dense(**batch()).logits)


def test_dropout_and_sampling_with_ranks_seeded_apart(mesh):
    model = build("llama")
    torch.manual_seed(mesh.get_local_rank())
    model = tp.parallelize(adapted(model, lora_dropout=0.5, task_type="CAUSAL_LM"), mesh).train()
    train(model, adam(model), range(2))
    for value in tp.full_state_dict(model).values():
        assert_same_on_all_ranks(value, mesh)
    assert_same_on_all_ranks(model.generate(**batch(labels=False), do_sample=True, max_new_tokens=4), mesh)


ADAPTERS = ["default", "poems", "law", "code"]


def with_adapters(model, **options):
    model = adapted(model, **options)
    for name in ADAPTERS[1:]:
        model.add_adapter(name, copy.deepcopy(model.peft_config["default"]))
    return model.eval()


def test_an_adapter_for_each_row_on_ranks_with_other_hash_seeds(mesh):
    names = [*ADAPTERS, "__base__", "law"]
    assert not torch.equal(*from_all_ranks(torch.tensor([names.index(name) for name in set(names)]), mesh))
    dense = with_adapters(build("llama"))
    ours, given = tp.parallelize(copy.deepcopy(dense), mesh), batch(rows=6, labels=False) | dict(adapter_names=names)
    with torch.no_grad():
        assert_close(ours(**given).logits, dense(**given).logits)
    assert_equal(*(model.generate(**given, max_new_tokens=2, num_beams=2) for model in (ours, dense)))


def test_active_adapters_in_another_order_on_each_rank(mesh):
    dense = with_adapters(build("llama"))
    ours = tp.parallelize(copy.deepcopy(dense), mesh)
    dense.base_model.set_adapter(ADAPTERS)
    ours.base_model.set_adapter(ADAPTERS[::-1] if mesh.get_local_rank() else ADAPTERS)
    assert_step_as_dense(ours, dense, batch())


def test_a_sharded_copy_of_a_module_for_each_row(mesh):
    dense = with_adapters(build("qwen2"), target_modules=["q_proj"], modules_to_save=["lm_head"])
    with torch.no_grad():
        for place, head in enumerate(dense.lm_head.modules_to_save.values()):
            head.weight *= 2 + place
    ours = tp.parallelize(copy.deepcopy(dense), mesh, {"lm_head.modules_to_save.*": "head"})
    given = batch(rows=6, labels=False) | dict(adapter_names=[*ADAPTERS, "__base__", "law"])
    with torch.no_grad():
        assert_close(ours(**given).logits, dense(**given).logits)


def test_a_forward_without_backward_frees_the_shards(mesh):
    """They ride on attention's input, which an adapter saves for backward."""
    model, shards, project = tp.parallelize(adapted(build("llama")), mesh), [], attention.project
    for layer in model.base_model.model.model.layers:  # which makes them run their own forward
        layer.mlp.register_forward_hook(lambda *_: None)

    def watched(x, layers):
        results = project(x, layers)
        shards.extend(map(weakref.ref, results if len(layers) == 3 else ()))
        return results

    with mock.patch.object(attention, "project", watched):
        model(**batch())
    assert [shard() for shard in shards] == [None] * 6


def test_a_meta_model_gets_fresh_adapters_on_loading(mesh, tmp_path):
    saved, dense = pair(mesh, "llama")
    tp.save_pretrained(saved, tmp_path)
    with torch.device("meta"):
        model = build("llama")
    model = tp.load_pretrained(tp.parallelize(adapted(model, init_lora_weights=True), mesh), tmp_path)
    out = model(**batch())
    assert_close(out.logits, dense(**batch()).logits)
    out.loss.backward()
    assert all(grad.any() == ("lora_B" in name) for name, grad in gradients(model).items())
