"""Result files, and the tables and the page that are written from them."""

import re
import shutil

import pytest
import torch

from bench.common import results, summary
from bench.common.race import Rig
from tools import report, steps


def invented(path, suite, speedups, **fields):
    cases = [step.action for step in steps.plan(Rig(torch.device("cpu"), False)) if step.phase == suite]
    rows = [
        {"suite": suite, "case": case.name, "tokens": case.tokens, "ours_us": 100, "peers_us": {"a": 999, "b": 100 * x}}
        for case, x in zip(cases, speedups)
    ]
    results.save(path, results.new("Invented H100", results.PIPELINE) | {"rows": rows, "checks": []} | fields)
    return path


def test_the_report_adds_runs_up_and_marks_what_is_stale_or_partial(tmp_path):
    pytest.importorskip("matplotlib")
    page, folder = tmp_path / "performance.md", tmp_path / "results"
    shutil.copy(results.ROOT / "docs/performance.md", page)
    report.rewrite(folder, page)
    assert "No GPU figure exists" in page.read_text()
    assert summary.targets([]).count("| unmeasured |") == len(summary.TARGETS)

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
    decode, gemm = (text.split(f"#### {suite}")[1].split("####")[0] for suite in ("decode", "gemm"))
    assert "No GPU figure" not in text and decode.count("| 0.50x") == decode.count("| stale") == 21
    assert gemm.count("| 2.00x") == 21 and "0.10x" not in gemm and "stale" not in gemm
    (filed,) = report._documents(folder, results.PIPELINE)
    targets = summary.targets(filed["rows"])  # which the benchmarks print
    assert "0.500x: missed (stale)" in targets and "2.000x: only 3 of 42 cases" in targets
    assert "1.000x: met " in targets and "met (stale)" not in targets
    assert "(stale)" in (tmp_path / "plots/invented-h100-decode.svg").read_text()
    report.rewrite(folder, page)
    assert page.read_text() == text


def test_the_page_has_a_slower_result_and_no_target_or_load_average(tmp_path):
    row = {"suite": "generate-host", "case": "a call", "ours_us": 113, "peers_us": {"base": 100}}
    document = results.new("2 cores at a load average of 1.9", results.MODELS) | {"rows": [row]}
    results.save(tmp_path / "generate/generate-host.json", document)
    origin, table = report.generating(tmp_path, tmp_path / "performance.md")
    assert origin.startswith("Measured on 2 cores, with torch") and "| 1.13 " in table
    for section in (report.traffic, report.host, report.generating, report.compiler):
        text = "\n".join(section(results.ROOT / "bench/results", tmp_path / "performance.md"))
        assert text and not re.search(r"target|load average|: met|missed", text)


@pytest.mark.parametrize("content", ["", "[1]", '{"format": "tp-triton-table"}'])
def test_the_report_names_a_file_that_holds_no_results_and_files_nothing(tmp_path, content):
    (tmp_path / "bad.json").write_text(content)
    with pytest.raises(SystemExit, match=r"bad\.json is not a result file"):
        report.file_results([invented(tmp_path / "good.json", "gemm", [1]), tmp_path / "bad.json"], tmp_path / "r")
    assert not (tmp_path / "r").exists()


def test_a_row_that_lacks_a_peer_counts_for_no_target(tmp_path):
    rows = results.load(invented(tmp_path / "1.json", "mlp", [2.0] * 3))["rows"]
    rows[0] |= {"ours_us": 1, "absent": {"compile": "too slow"}}
    assert "2.000x: only 2 of 42 cases" in summary.targets(rows)
    assert "compile did not run: `too slow`" in summary.table("mlp", rows)


def test_a_table_keeps_text_as_text():
    lines = results.table(("a|b", "1e3"), [("007", "1.10"), ("x|y\nz", 2.50)]).splitlines()
    cells = [[cell.strip() for cell in line[1:-1].split(" | ")] for line in lines[:1] + lines[2:]]
    assert cells == [["a\\|b", "1e3"], ["007", "1.10"], ["x\\|y z", "2.5"]]


@pytest.mark.parametrize("section", [report.modelled, report.cards, report.peer])
def test_the_manuals_modelled_tables_are_the_cost_models(tmp_path, section):
    pytest.importorskip("matplotlib")
    page = results.ROOT / "docs/performance.md"
    text, parts = page.read_text("utf-8"), section(tmp_path, tmp_path / page.name)
    assert results.with_section(page, text, section.__name__, parts) == text, "renew them with python -m tools.report"
