"""From styles and recipes to a checked list of changes, and then the changes."""

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from tp_triton.models import flat_parameters, fusing, whole
from tp_triton.models.options import Options
from tp_triton.models.plan import Mixture, Style, join
from tp_triton.models.recipe import Recipe
from tp_triton.models.styles.apply import apply_style
from tp_triton.models.surgery import Surgery


def shard(
    model: nn.Module, mesh: DeviceMesh | None, styles: dict[str, Style], recipes: dict[str, Recipe], options: Options
) -> None:
    """Both dicts are by the names of `model`'s modules."""
    surgery, styles = Surgery(model, mesh, options), dict(styles)
    for name, recipe in recipes.items():
        for key, style in recipe.styles.items():
            if styles.setdefault(path := join(name, key), style) != style:
                raise ValueError(f"the plan gives {path} two styles: {styles[path]} and {style}")
        if recipe.source is None:
            surgery.verified.append(name)
        surgery.readers |= {join(name, key): children for key, children in recipe.readers.items()}
    for name, style in sorted(styles.items(), key=lambda item: isinstance(item[1], Mixture)):
        apply_style(surgery, name, style)
    if options.dense_shapes:
        flat_parameters.apply(surgery)
    fusing.apply(surgery, recipes)
    surgery.replicate_the_rest()
    whole.apply(surgery, recipes)
    surgery.check_shared_modules()
    surgery.carry_out(surgery.splits())
