"""Layers whose messages go through peer memory: on real ranks, and on the stand-in GPU."""

import copy
import inspect
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import tp_triton as tp
from tests.comm.test_ordering import on
from tests.kernels.test_peer_kernel import wrong_rounds
from tests.support.commands import forked
from tests.support.helpers import (
    assert_as_dense,
    assert_equal,
    assert_exactly_dense,
    assert_same_on_all_ranks,
    block_pair,
    integers,
    mlp_pair,
    randn,
    with_integer_weights,
)
from tests.support.hostile import Gpu
from tests.support.models import assert_step_as_dense, batch, build
from tests.support.peers import asking_for, link_of, no_process_group, on_cpus, peer_mesh
from tests.support.scenarios import LAYERS, Scenario
from tp_triton.ops import flow
from tp_triton.schedule import chunks as schedule
from tp_triton.schedule.work import Work

pytestmark = on_cpus
LLAMA = dict(norm="rms", gated=True, bias=False, rope_theta=1e4)


def exact_mlp(mesh, **options):
    ours, dense = mlp_pair(mesh, activation="relu", **options)
    ours.load_state_dict(with_integer_weights(dense).state_dict())
    return ours, dense


def check_layers(mesh):
    """Debug mode is off, so only the first call of a sequence-parallel layer uses the store, and none uses gloo."""
    tokens = 3 * mesh.size()
    for sliced, dtype, shape in [(False, torch.bfloat16, {}), (True, torch.float32, LLAMA), (True, torch.float16, {})]:
        wide = dict(heads=8, hidden=32, dtype=dtype, sequence_parallel=sliced, chunks=2)
        ours, dense = block_pair(mesh, **wide, **shape)
        assert_as_dense(ours, dense, randn(2, tokens, 32, dtype=dtype))
        with no_process_group(), tp.explain() as trace:
            ours(randn(2, tokens, 32, dtype=dtype).requires_grad_()).sum().backward()
        assert {message.transport for message in trace.collectives} == {"peer"}
        assert "bytes by peer memory, overlapped with compute" in str(trace)
    for sliced, chunks in [(False, 1), (False, 3), (True, 2)]:
        assert_exactly_dense(*exact_mlp(mesh, chunks=chunks, sequence_parallel=sliced), integers(tokens, 16))


@pytest.mark.fallback
@pytest.mark.ranks(2, 3)
@pytest.mark.long
def test_layers_match_dense_with_no_collective_of_the_process_group(mesh):
    with peer_mesh(mesh) as fresh:
        check_layers(fresh)


def on_eight_ranks():
    torch.manual_seed(0)
    with asking_for():
        mesh = init_device_mesh("cpu", (8,))
        assert wrong_rounds(link_of(mesh), 6) == 0
        check_layers(mesh)
    dist.barrier()


@pytest.mark.slow
def test_eight_ranks_match_dense():
    ends = forked(on_eight_ranks, 8)
    assert not any(end.status for end in ends), "\n".join(end.err for end in ends)


@pytest.mark.oldest
def test_a_replay_of_the_real_kernels_uses_the_buffer_and_leaves_earlier_outputs_alone(mesh):
    with peer_mesh(mesh) as fresh, torch.no_grad():
        (ours, dense), inputs = exact_mlp(fresh, chunks=1), integers(4, 5, 16)
        with no_process_group():
            outputs = [ours(x) for x in inputs[:3]]
            with mock.patch.object(flow, "Pipeline", side_effect=AssertionError("not replayed")):
                outputs.append(ours(inputs[3]))
        assert_equal(torch.stack(outputs), dense(inputs))


@pytest.mark.fallback
def test_a_call_whose_messages_do_not_fit_goes_by_the_process_group_and_says_why(mesh):
    with peer_mesh(mesh) as fresh:
        ours, dense = exact_mlp(fresh, chunks=2)
        for tokens, transport in [(2**14, "peer"), (2**14 + 1, "gloo")]:
            with tp.explain() as trace, torch.no_grad():
                assert_equal(ours(x := integers(tokens, 16)), dense(x))
            assert {message.transport for message in trace.collectives} == {transport}
        assert "its messages need 2 MiB, and the peer buffer has 1" in trace.schedules[0].reason


