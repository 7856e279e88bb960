"""`save_pretrained`: what transformers reads back, and what an interruption leaves."""

import copy
import json
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

import tp_triton as tp
from tests.support.helpers import assert_equal
from tests.support.models import (
    CONFIGS,
    adapted,
    assert_close,
    assert_step_as_dense,
    batch,
    build,
    grid,
    on_meta,
    pair,
    save_dense,
    wait,
)
from tests.support.ranks import DEVICE

pytestmark = pytest.mark.fallback


@pytest.mark.parametrize("family", CONFIGS)
def test_plain_transformers_loads_what_we_save_and_we_load_what_it_saves(mesh, family, tmp_path):
    ours, dense = pair(mesh, family)
    tp.save_pretrained(ours, tmp_path / "ours")
    loaded, problems = type(dense).from_pretrained(tmp_path / "ours", output_loading_info=True)
    assert not any(problems.values())
    assert_equal(loaded.to(DEVICE).state_dict(), dense.state_dict())

    save_dense(dense, tmp_path / "theirs", mesh, max_shard_size="20kB")
    model = tp.load_pretrained(on_meta(mesh, family), tmp_path / "theirs")
    assert_equal(tp.full_state_dict(model), dict(dense.state_dict()))
    assert_step_as_dense(model, dense, batch(family))
    assert json.loads((tmp_path / "ours/config.json").read_text()) == json.loads(
        (tmp_path / "theirs/config.json").read_text()
    )


@pytest.mark.ranks(4)
def test_the_second_group_of_a_mesh_saves_by_itself(mesh, tmp_path):
    whole = grid("dp", "tp")
    ours, dense = pair(whole["tp"], "gpt2")
    if whole["dp"].get_local_rank() == 1:
        tp.save_pretrained(ours, tmp_path)
        assert_equal(type(dense).from_pretrained(tmp_path).to(DEVICE).state_dict(), dense.state_dict())


@pytest.mark.parametrize("fault", ["write", "rename"])
def test_an_interrupted_save_leaves_the_previous_one_whole(mesh, fault, tmp_path):
    (newer, _), older = pair(mesh, "gpt2"), build("gpt2")
    save_dense(older, tmp_path, mesh, max_shard_size="20kB")
    (tmp_path / "notes.txt").write_text("mine")
    wait(mesh)
    files = set(os.listdir(tmp_path))

    patch = "tp_triton.models.io.shards.Writer.add" if fault == "write" else "os.replace"
    wait(mesh)
    with mock.patch(patch, side_effect=OSError("no space left")), pytest.raises(OSError, match="no space left"):
        tp.save_pretrained(newer, tmp_path)
    assert set(os.listdir(tmp_path)) == files
    assert_equal(type(older).from_pretrained(tmp_path).to(DEVICE).state_dict(), older.state_dict())
    wait(mesh)
    tp.save_pretrained(newer, tmp_path)
    assert set(os.listdir(tmp_path)) == {"config.json", "generation_config.json", "model.safetensors", "notes.txt"}
    assert_equal(dict(type(older).from_pretrained(tmp_path).to(DEVICE).state_dict()), tp.full_state_dict(newer))


