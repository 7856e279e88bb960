"""Where layers and models hand their inputs and their choices to the group's `Lockstep`, eagerly or compiled."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tp_triton import private
from tp_triton.comm.agreement import debugging
from tp_triton.comm.groups import link_named
from tp_triton.comm.lockstep import FIRST_CALLS, LAYER, MODEL, Lockstep, Pace
from tp_triton.kernels import launcher
from tp_triton.kernels.device import capturing
from tp_triton.ops.library import register
from tp_triton.ops.slices import refuse_foreign_parameters

_PLAIN: Any = (Tensor, nn.Parameter)
# What a call's first input is. Unless it is replicated, only the number of tokens must be the same on every rank.
WHOLE, SLICE, OWN, CLASSES = "whole", "a slice of the sequence", "the rank's own", "a matrix of the rank's classes"


def compare_inputs(
    owner: Any, group: str, what: str, inputs: Mapping[str, Any], first: str = WHOLE, pace: Pace = LAYER
) -> bool:
    """Counts a call of `owner`, whose `inputs` all ranks must have alike. Returns whether it looked at them.

    `owner` is a module, or None for a function. A compiled graph that read a module's count would be compiled again for
    each count. So it holds an op, which counts for all that have the same `what`.
    """
    if not group:
        return False
    if torch.compiler.is_compiling():
        tensors = _comparable(inputs)
        if tensors and not (private.exporting() or private.compiling_a_checkpoint()):
            _OP(list(tensors.values()), group, what, "\n".join(tensors), first, pace.every_call)
        return False
    return _count(owner, group, what, inputs, first, pace)


def _count(owner: Any, group: str, what: str, inputs: Mapping[str, Any], first: str, pace: Pace) -> bool:
    if (lockstep := link_named(group).lockstep) is None or private.transforming():
        return False
    site, shape = lockstep.site(what if owner is None else owner), None
    x: Any = next(iter(inputs.values()), None)
    if type(x) in _PLAIN and not x.is_nested:
        shape = tuple(x.shape)[:-1] if x.is_floating_point() else tuple(x.shape)

    def values() -> dict[str, Tensor]:
        return _comparable(dict([*inputs.items()][first in (SLICE, OWN) :]))

    looked = lockstep.call(site, what, values, shape, pace, first == CLASSES)
    if first == SLICE and shape and x.requires_grad and torch.is_grad_enabled():
        refuse_foreign_parameters(x, what)
    return looked


def compare_gradient(owner: Any, group: str, what: str, result: Tensor) -> Tensor:
    """Returns `result`, which is replicated. It is of a call that `compare_inputs` has just looked at.

    Its gradient differs if the ranks' own code after the last layer does, as with other labels or another dropout mask.
    """
    if result.requires_grad and (lockstep := link_named(group).lockstep):
        at_once = lockstep.site(what if owner is None else owner).calls <= FIRST_CALLS or debugging()
        result.register_hook(partial(_compare_gradient, lockstep, what, at_once))
    return result


def _compare_gradient(lockstep: Lockstep, what: str, at_once: bool, grad: Tensor | None) -> None:
    if not capturing():
        (lockstep.compare if at_once else lockstep.sample)(what, _comparable({"the result's gradient": grad}))


def compare_now(group: str, what: str, inputs: Mapping[str, Any]) -> None:
    """These inputs, and all the samples that have not been read. For a call that is long enough to afford it."""
    if (lockstep := link_named(group).lockstep) and not capturing():
        lockstep.read()
        lockstep.compare(what, _comparable(inputs))


@contextmanager
def one_thread(group: str) -> Iterator[None]:
    """Around a model's call. Two at once would interleave their collectives in another order on each rank."""
    link = link_named(group)
    if link.lockstep is None or link.health is None:
        yield
        return
    if not link.lockstep.in_use.acquire(blocking=False):
        link.health.break_group(
            "two threads called a model at once. Make a group's calls one at a time, in the same order on every rank."
        )
    try:
        yield
    finally:
        link.lockstep.in_use.release()


def compare_anew(group: str) -> None:
    """The next calls are first calls. All ranks call this, for a new model that may be compiled."""
    if lockstep := link_named(group).lockstep:
        lockstep.restart()


def choose_together(owner: nn.Module | str, group: str, layer: str, reason: str | None) -> None:
    """Raises unless all ranks run `owner` fused, or all have a `reason` not to. The two send different messages."""
    if not group:
        return
    if torch.compiler.is_compiling():
        if reason is not None:
            _choose_while_tracing(group, layer, reason)
    elif (watcher := launcher.this_thread.watcher) is not None:  # another layer may change what the ranks last chose
        watcher.call(choose_together, owner, group, layer, reason)
    elif lockstep := link_named(group).lockstep:
        lockstep.choose(lockstep.site(owner), layer, reason)


@private.constant_when_compiled
def _choose_while_tracing(group: str, layer: str, reason: str) -> bool:
    """Once for each reason, since a rank with an uneven shard may trace more often than the others."""
    if lockstep := link_named(group).lockstep:
        lockstep.choose(lockstep.site(f"{layer}: {reason}"), layer, reason)
    return True


def tensors_among(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Tensor]:
    """The arguments that are tensors, and the tensors of a batch that is passed as one dict."""
    found = {}
    for name, value in [*[(f"argument {place}", value) for place, value in enumerate(args)], *kwargs.items()]:
        if isinstance(value, Tensor):
            found[name] = value
        elif isinstance(value, Mapping):
            found.update({f"{key} in {name}": item for key, item in value.items() if isinstance(item, Tensor)})
    return found


def _comparable(inputs: Mapping[str, Any]) -> dict[str, Tensor]:
    """Other kinds of tensor are left to the layers, which raise a clear error for them."""
    return {
        name: x
        for name, x in inputs.items()
        if type(x) in _PLAIN and x.layout == torch.strided and not (x.is_meta or x.is_nested)
    }


def _run(tensors: list[Tensor], group: str, what: str, names: str, first: str, model: bool) -> None:
    if not capturing():  # which the compiler may do more often on one rank than on another
        with torch.no_grad():
            _count(None, group, what, dict(zip(names.split("\n"), tensors)), first, MODEL if model else LAYER)


def _fake(tensors: list[Tensor], group: str, what: str, names: str, first: str, model: bool) -> None:
    if first == SLICE:
        refuse_foreign_parameters(tensors[0], what)


_SCHEMA = "(Tensor[] inputs, str group, str what, str names, str first, bool model) -> ()"
_OP = register("compare.ordered", _SCHEMA, _run, _fake)
