"""A list of changes to a model. It is drawn up and checked whole, and only then carried out."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from tp_triton import private
from tp_triton.comm.groups import link_named, locate
from tp_triton.models.options import Options
from tp_triton.models.plan import join
from tp_triton.models.runtime import mixins
from tp_triton.models.runtime.initialising import INITIALISED
from tp_triton.models.runtime.layers import ModelDropout
from tp_triton.models.runtime.replicated import PASSIVE, HeadSlice, mixin_for
from tp_triton.nn.base import ShardedLayer
from tp_triton.nn.dense import check_nothing_lost
from tp_triton.nn.state import shard_dense_entries
from tp_triton.sharding import Split, local

# `gradient_checkpointing_enable()` leaves a hook from here on the embedding, which makes its output require a gradient.
_REQUIRES_GRAD = ("transformers.modeling_utils",)


def is_conv1d(module: nn.Module) -> bool:
    """GPT-2's linear layer, whose weight is `[in, out]`."""
    return (type(module).__module__, type(module).__name__) == ("transformers.pytorch_utils", "Conv1D")


def _is_dropout(module: nn.Module) -> bool:
    return type(module).__module__ == nn.Dropout.__module__ or isinstance(module, nn.Dropout)


def _marked_as(dense: Any, ours: Any) -> Any:
    """Or `init_weights()` would draw a pretrained model's weights anew."""
    if hasattr(dense, INITIALISED):
        setattr(ours, INITIALISED, getattr(dense, INITIALISED))
    return ours


