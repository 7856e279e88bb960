"""Timing a link when its group first opens. The ranks and their collectives are real, and the clocks are stand-ins."""

import time
import warnings
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import tp_triton as tp
from tests.comm.test_link_capped import as_if_nccl
from tests.nn.test_mlp import integer_pair
from tests.support.helpers import (
    DEVICE,
    assert_equal,
    assert_exactly_dense,
    carved_out,
    deterministic,
    fresh_mesh,
    integers,
)
from tests.test_timer import Card as Clocks
from tests.tuning.test_link import table_in
from tp_triton.comm import agreement, collectives, machine, measuring
from tp_triton.comm.groups import link_named, locate
from tp_triton.compute import backend, first_use, matmul, race
from tp_triton.kernels.config import Card
from tp_triton.kernels.device import INTERPRETER
from tp_triton.models.sizes import Sizes
from tp_triton.schedule import chunks, profiles, tables
from tp_triton.tuning.shard import Shard

pytestmark = pytest.mark.fallback
on_cpus = pytest.mark.skipif(DEVICE == "cuda", reason="gloo stands in for NCCL")

H100, SIZES = Card("H100", 90, 132, 0), (2**10, 2**12, 2**14, 2**16)
NODE = machine.Machine(H100, 2, 1, 18, "nccl")
CUBLAS_US, BESIDE_US, CAP = 200.0, 250.0, 1.5
QUEUED_US, HOST_US = measuring.queued_us, measuring.host_us


class Bench:
    """A machine whose link takes `latency_us` and then `us_per_kib`, on which this rank is `slowdown` times as slow."""

    def __init__(self, us_per_kib=1.0, latency_us=10.0, slowdown=1.0, before=lambda sent: None, **machine):
        self.us_per_kib, self.latency_us, self.slowdown = us_per_kib, latency_us, slowdown
        self.before, self.machine = before, machine
        self.now, self.sent, self.timed, self.spare_sms, self.group = 0.0, [], [], [], None

    def start(self, kind, out, source, group, watch, real=collectives.start):
        self.before(sent := (kind, source.nbytes, group is not self.group))
        self.sent.append(sent)
        return real(kind, out, source, group, watch)

    def matmul(self, *operands, spare_sms, real=measuring.matmul):
        self.spare_sms.append(spare_sms)
        real(*operands, spare_sms=spare_sms)

    def link_us(self, kind, nbytes, capped):
        us = self.latency_us + self.us_per_kib * nbytes / 1024 * (CAP if capped else 1)
        return us if kind == "all_reduce" else us / 2

    def timer(self, call, device):
        sends, gemms = len(self.sent), len(self.spare_sms)
        call()
        self.timed.append(sent := self.sent[sends:])
        link_us = sum(self.link_us(*each) for each in sent)
        us = BESIDE_US if len(self.spare_sms) > gemms else link_us or CUBLAS_US
        self.now += 8e-6 * self.slowdown * max(us, link_us)
        return self.slowdown * us

    def host_us(self, call):
        sends = len(self.sent)
        call()
        return self.slowdown * (60.0 if len(self.sent) > sends else 20.0)

    @contextmanager
    def opening(self, mesh, folder, nccl=True):
        """Yields a new mesh of this machine, whose group has not opened yet, as in a new run."""
        survey, clock = machine.survey, SimpleNamespace(monotonic=lambda: self.now)
        found = {"card": H100, "nvlinks": 18} | self.machine
        with (
            table_in(folder),
            as_if_nccl() if nccl else nullcontext(),
            mock.patch.object(machine, "survey", lambda *arguments: survey(*arguments)._replace(**found)),
            mock.patch.object(collectives, "start", self.start),
            mock.patch.multiple(measuring, queued_us=self.timer, host_us=self.host_us, matmul=self.matmul),
            mock.patch.multiple(measuring, time=clock, MESSAGE_BYTES=SIZES),
            fresh_mesh(mesh) as fresh,
        ):
            self.group = fresh.get_group()
            yield fresh

    def run(self, mesh, folder, nccl=True):
        """The profile that the group opens with. All ranks must have it, and must have sent the same messages."""
        with self.opening(mesh, folder, nccl) as fresh:
            profile = link_named(locate(fresh)[0]).profile
            assert_exactly_dense(*integer_pair(fresh, 9, chunks=2), integers(6, 8))
        first, *others = agreement.exchange(mesh.get_group(), (profile.encode(), self.sent), "the test")
        assert others == [first] * len(others)
        return profile


