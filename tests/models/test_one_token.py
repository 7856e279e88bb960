"""A layer's eager step of decoding is replayed, and whatever changes between two steps still takes effect."""

import copy
import gc
import weakref
from functools import partial
from unittest import mock

import pytest
import torch

import tp_triton as tp
from tests.support.models import adapted, assert_close, batch, build, pair
from tp_triton.models import caches, layer, one_token
from tp_triton.sharding import local


class Stepper:
    def __init__(self, ours, dense):
        self.models, self.ids = (ours.eval(), dense.eval()), batch()["input_ids"]
        with torch.no_grad():
            outputs = [model(self.ids) for model in self.models]
        self.caches = [{name: out[name] for name in [caches.name_among(out)]} for out in outputs]

    @torch.no_grad()
    def steps(self, count=3):
        """Returns how many layers did not replay the last one."""
        for step in range(count):
            with mock.patch.object(layer, "Steps", wraps=layer.Steps) as worked_out:
                ids = self.ids[:, step, None]
                assert_close(*(model(ids, **cache).logits for model, cache in zip(self.models, self.caches)))
        return worked_out.call_count


@pytest.mark.long
@pytest.mark.fallback
def test_each_kind_of_layer_is_replayed(mesh):
    """With norms on the heads, norms that are stored less one, a parallel residual, and joined projections."""
    for family in ("qwen3", "gemma2", "gpt_neox", "gpt2"):
        assert Stepper(*pair(mesh, family)).steps(4) == 0, family


@pytest.mark.long
def test_the_kernels_are_replayed(mesh):
    assert Stepper(*pair(mesh, "qwen2", num_hidden_layers=1)).steps() == 0


@pytest.mark.long
@pytest.mark.fallback
@pytest.mark.ranks(3)
def test_changes_between_steps_take_effect(mesh):
    """The last rank has no heads."""
    torch.manual_seed(0)
    dense = adapted(build("granite"), target_modules=["q_proj", "down_proj"])
    dense.add_adapter("other", copy.deepcopy(dense.peft_config["default"]))
    stepper = Stepper(tp.parallelize(copy.deepcopy(dense), mesh), dense)

    def second(model):
        return model.get_base_model().model.layers[1]

    changes = [
        lambda model: local(second(model).mlp.up_proj.weight).mul_(2),
        lambda model: setattr(second(model).mlp.up_proj.weight, "data", second(model).mlp.up_proj.weight.data / 3),
        lambda model: setattr(second(model).mlp.up_proj, "weight", copy.deepcopy(second(model).mlp.gate_proj.weight)),
        lambda model: setattr(second(model).input_layernorm, "variance_epsilon", 0.5),
        lambda model: setattr(second(model), "residual_multiplier", 0.9),
        lambda model: second(model).mlp.down_proj.scaling.update(default=3.0),
        lambda model: model.set_adapter("other"),
        lambda model: model.merge_adapter(),
        lambda model: model.unmerge_adapter(),
        lambda model: model.base_model.disable_adapter_layers(),
    ]
    for change in changes:
        stepper.steps()
        with torch.no_grad():
            for model in stepper.models:
                change(model)
    assert stepper.steps() == 0 or mesh.get_local_rank() == 2
    for model in stepper.models:
        second(model).mlp.register_forward_hook(lambda module, inputs, y: -y)
    stepper.steps()


@pytest.mark.long
@pytest.mark.fallback
def test_generate_looks_for_changes_only_where_the_programs_code_could_make_one(mesh):
    ours, dense = (model.eval() for model in pair(mesh, "qwen2"))

    def logits(model, **options):
        options |= dict(max_new_tokens=8, output_logits=True, return_dict_in_generate=True)
        return model.generate(batch()["input_ids"], **options).logits

    def widen(model, *_):
        model.model.layers[1].input_layernorm.variance_epsilon += 0.1

    with mock.patch.object(one_token, "applies", wraps=one_token.applies) as looked:
        assert_close(logits(ours), logits(dense))
    assert looked.call_count == 2 * 3  # for each layer: the prefill, the first step and the recording
    for way in (
        lambda model: widen(model),
        lambda model: dict(logits_processor=[lambda ids, scores: widen(model) or scores]),
        lambda model: model.lm_head.register_forward_pre_hook(partial(widen, model)) and None,
    ):
        assert_close(*(logits(model, **way(model) or {}) for model in (ours, dense)))


@pytest.mark.fallback
def test_a_replayed_layer_is_freed_at_once(mesh):
    stepper = Stepper(*pair(mesh, "qwen3"))
    stepper.steps()
    gc.collect()
    gc.disable()
    try:
        weight = weakref.ref(stepper.models[0].model.layers[0].mlp.up_proj)
        del stepper
        assert weight() is None
    finally:
        gc.enable()
