"""The link that a group assumes. NVML's own Python bindings run over a stand-in for the driver's library."""

import socket
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pynvml as nvml
import pytest
import torch

from tp_triton.comm import machine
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
        return profiles.assumed(card, 8, False, nvlinks).link_us("all_reduce", MIB_64) - 20

    assert beyond_latency(H100, 18) == 328
    assert beyond_latency(A100, 12) == pytest.approx(328 * 1.5)
    assert beyond_latency(A30, 4) == pytest.approx(328 * 4.5)
    assert beyond_latency(Card("B200", 100, 148, 0), 18) == pytest.approx(328 / 2)
    assert beyond_latency(H100, 0) == pytest.approx(10 + 1.75 * MIB_64 / 32e3)


@pytest.mark.parametrize(("gpus", "source"), [([3, 2], "NVLink curve, scaled to 600 GB/s"), ([1, 2], "assumed pcie")])
def test_a_group_goes_by_its_own_gpus(mesh, gpus, source):
    with on_gpu(BRIDGED_PAIRS, gpus[mesh.get_rank()], [H100, A30][mesh.get_rank()]):
        profile = machine.agreed_profile(mesh.get_group(), "cuda")
    assert source in profile.source and (profile.sms, profile.link_sms) == (132, 16)


def test_a_probe_that_fails_on_one_rank_is_named_on_all(mesh):
    with on_gpu(HGX, mesh.get_rank(), uuid="hidden" if mesh.get_rank() else None):
        source = machine.agreed_profile(mesh.get_group(), "cuda").source
    assert source == "assumed pcie at 32 GB/s, since NVML gave NVMLError_NotFound: Not Found"


def test_a_card_that_one_rank_refuses_raises_on_all(mesh):
    card = RuntimeError("a V100 is too old") if mesh.get_rank() == 0 else H100
    with on_gpu(HGX, mesh.get_rank(), card), pytest.raises(RuntimeError, match="rank 0: a V100 is too old"):
        machine.agreed_profile(mesh.get_group(), "cuda")


def test_across_hosts_nvlink_does_not_count(mesh):
    with (
        on_gpu(HGX, mesh.get_rank()),
        mock.patch.object(socket, "gethostname", lambda: f"host {mesh.get_rank()}"),
        pytest.warns(match="spans the hosts"),
    ):
        assert "infiniband" in machine.agreed_profile(mesh.get_group(), "cuda").source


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
