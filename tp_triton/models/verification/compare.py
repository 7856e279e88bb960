"""A model's outputs and gradients by name, and how far two such sets are apart."""

import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tp_triton.nn import reference

# Relative RMS error in fp32. Rounding reaches 5e-5 in the gradients of trained models, and a misplaced shard 0.1.
LIMIT = 1e-3
# Some gradients are zero but for rounding, such as a key bias's. None counts as smaller than this share of the largest.
_FLOOR = 1e-3


def tensors_of(value: Any, name: str = "output") -> dict[str, Tensor]:
    """The floating-point tensors in a result. transformers' caches, which hold a rank's own heads, are not opened."""
    if isinstance(value, Tensor):
        return {name: value} if value.is_floating_point() else {}
    items: Any = (
        value.items() if isinstance(value, Mapping) else enumerate(value) if isinstance(value, tuple | list) else ()
    )
    return {path: tensor for key, item in items for path, tensor in tensors_of(item, f"{name}.{key}").items()}


def step(model: nn.Module, args: Any, kwargs: Mapping[str, Any], only: str | None = None) -> dict[str, Tensor]:
    """The outputs, and the gradients of a seeded weighting of them, whole and in dense shapes. A collective."""
    given = {name: _fresh(value) for name, value in (*enumerate(args), *kwargs.items())}
    model.zero_grad()
    outputs = tensors_of(model(*[given[place] for place in range(len(args))], **{key: given[key] for key in kwargs}))
    outputs = outputs if only is None else {only: outputs[only]}
    generator, terms = torch.Generator().manual_seed(0), []
    for y in outputs.values():
        weights = torch.randn(y.shape, generator=generator, device="cpu").to(y)
        terms += [(torch.where(y.isfinite(), y, 0) * weights).sum()] * y.requires_grad
    if terms:
        torch.stack(terms).sum().backward()
    inputs = {f"input {key}.grad": x.grad for key, x in given.items() if isinstance(x, Tensor) and x.grad is not None}
    return {name: y.detach() for name, y in outputs.items()} | inputs | reference.gradients(model)


def loss_step(args: Any, kwargs: Mapping[str, Any], model: nn.Module) -> dict[str, Tensor]:
    """A Hugging Face model's own loss, as in training. Its modules stay in evaluation mode, so there is no dropout."""
    model.training = True
    try:
        return step(model, args, kwargs, only="output.loss")
    finally:
        model.training = False


def _fresh(value: Any) -> Any:
    """A model may write to its input, and an input's gradient is one run's."""
    return value.detach().clone().requires_grad_(value.requires_grad) if isinstance(value, Tensor) else value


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


@contextmanager
def own_generators(device: torch.device, seed: int | None = None) -> Iterator[None]:
    """Afterwards PyTorch's, NumPy's and Python's generators are as they were."""
    states = np.random.get_state(), random.getstate()
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        if seed is not None:
            torch.default_generator.manual_seed(seed)
            np.random.seed(seed)
            random.seed(seed)
            if device.type == "cuda":
                torch.cuda.manual_seed(seed)
        try:
            yield
        finally:
            np.random.set_state(states[0])
            random.setstate(states[1])


@contextmanager
def in_plain_fp32(device: torch.device) -> Iterator[None]:
    """With gradients, and with no autocast, TF32 or default device, whatever the caller has set."""
    matmul, dtype = torch.backends.cuda.matmul, torch.get_default_dtype()
    precision = matmul.fp32_precision
    try:
        torch.set_default_dtype(torch.float32)
        if precision == "tf32":
            matmul.fp32_precision = "ieee"
        with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False):
            if torch.get_default_device().type == "cpu":
                yield
            else:
                with torch.device("cpu"):
                    yield
    finally:
        torch.set_default_dtype(dtype)
        if precision == "tf32":
            matmul.fp32_precision = precision
