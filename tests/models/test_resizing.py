"""`resize_token_embeddings` on a sharded model, against the dense one with the same seed."""

import copy

import pytest
import torch

import tp_triton as tp
from tests.support.helpers import assert_equal
from tests.support.models import VOCAB, as_loaded, assert_close, assert_step_as_dense, build, grid, pair
from tests.support.ranks import DEVICE

pytestmark = pytest.mark.fallback


def resized(model, *args, seed=3, **kwargs):
    """Returns the generator's state too, from which an adapter may be drawn next."""
    torch.manual_seed(seed)
    assert model.resize_token_embeddings(*args, **kwargs) is model.get_input_embeddings()
    return torch.get_rng_state()


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("qwen2", dict(fused_loss=True)),
        ("bert", {}),
        ("bart", {}),
        ("gpt2", dict(plan={"transformer.h.*.mlp.c_fc": "head"})),
    ],
    ids=["tied", "untied", "with a tied bias", "with a buffer for each token", "replicated"],
)
def test_growing_and_shrinking_give_the_dense_model(mesh, family, options, tmp_path):
    dense = as_loaded(family, "Seq2SeqLM") if family == "bart" else build(family).cpu().eval()
    ours = tp.parallelize(copy.deepcopy(dense), mesh, **options)
    for size, keywords in [(140, {}), (41, {}), (50, dict(mean_resizing=False, pad_to_multiple_of=16)), (None, {})]:
        assert_equal(resized(ours, size, **keywords), resized(dense.cpu(), size, **keywords))
        assert_close(tp.full_state_dict(ours), dict(dense.to(DEVICE).state_dict()))
        assert ours.config.to_dict() == dense.config.to_dict()
    assert [name for name, _ in ours.named_parameters()] == [name for name, _ in dense.named_parameters()]
    ids = torch.arange(50, 64, device=DEVICE).view(2, 7)
    assert_step_as_dense(ours, dense, dict(input_ids=ids, labels=ids))
    assert_close(ours.train()(ids, labels=ids).loss.isfinite(), torch.tensor(True, device=DEVICE))
    ours.save_pretrained(tmp_path)
    assert_close(type(dense).from_pretrained(tmp_path).to(DEVICE).state_dict(), dense.state_dict())


@pytest.mark.ranks(3)
def test_new_rows_have_the_old_ones_covariance_and_are_the_first_ranks(mesh):
    """They lie so near the mean that only their distance from it shows the covariance."""
    ours, dense = (model.double() for model in pair(mesh, "qwen2"))
    resized(ours, 400, seed=3 + mesh.get_local_rank())
    resized(dense.cpu(), 400)
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        mine, theirs = tp.full_state_dict(ours)[name].cpu(), dense.state_dict()[name]
        assert_equal(mine[:VOCAB], theirs[:VOCAB])
        spreads = [(rows[VOCAB:] - rows[VOCAB:].mean(0)) for rows in (mine, theirs)]
        torch.testing.assert_close(*spreads, rtol=0, atol=spreads[1].std() / 20)


@pytest.mark.ranks(4)
def test_other_sizes_on_other_ranks_and_fsdp2_are_refused(mesh):
    from torch.distributed.fsdp import fully_shard

    whole = grid("dp", "tp")
    model = pair(whole["tp"], "gpt2")[0]
    with pytest.raises(ValueError, match=r"ranks disagree.*\[140\].*\[141\]"):
        model.resize_token_embeddings(140 + whole["tp"].get_local_rank())
    with pytest.raises(ValueError, match="before fully_shard"):
        fully_shard(model, mesh=whole["dp"]).resize_token_embeddings(140)


@pytest.mark.long
def test_a_head_with_a_column_for_each_token_is_refused(mesh):
    model = tp.parallelize(as_loaded("mobilebert", "MaskedLM"), mesh, {"*.embeddings.embedding_transformation": "head"})
    with pytest.raises(ValueError, match="resize the dense model"):
        model.resize_token_embeddings(140)
    assert len(model.get_input_embeddings().weight) == VOCAB
