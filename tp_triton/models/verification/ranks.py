"""Running code that may fail on some ranks only, without leaving the others in a collective."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from tp_triton.comm import agreement
from tp_triton.comm.groups import link_named, locate, substitute
from tp_triton.comm.link import SilentLink
from tp_triton.schedule.work import Kind


class _Alone(SilentLink):
    def send(self, kind: Kind, out: Tensor, source: Tensor, capped: bool) -> None:
        if kind in ("all_gather", "reduce_scatter"):  # or the result would be stray memory
            out.zero_()


class Ranks:
    def __init__(self, mesh: DeviceMesh | None) -> None:
        self.mesh, (self.group, self.count, self.rank) = mesh, locate(mesh)
        self.device = torch.empty(0, device=mesh.device_type if mesh else "cpu").device
        self.link = link_named(self.group)
        # PyTorch's stand-in group, with which people size a model for ranks that they do not have, sums nothing.
        self.computes = not (mesh and self.group) or agreement.has_peers(mesh.get_group())

    def exchange(self, value: Any) -> list[Any]:
        """Every rank's `value`, which must survive JSON."""
        if not (self.mesh and self.group):
            return [value]
        return agreement.exchange(self.mesh.get_group(), value, "the comparison with the dense model")

    def first_failure(self, work: Callable[[], Any], explain: Callable[[Exception], Any] = agreement.describe) -> Any:
        """Runs `work` with nothing sent, so that its sums are wrong. Returns the first rank's failure, or None."""
        failure, alone = None, _Alone(self.rank, self.count, replace(self.link.profile, peer=None))
        try:
            with substitute(self.group, alone) if self.group else nullcontext():
                work()
        except Exception as error:  # the model's own code, on shapes that it may not expect
            failure = explain(error)
        return next((theirs for theirs in self.exchange(failure) if theirs is not None), None)

    def worst(self, errors: dict[str, float]) -> dict[str, float]:
        """A result that should be replicated can be wrong on one rank alone."""
        everyone = self.exchange(errors)
        names = dict.fromkeys(name for theirs in everyone for name in theirs)
        return {name: max(theirs.get(name, 0.0) for theirs in everyone) for name in names}
