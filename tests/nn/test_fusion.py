"""Nothing that a user sets on a layer is dropped: not by fusing it, and not by copying it from a dense one."""

from unittest import mock

import pytest
import torch
from torch import nn

import tp_triton as tp
from tests.support.helpers import DEVICE, assert_as_dense, assert_equal, block_pair, mlp_pair, randn
from tests.support.models import assert_step_as_dense, batch, pair
from tp_triton.verification import reference, runner

pytestmark = pytest.mark.fallback


def reasons(call):
    with tp.explain() as trace:
        call()
    assert all(str(event) in str(trace) for event in trace.unfused)
    return list(dict.fromkeys(map(tuple, trace.unfused)))


def test_explain_says_what_stood_in_the_way_of_fusion(mesh):
    for change, reason in [
        (lambda mlp: mlp.fc2.register_full_backward_hook(lambda *_: None), "fc2 has a hook"),
        (lambda mlp: setattr(mlp.fc1, "forward", mlp.fc1.forward), "fc1 has a patched forward"),
        (lambda mlp: setattr(mlp.fc2, "chunks", 2), "fc2 has its own chunks=2"),
        (lambda mlp: setattr(mlp.fc1, "activation", "relu"), "fc1 has activation='relu'"),
        (
            lambda mlp: setattr(mlp, "fc1", nn.Sequential(mlp.fc1)),
            "fc1 has been replaced or wrapped by a torch.nn.modules.container.Sequential",
        ),
    ]:
        (block, _), x = block_pair(mesh), randn(1, 2, 16).requires_grad_()
        assert not reasons(lambda block=block, x=x: block(x))
        change(block.mlp)
        assert reasons(lambda block=block, x=x: block(x)) == [("block", f"mlp.{reason}"), ("mlp", reason)]


def test_the_same_rule_covers_a_parallelized_model(mesh):
    ours, dense = pair(mesh, "llama")
    assert not reasons(lambda: ours(**batch()))
    for layer in (ours.model.layers[1], dense.model.layers[1]):
        for part in (layer.self_attn.v_proj, layer.mlp.act_fn):
            part.register_forward_hook(lambda module, arguments, out: 2 * out)
    found = reasons(lambda: assert_step_as_dense(ours, dense, batch()))
    assert found == [
        ("layer", "self_attn.v_proj has a hook"), ("Q, K and V", "v_proj has a hook"), ("mlp", "act_fn has a hook")
    ]  # fmt: skip


@pytest.mark.parametrize("name", ["q_proj", "k_proj", "v_proj"])
@pytest.mark.parametrize("kv_heads", [1, 4], ids=["replicated", "sharded"])
def test_an_activation_on_one_projection_takes_effect_there_alone(mesh, name, kv_heads):
    ours, dense = block_pair(mesh, num_kv_heads=kv_heads)
    getattr(ours.attn, name).activation = "relu"
    x, dy = randn(2, 2, 3, 16)

    def project(x, layers, ranks):
        return [layer(x).relu() if layer is getattr(dense.attn, name) else layer(x) for layer in layers]

    with mock.patch.object(reference, "by_columns", project):
        expected = runner.results(dense, x, dy)
    torch.testing.assert_close(runner.results(ours, x, dy), expected)


def copies(mesh, dense_bias=True, **options):
    """Each `from_dense`, beside the dense state that it was given."""
    up, gate, down = (nn.Linear(*sizes, bias=dense_bias) for sizes in [(4, 7), (4, 7), (7, 4)])
    for kind, names, layers in [
        (tp.ColumnParallelLinear, [""], [up]),
        (tp.RowParallelLinear, [""], [down]),
        (tp.ParallelMLP, ["fc1.", "fc2."], [up, down]),
        (tp.ParallelGatedMLP, ["gate_proj.", "up_proj.", "down_proj."], [gate, up, down]),
        *([] if "bias" in options else [(tp.VocabParallelEmbedding, [""], [nn.Embedding(7, 4)])]),
    ]:
        state = {name + key: value for name, layer in zip(names, layers) for key, value in layer.state_dict().items()}
        yield kind.from_dense(*layers, mesh, **options), state


@pytest.mark.ranks(1, 2)
def test_from_dense_takes_dtype_and_device(mesh):
    for given in (mesh, None):
        for ours, state in copies(given, dtype=torch.bfloat16, device=DEVICE):
            assert {(p.dtype, p.device.type) for p in ours.parameters()} == {(torch.bfloat16, DEVICE)}
            found = {key: value.cpu() for key, value in tp.full_state_dict(ours).items()}
            assert_equal(found, {key: value.bfloat16() for key, value in state.items()})
        assert all(p.is_meta for ours, _ in copies(given, device="meta") for p in ours.parameters())


def test_from_dense_takes_bias(mesh):
    for ours, state in copies(mesh, bias=False):
        assert set(ours.state_dict()) == {key for key in state if key.endswith("weight")}
    for ours, state in copies(mesh, dense_bias=False, bias=True):
        added = {key: value for key, value in tp.full_state_dict(ours).items() if key not in state}
        assert len(added) == len(state) and not any(value.any() for value in added.values())


def test_from_dense_refuses_by_name_what_a_copy_would_lose(mesh):
    for change, message in [
        (lambda layer: layer.register_forward_hook(lambda *_: None), "fc2 has a hook"),
        (lambda layer: layer.register_forward_pre_hook(lambda *_: None), "fc2 has a hook"),
        (lambda layer: layer.weight.register_hook(lambda grad: 2 * grad), "fc2.weight has a hook"),
        (lambda layer: setattr(layer, "forward", torch.relu), "fc2 has a hook or a patched forward"),
        (nn.utils.parametrizations.weight_norm, "fc2 has a parametrization"),
    ]:
        first, last = nn.Linear(4, 7), nn.Linear(7, 4)
        change(last)
        with pytest.raises(ValueError, match=message):
            tp.ParallelMLP.from_dense(first, last, mesh)
    with pytest.raises(ValueError, match=r"device=.* meta device"):
        tp.RowParallelLinear.from_dense(nn.Linear(4, 7, device="meta"), mesh, device=DEVICE)


def test_a_part_of_another_size_is_refused_before_a_kernel_reads_past_it(mesh):
    ours, dense = mlp_pair(mesh)
    kept, ours.fc2 = ours.fc2, tp.RowParallelLinear(20, 16, mesh=mesh, device=DEVICE)
    with pytest.raises(ValueError, match=r"\[\[20, 16\], \[16, 10\]\] do not make an MLP"):
        ours(randn(3, 16))
    ours.fc2 = kept
    assert_as_dense(ours, dense, randn(3, 16))
    block, _ = block_pair(mesh)
    block.mlp = tp.ParallelMLP(8, mesh=mesh, device=DEVICE)
    with pytest.raises(ValueError, match="hidden size of 16"):
        block(randn(1, 3, 16))
