"""This rank's GEMM work, for PyTorch's `FlopCounterMode`, which sees an op and not the kernels inside it."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import torch
from torch.utils.flop_counter import register_flop_formula

from tp_triton.ops import flat
from tp_triton.ops.library import Inputs, Op, Settings
from tp_triton.ops.parallel import Description


def count(
    op: Op[Inputs, Settings],
    describe: Callable[[Inputs, Settings], Description],
    operands: Callable[[Inputs], Sequence[tuple[Any, Any]]],
    recomputes: bool = False,
) -> None:
    """`operands` gives the input and the weight of each of `Work.weights`, with True for an input made inside the op.

    Backward has a GEMM of the forward one's size for each of the two that gets a gradient, and the forward
    one again if the op `recomputes`.
    """

    def each(tensors: Sequence[Any], fields: Sequence[Any]) -> list[int]:
        work, shape, _ = describe(flat.unflatten(op.inputs, tensors), flat.unflatten(op.settings, fields))
        return [2 * prod(shape) * work.slices * prod(weight) for weight in work.weights()]

    def forward(tensors: Sequence[Any], save: bool, *fields: Any, **_: Any) -> int:
        return sum(each(tensors, fields))

    def backward(
        grads: Any, tensors: Sequence[Any], saved: Any, needs: Any, again: bool, *fields: Any, **_: Any
    ) -> int:
        wanted = operands(flat.refilled(flat.unflatten(op.inputs, tensors), needs))
        return sum(flops * (recomputes + sum(pair)) for flops, pair in zip(each(tensors, fields), wanted))

    for name, formula in ((op.name, forward), (f"{op.name}_backward", backward)):
        register_flop_formula(getattr(torch.ops.tp_triton, name), get_raw=True)(formula)
