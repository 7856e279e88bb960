"""Patches after sharding, of the modules whose own forward runs on a shard: attention, experts and inline MLPs.

A patch that only wraps the forward sees full inputs and outputs, and needs nothing. One that uses the sharded layers
itself may mix heads or features, and the model's proof did not see it. On the class it is proved at the model's next
call. On one attention module it is refused, since it would also skip what `ShardedAttention` does around the forward.
"""

import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from tp_triton.models import compat, proof
from tp_triton.models.bytecode import closure_of, names_in
from tp_triton.models.plan import MLP, Attention, Style, join
from tp_triton.models.recognise import Recipe
from tp_triton.models.roles import Role, dense_class_of, overrides
from tp_triton.models.surgery import Surgery

Layers = tuple[str, ...]  # the attributes that a forward must name to get at a shard


def watch(surgery: Surgery, root: str, recipe: Recipe) -> None:
    """For the Hugging Face model of that name."""
    if not (surgery.group and surgery.mesh):
        return
    model, layers = surgery.get(root), dict[Any, set[Layers]]()
    styles = {name: style for name, style in recipe.styles.items() if _layers_of(style)}
    for name, style in styles.items():
        layers.setdefault(dense_class_of(compat.base_of(model.get_submodule(name))), set()).add(_layers_of(style))
        if isinstance(style, Attention):
            surgery.add(join(root, name), RefusesOwnForward(style.qkv))
    first = {kind: kind.forward for kind in layers}
    role = ProvesPatches(dense_class_of(model), model.config, surgery.mesh, styles, layers, first, dict(first), set())
    for name, module in model.named_modules(prefix=root):
        if compat.is_pretrained(module):
            surgery.add(name, role, may_be_patched=True)


def _layers_of(style: Style) -> Layers:
    if isinstance(style, Attention):
        return style.qkv
    if isinstance(style, MLP) and style.inline:
        return (style.first.partition(".")[0],)
    return ("down_proj",) if style == "experts" else ()


@dataclass(eq=False)
class RefusesOwnForward(Role):
    """On an attention module."""

    layers: Layers

    @overrides("__setattr__")
    def assign(self, module: nn.Module, dense: Callable[..., None], name: str, value: Any) -> None:
        if name == "forward" and _projects(value, [self.layers], type(module).forward):
            raise ValueError(
                f"this forward for one {type(module).__name__} calls the projections itself, and a rank has only its "
                "own heads: patch the class instead, so that the new code is compared with the dense model"
            )
        dense(name, value)


@dataclass(eq=False)
class ProvesPatches(Role):
    """On the model and on each Hugging Face model inside it, which all share one."""

    model_class: Any
    config: Any
    mesh: DeviceMesh
    styles: dict[str, Style]
    layers: dict[Any, set[Layers]]  # for each of their modules' classes
    first: dict[Any, Any]  # and its forward when the model was sharded
    latest: dict[Any, Any]  # and when it was last called
    proved: set[str]  # the code of the later forwards that have passed

    @overrides("forward")
    def forward(self, _: Any, dense: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if any([kind.forward is not forward for kind, forward in self.latest.items()]):
            torch.compiler.disable(self._prove, reason="a class has been patched since the model's last eager call")()
        return dense(*args, **kwargs)

    def _prove(self) -> None:
        """A collective, if there is anything to prove."""
        now = {kind: kind.forward for kind in self.first}
        new = [kind for kind in now if _projects(now[kind], self.layers[kind], self.first[kind])]
        if new and (code := repr([proof.code_of(forward, set()) for forward in now.values()])) not in self.proved:
            if failure := proof.later_failure(self.model_class, self.config, self.mesh, self.styles):
                raise ValueError(
                    f"the patched forward of {new[0].__name__} does not give the dense result on a rank's shard "
                    f"({failure}): patch it before the model is sharded, and that part is then replicated if need be"
                )
            self.proved.add(code)
        self.latest = now


def _projects(function: Any, layers: Collection[Layers], known: Any) -> bool:
    """Whether the code that it can reach, without going through the `known` forward, names one set of `layers`."""
    seen, waiting, named = {id(known): known}, [function], set[str]()
    while waiting:
        if id(each := waiting.pop()) in seen:
            continue
        seen[id(each)] = each
        if inspect.isfunction(each):
            is_generic = each.__globals__.get("__name__", "").startswith(("torch.", "tp_triton."))
            named.update(names := [] if is_generic else names_in(each.__code__))
            waiting += _held_by(each, names)
        elif inspect.ismethod(each):
            waiting.append(each.__func__)
        elif isinstance(each, partial):
            waiting += [each.func, *each.args, *each.keywords.values()]
        elif callable(each) and not isinstance(each, type | nn.Module):
            waiting += [type(each).__call__, *getattr(each, "__dict__", {}).values()]
    return any(map(named.issuperset, layers))


def _held_by(function: Any, names: list[str]) -> list[Any]:
    """Its defaults, its closure, and the globals of those names, its own or those of a Python module that it holds."""
    held = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values(), *closure_of(function)]
    held += map(function.__globals__.get, names)
    return held + [vars(owner).get(name) for owner in held if inspect.ismodule(owner) for name in names]
