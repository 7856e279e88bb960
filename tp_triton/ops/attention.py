"""The attention core on one rank's heads, `[batch, heads, sequence, head_dim]`. PyTorch's kernels do the work."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tp_triton import private
from tp_triton.ops.dropout import draw_seed, seeded
from tp_triton.ops.library import register


def rotate(q: Tensor, k: Tensor, theta: float) -> list[Tensor]:
    """Rotary positions from 0, pairing feature i with i + head_dim / 2, as Hugging Face's Llama does."""
    length, half = q.shape[-2], q.shape[-1] // 2
    dtype = torch.promote_types(q.dtype, torch.float32)
    rates = theta ** (-torch.arange(half, device=q.device, dtype=dtype) / half)
    angles = torch.arange(length, device=q.device, dtype=dtype)[:, None] * rates
    cos, sin = angles.cos(), angles.sin()
    halves = [(x[..., :half], x[..., half:]) for x in (q, k)]
    return [torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(q.dtype) for a, b in halves]


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, p: float, causal: bool, rank: int | None) -> Tensor:
    """With a `rank`, dropout differs from the other ranks'."""
    seed = draw_seed("cpu", rank) if p and rank is not None else None  # by every rank, so that they stay in step
    if not q.numel():
        # A rank with no heads stays in the graph, to join the collectives of backward.
        return q + sum(tensor.sum() * 0 for tensor in (k, v, mask) if tensor is not None and tensor.requires_grad)
    if mask is not None and causal:
        past = torch.ones(q.shape[-2], q.shape[-2], dtype=torch.bool, device=q.device).tril()
        mask, causal = mask & past if mask.dtype == torch.bool else mask.masked_fill(~past, -torch.inf), False
    if seed is None:
        return _sdpa(q, k, v, mask, p, causal)
    if torch.compiler.is_compiling():
        return _SeededAttention.apply(q, k, v, mask, seed, p, causal)
    with seeded(q.device, seed):
        return _sdpa(q, k, v, mask, p, causal)


def _sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, p: float, causal: bool) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, mask, p, causal, enable_gqa=k.shape[1] != q.shape[1])


# A compiled graph cannot reseed a generator, so there the seeded core is an op, and its backward runs it again.


def _replay(inputs: list[Any], needs: list[bool], seed: Tensor, p: float, causal: bool) -> tuple[Tensor, list[Any]]:
    """Records gradients both times, since PyTorch chooses its kernel, and so the mask, by what needs them."""
    with private.recording_gradients(), torch.enable_grad(), seeded(inputs[0].device, seed):
        leaves: list[Any] = [t if t is None else t.detach().requires_grad_(need) for t, need in zip(inputs, needs)]
        q, k, v, mask = leaves
        return _sdpa(q, k, v, mask, p, causal), [leaf for leaf, need in zip(leaves, needs) if need]


def _gradients(grad: Tensor, *arguments: Any) -> list[Tensor]:
    out, leaves = _replay(*arguments)
    with private.recording_gradients():
        return [result.contiguous() for result in torch.autograd.grad(out, leaves, grad)]


_ARGUMENTS = "Tensor?[] inputs, bool[] needs, Tensor seed, float p, bool causal"
_forward_op = register(
    "seeded_attention",
    f"({_ARGUMENTS}) -> Tensor",
    lambda *arguments: _replay(*arguments)[0].detach().contiguous(),
    lambda inputs, *_: inputs[0].new_empty(inputs[0].shape),
)
_backward_op = register(
    "seeded_attention_backward",
    f"(Tensor grad, {_ARGUMENTS}) -> Tensor[]",
    _gradients,
    lambda grad, inputs, needs, *_: [t.new_empty(t.shape) for t, need in zip(inputs, needs) if need],
)


class _SeededAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, seed: Tensor, p: float, causal: bool) -> Tensor:
        ctx.needs, ctx.p, ctx.causal = [True, True, True, mask is not None and mask.requires_grad], p, causal
        ctx.save_for_backward(q, k, v, mask, seed)
        return _forward_op([q, k, v, mask], ctx.needs, seed, p, causal)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, seed = ctx.saved_tensors
        grads = _backward_op(grad, inputs, ctx.needs, seed, ctx.p, ctx.causal)
        return *grads, *[None] * (7 - len(grads))
