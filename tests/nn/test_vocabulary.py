import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tp_triton as tp
from tests.support.helpers import DEVICE, assert_accurate, assert_equal, randn
from tp_triton.sharding import span

pytestmark = pytest.mark.fallback
on_the_host = pytest.mark.skipif(DEVICE == "cuda", reason="on CUDA a bad index is a device assertion, as in PyTorch")


def my_classes(logits, mesh):
    share = span(logits.shape[-1], mesh.size(), mesh.get_local_rank())
    return logits[..., share.start : share.stop]


@pytest.mark.ranks(1, 2, 3, 4)
@pytest.mark.parametrize("sequence_parallel", [False, True])
@pytest.mark.parametrize("size", [5, 131])
def test_a_tied_embedding_head_and_loss(mesh, sequence_parallel, size):
    dense = nn.Embedding(size, 8, padding_idx=3, device=DEVICE)
    embedding = tp.VocabParallelEmbedding.from_dense(dense, mesh, sequence_parallel=sequence_parallel)
    head = tp.ColumnParallelLinear(8, size, False, mesh=mesh, sequence_parallel=sequence_parallel)
    head.weight = embedding.weight
    ids, target = torch.randint(size, (2, 2, 12)).to(DEVICE)
    ids[0, 0], target[1, :5] = 3, -100
    with tp.explain() as trace:
        loss = tp.vocab_parallel_cross_entropy(head(embedding(ids) + 1), target, mesh)
    expected = F.cross_entropy(F.linear(dense(ids) + 1, dense.weight).flatten(0, 1), target.flatten())
    (loss + expected).backward()
    torch.testing.assert_close((loss, embedding.weight.grad.full_tensor()), (expected, dense.weight.grad))
    statistics = ("all_gather", mesh.size() * 24 * 3 * 4)  # three numbers a token from each rank, never the logits
    assert all(collective.nbytes <= 24 * 8 * 4 or collective[:2] == statistics for collective in trace.collectives)
    state = tp.full_state_dict(nn.Sequential(embedding, head))
    assert state["0.weight"] is state["1.weight"]


@pytest.mark.ranks(3)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_cross_entropy_with_large_and_masked_logits(mesh, reduction, dtype):
    logits, target = 50 * randn(40, 10, dtype=dtype), torch.randint(8, (40,)).to(DEVICE)
    logits[:, 8:] = -torch.inf  # all of the last rank's classes
    options = dict(ignore_index=2, reduction=reduction)

    def results(loss, logits):
        value = loss(logits := logits.detach().requires_grad_())
        return value, my_classes(torch.autograd.grad(value.sum(), logits)[0], mesh)

    ours = results(lambda x: tp.vocab_parallel_cross_entropy(my_classes(x, mesh), target, mesh, **options), logits)
    plain, exact = (
        results(lambda x: F.cross_entropy(x, target, **options), logits.to(d)) for d in (dtype, torch.float64)
    )
    for found in zip(ours, plain, exact):
        assert_accurate(*found)


def test_with_every_target_ignored_the_gradient_is_zero(mesh):
    logits = (randn(3, 4) + mesh.get_local_rank()).requires_grad_()
    loss = tp.vocab_parallel_cross_entropy(logits, torch.full((3,), -100, device=DEVICE), mesh)
    loss.backward()
    assert loss.isnan()
    assert_equal(logits.grad, torch.zeros_like(logits))


@on_the_host
@pytest.mark.parametrize("bad", [-1, 7])
def test_an_index_outside_the_vocabulary_is_refused_on_every_rank(mesh, bad):
    ids = torch.tensor([0, bad])
    with pytest.raises(IndexError, match=f"token id {bad} .* 7"):
        tp.VocabParallelEmbedding(7, 4, mesh=mesh)(ids)
    with pytest.raises(IndexError, match=f"target {bad} .* 7"):
        tp.vocab_parallel_cross_entropy(my_classes(randn(2, 7), mesh), ids, mesh)


def test_bad_arguments_are_named():
    ids = torch.zeros(3, dtype=torch.long, device=DEVICE)
    for error, message, call in [
        (ValueError, r"\[2, 4\].*\[3\]", lambda: tp.vocab_parallel_cross_entropy(randn(2, 4), ids, None)),
        (ValueError, "'max'", lambda: tp.vocab_parallel_cross_entropy(randn(3, 4), ids, None, reduction="max")),
        (TypeError, "float32", lambda: tp.VocabParallelEmbedding(4, 2, device=DEVICE)(ids.float())),
        (ValueError, "padding_idx=4", lambda: tp.VocabParallelEmbedding(4, 2, 4)),
        (ValueError, "max_norm", lambda: tp.VocabParallelEmbedding.from_dense(nn.Embedding(4, 2, max_norm=1))),
    ]:
        with pytest.raises(error, match=message):
            call()
