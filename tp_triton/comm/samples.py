"""Samples of tensors that all ranks must have alike. They reach the host without making it wait, and are read later."""

import zlib
from functools import cache
from math import gcd
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

FLOATS, INTEGERS = 2**14, 2**20  # the most elements in a sample
_PROJECTIONS = 8
_LARGEST = 65504.0  # a mask's minus infinity would drown all else


class Digest(NamedTuple):
    """A few numbers that stand for a sample. They survive JSON."""

    layout: str
    sums: list[float]  # of floats, random projections; of integers, a checksum
    slack: float  # how far rounding alone may move them
    flat: bool  # each row holds one value

    def matches(self, other: "Digest") -> bool:
        distance = np.sqrt(np.mean(np.square(np.subtract(self.sums, other.sums))))
        return self.layout == other.layout and distance <= max(self.slack, other.slack)


class Sample:
    """All of a small tensor, or evenly spaced elements of a large one. Each `turn` starts at another element."""

    def __init__(self, tensor: Tensor, turn: int) -> None:
        tensor, count = tensor.detach(), tensor.numel()
        self.layout = f"{list(tensor.shape)} {tensor.dtype}"
        # GPUs can round work that every rank repeats in ways of their own, as cuDNN's algorithms and atomics do.
        self.tolerance = 2**-13 if tensor.is_cpu and tensor.itemsize > 2 else 2**-5
        if count > (most := FLOATS if tensor.is_floating_point() else INTEGERS):
            stride = count // most + 1
            while gcd(stride, tensor.shape[-1]) > 1:  # or it would meet only some of the features
                stride += 1
            tensor = tensor.take(torch.arange(turn % stride, count, stride, device=tensor.device))
        self.values, self.arrival = _to_host(tensor)

    def digest(self) -> Digest:
        if self.arrival is not None:
            self.arrival.synchronize()
        values = self.values.resolve_conj().resolve_neg()
        if not values.is_floating_point():
            return Digest(self.layout, [zlib.crc32(values.numpy().tobytes()), *[0] * (_PROJECTIONS - 1)], 0, False)
        numbers = np.nan_to_num(values.double().numpy()).clip(-_LARGEST, _LARGEST)
        flat = not (numbers.ndim and np.diff(numbers).any())
        numbers = numbers.ravel()
        # A projection on random directions moves by about the distance between two samples.
        sums = np.einsum("ij,j->i", _directions()[:, : len(numbers)], numbers)
        return Digest(self.layout, sums.tolist(), self.tolerance * float(np.sqrt(np.square(numbers).sum())), flat)


def _to_host(tensor: Tensor) -> tuple[Tensor, Any]:
    """A copy, and on CUDA the event after which it can be read."""
    copy = tensor.to("cpu", non_blocking=tensor.is_cuda, copy=True)
    return copy, torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None


@cache
def _directions() -> Any:
    return np.random.RandomState(0).standard_normal((_PROJECTIONS, FLOATS))
