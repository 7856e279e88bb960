"""peft's LoRA. The factor on a layer's sharded side is sharded as that layer is, and the other stays whole."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from tp_triton.models.compat import from_peft
from tp_triton.models.roles import Role, View, overrides
from tp_triton.models.surgery import Surgery
from tp_triton.sharding import local


def apply(surgery: Surgery) -> None:
    _check(surgery.model)
    for name, module in surgery.model.named_modules():
        if from_peft(module) and hasattr(type(module), "update_layer"):
            surgery.add(name, ShardedLora())
        elif from_peft(module) and type(module).__name__ == "ModulesToSaveWrapper":
            surgery.add(name, ShardedCopies(), may_be_patched=True)


def _check(model: nn.Module) -> None:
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


def _sorted_adapters(layer: Any) -> list[str]:
    """The program may have taken them from a set."""
    active = layer.active_adapter
    return [active] if isinstance(active, str) else sorted(active)


class ShardedLora(Role):
    """An adapter's factors communicate, so all ranks must apply several adapters in one order."""

    properties: ClassVar[dict[str, property]] = {"active_adapters": property(_sorted_adapters)}

    @overrides("_mixed_batch_forward")
    def by_row(
        self, layer: Any, dense: Any, /, x: Tensor, *args: Any, adapter_names: list[str], **kwargs: Any
    ) -> Tensor:
        """peft would loop over a set of the names, so it is given one at a time. It adds to the base layer's result."""
        results: list[Tensor] = []

        def base_layer(*args: Any, **kwargs: Any) -> Tensor:
            return results[-1] if results else layer.base_layer(*args, **kwargs)

        view = View(layer, {"base_layer": base_layer})
        for adapter in dict.fromkeys(["__base__", *adapter_names]):
            names = [name if name == adapter else "__base__" for name in adapter_names]
            results = [dense.__func__(view, x, *args, adapter_names=names, **kwargs)]
        return results[-1]

    @overrides("_apply")
    def convert(self, layer: nn.Module, dense: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """`to_empty` leaves the factors as NaN and not as stray memory, so that `load_pretrained` initialises them."""
        blank = [name for name, factor in layer.named_parameters() if name.startswith("lora_") and factor.is_meta]
        dense(*args, **kwargs)
        for name in blank:
            local(layer.get_parameter(name).detach()).fill_(float("nan"))
        return layer

    @overrides("merge")
    def merge(self, /, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError(
            "a sharded model cannot merge its adapters: save them with tp_triton.save_pretrained, and merge them into "
            "the dense model"
        )

    @overrides("update_layer")
    def add_adapter(self, /, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError("a sharded model cannot take another adapter: add them all before parallelize")


class ShardedCopies(Role):
    """On the wrapper of one of `modules_to_save`, which has a copy of it for each adapter."""

    @overrides("_mixed_batch_forward")
    def by_row(
        self, _: Any, dense: Any, /, input: Tensor, *args: Any, adapter_names: list[str], **kwargs: Any
    ) -> Tensor:
        """peft would loop over a set of the names here too, so it is given one adapter's rows at a time."""
        results: dict[int, Tensor] = {}
        for adapter in dict.fromkeys(adapter_names):
            rows = [row for row, name in enumerate(adapter_names) if name == adapter]
            results.update(zip(rows, dense(input[rows], *args, adapter_names=[adapter] * len(rows), **kwargs)))
        return torch.stack([results[row] for row in range(len(input))])


def refuse_late_adapters(_: Any) -> None:
    """peft would size an adapter by one rank's shard, and nothing would sum its gradients.

    It calls nothing of ours, so the check runs when it makes a module its child.
    """
    nn.modules.module.register_module_module_registration_hook(_refuse)


def _refuse(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if child is None or not from_peft(parent) or name in dict(parent.named_children()):
        return
    if any(isinstance(tensor, DTensor) for layer in filter(_is_ours, child.modules()) for tensor in layer.parameters()):
        raise ValueError(
            "peft cannot adapt layers that are already sharded: call get_peft_model on the dense model (it may be on "
            "the meta device), and then tp_triton.parallelize"
        )


def _is_ours(module: nn.Module) -> bool:
    return hasattr(type(module), "tp_sharding") or any(
        kind.__module__.startswith("tp_triton.") for kind in type(module).__mro__
    )