@pytest.mark.fallback
def test_messages_that_the_kernel_cannot_carry_go_by_the_process_group(mesh):
    """Slices that are not whole vectors of 16 bytes, and integers."""
    with peer_mesh(mesh) as fresh:
        (ours, dense), x = exact_mlp(fresh, hidden=5, sequence_parallel=True, chunks=1), integers(2, 5)
        with tp.explain() as trace:
            assert_equal(ours(x.chunk(2)[fresh.get_local_rank()]), dense(x).chunk(2)[fresh.get_local_rank()])
            assert link_of(fresh).run("all_reduce", torch.ones(8, dtype=torch.int64)).tolist() == [2] * 8
    assert [message.transport for message in trace.collectives] == ["gloo"] * 3


@pytest.mark.fallback
def test_an_mlp_can_cut_only_its_last_gemm(mesh):
    with peer_mesh(mesh) as fresh:
        (ours, dense), link = exact_mlp(fresh, gated=True), link_of(fresh)
        key = schedule.key(Work("mlp", 16, (20,), 2, True, False, 4, 4, peer=True, last_only=True), 384)
        with link.under(replace(link.profile, confirmed=((key, (256, 128)),))), tp.explain() as trace:
            assert_exactly_dense(ours, dense, integers(384, 16, most=1))
    assert trace.schedules[0].reason.startswith("only the last GEMM is chunked")
    assert [gemm.problem.m for gemm in trace.gemms[:3]] == [384, 256, 128]


@pytest.mark.fallback
@pytest.mark.parametrize("options", [{}, dict(sequence_parallel=True)], ids=["plain", "sequence parallel"])
def test_a_hugging_face_model_trains_as_dense(mesh, options):
    with peer_mesh(mesh) as fresh, tp.explain() as trace:
        dense = build("llama")
        assert_step_as_dense(tp.parallelize(copy.deepcopy(dense), fresh, **options), dense, batch())
    assert sum(message.transport == "peer" for message in trace.collectives) >= 8


@pytest.mark.fallback
def test_a_compiled_block_matches_dense(mesh):
    with peer_mesh(mesh) as fresh:
        ours, dense = block_pair(fresh, chunks=2)
        compiled = torch.compile(ours, backend="aot_eager", fullgraph=True)
        assert_same_on_all_ranks(assert_as_dense(ours, dense, randn(2, 6, 16), call=compiled)["output"], mesh)


def check_on_the_stand_in(seed, *arguments, **options):
    scenario = Scenario(*arguments, **options)
    serial = scenario.run(serial=True, peer=True)
    with on(gpu := Gpu(seed)), tp.explain() as trace:
        found = scenario.run(gpu.send, peer=True)
    assert "peer" in {message.transport for message in trace.collectives}
    assert all(tensor.isfinite().all() for tensor in serial)
    assert_equal(found, serial)


@pytest.mark.fallback
@pytest.mark.parametrize("layer", [*LAYERS, "head and loss"])
@pytest.mark.parametrize("sequence_parallel", [False, True])
@pytest.mark.parametrize("in_kernel", [0, 2**18], ids=["copied apart", "copied in the kernel"])
def test_any_legal_order_of_the_streams_gives_the_serial_result(layer, sequence_parallel, in_kernel):
    with (
        mock.patch("tp_triton.ops.flow.IN_KERNEL_BYTES", in_kernel),
        mock.patch("tp_triton.comm.peer.buffer.IN_KERNEL_BYTES", in_kernel),
    ):
        for seed in range(6):
            wider = dict(dtype=torch.bfloat16, reduce_dtype=torch.float32) if seed % 3 == 0 else {}
            check_on_the_stand_in(seed, layer, sequence_parallel, chunks=1 + seed % 4, **wider)


@pytest.mark.fallback
@pytest.mark.parametrize("layer", ["mlp", "block"])
def test_reusing_a_slot_early_is_caught(layer):
    source, scope = inspect.getsource(flow.Flow), dict(vars(flow))
    assert source.count("self._taken +=") == 1
    exec(source.replace("self._taken +=", "self._taken *="), scope)
    with mock.patch.object(flow.Flow, "_slot", scope["Flow"]._slot), pytest.raises(AssertionError, match="not equal"):
        for seed in range(6):
            check_on_the_stand_in(seed, layer, False)
