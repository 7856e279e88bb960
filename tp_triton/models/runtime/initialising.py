"""transformers' initialisation on a sharded model. The family's own code runs, on a dense stand-in for one module."""

from collections import UserDict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from tp_triton.nn.base import ShardedLayer
from tp_triton.nn.state import dense_shape, shard_like, split_of, to_dense
from tp_triton.sharding import local

INITIALISED = "_is_hf_initialized"  # transformers' mark on a module or a tensor that `init_weights()` must leave alone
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

        linear = Conv1D if module.splits["weight"].transposed else nn.Linear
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


class InitialisesAsDense(nn.Module):
    """Each weight is drawn whole, and every rank takes its slice of the first rank's. A collective."""

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        made: list[tuple[nn.Module, _OnDemand]] = []
        super()._init_weights(_stand_in(module, _whole, made))  # type: ignore[misc]
        for owner, parameters in made:
            for name in sorted(parameters.read):
                shard, whole = getattr(owner, name), parameters[name].detach().contiguous()
                if shard.is_meta or self._is_tied_head(owner, shard):
                    continue
                for group in shard.device_mesh.get_all_groups() if isinstance(shard, DTensor) else ():
                    dist.broadcast(whole, group=group, group_src=0)
                local(shard).copy_(local(shard_like(whole, owner, name)))

    def _is_tied_head(self: Any, owner: nn.Module, weight: Tensor) -> bool:
        """A dense model is tied after it is initialised, and keeps the embedding's values, with their padding row."""
        return owner is self.get_output_embeddings() and weight is getattr(self.get_input_embeddings(), "weight", None)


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
    bare = object.__new__(type(model))
    vars(bare).update(vars(nn.Module()), config=model.config)
    return bare


class KeepsBuffers(nn.Module):
    """For a module with buffers that no checkpoint holds. `to_empty` would leave them as stray memory for good."""

    tp_model: Any  # the Hugging Face model around it, `without_modules`

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        blank = [
            name for name in self._non_persistent_buffers_set if getattr(self._buffers.get(name), "is_meta", False)
        ]
        super()._apply(*args, **kwargs)
        if filled := [name for name in blank if not getattr(self, name).is_meta]:
            values = computed_buffers(self.tp_model, self, filled, getattr(self, filled[0]).device)
            for name in filled:
                setattr(self, name, values[name]) if name in values else setattr(getattr(self, name), UNSET, True)
        return self
