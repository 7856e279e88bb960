"""Whatever transformers and peft make of a folder, we make the same model of it, and say the same."""

import json
import logging
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from torch.distributed.tensor import Shard, distribute_tensor

import tp_triton as tp
from tests.support.helpers import assert_equal
from tests.support.models import adapted, as_loaded, assert_close, batch, build, on_meta, save_dense, transformers, wait
from tests.support.ranks import DEVICE
from tp_triton.models.io import dense as loader
from tp_triton.models.io import fill
from tp_triton.models.io.deferred import is_stored

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.fallback


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")


def biases_that_the_config_lacks(folder):
    build("llama", attention_bias=True).save_pretrained(folder)
    edit_config(folder, attention_bias=False)


def too_few_layers(folder):
    build("llama").save_pretrained(folder)
    edit_config(folder, num_hidden_layers=1)


def too_many_layers(folder):
    build("gpt2").save_pretrained(folder)
    edit_config(folder, n_layer=3)


def weights_that_the_config_names(folder):
    build("llama").save_pretrained(folder)
    os.rename(folder / "model.safetensors", folder / "other.safetensors")
    build("llama").save_pretrained(folder)
    edit_config(folder, transformers_weights="other.safetensors")


def a_variant_in_a_subfolder(folder):
    build("gpt2").half().save_pretrained(folder / "inner", variant="fp16", max_shard_size="20kB")
    edit_config(folder / "inner", dtype="float32")


def another_vocabulary(folder):
    build("qwen2").save_pretrained(folder)
    edit_config(folder, vocab_size=140)


def other_names(folder):
    build("gpt_neox").save_pretrained(folder)
    edit_weights(folder, lambda state: {name.replace("layers", "blocks"): value for name, value in state.items()})


def only_the_head_of_a_tied_pair(folder):
    build("llama").save_pretrained(folder)
    edit_weights(folder, lambda state: {n.replace("model.embed_tokens", "lm_head"): v for n, v in state.items()})


def generation_settings_in_the_config(folder):
    build("llama").save_pretrained(folder)
    (folder / "generation_config.json").unlink()
    edit_config(folder, no_repeat_ngram_size=1, max_length=11)


def a_class_of_another_type(folder):
    """As the first Ministral's folder: Mistral's class would apply the sliding window in every layer."""
    build("mistral").save_pretrained(folder)
    edit_config(folder, layer_types=["full_attention", "sliding_attention"], head_dim=8)


def a_t5_with_its_own_head(folder):
    as_loaded("t5", "Seq2SeqLM").save_pretrained(folder)
    edit_weights(folder, lambda state: state | {"lm_head.weight": torch.randn_like(state["shared.weight"])})
    edit_config(folder, tie_word_embeddings=False)


def experts_in_another_dtype(folder):
    as_loaded("mixtral", num_local_experts=12).bfloat16().save_pretrained(folder)
    edit_config(folder, dtype="float32")


def a_model_with_its_adapter(folder):
    build("llama").save_pretrained(folder)
    adapted(build("llama")).save_pretrained(folder)


def an_adapter_that_names_its_base(folder):
    build("gpt2").save_pretrained(folder / "base")
    adapted(transformers.AutoModelForCausalLM.from_pretrained(folder / "base")).save_pretrained(folder)


FOLDERS = [
    biases_that_the_config_lacks,
    too_few_layers,
    too_many_layers,
    weights_that_the_config_names,
    a_variant_in_a_subfolder,
    another_vocabulary,
    other_names,
    only_the_head_of_a_tied_pair,
    generation_settings_in_the_config,
    a_class_of_another_type,
    a_t5_with_its_own_head,
    experts_in_another_dtype,
    a_model_with_its_adapter,
    an_adapter_that_names_its_base,
]
KEYWORDS = {
    a_variant_in_a_subfolder: dict(subfolder="inner", variant="fp16"),
    another_vocabulary: dict(ignore_mismatched_sizes=True),
    too_few_layers: dict(use_cache=False),  # which an auto class keeps from the generation config
    other_names: dict(key_mapping={"blocks": "layers"}),
}


@contextmanager
def reports():
    """The lines that transformers logs. Their order follows a set's."""
    lines, handler = set(), logging.Handler()
    handler.emit = lambda record: lines.update(record.getMessage().splitlines())
    with mock.patch.object(logging.getLogger("transformers.modeling_utils"), "handlers", [handler]):
        yield lines


def ties(model):
    names = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(id(parameter), []).append(name)
    return sorted(names.values())


