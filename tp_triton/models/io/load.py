"""Safetensors into a sharded model. The files are memory-mapped, so a rank reads only the pages of its slices."""

import os
import re
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from tp_triton.models import adapters
from tp_triton.models.families import import_transformers, is_pretrained, pretrained_around
from tp_triton.models.io.adapter import Adapter
from tp_triton.models.io.conversion import by_model_name
from tp_triton.models.io.files import GENERATION_CONFIG, Reader, Stored, locate_checkpoint, read_index
from tp_triton.models.runtime.initialising import INITIALISED, UNSET, computed_buffers
from tp_triton.nn.state import dense_shape, shard_like, split_of, state_entries
from tp_triton.sharding import local

Model = TypeVar("Model", bound=nn.Module)
_WRAPPERS = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.)|_checkpoint_wrapped_module\.")


def load_pretrained(model: Model, source: str | os.PathLike[str]) -> Model:
    """Reads this rank's slices of a checkpoint into a sharded model, and returns the model.

    Every rank calls it. Values take the model's dtypes, and ties stay. A task head or a LoRA adapter that the
    checkpoint lacks is initialised; anything else that it lacks raises ValueError before the model is touched.

    Args:
        model: One that `parallelize` has sharded. It may be on the meta device.
        source: A hub name, a folder with safetensors files, or one such file.
    """
    location = locate_checkpoint(source)
    Loading(model, source, location, read_index(location)).carry_out()
    return model


class Loading:
    """Where each of a model's tensors comes from. Drawing this up raises on any misfit, and changes nothing."""

    def __init__(
        self, model: nn.Module, source: Any, location: Path, index: dict[str, Stored], adapter: Adapter | None = None
    ) -> None:
        root = adapters.unwrapped(model)
        self.root, self.source = root, source
        own, reader = [_unwrapped(name) for name in root.state_dict()], Reader()
        stored = by_model_name(root, index, own) if is_pretrained(root) else index
        entries = [(names, value) for names, value in state_entries(root) if isinstance(value, Tensor)]
        trained = adapter.by_model_name(name for names, _ in entries for name in names) if adapter else {}
        self.steps: list[tuple[Tensor, nn.Module, str, Callable[[], Tensor]]] = []
        self.fresh: list[str] = []
        missing = []
        for names, tensor in entries:
            path, _, name = (first := names[0]).rpartition(".")
            owner = root.get_submodule(path)
            shape = dense_shape(tensor, split_of(owner, name))
            found = next(filter(None, map(trained.get, names)), None) or _stored_as(names, stored, reader)
            if found and found.shape != shape:
                where = adapter.folder if adapter and found in trained.values() else source
                raise ValueError(
                    f"{found.key} has shape {list(found.shape)} in {where}, and {list(shape)} in the model"
                )
            if found:
                self.steps.append((tensor, owner, name, partial(reader.read, found)))
            elif make := _initialiser(root, first, tensor, shape):
                self.steps += [(tensor, owner, name, make)] * tensor.is_meta
                self.fresh += [first] * (".lora_" not in first and not (adapter and ".original_module." in first))
            else:
                missing.append(first)
        if missing:
            raise ValueError(f"{source} lacks {len(missing)} of the model's tensors, such as {missing[:4]}")
        self.device = next((t.device_mesh.device_type for _, t in entries if isinstance(t, DTensor)), "cpu")
        self.buffers = _computed_buffers(root, {id(tensor) for _, tensor in entries}, self.device)
        self.generation = getattr(root, "generation_config", None)
        if self.generation and (location / GENERATION_CONFIG).exists():
            self.generation = type(self.generation).from_pretrained(location)

    @torch.no_grad()
    def carry_out(self, progress: bool = False) -> None:
        steps = import_transformers().logging.tqdm(self.steps, desc="Loading shards") if progress else self.steps
        for tensor, owner, name, read in steps:
            value = shard_like(read(), owner, name).to(tensor.dtype)
            if not tensor.is_meta:
                local(tensor).copy_(local(value))
            else:  # in place, for every module that holds it
                value = value if isinstance(value, DTensor) else value.to(self.device, copy=True)
                value = nn.Parameter(value, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else value
                torch.utils.swap_tensors(tensor, value)
            setattr(tensor, INITIALISED, True)
            setattr(owner, INITIALISED, True)
        for owner, name, value in self.buffers:
            setattr(owner, name, value)
        if self.generation:
            self.root.generation_config = self.generation
        if self.fresh:
            lacks = f"{self.source} lacks {self.fresh}"
            warnings.warn(f"{lacks}, which are newly initialised and need training", stacklevel=4)


def _unwrapped(name: str) -> str:
    return _WRAPPERS.sub("", name)


def _stored_as(names: list[str], stored: dict[str, Stored], reader: Reader) -> Stored | None:
    """Of a tensor with these names. Where a checkpoint has two values for it, transformers would undo the tie."""
    copies = list(dict.fromkeys(stored[name] for name in map(_unwrapped, names) if name in stored))
    for other in copies[1:]:
        if not torch.equal(reader.read(copies[0]), reader.read(other)):
            raise ValueError(
                f"{copies[0].key} and {other.key} differ in the checkpoint, and are tied in the model: "
                "build it with tie_word_embeddings=False"
            )
    return copies[0] if copies else None


def _was_saved(config: Any) -> bool:
    """Whether peft read this config from an adapter's folder. It leaves these marks then."""
    return bool(config.inference_mode or config.auto_mapping) or hasattr(config, "_peft_version_missing")


def _initialiser(model: Any, name: str, tensor: Tensor, shape: tuple[int, ...]) -> Callable[[], Tensor] | None:
    """For a tensor that a base checkpoint is not expected to have: what peft or transformers would start it as."""
    owner = model.get_submodule(name.rpartition(".")[0])
    if ".lora_" in name:
        if tensor.is_meta and any(map(_was_saved, model.peft_config.values())):
            raise ValueError(
                f"{name} is of a trained adapter, whose values peft dropped on the meta device: "
                "call tp_triton.from_pretrained(source, mesh, adapter=...)"
            )
        if tensor.is_meta and any(config.init_lora_weights is not True for config in model.peft_config.values()):
            raise ValueError(f"{name} is on the meta device, where only init_lora_weights=True can be honoured")
        std = None if ".lora_A." in name else 0.0
    elif is_pretrained(model) and isinstance(owner, nn.Linear) and not hasattr(owner, "splits"):
        if owner in model.base_model.modules() and "pooler" not in name:
            return None
        std = getattr(model.config.get_text_config(), "initializer_range", 0.02) if len(shape) > 1 else 0.0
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
    """Buffers that no checkpoint holds, such as rotary frequencies. transformers computes them."""
    found, around = [], pretrained_around(model)
    for path, module in model.named_modules():
        own = module.named_buffers(recurse=False)
        empty = [name for name, b in own if (b.is_meta or hasattr(b, UNSET)) and id(b) not in saved]
        outer = path
        while empty and around[outer]:  # Falcon-H1's model computes the buffers of its layers' mixers
            inner = path.removeprefix(outer).lstrip(".")
            values = computed_buffers(around[outer], model.get_submodule(outer), empty, device, inner)
            found += [(module, name, value) for name, value in values.items()]
            empty = [name for name in empty if name not in values]
            if not outer:
                break
            outer = outer.rpartition(".")[0]
        if unknown := [name for name in empty if getattr(module, name).is_meta]:
            raise ValueError(
                f"the buffer {path}.{unknown[0]} is on the meta device, and not in a checkpoint: set it first"
            )
    return found
