"""Mends for Triton's interpreter, which as shipped computes bf16 on bit patterns and truncates to it.

The kernels keep their arithmetic in fp32, so `tl.dot` and the two casts are all of bf16 that needs mending.
It also multiplies TF32 operands whole, where a GPU truncates them.
"""

from dataclasses import replace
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

    def create_dot(self: Any, a: Any, b: Any, acc: Any, precision: Any, *rest: Any) -> Any:
        if precision.name == "TF32" and a.dtype.scalar == tl.float32:
            a, b = (handle((value.data.view(np.int32) & -0x2000).view(np.float32), tl.float32) for value in (a, b))
        return dot(self, widened(a), widened(b), acc, precision, *rest)

    def patch_lang_tensor(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)  # Triton 3.6 calls int() on a 1-D array, which NumPy 2.4 refuses
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    launch, patch_lang = interpreter.GridExecutor.__call__, interpreter._patch_lang
    patched: set[str] = set()

    def patch_lang_once(function: Any) -> Any:
        """Triton patches its language again at every call of a device function, which takes half of our time."""
        if function.__module__ in patched:
            return None  # only a launch, which comes first, uses the result
        patched.add(function.__module__)
        return patch_lang(function)

    def quiet_launch(*arguments: Any, **keywords: Any) -> Any:
        patched.clear()
        with np.errstate(all="ignore"):  # a GPU overflows to infinity in silence, and the activations count on it
            return launch(*arguments, **keywords)

    # It widens every integer operation to look for overflow, which takes half its time, and then drops the verdict.
    options = interpreter.interpreter_builder.options
    interpreter.interpreter_builder.options = replace(options, sanitize_overflow=options.debug)
    builder.cast_impl = cast_impl
    builder.create_dot = create_dot
    interpreter._patch_lang_tensor = patch_lang_tensor
    interpreter._patch_lang = patch_lang_once
    interpreter.GridExecutor.__call__ = quiet_launch


if INTERPRETED:
    _mend()
