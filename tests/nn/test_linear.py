"""`tp.linear` and the column and row layers."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tp_triton as tp
from tests.support.helpers import (
    DEVICE,
    DTYPES,
    assert_accurate,
    assert_equal,
    assert_exactly_dense,
    assert_same_on_all_ranks,
    from_all_ranks,
    integers,
    randn,
    with_integer_weights,
)
from tp_triton.compute.fallback import activate
from tp_triton.kernels.activation import ACTIVATIONS
from tp_triton.sharding import local
from tp_triton.verification import reference


def gradients(function, *tensors, finish=torch.sum):
    tensors = [tensor.detach().requires_grad_() for tensor in tensors]
    y = function(*tensors)
    return [y, *torch.autograd.grad(finish(y), tensors)]


@pytest.mark.parametrize("activation", [None, *ACTIVATIONS])
@pytest.mark.parametrize("dtype", DTYPES)
def test_accuracy(activation, dtype):
    tensors, dy = (
        [randn(*shape, dtype=dtype) for shape in [(3, 30, 24), (40, 24), (40,)]],
        randn(3, 30, 40, dtype=dtype),
    )

    def results(function, dtype):
        return gradients(function, *(t.to(dtype) for t in tensors), finish=lambda y: (y * dy).sum())

    ours = results(lambda *t: tp.linear(*t, activation=activation), dtype)
    plain, exact = (results(lambda *t: activate(F.linear(*t), activation), d) for d in (dtype, torch.float64))
    for found in zip(ours, plain, exact):
        assert_accurate(*found)


@pytest.mark.parametrize("finish", [torch.sum, lambda y: torch.cat([y, 2 * y], -1).square().sum()], ids=["sum", "cat"])
def test_the_contract_of_f_linear(finish):
    x, weight, bias = integers(6, 8), integers(5, 8), integers(5)
    for tensors in [
        (integers(8, 6).T, weight, bias),
        (integers(6, 16)[:, ::2], integers(8, 5).T, integers(10)[::2]),
        (integers(3, 2, 8).transpose(0, 1), weight),
        (x[:1].expand(4, 8), weight, bias[0]),
        (x[0], weight, bias[:1]),
        (x, weight[0]),
        (x[:0], weight, bias),
        (x[:, :0], weight[:, :0], bias),
        (x, weight[:0], bias[:0]),
    ]:
        assert_equal(gradients(tp.linear, *tensors, finish=finish), gradients(F.linear, *tensors, finish=finish))


@pytest.mark.fallback
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_fallback_takes_float64(activation):
    tensors = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(3, 4), (5, 4), (5,)]]
    assert torch.autograd.gradcheck(lambda *t: tp.linear(*t, activation=activation), tensors)


def test_bad_operands_are_named():
    x, weight = randn(2, 4), randn(3, 4)
    for error, message, tensors in [
        (TypeError, "float64", (x.double(), weight.double())),
        (ValueError, r"bias has shape \[2\]", (x, weight, randn(2))),
        (ValueError, r"weight must be.*\[1, 3, 4\]", (x, weight[None])),
        (ValueError, r"shape \[\]", (x[0, 0], weight)),
        (TypeError, "sparse", (x.to_sparse(), weight)),
        (TypeError, "nested", (torch.nested.nested_tensor([x, x[:1]], layout=torch.jagged), weight)),
    ]:
        with pytest.raises(error, match=message):
            tp.linear(*tensors)


class Pair(nn.Sequential):
    def __init__(self, dense, mesh, **options):
        first = tp.ColumnParallelLinear.from_dense(dense[0], mesh, activation="relu", **options)
        super().__init__(first, nn.Identity(), tp.RowParallelLinear.from_dense(dense[2], mesh, **options))
        self.mesh, self.sequence_parallel = mesh, first.sequence_parallel


@pytest.mark.ranks(1, 2, 3, 4)
@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_column_then_row_with_widths_that_do_not_divide(mesh, sequence_parallel):
    for width, chunks in [(10, None), (5, 3)]:
        dense = with_integer_weights(nn.Sequential(nn.Linear(8, width), nn.ReLU(), nn.Linear(width, 7)))
        ours = Pair(dense, mesh, chunks=chunks, sequence_parallel=sequence_parallel)
        assert_exactly_dense(ours, dense, integers(2, 12, 8))


@pytest.mark.ranks(1, 3, 4)
@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_gather_output(mesh, sequence_parallel):
    dense = with_integer_weights(nn.Linear(8, 5))
    ours = tp.ColumnParallelLinear.from_dense(dense, mesh, gather_output=True, sequence_parallel=sequence_parallel)
    call = (lambda x: ours(tp.split_sequence(x, mesh))) if sequence_parallel else ours
    assert_exactly_dense(ours, dense, integers(2, 12, 8), call)


@pytest.mark.fallback
@pytest.mark.parametrize("chunks", [1, 2, 3, 5])
def test_each_token_keeps_its_place_under_sequence_parallelism(mesh, chunks):
    x = torch.arange(24.0, device=DEVICE).view(2, 12, 1).expand(2, 12, 16)
    options = dict(bias=False, mesh=mesh, chunks=chunks, sequence_parallel=True)
    column, row, mlp = (
        kind(16, 16, **options) for kind in (tp.ColumnParallelLinear, tp.RowParallelLinear, tp.ParallelMLP)
    )
    mlp.activation = "relu"
    for layer in (column, row, mlp.fc1, mlp.fc2):
        layer.load_state_dict({"weight": torch.eye(16)})
    mine = x.chunk(2, 1)[mesh.get_local_rank()]
    assert_equal(tp.split_sequence(x, mesh), mine)
    assert_equal([column(mine), row(x[..., :8]), mlp(mine)], [x[..., :8], mine, mine])


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("chunks", [1, 2, 4])
@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_the_bias_counts_once(mesh, chunks, sequence_parallel):
    layer = tp.RowParallelLinear(6, 4, mesh=mesh, chunks=chunks, sequence_parallel=sequence_parallel)
    layer.load_state_dict({"weight": torch.zeros(4, 6), "bias": torch.ones(4)})
    y = layer(randn(6, 6 // mesh.size()))
    y.sum().backward()
    assert (y == 1).all() and layer.bias.grad.to_local().tolist() == [6] * 4


@pytest.mark.parametrize(("reduce_dtype", "expected"), [(torch.float32, 1), (None, 0)])
def test_reduce_dtype(mesh, reduce_dtype, expected):
    layer = tp.RowParallelLinear(4, 1, False, dtype=torch.bfloat16, mesh=mesh, reduce_dtype=reduce_dtype)
    layer.load_state_dict({"weight": torch.tensor([[256.0, 1.0, -256.0, 0.0]])})
    y = layer(torch.ones(1, 2, dtype=torch.bfloat16, device=DEVICE))
    assert (y.item(), y.dtype) == (expected, torch.bfloat16)


@pytest.mark.fallback
def test_reduce_dtype_through_the_fallback(mesh):
    test_reduce_dtype(mesh, torch.float32, 1)


@pytest.mark.ranks(1, 2, 3, 4)
def test_one_seed_gives_the_dense_weights(mesh):
    for build, build_dense in [
        (lambda: tp.ParallelMLP(6, 10, mesh=mesh), lambda: reference.MLP(6, 10)),
        (lambda: tp.ParallelGatedMLP(6, 5, mesh=mesh), lambda: reference.MLP(6, 5, bias=False, gated=True)),
        (
            lambda: tp.ParallelBlock(12, 3, num_kv_heads=1, mesh=mesh),
            lambda: reference.Block(12, 3, 48, num_kv_heads=1),
        ),
        (lambda: tp.VocabParallelEmbedding(7, 3, 5, mesh=mesh), lambda: nn.Embedding(7, 3, 5)),
    ]:
        torch.manual_seed(1)
        ours, after = build(), torch.rand(1)
        torch.manual_seed(1)
        assert_equal((tp.full_state_dict(ours), after), (build_dense().to(DEVICE).state_dict(), torch.rand(1)))


def test_ranks_seeded_apart_agree_on_replicated_weights(mesh):
    torch.manual_seed(mesh.get_local_rank())
    attention = tp.ParallelAttention(8, 2, num_kv_heads=1, mesh=mesh)
    for parameter in (attention.k_proj.weight, attention.v_proj.bias, attention.o_proj.bias):
        assert_same_on_all_ranks(local(parameter), mesh)
    assert not torch.equal(*from_all_ranks(local(attention.q_proj.weight), mesh))


@pytest.mark.ranks(3)
def test_meta_construction(mesh):
    state = torch.get_rng_state()
    with torch.device("meta"):
        ours = tp.ParallelMLP(6, 10, mesh=mesh)
    assert all(parameter.is_meta for parameter in ours.parameters())
    assert_equal(torch.get_rng_state(), state)
    assert ours(torch.empty(2, 6, device="meta")).shape == (2, 6)
    with pytest.raises(ValueError, match="to_empty"):
        ours(randn(2, 6))
    ours.to_empty(device=DEVICE)
    torch.manual_seed(1)
    ours.reset_parameters()
    torch.manual_seed(1)
    with torch.device(DEVICE):
        dense = reference.MLP(6, 10)
    assert_equal(tp.full_state_dict(ours), dense.state_dict())
    assigned = tp.ParallelMLP(6, 10, mesh=mesh, device="meta")
    assigned.load_state_dict(dense.state_dict(), assign=True)
    assert_equal(tp.full_state_dict(assigned), dense.state_dict())


def test_a_sequence_that_does_not_divide_is_refused_on_every_rank(mesh):
    x = randn(1, 3, 8)
    mlp = tp.ParallelMLP(8, mesh=mesh, sequence_parallel=True)
    for call in (lambda: tp.split_sequence(x, mesh), lambda: mlp.fc2(randn(1, 3, 16))):
        with pytest.raises(ValueError, match=r"3 tokens.* 2 ranks"):
            call()
    if DEVICE == "cpu":  # on GPUs only a group's first call is compared
        for layer in (mlp, lambda x: tp.gather_sequence(x, mesh)):
            with pytest.raises(ValueError, match=r"ranks disagree on .*shape.*rank 0.*rank 1"):
                layer(x.chunk(2, 1)[mesh.get_local_rank()])
    assert mlp(x[:, :1]).shape == (1, 1, 8)
