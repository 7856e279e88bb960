"""`tp.from_pretrained`: a checkpoint, and perhaps a trained adapter, into a sharded model in one call."""

import gc
import json
import weakref
from contextlib import redirect_stderr
from io import StringIO
from unittest import mock

import pytest
import safetensors
import torch
from safetensors.torch import load_file

import tp_triton as tp
from tests.support.helpers import assert_equal
from tests.support.model_results import sharded
from tests.support.models import (
    CONFIGS,
    PLANS,
    adapted,
    as_loaded,
    assert_close,
    assert_step_as_dense,
    batch,
    build,
    build_for_plan,
    gradients,
    on_meta,
    save_dense,
    transformers,
    wait,
)
from tests.support.ranks import DEVICE

pytestmark = pytest.mark.fallback


def rewrite(mesh, path, **changes):
    wait(mesh)
    if mesh.get_local_rank() == 0:
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    wait(mesh)


@pytest.mark.parametrize("family", CONFIGS)
def test_a_family_loads_as_transformers_loads_it(mesh, family, tmp_path):
    save_dense(dense := build(family), tmp_path, mesh, max_shard_size=20_000)
    ours = tp.from_pretrained(tmp_path, mesh)
    assert isinstance(ours, type(dense)) and not ours.training and ours.name_or_path == str(tmp_path)
    assert_step_as_dense(ours, dense.eval(), batch(family))
    ours.init_weights()  # which leaves loaded weights alone
    assert_equal(tp.full_state_dict(ours), dict(dense.state_dict()))


def test_the_class_the_dtype_and_the_options(mesh, tmp_path):
    save_dense(dense := build("qwen2").bfloat16(), tmp_path, mesh)
    assert tp.from_pretrained(tmp_path, mesh).dtype == torch.bfloat16
    rewrite(mesh, tmp_path / "config.json", dtype=None)
    for asked, dtype in [(None, torch.bfloat16), ("auto", torch.bfloat16), ("float16", torch.float16)]:
        assert {p.dtype for p in tp.from_pretrained(str(tmp_path), mesh, dtype=asked).parameters()} == {dtype}
    kind = transformers.AutoModelForSequenceClassification
    ours, report = tp.from_pretrained(tmp_path, mesh, model_class=kind, output_loading_info=True)
    assert type(ours).__name__ == "Qwen2ForSequenceClassification" and report["missing_keys"] == {"score.weight"}
    ours = tp.from_pretrained(tmp_path, None, model_class=transformers.Qwen2Model)
    assert_equal(ours.to(DEVICE).norm.weight.detach(), dense.model.norm.weight.detach())
    options = dict(chunks=2, sequence_parallel=True, reduce_dtype=torch.float32, fused_loss=True, dense_shapes=True)
    ours = tp.from_pretrained(tmp_path, mesh, **options).train()
    with tp.explain() as trace:
        assert ours(**batch()).logits is None
    assert "reduce_scatter" in {event.kind for event in trace.collectives} and "chunks=2" in str(trace)
    assert [p.shape for p in ours.parameters()] == [p.shape for p in dense.parameters()]


@pytest.mark.parametrize("family", ["gemma2", "llava"])
def test_a_plan_for_a_model_with_computed_buffers(mesh, family, tmp_path):
    save_dense(dense := build_for_plan(family).to(DEVICE).eval(), tmp_path, mesh)
    ours = tp.from_pretrained(tmp_path, mesh, plan=PLANS[family])
    assert_equal(dict(ours.named_buffers()), dict(dense.named_buffers()))
    assert_step_as_dense(ours, dense, batch())


def test_only_the_first_rank_shows_progress_and_the_model_is_freed_at_once(mesh, tmp_path):
    save_dense(build("llama"), tmp_path, mesh)
    with redirect_stderr(StringIO()) as shown, mock.patch.object(transformers.logging, "_tqdm_active", True):
        model = tp.from_pretrained(tmp_path, mesh)
    assert ("Loading shards: 100%" in shown.getvalue()) == (mesh.get_rank() == 0)
    gc.collect()
    weight = weakref.ref(model.lm_head.weight)
    del model
    assert weight() is None


def test_a_files_list_of_tensors_is_not_parsed_for_each_tensor(tmp_path):
    opened = []
    for layers in (2, 20):
        build("llama", num_hidden_layers=layers).save_pretrained(tmp_path / str(layers))
        with mock.patch.object(safetensors, "safe_open", wraps=safetensors.safe_open) as safe_open:
            tp.from_pretrained(tmp_path / str(layers), None)
        opened.append(safe_open.call_count)
    assert opened == [2, 2]


