"""What TRL's trainers need beyond seeing a group as one process: in these places they read or copy weights."""

import sys
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from tp_triton.integrations import generation_size, processes, state
from tp_triton.integrations.patches import around
from tp_triton.models import compat
from tp_triton.models.from_pretrained import from_pretrained
from tp_triton.models.io.stand_in import dense_class
from tp_triton.models.model import Pretrained
from tp_triton.models.roles import role_of
from tp_triton.nn.state import shard_like, splits_by_id, splits_of, to_dense
from tp_triton.sharding import Split, local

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
    for name in modules:
        _hash_shards_in(name)
    return True


def watch_references(library: Any) -> None:
    around(library, "create_model_from_path", _load_reference)


def _load_reference(original: Any, model_id: str, architecture: Any = None, **keywords: Any) -> Any:
    """A trainer loads its default reference from where its model came from. It is sharded as that model is."""
    trainer = processes.caller()
    model = compat.unwrapped(trainer.model) if getattr(trainer, "tp_mesh", None) and hasattr(trainer, "args") else None
    if model is None or (role := role_of(model, Pretrained)) is None or model_id != model.config.name_or_path:
        return original(model_id, architecture, **keywords)

    def load(source: str, device_map: Any = None, **keywords: Any) -> Any:
        return from_pretrained(source, role.mesh, model_class=kind, plan=role.plan, **options, **keywords)

    kind, options = architecture or dense_class(model), role.options._replace(fused_loss=False)._asdict()
    return original(model_id, SimpleNamespace(from_pretrained=load), **keywords)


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
        owner, split = reference.get_submodule(path), splits.get(id(source))
        is_alike = _layout(source, split) == _layout(target, splits_of(owner).get(key))
        value = source if is_alike else shard_like(to_dense(source, split), owner, key)
        target.mul_(1.0 - alpha).add_(value, alpha=alpha)


def _layout(parameter: nn.Parameter, split: Split | None) -> Any:
    return getattr(parameter, "device_mesh", None), getattr(parameter, "placements", None), split
