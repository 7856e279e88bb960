"""The capped communicator. Without GPUs, a real gloo backend stands where NCCL's would, and all else is the same."""

import os
import threading
import warnings
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from datetime import timedelta
from functools import cache
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

import tp_triton as tp
from tests.nn.test_mlp import integer_pair
from tests.support.helpers import DEVICE, assert_exactly_dense, fresh_mesh, integers
from tp_triton import private
from tp_triton.comm import collectives, graphs, groups, nccl
from tp_triton.comm.groups import link_named
from tp_triton.comm.link import Link
from tp_triton.schedule import profiles

pytestmark = [pytest.mark.fallback, pytest.mark.skipif(DEVICE == "cuda", reason="test_streams_gpu has the real one")]


@contextmanager
def as_if_nccl(before=lambda: None):
    """Yields the SMs that each communicator was asked for."""
    asked = []

    def backend(store, group, device, sms):
        asked.append(sms)
        before()
        return dist.ProcessGroupGloo(store, group.rank(), group.size(), timedelta(seconds=30))

    with (
        mock.patch.multiple(nccl, carries=lambda *_: True, _backend=backend, TRIAL_BYTES=(4, 512, 2048)),
        mock.patch.object(profiles, "assumed", lambda _, ranks, *__: profiles.preset("nvlink", ranks)),
    ):
        yield asked


def carriers(ours, dense):
    """For each collective of a training step: whether it ran beside compute, and the group that carried it."""
    with mock.patch.object(collectives, "start", wraps=collectives.start) as start, tp.explain() as trace:
        assert_exactly_dense(ours, dense, integers(6, 8), ours)
    return [(sent.overlapped, call.args[3]) for sent, call in zip(trace.collectives, start.mock_calls)]


def test_destroying_a_group_first_resets_the_graphs_that_hold_its_collectives(mesh):
    """NCCL would wait for them for ever."""
    events, shut_down = [], dist.ProcessGroup.shutdown

    class Graph:
        def capture_end(self):
            events.append("end")

        def reset(self):
            events.append(self)

    def shutdown(group):
        events.append("shutdown")
        shut_down(group)

    with (
        mock.patch("torch.cuda.CUDAGraph", Graph),
        mock.patch.object(dist.ProcessGroup, "shutdown", shutdown),
        mock.patch.object(graphs, "_wrap_methods", cache(graphs._wrap_methods.__wrapped__)),
        fresh_mesh(mesh) as fresh,
    ):
        ours, unrelated, (mlp, _) = Graph(), Graph(), integer_pair(fresh, 9)
        with mock.patch("tp_triton.comm.link.capturing", return_value=True):
            mlp(integers(6, 8))
        ours.capture_end()
        mlp(integers(6, 8))
        unrelated.capture_end()
    assert events == ["end", "end", ours, "shutdown"]


def test_only_transfers_beside_compute_are_capped(mesh):
    with as_if_nccl() as asked, fresh_mesh(mesh) as fresh:
        ours, dense = integer_pair(fresh, 9, chunks=3)
        integer_pair(fresh, 5)
        link = link_named(ours.group)
        assert asked == [16] and link.capped not in (None, link.group)
        assert carriers(ours, dense)[:3] == [(True, link.capped), (True, link.capped), (False, link.group)]
    assert link.capped is None


@pytest.mark.ranks(4)
def test_making_it_on_one_sub_mesh_leaves_the_users_groups_alone(mesh):
    half, halves = dist.new_subgroups(2)
    known = set(dist.distributed_c10d._world.pg_map)
    if half is halves[1]:  # whose ranks are not their places in the group
        with as_if_nccl():
            ours, dense = integer_pair(DeviceMesh.from_group(half, DEVICE), 9, chunks=2)
        assert carriers(ours, dense)[0] == (True, link_named(ours.group).capped)
    assert set(dist.distributed_c10d._world.pg_map) == known
    later, names = dist.new_group(timeout=timedelta(seconds=30)), [None] * 4
    dist.all_gather_object(names, later.group_name, group=later)
    assert len(set(names)) == 1


