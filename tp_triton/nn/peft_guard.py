"""Refuses peft on layers that are already sharded. It would size an adapter by one rank's shard, and nothing would sum
the adapter's gradients.
"""

from functools import cache

from torch import nn
from torch.distributed.tensor import DTensor


def from_peft(module: nn.Module) -> bool:
    return type(module).__module__.startswith("peft.")


def _is_ours(module: nn.Module) -> bool:
    return any(kind.__module__.startswith("tp_triton.") for kind in type(module).__mro__)


def _refuse(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if child is None or not from_peft(parent) or name in dict(parent.named_children()):
        return
    if any(isinstance(tensor, DTensor) for layer in filter(_is_ours, child.modules()) for tensor in layer.parameters()):
        raise ValueError(
            "peft cannot adapt layers that are already sharded: call get_peft_model on the dense model (it may be on "
            "the meta device), and then tp_triton.parallelize"
        )


@cache
def guard_against_late_adapters() -> None:
    """Once a process. peft calls nothing of ours, so the check runs when it makes a model its child."""
    nn.modules.module.register_module_module_registration_hook(_refuse)
