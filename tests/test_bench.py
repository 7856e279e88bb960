"""The benchmarks' own logic, and their rehearsals. No figure is judged here."""

import itertools
import json
import os
import shutil
import time
from functools import partial
from unittest import mock

import pytest
import torch

from bench import commands, gpu_pass, host_time, isolation, overlap, ragged, report, results, suites, summary
from bench.race import Rig, WrongResult, check
from bench.shapes import FULL, TINY
from tests.commands import python, torchrun
from tests.ranks import DEVICE
from tp_triton.cli import main as cli

RIG = Rig(torch.device(DEVICE), rehearsal=True)


@pytest.mark.slow
def test_the_pass_rehearses(tmp_path):
    python("-m", "bench.gpu_pass", "--rehearse", "--out", tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["log.txt", "rehearsal-on-cpu.json"]
    document = results.load(tmp_path / "rehearsal-on-cpu.json")
    assert {outcome["suite"] for outcome in document["checks"] if outcome["passed"]} == set(gpu_pass.PHASES)
    assert {row["suite"] for row in document["rows"]} == {"gemm", "mlp", "decode", "overlap-emulated"}
    assert {name for row in document["rows"] for name in row["peers_us"]} == {
        "cublas", "eager", "compile", "cublaslt", "cublas+link"
    }  # fmt: skip
    with pytest.raises(SystemExit, match="from a rehearsal"):
        report.file_results([tmp_path / "rehearsal-on-cpu.json"], tmp_path / "results")


@pytest.mark.slow
def test_the_overlap_rehearses_under_torchrun(tmp_path):
    printed = torchrun("-m", "bench.overlap", "--rehearse", "--out", tmp_path)
    document = results.load(next(tmp_path.iterdir()))
    assert document["rehearsal"] and "REHEARSAL" in printed and len(document["rows"]) == len(TINY.overlaps())
    for row in document["rows"]:
        assert {"cublas+link", "dtensor"} <= set(row["peers_us"]) and "sequence parallel" in row["variants_us"]
        assert row["compute_us"] > 0 and row["link_us"] > 0


@pytest.mark.slow
def test_the_trace_names_its_chunks(tmp_path):
    python("-m", "bench.trace", "--rehearse", "--out", tmp_path)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert {"chunk 0", "chunk 1"} <= {event.get("name") for event in events}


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
        for shape in TINY.shapes:
            row = overlap.measure("mlp", shape._replace(ranks=2), 6, mesh, RIG)
            assert "async-tp" in row["peers_us"], row["absent"]


@pytest.mark.fallback
def test_a_wrong_peer_is_left_out_on_every_rank(mesh):
    def wrong_on_one_rank(layer, shape, heads, ours):
        return lambda x: ours(x) + mesh.get_local_rank()

    with mock.patch("bench.peers.dtensor", wrong_on_one_rank), mock.patch("bench.peers.async_tp", None):
        row = overlap.measure("mlp", TINY.shapes[0]._replace(ranks=2), 5, mesh, RIG)
    assert "dtensor" not in row["peers_us"] and row["absent"]["dtensor"].startswith("WrongResult")


@pytest.mark.fallback
@pytest.mark.skipif(DEVICE == "cuda", reason="the pass has a phase for them")
def test_the_ragged_cases_hold_and_can_fail(mesh):
    for layer, shape, tokens, sequence_parallel in ragged.CASES:
        ragged.check_case(layer, shape, min(tokens, 134), sequence_parallel, mesh)
    with mock.patch("tp_triton.comm.link.Link.send", return_value=None), pytest.raises(WrongResult):
        ragged.check_cases(1, mesh)


@pytest.mark.parametrize("error", [0.1, torch.nan])
def test_a_wrong_result_is_refused_even_if_the_baseline_shares_it(error):
    exact = torch.randn(64, dtype=torch.float64)
    right, wrong = exact.bfloat16(), (exact + error).bfloat16()
    check("ours", [right], [right], [exact])
    for plain in (right, wrong):
        with pytest.raises(WrongResult, match="result 0 of ours"):
            check("ours", [wrong], [plain], [exact])


def test_a_kernel_that_writes_nothing_is_not_timed():
    with mock.patch.object(suites, "launch_gemm"), pytest.raises(WrongResult):
        next(suites.gemm(16, 16, 16, "NT", RIG))


def job(fate, rig=None):
    yield {"process": os.getpid(), "ours_us": 1.0, "peers_us": {"peer": 1.0}}
    if fate == "raises":
        raise RuntimeError("an illegal memory access")
    if fate == "dies":
        os._exit(7)


def test_a_failing_case_costs_only_itself():
    jobs = [partial(job, fate) for fate in ("ends", "raises", "dies", "ends")]
    news = list(isolation.run_jobs(jobs, time.monotonic() + 300, 120))
    faults = [item.fault and item.fault.splitlines()[0] for _, item in news if isinstance(item, isolation.Ended)]
    assert faults == [None, "RuntimeError: an illegal memory access", "the process died with status 7", None]
    workers = [item["process"] for _, item in news if isinstance(item, dict)]
    assert workers[0] == workers[1] and len(set(workers)) == 3


def test_the_pass_keeps_what_it_has_and_exits_non_zero_after_a_failure(tmp_path, monkeypatch):
    cases = [suites.Case(fate, 1, partial(job, fate)) for fate in ("raises", "ends")]
    monkeypatch.setattr(suites, "cases", lambda suite, sizes: cases)
    monkeypatch.setattr(gpu_pass, "parse_with_rig", lambda parser: (parser.parse_args(), RIG))
    for phase, only, status in (("gemm", "", 1), ("mlp", "ends", 0), ("mlp", "no such case", 2)):
        monkeypatch.setattr("sys.argv", ["gpu_pass", "--out", str(tmp_path), "--phases", phase, "--only", only])
        with mock.patch.dict(os.environ), mock.patch.object(gpu_pass, "signal"), pytest.raises(SystemExit) as ended:
            gpu_pass.main()
        assert ended.value.code == status
    outcomes = results.load(next(tmp_path.glob("*.json")))["checks"]
    assert [(o["suite"], o["passed"]) for o in outcomes] == [("gemm", False), ("gemm", True), ("mlp", True)]
    assert "Traceback" in (tmp_path / "log.txt").read_text()


def test_a_hang_ends_with_its_phase():
    news = list(isolation.run_jobs([partial(time.sleep, 600), partial(job, "ends")], time.monotonic() + 1, 120))
    assert [item.fault.split()[0] for _, item in news] == ["stopped", "not"]


def test_a_command_that_hangs_or_is_missing_is_reported(tmp_path):
    with (tmp_path / "log").open("w") as log:
        assert isolation.run_command(["sleep", 600], {}, 0.1, log) == "stopped after 0 s"
        assert "cannot be started" in isolation.run_command([tmp_path / "absent"], {}, 1, log)


def test_the_full_pass_has_distinct_cases_and_flags_that_parse():
    for target in summary.TARGETS:
        rows = [{"case": case.name, "tokens": case.tokens} for case in suites.cases(target.suite, FULL)]
        assert len({str(row) for row in rows if target.covers(row)}) == target.cases > 0
    with mock.patch.object(cli.tune, "run", return_value=None) as run:
        for command, shape in zip(commands.tuning(rehearsal=False), FULL.shapes, strict=True):
            assert cli.main([str(word) for word in command.words[3:]]) == 0
            assert cli.tune.sizes_of(run.call_args.args[0]).intermediate == shape.intermediate


def invented(path, suite, speedups, **fields):
    rows = [
        {"suite": suite, "case": case.name, "tokens": case.tokens, "ours_us": 100, "peers_us": {"a": 999, "b": 100 * x}}
        for case, x in zip(suites.cases(suite, FULL), speedups)
    ]
    results.save(path, results.new("Invented H100", results.PIPELINE) | {"rows": rows, "checks": []} | fields)
    return path


def test_the_report_adds_runs_up_and_marks_what_is_stale_or_partial(tmp_path):
    pytest.importorskip("matplotlib")
    page, folder = tmp_path / "performance.md", tmp_path / "results"
    shutil.copy(results.ROOT / "docs/performance.md", page)
    report.rewrite(folder, page)
    assert "No GPU figure exists" in page.read_text() and page.read_text().count("unmeasured") == len(summary.TARGETS)

    runs = [
        invented(tmp_path / "1.json", "decode", [0.5] * 21, source_hash="older"),
        invented(tmp_path / "2.json", "gemm", [0.1] * 63),
        invented(tmp_path / "3.json", "gemm", [0.5, 2.0, 1.0] * 21),
        invented(tmp_path / "4.json", "mlp", [2.0] * 3),
    ]
    runs[0].write_bytes(b"\xef\xbb\xbf" + runs[0].read_bytes().replace(b"\n", b"\r\n"))
    report.file_results(runs, folder)
    report.rewrite(folder, page)
    text = page.read_text()
    assert "No GPU figure" not in text and "0.500x: missed (stale)" in text and "2.000x: only 3 of 42 cases" in text
    assert "1.000x: met " in text and "met (stale)" not in text
    assert "(stale)" in (tmp_path / "plots/invented-h100-decode.svg").read_text()
    report.rewrite(folder, page)
    assert page.read_text() == text


@pytest.mark.parametrize("content", ["", "[1]", '{"format": "tp-triton-table"}'])
def test_the_report_names_a_file_that_holds_no_results_and_files_nothing(tmp_path, content):
    (tmp_path / "bad.json").write_text(content)
    with pytest.raises(SystemExit, match=r"bad\.json is not a result file"):
        report.file_results([invented(tmp_path / "good.json", "gemm", [1]), tmp_path / "bad.json"], tmp_path / "r")
    assert not (tmp_path / "r").exists()
