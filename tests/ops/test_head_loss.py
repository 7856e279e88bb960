"""`tp.linear_cross_entropy` against `F.cross_entropy` of the dense logits."""

import copy
import os
from itertools import product
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import tp_triton as tp
from tests.nn.test_vocabulary import on_the_host
from tests.ops.test_compile import compiled
from tests.support.helpers import DEVICE, DTYPES, assert_equal, assert_same_on_all_ranks, randn
from tp_triton.schedule.loss import plan_loss
from tp_triton.sharding import span
from tp_triton.verification import reference, rounding, runner

fallback = pytest.mark.fallback
BOTH = dict(label_smoothing=0.1, softcap=1.5)


def head_pair(mesh, words=37, bias=True, dtype=torch.float32, hidden=16, **settings):
    dense = nn.Linear(hidden, words, bias, DEVICE, dtype)
    return tp.ColumnParallelLinear.from_dense(dense, mesh, **settings), dense


def targets(*shape, words=37, ignored=-100):
    return torch.where(torch.rand(shape) < 0.2, ignored, torch.randint(words, shape)).to(DEVICE)


def our_loss(head, target, function=tp.linear_cross_entropy, **options):
    """As a function of the whole sequence."""
    return lambda x: function(tp.split_sequence(x, head.mesh) if head.sequence_parallel else x, head, target, **options)


def dense_loss(dense, target, ranks=1, after=lambda logits: logits, softcap=None, **options):
    def loss(x):
        logits = after(reference.by_columns(x, [dense], ranks)[0])
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        logits = logits if softcap is None else softcap * torch.tanh(logits / softcap)
        value = F.cross_entropy(logits.reshape(-1, logits.shape[-1]), target.flatten().long(), **options)
        return value.view(target.shape) if options.get("reduction") == "none" else value

    return loss


def assert_as_dense(head, dense, x, target, autocast=None, function=tp.linear_cross_entropy, after=None, **options):
    dy = randn(*target.shape) if options.get("reduction") == "none" else torch.tensor(64.0, device=DEVICE)
    cast, precise = torch.autocast(DEVICE, autocast, enabled=autocast is not None), copy.deepcopy(dense).double()
    theirs = options | ({"after": after} if after else {})
    ours = runner.results(head, x, dy, cast(our_loss(head, target, function, **options)))
    plain = runner.results(dense, x, dy, cast(dense_loss(dense, target, head.ranks, **theirs)))
    exact = runner.results(precise, x.double(), dy, dense_loss(precise, target, **theirs))
    assert {name: t.dtype for name, t in ours.items()} == {name: t.dtype for name, t in plain.items()}
    verdicts = rounding.judge_all(ours, plain, exact, autocast or x.dtype)
    assert all(verdict.passed for verdict in verdicts.values()), (options, verdicts)
    return ours


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("options", [{}, BOTH], ids=["plain", "smoothed-and-capped"])
def test_through_the_kernels(mesh, dtype, options):
    head, dense = head_pair(mesh, dtype=dtype, chunks=3, sequence_parallel=bool(options))
    found = assert_as_dense(head, dense, 3 * randn(2, 8, 16, dtype=dtype), targets(2, 8), **options)
    assert_same_on_all_ranks(found["output"], mesh)


@fallback
@pytest.mark.ranks(1, 3, 4)
@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_every_option(mesh, sequence_parallel):
    """Five words leave the last of four ranks none."""
    extras = [{}, {"label_smoothing": 1}, {"softcap": 2}, BOTH]
    for number, (reduction, extra) in enumerate(product(["mean", "sum", "none"], extras)):
        words, chunks = (5, 37, 37, 5, 37)[number % 5], (None, 2, 5)[number % 3]
        head, dense = head_pair(mesh, words, number % 2, chunks=chunks, sequence_parallel=sequence_parallel)
        target = targets(2, 12, words=words, ignored=3).int()
        assert_as_dense(head, dense, 3 * randn(2, 12, 16), target, reduction=reduction, ignore_index=3, **extra)


@pytest.mark.ranks(3)
def test_an_empty_shard_through_the_kernels(mesh):
    head, dense = head_pair(mesh, 2, dtype=torch.bfloat16, chunks=2)
    assert_as_dense(head, dense, randn(6, 16, dtype=torch.bfloat16), targets(6, words=2), **BOTH)


@fallback
@pytest.mark.parametrize("shape", [(), (7,), (2, 3, 4)])
def test_any_shape_and_strides_without_a_mesh(shape):
    head, dense = head_pair(None, chunks=2)
    assert_as_dense(head, dense, randn(*shape, 32)[..., ::2], torch.randint(37, (*shape, 2)).to(DEVICE)[..., 0])


