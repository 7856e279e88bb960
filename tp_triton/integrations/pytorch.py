"""Refuses PyTorch's wrappers for data parallelism where they cannot work. Their own errors would not say why."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from tp_triton.integrations.layout import USE_FSDP
from tp_triton.integrations.patches import sharded_model, wrap
from tp_triton.nn.base import ShardedLayer
from tp_triton.nn.guards.patching import put_around


def guard_ddp(library: Any) -> None:
    def build(original: Callable[..., None], ddp: Any, module: Any, *args: Any, **kwargs: Any) -> None:
        if (model := sharded_model(module)) and model.mesh:
            raise ValueError(f"DistributedDataParallel cannot hold a sharded model. {USE_FSDP}")
        original(ddp, module, *args, **kwargs)

    wrap(library.DistributedDataParallel, "__init__", build)


def guard_fully_shard(library: Any) -> None:
    def fully_shard(original: Callable[..., Any], module: Any, *args: Any, **options: Any) -> Any:
        given = [module] if isinstance(module, nn.Module) else module
        meshes = {layer.mesh for each in given for layer in each.modules() if isinstance(layer, ShardedLayer)}
        for ours in () if options.get("dp_mesh_dims") else filter(None, meshes):
            _require_other_ranks(options.get("mesh"), ours)
        return original(module, *args, **options)

    put_around(inspect.unwrap(library.fully_shard), fully_shard)


def _require_other_ranks(theirs: DeviceMesh | None, ours: DeviceMesh) -> None:
    """Without a mesh, `fully_shard` takes all ranks."""
    shared = [rank for rank in ours.mesh.tolist() if theirs is None or rank in theirs.mesh]
    if len(shared) > 1:
        raise ValueError(
            f"fully_shard cannot split a layer over ranks {shared}, since tensor parallelism already does. Give each "
            "its own axis: mesh = init_device_mesh(device, (dp, tp), mesh_dim_names=('dp', 'tp')). Then shard the "
            "model over mesh['tp'], and call fully_shard(module, mesh=mesh['dp'])."
        )
