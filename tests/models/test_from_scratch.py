"""`init_weights()` on a model that was sharded on the meta device."""

import pytest
import torch
from torch.distributed.fsdp import fully_shard

import tp_triton as tp
from tests.support.helpers import assert_equal, assert_same_on_all_ranks
from tests.support.models import CONFIGS, assert_step_as_dense, batch, build, grid, on_meta, pair
from tests.support.ranks import DEVICE
from tp_triton.sharding import local

pytestmark = pytest.mark.fallback


def initialised(model, seed):
    model.to_empty(device=DEVICE)
    for parameter in model.parameters():
        local(parameter.detach()).fill_(torch.nan)
    torch.manual_seed(seed)
    model.init_weights()
    return model


def dense_start(family):
    with torch.device("meta"):
        dense = build(family)
    return initialised(dense, 0)


@pytest.mark.ranks(1, 4)
@pytest.mark.parametrize("family", CONFIGS)
def test_it_starts_as_the_dense_model_does_from_the_first_ranks_seed(mesh, family):
    ours, dense = initialised(on_meta(mesh, family), mesh.get_local_rank()), dense_start(family)
    assert_equal(tp.full_state_dict(ours), dict(dense.state_dict()))
    assert_equal(dict(ours.named_buffers()), {n: b for n, b in dense.named_buffers() if "embed_scale" not in n})
    assert_step_as_dense(ours, dense, batch(family))


@pytest.mark.ranks(4)
def test_under_fsdp2_with_ranks_seeded_apart(mesh):
    whole = grid("dp", "tp")
    ours = on_meta(whole["tp"], "llama")
    for module in (*ours.model.layers, ours):
        fully_shard(module, mesh=whole["dp"])
    state = tp.full_state_dict(initialised(ours, mesh.get_rank()))
    assert_equal(state, dict(dense_start("llama").state_dict()))
    table = state["model.embed_tokens.weight"]
    assert not table[0].any() and len(table.unique(dim=0)) == len(table)
    assert ours.lm_head.weight is ours.model.embed_tokens.weight


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_model_that_has_its_values_keeps_them_unless_told(mesh, family):
    ours, dense = pair(mesh, family, tie_word_embeddings=False)
    for change in (lambda model: model.init_weights(), lambda model: model.apply(model._init_weights)):
        for model in (ours, dense):
            torch.manual_seed(1)
            change(model)
        assert_equal(tp.full_state_dict(ours), dict(dense.state_dict()))


def test_gpt2s_layers_reset_their_parameters(mesh):
    mlp = on_meta(mesh, "gpt2").to_empty(device=DEVICE).transformer.h[0].mlp
    mlp.c_proj.reset_parameters()
    assert 0 < tp.full_state_dict(mlp)["c_proj.weight"].abs().max() <= 38**-0.5
    assert_same_on_all_ranks(local(mlp.c_proj.bias), mesh)
