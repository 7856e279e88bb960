"""What a model has sharded, and what that leaves on this rank."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from tabulate import tabulate
from torch import nn

from tp_triton.models.model import Pretrained
from tp_triton.models.plan import join
from tp_triton.models.roles import role_of
from tp_triton.sharding import local


class Entry(NamedTuple):
    name: str  # a tied parameter has one entry
    sharded: bool
    nbytes: int  # on this rank
    dense_nbytes: int


@dataclass(frozen=True)
class Report:
    entries: tuple[Entry, ...]
    whole: Mapping[str, str] = field(default_factory=dict)  # why each module that one would expect to be sharded is not

    @property
    def nbytes(self) -> int:
        return sum(entry.nbytes for entry in self.entries)

    @property
    def dense_nbytes(self) -> int:
        return sum(entry.dense_nbytes for entry in self.entries)

    def __str__(self) -> str:
        rows: dict[tuple[str, bool], list[Entry]] = {}
        for entry in self.entries:
            rows.setdefault((_pattern(entry.name), entry.sharded), []).append(entry)
        cells = [
            (name, "sharded" if sharded else "replicated", *Report(tuple(entries))._share())
            for (name, sharded), entries in rows.items()
        ]
        cells.append(("on this rank", "", *self._share()))
        table = tabulate(cells, tablefmt="plain", colalign=("left", "left", "right", "left"), disable_numparse=True)
        notes = dict.fromkeys(f"{_pattern(name)} is replicated: {reason}" for name, reason in self.whole.items())
        return "\n".join([table, *notes])

    def _share(self) -> tuple[str, str]:
        return f"{self.nbytes:,}", f"of {self.dense_nbytes:,} bytes ({self.nbytes / max(self.dense_nbytes, 1):.0%})"


def _pattern(name: str) -> str:
    return re.sub(r"\.\d+\.", ".*.", name, count=1)


def sharding_report(model: nn.Module) -> Report:
    """Each parameter's bytes on this rank, also for a model on the meta device. Nothing is sent.

    Print the result, or read its `nbytes`, `dense_nbytes`, `entries`, and `whole`: why each part is not sharded.

    Args:
        model: A sharded model, or any module that holds our layers.
    """
    entries = []
    for name, parameter in model.named_parameters():
        sharded = not all(placement.is_replicate() for placement in getattr(parameter, "placements", ()))
        entries.append(Entry(name, sharded, local(parameter.detach()).nbytes, parameter.numel() * parameter.itemsize))
    models = {name: role for name, module in model.named_modules() if (role := role_of(module, Pretrained))}
    whole = {join(name, key): reason for name, role in models.items() for key, reason in role.whole.items()}
    return Report(tuple(entries), whole)
