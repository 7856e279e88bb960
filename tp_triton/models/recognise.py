"""Describing a Hugging Face model: the parts that look as if they could be sharded or fused, and their recipe."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from torch import nn

from tp_triton.models import attention, compat, experts, hints, layer, linear, mlp, norms
from tp_triton.models.loss import Logits
from tp_triton.models.norms import NormKind
from tp_triton.models.plan import MLP, Attention, Layer, Mixture, Style, join, part_of
from tp_triton.models.roles import dense_class_of
from tp_triton.models.tracing import arguments_of, attributes_read

# Each comes after those that it needs.
KINDS = ("vocabulary", "attention", "mlp", "experts", "mixture", "norm", "post-norm", "layer", "expert layer")
_SHARDING = ("vocabulary", "attention", "mlp", "experts")


class Part(NamedTuple):
    kind: str
    name: str
    readings: list[Any]  # what it may be, the likeliest first: styles, or a `NormKind` or a `Layer`
    outline: tuple[Any, ...]

    @property
    def key(self) -> str:
        return f"{self.kind} {self.name}"

    @property
    def group(self) -> Any:
        """Parts that stand or fall together, since they may hand each other a rank's own heads."""
        return self.kind, None if self.kind == "vocabulary" else self.outline[0]

    @property
    def is_traced(self) -> bool:
        """Whether its reading was taken from the module's own code, and so holds with no small copy."""
        if self.kind == "mlp":
            return not self.readings[0].inline
        return self.kind in ("vocabulary", "norm", "post-norm", "layer")


@dataclass
class Recipe:
    """All that is done to one Hugging Face model. Names start at that model."""

    styles: dict[str, Style] = field(default_factory=dict)
    norms: dict[str, NormKind] = field(default_factory=dict)  # that run our kernel
    layers: dict[str, Layer] = field(default_factory=dict)  # that run as blocks
    post_norms: list[str] = field(default_factory=list)  # BERT's modules for the end of a branch
    stack: str | None = None  # the list of layers that can hand each other slices of the tokens
    logits: Logits | None = None  # if the loss can be computed together with the head
    refusals: dict[str, str] = field(default_factory=dict)  # for an option, why the model does not support it
    whole: dict[str, str] = field(default_factory=dict)  # for a module, why it is not sharded


def outline_of(module: nn.Module, known: dict[nn.Module, Any] | None = None) -> tuple[Any, ...]:
    """What decides which code a module runs: its class, its switches and its children. Sizes do not count."""
    module, known = compat.base_of(module), {} if known is None else known
    if module not in known:
        children = [("" if key.isdigit() else key, outline_of(child, known)) for key, child in module.named_children()]
        known[module] = dense_class_of(module), frozenset(hints.switches_of(module).items()), frozenset(children)
    return known[module]


class _Alike:
    """Reads each kind of module once, since a deep model has the same few again and again."""

    def __init__(self) -> None:
        self.outlines: dict[nn.Module, Any] = {}
        self.found: dict[Any, Any] = {}

    def read(self, module: nn.Module, what: Any, reading: Callable[[], Any]) -> Any:
        mixes = "experts" in module._modules  # whose reading rests on its children's numbers too
        values = [(path, part_of(module, path[0])) for path in attributes_read(module)]
        numbers: frozenset[Any] = frozenset((path, value) for path, value in values if isinstance(value, int | float))
        numbers |= {pair for child in module.children() for pair in hints.constants_of(child).items() if mixes}
        shapes = tuple(parameter.shape for parameter in module.parameters())
        if (key := (what, outline_of(module, self.outlines), numbers, shapes)) not in self.found:
            self.found[key] = reading()
        return self.found[key]


def parts_of(model: Any) -> list[Part]:
    alike, found = _Alike(), dict[str, Part]()
    modules = {name: module for name, module in model.named_modules(remove_duplicate=False) if name}
    for name, module in modules.items():
        if hints.EXPERT_LIST.search(name) or compat.is_pretrained(module) or linear.features_of(module):
            continue
        if styles := attention.styles_of(model, name):
            found[name] = Part("attention", name, styles, outline_of(module, alike.outlines))
        elif reading := alike.read(module, None, partial(_reading_of, module)):
            found[name] = Part(reading[0], name, [reading[1]], outline_of(module, alike.outlines))
    parts = list(found.values())
    for name, module in modules.items():
        inside = [(key, part) for key, _ in module.named_children() if (part := found.get(join(name, key)))]
        attentions = [(key, part.readings[0]) for key, part in inside if part.kind == "attention"]
        mlps = [(key, part.readings[0]) for key, part in inside if part.kind == "mlp" and part.is_traced]
        mlps += [(key, part.readings[0]) for key, part in inside if part.kind == "mixture"]
        if len(attentions) == len(mlps) == 1 and _fuses(module.get_submodule(mlps[0][0]), mlps[0][1]):
            given = attentions[0], mlps[0], [key for key, part in inside if part.kind == "norm"]
            if shape := alike.read(module, repr(given), partial(layer.shape_of, module, *given)):
                kind = "expert layer" if isinstance(mlps[0][1], Mixture) else "layer"
                parts.append(Part(kind, name, [shape], outline_of(module, alike.outlines)))
    for name, module, style in linear.vocabulary_of(model):
        parts.append(Part("vocabulary", name, [style], (dense_class_of(module),)))
    return sorted(parts, key=lambda part: KINDS.index(part.kind))


