import json
import os
import warnings
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
import triton
from triton.runtime.errors import PTXASError

import tp_triton as tp
from tests.support.helpers import assert_equal, carved_out, integers
from tests.support.ranks import DEVICE
from tp_triton.compute import matmul
from tp_triton.kernels.config import Config, Problem
from tp_triton.kernels.device import card_of
from tp_triton.kernels.offline import CARDS
from tp_triton.kernels.tilings import defaults
from tp_triton.schedule import profiles, tables
from tp_triton.tuning import processes

CARD = card_of(torch.device(DEVICE))
TUNED = tables.Tuned(Config(64, 32, 32, 4, 2, tma=CARD.capability >= 90), False, 1.5, 2.5)
HEAD = '{"format": "tp-triton-table", "version": 1'


def run_linear(x, weight):
    with tp.explain() as trace:
        assert_equal(tp.linear(x, weight), x @ weight.T)
    return trace.gemms[0]


def operands(k=128):
    return integers(80, k, dtype=torch.bfloat16, most=1), integers(48, k, dtype=torch.bfloat16, most=1)


def write_entries(folder, writer):
    os.environ["TP_TRITON_CACHE"] = folder
    for entry in range(10):
        assert tables.store({f"{writer}/{entry}": TUNED})
        assert f"{writer}/{entry}" in tables.read(tables.user_path()).gemms


def test_what_is_stored_reads_back(cache):
    profile = replace(profiles.preset("pcie", 4), source="rack\N{NO-BREAK SPACE}2", confirmed=(("a key", (128, 256)),))
    assert tables.store({"a": TUNED}) and tables.store(links={"b": profile})
    assert tables.read(cache / "table.json") == ({"a": TUNED}, {"b": profile}, {})


def test_eight_writers_lose_nothing(cache):
    writers = [processes.context().Process(target=write_entries, args=(str(cache), i)) for i in range(8)]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join(200)
    assert [writer.exitcode for writer in writers] == [0] * 8
    assert len(tables.read(cache / "table.json").gemms) == 80


def test_an_interrupted_write_leaves_the_old_table(cache, monkeypatch):
    tables.store({"a": TUNED})
    monkeypatch.setattr(os, "fsync", lambda _: exec("raise KeyboardInterrupt"))
    with pytest.raises(KeyboardInterrupt):
        tables.store({"b": TUNED})
    assert list(tables.read(cache / "table.json").gemms) == ["a"]


@pytest.mark.parametrize(
    "content",
    [
        b"",
        HEAD.encode(),
        b"[1]",
        b'{"name": "foreign"}',
        b"\x80\x04pickle",
        b"[" * 100_000,
        HEAD.encode() + b', "gemms": 3}',
    ],
    ids=["empty", "cut", "list", "foreign", "binary", "deep", "section"],
)
def test_a_bad_file_costs_one_warning_and_is_kept(cache, content):
    (cache / "table.json").write_bytes(content)
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert [run_linear(*operands()).reason for _ in range(2)] == ["untuned default"] * 2
        assert tables.store({"a": TUNED})
    assert [str(cache / "table.json") in str(warning.message) for warning in caught] == [True]
    assert list(tables.read(cache / "table.json").gemms) == ["a"]
    assert [path.read_bytes() for path in cache.glob("*.bad")] == [content]


def test_a_later_releases_table_is_left_alone(cache):
    (cache / "table.json").write_text(text := '{"format": "tp-triton-table", "version": 2}')
    with pytest.warns(match="has version 2"):
        assert not tables.store({"a": TUNED})
    assert (cache / "table.json").read_text() == text


@pytest.mark.parametrize("entry", [None, {}, {"config": {"block_m": 7}}, {"use_cublas": "no"}, {"config": []}])
def test_a_bad_entry_loses_no_other(cache, entry):
    tables.store({"good": TUNED})
    document = json.loads((cache / "table.json").read_text())
    document["gemms"]["bad"] = document["links"]["bad"] = entry
    (cache / "table.json").write_text(json.dumps(document))
    with pytest.warns(match="table.json has 2 entries that are ignored"):
        assert tables.read(cache / "table.json") == ({"good": TUNED}, {}, {})


