"""A GEMM's operands, and copies of them: where the kernel needs them laid out alike, or TMA would refuse them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from tp_triton.compute.backend import TRITON, backend_for
from tp_triton.kernels.config import SMALL_BATCH, Card, Problem, cdiv
from tp_triton.kernels.device import card_of
from tp_triton.kernels.epilogue import Epilogue
from tp_triton.kernels.launch import MOST_JOINED, Joined, describe, factors_of
from tp_triton.kernels.pitch import by_rows, repitched, tma_reads, transposed
from tp_triton.kernels.tilings import prefers_tma

# Copying an element takes an H100 about as long as multiplying it by 500 others at full rate. Scalar loads on small
# tiles are assumed to run at a fifth of that rate, so a copy pays from about 150 uses.
LEAST_USES = 256
WEIGHTS = ("b", "b_up", "factor", "up_factor")  # the fields that are on the right of a product


class Gemm(NamedTuple):
    """The arguments of one call of `matmul`."""

    a: Tensor
    b: Tensor
    out: Tensor
    epilogue: Epilogue
    b_up: Tensor | None = None
    spare_sms: int = 0
    joined: tuple[Joined, ...] = ()

    @property
    def problem(self) -> Problem:
        return describe(self.a, self.b, self.epilogue, self.b_up, self.joined)

    @property
    def terms(self) -> list[tuple[Tensor, Tensor]]:
        """The products that add up to `out`."""
        others = [(part.a, part.b) for part in self.joined if part.a is not None]
        return self._with_lora(self.b, self.epilogue.factor) + others

    @property
    def up_terms(self) -> list[tuple[Tensor, Tensor]]:
        """Those of a gated GEMM's second product."""
        return [] if self.b_up is None else self._with_lora(self.b_up, self.epilogue.up_factor)

    def _with_lora(self, b: Tensor, factor: Tensor | None) -> list[tuple[Tensor, Tensor]]:
        """LoRA's comes first. It is the smaller to round, and a large GEMM hides the reading of what it adds to."""
        low = self.epilogue.low
        return [(self.a, b)] if low is None or factor is None else [(low, factor), (self.a, b)]

    def other_outputs(self) -> list["Gemm"]:
        """Each of the `joined` outputs as a GEMM of its own."""
        return [
            Gemm(self.a, part.b, part.out, Epilogue(bias=part.bias, low=self.epilogue.low, factor=part.factor))
            for part in self.joined
            if part.out is not None
        ]

    def map(self, change: Callable[[str, Tensor], Tensor]) -> "Gemm":
        """With each tensor replaced by `change(its field's name, it)`."""

        def changed(fields: Any) -> Any:
            return fields._replace(**{n: change(n, t) for n, t in fields._asdict().items() if isinstance(t, Tensor)})

        return changed(self)._replace(epilogue=changed(self.epilogue), joined=tuple(map(changed, self.joined)))

    def rows(self, rows: slice) -> "Gemm":
        """The GEMM that gives those rows of the results."""
        return self.map(lambda name, tensor: tensor if name in WEIGHTS or "bias" in name else tensor[rows])

    def tensors(self) -> dict[str, Tensor]:
        fields = self._asdict() | self.epilogue._asdict()
        fields |= {f"{name} {i}": t for i, part in enumerate(self.joined, 2) for name, t in part._asdict().items()}
        return {name: t for name, t in fields.items() if isinstance(t, Tensor)}

    def results(self) -> dict[str, Tensor]:
        return {name: t for name, t in self.tensors().items() if name.split()[0] in ("out", *self.epilogue.written)}


def _refused(matrix: Tensor) -> bool:
    return matrix.itemsize == 2 and matrix.numel() > 0 and not tma_reads(matrix, transposed(matrix))


def readable(matrix: Tensor, uses: int) -> Tensor:
    """`matrix`, or a copy that TMA can read. For an operand of several GEMMs, each of which would make its own."""
    pays = uses >= LEAST_USES and _refused(matrix) and backend_for(matrix) is TRITON
    return repitched(matrix) if pays and prefers_tma(card_of(matrix.device)) else matrix


def arranged(given: Gemm, card: Card) -> Gemm:
    a, b, out, epilogue, b_up, spare_sms, joined = given
    if len(joined) > MOST_JOINED:
        raise ValueError(f"one launch reads up to {1 + MOST_JOINED} weights, not {1 + len(joined)}")
    lefts = [a, *(part.a for part in joined if part.a is not None)]
    rights = [b, *(part.b for part in joined), *(() if b_up is None else (b_up,))]
    summed, rows = len(lefts) > 1, len(a)
    columns = b.shape[1] if summed else sum(right.shape[1] for right in rights)
    # One refused operand is enough to rule TMA out, so all of them have to pay.
    refusals = [uses for side, uses in ((lefts, columns), (rights, rows)) if any(map(_refused, side))]
    if refusals and min(refusals) >= LEAST_USES and rows > SMALL_BATCH and prefers_tma(card):
        lefts, rights = ([repitched(m) if _refused(m) else m for m in side] for side in (lefts, rights))
    if len({right.stride() for right in rights}) > 1:
        rights = [by_rows(right) if summed else by_rows(right.T).T for right in rights]
    if epilogue.low is not None:
        first, *others = _laid_out(factors_of(epilogue, joined), transposed(rights[0]))
        epilogue = epilogue._replace(factor=first, up_factor=None if b_up is None else others[0])
        if not summed:
            joined = tuple(part._replace(factor=factor) for part, factor in zip(joined, others))
    if summed:
        lefts = [left if left.stride(1) == 1 else by_rows(left) for left in lefts]
        return Gemm(lefts[0], rights[0], out, epilogue, None, spare_sms, tuple(map(Joined, rights[1:], lefts[1:])))
    if not joined:
        return Gemm(lefts[0], rights[0], out, epilogue, None if b_up is None else rights[1], spare_sms)
    bias, *biases = _alike([epilogue.bias, *(part.bias for part in joined)], rights)
    parts = tuple(part._replace(b=right, bias=bias) for part, right, bias in zip(joined, rights[1:], biases))
    return Gemm(lefts[0], rights[0], out, epilogue._replace(bias=bias), None, spare_sms, parts)


def _laid_out(factors: list[Tensor], by_columns: bool) -> list[Tensor]:
    """With the same strides, and the same side contiguous as the weights that they follow along K."""
    if len({factor.stride() for factor in factors}) == 1 and transposed(factors[0]) == by_columns:
        return factors
    room = new_factors(factors[0], len(factors), len(factors[0]), max(f.shape[1] for f in factors), by_columns)
    return [room[place, :, : factor.shape[1]].copy_(factor) for place, factor in enumerate(factors)]


def new_factors(like: Tensor, count: int, rank: int, width: int, by_columns: bool) -> Tensor:
    """`[count, rank, width]`, of which TMA can read each matrix."""
    rows, columns = (cdiv(max(side, 1), 16) * 16 for side in (rank, width))
    room = like.new_empty((count, columns, rows)).mT if by_columns else like.new_empty((count, rows, columns))
    return room[:, :rank, :width]


def _alike(biases: Sequence[Tensor | None], weights: Sequence[Tensor]) -> Sequence[Tensor | None]:
    """All of them or none, with one stride."""
    if len({None if bias is None else bias.stride() for bias in biases}) == 1:
        return biases
    zeros = [weight.new_zeros(weight.shape[1]) for weight in weights]
    return [zero if bias is None else zero.copy_(bias) for zero, bias in zip(zeros, biases)]
