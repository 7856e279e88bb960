"""A model's sizes, and the commands that take `--model`, on folders as users have them."""

import json
import re
import sys
from unittest import mock

import pytest
import torch

import tp_triton as tp
from tests.support import faults
from tests.support.helpers import saved_bytes
from tests.support.models import VOCAB, as_loaded, batch, build, save_dense, transformers, wait, with_tokenizer
from tp_triton.cli import outcome
from tp_triton.cli.check_model import check_model, in_float64
from tp_triton.cli.main import main
from tp_triton.comm.groups import link_named, locate
from tp_triton.kernels.device import card_of
from tp_triton.models.plan import Options
from tp_triton.models.sizes import Sizes, model_sizes
from tp_triton.ops import block, pairs
from tp_triton.schedule import profiles, tables
from tp_triton.sharding import local
from tp_triton.tuning import estimates, tuner
from tp_triton.tuning.shard import Shard
from tp_triton.verification import runner

SLICED, PACKED = dict(sequence_parallel=True), dict(fused_qkv=True, packed_qkv=True)


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("gpt2", Sizes(32, 38, 4, 4, 8, 2, VOCAB, "gelu_tanh", False, True, "layer", transposed=True, **PACKED)),
        ("vit", Sizes(32, 38, 4, 4, 8, 2, 0, "gelu", False, True, "layer")),
        ("qwen3", Sizes(32, 38, 8, 2, 6, 2, VOCAB, "silu", True, False, "rms")),
    ],
)
def test_sizes_come_from_the_config_alone(family, sizes, tmp_path):
    (tmp_path / "config.json").write_text(build(family).config.to_json_string(), newline="\r\n")
    assert model_sizes(str(tmp_path)) == sizes


@pytest.mark.parametrize(
    ("family", "task", "sizes"),
    [
        ("phi3", "CausalLM", Sizes(32, 48, 4, 2, 8, 2, VOCAB, "silu", True, False, "rms", **PACKED)),
        ("cohere", "CausalLM", Sizes(32, 48, 4, 2, 8, 2, VOCAB, "silu", True, False, "layer", residual="parallel")),
        ("roberta", "MaskedLM", Sizes(32, 48, 4, 4, 8, 2, VOCAB, "gelu", False, True, "layer", residual="post-norm")),
    ],
)
def test_the_sizes_of_a_recognised_family(family, task, sizes, tmp_path):
    as_loaded(family, task).save_pretrained(tmp_path)
    assert model_sizes(str(tmp_path)) == sizes


@pytest.mark.fallback
@pytest.mark.parametrize("family", ["qwen2_moe", "mixtral", "qwen3_moe", "deepseek_v3", "glm4_moe", "gpt_oss"])
def test_the_estimate_follows_what_a_layer_of_experts_holds_and_sends(mesh, family, tmp_path):
    """As for other layers, it leaves out attention's biases, norms and sinks, which are small."""
    found, sizes = [], dict(hidden_size=256, first_k_dense_replace=0, num_key_value_heads=4)
    for layers in (1, 2):
        model = tp.parallelize(build(family, num_hidden_layers=layers, **sizes), mesh)
        with tp.explain() as trace:
            model(**batch(rows=9)).loss.backward()
        sent = sum(profiles.ring_bytes(*event[:2], 2) for event in trace.collectives)
        found.append((sent, sum(local(p).nbytes for p in model.parameters())))
    sent, weights = (more - fewer for fewer, more in zip(*found))
    model.config.save_pretrained(folder := tmp_path / str(mesh.get_rank()))
    shard = Shard(model_sizes(str(folder)), 2, torch.float32)
    assert estimates.bytes_per_layer(shard, 63) == pytest.approx(sent, rel=0.01)
    assert estimates.memory(shard, 63)["layer_weights"] == pytest.approx(weights, rel=0.005)


