"""transformers' initialisation on a sharded model. The family's own code runs, on a dense stand-in for one module."""

from collections import UserDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tp_triton.models.compat import INITIALISED
from tp_triton.models.roles import Role, dense_class_of, overrides
from tp_triton.nn.base import ShardedLayer
from tp_triton.nn.state import dense_shape, fill_from_first_rank, split_of, to_dense

UNSET = "tp_unset"  # ours, on a buffer that `to_empty` left as stray memory, since an outer module computes it


class _OnDemand(UserDict[str, Any]):
    """A module's parameters or children. Each is converted when it is first read."""

    def __init__(self, real: Mapping[str, Any], convert: Callable[[str], Any]) -> None:
        super().__init__(real)
        self.convert, self.read = convert, set[str]()

    def __getitem__(self, name: str) -> Any:
        if name not in self.read and self.data[name] is not None:
            self.data[name] = self.convert(name)
            self.read.add(name)
        return self.data[name]


def _stand_in(module: nn.Module, whole: Callable[..., Tensor], made: list[tuple[nn.Module, _OnDemand]]) -> nn.Module:
    """Of the dense class, since the family's code goes by `isinstance`. It shares the module's buffers."""
    kind: Any = type(module)
    if isinstance(module, ShardedLayer):
        from transformers.pytorch_utils import Conv1D

        linear = Conv1D if module.splits["weight"].with_axes.transposed else nn.Linear
        kind = nn.Embedding if isinstance(module, nn.Embedding) else linear
    stand_in, parameters = object.__new__(kind), _OnDemand(module._parameters, partial(whole, module))
    children = _OnDemand(module._modules, lambda name: _stand_in(module.get_submodule(name), whole, made))
    vars(stand_in).update(vars(module), _parameters=parameters, _modules=children)
    made.append((module, parameters))
    return stand_in


def _blank(module: nn.Module, name: str) -> Tensor:
    shard = getattr(module, name)
    return torch.empty(dense_shape(shard, split_of(module, name)), dtype=shard.dtype, device="meta")


def _whole(module: nn.Module, name: str) -> Tensor:
    shard = getattr(module, name)
    whole = nn.Parameter(
        _blank(module, name) if shard.is_meta else to_dense(shard, split_of(module, name)).clone(), False
    )
    setattr(whole, INITIALISED, getattr(shard, INITIALISED, False))
    return whole


class InitialisesAsDense(Role):
    """Each weight is drawn whole, and every rank takes its slice of the first rank's. A collective."""

    @overrides("_init_weights")
    def initialise(self, model: Any, dense: Callable[[nn.Module], None], /, module: nn.Module) -> None:
        made: list[tuple[nn.Module, _OnDemand]] = []
        with torch.no_grad():
            dense(_stand_in(module, _whole, made))
            for owner, parameters in made:
                for name in sorted(parameters.read):
                    shard = getattr(owner, name)
                    if not (shard.is_meta or _is_tied_head(model, owner, shard)):
                        fill_from_first_rank(shard, split_of(owner, name).from_dense(parameters[name].detach()))


def _is_tied_head(model: Any, owner: nn.Module, weight: Tensor) -> bool:
    """A dense model is tied after it is initialised, and keeps the embedding's values, with their padding row."""
    return owner is model.get_output_embeddings() and weight is getattr(model.get_input_embeddings(), "weight", None)


def computed_buffers(
    model: Any, module: nn.Module, names: list[str], device: torch.device | str, path: str = ""
) -> dict[str, Tensor]:
    """Those of the named buffers that `model`, a Hugging Face one, computes as it initialises `module`.

    They are the buffers of the submodule at `path`. Nothing is changed.
    """
    buffers = dict(module.get_submodule(path).named_buffers(recurse=False, remove_duplicate=False))
    marks = {name: torch.full(buffers[name].shape, -1, dtype=buffers[name].dtype, device=device) for name in names}
    holder = (blank := _stand_in(module, _blank, [])).get_submodule(path)
    vars(holder)["_buffers"] = {n: marks[n].clone() if n in marks else b.to("meta") for n, b in buffers.items()}
    model._init_weights(blank)
    return {name: getattr(holder, name) for name, mark in marks.items() if not torch.equal(getattr(holder, name), mark)}


def without_modules(model: Any) -> Any:
    """As much of a Hugging Face model as computes buffers. A part that held the model would keep its memory alive."""
    bare = object.__new__(dense_class_of(model))
    vars(bare).update(vars(nn.Module()), config=model.config)
    return bare


@dataclass(eq=False)
class KeepsBuffers(Role):
    """On a module with buffers that no checkpoint holds. `to_empty` would leave them as stray memory for good."""

    model: Any  # the Hugging Face model around it, `without_modules`

    @overrides("_apply")
    def convert(self, module: nn.Module, dense: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        buffers = {name: module._buffers.get(name) for name in module._non_persistent_buffers_set}
        blank = [name for name, buffer in buffers.items() if buffer is not None and buffer.is_meta]
        dense(*args, **kwargs)
        if filled := [name for name in blank if not getattr(module, name).is_meta]:
            values = computed_buffers(self.model, module, filled, getattr(module, filled[0]).device)
            for name in filled:
                if name in values:
                    setattr(module, name, values[name])
                else:
                    setattr(getattr(module, name), UNSET, True)
        return module
