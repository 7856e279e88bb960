"""What an `Accelerator` is given as it prepares a sharded model."""

import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from tp_triton.models.runtime.mixins import mix_in
from tp_triton.models.trainers import layout, state
from tp_triton.nn.state import state_entries


def adopt(accelerator: Any, model: nn.Module, mesh: DeviceMesh, trains: bool) -> None:
    if not trains and accelerator.parallelism_config is None:  # the program feeds it, and may know how
        return
    layout.check_layout(accelerator, mesh)
    layout.check_config(accelerator.parallelism_config, mesh.size())
    if trains:
        layout.check_averaged(model)
    mix_in(accelerator, ShardedAccelerator, tp_ranks=mesh.size())


class ShardedAccelerator:
    """Saves what it would save of the dense model, and gathers each sample once."""

    tp_ranks: int
    tp_in_trainer = False  # whose own code divides what `gather_for_metrics` gives by the group's size

    def _prepare_tp(self: Any, *objects: Any) -> Any:
        """accelerate finds an optimizer's parameters again by their address, which all empty shards share."""
        groups = [group for item in objects if isinstance(item, torch.optim.Optimizer) for group in item.param_groups]
        before = [list(group["params"]) for group in groups]
        prepared = super()._prepare_tp(*objects)  # type: ignore[misc]
        groups = [group for item in prepared if isinstance(item, torch.optim.Optimizer) for group in item.param_groups]
        for group, parameters in zip(groups, before):
            group["params"] = parameters
        return prepared

    def prepare_model(self, model: nn.Module, device_placement: Any = None, evaluation_mode: bool = False) -> Any:
        """A group of one rank is no tensor parallelism to accelerate, which would wrap it in DDP."""
        unwrapped = evaluation_mode or (self.tp_ranks == 1 and _is_sharded(model))
        return super().prepare_model(model, device_placement, unwrapped)  # type: ignore[misc]

    def prepare_scheduler(self: Any, scheduler: Any) -> Any:
        prepared = getattr(scheduler, "_is_accelerate_prepared", False) or hasattr(scheduler, "step_with_optimizer")
        if self.tp_ranks > 1 and self.step_scheduler_with_optimizer and not (self.split_batches or prepared):
            warnings.warn(
                f"accelerate steps a scheduler once for each of its {self.num_processes} processes, though each "
                f"{self.tp_ranks} of them share a batch. Pass step_scheduler_with_optimizer=False to Accelerator, or "
                "count the schedule's steps that way.",
                stacklevel=2,
            )
        return super().prepare_scheduler(scheduler)  # type: ignore[misc]

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        if self.tp_in_trainer:
            return super().gather_for_metrics(input_data, use_gather_object)  # type: ignore[misc]
        return gather_once(self, self.tp_ranks, input_data, use_gather_object)

    def get_state_dict(self: Any, model: nn.Module, unwrap: bool = True) -> Any:
        """A collective. As under accelerate's FSDP, only the ranks that write get the weights."""
        if not _is_sharded(model):
            return super().get_state_dict(model, unwrap)  # type: ignore[misc]
        return state.dense_weights(self.unwrap_model(model) if unwrap else model, self.is_local_main_process)

    def save_state(self: Any, *args: Any, **kwargs: Any) -> Any:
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


def gather_once(accelerator: Any, ranks: int, data: Any, use_gather_object: bool = False) -> Any:
    """`gather_for_metrics`, with a group's samples once and not once for each of its `ranks`."""
    from accelerate.utils import gather_object, recursively_apply

    loader, groups = accelerator.gradient_state, accelerator.num_processes // ranks
    real = loader.remainder if loader.end_of_dataloader and loader.remainder > 0 else None  # the rest is padding
    if use_gather_object or not _only_tensors(data):
        gathered = data if groups == 1 else gather_object([] if accelerator.process_index % ranks else data)
        return gathered if real is None else gathered[:real]

    def gather(tensor: Tensor) -> Tensor:
        tensor = torch.atleast_1d(tensor)
        if groups > 1:
            tensor = accelerator.gather(tensor).unflatten(0, (groups, ranks, len(tensor)))[:, 0].flatten(0, 1)
        return tensor[:real]

    return recursively_apply(gather, data)


def _only_tensors(data: Any) -> bool:
    if isinstance(data, list | tuple | Mapping):
        return all(map(_only_tensors, data.values() if isinstance(data, Mapping) else data))
    return isinstance(data, Tensor)