@pytest.mark.parametrize("words", ["", "--sequence-parallel --lora-rank 8"])
@pytest.mark.parametrize(
    ("family", "layer"), [("deepseek_v3", "8 of 256 experts 2048"), ("mixtral", "2 of 8 experts 14336")]
)
def test_estimate_takes_a_real_mixture_of_experts(family, layer, words, tmp_path, capsys):
    transformers.AutoConfig.for_model(family, num_hidden_layers=4).save_pretrained(tmp_path)
    assert main(["estimate", "--model", str(tmp_path), *words.split()]) == 0
    assert layer in capsys.readouterr().out


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (None, "no config.json"),
        ('\ufeff{"model_type": "gpt2"}', "BOM"),
        ('{"model_type": ', "not a valid JSON"),
        ('{"model_type": "t5"}', "do not all run as blocks.*--hidden"),
        ('{"model_type": "gpt2", "n_head": 0}', "num_attention_heads"),
        ('{"model_type": "gpt2", "vocab_size": -1}', "vocab_size"),
        ('{"model_type": "gpt2", "n_embd": "wide"}', "n_embd"),
        ('{"model_type": "vit", "hidden_act": "mish"}', "Mish"),
    ],
)
def test_a_bad_config_is_named(config, cause, tmp_path):
    if config:
        (tmp_path / "config.json").write_text(config, encoding="utf-8")
    with pytest.raises((ValueError, OSError), match=cause):
        model_sizes(str(tmp_path))


def test_the_check_refuses_a_folder_without_weights_before_any_rank_starts(tmp_path, capsys):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    assert main(["check", "--model", str(tmp_path)]) == 2
    assert "has neither model.safetensors" in capsys.readouterr().err


def test_without_transformers_the_message_says_what_to_install(tmp_path):
    with mock.patch.dict(sys.modules, transformers=None), pytest.raises(ValueError, match="pip install"):
        model_sizes(str(tmp_path))


@pytest.mark.fallback
@pytest.mark.parametrize(
    ("family", "dtype"), [("gpt2", torch.float32), ("llama", torch.bfloat16), ("vit", torch.float32)], ids=str
)
def test_the_check_passes_on_a_folder_and_fails_on_a_wrong_layer(mesh, family, dtype, tmp_path):
    if mesh.get_local_rank() == 0:
        build(family).save_pretrained(tmp_path)
    wait(mesh)
    report, right = json.loads(json.dumps(check_model(str(tmp_path), mesh, dtype))), block.block
    assert report["passed"], report["errors"]
    assert report.get("text") == report.get("dense_text") and ("text" in report) == (family != "vit")
    assert max(report["weights"]["ranks"]) < 0.7 * report["weights"]["dense"]

    with mock.patch.object(block, "block", lambda x, attended, *others: right(x, 2 * attended, *others)):
        report = check_model(str(tmp_path), mesh, dtype)
    assert not report["passed"] and not report["errors"]["logits"]["passed"]


