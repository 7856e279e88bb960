"""From styles and recipes to a checked list of changes, and then the changes."""

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from tp_triton.models import attention, experts, layer, linear, loss, mlp, multihead, norms, randomness, replicated
from tp_triton.models import model as whole_model
from tp_triton.models.io import save
from tp_triton.models.plan import MLP, Attention, Mixture, Options, Style, join
from tp_triton.models.recognise import Recipe
from tp_triton.models.surgery import Surgery

INTEGRATIONS: list[Callable[[Surgery], None]] = []  # that check and change another library's modules in the model
_WORDS: dict[str, Callable[[Surgery, str], object]] = {
    "alias": lambda surgery, name: surgery.aliases.add(name),
    "attention": multihead.shard,
    "column": linear.lone_column,
    "embedding": linear.embedding,
    "experts": experts.shard,
    "head": lambda surgery, name: linear.column(surgery, name, gather_output=True),
    "mlp": mlp.shard_stock,
    "row": linear.row,
    "shard_dropout": linear.shard_dropout,
}


def shard(
    model: nn.Module,
    mesh: DeviceMesh | None,
    styles: dict[str, Style],
    recipes: dict[str, Recipe],
    options: Options,
    checks_plan: bool = True,
    plan: Any = None,
    last: Callable[[Surgery, str, Recipe], None] = lambda *_: None,
) -> None:
    """Both dicts are by the names of `model`'s modules. `plan` is the caller's, from which they came.

    `last` adds the outermost roles of each recipe's model.
    """
    surgery, styles = Surgery(model, mesh, options, list(recipes), checks_plan), dict(styles)
    for name, recipe in recipes.items():
        for key, style in recipe.styles.items():
            if styles.setdefault(path := join(name, key), style) != style:
                raise ValueError(f"the plan gives {path} two styles: {styles[path]} and {style}")
    for name, style in sorted(styles.items(), key=lambda item: isinstance(item[1], Mixture)):
        _apply_style(surgery, name, style)
    for integration in INTEGRATIONS:
        integration(surgery)
    surgery.lay_out()
    asked = [option for option in ("sequence_parallel", "fused_loss") if getattr(options, option)]
    if asked and not recipes:
        raise ValueError(f"{asked[0]}=True needs a Hugging Face model, and the plan has no 'auto'")
    for name, recipe in recipes.items():
        for option in asked:
            if option in recipe.refusals:
                raise ValueError(f"{option}=True {recipe.refusals[option]}")
        _fuse(surgery, name, recipe)
    linear.replace_dropouts(surgery)
    replicated.replicate_the_rest(surgery)
    randomness.apply(surgery)
    whole_model.apply(surgery, {name: recipe.whole for name, recipe in recipes.items()}, plan)
    save.apply(surgery)
    for name, recipe in recipes.items():
        last(surgery, name, recipe)
    surgery.carry_out()


def _apply_style(surgery: Surgery, name: str, style: Style) -> None:
    surgery.get(name)
    if isinstance(style, Attention):
        attention.shard(surgery, name, style)
    elif isinstance(style, MLP):
        mlp.shard(surgery, name, style)
    elif isinstance(style, Mixture):
        experts.sum_once(surgery, name, style)
    else:
        _WORDS[style](surgery, name)


def _fuse(surgery: Surgery, model: str, recipe: Recipe) -> None:
    """What a Hugging Face model gets beyond its styles: fused norms, layers that run as blocks, and the options."""
    for path, kind in recipe.norms.items():
        norms.shard(surgery, join(model, path), kind)
    for path in recipe.post_norms:
        surgery.add(join(model, path), norms.PostNorm(), may_be_patched=True)
    if surgery.options.sequence_parallel and surgery.ranks > 1 and recipe.stack is not None:
        whole_model.slice_between_layers(surgery, join(model, recipe.stack))
    stack = [path for path in recipe.layers if path.rpartition(".")[0] == recipe.stack]
    for path, shape in recipe.layers.items():
        heads, inner = (recipe.styles[join(path, part)] for part in (shape.attention, shape.mlp))
        assert isinstance(heads, Attention) and isinstance(inner, MLP | Mixture)
        layer.make_block(surgery, join(model, path), shape, heads, inner, path in stack, [path] == stack[-1:])
    if surgery.options.fused_loss and recipe.logits is not None:
        loss.fuse(surgery, model, recipe.logits)
