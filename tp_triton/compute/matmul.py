"""The one door to a GEMM. It looks a configuration up, and never times one."""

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
from tp_triton.compute import fallback, replay
from tp_triton.compute.backend import FALLBACK, TRITON, backend_for, dry_runs
from tp_triton.compute.operands import Operands, arranged
from tp_triton.kernels.config import Card, Config, Problem
from tp_triton.kernels.device import INTERPRETER, card_of
from tp_triton.kernels.epilogue import Epilogue
from tp_triton.kernels.launch import Joined, describe, launch_gemm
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
    if dry_runs and a.is_meta:
        dry_runs[-1].append((a, b, out, epilogue, b_up, spare_sms, joined))
    elif backend_for(a) is FALLBACK:
        if trace.open_traces:
            problem = describe(a, b, epilogue, b_up, joined)
            trace.record(trace.GemmChoice(problem, FALLBACK.name, None, 0, "CPU tensors"))
        fallback.matmul(a, b, out, epilogue, b_up, joined)
    else:
        fields = [a, b, out, b_up, *epilogue, *(field for part in joined for field in part)]
        tensors = [field if isinstance(field, Tensor) else None for field in fields]
        what = spare_sms, epilogue.activation, epilogue.backward, epilogue.padded
        operands = Operands(a, b, epilogue, b_up, joined)
        replay.run(replays, what, tensors, partial(_launch, operands, out, spare_sms))


def _launch(operands: Operands, out: Tensor, spare_sms: int) -> list[Tensor]:
    """It has no results but `out`."""
    a, b, epilogue, b_up, joined = arranged(operands, card := card_of(out.device))
    problem = describe(a, b, epilogue, b_up, joined)
    carveout = private.sm_carveout()
    sms = max(1, card.sms - spare_sms - carveout)
    for config, reason, table in _choices(problem, card, sms, tables.loaded()):
        if config is None:
            if any(t is not None and t.dtype != a.dtype for t in (out, epilogue.residual)):  # cuBLAS would widen `a`
                continue
            fallback.matmul(a, b, out, epilogue, b_up, joined)
            trace.record(trace.GemmChoice(problem, "cublas", None, sms, reason))
            return []
        if _uncompilable and table and (card, config, problem[3:]) in _uncompilable:
            continue
        try:
            launch_gemm(a, b, out, epilogue, b_up, problem, config, sms, joined)
        except OutOfResources:  # raised before anything is launched, and remembered by Triton
            continue
        except (TritonError, RuntimeError) as error:  # a compiler pass that fails raises the second
            if table is None or isinstance(error, torch.OutOfMemoryError | torch.AcceleratorError):
                raise
            _uncompilable.add((card, config, problem[3:]))
            warnings.warn(f"{config}, in the tuning table {table}, does not compile: {error}", stacklevel=2)
            continue
        if carveout:
            reason += f"; PyTorch's carve-out takes {carveout} SMs"
        trace.record(trace.GemmChoice(problem, TRITON.name, config, sms, reason))
        return []
    raise RuntimeError(f"no configuration for {problem} fits {card}")


@lru_cache(maxsize=4096)
def _choices(problem: Problem, card: Card, sms: int, loaded: tables.Tables) -> list[_Choice]:
    """In order of preference."""
    choices, beside = [], sms < card.sms
    if found := loaded.gemm(card, problem, sms):
        tuned, path = found
        # cuBLAS cannot be made to leave SMs free. It takes the carve-out as a hint, and under torch 2.11 `mm` omits it.
        if tuned.use_cublas and not beside:
            choices.append(_Choice(None, f"measured faster than our kernel, in {path}"))
        if tuned.config.fits(problem, card):
            choices.append(_Choice(tuned.config, f"tuned, in {path}", path))
    # Their verdicts on cuBLAS are left behind: another Triton comes with another torch, so both sides have changed.
    for point in loaded.starting_points(card, problem, sms):
        how = f" under Triton {point.triton}" * (point.triton != triton.__version__)
        how += (" beside a transfer" if point.beside else " on all SMs") * (point.beside != beside)
        choices.append(_Choice(point.config, f"tuned{how}, as a starting point, in {point.path}", point.path))
    # The interpreter pays by the step and has no limits to fit, so a real model's weights get the largest tiles.
    if card is INTERPRETER and min(problem.n, problem.k) >= 128 and max(problem.n, problem.k) > 512:
        rows = min(256, max(16, 1 << (problem.m - 1).bit_length()))
        choices.append(_Choice(Config(rows, 256, 256, 8, 1, tma=True), "large tiles for the interpreter"))
    return choices + [_Choice(config, "untuned default") for config in defaults(problem, card, sms)]
