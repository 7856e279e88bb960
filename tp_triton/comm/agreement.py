"""What the ranks of a group settle or compare on the host. It goes through their store, not through a collective,
which would itself hang or misread when the ranks disagree.
"""

import json
import os
import socket
import warnings
import zlib
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
import torch.distributed as dist
from torch import Tensor

from tp_triton.comm.link import Link
from tp_triton.kernels.device import card_of
from tp_triton.schedule import tables

_profiles: WeakKeyDictionary[dist.ProcessGroup, str] = WeakKeyDictionary()
_compared: WeakSet[dist.ProcessGroup] = WeakSet()


def debugging() -> bool:
    return os.environ.get("TP_TRITON_DEBUG", "0") not in ("", "0")


def exchange(group: dist.ProcessGroup, value: Any, what: str) -> list[Any]:
    """Every rank's `value`, by group rank. Values must survive JSON."""
    if dist.get_backend(group) == "fake":  # PyTorch's stand-in group, which has no peers
        return [value] * group.size()
    store: Any = group.get_group_store()
    rank = group.rank()
    turn = store.add(f"tp_triton/turn/{rank}", 1)
    keys = [f"tp_triton/{turn}/{peer}" for peer in range(group.size())]
    store.set(keys[rank], json.dumps([what, value]))
    patience = timedelta(seconds=float(os.environ.get("TP_TRITON_DEBUG_TIMEOUT", 60))) if debugging() else store.timeout
    try:
        store.wait(keys, patience)
    except RuntimeError as error:
        absent = [dist.get_global_rank(group, peer) for peer, key in enumerate(keys) if not store.check([key])]
        raise RuntimeError(f"ranks {absent} did not reach {what} within {patience.total_seconds():g} s") from error
    places, values = zip(*(json.loads(store.get(key)) for key in keys))
    store.delete_key(f"tp_triton/{turn - 1}/{rank}")  # everyone has read it, or they would not be at this turn
    _require_alike(group, "which call comes next", places)
    return list(values)


def agreed_profile(group: dist.ProcessGroup, device_type: str) -> str:
    """The first rank's profile, encoded. The first call for a group waits for all of its ranks."""
    if group not in _profiles:
        hosts = sorted(set(exchange(group, socket.gethostname(), "the group's first layer")))
        if len(hosts) > 1:
            warnings.warn(
                f"a tensor-parallel group spans the hosts {hosts}, where the link will dominate. Keep it within "
                "one, as the innermost axis of the mesh, and use FSDP2 or pipelining across them.",
                stacklevel=2,
            )
        card = card_of(torch.device("cuda")) if device_type == "cuda" else None
        mine = tables.known_profile(card, group.size(), len(hosts))
        _profiles[group] = exchange(group, mine.encode(), "the group's first layer")[0]
    return _profiles[group]


def compare(
    link: Link, what: str, facts: dict[str, Any], replicated: dict[str, Tensor | None], sliced: Tensor | None = None
) -> None:
    """In debug mode, raises on every rank if they differ in `facts` or in the `replicated` tensors.

    A rank cannot tell by itself whether its slice of a sequence, `sliced`, is as long as the others'. So facts about
    one are also compared outside debug mode: always on CPUs, and on GPUs once, since it holds the hosts in step.
    """
    if link.group is None:
        return
    if debugging():
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("TP_TRITON_DEBUG reads tensors on the host, so it cannot be captured in a CUDA graph")
        facts = facts | {f"the checksum of {name}": _checksum(tensor) for name, tensor in replicated.items()}
    elif sliced is None or (sliced.is_cuda and link.group in _compared):
        return
    else:
        _compared.add(link.group)
    everyone = exchange(link.group, {name: str(fact) for name, fact in facts.items()}, what)
    for name in dict.fromkeys(name for theirs in everyone for name in theirs):
        _require_alike(link.group, f"{name} in {what}", [theirs.get(name) for theirs in everyone])


def _checksum(tensor: Tensor | None) -> int | None:
    if tensor is None or not tensor.numel():
        return None
    return zlib.crc32(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)


def _require_alike(group: dist.ProcessGroup, what: str, values: Any) -> None:
    holders: dict[Any, list[int]] = {}
    for peer, value in enumerate(values):
        holders.setdefault(value, []).append(dist.get_global_rank(group, peer))
    if len(holders) > 1:
        sides = "; ".join(f"rank {', '.join(map(str, ranks))}: {value}" for value, ranks in holders.items())
        raise ValueError(f"the ranks disagree on {what} ({sides}), and it must be the same on all of them")
