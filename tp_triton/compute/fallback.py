"""Each kernel launcher again in plain PyTorch, for CPU tensors, and as each kernel's reference and stand-in.

Products are written with `out=`, which autocast leaves alone.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tp_triton.kernels.config import cdiv
from tp_triton.kernels.epilogue import Epilogue
from tp_triton.kernels.launch import Joined
from tp_triton.kernels.lora import Factors, Mask, padded
from tp_triton.kernels.loss import Labels

_PIECE, _LOSS_PIECE = 2**20, 2**19  # elements that are widened at a time


def activate(x: Tensor, activation: str | None) -> Tensor:
    if activation is None:
        return x
    return F.gelu(x, approximate="tanh") if activation == "gelu_tanh" else getattr(F, activation)(x)


def _activate_(x: Tensor, activation: str | None) -> None:
    if activation in ("relu", "silu"):
        getattr(F, activation)(x, inplace=True)
    elif activation is not None:
        F.gelu(x, approximate="tanh" if activation == "gelu_tanh" else "none", out=x)  # type: ignore[call-arg]


def activation_slope(grad: Tensor, x: Tensor, activation: str | None) -> Tensor:
    """At `x`, times `grad`."""
    if activation == "relu":
        return torch.ops.aten.threshold_backward(grad, x, 0)
    if activation == "silu":
        return torch.ops.aten.silu_backward(grad, x)
    return torch.ops.aten.gelu_backward(grad, x, approximate="tanh" if activation == "gelu_tanh" else "none")


def _product(a: Tensor, b: Tensor, bias: Tensor | None, dtype: torch.dtype, into: Tensor | None) -> Tensor:
    if a.dtype != dtype:
        a, b, bias = a.to(dtype), b.to(dtype), None if bias is None else bias.to(dtype)
    out = into if into is not None and into.dtype == dtype else a.new_empty((a.shape[0], b.shape[1]))
    torch.mm(a, b, out=out) if bias is None else torch.addmm(bias, a, b, out=out)
    if into is not None and out is not into:
        into.copy_(out)
    return out


def matmul(a: Tensor, b: Tensor, out: Tensor, e: Epilogue, b_up: Tensor | None, joined: Sequence[Joined] = ()) -> None:
    if (low := e.low) is not None:  # LoRA's term becomes a bias for each row

        def term(factor: Tensor | None, bias: Tensor | None) -> Tensor | None:
            return bias if factor is None else _product(low, factor, bias, _widest(a, out, e.residual), None)

        joined = [part._replace(bias=term(part.factor, part.bias)) for part in joined]
        e = e._replace(bias=term(e.factor, e.bias), up_bias=term(e.up_factor, e.up_bias))
    terms = [(part.a, part.b) for part in joined if part.a is not None]
    if terms and a.itemsize == 2 and (a.is_cpu or out.itemsize > 2):  # in one product, so that the sum is rounded once
        lefts, rights = zip((a, b), *terms)
        a, b, terms = torch.cat(lefts, 1), torch.cat(rights), []
    _matmul(a, b, out, e, b_up)
    for left, right in terms:
        torch.addmm(out, left, right, out=out) if out.dtype == a.dtype else out.add_(left @ right)
    for part in joined:
        if part.out is not None:
            _product(a, part.b, part.bias, a.dtype, part.out)


def _widest(*tensors: Tensor | None) -> torch.dtype:
    """A product that goes into something wider must not be rounded on its way there."""
    return max((t for t in tensors if t is not None), key=lambda t: t.itemsize).dtype


def _matmul(a: Tensor, b: Tensor, out: Tensor, e: Epilogue, b_up: Tensor | None) -> None:
    dtype = _widest(a, out, e.residual)
    if dtype != a.dtype and a.numel() > _PIECE and len(a) > 1 and e.pre is None:  # or `a` would be widened all at once
        for rows in (slice(len(a) // 2), slice(len(a) // 2, None)):
            added = {"residual": e.residual, "bias": e.bias, "up_bias": e.up_bias}
            own: dict[str, Any] = {name: t[rows] for name, t in added.items() if t is not None and t.dim() == 2}
            _matmul(a[rows], b, out[rows], e._replace(**own), b_up)
        return None
    if e.backward:
        return activation_backward(_product(a, b, e.bias, dtype, None), out, e)
    if e.residual is None and e.pre is None and b_up is None and (out.dtype == dtype or e.activation is None):
        _activate_(_product(a, b, e.bias, dtype, out), e.activation)
        return None
    value = activate(_product(a, b, e.bias, dtype, e.pre), e.activation)
    if b_up is not None:
        value = value * _product(a, b_up, e.up_bias, dtype, e.up)
    out.copy_(value if e.residual is None else value + e.residual)
    return None


def finish(partials: Tensor, up_partials: Tensor | None, out: Tensor, e: Epilogue, *_: object) -> None:
    """As `launch_finish`, in fp32."""

    def total(products: Tensor, bias: Tensor | None, saved: Tensor | None) -> Tensor:
        value = products.sum(0, dtype=torch.float32)
        value = value if bias is None else value.add_(bias)
        if saved is not None:
            saved.copy_(value)
        return value

    if e.backward:
        assert e.pre is not None
        return activation_backward(total(partials, None, None), out, e._replace(pre=e.pre.float()))
    value = activate(total(partials, e.bias, e.pre), e.activation)
    if up_partials is not None:
        value.mul_(total(up_partials, e.up_bias, e.up))
    out.copy_(value if e.residual is None else value.add_(e.residual))
    return None


def activation_backward(grad: Tensor, out: Tensor, e: Epilogue) -> None:
    assert e.pre is not None
    results = [out]
    hidden = activate(e.pre, e.activation)
    if e.up is not None:
        assert e.d_up is not None
        results.append(torch.mul(grad, hidden, out=e.d_up))
        grad, hidden = grad * e.up, hidden * e.up
    out.copy_(activation_slope(grad, e.pre, e.activation))
    if e.hidden is not None:
        e.hidden.copy_(hidden)
    if e.bias_grads is not None:
        for result, sums in zip(results, e.bias_grads):
            torch.sum(result, 0, dtype=sums.dtype, out=sums)


def _standardise(x: Tensor, eps: float, centre: bool) -> tuple[Tensor, Tensor]:
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    x = x - x.mean(1, keepdim=True) if centre else x
    scale = torch.rsqrt(x.square().mean(1, keepdim=True) + eps)
    return x * scale, scale


def norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    out: Tensor,
    eps: float,
    centre: bool,
    branch: Tensor | None = None,
    total: Tensor | None = None,
) -> None:
    value = _standardise(x if branch is None else torch.add(x, branch, out=total), eps, centre)[0] * weight
    out.copy_(value if bias is None else value + bias)


def norm_backward(
    d_out: Tensor,
    x: Tensor,
    weight: Tensor,
    d_skip: Tensor | None,
    dx: Tensor,
    d_parameters: Sequence[Tensor | None],
    eps: float,
    centre: bool,
    spare_sms: int = 0,
) -> None:
    unit, scale = _standardise(x, eps, centre)
    d_out = d_out.to(unit.dtype)
    grad = d_out * weight
    along = (grad * unit).mean(1, keepdim=True)
    grad = ((grad - grad.mean(1, keepdim=True) if centre else grad) - unit * along) * scale
    dx.copy_(grad if d_skip is None else grad + d_skip)
    for wanted, terms in zip(d_parameters, (d_out * unit, d_out)):
        if wanted is not None:
            wanted.copy_(terms.sum(0))


def rotary(
    q: Tensor,
    k: Tensor,
    q_out: Tensor,
    k_out: Tensor,
    positions: Tensor | None,
    length: int,
    head_dim: int,
    theta: float,
    direction: int,
) -> None:
    places = torch.arange(len(q), device=q.device) % length if positions is None else positions.flatten()
    rates = theta ** (-torch.arange(0, head_dim, 2, device=q.device, dtype=torch.float64) / head_dim)
    angles, wide = (direction * places)[:, None, None] * rates, torch.promote_types(q.dtype, torch.float32)
    cos, sin = angles.cos().to(wide), angles.sin().to(wide)
    for x, out in ((q, q_out), (k, k_out)):
        first, second = x.unflatten(1, (x.shape[1] // head_dim, 2, head_dim // 2)).unbind(2)
        out.copy_(torch.cat([first * cos - second * sin, second * cos + first * sin], 2).flatten(1))


def rotary_tables(
    q: Tensor,
    k: Tensor | None,
    q_out: Tensor,
    k_out: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    half: int,
    transposed: bool,
) -> None:
    wide = torch.promote_types(q.dtype, torch.float32)
    cos, sin = cos.unsqueeze(1).to(wide), sin.unsqueeze(1).to(wide)
    (cos_a, cos_b), (sin_a, sin_b) = [
        (t, t) if t.shape[3] == half else t.split_with_sizes([half] * 2, 3) for t in (cos, sin)
    ]
    upper, lower, sign = (sin_b, sin_a, 1) if transposed else (sin_a, sin_b, -1)
    for x, out in ((q, q_out), (k, k_out)):
        if x is not None and out is not None:
            sizes = [half, half, x.shape[3] - 2 * half]
            (first, second, rest), outs = x.split_with_sizes(sizes, 3), out.split_with_sizes(sizes, 3)
            torch.addcmul(first * cos_a, second, upper, value=sign, out=outs[0])
            torch.addcmul(second * cos_b, first, lower, value=-sign, out=outs[1])
            if sizes[2]:
                outs[2].copy_(rest)


def dropout(x: Tensor, out: Tensor, seed: Tensor, p: float, scale: float) -> None:
    """The mask is drawn on the CPU. `x` is on a GPU when a model's small copy is verified there."""
    generator = torch.Generator().manual_seed(int(seed))
    keep = torch.rand(x.shape, generator=generator, dtype=torch.float32, device="cpu") >= p
    torch.mul(x * keep.to(x.device), scale, out=out)