@fallback
@pytest.mark.parametrize("sequence_parallel", [False, True])
@pytest.mark.parametrize("reduce_dtype", [None, torch.float32])
def test_autocast(mesh, sequence_parallel, reduce_dtype):
    head, dense = head_pair(mesh, chunks=3, sequence_parallel=sequence_parallel, reduce_dtype=reduce_dtype)
    with tp.explain() as trace:
        assert_as_dense(head, dense, randn(2, 6, 16), targets(2, 6), torch.bfloat16, reduction="none", **BOTH)
    sums = [sent.nbytes for sent in trace.collectives if "reduce" in sent.kind]
    assert sums == [4 * 16 * (reduce_dtype or torch.bfloat16).itemsize] * 3


@fallback
def test_many_chunks_round_the_gradients_once():
    head, dense = head_pair(None, dtype=torch.bfloat16, chunks=128)
    assert_as_dense(head, dense, randn(256, 16, dtype=torch.bfloat16) + 2, targets(256, words=2))


@fallback
@pytest.mark.parametrize("sequence_parallel", [False, True])
@pytest.mark.parametrize("tokens", [0, 6])
def test_with_no_target_that_counts(mesh, sequence_parallel, tokens):
    head, dense = head_pair(mesh, dtype=torch.bfloat16, chunks=2, sequence_parallel=sequence_parallel)
    x, target = randn(2, tokens, 16, dtype=torch.bfloat16), torch.full((2, tokens), -100, device=DEVICE)
    for reduction, extra in product(["mean", "sum", "none"], [{}, BOTH]):
        dy = torch.ones(target.shape if reduction == "none" else (), device=DEVICE)
        ours = runner.results(head, x, dy, our_loss(head, target, reduction=reduction, **extra))
        assert_equal(ours, runner.results(dense, x, dy, dense_loss(dense, target, reduction=reduction, **extra)))


@fallback
@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_a_tied_head(mesh, sequence_parallel):
    dense, ids, target = nn.Embedding(37, 8, device=DEVICE), torch.randint(37, (2, 6)).to(DEVICE), targets(2, 6)
    embedding = tp.VocabParallelEmbedding.from_dense(dense, mesh, sequence_parallel=sequence_parallel)
    head = tp.ColumnParallelLinear(8, 37, False, mesh=mesh, chunks=2, sequence_parallel=sequence_parallel)
    head.weight = embedding.weight
    loss = tp.linear_cross_entropy(embedding(ids), head, target)
    expected = F.cross_entropy(F.linear(dense(ids), dense.weight).flatten(0, 1), target.flatten())
    for _ in range(2):  # backward leaves what it was given as it was
        (loss + expected).backward(retain_graph=True)
    torch.testing.assert_close((loss, head.weight.grad.full_tensor()), (expected, dense.weight.grad))


@fallback
@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_what_is_frozen_costs_no_gemm(mesh, sequence_parallel):
    for wants_x, wants_weight in product([False, True], repeat=2):
        head, dense = head_pair(mesh, chunks=3, sequence_parallel=sequence_parallel)
        x, target, found = randn(2, 6, 16).requires_grad_(wants_x), targets(2, 6), []
        for layer, loss in ((dense, dense_loss(dense, target)), (head, our_loss(head, target))):
            layer.weight.requires_grad_(wants_weight)
            with tp.explain() as trace, FlopCounterMode(display=False) as counter:
                grads = torch.autograd.grad(loss(x), [t for t in (x, *layer.parameters()) if t.requires_grad])
            found.append([grad.full_tensor() if hasattr(grad, "full_tensor") else grad for grad in grads])
        torch.testing.assert_close(*found)
        gemms, width = 2 + wants_x + wants_weight, len(span(37, 2, mesh.get_local_rank()))
        assert (len(trace.gemms), counter.get_total_flops()) == (3 * gemms, gemms * 2 * 12 * 16 * width)


@fallback
def test_each_reduction_runs_beside_its_chunks_weight_gradient(mesh):
    head, _ = head_pair(mesh, gather_output=True)
    with tp.explain() as trace:
        tp.linear_cross_entropy(randn(300, 16).requires_grad_(), head, targets(300)).backward()
    assert [choice.sizes for choice in trace.schedules] == [(128, 128, 44)] * 2
    assert trace.collectives[0][:2] == ("all_gather", 2 * 300 * 3 * 4) and len(trace.collectives) == 4
    backward = trace.events[trace.events.index(trace.schedules[1]) + 1 :]
    steps = [event.kind if getattr(event, "overlapped", False) else event.problem.layout for event in backward]
    assert steps == ["NT", "NN", "all_reduce", "TN"] * 3


