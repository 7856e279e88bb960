"""This rank's GEMM work, for PyTorch's `FlopCounterMode`, which sees an op and not the kernels inside it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.flop_counter import register_flop_formula

from tp_triton.ops.options import Options


class Product(NamedTuple):
    """A forward GEMM. Backward has one of the same size for each of its two operands that gets a gradient."""

    flops: int
    operand: int | None  # a place among the op's inputs; None for a stripe inside it, which always gets one
    weight: int


Products = Callable[[Sequence[Any], Options], list[Product]]


def count(name: str, products: Products) -> None:
    def forward(inputs: Sequence[Any], save: bool, *fields: Any, **_: Any) -> int:
        return sum(product.flops for product in products(inputs, Options(*fields)))

    def backward(grads: Any, inputs: Sequence[Any], saved: Any, needs: list[bool], *fields: Any, **_: Any) -> int:
        found = products(inputs, Options(*fields))
        return sum(flops * ((operand is None or needs[operand]) + needs[weight]) for flops, operand, weight in found)

    for op, formula in ((name, forward), (f"{name}_backward", backward)):
        register_flop_formula(getattr(torch.ops.tp_triton, op), get_raw=True)(formula)