@pytest.mark.parametrize(
    ("family", "task", "options"),
    [
        ("llama", None, dict(task_type="CAUSAL_LM", use_rslora=True, rank_pattern={"q_proj": 2})),
        ("gpt2", None, dict(bias="all")),
        ("qwen2", None, dict(modules_to_save=["norm"], target_modules=["v_proj", "lm_head"])),
        ("qwen2", "SequenceClassification", dict(task_type="SEQ_CLS")),
    ],
)
def test_a_trained_adapter_loads_and_trains_on(mesh, family, task, options, tmp_path):
    base, inputs = build(family), batch() | (dict(labels=torch.arange(2, device=DEVICE)) if task else {})
    save_dense(base, tmp_path / "base", mesh)
    dense = adapted((kind := type(build(family, task))).from_pretrained(tmp_path / "base").to(DEVICE), **options).eval()
    with torch.no_grad():
        for parameter in dense.parameters():
            parameter += torch.randn_like(parameter) / 8 * parameter.requires_grad
    save_dense(dense, tmp_path / "adapter", mesh)
    ours = tp.from_pretrained(tmp_path / "base", mesh, model_class=kind, adapter=tmp_path / "adapter")
    assert_step_as_dense(ours, dense, inputs)
    assert any("lora_" in name for name in gradients(ours))
    tp.save_pretrained(ours, tmp_path / "again")
    assert_equal(*[load_file(tmp_path / name / "adapter_model.safetensors") for name in ("again", "adapter")])


@pytest.mark.filterwarnings("ignore:for .* copying from a non-meta")
@pytest.mark.parametrize("options", [dict(low_cpu_mem_usage=True), dict(is_trainable=True)], ids=str)
def test_an_adapter_that_peft_loaded_onto_a_meta_model_is_never_reset(mesh, options, tmp_path):
    peft = pytest.importorskip("peft")
    save_dense(base := build("llama"), tmp_path / "base", mesh)
    dense = adapted(base, init_lora_weights=True, task_type="CAUSAL_LM")
    save_dense(dense, tmp_path / "adapter", mesh)
    with torch.device("meta"):
        base = build("llama")
    model = tp.parallelize(peft.PeftModel.from_pretrained(base, tmp_path / "adapter", **options), mesh)
    with pytest.raises(ValueError, match=r"trained adapter.*adapter="):
        tp.load_pretrained(model, tmp_path / "base")


def test_buffers_are_right_after_to_empty(mesh, tmp_path):
    save_dense(dense := build("qwen2"), tmp_path, mesh)
    ours = tp.load_pretrained(on_meta(mesh, "qwen2").to_empty(device=DEVICE), tmp_path)
    assert_close(ours.model.rotary_emb.inv_freq.tolist(), [1.0, 0.1, 0.01, 0.001])
    assert_step_as_dense(ours, dense, batch())


def test_buffers_that_an_outer_module_computes_are_right_after_to_empty(mesh, tmp_path):
    sizes = dict(mamba_d_ssm=16, mamba_n_heads=2, mamba_d_state=4, mamba_chunk_size=4, ssm_multipliers=[2.0] * 5)
    save_dense(dense := as_loaded("falcon_h1", **sizes), tmp_path, mesh)
    with torch.device("meta"):
        ours = type(dense)(dense.config)
    ours = tp.load_pretrained(sharded(ours, mesh).to_empty(device=DEVICE), tmp_path)
    assert_equal(dict(ours.named_buffers()), dict(dense.named_buffers()))


def test_bad_input_is_named_on_every_rank(mesh, tmp_path):
    base, lora = tmp_path / "base", tmp_path / "adapter"
    save_dense(build("llama"), base, mesh)
    save_dense(adapted(build("llama")), lora, mesh)
    save_dense(adapted(build("llama", intermediate_size=40)), tmp_path / "wider", mesh)
    for source, options, error, cause in [
        (tmp_path / "absent", {}, OSError, "no folder"),
        (base if mesh.get_local_rank() else tmp_path / "absent", {}, OSError, "no folder .*absent"),
        (lora, {}, ValueError, "names no base model"),
        (base, dict(dtype=torch.int8), ValueError, "int8"),
        (base, dict(device_map="auto"), ValueError, "device_map cannot be given"),
        (base, dict(gguf_file="model.gguf"), ValueError, "gguf_file cannot be given"),
        (base, dict(quantization_config=dict(quant_method="gptq")), ValueError, "quantization_config cannot"),
        (base, dict(chunk=2), TypeError, "chunk"),
        (base, dict(model_class="LlamaModel"), TypeError, "model_class must be"),
        (base, dict(adapter=base), OSError, "no adapter_config.json"),
        (base, dict(adapter=tmp_path / "wider"), RuntimeError, r"size mismatch.*\[40, 3\]"),
    ]:
        with pytest.raises(error, match=cause):
            tp.from_pretrained(source, mesh, **options)
    with pytest.raises(TypeError, match="mesh"):
        tp.from_pretrained(base, "cuda")
    for file, changes, cause in [
        (lora / "adapter_config.json", dict(alora_invocation_tokens=[3]), "alora_invocation_tokens"),
        (base / "config.json", dict(quantization_config=dict(quant_method="gptq")), "is quantized"),
    ]:
        rewrite(mesh, file, **changes)
        with pytest.raises(ValueError, match=cause):
            tp.from_pretrained(base, mesh, adapter=lora)
    rewrite(mesh, base / "config.json", quantization_config=None, architectures=["MyLlama"])
    with pytest.raises(ValueError, match=r"MyLlama.*pass model_class"):
        tp.from_pretrained(base, mesh)
