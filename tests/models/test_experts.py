"""Mixtures of experts, each expert split by width, where transformers' own code computes them."""

import pytest
import torch
from torch.distributed.fsdp import fully_shard

import tp_triton as tp
from tests.support.commands import script
from tests.support.model_results import assert_as_dense, results, sharded, tokens
from tests.support.models import adapted, as_loaded, assert_unchanged_by_refusal, grid

pytestmark = pytest.mark.fallback


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "qwen2_moe", "deepseek_v3"])
def test_a_layer_costs_one_all_reduce_each_way(mesh, family):
    """The last two have a shared expert too."""
    models, found = (sharded(dense := as_loaded(family), mesh), dense), []
    for model in models:
        x = torch.randn(3, 9, 32, generator=torch.Generator().manual_seed(0)).to(model.device).requires_grad_()
        with tp.explain() as forward:
            y = model.model.layers[1].mlp(x)
        with tp.explain() as backward:
            (y := y[0] if isinstance(y, tuple) else y).sin().sum().backward()
        found.append({"output": y, "x": x.grad})
        counts = [[event.kind for event in trace.collectives] for trace in (forward, backward)]
        assert model is dense or counts == [["all_reduce"]] * 2
    assert_as_dense(*found)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("code", ["eager", "batched_mm", "grouped_mm"])
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_the_auxiliary_loss_and_the_routers_gradients_are_as_dense(mesh, family, code):
    models = sharded(dense := as_loaded(family, router_aux_loss_coef=1.0), mesh), dense
    for model in models:
        model.set_experts_implementation(code)
        for layer in model.model.layers:
            layer.mlp.register_forward_hook(lambda *_: None)
    inputs = tokens() | dict(output_router_logits=True)
    found = [results(model, inputs) | {"aux": model(**inputs).aux_loss} for model in models]
    assert_as_dense(*found)
    assert found[0]["loss"] - models[0](**tokens()).loss > 1


@pytest.mark.parametrize("parameter", ["q_proj.weight", "experts.down_proj_bias"])
def test_lora_on_any_other_sharded_parameter_is_refused(mesh, parameter):
    options, cause = dict(target_modules=[], target_parameters=[parameter]), "has an adapter on its parameter"
    assert_unchanged_by_refusal(adapted(as_loaded("gpt_oss"), **options), mesh, cause)
    with pytest.raises(ValueError, match=cause):
        adapted(sharded(as_loaded("gpt_oss"), mesh), **options)


@pytest.mark.ranks(4)
def test_under_fsdp2(mesh):
    both = grid("dp", "tp")
    ours = sharded(dense := as_loaded("qwen2_moe"), both["tp"])
    for module in (*ours.model.layers, ours):
        fully_shard(module, mesh=both["dp"])
    assert_as_dense(results(ours, tokens()), results(dense, tokens()))


def test_from_scratch_the_experts_start_as_the_dense_ones(mesh):
    config = (dense := as_loaded("mixtral")).config
    with torch.device("meta"):
        ours = tp.parallelize(type(dense)(config), mesh)
    ours.to_empty(device=mesh.device_type).init_weights()
    weight = tp.full_state_dict(ours)["model.layers.0.mlp.experts.gate_up_proj"]
    assert weight.std().item() == pytest.approx(config.initializer_range, rel=0.05)
    assert len(weight.flatten(0, 1).unique(dim=0)) == 4 * 2 * 48


@pytest.mark.slow
def test_mixtral_on_eight_ranks_holds_an_eighth_of_its_weights(tmp_path):
    (path := tmp_path / "program.py").write_text("""
import torch, transformers, tp_triton as tp
from torch.testing._internal.distributed.fake_pg import FakeStore

torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
mesh = torch.distributed.init_device_mesh("cpu", (8,))
with torch.device("meta"):
    model = transformers.MixtralForCausalLM(transformers.MixtralConfig())
report = tp.sharding_report(tp.parallelize(model, mesh))
print(report.dense_nbytes // 4, report.nbytes / report.dense_nbytes)
""")
    count, share = map(float, script(path, count=1).split()[-2:])
    assert count > 46e9 and share == pytest.approx(1 / 8, rel=0.01)
