"""From a checkpoint to a sharded model in one call."""

import os
from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch.distributed.device_mesh import DeviceMesh

from tp_triton.comm import world
from tp_triton.comm.agreement import failing_together
from tp_triton.comm.groups import locate
from tp_triton.models.io.dense import read_model
from tp_triton.models.io.fill import fill, take_values
from tp_triton.models.parallelize import parallelize


def from_pretrained(
    source: str | os.PathLike[str],
    mesh: DeviceMesh | Literal["auto"] | None = "auto",
    *,
    model_class: type | None = None,
    adapter: str | os.PathLike[str] | None = None,
    plan: Mapping[str, Any] | None = None,
    chunks: int | None = None,
    sequence_parallel: bool = False,
    reduce_dtype: torch.dtype | None = None,
    fused_loss: bool = False,
    dense_shapes: bool | None = None,
    **keywords: Any,
) -> Any:
    """The model that transformers' `from_pretrained` makes of `source`, sharded. Every rank calls this.

    A rank reads only its slices of the weights. What the checkpoint lacks is initialised as on the first rank. The
    model comes back in evaluation mode. If one rank cannot read the files, all of them raise.

    Args:
        source: A hub name or a folder, with a config and safetensors files, or with a LoRA adapter, or with both.
        mesh: The one-dimensional mesh of the ranks that share the model, or None for the CPU of one process. "auto" is
            all of torchrun's ranks, each on its own GPU, and starts the process group if need be. Without torchrun it
            is one device.
        model_class: A model class or an auto class. By default it is the auto class for the first of the config's
            `architectures`, or for the task of an adapter that has a head of its own.
        adapter: A hub name or a folder with a trained LoRA adapter. The result is then a peft model, in which the
            adapter can be trained further and the rest is frozen.
        plan, chunks, sequence_parallel, reduce_dtype, fused_loss, dense_shapes: As for `parallelize`.
        keywords: transformers' own, such as `dtype`, `revision`, `attn_implementation` or a field of the config. With
            `output_loading_info=True` the result is the model and transformers' report. Those that place or quantize
            weights are refused.
    """
    device = None
    if isinstance(mesh, str) and mesh == "auto":
        mesh, device = world.mesh(), world.device_type()
    locate(mesh)  # refuses what is not a mesh
    with failing_together(mesh, f"load {source}"):
        model, report = read_model(source, model_class, adapter, **keywords)
        values = take_values(model)
    parallelize(
        model, mesh, plan, chunks=chunks, sequence_parallel=sequence_parallel, reduce_dtype=reduce_dtype,
        fused_loss=fused_loss, dense_shapes=dense_shapes,
    )  # fmt: skip
    fill(model, values, mesh, source, bar=mesh is None or mesh.get_rank() == 0, device=device)
    return model if report is None else (model, report)
