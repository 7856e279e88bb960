"""`tp.verify`, and plans for the models that people bring."""

import copy

import pytest
import torch
from torch import nn

import tp_triton as tp
from tests.support.brought_models import BROUGHT, GPT_PLAN, HEADS, WIDTH, brought
from tests.support.helpers import assert_equal, assert_same_on_all_ranks, randn
from tests.support.model_results import assert_as_dense, tokens
from tests.support.models import as_loaded, assert_close, assert_unchanged_by_refusal, batch, build, gradients
from tests.support.ranks import DEVICE

pytestmark = pytest.mark.fallback


def first(output):
    return output[0] if isinstance(output, tuple) else output


@pytest.mark.ranks(1, 2, 4)
@pytest.mark.parametrize("name", BROUGHT)
def test_a_model_that_people_bring_matches_dense_and_verify_says_so(mesh, name):
    """On four ranks the last has no heads."""
    dense, plan, args, kwargs = brought(name)
    verdict = tp.verify(dense, mesh, *args, plan=plan, **kwargs)
    assert verdict.passed and str(verdict).startswith("PASSED"), str(verdict)
    assert {f"{key}.grad" for key, _ in dense.named_parameters()} < set(verdict.errors)
    assert dense.training and not gradients(dense)
    ours, found = tp.parallelize(copy.deepcopy(dense), mesh, plan), []
    for model in (ours.eval(), dense.eval()):
        (output := first(model(*args, **kwargs))).sin().mean().backward()
        with torch.no_grad():  # where PyTorch's own layers take a fast path
            found.append(gradients(model) | {"output": output.detach(), "no_grad": first(model(*args, **kwargs))})
    assert_as_dense(*found)
    assert_equal(tp.full_state_dict(ours), dict(dense.state_dict()))
    assert tp.sharding_report(ours).nbytes < (0.2 + 1 / min(mesh.size(), 3)) * tp.sharding_report(dense).nbytes
    torch.manual_seed(mesh.get_local_rank())
    assert_same_on_all_ranks(first(ours.train()(*args, **kwargs)), mesh)


@pytest.mark.parametrize("name", ["nanoGPT", "timm", "encoder layer"])
@pytest.mark.long
def test_such_a_model_compiles(mesh, name):
    dense, plan, args, kwargs = brought(name)
    ours = tp.parallelize(copy.deepcopy(dense.eval()), mesh, plan)
    outputs = [first(model(*args, **kwargs)) for model in (torch.compile(ours, backend="aot_eager"), dense)]
    for output in outputs:
        output.sin().mean().backward()
    assert_as_dense(gradients(ours) | {"output": outputs[0]}, gradients(dense) | {"output": outputs[1]})


def test_an_mlp_plan_alone_on_pytorchs_encoder_layer_keeps_off_its_fast_path(mesh):
    dense, _, args, _ = brought("encoder layer")
    plan = {"": dict(style="mlp", first="linear1", activation="relu", out="linear2")}
    ours = tp.parallelize(copy.deepcopy(dense.eval()), mesh, plan)
    with torch.no_grad(), tp.explain() as trace:
        assert_close(ours(*args), dense(*args))
    assert [choice.layer for choice in trace.schedules] == ["mlp"]


@pytest.mark.ranks(4)
@pytest.mark.parametrize("average", [False, True])
@pytest.mark.parametrize("rows", [(), (2,)])
def test_multihead_attention_takes_a_mask_for_each_head_and_returns_whole_weights(mesh, rows, average):
    dense = nn.MultiheadAttention(WIDTH, HEADS).to(DEVICE)
    inputs = randn(5, *rows, WIDTH), randn(3, *rows, WIDTH), randn(3, *rows, WIDTH)
    given = dict(attn_mask=randn(HEADS * sum(rows or [1]), 5, 3), average_attn_weights=average)
    assert (verdict := tp.verify(dense, mesh, *inputs, plan={"": "attention"}, **given)), str(verdict)
    assert {"output.1", "input attn_mask.grad", "input 2.grad"} < set(verdict.errors)
    assert_unchanged_by_refusal(nn.MultiheadAttention(8, 2, kdim=4), mesh, "kdim", plan={"": "attention"})


def test_column_and_row_on_a_packed_mlp_fail_at_that_layer(mesh):
    model, mlp = as_loaded("phi3"), "model.layers.*.mlp"
    plan = {f"{mlp}.gate_up_proj": "column", f"{mlp}.down_proj": "row"}
    assert_unchanged_by_refusal(model, mesh, "gate_up_proj computes several tensors", plan=plan)
    verdict = tp.verify(model, mesh, plan=plan, **tokens())
    assert not verdict and verdict.module == "model.layers.0.mlp.down_proj" and "packed=True" in verdict.cause
    assert str(verdict).startswith("FAILED at model.layers.0.mlp.down_proj") and verdict.errors["output.logits"] > 0.1
    style = dict(style="mlp", first="gate_up_proj", activation="activation_fn", out="down_proj", packed=True)
    assert tp.verify(model, mesh, plan={mlp: style}, **tokens())


