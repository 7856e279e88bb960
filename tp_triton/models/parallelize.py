"""`parallelize`: from a model and a plan to a style for each module, and a recipe for each Hugging Face model."""

import zlib
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from tp_triton.comm import agreement
from tp_triton.comm.groups import locate
from tp_triton.models import compat, late_patches
from tp_triton.models.plan import HOW_TO_PLAN, Options, Style, join, matches, parse
from tp_triton.models.proof import proved_recipe
from tp_triton.models.recognise import Recipe
from tp_triton.models.shard import shard
from tp_triton.nn.base import ParallelModule

Model = TypeVar("Model", bound=nn.Module)


def parallelize(
    model: Model,
    mesh: DeviceMesh | None,
    plan: Mapping[str, Any] | None = None,
    *,
    chunks: int | None = None,
    sequence_parallel: bool = False,
    reduce_dtype: torch.dtype | None = None,
    fused_loss: bool = False,
    dense_shapes: bool | None = None,
) -> Model:
    """Shards `model` in place over `mesh`, and returns it. Every rank calls this, and gets the first rank's values.

    All its parameters become DTensors, so make the optimizer afterwards. What cannot be sharded, or an option that the
    model does not support, raises ValueError, and the model is then as it was.

    Args:
        model: A Hugging Face model, or any module if there is a plan. A Hugging Face model's parts are sharded only
            once a small copy of it has matched the dense one. The result is stored, so later runs skip it.
        mesh: The one-dimensional mesh of the ranks that share the model, or None for one device.
        plan: Maps the names of modules to the way that each is sharded. `verify` checks one.
        chunks: How many chunks of tokens a layer computes, to overlap communication. By default a cost model chooses.
        sequence_parallel: Keep only this rank's slice of the tokens between layers. Inputs and outputs are unsliced.
        reduce_dtype: The dtype in which the ranks' partial results are summed. By default it is that of the GEMMs.
        fused_loss: In training mode, a causal language model that is given `labels` computes its loss a chunk of tokens
            at a time, and returns `logits=None`.
        dense_shapes: By default a parameter has the dense model's shape wherever it can. Packed weights, and
            those whose heads do not split evenly over the ranks, keep an extra axis. True refuses a model with such a
            weight. False gives all of attention's parameters a head axis, and stores GPT-2's weights as `[out, in]`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model must be an nn.Module, not {type(model).__name__}")
    options = Options(chunks, sequence_parallel, reduce_dtype, fused_loss, dense_shapes)
    require_same_model(model, mesh, (plan, options))  # first, so that what follows raises on every rank or on none
    return shard_by_plan(model, mesh, plan, options)


def shard_by_plan(
    model: Model, mesh: DeviceMesh | None, plan: Any, options: Options, checks_plan: bool = True
) -> Model:
    options.check()
    require_dense(model)
    styles, automatic = _styles(model, plan)
    recipes = {name: _recipe(model.get_submodule(name), mesh, options) for name in automatic}
    shard(model, mesh, styles, recipes, options, checks_plan, plan, late_patches.watch)
    return model


def require_same_model(model: nn.Module, mesh: DeviceMesh | None, asked: Any) -> None:
    if not locate(mesh)[0] or mesh is None:
        return
    tensors = (*model.named_parameters(), *model.named_buffers())
    outline = [(name, nn.parameter.is_lazy(t) or (t.shape, t.dtype, t.is_meta, t.requires_grad)) for name, t in tensors]
    sums = agreement.exchange(mesh.get_group(), zlib.crc32(repr((outline, asked)).encode()), "parallelize")
    if len(set(sums)) > 1:
        others = [rank for rank, value in enumerate(sums) if value != sums[0]]
        raise ValueError(
            f"ranks {others} of the mesh differ from the first in the plan, in the options, or in the model's tensors"
        )


def require_dense(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if isinstance(module, ParallelModule):
            raise ValueError(f"{name or 'the model'} is already a tensor-parallel {type(module).__name__}")
    for name, parameter in model.named_parameters():
        if isinstance(parameter, DTensor):
            raise ValueError(f"{name} is already a DTensor: call parallelize once, and before fully_shard")
        if type(parameter) is not nn.Parameter:
            raise ValueError(f"{name} is a {type(parameter).__name__}, and only plain parameters can be distributed")


def _styles(model: nn.Module, plan: Any) -> tuple[dict[str, Style], list[str]]:
    """Each module's style, and the Hugging Face models that are sharded without a plan.

    Names are those in `model`. A plan's names are those from before peft wrapped it.
    """
    root = compat.unwrapped(model)
    prefix = next(name for name, module in model.named_modules() if module is root)
    found: dict[str, Style] = {}
    known: list[str] = []
    for pattern, style in ({"": "auto"} if plan is None else parse(plan)).items():
        if not (names := matches(root, pattern)):
            children = [name for name, _ in root.named_children()]
            raise ValueError(f"the plan's {pattern!r} matches no module of {type(root).__name__}, which has {children}")
        for path in (join(prefix, name) for name in names):
            if style == "auto":
                known.append(path)
            elif found.setdefault(path, style) != style:
                raise ValueError(f"the plan gives {path} two styles: {found[path]} and {style}")
    return found, known


def _recipe(model: nn.Module, mesh: DeviceMesh | None, options: Options) -> Recipe:
    if not compat.is_pretrained(model):
        raise ValueError(f"{type(model).__name__} is not a Hugging Face model. {HOW_TO_PLAN}")
    return proved_recipe(model, mesh, options)
