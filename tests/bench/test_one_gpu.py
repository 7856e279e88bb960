"""The benchmarks for one GPU, as dry runs, and the checks that come before a timing. No figure is judged here."""

import json
import os
import sys
from importlib import import_module
from unittest import mock

import pytest
import torch

import tp_triton as tp
from bench import gemm, overlap_emulated, trace
from bench.common import link, model_row, results
from bench.common.race import Rig, WrongResult, check
from bench.common.shapes import HEADLINE, TINY, LayerCall
from tests.support.commands import python
from tests.support.ranks import DEVICE
from tools import report, steps, tuning
from tp_triton.comm.groups import locate, substitute
from tp_triton.compute import first_use
from tp_triton.kernels.offline import CARDS
from tp_triton.schedule import profiles, tables
from tp_triton.tuning import tuner

RIG = Rig(torch.device(DEVICE), dry_run=True)


@pytest.mark.slow
def test_the_pass_has_a_dry_run(tmp_path):
    printed = python("-m", "tools.gpu_pass", "--dry-run", "--minutes", 30, "--out", tmp_path)
    assert "Every step has passed" in printed and "from fusion" in printed and "from overlap" in printed
    assert {path.name for path in tmp_path.iterdir()} - {"table.lock", "proofs"} == {
        "log.txt", "dry-run-on-cpu.json", "table.json"
    }  # fmt: skip
    document = results.load(tmp_path / "dry-run-on-cpu.json")
    assert {outcome["suite"] for outcome in document["checks"]} == set(steps.PHASES)
    assert {row["suite"] for row in document["rows"]} == {
        "gemm", "mlp", "layer", "decode", "overlap-emulated", "model-emulated"
    }  # fmt: skip
    assert all(row["after_tuning"] and not row.get("absent") for row in document["rows"])
    assert {name for row in document["rows"] for name in row["peers_us"]} == {
        "cublas", "eager", "compile", "cublaslt", "cublas+link"
    }  # fmt: skip
    for row in document["rows"]:
        if row["suite"] == "overlap-emulated":
            gain = row["peers_us"]["cublas+link"] / row["ours_us"]
            assert row["fusion_gain"] * row["overlap_gain"] == pytest.approx(gain, abs=0.01, rel=0.01)
    with pytest.raises(SystemExit, match="from a dry run"):
        report.file_results([tmp_path / "dry-run-on-cpu.json"], tmp_path / "results")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemm", "mlp", "decode", "overlap_emulated"])
def test_a_benchmark_runs_by_itself_and_prints_its_table(name, tmp_path):
    only = str(
        import_module(f"bench.{name}").cases(
            TINY, TINY.shapes[0], (TINY.decode_tokens if name == "decode" else TINY.tokens)[0]
        )[0]
    )
    printed = python("-m", f"bench.{name}", "--dry-run", "--only", only, "--out", tmp_path)
    rows = results.load(next(tmp_path.iterdir()))["rows"]
    assert "DRY RUN" in printed and "speed-up" in printed and rows and all(row["case"] in printed for row in rows)


@pytest.mark.slow
def test_the_trace_names_its_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["trace", "--dry-run", "--out", str(tmp_path)])
    with mock.patch.dict(os.environ):
        trace.main()
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert {"chunk 0", "chunk 1"} <= {event.get("name") for event in events}


@pytest.mark.fallback
@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_only_our_overlapped_transfers_are_capped_and_the_peer_sends_no_more(sequence_parallel):
    call, sent, send = LayerCall("mlp", TINY.shapes[1], 72, True, sequence_parallel), [], link.EmulatedLink.send

    def recording(self, kind, out, source, capped):
        sent.append((max(out.nbytes, source.nbytes), capped and self.can_cap))
        send(self, kind, out, source, capped)

    def traffic(contender):
        sent.clear()
        with mock.patch.object(link.EmulatedLink, "send", recording):
            contender()
        return sum(nbytes for nbytes, _ in sent), any(capped for _, capped in sent)

    with link.imaginary_mesh(RIG.device, call.shape.ranks) as mesh:
        overlap, message = overlap_emulated.emulated_overlap(call, mesh, RIG), 72 * 32 * 2
        ours = (5 if sequence_parallel else 2) * message  # we gather the input again, where the peer keeps it whole
        assert traffic(overlap.variants["chunks=2"]) == (ours, True)
        assert traffic(overlap.over(overlap.link.uncapped(), 2)) == (ours, False)
        assert traffic(overlap.serial) == traffic(overlap.link_alone) == (ours, False)
        assert traffic(overlap.contenders["cublas+link"]) == ((4 if sequence_parallel else 2) * message, False)


@pytest.mark.fallback
def test_the_fused_loss_over_the_emulated_link_is_that_of_the_gathered_logits():
    emulated = link.EmulatedLink(4, profiles.preset("nvlink", 4))
    with link.imaginary_mesh(RIG.device, 4) as mesh, substitute(locate(mesh)[0], emulated):
        head = tp.ColumnParallelLinear(16, 32, bias=False, mesh=mesh, device=RIG.device)
        x, weight = torch.randn(6, 16, device=RIG.device), head.weight.to_local().detach().normal_()
        target = (logits := x @ weight.T).argmax(1)  # so that their logits do not average out
        with model_row.targets_on_this_rank():
            loss = tp.linear_cross_entropy(x, head, target)
    torch.testing.assert_close(loss, torch.nn.functional.cross_entropy(logits.repeat(1, 4), target))


def test_tuning_covers_the_gemms_that_are_timed_alone():
    card, keys = CARDS["sm90"], set()
    for shard in tuning.shards(HEADLINE, sequence_parallel=False):
        trials = tuner.problems(shard, [8192], card, profiles.preset("nvlink", 8)).values()
        keys |= {tables.gemm_key(card, trial.problem) for trial in trials if trial.sms == card.sms}
    wanted = ("NT|gelu|8192x4096x8192", "NT|none|8192x4096x8192", "NN|none|8192x8192x4096", "TN|none|4096x8192x8192")
    assert set(wanted) <= {key.partition("bfloat16|")[2] for key in keys}


@pytest.mark.parametrize("error", [0.1, torch.nan])
def test_a_wrong_result_is_refused_even_if_the_baseline_shares_it(error):
    exact = torch.randn(64, dtype=torch.float64)
    right, wrong = {"output": exact.bfloat16()}, {"output": (exact + error).bfloat16()}
    check("ours", right, right, {"output": exact})
    for plain in (right, wrong):
        with pytest.raises(WrongResult, match="the output of ours"):
            check("ours", wrong, plain, {"output": exact})


def test_pytorch_standing_in_for_a_wrong_kernel_is_not_timed_as_ours():
    right = {"output": torch.ones(4)}
    with mock.patch.object(first_use, "faults", lambda: ["norm: off"]), pytest.raises(WrongResult, match="norm: off"):
        check("ours", right, right, right)


def test_a_kernel_that_writes_nothing_is_not_timed():
    with mock.patch.object(gemm, "launch_gemm"), pytest.raises(WrongResult):
        next(gemm.measure(16, 16, 16, "NT", RIG))
