"""The lines that only CUDA reaches, with `torch.cuda` replaced by mocks that keep its signatures."""

import functools
import os
import subprocess
import sys
import threading
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from triton.runtime.errors import OutOfResources

import tp_triton as tp
from tests.nn.test_mlp import integer_pair
from tests.support.helpers import DEVICE, assert_equal, assert_exactly_dense, fresh_mesh, integers, mlp_pair
from tests.support.hostile import Gpu
from tests.support.scenarios import FormulaLink, at_once
from tp_triton.comm import collectives, pipeline
from tp_triton.comm.groups import link_named
from tp_triton.compute import matmul
from tp_triton.compute.backend import backend_for
from tp_triton.kernels import device
from tp_triton.kernels.config import Card, Config
from tp_triton.kernels.launch import describe
from tp_triton.ops.dropout import seeded
from tp_triton.schedule import tables

SECOND = torch.device("cuda", 1)


def cuda(name, **options):
    return mock.patch.object(torch.cuda, name, autospec=True, **options)


def test_the_card_is_the_tensors_own_and_an_old_one_is_refused():
    def card(index):
        major = {1: 9, 2: 7}[index]
        return SimpleNamespace(name="X", major=major, minor=0, multi_processor_count=9, shared_memory_per_block_optin=5)

    assert hasattr(torch._C._CudaDeviceProperties, "shared_memory_per_block_optin")
    with (
        cuda("get_device_properties", side_effect=card),
        cuda("current_device", return_value=1),
        mock.patch.object(device, "_cuda_card", device._cuda_card.__wrapped__),
    ):
        assert device.card_of(SECOND) == device.card_of(torch.device("cuda")) == Card("X", 90, 9, 5)
        with pytest.raises(RuntimeError, match=r"8\.0 or later, and X is not"):
            device.card_of(torch.device("cuda", 2))
    with pytest.raises(ValueError, match="mps"):
        backend_for(SimpleNamespace(is_cpu=False, is_cuda=False, is_meta=False, device=torch.device("mps")))


@pytest.mark.parametrize(("current", "guards"), [(0, 4), (1, 2)])
def test_a_launch_is_guarded_unless_its_device_is_current_and_the_thread_has_a_context(current, guards):
    def launch_twice():
        for _ in range(2):
            with device.launching_on(SECOND):
                pass

    with cuda("device") as guard, cuda("set_device") as set_device, cuda("current_device", return_value=current):
        for _ in range(2):
            thread = threading.Thread(target=launch_twice)
            thread.start()
            thread.join()
    assert guard.call_args_list == [mock.call(SECOND)] * guards and guard.return_value.__exit__.call_count == guards
    assert set_device.call_args_list == [mock.call(SECOND)] * 2


@pytest.mark.fallback
@pytest.mark.skipif(DEVICE == "cuda", reason="the real thing runs in every other test")
@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_collectives_in_their_cuda_form_leave_nothing_to_wait_for(mesh, sequence_parallel):
    """On CUDA a collective is ordered by its stream, which for gloo on the CPU means that it has ended."""
    ours, dense = integer_pair(mesh, 10, chunks=3, sequence_parallel=sequence_parallel)
    start, started = collectives.start, []

    def as_on_cuda(*arguments):
        with mock.patch.object(torch.Tensor, "is_cuda", True):
            started.append(start(*arguments))

    with mock.patch.object(collectives, "start", as_on_cuda):
        assert_exactly_dense(ours, dense, integers(2, 6, 8))
    assert started and not any(started)


@pytest.mark.fallback
def test_transfers_go_on_one_lasting_stream_that_outranks_the_callers():
    gpu, made = Gpu(0), []

    def new_stream(device, priority=0):
        made.append((device, priority))
        return gpu.streams.link

    with (
        mock.patch.multiple(torch.cuda, Stream=new_stream, current_stream=gpu.current_stream, stream=gpu.stream),
        mock.patch.object(pipeline, "streams_for", functools.cache(pipeline.streams_for.__wrapped__)),
    ):
        seen, x = [], torch.ones(2, 2)
        for _ in range(2):
            runner = pipeline.Pipeline(FormulaLink(lambda *_: seen.append(gpu.current)), SECOND)
            runner.run([iter([pipeline.Transfer("all_reduce", row, row)]) for row in x])
    assert seen == [gpu.streams.link] * 4 and made == [(SECOND, -1)]


