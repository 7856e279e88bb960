"""The layers that `parallelize` puts in place of a model's own."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tp_triton.kernels.config import cdiv
from tp_triton.models.runtime import seeds
from tp_triton.nn.dropout import Dropout
from tp_triton.nn.heads import Heads, HeadsIn, HeadsOut
from tp_triton.nn.linear import ColumnParallelLinear, project
from tp_triton.nn.vocabulary import VocabParallelEmbedding
from tp_triton.ops.tensors import Linear
from tp_triton.sharding import Split

SHARDS = "tp_triton_shards"  # on attention's input: pairs of a projection and its result, computed together


class Projection(HeadsIn):
    """Into heads, for an attention module that is not ours and knows nothing of ranks.

    It computes `parts` tensors one after another: 3 for GPT-2's Q, K and V. With `serves`, it is K or V for those
    query heads. With `sections`, a "head" is a KV head with its query heads, which have that many rows of Q, K and V.
    A rank with no heads gets one of zeros, since a module cannot view nothing as `[..., -1, head_dim]`.
    """

    def __init__(
        self,
        in_features: int,
        heads: int,
        head_dim: int,
        parts: int = 1,
        serves: Heads | None = None,
        sections: tuple[int, ...] = (),
        **options: Any,
    ) -> None:
        self.parts, self.serves, self.sections = parts, serves, sections
        used = None if serves is None or serves.kv_sharded else (serves.kv_start, serves.kv_stop)
        super().__init__(in_features, heads, head_dim, used, **options)

    def _create_linear(self, features: tuple[int, int], *rest: Any, **named: Any) -> None:
        super()._create_linear((features[0], features[1] * self.parts), *rest, **named)

    def _splits(self) -> dict[str, Split]:
        splits = super()._splits()
        if self.parts == 1:
            return {name: replace(split, sections=self.sections) for name, split in splits.items()}
        return {name: replace(split, shape=(self.parts, *split.shape), dim=1) for name, split in splits.items()}

    def _width(self) -> int:
        return super()._width() * self.parts

    def forward(self, input: Tensor) -> Tensor:
        ready = [shard for layer, shard in getattr(input, SHARDS) if layer is self] if hasattr(input, SHARDS) else []
        (shard,) = ready or project(input, [self])
        return self.for_attention(shard)

    def for_attention(self, shard: Tensor) -> Tensor:
        if not shard.shape[-1]:
            return F.pad(shard, (0, self.parts * self.head_dim))
        if self.sections:
            parts = shard.unflatten(-1, (-1, self.head_dim)).split(list(self.sections), -1)
            return torch.cat([part.flatten(-2) for part in parts], -1)
        if self.serves is None:
            return shard
        return self.serves.match(shard.unflatten(-1, (-1, self.head_dim)), -2).flatten(-2)


class OutProjection(HeadsOut):
    def forward(self, input: Tensor) -> Tensor:
        seeds.end_own(self)
        return super().forward(self.from_attention(input))

    def from_attention(self, attended: Tensor) -> Tensor:
        """A rank with no heads drops its head of zeros."""
        return attended[..., :0] if self.rank * self._width() >= self.in_features else attended


class PackedColumn(ColumnParallelLinear):
    """A gated MLP's two projections as one layer, with weight `[2, width, in_features]`. Each half is split alike."""

    def _splits(self) -> dict[str, Split]:
        halves = (2, self.out_features // 2)
        return {
            "weight": Split((*halves, self.in_features), 1, (self.out_features, self.in_features)),
            "bias": Split(halves, 1, (self.out_features,)),
        }

    def _width(self) -> int:
        return 2 * cdiv(self.out_features // 2, self.ranks)

    def _tensors(self) -> Linear:
        weight, bias = super()._tensors()
        return Linear(weight.flatten(0, 1), None if bias is None else bias.flatten())


def halves(packed: Linear) -> list[Linear]:
    biases = (None, None) if packed.bias is None else packed.bias.chunk(2)
    return [Linear(weight, bias) for weight, bias in zip(packed.weight.chunk(2), biases)]


class ScaledEmbedding(VocabParallelEmbedding):
    """transformers' scaled embeddings. Those that keep the scale in a tensor round it to the weight's dtype."""

    def __init__(self, *sizes: Any, scale: float, rounds: bool, **options: Any) -> None:
        super().__init__(*sizes, **options)
        self.scalar_embed_scale, self.rounds = scale, rounds

    @property
    def embed_scale(self) -> Any:
        scale = self.scalar_embed_scale
        return torch.full((), scale, dtype=torch.float32, device="cpu").to(self.weight.dtype) if self.rounds else scale

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input) * self.embed_scale


class ModelDropout(Dropout, nn.Dropout):
    """Still an `nn.Dropout`, for the code that looks for those to set their rate."""

    inplace = False
