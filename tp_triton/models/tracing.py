"""What a module's forward does: as a graph in which its children are single calls, or on a few numbers.

A comparison of numbers cannot show that a forward is only an MLP: a clamp that small inputs never reach would be lost.
"""

import dis
import inspect
import operator
from collections.abc import Callable, Collection, Iterator
from functools import cache
from types import MethodType
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Graph, Node, Proxy
from torch.fx.proxy import GraphAppendingTracer

from tp_triton.models.bytecode import nested
from tp_triton.models.plan import find, join
from tp_triton.models.roles import View, dense_class_of
from tp_triton.nn.fusion import is_patched, undecorated

Shape = TypeVar("Shape")

# Python modules whose classes know no family's parts.
_GENERIC = (
    "builtins",
    "torch.",
    "transformers.modeling_utils",
    "transformers.generation.",
    "transformers.integrations.",
    "transformers.utils.",
    "transformers.distributed.",
)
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

    def __iter__(self) -> Iterator[Any]:
        return iter([getattr(self, name) for name in self._real._modules])

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._path in self._tracer.opened or type(self._real) is nn.Identity:
            return type(self._real).forward(self, *args, **kwargs)
        return self._tracer.create_proxy("call_module", self._path, args, kwargs)


def arguments_of(module: nn.Module) -> dict[str, inspect.Parameter]:
    named = list(inspect.signature(type(module).forward).parameters.values())[1:]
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
        result = undecorated(getattr(dense_class_of(module), method))(_Traced(module, "", tracer), **values)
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


def shape_of(
    module: nn.Module, given: Collection[str], read: Callable[[Any], Shape | None], **options: Any
) -> Shape | None:
    """What `read` makes of the forward's result, if it is the same in every mode, and the forward does nothing else.

    A patched method has no shape, since it may have effects that no graph shows.
    """
    if is_patched(type(module), options.get("method", "forward")):
        return None
    shapes = []
    for mode in MODES:
        if (output := trace(module, given, mode, **options)) is None:
            return None
        unused = set(output.graph.nodes) - upstream(output)  # such as a clamp in place
        if any(node.op != "placeholder" and node.target not in (operator.getitem, getattr) for node in unused):
            return None
        shapes.append(read(output.args[0]))
    return shapes[0] if all(shape == shapes[0] for shape in shapes) else None


def is_input(node: Any, name: str) -> bool:
    return isinstance(node, Node) and node.op == "placeholder" and node.target == name


def call(node: Any) -> tuple[str | None, Any]:
    """The child that computes `node` from one value, and that value. Otherwise None, and `node` itself."""
    if isinstance(node, Node) and node.op == "call_module" and len(values := (*node.args, *node.kwargs.values())) == 1:
        return str(node.target), values[0]
    return None, node


def operands(node: Any, operation: Callable[..., Any]) -> list[Any]:
    """Of a sum or a product, however it is bracketed."""
    if isinstance(node, Node) and node.target is operation:
        return [operand for argument in node.args for operand in operands(argument, operation)]
    return [node]


def item(node: Any) -> tuple[Any, Any]:
    """The value that `node` is an item of, and the index. Otherwise `node` itself, and None."""
    return (node.args[0], node.args[1]) if isinstance(node, Node) and node.target is operator.getitem else (node, None)


def dropouts(module: nn.Module, node: Any) -> tuple[tuple[str, ...], Any]:
    """The attributes, rates or nn.Dropouts, of the dropout that `node` ends in, and the value before it."""
    name, before = call(node)
    if isinstance(node, Node) and node.target is F.dropout and isinstance(rate := node.kwargs.get("p"), Number):
        name, before = rate.name, node.args[0]
    elif name is None or type(find(module, name)) is not nn.Dropout:
        return (), node
    earlier, before = dropouts(module, before)
    return (*earlier, name), before


def rates_of(module: nn.Module) -> tuple[str, ...]:
    """Its attributes that look like dropout rates."""
    return tuple(name for name, value in vars(module).items() if "drop" in name and type(value) in (int, float))


def numbers(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape)), dtype=torch.float32, device="cpu")


def probe(module: Any, x: Tensor, **stand_ins: Any) -> Any:
    """What a module or a function makes of `x` on the CPU, or None if it fails. The module's hooks are not called."""
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            if not isinstance(module, nn.Module):
                return module(x)
            sharding = getattr(module, "tp_sharding", None)
            return (sharding.dense_class if sharding else type(module)).forward(View(module, stand_ins), x)
    except Exception:  # the model's own code, which need not take such an input
        return None


def is_close(found: Any, expected: Tensor) -> bool:
    return isinstance(found, Tensor) and found.shape == expected.shape and torch.allclose(found, expected, 1e-4, 1e-5)


def attributes_read(module: nn.Module) -> frozenset[tuple[str, ...]]:
    """Each chain such as `self.conv.weight` in the module's own methods, other than those that build it."""
    own = [base for base in type(module).__mro__ if not base.__module__.startswith(_GENERIC)]
    return frozenset().union(*map(_attributes_read, own))


@cache
def _attributes_read(kind: Any) -> frozenset[tuple[str, ...]]:
    methods = [inspect.unwrap(function) for name, function in vars(kind).items() if "init" not in name]
    found = set[tuple[str, ...]]()
    for code in (each for method in methods if inspect.isfunction(method) for each in nested(method.__code__)):
        chain: list[str] | None = None
        for step in dis.get_instructions(code):
            if chain is not None and step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                chain.append(step.argval)
            elif step.opname != "EXTENDED_ARG":
                found |= {tuple(chain)} if chain else set()
                loaded = step.argval[-1] if isinstance(step.argval, tuple) and step.argval else step.argval
                chain = [] if step.opname.startswith(("LOAD_FAST", "LOAD_DEREF")) and loaded == "self" else None
    return frozenset(found)
