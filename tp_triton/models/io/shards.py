"""A checkpoint in several files, which are planned from the shapes alone and then written one at a time."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tp_triton.models.io.conversion import with_dense_shapes
from tp_triton.models.io.files import INDEX


def plan_files(model: Any, outline: dict[str, Tensor], max_shard_size: int | str) -> dict[str, list[str]]:
    """The model's names for the tensors of each file. `outline` is the dense state dict, on the meta device."""
    from huggingface_hub import split_state_dict_into_shards_factory
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, rename_source_key

    rules = get_model_conversion_mapping(model, add_legacy=False)
    converters = [rule.reverse_transform() for rule in reversed(rules) if isinstance(rule, WeightConverter)]
    joined: dict[str, list[str]] = {}  # tensors that the checkpoint holds as one must be in memory together
    for name in _stored_names(model, outline):
        joined.setdefault(rename_source_key(name, [], converters, reverse=True)[0], []).append(name)
    plan = split_state_dict_into_shards_factory(
        joined,
        get_storage_size=lambda names: sum(outline[name].nbytes for name in names),
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=max_shard_size,
    )
    return {file: [name for key in keys for name in joined[key]] for file, keys in plan.filename_to_tensors.items()}


def _stored_names(model: Any, outline: dict[str, Tensor]) -> list[str]:
    """transformers keeps one name of a tied tensor. It finds ties by their memory, which meta tensors lack."""
    from transformers.modeling_utils import remove_tied_weights_from_state_dict

    markers = {id(tensor): torch.empty(1, device="cpu") for tensor in outline.values()}
    ignored = model._keys_to_ignore_on_save or ()
    state = {name: markers[id(tensor)] for name, tensor in outline.items() if name not in ignored}
    return list(remove_tied_weights_from_state_dict(state, model))


class Index:
    """The files that have been written into `folder`, and the tensors in each."""

    def __init__(self, model: Any, outline: dict[str, Tensor], folder: Path) -> None:
        self.model, self.outline, self.folder = model, outline, folder
        self.weight_map: dict[str, str] = {}
        self.nbytes = 0

    def add(self, file: str, state: dict[str, Tensor]) -> None:
        """Writes `state` with the names and the layout of the family's checkpoints."""
        from safetensors.torch import save_file
        from transformers.core_model_loading import revert_weight_conversion

        converted = revert_weight_conversion(with_dense_shapes(self.model), self.outline | state)  # names depend on all
        tensors = {name: tensor.contiguous() for name, tensor in converted.items() if not tensor.is_meta}
        save_file(tensors, self.folder / file, metadata={"format": "pt"})
        self.weight_map |= dict.fromkeys(tensors, file)
        self.nbytes += sum(tensor.nbytes for tensor in tensors.values())

    def write(self) -> None:
        metadata = {"total_parameters": self.model.num_parameters(), "total_size": self.nbytes}
        text = json.dumps({"metadata": metadata, "weight_map": self.weight_map}, indent=2, sort_keys=True)
        (self.folder / INDEX).write_text(text + "\n", encoding="utf-8")
