"""peft's LoRA. The factor on a layer's sharded side is sharded as that layer is, and the other stays whole."""

from functools import cache
from typing import Any

from torch import nn
from torch.distributed.tensor import DTensor

from tp_triton.models.mixins import Replicated
from tp_triton.nn.base import ShardedLayer


def from_peft(module: nn.Module) -> bool:
    return type(module).__module__.startswith("peft.")


def is_lora(module: nn.Module) -> bool:
    return (type(module).__module__, type(module).__name__) == ("peft.tuners.lora.layer", "Linear")


def unwrapped(model: Any) -> Any:
    """The model that peft has wrapped, if it has."""
    return model.get_base_model() if from_peft(model) and hasattr(model, "get_base_model") else model


def check(model: nn.Module) -> None:
    for name, module in model.named_modules():
        for adapter, config in getattr(module, "peft_config", {}).items():
            if config.peft_type != "LORA":
                raise ValueError(f"the adapter {adapter!r} is a {type(config).__name__}: only LoRA can be sharded")
        if from_peft(module):
            for variant in vars(module).get("lora_variant", {}).values():
                raise ValueError(f"{name} uses {type(variant).__name__}: only plain LoRA can be sharded")
            if vars(module).get("merged_adapters"):
                raise ValueError(f"{name} has merged adapters: call unmerge_adapter() or merge_and_unload() first")


class ShardedLora(nn.Module):
    def merge(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError(
            "a sharded model cannot merge its adapters: save them with tp_triton.save_pretrained, and merge them into "
            "the dense model"
        )

    def update_layer(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError("a sharded model cannot take another adapter: add them all before parallelize")


def _refuse_late_adapters(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """peft would size an adapter by one rank's shard, and nothing would sum its gradients."""
    if child is None or not from_peft(parent) or name in dict(parent.named_children()):
        return
    ours = [layer for layer in child.modules() if isinstance(layer, ShardedLayer | Replicated)]
    if any(isinstance(parameter, DTensor) for layer in ours for parameter in layer.parameters()):
        raise ValueError(
            "peft cannot adapt layers that are already sharded: call get_peft_model on the dense model (it may be on "
            "the meta device), and then tp_triton.parallelize"
        )


@cache
def guard_against_late_adapters() -> None:
    """Once a process. peft calls nothing of ours, so the check runs when it makes a model its child."""
    nn.modules.module.register_module_module_registration_hook(_refuse_late_adapters)
