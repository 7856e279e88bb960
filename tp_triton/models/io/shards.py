"""A checkpoint's files of weights. They are planned from the shapes alone, and filled a few tensors at a time.

safetensors' own writer needs all of a file's tensors in memory, and one file may hold the whole model.
"""

import json
import re
import struct
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tp_triton.models.io.conversion import rules_for_saving, with_dense_shapes
from tp_triton.models.io.deferred import deferred

BYTES_A_BATCH = 2**24
Batch = list[str]  # the model's names for tensors that are gathered and converted together


def plan_files(
    model: Any, outline: dict[str, Tensor], max_shard_size: int | str, variant: str | None
) -> dict[str, list[Batch]]:
    """`outline` is the dense state dict, on the meta device."""
    from huggingface_hub import split_state_dict_into_shards_factory
    from transformers.core_model_loading import WeightConverter, rename_source_key

    def size_of(names: list[str]) -> int:
        return sum(outline[name].nbytes for name in names)

    def batches(keys: list[str]) -> Iterator[Batch]:
        batch: Batch = []
        nbytes = 0
        for key in keys:
            if batch and nbytes + size_of(joined[key]) > BYTES_A_BATCH:
                yield batch
                batch, nbytes = [], 0
            batch, nbytes = batch + joined[key], nbytes + size_of(joined[key])
        yield batch

    rules = rules_for_saving(model)
    converters = [rule.reverse_transform() for rule in reversed(rules) if isinstance(rule, WeightConverter)]
    joined: dict[str, list[str]] = {}  # tensors that the checkpoint holds as one must be in memory together
    for name in _stored_names(model, outline):
        joined.setdefault(rename_source_key(name, [], converters, reverse=True)[0], []).append(name)
    pattern = f"model{_infix(variant)}{{suffix}}.safetensors"
    plan = split_state_dict_into_shards_factory(
        joined, get_storage_size=size_of, filename_pattern=pattern, max_shard_size=max_shard_size
    )
    return {file: list(batches(keys)) for file, keys in plan.filename_to_tensors.items()}


def _infix(variant: str | None) -> str:
    return "" if variant is None else f".{variant}"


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


@cache
def _stored_dtype(dtype: torch.dtype) -> str:
    from safetensors.torch import save

    return json.loads(save({"tensor": torch.empty(0, dtype=dtype, device="cpu")})[8:])["tensor"]["dtype"]


class Writer:
    """Writes into `folder`, with the names and the layout of the family's checkpoints if it `converts`."""

    def __init__(self, model: Any, outline: dict[str, Tensor], folder: Path, converts: bool) -> None:
        self.model, self.outline, self.folder = with_dense_shapes(model), outline, folder
        # Set, or each batch would walk the model to find them.
        self.model._weight_conversions, self.converts = rules_for_saving(model), converts
        self.layers: dict[str, dict[str, Tensor]] = {}
        for name, blank in outline.items():
            self.layers.setdefault(_layer_of(name), {})[name] = blank
        self.places: dict[str, tuple[str, int]] = {}  # each stored tensor's file, and its offset there
        self.nbytes = 0

    def _converted(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        from transformers.core_model_loading import revert_weight_conversion

        if not self.converts:
            return state
        # Some rules rename a tensor only once they have seen another of its layer, which may be in another batch.
        around = {name: blank for layer in set(map(_layer_of, state)) for name, blank in self.layers[layer].items()}
        converted = revert_weight_conversion(self.model, around | state)
        return {name: tensor for name, tensor in converted.items() if not tensor.is_meta}

    def begin(self, file: str, batches: list[Batch]) -> None:
        """Writes the file's header: its length in 8 bytes, and then JSON that says where each tensor will be."""
        stored: dict[str, Tensor] = {}
        for batch in batches:
            blanks = {name: self.outline[name] for name in batch}
            unread = {
                name: deferred(blank.shape, blank.dtype, partial(torch.empty_like, blank, device="cpu"))
                for name, blank in blanks.items()
            }
            for name, tensor in self._converted(unread).items():
                stored[name] = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        header: dict[str, Any] = {}
        end = 0
        for name in sorted(stored, key=lambda name: (-stored[name].itemsize, name)):  # so that each is aligned
            start, end = end, end + stored[name].nbytes
            dtype, shape = _stored_dtype(stored[name].dtype), list(stored[name].shape)
            header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
        text = json.dumps({"__metadata__": {"format": "pt"}} | header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        (self.folder / file).write_bytes(struct.pack("<Q", len(text)) + text)
        self.places |= {name: (file, 8 + len(text) + entry["data_offsets"][0]) for name, entry in header.items()}
        self.nbytes += end

    def add(self, state: dict[str, Tensor]) -> None:
        """One batch."""
        for name, tensor in self._converted(state).items():
            file, offset = self.places[name]
            with open(self.folder / file, "r+b") as stream:
                stream.seek(offset)
                stream.write(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)

    def write_index(self, variant: str | None) -> None:
        metadata = {"total_parameters": self.model.num_parameters(), "total_size": self.nbytes}
        weight_map = {name: file for name, (file, _) in self.places.items()}
        text = json.dumps({"metadata": metadata, "weight_map": weight_map}, indent=2, sort_keys=True)
        (self.folder / f"model.safetensors.index{_infix(variant)}.json").write_text(text + "\n", encoding="utf-8")
