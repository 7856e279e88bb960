"""`load_pretrained`: each rank reads its own slices, and a bad checkpoint is named."""

import copy
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

import tp_triton as tp
from tests.support.helpers import assert_equal, assert_same_on_all_ranks
from tests.support.models import (
    adam,
    adapted,
    assert_close,
    batch,
    build,
    grid,
    on_meta,
    pair,
    save_dense,
    train,
    wait,
)
from tests.support.ranks import DEVICE
from tp_triton.models.io import fill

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
    model = on_meta(mesh, "llama", "SequenceClassification").to_empty(device=DEVICE)
    model.score.weight.detach().to_local().fill_(7)
    assert tp.load_pretrained(model, tmp_path, output_loading_info=True)[1]["missing_keys"] == {"score.weight"}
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
    safetensors.save_file(state | {"4.weight": torch.ones(2)}, file)
    with pytest.warns(UserWarning, match=r"no place.*4\.weight"):
        tp.load_pretrained(model, file)
    safetensors.save_file({name: value for name, value in state.items() if name != "2.bias"}, file)
    with pytest.raises(ValueError, match=r"lacks 1 .*2\.bias"):
        tp.load_pretrained(model, file)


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

    refused(FileNotFoundError, "no folder")
    folder.mkdir()
    refused(FileNotFoundError, "neither")
    (folder / "model.safetensors.index.json").write_text("{")
    refused(ValueError, "index.json is not a valid JSON")
    (folder / "model.safetensors.index.json").write_text("{}")
    refused(ValueError, "not an index")
    safetensors.save_file(state | {key: torch.zeros(3, 3)}, file)
    refused(RuntimeError, "ignore_mismatched_sizes")
    safetensors.save_file(state | {key: state[key].to(torch.int8)}, file)
    refused(ValueError, "quantized")
    file.write_bytes(file.read_bytes()[:-9])
    refused(ValueError, "not a complete")
    safetensors.save_file(state, file)
    (folder / "tokenizer_config.json").write_text("{}")  # which is no config of the model's
    assert_equal(tp.full_state_dict(tp.load_pretrained(model, folder)), dict(state))


def test_a_tie_that_the_checkpoint_contradicts_is_undone_unless_an_optimizer_would_miss_it(mesh, tmp_path):
    state, file = build("llama", tie_word_embeddings=False).state_dict(), tmp_path / f"{mesh.get_rank()}.safetensors"
    safetensors.save_file(state, file)
    for model in (on_meta(mesh, "llama"), pair(mesh, "llama")[0]):
        assert_equal(tp.full_state_dict(tp.load_pretrained(model, file)), dict(state))
    optimizer = adam(model := pair(mesh, "llama")[0])
    with pytest.raises(ValueError, match=r"tied in the model.*before making its optimizer"):
        tp.load_pretrained(model, file)
    state["lm_head.weight"].copy_(state["model.embed_tokens.weight"])
    safetensors.save_file(state, file)
    assert_equal(tp.full_state_dict(tp.load_pretrained(model, file)), dict(state))
    assert model.lm_head.weight is model.model.embed_tokens.weight is optimizer.param_groups[0]["params"][0]


def test_a_parameter_that_nothing_initialises_is_never_stray_memory(mesh, tmp_path):
    save_dense(build("llama"), tmp_path, mesh)
    model = build("llama")
    model.model.norm.temperature = nn.Parameter(torch.full((3,), 0.5, device=DEVICE))
    blank = tp.parallelize(copy.deepcopy(model).to("meta"), mesh)
    loaded = tp.full_state_dict(tp.load_pretrained(tp.parallelize(model, mesh), tmp_path))
    assert loaded["model.norm.temperature"].tolist() == [0.5] * 3
    with pytest.raises(ValueError, match=r"lacks 1 .*temperature"):
        tp.load_pretrained(blank, tmp_path)


@pytest.mark.parametrize("start", [True, "gaussian"])
def test_a_new_adapter_starts_as_in_peft_after_to_empty(mesh, start, tmp_path):
    save_dense(dense := build("qwen2"), tmp_path, mesh)
    with torch.device("meta"):
        model = adapted(build("qwen2"), init_lora_weights=start, modules_to_save=["norm"])
    torch.manual_seed(mesh.get_rank())
    state = tp.full_state_dict(tp.load_pretrained(tp.parallelize(model, mesh).to_empty(device=DEVICE), tmp_path))
    assert_close(model(**batch()).logits, dense(**batch()).logits)
    drawn = torch.cat([value.flatten() for name, value in state.items() if "lora_A" in name])
    assert_same_on_all_ranks(drawn, mesh)
    assert abs(drawn.std() / (1 / 3 if start == "gaussian" else (3 * 32) ** -0.5) - 1) < 0.1


def test_a_trained_adapter_survives_loading_its_base(mesh, tmp_path):
    peft = pytest.importorskip("peft")
    save_dense(base := build("qwen2"), tmp_path / "base", mesh)
    dense = adapted(base, modules_to_save=["norm"])
    dense.base_model.model.model.norm.modules_to_save.default.weight.detach().mul_(2)
    save_dense(dense, tmp_path / "adapter", mesh)
    model = tp.parallelize(peft.PeftModel.from_pretrained(build("qwen2"), tmp_path / "adapter"), mesh)
    assert_equal(tp.full_state_dict(tp.load_pretrained(model, tmp_path / "base")), dict(dense.state_dict()))


def test_what_would_change_a_built_model_is_refused(tmp_path):
    build("llama").save_pretrained(tmp_path)
    for keywords in (dict(dtype=torch.float16), dict(attention_dropout=0.5)):
        with pytest.raises(TypeError, match=f"{next(iter(keywords))}.*already built"):
            tp.load_pretrained(on_meta(None, "llama"), tmp_path, **keywords)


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
    peak, before, shard_like = [], _resident("VmRSS"), fill.shard_like

    def watched(*arguments):
        """At each weight's worst moment: its pages are still mapped, and its shard has been made."""
        shard = shard_like(*arguments)
        peak.append(_resident("VmRSS") - before)
        return shard

    with mock.patch.object(fill, "shard_like", watched):
        report = tp.sharding_report(tp.load_pretrained(model, tmp_path))
    largest = max(entry.dense_nbytes for entry in report.entries)
    if DEVICE == "cpu":  # on a GPU the host's growth is the driver's
        assert max(peak) < 1.1 * report.nbytes + 2 * largest < 0.4 * report.dense_nbytes
    assert all(parameter.to_local().eq(1).all() for parameter in model.parameters())
