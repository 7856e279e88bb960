"""What `parallelize` adds to the modules that it keeps. They keep their names, attributes, hooks and class name."""

from collections.abc import Callable
from functools import cache, update_wrapper
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tp_triton.models.plan import MLP
from tp_triton.models.runtime.layers import STRIPES, Projection
from tp_triton.nn.fusion import Part, may_fuse
from tp_triton.nn.linear import project
from tp_triton.nn.mlp import fused_mlp, mlp_parts
from tp_triton.ops import pairs
from tp_triton.ops.dropout import draw_seed, seeded


def mix_in(module: nn.Module, mixin: type, **attributes: Any) -> None:
    if not isinstance(module, mixin):
        base: Any = type(module)
        module.__class__ = _mixed(mixin, base)
    vars(module).update(attributes)


@cache
def _mixed(mixin: type, base: Any) -> type:
    """transformers finds a model's code by its class's name and module, and its arguments by inspecting `forward`."""
    members: dict[str, Any] = {"__module__": base.__module__, "__qualname__": base.__qualname__}
    if (function := vars(mixin).get("forward")) is not None:

        def forward(*args: Any, **kwargs: Any) -> Any:
            return function(*args, **kwargs)

        members["forward"] = update_wrapper(forward, base.forward, updated=())
    return type(base.__name__, (mixin, base), members)


def find(module: Any, path: str) -> Any:
    for name in path.split("."):
        module = getattr(module, name)
    return module


class FusedForward(nn.Module):
    """Runs the module's MLP as one op. If a part has been hooked, wrapped or replaced, its own forward runs."""

    tp_mlp: MLP | None = None  # a slice of a Sequential is a new one, which has none
    tp_activation: tuple[Any, str]  # the module or function, if the plan named an attribute, and our name for it

    def tp_fused(self, x: Tensor, *around: str) -> Tensor | None:
        """`around` names the modules that hold the MLP's layers, whose own forward the op also stands for."""
        if (style := self.tp_mlp) is None:
            return None
        names = [name for name in (style.first, style.up, style.out) if name]
        layers, (function, activation) = [find(self, name) for name in names], self.tp_activation
        parts = mlp_parts(names, layers) + [Part(name, find(self, name)) for name in around]
        if function is not None:
            parts.append(Part(style.activation, find(self, style.activation), original=function))
        return fused_mlp(x, layers, activation) if may_fuse("mlp", parts, layers[-1]) else None


class FusedModule(FusedForward):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        y = self.tp_fused(args[0]) if len(args) == 1 and not kwargs else None
        if y is None or self.tp_mlp is None:
            return super().forward(*args, **kwargs)
        rest = list(self)[3:] if isinstance(self, nn.Sequential) else [find(self, name) for name in self.tp_mlp.then]
        for layer in rest:
            y = layer(y)
        return y


class FusedBertLayer(FusedForward):
    output: Any

    def feed_forward_chunk(self, attention_output: Tensor) -> Tensor:
        y = self.tp_fused(attention_output, "intermediate", "output")
        if y is None:
            return super().feed_forward_chunk(attention_output)  # type: ignore[misc]
        return self.output.LayerNorm(self.output.dropout(y) + attention_output)


class HeadShare(NamedTuple):
    group: str
    rank: int
    heads: int  # of all ranks
    held: int  # by this one
    projections: tuple[str, ...]
    dropout: str | None
    known: bool  # transformers' own code, which does not write to its input and returns (output, weights)


class ShardedAttention(nn.Module):
    """Attention on this rank's heads."""

    tp_share: HeadShare
    tp_with_own_seed: Callable[..., Any]  # `with_own_seed`, kept from the compiler, whose graphs cannot reseed

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        share = self.tp_share
        stripes: list[tuple[Projection, Tensor]] = []
        x = args[0] if args else kwargs.get("hidden_states")
        layers = self.tp_shared_layers(x)
        if layers and isinstance(x, Tensor):
            # One op for Q, K and V has one backward all-reduce. A projection of anything else finds no stripes on it.
            stripes += zip(layers, project(x, layers))
            x = x.view_as(x)
            setattr(x, STRIPES, stripes)
            args, kwargs = ((x, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": x})
        rate = find(self, share.dropout) if share.dropout and share.group and self.training else 0
        if rate.p if isinstance(rate, nn.Dropout) else rate:
            out = self.tp_with_own_seed(super().forward, next(self.parameters()).device, share.rank, args, kwargs)
        else:
            out = super().forward(*args, **kwargs)
        stripes.clear()  # `x` may be saved for backward, and must not keep them
        if share.known and out[1] is not None and _recording_attentions():
            return out[0], pairs.gather(out[1][:, : share.held], share.group, -3, share.heads)
        return out

    def tp_shared_layers(self, x: Any) -> list[Any]:
        """Q, K and V, if they can be computed ahead. With gradients on, autograd catches a later write to `x`."""
        share = self.tp_share
        if len(share.projections) == 1 or not isinstance(x, Tensor) or not (share.known or torch.is_grad_enabled()):
            return []
        outer = [find(self, name) for name in share.projections]
        layers = [layer.base_layer if hasattr(layer, "base_layer") else layer for layer in outer]
        parts = [Part(name, layer, (Projection,)) for name, layer in zip(share.projections, layers)]
        parts += [
            Part(name, layer) for name, layer, inner in zip(share.projections, outer, layers) if layer is not inner
        ]
        fused = may_fuse("Q, K and V", parts, layers[0])
        return layers if fused and all([layer.in_features == x.shape[-1] for layer in layers]) else []


def _recording_attentions() -> bool:
    """Some families keep `output_attentions` from their attention modules, so only the collector knows."""
    from transformers.utils.output_capturing import _active_collector

    return "attentions" in (_active_collector.get() or ())


def with_own_seed(forward: Callable[..., Any], device: torch.device, rank: int, args: Any, kwargs: Any) -> Any:
    with seeded(device, draw_seed("cpu", rank)):
        return forward(*args, **kwargs)
