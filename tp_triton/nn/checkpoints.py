"""Lets `torch.distributed.checkpoint` load a tensor that was saved in its parameter's other layout.

Which layout a weight has depends on the rank count and on `dense_shapes`, and a checkpoint has to outlast both. So
PyTorch's default planner is extended, for the parameters of our modules and their optimizer state, and for no other.
"""

from collections.abc import Hashable
from dataclasses import replace
from functools import cache, wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from tp_triton.nn import optimizers
from tp_triton.nn.layouts import Stored, holders, is_own, memory_of, stored_layouts
from tp_triton.sharding import Split


class _Conversion(NamedTuple):
    """It holds one full weight in host memory, while one stored chunk is put in its place."""

    target: Tensor
    split: Split  # the target's
    layout: Split  # the stored tensor's

    def own_part(self, chunk: Tensor, offsets: torch.Size) -> Tensor:
        """This rank's part of the target, if the stored tensor were zeros but for that chunk."""
        whole = chunk.new_zeros(self.layout.shape)
        whole[_box(offsets, chunk.shape)] = chunk
        whole = self.split.from_dense(self.layout.to_dense(whole))
        if not isinstance(self.target, DTensor):
            return whole
        (own,) = self.target.__create_chunk_list__()
        return whole[_box(own.offsets, own.sizes)]

    def covered(self, offsets: torch.Size, sizes: torch.Size) -> Tensor:
        return self.own_part(torch.ones(sizes, dtype=torch.bool, device="cpu"), offsets)

    @torch.no_grad()
    def commit(self, chunk: Tensor, offsets: torch.Size) -> None:
        plain = self.target.to_local() if isinstance(self.target, DTensor) else self.target
        mask = self.covered(offsets, chunk.shape)
        plain[mask.to(plain.device)] = self.own_part(chunk, offsets)[mask].to(plain.device)


def _box(offsets: torch.Size, sizes: torch.Size) -> tuple[slice, ...]:
    return tuple(slice(offset, offset + size) for offset, size in zip(offsets, sizes))


def _splits_by_memory() -> tuple[dict[Hashable, Split], dict[Hashable, Split]]:
    """Of the parameters, and of the optimizers' state."""
    found = holders()
    by_parameter = {id(holder.parameter): holder.split for holder in found}
    states = {memory_of(value): by_parameter[id(p)] for p, value in optimizers.states() if id(p) in by_parameter}
    return {memory_of(holder.parameter): holder.split for holder in found}, states


def _conversions(state: dict[str, Any], metadata: dict[str, Any]) -> dict[str, _Conversion]:
    parameters, moments = _splits_by_memory()
    splits, entries = parameters | moments, {}
    pairs = {frozenset((split.with_axes.shape, split.with_axes.dense_shape)) for split in splits.values()}
    for key, target in state.items():
        stored: Any = metadata.get(key)
        if not (isinstance(target, Tensor) and hasattr(stored, "chunks")):
            continue
        shape = tuple(stored.size)
        if split := splits.get(memory_of(target)):
            cuts = [dim for chunk in stored.chunks for dim, size in enumerate(chunk.sizes) if size != shape[dim]]
            entries[key] = Stored(split, shape, frozenset(cuts))
        elif isinstance(target, DTensor) and shape != target.shape and {shape, tuple(target.shape)} in pairs:
            raise ValueError(
                f"the checkpoint has {key} as {list(shape)}, and it is {list(target.shape)} here. tp-triton converts "
                "between its layouts only into a model's or an optimizer's own tensors, and this is a copy. Load into "
                "what get_state_dict(model, optimizer) returns, or shard the model as it was when it was saved: "
                "with dense_shapes=False, if release 0.1.0 saved it."
            )
    # An optimizer that was given state and saved before its first step still had it in the layout that it came in.
    weights = {key: entry for key, entry in entries.items() if memory_of(state[key]) in parameters}
    others = {key: entry for key, entry in entries.items() if key not in weights}
    layouts = (stored_layouts(weights, others.values()) | stored_layouts(others, weights.values())).items()
    return {
        key: _Conversion(state[key], entries[key].split, layout)
        for key, layout in layouts
        if not is_own(layout, entries[key].split)
    }


@cache
def extend_load_planner() -> None:
    """Once a process. A program makes its own planner, or lets `load` make one, so the class itself is changed."""
    from torch.distributed.checkpoint import DefaultLoadPlanner
    from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

    kind: Any = DefaultLoadPlanner
    plan_others, resolve_others, commit_others = kind.create_local_plan, kind.resolve_tensor, kind.commit_tensor

    @wraps(plan_others)
    def create_local_plan(self: Any) -> Any:
        metadata = self.metadata.state_dict_metadata
        self.tp_conversions = conversions = _conversions(self.state_dict, metadata)
        if not conversions:
            return plan_others(self)
        # With the stored shape, a stand-in gets past the planner's checks. Its reads are then replaced.
        stand_ins = {key: torch.empty(metadata[key].size, device="meta") for key in conversions}
        self.state_dict = {**self.state_dict, **stand_ins}
        plan = plan_others(self)
        items = [item for item in plan.items if item.dest_index.fqn not in conversions]
        for key, conversion in conversions.items():
            chunks = [chunk for chunk in metadata[key].chunks if conversion.covered(chunk.offsets, chunk.sizes).any()]
            items += create_read_items_for_chunk_list(key, metadata[key], chunks)
        return replace(plan, items=items)

    @wraps(resolve_others)
    def resolve_tensor(self: Any, read_item: Any) -> Tensor:
        if (conversion := getattr(self, "tp_conversions", {}).get(read_item.dest_index.fqn)) is None:
            return resolve_others(self, read_item)
        return torch.empty(read_item.lengths, dtype=conversion.target.dtype, device="cpu")

    @wraps(commit_others)
    def commit_tensor(self: Any, read_item: Any, tensor: Tensor) -> None:
        if (conversion := getattr(self, "tp_conversions", {}).get(read_item.dest_index.fqn)) is None:
            commit_others(self, read_item, tensor)
        else:
            conversion.commit(tensor, read_item.dest_index.offset)

    kind.create_local_plan, kind.resolve_tensor, kind.commit_tensor = create_local_plan, resolve_tensor, commit_tensor