def pack(stacked: Tensor, diagonal: Tensor, layers: Sequence[Factors]) -> None:
    for (a, b, width, start, a_scale, b_scale), target in zip(layers, diagonal):
        target[:width].zero_()
        if a is not None:
            rows = stacked[start : start + padded(len(a))].zero_()
            rows[: len(a)].copy_(a.to(_wide(a)) * a_scale)
        if b is not None:
            target[:width, start : start + b.shape[1]].copy_(b.to(_wide(b)) * b_scale)


def _wide(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def kept(mask: Mask, inputs: int) -> Tensor:
    """`[tokens, inputs]`, as the kernel draws it: Philox 4x32 with ten rounds, in int64 that wraps round."""
    word, c0, c1 = 0xFFFFFFFF, mask.places[:, None], torch.arange(cdiv(inputs, 8), device=mask.places.device)
    c2, c3, k0, k1 = torch.full_like(c0, mask.stream), torch.zeros_like(c0), mask.seed, mask.seed >> 32
    for _ in range(10):
        one, other = c0 * 0xD2511F53, c2 * 0xCD9E8D57
        c0, c1, c2, c3 = ((other >> 32) ^ c1 ^ k0) & word, other & word, ((one >> 32) ^ c3 ^ k1) & word, one & word
        k0, k1 = k0 + 0x9E3779B9, k1 + 0xBB67AE85
    halves = [half for each in (c0, c1, c2, c3) for half in (each & 0xFFFF, each >> 16)]
    return torch.stack(halves, 2).flatten(1)[:, :inputs] >= mask.threshold


def masked(wide: Tensor, low: Tensor, a: Tensor, mask: Mask, result: str) -> None:
    dtype, step = _wide(low), max(1, len(wide) if wide.is_meta else _PIECE // max(1, wide.shape[1]))
    total = a.new_zeros(a.shape, dtype=dtype)
    for start in range(0, len(wide), step):
        rows = slice(start, start + step)
        keep = kept(mask._replace(places=mask.places[rows]), wide.shape[1])
        if result == "low":
            _product(wide[rows] * keep, a.T, None, dtype, low[rows])
        elif result == "a":
            total += _product(low[rows].T, wide[rows] * keep, None, dtype, None)
        else:
            wide[rows].add_(_product(low[rows], a, None, dtype, None).mul_(keep))
    if result == "a":
        a.copy_(total)


def loss_statistics(logits: Tensor, labels: Labels, cap: float | None, out: Tensor) -> None:
    for rows, x in _pieces(logits, cap):
        column, here = _targets(labels.column[rows], x)
        score = torch.where(here, x.gather(1, column), 0)
        if labels.share is not None:
            score = (1 - labels.smoothing) * score + labels.share * x.sum(1, keepdim=True)
        maximum = x.amax(1, keepdim=True).clamp(min=torch.finfo(out.dtype).min)
        torch.cat([maximum, (x - maximum).exp_().sum(1, keepdim=True), score], 1, out=out[rows])


def loss_gradient(
    logits: Tensor, labels: Labels, cap: float | None, normaliser: Tensor, d_loss: Tensor, out: Tensor
) -> None:
    for rows, x in _pieces(logits, cap):
        column, here = _targets(labels.column[rows], x)
        grad = (x - normaliser[rows, :1]).sub_(normaliser[rows, 1:]).exp_()
        grad.scatter_add_(1, column, here.to(grad.dtype) * (labels.smoothing - 1))
        if labels.share is not None:
            grad -= labels.share
        if cap is not None:
            grad *= 1 - (x / cap).square_()
        torch.mul(grad, d_loss[rows, None], out=out[rows])


def _pieces(logits: Tensor, cap: float | None) -> Iterator[tuple[slice, Tensor]]:
    """A few rows at a time, widened and capped. They may be views of `logits`."""
    step = len(logits) if logits.is_meta else max(1, _LOSS_PIECE // logits.shape[1])
    for start in range(0, len(logits), step):
        x = logits[rows := slice(start, start + step)].to(torch.promote_types(logits.dtype, torch.float32))
        yield rows, x if cap is None else (x / cap).tanh_().mul_(cap)


def _targets(column: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    """`[rows, 1]` each: an index that is safe to read, and whether it is the target."""
    safe = column.clamp(0, logits.shape[1] - 1)
    return safe[:, None], (safe == column)[:, None]
