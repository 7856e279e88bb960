"""`verify`: checks a plan on the user's own inputs."""

import copy
import textwrap
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.utils._pytree import tree_leaves, tree_map_only

from tp_triton.comm.checksums import checksum
from tp_triton.models import diagnosis
from tp_triton.models.parallelize import require_dense, require_same_model, shard_by_plan
from tp_triton.models.plan import Options
from tp_triton.verification import runner, sharding
from tp_triton.verification.ranks import Ranks

_SHOWN = 5  # of the results that differ
_RANDOM = (
    "In training mode its output differs between the ranks, so its own code goes by something that they do not share, "
    "such as a generator of its own or the clock. Seed such a generator alike on the ranks of a group."
)
_LATER = (
    "Its first call matched the dense model, and call {} did not. Unless the model keeps state between calls, the "
    "fault is not in the plan but in tp-triton or the machine: run `tp-triton check`, and report what it prints."
)


@dataclass(frozen=True)
class Verification:
    """What `verify` found. It is the same on every rank."""

    passed: bool
    errors: Mapping[str, float]  # for each output and gradient, the relative RMS error in its worst call and rank
    limit: float
    module: str | None = None  # the first that differs, where "" is the model itself
    cause: str | None = None

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        ranked = sorted(self.errors, key=lambda name: -self.errors[name])
        if self.passed:
            worst = f"The largest error is {self.errors[ranked[0]]:.1e}, in {ranked[0]}; the limit is {self.limit:g}."
            return f"PASSED: {len(ranked)} outputs and gradients match the dense model's.\n{worst}"
        lines = [f"FAILED at {self.module or 'the model itself'}.", *textwrap.wrap(str(self.cause), 110)]
        if wrong := [name for name in ranked if self.errors[name] > self.limit]:
            lines.append(f"{len(wrong)} of {len(ranked)} outputs and gradients are past the limit of {self.limit:g}:")
        return "\n".join(lines + [f"  {self.errors[name]:.1e}  {name}" for name in wrong[:_SHOWN]])


def verify(
    model: nn.Module,
    mesh: DeviceMesh | None,
    *inputs: Any,
    plan: Mapping[str, Any] | None = None,
    options: Mapping[str, Any] | None = None,
    **keywords: Any,
) -> Verification:
    """Runs a sharded copy of `model` and a dense one, and compares the outputs and every gradient.

    Every rank calls this. `model` is not changed. Both copies are in fp32 and in evaluation mode, on the mesh's device,
    so a small model of the same architecture is often the one to give. In both, parameters that are all zeros are given
    random values. Both are called five times, since later calls replay what the first ones worked out, and every call
    must match. A plan that `parallelize` refuses raises here too. Print the result, or read its `passed`, `module`,
    `cause` and `errors`.

    Args:
        model: A dense model with weights. If it is in training mode, the ranks must also agree on its output in that.
        mesh: The one-dimensional mesh of the ranks that share the model.
        inputs: The positional arguments of its forward, the same on every rank.
        plan: As for `parallelize`.
        options: The other keywords of `parallelize`.
        keywords: The keyword arguments of its forward.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model must be an nn.Module, not {type(model).__name__}")
    if not isinstance(options := {} if options is None else options, Mapping) or set(options) - set(Options._fields):
        raise ValueError(f"options must be a dict with some of the keys {Options._fields}, not {options!r}")
    ranks, asked = Ranks(mesh), Options(**options)
    require_same_model(model, mesh, (plan, asked))
    require_dense(model)
    if not ranks.computes or any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers())):
        raise ValueError("verify computes, so it needs real ranks, and a model that is not on the meta device")
    if ranks.group:
        tensors = [leaf for leaf in tree_leaves((inputs, keywords)) if isinstance(leaf, Tensor)]
        ranks.link.require_alike("verify", {"the inputs' checksums": [checksum(x) for x in tensors]})
    device = ranks.device if mesh else next(model.parameters(), torch.empty(0)).device
    with runner.in_plain_fp32(device), runner.own_generators(device), ranks.free_to_differ():
        dense = copy.deepcopy(model).float().to(device).eval()
        _fill_zeros(dense)
        for tensor in (*dense.parameters(), *dense.buffers()) if ranks.group else ():  # they may be seeded apart
            tensor.data = tensor.data.contiguous()
            ranks.link.run("broadcast", tensor.data.view(-1).view(torch.uint8))
        ours = shard_by_plan(copy.deepcopy(dense), mesh, plan, asked, checks_plan=False)
        return _compare(ours, dense, _given(dense, inputs, keywords, device), ranks, asked, model.training)


@torch.no_grad()
def _fill_zeros(model: nn.Module) -> None:
    """A gate or an output layer that starts as zeros, as a diffusion transformer's do, would hide all before it."""
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        if parameter.is_floating_point() and not parameter.any():
            scale = 0.5 * parameter[0].numel() ** -0.5 if parameter.dim() > 1 and parameter.numel() else 0.125
            parameter.copy_(torch.randn(parameter.shape, generator=generator) * scale)


