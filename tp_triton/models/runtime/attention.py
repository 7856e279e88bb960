"""A model's own attention module, on this rank's heads."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tp_triton.models.plan import Attention
from tp_triton.models.runtime.layers import STRIPES, Projection
from tp_triton.models.runtime.mixins import View, find
from tp_triton.nn.fusion import Part, may_fuse
from tp_triton.nn.linear import project
from tp_triton.ops import pairs
from tp_triton.ops.dropout import draw_seed, seeded


class HeadShare(NamedTuple):
    group: str
    rank: int
    heads: int  # of all ranks
    first: int  # of those that this one holds
    held: int
    style: Attention
    known: bool  # transformers' own code, which does not write to its input and returns (output, weights)
    mask: int | None  # the place of `attention_mask` among the arguments


class ShardedAttention(nn.Module):
    """The keyword `tp_stand_ins` gives functions to call in place of some of the module's parts."""

    tp_share: HeadShare
    tp_attention_class: Any  # the dense module's
    tp_with_own_seed: Callable[..., Any]  # `with_own_seed`, kept from the compiler, whose graphs cannot reseed

    def forward(self, *args: Any, tp_stand_ins: dict[str, Any] | None = None, **kwargs: Any) -> Any:
        share, dense = self.tp_share, super().forward
        stripes: list[tuple[Projection, Tensor]] = []
        x = args[0] if args else kwargs.get("hidden_states")
        if tp_stand_ins is not None:
            dense = partial(self.tp_attention_class.forward, View(self, tp_stand_ins))
        elif (layers := self.tp_shared_layers(x)) and isinstance(x, Tensor):
            # One op for Q, K and V has one backward all-reduce. A projection of anything else finds no stripes on it.
            stripes += zip(layers, project(x, layers))
            x = x.view_as(x)
            setattr(x, STRIPES, stripes)
            args, kwargs = ((x, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": x})
        if share.known and share.mask is not None and share.mask < len(args):
            args = (*args[: share.mask], _own_mask(args[share.mask], share), *args[share.mask + 1 :])
        elif share.known and "attention_mask" in kwargs:
            kwargs = kwargs | {"attention_mask": _own_mask(kwargs["attention_mask"], share)}
        rate = find(self, share.style.dropout) if share.style.dropout and share.group and self.training else 0
        if rate.p if isinstance(rate, nn.Dropout) else rate:
            out = self.tp_with_own_seed(dense, next(self.parameters()).device, share.rank, args, kwargs)
        else:
            out = dense(*args, **kwargs)
        stripes.clear()  # `x` may be saved for backward, and must not keep them
        if share.known and out[1] is not None and _recording_attentions():
            return out[0], pairs.gather(out[1][:, : share.held], share.group, -3, share.heads)
        return out

    def tp_shared_layers(self, x: Any) -> list[Any]:
        """Q, K and V, if they can be computed ahead. With gradients on, autograd catches a later write to `x`."""
        names, known = self.tp_share.style.qkv, self.tp_share.known
        if len(names) == 1 or not isinstance(x, Tensor) or not (known or torch.is_grad_enabled()):
            return []
        outer = [find(self, name) for name in names]
        layers = [layer.base_layer if hasattr(layer, "base_layer") else layer for layer in outer]
        parts = [Part(name, layer, (Projection,)) for name, layer in zip(names, layers)]
        parts += [Part(name, layer) for name, layer, inner in zip(names, outer, layers) if layer is not inner]
        fused = may_fuse("Q, K and V", parts, layers[0])
        return layers if fused and all([layer.in_features == x.shape[-1] for layer in layers]) else []


def _own_mask(mask: Any, share: HeadShare) -> Any:
    """A mask may be `[batch, heads, queries, keys]`, and may be trained. A rank with no heads takes the first's."""
    if not isinstance(mask, Tensor) or mask.dim() != 4 or not share.group:
        return mask
    mask = pairs.sum_gradient(mask, share.group)
    if mask.shape[1] == 1:
        return mask
    if mask.shape[1] != share.heads:
        raise ValueError(f"an attention mask of shape {list(mask.shape)} does not fit {share.heads} heads")
    return mask.narrow(1, share.first, share.held) if share.held else mask[:, :1]


def _recording_attentions() -> bool:
    """Some families keep `output_attentions` from their attention modules, so only the collector knows."""
    from transformers.utils.output_capturing import _active_collector

    return "attentions" in (_active_collector.get() or ())


def with_own_seed(forward: Callable[..., Any], device: torch.device, rank: int, args: Any, kwargs: Any) -> Any:
    with seeded(device, draw_seed("cpu", rank)):
        return forward(*args, **kwargs)
