"""The order of one call's tokens: their chunks, and where each chunk's rows lie.

Under sequence parallelism, chunk c is slice c of every rank's tokens, rank after rank. Shards are kept in that
*gathered order*, which token-wise work doesn't mind, so they are permuted only where they enter or leave a layer.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor


def matrix(x: Tensor) -> Tensor:
    """`[..., width]` as `[tokens, width]`. A GEMM rereads its operands, so one with no unit stride is copied."""
    x = x if x.dim() == 2 else x.reshape(prod(x.shape[:-1]), x.shape[-1])
    return x if 1 in x.stride() else x.contiguous()


def take(tensor: Tensor, rows: slice) -> Tensor:
    """`tensor[rows]`, without the host's cost of a view where that is all of it."""
    return tensor if rows.stop - rows.start == tensor.shape[0] else tensor[rows]


def take_any(tensor: Tensor | None, rows: slice) -> Tensor | None:
    return None if tensor is None else take(tensor, rows)


class Chunk(NamedTuple):
    number: int
    held: slice  # its rows among the tokens that this rank holds at full width
    rows: slice  # its rows in a shard. The same, without sequence parallelism.


def cut(sizes: Sequence[int], slices: int) -> list[Chunk]:
    edges = enumerate(pairwise(accumulate(sizes, initial=0)))
    return [Chunk(number, slice(start, stop), slice(start * slices, stop * slices)) for number, (start, stop) in edges]


class Tokens(NamedTuple):
    shape: Sequence[int]  # `[..., sequence]`, of those that this rank holds at full width
    slices: int  # how many ranks' tokens a shard has
    chunks: list[Chunk]

    @property
    def total(self) -> int:
        """Of a shard."""
        return prod(self.shape) * self.slices

    def to_gathered_order(self, shards: Sequence[Tensor]) -> list[Tensor]:
        order = self._order(shards)
        return [matrix(shard) if order is None else matrix(shard).index_select(0, order) for shard in shards]

    def in_gathered_order(self, outs: Sequence[Tensor]) -> tuple[list[Tensor], Callable[[], None]]:
        """Buffers to fill in gathered order, and the call that then puts their rows into `outs`."""
        order = self._order(outs)
        buffers = [matrix(out if order is None else torch.empty_like(out)) for out in outs]

        def restore() -> None:
            if order is not None:
                for out, buffer in zip(outs, buffers):
                    matrix(out).index_copy_(0, order, buffer)

        return buffers, restore

    def places(self, device: torch.device) -> Tensor:
        """Each gathered row's place in `[..., whole sequence]`."""
        places = torch.arange(self.total, device=device)
        if self._in_order():
            return places
        by_rank = places.view(prod(self.shape[:-1]), self.slices, self.shape[-1]).transpose(0, 1).flatten(1)
        return torch.cat([by_rank[:, chunk.held].flatten() for chunk in self.chunks])

    def held_places(self, device: torch.device, rank: int) -> Tensor:
        """Those of the tokens that a rank holds at full width."""
        places = torch.arange(self.total, device=device).view(prod(self.shape[:-1]), self.slices, self.shape[-1])
        return places[:, rank].contiguous().flatten()

    def _in_order(self) -> bool:
        return self.slices == 1 or not self.total or prod(self.shape[:-1]) == len(self.chunks) == 1

    def _order(self, shards: Sequence[Tensor]) -> Tensor | None:
        return None if self._in_order() or not shards else self.places(shards[0].device)
