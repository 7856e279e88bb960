"""The parts of a Hugging Face model that look as if they could be sharded or fused, and the recipe that some make."""

from collections.abc import Iterator, Mapping
from types import MethodType
from typing import Any, NamedTuple

from torch import nn

from tp_triton.models import adapters, families
from tp_triton.models.plan import MLP, Attention, Layer, Mixture, join
from tp_triton.models.probes import norm_kind
from tp_triton.models.recipe import Recipe
from tp_triton.models.recognition import attention, layer, mlp
from tp_triton.models.runtime.norms import NormKind
from tp_triton.models.styles.experts import layout_of
from tp_triton.models.styles.linear import features_of, scale_of
from tp_triton.models.tracing import attributes_read

ROLES = ("vocabulary", "attention", "mlp", "experts", "mixture", "norm", "post-norm", "layer")  # each after its needs


class Part(NamedTuple):
    role: str
    name: str
    readings: list[Any]  # what it may be, the likeliest first: styles, or a `NormKind` or a `Layer`
    outline: tuple[Any, ...]

    @property
    def group(self) -> Any:
        """Parts that stand or fall together, since they may hand each other a rank's own heads."""
        return self.role, None if self.role == "vocabulary" else self.outline[0]


def outline_of(module: nn.Module) -> tuple[Any, ...]:
    """What decides which code a module runs: its class, its switches and its children. Sizes do not count."""
    module = adapters.base_of(module)
    switches = [
        (key, value)
        for key, value in vars(module).items()
        if (value is None or type(value) in (bool, str)) and not key.startswith("_") and key not in families.STATES
    ]
    children = [(key * (not key.isdigit()), outline_of(child)) for key, child in module.named_children()]
    return type(module), frozenset(switches), frozenset(children)


def parts_of(model: Any) -> list[Part]:
    found = list(_vocabulary(model))
    styles: dict[str, Any] = {}
    norms = set()
    modules = [(name, module) for name, module in model.named_modules(remove_duplicate=False) if name]
    for name, module in modules:
        if families.EXPERT_LIST.search(name) or families.is_pretrained(module):
            continue
        readings: dict[str, list[Any]] = {
            "attention": attention.styles_of(model, name),
            "mlp": [mlp.style_of(module)],
            "experts": ["experts"] * bool(layout_of(module)) if list(module.parameters(recurse=False)) else [],
            "mixture": [mlp.mixture_of(module)],
            "norm": [norm_kind(module)] if not list(module.children()) else [],
            "post-norm": [mlp.is_post_norm(module)],
        }
        for role, each in readings.items():
            if each and each[0]:
                found.append(Part(role, name, each, outline_of(module)))
                norms |= {name} if role == "norm" else set()
                styles.setdefault(name, each[0])
                break
    for name, module in modules:
        inside = [(key, styles.get(join(name, key))) for key, _ in module.named_children()]
        attentions = [(key, style) for key, style in inside if isinstance(style, Attention)]
        mlps = [(key, style) for key, style in inside if isinstance(style, MLP) and not style.inline]
        if len(attentions) == len(mlps) == 1 and activation_in(module.get_submodule(mlps[0][0]), mlps[0][1]):
            own = [key for key, _ in inside if join(name, key) in norms]
            if shape := layer.shape_of(module, attentions[0], mlps[0], own):
                found.append(Part("layer", name, [shape], outline_of(module)))
    return sorted(found, key=lambda part: ROLES.index(part.role))


def activation_in(module: nn.Module, style: MLP) -> str | None:
    """Our name for that MLP's activation. None if the GEMM's epilogue lacks it."""
    held = mlp.part_of(module, style.activation)
    return style.activation if held is None else families.activation_of(held)


def _vocabulary(model: Any) -> Iterator[Part]:
    """The token embedding, the head, and what is tied to them."""
    try:
        ends = [model.get_input_embeddings(), model.get_output_embeddings()]
    except (NotImplementedError, AttributeError):
        return
    ends = [end for end in ends if isinstance(end, nn.Module) and _end_style(end)]
    held = {id(parameter) for end in ends for parameter in end.parameters(recurse=False)}
    for name, module in model.named_modules(remove_duplicate=False):
        tied = {id(parameter) for parameter in module.parameters(recurse=False)} & held
        wraps = any(module is end for end in ends)
        if (tied or wraps) and not name.endswith(".base_layer"):
            yield Part("vocabulary", name, [_end_style(module) or "alias"], (type(adapters.base_of(module)),))


def _end_style(module: nn.Module) -> str | None:
    if type(module) is nn.Embedding or scale_of(module) is not None:
        return "embedding"
    return "head" if features_of(module) else None


def compose(model: Any, parts: list[Part], chosen: Mapping[Any, int]) -> Recipe:
    """`chosen` says which reading to take, for each group that is wanted."""
    recipe = Recipe(readers=_readers(model))
    for part in (part for part in parts if part.group in chosen):
        reading, name = part.readings[min(chosen[part.group], len(part.readings) - 1)], part.name
        if isinstance(reading, NormKind):
            recipe.norms[name] = reading
        elif isinstance(reading, Layer):
            cores = [join(name, key) in recipe.styles for key in (reading.attention, reading.mlp)]
            if all(cores) and all(join(name, key) in recipe.norms for key in reading.norms):
                recipe.layers[name] = reading
        elif part.role == "post-norm":
            recipe.post_norms.append(name)
        elif not isinstance(reading, Mixture) or join(name, reading.experts) in recipe.styles:
            recipe.styles[name] = reading
    return recipe


def _readers(model: nn.Module) -> dict[str, tuple[str, ...]]:
    """The modules inside each module whose parameters it reads, itself or through a method other than their call."""
    found = {}
    for name, module in model.named_modules():
        # A mixer hands its convolution to a function that reads the weight.
        read = {key for key, child in module.named_children() if isinstance(child, nn.Conv1d)}
        read &= {path[0] for path in attributes_read(module)}
        for path in attributes_read(module):
            owner = module
            for depth, key in enumerate(path):
                value = mlp.part_of(owner, key)
                uses = isinstance(value, nn.Parameter) and not set(path[depth:]) & {"dtype", "device", "shape"}
                calls = isinstance(value, MethodType) and not hasattr(nn.Module, key)
                if depth and (uses or calls) and list(owner.parameters()) and not families.is_pretrained(owner):
                    read.add(".".join(path[:depth]))
                if not isinstance(value, nn.Module):
                    break
                owner = value
        if read:
            found[name] = tuple(sorted(read))
    return found
