"""The search over GEMM configurations: prune, compile, check, time, store."""

from collections.abc import Container, Sequence
from functools import partial
from typing import Any

import torch
from tqdm import tqdm

from tp_triton.comm import machine
from tp_triton.compute.operands import Gemm, arranged
from tp_triton.compute.race import cublas_wins
from tp_triton.kernels.config import Card, Config
from tp_triton.kernels.device import card_of
from tp_triton.kernels.grouped import tilings
from tp_triton.kernels.interpreter import INTERPRETED
from tp_triton.schedule import tables
from tp_triton.schedule.profiles import Profile
from tp_triton.timer import Timer, time_us
from tp_triton.tuning.candidates import candidates, compile_all
from tp_triton.tuning.shard import Shard
from tp_triton.tuning.trial import Judge, Trial, bytes_needed, with_random_data

_FINALISTS = 3


def problems(shard: Shard, tokens: Sequence[int], card: Card, profile: Profile) -> dict[str, Trial]:
    """One GEMM for each table key: the largest that has it, on the SMs that it gets in the layer.

    A GEMM that runs both alone and during a transfer has a key for each.
    """
    found = [gemm for count in tokens for gemm in shard.gemms(count, profile)]
    gemms = [arranged(gemm, card) if isinstance(gemm, Gemm) else gemm for gemm in found]
    gemms.sort(key=lambda gemm: (gemm.a.numel() * gemm.b.shape[-1], -gemm.spare_sms))
    trials = [Trial(gemm, None, max(1, card.sms - gemm.spare_sms)) for gemm in gemms]
    return {tables.gemm_key(card, trial.problem, trial.sms): trial for trial in trials}


def check_memory(shard: Shard, tokens: Sequence[int], device: torch.device) -> None:
    if device.type != "cuda":
        return
    card, free = card_of(device), torch.cuda.mem_get_info(device)[0]
    gemm = max(shard.gemms(max(tokens), machine.expected_profile(device, shard.ranks)), key=bytes_needed)
    if bytes_needed(gemm) > free:
        raise ValueError(
            f"checking a {' x '.join(map(str, gemm.problem[:3]))} GEMM takes "
            f"{bytes_needed(gemm) / 2**30:.1f} GiB, and {card.name} has {free / 2**30:.1f} GiB free: "
            "tune for fewer tokens or more ranks"
        )


def prepare(todo: dict[str, Trial], card: Card) -> dict[str, dict[Config, str | None]]:
    """Each GEMM's candidates, compiled, with the compiler's reason against each that it refuses."""
    rejected: dict[str, dict[Config, str | None]] = {}
    for key, (gemm, _, sms) in todo.items():
        rejected[key] = dict.fromkeys(
            candidates(gemm.problem, card, sms) if isinstance(gemm, Gemm) else tilings(gemm, card)
        )
    if todo and not INTERPRETED:
        jobs = [(key, config) for key in todo for config in rejected[key]]
        reasons = compile_all([todo[key]._replace(config=config) for key, config in jobs], card)
        for reason, (key, config) in zip(tqdm(reasons, "compiling", len(jobs), unit="kernel"), jobs):
            rejected[key][config] = reason
    return rejected


def tune(
    shard: Shard,
    tokens: Sequence[int],
    device: torch.device | str,
    timer: Timer | None = None,
    profile: Profile | None = None,
    skip: Container[str] = (),
) -> list[dict[str, Any]]:
    """Tunes the shard's GEMMs but for the keys in `skip`, storing each as it is done. Returns a row for each.

    `timer` is given each `Trial`. On the CPU, under Triton's interpreter, this is a dry run.
    """
    device = torch.device(device)
    if (device.type == "cpu") != INTERPRETED:
        raise ValueError("tuning runs on a GPU without TRITON_INTERPRET, or as a dry run on the CPU with it")
    card, timer = card_of(device), timer or partial(time_us, device=device)
    found = problems(shard, tokens, card, profile or machine.expected_profile(device, shard.ranks))
    todo = {key: trial for key, trial in found.items() if key not in skip}
    rejected = prepare(todo, card)
    rows = []
    for key, trial in tqdm(todo.items(), "timing", unit="GEMM", disable=not todo):
        row, tuned = _search(trial._replace(gemm=with_random_data(trial.gemm, device)), rejected[key], timer)
        rows.append({"key": key, **row, "stored": tables.store(gemms={key: tuned})})
    return rows


def _search(trial: Trial, rejected: dict[Config, str | None], timer: Timer) -> tuple[dict[str, Any], tables.Tuned]:
    """`rejected` has every candidate, with the reason against it so far."""
    judge, times = Judge(trial.gemm), {}
    for config in [config for config, reason in rejected.items() if reason is None]:
        attempt = trial._replace(config=config)
        try:
            rejected[config] = judge.fault(attempt)
            if rejected[config] is None:
                times[config] = timer(attempt)
        except torch.AcceleratorError:  # the CUDA context is lost, and nothing later could be trusted
            raise
        except Exception as error:
            rejected[config] = f"{type(error).__name__}: {error}"
    reasons = {str(config): reason for config, reason in rejected.items() if reason}
    if not times:
        raise RuntimeError(f"no configuration works for {trial.problem}: {reasons}")
    # The least of many noisy times is too low, and a card slows as it warms. So the leaders run again, side by side.
    default = next(iter(times))
    leaders = dict.fromkeys([default, *sorted(times, key=times.__getitem__)[:_FINALISTS]])
    final = {config: timer(trial._replace(config=config)) for config in leaders}
    best, cublas_us = min(final, key=final.__getitem__), timer(trial) if trial.has_rival else None
    use_cublas = cublas_us is not None and cublas_wins(final[best], cublas_us, card_of(trial.gemm.a.device), trial.sms)
    row = {
        **trial.problem._asdict(),
        "sms": trial.sms,
        "default": str(default),
        "default_us": final[default],
        "tuned": str(best),
        "tuned_us": final[best],
        "cublas_us": cublas_us,
        "use_cublas": use_cublas,
        "timed": len(times),
        "rejected": reasons,
    }
    return row, tables.Tuned(best, use_cublas, final[best], cublas_us)
