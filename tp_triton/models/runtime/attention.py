"""A model's own attention module, on this rank's heads."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tp_triton.models.plan import Attention
from tp_triton.models.runtime.layers import SHARDS, Projection
from tp_triton.models.runtime.mixins import View, find
from tp_triton.models.runtime.seeds import drops
from tp_triton.nn.fusion import Part, may_fuse
from tp_triton.nn.linear import project
from tp_triton.ops import pairs


class HeadShare(NamedTuple):
    group: str
    heads: int  # of all ranks
    first: int  # of those that this one holds
    held: int
    together: int  # how many go to a rank together
    cached: int  # the heads of this rank's cached keys, or 0 if the cache has another layout
    style: Attention
    known: bool  # written for transformers: it does not write to its input, and returns its weights last
    arguments: tuple[str, ...]  # the names of its forward's
    width: int  # if its forward takes the width of all heads from its input's shape: this rank's. Otherwise 0.


class ShardedAttention(nn.Module):
    """The keyword `tp_stand_ins` gives functions to call in place of some of the module's parts."""

    tp_share: HeadShare
    tp_attention_class: Any  # the dense module's
    tp_out: list[Any]  # the output projection, which may be a sibling's child
    tp_with_own_seed: Callable[..., Any]

    def forward(self, *args: Any, tp_stand_ins: dict[str, Any] | None = None, **kwargs: Any) -> Any:
        share, dense = self.tp_share, super().forward
        given = {**dict(zip(share.arguments, args)), **kwargs}
        first = share.arguments[0] if share.arguments else "hidden_states"
        x = args[0] if args else given.get(first)
        changed: dict[str, Any] = {}
        shards: list[tuple[Projection, Tensor]] = []
        if tp_stand_ins is None and isinstance(x, Tensor):
            # One op for Q, K and V has one backward all-reduce. A projection of anything else finds no shards on it.
            if layers := self.tp_shared_layers(x, given):
                shards += zip(layers, project(x, layers))
                names, x = [first, *[name for name, value in given.items() if value is x]], x.view_as(x)
                changed.update({name: x for name in names})
                setattr(x, SHARDS, shards)
            if share.width:
                tp_stand_ins = {name: partial(ready, find(self, name)(x)) for name in share.style.qkv}
                changed[first] = x.new_empty(()).expand(*x.shape[:-1], share.width)
        if tp_stand_ins is not None:
            dense = partial(self.tp_attention_class.forward, View(self, tp_stand_ins))
        for name in (*(("attention_mask", "mask") if share.known else ()), *share.style.biases):
            if isinstance(given.get(name), Tensor) and share.group:
                changed[name] = own_heads(given[name], share, name in share.style.biases)
        places = share.arguments or (first,)
        args = (*[changed.pop(name, value) for name, value in zip(places, args)], *args[len(places) :])
        if share.group and any([drops(self, name) for name in share.style.dropout]):
            out = self.tp_with_own_seed(dense, self.tp_out[0], args, kwargs | changed)
        else:
            out = dense(*args, **kwargs | changed)
        shards.clear()  # `x` may be saved for backward, and must not keep them
        if share.known and isinstance(out, tuple | list) and (given.get("output_attentions") or _recording()):
            maps = [place for place, y in enumerate(out) if place and isinstance(y, Tensor) and y.dim() == 4]
            if "position_bias" in share.arguments:  # T5 returns its bias ahead of the weights, which may be None
                maps = [place for place in maps if place == len(out) - 1]
            return type(out)([all_heads(y, share) if [place] == maps[-1:] else y for place, y in enumerate(out)])
        return out

    def tp_shared_layers(self, x: Tensor, given: dict[str, Any]) -> list[Any]:
        """Q, K and V, if they can be computed ahead. With gradients on, autograd catches a later write to `x`."""
        style, known = self.tp_share.style, self.tp_share.known
        if len(style.qkv) == 1 or style.latent or not (known or torch.is_grad_enabled()):
            return []
        outer = [find(self, name) for name in style.qkv]
        layers = [layer.base_layer if hasattr(layer, "base_layer") else layer for layer in outer]
        parts = [Part(name, layer, (Projection,)) for name, layer in zip(style.qkv, layers)]
        parts += [Part(name, layer) for name, layer, inner in zip(style.qkv, outer, layers) if layer is not inner]
        if not may_fuse("Q, K and V", parts, layers[0]) or any([layer.in_features != x.shape[-1] for layer in layers]):
            return []
        sequences = [y for y in given.values() if isinstance(y, Tensor) and y is not x and y.dim() == x.dim()]
        crosses = any([y.is_floating_point() and y.shape[-1] == x.shape[-1] for y in sequences])
        return [] if crosses else layers


def ready(result: Tensor, _: Tensor) -> Tensor:
    """Stands in for a layer whose result has been computed."""
    return result


def own_heads(mask: Tensor, share: HeadShare, flat: bool = False) -> Tensor:
    """A mask may be `[batch, heads, queries, keys]`, and may be trained. A rank with no heads takes the first's.

    A `flat` one may have the first two as one axis.
    """
    if flat and mask.dim() == 3:
        return own_heads(mask.unflatten(0, (-1, share.heads)), share).flatten(0, 1)
    if mask.dim() != 4:
        return mask
    mask = pairs.sum_gradient(mask, share.group)
    if mask.shape[1] == 1:
        return mask
    if mask.shape[1] != share.heads:
        raise ValueError(f"an attention mask of shape {list(mask.shape)} does not fit {share.heads} heads")
    return mask.narrow(1, share.first, share.held) if share.held else mask[:, : share.together]


def all_heads(weights: Tensor, share: HeadShare) -> Tensor:
    own = weights[:, : share.held].unflatten(1, (share.held // share.together, share.together))
    return pairs.gather(own, share.group, 1 - own.dim(), share.heads // share.together).flatten(1, 2)


def _recording() -> bool:
    """Some families keep `output_attentions` from their attention modules, so only the collector knows."""
    from transformers.utils.output_capturing import _active_collector

    return any([key.endswith("attentions") for key in _active_collector.get() or ()])


class SharedKey(nn.Module):
    """Latent attention's first KV layer. Each rank uses the end of its output, the rotary key, for its own heads."""

    tp_latent: int  # the features before that, whose gradient the second KV layer sums
    tp_key_group: str

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        y = super().forward(*args, **kwargs)
        if not y.requires_grad:
            return y
        return torch.cat(
            [y[..., : self.tp_latent], pairs.sum_gradient(y[..., self.tp_latent :], self.tp_key_group)], -1
        )


class LocalConfig:
    """A model's config as its attention module reads it, with this rank's head counts."""

    def __init__(self, config: Any, counts: dict[str, int]) -> None:
        vars(self).update(counts, tp_config=config)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "tp_config":  # copying must make another of this class
            raise AttributeError(name)
        return getattr(self.tp_config, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.tp_config, name, value)
