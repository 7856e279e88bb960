"""Reading a traced forward from its result backwards."""

import operator
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import torch.nn.functional as F
from torch import nn
from torch.fx import Node

from tp_triton.models.runtime.mixins import find
from tp_triton.models.tracing import MODES, Number, trace, upstream

Shape = TypeVar("Shape")


def shape_of(
    module: nn.Module, given: Collection[str], read: Callable[[Any], Shape | None], **options: Any
) -> Shape | None:
    """What `read` makes of the forward's result, if it is the same in every mode, and the forward does nothing else."""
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
