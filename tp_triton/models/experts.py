"""A mixture of experts, each split by width as an MLP is. transformers' own code computes on this rank's shards.

The router stays whole and reads the layer's input itself, so its gradients, and those of an auxiliary loss, are
complete on every rank. What the experts add to the gradients of the input and of the routing weights is summed.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tp_triton.models import hints
from tp_triton.models.mlp import FusedMLP
from tp_triton.models.plan import Mixture, join, part_of
from tp_triton.models.roles import Role, forward_with, overrides, role_of
from tp_triton.models.surgery import Surgery
from tp_triton.nn.fusion import Decision, Part, fuses_unless, obstacle, patch_of
from tp_triton.ops import pairs
from tp_triton.sharding import Split, local

_ALIGNMENT = 8  # elements: PyTorch's grouped GEMM needs rows of a multiple of 16 bytes


def layout_of(module: Any) -> dict[str, Split] | None:
    """Each parameter's split. None unless they are such experts."""
    shapes = {name: tuple(parameter.shape) for name, parameter in module.named_parameters()}
    first = "gate_up_proj" if "gate_up_proj" in shapes else "up_proj"
    known = {first, "down_proj", f"{first}_bias", "down_proj_bias"}
    if set(shapes) - known or any(len(shapes.get(name, ())) != 3 for name in (first, "down_proj")):
        return None
    if getattr(module, "has_post_expert_norm", False):  # which needs the sum
        return None
    parts, (_, rows, columns) = 1 + (first == "gate_up_proj"), shapes["down_proj"]
    transposed = getattr(module, "is_transposed", shapes[first][1:] != (parts * columns, rows))
    width = rows if transposed else columns
    if shapes[first][1:] != ((columns, parts * width) if transposed else (parts * width, rows)):
        return None
    splits = {name: Split(shape) for name, shape in shapes.items()}
    splits["down_proj"] = Split(shapes["down_proj"], 1 if transposed else 2)
    packed = {name: axis for name, axis in ((first, 1 + transposed), (f"{first}_bias", 1)) if name in shapes}
    apart = getattr(module, "is_concatenated", True)  # all of gate and then all of up, and not feature by feature
    for name, axis in packed.items():
        shape, two = shapes[name], (2, width) if apart else (width, 2)
        unpacked = Split((*shape[:axis], *two, *shape[axis + 1 :]), axis + apart, shape, axis=axis)
        splits[name] = unpacked if parts == 2 else Split(shape, axis)
    return splits


def mixture_of(module: nn.Module) -> Mixture | None:
    experts = part_of(module, "experts")
    shared = next((name for name in hints.SHARED_EXPERTS if isinstance(part_of(module, name), nn.Module)), None)
    if not (shared and isinstance(experts, nn.Module) and layout_of(experts)):
        return None
    gated = isinstance(part_of(module, hints.SHARED_EXPERT_GATE), nn.Module)
    return Mixture("experts", shared, hints.SHARED_EXPERT_GATE if gated else None)


def shard(surgery: Surgery, name: str) -> None:
    module = surgery.get(name)
    if (layout := layout_of(module)) is None:
        held = {key: list(parameter.shape) for key, parameter in module.named_parameters()}
        raise ValueError(f"{name} holds {held}, not experts in 3-D parameters gate_up_proj (or up_proj) and down_proj")
    role = ShardedExperts(surgery.group, surgery.ranks, surgery.rank, surgery.options.reduce_dtype)
    surgery.split_in_place(name, layout, role)


def sum_once(surgery: Surgery, name: str, style: Mixture) -> None:
    """After the shared expert's own style. One with a bias on its output keeps its own sum."""
    shared = join(name, style.shared)
    rows = [layer for path, layer in surgery.layers.items() if path.startswith(f"{shared}.")]
    if shared in surgery.fused and all(getattr(layer, "bias", None) is None for layer in rows):
        surgery.add(name, SumsOnce(style, surgery.group))


