"""peft on a sharded model. Its own code makes each adapter as for the dense layer, and we then shard that."""

import dataclasses
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from tp_triton.comm.groups import meet
from tp_triton.integrations import adapters, state
from tp_triton.integrations.patches import sharded_model, wrap
from tp_triton.models import compat, linear, replicated
from tp_triton.models.experts import ShardedExperts
from tp_triton.models.gathered import gathered, stand_in, zeros
from tp_triton.models.io.save import Saves
from tp_triton.models.model import Model
from tp_triton.models.parallelize import require_same_model
from tp_triton.models.plan import Options, join
from tp_triton.models.randomness import BeginsOwnSeed
from tp_triton.models.roles import add_role, role_of
from tp_triton.models.surgery import Surgery
from tp_triton.nn.base import ParallelModule, ShardedLayer
from tp_triton.nn.linear import RowParallelLinear
from tp_triton.nn.state import splits_of

# The fields of `LoraConfig` that may have any value. Every other must have its default, unless it only steers a start.
_SUPPORTED = {
    "task_type", "peft_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision", "inference_mode",
    "r", "lora_alpha", "rank_pattern", "alpha_pattern", "lora_dropout", "use_rslora", "use_dora", "bias", "lora_bias",
    "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out", "modules_to_save",
    "trainable_token_indices", "ensure_weight_tying", "init_lora_weights", "runtime_config", "target_parameters",
}  # fmt: skip
# What these do is over once the adapter is made, so they can be used before the model is sharded.
_ONLY_BEFORE = {"loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config", "layer_replication"}
_DRAWN = ("true", "false", "gaussian", "orthogonal", "nora")
_FROM_THE_WEIGHT = ("pissa", "olora")


class _Thread(threading.local):
    adapting = False


_thread = _Thread()


def watch(library: Any) -> None:
    from peft.mixed_model import PeftMixedModel
    from peft.tuners.lora import LoraLayer, LoraModel, ParamWrapper
    from peft.tuners.tuners_utils import BaseTuner

    wrap(library.PeftModel, "__init__", _build)
    wrap(PeftMixedModel, "__init__", _refuse_mixed)
    wrap(BaseTuner, "inject_adapter", _inject)
    wrap(BaseTuner, "_unload_and_optionally_merge", _unload)
    wrap(LoraModel, "_create_and_replace", _adapt_layer)
    wrap(LoraModel, "add_weighted_adapter", _combine)
    wrap(LoraLayer, "update_layer", _refuse_by_hand)
    wrap(ParamWrapper, "update_layer", _refuse_by_hand)
    wrap(ParamWrapper, "get_param", _dense_parameter)


def apply(surgery: Surgery) -> None:
    """For a model that has its adapters before it is sharded."""
    for name, module in surgery.model.named_modules():
        if compat.is_parameter_lora(module):
            inner = join(name, compat.path_inside(module))
            core = surgery.layers.get(inner, compat.core_of(module))
            splits = surgery.in_place.get(inner) if surgery.role(inner, ShardedExperts) else None
            role = surgery.role(inner, replicated.Replicated)
            whole = inner not in surgery.in_place and not (role and role.summed_over)
            _require_stack_or_whole(name, core, module.parameter_name, splits, whole)
        elif compat.is_wrapper(module) and module._modules.get("base_layer") is not None:
            _require_adaptable(name, surgery.layers.get(f"{name}.base_layer", module.base_layer))
    for module in surgery.model.modules():
        for adapter, config in getattr(module, "peft_config", {}).items():
            _check_config(adapter, config, is_late=False)
    adapters.shard(surgery)


# What is supported


def _check_config(adapter: str, config: Any, is_late: bool) -> None:
    if config.peft_type != "LORA":
        raise ValueError(f"the adapter {adapter!r} is a {type(config).__name__}: only LoRA can be sharded")
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        if field.name in _SUPPORTED or value == default or not (value or default):
            continue
        if field.name not in _ONLY_BEFORE:
            raise ValueError(
                f"the adapter {adapter!r} has {field.name}={value!r}, which a sharded model does not support"
            )
        if is_late:
            _refuse_late(adapter, field.name, value)
    start = config.init_lora_weights
    if start == "mica" or config._custom_modules:
        option = "custom modules" if config._custom_modules else f"init_lora_weights={start!r}"
        raise ValueError(f"the adapter {adapter!r} has {option}, which a sharded model does not support")
    if is_late and not str(start).lower().startswith(_DRAWN + _FROM_THE_WEIGHT):
        _refuse_late(adapter, "init_lora_weights", start)
    tokens = config.trainable_token_indices or ()
    for ids in tokens.values() if isinstance(tokens, dict) else [tokens]:
        if min(ids, default=0) < 0:  # no rank would hold that row
            raise ValueError(f"the adapter {adapter!r} has a negative id in trainable_token_indices: {min(ids)}")
    _refuse_tied_factors(config)


