"""Checkpoints whose tensors are not the model's: they keep older names, or hold each expert apart."""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tp_triton.models.io.files import Reader, Stored
from tp_triton.nn.state import dense_shape, split_of


def with_dense_shapes(model: Any) -> Any:
    """A shallow copy for transformers' converters, some of which go by a parameter's shape."""

    def get_parameter(name: str) -> Tensor:
        owner, _, key = name.rpartition(".")
        shard = model.get_parameter(name)
        shape = dense_shape(shard, split_of(model.get_submodule(owner), key))
        return torch.empty(shape, dtype=shard.dtype, device="meta")

    shallow = object.__new__(type(model))
    vars(shallow).update(vars(model), get_parameter=get_parameter)
    return shallow


def by_model_name(model: Any, index: dict[str, Stored], names: list[str]) -> dict[str, Stored]:
    """Under the model's `names`. A checkpoint may have been saved with or without a task head around the base model."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

    rules, wanted = get_model_conversion_mapping(model), dict.fromkeys(names, True)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    found, sources = dict(index), dict[str, list[tuple[str, Stored]]]()
    for key in sorted(index, key=dot_natural_key):  # which puts experts in their order
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, wanted)
        if pattern is None:
            found[name] = index[key]
        elif name in wanted:
            sources.setdefault(name, []).append((pattern, index[key]))
    for name, parts in sources.items():
        rule = next(rule for rule in converters if parts[0][0] in rule.source_patterns)
        convert = partial(_convert, with_dense_shapes(model), rule, name, parts)
        try:
            blanks = convert(lambda stored: torch.empty(stored.shape, dtype=stored.dtype, device="meta"))
        except (RuntimeError, ValueError, KeyError) as error:
            raise ValueError(
                f"the checkpoint's {len(parts)} tensors for {name} do not fit together: {error}"
            ) from error
        for target, blank in blanks.items():
            read = partial(_read, convert, target)
            found[target] = parts[0][1]._replace(key=target, shape=tuple(blank.shape), convert=read)
    return found


def _convert(model: Any, rule: Any, name: str, parts: list[tuple[str, Stored]], read: Any) -> dict[str, Tensor]:
    converter = copy.deepcopy(rule)  # it collects what it is given
    for pattern, stored in parts:
        converter.add_tensor(name, stored.key, pattern, read(stored))
    converted = converter.convert(name, model=model, config=model.config)
    return {target: value[0] if isinstance(value, list) else value for target, value in converted.items()}


def _read(convert: Any, target: str, reader: Reader) -> Tensor:
    return convert(reader.read)[target]
