"""A model's own router, run inside an op on one chunk of tokens at a time.

An op takes only tensors and numbers, so a router's code is registered here under a number, and holds no tensor.
Backward runs the code again, with autograd. It takes the same chunks, so it gets the same bits and the same experts.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tp_triton import private
from tp_triton.ops.tensors import Router

_ALIGNMENT = 256  # bytes, up to which cuBLAS chooses its kernel by an address


class Code(NamedTuple):
    """`forward(router, x)` returns the logits, and each token's weights and experts. It treats each token by itself."""

    forward: Callable[..., Any]
    constants: tuple[tuple[str, Any], ...]  # the router's plain attributes
    names: tuple[str, ...]  # of its tensors

    def __call__(self, x: Tensor, tensors: Sequence[Any]) -> Any:
        return self.forward(_StandIn(dict(self.constants) | dict(zip(self.names, tensors))), x)


class _StandIn:
    """For the router's module. Code that reads anything else, or keeps state, fails when it is first tried."""

    def __init__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)

    def __getattr__(self, name: str) -> Any:
        raise KeyError(name)  # which `getattr` with a default does not hide

    def __setattr__(self, name: str, value: Any) -> None:
        raise KeyError(name)


_codes: list[Code] = []


def register(code: Code) -> int:
    if code not in _codes:
        _codes.append(code)
    return _codes.index(code)


def stock(top_k: int) -> int:
    """A softmax and its largest entries, for layers that are only sizes."""
    return register(Code(_softmax, (("top_k", top_k),), ("weight",)))


def _softmax(router: Any, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    logits = F.linear(x, router.weight)
    weights, indices = logits.softmax(-1, dtype=torch.float32).topk(router.top_k)
    return logits, weights / weights.sum(-1, keepdim=True), indices


class Routed(NamedTuple):
    """Of some tokens. Their gradients come in the same tuple."""

    logits: Any
    weights: Any  # `[tokens, top_k]`
    indices: Any
    scales: Any  # `[tokens, 1]`, of the shared expert


def _aligned(x: Tensor) -> Tensor:
    return x.clone() if x.data_ptr() % _ALIGNMENT else x


def _run(code: int, autocast: bool, x: Tensor, router: Router) -> Routed:
    with torch.autocast("cuda" if x.is_cuda else "cpu", x.dtype if autocast else None, autocast, cache_enabled=False):
        logits, weights, indices = _codes[code](x, router.own)
        if (gate := router.shared_gate) is None:
            return Routed(logits, weights, indices, None)
        return Routed(logits, weights, indices, torch.sigmoid(F.linear(x if autocast else x.to(gate.dtype), gate)))


def route(code: int, autocast: bool, x: Tensor, *tensors: Any) -> None:
    """`tensors` are those of a `Router`, and then those of a `Routed` to fill. They are flat, as a replay needs."""
    router, results = Router(*tensors[: len(Router._fields)]), tensors[len(Router._fields) :]
    with torch.no_grad():
        for result, value in zip(results, _run(code, autocast, _aligned(x), router)):
            if result is not None:
                result.copy_(value)


def route_backward(code: int, autocast: bool, x: Tensor, router: Router, grads: Routed, needs: list[bool]) -> list[Any]:
    """The gradients of `x` and of the router's tensors, with None for those that are not needed or not reached."""
    with private.recording_gradients(), torch.enable_grad():
        # Unlike `detach`, `data` has a version of its own. Later chunks are being gathered into the same buffer.
        tensors = _aligned(x), *router
        given: list[Any] = [t if t is None else t.data.requires_grad_(need) for t, need in zip(tensors, needs)]
        results = _run(code, autocast, given[0], Router(*given[1:]))
        reached = [(result, grad) for result, grad in zip(results, grads) if grad is not None and result.requires_grad]
        if not reached:
            return [None] * len(needs)
        leaves = [tensor for tensor, need in zip(given, needs) if need]
        outputs, seeds = zip(*reached)
        found = iter(torch.autograd.grad(outputs, leaves, seeds, allow_unused=True))
    return [next(found) if need else None for need in needs]
