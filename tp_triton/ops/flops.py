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
    adapters: Callable[[Inputs], Any] = lambda inputs: getattr(inputs, "adapters", None),
) -> None:
    """`operands` gives the input and the weight of each of `Work.products`, with True for an input made inside the op.

    Backward has a GEMM of the forward one's size for each of the two that gets a gradient, and the forward
    one again if the op `recomputes`. Each factor of an adapter counts as a weight.
    """

    def each(tensors: Sequence[Any], fields: Sequence[Any]) -> list[int]:
        work, shape, _ = describe(flat.unflatten(op.inputs, tensors), flat.unflatten(op.settings, fields))
        return [2 * prod(shape) * work.slices * prod(weight) for weight in work.products()]

    def factors(tensors: Sequence[Any], fields: Sequence[Any]) -> dict[int, tuple[int, int]]:
        """Those of A and of B, by the place of each weight that has an adapter."""
        inputs = flat.unflatten(op.inputs, tensors)
        if (held := adapters(inputs)) is None:
            return {}
        work, shape, _ = describe(inputs, flat.unflatten(op.settings, fields))
        found = {}
        for place, (weight, adapter) in enumerate(zip(work.weights(), held.each)):
            if adapter is not None:
                per_feature = 2 * prod(shape) * work.slices * adapter.a.shape[0]
                outputs = weight.outputs if work.layer == "column" else adapter.b.shape[0]  # the rows in use
                found[place] = per_feature * weight.inputs, per_feature * outputs
        return found

    def forward(tensors: Sequence[Any], save: bool, *fields: Any, **_: Any) -> int:
        return sum(each(tensors, fields)) + sum(a + b for a, b in factors(tensors, fields).values())

    def backward(
        grads: Any, tensors: Sequence[Any], saved: Any, needs: Any, again: bool, *fields: Any, **_: Any
    ) -> int:
        needed = flat.refilled(flat.unflatten(op.inputs, tensors), needs)
        wanted = operands(needed)
        total = sum(flops * (recomputes + sum(pair)) for flops, pair in zip(each(tensors, fields), wanted))
        for place, (a_flops, b_flops) in factors(tensors, fields).items():
            x, (a, b) = wanted[place][0], adapters(needed).each[place]
            total += a_flops * (x + a) + b_flops * ((x or a) + b)
        return total

    for name, formula in ((op.name, forward), (f"{op.name}_backward", backward)):
        register_flop_formula(getattr(torch.ops.tp_triton, name), get_raw=True)(formula)
