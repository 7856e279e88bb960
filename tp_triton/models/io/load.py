"""Safetensors into a sharded model. The files are memory-mapped, so a rank reads only the pages of its slices."""

import os
import re
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from tp_triton.models import adapters
from tp_triton.models.families import is_pretrained
from tp_triton.models.io.files import GENERATION_CONFIG, Stored, locate_checkpoint, read_index
from tp_triton.nn.state import shard_like, split_of, state_entries
from tp_triton.sharding import local

Model = TypeVar("Model", bound=nn.Module)
_WRAPPERS = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.)|_checkpoint_wrapped_module\.")


@torch.no_grad()
def load_pretrained(model: Model, source: str | os.PathLike[str]) -> Model:
    """Fills a sharded model, on the meta device or not, from a hub name, a folder or a safetensors file.

    Every rank calls it. Values take the model's dtypes, and ties stay. A task head or a LoRA adapter that the
    checkpoint lacks is initialised; anything else that it lacks raises ValueError before the model is touched.
    """
    root, location = adapters.unwrapped(model), locate_checkpoint(source)
    stored = _by_model_name(root, read_index(location))
    entries = [(names, value) for names, value in state_entries(root) if isinstance(value, Tensor)]

    steps: list[tuple[Tensor, nn.Module, str, Callable[[], Tensor]]] = []
    missing, fresh = [], []
    for names, tensor in entries:
        path, _, name = (first := names[0]).rpartition(".")
        owner = root.get_submodule(path)
        split = split_of(owner, name)
        shape = split.dense_shape or split.shape
        found = _stored_as(names, stored)
        if found and found.shape != shape:
            raise ValueError(f"{found.key} has shape {list(found.shape)} in {source}, and {list(shape)} in the model")
        if found:
            steps.append((tensor, owner, name, found.read))
        elif make := _initialiser(root, first, tensor, shape):
            steps += [(tensor, owner, name, make)] * tensor.is_meta
            fresh += [first] * (".lora_" not in first)
        else:
            missing.append(first)
    if missing:
        raise ValueError(f"{source} lacks {len(missing)} of the model's tensors, such as {missing[:4]}")
    device = next((t.device_mesh.device_type for _, t in entries if isinstance(t, DTensor)), "cpu")
    buffers = _computed_buffers(root, {id(tensor) for _, tensor in entries}, device)
    if getattr(root, "generation_config", None) and (location / GENERATION_CONFIG).exists():
        root.generation_config = type(root.generation_config).from_pretrained(location)

    for tensor, owner, name, read in steps:
        value = shard_like(read(), owner, name).to(tensor.dtype)
        if not tensor.is_meta:
            local(tensor).copy_(local(value))
        else:  # in place, for every module that holds it
            value = value if isinstance(value, DTensor) else value.to(device, copy=True)
            value = nn.Parameter(value, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else value
            torch.utils.swap_tensors(tensor, value)
    for owner, name, value in buffers:
        setattr(owner, name, value)
    if fresh:
        warnings.warn(f"{source} lacks {fresh}, which are newly initialised and need training", stacklevel=3)
    return model


def _unwrapped(name: str) -> str:
    return _WRAPPERS.sub("", name)


def _stored_as(names: list[str], stored: dict[str, Stored]) -> Stored | None:
    """Of a tensor with these names. Where a checkpoint has two values for it, transformers would undo the tie."""
    copies = list(dict.fromkeys(stored[name] for name in map(_unwrapped, names) if name in stored))
    for other in copies[1:]:
        if not torch.equal(copies[0].read(), other.read()):
            raise ValueError(
                f"{copies[0].key} and {other.key} differ in the checkpoint, and are tied in the model: "
                "build it with tie_word_embeddings=False"
            )
    return copies[0] if copies else None


def _by_model_name(model: Any, index: dict[str, Stored]) -> dict[str, Stored]:
    """Checkpoints keep older names, and may have been saved with or without a task head around the base model."""
    if not is_pretrained(model):
        return index
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming, rename_source_key

    renamings = [rule for rule in get_model_conversion_mapping(model) if isinstance(rule, WeightRenaming)]
    wanted = {_unwrapped(name): True for name in model.state_dict()}
    renamed = {rename_source_key(key, renamings, [], model.base_model_prefix, wanted)[0]: index[key] for key in index}
    return index | renamed


def _initialiser(model: Any, name: str, tensor: Tensor, shape: tuple[int, ...]) -> Callable[[], Tensor] | None:
    """For a tensor that a base checkpoint is not expected to have: what peft or transformers would start it as."""
    owner = model.get_submodule(name.rpartition(".")[0])
    if ".lora_" in name:
        if tensor.is_meta and any(config.init_lora_weights is not True for config in model.peft_config.values()):
            raise ValueError(f"{name} is on the meta device, where only init_lora_weights=True can be honoured")
        std = None if ".lora_A." in name else 0.0
    elif is_pretrained(model) and isinstance(owner, nn.Linear) and not hasattr(owner, "splits"):
        if owner in model.base_model.modules() and "pooler" not in name:
            return None
        std = model.config.initializer_range if len(shape) > 1 else 0.0
    else:
        return None

    def make() -> Tensor:
        mesh = tensor.device_mesh if isinstance(tensor, DTensor) else None
        value = torch.empty(shape, device=mesh.device_type if mesh else "cpu")
        value = nn.init.kaiming_uniform_(value, a=5**0.5) if std is None else value.normal_() * std
        for group in mesh.get_all_groups() if mesh else ():
            dist.broadcast(value, group=group, group_src=0)
        return value

    return make


def _computed_buffers(model: Any, saved: set[int], device: str) -> list[tuple[nn.Module, str, Tensor]]:
    """Buffers that no checkpoint holds, such as rotary frequencies. transformers computes them, here on a copy."""
    found = []
    for path, module in model.named_modules():
        empty = {name: b for name, b in module.named_buffers(recurse=False) if b.is_meta and id(b) not in saved}
        if not empty:
            continue
        blank = object.__new__(type(module))
        marks = {name: torch.full(b.shape, -1, dtype=b.dtype, device=device) for name, b in empty.items()}
        vars(blank).update(vars(module), _buffers={name: mark.clone() for name, mark in marks.items()})
        if is_pretrained(model) and not list(module.parameters(recurse=False)):
            model._init_weights(blank)
        for name, mark in marks.items():
            if torch.equal(getattr(blank, name), mark):
                raise ValueError(
                    f"the buffer {path}.{name} is on the meta device, and not in a checkpoint: set it first"
                )
            found.append((module, name, getattr(blank, name)))
    return found