@pytest.mark.fallback
@pytest.mark.ranks(3)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("family", "task"), [("qwen3", None), ("gemma2", None), ("bert", None), ("bert", "")])
@pytest.mark.long
def test_the_check_compares_every_gradient_under_the_options(mesh, family, task, dtype, tmp_path):
    save_dense(dense := build(family, task), tmp_path, mesh)
    options = Options(2, family != "bert", torch.float32, family != "bert")
    report = check_model(str(tmp_path), mesh, dtype, options)
    assert report["passed"], outcome.render("", report)
    assert {f"{name}.grad" for name, _ in dense.named_parameters()} < set(report["errors"])
    assert "the worst of" in outcome.render("", report)
    if family == "qwen3":
        assert "reduce_scatter" in {event["kind"] for event in report["collectives"]["training step"]}
        with faults.after_the_proof(mock.patch.object(pairs, "sum_gradients", lambda tensors, group: tensors)):
            report = check_model(str(tmp_path), mesh, dtype, options)
        assert not report["passed"] and report["errors"]["logits"]["passed"]
        assert re.search(r"layers.0.self_attn.q_norm.weight.grad .* MISMATCH", outcome.render("", report))


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("check --sequence-parallel", "--sequence-parallel needs --model"),
        ("estimate --hidden 64 --fused-loss", "--fused-loss needs --model"),
        ("check --model bert --sequence-parallel", "sequence_parallel=True needs a decoder"),
        ("tune --model vit --fused-loss", "--fused-loss is for decoders"),
        ("check --model llama --fused-loss", "fused_loss=True.*LlamaModel"),
    ],
)
def test_an_option_that_the_model_does_not_support_is_refused_at_once(words, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for family in {"bert", "vit", "llama"} & set(words.split()):
        build(family, "").save_pretrained(family)
    assert main(words.split()) == 2
    assert re.search(cause, capsys.readouterr().err)


@pytest.mark.fallback
@pytest.mark.parametrize(
    ("family", "options"),
    [*[(family, {}) for family in ("gpt2", "gpt_neox", "bert", "gemma2")], ("granite", SLICED), ("gemma2", SLICED)],
)
def test_the_estimate_follows_what_a_layer_runs(mesh, family, options, tmp_path):
    """The difference between models of one layer and of two is that of a layer. 63 tokens do not split evenly."""
    found, inputs = [], batch(rows=9)
    sizes = dict(hidden_size=256, num_key_value_heads=4, head_dim=64, use_cache=False)
    for layers in (1, 2):
        model = tp.parallelize(build(family, num_hidden_layers=layers, **sizes), mesh, **options)
        with tp.explain() as trace:
            model(**inputs).loss.backward()
        large = [event for event in trace.collectives if event.nbytes >= 63 * 256 * 4]
        weights = sum(local(p).nbytes for p in model.parameters())
        saved = saved_bytes(model, lambda: model(**inputs))  # noqa: B023
        found.append((sum(profiles.ring_bytes(*event[:2], 2) for event in large), weights, saved))
    sent, weights, saved = (more - fewer for fewer, more in zip(*found))
    model.config.save_pretrained(folder := tmp_path / str(mesh.get_rank()))
    shard = Shard(model_sizes(str(folder)), 2, torch.float32, **options)
    assert {choice.layer for choice in trace.schedules} >= set(shard.layers()[1:])
    assert estimates.bytes_per_layer(shard, 63) == sent
    assert estimates.memory(shard, 63)["layer_weights"] == weights
    # It leaves out what the attention core saves, and copies of a rank's 2 heads: three in NeoX, and one to pad.
    # Eager attention, which a soft cap may need, does not save its output, so there the padded copy is the only one.
    copies = 3 if family == "gpt_neox" else 1 if options and model.config._attn_implementation != "eager" else 0
    assert estimates.memory(shard, 63)["layer_saved"] + copies * 63 * 128 * 4 == pytest.approx(saved, rel=0.05)


@pytest.mark.fallback
@pytest.mark.parametrize(
    ("family", "options"),
    [
        *[(family, {}) for family in ("gpt2", "gpt_neox", "llama", "vit", "bert")],
        ("llama", SLICED | dict(fused_loss=True)),
        ("granite", dict(reduce_dtype=torch.bfloat16)),
        ("qwen2_moe", {}),
        ("gpt_oss", SLICED),
        ("deepseek_v3", {}),
    ],
)
def test_the_tuner_finds_every_gemm_of_a_parallelized_model(mesh, family, options, tmp_path):
    """Keys round a side up to 128, so the model is wide enough to give each of its layers, on each rank, its own."""
    changes = dict(hidden_size=256, num_attention_heads=4, num_hidden_layers=1, vocab_size=1025)
    changes |= {"n_inner" if family == "gpt2" else "intermediate_size": 1536}
    changes |= dict(num_key_value_heads=2) if family == "llama" else {}
    changes |= dict(intermediate_size=264) if family == "gpt_oss" else {}
    changes |= dict(first_k_dense_replace=0, kv_lora_rank=136) if family == "deepseek_v3" else {}
    model = tp.parallelize(build(family, **changes), mesh, **options)
    model.config.save_pretrained(folder := tmp_path / str(mesh.get_rank()))
    inputs = batch(family, rows=16)  # 112 tokens, or 80 patches: training, and the same keys as 128
    with tp.explain() as trace:
        model(**inputs).loss.backward()
        with torch.no_grad():
            model(**inputs)
    card = card_of(torch.device(mesh.device_type))
    profile = link_named(locate(mesh)[0]).profile
    settings = {name: value for name, value in options.items() if name != "fused_loss"}
    found = tuner.problems(Shard(model_sizes(str(folder)), 2, torch.float32, **settings), [128], card, profile)
    keys = {tables.gemm_key(card, trial.problem) for trial in found.values()}  # CPUs leave the link no SMs
    assert not (unknown := {tables.gemm_key(card, gemm.problem) for gemm in trace.gemms} - keys), unknown
    assert len(trace.gemms) > 15


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma2"])
def test_the_checks_reference_has_no_step_in_fp32(family):
    """A central difference this narrow would be all noise after one rounding to fp32."""
    exact, step = in_float64(build(family).eval()), 1e-7
    ids, weight = batch()["input_ids"], exact.get_input_embeddings().weight
    exact(ids, labels=ids).loss.backward()
    losses, direction = [], weight.grad / weight.grad.norm()
    with torch.no_grad():
        for move in (step, -2 * step):
            weight += move * direction
            losses.append(exact(ids, labels=ids).loss.item())
    assert (losses[0] - losses[1]) / (2 * step) == pytest.approx(weight.grad.norm().item(), rel=1e-6)


@pytest.mark.fallback
@pytest.mark.parametrize(
    ("call", "factor", "dtype"),
    [
        *[(call, 2, torch.float32) for call in range(1, runner.CALLS + 1)],
        *[(2, factor, torch.float32) for factor in (1.00003, torch.nan, None)],
        (3, 2, torch.bfloat16),
    ],
    ids=str,
)
def test_the_check_fails_on_a_gradient_that_is_wrong_on_one_batch(mesh, call, factor, dtype, tmp_path):
    """Only the last rank's is off, and the other must go on to PyTorch's further orders with it."""
    save_dense(build("llama"), tmp_path, mesh)
    with faults.spoiled_gradient(name := "model.layers.1.mlp.up_proj.weight", call, factor, mesh):
        report = check_model(str(tmp_path), mesh, dtype)
    failed = {key: error for key, error in report["errors"].items() if not error["passed"]}
    assert not report["passed"] and list(failed) == [f"{name}.grad"]
    assert (failed[f"{name}.grad"]["failed_calls"], failed[f"{name}.grad"]["missing"]) == ([call], factor is None)


@pytest.mark.long
def test_the_check_fails_on_backward_replays_that_double_their_results(mesh, tmp_path):
    """With one layer, no shape comes twice in a step."""
    save_dense(build("llama", num_hidden_layers=1), tmp_path, mesh)
    with faults.doubled_replays("backward"), mock.patch("tp_triton.cli.check_model._TRAINING_TOKENS", 16):
        errors = check_model(str(tmp_path), mesh, torch.float32)["errors"]
    calls = errors["model.layers.0.mlp.down_proj.weight.grad"]["failed_calls"]
    assert errors["logits"]["passed"] and 1 not in calls and runner.CALLS in calls


@pytest.mark.hub
@pytest.mark.fallback
@pytest.mark.parametrize(
    "options", [Options(), Options(sequence_parallel=True, fused_loss=True)], ids=["plain", "both"]
)
@mock.patch.object(runner, "CALLS", 1)  # the fallbacks have no replays
def test_the_check_passes_on_distilgpt2(mesh, options):
    """Through the interpreter this takes minutes, so there the command is given a tiny model."""
    check = check_model("distilbert/distilgpt2", mesh, torch.float32, options)
    assert check["passed"] and check["text"] == check["dense_text"]
    assert max(check["weights"]["ranks"]) < 0.6 * check["weights"]["dense"]


@pytest.mark.hub
@pytest.mark.fallback
@pytest.mark.parametrize("name", ["FacebookAI/roberta-base", "google-t5/t5-small", "openai/whisper-tiny"])
@mock.patch.object(runner, "CALLS", 1)
def test_the_check_passes_on_real_weights_of_recognised_families(mesh, name):
    check = check_model(name, mesh, torch.float32)
    assert check["passed"], outcome.render(name, check)
    assert check.get("text") == check.get("dense_text")
    assert max(check["weights"]["ranks"]) < 0.6 * check["weights"]["dense"]


@pytest.mark.fallback
@pytest.mark.long
def test_the_check_takes_a_mixture_of_experts(mesh, tmp_path):
    if mesh.get_local_rank() == 0:
        build("qwen2_moe", num_hidden_layers=1).save_pretrained(tmp_path)
    wait(mesh)
    report = check_model(str(tmp_path), mesh, torch.float32)
    assert report["passed"], report["errors"]


@pytest.mark.slow
def test_the_command_passes_through_the_kernels(tmp_path, capfd):
    folder = with_tokenizer(tmp_path)
    assert main(["check", "--tp", "2", "--model", str(folder), "--json"]) == 0
    report = json.loads(capfd.readouterr().out)
    (check,) = report["checks"].values()
    assert report["passed"] and report["backend"].startswith("triton")
    assert check["text"] == check["dense_text"]
