"""Each kernel launcher again in plain PyTorch, for CPU tensors and for the GEMMs that a table gives to cuBLAS.

Products are written with `out=`, which autocast leaves alone.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from tp_triton.kernels.epilogue import Epilogue


def activate(x: Tensor, activation: str | None) -> Tensor:
    if activation is None:
        return x
    return F.gelu(x, approximate="tanh") if activation == "gelu_tanh" else getattr(F, activation)(x)


def _activate_(x: Tensor, activation: str | None) -> None:
    if activation in ("relu", "silu"):
        getattr(F, activation)(x, inplace=True)
    elif activation is not None:
        F.gelu(x, approximate="tanh" if activation == "gelu_tanh" else "none", out=x)  # type: ignore[call-arg]


def _activation_backward(grad: Tensor, x: Tensor, activation: str | None) -> Tensor:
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


def matmul(a: Tensor, b: Tensor, out: Tensor, e: Epilogue, b_up: Tensor | None) -> None:
    dtype = out.dtype if out.itemsize > a.itemsize else a.dtype  # a wider output must not be rounded on its way there
    if e.backward:
        return activation_backward(_product(a, b, None, dtype, None), out, e)
    if e.residual is None and e.pre is None and b_up is None and (out.dtype == dtype or e.activation is None):
        _activate_(_product(a, b, e.bias, dtype, out), e.activation)
        return None
    value = activate(_product(a, b, e.bias, dtype, e.pre), e.activation)
    if b_up is not None:
        value = value * _product(a, b_up, e.up_bias, dtype, e.up)
    out.copy_(value if e.residual is None else value + e.residual)
    return None


def activation_backward(grad: Tensor, out: Tensor, e: Epilogue) -> None:
    assert e.pre is not None
    results = [out]
    hidden = activate(e.pre, e.activation)
    if e.up is not None:
        assert e.d_up is not None
        results.append(torch.mul(grad, hidden, out=e.d_up))
        grad, hidden = grad * e.up, hidden * e.up
    out.copy_(_activation_backward(grad, e.pre, e.activation))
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
    eps: float,
    centre: bool,
    spare_sms: int = 0,
) -> Tensor:
    unit, scale = _standardise(x, eps, centre)
    d_out = d_out.to(unit.dtype)
    grad = d_out * weight
    along = (grad * unit).mean(1, keepdim=True)
    grad = ((grad - grad.mean(1, keepdim=True) if centre else grad) - unit * along) * scale
    dx.copy_(grad if d_skip is None else grad + d_skip)
    return torch.stack([(d_out * unit).sum(0), d_out.sum(0)])


def dropout(x: Tensor, out: Tensor, seed: Tensor, p: float, scale: float) -> None:
    generator = torch.Generator().manual_seed(int(seed))
    keep = torch.rand(x.shape, generator=generator, dtype=torch.float32, device=x.device) >= p
    torch.mul(x * keep, scale, out=out)
