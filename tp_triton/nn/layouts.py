"""Parameters that have two layouts, the dense one and that with extra axes, and which of them a tensor is in.

An optimizer, an initialiser or a checkpoint reader is given bare tensors. A mark on a parameter would be lost in
`to()`, in `.data` and under FSDP2, so the modules are listed instead, and a tensor is found by its memory.
"""

import weakref
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from tp_triton.sharding import Split

Key = TypeVar("Key", bound=Hashable)
_listed: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()  # in one order on every rank


def splits_of(module: nn.Module) -> dict[str, Split]:
    """How the module's own parameters split. One that is not listed has its dense shape."""
    splits = vars(module).get("splits")  # on a module that is not ours, it could be anything
    return splits if isinstance(splits, dict) and all(isinstance(s, Split) for s in splits.values()) else {}


def has_unasked_axes(module: nn.Module) -> bool:
    """Whether one of its own weights keeps an axis, in a program that has not said that it knows of those."""
    own = vars(module)
    return own.get("dense_shapes", False) is None and any(split.dense_shape for split in own.get("splits", {}).values())


class _Listing:
    """Kept among a module's attributes, so that a copy of the module is listed too."""

    def __init__(self, module: nn.Module | None) -> None:
        self.module = None if module is None else weakref.ref(module)
        if module is not None:
            _listed[id(module)] = module

    def __reduce__(self) -> tuple[Any, ...]:
        return _Listing, (self.module and self.module(),)


def enlist(module: nn.Module) -> None:
    vars(module)["tp_listing"] = _Listing(module)


def is_listed(module: nn.Module) -> bool:
    return "tp_listing" in vars(module)


def listed() -> list[nn.Module]:
    return list(_listed.values())


class Holder(NamedTuple):
    module: nn.Module
    name: str
    split: Split

    @property
    def parameter(self) -> Any:
        return self.module._parameters[self.name]


def holders() -> list[Holder]:
    """Of every live parameter that has two layouts."""
    return [
        Holder(module, name, split)
        for module in listed()
        for name, split in splits_of(module).items()
        if split.with_axes.dense_shape and module._parameters.get(name) is not None
    ]


@torch.no_grad()
def memory_of(tensor: Tensor) -> Hashable:
    """The same for a tensor, its `.data` and its entry in a state dict, also where this rank's part is empty."""
    plain = tensor.to_local() if isinstance(tensor, DTensor) else tensor
    if type(plain) not in (Tensor, nn.Parameter) or plain.layout != torch.strided:
        return id(tensor)
    return plain.untyped_storage(), plain.storage_offset(), tensor.shape, plain.stride()


def holder_of(tensor: Tensor) -> Holder | None:
    memory = memory_of(tensor)
    alike = (holder for holder in holders() if holder.split.shape == tensor.shape)
    return next((holder for holder in alike if memory_of(holder.parameter) == memory), None)


class Stored(NamedTuple):
    """A tensor that is to be loaded into a parameter, or into an optimizer's state for it."""

    split: Split  # the parameter's
    shape: tuple[int, ...]
    cuts: frozenset[int] | None  # the axes along which it was distributed, or None for an ordinary tensor

    @classmethod
    def of(cls, split: Split, tensor: Tensor) -> "Stored":
        places: Any = tensor.placements if isinstance(tensor, DTensor) else None
        cuts = None if places is None else frozenset(place.dim for place in places if hasattr(place, "dim"))
        return cls(split, tuple(tensor.shape), cuts)


def stored_layouts(entries: Mapping[Key, Stored], beside: Iterable[Stored] = ()) -> dict[Key, Split]:
    """For the tensors of one checkpoint, a split whose `to_dense` gives each its dense values.

    Those whose shape is neither layout's are left out. What was stored `beside` them counts where they do not tell.
    """
    found, with_axes = {}, _squares_have_axes(list(entries.values()))
    with_axes = _squares_have_axes([*entries.values(), *beside]) if with_axes is None else with_axes
    for key, (split, shape, cuts) in entries.items():
        axes = split.with_axes
        if axes.dense_shape is None or shape not in (axes.shape, axes.dense_shape):
            continue
        if axes.shape != axes.dense_shape:
            found[key] = axes if shape == axes.shape else Split(shape)
        elif with_axes is None:
            found[key] = Split(shape) if cuts is None else split
        else:
            found[key] = axes if with_axes else Split(shape)
    return found


def is_own(layout: Split, split: Split) -> bool:
    """Whether a tensor in that stored layout can be copied to a parameter of `split` as it is."""
    return (layout.dense_shape is None) == (split.dense_shape is None)


def _squares_have_axes(entries: list[Stored]) -> bool | None:
    """A square weight has one shape in both layouts, transposed or not, so the rest of the checkpoint must tell.

    Only `dense_shapes=False` has no tensor in its dense shape, gives axes to a bias or transposes an oblong weight.
    Failing those, the two layouts shard the squares along different axes.
    """
    pairs = [(entry.split.with_axes, entry) for entry in entries if entry.split.with_axes.dense_shape]
    telling = [(axes, entry.shape) for axes, entry in pairs if axes.shape != axes.dense_shape]
    if any(shape == axes.dense_shape for axes, shape in telling):
        return False
    if any(shape == axes.shape and (len(shape) == 2 or len(axes.dense_shape or ()) == 1) for axes, shape in telling):
        return True
    squares = [(axes.dim or 0, entry.cuts or ()) for axes, entry in pairs if axes.shape == axes.dense_shape]
    as_axes, as_dense = all(dim in cuts for dim, cuts in squares), all(1 - dim in cuts for dim, cuts in squares)
    return None if as_axes == as_dense else as_axes