@pytest.mark.ranks(3)
@pytest.mark.parametrize("hangs", [False, True], ids=["raises", "hangs"])
def test_if_it_fails_on_one_rank_all_go_on_with_the_users_and_say_so(mesh, hangs):
    released = threading.Event()

    def before():
        if mesh.get_local_rank() == 1:
            if hangs:
                released.wait()
            raise RuntimeError("NCCL is out of memory")

    cause = "no connection within 1 s" if hangs else r"rank 1: RuntimeError: NCCL is out of memory"
    patience = mock.patch.object(nccl, "PATIENCE_SECONDS", 1 if hangs else 60)
    with as_if_nccl(before), patience, fresh_mesh(mesh) as fresh:
        with pytest.warns(match=f"{cause}.*All transfers use the group's own"):
            ours, dense = integer_pair(fresh, 9, chunks=3)
        released.set()
        link = link_named(ours.group)
        assert {group for _, group in carriers(ours, dense)} == {link.group}
        assert link.profile.link_sms == 24 and "with no capped communicator" in link.profile.source


def test_another_sm_count_gets_another_communicator_for_as_long_as_it_is_tried(mesh):
    with as_if_nccl() as asked, fresh_mesh(mesh) as fresh:
        ours, dense = integer_pair(fresh, 9, chunks=2)
        link = link_named(ours.group)
        lasting = link.capped
        with link.under(replace(link.profile, link_sms=8)):
            assert carriers(ours, dense)[0] == (True, link.capped) and link.capped not in (None, lasting)
        with link.under(replace(link.profile, launch_us=1.0)):
            assert link.capped is lasting
        assert carriers(ours, dense)[0] == (True, lasting) and asked == [16, 8]


@pytest.mark.parametrize("kind", ["all_reduce", "reduce_scatter", "all_gather"])
def test_an_algorithm_that_cannot_connect_fails_inside_the_fallback(mesh, kind):
    """NCCL connects an algorithm at the first message that is large enough for it."""
    start = collectives.start

    def lazily(own, out, source, *rest):
        if own == kind and max(out.nbytes, source.nbytes) >= 2048 and mesh.get_local_rank() == 1:
            raise RuntimeError("no memory for NVLS")
        return start(own, out, source, *rest)

    assert nccl.TRIAL_BYTES[-1] >= 2**25
    with as_if_nccl(), fresh_mesh(mesh) as fresh:
        with mock.patch.object(collectives, "start", lazily), pytest.warns(match="rank 1: .* no memory for NVLS"):
            ours, dense = integer_pair(fresh, 9, chunks=3)
        assert {group for _, group in carriers(ours, dense)} == {fresh.get_group()}


def test_none_is_made_while_one_rank_captures_a_graph(mesh):
    with as_if_nccl() as asked, fresh_mesh(mesh) as fresh:
        with mock.patch.object(nccl, "capturing", mesh.get_local_rank), pytest.warns(match="rank 1: a CUDA graph"):
            integer_pair(fresh, 9)
        assert not asked


@pytest.mark.parametrize(
    ("setting", "in_file", "sms"),
    [
        ("NCCL_MIN_NCHANNELS=32", False, 32),
        ("NCCL_MIN_NCHANNELS=32", True, 32),
        ("NCCL_MIN_NCHANNELS=4", False, 16),
        ("NCCL_MIN_NCHANNELS=many", False, 16),
        ("NCCL_MIN_CTAS=20", False, 20),
        ("NCCL_MAX_CTAS=64", False, 32),
    ],
)
def test_gemms_leave_the_sms_that_nccls_settings_take_on_any_rank(mesh, setting, in_file, sms, tmp_path):
    (file := tmp_path / f"nccl{mesh.get_local_rank()}.conf").write_text(f"# a cluster's\n{setting}\n")
    values = {"NCCL_CONF_FILE": str(file)} if in_file else dict([setting.split("=")])
    with (
        mock.patch.dict(os.environ, values if mesh.get_local_rank() else {}),
        as_if_nccl() as asked,
        fresh_mesh(mesh) as fresh,
    ):
        profile = link_named(integer_pair(fresh, 9)[0].group).profile
    assert asked == [sms] == [profile.link_sms] and ("NCCL's settings" in profile.source) == (sms != 16)


