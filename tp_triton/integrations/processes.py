"""To a sharded model's trainer, a tensor-parallel group is one process.

Trainers are written for data parallelism: each process has its own batch and its own seed, and a gather gives every
process's part. All of that is true of groups. So the functions by which accelerate and transformers count, seed and
gather processes are made to count, seed and gather groups, and code that we have never seen computes what it would with
the dense model. Only the main process is still one rank, since it writes the files.

These functions belong to no object, so they are replaced once for the program. For any other trainer or accelerator
they do what they did.
"""

import random
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

_ASKERS = (
    ("transformers.trainer", "Trainer"),
    ("accelerate.accelerator", "Accelerator"),
    ("accelerate.scheduler", "AcceleratedScheduler"),
)


class _Thread(threading.local):
    ranks: int | None = None  # in a process, whoever asks


_thread = _Thread()


def caller() -> Any:
    """The innermost trainer, accelerator or scheduler whose method is running. Only here do we look at the stack.

    The functions that count processes belong to no object, and a program can have a dense model's trainer as well.
    """
    kinds = tuple(getattr(sys.modules[module], name) for module, name in _ASKERS if module in sys.modules)
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_varnames[:1] == ("self",) and isinstance(found := frame.f_locals.get("self"), kinds):
            return found
    return None


def ranks_in_process(asker: Any = None) -> int:
    """How many ranks are one process to `asker`, which is by default the trainer or accelerator that has called.

    A script's own calls go by accelerate's state, which is the program's and which new training arguments reset.
    """
    if _thread.ranks is not None:
        return _thread.ranks
    if asker is not None or (asker := caller()) is not None:
        return getattr(asker, "tp_ranks", 1)
    state = sys.modules.get("accelerate.state")
    return state.AcceleratorState._shared_state.get("tp_ranks", 1) if state else 1


@contextmanager
def processes_of(ranks: int) -> Iterator[None]:
    """Inside, that many ranks are one process."""
    before, _thread.ranks = _thread.ranks, ranks
    try:
        yield
    finally:
        _thread.ranks = before


def share_generators(mesh: DeviceMesh | None) -> None:
    """One process has one state of each random generator, so the group takes its first rank's. A collective."""
    if mesh is not None and mesh.size() > 1:
        _take_first_generators(mesh.get_group(), mesh.device_type)


@contextmanager
def one_process(mesh: DeviceMesh) -> Iterator[None]:
    """Inside, all the groups are one process, and draw what the first one does. A collective."""
    own = [(put, get()) for get, put in _generators(mesh.device_type)]
    _take_first_generators(None, mesh.device_type)
    try:
        with processes_of(dist.get_world_size()):
            yield
    finally:
        if dist.get_rank() >= mesh.size():
            for put, state in own:
                put(state)


def _generators(device: str) -> list[tuple[Any, Any]]:
    """The functions that get and set each one's state."""
    modules: list[Any] = [torch, torch.cuda] if device == "cuda" else [torch]
    others = [(random.getstate, random.setstate), (np.random.get_state, np.random.set_state)]
    return [*others, *((module.get_rng_state, module.set_rng_state) for module in modules)]


def _take_first_generators(group: dist.ProcessGroup | None, device: str) -> None:
    generators = _generators(device)
    states = [get() for get, _ in generators]
    dist.broadcast_object_list(states, group=group, group_src=0)
    for (_, put), state in zip(generators, states):
        put(state)


@cache
def adapt_accelerate() -> None:
    """Programs import `gather`, `reduce` and `set_seed` by name, so what changes is what those call in turn."""
    from accelerate import scheduler
    from accelerate.utils import operations
    from accelerate.utils import random as seeding

    replacements: list[tuple[Any, str, Any]] = [
        (operations, "_gpu_gather", _gather),
        (operations, "_gpu_gather_object", _gather_object),
        (operations, "recursively_apply", _sum_once),
        (seeding, "AcceleratorState", _State),
        (scheduler, "AcceleratorState", _State),
    ]
    for module, name, _ in replacements:
        if not hasattr(module, name):
            raise RuntimeError(f"{module.__name__} has no {name}, which a sharded model needs: install accelerate 1.16")
    for module, name, replacement in replacements:
        setattr(module, name, partial(replacement, getattr(module, name)))


def _gather(original: Callable[..., Any], data: Any) -> Any:
    """Each group gives its first rank's values, so that its ranks agree even on a reward that is drawn or timed."""
    from accelerate import PartialState
    from accelerate.utils import recursively_apply

    if (ranks := ranks_in_process()) == 1:
        return original(data)
    groups = dist.get_world_size() // ranks

    def gather(tensor: Tensor) -> Tensor:
        tensor = torch.atleast_1d(tensor)
        if groups > 1:
            return original(tensor).unflatten(0, (groups, ranks, len(tensor)))[:, 0].flatten(0, 1)
        # A lone process would get its own tensor back, with its graph, and from any device.
        if tensor.requires_grad or isinstance(tensor, DTensor) or tensor.device.type != PartialState().device.type:
            return tensor
        dist.broadcast(first := tensor.clone(memory_format=torch.contiguous_format), src=0)
        return first

    return recursively_apply(gather, data, error_on_other_type=True)


def _gather_object(original: Callable[..., Any], items: Any) -> Any:
    ranks = ranks_in_process()
    if ranks == 1 or ranks < dist.get_world_size():
        return original([] if dist.get_rank() % ranks else items)
    dist.broadcast_object_list(first := [items], src=0)
    return first[0]


def _sum_once(original: Callable[..., Any], func: Any, data: Any, *args: Any, **kwargs: Any) -> Any:
    """`reduce` passes its `reduction` through here. A mean or a maximum over the ranks is that over the groups."""

    def zeroed(tensor: Tensor) -> Tensor:
        tensor = tensor.clone()
        tensor.detach().zero_()  # which keeps the graph, so that all ranks run the same backward pass
        return tensor

    if kwargs.get("reduction") == "sum" and (ranks := ranks_in_process()) > 1 and dist.get_rank() % ranks:
        data = original(zeroed, data)
    return original(func, data, *args, **kwargs)


class _State:
    """accelerate's state, as `set_seed` and a prepared scheduler read it."""

    def __init__(self, original: Callable[..., Any]) -> None:
        self.state, ranks = original(), ranks_in_process()
        self.num_processes, self.process_index = self.state.num_processes // ranks, self.state.process_index // ranks

    def __getattr__(self, name: str) -> Any:
        return getattr(self.state, name)


@cache
def adapt_training_arguments() -> None:
    """On the class, since the arguments are pickled into checkpoints, and a dense model's trainer may share them."""
    from transformers.training_args import TrainingArguments

    kind: Any = TrainingArguments
    world_size, process_index, should_save = kind.world_size.fget, kind.process_index.fget, kind.should_save.fget
    main_process_first = kind.main_process_first

    def saves(args: Any) -> bool:
        with processes_of(1):
            return should_save(args)

    @contextmanager
    def first_rank_first(args: Any, *options: Any, **named: Any) -> Iterator[None]:
        with ExitStack() as stack:
            with processes_of(1):
                stack.enter_context(main_process_first(args, *options, **named))
            yield

    kind.should_save, kind.main_process_first = property(saves), first_rank_first
    kind.world_size = property(lambda args: world_size(args) // ranks_in_process())
    kind.process_index = property(lambda args: process_index(args) // ranks_in_process())
