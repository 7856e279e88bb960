"""LoRA on a bare parameter, as experts and routers have. As in peft, each call adds the factors' product to the weight.

Both factors are whole on every rank. A rank multiplies only the part of them that its shard of the weight needs.
"""

from typing import Any

import torch
from torch import Tensor

from tp_triton.models import compat
from tp_triton.ops import pairs
from tp_triton.ops.inputs import choose_together
from tp_triton.sharding import Split, local


def adapted(wrapper: Any, shard: Tensor, split: Split | None, group: str, ranks: int, rank: int) -> Tensor:
    """`shard` is this rank's part of the parameter that peft's `wrapper` adapts. With no `split`, it is all of it."""
    keys = compat.applied_adapters(wrapper)
    choose_together(
        "adapters on a parameter", group, "a parameter's adapters", None if len(keys) > 0 else "they are off"
    )
    for key in keys:
        a, b = (local(factor[key]._parameters["weight"]) for factor in (wrapper.lora_A, wrapper.lora_B))
        scale = float(wrapper.scaling[key])
        if shard.dim() == 2:
            shard = shard + (b @ a * scale).to(shard.dtype)
            continue
        if split is not None:
            a, b = pairs.sum_gradient(a, group), pairs.sum_gradient(b, group)
        sides = compat.stacked_factors(wrapper, a, b)
        if split is not None:
            axis = split.with_axes.axis or split.with_axes.dim
            sides = [
                _slice(side, split.with_axes, ranks, rank) if axis == n else side for n, side in enumerate(sides, 1)
            ]
        left, right = (side.to(shard.dtype) for side in sides)
        with torch.autocast("cuda" if shard.is_cuda else "cpu", enabled=False):
            stack = shard.reshape(left.shape[0], left.shape[1], right.shape[2])
            shard = torch.baddbmm(stack, left, right, alpha=scale).view(shard.shape)
    return shard


def _slice(side: Tensor, split: Split, ranks: int, rank: int) -> Tensor:
    if split.dense_shape is None:
        return split.slice(side, ranks, rank)
    axis = split.axis
    return split.slice(side.unflatten(axis, split.shape[axis : axis + 2]), ranks, rank).flatten(axis, axis + 1)
