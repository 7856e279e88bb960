"""Mends for Triton's interpreter, which as shipped computes bf16 on bit patterns and truncates to it.

The kernels keep their arithmetic in fp32, so `tl.dot` and the two casts are all of bf16 that needs mending.
"""

from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

INTERPRETED: bool = triton.knobs.runtime.interpret


def _mend() -> None:
    from triton.runtime import interpreter

    builder, handle = interpreter.InterpreterBuilder, interpreter.TensorHandle
    cast, dot, patch_tensor = builder.cast_impl, builder.create_dot, interpreter._patch_lang_tensor

    def widened(value: Any) -> Any:
        if value.dtype.scalar == tl.bfloat16:
            return handle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
        if value.dtype.scalar == tl.float16:  # already right, but NumPy has no fast fp16 product
            return handle(value.data.astype(np.float32), tl.float32)
        return value

    def cast_impl(self: Any, source: Any, target: Any) -> Any:
        if target.scalar != tl.bfloat16:
            return cast(self, widened(source), target)
        rounded = torch.from_numpy(widened(source).data.astype(np.float32)).bfloat16()
        return handle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    def patch_lang_tensor(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)  # Triton 3.6 calls int() on a 1-D array, which NumPy 2.4 refuses
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    builder.cast_impl = cast_impl
    builder.create_dot = lambda self, a, b, *rest: dot(self, widened(a), widened(b), *rest)
    interpreter._patch_lang_tensor = patch_lang_tensor
    # A GPU overflows to infinity in silence, and the activations count on it.
    interpreter.GridExecutor.__call__ = np.errstate(all="ignore")(interpreter.GridExecutor.__call__)


if INTERPRETED:
    _mend()
