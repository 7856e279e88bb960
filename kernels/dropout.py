"""Dropout whose seed is in device memory, so that ranks can share one without the host reading it."""

import triton
import triton.language as tl
from torch import Tensor

from tp_triton.kernels.config import cdiv
from tp_triton.kernels.launcher import launch

_BLOCK = 2048


@triton.jit
def dropout(
    x: tl.tensor, out: tl.tensor, seed: tl.tensor, size: tl.tensor, p: tl.tensor, scale: tl.tensor, BLOCK: tl.constexpr
) -> None:
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    # A Philox round gives four numbers. Each program has a key of its own, so 32-bit counters never wrap.
    first, second, third, fourth = tl.rand4x(tl.load(seed) + tl.program_id(0), tl.arange(0, BLOCK // 4))
    keep = tl.join(tl.join(first, second), tl.join(third, fourth)).reshape(BLOCK) >= p
    value = tl.load(x + offsets, offsets < size).to(tl.float32) * tl.where(keep, scale, 0.0)
    tl.store(out + offsets, value.to(out.dtype.element_ty), offsets < size)


def launch_dropout(x: Tensor, out: Tensor, seed: Tensor, p: float, scale: float) -> None:
    """`x` and `out` are contiguous, and `seed` is one int64."""
    launch(dropout, cdiv(x.numel(), _BLOCK), x.device, x, out, seed, x.numel(), p, scale, _BLOCK)
