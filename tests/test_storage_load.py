"""`load_pretrained`: each rank reads its own slices, and a bad checkpoint is named."""

import re
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

import tp_triton as tp
from tests.helpers import assert_equal, assert_same_on_all_ranks
from tests.ranks import DEVICE
from tests.tiny_models import (
    adam,
    assert_close,
    batch,
    build,
    grid,
    on_meta,
    save_dense,
    train,
    wait,
)
from tp_triton.models.io import load

safetensors = pytest.importorskip("safetensors.torch")
pytestmark = pytest.mark.fallback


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
