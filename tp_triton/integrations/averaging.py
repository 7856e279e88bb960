"""Data parallelism between tensor-parallel groups, by PyTorch's `DistributedDataParallel`.

DDP cannot hold DTensors, and FSDP2 would replace the parameters that an optimizer may already have. So DDP holds a
plain twin of each of this rank's shards, and is handed each gradient as the backward pass finishes it. Its all-reduces
overlap with the rest of that pass, and its buckets then serve as the gradients' memory.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tp_triton import private
from tp_triton.integrations.state import reshard
from tp_triton.nn.guards.meshes import split_axes

# By the world, and then by a group's size.
_groups: weakref.WeakKeyDictionary[Any, dict[int, Any]] = weakref.WeakKeyDictionary()


def _across_groups(ranks: int) -> Any:
    """The process group of the ranks that hold this one's shards. Making it is a collective of all ranks."""
    made, world = _groups.setdefault(dist.group.WORLD, {}), dist.get_world_size()
    if ranks not in made:
        made[ranks] = dist.new_subgroups_by_enumeration([list(range(first, world, ranks)) for first in range(ranks)])[0]
    return made[ranks]


class _Twins(nn.Module):
    def __init__(self, parameters: list[Any]) -> None:
        super().__init__()
        self.shards = nn.ParameterList(nn.Parameter(private.own_part(each).detach()) for each in parameters)

    def forward(self) -> None:
        """Calling it tells DDP that a backward pass will follow."""


class _Reducer:
    def __init__(self, parameters: list[Any], group: Any) -> None:
        twins = _Twins(parameters)
        self.parameters, self.twins = parameters, dict(zip(map(id, parameters), twins.shards))
        self.ddp = DistributedDataParallel(twins, process_group=group, init_sync=False, gradient_as_bucket_view=True)
        self.waiting: set[int] = set()

    def begin(self) -> None:
        self.waiting = set(self.twins)
        with torch.enable_grad():
            self.ddp()

    def take(self, parameter: Any) -> None:
        if id(parameter) not in self.waiting:
            raise RuntimeError(
                f"a parameter of shape {list(parameter.shape)} got two gradients in one backward pass, which data "
                "parallelism cannot average: use activation checkpointing with use_reentrant=False"
            )
        self.waiting.remove(id(parameter))
        twin, grad, mesh, places = (
            self.twins[id(parameter)],
            parameter.grad,
            parameter.device_mesh,
            parameter.placements,
        )
        if grad is not None and grad.placements != places:
            grad = grad.redistribute(placements=places)
        twin.grad = None
        twin.backward(torch.zeros_like(twin) if grad is None else private.own_part(grad))
        parameter.grad = DTensor.from_local(twin.grad, mesh, places, shape=parameter.shape, stride=parameter.stride())

    def finish(self) -> None:
        for parameter in self.parameters:
            if id(parameter) in self.waiting:
                self.take(parameter)


class Averager:
    """For the parameters on the tensor-parallel `mesh`. Those under FSDP2 are averaged by that."""

    def __init__(self, model: nn.Module, mesh: DeviceMesh) -> None:
        """As under DDP, every group takes the first one's values. A collective."""
        self.model, self.group = model, _across_groups(mesh.size())
        reshard(model)
        named = [(name, p) for name, p in model.named_parameters() if isinstance(p, DTensor)]
        self.of_fsdp = {name for name, parameter in named if parameter.device_mesh.size() != mesh.size()}
        shards = [private.own_part(parameter) for name, parameter in named if name not in self.of_fsdp]
        for tensor in (*shards, *model.buffers()) if shards else ():
            if tensor.numel() and tensor.is_contiguous() and tensor.device.type == mesh.device_type:
                dist.broadcast(tensor.detach().view(-1).view(torch.uint8), group=self.group, group_src=0)
        self.trained: list[Any] = []
        self.memory: list[tuple[int, int]] = []  # of those, to tell when the twins are out of date
        self.reducers: list[_Reducer] = []
        self.overlapped: _Reducer | None = None  # during a backward pass that averages
        self.is_behind = False  # some gradient has not been averaged
        self.hooks = ExitStack()
        self._follow_model()

    def _follow_model(self) -> None:
        """Parameters may be frozen, added or resized between steps."""
        named = self.model.named_parameters()
        trained = [p for name, p in named if p.requires_grad and name not in self.of_fsdp and isinstance(p, DTensor)]
        trained = [parameter for parameter in trained if private.own_part(parameter).numel()]
        if self.memory == (memory := [(id(p), private.own_part(p).data_ptr()) for p in trained]):
            return
        self.close()
        self.trained, self.memory = trained, memory
        # Apart, so that a replicated gradient has the same place in a bucket, and so the same sum, on every rank.
        kinds = [[p for p in trained if bool(split_axes(p)) is sharded] for sharded in (True, False)]
        self.reducers = [_Reducer(parameters, self.group) for parameters in kinds if parameters]
        self.hooks.enter_context(register_optimizer_step_pre_hook(_weakly(self._require_averaged)))
        for parameter in trained:
            self.hooks.enter_context(parameter.register_post_accumulate_grad_hook(_weakly(self._take)))

    def close(self) -> None:
        self.hooks.close()
        self.trained, self.memory, self.reducers = [], [], []

    def _take(self, parameter: Tensor) -> None:
        self.is_behind = True
        if self.overlapped and id(parameter) in self.overlapped.twins:
            self.overlapped.take(parameter)

    @contextmanager
    def averaging(self) -> Iterator[None]:
        """Around a backward pass. Gradients that earlier passes have accumulated are averaged with it."""
        self._follow_model()
        if not self.reducers:
            yield
            return
        for reducer in self.reducers:
            reducer.begin()
        self.overlapped = self.reducers[0]  # only one, since two could start their transfers in either order
        try:
            yield
        except BaseException:  # DDP would wait for the rest of these gradients
            self.close()
            raise
        finally:
            self.overlapped = None
        used = [parameter.grad is not None for parameter in self.trained]
        for reducer in self.reducers:
            reducer.finish()
        anywhere = torch.tensor(used, dtype=torch.int32).to(self.trained[0].device, non_blocking=True)
        dist.all_reduce(anywhere, group=self.group)
        for parameter, count in () if all(used) else zip(self.trained, anywhere.tolist()):
            if not count:  # an optimizer skips a parameter with no gradient, and would decay one with zeros
                parameter.grad = None
        self.is_behind = False

    def _require_averaged(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if self.is_behind:
            held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
            if any(id(parameter) in held and parameter.grad is not None for parameter in self.trained):
                raise RuntimeError(
                    "these gradients have not been averaged between the tensor-parallel groups: call "
                    "accelerator.backward(loss) in place of loss.backward()"
                )


def _weakly(method: Callable[..., None]) -> Callable[..., None]:
    """A hook must not keep the model and the buckets alive."""
    reference = weakref.WeakMethod(method)

    def hook(*args: Any) -> None:
        if live := reference():
            live(*args)

    return hook
