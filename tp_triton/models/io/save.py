"""A sharded model out to an ordinary Hugging Face checkpoint."""

import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from tp_triton.models.io.commit import commit
from tp_triton.models.runtime.pretrained import SavedTogether
from tp_triton.nn.state import dense_entries

_ONE_FILE = 2**62  # bytes: the weights stay one file, so that under an unchanged config one rename commits them


def save_pretrained(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Writes what the dense model's `save_pretrained` would; for a peft model, its adapters. A collective.

    The first rank of the mesh writes, and holds the dense weights in host memory meanwhile. If it fails, every rank
    raises, and a checkpoint that was in `folder` is still whole. A kill may leave a folder that does not load, but
    never a mix of two checkpoints. Other files there are left alone.
    """
    model = getattr(model, "_orig_mod", model)  # inside torch.compile's wrapper
    if not isinstance(model, SavedTogether):
        raise TypeError(
            f"{type(model).__name__} is not a Hugging Face model that parallelize has sharded: "
            "for a model of your own, save full_state_dict(model)"
        )
    parameters = dict(model.named_parameters())
    if len(parameters) != model.tp_parameters:
        raise ValueError(
            f"the model had {model.tp_parameters} parameters when it was sharded, and has {len(parameters)}: "
            "save a pipeline's stage with torch.distributed.checkpoint"
        )
    if empty := [name for name, parameter in parameters.items() if parameter.is_meta]:
        raise ValueError(f"{empty[0]} is on the meta device: there are no weights to save")
    mesh = max(
        (p.device_mesh for p in parameters.values() if isinstance(p, DTensor)), key=lambda m: m.ndim, default=None
    )
    writes = mesh is None or not any(mesh.get_coordinate() or ())

    state: dict[str, Any] = {}
    for names, value in dense_entries(model, _adapter_needs(model) if hasattr(model, "peft_config") else None):
        if writes:
            state |= dict.fromkeys(names, value.cpu() if isinstance(value, Tensor) else value)
    failure: Exception | None = None
    if writes:
        try:
            _write(model, state, Path(folder))
        except Exception as error:  # whatever it is, the other ranks are waiting to hear
            failure = error
    outcome = [failure and f"{type(failure).__name__}: {failure}"]
    for group in mesh.get_all_groups() if mesh else ():
        dist.broadcast_object_list(outcome, group=group, group_src=0)
    if outcome[0]:
        raise OSError(f"cannot save to {folder}: {outcome[0]}") from failure


def _adapter_needs(model: Any) -> set[str]:
    """All but the large frozen weights. peft picks from these, and adds the embeddings if they were resized."""
    ends = [layer for layer in (model.get_input_embeddings(), model.get_output_embeddings()) if layer is not None]
    kept = {id(parameter) for layer in ends for parameter in layer.parameters()}
    return {
        name
        for name, value in model.state_dict(keep_vars=True).items()
        if id(value) in kept or value.dim() < 2 or any(part in name for part in ("lora_", "modules_to_save", "bias"))
    }


def _write(model: Any, state: dict[str, Any], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    dense = object.__new__(type(model))  # a shallow copy whose own save_pretrained runs, on any global rank
    vars(dense).update(vars(model), tp_group=None, should_save_on_this_rank=lambda main: True)
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as name:
        staged = Path(name)
        for card in folder.glob("README.md"):  # peft adds to a model card, and would otherwise start a new one
            shutil.copyfile(card, staged / card.name)
        dense.save_pretrained(name, state_dict=state, max_shard_size=_ONE_FILE)
        for path in (staged, *filter(Path.is_dir, staged.iterdir())):  # each further adapter has a folder
            commit(path, folder / path.relative_to(staged))
