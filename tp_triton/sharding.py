"""The one description of how a parameter splits, and the slicing that follows from it."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from tp_triton import private
from tp_triton.kernels.config import cdiv


def span(size: int, ranks: int, rank: int) -> range:
    """A rank's share of `size` things. It follows `torch.chunk`, as DTensor does, so the last shares can be empty."""
    step = cdiv(size, ranks)
    return range(min(rank * step, size), min((rank + 1) * step, size))


@dataclass(frozen=True)
class Split:
    """A parameter of global `shape`, cut along `dim`, or whole on every rank if that is None.

    `shape` may expose a head axis that the dense model's `dense_shape` lacks, so that cuts fall between heads.
    A `transposed` dense weight is stored `[in, out]`, as GPT-2 stores it. With `sections`, the dense rows are several
    tensors one after another, such as Q, K and V, and each index of the first axis holds that many rows of each.
    """

    shape: tuple[int, ...]
    dim: int | None = None
    dense_shape: tuple[int, ...] | None = None
    transposed: bool = False
    sections: tuple[int, ...] = ()
    placements: tuple[Placement] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "placements", (Replicate() if self.dim is None else Shard(self.dim),))

    def from_dense(self, dense: Tensor) -> Tensor:
        dense = dense.T if self.transposed else dense
        if self.sections:
            parts = dense.split([self.shape[0] * rows for rows in self.sections])
            dense = torch.cat([part.unflatten(0, (self.shape[0], -1)) for part in parts], 1)
        return dense.reshape(self.shape)

    def to_dense(self, whole: Tensor) -> Tensor:
        shape = self.dense_shape or self.shape
        if self.sections:
            whole = torch.cat([part.flatten(0, 1) for part in whole.split(list(self.sections), 1)])
        return whole.reshape(shape[::-1]).T.contiguous() if self.transposed else whole.reshape(shape)

    def slice(self, whole: Tensor, ranks: int, rank: int) -> Tensor:
        if self.dim is None:
            return whole
        share = span(self.shape[self.dim], ranks, rank)
        return whole.narrow(self.dim, share.start, len(share))

    def describes(self, tensor: Tensor) -> bool:
        """Whether `tensor` is a DTensor that is placed this way."""
        return isinstance(tensor, DTensor) and tensor.placements == self.placements

    def distribute(self, whole: Tensor, mesh: DeviceMesh | None) -> Tensor:
        """A copy of this rank's slice, as a DTensor on the mesh's device. Nothing is sent."""
        if mesh is None:
            return whole.detach().clone(memory_format=torch.contiguous_format)
        piece = self.slice(whole.detach(), mesh.size(), mesh.get_local_rank())
        device = "meta" if whole.is_meta else mesh.device_type
        piece = torch.empty(piece.shape, dtype=piece.dtype, device=device).copy_(piece)
        outline = torch.empty(self.shape, device="meta")
        return DTensor.from_local(piece, mesh, self.placements, shape=outline.shape, stride=outline.stride())


def local(tensor: Tensor | None) -> Any:
    """This rank's part of a parameter, differentiably. None stays None."""
    return private.local_part(tensor) if isinstance(tensor, DTensor) else tensor
