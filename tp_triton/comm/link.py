"""The collectives, behind one method, so that tests and benchmarks can stand in for the wire."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import torch.distributed as dist
from torch import Tensor

from tp_triton import private, trace

Kind = Literal["all_reduce", "all_gather", "reduce_scatter", "broadcast"]

# torch 2.14 deprecates the only names that 2.11 has.
_RENAMED = hasattr(dist, "all_gather_single")
_ALL_GATHER = "all_gather_single" if _RENAMED else "all_gather_into_tensor"
_REDUCE_SCATTER = "reduce_scatter_single" if _RENAMED else "reduce_scatter_tensor"


class Link:
    """This rank's end of a process group. With no group it is one rank alone, which never sends."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self.group = group
        self.rank, self.ranks = (0, 1) if group is None else (group.rank(), group.size())

    def start(self, kind: Kind, out: Tensor, source: Tensor) -> dist.Work | None:
        """On CUDA, queues the collective on the current stream. On the CPU, starts it and returns what to wait for.

        Gathering and scattering are along dim 0. For an all-reduce or a broadcast, `out` is `source`.
        """
        if not (out.is_contiguous() and source.is_contiguous()):  # gloo would send the wrong memory, in silence
            raise ValueError(f"{kind} needs contiguous tensors, not strides {out.stride()} and {source.stride()}")
        if trace.open_traces:
            trace.record(trace.Collective(kind, max(out.nbytes, source.nbytes)))
        return self.send(kind, out, source) if out.numel() else None

    def send(self, kind: Kind, out: Tensor, source: Tensor) -> dist.Work | None:
        background = not out.is_cuda
        if kind == "all_reduce":
            return dist.all_reduce(out, group=self.group, async_op=background)
        if kind == "broadcast":
            return dist.broadcast(out, group=self.group, async_op=background, group_src=0)
        collective = getattr(dist, _ALL_GATHER if kind == "all_gather" else _REDUCE_SCATTER)
        return collective(out, source, group=self.group, async_op=background)

    def run(self, kind: Kind, out: Tensor, source: Tensor | None = None) -> Tensor:
        """The collective, with nothing behind it."""
        if work := self.start(kind, out, out if source is None else source):
            work.wait()
        return out


_links: dict[str, Link] = {"": Link(None)}


def link_named(group: str) -> Link:
    """Groups go by name because ops take strings and modules get copied. The empty name is one rank alone."""
    return _links.get(group) or Link(private.group_named(group))


@contextmanager
def substitute(group: str, link: Link) -> Iterator[None]:
    """Sends the named group's traffic through `link`: a subclass that overrides `send`."""
    _links[group] = link
    try:
        yield
    finally:
        del _links[group]