@pytest.mark.parametrize(("expandable", "before", "after"), [(True, None, "0"), (False, None, None), (True, "1", "1")])
def test_expandable_segments_on_any_rank_turn_off_graph_registration(mesh, expandable, before, after):
    settings = f"max_split_size_mb:64, expandable_segments: {expandable and mesh.get_local_rank() == 1}"
    with (
        mock.patch.dict(
            os.environ, {"PYTORCH_CUDA_ALLOC_CONF": settings} | ({nccl.GRAPH_REGISTER: before} if before else {})
        ),
        mock.patch.object(torch._C, "_accelerator_getAllocatorSettings", str, create=True),
        pytest.warns(match="can fault or hang") if before else warnings.catch_warnings(action="error"),
        as_if_nccl(),
        fresh_mesh(mesh) as fresh,
    ):
        integer_pair(fresh, 9)
        assert os.environ.get(nccl.GRAPH_REGISTER) == after


@pytest.mark.parametrize("state", ["idle", "busy for a while", "stuck", "failed", "stuck in shutdown"])
def test_closing_never_waits_for_ever_for_a_dead_peer(state):
    answers = {"busy for a while": [False, False, True], "stuck": lambda: False, "failed": RuntimeError("CUDA error")}
    stream, aborted, released = mock.Mock(), threading.Event(), threading.Event()
    stream.query.side_effect = answers.get(state, lambda: True)
    link, communicator = Link(None, profiles.preset("nvlink", 2)), mock.Mock(abort=aborted.set)
    link.capped, communicator.shutdown.side_effect = communicator, released.wait if "shutdown" in state else None
    with (
        mock.patch.object(nccl, "CLOSING_SECONDS", 0.2 if "stuck" in state else 60),
        pytest.warns(match="a rank has probably died") if state == "stuck" else nullcontext(),
    ):
        link.close([stream])
    released.set()
    if state in ("stuck", "failed"):
        assert aborted.wait(60) and not communicator.shutdown.called
    else:
        assert communicator.shutdown.called and not aborted.is_set()


def test_destroying_a_group_of_gpus_looks_at_the_links_stream_and_the_callers(mesh):
    with (
        mock.patch.object(nccl, "close") as close,
        mock.patch.object(groups, "streams_for", lambda _: SimpleNamespace(link="the link's")),
        as_if_nccl(),
        mock.patch.object(torch.cuda, "current_stream", lambda _: "the caller's"),
        fresh_mesh(mesh) as fresh,
    ):
        link = link_named(integer_pair(fresh, 9)[0].group)
        capped, link.device = link.capped, torch.device("cuda", 0)
    close.assert_called_once_with(capped, ["the link's", "the caller's"])


@pytest.mark.skipif(not dist.is_nccl_available(), reason="this PyTorch has no NCCL")
def test_pytorchs_nccl_options_take_the_cap_and_the_users_time_out(mesh):
    group, cpu = mesh.get_group(), torch.device("cpu")
    options = nccl.options_for(group, cpu, 12)
    assert (options.config.max_ctas, options.config.cga_cluster_size) == (12, 0)
    assert private.timeout_of(SimpleNamespace(options=options)) == private.timeout_of(private.backend_of(group, cpu))
    assert not nccl.carries(group, "cuda") and not nccl.carries(group, "cpu")


def test_a_communicator_is_closed_even_while_python_exits_and_starts_no_thread():
    communicator = mock.Mock()
    with mock.patch("threading.Thread.start", side_effect=RuntimeError("can't create new thread")):
        nccl.close(communicator, [])
        nccl.abandon(communicator)
    assert communicator.mock_calls == [mock.call.shutdown(), mock.call.abort()]
