"""The steps that a layer writes a chunk's program in: gather its input, multiply, and reduce its output."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tp_triton.comm.link import Link
from tp_triton.comm.pipeline import Pipeline, Program, Transfer
from tp_triton.compute.matmul import PLAIN, matmul
from tp_triton.compute.operands import readable
from tp_triton.kernels.epilogue import Epilogue
from tp_triton.kernels.launch import Joined
from tp_triton.kernels.launcher import unrepeatable
from tp_triton.ops.tokens import Chunk, Tokens
from tp_triton.schedule.work import Needed


def _shares_sms(tensor: Tensor) -> bool:
    """Meta tensors stand for a GPU's."""
    return not tensor.is_cpu


class Flow:
    def __init__(
        self, link: Link, device: torch.device, tokens: Tokens, reduce_dtype: torch.dtype, beside: int = 0
    ) -> None:
        """`beside` is the schedule's."""
        self.link, self.tokens, self.reduce_dtype, self.beside = link, tokens, reduce_dtype, beside
        self.scattered = tokens.slices > 1
        self.pipeline = Pipeline(link, device)

    def run(self, program: Callable[[Chunk], Program], weights: Sequence[Callable[[], None]] | None = None) -> None:
        """Backward, each of `weights` computes one weight's gradient, over all the tokens."""
        beside, after = (weights[: self.beside], weights[self.beside :]) if weights else ((), ())
        gathers_for_weights = self.scattered and weights is not None
        overlaps = len(self.tokens.chunks) > 1 or beside or gathers_for_weights
        serial = self.link.ranks == 1 or self.link.serial or not overlaps
        if len(self.tokens.chunks) > 1 or not serial:  # a replay has one stream, and would hold every chunk's memory
            unrepeatable()
        run = self.pipeline.run_serial if serial else self.pipeline.run
        run([program(chunk) for chunk in self.tokens.chunks], beside)
        for step in after:
            step()

    def matmul(
        self,
        a: Tensor,
        b: Tensor,
        out: Tensor,
        epilogue: Epilogue = PLAIN,
        b_up: Tensor | None = None,
        joined: tuple[Joined, ...] = (),
    ) -> None:
        """A rank with an empty shard must call it too: it decides which communicator the waiting transfers take."""
        shared = self.pipeline.before_gemm() and _shares_sms(a)
        matmul(a, b, out, epilogue, b_up, self.link.profile.link_sms if shared else 0, joined)

    def readable(self, weight: Tensor) -> Tensor:
        """A weight as all of the call's chunks should read it."""
        return readable(weight, self.tokens.total)

    def for_gathering(self, held: Tensor) -> Tensor:
        """Where all ranks' rows of `held` will be, once `gather` has been given each chunk of it."""
        return held.new_empty((self.tokens.total, held.shape[1])) if self.scattered else held

    def gather(self, held: Tensor, into: Tensor | None = None, needed: Needed = Needed.NEXT) -> Program:
        """Returns every rank's rows of this chunk."""
        if not self.scattered:
            return held
        into = held.new_empty((self.tokens.slices * held.shape[0], held.shape[1])) if into is None else into
        yield Transfer("all_gather", into, held.contiguous(), needed)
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

        It empties `products`, so that a shard which the caller has let go of is freed before the transfer.
        """
        alone, first = self.link.ranks == 1, self.link.rank == 0
        partial = out
        if not alone and (self.scattered or out.dtype != self.reduce_dtype):
            partial = out.new_empty((self.tokens.slices * out.shape[0], out.shape[1]), dtype=self.reduce_dtype)
        # Inside a 16-bit partial, the residual would be rounded again at every rank.
        skip_inside = alone or (not self.scattered and partial.itemsize > 2)
        epilogue = Epilogue(bias=bias, residual=skip if skip_inside else None) if first else PLAIN
        self._add_up(products, partial, epilogue)
        products.clear()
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

    def _add_up(self, products: list[tuple[Tensor, Tensor]], out: Tensor, epilogue: Epilogue) -> None:
        first, *others = [(a, b) for a, b in products if len(b)] or products[:1]
        self.matmul(*first, out, epilogue, joined=tuple(Joined(b, a) for a, b in others))
