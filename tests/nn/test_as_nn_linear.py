"""What users do to an `nn.Linear` or to its output either works the same here or raises an error."""

import copy
import io
import math
import pickle

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.experimental import implicit_replication
from torch.nn.utils import parametrize
from torch.utils.flop_counter import FlopCounterMode

import tp_triton as tp
from tests.nn.test_mlp import integer_pair
from tests.support.helpers import DEVICE, assert_equal, assert_exactly_dense, block_pair, integers, mlp_pair, randn
from tp_triton.sharding import local
from tp_triton.verification import reference, runner

pytestmark = pytest.mark.fallback


def test_outputs_can_be_changed_in_place(mesh):
    ours, dense = integer_pair(mesh, 10, chunks=2)
    x, dy = integers(2, 2, 3, 8)
    found = [runner.results(m, x, dy, lambda x, m=m: m(x).mul_(2).relu_()) for m in (ours, dense)]
    assert_equal(*found)


def test_backward_twice_leaves_its_inputs_alone(mesh):
    ours, _ = block_pair(mesh, chunks=2)
    x, dy = randn(2, 2, 3, 16)
    y, kept = ours(x.requires_grad_()), dy.clone()
    first, second = (torch.autograd.grad(y, x, dy, retain_graph=True) for _ in range(2))
    assert_equal((first, dy), (second, kept))


def test_an_input_changed_before_backward_is_caught():
    x = randn(2, 4)
    y = tp.ParallelMLP(4, device=DEVICE)(x)
    x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_weight_changed_before_backward_is_caught(mesh):
    ours, _ = mlp_pair(mesh)
    y = ours(randn(2, 16))
    with torch.no_grad():
        ours.fc2.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.ranks(3)
@pytest.mark.parametrize("placement", [Shard(0), Shard(1), Replicate()], ids=str)
def test_a_local_parts_gradients_are_placed_as_its_parameter_is(mesh, placement):
    whole = integers(4, 5)
    parameter = nn.Parameter(distribute_tensor(whole.clone().requires_grad_(), mesh, [placement]))
    (plain,) = torch.autograd.grad(local(parameter).sum(), parameter)
    (first,) = torch.autograd.grad(local(parameter).pow(3).sum(), parameter, create_graph=True)
    (second,) = torch.autograd.grad(local(first).sum(), parameter)
    assert plain.placements == first.placements == second.placements == (placement,)
    assert_equal([grad.full_tensor() for grad in (plain, first, second)], [whole**0, 3 * whole**2, 6 * whole])
    local(parameter).t().contiguous().sum().backward()
    assert parameter.grad.is_contiguous() and parameter.grad.to_local().is_contiguous()
    assert not local(parameter.requires_grad_(False)).requires_grad


def test_copies_casts_and_modes(mesh):
    ours, dense = integer_pair(mesh, 10, chunks=2)
    second = copy.deepcopy(ours)
    second.load_state_dict(ours.state_dict())
    ours.half()
    assert_exactly_dense(second, dense, x := integers(4, 8))
    with torch.inference_mode():
        assert_equal(ours(x.half()), dense(x).half())
    assert "in_features=8, out_features=10" in repr(ours) and "ranks=2, chunks=2" in repr(ours)


def test_a_layer_with_no_mesh_is_an_ordinary_module():
    layer = tp.ColumnParallelLinear(4, 6, device=DEVICE)
    assert isinstance(layer, nn.Linear) and type(layer.weight) is nn.Parameter
    x = randn(2, 4)
    assert_equal(pickle.loads(pickle.dumps(layer))(input=x), layer(x))
    torch.save(layer.state_dict(), file := io.BytesIO())
    dense = nn.Linear(4, 6, device=DEVICE)
    dense.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    exported = torch.export.export(layer, (x,)).module()
    with torch.no_grad():
        torch.testing.assert_close(exported(x), dense(x))
    with pytest.raises(NotImplementedError, match="exported"):
        exported(x)