def _refuse_late(adapter: str, option: str, value: Any) -> None:
    raise ValueError(
        f"the adapter {adapter!r} has {option}={value!r}, which needs the dense model: call get_peft_model on that, "
        "and then tp_triton.parallelize"
    )


def _refuse_tied_factors(config: Any) -> None:
    if getattr(config, "target_modules_to_tie", None):
        raise ValueError(
            "ensure_weight_tying=True gives the head's adapter the memory of the embedding's, which sharding cannot "
            "keep: leave it off, or train the embedding by modules_to_save or trainable_token_indices"
        )


def _require_stack_or_whole(name: str, module: Any, key: str, experts: Any, is_whole: bool) -> None:
    """For an adapter on a bare parameter. `experts` are the module's splits, if it is a stack of experts."""
    is_stack = bool(experts) and len(experts[key].shape) > 2 and not key.endswith("bias")
    if not (is_stack or (is_whole and not isinstance(module, ShardedLayer))):
        raise ValueError(
            f"{name} has an adapter on its parameter {key!r}. Of the sharded parameters, target_parameters can list "
            "only the weights of experts: list a linear layer in target_modules"
        )


def _dense_parameter(original: Any, wrapper: Any) -> Any:
    """peft reads only its shape, dtype and device, and would be misled by an extra axis."""
    core, parameter = compat.core_of(wrapper), original(wrapper)
    return zeros(core, wrapper.parameter_name) if role_of(core, ShardedExperts) else parameter


def _require_adaptable(name: str, layer: nn.Module) -> None:
    role = role_of(layer, replicated.Replicated)
    if isinstance(layer, nn.MultiheadAttention) or (splits_of(layer) and not isinstance(layer, ShardedLayer)):
        raise ValueError(f"{name} is a {type(layer).__name__}, which cannot have an adapter in a sharded model")
    if role and role.summed_over:
        raise ValueError(f"{name} cannot have an adapter, since each rank applies it to its own heads")
    for option in ("sequence_parallel", "activation") if isinstance(layer, ShardedLayer) else ():
        if value := getattr(layer, option, None):
            raise ValueError(f"{name} cannot have an adapter, since it has {option}={value!r}")


def _refuse_mixed(original: Any, wrapper: Any, model: nn.Module, *args: Any, **kwargs: Any) -> None:
    if _is_sharded(model):
        raise ValueError("a sharded model cannot have mixed=True: only LoRA can be sharded")
    original(wrapper, model, *args, **kwargs)


def _refuse_by_hand(original: Any, layer: Any, *args: Any, **kwargs: Any) -> None:
    """Nothing would shard that adapter, or sum its gradients. In `_adapt_layer`, the base layer is a stand-in."""
    core = layer.get_base_layer()
    if isinstance(core, ShardedLayer) or (compat.is_parameter_lora(layer) and _is_ours(core) and not _thread.adapting):
        raise ValueError(
            "a sharded layer takes an adapter only from get_peft_model, add_adapter or inject_adapter_in_model"
        )
    original(layer, *args, **kwargs)


# Adding an adapter


def _is_ours(module: nn.Module) -> bool:
    return isinstance(module, ParallelModule) or vars(module).get("tp_sharding") is not None


def _is_sharded(model: Any) -> bool:
    return isinstance(model, nn.Module) and any(map(_is_ours, model.modules()))


def _mesh_of(model: nn.Module) -> DeviceMesh | None:
    if role := sharded_model(model):
        return role.mesh
    return next((module.mesh for module in model.modules() if isinstance(module, ParallelModule)), None)


def _build(original: Any, wrapper: Any, model: Any, peft_config: Any, *args: Any, **kwargs: Any) -> None:
    if not _is_sharded(model):
        return original(wrapper, model, peft_config, *args, **kwargs)
    _check_config(args[0] if args else kwargs.get("adapter_name", "default"), peft_config, is_late=True)
    with _adapting(model):
        original(wrapper, model, peft_config, *args, **kwargs)
    if role := sharded_model(model):
        add_role(wrapper, Model(role.mesh, False), Saves())


def _inject(original: Any, tuner: Any, model: Any, adapter_name: str, *args: Any, **kwargs: Any) -> None:
    if not _is_sharded(model):
        return original(tuner, model, adapter_name, *args, **kwargs)
    _check_config(adapter_name, tuner.peft_config[adapter_name], is_late=True)
    _require_copyable(model, tuner.peft_config[adapter_name])
    with _adapting(model):
        original(tuner, model, adapter_name, *args, **kwargs)


def _require_copyable(model: nn.Module, config: Any) -> None:
    """A copy of one end of a stretch in which each rank draws its own dropout would not begin or end that stretch."""
    tokens = config.trainable_token_indices
    for name, module in model.named_modules():
        if isinstance(tokens, dict) and name.endswith(tuple(tokens)):
            adapters.require_vocabulary(name, compat.core_of(module))
        is_saved = any(f".{name}".endswith(f".{key}") for key in config.modules_to_save or ())
        if is_saved and (isinstance(module, RowParallelLinear) or role_of(module, BeginsOwnSeed)):
            raise ValueError(
                f"modules_to_save cannot copy {name}, which is one half of a sharded pair of layers: list the "
                "attention module or the MLP that holds it"
            )