def stored(folder):
    return tables.read(folder / "table.json").links


@on_cpus
@pytest.mark.ranks(2, 4)
def test_a_group_measures_once_and_goes_by_its_slowest_rank(mesh, tmp_path):
    first, later, slowest = Bench(slowdown=1 + mesh.get_rank()), Bench(us_per_kib=9), mesh.size()
    profile = first.run(mesh, tmp_path)
    for name, (kind, capped) in measuring._CURVES.items():
        assert getattr(profile, name) == tuple((size, slowest * first.link_us(kind, size, capped)) for size in SIZES)
    assert (profile.launch_us, profile.collective_launch_us) == (20 * slowest, 60 * slowest)
    # On CPUs the GEMM has 64 rows for each SM that it runs on, and sides of 16.
    assert profile.tflops == pytest.approx(2 * 64 * 132 * 16 * 16 / (slowest * CUBLAS_US) / 1e6)
    assert profile.beside_rate == pytest.approx(CUBLAS_US / BESIDE_US) and set(first.spare_sms) == {16}
    assert all(capped for _, _, capped in first.timed[-1])
    assert sum(first.link_us(*sent) for sent in first.timed[-1]) > BESIDE_US  # the GEMM is never alone
    assert stored(tmp_path) == {f"H100|{mesh.size()} ranks|1 hosts|nccl|18 NVLinks": profile}
    assert later.run(mesh, tmp_path) == profile and not later.timed


@on_cpus
def test_overlap_is_chosen_only_where_it_beats_cublas_and_the_uncapped_link(mesh, tmp_path):
    """The two machines are the same in one chunk. On the second, our GEMM beside a transfer has a third of the rate."""
    for beside_us, cut in [(1e-2, True), (3e-2, False)]:
        with (
            mock.patch.dict(globals(), CUBLAS_US=1e-2, BESIDE_US=beside_us, CAP=1),
            Bench(us_per_kib=0.005, latency_us=0.05).opening(mesh, tmp_path / str(cut)) as fresh,
        ):
            profile = link_named(locate(fresh)[0]).profile
        work = Shard(Sizes(8192, 8192, 64, 64, 128, 1, 0, "gelu", False, True, "layer"), 2, torch.bfloat16).work("mlp")
        schedule = chunks.plan(work, 8192, None, profile)
        assert (len(schedule.sizes) > 1) == cut and measuring.SOURCE in schedule.reason


@on_cpus
@pytest.mark.parametrize("slow", [(0, 1), (1,)], ids=["on all ranks", "on one"])
def test_a_slow_link_is_measured_only_as_far_as_the_time_allows(mesh, slow, tmp_path):
    bench = Bench(us_per_kib=2000 if mesh.get_rank() in slow else 1)
    profile = bench.run(mesh, tmp_path)
    assert [size for size, _ in profile.capped] == list(SIZES[:3]) and bench.now < measuring.SECONDS
    assert profile.link_us("all_reduce", 2**20) == pytest.approx(2000 * 1024, rel=0.01)
    assert list(stored(tmp_path).values()) == [profile]


@on_cpus
def test_a_curve_that_shows_only_latency_is_not_kept(mesh, tmp_path):
    with pytest.warns(match="the time ran out at 1,024 bytes"):
        profile = (bench := Bench(latency_us=20_000)).run(mesh, tmp_path)
    assert "not measured" in profile.source and not stored(tmp_path) and bench.now < measuring.SECONDS


OBJECTIONS = {
    "a CUDA graph is being captured": lambda: mock.patch.object(measuring, "capturing", lambda: True),
    "deterministic algorithms are on": deterministic,
    "100 MiB are free": lambda: mock.patch.object(measuring, "_free_bytes", lambda _: 100 * 2**20),
}


@on_cpus
@pytest.mark.parametrize("reason", OBJECTIONS)
def test_one_rank_that_may_not_time_stops_all_and_the_table_still_counts(mesh, reason, tmp_path):
    def run():
        with OBJECTIONS[reason]() if mesh.get_rank() == 1 else nullcontext(), warnings.catch_warnings(action="error"):
            profile = (bench := Bench()).run(mesh, tmp_path)
        assert not bench.timed
        return profile

    assert f"not measured (rank 1: {reason}" in run().source and not stored(tmp_path)
    assert Bench().run(mesh, tmp_path) == run()


