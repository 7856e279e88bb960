"""One all-reduce on real ranks: ours over peer memory, the process group's, and PyTorch's over symmetric memory.

Each sums a message in place, which lies where that contender wants it.
"""

from collections.abc import Callable
from functools import partial
from importlib import import_module

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from bench.common.race import DTYPE, Rig, WrongResult, slowest, timings, unless_it_fails
from bench.common.real_ranks import Case, over_peer, run_on_ranks
from bench.common.results import Row
from tp_triton.comm.link import Link

_PYTORCH = {"symm-mem multimem": "multimem_all_reduce_", "symm-mem two-shot": "two_shot_all_reduce_"}


def _checked(message: Tensor, call: Callable[[], object], link: Link) -> Callable[[], object]:
    """It leaves zeros, which stay finite however often they are summed."""
    steps = (torch.arange(message.numel(), device=message.device) % 5).view(message.shape)
    message.copy_(steps + link.rank)
    call()
    if not torch.equal(message, (link.ranks * steps + sum(range(link.ranks))).to(DTYPE)):
        raise WrongResult(f"an all-reduce of {message.nbytes:,} bytes gave a wrong sum")
    message.zero_()
    return call


def _pytorch(op: str, like: Tensor, link: Link) -> Callable[[], object]:
    assert link.group is not None
    symmetric = import_module("torch.distributed._symmetric_memory")  # defines the ops
    message = symmetric.empty(like.shape, dtype=DTYPE, device=like.device)
    symmetric.rendezvous(message, link.group)
    return _checked(message, partial(getattr(torch.ops.symm_mem, op), message, "sum", link.group.group_name), link)


def measure(tokens: int, link: Link, rig: Rig) -> Row:
    slot = link.slot(0, (tokens, rig.sizes.shapes[0].hidden), DTYPE, rig.device)
    plain, absent = torch.empty_like(slot), {}
    contenders = {
        "ours": _checked(slot, partial(link.run_through, "all_reduce", slot, slot, slot), link),
        link.backend(rig.device): _checked(plain, partial(link.run_through, "all_reduce", plain, plain, None), link),
    }
    for label, op in _PYTORCH.items():
        entry = unless_it_fails(partial(_pytorch, op, plain, link), link.group)
        if isinstance(entry, str):
            absent[label] = entry
        else:
            contenders[label] = entry
    eager, in_graph = (timings(slowest(rig.time(contenders, graph), link.group)) for graph in (False, True))
    return eager | {"in_graph": in_graph, "bytes": slot.nbytes, "ranks": link.ranks, "absent": absent}


def cases(mesh: DeviceMesh, rig: Rig) -> list[Case]:
    """Those whose message fits the buffer."""
    link, hidden = over_peer(mesh), rig.sizes.shapes[0].hidden
    if isinstance(link, str) or link.buffer is None:
        raise SystemExit(f"peer memory cannot be used: {link}")
    counts = (8,) if rig.dry_run else (1, 16, 64, 128, 512, 2048, 8192, 16384)
    fitting = [tokens for tokens in counts if tokens * hidden * DTYPE.itemsize <= link.buffer.nbytes]
    return [("all-reduce", f"hidden {hidden}", tokens, partial(measure, tokens, link, rig)) for tokens in fitting]


def main() -> None:
    run_on_ranks("all_reduce", __doc__, cases)


if __name__ == "__main__":
    main()
