"""Every GEMM goes through here: it finds our kernel's configuration, and runs that or cuBLAS, whichever is faster."""

import warnings
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton.errors import TritonError
from triton.runtime.errors import OutOfResources

from tp_triton import private, trace
from tp_triton.compute import cublas, fallback, first_use, race, replay
from tp_triton.compute.backend import FALLBACK, TRITON, backend_for, dry_runs, forced_gemm
from tp_triton.compute.operands import Gemm, arranged
from tp_triton.kernels.config import Card, Config, Problem
from tp_triton.kernels.device import INTERPRETER, card_of
from tp_triton.kernels.epilogue import Epilogue
from tp_triton.kernels.launch import Joined, launch_gemm
from tp_triton.kernels.tilings import defaults
from tp_triton.schedule import tables

PLAIN = Epilogue()
replays: replay.Replays = {}  # of single GEMMs, for the layers' calls that have none of their own
_uncompilable: set[tuple[Any, ...]] = set()  # Triton would try them again at every call


class _Choice(NamedTuple):
    config: Config | None  # None stands for cuBLAS
    reason: str
    table: Path | None = None


def matmul(
    a: Tensor,
    b: Tensor,
    out: Tensor,
    epilogue: Epilogue = PLAIN,
    b_up: Tensor | None = None,
    spare_sms: int = 0,
    joined: tuple[Joined, ...] = (),
) -> None:
    """`out = epilogue(a @ b, a @ b_up)`, leaving `spare_sms` SMs to the link, besides PyTorch's carve-out.

    Where weights are `joined`, none of them is empty.
    """
    if not out.numel():
        return
    gemm = Gemm(a, b, out, epilogue, b_up, spare_sms, joined)
    if dry_runs and a.is_meta:
        dry_runs[-1].append(gemm)
    elif backend_for(a) is FALLBACK:
        if trace.open_traces:
            trace.record(trace.GemmChoice(gemm.problem, FALLBACK.name, None, 0, "CPU tensors"))
        fallback.matmul(a, b, out, epilogue, b_up, joined)
    elif trace.this_thread.rehearsing:  # which must not be recorded for a replay
        _run(gemm)
    else:
        fields = [a, b, out, b_up, *epilogue, *(field for part in joined for field in part)]
        tensors = [field if isinstance(field, Tensor) else None for field in fields]
        what = spare_sms, epilogue.activation, epilogue.backward, epilogue.padded
        replay.run(replays, what, tensors, partial(_run, gemm))


def _run(gemm: Gemm) -> list[Tensor]:
    """It has no results but those among its arguments."""
    gemm = arranged(gemm, card := card_of(gemm.out.device))
    problem, carveout = gemm.problem, private.sm_carveout()
    sms = max(1, card.sms - gemm.spare_sms - carveout)
    config, reason = _try_ours(gemm, problem, card, sms)
    if config is None:
        cublas.matmul(gemm, sms)
    elif carveout:
        reason += f"; PyTorch's carve-out takes {carveout} SMs"
    trace.record(trace.GemmChoice(problem, TRITON.name if config else "cublas", config, sms, reason))
    return []


def _try_ours(gemm: Gemm, problem: Problem, card: Card, sms: int) -> tuple[Config | None, str]:
    """Launches our kernel and returns its configuration, or returns None if cuBLAS is to run. Either with a reason."""
    if why := race.ruled_out(card, gemm.a.is_meta):
        return None, why
    forced, variant = forced_gemm(), race.variant(gemm, problem)
    for config, reason, table in _choices(problem, card, sms, tables.loaded()):
        if config is None:
            if forced:
                continue
            return None, reason
        if (card, config, variant) in _uncompilable:
            continue
        try:
            if not (first_use.TRUSTING or gemm.a.is_meta):  # meta tensors are only compiled for
                verdict = race.verdict(gemm, problem, variant, config, card, sms, bool(forced))
                if not verdict.ours:
                    return None, verdict.reason
                reason += f"; {verdict.reason}"
            if not trace.this_thread.rehearsing:
                launch_gemm(*gemm[:5], problem, config, sms, gemm.joined)
            return config, reason + ("; TP_TRITON_GEMM=triton" if forced else "")
        except OutOfResources:  # raised before anything is launched
            _uncompilable.add((card, config, variant))
        except (TritonError, RuntimeError) as error:  # a compiler pass that fails raises the second
            if table is None or isinstance(error, torch.OutOfMemoryError | torch.AcceleratorError):
                raise
            _uncompilable.add((card, config, variant))
            warnings.warn(f"{config}, in the tuning table {table}, does not compile: {error}", stacklevel=2)
    raise RuntimeError(f"no configuration for {problem} fits {card}")


@lru_cache(maxsize=4096)
def _choices(problem: Problem, card: Card, sms: int, loaded: tables.Tables) -> list[_Choice]:
    """In order of preference."""
    choices, beside = [], sms < card.sms
    if found := loaded.gemm(card, problem, sms):
        tuned, path = found
        if tuned.use_cublas:
            choices.append(_Choice(None, f"measured faster than our kernel, in {path}"))
        if tuned.config.fits(problem, card):
            choices.append(_Choice(tuned.config, f"tuned, in {path}", path))
    # Their verdicts on cuBLAS are left behind: another Triton comes with another torch, so both sides have changed.
    for point in loaded.starting_points(card, problem, sms):
        how = f" under Triton {point.triton}" if point.triton != triton.__version__ else ""
        how += (" for overlap with a transfer" if point.beside else " on all SMs") * (point.beside != beside)
        choices.append(_Choice(point.config, f"tuned{how}, as a starting point, in {point.path}", point.path))
    # The interpreter pays by the step and has no limits to fit, so a real model's weights get the largest tiles.
    weight = problem.n, max(problem.m, problem.k) if problem.layout == "TN" else problem.k  # TN gives its gradient
    if card is INTERPRETER and min(weight) >= 128 and max(weight) > 512:
        rows = min(256, max(16, 1 << (problem.m - 1).bit_length()))
        choices.append(_Choice(Config(rows, 256, 256, 8, 1, tma=True), "large tiles for the interpreter"))
    return choices + [_Choice(config, "untuned default") for config in defaults(problem, card, sms)]