@on_cpus
@pytest.mark.parametrize("found", [{"card": None}, {"shared": True}, {"backend": "mpi"}], ids=str)
def test_cpus_shared_gpus_and_other_backends_are_not_timed(mesh, found, tmp_path):
    (bench := Bench(**found)).run(mesh, tmp_path)
    assert not bench.timed and not stored(tmp_path)


@on_cpus
@pytest.mark.parametrize("holders", [(0,), (1,), (0, 1)])
@pytest.mark.parametrize("key", [NODE.key, tables.link_key(H100, 2, 1)], ids=["measured", "released tune's"])
def test_any_ranks_table_spares_all_of_them_the_measuring(mesh, holders, key, tmp_path):
    folder, theirs = tmp_path / str(mesh.get_rank()), profiles.preset("pcie", 2)
    if mesh.get_rank() in holders:
        with table_in(folder):
            tables.store(links={key: replace(theirs, source=f"rank {mesh.get_rank()}'s")})
    assert (bench := Bench()).run(mesh, folder) == replace(theirs, source=f"rank {holders[0]}'s") and not bench.timed


@on_cpus
def test_other_wires_hosts_backends_and_settings_are_measured_apart(mesh, tmp_path):
    for found in ({}, {"hosts": 2}, {"nvlinks": 0}, {"settings": "NCCL_P2P_DISABLE=1"}):
        assert Bench(**found).run(mesh, tmp_path).capped
    on_gloo = Bench().run(mesh, tmp_path, nccl=False)
    assert on_gloo.source == measuring.SOURCE and not on_gloo.capped and len(stored(tmp_path)) == 5


@on_cpus
def test_a_group_that_was_second_to_store_goes_by_the_first(mesh, tmp_path):
    theirs = replace(profiles.preset("pcie", 2), source="another group's")

    def meanwhile(sent):
        if mesh.get_rank() == 0 and sent == ("all_reduce", SIZES[-1], False):
            tables.store(links={NODE.key: theirs})

    assert Bench(before=meanwhile).run(mesh, tmp_path) == theirs == stored(tmp_path)[NODE.key]


@on_cpus
def test_a_table_that_cannot_be_written_costs_only_the_measuring(mesh, tmp_path):
    (tmp_path / "file").touch()
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert Bench().run(mesh, tmp_path / "file" / "cache").source == measuring.SOURCE
    assert sum("cannot be written" in str(warning.message) for warning in caught) == (mesh.get_rank() == 0)


@on_cpus
def test_the_callers_generator_and_modes_are_neither_used_nor_changed(mesh, tmp_path):
    state = torch.get_rng_state()
    with Bench().opening(mesh, tmp_path) as fresh, tp.explain() as trace:
        with torch.device("meta"), torch.inference_mode(), torch.autocast("cpu", torch.float16), carved_out(32):
            profile = link_named(locate(fresh)[0]).profile
        assert not trace.events
        assert_equal(torch.get_rng_state(), state)
        tp.linear(torch.ones(2, 2), torch.ones(2, 2))
    assert len(trace.gemms) == 1 and profile.beside_rate == pytest.approx(CUBLAS_US / BESIDE_US)


def failing_on_rank_1(mesh, at):
    def before(sent):
        if mesh.get_rank() == 1 and sent == at:
            raise RuntimeError("NCCL failed")

    return before


@on_cpus
@pytest.mark.parametrize("fault", ["memory", "timer", "capped"])
def test_a_failure_on_one_rank_that_leaves_the_group_in_step_costs_only_the_profile(mesh, fault, tmp_path):
    guilty, bench = mesh.get_rank() == 1, Bench()
    if fault == "memory" and guilty:
        bench.matmul = mock.Mock(side_effect=torch.OutOfMemoryError("full"))
    if fault == "timer" and guilty:
        bench.slowdown = float("nan")
        bench.host_us = Bench().host_us
    if fault == "capped":
        bench.before = failing_on_rank_1(mesh, ("reduce_scatter", SIZES[1], True))
    with bench.opening(mesh, tmp_path) as fresh:
        with pytest.warns(match=r"could not time the link .* \(rank 1: .*(full|gave nan|NCCL failed)"):
            link = link_named(locate(fresh)[0])
        assert (link.capped is None) == (fault == "capped") and "not measured" in link.profile.source
        assert_exactly_dense(*integer_pair(fresh, 9, chunks=2), integers(6, 8))
    assert not stored(tmp_path)