class Surgery:
    def __init__(self, model: nn.Module, mesh: DeviceMesh | None, options: Options) -> None:
        self.model, self.mesh, self.options = model, mesh, options
        self.group, self.ranks, self.rank = locate(mesh)
        self.layers: dict[str, nn.Module] = {}  # replacements, on the meta device
        self.mixins: list[tuple[str, type, dict[str, Any]]] = []  # with the attributes that they need
        self.kept: set[str] = set()  # dropout that stays the model's own
        self.summed: set[str] = set()  # replicated modules that each rank applies to its own heads
        self.slices: dict[str, dict[str, HeadSlice]] = {}  # of those, the parameters with an entry for each head
        self.in_place: dict[str, dict[str, Split]] = {}  # modules that stay, with their parameters split
        self.fused: set[str] = set()  # MLPs that run as one op
        self.readers: dict[str, tuple[str, ...]] = {}  # the children whose parameters a module reads
        self.verified: list[str] = []  # Hugging Face models that are held to the dense one at the call
        self.aliases: set[str] = set()  # modules that hold a sharded layer's parameter, and do not use it
        self.last_steps: list[Callable[[], None]] = []  # which need to see the changed model, and cannot fail

    def get(self, path: str) -> Any:
        """A module, a parameter or any other attribute of the dense model."""
        try:
            return mixins.find(self.model, path) if path else self.model
        except AttributeError:
            raise ValueError(f"the plan names {path}, which the model does not have") from None

    def is_verified(self, name: str) -> bool:
        return any(not model or name.startswith(f"{model}.") for model in self.verified)

    def split_in_place(self, name: str, splits: dict[str, Split], mixin: type, **attributes: Any) -> None:
        if self.options.dense_shapes:
            raise ValueError(f"dense_shapes=True cannot be honoured for {name}, which packs several weights into one")
        self.in_place[name] = splits
        self.mix_in(name, mixin, splits=splits, mesh=self.mesh, **attributes)

    def replace(self, name: str, layer: nn.Module) -> None:
        dense = self.model.get_submodule(name)
        if not name:
            raise ValueError(f"a lone {type(dense).__name__} cannot be replaced in place: use a layer's from_dense")
        if name in self.layers:
            raise ValueError(f"the plan shards {name} twice")
        check_nothing_lost(name, dense, "parallelize", _REQUIRES_GRAD if isinstance(dense, nn.Embedding) else ())
        if private.has_hooks(dense):
            private.share_forward_hooks(dense, layer)
        if is_conv1d(dense) and isinstance(layer, ShardedLayer):
            split = layer.splits["weight"]
            layer.splits["weight"] = replace(
                split, dense_shape=(split.dense_shape or split.shape)[::-1], transposed=True
            )
        self.layers[name] = _marked_as(dense, layer.train(dense.training))

    def mix_in(self, name: str, mixin: type, **attributes: Any) -> None:
        if "forward" in vars(self.model.get_submodule(name)):
            raise ValueError(f"{name or 'the model'} has a patched forward: patch it after parallelize")
        self.mixins.append((name, mixin, attributes))

    def replicate_the_rest(self) -> None:
        for name, module in self.model.named_modules(remove_duplicate=False):
            if name in self.layers or name in self.kept or name in self.in_place:
                continue
            if type(module) is nn.Dropout:
                self.replace(name, ModelDropout(module.p, mesh=self.mesh))
            elif _is_dropout(module) and not self.is_verified(name):  # whose ranks share a seed
                raise ValueError(f"{name} is a {type(module).__name__}, whose masks could differ between the ranks")
            holders = [module, *(child for child in module.children() if isinstance(child, PASSIVE))]
            reads = tuple(key for key in self.readers.get(name, ()) if join(name, key) not in self.layers)
            if reads or (name not in self.aliases and any(list(each.parameters(recurse=False)) for each in holders)):
                summed = dict(tp_summed_over=self.group) if name in self.summed else {}
                slices = dict(tp_slices=self.slices[name]) if name in self.slices else {}
                self.mix_in(name, mixin_for(module), **summed, **slices, **dict(tp_reads=reads) if reads else {})

    def check_shared_modules(self) -> None:
        """A module that has two names must be treated alike under both."""
        seen: dict[int, tuple[str, Any]] = {}
        for name, module in self.model.named_modules(remove_duplicate=False):
            if list(module.parameters(recurse=False)):
                treatment = (repr(self.layers.get(name)), name in self.summed, name in self.in_place)
                first, theirs = seen.setdefault(id(module), (name, treatment))
                if theirs != treatment:
                    raise ValueError(f"{first} and {name} are one module, but the plan does not treat them alike")

    def splits(self) -> dict[int, Split]:
        """By the id of the dense parameter. Those that are tied must split alike."""
        found: dict[int, tuple[str, Split]] = {}
        for path, parameter in self.model.named_parameters(remove_duplicate=False):
            owner, _, name = path.rpartition(".")
            if owner in self.aliases:
                own = Split(tuple(parameter.shape))
                found[id(parameter)] = found.get(id(parameter), ("", own))
                continue
            layer: Any = self.layers.get(owner)
            split = (layer.splits if layer else self.in_place.get(owner, {})).get(name, Split(tuple(parameter.shape)))
            first, theirs = found.get(id(parameter), ("", split))
            if first and theirs != split:
                raise ValueError(
                    f"{first} and {path} are tied, but the plan does not split them alike: "
                    "a tied pair is 'embedding' and 'head', or neither is in the plan"
                )
            found[id(parameter)] = (first or path, split)
        return {key: split for key, (_, split) in found.items()}

    @torch.no_grad()
    def carry_out(self, splits: dict[int, Split]) -> None:
        """One module at a time, so that each dense weight is freed as its shard is made."""
        made: dict[int, nn.Parameter] = {}
        done: set[int] = set()
        for name in [name for name, _ in self.model.named_modules(remove_duplicate=False)]:
            module = self.model.get_submodule(name)
            if id(module) in done:  # met before, under another name
                continue
            target = self.layers.get(name, module)
            for key, dense in list(module.named_parameters(recurse=False, remove_duplicate=False)):
                if id(dense) not in made:
                    made[id(dense)] = self._distribute(dense, splits[id(dense)])
                setattr(target, key, made[id(dense)])
            done.add(id(target))
            if target is not module:
                self.model.set_submodule(name, target)
                continue
            if list(module.parameters(recurse=False)):
                module.register_load_state_dict_pre_hook(shard_dense_entries)
            for key, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
                if self.mesh and not buffer.is_meta:
                    setattr(module, key, self._share(buffer.to(self.mesh.device_type).contiguous()))
        for name, mixin, attributes in self.mixins:
            mixins.mix_in(self.model.get_submodule(name), mixin, **attributes)
        for step in self.last_steps:
            step()

    def _distribute(self, dense: nn.Parameter, split: Split) -> nn.Parameter:
        shard = split.distribute(split.from_dense(dense), self.mesh)
        if split.dim is None and not shard.is_meta:
            self._share(local(shard))
        return _marked_as(dense, nn.Parameter(shard, dense.requires_grad))

    def _share(self, tensor: torch.Tensor) -> torch.Tensor:
        """A new task head, for one, differs on ranks that were seeded apart."""
        if self.group:
            link_named(self.group).run("broadcast", tensor.view(-1).view(torch.uint8))
        return tensor