def _given(dense: nn.Module, inputs: Any, keywords: Any, device: torch.device) -> Any:
    """In fp32 and on the device. Floating-point ones take a gradient, unless the model does not allow that."""

    def converted(trained: bool, x: Tensor) -> Tensor:
        x = x.detach().to(device, copy=True)
        return x.float().requires_grad_(trained) if x.is_floating_point() else x

    try:
        runner.seeded_step(dense, *(given := tree_map_only(Tensor, partial(converted, True), (inputs, keywords))))
    except RuntimeError:
        given = tree_map_only(Tensor, partial(converted, False), (inputs, keywords))
    return given


def _compare(ours: Any, dense: Any, given: Any, ranks: Ranks, options: Options, training: bool) -> Verification:
    device = next(dense.parameters(), torch.empty(0)).device
    limit = max(sharding.LIMIT, 8 * torch.finfo(options.reduce_dtype or torch.float32).eps)

    def forward(model: nn.Module) -> dict[str, Tensor]:
        args, kwargs = tree_map_only(Tensor, lambda x: x.detach().clone(), given)
        return runner.tensors_of(model(*args, **kwargs))

    def seeded(run: Callable[[nn.Module], Any], model: nn.Module) -> Any:
        with runner.own_generators(device, 0):
            return run(model)

    def results(model: nn.Module, call: int = 0, mesh: DeviceMesh | None = None) -> dict[str, Tensor]:
        """Some modules take another path without gradients, and the fused loss runs only in training mode."""
        found, (args, kwargs) = {}, given
        if options.fused_loss and "labels" in kwargs:
            fused = seeded(partial(runner.loss_step, args, kwargs, seed=call, mesh=mesh), model)
            found = {f"fused: {name}": y for name, y in fused.items()}
        with torch.set_grad_enabled(model is dense):
            found |= {f"{name} under no_grad": y.detach() for name, y in seeded(forward, model).items()}
        return seeded(lambda model: runner.seeded_step(model, args, kwargs, seed=call, mesh=mesh), model) | found

    if not (expected := results(dense)):
        raise ValueError(
            f"{type(dense).__name__} returns no floating-point tensor, in a tuple, a list, a dict or alone"
        )
    if failure := ranks.first_failure(partial(results, ours), partial(diagnosis.of_failure, ours)):
        return Verification(False, {}, limit, *failure)
    errors: dict[str, float] = {}
    for call in range(runner.CALLS):  # each weights the outputs anew, so that a stale gradient is a wrong one
        expected = results(dense, call) if call else expected
        with runner.explaining(call):
            latest = ranks.worst(sharding.errors(results(ours, call, ranks.mesh if ranks.group else None), expected))
        errors |= {name: max(error, errors.get(name, 0.0)) for name, error in latest.items()}
        if wrong := [name for name, error in latest.items() if error > limit]:
            if call:
                return Verification(False, errors, limit, "", _LATER.format(call + 1))
            cause = diagnosis.of_mismatch(ours, dense, partial(seeded, forward), wrong, ranks)
            return Verification(False, errors, limit, *cause)
    if training and ranks.group:
        if failure := ranks.first_failure(partial(forward, ours.train()), partial(diagnosis.of_failure, ours)):
            return Verification(False, errors, limit, *failure)
        if not sharding.alike(ranks.exchange(sharding.fingerprint(forward(ours)))):
            return Verification(False, errors, limit, "", _RANDOM)
    return Verification(True, errors, limit)
