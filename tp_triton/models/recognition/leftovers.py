"""The modules of a recognised model that stay whole, and why."""

import warnings
from typing import Any

from torch import nn

from tp_triton.models import adapters
from tp_triton.models.plan import MLP, Attention, join
from tp_triton.models.recipe import Recipe
from tp_triton.models.recognition.parts import Part

_SHARDING = ("vocabulary", "attention", "mlp", "experts")


def reasons(model: Any, recipe: Recipe, parts: list[Part], failures: dict[Any, str]) -> dict[str, str]:
    """For parts that were recognised and not kept, and for anything else in a layer that has linear layers."""
    found = {}
    for part in parts:
        if part.role in _SHARDING and part.name not in recipe.styles:
            inline = isinstance(style := part.readings[0], MLP) and style.inline
            for key in filter(None, (style.first, style.up, style.out)) if inline else [""]:
                found[join(part.name, key)] = failures.get(part.group, "the small copy's inputs do not reach it")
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
        if in_layer and name not in around and len(matrices) > 1 and not adapters.is_lora(module):
            found[name] = f"no style splits a {type(module).__name__}"
            return
        for key, child in module.named_children():
            visit(join(name, key), child, in_layer or name.rpartition(".")[2].isdigit())

    visit("", model, False)
    return found


def warn_if_many(model: Any, recipe: Recipe) -> None:
    sizes = {name: sum(p.numel() for p in model.get_submodule(name).parameters()) for name in recipe.whole}
    if (share := sum(sizes.values()) / sum(parameter.numel() for parameter in model.parameters())) > 0.25:
        largest = max(sizes, key=lambda name: sizes[name])
        warnings.warn(
            f"{share:.0%} of the weights of {type(model).__name__} stay whole on every rank, such as {largest}, since "
            f"{recipe.whole[largest]}. tp_triton.sharding_report(model) lists them.",
            stacklevel=6,
        )
