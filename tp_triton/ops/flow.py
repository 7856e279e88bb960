"""The steps that a layer writes a chunk's program in: gather its input, multiply, and reduce its output."""

from collections.abc import Callable, Sequence
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from tp_triton.comm.link import Link
from tp_triton.comm.peer.buffer import ALIGNMENT, suits
from tp_triton.comm.pipeline import Pipeline, Program, Transfer
from tp_triton.compute.matmul import PLAIN, matmul
from tp_triton.compute.operands import readable
from tp_triton.kernels.config import cdiv
from tp_triton.kernels.epilogue import Epilogue
from tp_triton.kernels.launch import Joined
from tp_triton.kernels.launcher import unrepeatable
from tp_triton.ops.tokens import Chunk, Tokens, cut
from tp_triton.schedule.transports import IN_KERNEL_BYTES
from tp_triton.schedule.ways import Way
from tp_triton.schedule.work import Kind, Needed


def _shares_sms(tensor: Tensor) -> bool:
    """Meta tensors stand for a GPU's."""
    return not tensor.is_cpu


class Term(NamedTuple):
    """What LoRA adds to a GEMM: `low` times a factor for each product, or else what a later step adds to the result."""

    low: Tensor | None = None
    factors: Sequence[Tensor | None] = (None, None, None)
    add: Callable[[Tensor], None] | None = None


NO_TERM = Term()
Rest = Callable[[Tensor, Tensor | None], None]  # of a sum: it sets its first argument to the second plus its own terms


