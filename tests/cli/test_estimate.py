import json

import pytest
import torch

import tp_triton as tp
from tests.support.helpers import randn, saved_bytes
from tests.support.ranks import DEVICE
from tp_triton.cli import estimate
from tp_triton.cli.main import main
from tp_triton.models.sizes import Sizes
from tp_triton.schedule import profiles, public_timings
from tp_triton.sharding import local
from tp_triton.tuning.shard import Shard

HEADLINE = "--hidden 8192 --tokens 8192 --tp 8"
LLAMA = dict(model_type="llama", hidden_size=576, intermediate_size=1536, num_hidden_layers=30, vocab_size=49152)


def report(capsys, flags):
    assert main(["estimate", "--json", *flags.split()]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(
    ("link", "wire_ms", "dominates"),
    [
        ("--link-gbps 900", 1.04, False),
        ("--link-gbps 50", 18.8, True),
        ("", 1.04, False),
        ("--link infiniband", 18.8, True),
    ],
)
def test_the_ring_formula_and_the_warning(capsys, link, wire_ms, dominates):
    found = report(capsys, f"{HEADLINE} {link}")
    assert found["bytes_per_layer"] == 939_524_096
    assert float(f"{found['wire_ms']:.3g}") == wire_ms
    assert any("link dominates" in warning for warning in found["warnings"]) == dominates
    time = found["modelled"]
    assert sum(time["chunks"]) == 8192
    assert max(time["compute_ms"], time["link_ms"]) < time["overlapped_ms"] < time["serial_ms"]
    assert not any("to launch" in warning for warning in found["warnings"])


def test_a_total_above_compute_and_link_is_explained(capsys):
    found = report(capsys, "--hidden 576 --tokens 128 --tp 4")
    assert found["modelled"]["serial_ms"] > 2 * (found["modelled"]["compute_ms"] + found["modelled"]["link_ms"])
    assert any("to launch" in warning for warning in found["warnings"])


def block_of(mesh, sizes, dtype):
    return tp.ParallelBlock(
        sizes.hidden, sizes.heads, sizes.intermediate, num_kv_heads=sizes.kv_heads, gated=sizes.gated, bias=sizes.bias,
        norm=sizes.norm, mesh=mesh, chunks=3, device=DEVICE, dtype=dtype,
    )  # fmt: skip


@pytest.mark.fallback
@pytest.mark.ranks(1, 2, 3, 4)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_formula_is_what_the_block_sends(mesh, dtype):
    sizes = Sizes(48, 100, 12, 12, 4, 1, 0, "gelu", False, True, "layer")
    block, x = block_of(mesh, sizes, dtype), randn(2, 9, 48, dtype=dtype).requires_grad_()
    with tp.explain() as trace:
        block(x).sum().backward()
    sent = sum(profiles.ring_bytes(*collective[:2], mesh.size()) for collective in trace.collectives)
    assert estimate.bytes_per_layer(Shard(sizes, mesh.size(), dtype), 18) == pytest.approx(sent, abs=0.5)


@pytest.mark.fallback
@pytest.mark.parametrize(("heads", "kv_heads", "gated"), [(4, 4, False), (4, 2, True), (4, 1, True)])
def test_the_memory_is_what_the_block_holds(mesh, heads, kv_heads, gated):
    sizes = Sizes(256, 640, heads, kv_heads, 64, 1, 0, "silu", gated, not gated, "rms" if gated else "layer")
    block, x = block_of(mesh, sizes, torch.bfloat16), randn(2, 64, 256, dtype=torch.bfloat16).requires_grad_()
    modelled = estimate.memory(Shard(sizes, 2, torch.bfloat16), 128)
    assert modelled["layer_weights"] == sum(local(parameter).nbytes for parameter in block.parameters())
    softmax_statistics = 128 * heads // 2 * 4
    assert modelled["layer_saved"] == pytest.approx(saved_bytes(block, lambda: block(x)) - softmax_statistics, abs=64)


def test_the_backward_pass_does_twice_the_gemms_and_hides_its_reductions(capsys):
    alone, sharded = (report(capsys, f"{HEADLINE} --tp {ranks}") for ranks in (1, 8))
    assert alone["modelled_backward"]["overlapped_ms"] == alone["modelled_backward"]["serial_ms"]
    assert alone["modelled_backward"]["serial_ms"] == pytest.approx(2 * alone["modelled"]["serial_ms"], rel=0.05)
    saved = sharded["modelled_backward"]["serial_ms"] - sharded["modelled_backward"]["overlapped_ms"]
    assert 0.5 * sharded["modelled"]["link_ms"] < saved < sharded["modelled"]["link_ms"]


def test_lora_costs_more_forward_and_less_backward(capsys):
    options = ("", "--lora-rank 16 --lora-targets q v", "--lora-rank 16", "--lora-rank 16 --lora-dropout")
    full, some, every, dropped = found = [report(capsys, f"{HEADLINE} --gated {flags}") for flags in options]
    forward, backward = ([each[key]["overlapped_ms"] for each in found] for key in ("modelled", "modelled_backward"))
    assert forward == sorted(set(forward)) and backward[1] < backward[2] < backward[3] < backward[0]
    assert every["bytes_per_layer"] - full["bytes_per_layer"] == 2 * 7 / 8 * (7 * 16 * 8192 * 4)
    assert every["memory_bytes"]["layer_adapters"] == 4 * 16 * (7 * 8192 + 4 * 1024 + 3 * 4096)
    assert full["memory_bytes"]["layer_saved"] - some["memory_bytes"]["layer_saved"] == 2 * 8192 * (8192 - 2 * 16)
    assert dropped["lora"]["dropout"] and "LoRA's factors" in estimate.render(dropped)


def test_the_text_says_modelled_and_draws_every_chunk(capsys):
    chunks = report(capsys, HEADLINE)["modelled"]["chunks"]
    assert main(["estimate", *HEADLINE.split()]) == 0
    text = capsys.readouterr().out
    assert "Modelled, not measured" in text and "939,524,096 (896 MiB)" in text
    lanes = [line.split() for line in text.splitlines() if len(line.split()) == 2]
    for lane in ("compute", "link"):
        assert set(dict(lanes)[lane]) == {".", *map(str, range(len(chunks)))}


@pytest.mark.parametrize(
    "flags", ["--hidden 1 --tokens 1", "--hidden 100 --tp 1", "--hidden 262144 --tokens 16777216 --tp 1024 --link pcie"]
)
def test_the_ends_of_the_range(capsys, flags):
    assert main(["estimate", *flags.split()]) == 0
    assert "with overlap" in capsys.readouterr().out


def test_a_model_gives_the_same_as_its_sizes(capsys, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | dict(num_attention_heads=9, num_key_value_heads=3)))
    by_name = report(capsys, f"--model {tmp_path} --tp 4")
    by_size = report(capsys, "--hidden 576 --intermediate 1536 --heads 9 --kv-heads 3 --gated --tp 4")
    assert by_name["modelled"] == by_size["modelled"]
    held = by_name["memory_bytes"]
    assert held["model_weights"] == 30 * by_size["memory_bytes"]["layer_weights"] + 49152 // 4 * 576 * 2
    assert "9 heads leave 1 of the 4 ranks idle in attention." in by_name["warnings"]


