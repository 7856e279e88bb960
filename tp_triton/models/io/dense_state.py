"""The dense model's state dict, of which only a part at a time has values."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from tp_triton.comm.agreement import exchange_over
from tp_triton.nn.layouts import memory_of
from tp_triton.nn.state import dense_shape, splits_by_id, state_entries, to_dense, widest_mesh
from tp_triton.sharding import Split


class DenseState:
    def __init__(self, model: nn.Module, given: Mapping[str, Any] | None = None) -> None:
        """`given` is a state dict to take in place of the model's. Its tensors may be shards, or dense already."""
        entries = state_entries(model)  # first: FSDP2 puts its sharded parameters back when asked for its state
        splits = splits_by_id(model)
        own = {name: value for names, value in entries for name in names}
        self.outline: dict[str, Tensor] = {}  # all of it, on the meta device. Tied weights are one tensor.
        self.entries: dict[int, tuple[Tensor, Split | None]] = {}  # by the id of the outline's tensor
        blanks: dict[Any, Tensor] = {}
        for name, value in (own if given is None else given).items():
            split = splits.get(id(own.get(name)))
            if split and not isinstance(value, DTensor) and memory_of(value) != memory_of(own[name]):
                split = None
            if (key := id(value) if given is None else memory_of(value)) not in blanks:
                blanks[key] = torch.empty(dense_shape(value, split), dtype=value.dtype, device="meta")
                self.entries[id(blanks[key])] = value, split
            self.outline[name] = blanks[key]
        distributed = any(isinstance(value, DTensor) for value, _ in self.entries.values())
        self.mesh = widest_mesh(model) if distributed else None
        self.has_shards = distributed or any(split for _, split in self.entries.values())

    def names_of(self, picked: Mapping[str, Any]) -> dict[str, str]:
        """Our name for each of the outline's tensors, which a library has picked and renamed."""
        names = {id(blank): name for name, blank in self.outline.items()}
        return {key: names[id(value)] for key, value in picked.items() if id(value) in names}

    def on_any_rank(self, names: Iterable[str]) -> set[str]:
        """A collective."""
        groups = [] if self.mesh is None else self.mesh.get_all_groups()
        return {name for theirs in exchange_over(groups, list(names), "the tensors to gather") for name in theirs}

    def gather(self, wanted: Collection[str], keep: bool) -> dict[str, Tensor]:
        """A collective. The ranks that `keep` the tensors get them in host memory."""
        wholes: dict[int, Any] = {}
        for blank in (self.outline[name] for name in sorted(wanted)):
            if id(blank) not in wholes:
                whole = to_dense(*self.entries[id(blank)])
                wholes[id(blank)] = whole.cpu() if keep else None
        return {name: wholes[id(self.outline[name])] for name in wanted} if keep else {}
