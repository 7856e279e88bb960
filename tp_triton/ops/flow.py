"""How one call's tokens move: their chunks, and the steps that gather a chunk's input and reduce its output.

Under sequence parallelism, chunk c is slice c of every rank's tokens, rank after rank. Stripes are kept in that
*gathered order*, which token-wise work doesn't mind, so they are permuted only where they enter or leave a layer.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from tp_triton import trace
from tp_triton.comm import agreement
from tp_triton.comm.link import link_named
from tp_triton.comm.pipeline import Needed, Pipeline, Program, Transfer
from tp_triton.compute.matmul import PLAIN, matmul
from tp_triton.kernels.epilogue import Epilogue
from tp_triton.ops.options import Options
from tp_triton.schedule import chunks as schedule
from tp_triton.schedule import profiles
from tp_triton.schedule.cost import Work


class Chunk(NamedTuple):
    number: int
    own: slice  # its rows among the tokens that this rank holds
    rows: slice  # its rows in a stripe. The same, without sequence parallelism.


def matrix(x: Tensor) -> Tensor:
    """`[..., width]` as `[tokens, width]`. A GEMM rereads its operands, so one with no unit stride is copied."""
    x = x if x.dim() == 2 else x.reshape(prod(x.shape[:-1]), x.shape[-1])
    return x if 1 in x.stride() else x.contiguous()


def take(tensor: Tensor, rows: slice) -> Tensor:
    """`tensor[rows]`, without the host's cost of a view where that is all of it."""
    return tensor if rows.stop - rows.start == tensor.shape[0] else tensor[rows]


@lru_cache(maxsize=4096)
def _plan(
    work: Work, tokens: int, chunks: int | None, profile: str, backward: bool
) -> tuple[trace.ScheduleChoice, list[Chunk]]:
    if not work.sequence_parallel and (backward or work.layer == "column"):
        sizes: tuple[int, ...] = (tokens,)
        reason = "no chunk would have anything to hide"
    else:  # backward, the same pure function finds the order in which forward saved its stripes
        sizes, reason = schedule.plan(work, tokens, chunks, profiles.decode(profile) if profile else None)
    fan = work.ranks if work.sequence_parallel else 1
    edges = enumerate(pairwise(accumulate(sizes, initial=0)))
    pieces = [Chunk(number, slice(start, stop), slice(start * fan, stop * fan)) for number, (start, stop) in edges]
    return trace.ScheduleChoice(work.layer + " backward" * backward, sizes, reason), pieces


