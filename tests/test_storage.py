"""Checkpoints: PyTorch's distributed ones, Hugging Face's, and loading by slices."""

import copy
import json
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

import tp_triton as tp
from tests.helpers import assert_equal, assert_same_on_all_ranks
from tests.ranks import DEVICE
from tests.tiny_models import (
    CONFIGS,
    adam,
    assert_close,
    assert_step_as_dense,
    batch,
    build,
    first_ranks,
    grid,
    pair,
    train,
    wait,
)
from tp_triton.models import load

safetensors = pytest.importorskip("safetensors.torch")
pytestmark = pytest.mark.twin


def on_meta(mesh, family, task=None, **changes):
    with torch.device("meta"):
        return tp.parallelize(build(family, task, **changes), mesh)


def save_dense(model, folder, mesh, **options):
    if mesh.get_local_rank() == 0:
        model.save_pretrained(folder, **options)
    wait(mesh)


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
            stripe = model.get_submodule(layer)(torch.ones(32, device=DEVICE))
            assert_equal(stripe, 33 * by_head[part.get_local_rank()].flatten())
        wait(mesh)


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

    def half_written(tensors, name, **_):
        Path(name).write_bytes(b"cut")
        raise OSError("no space left")

    patch = (
        ("transformers.modeling_utils.safe_save_file", half_written)
        if fault == "write"
        else ("os.replace", mock.Mock(side_effect=OSError("no space left")))
    )
    wait(mesh)
    with mock.patch(*patch), pytest.raises(OSError, match="no space left"):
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


def test_a_save_killed_at_any_rename_loads_whole_or_not_at_all(overwriting, tmp_path):
    (folder, newer, logits), killed, rename = overwriting, [], os.replace
    before = contents(folder)

    def watched(source, target):
        rename(source, target)
        killed.append(shutil.copytree(folder, tmp_path / str(len(killed))))

    with mock.patch("os.replace", watched):
        tp.save_pretrained(newer, folder)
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


def test_loading_brings_the_generation_config(mesh, tmp_path):
    dense = build("gpt2").eval()
    dense.generation_config.update(max_new_tokens=3, no_repeat_ngram_size=1)
    save_dense(dense, tmp_path, mesh)
    model, inputs = tp.load_pretrained(on_meta(mesh, "gpt2"), tmp_path).eval(), batch(labels=False)
    with torch.inference_mode():
        assert_equal(model.double().float().generate(**inputs), dense.generate(**inputs))
    assert model.lm_head.weight is model.transformer.wte.weight


def test_a_new_head_is_initialised_alike_on_all_ranks(mesh, tmp_path):
    base = build("llama", "")
    save_dense(base, tmp_path, mesh)
    torch.manual_seed(mesh.get_local_rank())
    with pytest.warns(UserWarning, match="score.weight"):
        model = tp.load_pretrained(on_meta(mesh, "llama", "SequenceClassification"), tmp_path)
    assert_equal(tp.full_state_dict(model.model), dict(base.state_dict()))
    assert_same_on_all_ranks(model.score.weight.to_local(), mesh)
    assert 0.01 < model.score.weight.to_local().std() < 0.04


def test_a_model_of_ones_own_loads_in_its_own_dtype(mesh, tmp_path):
    def make():
        return nn.Sequential(nn.Linear(4, 6), nn.GELU(), nn.Linear(6, 4), nn.BatchNorm1d(4))

    state, file = make().state_dict(), tmp_path / f"{mesh.get_local_rank()}.safetensors"
    safetensors.save_file(state, file)
    for device in ("meta", DEVICE):
        model = tp.load_pretrained(tp.parallelize(make().to(device, torch.bfloat16), mesh, {"": "mlp"}), file)
        expected = {name: (t.bfloat16() if t.is_floating_point() else t).to(DEVICE) for name, t in state.items()}
        assert_equal(tp.full_state_dict(model), expected)


@pytest.mark.ranks(4)
def test_loading_under_fsdp2(mesh, tmp_path):
    whole, dense = grid("dp", "tp"), build("llama")
    save_dense(dense, tmp_path, mesh)
    model = tp.load_pretrained(fully_shard(on_meta(whole["tp"], "llama"), mesh=whole["dp"]), tmp_path)
    for each in (model, dense):
        train(each, adam(each), range(2))
    assert_close(tp.full_state_dict(model), dict(dense.state_dict()))


def test_a_bad_checkpoint_is_named_and_the_model_untouched(mesh, tmp_path):
    state, folder = build("qwen2").state_dict(), tmp_path / str(mesh.get_local_rank())
    model, file, key = on_meta(mesh, "qwen2"), folder / "model.safetensors", "model.layers.1.mlp.up_proj.weight"

    def refused(error, cause):
        with pytest.raises(error, match=cause):
            tp.load_pretrained(model, folder)
        assert all(parameter.is_meta for parameter in model.parameters())

    refused(FileNotFoundError, "no file or folder")
    folder.mkdir()
    refused(FileNotFoundError, "neither")
    (folder / "model.safetensors.index.json").write_text("{")
    refused(ValueError, "not an index")
    for changed, cause in [
        ({name: value for name, value in state.items() if name != key}, f"lacks 1 .*{key}"),
        (state | {key: torch.zeros(3, 3)}, r"\[3, 3\]"),
        (state | {key: state[key].to(torch.int8)}, "quantized"),
    ]:
        safetensors.save_file(changed, file)
        refused(ValueError, cause)
    file.write_bytes(file.read_bytes()[:-9])
    refused(ValueError, "not a whole")


def test_a_tie_that_the_checkpoint_contradicts_is_refused(tmp_path):
    dense, file = build("llama", tie_word_embeddings=False), tmp_path / "model.safetensors"
    safetensors.save_file(state := dense.state_dict(), file)
    with pytest.raises(ValueError, match=r"embed_tokens\.weight and lm_head\.weight differ"):
        tp.load_pretrained(on_meta(None, "llama"), file)
    state["lm_head.weight"].copy_(state["model.embed_tokens.weight"])
    safetensors.save_file(state, file)
    assert_equal(tp.load_pretrained(on_meta(None, "llama"), file).lm_head.weight.to(DEVICE), dense.lm_head.weight)


def _resident(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


@pytest.mark.ranks(4)
def test_loading_peaks_near_a_ranks_share_plus_one_weight(mesh, tmp_path):
    sizes = dict(hidden_size=1024, intermediate_size=2048, num_key_value_heads=4, num_hidden_layers=6)
    model = on_meta(mesh, "qwen2", **sizes)
    if mesh.get_local_rank() == 0:
        with torch.device("meta"):
            shapes = build("qwen2", **sizes).state_dict()
        safetensors.save_file({name: torch.ones(t.shape) for name, t in shapes.items()}, tmp_path / "model.safetensors")
    wait(mesh)
    peak, before, shard_like = [], _resident("VmRSS"), load.shard_like

    def watched(*arguments):
        """At each weight's worst moment: its pages are still mapped, and its shard has been made."""
        shard = shard_like(*arguments)
        peak.append(_resident("VmRSS") - before)
        return shard

    with mock.patch.object(load, "shard_like", watched):
        report = tp.sharding_report(tp.load_pretrained(model, tmp_path))
    largest = max(entry.dense_nbytes for entry in report.entries)
    if DEVICE == "cpu":  # on a GPU the host's growth is the driver's
        assert max(peak) < 1.1 * report.nbytes + 2 * largest < 0.4 * report.dense_nbytes
    assert all(parameter.to_local().eq(1).all() for parameter in model.parameters())
