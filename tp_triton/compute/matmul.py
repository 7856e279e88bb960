"""The one door to a GEMM. It looks a configuration up, and never times one."""

from functools import lru_cache

from torch import Tensor
from triton.runtime.errors import OutOfResources

from tp_triton import trace
from tp_triton.compute import fallback
from tp_triton.compute.backend import FALLBACK, backend_for, dry_runs
from tp_triton.kernels.config import Card, Config, Problem
from tp_triton.kernels.device import INTERPRETER, card_of
from tp_triton.kernels.epilogue import Epilogue
from tp_triton.kernels.launch import describe, launch_gemm
from tp_triton.kernels.tilings import defaults
from tp_triton.schedule import tables

PLAIN = Epilogue()


def matmul(
    a: Tensor, b: Tensor, out: Tensor, epilogue: Epilogue = PLAIN, b_up: Tensor | None = None, spare_sms: int = 0
) -> None:
    """`out = epilogue(a @ b, a @ b_up)`, leaving `spare_sms` multiprocessors to the link."""
    if not out.numel():
        return
    if dry_runs and a.is_meta:
        dry_runs[-1].append((a, b, out, epilogue, b_up, spare_sms))
        return
    backend = backend_for(a)
    if backend is FALLBACK:
        if trace.open_traces:
            trace.record(trace.GemmChoice(describe(a, b, epilogue, b_up), FALLBACK.name, None, 0, "CPU tensors"))
        fallback.matmul(a, b, out, epilogue, b_up)
        return
    if b_up is not None and b_up.stride() != b.stride():  # the kernel takes one set of strides for the two
        b, b_up = (weight.T.contiguous().T for weight in (b, b_up))
    problem, card = describe(a, b, epilogue, b_up), card_of(a.device)
    sms = max(1, card.sms - spare_sms)
    # cuBLAS cannot leave the link its SMs, and was timed with an output of the operands' type.
    cublas_serves = not spare_sms and out.dtype == a.dtype
    for config, reason in _choices(problem, card, sms, tables.loaded()):
        if config is None:
            if cublas_serves:
                fallback.matmul(a, b, out, epilogue, b_up)
                trace.record(trace.GemmChoice(problem, "cublas", None, sms, reason))
                return
            continue
        try:
            launch_gemm(a, b, out, epilogue, b_up, problem, config, sms)
        except OutOfResources:  # raised before anything is launched, and remembered by Triton
            continue
        trace.record(trace.GemmChoice(problem, backend.name, config, sms, reason))
        return
    raise RuntimeError(f"no configuration for {problem} fits {card}")


@lru_cache(maxsize=4096)
def _choices(problem: Problem, card: Card, sms: int, loaded: tables.Tables) -> list[tuple[Config | None, str]]:
    """In order of preference. None stands for cuBLAS."""
    choices: list[tuple[Config | None, str]] = []
    if found := loaded.gemm(card, problem):
        tuned, path = found
        if tuned.use_cublas:
            choices.append((None, f"measured faster than our kernel, in {path}"))
        if tuned.config.fits(problem, card):
            choices.append((tuned.config, f"tuned, in {path}"))
    # The interpreter pays by the step and has no limits to fit, so a real model's weights get the largest tiles.
    if card is INTERPRETER and min(problem.n, problem.k) >= 128 and max(problem.n, problem.k) > 512:
        rows = min(256, max(16, 1 << (problem.m - 1).bit_length()))
        choices.append((Config(rows, 256, 256, 8, 1, tma=True), "large tiles for the interpreter"))
    return choices + [(config, "untuned default") for config in defaults(problem, card, sms)]
