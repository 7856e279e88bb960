"""Resets the CUDA graphs that hold a group's collectives when the group is destroyed.

NCCL cannot close a communicator while such a graph is alive, so `destroy_process_group` would wait for ever
(pytorch#115388). A program often cannot reach them: `generate()` with a static cache leaves its graphs in the compiler.
PyTorch has no hook for either moment, so the two methods are wrapped.
"""

from functools import cache, wraps
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist

_in_capture: set[str] = set()  # the groups that have sent since the running capture began
_graphs: dict[str, WeakSet[torch.cuda.CUDAGraph]] = {}


def note_captured(group: dist.ProcessGroup) -> None:
    """Call for each collective that is being captured."""
    _wrap_methods()
    _in_capture.add(group.group_name)


@cache
def _wrap_methods() -> None:
    graph_class: Any = torch.cuda.CUDAGraph
    group_class: Any = dist.ProcessGroup
    end, shut_down = graph_class.capture_end, group_class.shutdown

    @wraps(end)
    def capture_end(graph: torch.cuda.CUDAGraph, *args: Any, **kwargs: Any) -> Any:
        while _in_capture:
            _graphs.setdefault(_in_capture.pop(), WeakSet()).add(graph)
        return end(graph, *args, **kwargs)

    def shutdown(group: dist.ProcessGroup) -> None:
        for graph in list(_graphs.pop(group.group_name, ())):
            graph.reset()
        shut_down(group)

    graph_class.capture_end, group_class.shutdown = capture_end, shutdown
