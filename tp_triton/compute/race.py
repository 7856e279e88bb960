"""One of our GEMM kernels against cuBLAS, in value and in time, on scratch buffers; and which of the two then runs."""

from collections.abc import Hashable
from contextlib import suppress
from functools import cache, partial
from math import gcd, prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tp_triton import private, timer
from tp_triton.compute import cublas, fallback, first_use
from tp_triton.compute.backend import forced_gemm
from tp_triton.compute.operands import WEIGHTS, Gemm, arranged
from tp_triton.compute.scratch import Scratch, difference, kind
from tp_triton.kernels.config import Card, Config, Problem, cdiv
from tp_triton.kernels.device import INTERPRETER, free_bytes, miscompiles_gemms
from tp_triton.kernels.launch import launch_gemm
from tp_triton.schedule import tables
from tp_triton.schedule.tables import Finding

MARGIN = 1.02  # a smaller lead is within a timing's spread
RACE_US = 20_000  # for the timed calls. The rest of 50 ms is for filling the buffers, the check and the table.
# A larger GEMM is raced at a part of its size. An H100 multiplies this much in a millisecond, and an A100 in two.
_FLOPS_AN_SM, _FP32_SLOWDOWN, _BYTES_AN_SM = 5e9, 10, 2**24


class Verdict(NamedTuple):
    ours: bool
    reason: str


def ruled_out(card: Card, is_meta: bool) -> str | None:
    """Why none of our GEMM kernels may run, plain or grouped."""
    if (forced := forced_gemm()) == "cublas":
        return "TP_TRITON_GEMM=cublas"
    if not forced and miscompiles_gemms(card) and not is_meta:
        return "Triton 3.6 can miscompile GEMMs for Blackwell"
    return None


def verdict(
    gemm: Gemm, problem: Problem, variant: Hashable, config: Config, card: Card, sms: int, forced: bool
) -> Verdict:
    """Whether our kernel runs. If it is `forced` to, it only has to be right. Raises what its launch raises."""
    name = f"{tables.gemm_key(card, problem, sms)}|{config}"
    found = first_use.finding(name, variant, partial(_measure, gemm, config, card, sms, forced))
    if found is None or found.fault or forced or (card is INTERPRETER and found.us is None):
        return by_value(found, forced)
    # Where it is given a bias, PyTorch passes its carve-out on to cuBLAS, whose time is then already on fewer SMs.
    free = card.sms if gemm.epilogue.bias is not None and not gemm.spare_sms else sms
    untimed = Verdict(by_rule(problem, card, sms), "not timed, so by the rule for this card")
    return as_before(name, _weight_kind(problem), by_time(found, "cuBLAS", card, free) or untimed)


def by_value(found: Finding | None, forced: bool) -> Verdict:
    """Where time does not count: the kernel is unchecked, or wrong, or has no rival."""
    if found is None:
        return Verdict(forced, "our kernel cannot be checked while a graph is captured")
    if found.fault:
        return Verdict(False, f"our kernel is wrong here: {found.fault}")
    return Verdict(True, "its values are checked")


def by_time(found: Finding, rival: str, card: Card, sms: int) -> Verdict | None:
    """None if the two were not timed."""
    if found.us is None or found.cublas_us is None:
        return None
    times = f"ours {found.us:.1f} us, {rival} {found.cublas_us:.1f} us{' on all SMs' if sms < card.sms else ''}"
    return Verdict(not cublas_wins(found.us, found.cublas_us, card, sms), f"measured: {times}")


def as_before(name: str, weight: Hashable, own: Verdict) -> Verdict:
    """A reentrant checkpoint's forward pass saves nothing and its second pass does, and they must round alike."""
    ours = _sides_taken(tables.loaded()).setdefault((name.replace("+save", ""), weight), own.ours)
    return own if ours == own.ours else Verdict(ours, f"as this product ran before, though here {own.reason}")


@cache
def _sides_taken(loaded: tables.Tables) -> dict[Hashable, bool]:
    return {}


