"""How a group's GPUs are connected, and the profile that follows from it.

Each rank asks NVML about its own GPU. PyTorch's `_detect_dma_connectivity` sees only a process's visible devices, so it
finds no link where a launcher shows each rank one GPU.
"""

import os
import socket
import warnings
from collections import Counter
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from tp_triton.comm import agreement, nccl
from tp_triton.compute.backend import forced_gemm
from tp_triton.kernels.config import Card
from tp_triton.kernels.device import card_of
from tp_triton.schedule import profiles, tables, transports
from tp_triton.schedule.profiles import Profile

_SWITCH = "NVSwitch"
_WHAT = "the group's first layer"


class Ports(NamedTuple):
    """One GPU's active NVLinks."""

    gpu: str  # its PCI address, which is the same in every process
    links: dict[str, int]  # how many go to each other GPU, by its address, and to `_SWITCH`
    fault: str | None = None  # why they are unknown


class Machine(NamedTuple):
    """What a group runs on. It is the same on all of the group's ranks."""

    card: Card | None  # the first rank's, or None on CPUs
    ranks: int
    hosts: int
    nvlinks: int
    backend: str
    settings: str = ""  # the user's, where they change what is measured
    shared: bool = False  # whether any two ranks are on one GPU
    fault: str | None = None  # why some GPU's NVLinks are unknown

    @property
    def key(self) -> str:
        """Of its link in a table."""
        assert self.card is not None
        wires = "unknown links" if self.fault else f"{self.nvlinks} NVLinks"
        parts = (tables.link_key(self.card, self.ranks, self.hosts), self.backend, wires, self.settings)
        return "|".join(filter(None, parts))

    def stored(self) -> Profile | None:
        """From this rank's tables. An entry whose key ends at the hosts counts for any backend and any wires."""
        if self.card is None:
            return None
        if found := tables.loaded().link(self.key):
            return found
        return self.known() if tables.loaded().link(tables.link_key(self.card, self.ranks, self.hosts)) else None

    def known(self) -> Profile:
        """`tp.explain()` prints the source, and so says why NVLink was not found."""
        profile = tables.known_profile(self.card, self.ranks, self.hosts, self.nvlinks)
        if self.fault is None or not profile.source.startswith("assumed pcie"):
            return profile
        return replace(profile, source=f"{profile.source}, since NVML gave {self.fault}")


def survey(group: dist.ProcessGroup, device_type: str) -> Machine:
    """It waits for all of the group's ranks. If one of them cannot run where it is, all of them raise."""
    backend = nccl.backend_name(group, device_type)
    mine: dict[str, Any] = {"host": socket.gethostname(), "ports": Ports("", {}), "settings": _settings(backend)}
    if device_type == "cuda":
        try:
            mine["card"] = card_of(torch.device("cuda"))
        except RuntimeError as error:
            mine["refusal"] = f"rank {dist.get_rank()}: {error}"
        mine |= {"ports": ports_of(torch.device("cuda")), "seat": _seat()}
    everyone = agreement.exchange(group, mine, _WHAT)
    if refusals := [theirs["refusal"] for theirs in everyone if "refusal" in theirs]:
        raise RuntimeError(refusals[0])
    hosts, gpus = sorted({theirs["host"] for theirs in everyone}), [Ports(*theirs["ports"]) for theirs in everyone]
    if len(hosts) > 1:
        warnings.warn(
            f"a tensor-parallel group spans the hosts {hosts}, where the link will dominate. Keep it within "
            "one, as the innermost axis of the mesh, and use FSDP2 or pipelining across them.",
            stacklevel=2,
        )
    seats = [_Seat(*theirs["seat"]) for theirs in everyone if theirs.get("seat")]
    shared = agreement.has_peers(group) and _check_seats(seats, backend)
    card = Card(*everyone[0]["card"]) if device_type == "cuda" else None
    nvlinks = nvlinks_between(gpus) if len(hosts) == 1 else 0
    fault = next((ports.fault for ports in gpus if ports.fault), None)
    return Machine(card, group.size(), len(hosts), nvlinks, backend, everyone[0]["settings"], shared, fault)


def _settings(backend: str) -> str:
    """`TP_TRITON_GEMM` decides which GEMM is timed during a transfer. A bad value is refused by the first GEMM."""
    found = nccl.settings() if backend == "nccl" else {}
    with suppress(ValueError):
        if forced := forced_gemm():
            found["TP_TRITON_GEMM"] = forced
    return " ".join(f"{name}={value}" for name, value in found.items())


class _Seat(NamedTuple):
    """Where a rank computes."""

    rank: int
    uuid: str
    device: int
    unapplied: bool  # its LOCAL_RANK names another GPU that it can see
    nccl_host: str  # NCCL refuses two ranks on one GPU, unless they differ in this


