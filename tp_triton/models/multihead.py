"""PyTorch's own `nn.MultiheadAttention`, on this rank's heads."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tp_triton.models import linear, randomness
from tp_triton.models.attention import HeadShare, OutProjection, all_heads, own_heads
from tp_triton.models.plan import join
from tp_triton.models.roles import Role, overrides
from tp_triton.models.surgery import Surgery
from tp_triton.nn.arguments import parallel_of
from tp_triton.nn.fusion import Decision, patch_of
from tp_triton.nn.state import bias_in_use
from tp_triton.ops import column
from tp_triton.ops.tensors import Linear
from tp_triton.sharding import Split, local, span


def shard(surgery: Surgery, name: str) -> None:
    module = surgery.get(name)
    if type(module) is not nn.MultiheadAttention:
        raise ValueError(
            f"{name or 'the model'} is a {type(module).__name__}, not an nn.MultiheadAttention: name its parts, as "
            "{'style': 'attention', 'qkv': ..., 'out': ..., 'head_dim': ...}"
        )
    if module.in_proj_weight is None or module.bias_k is not None or module.add_zero_attn:
        raise ValueError(f"{name} has kdim, vdim, add_bias_kv or add_zero_attn, which cannot be sharded")
    count, size, hidden = module.num_heads, module.head_dim, module.embed_dim
    splits = {"in_proj_weight": Split((3, count, size, hidden), 1, (3 * hidden, hidden))}
    if module.in_proj_bias is not None:
        splits["in_proj_bias"] = Split((3, count, size), 1, (3 * hidden,))
    linear.require(join(name, "out_proj"), module.out_proj, nn.modules.linear.NonDynamicallyQuantizableLinear)
    linear.replace(surgery, join(name, "out_proj"), partial(OutProjection, count, size), row=True)
    own = span(count, surgery.ranks, surgery.rank)
    share = HeadShare(surgery.group, count, own.start, len(own), 1)
    surgery.split_in_place(name, splits, ShardedMultihead(share, randomness.uncompiled(randomness.with_own_seed)))


@dataclass(eq=False)
class ShardedMultihead(Role):
    """`in_proj_weight` is split as `[3, heads, head_dim, hidden]`. Arguments and results are the dense module's."""

    share: HeadShare
    with_own_seed: Callable[..., Any]
    decision: Decision = field(default_factory=Decision)

    @overrides("forward")
    def forward(
        self,
        module: Any,
        dense: Any,
        /,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        if patch := self.decision.about(module, patch_of):
            raise ValueError(f"{patch}, but ours runs in its place: leave it out of the plan")
        if is_causal and attn_mask is None:
            raise RuntimeError("is_causal=True is a hint about attn_mask, which is missing")
        share, batched = self.share, query.dim() == 3
        order = (
            (1, 2, 0, 3) if batched and not module.batch_first else (0, 2, 1, 3)
        )  # to `[batch, heads, tokens, size]`
        shards = [shard if batched else shard[None] for shard in self._project(module, query, key, value)]
        q, k, v = [shard.unflatten(-1, (-1, module.head_dim)).permute(order) for shard in shards]
        causal = is_causal and key_padding_mask is None and not need_weights
        mask = None if causal else _one_mask(attn_mask, key_padding_mask, q, share)
        core = (q, k, v, mask, module.dropout if module.training else 0.0, causal, need_weights)
        attended, weights = self.with_own_seed(_core, module.out_proj, core, {}) if core[4] else _core(*core)
        attended = attended.permute([order.index(axis) for axis in range(4)]).flatten(2)
        if weights is not None:
            weights = all_heads(weights, share)
            weights = weights.mean(1) if average_attn_weights else weights
        if batched:
            return module.out_proj(attended), weights
        return module.out_proj(attended[0]), None if weights is None else weights[0]

    def _project(self, module: Any, *inputs: Tensor) -> list[Tensor]:
        """Those of Q, K and V that have one input are one op. A rank with no heads gets one of zeros."""
        row, thirds = module.out_proj, (3, self.share.held * module.head_dim)
        weights, bias = local(module.in_proj_weight).flatten(0, -2).unflatten(0, thirds), local(module.in_proj_bias)
        if bias is not None:
            bias = bias_in_use(bias, module.splits["in_proj_bias"], row.group, row.ranks, row.rank).reshape(thirds)
        linears = [Linear(*pair) for pair in zip(weights.unbind(), (None,) * 3 if bias is None else bias.unbind())]
        shards: list[Tensor] = []
        while len(shards) < 3:
            x, count = inputs[len(shards)], 1
            while len(shards) + count < 3 and inputs[len(shards) + count] is x:
                count += 1
            rows = [column.SHARDED] * count
            settings = column.Settings(parallel_of([row] * count), rows, rows)
            shards += column.column(x, tuple(linears[len(shards) :][:count]), settings)
        return shards if self.share.held else [F.pad(shard, (0, module.head_dim)) for shard in shards]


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
