import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import tp_triton as tp
from tests.support.helpers import (
    DEVICE,
    DTYPES,
    assert_as_dense,
    assert_equal,
    assert_exactly_dense,
    integers,
    mlp_pair,
    randn,
    saved_bytes,
    with_integer_weights,
)
from tp_triton.kernels.activation import ACTIVATIONS
from tp_triton.verification import runner


def integer_pair(mesh, inner, gated=False, **options):
    ours, dense = mlp_pair(mesh, 8, inner, "relu", gated=gated, **options)
    ours.load_state_dict(with_integer_weights(dense).state_dict())
    return ours, dense


@pytest.mark.ranks(1, 2, 3, 4)
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_small_integers_are_exact(mesh, gated, sequence_parallel):
    for inner, chunks in [(10, None), (5, 2), (16, 3), (1, 5)]:
        ours, dense = integer_pair(mesh, inner, gated, chunks=chunks, sequence_parallel=sequence_parallel)
        assert_exactly_dense(ours, dense, integers(2, 12, 8))


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("gated", [False, True])
def test_accuracy(mesh, dtype, gated):
    for activation in ACTIVATIONS:
        ours, dense = mlp_pair(mesh, 32, 144, activation, gated=gated, dtype=dtype, chunks=2)
        assert_as_dense(ours, dense, 3 * randn(2, 70, 32, dtype=dtype))


@pytest.mark.fallback
@pytest.mark.parametrize("dtype", DTYPES)
def test_accuracy_of_the_fallbacks(mesh, dtype):
    for activation, gated in itertools.product(ACTIVATIONS, [False, True]):
        ours, dense = mlp_pair(mesh, 32, 50, activation, gated=gated, dtype=dtype, chunks=3)
        assert_as_dense(ours, dense, 3 * randn(40, 32, dtype=dtype))


@pytest.mark.parametrize("reduce_dtype", [None, torch.float32])
def test_autocast_gives_16_bit_output_and_fp32_gradients(mesh, reduce_dtype):
    ours, dense = mlp_pair(mesh, chunks=2, reduce_dtype=reduce_dtype)
    found = assert_as_dense(ours, dense, randn(30, 16), autocast=torch.bfloat16)
    assert (found["output"].dtype, found["fc1.weight.grad"].dtype) == (torch.bfloat16, torch.float32)


@pytest.mark.parametrize("shape", [(8,), (1, 8), (2, 1, 3, 8)])
def test_any_leading_dimensions_and_fewer_tokens_than_chunks(mesh, shape):
    assert_exactly_dense(*integer_pair(mesh, 10, chunks=4), integers(*shape))


@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_zero_tokens_give_zero_gradients(mesh, sequence_parallel):
    ours, dense = integer_pair(mesh, 10, chunks=4, sequence_parallel=sequence_parallel)
    torch.use_deterministic_algorithms(True, warn_only=True)  # fills new tensors with NaN
    try:
        assert_exactly_dense(ours, dense, integers(2, 0, 8))
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.fallback
@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_any_parameter_can_be_frozen(mesh, sequence_parallel):
    ours, dense = integer_pair(mesh, 10, gated=True, chunks=2, sequence_parallel=sequence_parallel)
    for trained in [None, *dict(dense.named_parameters())]:
        for module in (ours, dense):
            for name, parameter in module.named_parameters():
                parameter.requires_grad_(name == trained)
        assert_exactly_dense(ours, dense, integers(2, 4, 8))


def test_collectives_and_their_order(mesh):
    ours, _ = mlp_pair(mesh, chunks=3)
    x = randn(12, 16).requires_grad_()
    with tp.explain() as forward:
        y = ours(x)
    with tp.explain() as backward:
        y.sum().backward()

    def steps(trace):
        return [getattr(event, "kind", None) or event.problem.layout for event in trace.events[1:]]

    assert steps(forward) == ["NT", "NT", "all_reduce"] * 3
    assert steps(backward) == ["NN", "NN", "all_reduce", "TN", "TN"]
    assert sum(c.nbytes for c in forward.collectives) == backward.collectives[0].nbytes == x.nbytes
    assert "chunks of [4, 4, 4] tokens (chunks=3)" in str(forward)
    with tp.explain() as frozen_input:
        ours(x.detach()).sum().backward()
    assert len(frozen_input.collectives) == 3


