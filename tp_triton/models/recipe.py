"""All that is done to one Hugging Face model. Names start at that model."""

from dataclasses import dataclass, field
from typing import Any

from torch import nn

from tp_triton.models import families
from tp_triton.models.plan import HOW_TO_PLAN, Layer, Style, join, matches
from tp_triton.models.probes import norm_kind
from tp_triton.models.runtime.loss import Logits
from tp_triton.models.runtime.norms import NormKind


@dataclass
class Recipe:
    styles: dict[str, Style] = field(default_factory=dict)
    norms: dict[str, NormKind] = field(default_factory=dict)  # that run our kernel
    layers: dict[str, Layer] = field(default_factory=dict)  # that run as blocks
    post_norms: list[str] = field(default_factory=list)  # BERT's modules for the end of a branch
    stack: str | None = None  # the list of layers that can hand each other slices of the tokens
    logits: Logits | None = None  # if the loss can be computed together with the head
    refusals: dict[str, str] = field(default_factory=dict)  # for an option, why the model cannot honour it
    source: str | None = None  # for a listed family, the Python module of the only code that may be stood in for
    # The rest is for a model that was verified at the call.
    whole: dict[str, str] = field(default_factory=dict)  # for a module, why it is not sharded
    readers: dict[str, tuple[str, ...]] = field(default_factory=dict)  # the children whose parameters a module reads
    random: bool = False  # it draws random numbers in training


def is_own(module: nn.Module, source: str | None) -> bool:
    """Libraries replace a class's forward as well as its instances'."""
    return source is None or type(module).__module__ == type(module).forward.__module__ == source


def of_family(model: Any) -> Recipe | None:
    """For a model of a listed family, which the tests hold to the dense one. None if it has to be verified."""
    family, base, source = families.listed(model.config), model.base_model, families.source_of(model)
    if family is None or not any(kind.__module__ == source for kind in type(base).__mro__):
        return None
    prefix = next(name for name, module in model.named_modules() if module is base)
    recipe = Recipe({name: style for name, style in families.HEADS.items() if matches(model, name)}, source=source)
    for pattern, style in family.plan.items():
        if not (names := matches(model, join(prefix, pattern))):
            raise ValueError(f"{type(model).__name__} lacks its family's {join(prefix, pattern)}. {HOW_TO_PLAN}")
        for name in names:
            kind = type(model.get_submodule(name))
            if not isinstance(style, str) and kind.__module__ != source:
                raise ValueError(f"{name} is a {kind.__name__}, which is not its family's own. {HOW_TO_PLAN}")
            recipe.styles[name] = style
    for name, module in model.named_modules():
        own = is_own(module, nn.LayerNorm.__module__ if type(module) is nn.LayerNorm else source)
        if own and (found := norm_kind(module)):
            recipe.norms[name] = found
    layers = matches(model, join(prefix, f"{family.layers}.*"))
    if family.layer is None:
        ends = [join(name, key) for name in layers for key in ("attention.output", "output")]
        recipe.post_norms = [name for name in ends if is_own(model.get_submodule(name), source)]
    else:
        recipe.layers = dict.fromkeys(layers, family.layer)
    recipe.stack, recipe.logits = join(prefix, family.layers), Logits(None, family.divisor, family.softcap)
    recipe.refusals = _refusals(model, family, source)
    return recipe


def _refusals(model: Any, family: families.Family, source: str) -> dict[str, str]:
    found, kind = {}, type(model).__name__
    if family.layer is None or "embedding" not in family.plan.values():
        found["sequence_parallel"] = f"is for decoders, and {model.config.model_type} is not one"
    elif not is_own(base := model.base_model, source):
        found["sequence_parallel"] = (
            f"needs the family's own loop over the layers, which {type(base).__name__} may not have"
        )
    if family.layer is None or not kind.endswith(("ForCausalLM", "LMHeadModel")) or not is_own(model, source):
        found["fused_loss"] = f"needs a decoder family's own causal language model, not a {kind}"
    return found
