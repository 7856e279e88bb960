"""What a module's forward does, as a graph in which its children are single calls. Nothing is computed.

A comparison of numbers cannot show that a forward is only an MLP: a clamp that small inputs never reach would be lost.
"""

import dis
import inspect
from collections.abc import Collection
from functools import cache
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph, Node, Proxy
from torch.fx.proxy import GraphAppendingTracer

from tp_triton.models.plan import join

# Code often branches on these. A forward has a shape only if it has it in all of them.
MODES = ((False, torch.float32), (True, torch.float16))


class Number(float):
    """A module's attribute, which remembers its name."""

    name: str


class _Value(Proxy):
    @property
    def dtype(self) -> torch.dtype:
        return self.tracer.dtype  # type: ignore[attr-defined]

    def __float__(self) -> float:
        self.tracer.create_proxy("call_function", float, (self,), {})
        return 1.0

    def contiguous(self) -> Proxy:
        return self

    def to(self, *args: Any, **kwargs: Any) -> Proxy:
        if not kwargs and len(args) == 1 and (args[0] is self.dtype or getattr(args[0], "attr", None) == "device"):
            return self
        return self.tracer.create_proxy("call_method", "to", (self, *args), kwargs)


class _Tracer(GraphAppendingTracer):
    def __init__(self, training: bool, dtype: torch.dtype, opened: Collection[str]) -> None:
        super().__init__(Graph())
        self.training, self.dtype, self.opened = training, dtype, opened

    def proxy(self, node: Node) -> Proxy:
        return _Value(node, self)


class _Traced:
    """Stands for a module, or for a function that a module holds."""

    def __init__(self, real: Any, path: str, tracer: _Tracer) -> None:
        vars(self).update(_real=real, _path=path, _tracer=tracer)

    def __getattr__(self, name: str) -> Any:
        value, path, tracer = getattr(self._real, name), join(self._path, name), self._tracer
        if name == "training":
            return tracer.training
        if isinstance(value, MethodType) and value.__self__ is self._real:
            return MethodType(value.__func__, self)
        if isinstance(value, Tensor):
            blank = torch.empty(value.shape, dtype=tracer.dtype, device="meta")  # for code that asks for the dtype
            return blank if self._path else tracer.create_proxy("get_attr", path, (), {})
        if type(value) is float or (type(value) is int and any(word in name for word in ("drop", "multiplier"))):
            number = Number(value)
            number.name = path
            return number
        return _Traced(value, path, tracer) if callable(value) else value

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._path in self._tracer.opened or type(self._real) is nn.Identity:
            return type(self._real).forward(self, *args, **kwargs)
        return self._tracer.create_proxy("call_module", self._path, args, kwargs)


def arguments_of(module: nn.Module, method: str = "forward") -> dict[str, inspect.Parameter]:
    named = list(inspect.signature(getattr(type(module), method)).parameters.values())[1:]
    return {each.name: each for each in named if each.kind is each.POSITIONAL_OR_KEYWORD}


def trace(
    module: nn.Module,
    given: Collection[str],
    mode: tuple[bool, torch.dtype] = MODES[0],
    method: str = "forward",
    opened: Collection[str] = (),
) -> Node | None:
    """The node of the result, with a placeholder for each `given` argument. None if the code cannot be followed.

    The children in `opened` are followed too.
    """
    tracer = _Tracer(*mode, opened)
    values = {name: tracer.create_proxy("placeholder", name, (), {}) for name in given}
    try:
        result = inspect.unwrap(getattr(type(module), method))(_Traced(module, "", tracer), **values)
        return tracer.create_node("output", "output", (tracer.create_arg(result),), {})
    except Exception:  # the model's own code, given values that are not tensors
        return None


def upstream(node: Node) -> set[Node]:
    found, waiting = {node}, [node]
    while waiting:
        new = set(waiting.pop().all_input_nodes) - found
        found |= new
        waiting += new
    return found


def attributes_read(module: nn.Module) -> frozenset[tuple[str, ...]]:
    """Each chain such as `self.conv.weight` in the module's own methods, other than those that build it."""
    return _attributes_read(type(module))  # type: ignore[arg-type]


@cache
def _attributes_read(kind: Any) -> frozenset[tuple[str, ...]]:
    own = [base for base in kind.__mro__ if not base.__module__.startswith(("torch.", "transformers.modeling_utils"))]
    methods = [inspect.unwrap(f) for base in own for name, f in vars(base).items() if "init" not in name]
    codes, found = [method.__code__ for method in methods if inspect.isfunction(method)], set[tuple[str, ...]]()
    while codes:
        codes += filter(inspect.iscode, (code := codes.pop()).co_consts)
        chain: list[str] | None = None
        for step in dis.get_instructions(code):
            if chain is not None and step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                chain.append(step.argval)
            elif step.opname != "EXTENDED_ARG":
                found |= {tuple(chain)} if chain else set()
                loaded = step.argval[-1] if isinstance(step.argval, tuple) and step.argval else step.argval
                chain = [] if step.opname.startswith(("LOAD_FAST", "LOAD_DEREF")) and loaded == "self" else None
    return frozenset(found)