def cublas_wins(us: float, cublas_us: float, card: Card, sms: int) -> bool:
    """Ours was timed on `sms` SMs and cuBLAS on all, since it cannot be told to leave any to a transfer.

    Before Hopper its blocks go to whichever SMs are free. From Hopper on they are persistent, one for each SM, and
    those that find theirs taken run after all the others, which doubles the time (pytorch/pytorch issue 143988).
    """
    if sms < card.sms:
        cublas_us *= 2 if card.capability >= 90 else card.sms / sms
    return cublas_us * MARGIN < us


def by_rule(problem: Problem, card: Card, sms: int) -> bool:
    """Public timings have Triton level with cuBLAS only for large 16-bit GEMMs on Hopper.

    With cuBLAS as 1, others' own Triton kernels reach 0.92 to 1.02 there (Triton's Gluon persistence tutorial), 0.78
    bare and 0.96 fused on an A100 (triton-vs-cublas-llm-benchmarks), 0.72 to 0.93 on a B200 (pytorch#178000), and 0.77
    in decoding on an RTX 4090 D (vllm#27433).

    Level is no gain, so ours must also save the epilogue's pass, or leave SMs to a transfer.
    """
    large = problem.itemsize == 2 and problem.aligned and min(problem[:3]) >= 1024
    return card.capability == 90 and large and (problem.epilogue != "none" or problem.ways > 1 or sms < card.sms)


def variant(gemm: Gemm, problem: Problem) -> Hashable:
    """What Triton compiles for besides the configuration, and the carve-out. The tokens are no part of it."""
    kinds = [(name, kind(tensor)) for name, tensor in gemm.tensors().items()]
    return _weight_kind(problem), problem[3:8], gemm.epilogue.padded, private.sm_carveout(), *kinds


def _weight_kind(problem: Problem) -> Hashable:
    """In a weight's gradient the tokens are K."""
    sides = problem[:2] if problem.layout == "TN" else (*problem[1:3], *problem.widths, *problem.depths)
    sides += (problem.rank,) if problem.rank else ()
    return tuple((min(side, 2), gcd(side, 16)) for side in sides)


def _measure(gemm: Gemm, config: Config, card: Card, sms: int, forced: bool, stored: Finding | None) -> Finding:
    if stored and stored.us is not None:
        return stored
    whole = _Sides.of(gemm)
    # On one SM, so that one block goes round its persistent loop for all the tiles.
    found = stored or Finding(_fault(_sample(gemm, whole.covering(gemm, config, card), card), config, 1))
    race = None if forced or torch.are_deterministic_algorithms_enabled() else timer.racer(gemm.a.device)
    flops = card.sms * _FLOPS_AN_SM / (_FP32_SLOWDOWN if gemm.a.itemsize > 2 else 1)
    sides = whole.within(gemm, flops, card.sms * _BYTES_AN_SM)
    if race and not found.fault and 2 * sides.nbytes(gemm) <= free_bytes(gemm.a.device):
        with suppress(torch.OutOfMemoryError):
            sample = _sample(gemm, sides, card)
            if fault := _fault(sample, config, sms):
                return Finding(fault)
            theirs = partial(cublas.matmul, sample, card.sms)
            theirs()  # its epilogue's pass compiles, and is checked
            return Finding(None, *race([partial(launch, sample, config, sms), theirs], RACE_US))
    return found


def is_affordable(card: Card, flops: float, nbytes: int) -> bool:
    """For a race in 16 bits."""
    return flops <= card.sms * _FLOPS_AN_SM and nbytes <= card.sms * _BYTES_AN_SM


def launch(gemm: Gemm, config: Config, sms: int) -> None:
    launch_gemm(*gemm[:5], gemm.problem, config, sms, gemm.joined)


def _fault(sample: Gemm, config: Config, sms: int) -> str | None:
    """The reference is cuBLAS's product in fp32, and PyTorch's epilogue on that."""
    launch(sample, config, sms)
    exact = sample.map(lambda name, t: t if name in ("a", "low", *WEIGHTS) else t.to(torch.float32, copy=True))
    for result in exact.results().values():
        result.fill_(torch.nan)  # they were copied from ours
    for each in (exact, *exact.other_outputs()):
        fallback.finish(*cublas.wide_products(each), each.out, each.epilogue)
    return difference(sample.results(), exact.results(), sample.problem.dtype)


