"""The benchmarks that run on real ranks, as dry runs. No figure is judged here."""

import itertools
import os
import sys
from unittest import mock

import pytest
import torch

from bench import all_reduce, generate, host_time, model, overlap, peak_memory
from bench.common import model_row, results, summary
from bench.common.race import Rig, WrongResult
from bench.common.shapes import TINY, LayerCall
from tests.support.faults import after_the_proof
from tests.support.ranks import DEVICE
from tools import ragged

RIG = Rig(torch.device(DEVICE), dry_run=True)


def dry_run(benchmark, mesh, folder):
    """Its rows, on the first rank. The test's ranks stand in for torchrun's."""
    launched = mock.patch.multiple(model.ranks, launched_ranks=lambda: 2, run=lambda function, count: function(mesh))
    with launched, mock.patch.object(sys, "argv", ["benchmark", "--dry-run", "--out", str(folder)]):
        benchmark.main()
    if mesh.get_local_rank():
        return None
    document = results.load(next(folder.iterdir()))
    assert document["dry_run"] and "DRY RUN" in document["device"]
    return document["rows"]


@pytest.mark.fallback
def test_the_all_reduce_has_a_dry_run(mesh, tmp_path):
    if (rows := dry_run(all_reduce, mesh, tmp_path)) is not None:
        (row,) = rows
        assert row["suite"] == "all-reduce" and {"gloo", "nccl"} & set(row["peers_us"])
        assert {"symm-mem multimem", "symm-mem two-shot"} <= {*row["peers_us"], *row["absent"]}


@pytest.mark.fallback
@pytest.mark.long
def test_the_overlap_has_a_dry_run(mesh, tmp_path):
    if (rows := dry_run(overlap, mesh, tmp_path)) is None:
        return
    for row, call in zip(rows, TINY.layer_calls(), strict=True):
        assert row["peer_speedup"] > 0
        assert "cublas+link" in row["peers_us"] and ("dtensor" in row["peers_us"]) != call.sequence_parallel, row
        assert ("sequence parallel" in row["variants_us"]) != (call.train or call.sequence_parallel)
        assert row["compute_us"] > 0 and row["link_us"] > 0


@pytest.mark.fallback
@pytest.mark.ranks(4)
@pytest.mark.skipif(0 < torch.cuda.device_count() < 4, reason="transformers takes one rank a GPU")
@pytest.mark.long
def test_the_model_benchmark_runs_beside_transformers_own(mesh, tmp_path):
    pytest.importorskip("transformers")
    launched = mock.patch.multiple(model.ranks, launched_ranks=lambda: 4, run=lambda function, count: function(mesh))
    torchrun = dict(RANK=str(mesh.get_rank()), LOCAL_RANK=str(mesh.get_rank()), WORLD_SIZE="4")
    with (
        launched,
        mock.patch.dict(os.environ, torchrun),
        mock.patch.object(sys, "argv", ["model", "--dry-run", "--out", str(tmp_path)]),
    ):
        model.main()
    if mesh.get_local_rank():
        return
    document = results.load(next(tmp_path.iterdir()))
    assert document["dry_run"] and [row["case"] for row in document["rows"]] == [c.name for c in TINY.model_calls()]
    for row in document["rows"]:
        assert set(row["peers_us"]) == {"eager", "compile"} and row["peak_bytes"]["ours"] > 0, row["absent"]
        assert ("sequence parallel" in row["options_us"]) != row["case"].endswith("decode step")


@pytest.mark.fallback
def test_a_wrong_model_is_not_timed(mesh):
    pytest.importorskip("transformers")
    call = TINY.model_calls()[1]
    with mock.patch("bench.common.llama.by_transformers", side_effect=OSError("no such peer")):
        (row,) = model_row.rows(call, mesh, RIG, real=True)
    assert row["absent"] == dict.fromkeys(("eager", "compile"), "OSError: no such peer")
    assert "eager did not run" in summary.table("model", [dict(suite="model", case="", tokens=1) | row])
    with (
        after_the_proof(mock.patch("tp_triton.ops.block.block", lambda x, *_: x)),
        pytest.raises(WrongResult, match="of ours"),
    ):
        next(model_row.rows(call, mesh, RIG, real=True))


