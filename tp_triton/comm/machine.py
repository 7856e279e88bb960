"""The profile of the machine that a group runs on."""

import socket
import warnings

import torch
import torch.distributed as dist

from tp_triton.comm.agreement import exchange
from tp_triton.kernels.device import card_of
from tp_triton.schedule import profiles, tables
from tp_triton.schedule.profiles import Profile


def agreed_profile(group: dist.ProcessGroup, device_type: str) -> Profile:
    """The first rank's profile. It waits for all of the group's ranks."""
    hosts = sorted(set(exchange(group, socket.gethostname(), "the group's first layer")))
    if len(hosts) > 1:
        warnings.warn(
            f"a tensor-parallel group spans the hosts {hosts}, where the link will dominate. Keep it within "
            "one, as the innermost axis of the mesh, and use FSDP2 or pipelining across them.",
            stacklevel=2,
        )
    card = card_of(torch.device("cuda")) if device_type == "cuda" else None
    mine = tables.known_profile(card, group.size(), len(hosts))
    return profiles.decode(exchange(group, mine.encode(), "the group's first layer")[0])