@dataclass(eq=False)
class ShardedExperts(Role):
    """The keyword `tp_shared` gives a function that computes this rank's term of a shared expert, and its weights."""

    group: str
    ranks: int
    rank: int
    reduce_dtype: torch.dtype | None

    @overrides("forward")
    def forward(self, module: Any, dense: Any, /, *args: Any, tp_shared: Any = None, **kwargs: Any) -> Tensor:
        held = {name: local(getattr(module, name)) for name in module.splits}
        # A rank uses its own slice of a whole bias, whose gradient is summed in the same message as the input's.
        sliced = [name for name, split in module.splits.items() if split.is_used_in_slices]
        given: list[Any] = [*args, *kwargs.values(), None if tp_shared is None else tp_shared[1]]
        count = len(given)
        given += [held[name] for name in sliced]
        places = [place for place, value in enumerate(given) if isinstance(value, Tensor)]
        dtype = self.reduce_dtype or given[0].dtype
        for place, tensor in zip(places, pairs.sum_together([given[place] for place in places], self.group, dtype)):
            given[place] = tensor
        for name, bias in zip(sliced, given[count:]):
            held[name] = module.splits[name].used_slice(bias, self.ranks, self.rank)
        del given[count:]
        shards = {name: self._as_dense(shard, module.splits[name].with_axes) for name, shard in held.items()}
        y = forward_with(module, shards)(*given[: len(args)], **dict(zip(kwargs, given[len(args) :])))
        if tp_shared is not None:
            shared = tp_shared[0](given[0])
            y = y + (shared if given[-1] is None else shared * given[-1])
        return pairs.sum_partials(y.to(dtype), self.group).to(y.dtype)

    def _as_dense(self, shard: Tensor, split: Split) -> Tensor:
        """In the dense module's layout, as if its experts were narrower."""
        if split.dim is None:  # the output's bias counts once, and has the whole gradient on every rank
            return shard - shard.detach() if self.rank else shard
        if shard.dim() < len(split.shape):  # in the dense shape, with gate and up along one axis
            if not self.group:
                return shard
            shard = shard.unflatten(split.axis, (shard.shape[split.axis] // 2, 2))
        width = shard.shape[split.dim]
        if self.group and (extra := -width % _ALIGNMENT if width else _ALIGNMENT):  # zeros add nothing to the sum
            shard = F.pad(shard, (0, 0) * (shard.dim() - 1 - split.dim) + (0, extra))
        return shard if split.dense_shape is None else shard.flatten(split.axis, split.axis + 1)


@dataclass(eq=False)
class SumsOnce(Role):
    """On the module around the experts. Its shared expert is computed with them, and joins their two all-reduces."""

    style: Mixture
    group: str
    decision: Decision = field(default_factory=Decision)

    @overrides("forward")
    def forward(self, module: nn.Module, dense: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        style = self.style
        experts, shared = getattr(module, style.experts), getattr(module, style.shared)
        mlp = role_of(shared, FusedMLP)
        fused = fuses_unless("shared expert", self.decision.about(module, self._obstacle), module, self.group)
        if not (fused and mlp is not None and (layers := mlp.layers(shared))):
            return dense(*args, **kwargs)

        def both(x: Tensor, *routing: Any, **named: Any) -> Tensor:
            scale = torch.sigmoid(getattr(module, style.gate)(x)) if style.gate else None
            return experts(x, *routing, tp_shared=(partial(mlp.own_term, layers), scale), **named)

        stand_ins = {style.experts: both, style.shared: _zero, style.gate or style.shared: _zero}
        return forward_with(module, stand_ins)(*args, **kwargs)

    def _obstacle(self, module: nn.Module) -> str | None:
        style = self.style
        for name, kind in ((style.experts, ShardedExperts), (style.shared, FusedMLP)):
            if role_of(getattr(module, name), kind) is None:
                return f"{name} has been replaced or wrapped"
        parts = [Part(name, getattr(module, name)) for name in (style.experts, style.shared, style.gate) if name]
        return patch_of(module) or obstacle(parts, None)


def _zero(x: Tensor) -> Tensor:
    return x.new_zeros(())
