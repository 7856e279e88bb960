"""`parallelize(dense_shapes=True)`, and the tools that go by a parameter's shape."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict
from torch.distributed.fsdp import fully_shard

import tp_triton as tp
from tests.helpers import assert_equal
from tests.tiny_models import (
    CONFIGS,
    adam,
    adapted,
    assert_close,
    assert_step_as_dense,
    assert_unchanged_by_refusal,
    batch,
    build,
    grid,
    pair,
    save_dense,
    train,
    wait,
)

pytestmark = pytest.mark.fallback
FLAT = dict(dense_shapes=True)


def shapes(model):
    return {name: parameter.shape for name, parameter in model.named_parameters()}


@pytest.mark.ranks(1, 4)
@pytest.mark.parametrize("family", [family for family in CONFIGS if family not in ("gpt2", "llama")])
def test_a_family_has_the_dense_shapes_and_results(mesh, family):
    """On 4 ranks, most of them share KV heads."""
    ours, dense = pair(mesh, family, options=FLAT)
    assert shapes(ours) == shapes(dense)
    assert_step_as_dense(ours, dense, batch(family))


def test_with_lora_and_sequence_parallelism(mesh):
    dense = adapted(build("qwen3"))
    ours = tp.parallelize(copy.deepcopy(dense), mesh, sequence_parallel=True, **FLAT)
    assert shapes(ours) == shapes(dense)
    assert_step_as_dense(ours, dense, batch())


def test_a_cut_inside_a_head_is_refused_by_name(mesh):
    assert_unchanged_by_refusal(build("llama"), mesh, r"dense_shapes=True.*q_proj: its 9 heads.*2 ranks", **FLAT)
    assert_unchanged_by_refusal(build("gpt2"), mesh, r"dense_shapes=True.*c_attn: it holds all of Q", **FLAT)
    assert_unchanged_by_refusal(build("gpt2"), None, r"dense_shapes=True.*c_attn: it is a Conv1D", **FLAT)
    assert_unchanged_by_refusal(build("qwen2"), mesh, "dense_shapes must be True or False", dense_shapes=1)


def test_muon_and_decay_by_the_number_of_dimensions(mesh):
    """Muon orthogonalises in bfloat16, so the two updates are compared by their direction."""
    models, updates = pair(mesh, "qwen2", options=FLAT), []
    for model in models:
        start = copy.deepcopy(tp.full_state_dict(model))
        matrices = [p for p in model.model.layers.parameters() if p.ndim == 2]
        assert len(matrices) == 14 and sum(p.ndim < 2 for p in model.model.layers.parameters()) == 10
        train(model, torch.optim.Muon(matrices), range(1))
        updates.append({name: value - start[name] for name, value in tp.full_state_dict(model).items()})
    moved = [name for name, update in updates[1].items() if update.any()]
    assert len(moved) == 14
    for name in moved:
        assert (updates[0][name] - updates[1][name]).norm() < 0.1 * updates[1][name].norm(), name


def test_pytorchs_readers_of_dense_checkpoints(mesh, tmp_path):
    save_dense(dense := build("qwen2"), tmp_path, mesh)
    first, second = (tp.parallelize(build("qwen2"), mesh, **FLAT) for _ in range(2))
    set_model_state_dict(first, dense.state_dict(), options=StateDictOptions(full_state_dict=True))
    dcp.load(
        second.state_dict(), storage_reader=dcp.HuggingFaceStorageReader(str(tmp_path)), process_group=mesh.get_group()
    )
    for ours in (first, second):
        whole = get_model_state_dict(ours, options=StateDictOptions(full_state_dict=True))
        assert_equal(whole, dict(dense.state_dict()))


@pytest.mark.ranks(4)
def test_it_trains_under_fsdp2(mesh):
    whole = grid("dp", "tp")
    ours, dense = pair(whole["tp"], "qwen2", options=FLAT)
    for module in (*ours.model.layers, ours):
        fully_shard(module, mesh=whole["dp"])
    half = mesh.get_rank() // 2 * 2
    train(ours, adam(ours), range(2), rows=slice(half, half + 2))
    train(dense, adam(dense), range(2))
    assert_close(tp.full_state_dict(ours), dict(dense.state_dict()))


@pytest.mark.parametrize("inner", [38, 32], ids=["oblong", "square"])
def test_gpt2_loads_its_own_consolidated_checkpoint_without_them(mesh, inner, tmp_path):
    saved, dense = pair(mesh, "gpt2", n_inner=inner)
    dcp.save(saved.state_dict(), checkpoint_id=tmp_path, process_group=mesh.get_group())
    wait(mesh)
    dcp_to_torch_save(tmp_path, file := tmp_path / f"{mesh.get_rank()}.pt")
    for state in (torch.load(file), dense.state_dict()):
        ours = pair(mesh, "gpt2", n_inner=inner)[0]
        ours.load_state_dict(state)
        assert_equal(tp.full_state_dict(ours), dict(dense.state_dict()))
