"""The capped communicator. Without GPUs, a real gloo backend stands where NCCL's would, and all else is the same."""

import threading
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

import tp_triton as tp
from tests.helpers import DEVICE, assert_exactly_dense, fresh_mesh, integers
from tests.test_mlp import integer_pair
from tp_triton import private
from tp_triton.comm import collectives, nccl
from tp_triton.comm.groups import link_named
from tp_triton.schedule import profiles
from tp_triton.trace import Overlapped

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
        mock.patch.multiple(nccl, carries=lambda *_: True, _backend=backend),
        mock.patch.object(profiles, "assumed", lambda _, ranks, *__: profiles.preset("nvlink", ranks)),
    ):
        yield asked


def carriers(ours, dense):
    """For each collective of a training step: whether it ran beside compute, and the group that carried it."""
    with mock.patch.object(collectives, "start", wraps=collectives.start) as start, tp.explain() as trace:
        assert_exactly_dense(ours, dense, integers(6, 8), ours)
    return [(isinstance(sent, Overlapped), call.args[3]) for sent, call in zip(trace.collectives, start.mock_calls)]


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


@pytest.mark.skipif(not dist.is_nccl_available(), reason="this PyTorch has no NCCL")
def test_pytorchs_nccl_options_take_the_cap_and_the_users_time_out(mesh):
    group, cpu = mesh.get_group(), torch.device("cpu")
    options = nccl.options_for(group, cpu, 12)
    assert (options.config.max_ctas, options.config.cga_cluster_size) == (12, 0)
    assert private.timeout_of(SimpleNamespace(options=options)) == private.timeout_of(private.backend_of(group, cpu))
    assert not nccl.carries(group, "cuda") and not nccl.carries(group, "cpu")
