"""transformers' initialisation on a sharded model. The family's own code runs, on a dense stand-in for one module."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tp_triton.models.gathered import blank, gathered, stand_in
from tp_triton.models.roles import Role, dense_class_of, overrides

UNSET = "tp_unset"  # ours, on a buffer that `to_empty` left uninitialised, since an outer module computes it


class InitialisesAsDense(Role):
    """Each weight is drawn in full, and every rank takes its slice of the first rank's. A collective."""

    @overrides("_init_weights")
    def initialise(self, model: Any, dense: Callable[[nn.Module], None], /, module: nn.Module) -> None:
        with torch.no_grad(), gathered(module, keeps=partial(_is_tied_head, model)) as whole:
            dense(whole)


def _is_tied_head(model: Any, owner: nn.Module, name: str) -> bool:
    """A dense model is tied after it is initialised, and keeps the embedding's values, with their padding row."""
    weight = getattr(owner, name)
    return owner is model.get_output_embeddings() and weight is getattr(model.get_input_embeddings(), "weight", None)


def computed_buffers(
    model: Any, module: nn.Module, names: list[str], device: torch.device | str, path: str = ""
) -> dict[str, Tensor]:
    """Those of the named buffers that `model`, a Hugging Face one, computes as it initialises `module`.

    They are the buffers of the submodule at `path`. Nothing is changed.
    """
    buffers = dict(module.get_submodule(path).named_buffers(recurse=False, remove_duplicate=False))
    marks = {name: torch.full(buffers[name].shape, -1, dtype=buffers[name].dtype, device=device) for name in names}
    holder = (dense := stand_in(module, blank)).get_submodule(path)
    vars(holder)["_buffers"] = {n: marks[n].clone() if n in marks else b.to("meta") for n, b in buffers.items()}
    model._init_weights(dense)
    return {name: getattr(holder, name) for name, mark in marks.items() if not torch.equal(getattr(holder, name), mark)}


def without_modules(model: Any) -> Any:
    """As much of a Hugging Face model as computes buffers. A part that held the model would keep its memory alive."""
    bare = object.__new__(dense_class_of(model))
    vars(bare).update(vars(nn.Module()), config=model.config)
    return bare


@dataclass(eq=False)
class KeepsBuffers(Role):
    """On a module with buffers that no checkpoint holds. `to_empty` would leave them uninitialised for good."""

    model: Any  # the Hugging Face model around it, `without_modules`

    @overrides("_apply")
    def convert(self, module: nn.Module, dense: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        buffers = {name: module._buffers.get(name) for name in module._non_persistent_buffers_set}
        empty = [name for name, buffer in buffers.items() if buffer is not None and buffer.is_meta]
        dense(*args, **kwargs)
        if filled := [name for name in empty if not getattr(module, name).is_meta]:
            values = computed_buffers(self.model, module, filled, getattr(module, filled[0]).device)
            for name in filled:
                if name in values:
                    setattr(module, name, values[name])
                else:
                    setattr(getattr(module, name), UNSET, True)
        return module
