"""Lone layers raise when their ranks' inputs, shapes or hooks differ, at any call and outside debug mode."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import tp_triton as tp
from tests.support.helpers import DEVICE, block_pair, fresh_mesh, mlp_pair, randn
from tp_triton.comm import agreement, health, samples
from tp_triton.comm.groups import link_named
from tp_triton.comm.lockstep import FIRST_CALLS, LAYER
from tp_triton.comm.samples import Sample
from tp_triton.ops.inputs import compare_anew

pytestmark = pytest.mark.fallback
REMEDY = r".*rank 0: .*rank 1: .*one batch together"


def calls(mesh):
    """By name: a function of a number, whose inputs differ if the number does."""
    x, ids = randn(1, 4, 16), torch.arange(4, device=DEVICE)
    mlp, block = mlp_pair(mesh)[0], block_pair(mesh, rope_theta=1e4)[0]
    column, embedding = tp.ColumnParallelLinear(16, 9, mesh=mesh), tp.VocabParallelEmbedding(9, 16, mesh=mesh)
    row = tp.RowParallelLinear(16, 16, mesh=mesh)
    compare_anew(mlp.group)
    return {
        "mlp": lambda n: mlp(x + n),
        "column": lambda n: column(x + n),
        "rows in another order": lambda n: block(x.roll(n, 1)),
        "mask": lambda n: block(x, (ids >= n)[None]),
        "additive mask": lambda n: block(x, torch.where(ids >= n, 0, -torch.inf)[None]),
        "positions": lambda n: block.attn(x, position_ids=ids + n),
        "ids": lambda n: embedding(ids + n),
        "split_sequence": lambda n: tp.split_sequence(x + n, mesh),
        "target": lambda n: tp.linear_cross_entropy(x[0], column, ids + n),
        "target of logits": lambda n: tp.vocab_parallel_cross_entropy(column(x[0]), ids + n, mesh),
        "mlp's gradient": lambda n: mlp(x).backward(x + n),
        "row's gradient": lambda n: row(x[..., :8]).backward(x + n),
        "block's gradient": lambda n: block(x).backward(x + n),
    }


def test_inputs_that_differ_raise_at_the_first_call(mesh):
    for call in calls(mesh).values():
        with pytest.raises(ValueError, match=f"disagree on the checksum of{REMEDY}"):
            call(mesh.get_local_rank())


def test_a_later_drift_is_caught_within_50_steps(mesh):
    for name, call in calls(mesh).items():
        for _ in range(LAYER.period + 1 if name == "mlp" else FIRST_CALLS):  # the first is the worst place to begin
            call(0)
        with pytest.raises(ValueError, match=f"a few calls ago{REMEDY}"):
            for _ in range(50):
                call(mesh.get_local_rank())


def test_a_stack_of_layers_meets_once_a_period_and_once_for_a_new_shape(mesh):
    stack, x = nn.Sequential(*[mlp_pair(mesh)[0] for _ in range(6)]), randn(4, 16)
    for _ in range(FIRST_CALLS + 2):
        stack(x).sum().backward()
    with mock.patch.object(agreement, "exchange", wraps=agreement.exchange) as exchange:
        for _ in range(LAYER.period):
            stack(x).sum().backward()
        assert exchange.call_count == 1
        for tokens in (3, 4, 3, 3):
            stack(x[:tokens])
        assert exchange.call_count == 4


def test_a_shape_that_changes_on_one_rank_raises_on_all_before_anything_is_summed(mesh):
    with fresh_mesh(mesh) as fresh:
        mlp, x = mlp_pair(fresh)[0], randn(4, 16)
        for _ in range(FIRST_CALLS):
            mlp(x)
        with pytest.raises(ValueError, match=r"shape of the tokens.*rank 0: \(2,\); rank 1: \(3,\)"):
            mlp(x[: 2 + mesh.get_local_rank()])
        for _ in range(FIRST_CALLS):
            mlp(x)
        with pytest.raises(RuntimeError, match=r"rank 1 came to an MLP, with a new shape, but rank 0 did not"):
            mlp(x[mesh.get_local_rank() :])


def test_a_rank_whose_host_is_blocked_still_answers(mesh):
    """As on a GPU, where the rank has queued its collective and waits for the result."""
    own = health.Health(mesh.get_group())
    own.answer_in_background()
    if mesh.get_local_rank() == 0:
        own.step()
    else:
        own.meet()
        with pytest.raises(RuntimeError, match="rank 1 came to a meeting, but rank 0 did not"):
            agreement.wait_until(lambda: False, 60, lambda: own.wait("a meeting", ""))
    torch.distributed.barrier(mesh.get_group())
    own.close()


def test_ranks_that_meet_after_different_collectives_part_ways(mesh):
    with fresh_mesh(mesh) as fresh:
        link = link_named(mlp_pair(fresh)[0].group)
        for _ in range(link.rank):
            link.health.step()  # as a collective that is only queued
        for _ in range(2):
            with pytest.raises(RuntimeError, match="came to a meeting after"):
                link.exchange("a meeting", None)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_hook_on_one_rank_is_named_on_all(mesh, compiled):
    torch.compiler.reset()
    mlp, x = mlp_pair(mesh)[0], randn(4, 16)
    compare_anew(mlp.group)
    if mesh.get_local_rank() == 0:
        mlp.fc1.register_forward_hook(lambda *_: None)
    with pytest.raises(Exception, match="rank 0: mlp, not fused because fc1 has a hook; rank 1: an MLP"):
        (torch.compile(mlp, backend="aot_eager", fullgraph=True) if compiled else mlp)(x)


def test_a_hook_that_one_rank_removes_raises(mesh):
    with fresh_mesh(mesh) as fresh:
        (mlp, dense), x = mlp_pair(fresh), randn(4, 16)
        handle = mlp.fc1.register_forward_hook(lambda *_: None)
        for _ in range(FIRST_CALLS):
            torch.testing.assert_close(mlp(x), dense(x))
        if mesh.get_local_rank() == 0:
            handle.remove()
        with pytest.raises(RuntimeError, match="rank 0 came to mlp, fused, but rank 1 did not"):
            mlp(x)


def test_whole_logits_are_not_taken_for_a_shard(mesh):
    logits, target, group = randn(5, 8), torch.arange(5, device=DEVICE), mlp_pair(mesh)[0].group
    compare_anew(group)
    for wholes in ([logits], [logits] * 50):  # at the first call, and after it
        with pytest.raises(ValueError, match=r"all 2 ranks passed the same logits.*gather_output=False"):
            for whole in wholes:
                tp.vocab_parallel_cross_entropy(whole, target, mesh)
        for whole in (torch.zeros_like(logits), logits[:, :1].expand(5, 8), logits):
            loss = tp.vocab_parallel_cross_entropy(whole.chunk(2, 1)[mesh.get_local_rank()], target, mesh)
            torch.testing.assert_close(loss, F.cross_entropy(whole, target))


def test_a_selective_checkpoint_does_not_see_the_samples(mesh):
    (mlp, dense), x = mlp_pair(mesh), randn(4, 16).requires_grad_()
    policy = lambda _, op, *__, **___: CheckpointPolicy(0 if "copy" in str(op) else 2)  # noqa: E731
    for _ in range(FIRST_CALLS):
        contexts = lambda: create_selective_checkpoint_contexts(policy)  # noqa: E731
        y = checkpoint(lambda x: mlp(x).double().square().sqrt().sum(), x, use_reentrant=False, context_fn=contexts)
        (expected,) = torch.autograd.grad(dense(x).abs().sum(), x)
        torch.testing.assert_close(torch.autograd.grad(y, x)[0], expected)


@pytest.mark.parametrize("shape", [(4, 16), (2048, 64), (3, 700, 4096)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rounding_is_no_drift_but_dropout_and_another_order_are(shape, dtype):
    exact = torch.randn(shape, dtype=torch.float64)
    x = exact.to(dtype)
    rounded = (exact * (1 + torch.finfo(dtype).eps * torch.randn(shape))).to(dtype)
    assert not torch.equal(x, rounded)
    for turn in range(3):
        digest = Sample(x, turn).digest()
        assert digest.matches(Sample(rounded, turn).digest())
        assert digest.matches(Sample(x.mT.contiguous().mT, turn).digest())
        for other in (F.dropout(x, 0.1), x.roll(1, -2), x.flip(0)):
            assert not digest.matches(Sample(other, turn).digest())


def test_one_token_in_a_long_batch_is_seen():
    ids = torch.randint(1000, (8, 8192))
    other = ids.clone()
    other[5, 4321] += 1
    assert not Sample(ids, 1).digest().matches(Sample(other, 1).digest())


def test_on_cuda_a_sample_is_copied_without_waiting_and_read_after_its_event():
    copy, event = torch.ones(3), mock.Mock()
    tensor = SimpleNamespace(is_cuda=True, device="cuda:1", to=mock.Mock(return_value=copy))
    with mock.patch("torch.cuda.current_stream") as stream:
        stream.return_value.record_event.return_value = event
        assert samples._to_host(tensor) == (copy, event)
    assert tensor.to.call_args.kwargs["non_blocking"] and stream.call_args.args == ("cuda:1",)
    with mock.patch.object(samples, "_to_host", return_value=(copy, event)):
        sample = Sample(torch.zeros(3), 0)
    event.synchronize.side_effect = lambda: copy.fill_(2)
    assert sample.digest() == Sample(torch.full((3,), 2.0), 0).digest()
