"""peft's LoRA. The factor on a layer's sharded side is sharded as that layer is, and the other stays whole."""

from typing import Any

from torch import nn

from tp_triton.nn.peft_guard import from_peft


def is_lora(module: nn.Module) -> bool:
    return (type(module).__module__, type(module).__name__) == ("peft.tuners.lora.layer", "Linear")


def base_of(layer: Any) -> Any:
    return layer.base_layer if is_lora(layer) else layer


def unwrapped(model: Any) -> Any:
    """The model that peft has wrapped, if it has."""
    return model.get_base_model() if from_peft(model) and hasattr(model, "get_base_model") else model


def check(model: nn.Module) -> None:
    for name, module in model.named_modules():
        for adapter, config in getattr(module, "peft_config", {}).items():
            if config.peft_type != "LORA":
                raise ValueError(f"the adapter {adapter!r} is a {type(config).__name__}: only LoRA can be sharded")
        if from_peft(module) and type(module).__name__ == "ParamWrapper":
            raise ValueError(
                f"{name} has an adapter on a bare parameter, as experts and routers have, which cannot be sharded: "
                "list only linear layers, such as attention's, in target_modules"
            )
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
