"""What we know of transformers' and peft's classes and private names. Neither is imported before it is in use."""

import inspect
import sys
from types import ModuleType
from typing import Any

from torch import Tensor, nn

INITIALISED = "_is_hf_initialized"  # transformers' mark on a module or a tensor that `init_weights()` must leave alone
ADDED_LATER = "smart_apply"  # a method that transformers gives its models when it first initialises one
# Python modules whose hooks do not upset our layers.
RECORDING = "transformers.utils.output_capturing"  # for `output_attentions`, `output_router_logits` and the like
REQUIRING_GRAD = "transformers.modeling_utils"  # `gradient_checkpointing_enable()` leaves one on the embedding
FSDP = "torch.distributed.fsdp"
_WRAPPED = {"ModulesToSaveWrapper": "original_module", "TrainableTokensWrapper": "token_adapter.base_layer"}


def import_transformers() -> ModuleType:
    try:
        import transformers
    except ImportError as error:
        raise ValueError("Hugging Face models need transformers: pip install 'tp-triton[models]'") from error
    return transformers


def is_pretrained(module: nn.Module) -> bool:
    source = sys.modules.get("transformers.modeling_utils")
    return source is not None and isinstance(module, source.PreTrainedModel)


def pretrained_around(model: nn.Module) -> dict[str, Any]:
    """For each module's name, the innermost Hugging Face model that it is or is part of, or None."""
    found: dict[str, Any] = {}
    for name, module in model.named_modules():
        found[name] = module if is_pretrained(module) else found.get(name.rpartition(".")[0])
    return found


def is_builtin(module: nn.Module) -> bool:
    return type(module).__module__.startswith("transformers.models.")


def is_conv1d(module: nn.Module) -> bool:
    """GPT-2's linear layer, whose weight is `[in, out]`."""
    return (type(module).__module__, type(module).__name__) == ("transformers.pytorch_utils", "Conv1D")


def _recorded() -> list[str]:
    from transformers.utils.output_capturing import _active_collector

    return [key for key in _active_collector.get() or ()]


def records_attentions() -> bool:
    """Some families keep `output_attentions` from their attention modules, so only the collector knows."""
    return any([key.endswith("attentions") for key in _recorded()])


def records_routers() -> bool:
    return any([key.startswith("router") for key in _recorded()])


def has_own_experts_code(experts: Any) -> bool:
    """Whether the model has been told to run its experts by another implementation than transformers' plain ones."""
    return experts.config._experts_implementation not in (None, "auto", "eager", "batched_mm", "grouped_mm")


def hub_function(value: Any) -> Any:
    """The function inside, if the `kernels` package has made a module of it for a Hub kernel to replace. Or `value`."""
    forward = type(value).forward if isinstance(value, nn.Module) else None
    if not (inspect.isfunction(forward) and forward.__globals__["__name__"].startswith("kernels.")):
        return value
    return inspect.getclosurevars(forward).nonlocals.get("func", value)


def has_hub_kernel(module: nn.Module) -> bool:
    """Whether `kernelize` has given the module a kernel of its own for a function that it calls."""
    functions = module.__dict__.get("_kernel_funcs")
    return functions is not None and any(["forward" in each.__dict__ for each in functions.values()])


def has_causal_loss(model: Any) -> bool:
    """As the model's `loss_function` would say, but without the warning that breaks a compiled graph."""
    from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss

    by_type = LOSS_MAPPING.get(getattr(model, "loss_type", None), LOSS_MAPPING["ForCausalLM"])
    return model.__dict__.get("_loss_function", by_type) is ForCausalLMLoss


def from_peft(module: nn.Module) -> bool:
    return type(module).__module__.startswith("peft.")


def is_lora(module: nn.Module) -> bool:
    return (type(module).__module__, type(module).__name__) == ("peft.tuners.lora.layer", "Linear")


def is_parameter_lora(module: Any) -> bool:
    return (type(module).__module__, type(module).__name__) == ("peft.tuners.lora.layer", "ParamWrapper")


def applied_adapters(layer: Any) -> list[str]:
    """Those that a call of peft's layer would apply. Any other module, or None, has none."""
    if not (is_lora(layer) or is_parameter_lora(layer)) or layer.disable_adapters or layer.merged:
        return []
    return [key for key in layer.active_adapters if key in layer.lora_A]


def stacked_factors(wrapper: Any, a: Tensor, b: Tensor) -> list[Tensor]:
    """Two stacks whose product, expert by expert, is what such a wrapper adds to its parameter."""
    count = wrapper.num_experts
    a, b = a.unflatten(0, (count, -1)), b.unflatten(1, (-1, count)).permute(2, 0, 1)
    return [b, a] if wrapper._did_swap_in_out_features else [a.mT, b.mT]


def is_wrapper(module: Any) -> bool:
    """Whether it is one of peft's modules that hold a layer of the model and its adapters."""
    return from_peft(module) and (hasattr(type(module), "lora_variants") or type(module).__name__ in _WRAPPED)


def path_inside(module: Any) -> str:
    """From such a wrapper to the model's own layer. Empty for any other module."""
    if not is_wrapper(module):
        return ""
    path = _WRAPPED.get(type(module).__name__, "base_layer")
    return f"{path}.{path_inside(module.get_submodule(path))}".rstrip(".")


def core_of(module: Any) -> Any:
    return module.get_submodule(path) if (path := path_inside(module)) else module


def base_of(layer: Any) -> Any:
    while is_lora(layer) or is_parameter_lora(layer):
        layer = layer.base_layer
    return layer


def unwrapped(model: Any) -> Any:
    """The model that peft has wrapped, if it has."""
    return model.get_base_model() if from_peft(model) and hasattr(model, "get_base_model") else model