@pytest.mark.ranks(1)
def test_one_rank_sends_nothing(mesh):
    for where in (mesh, None):
        with tp.explain() as trace:
            assert_exactly_dense(*integer_pair(where, 10, chunks=2, sequence_parallel=True), integers(4, 8))
        assert trace.gemms and not trace.collectives


@pytest.mark.parametrize("gated", [False, True])
def test_training_saves_the_input_and_half_of_eager_shards(mesh, gated):
    ours, dense = mlp_pair(mesh, gated=gated, chunks=2)
    x, shard = randn(10, 16).requires_grad_(), 10 * 20 * 4
    assert saved_bytes(ours, lambda: ours(x)) == x.nbytes + (1 + gated) * shard
    assert saved_bytes(dense, lambda: dense(x)) == x.nbytes + 2 * (1 + gated) * 2 * shard


@pytest.mark.ranks(1, 2, 4)
def test_a_rank_holds_its_share(mesh):
    ours, dense = mlp_pair(mesh, bias=False)
    held = sum(p.to_local().untyped_storage().nbytes() for p in ours.parameters())
    assert held * mesh.size() == sum(p.nbytes for p in dense.parameters())


def test_the_same_bits_on_every_run(mesh):
    ours, _ = mlp_pair(mesh, 32, 96, dtype=torch.bfloat16, chunks=2)
    x, dy = randn(2, 150, 32, dtype=torch.bfloat16)
    first = runner.results(ours, x, dy)
    assert_equal(runner.results(ours, x, dy), first)
    with torch.no_grad():
        assert_equal(ours(x), first["output"])


@pytest.mark.ranks(4)
def test_each_group_of_a_2x2_mesh(mesh):
    grid = init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("dp", "tp"))
    torch.manual_seed(grid["dp"].get_local_rank())
    assert_exactly_dense(*integer_pair(grid["tp"], 9, chunks=2), integers(6, 8))
    with pytest.raises(ValueError, match=r"1-D.*\(2, 2\)"):
        tp.ParallelMLP(8, mesh=grid)


def test_a_hook_or_an_adapter_on_fc1_takes_effect(mesh):
    ours, dense = integer_pair(mesh, 10)
    x = integers(6, 8)
    handle = ours.fc1.register_forward_hook(lambda module, arguments, out: 1 - out)
    assert_equal(ours(x), dense.fc2(F.relu(1 - dense.fc1(x))))
    handle.remove()
    ours.fc1 = nn.Sequential(ours.fc1, nn.Hardtanh(-2, 2))
    assert_equal(ours(x), dense.fc2(F.relu(dense.fc1(x).clamp(-2, 2))))


def test_bad_input_is_named_before_any_collective(mesh):
    ours, dense = mlp_pair(mesh)
    with tp.explain() as trace:
        for error, message, call in [
            (ValueError, r"\[3, 15\].* 16 features", lambda: ours(randn(3, 15))),
            (TypeError, "float16.*float32", lambda: ours(randn(3, 16).half())),
            (TypeError, "int64", lambda: ours(randn(3, 16).long())),
            (ValueError, "meta", lambda: ours(torch.empty(3, 16, device="meta"))),
            (TypeError, "list", lambda: ours([1.0])),
            (TypeError, "DTensor", lambda: ours(ours.fc1.weight)),
            (ValueError, "'swish'", lambda: tp.ParallelMLP(8, activation="swish", mesh=mesh)),
            (ValueError, "chunks.* 0", lambda: tp.ParallelMLP(8, chunks=0, mesh=mesh)),
            (ValueError, "chunks.* 2.5", lambda: tp.ParallelMLP(8, chunks=2.5, mesh=mesh)),
            (ValueError, "chunks.* True", lambda: setattr(ours, "chunks", True)),
            (ValueError, "int8", lambda: tp.ParallelMLP(8, reduce_dtype=torch.int8, mesh=mesh)),
            (ValueError, "intermediate_size.* -1", lambda: tp.ParallelMLP(8, -1, mesh=mesh)),
            (TypeError, "ProcessGroup", lambda: tp.ParallelMLP(8, mesh=mesh.get_group())),
            (ValueError, "do not make an MLP", lambda: tp.ParallelMLP.from_dense(dense.fc1, dense.fc1, mesh)),
        ]:
            with pytest.raises(error, match=message):
                call()
    assert not trace.collectives
    assert_as_dense(ours, dense, randn(3, 16))
