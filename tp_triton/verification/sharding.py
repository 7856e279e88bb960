"""Whether two sets of results in fp32 differ by more than the order of their sums, as with a misplaced shard."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

# Relative RMS error in fp32. Rounding reaches 5e-5 in the gradients of trained models, and a misplaced shard 0.1.
LIMIT = 1e-3
# Some gradients are zero but for rounding, such as a key bias's. None counts as smaller than this share of the largest.
_FLOOR = 1e-3


def errors(found: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> dict[str, float]:
    """Infinite for another shape, or for a value that is not finite and not the same. No gradient counts as zero."""
    floor = _FLOOR * max([_rms(value) for name, value in expected.items() if name.endswith(".grad")], default=0.0)
    result = {}
    for name in {**expected, **found}:
        ours, theirs = found.get(name), expected.get(name)
        if name.endswith(".grad"):
            zeros = torch.zeros_like(found[name] if theirs is None else theirs)
            ours, theirs = zeros if ours is None else ours, zeros if theirs is None else theirs
        if ours is None or theirs is None or ours.shape != theirs.shape:
            result[name] = float("inf")
            continue
        apart = torch.where((ours == theirs) | (ours.isnan() & theirs.isnan()), 0, ours - theirs)
        size = max(_rms(theirs), floor if name.endswith(".grad") else 0.0) or 1.0
        result[name] = _rms(apart) / size if apart.isfinite().all() else float("inf")
    return result


def _rms(x: Tensor) -> float:
    """Without the huge values that stand for masked ones."""
    return torch.where(x.abs() < 1e18, x, 0).double().square().mean().sqrt().item() if x.numel() else 0.0


def fingerprint(outputs: Mapping[str, Tensor]) -> list[float]:
    """Numbers that are alike on ranks whose outputs are."""
    flat = [torch.nan_to_num(y.detach().flatten().double(), 0, 0, 0) for y in outputs.values()]
    return [(y * torch.arange(len(y), device=y.device).cos()).sum().item() / (y.norm().item() or 1) for y in flat]


def alike(fingerprints: list[list[float]]) -> bool:
    return all(
        len(each) == len(fingerprints[0]) and np.allclose(each, fingerprints[0], 0, LIMIT) for each in fingerprints
    )
