"""The dense layers in plain PyTorch, under our parameter names, and the rule by which we are judged against them.

With `ranks`, a layer rounds as a tensor-parallel one in plain PyTorch would: a partial for each rank, added in turn.
"""

import re
from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tp_triton.compute.fallback import activate
from tp_triton.nn.state import splits_of, to_dense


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


def split_over(module: nn.Module, ranks: int) -> nn.Module:
    for layer in module.modules():
        if isinstance(layer, MLP | Attention):
            layer.ranks = ranks
    return module


def results(
    module: nn.Module, x: Tensor, dy: Tensor, call: Callable[[Tensor], Tensor] | None = None
) -> dict[str, Tensor]:
    """The output and every gradient, whole and in dense shapes. For a sharded module this is a collective."""
    module.zero_grad()
    x = x.detach().requires_grad_()
    y = (module if call is None else call)(x)
    y.backward(dy.to(y.dtype))
    assert x.grad is not None
    return {"output": y.detach(), "input.grad": x.grad} | gradients(module)


def gradients(module: nn.Module) -> dict[str, Tensor]:
    """Of the parameters, whole and in dense shapes. For a sharded module this is a collective."""
    found = {}
    for prefix, owner in module.named_modules():
        for name, parameter in owner.named_parameters(prefix, recurse=False):
            if parameter.grad is not None:
                found[f"{name}.grad"] = to_dense(parameter.grad, splits_of(owner).get(name.rpartition(".")[2]))
    return found


class Verdict(NamedTuple):
    """Root-mean-square errors against float64, as shares of the exact result's."""

    ours: float
    pytorch: float
    limit: float

    @property
    def passed(self) -> bool:
        return self.ours <= self.limit  # false for NaN

    def against(self, pytorch: float) -> "Verdict":
        """By the same rule, with another measurement of PyTorch's error."""
        return Verdict(self.ours, pytorch, self.limit + 2 * (pytorch - self.pytorch))


def judge(ours: Tensor, plain: Tensor, exact: Tensor, dtype: torch.dtype | None = None, scale: float = 0.0) -> Verdict:
    """The accuracy rule: at most twice plain PyTorch's error, plus one rounding of the GEMMs' `dtype`.

    fp32 sums in another order differ by more than one rounding, so there the floor is 1e-6.
    `scale` is the least that the exact result's size counts as, for one that is zero by symmetry.
    """
    if ours.shape != exact.shape:
        raise ValueError(f"the result has shape {list(ours.shape)}, and the reference {list(exact.shape)}")
    size = max(_rms(exact), scale) or 1.0
    error, plain_error = (_rms(t.double() - exact) / size for t in (ours, plain))
    return Verdict(error, plain_error, 2 * plain_error + max(torch.finfo(dtype or plain.dtype).eps / 2, 1e-6))


def judge_all(
    ours: dict[str, Tensor], plain: dict[str, Tensor], exact: dict[str, Tensor], dtype: torch.dtype | None = None
) -> dict[str, Verdict]:
    """Without rotary positions, K's bias has no gradient but rounding noise, so it is measured against Q's."""
    queries = {name: re.sub(r"\bk(?=_\w+\.bias)", "q", name).replace("key.bias", "query.bias") for name in exact}
    scales = {name: _rms(exact.get(queries[name], value)) for name, value in exact.items()}
    return {name: judge(ours[name], plain[name], exact[name], dtype, scales[name]) for name in exact}


def _rms(x: Tensor) -> float:
    return x.double().square().mean().sqrt().item() if x.numel() else 0.0