@pytest.mark.parametrize("change", [{"source": {}}, {"source": "\x1b[2J"}, {"confirmed": [[{}, [1]]]}, {"scatter": []}])
def test_a_link_that_a_layer_could_not_use_is_ignored(cache, change):
    fields = json.loads(profiles.preset("pcie", 2).encode()) | change
    (cache / "table.json").write_text(f'{HEAD}, "links": {{"a": {json.dumps(fields)}}}}}')
    with pytest.warns(match="has 1 entries that are ignored"):
        assert tables.loaded().link("a") is None


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_table_saved_on_windows_reads_the_same(cache, encoding):
    tables.store({"a": TUNED})
    path = cache / "table.json"
    path.write_text(path.read_text(), encoding, newline="\r\n")
    assert tables.read(path).gemms == {"a": TUNED}


def test_a_folder_that_cannot_be_written(cache, monkeypatch):
    (cache / "file").touch()  # permissions would not stop root
    monkeypatch.setenv("TP_TRITON_CACHE", str(cache / "file" / "folder"))
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert not tables.store({"a": TUNED}) and not tables.store({"b": TUNED})
        assert run_linear(*operands()).reason == "untuned default"
    assert ["folder/table.json cannot be written" in str(warning.message) for warning in caught] == [True]


def test_a_linked_table_stays_linked(cache):
    (cache / "shared").mkdir()
    (cache / "table.json").symlink_to(cache / "shared" / "team.json")
    tables.store({"a": TUNED})
    assert list(tables.read(cache / "shared" / "team.json").gemms) == ["a"]


def test_the_users_table_comes_before_a_shipped_one(cache, monkeypatch):
    key = tables.gemm_key(CARD, run_linear(*operands()).problem)
    monkeypatch.setattr(tables, "SHIPPED", cache / "shipped")
    tables.SHIPPED.mkdir()
    tables.store({key: TUNED})
    (cache / "table.json").rename(tables.SHIPPED / "card.json")
    assert run_linear(*operands())[2::2] == (TUNED.config, f"tuned, in {tables.SHIPPED / 'card.json'}")
    tables.store({key: TUNED._replace(use_cublas=True)})
    assert run_linear(*operands()).backend == "cublas"


def test_a_tuned_configuration_is_checked_again_at_each_call(cache):
    tables.store({tables.gemm_key(CARD, run_linear(*operands()).problem): TUNED})
    x, weight = operands()
    assert run_linear(x, weight).config == TUNED.config
    assert run_linear(x[:, :126], weight[:, :126]).config == TUNED.config  # TMA still takes it, with a ragged edge
    offset = torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x)
    for refused in (operands(126), (offset, weight)):
        assert not run_linear(*refused).config.tma


def test_a_configuration_past_the_cards_limits_is_passed_over(cache):
    huge = tables.Tuned(Config(256, 256, 256, 16, 8))
    tables.store({tables.gemm_key(CARD, run_linear(*operands()).problem): huge})
    assert run_linear(*operands()).reason == "untuned default"


def store_under(version, tuned, sms=None):
    problem = run_linear(*operands()).problem
    with mock.patch("triton.__version__", version):
        tables.store({tables.gemm_key(CARD, problem, sms): tuned})


def test_another_tritons_entry_is_a_starting_point_without_its_verdict_on_cublas(cache):
    store_under("3.5.0", TUNED._replace(use_cublas=True))
    reason = f"tuned under Triton 3.5.0, as a starting point, in {cache / 'table.json'}"
    assert run_linear(*operands())[2::2] == (TUNED.config, reason)
    assert run_linear(*operands(256)).reason == "untuned default"


def test_this_tritons_entry_comes_first_in_whichever_table(cache, monkeypatch):
    monkeypatch.setattr(tables, "SHIPPED", cache / "shipped")
    tables.SHIPPED.mkdir()
    store_under(triton.__version__, TUNED)
    (cache / "table.json").rename(tables.SHIPPED / "card.json")
    store_under("3.5.0", tables.Tuned(Config(32, 32, 32, 4, 2)))
    assert run_linear(*operands())[2::2] == (TUNED.config, f"tuned, in {tables.SHIPPED / 'card.json'}")


@pytest.mark.parametrize(("version", "config"), [("3.5.0", Config(256, 256, 256, 16, 8)), ("\x1b[2J", TUNED.config)])
def test_an_unfit_starting_point_is_passed_over(cache, version, config):
    store_under(version, tables.Tuned(config))
    assert run_linear(*operands()).reason == "untuned default"


