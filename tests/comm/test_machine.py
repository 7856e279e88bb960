"""The link that a group assumes. NVML's own Python bindings run over a stand-in for the driver's library."""

import os
import socket
import warnings
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pynvml as nvml
import pytest
import torch

from tests.tuning.test_link import table_in
from tp_triton.comm import machine, nccl
from tp_triton.kernels.config import Card
from tp_triton.schedule import profiles, tables

H100, A100, A30 = Card("H100", 90, 132, 0), Card("A100", 80, 108, 0), Card("A30", 80, 56, 0)
CUDA, SWITCH, DOWN = torch.device("cuda"), "switch", "down"
MIB_64 = 2**26

# The far end of each link of each GPU.
HGX = [[SWITCH] * 18] * 4
BRIDGED_PAIRS = [[gpu ^ 1] * 12 for gpu in range(4)]
MESH = [[peer for peer in range(4) if peer != gpu] * 4 for gpu in range(4)]
UNBRIDGED = [[DOWN] * 4] * 4
NO_NVLINK = [[]] * 4


class Driver:
    """libnvidia-ml, as seen by a process whose current device is `gpu`."""

    def __init__(self, wiring, gpu):
        self.ends, self.gpu, self.sessions = wiring[gpu], gpu, 0

    def nvmlInitWithFlags(self, flags):
        self.sessions += 1

    def nvmlShutdown(self):
        self.sessions -= 1

    def nvmlDeviceGetHandleByUUID(self, uuid, handle):
        return None if uuid.value == f"GPU-uuid{self.gpu}".encode() else nvml.NVML_ERROR_NOT_FOUND

    def nvmlDeviceGetNvLinkState(self, handle, link, active):
        if link >= len(self.ends):
            return nvml.NVML_ERROR_INVALID_ARGUMENT if self.ends else nvml.NVML_ERROR_NOT_SUPPORTED
        active._obj.value = self.ends[link] != DOWN

    def nvmlDeviceGetNvLinkRemoteDeviceType(self, handle, link, kind):
        kind._obj.value = nvml.NVML_NVLINK_DEVICE_TYPE_SWITCH * (self.ends[link] == SWITCH)

    def nvmlDeviceGetNvLinkRemotePciInfo_v2(self, handle, link, info):
        info._obj.busId = f"00000000:A{self.ends[link]}:00.0"

    def nvmlDeviceGetPciInfo_v3(self, handle, info):
        info._obj.busId = f"00000000:A{self.gpu}:00.0"


@contextmanager
def on_gpu(wiring, gpu, card=H100, uuid=None):
    driver = Driver(wiring, gpu)
    with (
        mock.patch.object(nvml, "_LoadNvmlLibrary"),
        mock.patch.object(nvml, "_nvmlGetFunctionPointer", lambda name: lambda *a: getattr(driver, name)(*a) or 0),
        mock.patch.object(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid=uuid or f"uuid{gpu}")),
        mock.patch.object(machine, "card_of", side_effect=[card]),
    ):
        yield
    assert driver.sessions == 0


def agreed(mesh):
    return machine.agreed_profile(mesh.get_group(), machine.survey(mesh.get_group(), "cuda"))


def ports(wiring, gpu):
    with on_gpu(wiring, gpu):
        return machine.ports_of(CUDA)


@pytest.mark.parametrize(
    ("wiring", "gpus", "nvlinks"),
    [
        (HGX, [0, 1, 2, 3], 18),
        (HGX, [3, 1], 18),
        (HGX, [1, 1], 0),
        ([*HGX[:3], [SWITCH] * 16 + [DOWN] * 2], [0, 3], 16),
        (BRIDGED_PAIRS, [2, 3], 12),
        (BRIDGED_PAIRS, [1, 2], 0),
        (BRIDGED_PAIRS, [0, 1, 2, 3], 0),
        (MESH, [0, 1, 2, 3], 12),
        (MESH, [0, 2], 4),
        (UNBRIDGED, [0, 1], 0),
        (NO_NVLINK, [0, 1], 0),
    ],
)
def test_only_the_links_between_the_groups_own_gpus_count(wiring, gpus, nvlinks):
    found = [ports(wiring, gpu) for gpu in gpus]
    assert [each.fault for each in found] == [None] * len(gpus)
    assert machine.nvlinks_between(found) == nvlinks


@pytest.mark.parametrize("wiring", [HGX, BRIDGED_PAIRS, MESH, UNBRIDGED], ids=["hgx", "pairs", "mesh", "unbridged"])
@pytest.mark.parametrize("ranks", [2, 4])
def test_tuning_on_one_gpu_expects_what_the_ranks_will_find(wiring, ranks):
    nvlinks = machine.nvlinks_between([ports(wiring, gpu) for gpu in range(ranks)])
    with on_gpu(wiring, 0, A30):
        assert machine.expected_profile(CUDA, ranks) == profiles.assumed(A30, ranks, False, nvlinks)


