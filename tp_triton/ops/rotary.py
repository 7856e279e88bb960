"""Rotary positions on this rank's queries and keys, `[batch, sequence, heads * head_dim]`. It saves only positions."""

from typing import Any

import torch
from torch import Tensor

from tp_triton.compute.backend import backend_for
from tp_triton.ops import repeats
from tp_triton.ops.library import empty_like, refuse_second_order, register, unobserved
from tp_triton.ops.tokens import matrix


def _allocate(q: Tensor, k: Tensor, *_: Any) -> list[Tensor]:
    return [empty_like(q), empty_like(k)]


def _turn(q: Tensor, k: Tensor, positions: Tensor | None, *settings: Any) -> list[Tensor]:
    results, q, k = _allocate(q, k), q.resolve_neg(), k.resolve_neg()
    if q.numel() or k.numel():
        rows = [m if m.stride(1) == 1 else m.contiguous() for m in (matrix(q), matrix(k))]
        places = None if positions is None else positions.expand(q.shape[:2])
        backend_for(q).rotary(*rows, *map(matrix, results), places, q.shape[1], *settings)
    return results


def _run(q: Tensor, k: Tensor, positions: Tensor | None, *settings: Any) -> list[Tensor]:
    return repeats.run("rotary", ("", *settings), [q, k, positions], lambda: _turn(q, k, positions, *settings))


_op = register(
    "rotary",
    "(Tensor q, Tensor k, Tensor? positions, int head_dim, float theta, int direction) -> Tensor[]",
    _run,
    _allocate,
)


class _Rotary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, positions: Tensor | None, head_dim: int, theta: float) -> Any:
        ctx.head_dim, ctx.theta = head_dim, theta
        ctx.save_for_backward(positions)
        return tuple(_op(q, k, positions, head_dim, theta, 1))

    @staticmethod
    def backward(ctx: Any, dq: Tensor, dk: Tensor) -> Any:
        refuse_second_order()
        return *_op(dq, dk, ctx.saved_tensors[0], ctx.head_dim, ctx.theta, -1), None, None, None


def rotate(q: Tensor, k: Tensor, positions: Tensor | None, head_dim: int, theta: float) -> Any:
    """`positions` broadcasts to `[batch, sequence]`. None counts from 0."""
    if torch.is_grad_enabled() and (q.requires_grad or k.requires_grad):
        return _Rotary.apply(q, k, positions, head_dim, theta)
    return (_run if unobserved([q, k, positions]) else _op)(q, k, positions, head_dim, theta, 1)
