"""Recognising an MLP, and a mixture of experts."""

import operator
from dataclasses import replace
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import nn
from torch.fx import Node

from tp_triton.models import families
from tp_triton.models.plan import MLP, BertMLP, Mixture
from tp_triton.models.probes import is_elementwise
from tp_triton.models.recognition import graphs
from tp_triton.models.runtime.mixins import find
from tp_triton.models.styles.experts import layout_of
from tp_triton.models.styles.linear import features_of
from tp_triton.models.tracing import arguments_of


def part_of(module: nn.Module, path: str | None) -> Any:
    try:
        return find(module, path) if path else None
    except AttributeError:
        return None


def style_of(module: nn.Module) -> MLP | None:
    """One that replaces the module's forward if that is an MLP and no more. Otherwise the forward stays."""
    for first, up, out in families.MLPS:
        shapes = [features_of(part_of(module, name)) for name in (first, up or first, out)]
        if not (shapes[0] and shapes[2] and shapes[0] == shapes[1]):
            continue
        packed = not up and shapes[0][1] == 2 * shapes[2][0]
        if packed or shapes[0][1] == shapes[2][0]:
            inner = [name for name in families.INNER_DROPOUTS if type(part_of(module, name)) is nn.Dropout]
            inline = MLP(first, None, out, up, packed=packed, dropout=(*inner, *graphs.rates_of(module)), inline=True)
            return (_bert if "." in first else _alone)(module, inline) or inline
    return None


def _alone(module: nn.Module, names: MLP) -> MLP | None:
    given = list(arguments_of(module))

    def read(result: Any) -> MLP | None:
        then, result = graphs.dropouts(module, result)
        found = _read(module, names, result, given[0])
        return found and replace(found, then=then)

    return graphs.shape_of(module, given, read) if len(given) == 1 else None


def _read(module: nn.Module, names: MLP, result: Any, x: str) -> MLP | None:
    out, hidden = graphs.call(result)
    dropout, hidden = graphs.dropouts(module, hidden)
    factors = graphs.operands(hidden, operator.mul)
    if out != names.out or len(factors) != 1 + bool(names.up or names.packed):
        return None
    for activated, *gated in (factors, factors[::-1]):
        activation, pre = graphs.call(activated)
        if isinstance(pre, Node) and pre.target in (F.gelu, F.relu, F.silu) and not any(pre.kwargs.values()):
            activation, pre = pre.target.__name__, pre.args[0]
        elif activation is None or not is_elementwise(find(module, activation)):
            continue
        sources = [_source(node, x) for node in (pre, *gated)]
        expected = [(names.first, 0), (names.first, 1)] if names.packed else [(names.first, None), (names.up, None)]
        if sources == expected[: len(sources)]:
            functional = not all(isinstance(find(module, name), nn.Module) for name in dropout)
            return replace(names, activation=activation, dropout=dropout, inline=functional)
    return None


def _source(node: Any, x: str) -> tuple[str | None, Any]:
    """The layer that computes `node` from the input, and which half of its output it is."""
    halves, half = graphs.item(node)
    if half is not None:
        if halves.target != "chunk" or (*halves.args[1:], *halves.kwargs.values()) != (2, -1):
            return None, None
        node = halves.args[0]
    layer, argument = graphs.call(node)
    return (layer, half) if graphs.is_input(argument, x) else (None, None)


def _branch_end(prefix: str, x: str, result: Any) -> Any:
    """The dense layer's node, if `result` is BERT's `LayerNorm(dropout(dense(...)) + x)`."""
    norm, total = graphs.call(result)
    terms = graphs.operands(total, operator.add)
    branches = [graphs.call(term) for term in terms if not graphs.is_input(term, x)]
    fits = norm == f"{prefix}LayerNorm" and len(terms) == 2 and [name for name, _ in branches] == [f"{prefix}dropout"]
    return branches[0][1] if fits and graphs.call(branches[0][1])[0] == f"{prefix}dense" else None


def _bert(module: nn.Module, names: MLP) -> MLP | None:
    def read(result: Any) -> MLP | None:
        found = _read(module, names, _branch_end("output.", "attention_output", result), "attention_output")
        return BertMLP(found.first, found.activation, found.out) if found and not found.dropout else None

    opened = ("intermediate", "output")
    return graphs.shape_of(module, ["attention_output"], read, method="feed_forward_chunk", opened=opened)


def is_post_norm(module: nn.Module) -> bool:
    def read(end: Any, result: Any) -> bool:
        return graphs.is_input(graphs.call(end(result))[1], "hidden_states")

    given = ["hidden_states", "input_tensor"]
    fits = isinstance(part_of(module, "LayerNorm"), nn.Module) and list(arguments_of(module)) == given
    return fits and bool(graphs.shape_of(module, given, partial(read, partial(_branch_end, "", given[1]))))


def mixture_of(module: nn.Module) -> Mixture | None:
    experts = part_of(module, "experts")
    shared = next((name for name in families.SHARED_EXPERTS if isinstance(part_of(module, name), nn.Module)), None)
    if not (shared and isinstance(experts, nn.Module) and layout_of(experts)):
        return None
    gated = isinstance(part_of(module, families.SHARED_EXPERT_GATE), nn.Module)
    return Mixture("experts", shared, families.SHARED_EXPERT_GATE if gated else None)
