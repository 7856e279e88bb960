"""Running code that may fail on some ranks only, without leaving the others in a collective."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from tp_triton.comm import agreement
from tp_triton.comm.groups import link_named, locate, substitute
from tp_triton.comm.link import SilentLink
from tp_triton.schedule.work import Kind

_WHAT = "the comparison with the dense model"


class _Alone(SilentLink):
    def send(self, kind: Kind, out: Tensor, source: Tensor, capped: bool) -> None:
        if kind in ("all_gather", "reduce_scatter"):  # or the result would be uninitialised
            out.zero_()


class Ranks:
    def __init__(self, mesh: DeviceMesh | None) -> None:
        self.mesh, (self.group, self.count, self.rank) = mesh, locate(mesh)
        self.device = torch.empty(0, device=mesh.device_type if mesh else "cpu").device
        self._groups = [mesh.get_group()] if mesh and self.group else []
        self.link = link_named(self.group)
        # PyTorch's stand-in group, with which people size a model for ranks that they do not have, sums nothing.
        self.computes = not (mesh and self.group) or agreement.has_peers(mesh.get_group())

    def exchange(self, value: Any) -> list[Any]:
        """Every rank's `value`, which must survive JSON."""
        return agreement.exchange_over(self._groups, value, _WHAT)

    def first_failure(self, work: Callable[[], Any], explain: Callable[[Exception], Any] = agreement.describe) -> Any:
        """Runs `work` with nothing sent, so that its sums are wrong. Returns the first rank's failure, or None."""
        failure, alone = None, _Alone(self.rank, self.count, replace(self.link.profile, peer=None))
        try:
            with substitute(self.group, alone) if self.group else nullcontext():
                work()
        except Exception as error:  # the model's own code, on shapes that it may not expect
            failure = explain(error)
        found = agreement.first_failure(self._groups, failure, _WHAT)
        return None if found is None else found[1]

    @contextmanager
    def free_to_differ(self) -> Iterator[None]:
        """A wrong plan leaves the ranks with different values, which is a finding and not the program's mistake."""
        if (lockstep := self.link.lockstep) is None:
            yield
            return
        before, lockstep.compares_values = lockstep.compares_values, False
        try:
            yield
        finally:
            lockstep.compares_values = before
            lockstep.restart()

    def worst(self, errors: dict[str, float]) -> dict[str, float]:
        """A result that should be replicated can be wrong on one rank alone."""
        everyone = self.exchange(errors)
        names = dict.fromkeys(name for theirs in everyone for name in theirs)
        return {name: max(theirs.get(name, 0.0) for theirs in everyone) for name in names}