def test_fewer_links_are_slower_in_proportion():
    def beyond_latency(card, nvlinks):
        profile = profiles.assumed(card, 8, False, nvlinks)
        return profile.link_us("all_reduce", MIB_64) - profile.link_us("all_reduce", 1)

    assert beyond_latency(H100, 18) == 325 - 16
    assert beyond_latency(H100, 12) == pytest.approx((325 - 16) * 1.5)
    assert beyond_latency(A100, 12) == pytest.approx(595 - 21.4)
    assert beyond_latency(A30, 4) == pytest.approx((595 - 21.4) * 3)
    assert beyond_latency(Card("RTX 3090", 86, 82, 0), 4) == pytest.approx((595 - 21.4) * 600 / 112)
    assert beyond_latency(H100, 0) == pytest.approx(1.75 * MIB_64 / 32e3)


@pytest.mark.parametrize(("gpus", "source"), [([3, 2], "on NVLink, scaled to 600 GB/s"), ([1, 2], "assumed pcie")])
def test_a_group_goes_by_its_own_gpus(mesh, gpus, source):
    with on_gpu(BRIDGED_PAIRS, gpus[mesh.get_rank()], [H100, A30][mesh.get_rank()]):
        profile = agreed(mesh)
    assert source in profile.source and (profile.sms, profile.link_sms) == (132, 16)


def test_a_probe_that_fails_on_one_rank_is_named_on_all(mesh):
    with on_gpu(HGX, mesh.get_rank(), uuid="hidden" if mesh.get_rank() else None):
        source = agreed(mesh).source
    assert source == "assumed pcie at 32 GB/s, since NVML gave NVMLError_NotFound: Not Found"


def test_a_card_that_one_rank_refuses_raises_on_all(mesh):
    card = RuntimeError("a V100 is too old") if mesh.get_rank() == 0 else H100
    with on_gpu(HGX, mesh.get_rank(), card), pytest.raises(RuntimeError, match="rank 0: a V100 is too old"):
        agreed(mesh)


def test_across_hosts_nvlink_does_not_count(mesh):
    with (
        on_gpu(HGX, mesh.get_rank()),
        mock.patch.object(socket, "gethostname", lambda: f"host {mesh.get_rank()}"),
        pytest.warns(match="spans the hosts"),
    ):
        assert "infiniband" in agreed(mesh).source


@pytest.mark.parametrize(
    ("backend", "devices", "gpus", "environment", "outcome"),
    [
        ("nccl", (0, 1), 2, {}, None),
        ("nccl", (0, 0), 2, {}, r"ranks \[0, 1\] are all on one GPU, cuda:0.*LOCAL_RANK.*set_device"),
        ("gloo", (0, 0), 2, {}, "applies LOCAL_RANK only if nothing has used CUDA"),
        ("nccl", (0, 0), 1, {}, "start fewer ranks"),
        ("gloo", (0, 0), 1, {}, None),
        ("nccl", (0, 0), 1, {"NCCL_MULTI_RANK_GPU_ENABLE": "1"}, None),
        ("nccl", (0, 0), 1, {"NCCL_HOSTID": "host {}"}, None),
    ],
)
def test_ranks_that_are_on_one_gpu_by_accident_are_told(mesh, backend, devices, gpus, environment, outcome):
    rank = mesh.get_rank()
    expecting = warnings.catch_warnings(action="error")
    if outcome:
        expecting = pytest.raises(RuntimeError, match=outcome) if backend == "nccl" else pytest.warns(match=outcome)
    with (
        on_gpu(HGX, devices[rank]),
        mock.patch.multiple(torch.cuda, current_device=lambda: devices[rank], device_count=lambda: gpus),
        mock.patch.dict(
            os.environ, {name: text.format(rank) for name, text in environment.items()}, LOCAL_RANK=str(rank)
        ),
        mock.patch.object(nccl, "backend_name", lambda *_: backend),
        expecting,
    ):
        assert machine.survey(mesh.get_group(), "cuda").shared == (devices[0] == devices[1])


def test_tuning_on_one_gpu_finds_what_a_group_has_measured(mesh, tmp_path):
    with (
        table_in(tmp_path / str(mesh.get_rank())),
        mock.patch.dict(os.environ, NCCL_ALGO="Ring", TP_TRITON_GEMM="cublas"),
        mock.patch.object(nccl, "backend_name", lambda *_: "nccl"),
    ):
        with on_gpu(HGX, mesh.get_rank()):
            key = machine.survey(mesh.get_group(), "cuda").key
        assert key == "H100|2 ranks|1 hosts|nccl|18 NVLinks|NCCL_ALGO=Ring TP_TRITON_GEMM=cublas"
        tables.remember_link(key, measured := replace(profiles.preset("pcie", 2), source="measured"))
        with on_gpu(HGX, 0):
            assert machine.expected_profile(CUDA, 2) == measured


def test_a_measured_link_comes_first_and_holds_at_least_one_sm(cache):
    measured = replace(profiles.preset("pcie", 2), source="measured", link_sms=0)
    tables.store(links={tables.link_key(H100, 2, 1): measured})
    with on_gpu(HGX, 0, uuid="hidden"):
        assert machine.expected_profile(CUDA, 2) == replace(measured, link_sms=1)
    assert profiles.assumed(Card("a slice", 90, 3, 0), 2, False).link_sms == 1


@pytest.mark.gpu
def test_the_real_nvml_knows_this_gpu():
    found, card = machine.ports_of(CUDA), torch.cuda.get_device_properties(CUDA)
    assert found.fault is None and found.gpu.endswith(f":{card.pci_bus_id:02x}:{card.pci_device_id:02x}.0")
