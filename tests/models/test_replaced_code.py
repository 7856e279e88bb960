"""We stand in for a `forward` only while it is the one that was proved. Patches, hooks and wrong plans all show."""

import copy
from functools import partial, wraps
from types import MethodType
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.modules.module import register_module_forward_hook

import tp_triton as tp
from tests.support.model_results import assert_as_dense, results, sharded, tokens
from tests.support.models import (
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
from tp_triton.models import layer, proof

pytestmark = pytest.mark.fallback


def doubled(kind, method="forward"):
    original = getattr(kind, method)

    @wraps(original)
    def patch(*args, **kwargs):
        out = original(*args, **kwargs)
        return (2 * out[0], *out[1:]) if isinstance(out, tuple) else 2 * out

    return mock.patch.object(kind, method, patch)


PATCHED = [
    *[("llama", f"model.layers.0{part}", "forward") for part in (".mlp", "", ".self_attn", ".input_layernorm")],
    ("llama", "model.layers.0.mlp.act_fn", "forward"),
    *[("bert", f"bert.encoder.layer.0{part}", "forward") for part in (".attention.output", ".intermediate", "")],
    ("bert", "bert.encoder.layer.0", "feed_forward_chunk"),
]


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(("family", "name", "method"), PATCHED)
def test_a_method_that_is_patched_on_its_class_takes_effect(mesh, family, name, method, when):
    dense = build(family)
    patch = doubled(type(dense.get_submodule(name)), method)
    if when == "after":
        ours = tp.parallelize(copy.deepcopy(dense), mesh)
        ours(**batch())  # so that fusing has been decided on
    with patch:
        ours = ours if when == "after" else tp.parallelize(copy.deepcopy(dense), mesh)
        assert_step_as_dense(ours, dense, batch())
    assert not tp.sharding_report(ours).whole
    assert_step_as_dense(ours, dense, batch())


def test_a_later_patch_takes_effect_under_sequence_parallelism_and_the_fused_loss(mesh):
    ours, dense = pair(mesh, "llama", options=dict(sequence_parallel=True, fused_loss=True))
    with doubled(type(dense.model.layers[0])):
        losses = [model(**batch()).loss for model in (ours, dense)]
        assert_close(*losses)
        torch.autograd.backward(losses)
    assert_close(gradients(ours), gradients(dense))


def test_a_patch_that_only_counts_is_called(mesh):
    dense, calls = build("llama"), []
    kind = type(dense.model.layers[0].mlp)
    original = kind.forward
    with mock.patch.object(kind, "forward", lambda self, x: calls.append(1) or original(self, x)):
        ours = tp.parallelize(dense, mesh)
        calls.clear()
        ours(**batch())
    assert len(calls) == 2


def test_a_patch_that_mixes_an_mlps_features_stays_whole_or_raises(mesh):
    def mixing(self, x):
        return self.down_proj((self.act_fn(self.gate_proj(x)) * self.up_proj(x)).softmax(-1))

    earlier, dense = pair(mesh, "llama")
    with mock.patch.object(type(dense.model.layers[0].mlp), "forward", mixing):
        assert_step_as_dense(sharded(dense, mesh), dense, batch())
        with pytest.raises(ValueError, match=r"mixes the features.*before parallelize"):
            earlier(**batch())


def attention_that(change):
    """A forward of the kind that people patch in. `change` gets the weights, `[batch, heads, queries, keys]`."""

    def forward(self, hidden_states, **_):
        layers = self.q_proj, self.k_proj, self.v_proj
        q, k, v = (each(hidden_states).unflatten(-1, (-1, self.head_dim)).transpose(1, 2) for each in layers)
        k, v = (each.repeat_interleave(self.num_key_value_groups, 1) for each in (k, v))
        return self.o_proj((change((q @ k.mT).softmax(-1)) @ v).transpose(1, 2).flatten(2)), None

    return forward


mixes_heads = attention_that(lambda weights: weights * weights.mean(1, keepdim=True))


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.long)])
def test_attention_that_is_rewritten_after_sharding_is_proved_once(mesh, compiled):
    ours, dense = pair(mesh, "llama", num_hidden_layers=1)
    if compiled:
        torch.compiler.reset()
        ours.compile(backend="eager")
    kind = type(dense.model.layers[0].self_attn)
    with mock.patch.object(proof, "later_failure", wraps=proof.later_failure) as proved:
        with doubled(kind):
            assert_step_as_dense(ours, dense, batch())
        assert not proved.called
        for _ in range(2):
            with mock.patch.object(kind, "forward", attention_that(torch.square)):
                assert_step_as_dense(ours, dense, batch())
        assert proved.call_count == 1


@pytest.mark.parametrize("passed_on", [False, True])
def test_a_patch_that_mixes_heads_stays_whole_or_raises(mesh, passed_on):
    forward = (lambda *args, **kwargs: mixes_heads(*args, **kwargs)) if passed_on else mixes_heads
    earlier, dense = pair(mesh, "llama", num_hidden_layers=1)
    with mock.patch.object(type(dense.model.layers[0].self_attn), "forward", forward):
        for call in (earlier, earlier.model, copy.deepcopy(earlier).generate):
            with pytest.raises(
                ValueError, match=r"LlamaAttention does not give the dense.*before the model is sharded"
            ):
                call(batch()["input_ids"])
        assert_step_as_dense(sharded(dense, mesh), dense, batch())
    dense.zero_grad()
    assert_step_as_dense(earlier, dense, batch())


