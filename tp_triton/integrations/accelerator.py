"""What an `Accelerator` is given as it prepares a sharded model."""

from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from tp_triton.comm.meeting import await_others
from tp_triton.integrations import layout, processes, state
from tp_triton.integrations.averaging import Averager
from tp_triton.integrations.patches import extend, sharded_model, wrap
from tp_triton.nn.guards.meshes import in_collective
from tp_triton.nn.state import state_entries


def watch(library: Any) -> None:
    def prepare(original: Any, accelerator: Any, *objects: Any, **options: Any) -> Any:
        for each in objects:
            _adopt(accelerator, each, trains=True)
        return original(accelerator, *objects, **options)

    def prepare_model(
        original: Any, accelerator: Any, model: Any, device_placement: Any = None, evaluation_mode: bool = False
    ) -> Any:
        """All that evaluation mode changes is that the model is not wrapped in DDP."""
        _adopt(accelerator, model, trains=not evaluation_mode)
        if isinstance(accelerator, ShardedAccelerator) and not evaluation_mode:
            accelerator.tp_has_stopped = False
            if evaluation_mode := _is_sharded(model):
                accelerator.tp_average(model)
        return original(accelerator, model, device_placement, evaluation_mode)

    wrap(library.Accelerator, "prepare", prepare)
    wrap(library.Accelerator, "prepare_model", prepare_model)


def _adopt(accelerator: Any, model: Any, trains: bool) -> None:
    """As it is about to prepare `model`."""
    if (role := sharded_model(model)) is None or (mesh := role.mesh) is None:
        return
    adopted = isinstance(accelerator, ShardedAccelerator)
    if not (trains or adopted or accelerator.parallelism_config):  # the program feeds it, and may know how
        return
    layout.check_layout(accelerator, mesh)
    if not adopted and (accelerator.parallelism_config or accelerator._dataloaders):
        layout.check_config(accelerator.parallelism_config, mesh.size())
    elif not adopted:
        share_batches(accelerator, mesh.size())
    elif mesh.size() != accelerator.tp_ranks:
        raise ValueError(
            f"each {accelerator.tp_ranks} ranks share a batch, but this {type(model).__name__} is sharded over "
            f"{mesh.size()}: shard all the models of a trainer or an accelerator over one mesh"
        )
    if trains:
        layout.check_averaged(model, mesh)
    if not adopted:
        count_groups(accelerator, mesh)


def share_batches(accelerator: Any, ranks: int) -> None:
    config = accelerator.dataloader_config
    if ranks > 1:
        if config.dispatch_batches:
            raise ValueError("dispatch_batches=True would split a batch among the ranks that must share it")
        config.dispatch_batches = False  # or it is true for an iterable dataset


def count_groups(accelerator: Any, mesh: DeviceMesh) -> None:
    """From here on, each of the mesh's groups is one process to `accelerator`. A collective."""
    processes.adapt_accelerate()
    extend(accelerator, (ShardedAccelerator,))
    accelerator.tp_mesh = mesh
    for asker in (accelerator, accelerator.state, *accelerator._schedulers):
        asker.tp_ranks = mesh.size()
    processes.share_generators(mesh)


