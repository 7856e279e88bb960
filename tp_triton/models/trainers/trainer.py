"""What a `transformers.Trainer`, or a subclass such as TRL's, is given when its model is sharded."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from tp_triton.models.io.save import save_pretrained
from tp_triton.models.runtime.mixins import mix_in
from tp_triton.models.runtime.pretrained import SavedTogether
from tp_triton.models.trainers import layout, state
from tp_triton.models.trainers.accelerator import gather_once

_OPTIMIZERS = ("adamw_torch", "adamw_torch_fused", "sgd", "adagrad", "rmsprop")


def adopt(trainer: Any, mesh: DeviceMesh | None) -> None:
    """While `trainer` is being built, before it has an accelerator."""
    args = trainer.args
    if args.save_on_each_node:
        raise ValueError("save_on_each_node does not work with a sharded model: save to a folder that all hosts share")
    if mesh and (args.fsdp or args.deepspeed):
        option = "fsdp" if args.fsdp else "deepspeed"
        raise ValueError(f"the training argument {option} does not work with a sharded model. {layout.USE_FSDP}")
    if mesh and mesh.size() > 1 and not args.average_tokens_across_devices:
        raise ValueError("average_tokens_across_devices=False would multiply the loss by the ranks that share a batch")
    mix_in(trainer, ShardedTrainer, tp_mesh=mesh)


class ShardedTrainer:
    """Gives one batch to each group, counts it once, and writes the checkpoints that the dense model would get."""

    tp_mesh: DeviceMesh | None

    @property
    def accelerator(self) -> Any:
        return vars(self)["accelerator"]

    @accelerator.setter
    def accelerator(self: Any, accelerator: Any) -> None:
        """Gives it the `ParallelismConfig` by which it hands out batches, and the trainer scales the loss."""
        from accelerate import ParallelismConfig

        vars(self)["accelerator"] = accelerator
        if self.tp_mesh is None:
            return
        layout.check_layout(accelerator, self.tp_mesh)
        accelerator.tp_in_trainer, ranks = True, self.get_tp_size()
        if self.args.parallelism_config is not None:
            layout.check_config(self.args.parallelism_config, ranks)
        if ranks > 1:
            config = ParallelismConfig(1, accelerator.num_processes // ranks, tp_size=ranks, cp_size=1, sp_size=1)
            accelerator.state.parallelism_config = config
            accelerator.state.device_mesh = config.get_device_mesh(accelerator.device.type)
            if accelerator.dataloader_config.dispatch_batches:
                raise ValueError("dispatch_batches=True would cut a batch up among the ranks that must share it")
            accelerator.dataloader_config.dispatch_batches = False  # or it is true for an iterable dataset

    def get_tp_size(self) -> int:
        return self.tp_mesh.size() if self.tp_mesh else 1

    def _move_model_to_device(self, model: Any, device: torch.device) -> None:
        if self.tp_mesh is None:
            super()._move_model_to_device(model, device)  # type: ignore[misc]

    def create_optimizer(self: Any, *args: Any, **kwargs: Any) -> Any:
        chosen = self.optimizer is None and self.optimizer_cls_and_kwargs is None
        if chosen and self.tp_mesh and self.args.optim not in _OPTIMIZERS:
            raise ValueError(
                f"optim={self.args.optim.value!r} is not known to update DTensors rightly: choose from {_OPTIMIZERS}, "
                "or give the trainer an optimizer of your own"
            )
        state.reshard(self.model)
        return super().create_optimizer(*args, **kwargs)  # type: ignore[misc]

    def get_train_dataloader(self: Any) -> Any:
        """A group's workers are seeded alike, or a collator that draws masks would give each rank its own."""
        loader = super().get_train_dataloader()  # type: ignore[misc]
        base = getattr(loader, "base_dataloader", loader)
        if isinstance(seed := getattr(base, "worker_init_fn", None), partial) and "rank" in seed.keywords:
            base.worker_init_fn = partial(seed, rank=self.args.process_index // self.get_tp_size())
        return loader

    def evaluation_loop(self: Any, *args: Any, **kwargs: Any) -> Any:
        objects = self.args.eval_use_gather_object
        self.gather_function = partial(gather_once, self.accelerator, self.get_tp_size(), use_gather_object=objects)
        return super().evaluation_loop(*args, **kwargs)  # type: ignore[misc]

    def floating_point_ops(self, inputs: Any) -> float:
        return super().floating_point_ops(inputs) / self.get_tp_size()  # type: ignore[misc]

    def _track_num_input_tokens(self: Any, inputs: Any) -> None:
        before = self.state.num_input_tokens_seen
        super()._track_num_input_tokens(inputs)  # type: ignore[misc]
        self.state.num_input_tokens_seen = before + (self.state.num_input_tokens_seen - before) // self.get_tp_size()

    def save_model(self: Any, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """A collective. The weights are gathered first, and the trainer then adds its tokenizer and arguments."""
        model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        state.reshard(model)
        if isinstance(model, SavedTogether):
            if self.tp_mesh or self.args.should_save:
                save_pretrained(model, self.args.output_dir if output_dir is None else output_dir)
            saved = state.answering(model, "save_pretrained", None)
        else:
            saved = state.answering(self.model, "state_dict", state.dense_weights(model, self.args.should_save))
        with saved:
            super().save_model(output_dir, _internal_call=True)  # type: ignore[misc]
        self.tp_wait()
        if self.args.push_to_hub and not _internal_call:  # which saves again, so not while an answer stands
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        super()._save_checkpoint(*args, **kwargs)  # type: ignore[misc]
        self.tp_wait()

    def tp_wait(self: Any) -> None:
        """So that no rank reads a checkpoint which the first is still writing."""
        if self.args.world_size > 1:
            dist.barrier()

    def _save_optimizer_and_scheduler(self: Any, output_dir: str) -> None:
        dense = state.dense_optimizer_state(self.optimizer, [self.model], self.args.should_save)
        with state.answering(self.optimizer, "state_dict", dense):
            super()._save_optimizer_and_scheduler(output_dir)  # type: ignore[misc]

    def _load_optimizer_and_scheduler(self: Any, checkpoint: str | None) -> None:
        """The trainer's own would put the whole state on each GPU. This reads only the pages of a rank's slices."""
        from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME

        files = [Path(checkpoint, name) for name in (OPTIMIZER_NAME, SCHEDULER_NAME)] if checkpoint else []
        if files and all(map(Path.is_file, files)):  # `save_only_model` writes neither
            dense = torch.load(files[0], map_location="cpu", weights_only=True, mmap=True)
            self.optimizer.load_state_dict(state.sharded_optimizer_state(dense, self.optimizer, [self.model]))
            self.lr_scheduler.load_state_dict(torch.load(files[1], weights_only=True))
