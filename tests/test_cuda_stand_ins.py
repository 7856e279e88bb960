"""The lines that only CUDA reaches, with `torch.cuda` replaced by mocks that keep its signatures."""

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
from tests.helpers import assert_equal, integers, mlp_pair
from tests.scenarios import FormulaLink, Scenario, at_once
from tp_triton.comm import agreement, pipeline
from tp_triton.comm import link as collectives
from tp_triton.compute import matmul
from tp_triton.compute.backend import FALLBACK, backend_for
from tp_triton.kernels import device
from tp_triton.kernels.config import Card, Config
from tp_triton.kernels.launch import describe
from tp_triton.ops import checks, flow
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


def test_a_launch_is_guarded_and_each_thread_gets_a_context_once():
    def launch_twice():
        for _ in range(2):
            with device.launching_on(SECOND):
                pass

    with cuda("device") as guard, cuda("set_device") as set_device:
        for _ in range(2):
            thread = threading.Thread(target=launch_twice)
            thread.start()
            thread.join()
    assert guard.call_args_list == [mock.call(SECOND)] * 4 and guard.return_value.__exit__.call_count == 4
    assert set_device.call_args_list == [mock.call(SECOND)] * 2


def test_the_link_stream_has_priority_and_is_on_the_tensors_device():
    with mock.patch.object(torch.cuda, "Stream") as stream:
        assert pipeline.streams_for.__wrapped__(SECOND).api is torch.cuda
    assert stream.call_args_list == [mock.call(SECOND), mock.call(SECOND, priority=-1)]


def test_a_cuda_collective_goes_on_the_current_stream():
    with mock.patch.object(torch.distributed, "all_reduce", autospec=True) as all_reduce:
        collectives.Link(None).send("all_reduce", tensor := SimpleNamespace(is_cuda=True), tensor)
    all_reduce.assert_called_once_with(tensor, group=None, async_op=False)


def test_a_column_slice_is_never_sent():
    with pytest.raises(ValueError, match="contiguous"):
        FormulaLink(at_once).run("all_reduce", torch.ones(2, 4)[:, :2])


@pytest.mark.fallback
def test_gemms_leave_the_link_its_sms_only_while_it_runs():
    spared = []
    with (
        mock.patch.object(torch.Tensor, "is_cpu", False),
        mock.patch.object(checks, "backend_for", lambda _: FALLBACK),
        mock.patch.object(flow, "matmul", lambda *arguments: spared.append(arguments[-1])),
    ):
        Scenario("mlp", False, chunks=2).run()
    assert spared == [0, 0, 16, 16] + [0, 0, 0] + [16] * 3  # forward, the input's gradient, the weights'


def test_cublas_is_passed_over_beside_the_link_and_for_a_wider_output(cache):
    a, b = integers(2, 16, 16, dtype=torch.bfloat16)
    problem, config = describe(a, b, matmul.PLAIN), Config(16, 16, 16, 4, 2)
    tables.store({tables.gemm_key(device.card_of(a.device), problem): tables.Tuned(config, use_cublas=True)})
    with tp.explain() as trace:
        for dtype, spare_sms in [(a.dtype, 0), (a.dtype, 1), (torch.float32, 0)]:
            matmul.matmul(a, b, out := torch.empty_like(a, dtype=dtype), spare_sms=spare_sms)
            assert_equal(out, (a @ b).to(dtype))
    assert [gemm.config for gemm in trace.gemms] == [None, config, config]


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
    link, sliced = collectives.link_named(tp.ParallelMLP(4, mesh=mesh).group), SimpleNamespace(is_cuda=True)
    agreement._compared.discard(link.group)
    with mock.patch.object(agreement, "exchange", wraps=agreement.exchange) as exchange:
        for _ in range(3):
            agreement.compare(link, "mlp", {"tokens": 3}, {}, sliced)
    assert exchange.call_count == 1


def test_debug_mode_refuses_a_capture():
    with (
        mock.patch.dict(os.environ, {"TP_TRITON_DEBUG": "1"}),
        cuda("is_initialized", return_value=True),
        cuda("is_current_stream_capturing", return_value=True),
        pytest.raises(RuntimeError, match="CUDA graph"),
    ):
        agreement.compare(SimpleNamespace(group="a group"), "mlp", {}, {})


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
