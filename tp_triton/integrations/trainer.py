"""What a `transformers.Trainer`, or a subclass such as TRL's, is given when its model is sharded."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import islice
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import register_fsdp_forward_method
from torch.utils.data import IterableDataset

from tp_triton.comm.meeting import await_others
from tp_triton.integrations import collectives, evaluation, layout, processes, state, trl
from tp_triton.integrations.accelerator import count_groups, share_batches
from tp_triton.integrations.patches import extend, sharded_model, wrap
from tp_triton.integrations.resuming import Resumes
from tp_triton.models.compat import is_pretrained
from tp_triton.models.io.save import Saves
from tp_triton.models.roles import role_of

_OPTIMIZERS = ("adamw_torch", "adamw_torch_fused", "sgd", "adagrad", "rmsprop")


def watch(library: Any) -> None:
    def create_accelerator(original: Any, trainer: Any) -> None:
        if model := sharded_model(getattr(trainer, "model", None)):
            _adopt(trainer, model.mesh, library.Trainer)
        original(trainer)

    wrap(library.Trainer, "create_accelerator_and_postprocess", create_accelerator)


def _adopt(trainer: Any, mesh: DeviceMesh | None, stock: type) -> None:
    """While `trainer`, which derives from the `stock` class, is being built."""
    args = trainer.args
    if args.save_on_each_node:
        raise ValueError("save_on_each_node does not work with a sharded model: save to a folder that all hosts share")
    if mesh and (args.fsdp or args.deepspeed):
        option = "fsdp" if args.fsdp else "deepspeed"
        raise ValueError(f"the training argument {option} does not work with a sharded model. {layout.USE_FSDP}")
    if args.n_gpu > 1:  # the trainer would use nn.DataParallel, whose replicas have no parameters for our ops to read
        warnings.warn(
            f"with no launcher, this model trains on one of the {args.n_gpu} GPUs, in batches of "
            f"{args.per_device_train_batch_size}: start the program with torchrun to use them all",
            stacklevel=5,
        )
        args._n_gpu = 1
    ranks = mesh.size() if mesh else 1
    if mesh and args.device.type == mesh.device_type == "cpu" and not args.use_cpu:
        args.use_cpu = True  # without which accelerate takes CPU ranks for as many programs
        vars(args).pop("_setup_devices", None)  # a cached property
        args.device  # noqa: B018
    if ranks > 1:
        collectives.check(type(trainer), ranks)
    is_trls = mesh is not None and trl.adopt(trainer, mesh)
    if mesh:
        processes.adapt_training_arguments()
        # peft's `generate` bypasses the forward at which FSDP2 gathers the weights.
        if not is_pretrained(trainer.model) and hasattr(trainer.model, "generate"):
            register_fsdp_forward_method(trainer.model, "generate")
    extend(trainer, (ShardedTrainer, trl.ShardedTrl) if is_trls else (ShardedTrainer,), (Resumes,), stock)
    trainer.tp_mesh, trainer.tp_ranks = mesh, ranks


class ShardedTrainer:
    """Sees a group as one process, and writes the checkpoints that the dense model would get."""

    tp_mesh: DeviceMesh | None
    tp_ranks: int
    tp_unpadded: evaluation.Unpadded | None = None  # the loader of the evaluation that is under way
    tp_would_dispatch = False  # a stream's batches, if the model were dense
    tp_tokens: Any = None  # by which the latest loss was divided

    @property
    def accelerator(self) -> Any:
        return vars(self)["accelerator"]

    @accelerator.setter
    def accelerator(self: Any, accelerator: Any) -> None:
        vars(self)["accelerator"] = accelerator
        if self.tp_mesh is None:
            return
        layout.check_layout(accelerator, self.tp_mesh)
        if self.args.parallelism_config is not None:
            layout.check_config(self.args.parallelism_config, self.tp_ranks)
        self.tp_would_dispatch = self.tp_ranks > 1 and accelerator.dataloader_config.dispatch_batches is None
        share_batches(accelerator, self.tp_ranks)
        accelerator.tp_in_trainer = True
        count_groups(accelerator, self.tp_mesh)

    def get_tp_size(self) -> int:
        """What the trainer divides its count of processes by, to get the groups."""
        return 1

    def is_world_process_zero(self) -> bool:
        with processes.processes_of(1):
            return super().is_world_process_zero()  # type: ignore[misc]

    def _move_model_to_device(self, model: Any, device: torch.device) -> None:
        if self.tp_mesh is None:
            super()._move_model_to_device(model, device)  # type: ignore[misc]

    def create_optimizer(self: Any, *args: Any, **kwargs: Any) -> Any:
        chosen = self.optimizer is None and self.optimizer_cls_and_kwargs is None
        if chosen and self.tp_mesh and self.args.optim not in _OPTIMIZERS:
            raise ValueError(
                f"optim={self.args.optim.value!r} is not known to work on DTensors: choose from {_OPTIMIZERS}, "
                "or give the trainer an optimizer of your own"
            )
        state.reshard(self.model)
        return super().create_optimizer(*args, **kwargs)  # type: ignore[misc]

    def train(self, *args: Any, **kwargs: Any) -> Any:
        processes.share_generators(self.tp_mesh)
        try:
            return super().train(*args, **kwargs)  # type: ignore[misc]
        finally:
            if self.tp_mesh:
                self.accelerator.tp_stop_averaging()

    def _prepare_for_training(self: Any, *args: Any, **kwargs: Any) -> Any:
        """The trainer does not prepare a model again that it has compiled, in an evaluation or an earlier run."""
        prepared = super()._prepare_for_training(*args, **kwargs)  # type: ignore[misc]
        if self.tp_mesh:
            self.accelerator.tp_average(self.model)
        return prepared

    def get_batch_samples(self: Any, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device) -> Any:
        """Each step starts here. Code that only the first rank runs, such as a logger's, may have drawn numbers."""
        processes.share_generators(self.tp_mesh)
        if self.tp_splits_a_stream(self.train_dataset):  # a group whose files end first would leave the others waiting
            batches = list(islice(epoch_iterator, num_batches))
            dist.all_reduce(count := torch.tensor(len(batches), device=device), dist.ReduceOp.MIN)
            epoch_iterator = iter(batches[: int(count)])
        return super().get_batch_samples(epoch_iterator, num_batches, device)  # type: ignore[misc]

    def tp_splits_a_stream(self, dataset: Any) -> bool:
        return bool(self.tp_mesh) and isinstance(dataset, IterableDataset) and self.accelerator.num_processes > 1

    def _get_dataloader(self: Any, dataset: Any, description: str, batch_size: int, *args: Any, **kwargs: Any) -> Any:
        """A stream's length is unknown, so every group evaluates all of it, which repeats and drops nothing."""
        if whole := description != "Training" and self.tp_splits_a_stream(dataset):
            batch_size = evaluation.whole_prompts(batch_size, getattr(self, "num_generations_eval", 1))
        with processes.processes_of(dist.get_world_size() if whole else self.tp_ranks):
            loader = super()._get_dataloader(dataset, description, batch_size, *args, **kwargs)  # type: ignore[misc]
        loader.tp_unsplit = whole
        return loader

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        processes.share_generators(self.tp_mesh)
        with ExitStack() as stack:
            if self.tp_mesh and getattr(dataloader, "tp_unsplit", False):
                stack.enter_context(processes.one_process(self.tp_mesh))
            elif self.tp_mesh and evaluation.is_padded(dataloader):
                dataloader = self.tp_unpadded = evaluation.Unpadded(dataloader, self.tp_mesh)
                stack.enter_context(dataloader.undo)
                stack.callback(delattr, self, "tp_unpadded")
            return super().evaluation_loop(dataloader, *args, **kwargs)  # type: ignore[misc]

    def prediction_step(self: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        from transformers.trainer_pt_utils import find_batch_size

        self.tp_tokens, loader = None, self.accelerator.gradient_state.active_dataloader
        if self.tp_would_dispatch and loader is not None and isinstance(loader.dataset, IterableDataset):
            # As accelerate's dispatcher does, or a short last batch would weigh as much in the loss as a full one.
            loader.remainder = find_batch_size(inputs) or -1
        loss, *rest = super().prediction_step(model, inputs, *args, **kwargs)  # type: ignore[misc]
        if self.tp_unpadded and self.tp_unpadded.in_left_over and loss is not None and self.tp_tokens is not None:
            loss = self.tp_unpadded.weighted(loss, self.tp_tokens)
        return loss, *rest

    def _get_num_items_in_batch(self, *args: Any, **kwargs: Any) -> Any:
        self.tp_tokens = super()._get_num_items_in_batch(*args, **kwargs)  # type: ignore[misc]
        return self.tp_tokens

    def floating_point_ops(self, inputs: Any) -> float:
        """The trainer sums these over the ranks, past accelerate."""
        return super().floating_point_ops(inputs) / self.tp_ranks  # type: ignore[misc]

    def save_model(self: Any, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """A collective. The weights are gathered first, and the trainer then adds its tokenizer and arguments."""
        if self.tp_mesh and not _internal_call:
            await_others(dist.group.WORLD, "trainer.save_model")
        model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        state.reshard(model)
        if role_of(model, Saves):
            folder = self.args.output_dir if output_dir is None else output_dir
            model.save_pretrained(folder, is_main_process=self.args.should_save)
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
        if self.accelerator.state.num_processes > 1:
            dist.barrier()

    def _save_optimizer_and_scheduler(self: Any, output_dir: str) -> None:
        dense = state.dense_optimizer_state(self.optimizer, [self.model], self.args.should_save)
        with state.answering(self.optimizer, "state_dict", dense):
            super()._save_optimizer_and_scheduler(output_dir)  # type: ignore[misc]

    def _save_rng_state(self, output_dir: str) -> None:
        """The ranks of a group would all write one file."""
        if self.tp_mesh is None or self.tp_mesh.get_local_rank() == 0:
            super()._save_rng_state(output_dir)  # type: ignore[misc]