def assert_same_model(ours, dense):
    assert_equal(tp.full_state_dict(ours), dict(dense.to(DEVICE).state_dict()))
    assert_equal(dict(ours.named_buffers()), dict(dense.named_buffers()))
    assert ties(ours) == ties(dense) and ours.generation_config == dense.generation_config
    assert_close(ours(**batch()).logits, dense(**batch()).logits)


@pytest.mark.parametrize("write", FOLDERS)
def test_a_folder_gives_transformers_model_and_report(mesh, write, tmp_path):
    folder, keywords = tmp_path / "source", KEYWORDS.get(write, {}) | dict(output_loading_info=True)
    if mesh.get_rank() == 0:
        write(folder)
    wait(mesh)
    auto = "AutoModelForSeq2SeqLM" if write is a_t5_with_its_own_head else "AutoModelForCausalLM"
    torch.manual_seed(0)
    with reports() as said:
        dense, report = getattr(transformers, auto).from_pretrained(folder, **keywords)
    torch.manual_seed(mesh.get_rank())
    with reports() as lines:
        ours, found = tp.from_pretrained(folder, mesh, **keywords)
    assert (found, lines) == (report, said) and isinstance(ours, type(dense)) and not ours.training
    assert [p.requires_grad for p in ours.parameters()] == [p.requires_grad for p in dense.parameters()]
    assert_same_model(ours, dense)

    tp.save_pretrained(ours, tmp_path / "ours", max_shard_size="40kB")
    save_dense(dense, tmp_path / "theirs", mesh)
    mine, theirs = (
        {name: value for file in (tmp_path / each).glob("*.safetensors") for name, value in load_file(file).items()}
        for each in ("ours", "theirs")
    )
    assert_equal(mine, theirs)

    with torch.device("meta"):
        built = type(dense)(dense.config)
        if hasattr(dense, "peft_config"):
            built.add_adapter(dense.peft_config["default"])
    tp.parallelize(built, mesh, dense_shapes=False)
    torch.manual_seed(mesh.get_rank())
    keywords.pop("use_cache", None)  # the config has it already, and a built model refuses it
    assert tp.load_pretrained(built, folder, **keywords)[1] == report
    assert_same_model(built.eval(), dense)


@pytest.mark.hub
def test_flan_t5_keeps_its_own_head(mesh):
    name, ids = (
        "google/flan-t5-small",
        torch.tensor([[13959, 1566, 12, 2968, 10, 571, 625, 33, 25, 58, 1]], device=DEVICE),
    )
    ours, dense = tp.from_pretrained(name, mesh), transformers.AutoModelForSeq2SeqLM.from_pretrained(name).to(DEVICE)
    assert ties(ours) == ties(dense) and ["lm_head.weight"] in ties(ours)
    assert_equal(tp.full_state_dict(ours), dict(dense.state_dict()))
    assert_equal(ours.generate(ids, max_new_tokens=6), dense.generate(ids, max_new_tokens=6))


@pytest.mark.ranks(3)
@pytest.mark.skipif(not hasattr(transformers.PreTrainedModel, loader._LOAD_PIECES), reason="transformers is too old")
def test_a_distributed_checkpoint_is_read_late_and_by_the_group_alone(mesh, tmp_path):
    save_dense(dense := build("llama").eval(), tmp_path, mesh)
    state = {
        name: distribute_tensor(value, mesh, [Shard(value.dim() - 1)]) for name, value in dense.state_dict().items()
    }
    writer = dcp.HuggingFaceStorageWriter(str(tmp_path), save_distributed=True)
    dcp.save(state, storage_writer=writer, process_group=mesh.get_group())
    if mesh.get_rank() == 0:
        (tmp_path / "model.safetensors").unlink()
    wait(mesh)
    assert all(map(is_stored, loader.read_model(tmp_path)[0].parameters()))
    assert_same_model(tp.from_pretrained(tmp_path, mesh), dense)
    assert_same_model(tp.load_pretrained(on_meta(mesh, "llama"), tmp_path).eval(), dense)
    if mesh.get_rank() == 0:
        sorted(tmp_path.glob("shard-*"))[1].unlink()
    wait(mesh)
    with pytest.raises(ValueError, match="one file of each rank"):
        tp.from_pretrained(tmp_path, mesh)


