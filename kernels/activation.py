"""Each activation and its slope, in fp32. `DTYPE` is the type of the result, and says how coarse a formula may be.

Callers that ignore the slope don't pay for it: the compiler drops it.
"""

from typing import Any

import triton
import triton.language as tl

from tp_triton.kernels.interpreter import INTERPRETED

ACTIVATIONS = ("gelu", "gelu_tanh", "relu", "silu")

_HAS_PTX = tl.constexpr(not INTERPRETED)
_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def activate(x: tl.tensor, NAME: tl.constexpr, DTYPE: tl.constexpr) -> Any:
    """Returns the activation of `x` and its derivative."""
    if NAME == "gelu":
        value, slope = _gelu(x, DTYPE)
    elif NAME == "gelu_tanh":
        value, slope = _gelu_tanh(x, DTYPE)
    elif NAME == "silu":
        gate = _sigmoid2(x * _LOG2_E)
        value = x * gate
        slope = gate + value * (1.0 - gate)
    else:
        tl.static_assert(NAME == "relu")
        value = tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL)
        slope = tl.where(x <= 0.0, 0.0, 1.0)
    return value, slope


@triton.jit
def _sigmoid2(z: tl.tensor) -> Any:
    """1 / (1 + 2^-z). A squared reciprocal root skips the range scaling that a division compiles to."""
    root = tl.rsqrt(1.0 + tl.exp2(-z))
    return root * root


@triton.jit
def _gelu(x: tl.tensor, DTYPE: tl.constexpr) -> Any:
    """max(x, 0) - a Φ(-a), with a = |x|. Past 16 the tail is zero, and the cap keeps infinity out of the product."""
    a = tl.minimum(tl.abs(x), 16.0, propagate_nan=tl.PropagateNan.ALL)
    if tl.float32 == DTYPE:
        tail = 0.5 - 0.5 * tl.erf(a * 0.7071067811865476)
    else:  # a fit of log2 Φ(-a): the GELU is within 1e-6, in a third of erf's instructions
        fit = -0.000487608938 * a + 0.00719426744
        fit = fit * a - 0.0521314332
        fit = fit * a - 0.459620264
        fit = fit * a - 1.15098221
        tail = tl.exp2(fit * a - 1.0000051)
    density = tl.exp2(a * a * (-0.5 * _LOG2_E) - 1.3257480647361595)  # the constant is log2 sqrt(2π)
    left_slope = tail - a * density
    value = tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL) - a * tail
    return value, tl.where(x < 0.0, left_slope, 1.0 - left_slope)


@triton.jit
def _gelu_tanh(x: tl.tensor, DTYPE: tl.constexpr) -> Any:
    """x (1 + tanh u) / 2, which is x sigmoid(2u)."""
    square = x * x
    if _HAS_PTX and tl.bfloat16 == DTYPE:  # good to 2^-11: finer than bf16, not than fp16
        u = x * (0.7978845608028654 + 0.035677408136300125 * square)
        tanh = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [u], tl.float32, is_pure=True, pack=1)
        gate = 0.5 + 0.5 * tanh
    else:
        gate = _sigmoid2(x * (2 * _LOG2_E * 0.7978845608028654 + 2 * _LOG2_E * 0.035677408136300125 * square))
    value = x * gate
    return value, gate + value * (1.0 - gate) * (2 * 0.7978845608028654 + 6 * 0.035677408136300125 * square)