def contents(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(params=["one file", "shards", "pickle", "adapter", "empty"])
def overwriting(request, tmp_path):
    """A folder, a model to save over it, and a loader. The configs differ in what no weight's shape would show."""
    folder, base = tmp_path / "folder", build("gpt2")
    older, newer, read = base, build("gpt2", activation_function="relu"), type(base).from_pretrained
    if request.param == "adapter":
        peft = pytest.importorskip("peft")
        configs = [peft.LoraConfig(lora_alpha=alpha, init_lora_weights=False, fan_in_fan_out=True) for alpha in (8, 64)]
        older, newer = (peft.get_peft_model(copy.deepcopy(base), config) for config in configs)

        def read(path):
            return peft.PeftModel.from_pretrained(copy.deepcopy(base), path)

    folder.mkdir()
    if request.param != "empty":
        older.save_pretrained(folder, max_shard_size="20kB" if request.param == "shards" else "1GB")
    if request.param == "pickle":
        (folder / "model.safetensors").unlink()
        torch.save(older.state_dict(), folder / "pytorch_model.bin")
    return folder, tp.parallelize(newer, None), lambda path: read(path).to(DEVICE)(**batch()).logits


@pytest.mark.parametrize("size", ["5GB", "40kB"])
def test_a_save_killed_at_any_rename_loads_whole_or_not_at_all(overwriting, size, tmp_path):
    (folder, newer, logits), killed, rename = overwriting, [], os.replace
    before = contents(folder)

    def watched(source, target):
        rename(source, target)
        killed.append(shutil.copytree(folder, tmp_path / str(len(killed))))

    with mock.patch("os.replace", watched):
        tp.save_pretrained(newer, folder, max_shard_size=size)
    assert_close(logits(killed.pop()), newer(**batch()).logits)
    assert len(killed) > 2
    for left in killed:
        with pytest.raises((OSError, ValueError), match=r"not a valid JSON|Expecting value"):
            logits(left)
        note = next(path for path in left.glob("*config.json") if path.name != "generation_config.json").read_text()
        names, previous = re.search(r"files: (.*)\n.* not in (\S+)", note).groups()
        found = contents(left) | contents(left / previous)
        assert {name: found[name] for name in before} == before
        assert set(names.split(", ")) - {"none"} == before.keys() - {"pytorch_model.bin"}


def test_ctrl_c_at_any_rename_puts_the_folder_back(overwriting):
    (folder, newer, _), rename = overwriting, os.replace
    before, count = contents(folder), 0

    def interrupted(source, target):
        rename(source, target)
        if replace.call_count == count:
            raise KeyboardInterrupt

    while contents(folder) == before:
        count += 1
        with mock.patch("os.replace", side_effect=interrupted) as replace, pytest.raises(KeyboardInterrupt):
            tp.save_pretrained(newer, folder)
    finished = contents(folder)
    with mock.patch("os.replace", side_effect=rename) as replace:
        tp.save_pretrained(newer, folder)
    assert count > 3 and contents(folder) == finished
    assert replace.call_count == 1  # under an unchanged config, the folder loads at every moment


def test_replicas_may_save_into_one_folder_at_once(tmp_path):
    models = [tp.parallelize(build("gpt2", layer_norm_epsilon=eps), None) for eps in (0.1, 0.2, 0.3, 0.4)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(tp.save_pretrained, models * 2, [tmp_path] * 8))
    assert set(contents(tmp_path)) == {"config.json", "generation_config.json", "model.safetensors"}
    loaded = type(build("gpt2")).from_pretrained(tmp_path).to(DEVICE)
    (saved,) = [model for model in models if model.config.layer_norm_epsilon == loaded.config.layer_norm_epsilon]
    assert_equal(dict(loaded.state_dict()), tp.full_state_dict(saved))


def test_what_is_not_a_whole_model_is_not_saved(mesh, tmp_path):
    stage = pair(mesh, "gpt2")[0]
    del stage.transformer.h[1]
    for model, error, cause in [
        (stage, ValueError, "pipeline"),
        (on_meta(mesh, "gpt2"), ValueError, "meta"),
        (tp.ParallelMLP(4, mesh=mesh), TypeError, "full_state_dict"),
    ]:
        with pytest.raises(error, match=cause):
            tp.save_pretrained(model, tmp_path)
    assert not os.listdir(tmp_path)


def test_a_model_saves_whole_without_its_adapters_or_without_layers_that_its_config_lacks(mesh, tmp_path):
    dense = adapted(build("gpt2"), modules_to_save=["ln_f"])
    ours = tp.parallelize(copy.deepcopy(dense), mesh)
    tp.save_pretrained(ours.get_base_model(), tmp_path / "inner")
    assert len(load_file(tmp_path / "inner/model.safetensors")) == len([*dense.parameters()])
    ours, dense = ours.unload(), dense.unload()
    for layers in (2, 1):
        for model in (ours, dense):
            model.transformer.h, model.config.n_layer = model.transformer.h[:layers], layers
        tp.save_pretrained(ours, folder := tmp_path / str(layers))
        assert_equal(type(dense).from_pretrained(folder).to(DEVICE).state_dict(), dense.state_dict())


@pytest.mark.parametrize("size", ["5GB", "20kB"])
def test_a_tied_model_saves_after_its_weights_were_assigned(mesh, size, tmp_path):
    (model, _), dense = pair(mesh, "llama"), build("llama")
    model.load_state_dict(dense.state_dict(), assign=True)
    tp.save_pretrained(model, tmp_path, max_shard_size=size)
    loaded = type(dense).from_pretrained(tmp_path).to(DEVICE)
    assert_equal(loaded.state_dict(), dense.state_dict())
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
