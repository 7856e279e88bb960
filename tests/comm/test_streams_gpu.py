"""Real streams, the real allocator and graph capture. Without a GPU, what can run does so at small sizes."""

import contextlib
import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import tp_triton as tp
from tests.support.helpers import DEVICE, assert_equal, integers, mlp_pair, randn
from tests.support.ranks import new_store
from tests.support.scenarios import LAYERS, Scenario, at_once
from tp_triton import private
from tp_triton.comm.link import Link
from tp_triton.ops import flow
from tp_triton.schedule import profiles

CUDA = DEVICE == "cuda"
SIZES = dict(tokens=384, size=128, dtype=torch.bfloat16) if CUDA else {}
streams = torch.get_device_module(DEVICE)
pytestmark = pytest.mark.fallback


def delay():
    if CUDA:
        torch.cuda._sleep(300_000)


def slowly(collective, out, source):
    result = collective(source)
    out.fill_(torch.nan)
    delay()
    out.copy_(result)


@contextlib.contextmanager
def delayed_gemms():
    def matmul(a, b, out, epilogue, b_up, spare_sms, joined, launch=flow.matmul):
        delay()
        launch(a, b, out, epilogue, b_up, 0, joined)  # the serial run's grid, and so its tiles and its bits

    with mock.patch.object(flow, "matmul", matmul):
        yield


@pytest.mark.parametrize("layer", [*LAYERS, "head and loss"])
@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_on_a_users_stream_with_delays_a_slow_link_and_reused_memory(layer, sequence_parallel):
    scenario = Scenario(layer, sequence_parallel, **SIZES)
    expected, stream, runs = scenario.run(serial=True), streams.Stream(), []
    stream.wait_stream(streams.current_stream())
    with streams.stream(stream), delayed_gemms():
        for run in range(200 if CUDA else 2):
            delay()
            found = scenario.run(slowly if run % 2 else at_once)
            runs.append(torch.stack([(a == b).all() for a, b in zip(found, expected)]))
            sizes = [tensor.shape for tensor in found]
            del found
            for size in sizes:
                expected[0].new_full(size, torch.nan)
        assert torch.stack(runs).all()


@pytest.mark.gpu
def test_no_host_wait_and_flat_memory():
    scenario = Scenario("block", True, **SIZES)
    for _ in range(5):
        scenario.run(slowly)
    reserved = torch.cuda.memory_reserved()
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(100):
            scenario.run(slowly)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.cuda.memory_reserved() == reserved


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 24, 333])
@pytest.mark.parametrize("layer", ["mlp", "block"])
def test_a_graph_captured_at_a_shape_never_seen_replays_as_eager(layer, tokens):
    Scenario(layer, False, **SIZES).run()
    scenario, graph = Scenario(layer, False, **SIZES | dict(tokens=tokens)), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = scenario.run()
    scenario.tensors[0].neg_()
    graph.replay()
    assert_equal(found, scenario.run())


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:tp-triton could not make a communicator")
def test_the_real_nccl_makes_a_capped_communicator_and_closes_it():
    """One rank, since NCCL takes one a GPU. With four GPUs, every test of `mesh` has one too."""
    dist.init_process_group("nccl", store=new_store(), rank=0, world_size=1)
    try:
        link, x = Link(dist.group.WORLD, profiles.preset("nvlink", 8)), randn(8)
        link.connect(x.device)
        link.start("all_gather", out := torch.empty_like(x), x, capped=True)
        assert_equal(out, x)
        config = private.backend_of(link.capped, x.device).options.config
        assert (config.max_ctas, config.cga_cluster_size) == (16, 0)
        link.close()
    finally:
        dist.destroy_process_group()


@pytest.mark.gpu
def test_a_launch_as_a_threads_first_cuda_work():
    x, weight, found = integers(256, 64, dtype=torch.bfloat16), integers(128, 64, dtype=torch.bfloat16), []
    expected = tp.linear(x, weight).clone()  # leaves a cached block, so that the thread does not even allocate
    thread = threading.Thread(target=lambda: found.append(tp.linear(x, weight)))
    thread.start()
    thread.join()
    assert_equal(found, [expected])


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_a_device_that_is_not_current():
    ours, dense = (module.to("cuda:1") for module in mlp_pair(None, 64, 128))
    x = randn(200, 64).to("cuda:1").requires_grad_()
    torch.testing.assert_close(*(torch.autograd.grad(module(x).sum(), x) for module in (ours, dense)))
    assert torch.cuda.current_device() == 0
