"""The dense layers in plain PyTorch, under our parameter names.

With `ranks`, a layer rounds as a tensor-parallel one in plain PyTorch would: a partial for each rank, added in turn.
"""

from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tp_triton.compute.fallback import activate


def by_columns(x: Tensor, layers: list[nn.Linear], ranks: int) -> list[Tensor]:
    """Each rank's shard reads its own view of `x`, so that their gradients are rounded apart."""
    views = [x.view_as(x) for _ in range(ranks)]
    outputs = []
    for layer in layers:
        biases = [None] * ranks if layer.bias is None else layer.bias.chunk(ranks)
        outputs.append(torch.cat([F.linear(*args) for args in zip(views, layer.weight.chunk(ranks), biases)], -1))
    return outputs


def by_rows(x: Tensor, layer: nn.Linear, ranks: int) -> Tensor:
    total = reduce(torch.add, [F.linear(*pair) for pair in zip(x.chunk(ranks, -1), layer.weight.chunk(ranks, 1))])
    return total if layer.bias is None else total + layer.bias.to(total.dtype)


class MLP(nn.Module):
    ranks = 1

    def __init__(self, hidden: int, inner: int, activation: str = "gelu", bias: bool = True, gated: bool = False):
        super().__init__()
        self.activation = activation
        for name in ("gate_proj", "up_proj") if gated else ("fc1",):
            self.add_module(name, nn.Linear(hidden, inner, bias))
        self.add_module("down_proj" if gated else "fc2", nn.Linear(inner, hidden, bias))

    def forward(self, x: Tensor) -> Tensor:
        layers: list[Any] = list(self.children())
        pre, *up = by_columns(x, layers[:-1], self.ranks)
        hidden = activate(pre, self.activation)
        return by_rows(hidden * up[0] if up else hidden, layers[-1], self.ranks)


class Attention(nn.Module):
    ranks = 1

    def __init__(
        self,
        hidden: int,
        heads: int,
        num_kv_heads: int | None = None,
        head_dim: int | None = None,
        causal: bool = True,
        bias: bool = True,
        rope_theta: float | None = None,
    ) -> None:
        super().__init__()
        self.head_dim, self.causal, self.rope_theta = head_dim or hidden // heads, causal, rope_theta
        self.q_proj = nn.Linear(hidden, heads * self.head_dim, bias)
        self.k_proj = nn.Linear(hidden, (num_kv_heads or heads) * self.head_dim, bias)
        self.v_proj = nn.Linear(hidden, (num_kv_heads or heads) * self.head_dim, bias)
        self.o_proj = nn.Linear(heads * self.head_dim, hidden, bias)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """`mask` is 4-D."""
        projected = by_columns(x, [self.q_proj, self.k_proj, self.v_proj], self.ranks)
        q, k, v = (t.unflatten(2, (-1, self.head_dim)).transpose(1, 2) for t in projected)
        if self.rope_theta:
            q, k = self._rotate(q, self.rope_theta), self._rotate(k, self.rope_theta)
        k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
        if mask is not None:
            mask = mask.to(q.dtype) if mask.is_floating_point() else torch.where(mask, 0.0, -torch.inf).to(q.dtype)
            if self.causal:
                mask = mask + q.new_full((q.shape[2], q.shape[2]), -torch.inf).triu(1)
        out = F.scaled_dot_product_attention(q, k, v, mask, is_causal=self.causal and mask is None)
        return by_rows(out.transpose(1, 2).flatten(2), self.o_proj, self.ranks)

    @staticmethod
    def _rotate(x: Tensor, theta: float) -> Tensor:
        length, size = x.shape[-2:]
        steps = torch.arange(max(length, size), dtype=torch.float64, device=x.device)
        angles = torch.outer(steps[:length], theta ** (-steps[:size:2] / size)).repeat(1, 2)
        first, second = x.chunk(2, -1)
        return x * angles.cos().to(x.dtype) + torch.cat([-second, first], -1) * angles.sin().to(x.dtype)


class Block(nn.Module):
    def __init__(
        self, hidden: int, heads: int, inner: int, norm: str = "layer", gated: bool = False, **attention: Any
    ) -> None:
        super().__init__()
        kind = nn.LayerNorm if norm == "layer" else nn.RMSNorm
        self.norm1 = kind(hidden, eps=1e-5)
        self.attn = Attention(hidden, heads, **attention)
        self.norm2 = kind(hidden, eps=1e-5)
        self.mlp = MLP(hidden, inner, "silu" if gated else "gelu", not gated, gated)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        x = x + self.attn(self.norm1(x), mask)
        return x + self.mlp(self.norm2(x))


class HeadLoss(nn.Linear):
    """Each token's cross entropy, from logits that are widened as transformers widens them."""

    ranks = 1

    def __init__(self, hidden: int, vocabulary: int, target: Tensor) -> None:
        super().__init__(hidden, vocabulary, bias=False)
        self.target = target

    def forward(self, x: Tensor) -> Tensor:
        logits = by_columns(x, [self], self.ranks)[0].to(torch.promote_types(x.dtype, torch.float32))
        return F.cross_entropy(logits.flatten(0, -2), self.target.flatten(), reduction="none").view_as(self.target)


def split_over(module: nn.Module, ranks: int) -> nn.Module:
    for layer in module.modules():
        if isinstance(layer, MLP | Attention | HeadLoss):
            layer.ranks = ranks
    return module