class Flow:
    def __init__(
        self, link: Link, device: torch.device, tokens: Tokens, reduce_dtype: torch.dtype, way: Way, beside: int = 0
    ) -> None:
        """`way` and `beside` are the schedule's."""
        self.link, self.tokens, self.reduce_dtype, self.way, self.beside = link, tokens, reduce_dtype, way, beside
        self._taken = 0  # bytes of the peer buffer
        self.scattered = tokens.slices > 1
        self.pipeline = Pipeline(link, device)

    def uncut(self) -> "Flow":
        """For work that has no transfer to hide. Under sequence parallelism, the chunks also set the tokens' order."""
        if self.scattered or len(self.tokens.chunks) <= 1:
            return self
        tokens = self.tokens._replace(chunks=cut([self.tokens.total], 1))
        return Flow(self.link, self.pipeline.device, tokens, self.reduce_dtype, self.way)

    def run(self, program: Callable[[Chunk], Program], weights: Sequence[Callable[[], None]] | None = None) -> None:
        """Backward, each of `weights` computes one weight's gradient, over all the tokens."""
        beside, after = (weights[: self.beside], weights[self.beside :]) if weights else ((), ())
        gathers_for_weights = self.scattered and weights is not None
        overlaps = len(self.tokens.chunks) > 1 or beside or gathers_for_weights
        self._taken = 0  # an earlier run has waited for its transfers, and launched all that reads their slots
        self.run_programs([program(chunk) for chunk in self.tokens.chunks], beside, bool(overlaps))
        for step in after:
            step()

    def run_programs(
        self, programs: Sequence[Program], beside: Sequence[Callable[[], None]] = (), overlaps: bool = True
    ) -> None:
        """One run of the pipeline. What earlier runs have left in the peer buffer stays."""
        serial = self.link.ranks == 1 or self.link.serial or not overlaps
        if len(programs) > 1 or not serial:  # a replay has one stream, and would hold every chunk's memory
            unrepeatable()
        (self.pipeline.run_serial if serial else self.pipeline.run)(programs, beside)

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
        matmul(a, b, out, epilogue, b_up, self.before_gemm(a), joined)

    def before_gemm(self, operand: Tensor) -> int:
        """Launches the transfers that will overlap with it. Returns how many SMs it has to leave them."""
        spare_sms = self.pipeline.before_gemm()
        return spare_sms if _shares_sms(operand) else 0

    def readable(self, weight: Tensor) -> Tensor:
        """A weight as all of the call's chunks should read it."""
        return readable(weight, self.tokens.total)

    def for_gathering(self, held: Tensor) -> Tensor:
        """Where all ranks' rows of `held` will be, once `gather` has been given each chunk of it."""
        return held.new_empty((self.tokens.total, held.shape[1])) if self.scattered else held

    def gather(self, held: Tensor, into: Tensor | None = None, needed: Needed = Needed.NEXT) -> Program:
        """Returns every rank's rows of this chunk. Without `into`, they may last only until the next `run`."""
        if not self.scattered:
            return held
        slot = self._slot("all_gather", shape := (self.tokens.slices * held.shape[0], held.shape[1]), held.dtype)
        if into is None:
            into = held.new_empty(shape) if slot is None else slot
        yield Transfer("all_gather", into, held.contiguous(), needed, slot)
        return into

    def reduce(
        self,
        products: list[tuple[Tensor, Tensor]],
        out: Tensor,
        bias: Tensor | None = None,
        skip: Tensor | None = None,
        needed: Needed = Needed.LAST,
        anywhere: bool = False,
        term: Term = NO_TERM,
        rest: Rest | None = None,
    ) -> Program:
        """`out = skip + bias + term + rest + Σ a @ b`, summed over `products` and over the ranks. Returns `out`.

        With `anywhere`, it may return a sum that lies in the peer buffer instead, and lasts until the next `run`.
        It empties `products`, so that a shard which the caller has let go of is freed before the transfer.
        """
        alone, first = self.link.ranks == 1, self.link.rank == 0
        kind: Kind = "reduce_scatter" if self.scattered else "all_reduce"
        shape, alike = (self.tokens.slices * out.shape[0], out.shape[1]), out.dtype == self.reduce_dtype
        partial = slot = self._slot(kind, shape, self.reduce_dtype)
        if partial is None:
            partial = out if alone or (alike and not self.scattered) else out.new_empty(shape, dtype=self.reduce_dtype)
        # Inside a 16-bit partial, the residual would be rounded again at every rank.
        skip_inside = alone or (not self.scattered and partial.itemsize > 2)
        epilogue = Epilogue(bias=bias, residual=skip if skip_inside else None) if first else PLAIN
        if rest is not None and not any(len(b) for _, b in products):  # of no width, and with no bias
            rest(partial, epilogue.residual)
        else:
            self.add_up(products, partial, epilogue, term)
            if rest is not None:
                rest(partial, partial)
        products.clear()
        if alone:
            return out
        total, adds = partial, skip is not None and not skip_inside
        if self.scattered:
            total = out if alike else partial.new_empty(out.shape)
        elif alike and not (adds or anywhere) and partial.nbytes <= IN_KERNEL_BYTES:
            total = out  # peer memory's kernel copies it out
        yield Transfer(kind, total, partial, needed, slot)
        if skip is not None and adds:
            return torch.add(skip, total, out=out)
        return total if total is out or (anywhere and alike) else out.copy_(total)

    def _slot(self, kind: Kind, shape: tuple[int, int], dtype: torch.dtype) -> Tensor | None:
        """The message's place in the peer buffer, or None if it goes by the process group. All ranks get the same."""
        if not self.way.peer or (peer := self.link.profile.peer) is None:
            return None
        offset, nbytes = self._taken, prod(shape) * dtype.itemsize
        if offset + nbytes > peer.nbytes or not suits(kind, nbytes, dtype, self.link.ranks):
            return None
        self._taken += cdiv(nbytes, ALIGNMENT) * ALIGNMENT
        return self.link.slot(offset, shape, dtype, self.pipeline.device)

    def add_up(
        self, products: list[tuple[Tensor, Tensor]], out: Tensor, epilogue: Epilogue = PLAIN, term: Term = NO_TERM
    ) -> None:
        """This rank's `out = epilogue(term + Σ a @ b)`. A term that is added later needs an epilogue that only adds."""
        first, *others = [(a, b) for a, b in products if len(b)] or products[:1]
        if term.low is not None:
            epilogue = epilogue._replace(low=term.low, factor=term.factors[0])
        self.matmul(*first, out, epilogue, joined=tuple(Joined(b, a) for a, b in others))
        if term.add is not None:
            term.add(out)
