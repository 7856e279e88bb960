"""Attention that takes the width of all its heads from its input's shape, as nanoGPT's does."""

import operator
from inspect import Parameter

from torch import nn
from torch.fx import Node

from tp_triton.models.plan import Attention
from tp_triton.models.tracing import arguments_of, trace, upstream


def takes_width_from_input(module: nn.Module, style: Attention, heads: int) -> bool:
    """Whether it can and must be given an input as narrow as this rank's heads, beside its projections' results.

    That is so if only the projections read the input's values, and its width only ever shapes the heads.
    """
    arguments = arguments_of(module)
    given = [name for place, name in enumerate(arguments) if not place or arguments[name].default is Parameter.empty]
    if not given or (result := trace(module, given)) is None:
        return False
    x, uses = next(iter(result.graph.nodes)), list[Node]()
    for node in x.users:
        if node.op == "call_module" and node.target in style.qkv:
            continue
        if node.target == "size" and len(node.args) > 1:
            uses += node.users if node.args[1] in (-1, 2) else ()
        elif node.target == "size" or (node.target is getattr and node.args[1] == "shape"):
            for part in node.users:
                uses += [part] if part.target is not operator.getitem else part.users if _has_width(part) else ()
        elif not (node.target is getattr and node.args[1] == "device"):
            return False

    def shapes_heads(use: Node) -> bool:
        if use.target is operator.floordiv:
            return bool(use.args[1] == heads) and "heads" in style.counts.values()
        return use.target in ("view", "reshape") and all(node.target != style.out for node in upstream(use))

    return bool(uses) and all(map(shapes_heads, uses))


def _has_width(part: Node) -> bool:
    """Whether that part of a shape `[batch, tokens, width]` includes the last."""
    index = part.args[1]
    return 2 in range(3)[index] if isinstance(index, slice) else index in (-1, 2)
