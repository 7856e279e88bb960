"""What `parallelize` adds to the modules that it keeps. They keep their names, attributes, hooks and class name."""

from collections.abc import Callable
from functools import cache, update_wrapper
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tp_triton import private
from tp_triton.models.plan import MLP
from tp_triton.models.runtime.layers import STRIPES, Projection
from tp_triton.nn.linear import ColumnParallelLinear, RowParallelLinear, project
from tp_triton.ops import pairs
from tp_triton.ops.dropout import draw_seed, seeded
from tp_triton.ops.mlp import Weights, mlp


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


def _plain(module: Any) -> bool:
    """Whether calling `module` runs its class's forward and nothing else."""
    return not isinstance(module, nn.Module) or not (private.has_hooks(module) or "forward" in vars(module))


def find(module: Any, path: str) -> Any:
    for name in path.split("."):
        module = getattr(module, name)
    return module


class FusedForward(nn.Module):
    """Runs the module's MLP as one op. If a part has been hooked, wrapped or replaced, its own forward runs."""

    tp_mlp: MLP | None = None  # a slice of a Sequential is a new one, which has none
    tp_activation: tuple[Any, str]  # the module or function, if the plan named an attribute, and our name for it

    def tp_fused(self, x: Tensor) -> Tensor | None:
        if (style := self.tp_mlp) is None:
            return None
        row, columns = find(self, style.out), [find(self, name) for name in (style.first, style.up) if name]
        function, activation = self.tp_activation
        if not (
            type(row) is RowParallelLinear
            and (function is None or find(self, style.activation) is function)
            and _plain(row)
            and _plain(function)
            and all(row._can_fuse(layer, ColumnParallelLinear) for layer in columns)
        ):
            return None
        up = columns[1]._operands() if style.up else (None, None)
        weights = Weights(*columns[0]._operands(), *up, *row._operands())
        return mlp(x, weights, row._options(widths=(row._width(),), activation=activation))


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
    intermediate: nn.Module
    output: Any

    def feed_forward_chunk(self, attention_output: Tensor) -> Tensor:
        y = self.tp_fused(attention_output) if _plain(self.intermediate) and _plain(self.output) else None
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
        fits = all(type(layer) is Projection and layer.in_features == x.shape[-1] for layer in layers)
        return layers if fits and all([_plain(layer) for layer in outer + layers]) else []


def _recording_attentions() -> bool:
    """Some families keep `output_attentions` from their attention modules, so only the collector knows."""
    from transformers.utils.output_capturing import _active_collector

    return "attentions" in (_active_collector.get() or ())


def with_own_seed(forward: Callable[..., Any], device: torch.device, rank: int, args: Any, kwargs: Any) -> Any:
    with seeded(device, draw_seed("cpu", rank)):
        return forward(*args, **kwargs)
