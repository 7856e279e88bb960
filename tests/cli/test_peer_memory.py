"""Peer memory in the schedule, the tuning table and the three commands."""

import json
import os
import time
from dataclasses import replace
from unittest import mock

import pytest
import torch

import tp_triton as tp
from bench.common.shapes import HEADLINE
from tests.support.helpers import fresh_mesh
from tests.support.peers import asking_for, link_of, on_cpus
from tests.tuning.test_link import SHARD, machine_of, table_in
from tp_triton.cli import check, tune
from tp_triton.cli.main import main
from tp_triton.comm import machine
from tp_triton.comm.peer import memory
from tp_triton.schedule import chunks as schedule
from tp_triton.schedule import profiles, tables, transports
from tp_triton.schedule.ways import Way
from tp_triton.tuning import link, peer, tuner

NVLINK = profiles.preset("nvlink", 8)
SIZES = (2**12, 2**14, 2**16)


def estimate(capsys, *words):
    assert main(["estimate", "--hidden", "8192", *map(str, words), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(("tokens", "least"), [(512, 1.2), (2048, 1.3), (8192, 1.35)])
def test_the_estimate_is_over_one_chunk_on_nccl(tokens, least, capsys):
    plain, ours = (estimate(capsys, "--tokens", tokens, "--transport", way)["modelled"] for way in ("nccl", "peer"))
    assert ours["serial_ms"] == plain["serial_ms"] >= ours["newer_nccl"]["serial_ms"] > ours["overlapped_ms"]
    assert ours["serial_ms"] / ours["overlapped_ms"] >= least
    assert (plain["transports"][-1], ours["transports"][-1]) == ("nccl", "peer")
    assert main(["estimate", "--hidden", "8192", "--tokens", str(tokens), "--transport", "peer"]) == 0
    assert "one chunk on a newer NCCL" in capsys.readouterr().out


def test_the_estimate_says_where_peer_memory_cannot_help(capsys):
    assert "do not fit the peer buffer" in estimate(capsys, "--tokens", 2**15, "--transport", "peer")["warnings"][0]
    assert estimate(capsys, "--link", "pcie", "--transport", "auto")["modelled"]["transports"] == ["nccl"] * 2
    assert estimate(capsys, "--tp", 1, "--transport", "peer")["warnings"] == []
    for words in (["--tp", "32"], ["--link", "infiniband"]):
        assert main(["estimate", "--hidden", "8192", "--transport", "peer", *words]) == 2
        assert "up to 16 ranks on one host" in capsys.readouterr().err


def test_each_way_of_cutting_an_mlp_wins_somewhere_and_set_chunks_cut_both_gemms():
    profile, work = transports.in_use(NVLINK, "peer", 2**30, multicast=True), HEADLINE.work("mlp")
    found = {schedule.plan(work, 256 * step, None, profile).way for step in range(1, 65)}
    assert found == {Way(True), Way(True, True)}
    assert {schedule.plan(work, 256 * step, 2, profile).way for step in range(1, 65)} == {Way(True)}


def test_a_table_keeps_peer_memorys_curves_and_not_the_users_settings(cache):
    stored = replace(NVLINK, peer=transports.assumed_peer(NVLINK, True))
    tables.store(links={"plain": NVLINK, "both": transports.in_use(stored, "peer", 2**20)})
    assert tables.read(tables.user_path()).links == {"plain": NVLINK, "both": stored}
    document = json.loads(tables.user_path().read_text())
    assert document["version"] == 1 and "peer" not in document["links"]["plain"]


@pytest.mark.parametrize(
    "change",
    [
        dict(sms=0),
        dict(sms=33),
        dict(multicast="yes"),
        dict(all_reduce=[[1, 1]]),
        dict(source="a\x1b"),
        dict(always=True),
    ],
    ids=str,
)
def test_a_bad_peer_entry_is_ignored_with_a_warning(change, cache):
    tables.store(links={"both": replace(NVLINK, peer=transports.assumed_peer(NVLINK, True))})
    document = json.loads(tables.user_path().read_text())
    document["links"]["both"]["peer"] |= change
    tables.user_path().write_text(json.dumps(document))
    with pytest.warns(UserWarning, match="1 entries that are ignored"):
        assert tables.read(tables.user_path()).links == {}


def peer_wins_under_32_kib(call):
    with tp.explain() as trace:
        call()
    costs = [(10 if m.nbytes < 2**15 else 1000) if m.transport == "peer" else 100 for m in trace.collectives]
    return float(sum(costs) or 1)


def crashes_in_the_second_child(call):
    with tp.explain() as trace:
        call()
    if torch.distributed.get_rank() and any(message.transport == "peer" for message in trace.collectives):
        os.kill(os.getpid(), 11)
    return 1.0


def hangs(call):
    time.sleep(1e6)


def tuned(mesh, folder, timer, transport):
    with (
        table_in(folder),
        asking_for("auto"),
        fresh_mesh(mesh) as fresh,
        mock.patch.object(tuner, "tune", lambda *_: []),
        mock.patch.object(link.measure_link, "__defaults__", (SIZES,)),
        mock.patch.object(peer.try_in_children, "__defaults__", (SIZES,)),
    ):
        report = tune.on_ranks(SHARD, [256], fresh, timer, transport)
        return report, machine_of(fresh).stored(), link_of(fresh).buffer


@on_cpus
@pytest.mark.fallback
@pytest.mark.long
def test_tune_stores_where_peer_memory_won_and_auto_then_uses_it_there(mesh, tmp_path):
    report, stored, _ = tuned(mesh, tmp_path, peer_wins_under_32_kib, "auto")
    assert report["passed"] and [bool(point["wins"]) for point in report["peer"]["link"]] == [True, True, False]
    assert "*10" in tune.render(report) and "mlp, by peer memory, last GEMM chunked" in tune.render(report)
    assert {key.split("|")[0] for key, _ in stored.confirmed} >= {"mlp", "mlp+peer", "block", "block+peer"}
    with asking_for("auto"), fresh_mesh(mesh) as fresh, mock.patch.object(machine, "agreed_profile", lambda *_: stored):
        layer = tp.ParallelMLP(16, 32, mesh=fresh)
        for tokens, transport in [(8, "peer"), (256, "peer"), (1024, "gloo")]:
            with tp.explain() as trace:
                layer(torch.ones(tokens, 16))
            assert {message.transport for message in trace.collectives} == {transport}
            assert ("measured fastest" in trace.schedules[0].reason) == (tokens == 256)


@on_cpus
@pytest.mark.fallback
@pytest.mark.parametrize("transport", ["auto", "peer"])
def test_a_crash_costs_only_the_child_processes(mesh, transport, tmp_path):
    report, stored, buffer = tuned(mesh, tmp_path, crashes_in_the_second_child, transport)
    assert report["passed"] == (transport == "auto") and stored.peer is None and buffer is None
    assert "Peer memory cannot be used: rank 1: its child process was killed by SIGSEGV" in tune.render(report)


@on_cpus
def test_children_that_hang_are_stopped(mesh):
    with mock.patch.object(peer, "PATIENCE_SECONDS", 1), pytest.raises(memory.Unusable, match="within 1 s"):
        peer.try_in_children(mesh, 2**20, hangs)


@pytest.mark.slow
def test_the_check_passes_over_peer_memory(capfd):
    assert main(["check", "--tp", "2", "--transport", "peer", "--json"]) == 0
    report = json.loads(capfd.readouterr().out)
    messages = [
        event for each in report["checks"].values() for phase in each["collectives"].values() for event in phase
    ]
    assert {event["transport"] for event in messages} == {"peer"} and report["peer"]["bytes"] == 384 << 20
    assert "passed its self-test" in check.render(report) and "all_reduce by peer memory" in check.render(report)
    assert "TP_TRITON_TRANSPORT" not in os.environ


@on_cpus
@pytest.mark.fallback
def test_the_check_fails_if_peer_memory_was_asked_for_and_cannot_be_used(mesh):
    with asking_for(), fresh_mesh(mesh) as fresh, mock.patch.object(memory, "MAX_RANKS", 1), pytest.warns(UserWarning):
        report = check.on_ranks(None, "float32", fresh)
    assert not report["passed"] and all(each["passed"] for each in report["checks"].values())
    assert "Peer memory cannot be used: it joins up to 1 ranks" in check.render(report)
