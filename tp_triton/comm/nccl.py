"""A second NCCL communicator for a group, for the transfers that overlap with a GEMM.

By default NCCL takes up to 24 SMs, in clusters that each need four free SMs close together, and waits for a persistent
GEMM to end if it cannot have them. This one takes only the SMs that the GEMMs leave, wherever they are.

It is built on the group's store, not by `new_group`. That would have to be called by every rank of the world, and
advances the counter that names the user's later groups.
"""

import os
import re
import threading
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from tp_triton import private
from tp_triton.comm import collectives
from tp_triton.comm.agreement import attempt, exchange, first_fault, wait_until
from tp_triton.kernels.device import capturing
from tp_triton.schedule.profiles import Profile
from tp_triton.schedule.work import Kind

DEFAULT_SMS = 24  # what a ring takes on the user's communicator
PATIENCE_SECONDS, CLOSING_SECONDS = 120.0, 60.0
TRIAL_BYTES = tuple(2**power for power in range(9, 26, 2))  # NCCL picks an algorithm by the message's size
GRAPH_REGISTER = "NCCL_GRAPH_REGISTER"

_MOST_SMS = 32  # that NCCL takes of its own accord, on any card
_FLOORS = ("NCCL_MIN_NCHANNELS", "NCCL_MIN_NRINGS", "NCCL_MIN_CTAS")
_SPEED_SETTINGS = (
    *_FLOORS, "NCCL_MAX_NCHANNELS", "NCCL_MAX_NRINGS", "NCCL_MAX_CTAS", "NCCL_ALGO", "NCCL_PROTO", "NCCL_NVLS_ENABLE",
    "NCCL_P2P_DISABLE", "NCCL_P2P_LEVEL", "NCCL_SHM_DISABLE", "NCCL_IB_DISABLE", "NCCL_NET",
)  # fmt: skip
_KINDS: tuple[Kind, ...] = ("all_reduce", "reduce_scatter", "all_gather")
_WHAT = "making a communicator"


def carries(group: dist.ProcessGroup, device_type: str) -> bool:
    """Whether the group's tensors on that device go by NCCL."""
    return device_type == "cuda" and "cuda:nccl" in dist.get_backend_config(group)


def backend_name(group: dist.ProcessGroup, device_type: str) -> str:
    if carries(group, device_type):
        return "nccl"
    return "gloo" if "gloo" in (name := dist.get_backend_config(group)) else name.rpartition(":")[2]


def settings() -> dict[str, str]:
    """NCCL's settings that change the link's speed, from where it reads them: its files, then the environment."""
    found: dict[str, str] = {}
    for path in ("/etc/nccl.conf", os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf")):
        with suppress(OSError):
            found.update(re.findall(r"(?m)^(\w+)=(.*)$", Path(path).read_text(encoding="utf-8", errors="replace")))
    found.update(os.environ)
    return {name: value for name in _SPEED_SETTINGS if (value := found.get(name, "").strip())}


def sms_taken(group: dist.ProcessGroup, asked: int) -> int:
    """A collective. What a communicator capped at `asked` SMs will take, since NCCL's settings overrule the cap."""
    counts = {name: int(value) for name, value in settings().items() if re.fullmatch(r"[1-9][0-9]{0,3}", value)}
    most = min(counts["NCCL_MAX_CTAS"], _MOST_SMS) if "NCCL_MAX_CTAS" in counts else asked
    return max(exchange(group, max(1, most, *(counts.get(name, 0) for name in _FLOORS)), _WHAT))


def guard_graph_capture(group: dist.ProcessGroup) -> None:
    """A collective. NCCL registers the buffers of a captured collective, which faults or hangs on expandable segments.

    It reads the variable at the process's first captured collective, so setting it now is early enough.
    """
    expandable = "expandable_segments:True" in private.allocator_settings().replace(" ", "")
    if any(exchange(group, expandable, _WHAT)) and os.environ.setdefault(GRAPH_REGISTER, "0") != "0":
        warnings.warn(
            f"with {GRAPH_REGISTER}={os.environ[GRAPH_REGISTER]} and expandable_segments:True, a CUDA graph that holds "
            f"a collective can fault or hang. Unset {GRAPH_REGISTER}, and tp-triton turns it off.",
            stacklevel=2,
        )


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
        try_out(made[0], device)

    fault = first_fault(group, "a CUDA graph is being captured" if capturing() else None, _WHAT)
    if not (fault := fault or attempt(group, _WHAT, connect, PATIENCE_SECONDS)):
        return made[0]
    for communicator in made:
        abandon(communicator)
    warnings.warn(
        f"tp-triton could not make a communicator of {sms} SMs for process group {group.group_name!r} ({fault}). "
        "All transfers use the group's own. Results are the same, and overlap gains less.",
        stacklevel=2,
    )
    return None


def try_out(communicator: dist.ProcessGroup, device: torch.device) -> None:
    """Runs each collective at rising sizes, because NCCL connects an algorithm, and allocates for it, at its first use.

    On a stream of its own, a collective that never ends holds up nothing else.
    """
    api, ranks = torch.get_device_module(device), communicator.size()
    api.set_device(device)
    # Allocated on the default stream, whose cache the layers then take it from.
    scratch = torch.empty(ranks + 1, TRIAL_BYTES[-1] // 4 // ranks, dtype=torch.float32, device=device).view(-1)
    api.synchronize(device)
    with api.stream(api.Stream()):
        for nbytes in TRIAL_BYTES:
            width = max(1, nbytes // 4 // ranks)
            whole, part = scratch[: (ranks + 1) * width].split([ranks * width, width])
            for kind, out, source in zip(_KINDS, (whole, part, whole), (whole, whole, part)):
                out.zero_()
                source.fill_(1)
                if work := collectives.start(kind, out, source, communicator, lambda: None):
                    work.wait()
                if (found := {end.item() for end in out.aminmax()}) != {1 if kind == "all_gather" else ranks}:
                    raise RuntimeError(f"{kind} of ones over {ranks} ranks gave {sorted(found)} at {nbytes:,} bytes")


def abandon(communicator: dist.ProcessGroup) -> None:
    """Ends its kernels, wherever they are. Even that can block."""
    _bounded(communicator.abort, 0)


def close(communicator: dist.ProcessGroup, streams: Sequence[Any]) -> None:
    """Shutting down waits for the transfers on `streams`, which never end once a peer has died. So it is bounded."""
    try:
        idle = wait_until(lambda: all(stream.query() for stream in streams), CLOSING_SECONDS)
    except RuntimeError:  # the device has failed, and the program has its error
        return abandon(communicator)
    if not idle:
        abandon(communicator)
        return warnings.warn(
            f"tp-triton's transfers had not ended {CLOSING_SECONDS:g} s after their process group was destroyed, so a "
            "rank has probably died. They are aborted, and results that were waiting for them are invalid.",
            stacklevel=2,
        )
    _bounded(communicator.shutdown, CLOSING_SECONDS)  # it also waits for the host's other ranks


def _bounded(call: Callable[[], object], seconds: float) -> None:
    """Waits that long at most for `call`."""
    thread = threading.Thread(target=call, daemon=True)
    try:
        thread.start()
    except RuntimeError:  # Python 3.12 starts none while it exits, and programs destroy their groups in `atexit`
        call()
    else:
        thread.join(seconds)