@on_cpus
def test_a_collective_that_one_rank_skips_on_the_users_communicator_raises_on_all_and_for_good(mesh, tmp_path):
    bench = Bench(before=failing_on_rank_1(mesh, ("all_reduce", SIZES[1], False)))
    with bench.opening(mesh, tmp_path) as fresh, mock.patch.object(measuring, "_GRACE_SECONDS", 0.2):
        for _ in range(2):
            with pytest.raises(RuntimeError, match=r"timed its link \(rank 1: RuntimeError: NCCL failed\)"):
                tp.ParallelMLP(4, mesh=fresh)(integers(2, 4))
        if mesh.get_rank() == 1:  # or the test could not destroy the group
            torch.distributed.all_reduce(torch.zeros(SIZES[1] // 2, dtype=torch.bfloat16), group=fresh.get_group())


@on_cpus
def test_with_real_clocks_it_gives_a_profile_that_the_table_keeps(mesh, tmp_path):
    with (
        Bench().opening(mesh, tmp_path) as fresh,
        mock.patch.multiple(measuring, queued_us=QUEUED_US, host_us=HOST_US, time=time, SECONDS=1e6),
    ):
        profile = link_named(locate(fresh)[0]).profile
    assert profile.source == measuring.SOURCE and stored(tmp_path) == {NODE.key: profile}


@on_cpus
def test_the_gemm_beside_the_transfer_is_our_kernel_after_its_own_first_use(mesh, tmp_path):
    with (
        Bench(card=INTERPRETER).opening(mesh, tmp_path, nccl=False) as fresh,
        mock.patch.object(backend, "ON_CPU", backend.TRITON),
        mock.patch.object(first_use, "TRUSTING", False),
        mock.patch.object(matmul, "launch_gemm", wraps=matmul.launch_gemm) as launch,
        mock.patch.object(race, "launch", wraps=race.launch) as checked,
    ):
        profile = link_named(locate(fresh)[0]).profile
    assert profile.source == measuring.SOURCE and {call.args[7] for call in launch.mock_calls} == {3}
    assert any(agreement.exchange(mesh.get_group(), checked.called, "the test"))


def test_on_a_gpu_a_timing_has_the_devices_time_and_not_the_hosts():
    """A call takes the host 40 us and the card 10."""
    card = Clocks()

    def event(enable_timing):
        made = card.event(enable_timing)
        made.synchronize = card.wait
        return made

    def call():
        card.cached = False
        card.call()

    assert callable(torch.cuda._sleep)
    with mock.patch.multiple(torch.cuda, Event=event, _sleep=lambda cycles: card.queue(cycles / 2000)):
        assert measuring.queued_us(call, torch.device("cuda")) == pytest.approx(10)
    with mock.patch.object(measuring, "time", SimpleNamespace(perf_counter=lambda: card.host_us / 1e6)):
        assert measuring.host_us(call) == pytest.approx(40)


@pytest.mark.parametrize(("sms", "ranks"), [(132, 2), (188, 2), (108, 8)])
def test_on_a_gpu_the_scratch_tensors_take_under_400_mib(sms, ranks):
    probe = measuring._Probe.__new__(measuring._Probe)
    probe.device, probe.link, probe.scratch = SimpleNamespace(type="cuda"), SimpleNamespace(ranks=ranks), {}
    probe.sms, probe.spare_sms = sms, 16

    def meta(*shape, dtype, empty=torch.empty, **_):
        return empty(shape, dtype=dtype, device="meta")

    with (
        mock.patch.multiple(torch, zeros=meta, randn=meta, empty=meta, mm=mock.Mock(), Generator=mock.Mock()),
        mock.patch.object(measuring, "matmul") as ours,
    ):
        probe._prepare(measuring.MESSAGE_BYTES[-1])
    assert 2**27 < sum(tensor.nbytes for tensor in probe.scratch.values()) < 400 * 2**20
    assert ours.call_args.args[2].numel() == 4 * (sms - 16) * 128 * 256  # whole waves


@pytest.mark.gpu
def test_the_real_timer_runs_the_call():
    count = torch.zeros(1, device="cuda")
    assert measuring.queued_us(lambda: count.add_(1), count.device) > 0 and count.item() == 8
