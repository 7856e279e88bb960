"""Tuning on real ranks, where a choice that one rank makes alone would leave the others waiting."""

import os
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import tp_triton as tp
from tests.support.helpers import randn
from tests.support.ranks import DEVICE
from tp_triton.cli import tune as command
from tp_triton.comm import agreement, machine
from tp_triton.comm.groups import link_named
from tp_triton.kernels.config import Config
from tp_triton.kernels.device import card_of
from tp_triton.models.sizes import Sizes
from tp_triton.schedule import chunks as schedule
from tp_triton.schedule import profiles, tables
from tp_triton.tuning import link, tuner
from tp_triton.tuning.shard import Shard

SHARD = Shard(Sizes(16, 32, 2, 2, 8, 1, 0, "gelu", False, True, "layer"), 2, torch.float32)
CARD, PROFILE = card_of(torch.device(DEVICE)), profiles.preset("pcie", 2)


@contextmanager
def table_in(folder):
    with mock.patch.dict(os.environ, TP_TRITON_CACHE=str(folder)):
        tables.loaded.cache_clear()
        yield
    tables.loaded.cache_clear()


def by_chunks(cost):
    """A timer that runs the call, and charges `cost(its chunk sizes)`."""

    def timer(call):
        with tp.explain() as trace:
            call()
        return cost(trace.schedules[0].sizes if trace.schedules else ())

    return timer


def machine_of(mesh):
    return machine.survey(mesh.get_group(), DEVICE)._replace(card=CARD)


@contextmanager
def layer_as_on_a_gpu(mesh, kind, *sizes, **options):
    """Only groups of GPUs read the table, and a group agrees once."""
    layer = kind(*sizes, mesh=mesh, device=DEVICE, **options)
    profile = machine.agreed_profile(mesh.get_group(), machine_of(mesh))
    with link_named(layer.group).under(profile):
        yield layer


@pytest.mark.fallback
@pytest.mark.ranks(2, 3)
def test_the_curve_is_the_slowest_ranks(mesh):
    def timer(call):
        with tp.explain() as trace:
            call()
        kind, nbytes = trace.collectives[0][:2] if trace.collectives else ("a GEMM", 1)
        return nbytes * (1 + mesh.get_rank()) / (1 if kind == "all_reduce" else 2)

    found, count = link.measure_link(mesh, PROFILE, timer, (600, 6000)), mesh.size()
    assert found.all_reduce == ((600, 600 * count), (6000, 6000 * count))
    assert found.scatter == ((600, 300 * count), (6000, 3000 * count))


@pytest.mark.fallback
def test_the_slowest_rank_picks_the_schedule(mesh):
    times = {(384,): (50, 50), (128, 256): (10, 60), (256, 128): (40, 30)}
    row = link.race(mesh, SHARD, "mlp", 384, list(times), PROFILE, by_chunks(lambda s: times[s][mesh.get_rank()]))
    assert (row["chunks"], row["us"], row["one_chunk_us"]) == ([256, 128], 40, 50)


@pytest.mark.fallback
def test_the_link_is_left_the_sms_that_the_slowest_rank_does_best_with(mesh):
    times, tried = {4: (90, 10), 8: (10, 80), 16: (60, 60), 24: (50, 40), 32: (55, 55)}, []

    def call(shard, layer, inputs, group):
        profile = link_named(group).profile
        tried.append(profile.link_sms)
        return lambda: times[profile.link_sms][mesh.get_rank()]

    with mock.patch.object(Shard, "call", call):
        assert link.measure_link_sms(mesh, SHARD, 2047, PROFILE, lambda call: call()) == PROFILE and not tried
        for sms, expected in [(132, 24), (64, 16)]:
            profile = replace(PROFILE, sms=sms, link_sms=1)
            assert link.measure_link_sms(mesh, SHARD, 2048, profile, lambda call: call()).link_sms == expected


def test_a_table_that_another_host_cannot_write_fails_the_command(mesh):
    with (
        mock.patch.object(command.socket, "gethostname", lambda: f"host {mesh.get_rank()}"),
        mock.patch.object(tables, "store", lambda links: mesh.get_rank() == 0),
        mock.patch.object(tuner, "tune", lambda *_: []),
        mock.patch.object(link.measure_link, "__defaults__", ((1024, 4096),)),
    ):
        report = command.on_ranks(SHARD, [8], mesh, lambda call: 1.0)
    assert not report["passed"] and "NOT SAVED" in command.render(report)


@pytest.mark.fallback
def test_a_trial_that_raises_on_one_rank_is_dropped_by_both(mesh):
    def cost(sizes):
        if len(sizes) == broken and mesh.get_rank() == 1:
            raise torch.OutOfMemoryError("full")
        return 100 / len(sizes)

    broken, options = 3, [(128, 128, 128), (256, 128)]
    row = link.race(mesh, SHARD, "block", 384, options, PROFILE, by_chunks(cost))
    assert (row["chunks"], row["rejected"]) == ([256, 128], {"[128, 128, 128]": "rank 1 raised OutOfMemoryError: full"})
    broken = 1
    with pytest.raises(RuntimeError, match="does not run at 384 tokens: rank 1 raised"):
        link.race(mesh, SHARD, "block", 384, options, PROFILE, by_chunks(cost))


@pytest.mark.parametrize("holder", [0, 1])
def test_one_rank_with_a_table_and_one_without(mesh, holder, tmp_path):
    with table_in(tmp_path / str(mesh.get_rank())):
        if mesh.get_rank() == holder:
            profile = replace(PROFILE, confirmed=((schedule.key(SHARD.work("mlp"), 256), (128, 128)),))
            gemms = dict.fromkeys(
                tuner.problems(SHARD, [256], CARD, profile), tables.Tuned(Config(64, 64, 16, 4, 2), True)
            )
            tables.store(gemms, {tables.link_key(CARD, 2, 1): profile})
        with layer_as_on_a_gpu(mesh, tp.ParallelMLP, 16, 32) as layer, tp.explain() as trace:
            layer(randn(256, 16).requires_grad_()).sum().backward()
    mine, theirs = agreement.exchange(mesh.get_group(), trace.collectives, "the test")
    assert mine == theirs and len(mine) == 3
    assert any(gemm.backend == "cublas" for gemm in trace.gemms) == (mesh.get_rank() == holder)


@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_a_layer_then_takes_the_measured_schedule(mesh, sequence_parallel, tmp_path):
    with (
        table_in(tmp_path),
        mock.patch.object(tuner, "candidates", lambda *_: [Config(128, 32, 32, 4, 2)]),
        mock.patch.object(link.measure_link, "__defaults__", ((1024, 4096),)),
    ):
        timer = by_chunks(lambda sizes: 100 / (1 + len(sizes)))
        report = command.on_ranks(SHARD._replace(sequence_parallel=sequence_parallel), [256], mesh, timer)
        dist.barrier(mesh.get_group())
        built = layer_as_on_a_gpu(mesh, tp.ParallelBlock, 16, 2, 32, sequence_parallel=sequence_parallel)
        tokens = 256 // (1 + sequence_parallel)
        with built as block, tp.explain() as trace, torch.no_grad():
            block(randn(1, tokens, 16))
    assert trace.schedules[-1] == ("block", (tokens // 2,) * 2, "measured fastest by tp-triton tune")
    assert all(gemm.reason.startswith("tuned") for gemm in trace.gemms if gemm.problem.n == 16)
    assert report["passed"] and command.render(report).count("1.50x") == 3
