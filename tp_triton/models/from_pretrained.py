"""From a checkpoint to a sharded model in one call."""

import os
from collections.abc import Mapping
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from tp_triton.comm.groups import locate
from tp_triton.models.io.adapter import read_adapter
from tp_triton.models.io.config import on_meta, read_config
from tp_triton.models.io.files import locate_checkpoint, read_index
from tp_triton.models.io.load import Loading
from tp_triton.models.io.together import failing_together
from tp_triton.models.parallelize import parallelize

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def from_pretrained(
    source: str | os.PathLike[str],
    mesh: DeviceMesh | None,
    *,
    model_class: type | None = None,
    dtype: torch.dtype | str | None = None,
    adapter: str | os.PathLike[str] | None = None,
    plan: Mapping[str, Any] | None = None,
    chunks: int | None = None,
    sequence_parallel: bool = False,
    reduce_dtype: torch.dtype | None = None,
    fused_loss: bool = False,
    dense_shapes: bool = False,
) -> Any:
    """Builds a Hugging Face model on the meta device, shards it, and loads this rank's slices. Every rank calls this.

    The model comes back in evaluation mode. If one rank cannot read the files, all of them raise.

    Args:
        source: A hub name or a folder, with a config and safetensors files.
        mesh: The one-dimensional mesh of the ranks that share the model, or None for the CPU of one process.
        model_class: A model class or an auto class. By default it is the first of the config's `architectures`.
        dtype: Of the weights. By default it is the config's, or else that of the checkpoint's first weight.
        adapter: A hub name or a folder with a trained LoRA adapter. The result is then a peft model, in which the
            adapter can be trained further and the rest is frozen.
        plan, chunks, sequence_parallel, reduce_dtype, fused_loss, dense_shapes: As for `parallelize`.
    """
    locate(mesh)  # refuses what is not a mesh
    with failing_together(mesh, f"load {source}"):
        config = read_config(source)
        if getattr(config, "quantization_config", None):
            raise ValueError(f"{source} is quantized, and only unquantized weights can be loaded")
        asked = None if dtype in (None, "auto") else _dtype(dtype)
        trained = None if adapter is None else read_adapter(adapter)
        location = locate_checkpoint(source)
        stored = read_index(location)
        dtypes = (entry.dtype for entry in stored.values() if entry.dtype is not None)
        model = on_meta(config, asked or config.dtype or next(dtypes, torch.float32), model_class)
        for parameter in model.parameters():  # as transformers' loading does, even to those that a model froze
            parameter.requires_grad_(parameter.is_floating_point())
        model = model if trained is None else trained.wrap(model)
    parallelize(
        model, mesh, plan, chunks=chunks, sequence_parallel=sequence_parallel, reduce_dtype=reduce_dtype,
        fused_loss=fused_loss, dense_shapes=dense_shapes,
    )  # fmt: skip
    with failing_together(mesh, f"load {source}"):
        loading = Loading(model, source, location, stored, trained)
    loading.carry_out(progress=mesh is None or mesh.get_rank() == 0)
    return model.eval()


def _dtype(given: Any) -> torch.dtype:
    found = getattr(torch, given, None) if isinstance(given, str) else given
    if found not in _DTYPES:
        raise ValueError(f"dtype must be one of {_DTYPES}, or None for the checkpoint's, not {given!r}")
    return found
