"""A checkpoint in several files, which are planned from the shapes alone and then written one at a time."""

import json
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tp_triton.models.io.conversion import rules_for_saving, with_dense_shapes
from tp_triton.models.io.files import INDEX


def plan_files(model: Any, outline: dict[str, Tensor], max_shard_size: int | str) -> dict[str, list[str]]:
    """The model's names for the tensors of each file. `outline` is the dense state dict, on the meta device."""
    from huggingface_hub import split_state_dict_into_shards_factory
    from transformers.core_model_loading import WeightConverter, rename_source_key

    rules = rules_for_saving(model)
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


def _layer_of(name: str) -> str:
    """Up to the first place in a list. All that is in no list counts as one layer."""
    return found[0] if (found := re.match(r".*?\.\d+\.", name)) else ""


class Index:
    """The files that have been written into `folder`, and the tensors in each."""

    def __init__(self, model: Any, outline: dict[str, Tensor], folder: Path) -> None:
        self.model, self.folder = with_dense_shapes(model), folder
        self.model._weight_conversions = rules_for_saving(model)  # or each file would walk the model to find them
        self.layers: dict[str, dict[str, Tensor]] = {}
        for name, blank in outline.items():
            self.layers.setdefault(_layer_of(name), {})[name] = blank
        self.weight_map: dict[str, str] = {}
        self.nbytes = 0

    def add(self, file: str, state: dict[str, Tensor]) -> None:
        """Writes `state` with the names and the layout of the family's checkpoints."""
        from safetensors.torch import save_file
        from transformers.core_model_loading import revert_weight_conversion

        # Some rules rename a tensor only once they have seen another of its layer, which may be in another file.
        around = {name: blank for layer in set(map(_layer_of, state)) for name, blank in self.layers[layer].items()}
        converted = revert_weight_conversion(self.model, around | state)
        tensors = {name: tensor.contiguous() for name, tensor in converted.items() if not tensor.is_meta}
        save_file(tensors, self.folder / file, metadata={"format": "pt"})
        self.weight_map |= dict.fromkeys(tensors, file)
        self.nbytes += sum(tensor.nbytes for tensor in tensors.values())

    def write(self) -> None:
        metadata = {"total_parameters": self.model.num_parameters(), "total_size": self.nbytes}
        text = json.dumps({"metadata": metadata, "weight_map": self.weight_map}, indent=2, sort_keys=True)
        (self.folder / INDEX).write_text(text + "\n", encoding="utf-8")
