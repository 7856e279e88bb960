"""Comparing the inputs that all ranks of a group must have alike. Different ones give wrong sums and no other sign."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from tp_triton import private
from tp_triton.comm.agreement import debugging
from tp_triton.comm.checksums import capturing, checksum
from tp_triton.comm.groups import link_named
from tp_triton.ops.library import register

FIRST_CALLS = 3
_ONE_BATCH = (
    "The ranks of a tensor-parallel group compute one batch together. Split the data by the data-parallel rank only, "
    "as in DistributedSampler(data, mesh['dp'].size(), mesh['dp'].get_local_rank()), or not at all if there is one "
    "group, and seed shuffling and augmentation alike within a group. docs/trainers.md shows each trainer's way."
)


def compare_first_calls(group: str, what: str, inputs: Mapping[str, Any], calls: dict[str, int]) -> None:
    """Compares the tensors among `inputs` on the first calls that pass, counted in `calls`. In debug mode, on all.

    A compiled graph that read `calls` would be compiled again for each count. So it holds an op, which counts on the
    group's link, and returns at once when the first calls are over.
    """
    if torch.compiler.is_compiling():
        tensors = _comparable(inputs)
        if tensors and not (private.exporting() or private.compiling_a_checkpoint()):
            _OP(list(tensors.values()), group, what, "\n".join(tensors))
    elif (calls.get(what, 0) < FIRST_CALLS or debugging()) and not private.transforming():
        _compare(group, what, _comparable(inputs), calls)


def compare_in_debug_mode(group: str, what: str, inputs: Mapping[str, Any]) -> None:
    """For the replicated inputs of a layer that none of its ops is given whole."""
    if group and debugging():
        compare_first_calls(group, what, inputs, {})


def _comparable(inputs: Mapping[str, Any]) -> dict[str, Tensor]:
    """The layers refuse other kinds of tensor by name."""
    return {
        name: x.detach()
        for name, x in inputs.items()
        if type(x) in (Tensor, nn.Parameter) and x.layout == torch.strided and not (x.is_meta or x.is_nested)
    }


def _compare(group: str, what: str, tensors: dict[str, Tensor], calls: dict[str, int]) -> None:
    link = link_named(group)
    if link.health is None or not (debugging() or (calls.get(what, 0) < FIRST_CALLS and not capturing())):
        return
    facts: dict[str, Any] = {f"the shape of {name}": (list(x.shape), x.dtype) for name, x in tensors.items()}
    facts |= {f"the checksum of {name}": checksum(x) for name, x in tensors.items()}
    link.require_alike(what, facts, _ONE_BATCH)
    calls[what] = calls.get(what, 0) + 1


def _run(tensors: list[Tensor], group: str, what: str, names: str) -> None:
    _compare(group, what, dict(zip(names.split("\n"), tensors)), link_named(group).compared_calls)


_OP = register("compare.ordered", "(Tensor[] inputs, str group, str what, str names) -> ()", _run, lambda *_: None)
