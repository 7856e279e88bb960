"""The one door to a grouped GEMM. At first use our kernel is checked, and raced against PyTorch's where that exists."""

from collections.abc import Hashable
from contextlib import suppress
from functools import partial
from math import gcd

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from tp_triton import private, timer, trace
from tp_triton.compute import first_use, grouped_torch, race
from tp_triton.compute.backend import FALLBACK, TRITON, backend_for, dry_runs, forced_gemm
from tp_triton.compute.race import Verdict
from tp_triton.compute.scratch import Scratch, difference, kind
from tp_triton.kernels.config import Card, Config, Problem, cdiv
from tp_triton.kernels.device import INTERPRETER, card_of, free_bytes
from tp_triton.kernels.grouped import Grouped, Groups, launch_grouped, tilings
from tp_triton.schedule import tables
from tp_triton.schedule.tables import Finding

_uncompilable: set[Hashable] = set()  # Triton would try them again at every call


def grouped(call: Grouped) -> None:
    if not (call.out.numel() and call.a.numel() and call.b.numel()):
        for name in call.written:
            getattr(call, name).zero_()
        return
    if dry_runs and call.a.is_meta:
        dry_runs[-1].append(call)
        return
    problem, card = call.problem, card_of(call.a.device)
    sms = max(1, card.sms - call.spare_sms - private.sm_carveout())
    config, reason = (None, "CPU tensors") if backend_for(call.a) is FALLBACK else _try_ours(call, problem, card, sms)
    if config is None and not trace.this_thread.rehearsing:
        grouped_torch.grouped(call)
    trace.record(trace.GemmChoice(problem, TRITON.name if config else FALLBACK.name, config, sms, reason))


def _try_ours(call: Grouped, problem: Problem, card: Card, sms: int) -> tuple[Config | None, str]:
    """Launches our kernel and returns its configuration, or returns None if PyTorch is to run. Either with a reason."""
    if why := race.ruled_out(card, call.a.is_meta):
        return None, why
    forced, choices = forced_gemm(), [(config, "untuned default") for config in tilings(call, card)]
    if found := tables.loaded().gemm(card, problem, sms):
        tuned, path = found
        if tuned.use_cublas and not forced and grouped_torch.has_kernel(call):
            return None, f"measured faster than our kernel, in {path}"
        if tuned.config.fits(problem, card) and not tuned.config.tma and tuned.config.split_k == 1:
            choices.insert(0, (tuned.config, f"tuned, in {path}"))
    variant = _variant(call, problem)
    for config, reason in choices:
        if (card, config, variant) in _uncompilable:
            continue
        try:
            if not (first_use.TRUSTING or call.a.is_meta):
                verdict = _verdict(call, problem, variant, config, card, sms, bool(forced))
                if not verdict.ours:
                    return None, verdict.reason
                reason += f"; {verdict.reason}"
            if not trace.this_thread.rehearsing:
                launch_grouped(call, config, sms)
            return config, reason
        except OutOfResources:  # raised before anything is launched
            _uncompilable.add((card, config, variant))
    raise RuntimeError(f"no configuration for {problem} fits {card}")