@pytest.mark.parametrize(
    ("tokens", "hidden", "slices", "chunks", "sizes"),
    [
        (4096, 64, 1, None, (256,) * 16),
        (16384, 4000, 1, None, (4096,) * 4),
        (512, 4096, 8, None, (128,) * 4),
        (100, 4096, 1, None, (100,)),
        (1000, 64, 1, 3, (384, 256, 360)),
        (2, 64, 2, 5, (1, 1)),
        (0, 64, 2, None, ()),
        (0, 64, 2, 3, ()),
    ],
)
def test_chunk_sizes(tokens, hidden, slices, chunks, sizes):
    assert plan_loss(tokens, hidden, slices, chunks)[0] == sizes


def peak_bytes(step):
    """By the allocator's own record."""
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        step()
    events = sorted((e.start_ns(), e.nbytes()) for e in profile.kineto_results.events() if e.name() == "[memory]")
    return torch.tensor([change for _, change in events]).cumsum(0).max().item()


@fallback
def test_a_training_step_never_holds_this_ranks_logits(mesh):
    head, _ = head_pair(mesh, 32001, False, hidden=64)
    x, target = randn(4096, 64).requires_grad_(), targets(4096, words=32001)
    share = peak_bytes(lambda: tp.linear_cross_entropy(x, head, target).backward()) / (4096 * 16000 * 4)
    assert 1 / 16 < share < 0.25


@fallback
@pytest.mark.parametrize("gather_output", [False, True])
def test_a_head_that_does_more_is_called(mesh, gather_output):
    settings = dict(gather_output=gather_output, sequence_parallel=True)
    (hooked, dense), x, target = head_pair(mesh, **settings), randn(2, 6, 16), targets(2, 6)
    hooked.register_forward_hook(lambda module, inputs, logits: 2 * logits)
    activated = tp.ColumnParallelLinear.from_dense(dense, mesh, activation="relu", **settings)
    for head, after, reason in [
        (hooked, lambda logits: 2 * logits, "a hook"),
        (activated, F.relu, "activation='relu'"),
    ]:
        with tp.explain() as trace:
            assert_as_dense(head, dense, x, target, after=after, **BOTH)
        assert trace.unfused == [("head and loss", f"the head has {reason}")]


@fallback
def test_compiled_for_any_token_count(mesh):
    head, dense = head_pair(mesh, sequence_parallel=True, gather_output=True)
    function = compiled(tp.linear_cross_entropy, dynamic=True)
    assert_as_dense(head, dense, randn(2, 6, 16), targets(2, 6), function=function, **BOTH)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_as_dense(head, dense, randn(3, 100, 16), targets(3, 100), function=function, **BOTH)


@fallback
def test_debug_mode_names_what_differs(mesh):
    (head, dense), x, target, odd = head_pair(mesh), randn(6, 16), torch.arange(6).to(DEVICE), mesh.get_local_rank()
    with mock.patch.dict(os.environ, {"TP_TRITON_DEBUG": "1"}):
        assert_as_dense(head, dense, x, target)
        for subject, call in [
            ("the input", lambda: tp.linear_cross_entropy(x + odd, head, target)),
            ("the target", lambda: tp.linear_cross_entropy(x, head, target + odd)),
            ("the options", lambda: tp.linear_cross_entropy(x, head, target, softcap=1 + odd)),
        ]:
            with pytest.raises(ValueError, match=f"disagree on .*{subject}"):
                call()


@on_the_host
def test_bad_arguments_are_named_before_any_collective(mesh):
    (head, dense), x, ids = head_pair(mesh, sequence_parallel=True), randn(3, 16), torch.arange(6)
    for error, message, changes in [
        (TypeError, "ColumnParallelLinear, not a Linear", dict(head=dense)),
        (TypeError, "the input must be a tensor", dict(hidden=None)),
        (ValueError, r"\[3, 15\].* 16 features", dict(hidden=x[:, 1:])),
        (TypeError, "bfloat16, but a parameter is torch.float32", dict(hidden=x.bfloat16())),
        (ValueError, r"shape \[6\], for the whole sequence, not \[3\]", dict(target=ids[:3])),
        (TypeError, "the target must be int64 or int32", dict(target=ids.float())),
        (IndexError, "target 37 .* 37", dict(target=ids + 32)),
        (IndexError, "target -1 .* 37", dict(target=ids - 1)),
        (ValueError, "reduction .*'max'", dict(reduction="max")),
        (TypeError, "ignore_index", dict(ignore_index=None)),
        *[(ValueError, "label_smoothing", dict(label_smoothing=bad)) for bad in (-0.1, 1.1, torch.nan, None)],
        *[(ValueError, "softcap", dict(softcap=bad)) for bad in (0, -1.0, torch.inf, torch.nan, True)],
    ]:
        with tp.explain() as trace, pytest.raises(error, match=message):
            tp.linear_cross_entropy(**dict(hidden=x, head=head, target=ids) | changes)
        assert not trace.collectives
