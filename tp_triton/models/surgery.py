"""A list of changes to a model. All of it is checked before any of it is carried out."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from tp_triton import private
from tp_triton.comm.groups import link_named, locate
from tp_triton.models import roles
from tp_triton.models.compat import INITIALISED, REQUIRING_GRAD, is_conv1d
from tp_triton.models.plan import Options, find
from tp_triton.models.roles import Kind, Role
from tp_triton.nn.base import ShardedLayer, watch_layouts
from tp_triton.nn.dense import check_nothing_lost
from tp_triton.nn.guards.replaced import remember
from tp_triton.nn.layouts import enlist
from tp_triton.nn.state import shard_dense_entries, shard_of_first_rank
from tp_triton.sharding import Split, lay_out


def _marked_as(dense: Any, ours: Any) -> Any:
    """Or `init_weights()` would draw a pretrained model's weights anew."""
    if hasattr(dense, INITIALISED):
        setattr(ours, INITIALISED, getattr(dense, INITIALISED))
    return ours


class Surgery:
    """Everything is by the names of the dense model's modules."""

    def __init__(
        self,
        model: nn.Module,
        mesh: DeviceMesh | None,
        options: Options,
        proved: Collection[str] = (),
        checks_plan: bool = True,
        settled: Collection[int] = (),
    ) -> None:
        """`proved` are the Hugging Face models that are verified on a small copy.

        `settled` are the ids of the modules and parameters that are sharded already, if the others were added later.
        """
        self.settled = settled
        self.checks_plan = checks_plan  # against the model's code. `verify` lets a wrong one through, to diagnose it.
        self.model, self.mesh, self.options, self.proved = model, mesh, options, proved
        self.group, self.ranks, self.rank = locate(mesh)
        self.layers: dict[str, nn.Module] = {}  # replacements, on the meta device
        self.roles: dict[str, list[Role]] = {}  # the innermost first
        self.attributes: dict[str, dict[str, Any]] = {}  # to set on modules that stay
        self.in_place: dict[str, dict[str, Split]] = {}  # modules that stay, with their parameters split
        self.kept: set[str] = set()  # dropout that stays the model's own
        self.attentions: set[str] = set()  # modules that run their own code on this rank's heads
        self.fused: set[str] = set()  # MLPs that run as one op
        self.aliases: set[str] = set()  # modules that hold a sharded layer's parameter, and do not use it

    def get(self, path: str) -> Any:
        """A module, a parameter or any other attribute of the dense model."""
        try:
            return find(self.model, path) if path else self.model
        except AttributeError:
            raise ValueError(f"the plan names {path}, which the model does not have") from None

    def is_settled(self, part: nn.Module | nn.Parameter) -> bool:
        return id(part) in self.settled

    def modules(self) -> list[tuple[str, nn.Module]]:
        """Those that are still dense, under each of their names."""
        return [pair for pair in self.model.named_modules(remove_duplicate=False) if not self.is_settled(pair[1])]

    def is_proved(self, name: str) -> bool:
        return any(not model or name.startswith(f"{model}.") for model in self.proved)

    def add(self, name: str, role: Role, may_be_patched: bool = False) -> None:
        """A forward that is patched on the instance wraps the role, which only some roles allow."""
        module = self.model.get_submodule(name)
        if "forward" in vars(module) and not may_be_patched:
            raise ValueError(f"{name or 'the model'} has a patched forward: patch it after parallelize")
        roles.require_methods(type(module), role.methods)
        self.roles[name] = [*(each for each in self.roles.get(name, ()) if type(each) is not type(role)), role]

    def role(self, name: str, kind: type[Kind]) -> Kind | None:
        return next((role for role in self.roles.get(name, ()) if isinstance(role, kind)), None)

    def set_attributes(self, name: str, /, **attributes: Any) -> None:
        self.attributes.setdefault(name, {}).update(attributes)

    def split_in_place(self, name: str, splits: dict[str, Split], role: Role) -> None:
        self.in_place[name] = splits
        self.set_attributes(name, splits=splits, mesh=self.mesh, dense_shapes=self.options.dense_shapes)
        self.add(name, role)

    def replace(self, name: str, layer: nn.Module) -> None:
        dense = self.model.get_submodule(name)
        if not name:
            raise ValueError(f"a lone {type(dense).__name__} cannot be replaced in place: use a layer's from_dense")
        if name in self.layers:
            raise ValueError(f"the plan shards {name} twice")
        check_nothing_lost(name, dense, "parallelize", (REQUIRING_GRAD,) if isinstance(dense, nn.Embedding) else ())
        if private.has_hooks(dense):
            private.share_forward_hooks(dense, layer)
        if is_conv1d(dense) and isinstance(layer, ShardedLayer):
            split = layer.splits["weight"]
            layer.splits["weight"] = replace(
                split, dense_shape=(split.dense_shape or split.shape)[::-1], transposed=True
            )
        self.layers[name] = _marked_as(dense, layer.train(dense.training))

    def lay_out(self) -> None:
        """Takes the extra axes off the split parameters, where `dense_shapes` asks for it and a plain shard will do."""
        asked = self.options.dense_shapes
        for name, layer in self.layers.items():
            if isinstance(layer, ShardedLayer):
                layer.dense_shapes, layer.splits = asked, lay_out(layer.splits, self.ranks, asked, name)
                layer.chunks, layer.reduce_dtype = self.options.chunks, self.options.reduce_dtype
                if (axes := layer.splits["weight"].axes) and axes.transposed:
                    vars(layer).update(transposed=True)
        for name, splits in self.in_place.items():
            splits.update(lay_out(splits, self.ranks, asked, name))

    def _check_shared_modules(self) -> None:
        """A module that has two names must be treated alike under both."""
        seen: dict[int, tuple[str, Any]] = {}
        for name, module in self.model.named_modules(remove_duplicate=False):
            if list(module.parameters(recurse=False)):
                summed = any(getattr(role, "summed_over", "") for role in self.roles.get(name, ()))
                treatment = (repr(self.layers.get(name)), summed, name in self.in_place)
                first, theirs = seen.setdefault(id(module), (name, treatment))
                if theirs != treatment:
                    raise ValueError(f"{first} and {name} are one module, but the plan does not treat them alike")

    def _splits(self) -> dict[int, Split]:
        """By the id of the dense parameter. Those that are tied must split alike."""
        found: dict[int, tuple[str, Split]] = {}
        for path, parameter in self.model.named_parameters(remove_duplicate=False):
            owner, _, name = path.rpartition(".")
            if self.is_settled(parameter):
                continue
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
    def carry_out(self) -> None:
        """After the last checks. One module at a time, so that each dense weight is freed as its shard is made."""
        self._check_shared_modules()
        splits = self._splits()
        made: dict[int, nn.Parameter] = {}
        done: set[int] = set()
        for name in [name for name, _ in self.model.named_modules(remove_duplicate=False)]:
            module = self.model.get_submodule(name)
            if id(module) in done:  # met before, under another name
                continue
            target = self.layers.get(name, module)
            for key, dense in list(module.named_parameters(recurse=False, remove_duplicate=False)):
                if id(dense) not in made:
                    made[id(dense)] = dense if self.is_settled(dense) else self._distribute(dense, splits[id(dense)])
                setattr(target, key, made[id(dense)])
                remember(dense, target, key)
            done.add(id(target))
            if target is not module:
                self.model.set_submodule(name, target)
                continue
            if list(module.parameters(recurse=False)) and not self.is_settled(module):
                module.register_load_state_dict_pre_hook(shard_dense_entries)
            for key, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
                if self.mesh and not buffer.is_meta:
                    setattr(module, key, self._share(buffer.to(self.mesh.device_type).contiguous()))
        self._give_roles()

    def _give_roles(self) -> None:
        for name, attributes in self.attributes.items():
            vars(self.model.get_submodule(name)).update(attributes)
        by_module: dict[nn.Module, dict[type, Role]] = {}  # one that has two names gets each kind of role once
        for name, added in self.roles.items():
            by_module.setdefault(self.model.get_submodule(name), {}).update({type(role): role for role in added})
        for module, own in by_module.items():
            roles.add_role(module, *own.values())
        for module, own in by_module.items():
            for role in own.values():
                role.finish(module)
        enlist(self.model)  # so that a weight's layer can be found from it
        for module in self.model.modules():
            watch_layouts(module)

    def _distribute(self, dense: nn.Parameter, split: Split) -> nn.Parameter:
        shard = shard_of_first_rank(split.from_dense(dense), split, self.mesh)
        return _marked_as(dense, nn.Parameter(shard, dense.requires_grad))

    def _share(self, tensor: torch.Tensor) -> torch.Tensor:
        """A buffer that is drawn at random differs on ranks that were seeded apart."""
        if self.group:
            link_named(self.group).run("broadcast", tensor.view(-1).view(torch.uint8))
        return tensor
