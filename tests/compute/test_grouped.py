"""The experts' kernels at first use, with a stand-in timer and planted faults."""

import warnings
from contextlib import contextmanager
from unittest import mock

import pytest
import torch

import tp_triton as tp
from tests.compute.test_first_use import process, stored
from tests.support.helpers import DEVICE, deterministic
from tp_triton.compute import checked, grouped, grouped_torch
from tp_triton.compute.backend import TRITON, without_kernels
from tp_triton.kernels import grouped as kernels
from tp_triton.models.sizes import ExpertSizes, Sizes
from tp_triton.tuning.shard import Shard

SIZES = Sizes(16, 8, 1, 1, 16, 1, 0, "silu", True, False, "rms", experts=ExpertSizes(3, 2))


def step(train=False, dtype=torch.bfloat16, clamped=False):
    """Of a block of experts, whose result must be PyTorch's. Returns who ran each grouped GEMM, and why."""
    shard = Shard(SIZES._replace(experts=SIZES.experts._replace(clamped=clamped)), 1, dtype)
    call = shard.call("block", inputs := shard.inputs("block", 5, DEVICE), "", train)
    with tp.explain() as trace:
        call()
    settings, op = call.args[1], call.func.__self__
    with without_kernels():
        (expected,) = op.apply(inputs, settings)
    torch.testing.assert_close(op.apply(inputs, settings)[0], expected, rtol=0.03, atol=0.1)
    return [(gemm.backend, gemm.reason) for gemm in trace.gemms if "groups" in gemm.problem.epilogue]


def with_pytorchs_kernel(has=True):
    return mock.patch.object(grouped_torch, "_has_cutlass", lambda device: has)


@contextmanager
def miscompiled(spoil):
    def wrong(call, config, sms):
        kernels.launch_grouped(call, config, sms)
        spoil(call)

    with mock.patch.object(grouped, "launch_grouped", wrong), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield caught


@pytest.mark.parametrize(("us", "ours"), [((103, 100), False), ((101, 100), True)])
def test_pytorchs_runs_where_it_is_faster_and_a_later_run_measures_nothing(tmp_path, us, ours):
    with with_pytorchs_kernel(), process(tmp_path, us):
        first = step()
    assert [backend for backend, _ in first] == [TRITON.name if ours else "torch"] * 2
    assert sum("groups" in key and found["us"] == us[0] for key, found in stored(tmp_path).items()) == 2
    with with_pytorchs_kernel(), process(tmp_path, us[::-1]) as timed:
        assert step() == first
    assert not timed.called


@pytest.mark.parametrize("clamped", [False, True])
def test_a_loop_on_the_host_is_no_rival_and_all_six_kernels_pass_their_check(tmp_path, clamped):
    with with_pytorchs_kernel(False), process(tmp_path, (9, 1)):
        assert step(train=True, clamped=clamped) == [(TRITON.name, "untuned default; its values are checked")] * 6
    assert not any(found["fault"] for found in stored(tmp_path).values())


def test_where_nothing_may_be_timed_ours_runs_unless_the_other_is_forced(tmp_path):
    with with_pytorchs_kernel(), process(tmp_path, (9, 1)), deterministic():
        assert all(backend == TRITON.name and "not timed" in reason for backend, reason in step())
    with process(tmp_path, TP_TRITON_GEMM="cublas"):
        assert step() == [("torch", "TP_TRITON_GEMM=cublas")] * 2


FAULTS = {
    "a last row": (lambda call: call.gating and call.d_weights is None and call.out[-1].zero_(), 1, "out"),
    "the routing weights' gradient": (lambda call: call.d_weights is None or call.d_weights.mul_(2), 1, "d_weights"),
    "an unused expert's gradient": (lambda call: call.is_gradient and call.out[1].add_(0.01), 2, "expert 1"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_kernel_is_named_and_never_used(tmp_path, fault):
    spoil, count, named = FAULTS[fault]
    with process(tmp_path), miscompiled(spoil) as caught:
        refused = [reason for backend, reason in step(True, torch.float32) if backend == "torch"]
    assert len(refused) == count and all(f"wrong here: {named} is off" in reason for reason in refused)
    assert any("gives wrong results on this machine" in str(warning.message) for warning in caught)


@pytest.mark.parametrize("name", ["sort", "combine"])
def test_a_wrong_sort_or_sum_is_replaced_by_pytorchs(tmp_path, name):
    def wrong(given, result, *others):
        getattr(kernels, f"launch_{name}")(given, result, *others)
        (result.order if name == "sort" else result)[-1] = 0

    with process(tmp_path), mock.patch.object(checked, f"launch_{name}", wrong), pytest.warns(match="expert.*wrong"):
        step(dtype=torch.float32)