class _Sides(NamedTuple):
    rows: tuple[int, ...]
    widths: tuple[int, ...]  # of each output
    depths: tuple[int, ...]  # of each term

    @classmethod
    def of(cls, gemm: Gemm) -> "_Sides":
        m, n, k, *_ = problem = gemm.problem
        return cls((m,), problem.widths or (n,), problem.depths or (k,))

    def nbytes(self, gemm: Gemm) -> int:
        """Of the stand-in, and in fp32 of the reference, its products and its temporaries."""
        (m, n, k), ways, itemsize = map(sum, self), 1 + (gemm.b_up is not None), gemm.a.itemsize
        matrices = sum(
            tensor.shape == gemm.out.shape for tensor in (gemm.out, *gemm.epilogue) if isinstance(tensor, Tensor)
        )
        k, products = k + gemm.problem.rank, 1 + len(gemm.terms) + len(gemm.up_terms)
        return (m + n * ways) * k * itemsize + m * n * (matrices * (itemsize + 4) + 4 * (products + 2))

    def covering(self, gemm: Gemm, config: Config, card: Card) -> "_Sides":
        """Sides that reach all of the kernel, whatever this call's own: whole and ragged tiles, and more steps over K
        than there are buffers. A weight's sides keep their remainders by 16, for which Triton compiles.
        """
        # The interpreter has no buffers to reuse, and pays by the step.
        tiles, steps = (1, 1) if card is INTERPRETER else (2, config.stages + 2)
        leasts = tiles * config.block_m, config.block_n, cdiv(steps * config.split_k, len(self.depths)) * config.block_k
        tokens = 2 if gemm.problem.layout == "TN" else 0

        def side(axis: int, size: int) -> int:
            if axis == tokens:
                return leasts[axis] + 3
            return size if size < 2 else leasts[axis] + (size % 16 or 16)

        return _Sides(*(tuple(side(axis, size) for size in sizes) for axis, sizes in enumerate(self)))

    def within(self, gemm: Gemm, flops: float, nbytes: int) -> "_Sides":
        """Halves the longest side until it fits, or all are under 512. Each keeps its remainder by 256, so the tiles
        end as they do in the real GEMM, and Triton launches the same compiled kernel.
        """
        sides, ways = self, 1 + (gemm.b_up is not None)
        while (2 * ways * prod(map(sum, sides)) > flops or sides.nbytes(gemm) > nbytes) and max(map(max, sides)) >= 512:
            name = max(sides._fields, key=lambda name: max(getattr(sides, name)))
            sides = sides._replace(**{name: tuple(size - size // 512 * 256 for size in getattr(sides, name))})
        return sides


def _sample(gemm: Gemm, sides: _Sides, card: Card) -> Gemm:
    """Random tensors in the GEMM's layouts. Products have unit variance, which is where the activations bend."""
    new, std = Scratch(gemm.a.device), max(1, sum(sides.depths)) ** -0.5
    rank = gemm.problem.rank
    stds = {"b": std, "b_up": std} | dict.fromkeys(("factor", "up_factor"), max(1, rank) ** -0.5)

    def drawn(fields: Any, n: int, k: int) -> Any:
        m, changes = sides.rows[0], {}
        for name, tensor in fields._asdict().items():
            if isinstance(tensor, Tensor):
                shapes = {"a": (m, k), "b": (k, n), "b_up": (k, n), "bias_grads": (len(tensor), n)}
                shapes |= {"low": (m, rank), "factor": (rank, n), "up_factor": (rank, n)}
                shape = shapes.get(name, (m, n)[-tensor.dim() :])
                changes[name] = new.like(tensor, shape, stds.get(name, 1.0))
        return fields._replace(**changes)

    count = 1 + len(gemm.joined)
    first, *others = zip(*(side * (count // len(side)) for side in (sides.widths, sides.depths)))
    joined = tuple(drawn(part, *sizes) for part, sizes in zip(gemm.joined, others))
    return arranged(drawn(gemm, *first)._replace(epilogue=drawn(gemm.epilogue, *first), joined=joined), card)
