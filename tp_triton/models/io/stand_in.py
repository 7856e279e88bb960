"""What a sharded model was before it was sharded and wrapped: its classes, its names and its shapes."""

import re
from typing import Any

import torch
from torch import nn

from tp_triton.models.compat import INITIALISED, from_peft
from tp_triton.nn.state import dense_shape, split_of, splits_of

_PYTORCHS = ("_checkpoint_wrapped_module", "_orig_mod")  # the child of a wrapper
_PEFTS = ("base_layer", "original_module", "token_adapter")
_IN_PYTORCHS = re.compile(rf"({'|'.join(_PYTORCHS)})\.|\.({'|'.join(_PYTORCHS)})$")
_IN_PEFTS = re.compile(rf"\.({'|'.join(_PEFTS)}|modules_to_save\.[^.]+)(?=\.)")
_OF_ADAPTER = re.compile(r"\.(?:lora_\w+|modules_to_save|trainable_tokens_\w+)\.([^.]+)(?:\.|$)")
_NOT_OF_A_NEW_MODEL = (INITIALISED, "peft_config", "_hf_peft_config_loaded")


def own_name(name: str) -> str:
    """Without the wrappers for activation checkpointing and compiling."""
    return _IN_PYTORCHS.sub("", name)


def base_name(name: str) -> str:
    """The name that a tensor has in a model without adapters."""
    return _IN_PEFTS.sub("", own_name(name))


def adapter_of(name: str) -> str | None:
    """The adapter that a tensor belongs to."""
    return found[1] if (found := _OF_ADAPTER.search(own_name(name))) else None


def dense_class(module: nn.Module) -> Any:
    if any(split.transposed for split in splits_of(module).values()):
        from transformers.pytorch_utils import Conv1D

        return Conv1D
    for kind in type(module).__mro__:
        libraries = {base.__module__.partition(".")[0] for base in kind.__mro__}
        is_fsdps = any(base.__name__ == "FSDPModule" for base in kind.__mro__)
        if (
            issubclass(kind, nn.Module)
            and "tp_triton" not in libraries
            and not (is_fsdps or hasattr(kind, "tp_sharding"))
        ):
            return kind


def dense_stand_in(model: nn.Module, with_adapters: bool = False) -> Any:
    """As transformers builds a model to load it: on the meta device, with no ties or hooks. It cannot run."""
    made: dict[int, nn.Module] = {}

    def stand_in(module: nn.Module) -> nn.Module:
        children = module._modules
        for name in _PYTORCHS + (_PEFTS if from_peft(module) and not with_adapters else ()):
            if (inner := children.get(name)) is not None:
                return stand_in(inner)
        if id(module) in made:
            return made[id(module)]
        made[id(module)] = dense = object.__new__(dense_class(module))
        for name, value in vars(module).items():
            if not name.startswith("tp_") and name not in _NOT_OF_A_NEW_MODEL:
                vars(dense)[name] = value
        vars(dense).update(vars(nn.Module()), _non_persistent_buffers_set=set(module._non_persistent_buffers_set))
        for name, parameter in module._parameters.items():
            if parameter is not None:
                shape = dense_shape(parameter, split_of(module, name))
                blank = torch.empty(shape, dtype=parameter.dtype, device="meta")
                parameter = nn.Parameter(blank, parameter.requires_grad)
            dense._parameters[name] = parameter
        for name, buffer in module._buffers.items():
            dense._buffers[name] = None if buffer is None else torch.empty_like(buffer, device="meta")
        for name, child in children.items():
            dense._modules[name] = None if child is None else stand_in(child)
        return dense

    return stand_in(model)
