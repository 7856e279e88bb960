"""Attention and the whole block."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import tp_triton as tp
from tests.support.helpers import (
    DEVICE,
    DTYPES,
    assert_as_dense,
    assert_equal,
    assert_same_on_all_ranks,
    block_pair,
    on_whole_sequence,
    randn,
    saved_bytes,
)
from tp_triton.verification import reference, rounding, runner


def attention_pair(mesh, hidden, heads, sequence_parallel=False, **shape):
    dense = reference.Attention(hidden, heads, **shape).to(DEVICE)
    ours = tp.ParallelAttention(hidden, heads, mesh=mesh, chunks=2, sequence_parallel=sequence_parallel, **shape)
    ours.load_state_dict(dense.state_dict())
    return ours, dense


@pytest.mark.fallback
@pytest.mark.ranks(1, 2, 3, 4)
@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_any_head_count_on_any_rank_count(mesh, sequence_parallel):
    for heads, kv_heads in [(4, 4), (9, 3), (8, 2), (4, 1), (1, 1), (5, 5), (12, 4), (6, 2), (10, 2)]:
        shape = dict(num_kv_heads=kv_heads, head_dim=6, rope_theta=100.0, causal=heads % 2 == 0)
        assert_as_dense(*attention_pair(mesh, 16, heads, sequence_parallel, **shape), randn(2, 12, 16))


@pytest.mark.ranks(4)
def test_a_rank_with_no_heads_through_the_kernels(mesh):
    assert_as_dense(*block_pair(mesh, heads=2, inner=5, num_kv_heads=1, chunks=2), randn(2, 6, 16))


@pytest.mark.fallback
@pytest.mark.ranks(1, 4)
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_masks(mesh, causal, sequence_parallel):
    ours, dense = attention_pair(mesh, 12, 3, sequence_parallel, causal=causal)
    x, padding = randn(2, 8, 12), torch.arange(8, device=DEVICE) < torch.tensor([[8], [5]], device=DEVICE)
    window = torch.ones(8, 8, dtype=torch.bool, device=DEVICE).triu(-2)
    per_head = randn(1, 3, 8, 8)
    for given, whole in [(padding.long(), padding[:, None, None]), (window, window[None, None]), (per_head, per_head)]:
        assert_as_dense(ours, dense, x, whole, call=on_whole_sequence(ours, given))
    learned = per_head.requires_grad_()
    grads = [
        torch.autograd.grad(f(x).sum(), learned)
        for f in (on_whole_sequence(ours, learned), lambda x: dense(x, learned))
    ]
    torch.testing.assert_close(*grads)


@pytest.mark.ranks(1, 2, 3, 4)
@pytest.mark.parametrize("sequence_parallel", [False, True])
@pytest.mark.parametrize(
    "shape", [{}, dict(norm="rms", gated=True, num_kv_heads=2, rope_theta=1e4)], ids=["gpt", "llama"]
)
def test_block(mesh, sequence_parallel, shape):
    dtype = DTYPES[mesh.size() % 3]
    ours, dense = block_pair(mesh, 32, dtype=dtype, chunks=3, sequence_parallel=sequence_parallel, **shape)
    assert_as_dense(ours, dense, randn(2, 12, 32, dtype=dtype))


def test_a_block_from_the_meta_device_gets_the_constructors_weights(mesh):
    torch.manual_seed(0)
    expected = tp.full_state_dict(tp.ParallelBlock(12, 3, gated=True, mesh=mesh, device=DEVICE))
    ours = tp.ParallelBlock(12, 3, gated=True, mesh=mesh, device="meta").to_empty(device=DEVICE)
    torch.manual_seed(0)
    ours.reset_parameters()
    assert_equal(tp.full_state_dict(ours), expected)


@pytest.mark.ranks(4)
def test_a_large_residual_is_not_rounded_at_every_rank(mesh):
    ours, dense = block_pair(mesh, 32, dtype=torch.bfloat16, chunks=2)
    x = 30 * randn(2, 24, 32, dtype=torch.bfloat16)
    verdict = rounding.judge(ours(x), reference.split_over(dense, 4)(x), dense.double()(x.double()))
    assert verdict.ours < 1.1 * verdict.pytorch


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("sequence_parallel", [False, True])
@pytest.mark.parametrize("reduce_dtype", [None, torch.float32])
def test_block_under_autocast_keeps_an_fp32_residual(mesh, sequence_parallel, reduce_dtype):
    ours, dense = block_pair(mesh, 32, chunks=2, sequence_parallel=sequence_parallel)
    ours.reduce_dtype = reduce_dtype
    assert assert_as_dense(ours, dense, randn(2, 12, 32), autocast=torch.bfloat16)["output"].dtype == torch.float32


@pytest.mark.fallback
@pytest.mark.parametrize("part", ["norm2", "attn", "attn.k_proj", "attn.o_proj", "mlp", "mlp.fc2"])
@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_a_hook_on_any_part_is_called(mesh, part, sequence_parallel):
    ours, dense = block_pair(mesh, num_kv_heads=1, sequence_parallel=sequence_parallel)
    calls = []
    ours.get_submodule(part).register_forward_hook(lambda *_: calls.append(part))
    assert_as_dense(ours, dense, randn(2, 6, 16))
    assert calls == [part]


def test_two_all_reduces_each_way_and_what_they_hide_behind(mesh):
    ours, _ = block_pair(mesh, chunks=2)
    x = randn(2, 6, 16).requires_grad_()
    with tp.explain() as forward:
        y = ours(x)
    with tp.explain() as backward:
        y.sum().backward()

    def steps(trace):
        return " ".join(getattr(e, "kind", None) or e.problem.layout for e in trace.events if e not in trace.schedules)

    assert steps(forward) == "NT" + " NT all_reduce" * 2 + " NT NT all_reduce" * 2
    assert steps(backward) == "NN NN all_reduce TN TN NN TN NN all_reduce TN TN TN"
    for trace in (forward, backward):
        assert sum(collective.nbytes for collective in trace.collectives) == 2 * x.nbytes


@pytest.mark.fallback
@pytest.mark.ranks(2, 4)
def test_sequence_parallelism_saves_a_share_for_backward(mesh):
    whole, _ = block_pair(None, 32, inner=128)
    ours, _ = block_pair(mesh, 32, inner=128, sequence_parallel=True, chunks=2)
    x = randn(2, 16, 32).requires_grad_()
    mine = tp.split_sequence(x, mesh)
    assert saved_bytes(ours, lambda: ours(mine)) <= 1.02 * saved_bytes(whole, lambda: whole(x)) / mesh.size()


@pytest.mark.fallback
def test_sequence_parallel_training_with_accumulation(mesh):
    ours, dense = block_pair(mesh, sequence_parallel=True, chunks=2)
    batches = randn(3, 2, 2, 6, 16)
    for module, call in [(ours, on_whole_sequence(ours)), (dense, dense)]:
        optimizer = torch.optim.SGD(module.parameters(), lr=0.1)
        for step in batches:
            optimizer.zero_grad()
            for x in step:
                F.mse_loss(call(x), x.flip(0)).backward()
            optimizer.step()
    torch.testing.assert_close(tp.full_state_dict(ours), dense.state_dict())
    for parameter in ours.parameters():
        if parameter.placements[0].is_replicate():
            assert_same_on_all_ranks(parameter.to_local(), mesh)


@pytest.mark.fallback
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_checkpointing_replays_dropout_on_ranks_seeded_apart(mesh, reentrant, sequence_parallel):
    ours = tp.ParallelBlock(16, 4, dropout=0.5, mesh=mesh, chunks=2, sequence_parallel=sequence_parallel)
    x, dy = randn(2, 2, 6, 16)
    found = []
    for call in (ours, lambda x: checkpoint(ours, x, use_reentrant=reentrant)):
        torch.manual_seed(mesh.get_local_rank())
        found.append(runner.results(ours, x, dy, on_whole_sequence(ours, call=call)))
    assert_equal(*found)
    assert_same_on_all_ranks(found[0]["output"], mesh)
    assert not torch.allclose(found[0]["output"], on_whole_sequence(ours.eval())(x))


@pytest.mark.parametrize(
    ("message", "arguments"),
    [
        ("num_heads=6.*num_kv_heads=4", dict(num_heads=6, num_kv_heads=4)),
        ("hidden_size=24.*num_heads=5", dict(num_heads=5)),
        ("num_heads.* 0", dict(num_heads=0)),
        ("even head_dim.* 3", dict(num_heads=8, rope_theta=1e4)),
        ("dropout.* 1.5", dict(num_heads=4, dropout=1.5)),
        ("'batch'", dict(num_heads=4, norm="batch")),
    ],
)
def test_impossible_shapes_are_refused_by_name(message, arguments):
    with pytest.raises(ValueError, match=message):
        tp.ParallelBlock(24, **arguments)


def test_bad_inputs_and_masks_are_refused_by_name():
    attention = tp.ParallelAttention(8, 2, device=DEVICE)
    for message, arguments in [
        (r"\[batch, sequence, hidden\].*\[4, 8\]", [randn(4, 8)]),
        (r"\[3, 3\] could be", [randn(3, 3, 8), randn(3, 3)]),
        (r"\[2, 5\] does not fit", [randn(2, 3, 8), randn(2, 5)]),
        (r"\[2, 3, 3\] does not fit", [randn(2, 3, 8), randn(2, 3, 3)]),
    ]:
        with pytest.raises(ValueError, match=message):
            attention(*arguments)
