"""`save_pretrained` of a model that is larger than one file."""

import copy
import cProfile
import json
import os
import weakref
from unittest import mock

import pytest
from torch.distributed.fsdp import fully_shard

import tp_triton as tp
from tests.support.helpers import assert_equal
from tests.support.models import PLANS, as_loaded, build, build_for_plan, grid, pair, save_dense, wait
from tests.support.ranks import DEVICE
from tp_triton.models.io import dense_state, shards

safetensors = pytest.importorskip("safetensors.torch")
pytestmark = pytest.mark.fallback


def stored(folder):
    return {name: t for file in folder.glob("*.safetensors") for name, t in safetensors.load_file(file).items()}


def reloaded(model, folder):
    return dict(type(model).from_pretrained(folder).to(DEVICE).state_dict())


@pytest.mark.parametrize("family", ["gpt2", "bert", "vit", *PLANS])
def test_several_files_hold_what_transformers_would_write(mesh, family, tmp_path):
    dense = build_for_plan(family).to(DEVICE) if family in PLANS else build(family)
    ours = tp.parallelize(copy.deepcopy(dense), mesh, PLANS.get(family))
    tp.save_pretrained(ours, tmp_path / "ours", max_shard_size=20_000)
    save_dense(dense, tmp_path / "theirs", mesh, max_shard_size=20_000)
    assert_equal(stored(tmp_path / "ours"), stored(tmp_path / "theirs"))
    assert_equal(reloaded(dense, tmp_path / "ours"), dict(dense.state_dict()))
    mine, theirs = (
        json.loads((tmp_path / f"{x}/model.safetensors.index.json").read_text()) for x in ("ours", "theirs")
    )
    assert mine["metadata"] == theirs["metadata"] and len(set(mine["weight_map"].values())) > 2
    assert (tmp_path / "ours/config.json").read_text() == (tmp_path / "theirs/config.json").read_text()


def test_no_rank_holds_more_than_one_batch_of_a_file(mesh, tmp_path):
    (ours, dense), alive, held, to_dense = (
        pair(mesh, "qwen2", num_hidden_layers=6),
        weakref.WeakSet(),
        [],
        dense_state.to_dense,
    )

    def watched(*arguments):
        whole = to_dense(*arguments).to("cpu", copy=True)
        alive.add(whole.untyped_storage())
        held.append(sum(storage.nbytes() for storage in alive))
        return whole

    with mock.patch.object(dense_state, "to_dense", watched), mock.patch.object(shards, "BYTES_A_BATCH", 25_000):
        ours.save_pretrained(tmp_path)
    assert [path.name for path in tmp_path.glob("*.safetensors")] == ["model.safetensors"]
    assert 16_000 < max(held) <= 25_000 < tp.sharding_report(ours).dense_nbytes / 7
    assert_equal(reloaded(dense, tmp_path), dict(dense.state_dict()))


def test_the_work_of_saving_is_linear_in_the_layers(tmp_path):
    """Counted in Python's calls, which a busy machine does not change."""
    calls = []
    for layers in (2, 2, 12):  # The first is for the imports.
        model = tp.parallelize(as_loaded("mixtral", num_hidden_layers=layers), None)
        with cProfile.Profile() as profile:
            tp.save_pretrained(model, tmp_path / str(len(calls)), max_shard_size="30kB")
        calls.append(sum(entry.callcount for entry in profile.getstats()))
    assert calls[2] < 6 * calls[1]


def test_a_name_that_depends_on_a_tensor_in_another_file(tmp_path):
    rules = pytest.importorskip("transformers.core_model_loading")
    ours, dense = pair(None, "gpt2")
    for model in (ours, dense):
        model._weight_conversions = [rules.GroupWeightRename([r"\.ln_0", r"\.ln_1"], [".ln_1", ".ln_2"])]
    tp.save_pretrained(ours, tmp_path / "ours", max_shard_size=200)
    dense.save_pretrained(tmp_path / "theirs")
    assert_equal(stored(tmp_path / "ours"), stored(tmp_path / "theirs"))
    assert not any("ln_2" in name for name in stored(tmp_path / "ours"))


def test_each_layout_takes_the_place_of_the_one_before(tmp_path):
    for size in ("5GB", "20kB", "40kB", "40kB", "5GB"):
        ours, dense = pair(None, "gpt2")
        tp.save_pretrained(ours, tmp_path / "reused", max_shard_size=size)
        tp.save_pretrained(ours, tmp_path / size, max_shard_size=size)
        assert set(os.listdir(tmp_path / "reused")) == set(os.listdir(tmp_path / size))
        assert_equal(reloaded(dense, tmp_path / "reused"), dict(dense.state_dict()))


@pytest.mark.ranks(4)
def test_a_disk_that_fills_at_the_second_file_fails_every_rank_under_fsdp2(mesh, tmp_path):
    whole, older, write = grid("dp", "tp"), build("llama"), shards.Writer.begin
    ours, dense = pair(whole["tp"], "llama")
    fully_shard(ours, mesh=whole["dp"])
    save_dense(older, tmp_path, mesh)
    files = set(os.listdir(tmp_path))
    wait(mesh)

    def filling(writer, file, batches):
        if "00002-of" in file:
            raise OSError("no space left")
        write(writer, file, batches)

    with mock.patch.object(shards.Writer, "begin", filling), pytest.raises(OSError, match="no space left"):
        tp.save_pretrained(ours, tmp_path, max_shard_size="20kB")
    wait(mesh)
    assert set(os.listdir(tmp_path)) == files
    assert_equal(reloaded(older, tmp_path), dict(older.state_dict()))
    wait(mesh)
    tp.save_pretrained(ours, tmp_path, max_shard_size="20kB")
    assert_equal(reloaded(dense, tmp_path), dict(dense.state_dict()))


@pytest.mark.parametrize("size", ["5GB", "20kB"])
def test_saving_leaves_the_config_as_it_was(mesh, size, tmp_path):
    model = pair(mesh, "llama")[0].bfloat16()
    before = copy.deepcopy(vars(model.config))
    tp.save_pretrained(model, tmp_path, max_shard_size=size)
    assert vars(model.config) == before
    assert json.loads((tmp_path / "config.json").read_text())["dtype"] == "bfloat16"


@pytest.mark.parametrize(("size", "cause"), [(0, "max_shard_size"), (2.5, "max_shard_size"), ("5 cups", "[Uu]nit")])
def test_a_bad_size_is_refused(size, cause, tmp_path):
    with pytest.raises(ValueError, match=cause):
        tp.save_pretrained(pair(None, "gpt2")[0], tmp_path, max_shard_size=size)
    assert not os.listdir(tmp_path)
