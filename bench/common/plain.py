"""The layers as a good plain PyTorch implementation has them: Q, K and V are one GEMM, and so are gate and up."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bench.common.shapes import ROPE_THETA, Shape
from tp_triton.comm.link import Link
from tp_triton.compute.fallback import activate
from tp_triton.verification import reference

ROW_LAYERS = ("fc2", "o_proj")
_NAMES = dict.fromkeys(("q_proj", "k_proj", "v_proj"), "qkv_proj") | {
    "gate_proj": "fc1",
    "up_proj": "fc1",
    "down_proj": "fc2",
}


def fused(tensors: Mapping[str, Tensor], ranks: int = 1) -> dict[str, Tensor]:
    """Our layers' parameters or gradients under the names here, flat. Each of `ranks` shards stays in one piece."""
    parts: dict[str, list[Tensor]] = {}
    for name, tensor in tensors.items():  # in the modules' order: Q, K, V, and gate before up
        parts.setdefault(".".join(_NAMES.get(word, word) for word in name.split(".")), []).append(tensor)
    return {name: torch.cat([t.reshape(ranks, -1) for t in found], 1).flatten() for name, found in parts.items()}


class MLP(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.activation, self.gated = shape.activation, shape.gated
        self.fc1 = nn.Linear(shape.hidden, (1 + shape.gated) * shape.width, not shape.gated)
        self.fc2 = nn.Linear(shape.width, shape.hidden, not shape.gated)

    def activated(self, pre: Tensor) -> Tensor:
        if not self.gated:
            return activate(pre, self.activation)
        gate, up = pre.chunk(2, -1)
        return activate(gate, self.activation) * up

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(self.activated(self.fc1(x)))


class Attention(nn.Module):
    def __init__(self, shape: Shape, heads: int) -> None:
        super().__init__()
        self.head_dim, self.rotary, self.group = shape.hidden // heads, shape.gated, heads // (shape.kv_heads or heads)
        total = shape.hidden + 2 * shape.hidden // self.group
        self.qkv_proj = nn.Linear(shape.hidden, total // shape.ranks, not shape.gated)
        self.o_proj = nn.Linear(shape.hidden // shape.ranks, shape.hidden, not shape.gated)
        self.cos_sin: Tensor | None = None

    def _rotate(self, x: Tensor) -> Tensor:
        """A model works the angles out once for all of its layers, so here the first call does."""
        if self.cos_sin is None:
            steps = partial(torch.arange, dtype=torch.float64, device=x.device)
            angles = steps(x.shape[2])[:, None] * ROPE_THETA ** (-steps(0, self.head_dim, 2) / self.head_dim)
            self.cos_sin = torch.stack([angles.cos(), angles.sin()]).repeat(1, 1, 2).to(x.dtype)
        first, second = x.chunk(2, -1)
        return x * self.cos_sin[0] + torch.cat([-second, first], -1) * self.cos_sin[1]

    def forward(self, x: Tensor, mask: None = None) -> Tensor:
        heads = self.qkv_proj(x).unflatten(2, (-1, self.head_dim))
        kv_heads = heads.shape[2] // (self.group + 2)
        q, k, v = (t.transpose(1, 2) for t in heads.split([self.group * kv_heads, kv_heads, kv_heads], 2))
        if self.rotary:
            q, k = self._rotate(q), self._rotate(k)
        attend = partial(F.scaled_dot_product_attention, is_causal=True, enable_gqa=self.group > 1)
        if x.dtype == torch.float64:  # no kernel for it spares the scores' memory, so one head at a time
            k, v = (t.repeat_interleave(self.group, 1) for t in (k, v))
            out = torch.cat([attend(*head) for head in zip(q.split(1, 1), k.split(1, 1), v.split(1, 1))], 1)
        else:
            out = attend(q, k, v)
        return self.o_proj(out.transpose(1, 2).flatten(2))


def empty(kind: str, shape: Shape, heads: int) -> Any:
    """One of `shape.ranks` shards of an "mlp" or a "block", on the meta device."""
    with torch.device("meta"):
        module: Any = MLP(shape)
        if kind == "block":
            mlp, module = module, reference.Block(shape.hidden, heads, 1, shape.norm)
            module.attn, module.mlp = Attention(shape, heads), mlp
    return module


def layer(kind: str, shape: Shape, heads: int, state: Mapping[str, Tensor]) -> Any:
    """The same, on tensors that `fused` gave."""
    module = empty(kind, shape, heads)
    module.load_state_dict({name: state[name].view_as(p) for name, p in module.named_parameters()}, assign=True)
    return module


def linears(module: nn.Module) -> dict[str, nn.Linear]:
    return {name: part for name, part in module.named_modules() if isinstance(part, nn.Linear)}


class _Pair(torch.autograd.Function):
    """One function forward, and another on the gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: Callable[[Tensor], Tensor], backward: Any) -> Tensor:
        ctx.on_gradient = backward
        return forward(x)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        return ctx.on_gradient(dy.contiguous()), None, None


def over(link: Link, module: nn.Module, sequence_parallel: bool) -> nn.Module:
    """Tensor parallelism by hand, for a batch of one: each collective runs alone, and all-reduces are in place."""

    def gather(x: Tensor) -> Tensor:
        return link.run("all_gather", x.new_empty((link.ranks * x.shape[1], x.shape[2])), x[0])[None]

    def scatter(x: Tensor) -> Tensor:
        return link.run("reduce_scatter", x.new_empty((x.shape[1] // link.ranks, x.shape[2])), x[0])[None]

    def pair(x: Tensor, forward: Any, backward: Any) -> Tensor:
        return _Pair.apply(x, forward, backward) if x.requires_grad else forward(x)

    reduce = partial(link.run, "all_reduce")
    spread, collect = (gather, scatter) if sequence_parallel else (lambda x: x, reduce)
    for name, part in module.named_modules():
        if name.endswith(ROW_LAYERS):
            part.register_forward_hook(lambda _, inputs, y: pair(y, collect, spread))
        elif isinstance(part, nn.Linear):
            part.register_forward_pre_hook(lambda _, inputs: pair(inputs[0], spread, collect))
        elif sequence_parallel:  # a norm sees only this rank's tokens
            for parameter in part.parameters(recurse=False):
                parameter.register_hook(reduce)
    return module
