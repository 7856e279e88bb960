"""Random tensors that stand in for a call's own, and the comparison of what two implementations made of them."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

# The RMS error that a result may have, as a part of its own RMS. One element may be off by `_OUTLIER` times as much.
# They are several roundings wide: the question is whether a kernel was miscompiled, not how well it rounds.
_TOLERANCES = {"bfloat16": 2**-7, "tf32": 2**-7, "float16": 2**-9, "float32": 2**-13}
_OUTLIER = 8


def kind(tensor: Tensor | None) -> Hashable:
    """All that Triton compiles a kernel for, of one argument. `Scratch.like` keeps it."""
    if tensor is None:
        return None
    strides = [(stride == 1, stride % 8 == 0, stride % 16 == 0) for stride in tensor.stride()]
    return tensor.dtype, tensor.data_ptr() % 16 == 0, *strides


class Scratch:
    """Draws from a generator of its own, so the program's random numbers stay as they were.

    A `wide` one draws the same numbers and gives them in fp32, for the reference to work on.
    """

    def __init__(self, device: torch.device, wide: bool = False) -> None:
        self.device, self.wide = device, wide
        self.generator = torch.Generator(device).manual_seed(0)
        self.results: dict[str, Tensor] = {}

    def like(self, tensor: Tensor, shape: Sequence[int], std: float = 1.0) -> Tensor:
        """Of that shape, with the tensor's dtype and alignment, its order of dimensions and its strides modulo 64."""
        strides, extent = list(tensor.stride()), 1
        spread = [dim for dim, size in enumerate(shape) if size > 1]
        for dim in sorted(spread, key=lambda dim: (tensor.shape[dim] <= 1, strides[dim])):
            if tensor.shape[dim] <= 1:  # its stride means nothing, and a kernel may take it to be contiguous
                strides[dim] = extent
            elif strides[dim] > 1 or (extent > 1 and strides[dim]):
                strides[dim] = max(2, extent) + (strides[dim] - max(2, extent)) % 64
            extent = max(extent, shape[dim] * strides[dim])
        offset = tensor.data_ptr() % 16 // tensor.itemsize
        memory = torch.empty(offset + extent, dtype=tensor.dtype, device=self.device)
        drawn = memory.normal_(std=std, generator=self.generator).as_strided(tuple(shape), strides, offset)
        return drawn.float() if self.wide else drawn

    def rows(self, tensor: Tensor | None, count: int | None = None, result: str = "", std: float = 1.0) -> Any:
        """Like the tensor, with `count` rows or its own. It is one of the `results`, if it is given a name."""
        if tensor is None:
            return None
        drawn = self.like(tensor, tensor.shape if count is None else (count, *tensor.shape[1:]), std)
        if result:
            self.results[result] = drawn
        return drawn

    def integers(self, like: Tensor, shape: Sequence[int], low: int, high: int) -> Tensor:
        high = min(high, torch.iinfo(like.dtype).max)
        return torch.randint(low, high, tuple(shape), generator=self.generator, dtype=like.dtype, device=self.device)


def difference(ours: dict[str, Tensor], reference: dict[str, Tensor], precision: str) -> str | None:
    """What is wrong with our results, if anything. It overwrites the reference, which is in fp32.

    The tolerance is that of the arithmetic's `precision`, or of a result's own dtype if that is coarser.
    """
    faults = []
    for name, exact in reference.items():
        if not exact.numel():
            continue
        if not exact.is_floating_point():
            faults += [] if torch.equal(ours[name], exact) else [f"{name} differs"]
            continue
        tolerance = max(_TOLERANCES[precision], _TOLERANCES[str(ours[name].dtype).removeprefix("torch.")])
        size = torch.linalg.vector_norm(exact) / exact.numel() ** 0.5 + 1e-30
        error = torch.sub(exact, ours[name]).abs_()
        overall = torch.linalg.vector_norm(error) / exact.numel() ** 0.5 / size
        worst = error.div_(exact.abs_().add_(size)).max()
        rms, most = torch.stack([overall, worst]).tolist()
        if not (rms <= tolerance and most <= _OUTLIER * tolerance):  # so written that a NaN fails
            faults.append(f"{name} is off by {rms:.2g} of its size overall, and by {most:.2g} at worst")
    return "; ".join(faults) or None