def test_a_models_options_change_its_memory_and_its_schedule(capsys, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | dict(num_attention_heads=8, head_dim=72)))
    plain = report(capsys, f"--model {tmp_path} --tp 4")
    chosen = report(capsys, f"--model {tmp_path} --tp 4 --sequence-parallel --fused-loss --chunks 4")
    assert plain["memory_bytes"]["logits"] == 8192 * 49152 * 4
    assert chosen["memory_bytes"]["logits"] == 640 * 49152 // 4 * 2  # a chunk: the hidden size, in whole tiles
    assert chosen["memory_bytes"]["layer_saved"] < 0.7 * plain["memory_bytes"]["layer_saved"]
    assert chosen["modelled"]["chunks"] == [2048] * 4
    wider = report(capsys, f"--model {tmp_path} --tp 4 --reduce-dtype fp32")
    assert wider["bytes_per_layer"] == 2 * plain["bytes_per_layer"]


@pytest.mark.parametrize(
    ("card", "gbps", "all_reduce_us"),
    [
        ("a100", 600, 1169),
        ("h100", 900, 579),
        ("h200", 900, 565),
        ("b200", 1800, 398),
        ("l40s", 32, 162481),
        ("rtx-pro-6000", 64, 9757),
    ],
)
def test_each_card_has_its_own_link_and_rates(capsys, card, gbps, all_reduce_us):
    found, ring = (report(capsys, f"{HEADLINE} --card {card} {link}") for link in ("", "--link-gbps 50"))
    assert (found["card"], found["link_gbps"], ring["link_gbps"]) == (card, gbps, 50)
    assert found["modelled"]["link_ms"] == pytest.approx(2 * all_reduce_us / 1e3)  # two of 128 MiB
    assert found["modelled"]["compute_ms"] == pytest.approx(ring["modelled"]["compute_ms"])
    gemms_ms = 2 * 8192 * 12 * 8192**2 / 8 / public_timings.RATES[card][0] / 1e9
    assert gemms_ms < found["modelled"]["compute_ms"] < 1.3 * gemms_ms
    assert any("may be faulty" in warning for warning in found["warnings"]) == (card == "l40s")


def test_the_default_card_is_the_h100_and_a_card_keeps_to_links_that_it_has(capsys):
    assert report(capsys, HEADLINE) == report(capsys, f"{HEADLINE} --card H100 --link nvlink")
    assert report(capsys, f"{HEADLINE} --card b200 --link pcie")["link"] == "assumed pcie at 32 GB/s"
    assert "multimem" not in report(capsys, f"{HEADLINE} --card a100 --transport peer")["link"]
    assert "timed on up to 8 ranks" in report(capsys, f"{HEADLINE} --tp 16")["warnings"][-1]
    assert main(["estimate", *HEADLINE.split(), "--card", "l40s", "--link", "nvlink"]) == 2
    assert "the L40S has no NVLink" in capsys.readouterr().err
