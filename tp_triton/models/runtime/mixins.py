"""What `parallelize` adds to the modules that it keeps. They keep their names, attributes, hooks and class name."""

from functools import cache, update_wrapper
from typing import Any

from torch import Tensor, nn

from tp_triton.models.plan import MLP
from tp_triton.models.runtime.norms import add_and_normalise
from tp_triton.nn.fusion import Part, may_fuse
from tp_triton.nn.mlp import fused_mlp, mlp_parts


def mix_in(module: nn.Module, mixin: type, **attributes: Any) -> None:
    if not isinstance(module, mixin):
        base: Any = type(module)
        module.__class__ = _mixed(mixin, base)
    vars(module).update(attributes)


@cache
def _mixed(mixin: type, base: Any) -> type:
    """transformers finds a model's code by its class's name and module, and its arguments by inspecting `forward`."""
    members: dict[str, Any] = {"__module__": base.__module__, "__qualname__": base.__qualname__}
    if (function := vars(mixin).get("forward")) is not None:

        def forward(*args: Any, **kwargs: Any) -> Any:
            return function(*args, **kwargs)

        members["forward"] = update_wrapper(forward, base.forward, updated=())
    return type(base.__name__, (mixin, base), members)


def find(module: Any, path: str) -> Any:
    for name in path.split("."):
        module = getattr(module, name)
    return module


class View:
    """Stands for `module` as the `self` of its class's forward, with other attributes in place of some.

    The module does not change, so other threads see nothing, and a compiled checkpoint has no side effect to refuse.
    """

    def __init__(self, module: nn.Module, stand_ins: dict[str, Any]) -> None:
        object.__setattr__(self, "_viewed", (module, stand_ins))

    def __getattr__(self, name: str) -> Any:
        module, stand_ins = self._viewed
        return stand_ins[name] if name in stand_ins else getattr(module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._viewed[0], name, value)


class FusedForward(nn.Module):
    """Runs the module's MLP as one op. If a part has been hooked, wrapped or replaced, its own forward runs."""

    tp_mlp: MLP | None = None  # a slice of a Sequential is a new one, which has none
    tp_activation: tuple[Any, str]  # the module or function, if the plan named an attribute, and our name for it

    def tp_fused(self, x: Tensor, *around: str) -> Tensor | None:
        """`around` names the modules that hold the MLP's layers, whose own forward the op also stands for."""
        if (style := self.tp_mlp) is None:
            return None
        names = [name for name in (style.first, style.up, style.out) if name]
        layers, (function, activation) = [find(self, name) for name in names], self.tp_activation
        parts = mlp_parts(names, layers) + [Part(name, find(self, name)) for name in around]
        if function is not None:
            parts.append(Part(style.activation, find(self, style.activation), original=function))
        return fused_mlp(x, layers, activation) if may_fuse("mlp", parts, layers[-1]) else None


class FusedModule(FusedForward):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        y = self.tp_fused(args[0]) if len(args) == 1 and not kwargs else None
        if y is None or self.tp_mlp is None:
            return super().forward(*args, **kwargs)
        rest = list(self)[3:] if isinstance(self, nn.Sequential) else [find(self, name) for name in self.tp_mlp.then]
        for layer in rest:
            y = layer(y)
        return y


class FusedBertLayer(FusedForward):
    output: Any

    def feed_forward_chunk(self, attention_output: Tensor) -> Tensor:
        y = self.tp_fused(attention_output, "intermediate", "output")
        if y is None:
            return super().feed_forward_chunk(attention_output)  # type: ignore[misc]
        return add_and_normalise(self.output.LayerNorm, attention_output, self.output.dropout(y))