class ShardedAccelerator:
    """Sees a group as one process, and saves what it would save of the dense model."""

    tp_mesh: DeviceMesh
    tp_ranks: int
    tp_in_trainer = False
    tp_all_write = False  # while each rank writes a file of its own
    tp_averagers: tuple[Averager, ...] = ()  # for each model that it trains, if there are several groups
    tp_has_stopped = False  # averaging, and has prepared no model since

    def tp_average(self, model: nn.Module) -> None:
        layout.check_averaged(model, self.tp_mesh)
        self.tp_has_stopped = False
        if self.tp_ranks < dist.get_world_size() and all(each.model is not model for each in self.tp_averagers):
            self.tp_averagers += (Averager(model, self.tp_mesh),)

    def tp_stop_averaging(self) -> None:
        for averager in self.tp_averagers:
            self.tp_has_stopped |= bool(averager.trained)
            averager.close()
        self.tp_averagers = ()

    def backward(self: Any, *args: Any, **kwargs: Any) -> None:
        if self.tp_has_stopped:
            raise RuntimeError(
                "since free_memory() or the end of train(), this accelerator no longer averages gradients between the "
                "tensor-parallel groups: prepare the model again"
            )
        with ExitStack() as stack:
            for averager in self.tp_averagers if self.sync_gradients else ():
                stack.enter_context(averager.averaging())
            super().backward(*args, **kwargs)  # type: ignore[misc]

    def clip_grad_norm_(self, *args: Any, **kwargs: Any) -> Any:
        """Every rank clips, so none need wait for the others on the host."""
        with in_collective():
            return super().clip_grad_norm_(*args, **kwargs)  # type: ignore[misc]

    def free_memory(self, *objects: Any) -> Any:
        self.tp_stop_averaging()
        return super().free_memory(*objects)  # type: ignore[misc]

    @property
    def num_processes(self: Any) -> int:
        return self.state.num_processes // processes.ranks_in_process(self)

    @property
    def process_index(self: Any) -> int:
        return self.state.process_index // processes.ranks_in_process(self)

    @property
    def is_main_process(self: Any) -> bool:
        return self.tp_all_write or self.state.is_main_process

    @property
    def is_last_process(self: Any) -> bool:
        return self.state.is_last_process

    @property
    def parallelism_config(self: Any) -> Any:
        """Trainers divide some of their counts by its `tp_size`, and here all of them count a group once already."""
        return None if self.tp_in_trainer else self.state.parallelism_config

    @property
    def torch_device_mesh(self: Any) -> Any:
        return None if self.tp_in_trainer else self.state.device_mesh

    def split_between_processes(self, inputs: Any, apply_padding: bool = False) -> Any:
        from accelerate import PartialState

        return PartialState.split_between_processes(self, inputs, apply_padding)

    def check_trigger(self) -> bool:
        """Any rank may have set it."""
        with processes.processes_of(1):
            return super().check_trigger()  # type: ignore[misc]

    def _prepare_tp(self, *objects: Any) -> Any:
        """accelerate's own finds an optimizer's parameters again by their address, which all empty shards share."""
        return objects

    def prepare_data_loader(self, *args: Any, **kwargs: Any) -> Any:
        """With a mesh, accelerate finds a rank's group by itself."""
        with processes.processes_of(1 if self.torch_device_mesh else processes.ranks_in_process(self)):
            return super().prepare_data_loader(*args, **kwargs)  # type: ignore[misc]

    def prepare_scheduler(self, scheduler: Any) -> Any:
        prepared = super().prepare_scheduler(scheduler)  # type: ignore[misc]
        prepared.tp_ranks = self.tp_ranks  # it takes a step for each process
        return prepared

    def get_state_dict(self: Any, model: nn.Module, unwrap: bool = True) -> Any:
        """A collective. As under accelerate's FSDP, only the ranks that write get the weights."""
        if not _is_sharded(model):
            return super().get_state_dict(model, unwrap)  # type: ignore[misc]
        await_others(dist.group.WORLD, "accelerator.save_model or get_state_dict")
        return state.dense_weights(self.unwrap_model(model) if unwrap else model, self.is_local_main_process)

    def save_state(self: Any, *args: Any, **kwargs: Any) -> Any:
        await_others(dist.group.WORLD, "accelerator.save_state")
        with ExitStack() as stack:
            for optimizer in self._optimizers:
                dense = state.dense_optimizer_state(optimizer, self._models, self.is_local_main_process)
                stack.enter_context(state.answering(optimizer, "state_dict", dense))
            location = super().save_state(*args, **kwargs)  # type: ignore[misc]
        self.wait_for_everyone()
        return location

    def load_state(self: Any, input_dir: Any = None, load_kwargs: Any = None, **options: Any) -> None:
        def take_dense_weights(models: list[Any], folder: str) -> None:
            models[:] = [_TakesDenseWeights(model) if _is_sharded(model) else model for model in models]

        def cut(optimizer: torch.optim.Optimizer, dense: dict[str, Any]) -> dict[str, Any]:
            return state.sharded_optimizer_state(dense, optimizer, self._models)

        with ExitStack() as stack:
            stack.enter_context(self.register_load_state_pre_hook(take_dense_weights))
            for prepared in self._optimizers:
                stack.enter_context(prepared.optimizer.register_load_state_dict_pre_hook(cut))
            # The whole state fits on no device, and a rank reads only the pages of its slices.
            mapped = dict(mmap=True) | (load_kwargs or {})
            super().load_state(input_dir, mapped, **dict(map_location="cpu") | options)  # type: ignore[misc]
        processes.share_generators(self.tp_mesh)  # the ranks may have been in other groups


class _TakesDenseWeights(NamedTuple):
    """Stands for a model before safetensors' loader, which finds tied weights by an address that DTensors lack."""

    model: nn.Module

    def state_dict(self) -> dict[str, Tensor]:
        return {}

    def load_state_dict(self, weights: dict[str, Tensor], **options: Any) -> Any:
        for names, _ in state_entries(self.model):
            if stored := [name for name in names if name in weights]:
                weights |= dict.fromkeys(names, weights[stored[0]])
        missing, unexpected = self.model.load_state_dict(weights, **options)
        return missing, unexpected


def _is_sharded(model: nn.Module) -> bool:
    return any(isinstance(parameter, DTensor) for parameter in model.parameters())
