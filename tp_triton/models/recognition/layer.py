"""Recognising a layer that has the block's shape."""

import operator
from collections.abc import Collection
from typing import Any, NamedTuple

from torch import nn
from torch.fx import Node

from tp_triton.models import families
from tp_triton.models.plan import MLP, Attention, Layer, join
from tp_triton.models.recognition import graphs
from tp_triton.models.runtime.mixins import find
from tp_triton.models.tracing import Number, arguments_of


class _Branch(NamedTuple):
    core: Node
    input: Any
    norm: str | None
    after: str | None
    dropouts: tuple[str, ...]
    scale: str | None


def shape_of(
    module: nn.Module, attention: tuple[str, Attention], mlp: tuple[str, MLP], norms: Collection[str]
) -> Layer | None:
    """The layer's attention and MLP are given by name, with their styles."""
    given = list(arguments_of(module))

    def read(result: Any) -> Layer | None:
        terms = graphs.operands(result, operator.add)
        branches = [_branch(module, term, norms) for term in terms if not graphs.is_input(term, given[0])]
        by_core = {branch.core.target: branch for branch in branches if branch}
        if len(terms) != 3 or len(branches) != 2 or set(by_core) != {attention[0], mlp[0]}:
            return None
        first, second = by_core[attention[0]], by_core[mlp[0]]
        parallel, middle = graphs.is_input(second.input, given[0]), graphs.operands(second.input, operator.add)
        in_turn = len(middle) == 2 and set(middle) == {t for t in terms if _branch(module, t, norms) != second}
        if not (graphs.is_input(first.input, given[0]) and (parallel or in_turn) and first.scale == second.scale):
            return None
        if graphs.call(second.core)[0] is None or not _passes_arguments_on(module, first.core):
            return None
        ends, rates = (
            [],
            [*_inner_rates(module, *attention), *(join(mlp[0], k) for k in (*mlp[1].then, *mlp[1].dropout))],
        )
        for names in (first.dropouts, second.dropouts):
            single = len(names) == 1 and isinstance(find(module, names[0]), nn.Module)
            ends.append(names[0] if single else None)
            rates += () if single else names
        return Layer(
            first.norm, attention[0], second.norm, mlp[0], first.after, second.after, ends[0], ends[1], first.scale,
            parallel, tuple(dict.fromkeys(rates)),
        )  # fmt: skip

    return graphs.shape_of(module, given, read) if given else None


def _branch(module: nn.Module, node: Any, norms: Collection[str]) -> _Branch | None:
    def normed(node: Any) -> tuple[str | None, Any]:
        name, before = graphs.call(node)
        return (name, before) if name in norms else (None, node)

    factors = graphs.operands(node, operator.mul)
    scales = [factor for factor in factors if isinstance(factor, Number)]
    if len(factors) - len(scales) != 1 or len(scales) > 1:
        return None
    dropouts, node = graphs.dropouts(module, next(factor for factor in factors if not isinstance(factor, Number)))
    after, node = normed(node)
    core, index = graphs.item(node)
    if not isinstance(core, Node) or core.op != "call_module" or index not in (None, 0):
        return None
    first = next(iter(arguments_of(find(module, str(core.target)))), "")
    norm, x = normed(core.args[0] if core.args else core.kwargs.get(first))
    return _Branch(core, x, norm, after, dropouts, scales[0].name if scales else None)


def _passes_arguments_on(module: nn.Module, core: Node) -> bool:
    """Whether attention gets nothing but the layer's own arguments, under their own names."""
    first, *names = arguments_of(find(module, str(core.target)))
    passed = {**dict(zip(names, core.args[1:])), **core.kwargs}
    withheld = set(names) & set(arguments_of(module)) - set(passed)
    return not withheld and all(name == first or graphs.is_input(value, name) for name, value in passed.items())


def _inner_rates(module: nn.Module, name: str, style: Attention) -> list[str]:
    """Attention's dropout that may come after its output projection, which a block takes out of it."""
    attention = find(module, name)
    found = [*style.dropout, *(key for key, child in attention.named_children() if isinstance(child, nn.Dropout))]
    return [join(name, key) for key in found if key.rpartition(".")[2] not in families.WEIGHT_DROPOUTS]
