"""PyTorch's own `nn.MultiheadAttention`, on this rank's heads."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tp_triton.kernels.config import cdiv
from tp_triton.models.runtime.attention import HeadShare, all_heads, own_heads
from tp_triton.ops import column
from tp_triton.ops.tensors import Linear
from tp_triton.sharding import local


class ShardedMultihead(nn.Module):
    """`in_proj_weight` is `[3, heads, head_dim, hidden]`. The arguments and the results are the dense module's."""

    tp_share: HeadShare
    tp_with_own_seed: Any
    in_proj_weight: Any
    in_proj_bias: Any
    out_proj: Any
    head_dim: int
    dropout: float
    batch_first: bool

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        if is_causal and attn_mask is None:
            raise RuntimeError("is_causal=True is a hint about attn_mask, which is missing")
        share, batched = self.tp_share, query.dim() == 3
        order = (1, 2, 0, 3) if batched and not self.batch_first else (0, 2, 1, 3)  # to `[batch, heads, tokens, size]`
        shards = [shard if batched else shard[None] for shard in self.tp_project(query, key, value)]
        q, k, v = [shard.unflatten(-1, (-1, self.head_dim)).permute(order) for shard in shards]
        causal = is_causal and key_padding_mask is None and not need_weights
        mask = None if causal else _one_mask(attn_mask, key_padding_mask, q, share)
        core = (q, k, v, mask, self.dropout if self.training else 0.0, causal, need_weights)
        attended, weights = self.tp_with_own_seed(_core, self.out_proj, core, {}) if core[4] else _core(*core)
        attended = attended.permute([order.index(axis) for axis in range(4)]).flatten(2)
        if weights is not None:
            weights = all_heads(weights, share)
            weights = weights.mean(1) if average_attn_weights else weights
        if batched:
            return self.out_proj(attended), weights
        return self.out_proj(attended[0]), None if weights is None else weights[0]

    def tp_project(self, *inputs: Tensor) -> list[Tensor]:
        """Those of Q, K and V that have one input are one op. A rank with no heads gets one of zeros."""
        weights, bias = local(self.in_proj_weight).flatten(1, 2).unbind(), local(self.in_proj_bias)
        linears = [Linear(*pair) for pair in zip(weights, (None,) * 3 if bias is None else bias.flatten(1).unbind())]
        width = cdiv(self.tp_share.heads, self.out_proj.ranks) * self.head_dim
        shards: list[Tensor] = []
        while len(shards) < 3:
            x, count = inputs[len(shards)], 1
            while len(shards) + count < 3 and inputs[len(shards) + count] is x:
                count += 1
            rows = [column.SHARDED] * count
            settings = column.Settings(self.out_proj._parallel(*[width] * count), rows, rows)
            shards += column.column(x, tuple(linears[len(shards) :][:count]), settings)
        return shards if self.tp_share.held else [F.pad(shard, (0, self.head_dim)) for shard in shards]


def _one_mask(attention: Tensor | None, padding: Tensor | None, q: Tensor, share: HeadShare) -> Tensor | None:
    """The sum of the two, for this rank's heads. In a boolean mask, true means hidden."""
    masks = []
    if attention is not None:
        masks.append(attention[None, None] if attention.dim() == 2 else attention.unflatten(0, (-1, share.heads)))
    if padding is not None:
        masks.append(padding.reshape(-1, 1, 1, padding.shape[-1]))
    terms = [torch.where(mask, -torch.inf, 0.0) if mask.dtype == torch.bool else mask for mask in masks]
    return own_heads(sum(terms[1:], terms[0]), share).to(q.dtype) if terms else None


def _core(q: Tensor, k: Tensor, v: Tensor, mask: Any, p: float, causal: bool, weighted: bool) -> tuple[Tensor, Any]:
    if not weighted:
        return F.scaled_dot_product_attention(q, k, v, mask, p, causal), None
    scores = (q * q.shape[-1] ** -0.5) @ k.mT
    weights = F.dropout((scores if mask is None else scores + mask).softmax(-1), p)
    return weights @ v, weights