def test_column_and_row_around_head_norms_fail_in_their_gradients(mesh):
    styles = dict(q_proj="column", k_proj="column", v_proj="column", o_proj="row")
    plan = {f"model.layers.*.self_attn.{name}": style for name, style in styles.items()}
    verdict = tp.verify(build("qwen3"), mesh, plan=plan, **batch())
    assert not verdict and verdict.module.endswith("_norm") and "head_norms" in verdict.cause
    wrong = {name.split(".")[-3] for name, error in verdict.errors.items() if error > verdict.limit}
    assert wrong == {"q_norm", "k_norm"}


class Between(nn.Module):
    def __init__(self, work):
        super().__init__()
        self.before, self.up, self.down, self.work = nn.Linear(8, 8), nn.Linear(8, 12), nn.Linear(12, 8), work

    def forward(self, x):
        x = self.before(x)
        return self.down(self.work(self.up(x), x))


_PAIR = {"up": "column", "down": "row"}
_MLP = dict(style="mlp", first="up", activation="gelu", out="down", then="before")
MISTAKES = {
    "a softmax between": (lambda y, x: y.softmax(-1), _PAIR, "down", "Only element-wise work"),
    "a whole factor between": (lambda y, x: y * x[..., :1], _PAIR, "before", "nothing sums"),
    "a column with no row": (lambda y, x: y, _PAIR | {"down": "head"}, "down", "It raises"),
    "another forward": (lambda y, x: y.tanh(), {"": _MLP}, "", "Check the activation"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_wrong_plan_fails_with_the_module_and_the_cause(mesh, mistake):
    work, plan, module, cause = MISTAKES[mistake]
    verdict = tp.verify(Between(work).to(DEVICE), mesh, randn(5, 8), plan=plan)
    assert (verdict.passed, verdict.module) == (False, module) and cause in verdict.cause, str(verdict)


@pytest.mark.parametrize("changes", [dict(interleaved=True), dict(counts={"n_head": "heads"})], ids=str)
def test_a_wrong_attention_style_fails_at_attention(mesh, changes):
    model, _, args, _ = brought("nanoGPT")
    plan = GPT_PLAN | {"transformer.h.*.attn": GPT_PLAN["transformer.h.*.attn"] | changes}
    verdict = tp.verify(model, mesh, *args, plan=plan)
    assert not verdict and verdict.module.startswith("transformer.h.0.attn") and "interleaved" in verdict.cause


def test_gates_that_start_as_zeros_do_not_hide_a_wrong_plan(mesh):
    model, plan, args, _ = brought("diffusion")
    for parameter in model.modulation.parameters():
        nn.init.zeros_(parameter)
    assert tp.verify(model, mesh, *args, plan=plan)
    assert not tp.verify(model, mesh, *args, plan=plan | {"attn": plan["attn"] | dict(interleaved=True)})
    assert not any(parameter.any() for parameter in model.modulation.parameters())


class Noisy(nn.Module):
    def __init__(self, seed):
        super().__init__()
        self.generator = torch.Generator(DEVICE).manual_seed(seed)

    def forward(self, x):
        return x + torch.randn(x.shape, generator=self.generator, device=DEVICE) if self.training else x


def test_randomness_that_parts_the_ranks_fails_only_in_training_mode(mesh):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), Noisy(mesh.get_local_rank())).to(DEVICE), randn(5, 8)
    plan = {"0": "column", "1": "row"}
    assert "a generator of its own" in tp.verify(model, mesh, x, plan=plan).cause
    assert tp.verify(model.eval(), mesh, x, plan=plan)


def test_the_options_are_verified_and_the_callers_state_is_kept(mesh):
    model, state = build("llama").bfloat16(), torch.get_rng_state()
    with torch.inference_mode(), torch.autocast(DEVICE):
        verdict = tp.verify(model, mesh, options=dict(sequence_parallel=True, fused_loss=True), **batch())
    assert verdict and "fused: output.loss" in verdict.errors
    assert model.dtype == torch.bfloat16 and torch.equal(state, torch.get_rng_state())


def test_bad_input_is_named_on_every_rank(mesh):
    model, plan, args, _ = brought("nanoGPT")
    for call, cause in [
        (lambda: tp.verify(model, mesh, args[0] * mesh.get_local_rank(), plan=plan), "inputs"),
        (lambda: tp.verify(model, mesh, *args, plan=plan, options=dict(chunk=2)), "options must be"),
        (lambda: tp.verify(model, mesh, *args, plan={"nothing": "row"}), "matches no module"),
        (lambda: tp.verify(model, mesh, *args), "plan=.*tp_triton.verify"),
        (lambda: tp.verify(copy.deepcopy(model).to("meta"), mesh, *args, plan=plan), "meta device"),
        (lambda: tp.verify(tp.parallelize(copy.deepcopy(model), mesh, plan), mesh, *args, plan=plan), "already"),
    ]:
        with pytest.raises((ValueError, RuntimeError), match=cause):
            call()
    assert tp.verify(model, mesh, *args, plan=plan)
