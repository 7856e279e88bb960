"""One step of a module, dense or sharded, with its outputs and gradients by name."""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from tp_triton import trace
from tp_triton.comm.agreement import exchange
from tp_triton.nn.state import splits_of, to_dense

Results = dict[str, Tensor]
# A layer's first call is worked out, its second recorded and its third replayed. One that cannot be recorded whole has
# its GEMMs recorded by the third. So every replay runs at least twice, and shows what its first run left behind.
CALLS = 5


def tensors_of(value: Any, name: str = "output") -> dict[str, Tensor]:
    """The floating-point tensors in a result. transformers' caches, which hold a rank's own heads, are not opened."""
    if isinstance(value, Tensor):
        return {name: value} if value.is_floating_point() else {}
    items: Any = (
        value.items() if isinstance(value, Mapping) else enumerate(value) if isinstance(value, tuple | list) else ()
    )
    return {path: tensor for key, item in items for path, tensor in tensors_of(item, f"{name}.{key}").items()}


def step(
    module: nn.Module,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    backward: Callable[[Results], Results],
    call: Callable[..., Any] | None = None,
) -> Results:
    """The outputs and the inputs' gradients. `backward` starts from the outputs, and returns those that count."""
    module.zero_grad()
    outputs = backward(tensors_of((module if call is None else call)(*args, **kwargs)))
    given = {f"input {place}": x for place, x in enumerate(args)}
    given |= {f"input {key}": x for key, x in kwargs.items()}
    grads = {f"{name}.grad": x.grad for name, x in given.items() if isinstance(x, Tensor) and x.grad is not None}
    return {name: y.detach() for name, y in outputs.items()} | grads


def gradients(module: nn.Module, mesh: DeviceMesh | None = None) -> Results:
    """Of the parameters, gathered and in dense shapes. For a sharded module this is a collective.

    With `mesh`, a gradient that any of its ranks lacks is left out on all, so that none waits to gather it.
    """
    held = {
        f"{name}.grad": (parameter.grad, splits_of(owner).get(name.rpartition(".")[2]))
        for prefix, owner in module.named_modules()
        for name, parameter in owner.named_parameters(prefix, recurse=False)
        if parameter.grad is not None
    }
    everyone = [] if mesh is None else exchange(mesh.get_group(), list(held), "the comparison of gradients")
    shared = set(held).intersection(*everyone)
    return {name: to_dense(*held[name]) for name in held if name in shared}


def results(
    module: nn.Module,
    x: Tensor,
    dy: Tensor,
    call: Callable[[Tensor], Tensor] | None = None,
    mesh: DeviceMesh | None = None,
) -> Results:
    """A layer's `step` from the gradient `dy`, with its `gradients`."""

    def backward(outputs: Results) -> Results:
        outputs["output"].backward(dy.to(outputs["output"].dtype))
        return outputs

    found = step(module, [x.detach().requires_grad_()], {}, backward, call) | gradients(module, mesh)
    return {"input.grad" if name == "input 0.grad" else name: value for name, value in found.items()}


def seeded_step(
    model: nn.Module,
    args: Any,
    kwargs: Mapping[str, Any],
    only: str | None = None,
    seed: int = 0,
    mesh: DeviceMesh | None = None,
) -> Results:
    """A model's `step` from a seeded weighting of its outputs, or of `only` one, with its `gradients`."""

    def backward(outputs: Results) -> Results:
        outputs = outputs if only is None else {only: outputs[only]}
        generator, terms = torch.Generator().manual_seed(seed), []
        for y in outputs.values():
            weights = torch.randn(y.shape, generator=generator, device="cpu").to(y)
            if y.requires_grad:
                terms.append((torch.where(y.isfinite(), y, 0) * weights).sum())
        if terms:
            torch.stack(terms).sum().backward()
        return outputs

    fresh = [*map(_fresh, args)], {key: _fresh(value) for key, value in kwargs.items()}
    return step(model, *fresh, backward) | gradients(model, mesh)


def loss_step(
    args: Any, kwargs: Mapping[str, Any], model: nn.Module, seed: int = 0, mesh: DeviceMesh | None = None
) -> Results:
    """A Hugging Face model's own loss, as in training. Its modules stay in evaluation mode, so there is no dropout."""
    model.training = True
    try:
        return seeded_step(model, args, kwargs, "output.loss", seed, mesh)
    finally:
        model.training = False


def _fresh(value: Any) -> Any:
    """A model may write to its input, and an input's gradient is one run's."""
    return value.detach().clone().requires_grad_(value.requires_grad) if isinstance(value, Tensor) else value


def explaining(call: int) -> AbstractContextManager[trace.Trace]:
    """Call 0 is traced, and so never replayed. The others are `unexplained`."""
    return unexplained() if call else trace.explain()


@contextmanager
def unexplained() -> Iterator[trace.Trace]:
    """Hides what runs inside from every `explain`, the caller's too."""
    hidden = list(trace.open_traces)
    trace.open_traces.clear()
    try:
        yield trace.Trace()
    finally:
        trace.open_traces[:0] = hidden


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
