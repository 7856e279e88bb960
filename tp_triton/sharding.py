"""The one description of how a parameter splits, and the slicing that follows from it."""

from dataclasses import dataclass, field
from math import prod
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
    """A parameter of global `shape`, sharded along `dim`, or replicated if that is None.

    `shape` may have several axes for the one, `axis`, of the dense model's `dense_shape`, so that shards end between
    heads. A `transposed` dense weight is stored `[in, out]`, as GPT-2 stores it, and `axis` is that of `[out, in]`.
    With `sections`, the dense rows are several tensors one after another, such as Q, K and V, and each index of the
    first axis holds that many rows of each.

    Layers describe their parameters with all such axes, as `dense_shapes=False` keeps them. `lay_out` takes them off
    where it can, and the split that it returns keeps the first one as `axes`.
    """

    shape: tuple[int, ...]
    dim: int | None = None
    dense_shape: tuple[int, ...] | None = None
    transposed: bool = False
    sections: tuple[int, ...] = ()
    axis: int = 0
    axes: "Split | None" = field(default=None, repr=False, compare=False)
    placements: tuple[Placement] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "placements", (Replicate() if self.dim is None else Shard(self.dim),))

    @property
    def with_axes(self) -> "Split":
        """The parameter as it is with `dense_shapes=False`."""
        return self if self.axes is None else self.axes

    @property
    def is_used_in_slices(self) -> bool:
        """Whether it is the replicated bias of a sharded weight."""
        return self.dim is None and self.with_axes.dim is not None

    def used_slice(self, bias: Tensor, ranks: int, rank: int) -> Tensor:
        """What a rank would hold of such a bias with `dense_shapes=False`."""
        return self.with_axes.slice(self.with_axes.from_dense(bias), ranks, rank)

    def in_dense_shape(self, ranks: int) -> "Split | None":
        """A split of the dense shape that gives each rank the same values as this one. None if there is none."""
        if self.dense_shape is None:
            return self
        if self.dim is None:
            return Split(self.dense_shape, axes=self)
        if extra := len(self.shape) - len(self.dense_shape):
            count, *inner = self.shape[self.axis : self.axis + extra + 1]
            aligned = cdiv(count * prod(inner), ranks) == cdiv(count, ranks) * prod(inner)
            if ranks > 1 and (self.dim != self.axis or self.sections or not aligned):
                return None
        dim = self.axis if extra else self.dim
        return Split(self.dense_shape, 1 - dim if self.transposed else dim, axes=self)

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


def check_dense_shapes(dense_shapes: Any) -> None:
    if dense_shapes is not None and not isinstance(dense_shapes, bool):
        raise ValueError(f"dense_shapes must be True or False, or None for the default, not {dense_shapes!r}")


def lay_out(splits: dict[str, Split], ranks: int, dense_shapes: bool | None, owner: str) -> dict[str, Split]:
    """A module's splits as `dense_shapes` asks for them. A bias that would need an extra axis is replicated."""
    if dense_shapes is False:
        return splits
    found = {}
    for name, split in splits.items():
        if (flat := split.in_dense_shape(ranks)) is None and dense_shapes:
            raise ValueError(f"dense_shapes=True is not supported for {owner}: {_obstacle(split, ranks)}")
        if flat is None and name.endswith("bias") and split.dense_shape:
            flat = Split(split.dense_shape, axes=split)
        found[name] = flat or split
    return found


def _obstacle(split: Split, ranks: int) -> str:
    count = split.shape[split.axis]
    if split.sections or (split.dim != split.axis and count == 3):
        return "it holds all of Q, then all of K, then all of V, so a contiguous shard would mix up the heads"
    if split.dim != split.axis:
        return "it holds all of one tensor, then all of another, such as gate and up, so a plain shard cannot pair them"
    if len(split.dense_shape or ()) > 2:
        return f"its {count} pairs of gate and up do not split evenly over {ranks} ranks"
    return f"its {count} heads do not split evenly over {ranks} ranks, so a shard would end inside a head"


def local(tensor: Tensor | None) -> Any:
    """This rank's part of a parameter, differentiably. None stays None."""
    return private.local_part(tensor) if isinstance(tensor, DTensor) else tensor
