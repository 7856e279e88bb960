"""What a plan can say about a module, and which modules its patterns name."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

HOW_TO_PLAN = (
    "Pass a plan that maps module names to styles, such as plan={'blocks.*.mlp': 'mlp', 'blocks.*.up': 'column', "
    "'blocks.*.down': 'row', 'tokens': 'embedding', 'lm_head': 'head'}. docs/models.md has every style."
)


@dataclass(frozen=True)
class MLP:
    """A module whose forward is `out(activation(first(x)) * up(x))`, followed by the modules in `then`."""

    first: str
    activation: str  # the attribute that holds it, or the name of one of ours
    out: str
    up: str | None = None
    then: tuple[str, ...] = ()


@dataclass(frozen=True)
class BertMLP(MLP):
    """On BERT's whole layer, which has the two halves of its MLP in different modules."""


@dataclass(frozen=True)
class Attention:
    """A module that projects into heads, treats each head by itself, and projects out of them."""

    qkv: tuple[str, ...]  # three layers, or one that computes all of Q, then all of K, then all of V
    out: str  # "../" leads to a sibling
    head_dim: int | str  # or the attribute that holds it
    interleaved: bool = False  # the one layer computes Q, K and V of a head, and then of the next
    counts: Mapping[str, str] = field(default_factory=dict)  # attributes to set to this rank's COUNTS
    dropout: str | None = None  # the attribute, a rate or an nn.Dropout, that applies to attention weights
    head_norms: tuple[str, ...] = ()  # modules whose parameters all heads share
    others: tuple[str, ...] = ()  # modules with parameters that act before or after the projections


@dataclass(frozen=True)
class Layer:
    """A pre-norm layer, by the names of its parts. Its attention and its MLP have styles of their own. It computes

        h = x + scale * attention_dropout(after_attention(attention(attention_norm(x))))
        y = h + scale * mlp_dropout(after_mlp(mlp(mlp_norm(h))))

    and hands its other arguments to attention under the same names. With a parallel residual, `mlp_norm` reads `x`.
    """

    attention_norm: str
    attention: str
    mlp_norm: str
    mlp: str = "mlp"
    after_attention: str | None = None  # a norm
    after_mlp: str | None = None
    attention_dropout: str | None = None  # it may be the last step inside attention
    mlp_dropout: str | None = None
    scale: str | None = None  # the attribute that holds it
    parallel: str | None = None  # the attribute that says whether the residual is parallel


COUNTS = ("heads", "kv_heads", "groups", "width")
WORDS = ("auto", "column", "embedding", "head", "mlp", "row", "stripe_dropout")
Style = str | MLP | Attention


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
        key: (item,) if key in ("qkv", "then", "head_norms", "others") and isinstance(item, str) else item
        for key, item in value.items()
        if key != "style"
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