def test_a_column_slice_is_never_sent():
    with pytest.raises(ValueError, match="contiguous"):
        FormulaLink(at_once).run("all_reduce", torch.ones(2, 4)[:, :2])


def test_a_win_of_cublas_on_all_sms_does_not_count_beside_the_link(cache):
    a, b = integers(2, 16, 16, dtype=torch.bfloat16)
    problem, config = describe(a, b, matmul.PLAIN), Config(16, 16, 16, 4, 2)
    tables.store({tables.gemm_key(device.card_of(a.device), problem): tables.Tuned(config, use_cublas=True)})
    with tp.explain() as trace:
        for dtype, spare_sms in [(a.dtype, 0), (a.dtype, 1), (torch.float32, 0)]:
            matmul.matmul(a, b, out := torch.empty_like(a, dtype=dtype), spare_sms=spare_sms)
            assert_equal(out, (a @ b).to(dtype))
    assert [gemm.config for gemm in trace.gemms] == [None, config, None]


def test_a_card_that_no_configuration_fits_is_named():
    with (
        mock.patch.object(matmul, "launch_gemm", side_effect=OutOfResources(2, 1, "shared memory")),
        pytest.raises(RuntimeError, match=r"no configuration for .*m=2.* fits Card"),
    ):
        tp.linear(integers(2, 4), integers(3, 4))


@pytest.mark.fallback
def test_dense_state_is_gathered_in_a_way_that_gloo_can_on_cuda(mesh):
    ours, dense = mlp_pair(mesh, inner=5)
    with torch.profiler.profile() as profile:
        assert_equal(tp.full_state_dict(ours), dense.state_dict())
    assert {event.name for event in profile.events() if event.name.startswith("c10d::")} == {"c10d::_allgather_base_"}


def test_attention_dropout_reseeds_its_own_device_and_refuses_a_capture():
    generators = (None, torch.Generator().manual_seed(1))
    with (
        mock.patch.object(torch.cuda, "default_generators", generators),
        cuda("is_current_stream_capturing") as capturing,
    ):
        capturing.return_value = False
        with seeded(SECOND, torch.tensor([7])):
            assert generators[1].initial_seed() == 7
        assert generators[1].initial_seed() == 1
        capturing.return_value = True
        with pytest.raises(NotImplementedError, match="CUDA graph"), seeded(SECOND, torch.tensor([7])):
            pass


def test_on_gpus_only_a_groups_first_sequence_is_compared(mesh):
    with fresh_mesh(mesh) as fresh:
        link, sliced = link_named(tp.ParallelMLP(4, mesh=fresh).group), SimpleNamespace(is_cuda=True)
        with pytest.raises(ValueError, match="disagree on tokens in mlp"):
            link.compare("mlp", {"tokens": link.rank}, {}, sliced)
        if link.rank == 0:  # it would wait for the other rank, if it compared
            link.compare("mlp", {"tokens": 3}, {}, sliced)


@pytest.mark.fallback
def test_debug_mode_refuses_a_capture(mesh):
    ours, _ = mlp_pair(mesh)
    with (
        mock.patch.dict(os.environ, {"TP_TRITON_DEBUG": "1"}),
        cuda("is_initialized", return_value=True),
        cuda("is_current_stream_capturing", return_value=True),
        pytest.raises(RuntimeError, match="CUDA graph"),
    ):
        ours(integers(2, 16))


@pytest.mark.slow
def test_importing_starts_no_cuda_context_and_writes_nothing(tmp_path):
    program = (
        "import sys, torch, tp_triton as tp\n"
        "with tp.explain() as trace: tp.ParallelMLP(4)(torch.ones(4))\n"
        "assert not torch.cuda.is_initialized() and 'transformers' not in sys.modules\n"
        "assert trace.gemms[0].backend == 'torch'"
    )
    environment = {name: value for name, value in os.environ.items() if "TRITON" not in name and "XDG" not in name}
    subprocess.run([sys.executable, "-c", program], env=environment | {"HOME": str(tmp_path)}, check=True)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
