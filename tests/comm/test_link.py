"""A group's one `Link`: how long it lasts, and what happens when ranks fall out of step."""

import copy
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

import tp_triton as tp
from tests.nn.test_mlp import integer_pair
from tests.support.commands import forked
from tests.support.helpers import assert_equal, assert_exactly_dense, fresh_mesh, integers
from tests.support.ranks import new_store
from tp_triton.comm import groups, health
from tp_triton.comm.groups import link_named
from tp_triton.comm.lockstep import FIRST_CALLS
from tp_triton.ops import flow

pytestmark = pytest.mark.fallback


def test_a_groups_layers_share_one_link_that_ends_with_the_group(mesh):
    with fresh_mesh(mesh) as fresh:
        first, second = tp.ParallelMLP(4, mesh=fresh), tp.RowParallelLinear(4, 4, mesh=fresh)
        link = link_named(first.group)
        first(integers(2, 4))
        assert link is link_named(second.group) is link_named(copy.deepcopy(first).group)
        assert link is not link_named(tp.ParallelMLP(4, mesh=mesh).group)
    assert link not in groups._links.values()
    with pytest.raises(RuntimeError, match=r"process group 'fresh.*ranks \[0, 1\], which has been destroyed"):
        first(integers(2, 4))


def _outlive_the_group(ports):
    dist.init_process_group("gloo")
    rank, name = dist.get_rank(), dist.group.WORLD.group_name
    torch.manual_seed(0)
    mesh = DeviceMesh.from_group(dist.group.WORLD, "cpu")
    layer, x = tp.ParallelMLP(4, mesh=mesh), torch.ones(2, 4)
    before = layer(x)
    for port, count in zip(ports, (2, 4)):
        if dist.is_initialized():
            dist.destroy_process_group()
        if rank >= count:
            continue
        dist.init_process_group("gloo", store=dist.TCPStore("127.0.0.1", port), rank=rank, world_size=count)
        assert dist.group.WORLD.group_name == name
        if count == 4:  # the same ranks in the same places hold the same shards
            assert_equal(layer(x), before)
            continue
        with pytest.raises(RuntimeError, match=rf"rank {rank} of process group '{name}', of ranks \[0, 1, 2, 3\]"):
            layer(x)
        with pytest.raises(RuntimeError, match="was destroyed"):
            tp.ParallelMLP(4, mesh=mesh)


@pytest.mark.slow
def test_a_layer_does_not_take_a_later_group_of_the_same_name():
    stores = new_store(), new_store()
    ends = forked(partial(_outlive_the_group, [store.port for store in stores]), 4)
    assert not any(end.status for end in ends), "\n".join(end.err for end in ends)


def failing_at_gemm(number):
    """Counting from 0. Each chunk of an MLP has two."""
    matmul, calls = flow.matmul, iter(range(1000))

    def maybe(*arguments):
        if next(calls) == number:
            raise torch.OutOfMemoryError("no room for this chunk")
        matmul(*arguments)

    return mock.patch.object(flow, "matmul", maybe)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("sequence_parallel", [False, True])
@pytest.mark.parametrize("gemm", [0, 3, 6], ids=["before any chunk", "between chunks", "in backward"])
def test_a_loop_that_skips_one_ranks_failed_batch_gets_errors_and_never_a_wrong_sum(mesh, gemm, sequence_parallel):
    with fresh_mesh(mesh) as fresh:
        ours, dense = integer_pair(fresh, 9, chunks=3, sequence_parallel=sequence_parallel)
        errors, guilty = [], mesh.get_local_rank() == 1
        for step in range(3):
            ours.zero_grad(), dense.zero_grad()
            try:
                with failing_at_gemm(gemm if guilty and step == 0 else None):
                    assert_exactly_dense(ours, dense, integers(6 * mesh.size(), 8))
            except RuntimeError as error:
                errors.append(str(error))
        assert len(errors) == 3 and (errors[0] == "no room for this chunk") == guilty
        assert all("rank 1 left a layer early (OutOfMemoryError: no room" in error for error in errors[guilty:])
    assert_exactly_dense(*integer_pair(mesh, 9), integers(6, 8))  # other groups are unharmed


@pytest.mark.ranks(3)
def test_the_rank_that_failed_is_named_and_not_one_that_stopped_because_of_it(mesh):
    """Rank 2 is a collective ahead of rank 0, and is the last to look."""
    rank, own = mesh.get_local_rank(), health.Health(mesh.get_group())
    for _ in range((1, 0, 2)[rank]):
        own.step()
    for turn in (1, 0, 2):
        dist.barrier(mesh.get_group())
        if rank == turn == 1:
            own.failed(torch.OutOfMemoryError("no room"))
        elif rank == turn:
            with pytest.raises(RuntimeError, match=r"rank 1 left a layer early \(OutOfMemoryError: no room"):
                own.watch()


@pytest.mark.parametrize("gemm", [0, 3, 6])
def test_ranks_that_all_fail_at_one_place_go_on(mesh, gemm):
    with fresh_mesh(mesh) as fresh:
        ours, dense = integer_pair(fresh, 9, chunks=3)
        for _ in range(2):
            with failing_at_gemm(gemm), pytest.raises(torch.OutOfMemoryError):
                assert_exactly_dense(ours, dense, integers(6, 8))
            assert_exactly_dense(ours, dense, integers(6, 8))


def test_ranks_that_fail_at_different_places_do_not_go_on(mesh):
    with fresh_mesh(mesh) as fresh:
        ours, _ = integer_pair(fresh, 9, chunks=3)
        with failing_at_gemm(3 + 2 * mesh.get_local_rank()), pytest.raises(RuntimeError):
            ours(integers(6, 8))
        with pytest.raises(RuntimeError, match="out of step: rank 0"):
            ours(integers(6, 8))


def test_a_rank_that_fails_alone_does_not_wait_for_ever_for_the_others(mesh):
    with fresh_mesh(mesh) as fresh, mock.patch.object(health, "PATIENCE_SECONDS", 0.1):
        ours, _ = integer_pair(fresh, 9)
        for _ in range(FIRST_CALLS):  # at which the ranks meet
            ours(integers(6, 8))
        if mesh.get_local_rank() == 0:
            with failing_at_gemm(0), pytest.raises(torch.OutOfMemoryError):
                ours(integers(6, 8))
            with pytest.raises(RuntimeError, match="out of step: rank 0"):
                ours(integers(6, 8))