def _seat() -> _Seat | None:
    with suppress(Exception):  # the card has been refused, which says more
        device, local = torch.cuda.current_device(), os.environ.get("LOCAL_RANK", "")
        unapplied = local.isdecimal() and device != int(local) < torch.cuda.device_count()
        allowed = os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") == "1"
        host = f"rank {dist.get_rank()}" if allowed else os.environ.get("NCCL_HOSTID", "")
        return _Seat(dist.get_rank(), str(torch.cuda.get_device_properties(device).uuid), device, unapplied, host)
    return None


def _check_seats(seats: list[_Seat], backend: str) -> bool:
    """Returns whether ranks share a GPU. Raises if NCCL would refuse that, and warns if it looks like an accident."""
    for uuid, count in Counter(seat.uuid for seat in seats).most_common(1):
        if count == 1:
            break
        sharers = [seat for seat in seats if seat.uuid == uuid]
        message = f"ranks {[seat.rank for seat in sharers]} are all on one GPU, cuda:{sharers[0].device}. "
        if unapplied := any(seat.unapplied for seat in sharers):
            message += (
                "init_device_mesh applies LOCAL_RANK only if nothing has used CUDA before it, and even "
                'get_device_name() does. Call torch.cuda.set_device(int(os.environ["LOCAL_RANK"])) first of all.'
            )
        else:
            message += (
                "NCCL needs a GPU for each rank: start fewer ranks, or give each its own by torch.cuda.set_device."
            )
        if backend == "nccl" and len({seat.nccl_host for seat in sharers}) < count:
            raise RuntimeError(message)
        if unapplied:
            warnings.warn(message, stacklevel=2)
        return True
    return False


def agreed_profile(group: dist.ProcessGroup, machine: Machine) -> Profile:
    """A collective. That of the first rank whose table has one, and otherwise what the first rank assumes."""
    stored = machine.stored()
    offers = agreement.exchange(group, (stored is not None, (stored or machine.known()).encode()), _WHAT)
    return profiles.decode(next((text for measured, text in offers if measured), offers[0][1]))


def expected_profile(device: torch.device, ranks: int) -> Profile:
    """What `ranks` ranks would agree on, if they ran on this GPU and on those that it is best connected to."""
    ports = ports_of(device) if device.type == "cuda" else Ports("", {})
    direct = sorted((count for end, count in ports.links.items() if end != _SWITCH), reverse=True)
    nvlinks = ports.links.get(_SWITCH) or (sum(direct[: ranks - 1]) if len(direct) >= ranks - 1 else 0)
    machine = Machine(card := card_of(device), ranks, 1, nvlinks, "nccl", _settings("nccl"), fault=ports.fault)
    known = machine.stored() or machine.known()
    multicast = known.peer.multicast if known.peer else _SWITCH in ports.links and card.capability >= 90
    return transports.in_use(known, *transports.settings(), multicast)


def nvlinks_between(gpus: list[Ports]) -> int:
    """The links that the worst-connected GPU has to the others; or 0 if any two must talk over PCIe.

    A collective goes at its slowest hop's pace, so bridges that join pairs do nothing for four ranks.
    """
    addresses = {ports.gpu for ports in gpus}
    if len(addresses) < len(gpus):  # ranks share a GPU
        return 0
    if switched := min(ports.links.get(_SWITCH, 0) for ports in gpus):
        return switched
    direct = [[ports.links.get(peer, 0) for peer in addresses - {ports.gpu}] for ports in gpus]
    return min(map(sum, direct)) if all(map(all, direct)) else 0


def ports_of(device: torch.device) -> Ports:
    """Never raises, since a profile only bears on speed and the other ranks are waiting."""
    try:
        return _ask_nvml(f"GPU-{torch.cuda.get_device_properties(device).uuid}")
    except Exception as error:  # NVML is often absent or restricted in containers, and fails in many ways
        return Ports("", {}, f"{type(error).__name__}: {error}")


def _ask_nvml(uuid: str) -> Ports:
    import pynvml as nvml

    links: Counter[str] = Counter()
    with ExitStack() as stack:
        nvml.nvmlInit()
        stack.callback(nvml.nvmlShutdown)
        gpu = nvml.nvmlDeviceGetHandleByUUID(uuid)
        for link in range(nvml.NVML_NVLINK_MAX_LINKS):
            try:
                if not nvml.nvmlDeviceGetNvLinkState(gpu, link):
                    continue
            except (nvml.NVMLError_NotSupported, nvml.NVMLError_InvalidArgument):  # the card has no such link
                continue
            if nvml.nvmlDeviceGetNvLinkRemoteDeviceType(gpu, link) == nvml.NVML_NVLINK_DEVICE_TYPE_SWITCH:
                links[_SWITCH] += 1
            else:
                links[nvml.nvmlDeviceGetNvLinkRemotePciInfo(gpu, link).busId.lower()] += 1
        return Ports(nvml.nvmlDeviceGetPciInfo(gpu).busId.lower(), dict(links))