def _fuses(module: nn.Module, style: MLP | Mixture) -> bool:
    """Whether a block can compute it."""
    if isinstance(style, MLP):
        return mlp.activation_in(module, style) is not None
    if not style.router or not style.shared:
        return bool(style.router)
    inner = mlp.style_of(shared := module.get_submodule(style.shared))
    if inner is None or inner.inline or inner.dropout or inner.then or not (inner.up or inner.packed):
        return False
    layers = [compat.base_of(shared.get_submodule(key)) for key in (inner.first, inner.up, inner.out) if key]
    return _fuses(shared, inner) and all(each.bias is None for each in layers)


def _reading_of(module: nn.Module) -> tuple[str, Any] | None:
    if style := mlp.style_of(module):
        return "mlp", style
    if list((core := compat.base_of(module)).parameters(recurse=False)) and experts.layout_of(core):
        return "experts", "experts"
    if mixture := experts.mixture_of(module):
        return "mixture", mixture
    if not list(module.children()) and (kind := norms.norm_kind(module)):
        return "norm", kind
    return ("post-norm", True) if norms.is_post_norm(module) else None


def compose(model: Any, parts: list[Part], kept: Mapping[str, int], logits: Logits | None = None) -> Recipe:
    """`kept` says which reading to take, by the key of each part that is wanted."""
    recipe = Recipe(logits=logits)
    for part in (part for part in parts if part.key in kept):
        reading, name = part.readings[min(kept[part.key], len(part.readings) - 1)], part.name
        if isinstance(reading, NormKind):
            recipe.norms[name] = reading
        elif isinstance(reading, Layer):
            cores = [join(name, key) in recipe.styles for key in (reading.attention, reading.mlp)]
            if isinstance(inner := recipe.styles.get(join(name, reading.mlp)), Mixture) and inner.shared:
                cores.append(join(join(name, reading.mlp), inner.shared) in recipe.styles)
            if all(cores) and all(join(name, key) in recipe.norms for key in reading.norms):
                recipe.layers[name] = reading
        elif part.kind == "post-norm":
            recipe.post_norms.append(name)
        elif not isinstance(reading, Mixture) or join(name, reading.experts) in recipe.styles:
            recipe.styles[name] = reading
    _add_options(model, recipe)
    return recipe


def _add_options(model: Any, recipe: Recipe) -> None:
    """What the options need, or why they cannot be had."""
    kind, stacks, others = type(model).__name__, list[str](), list[str]()
    for name in dict.fromkeys(name.rpartition(".")[0] for name in recipe.layers):
        layers, owner = model.get_submodule(name), model.get_submodule(name.rpartition(".")[0])
        if isinstance(layers, nn.ModuleList) and "input_ids" in arguments_of(owner):
            unfit = [key for place in range(len(layers)) if (key := f"{name}.{place}") not in recipe.layers]
            stacks, others = stacks + ([] if unfit else [name]), others + unfit
    recipe.stack = next(iter(stacks), None)
    if len(stacks) != 1:
        why = f"{others[0]} does not" if others else f"{kind} has none"
        recipe.refusals["sequence_parallel"] = f"needs a decoder whose layers all run as blocks, and {why}"
    heads = [key for key, child in model.named_children() if child is model.get_output_embeddings()]
    if not (heads and recipe.styles.get(heads[0]) == "head" and "labels" in arguments_of(model)):
        recipe.refusals["fused_loss"] = f"needs a causal language model with a plain head, not a {kind}"


def left_whole(model: Any, recipe: Recipe, parts: list[Part], failures: Mapping[str, str]) -> dict[str, str]:
    """Why, for parts that were recognised and not kept, and for anything else in a layer that has linear layers."""
    found = {}
    for part in parts:
        if part.kind in _SHARDING and part.name not in recipe.styles:
            inline = isinstance(style := part.readings[0], MLP) and style.inline
            for key in filter(None, (style.first, style.up, style.out)) if inline else [""]:
                found[join(part.name, key)] = failures.get(part.key, "the small copy's inputs do not reach it")
    settled = set(found)
    for name, style in recipe.styles.items():
        inner = (
            (style.first, style.out) if isinstance(style, MLP) else (style.out,) if isinstance(style, Attention) else ()
        )
        settled |= {name, *(join(name, key) for key in inner)}
    around = {name[:end] for name in settled for end, letter in enumerate(f"{name}.") if letter == "."}

    def visit(name: str, module: nn.Module, in_layer: bool) -> None:
        if name in found or isinstance(recipe.styles.get(name), Attention):
            return
        matrices = [parameter for parameter in module.parameters() if parameter.dim() > 1]
        if in_layer and name not in around and len(matrices) > 1 and not compat.is_lora(module):
            found[name] = f"no style splits a {type(module).__name__}"
            return
        for key, child in module.named_children():
            visit(join(name, key), child, in_layer or name.rpartition(".")[2].isdigit())

    visit("", model, False)
    return found
