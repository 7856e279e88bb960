"""transformers' rules between a model's tensors and a checkpoint's, which may keep older names or each expert apart."""

from typing import Any

import torch
from torch import Tensor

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


def rules_for_saving(model: Any) -> list[Any]:
    """Those that loaded the model, or else its family's, as transformers chooses them."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import PrefixChange

    if (rules := getattr(model, "_weight_conversions", None)) is not None:
        return rules
    return [
        rule for rule in get_model_conversion_mapping(model, add_legacy=False) if not isinstance(rule, PrefixChange)
    ]
