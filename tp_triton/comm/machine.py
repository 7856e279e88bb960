"""How a group's GPUs are connected, and the profile that follows from it.

Each rank asks NVML about its own GPU. PyTorch's `_detect_dma_connectivity` sees only a process's visible devices, so it
finds no link where a launcher shows each rank one GPU.
"""

import socket
import warnings
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.distributed as dist

from tp_triton.comm import agreement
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


def agreed_profile(group: dist.ProcessGroup, device_type: str) -> Profile:
    """The first rank's profile, for the link that joins the group's GPUs. It waits for all of the group's ranks."""
    card, refusal, ports = None, None, Ports("", {})
    if device_type == "cuda":
        try:
            card = card_of(torch.device("cuda"))
        except RuntimeError as error:  # raised below, on every rank
            refusal = f"rank {dist.get_rank()}: {error}"
        ports = ports_of(torch.device("cuda"))
    names, refusals, found = zip(*agreement.exchange(group, (socket.gethostname(), refusal, ports), _WHAT))
    if any(refusals):
        raise RuntimeError(next(filter(None, refusals)))
    hosts, gpus = sorted(set(names)), [Ports(*fields) for fields in found]
    if len(hosts) > 1:
        warnings.warn(
            f"a tensor-parallel group spans the hosts {hosts}, where the link will dominate. Keep it within "
            "one, as the innermost axis of the mesh, and use FSDP2 or pipelining across them.",
            stacklevel=2,
        )
    mine = tables.known_profile(card, group.size(), len(hosts), nvlinks_between(gpus))
    return profiles.decode(agreement.exchange(group, _with_fault(mine, gpus).encode(), _WHAT)[0])


def expected_profile(device: torch.device, ranks: int) -> Profile:
    """What `ranks` ranks would agree on, if they ran on this GPU and on those that it is best connected to."""
    ports = ports_of(device) if device.type == "cuda" else Ports("", {})
    direct = sorted((count for end, count in ports.links.items() if end != _SWITCH), reverse=True)
    nvlinks = ports.links.get(_SWITCH) or (sum(direct[: ranks - 1]) if len(direct) >= ranks - 1 else 0)
    known = _with_fault(tables.known_profile(card := card_of(device), ranks, 1, nvlinks), [ports])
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


def _with_fault(profile: Profile, gpus: list[Ports]) -> Profile:
    """`tp.explain()` prints the source, and so says why NVLink was not found."""
    fault = next((ports.fault for ports in gpus if ports.fault), None)
    if fault is None or not profile.source.startswith("assumed pcie"):
        return profile
    return replace(profile, source=f"{profile.source}, since NVML gave {fault}")