@pytest.mark.parametrize("error", [RuntimeError("PassManager::run failed"), PTXASError("bad operand")], ids=type)
def test_an_entry_that_does_not_compile_is_tried_once(cache, monkeypatch, error):
    store_under("3.5.0", TUNED)
    launch, tried = matmul.launch_gemm, []

    def compile_and_launch(*arguments):
        tried.append(arguments[6])
        if arguments[6] == TUNED.config:
            raise error
        launch(*arguments)

    monkeypatch.setattr(matmul, "launch_gemm", compile_and_launch)
    monkeypatch.setattr(matmul, "_uncompilable", set())
    with pytest.warns(match=r"table.json, does not compile") as caught:
        assert [run_linear(*operands()).reason for _ in range(2)] == ["untuned default"] * 2
    assert len(caught) == tried.count(TUNED.config) == 1


def test_running_out_of_memory_is_not_blamed_on_the_table(cache):
    store_under("3.5.0", TUNED)
    with (
        mock.patch.object(matmul, "launch_gemm", side_effect=[torch.OutOfMemoryError("full")]),
        pytest.raises(torch.OutOfMemoryError),
    ):
        run_linear(*operands())
    assert run_linear(*operands()).config == TUNED.config


@pytest.mark.parametrize(("blocks_per_sm", "beside"), [(1, "tuned on all SMs, as a starting"), (2, "untuned default")])
def test_a_table_of_the_first_release_serves_both_kinds_of_gemm(cache, blocks_per_sm, beside):
    config = dict(block_m=64, block_n=32, block_k=32, warps=4, stages=2, blocks_per_sm=blocks_per_sm)
    gemms = {f"{CARD.name}|triton {triton.__version__}|bfloat16|NT|none|128x128x128": {"config": config}}
    (cache / "table.json").write_text(f'{HEAD}, "gemms": {json.dumps(gemms)}}}')
    x, weight = operands()
    assert run_linear(x, weight).config == Config(**config)
    with tp.explain() as trace:
        matmul.matmul(x, weight.T, out := x.new_empty(80, 48), spare_sms=1)
    assert_equal(out, x @ weight.T)
    assert trace.gemms[0].reason.startswith(beside)


def test_an_entry_tuned_beside_a_transfer_is_a_starting_point_alone(cache):
    store_under(triton.__version__, TUNED, CARD.sms - 1)
    assert run_linear(*operands()).reason.startswith("tuned for overlap with a transfer, as a starting point")


def test_the_carve_out_is_read_at_each_call_and_rules_out_cublas(cache):
    store_under(triton.__version__, TUNED._replace(use_cublas=True))
    with carved_out(1):
        choice = run_linear(*operands())
    assert (choice.config, choice.sms) == (TUNED.config, CARD.sms - 1) and "carve-out takes 1 SMs" in str(choice)
    with carved_out(1000):
        assert run_linear(*operands()).sms == 1
    assert run_linear(*operands()).backend == "cublas"


def test_token_counts_make_few_keys_and_few_kernels():
    card = CARDS["sm90"]
    for layout in ("NT", "NN", "TN"):
        sizes = [(4096, 8192, tokens) if layout == "TN" else (tokens, 4096, 8192) for tokens in range(1, 4097)]
        problems = [Problem(*shape, "bfloat16", layout) for shape in sizes]
        assert len({tables.gemm_key(card, problem) for problem in problems}) == 9
        configs = {defaults(problem, card, card.sms)[0] for problem in problems}
        assert len({replace(config, split_k=min(2, config.split_k)) for config in configs}) <= 9


@pytest.mark.filterwarnings("error")
def test_the_manuals_example_and_the_shipped_tables_read_cleanly(cache):
    manual = (Path(__file__).parents[2] / "docs" / "commands.md").read_text()
    (cache / "table.json").write_text(manual.split("```json")[1].split("```")[0])
    for path in [cache / "table.json", *tables.SHIPPED.glob("*.json")]:
        assert all(tuned.us > 0 for tuned in tables.read(path).gemms.values())
    assert [len(section) for section in tables.read(cache / "table.json")] == [1, 1, 1]
