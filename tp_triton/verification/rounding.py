"""The accuracy rule: our error against float64, compared with plain PyTorch's."""

import re
from collections.abc import Sequence
from math import hypot, inf, isfinite, sqrt
from statistics import stdev
from typing import NamedTuple

import torch
from torch import Tensor

# If an error is one normal variable, a ninth draw is past twice the RMS of eight once in 12 times. With this many of
# their standard deviations more, it is past about once in 4,000.
_DEVIATIONS = 8
_WIDEST = 0.5  # that those may make a limit: a result that is doubled or zero has an error of 1


class Verdict(NamedTuple):
    """Root-mean-square errors against float64, as shares of the exact result's."""

    ours: float
    pytorch: float
    limit: float
    missing: bool = False  # we gave no such result

    @property
    def passed(self) -> bool:
        return self.ours <= self.limit and isfinite(self.ours)


def judge(ours: Tensor, plain: Tensor, exact: Tensor, dtype: torch.dtype | None = None, scale: float = 0.0) -> Verdict:
    """The accuracy rule: at most twice plain PyTorch's error, plus one rounding of the GEMMs' `dtype`.

    fp32 sums in another order differ by more than one rounding, so there the floor is 1e-6.
    `scale` is the least that the exact result's size counts as, for one that is zero by symmetry.
    """
    if ours.shape != exact.shape:
        raise ValueError(f"the result has shape {list(ours.shape)}, and the reference {list(exact.shape)}")
    size = max(_rms(exact), scale) or 1.0
    error, plain_error = (_rms(t.double() - exact) / size for t in (ours, plain))
    return Verdict(error, plain_error, 2 * plain_error + max(torch.finfo(dtype or plain.dtype).eps / 2, 1e-6))


def judge_all(
    ours: dict[str, Tensor], plain: dict[str, Tensor], exact: dict[str, Tensor], dtype: torch.dtype | None = None
) -> dict[str, Verdict]:
    """Without rotary positions, K's bias has no gradient but rounding noise, so it is measured against Q's."""
    queries = {name: re.sub(r"\bk(?=_\w+\.bias)", "q", name).replace("key.bias", "query.bias") for name in exact}
    scales = {name: _rms(exact.get(queries[name], value)) for name, value in exact.items()}
    verdicts = {
        name: judge(ours.get(name, plain[name]), plain[name], exact[name], dtype, scales[name]) for name in exact
    }
    return {name: each if name in ours else each._replace(ours=inf, missing=True) for name, each in verdicts.items()}


def over_orders(verdicts: Sequence[Verdict]) -> Verdict:
    """One result of ours, against PyTorch's in several orders of its sums.

    Where many roundings make up an error, it is nearly the same in every order, and this is the accuracy rule. Where
    one ill-conditioned token carries most of it, it is a matter of chance on either side, and the limit grows by the
    spread that PyTorch's own errors show. Our error has no part in the limit.
    """
    first, errors = verdicts[0], [verdict.pytorch for verdict in verdicts]
    if not all(map(isfinite, errors)):
        return first
    typical = hypot(*errors) / sqrt(len(errors))
    limit = first.limit + 2 * (typical - first.pytorch)
    return first._replace(pytorch=typical, limit=max(limit, min(limit + _DEVIATIONS * stdev(errors), _WIDEST)))


def _rms(x: Tensor) -> float:
    return x.double().square().mean().sqrt().item() if x.numel() else 0.0
