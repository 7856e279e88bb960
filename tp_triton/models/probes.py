"""What a small module computes, found by giving it a few numbers on the CPU. Its hooks are not called."""

from inspect import unwrap
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from tp_triton.models.runtime.mixins import View
from tp_triton.models.runtime.norms import NormKind

_EPS = ("variance_epsilon", "eps", "epsilon")


def _numbers(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape)), dtype=torch.float32, device="cpu")


def _call(module: Any, x: Tensor, **stand_ins: Any) -> Any:
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            return type(module).forward(View(module, stand_ins), x) if isinstance(module, nn.Module) else module(x)
    except Exception:  # the model's own code, which need not take such an input
        return None


def _close(found: Any, expected: Tensor) -> bool:
    return isinstance(found, Tensor) and found.shape == expected.shape and torch.allclose(found, expected, 1e-4, 1e-5)


def norm_kind(module: nn.Module) -> NormKind | None:
    """None unless it is a LayerNorm or an RMSNorm over the last axis, with a weight."""
    own = dict(module.named_parameters())
    eps = next((name for name in _EPS if isinstance(getattr(module, name, None), float)), None)
    if eps is None or set(own) - {"bias"} != {"weight"} or {value.dim() for value in own.values()} != {1}:
        return None
    size = len(own["weight"])
    affine = dict(zip(own, _numbers(2, size)))
    # Rows that are large, to find a clamp, and small, to find where eps goes. Their mean is not zero.
    x = (_numbers(2, 3, size) + 0.5) * torch.tensor([[1e3], [1.0], [getattr(module, eps) ** 0.5]], device="cpu")
    found, halves = _call(module, x, **affine), {name: value.bfloat16() for name, value in affine.items()}
    promotes = getattr(_call(module, x.bfloat16(), **affine), "dtype", None) == torch.float32
    narrows = getattr(_call(module, x, **halves), "dtype", None) == torch.bfloat16
    stock = isinstance(module, nn.LayerNorm) or "layer_norm" in unwrap(type(module).forward).__code__.co_names
    for centres, offset in product((False, True), repeat=2):
        kind = NormKind(eps, centres, offset, "bias" in own, promotes, narrows, stock)
        mean = x.mean(-1, keepdim=True)
        variance = (x - mean * centres).square().mean(-1, keepdim=True)
        if _close(found, kind.compute(x, mean, variance, getattr(module, eps), affine["weight"], affine.get("bias"))):
            return kind
    return None


def is_elementwise(function: Any) -> bool:
    """Whether an activation treats each feature by itself. It may have parameters that are single numbers."""
    tensors = dict((*function.named_parameters(), *function.named_buffers())) if isinstance(function, nn.Module) else {}
    if any(tensor.numel() != 1 or "." in name for name, tensor in tensors.items()):
        return False
    halves = {name: torch.full(tensor.shape, 0.5, device="cpu") for name, tensor in tensors.items()}
    x = _numbers(2, 3, 8)
    pieces = [_call(function, piece.clone(), **halves) for piece in x.split([2, 6], -1)]
    if not all(isinstance(piece, Tensor) for piece in pieces):
        return False
    whole = _call(function, x.clone(), **halves)
    return isinstance(whole, Tensor) and whole.shape == x.shape and _close(torch.cat(pieces, -1), whole)
