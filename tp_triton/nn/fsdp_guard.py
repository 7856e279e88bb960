"""Refuses `fully_shard` over ranks that tensor parallelism already splits a layer over. FSDP2's own error for that is
about a mesh's missing names.
"""

from itertools import islice
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from tp_triton.nn.callers import callers

_DEPTH = 4  # how far below `fully_shard` it lists a module's tensors


class GuardsItsMesh(nn.Module):
    mesh: DeviceMesh | None

    def named_buffers(self, *args: Any, **kwargs: Any) -> Any:
        """`fully_shard` calls this on each layer before it changes any, and little else calls it at all."""
        if self.mesh is not None and not torch.compiler.is_compiling():
            for frame in islice(callers(), _DEPTH):
                if frame.f_code.co_name == "fully_shard" and not frame.f_locals.get("dp_mesh_dims"):
                    _require_other_ranks(frame.f_locals.get("mesh"), self.mesh)
        return super().named_buffers(*args, **kwargs)


def _require_other_ranks(theirs: Any, ours: DeviceMesh) -> None:
    if not isinstance(theirs, DeviceMesh):
        return
    shared = sorted(set(theirs.mesh.flatten().tolist()) & set(ours.mesh.tolist()))
    if len(shared) > 1:
        raise ValueError(
            f"fully_shard cannot split a layer over ranks {shared}, since tensor parallelism already does. Give each "
            "its own axis: mesh = init_device_mesh(device, (dp, tp), mesh_dim_names=('dp', 'tp')). Then shard the "
            "model over mesh['tp'], and call fully_shard(module, mesh=mesh['dp'])."
        )
