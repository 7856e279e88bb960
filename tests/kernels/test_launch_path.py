"""Triton's real launchers, on a stub of CUDA's driver. A replay must give it the bytes that Triton's own path does.

The stub cannot share a process with the interpreter or a real driver, so it runs in a worker.
"""

import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from unittest import mock

import pytest
import torch
import triton

import tp_triton as tp
from bench.common import launch_path, step_time, stub_driver, stub_graphs
from bench.common.link import imaginary_mesh
from tp_triton import timer
from tp_triton.compute import checked, first_use, race
from tp_triton.models import decoding, watching
from tp_triton.schedule import tables
from tp_triton.sharding import local

pytestmark = [pytest.mark.slow, pytest.mark.oldest]


@pytest.fixture(scope="module")
def on_stub():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with mock.patch.dict(os.environ, TRITON_INTERPRET="0", CUDA_VISIBLE_DEVICES=""):
            pool.submit(int).result()
        yield lambda function, *arguments: pool.submit(function, *arguments).result()


def driver_calls(layer, x, positions):
    """With each address as the name of its tensor and an offset. Those of temporaries differ from call to call.

    Only the last two launches can use the result. It may lie where an earlier one had a temporary.
    """
    with stub_driver.watching() as calls, torch.no_grad():
        y = layer(x, position_ids=positions)
        named = {"x": x, "y": y, "positions": positions} | {n: local(p) for n, p in layer.named_parameters()}

    def readable(value, call):
        address = int.from_bytes(value[:8], sys.byteorder)
        if len(value) < 8 or not address:
            return value
        offsets = {name: address - tensor.data_ptr() for name, tensor in named.items()}
        if not any(call is last for last in calls[-2:]):
            del offsets["y"]
        inside = [(name, offset) for name, offset in offsets.items() if 0 <= offset < named[name].nbytes]
        return inside[0] if inside else ("a temporary", address % 16), value[8:]

    return [call._replace(parameters=[readable(value, call) for value in call.parameters]) for call in calls]


def both_paths(tokens):
    stub_driver.install()
    with imaginary_mesh(torch.device("cpu"), launch_path.RANKS) as mesh:
        layers = [launch_path.llama(mesh)["block"] for _ in range(2)]
        inputs = [(torch.zeros(1, tokens, 4096, dtype=torch.bfloat16), torch.arange(tokens)) for _ in layers]
        for layer in layers:
            layer.chunks = 1
        for _ in range(2):
            driver_calls(layers[0], *inputs[0])
        with mock.patch.object(triton.JITFunction, "run", side_effect=AssertionError("not replayed")):
            replayed = driver_calls(layers[1], *inputs[1])
        with tp.explain():
            return replayed, driver_calls(layers[1], *inputs[1])


@pytest.mark.parametrize(("tokens", "by_tma"), [(1, False), (72, True)])
def test_a_replay_on_other_tensors_reaches_the_driver_as_tritons_own_launch_does(on_stub, tokens, by_tma):
    replayed, by_triton = on_stub(both_paths, tokens)
    assert replayed == by_triton
    names = [call.name for call in replayed if call.name != "finish"]  # it ends a GEMM that is split over K
    assert names == ["norm", "gemm", "rotary", "gemm", "norm", "gemm", "gemm"]
    assert {call.stream for call in replayed} == {stub_driver.STREAM}
    addresses = [value for value in replayed[1].parameters if isinstance(value, tuple)]
    weights = {place[0]: bool(descriptor) for place, descriptor in addresses if place[0] != "a temporary"}
    assert weights == dict.fromkeys([f"attn.{name}_proj.weight" for name in "qkv"], by_tma)


def first_use_of_the_headline_shard(folder):
    """The stub computes nothing, so a stand-in says that the values agree, and that cuBLAS is faster at the second."""
    stub_driver.install()
    times = iter([(1, 2), (2, 1)])
    layer = tp.ParallelMLP(8192, 4096, device="meta", dtype=torch.bfloat16).to_empty(device="cpu")
    with (
        mock.patch.dict(os.environ, TP_TRITON_CACHE=str(folder)),
        mock.patch.object(tables, "loaded", cache(tables.loaded.__wrapped__)),
        mock.patch.object(first_use, "TRUSTING", False),
        mock.patch.multiple(race, difference=lambda *_: None, _BYTES_AN_SM=2**16),
        mock.patch.object(checked, "difference", lambda *_: None),
        mock.patch.object(timer, "racer", lambda device: lambda *_: next(times)),
        mock.patch.object(torch, "addmm") as cublas,
        torch.no_grad(),
        stub_driver.watching() as calls,
    ):
        layer(torch.empty(8192, 8192, dtype=torch.bfloat16))
    return calls, cublas.call_args.kwargs["out"].shape


