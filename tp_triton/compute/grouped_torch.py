"""The experts' kernels again in PyTorch: for CPU tensors, as their reference, and where PyTorch's is the faster."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from tp_triton.compute.fallback import activate, activation_slope
from tp_triton.kernels.device import card_of
from tp_triton.kernels.grouped import Gating, Grouped, Groups
from tp_triton.kernels.launcher import unrepeatable

_MOST_GROUPS = 1023  # of PyTorch's kernel


def has_kernel(call: Grouped) -> bool:
    """Whether PyTorch has a grouped GEMM for it. Otherwise the host loops over the experts, after a wait."""
    fits = call.a.dtype == torch.bfloat16 and len(call.stack) <= _MOST_GROUPS and call.problem.aligned
    return fits and call.b.data_ptr() % 16 == 0 and _has_cutlass(call.a.device)


def _has_cutlass(device: torch.device) -> bool:
    return device.type == "cuda" and card_of(device).capability // 10 in (9, 10)


def gated(gate: Tensor, up: Tensor, gating: Gating) -> Tensor:
    activation, alpha, limit, _ = gating
    if limit is None:
        return activate(gate, activation) * up
    return activate(gate.clamp(max=limit) * alpha, activation) / alpha * (up.clamp(-limit, limit) + 1)


def _gated_backward(grad: Tensor, gate: Tensor, up: Tensor, gating: Gating) -> tuple[Tensor, Tensor]:
    activation, alpha, limit, closed = gating
    if limit is None:
        return activation_slope(grad * up, gate, activation), grad * activate(gate, activation)
    steep, within = gate.clamp(max=limit) * alpha, torch.le if closed else torch.lt
    d_gate = activation_slope(grad * (up.clamp(-limit, limit) + 1), steep, activation)
    d_up = grad * activate(steep, activation) / alpha
    return d_gate.where(within(gate, limit), 0), d_up.where(within(up.abs(), limit), 0)


def in_halves(x: Tensor) -> Tensor:
    """From columns in which gate and up alternate, to all of gate and then all of up."""
    return torch.cat([x[:, ::2], x[:, 1::2]], 1)


def grouped(call: Grouped) -> None:
    unrepeatable()
    order, starts = call.groups.order.long(), call.groups.starts[: len(call.stack) + 1]

    def in_order(x: Tensor, halves: bool) -> Tensor:
        rows = x[order // (len(order) // len(x))]
        return in_halves(rows) if halves else rows

    a = in_order(call.a, call.halves == 1)
    with torch.autocast(a.device.type, enabled=False):
        if call.is_gradient:
            return _gradient(a, in_order(call.b, call.halves == 2), starts, call)
        if has_kernel(call):
            product = F.grouped_mm(a, call.b, offs=starts[1:])
        else:
            product = torch.cat([a[start:stop] @ b for (start, stop), b in zip(pairwise(starts.tolist()), call.b)])
    if call.gating is None:
        call.out.index_copy_(0, order, product)
    else:
        _epilogue(product.to(torch.promote_types(a.dtype, torch.float32)), order, starts, call, call.gating)
    return None


def _gradient(a: Tensor, b: Tensor, starts: Tensor, call: Grouped) -> None:
    if has_kernel(call):  # on Blackwell it leaves an expert with no picks unwritten (pytorch/pytorch issue 172439)
        unused = (starts[1:] == starts[:-1])[:, None, None]
        call.out.copy_(F.grouped_mm(a.T, b, offs=starts[1:]).masked_fill_(unused, 0))
    else:
        for (start, stop), out in zip(pairwise(starts.tolist()), call.out):
            out.copy_(a[start:stop].T @ b[start:stop])


def _epilogue(product: Tensor, order: Tensor, starts: Tensor, call: Grouped, gating: Gating) -> None:
    def store(out: Tensor | None, *parts: Tensor) -> None:
        if out is not None:
            out.index_copy_(0, order, torch.stack(parts, -1).to(out.dtype).view(out.shape))

    assert call.weights is not None
    weights = call.weights[order, None]
    if call.d_weights is None:
        if call.bias is not None:
            product += call.bias[
                torch.searchsorted(starts[1:], torch.arange(len(order), device=order.device), right=True)
            ]
        gate, up = product.chunk(2, 1) if call.halves else (product[:, ::2], product[:, 1::2])
        store(call.pre, gate, up)
        store(call.out, gated(gate, up, gating) * weights)
        return
    assert call.pre is not None
    gate, up = call.pre[order].to(product.dtype).unflatten(1, (-1, 2)).unbind(2)
    value = gated(gate, up, gating)
    store(call.d_weights, (product * value).sum(1))
    store(call.hidden, value * weights)
    store(call.out, *_gated_backward(product * weights, gate, up, gating))


def sort(indices: Tensor, groups: Groups) -> None:
    experts, order = indices.flatten().sort(stable=True)
    groups.order.copy_(order)
    groups.starts.copy_(torch.searchsorted(experts, torch.arange(len(groups.starts), device=order.device)))


def combine(
    rows: Tensor,
    out: Tensor,
    start: Tensor | None = None,
    more: Tensor | None = None,
    bias: Tensor | None = None,
    indices: Tensor | None = None,
    weights: Tensor | None = None,
) -> None:
    rows = rows.to(torch.promote_types(rows.dtype, torch.float32))
    if bias is not None and indices is not None and weights is not None:
        rows = rows + weights.view(-1, 1) * bias[indices.flatten()]
    total = rows.unflatten(0, (len(out), -1)).sum(1)
    for term in (more, start):
        total = total if term is None else total + term
    out.copy_(total)