def test_an_adapters_task_chooses_the_class_and_its_keywords_find_it(mesh, tmp_path):
    save_dense(build("qwen2"), tmp_path / "base", mesh)
    dense = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "base").to(DEVICE)
    save_dense(dense := adapted(dense, task_type="SEQ_CLS").eval(), tmp_path / "run/best", mesh)
    keywords = dict(adapter=tmp_path / "run", adapter_kwargs=dict(subfolder="best"), adapter_name="reward")
    named = tp.from_pretrained(tmp_path / "base", mesh, **keywords)
    assert named.active_adapters == ["reward"]
    assert_close(named(**batch(labels=False)).logits, dense(**batch(labels=False)).logits)
    models = []  # As the source, it is transformers that adds the adapter, and 5.17 draws its head anew, with a report.
    auto = transformers.AutoModelForSequenceClassification
    for load in (partial(tp.from_pretrained, mesh=mesh), auto.from_pretrained):
        torch.manual_seed(0)
        models.append(load(tmp_path / "run/best").to(DEVICE))
    assert_close(*(model(**batch(labels=False)).logits for model in models))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_saved_in_another_encoding_is_named(encoding, tmp_path):
    build("llama").save_pretrained(tmp_path, max_shard_size="20kB")
    adapted(build("llama")).save_pretrained(tmp_path / "lora")
    for name in ("config.json", "model.safetensors.index.json", "lora/adapter_config.json", "generation_config.json"):
        text = (tmp_path / name).read_text()
        (tmp_path / name).write_text(text, encoding=encoding)
        cause, is_optional = f"{name}.* not a valid JSON", name == "generation_config.json"
        with pytest.warns(match=cause) if is_optional else pytest.raises((OSError, ValueError), match=cause):
            tp.from_pretrained(tmp_path, None, adapter=tmp_path / "lora")
        (tmp_path / name).write_text(text, newline="\r\n")


def test_a_folders_adapter_is_not_dropped_or_scaled_otherwise_by_a_built_model(mesh, tmp_path):
    if mesh.get_rank() == 0:
        a_model_with_its_adapter(tmp_path)
    wait(mesh)
    for model in (on_meta(mesh, "llama"), tp.parallelize(adapted(build("llama"), lora_alpha=1), mesh)):
        with pytest.raises(ValueError, match=r"holds an adapter.*from_pretrained"):
            tp.load_pretrained(model, tmp_path)


def test_keywords_reach_the_config_and_the_generation_config(mesh, tmp_path):
    save_dense(build("llama"), tmp_path, mesh)
    keywords = dict(attn_implementation="eager", rms_norm_eps=0.5, torch_dtype="float32")
    keywords["generation_config"] = transformers.GenerationConfig(max_new_tokens=2)
    with torch.device("meta"), torch.inference_mode():  # neither of which is for transformers' loader
        model, _ = loader.read_model(tmp_path, dtype="bfloat16")
    assert all(is_stored(parameter) for parameter in model.parameters())
    ours = tp.from_pretrained(tmp_path, mesh, **keywords)
    assert_same_model(ours, transformers.LlamaForCausalLM.from_pretrained(tmp_path, **keywords))
    assert ours.config._attn_implementation == "eager" and ours.generation_config.max_new_tokens == 2


@pytest.mark.filterwarnings("ignore:.*(PiSSA|OLoRA|save_embedding_layers|tie_word_embeddings)")
@pytest.mark.parametrize(
    "options",
    [
        dict(init_lora_weights="pissa"),
        dict(init_lora_weights="olora"),
        dict(modules_to_save=["norm"], target_modules=["q_proj"]),
        dict(target_modules=["q_proj", "lm_head"]),
    ],
    ids=str,
)
def test_an_adapter_gives_pefts_model(mesh, options, tmp_path):
    save_dense(base := build("qwen2"), tmp_path / "base", mesh)
    trained = adapted(base, **options)
    for parameter in trained.parameters():
        parameter.detach().add_(torch.randn_like(parameter) / 8)
    save_dense(trained, tmp_path / "adapter", mesh)
    dense = peft.PeftModel.from_pretrained(type(base).from_pretrained(tmp_path / "base"), tmp_path / "adapter")
    assert_same_model(tp.from_pretrained(tmp_path / "base", mesh, adapter=tmp_path / "adapter"), dense)


def test_large_weights_stay_in_their_files_until_they_are_sharded(tmp_path):
    experts_in_another_dtype(tmp_path / "base")
    model, _ = loader.read_model(tmp_path / "base")
    assert all(map(is_stored, model.parameters()))
    trained = adapted(as_loaded("mixtral"), target_modules=["q_proj"], modules_to_save=["lm_head"])
    trained.save_pretrained(tmp_path / "adapter")
    model, _ = loader.read_model(tmp_path / "base", adapter=tmp_path / "adapter")
    assert all(is_stored(value) == ("lora_" not in name) for name, value in model.named_parameters())


def test_an_adapter_for_other_layers_gets_pefts_warning(mesh, tmp_path):
    save_dense(build("llama"), tmp_path / "base", mesh)
    save_dense(adapted(build("llama", num_hidden_layers=1), target_modules=["q_proj"]), tmp_path / "adapter", mesh)
    with pytest.warns(UserWarning, match=r"missing adapter keys.*layers\.1"):
        tp.from_pretrained(tmp_path / "base", mesh, adapter=tmp_path / "adapter")