def test_a_smaller_stand_in_launches_the_very_kernel_that_the_layer_then_does(on_stub, tmp_path):
    calls, by_cublas = on_stub(first_use_of_the_headline_shard, tmp_path)
    small, raced, real, *_ = [call for call in calls if call.name == "gemm"]
    assert small.function == raced.function == real.function
    assert 1 == small.config[0] < raced.config[0] < real.config[0] == 132
    assert by_cublas == (8192, 8192)


def heard_by_a_launch_hook():
    stub_driver.install()
    x, weight, heard = *torch.zeros(2, 16, 16), []
    for _ in range(3):
        tp.linear(x, weight)
    triton.knobs.runtime.launch_enter_hook.add(hook := lambda launch: heard.append(launch.get()["name"]))
    tp.linear(x, weight)
    triton.knobs.runtime.launch_enter_hook.remove(hook)
    return heard


def test_tritons_launch_hooks_still_hear_of_each_launch(on_stub):
    assert on_stub(heard_by_a_launch_hook) == ["gemm"]


def test_the_benchmark_times_both_layers_beside_the_yardstick(on_stub):
    rows = on_stub(launch_path.measure, 1)
    assert [(row["case"], row["triton_launches"], *row["peers_us"]) for row in rows] == [
        ("mlp", 2, "eager"),
        ("block", 7, "eager"),
    ]
    for times, verdict in ((16, "at most 16: met"), (16.1, "at most 16: missed")):
        assert verdict in launch_path.table([rows[1] | {"ours_us": 10 * times, "peers_us": {"eager": 10}}])


def peer_launches():
    stub_driver.install()
    link, out = launch_path.peer_link(), torch.empty(2, 8, 64, dtype=torch.bfloat16)
    slot = link.slot(256, (8, 64), out.dtype, out.device)
    with stub_driver.watching() as calls:
        link.run_through("all_reduce", out[0], slot, slot)
        with mock.patch.object(triton.JITFunction, "run", side_effect=AssertionError("not replayed")):
            link.run_through("all_reduce", out[0], slot, slot)
            link.run_through("all_reduce", out[1], slot, slot)
    return calls, out[1].data_ptr()


def test_a_transfer_over_peer_memory_is_launched_again_with_the_same_bytes(on_stub):
    (first, again, elsewhere), address = on_stub(peer_launches)
    assert first == again and first.name == "exchange" and first.config[:4] == (1, 1, 1, 1024)
    assert elsewhere.parameters == [first.parameters[0], address.to_bytes(8, sys.byteorder), *first.parameters[2:]]


def launches_of_generate():
    """Those of the capture, and of the eager step that it is compared with; their number from then on; the replays."""
    stub_driver.install()
    with imaginary_mesh(torch.device("cpu"), launch_path.RANKS) as mesh, stub_graphs.Cuda().installed() as cuda:
        model, steps = step_time.on_stub(1, mesh), []
        capture_end = stub_graphs.Graph.capture_end

        def ended(graph):
            steps.append(calls[:])
            capture_end(graph)

        with (
            stub_driver.watching() as calls,
            mock.patch.object(cuda, "empty_cache", calls.clear),  # which comes just before the capture
            mock.patch.object(stub_graphs.Graph, "capture_end", ended),
            mock.patch.object(decoding._Call, "_difference", lambda *_: steps.append(calls[len(steps[0]) :])),
            mock.patch.object(watching, "_OPS", (*watching._OPS, stub_driver.__name__)),
        ):
            step_time.generate(model, prompt=1, tokens=20)
            return *steps, len(calls), cuda.graphs[0].replays


def test_a_captured_step_has_the_eager_steps_launches_and_a_replay_has_none_from_the_host(on_stub):
    """No kernel computes here, so the first replay is taken to be right."""
    pytest.importorskip("transformers")
    captured, eager, launches, replays = on_stub(launches_of_generate)
    assert len(captured) >= 6 and [call[:4] for call in captured] == [call[:4] for call in eager]
    assert (launches, replays) == (2 * len(captured), 19)


def eager_layer_table():
    with imaginary_mesh(torch.device("cpu"), launch_path.RANKS) as mesh:
        return step_time.table([step_time.eager_layer(1, mesh)])


def test_the_benchmark_times_an_eager_layer_of_generate(on_stub):
    pytest.importorskip("transformers")
    assert "at most 1.25: m" in on_stub(eager_layer_table)