@pytest.mark.long
@pytest.mark.fallback
def test_generate_is_checked_and_then_timed_beside_the_dense_model(mesh):
    pytest.importorskip("transformers")
    with mock.patch("bench.common.llama.by_transformers", side_effect=OSError("no such peer")):
        cases = generate.cases(mesh, RIG)
    rows = [dict(suite=suite, case=case, tokens=count) | measured() for suite, case, count, measured in cases]
    assert [row["tokens"] for row in rows] == [1, 16, 64] and "tokens a second" in summary.table("generate", rows)
    assert all(set(row["tokens_per_s"]) == {"ours", "no graphs", "dense"} for row in rows)
    with mock.patch("tp_triton.comm.link.Link.send", return_value=None), pytest.raises(WrongResult):
        cases[0][3]()


@pytest.mark.skipif(DEVICE == "cuda", reason="host time is measured on CPUs")
def test_host_time_measures_both_calls(mesh):
    rows = host_time.measure(1, mesh)
    host_time._schedule_threads("batch")  # as the other tests had it
    timed = [(row["policy"], row["case"]) for row in rows if row["ours_us"] > 0 < row["peers_us"]["dtensor"]]
    assert timed == list(itertools.product(host_time.POLICIES, host_time.TARGETS))


@pytest.mark.fallback
@pytest.mark.skipif(DEVICE == "cuda", reason="PyTorch's own fallbacks stand in for ops that need NVLink")
def test_async_tp_enters_where_its_ops_run(mesh):
    from torch.distributed import _symmetric_memory as symmetric

    with torch.library._scoped_library("symm_mem", "IMPL") as library:
        for name in ("fused_all_gather_matmul", "fused_matmul_reduce_scatter"):
            library.impl(name, getattr(symmetric, f"_{name}_fallback"), "CPU")
        for shape, sliced in zip(TINY.shapes, (False, True)):
            row = overlap.measure(LayerCall("mlp", shape, 6, sequence_parallel=sliced), mesh, RIG)
            assert "async-tp" in row["peers_us"], row["absent"]


@pytest.mark.fallback
def test_a_wrong_peer_is_left_out_on_every_rank(mesh):
    def wrong_on_one_rank(layer, shape, heads, ours):
        return lambda x: ours(x) + mesh.get_local_rank()

    with mock.patch("bench.common.peers.dtensor", wrong_on_one_rank), mock.patch("bench.common.peers.async_tp", None):
        row = overlap.measure(LayerCall("mlp", TINY.shapes[0], 5), mesh, RIG)
    assert "dtensor" not in row["peers_us"] and row["absent"]["dtensor"].startswith("WrongResult")


@pytest.mark.fallback
@pytest.mark.skipif(DEVICE == "cuda", reason="the pass has a phase for them")
def test_the_ragged_cases_hold_and_can_fail(mesh):
    for layer, shape, tokens, sequence_parallel in ragged.CASES:
        ragged.check_case(layer, shape, min(tokens, 134), sequence_parallel, mesh)
    with mock.patch("tp_triton.comm.link.Link.send", return_value=None), pytest.raises(WrongResult):
        ragged.check_cases(1, mesh)


@pytest.mark.fallback
@pytest.mark.long
def test_peak_memory_measures_each_step_of_a_script(mesh):
    rows = peak_memory.measure(64, 1, mesh)
    assert len({row["case"] for row in rows}) == 7 and rows[0]["dense_bytes"] > 64 * 64 * 2 * 30
    assert "merge_and_unload" in peak_memory.table(rows)