@contextmanager
def _adapting(model: nn.Module) -> Iterator[None]:
    """Shards what peft adds inside, also if it raises halfway. A collective."""
    if _thread.adapting:  # peft may be putting each new parameter on the meta device until the outer call ends
        yield
        return
    mesh = _mesh_of(model)
    meet(mesh, "a new adapter")
    state.reshard(model)
    before = [*model.modules(), *model.parameters()]  # alive, so that no new object has one's id
    _thread.adapting = True
    try:
        yield
    finally:
        _thread.adapting = False
        require_same_model(model, mesh, "an adapter")
        _shard_new_parts(model, mesh, set(map(id, before)))


def _shard_new_parts(model: nn.Module, mesh: DeviceMesh | None, settled: set[int]) -> None:
    wrappers: list[Any] = [module for module in model.modules() if compat.is_wrapper(module) and _is_sharded(module)]
    for wrapper in wrappers:
        for copy in wrapper._modules.get("modules_to_save", {}).values():
            if id(copy) not in settled and type(copy) is type(wrapper.original_module):  # as sharded as the original
                state.leave_fsdp(copy, mesh)
                settled |= set(map(id, (*copy.modules(), *copy.parameters())))
    for wrapper in wrappers:
        if all(id(part) in settled for part in (*wrapper.modules(), *wrapper.parameters())):
            continue
        core, options = compat.core_of(wrapper), Options()
        if isinstance(core, ShardedLayer):
            options = Options(core.chunks, reduce_dtype=core.reduce_dtype, dense_shapes=core.dense_shapes)
        surgery = Surgery(wrapper, core.mesh if isinstance(core, ShardedLayer) else mesh, options, settled=settled)
        adapters.shard(surgery)
        surgery.lay_out()
        linear.replace_dropouts(surgery)
        replicated.replicate_the_rest(surgery)
        surgery.carry_out()
        settled |= set(map(id, (*wrapper.modules(), *wrapper.parameters())))
    ParallelModule.changes += 1


def _adapt_layer(
    original: Any,
    tuner: Any,
    config: Any,
    adapter: str,
    target: Any,
    name: str,
    parent: Any,
    current_key: str,
    **rest: Any,
) -> None:
    """peft sees a dense layer, so one seed gives the dense model's adapter. Few starts need the weight's values."""
    base = target.base_layer if compat.is_wrapper(target) and "base_layer" in target._modules else target
    if not (_thread.adapting and _is_sharded(base)):
        return original(tuner, config, adapter, target, name, parent, current_key, **rest)
    if key := rest.get("parameter_name"):
        core = compat.core_of(target)
        role, splits = role_of(core, replicated.Replicated), splits_of(core)
        experts = splits if role_of(core, ShardedExperts) else None
        _require_stack_or_whole(current_key, core, key, experts, not splits and not (role and role.summed_over))
        return original(tuner, config, adapter, target, name, parent, current_key, **rest)
    _refuse_tied_factors(config)
    _require_adaptable(current_key, base)
    changes_weight = str(config.init_lora_weights).lower().startswith(_FROM_THE_WEIGHT)
    with ExitStack() as stack:
        if changes_weight or config.use_dora:
            dense = stack.enter_context(gathered(base, keeps=lambda *_: not changes_weight))
        else:
            dense = stand_in(base, zeros)
        if target is not base:
            target.base_layer = dense
        try:
            original(tuner, config, adapter, dense if target is base else target, name, parent, current_key, **rest)
        finally:
            if (wrapper := getattr(parent, name)) is not base:
                wrapper.base_layer = base


def _combine(original: Any, tuner: Any, *args: Any, **kwargs: Any) -> None:
    if _is_sharded(tuner):
        raise NotImplementedError(
            "add_weighted_adapter does not work on a sharded model: combine the saved adapters in a model on one "
            "process, and load the result with load_adapter"
        )
    original(tuner, *args, **kwargs)


# Taking adapters off


def _unload(original: Callable[..., Any], tuner: Any, *args: Any, **kwargs: Any) -> Any:
    """peft tells whether a head is still tied by its address, which no DTensor has."""
    if not _is_sharded(tuner):
        return original(tuner, *args, **kwargs)
    state.reshard(tuner)
    was_tied = _is_tied(tuner.model)
    model = original(tuner, *args, **kwargs)
    if was_tied and model.config.tie_word_embeddings and not _is_tied(model):
        model.config.tie_word_embeddings = False
        warnings.warn("the head is no longer tied to the embedding, so tie_word_embeddings is now False", stacklevel=4)
    return model


def _is_tied(model: Any) -> bool:
    if not (compat.is_pretrained(model) and getattr(model.config, "tie_word_embeddings", False)):
        return False
    weights = [getattr(compat.core_of(end), "weight", None) for end in linear.ends_of(model)]
    return len(weights) == 2 and weights[0] is weights[1]