def _variant(call: Grouped, problem: Problem) -> Hashable:
    """What Triton compiles for besides the configuration. The tokens are no part of it."""
    picks = len(call.groups.order)
    shares = [picks // len(tensor) for tensor in (call.a, call.b) if tensor.dim() == 2]
    kinds = [(name, kind(tensor)) for name, tensor in call.tensors().items() if "weights" not in name]
    return problem[3:8], call.halves, call.gating, *shares, *(gcd(side, 32) for side in call.stack.shape[1:]), *kinds


def _verdict(
    call: Grouped, problem: Problem, variant: Hashable, config: Config, card: Card, sms: int, forced: bool
) -> Verdict:
    name = f"{tables.gemm_key(card, problem, sms)}|{config}"
    found = first_use.finding(name, variant, partial(_measure, call, config, card, sms, forced))
    if found is None or found.fault or forced or not grouped_torch.has_kernel(call):
        return race.by_value(found, forced)
    untimed = Verdict(True, "not timed, and it makes fewer passes over memory than PyTorch's")
    return race.as_before(name, call.stack.shape, race.by_time(found, "PyTorch's", card, sms) or untimed)


def _measure(call: Grouped, config: Config, card: Card, sms: int, forced: bool, stored: Finding | None) -> Finding:
    if stored and stored.us is not None:
        return stored
    # On one SM, so that one block goes round its persistent loop for all the tiles.
    found = stored or Finding(_fault(_covering(call, config, card), config, 1))
    may_race = grouped_torch.has_kernel(call) and not (forced or torch.are_deterministic_algorithms_enabled())
    if may_race and not found.fault and (racer := timer.racer(call.a.device)):
        experts, tokens, nbytes = _affordable(call, card)
        with suppress(torch.OutOfMemoryError):
            if 2 * nbytes <= free_bytes(call.a.device):
                drawn = sample(call, call.a.device, experts, tokens)
                if fault := _fault(drawn, config, sms):
                    return Finding(fault)
                rivals = [partial(launch_grouped, drawn, config, sms), partial(grouped_torch.grouped, drawn)]
                rivals[1]()
                return Finding(None, *racer(rivals, race.RACE_US))
    return found


def _fault(drawn: Grouped, config: Config, sms: int) -> str | None:
    """The reference is PyTorch's, expert by expert, in fp32."""
    launch_grouped(drawn, config, sms)
    exact = drawn.map(lambda _, tensor: tensor.to(torch.float32, copy=True))
    for result in exact.results().values():
        result.fill_(torch.nan)  # they were copied from ours
    grouped_torch.grouped(exact)
    ours, expected = drawn.results(), exact.results()
    if drawn.is_gradient:  # each on a scale of its own, since their picks differ in number
        ours, expected = ({f"expert {n}": each for n, each in enumerate(one["out"])} for one in (ours, expected))
    return difference(ours, expected, drawn.problem.dtype)


def _covering(call: Grouped, config: Config, card: Card) -> Grouped:
    """Whole and ragged tiles, more steps over K than there are buffers, and an expert with no picks."""
    tiles, steps = (1, 1) if card is INTERPRETER else (2, config.stages + 2)  # the interpreter pays by the step
    rows, depth = tiles * config.block_m, steps * config.block_k
    widest = max(config.block_m, config.block_n)
    leasts, picks = ((widest, widest), depth) if call.is_gradient else ((depth, config.block_n), rows)
    sides = [least + (size % 32 or 32) for least, size in zip(leasts, call.stack.shape[1:])]
    experts = min(3, len(call.stack))
    return sample(call, call.a.device, experts, cdiv(2 * picks + 3, _top_k(call)), sides, unused=1)


def _affordable(call: Grouped, card: Card) -> tuple[int, int, int]:
    """Experts and tokens for a race, with as many picks for each expert as can be had; and the bytes that it takes."""
    (experts, rows, columns), top_k = call.stack.shape, _top_k(call)
    tokens = len(call.groups.order) // top_k
    while True:
        flops = 2 * tokens * top_k * rows * columns
        nbytes = 6 * experts * rows * columns + 24 * tokens * top_k * (rows + columns)  # with fp32 copies, in order too
        if race.is_affordable(card, flops, nbytes) or experts == tokens == 1:
            return experts, tokens, nbytes
        experts, tokens = cdiv(experts, 2), cdiv(tokens, 2)


def _top_k(call: Grouped) -> int:
    """Or 1, if every matrix has a row for each pick."""
    return max(len(call.groups.order) // len(tensor) for tensor in (call.a, call.b) if tensor.dim() == 2)


def sample(
    call: Grouped,
    device: torch.device,
    experts: int | None = None,
    tokens: int | None = None,
    sides: list[int] | None = None,
    unused: int | None = None,
) -> Grouped:
    """Random tensors in the call's layouts, evenly routed to the first `experts` but for the `unused` one.

    Products have unit variance, which is where the activations bend; or a clamp's limit as their deviation.
    """
    new, top_k, stack = Scratch(device), _top_k(call), call.stack
    experts, (rows, columns) = experts or len(stack), sides or stack.shape[1:]
    picks = top_k * tokens if tokens else len(call.groups.order)
    indices = new.integers(call.groups.order, (picks,), 0, experts)
    groups = Groups(torch.empty_like(indices), torch.empty_like(call.groups.starts, device=device))
    grouped_torch.sort(indices if unused is None else indices.masked_fill_(indices == unused, 0), groups)
    spread = (call.gating and call.gating.limit) or 1.0

    def drawn(name: str, like: Tensor) -> Tensor:
        shape, std = [picks * len(like) // len(call.groups.order)], spread if name == "pre" else 1.0
        if like.dim() == 3:
            shape, std = [experts, rows, columns], spread * rows**-0.5
        elif name == "bias":
            shape = [experts, columns]
        elif like.dim() == 2:
            shape.append(rows if name == "a" else columns * like.shape[1] // stack.shape[2])
        by_columns = like.dim() == 3 and not like.is_contiguous()
        offset, count = like.data_ptr() % 16 // like.itemsize, torch.Size(shape).numel()
        memory = torch.empty(offset + count, dtype=like.dtype, device=device).normal_(std=std, generator=new.generator)
        return memory[offset:].view(experts, columns, rows).mT if by_columns else memory[offset:].view(shape)

    return call.map(drawn)._replace(groups=groups)
