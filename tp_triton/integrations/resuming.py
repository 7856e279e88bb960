"""How a `Trainer` reads a checkpoint into a sharded model."""

from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from tp_triton.integrations import state
from tp_triton.integrations.processes import processes_of, share_generators
from tp_triton.models import compat
from tp_triton.models.compat import is_pretrained
from tp_triton.models.io.load import restore


class Resumes:
    """Reads only the pages of a rank's slices, where the trainer's own methods would read all into each rank.

    It comes between a subclass and `Trainer`, so that whatever the subclass restores besides is restored.
    """

    def _load_from_checkpoint(self: Any, resume_from_checkpoint: str, model: Any = None) -> None:
        root = self.accelerator.unwrap_model(self.model if model is None else model, keep_torch_compile=False)
        state.reshard(root)
        if not (_load_model(root, resume_from_checkpoint) or _load_adapters(root, resume_from_checkpoint)):
            super()._load_from_checkpoint(resume_from_checkpoint, model)  # type: ignore[misc]

    def _load_best_model(self: Any) -> None:
        Resumes._load_from_checkpoint(self, self.state.best_model_checkpoint)
        self.tp_wait()  # since the first rank goes on to delete checkpoints

    def _load_optimizer_and_scheduler(self: Any, checkpoint: str | None) -> None:
        from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME

        files = [Path(checkpoint, name) for name in (OPTIMIZER_NAME, SCHEDULER_NAME)] if checkpoint else []
        if files and all(map(Path.is_file, files)):  # `save_only_model` writes neither
            dense = torch.load(files[0], map_location="cpu", weights_only=True, mmap=True)
            self.optimizer.load_state_dict(state.sharded_optimizer_state(dense, self.optimizer, [self.model]))
            self.lr_scheduler.load_state_dict(torch.load(files[1], weights_only=True))

    def _load_rng_state(self: Any, checkpoint: str | None) -> None:
        """A checkpoint has the generators of each group, or else of each rank."""
        each_rank = self.tp_ranks > 1 and Path(checkpoint or "", f"rng_state_{dist.get_world_size() - 1}.pth").is_file()
        with processes_of(1 if each_rank else self.tp_ranks):
            super()._load_rng_state(checkpoint)  # type: ignore[misc]
        share_generators(self.tp_mesh)


def _load_model(model: Any, folder: str) -> bool:
    """False if the folder is not a Hugging Face model's. Other models are stored by their own names.

    The trainer would take the files for a state dict. But many families are stored under other names, or with each
    expert apart, and those weights would silently keep the values that they had.
    """
    from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

    stored = any(Path(folder, name).is_file() for name in (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME))
    if not (stored and is_pretrained(model)):
        return False
    generation = getattr(model, "generation_config", None)
    restore(model, folder)
    if generation is not None:  # the settings are this run's
        model.generation_config = generation
    return True


def _load_adapters(model: Any, folder: str) -> bool:
    """False if the folder has none of the model's adapters.

    "default" is stored in the folder itself, and the others in subfolders. transformers 5.17 reads only one kind.
    """
    from transformers.utils import ADAPTER_SAFE_WEIGHTS_NAME

    if compat.unwrapped(model) is model:
        return False
    places = {name: Path(folder, "" if name == "default" else name) for name in model.peft_config}
    stored = {name: place for name, place in places.items() if (place / ADAPTER_SAFE_WEIGHTS_NAME).is_file()}
    for name, place in stored.items():
        model.load_adapter(str(place), name, is_trainable=True)
    return bool(stored)