class Flow:
    def __init__(
        self,
        layer: str,
        like: Tensor,
        dtype: torch.dtype,
        options: Options,
        *,
        gated: bool = False,
        backward: bool = False,
        replicated: dict[str, Tensor | None] | None = None,
    ) -> None:
        """`like` has the shape of the layer's full-width side on this rank, and `dtype` is that of its GEMMs."""
        self.link = link_named(options.group)
        self.like, self.dtype, self.scattered = like, dtype, options.scattered
        self.fan = options.fan
        self.reduce_dtype = options.reduce_dtype or dtype
        self.pipeline = Pipeline(self.link.start, like.device)
        self.tokens = prod(like.shape[:-1]) * self.fan
        sizes = like.shape[-1], tuple(options.widths), options.ranks
        work = Work(layer, *sizes, gated, self.scattered, dtype.itemsize, self.reduce_dtype.itemsize)
        self.profile = options.profile
        choice, self.chunks = _plan(work, self.tokens // self.fan, options.chunks, self.profile, backward)
        trace.record(choice)
        facts = {
            "the shape of a rank's tokens": like.shape,
            "the dtypes": (dtype, self.reduce_dtype),
            "chunks": choice.sizes,
        }
        sliced = like if self.scattered and not backward else None
        agreement.compare(self.link, choice.layer, facts, replicated or {}, sliced)

    def run(self, program: Callable[[Chunk], Program], meanwhile: Callable[[], None] | None = None) -> None:
        overlaps = self.link.ranks > 1 and len(self.chunks) + (meanwhile is not None) > 1
        run = self.pipeline.run if overlaps else self.pipeline.run_serial
        run([program(chunk) for chunk in self.chunks], meanwhile)

    def matmul(self, a: Tensor, b: Tensor, out: Tensor, epilogue: Epilogue = PLAIN, b_up: Tensor | None = None) -> None:
        shared = self.pipeline.in_flight and not a.is_cpu
        matmul(a, b, out, epilogue, b_up, profiles.decode(self.profile).link_sms if shared else 0)

    def for_gathering(self, own: Tensor) -> Tensor:
        """Where all ranks' rows of `own` will be, once `gather` has been given each chunk of it."""
        return own.new_empty((self.tokens, own.shape[1])) if self.scattered else own

    def gather(self, own: Tensor, into: Tensor | None = None, needed: Needed = Needed.NEXT) -> Program:
        """Returns every rank's rows of this chunk."""
        if not self.scattered:
            return own
        into = own.new_empty((self.fan * own.shape[0], own.shape[1])) if into is None else into
        yield Transfer("all_gather", into, own.contiguous(), needed)
        return into

    def reduce(
        self,
        products: list[tuple[Tensor, Tensor]],
        out: Tensor,
        bias: Tensor | None = None,
        skip: Tensor | None = None,
        needed: Needed = Needed.LAST,
    ) -> Program:
        """`out = skip + bias + Σ a @ b`, summed over `products` and over the ranks.

        It empties `products`, so that a stripe which the caller has let go of is freed before the transfer.
        """
        alone, first = self.link.ranks == 1, self.link.rank == 0
        partial = out
        if not alone and (self.scattered or out.dtype != self.reduce_dtype):
            partial = out.new_empty((self.fan * out.shape[0], out.shape[1]), dtype=self.reduce_dtype)
        # Inside a 16-bit partial, the residual would be rounded again at every rank.
        skip_inside = alone or (not self.scattered and partial.itemsize > 2)
        epilogue = Epilogue(bias=bias, residual=skip if skip_inside else None) if first else PLAIN
        while products:
            self.matmul(*products.pop(), partial, epilogue)
            if products:
                epilogue = Epilogue(residual=partial)
        if alone:
            return
        total = partial
        if self.scattered:
            total = out if out.dtype == partial.dtype else partial.new_empty(out.shape)
        yield Transfer("reduce_scatter" if self.scattered else "all_reduce", total, partial, needed)
        if skip is not None and not skip_inside:
            torch.add(skip, total, out=out)
        elif total is not out:
            out.copy_(total)

    def weight_gradients(self, grad: Tensor, x: Tensor, d_weight: Tensor | None, d_bias: Tensor | None = None) -> None:
        if d_weight is not None:
            self.matmul(grad.t(), x, d_weight)
        if d_bias is not None:
            torch.sum(grad, 0, out=d_bias)

    def to_gathered_order(self, stripes: Sequence[Tensor]) -> list[Tensor]:
        order = self._order()
        return [matrix(stripe) if order is None else matrix(stripe).index_select(0, order) for stripe in stripes]

    def in_gathered_order(self, outs: Sequence[Tensor]) -> tuple[list[Tensor], Callable[[], None]]:
        """Buffers to fill in gathered order, and the call that then puts their rows into `outs`."""
        order = self._order()
        buffers = [matrix(out if order is None else torch.empty_like(out)) for out in outs]

        def restore() -> None:
            if order is not None:
                for out, buffer in zip(outs, buffers):
                    matrix(out).index_copy_(0, order, buffer)

        return buffers, restore

    def _order(self) -> Tensor | None:
        """Each gathered row's place in `[..., whole sequence]`, or None if that is where it is."""
        batch, length = prod(self.like.shape[:-2]), self.like.shape[-2] if self.scattered else 0
        if not length or not batch or batch == len(self.chunks) == 1:
            return None
        places = torch.arange(self.tokens, device=self.like.device).view(batch, self.fan, length)
        by_rank = places.transpose(0, 1).flatten(1)
        return torch.cat([by_rank[:, chunk.own].flatten() for chunk in self.chunks])