def test_initialisers_parametrizations_and_functional_calls(mesh):
    ours, dense = integer_pair(mesh, 10)
    x = integers(4, 8)
    for module in (ours, dense):
        module.apply(lambda m: isinstance(m, nn.Linear) and nn.init.ones_(m.bias) is None)
        parametrize.register_parametrization(module.fc1, "weight", nn.ReLU())
        module.fc2.bias = None
    assert_equal(ours(x), dense(x))
    doubled = [torch.func.functional_call(m, {"fc2.weight": 2 * m.fc2.weight}, (x,)) for m in (ours, dense)]
    assert_equal(*doubled)


def test_a_weight_that_is_not_a_shard_is_refused(mesh):
    ours, dense = mlp_pair(mesh)
    ours.fc1.weight, ours.fc2.weight = dense.fc1.weight, dense.fc2.weight
    with pytest.raises(ValueError, match=r"ColumnParallelLinear.weight.*ordinary tensor"):
        ours(randn(2, 16))


def test_dense_values_can_be_assigned(mesh):
    (ours, _), (_, dense), (_, other) = (integer_pair(mesh, 10) for _ in range(3))
    for mine, theirs in zip(ours.parameters(), dense.parameters()):
        mine.data = theirs.data
    assert_exactly_dense(ours, dense, integers(2, 8))
    ours.load_state_dict(other.state_dict(), assign=True)
    assert_exactly_dense(ours, other, integers(2, 8))


@pytest.mark.parametrize("frozen", [(), ("input",), ("q_proj", "o_proj", "up_proj"), ("norm", "gate_proj", "fc2")])
def test_the_flop_counter_counts_the_gemms_that_ran(mesh, frozen):
    shape = dict(num_kv_heads=1, gated="fc2" not in frozen, sequence_parallel=len(frozen) == 3)
    block, _ = block_pair(mesh, inner=9, **shape)
    for name, parameter in block.named_parameters():
        parameter.requires_grad_(not any(part in name for part in frozen))
    for layer in (block, block.attn, block.mlp):
        with FlopCounterMode(display=False) as counter, tp.explain() as trace:
            layer(randn(2, 3, 16).requires_grad_("input" not in frozen)).sum().backward()
        counted = sum(n for op, n in counter.get_flop_counts()["Global"].items() if "tp_triton" in str(op))
        assert counted == sum(2 * math.prod(gemm.problem[:3]) * gemm.problem.ways for gemm in trace.gemms) > 0


def test_a_state_dict_of_another_size_is_refused(mesh):
    with pytest.raises(RuntimeError, match=r"fc1.weight.*\[41, 16\].*\[40, 16\]"):
        mlp_pair(mesh)[0].load_state_dict(reference.MLP(16, 41).state_dict())


def test_clipping_and_stepping_beside_plain_parameters(mesh):
    ours, dense = mlp_pair(mesh)
    x, norms = randn(5, 16), []
    for mlp in (ours, dense):
        model = nn.Sequential(nn.LayerNorm(16, device=DEVICE), mlp)
        model(x).square().sum().backward()
        with implicit_replication():
            norms.append(float(nn.utils.clip_grad_norm_(model.parameters(), 0.1)))
            torch.optim.SGD(model.parameters(), lr=1.0, foreach=True).step()
    assert norms[0] == pytest.approx(norms[1], rel=1e-6)
    torch.testing.assert_close(tp.full_state_dict(ours), dense.state_dict())


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:`torch.jit")
def test_higher_derivatives_and_transforms_are_refused_by_name():
    layer, x = tp.ParallelMLP(4, device=DEVICE), randn(2, 4)
    with pytest.raises(NotImplementedError, match="create_graph"):
        torch.autograd.grad(layer(x.requires_grad_()).sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="vmap"):
        torch.vmap(layer)(x)
    with pytest.raises(NotImplementedError, match=r"jit\.trace"):
        torch.jit.trace(layer, x)
    with pytest.raises(NotImplementedError, match="forward-mode"), forward_ad.dual_level(), torch.no_grad():
        layer(forward_ad.make_dual(x.detach(), x.detach()))
