"""What a plan can say about a module, the options that go with it, and how modules are named."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch
from torch import nn

from tp_triton.nn.base import ParallelModule
from tp_triton.sharding import check_dense_shapes

HOW_TO_PLAN = (
    "Pass a plan that maps module names to styles, such as plan={'blocks.*.mlp': 'mlp', 'blocks.*.up': 'column', "
    "'blocks.*.down': 'row', 'tokens': 'embedding', 'lm_head': 'head'}, and check it with tp_triton.verify. "
    "docs/plans.md has every style."
)


@dataclass(frozen=True)
class MLP:
    """A module whose forward is `out(activation(first(x)) * up(x))`, followed by what `then` names."""

    first: str
    activation: str | None  # the attribute that holds it, or the name of one of ours
    out: str
    up: str | None = None
    then: tuple[str, ...] = ()  # modules, or attributes that hold a dropout rate
    packed: bool = False  # `first` computes the features to activate, and then as many for them to gate
    dropout: tuple[str, ...] = ()  # the attributes, rates or nn.Dropouts, that apply before `out`
    inline: bool = False  # the module does more than this, so its own forward stays


@dataclass(frozen=True)
class BertMLP(MLP):
    """On BERT's whole layer, which has the two halves of its MLP in different modules."""


@dataclass(frozen=True)
class Attention:
    """A module that projects into heads, treats each head by itself, and projects out of them."""

    qkv: tuple[str, ...]  # three layers; or Q's, and one for all of K and then all of V; or one for all three
    out: str  # "../" leads to a sibling
    head_dim: int | str | None = None  # or the attribute that holds it. By default it follows from `counts`.
    interleaved: bool = False  # a layer for several of Q, K and V computes them for one KV head, and then for the next
    counts: Mapping[str, str] = field(default_factory=dict)  # attributes to set to this rank's COUNTS
    dropout: tuple[str, ...] = ()  # the attributes, rates or nn.Dropouts, that apply to attention weights
    head_norms: tuple[str, ...] = ()  # modules whose parameters all heads share
    others: tuple[str, ...] = ()  # modules with parameters that act before or after the projections
    wide_norms: tuple[str, ...] = ()  # norms over the features of all heads together
    per_head: tuple[str, ...] = ()  # parameters, or modules with parameters, that have an entry for each head
    gates: tuple[str, ...] = ()  # further projections into the query heads
    latent: str | None = None  # the layer whose output is the KV layer's input, and then a key that all heads share
    biases: tuple[str, ...] = ()  # arguments of forward that have an entry for each head, as ALiBi's has


@dataclass(frozen=True)
class Mixture:
    """A module that calls its experts, and adds any shared expert's output to theirs."""

    experts: str
    shared: str | None
    gate: str | None = None  # a layer whose sigmoid scales the shared expert
    router: str | None = None  # if the module does no more than that, and a block can compute all of it


@dataclass(frozen=True)
class Layer:
    """A layer with a residual path that no norm touches, by the names of its parts. It computes

        h = x + scale * attention_dropout(after_attention(attention(attention_norm(x))))
        y = h + scale * mlp_dropout(after_mlp(mlp(mlp_norm(h))))

    and hands its other arguments to attention under the same names. With a parallel residual, `mlp_norm` reads `x`.
    Its attention and its MLP, which may be a mixture of experts, have styles of their own.
    """

    attention_norm: str | None
    attention: str
    mlp_norm: str | None
    mlp: str = "mlp"
    after_attention: str | None = None  # a norm
    after_mlp: str | None = None
    attention_dropout: str | None = None  # it may be the last step inside attention
    mlp_dropout: str | None = None
    scale: str | None = None  # the attribute that holds it
    parallel: bool = False
    rates: tuple[str, ...] = ()  # of any other dropout. While one applies, the layer's own forward runs.

    @property
    def norms(self) -> tuple[str, ...]:
        names = (self.attention_norm, self.mlp_norm, self.after_attention, self.after_mlp)
        return tuple(dict.fromkeys(name for name in names if name))


COUNTS = ("heads", "kv_heads", "groups", "width")
WORDS = ("attention", "auto", "column", "embedding", "experts", "head", "mlp", "row", "shard_dropout")
Style = str | MLP | Attention | Mixture
_LISTS = ("qkv", "then", "dropout", "head_norms", "others", "wide_norms", "per_head", "gates", "biases")


class Options(NamedTuple):
    """The keywords of `parallelize`."""

    chunks: int | None = None
    sequence_parallel: bool = False
    reduce_dtype: torch.dtype | None = None
    fused_loss: bool = False
    dense_shapes: bool | None = None

    def check(self) -> None:
        ParallelModule(None, self.chunks, self.sequence_parallel, self.reduce_dtype)
        if not isinstance(self.fused_loss, bool):
            raise ValueError(f"fused_loss must be True or False, not {self.fused_loss!r}")
        check_dense_shapes(self.dense_shapes)


DEFAULTS = Options()


def parse(plan: Any) -> dict[str, Style]:
    if not isinstance(plan, Mapping) or not plan or not all(isinstance(pattern, str) for pattern in plan):
        raise ValueError(f"the plan must be a dict with at least one module name, not {plan!r}. {HOW_TO_PLAN}")
    return {pattern: _style(pattern, value) for pattern, value in plan.items()}


def _style(pattern: str, value: Any) -> Style:
    if isinstance(value, str) and value in WORDS:
        return value
    if not isinstance(value, Mapping) or value.get("style") not in ("mlp", "attention"):
        raise ValueError(
            f"the plan gives {pattern!r} the unknown style {value!r}: "
            f"choose from {WORDS}, or a dict whose 'style' is 'mlp' or 'attention'"
        )
    fields: dict[str, Any] = {
        key: (item,) if key in _LISTS and isinstance(item, str) else item
        for key, item in value.items()
        if key != "style" and not (key == "dropout" and item is None)
    }
    try:
        return MLP(**fields) if value["style"] == "mlp" else Attention(**fields)
    except TypeError as error:
        raise ValueError(f"the plan's entry for {pattern!r} is malformed: {error}") from None


def matches(root: nn.Module, pattern: str) -> list[str]:
    """The names in `root` that fit `pattern`, where a wildcard stays between two dots."""
    parts = pattern.split(".")
    return [
        name
        for name, _ in root.named_modules(remove_duplicate=False)
        if name.count(".") + 1 == len(parts) and (name or not pattern) and all(map(fnmatchcase, name.split("."), parts))
    ]


def join(parent: str, child: str) -> str:
    if child.startswith("../"):
        return join(parent.rpartition(".")[0], child[3:])
    return f"{parent}.{child}".strip(".")


def find(module: Any, path: str) -> Any:
    for name in path.split("."):
        module = getattr(module, name)
    return module


def part_of(module: nn.Module, path: str | None) -> Any:
    """`find`, or None."""
    try:
        return find(module, path) if path else None
    except AttributeError:
        return None