def experts_that(change):
    def forward(self, x, indices, weights):
        gate, up = torch.einsum("th,tkoh->tko", x, self.gate_up_proj[indices]).chunk(2, -1)
        return torch.einsum("tko,tkho,tk->th", change(gate * up), self.down_proj[indices], weights)

    return forward


def layer_that(change):
    return lambda self, x, *_, **__: x + self.fc2(change(self.fc1(x)))


LATE = {"mixtral": ("model.layers.0.mlp.experts", experts_that), "opt": ("model.decoder.layers.0", layer_that)}


@pytest.mark.parametrize("family", LATE)
def test_experts_or_an_inline_mlp_that_are_rewritten_after_sharding_are_proved(mesh, family):
    ours, (name, that) = sharded(dense := as_loaded(family), mesh), LATE[family]
    with mock.patch.object(kind := type(dense.get_submodule(name)), "forward", that(torch.tanh)):
        assert_as_dense(results(ours, tokens()), results(dense, tokens()))
    refused = pytest.raises(ValueError, match=f"{kind.__name__} does not give the dense result.*a small copy's")
    with mock.patch.object(kind, "forward", that(partial(torch.softmax, dim=-1))), refused:
        ours(**tokens())


def test_one_attention_modules_forward_may_be_wrapped_and_not_rewritten(mesh):
    ours, dense = pair(mesh, "llama")
    attention = ours.model.layers[1].self_attn
    for forward in (MethodType(mixes_heads, attention), partial(mixes_heads, attention)):
        with pytest.raises(ValueError, match="patch the class instead"):
            attention.forward = forward
    for module in (attention, dense.model.layers[1].self_attn):
        module.forward = partial(lambda old, *args, **kwargs: (2 * old(*args, **kwargs)[0], None), module.forward)
    assert_step_as_dense(ours, dense, batch())
    other = pair(mesh, "bert")[0].bert.encoder.layer[0].attention.self  # whose layers have common words as names
    other.forward = torch.compile(other.forward)


def test_a_loss_type_that_is_set_after_the_fused_loss_takes_effect(mesh):
    models = pair(mesh, "llama", options=dict(fused_loss=True))
    causal = models[0](**batch()).loss
    for model in models:
        model.loss_type = "ForMaskedLM"
    mine, theirs = (model(**batch()).loss for model in models)
    assert_close(mine, theirs)
    assert abs(mine - causal) > 0.01


def test_a_switch_that_is_set_after_sharding_takes_effect(mesh):
    ours, dense = pair(mesh, "gpt_neox")
    for model in (ours, dense):
        model.gpt_neox.layers[0].use_parallel_residual = False
    assert_step_as_dense(ours, dense, batch())


def test_a_hook_on_the_experts_does_not_see_the_shared_one(mesh):
    ours = sharded(dense := as_loaded("qwen2_moe"), mesh)
    for model in (ours, dense):
        model.model.layers[0].mlp.experts.register_forward_hook(lambda module, args, y: 3 * y)
    assert_as_dense(results(ours, tokens()), results(dense, tokens()))


@pytest.mark.parametrize("options", [{}, dict(sequence_parallel=True)], ids=["whole", "sliced"])
def test_a_global_hook_sees_every_module_and_fusing_comes_back_without_it(mesh, options):
    ours, dense = pair(mesh, "llama", options=options)
    ours(**batch())

    def seen(model):
        names, found = {module: name for name, module in model.named_modules()}, []
        with register_module_forward_hook(lambda module, *_: found.append(names.get(module))):
            model(**batch())
        return [name for name in found if name is not None]

    assert seen(ours) == seen(dense)
    with tp.explain() as trace:
        ours(**batch())
    assert not trace.unfused


def test_a_layers_parts_are_looked_at_only_after_a_change(mesh):
    ours, dense = pair(mesh, "llama", num_hidden_layers=1)
    ours(**batch())
    with mock.patch.object(layer, "obstacle", wraps=layer.obstacle) as looked:
        ours(**batch())
        assert not looked.called
        for model in (ours, dense):
            model.model.layers[0].mlp._modules["act_fn"] = nn.Tanh()  # of which PyTorch tells nobody
        assert_step_as_dense(ours, dense, batch())
        assert looked.call_count == 1


def net(inner, compute):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.out = nn.Linear(6, inner), nn.Linear(8, 6)

        def forward(self, x):
            return compute(self.first, self.out, x)

    return Net()


def gated(first, out, x):
    gate, up = first(x).chunk(2, -1)
    return out(F.silu(gate) * up)


MLP = {"": dict(style="mlp", first="first", activation="gelu", out="out")}
PAIR = {"first": "column", "out": "row"}
WRONG = {
    "packed": (16, gated, PAIR, "first computes several tensors.*packed=True"),
    "packed, by slices": (16, lambda f, o, x: o((h := f(x))[..., :8] * h[..., 8:]), PAIR, "several tensors"),
    "packed, by glu": (16, lambda f, o, x: o(F.glu(f(x))), PAIR, "several tensors"),
    "adds its input": (8, lambda f, o, x: x + o(F.gelu(f(x))), MLP, "inline=True"),
    "another activation": (8, lambda f, o, x: o(F.relu(f(x))), MLP, "Check the activation"),
    "a clamp": (8, lambda f, o, x: o(F.gelu(f(x)).clamp(max=7)), MLP, "inline=True"),
}


@pytest.mark.parametrize("case", WRONG)
def test_a_plan_that_misstates_a_forward_is_refused(mesh, case):
    inner, compute, plan, cause = WRONG[case]
    assert_unchanged_by_refusal(net(inner, compute).to(DEVICE), mesh, cause, plan=plan)
