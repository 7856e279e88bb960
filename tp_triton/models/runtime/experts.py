"""A mixture of experts, each split by width as an MLP is. transformers' own code computes on this rank's shards.

The router stays whole and reads the layer's input itself, so its gradients, and those of an auxiliary loss, are
complete on every rank. What the experts add to the gradients of the input and of the routing weights is summed.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tp_triton.models.plan import Mixture
from tp_triton.models.runtime.mixins import View
from tp_triton.nn.fusion import Part, may_fuse
from tp_triton.ops import pairs
from tp_triton.sharding import Split, local

_ALIGNMENT = 8  # elements: PyTorch's grouped GEMM needs rows of a multiple of 16 bytes


class ShardedExperts(nn.Module):
    """The keyword `tp_shared` gives a function that computes this rank's term of a shared expert, and its weights."""

    splits: dict[str, Split]
    tp_experts_class: Any  # the dense module's
    tp_packed: dict[str, int]  # the dense axis that holds gate and up together, which is two axes here
    tp_group: str
    tp_rank: int
    tp_reduce_dtype: torch.dtype | None = None

    def forward(self, *args: Any, tp_shared: tuple[Callable[..., Tensor], Any] | None = None, **kwargs: Any) -> Tensor:
        given: list[Any] = [*args, *kwargs.values(), None if tp_shared is None else tp_shared[1]]
        places = [place for place, value in enumerate(given) if isinstance(value, Tensor)]
        dtype = self.tp_reduce_dtype or given[0].dtype
        for place, tensor in zip(places, pairs.sum_together([given[place] for place in places], self.tp_group, dtype)):
            given[place] = tensor
        shards = {name: self.tp_shard(name) for name in self.splits}
        y = self.tp_experts_class.forward(
            View(self, shards), *given[: len(args)], **dict(zip(kwargs, given[len(args) :]))
        )
        if tp_shared is not None:
            shared = tp_shared[0](given[0])
            y = y + (shared if given[-1] is None else shared * given[-1])
        return pairs.sum_partials(y.to(dtype), self.tp_group).to(y.dtype)

    def tp_shard(self, name: str) -> Tensor:
        """In the dense module's layout, as if its experts were narrower."""
        shard, split = local(getattr(self, name)), self.splits[name]
        if split.dim is None:  # the output's bias counts once, and has the whole gradient on every rank
            return shard - shard.detach() if self.tp_rank else shard
        width = shard.shape[split.dim]
        if self.tp_group and (extra := -width % _ALIGNMENT if width else _ALIGNMENT):  # zeros add nothing to the sum
            shard = F.pad(shard, (0, 0) * (shard.dim() - 1 - split.dim) + (0, extra))
        return shard if split.dense_shape is None else shard.flatten(axis := self.tp_packed[name], axis + 1)


class SumsOnce(nn.Module):
    """The module around the experts. Its shared expert is computed with them, and joins their two all-reduces."""

    tp_mixture: Mixture
    tp_mixture_class: Any  # the dense module's

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        style = self.tp_mixture
        experts, shared = getattr(self, style.experts), getattr(self, style.shared)
        parts = [Part(name, getattr(self, name)) for name in (style.shared, style.gate) if name]
        fits = isinstance(experts, ShardedExperts) and hasattr(shared, "tp_layers")
        if not (fits and may_fuse("shared expert", parts, None) and (layers := shared.tp_layers())):
            return super().forward(*args, **kwargs)

        def both(x: Tensor, *routing: Any, **named: Any) -> Tensor:
            scale = torch.sigmoid(getattr(self, style.gate)(x)) if style.gate else None
            term = partial(shared.tp_compute, layers=layers, summed=False)
            return experts(x, *routing, tp_shared=(term, scale), **named)

        stand_ins = {style.experts: both, style.shared: _zero, style.gate or style.shared: _zero}
        return self.tp_mixture_class.forward(View(self, stand_ins), *args, **kwargs)


def _zero(x: Tensor) -> Tensor:
    return x.new_zeros(())
