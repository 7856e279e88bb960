"""Starting a collective on a process group, and waiting for one on the CPU."""

from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

from tp_triton.comm.agreement import WATCH_SECONDS
from tp_triton.schedule.work import Kind

# torch 2.14 deprecates the only names that 2.11 has.
_RENAMED = hasattr(dist, "all_gather_single")
_ALL_GATHER = "all_gather_single" if _RENAMED else "all_gather_into_tensor"
_REDUCE_SCATTER = "reduce_scatter_single" if _RENAMED else "reduce_scatter_tensor"
_WATCH_EVERY = timedelta(seconds=WATCH_SECONDS)


class Pending(NamedTuple):
    """A collective that runs on gloo's threads."""

    work: Any
    watch: Callable[[], None]  # raises if it will never end
    finish: Callable[[], object] | None = None

    def wait(self) -> None:
        while not self.work.is_completed():
            with suppress(RuntimeError):  # a time-out; the collective's own error is raised again below
                self.work.wait(_WATCH_EVERY)
                break
            self.watch()
        self.work.wait()
        if self.finish:
            self.finish()


def start(kind: Kind, out: Tensor, source: Tensor, group: Any, watch: Callable[[], None]) -> Pending | None:
    """On CUDA, queues it on the current stream. On the CPU, starts it in the background."""
    background = not out.is_cuda
    if kind == "all_reduce":
        work = dist.all_reduce(out, group=group, async_op=background)
    elif kind == "broadcast":
        work = dist.broadcast(out, group=group, async_op=background, group_src=0)
    elif kind == "reduce_scatter" and background:  # gloo's does just this, but its wait takes no time-out
        total = source.clone()
        work = dist.all_reduce(total, group=group, async_op=True)
        return Pending(work, watch, lambda: out.copy_(total.view(-1, *out.shape)[group.rank()]))
    else:
        collective = getattr(dist, _ALL_GATHER if kind == "all_gather" else _REDUCE_SCATTER)
        work = collective(out, source, group=group, async_op=background)
    return Pending(work, watch) if background else None
