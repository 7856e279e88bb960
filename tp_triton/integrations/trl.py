"""What TRL's trainers need beyond seeing a group as one process: in these places they read or copy weights."""

import copy
import sys
from contextlib import ExitStack
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from tp_triton.integrations import generation_size, processes, state
from tp_triton.integrations.patches import wrap
from tp_triton.integrations.peft import ShardedLora
from tp_triton.models.model import Model
from tp_triton.models.roles import role_of
from tp_triton.nn.state import shard_like, split_of, splits_by_id, to_dense
from tp_triton.sharding import local

_REFUSED = {
    "use_vllm": "vLLM would be sent one rank's shards as the weights. Leave it off, and the model generates itself.",
    "cast_lm_head_to_fp32": "it replaces the sharded head's forward. Leave it off, or load the model in float32.",
}


def adopt(trainer: Any, mesh: DeviceMesh) -> bool:
    """Returns whether the trainer is TRL's. It does nothing to another."""
    modules = {kind.__module__ for kind in type(trainer).__mro__ if kind.__module__.startswith("trl.")}
    if not modules:
        return False
    for option, reason in _REFUSED.items():
        if getattr(trainer.args, option, False):
            raise ValueError(f"{option}=True does not work with a sharded model: {reason}")
    if mesh.size() > 1 and getattr(trainer.args, "steps_per_generation", None):
        generation_size.count_groups(trainer.args, mesh.size())
    _gather_reference(trainer.model, mesh)
    for name in modules:
        _hash_shards_in(name)
    return True


def watch_adapters(library: Any) -> None:
    wrap(library.PeftModel, "add_adapter", _add_adapter)


def _add_adapter(original: Any, model: Any, adapter_name: str, peft_config: Any, *args: Any, **options: Any) -> None:
    """TRL's frozen copy of the trained adapter. A sharded layer takes no new adapter, but can copy one that it has."""
    is_reference = adapter_name == "ref" and role_of(model, Model) and processes.caller() is not None
    if not (is_reference and _is_copy(peft_config, model.peft_config.get("default"))):
        return original(model, adapter_name, peft_config, *args, **options)
    state.reshard(model)
    before = dict(model.named_parameters()).keys()
    with ExitStack() as stack:
        for layer in model.modules():
            if role_of(layer, ShardedLora):
                vars(layer)["update_layer"] = partial(_copy_adapter, layer)
                stack.callback(delattr, layer, "update_layer")
        original(model, adapter_name, peft_config, *args, **options)
    model.tp_reference = [key for key, _ in model.named_parameters() if key not in before]


def _is_copy(config: Any, trained: Any) -> bool:
    """TRL may change how the weights start, since it then overwrites them."""
    start = {"init_lora_weights": True}
    return trained is not None and vars(config) | start == vars(trained) | start


def _copy_adapter(layer: nn.Module, name: str, *_: Any, **__: Any) -> None:
    for by_adapter in (*vars(layer).values(), *layer.children()):
        if isinstance(by_adapter, dict | nn.ModuleDict) and "default" in by_adapter:
            by_adapter[name] = copy.deepcopy(by_adapter["default"])


def _gather_reference(model: nn.Module, mesh: DeviceMesh) -> None:
    """FSDP2 does not know of that copy, and would not gather it for a forward pass. So each group holds all of it."""
    for name in vars(model).pop("tp_reference", ()):
        path, _, key = name.rpartition(".")
        owner, shard = model.get_submodule(path), model.get_parameter(name)
        if isinstance(shard, DTensor) and shard.device_mesh != mesh:
            whole = split_of(owner, key).distribute(to_dense(shard, None), mesh)
            setattr(owner, key, nn.Parameter(whole, requires_grad=False))


@cache
def _hash_shards_in(name: str) -> None:
    """DPO and KTO name their cache of reference values by a hash of the weights, which they read with NumPy."""
    module: Any = sys.modules[name]
    if hasattr(module, "hash_module"):
        module.hash_module = partial(_hash, module.hash_module)


def _hash(original: Any, model: nn.Module) -> str:
    weights = model.state_dict()
    if not any(isinstance(value, DTensor) for value in weights.values()):
        return original(model)
    hashes: list[Any] = [None] * dist.get_world_size()
    shards = SimpleNamespace(state_dict=lambda: {name: local(value) for name, value in weights.items()})
    dist.all_gather_object(hashes, original(shards))
    return "".join(hashes)


class ShardedTrl:
    tp_optional = ("_precompute_ref_logps",)  # only DPO and KTO have it

    def _precompute_ref_logps(self: Any, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        """The main process writes the values for all to read, but a dataset in memory has a folder for each rank."""
        from datasets import is_caching_enabled

        self.accelerator.tp_all_write = not (is_caching_enabled() and getattr(dataset, "cache_files", None))
        try:
            return super()._precompute_ref_logps(dataset, *args, **kwargs)  # type: ignore[misc]
        finally:
            self.accelerator.tp_all_write = False

    def add_callback(self, callback: Any) -> None:
        if not isinstance(callback, type) and hasattr(callback, "sync_target_model"):
            callback.sync_target_model = _move_towards
        super().add_callback(callback)  # type: ignore[misc]


@torch.no_grad()
def _move_towards(model: nn.Module, reference: nn.Module, alpha: float) -> None:
    """`sync_ref_model`, for a reference that may be dense or sharded in another way. A collective."""
    state.reshard(model)
    state.reshard(reference)
    splits = splits_by_id(model)
    for name, target in reference.named_parameters():
        source, (path, _, key) = model.get_parameter(name), name.rpartition(".")
        value = shard_like(to_dense(source, splits.get(id(source))), reference.get_submodule(path), key)
        target.mul_(1.0 - alpha).add_(value, alpha=alpha)