@pytest.mark.parametrize("way", ["alone", "asked for", "in the config", "in the index", "adapter", "beside a model"])
def test_no_pickle_is_opened(way, tmp_path):
    (model := build("llama")).save_pretrained(tmp_path)
    edit_config(tmp_path, dtype=None, transformers_weights="adapter_model.bin" if way == "in the config" else None)
    for name in ("pytorch_model.bin", "adapter_model.bin"):
        torch.save(model.state_dict(), tmp_path / name)
    keywords = dict(use_safetensors=False) if way == "asked for" else {}
    if way in ("alone", "in the index"):
        (tmp_path / "model.safetensors").unlink()
    if way == "in the index":
        index = dict(metadata={}, weight_map=dict.fromkeys(model.state_dict(), "pytorch_model.bin"))
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    if way in ("adapter", "beside a model"):
        adapted(model).save_pretrained(tmp_path / "lora" if way == "adapter" else tmp_path, safe_serialization=False)
        keywords = dict(adapter=tmp_path / "lora") if way == "adapter" else {}
    with mock.patch("torch.load") as load, pytest.raises(OSError, match="safetensors"):
        tp.from_pretrained(tmp_path, None, **keywords)
    assert not load.called


def test_a_checkpoints_code_runs_only_when_asked(tmp_path, monkeypatch):
    (dense := build("llama")).save_pretrained(folder := tmp_path / "own")
    (folder / "own.py").write_text(
        f"open({str(tmp_path / 'ran')!r}, 'w').close()\nfrom transformers import LlamaForCausalLM\n"
        "class Own(LlamaForCausalLM): pass\n"
    )
    edit_config(folder, architectures=["Own"], auto_map={"AutoModelForCausalLM": "own.Own"})
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr("sys.path", [*sys.path])
    monkeypatch.setattr(transformers.AutoModelForCausalLM, "register", mock.Mock())  # which would outlive the test
    with pytest.raises(ValueError, match="pass model_class"):
        tp.from_pretrained(folder, None)
    assert isinstance(tp.from_pretrained(folder, None, model_class=transformers.AutoModelForCausalLM), type(dense))
    assert not (tmp_path / "ran").exists()
    ours = tp.from_pretrained(folder, None, trust_remote_code=True)
    assert type(ours).__name__ == "Own"
    assert_equal(tp.full_state_dict(ours), dict(dense.cpu().state_dict()))


@pytest.mark.parametrize("call", ["from_pretrained", "load_pretrained"])
def test_a_failure_on_one_rank_raises_on_all_and_the_group_goes_on(mesh, call, tmp_path):
    def load(folder):
        if call == "from_pretrained":
            return tp.from_pretrained(folder, mesh)
        return tp.load_pretrained(on_meta(mesh, "llama"), folder)

    save_dense(dense := build("llama"), tmp_path / "shared", mesh)
    own = shutil.copytree(tmp_path / "shared", tmp_path / str(mesh.get_rank()))
    last = mesh.get_rank() == 1
    with pytest.raises(OSError, match="absent"):
        load(tmp_path / "absent" if last else own)
    broken = mock.Mock(side_effect=OSError("input/output error")) if last else fill.shard_like
    with mock.patch.object(fill, "shard_like", broken), pytest.raises(OSError, match="input/output"):
        load(own)
    # Accelerate's settings for FSDP, under which transformers reads the weights on the first rank only.
    settings = dict(ACCELERATE_USE_FSDP="true", FSDP_CPU_RAM_EFFICIENT_LOADING="true", LOCAL_RANK=str(mesh.get_rank()))
    with mock.patch.dict(os.environ, settings):
        assert_same_model(load(own).eval(), dense.eval())
    if last:
        edit_weights(own, lambda state: state | {"model.norm.weight": state["model.norm.weight"] + 1})
    with pytest.raises(ValueError, match="different values"):
        load(own)
    if last:
        edit_weights(own, lambda state: {name: value for name, value in state.items() if "up_proj" not in name})
    with pytest.raises(ValueError, match="different tensors"):
        load(own)


def test_another_thread_loads_dense_models_meanwhile(tmp_path):
    (dense := build("llama")).save_pretrained(tmp_path)
    with loader._deferring(), ThreadPoolExecutor(1) as pool:
        meanwhile = pool.submit(type(dense).from_pretrained, tmp_path).result()
    for model in (meanwhile, type(dense).from_pretrained(tmp_path)):
        assert {type(parameter) for parameter in model.parameters()} == {torch.nn.Parameter}
