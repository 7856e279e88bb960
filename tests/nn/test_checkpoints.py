"""PyTorch's distributed checkpoints, across rank counts."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import tp_triton as tp
from tests.support.helpers import assert_equal
from tests.support.models import (
    adam,
    assert_close,
    build,
    first_ranks,
    pair,
    train,
    wait,
)
from tests.support.ranks import DEVICE

pytestmark = pytest.mark.fallback


def test_each_rank_gets_its_own_shard_back(mesh, tmp_path):
    saved, loaded = (tp.parallelize(nn.Sequential(nn.Linear(4, 4)), mesh, {"0": "column"}) for _ in range(2))
    saved[0].weight.detach().to_local().fill_(mesh.get_local_rank() + 1)
    dcp.save(saved.state_dict(), checkpoint_id=tmp_path, process_group=mesh.get_group())
    dcp.load(loaded.state_dict(), checkpoint_id=tmp_path, process_group=mesh.get_group())
    assert loaded[0].weight.to_local().unique().tolist() == [mesh.get_local_rank() + 1]


def test_state_dict_on_one_rank_alone_returns(mesh):
    ours, dense = pair(mesh, "gpt2")
    if mesh.get_local_rank() == 0:
        assert list(ours.state_dict()) == list(dense.state_dict())


@pytest.mark.ranks(4)
@pytest.mark.parametrize("family", ["gpt2", "qwen2"])
@pytest.mark.long
def test_two_steps_on_two_ranks_resume_on_one_three_and_four(mesh, family, tmp_path):
    """Qwen2's K and V are sharded on two ranks, and replicated on three and four."""
    dense, other = build(family), build(family)
    for count in (2, 1, 3, 4):
        if part := first_ranks(count):
            model = tp.parallelize(copy.deepcopy(dense if count == 2 else other), part)
            optimizer, where = adam(model), dict(checkpoint_id=tmp_path, process_group=part.get_group())
            train(model, optimizer, range(2 if count == 2 else 0))
            state = dict(zip("mo", get_state_dict(model, optimizer)))
            if count == 2:
                dcp.save(state, **where)
            else:
                dcp.load(state, **where)
                set_state_dict(model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])
                train(model, optimizer, [2])
                unbroken = copy.deepcopy(dense)
                train(unbroken, adam(unbroken), range(3))
                assert_close(tp.full_state_dict(model), dict(unbroken.state_dict()))
        wait(mesh)


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    ("family", "layer"), [("gpt2", "h.0.attn.c_attn"), ("gpt_neox", "layers.0.attention.query_key_value")]
)
def test_fused_qkv_keeps_its_rows_from_two_ranks_to_one_to_four(mesh, family, layer, tmp_path):
    dense, rows = build(family, ""), torch.arange(96.0, device=DEVICE)
    fused = dense.get_submodule(layer)
    with torch.no_grad():
        fused.weight.copy_(rows if family == "gpt2" else rows[:, None])
        fused.bias.copy_(rows)
    for stage, count in enumerate((2, 1, 4)):
        if part := first_ranks(count):
            model = tp.parallelize(build(family, "") if stage else copy.deepcopy(dense), part)
            if stage:
                dcp.load(model.state_dict(), checkpoint_id=tmp_path / str(stage - 1), process_group=part.get_group())
            dcp.save(model.state_dict(), checkpoint_id=tmp_path / str(stage), process_group=part.get_group())
            assert_equal(tp.full_state_dict(model), dict(dense.state_dict()))
            by_head = rows.view(3, count, -1).transpose(0, 1) if family == "gpt2" else rows.view(count, -1)
            found = model.get_submodule(layer)(torch.ones(32, device=DEVICE))
            assert_equal(found, 33 * by_head[part.get_local_rank()].flatten())
        wait(mesh)
