"""A second NCCL communicator for a group, for the transfers that run beside a GEMM.

By default NCCL takes up to 24 SMs, in clusters that each need four free SMs close together, and waits for a persistent
GEMM to end if it cannot have them. This one takes only the SMs that the GEMMs leave, wherever they are.

It is built on the group's store, not by `new_group`. That would have to be called by every rank of the world, and
advances the counter that names the user's later groups.
"""

import threading
import warnings
from typing import Any

import torch
import torch.distributed as dist

from tp_triton import private
from tp_triton.comm.agreement import attempt
from tp_triton.schedule.profiles import Profile

DEFAULT_SMS = 24  # what a ring takes on the user's communicator
PATIENCE_SECONDS = 120.0


def carries(group: dist.ProcessGroup, device_type: str) -> bool:
    """Whether the group's tensors on that device go by NCCL."""
    return device_type == "cuda" and "cuda:nccl" in dist.get_backend_config(group)


def uncapped_sms(profile: Profile) -> int:
    """What GEMMs have to leave free where there is no capped communicator."""
    return max(profile.link_sms, min(DEFAULT_SMS, profile.sms // 4))


def options_for(group: dist.ProcessGroup, device: torch.device, sms: int) -> Any:
    options = dist.ProcessGroupNCCL.Options()
    options.config.max_ctas = sms
    options.config.cga_cluster_size = 0
    options.global_ranks_in_group = dist.get_process_group_ranks(group)
    private.set_timeout(options, private.timeout_of(private.backend_of(group, device)))
    return options


def _backend(store: dist.Store, group: dist.ProcessGroup, device: torch.device, sms: int) -> Any:
    return dist.ProcessGroupNCCL(store, group.rank(), group.size(), options_for(group, device, sms))


def capped_communicator(group: dist.ProcessGroup, device: torch.device, sms: int) -> dist.ProcessGroup | None:
    """A collective. If it fails on any rank, all of them warn and get None."""
    shared: Any = group.get_group_store()
    name = f"tp_triton/communicator/{shared.add(f'tp_triton/communicators/{group.rank()}', 1)}"
    made: list[dist.ProcessGroup] = []

    def connect() -> None:
        store = dist.PrefixStore(name, shared.clone())  # a store that is waiting serves no other thread
        backend = _backend(store, group, device, sms)
        made.append(private.unregistered_group(backend, store, device, f"{group.group_name}/{name}"))
        _try_out(made[0], device)

    if not (fault := attempt(group, "making a communicator", connect, PATIENCE_SECONDS)):
        return made[0]
    for communicator in made:
        threading.Thread(target=communicator.abort, daemon=True).start()
    warnings.warn(
        f"tp-triton could not make a communicator of {sms} SMs for process group {group.group_name!r} ({fault}). "
        "All transfers use the group's own. Results are the same, and overlap gains less.",
        stacklevel=2,
    )
    return None


def _try_out(communicator: dist.ProcessGroup, device: torch.device) -> None:
    """NCCL connects at the first collective. On a stream of its own, one that never ends holds up nothing else."""
    api = torch.get_device_module(device)
    api.set_device(device)
    with api.stream(api.Stream()):
        count = torch.ones(1, device=device)
        dist.all_reduce(count, group=communicator)
        if (found := count.item()) != communicator.size():
            raise RuntimeError(f"a sum of ones over {communicator.size()} ranks gave {found}")
