"""How many kernels and collectives a layer launches, and which."""

import pytest
import torch

import tp_triton as tp
from bench import layer_traffic
from bench.common.launches import meta
from bench.common.link import imaginary_mesh
from bench.common.shapes import LLAMA_70B


def names(launches):
    return " ".join(name for name, _ in launches)


def test_a_llama_layer_on_two_ranks():
    forward, backward = layer_traffic.measure()
    assert names(forward["ours"]) == "norm gemm rotary attention gemm all_reduce norm gemm gemm all_reduce add"
    norm = "norm_backward norm_sums"
    mlp, qkv = "gemm gemm all_reduce gemm gemm gemm", "gemm all_reduce gemm gemm gemm"
    assert names(backward["ours"]) == f"{mlp} {norm} gemm gemm attention_backward rotary {qkv} {norm}"
    # Q, K and V: the input, the three weights' shards, and the three results.
    assert forward["ours"][1][1] == 2 * (8192 * 4096 + 3072 * 4096 + 8192 * 3072)
    for row in (forward, backward):
        assert names(row["dtensor"]).count("all_reduce") == 2
        assert sum(nbytes for _, nbytes in row["ours"]) < sum(nbytes for _, nbytes in row["dtensor"])
    assert layer_traffic.table([forward, backward]).count(": met") == 2


def test_transformers_llama_layer_on_two_ranks():
    pytest.importorskip("transformers")
    rows, full_width = layer_traffic.measure_model(), 8192 * 4096 * 2
    assert layer_traffic.table(rows).count(": met") == 2
    for row in rows:
        ours = ("gemm", "norm", "attention", "all_reduce")
        wide = [name for name, nbytes in row["ours"] if not name.startswith(ours) and nbytes >= 2 * full_width]
        assert wide == ["add"] * row["case"].endswith("forward")
        assert names(row["ours"]).count("all_reduce") == 2


def test_transformers_llama_70b_layer_on_eight_ranks():
    pytest.importorskip("transformers")
    forward, backward = (row["ours"] for row in layer_traffic.measure_model(LLAMA_70B._replace(ranks=8)))
    assert names(forward).startswith("norm gemm rotary_tables attention gemm")
    assert "attention_backward rotary_tables" in names(backward) and len(forward) + len(backward) <= 36


@pytest.mark.long
def test_an_adapted_layers_step_meets_its_targets():
    pytest.importorskip("peft")
    _, lora, _ = rows = layer_traffic.measure_steps()
    assert layer_traffic.totals(rows).count(": met") == 5
    ours, full_width = ("gemm", "norm", "attention", "all_reduce"), 8192 * 8192 * 2
    assert [name for name, nbytes in lora["ours"] if not name.startswith(ours) and nbytes >= full_width] == ["add"]


@pytest.mark.long
def test_a_layer_of_experts_never_waits_for_the_device_and_has_no_pass_over_all_the_picks_but_its_kernels():
    """Meta tensors have no values to wait for."""
    mixtral, qwen = rows = layer_traffic.measure_experts()
    for row, picks in zip(rows, (2 * 8192 * 1792 * 2, 8 * 8192 * 192 * 2)):
        narrow = [name for name, nbytes in row["ours"] if nbytes > picks and name.startswith(("silu", "mul", "index"))]
        assert not narrow and sum(name.startswith("grouped") for name, _ in row["ours"]) == 6
        assert sum(nbytes for _, nbytes in row["ours"]) <= layer_traffic.EXPERT_TARGETS[row["case"]][1] * 2**30
    assert len(mixtral["ours"]) <= 70 and len(qwen["ours"]) < len(qwen["unfused"])


@pytest.mark.parametrize(
    "options", [dict(num_kv_heads=8), dict(num_kv_heads=1, bias=False)], ids=["biased attention", "shared KV head"]
)
def test_its_variants_stay_within_the_targets(options):
    with imaginary_mesh(torch.device("cpu"), 2) as mesh:
        shared = dict(norm="rms", gated=True, rope_theta=1e4, chunks=1, device="meta", dtype=torch.bfloat16)
        ours = tp.ParallelBlock(4096, 32, 14336, mesh=mesh, **shared, **options)
        found = layer_traffic.passes(ours, ours, meta(2, 1024, 4096))
    assert all(len(found[case]) <= most for case, most in layer_traffic.TARGETS.items()), found
