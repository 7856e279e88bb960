"""What `parallelize` adds to a model as a whole, and to the Hugging Face and peft models inside it."""

from functools import partial

from torch import nn

from tp_triton.comm.groups import link_named
from tp_triton.models import adapters, families
from tp_triton.models.plan import join
from tp_triton.models.recipe import Recipe
from tp_triton.models.runtime import pretrained, seeds
from tp_triton.models.runtime.initialising import InitialisesAsDense, KeepsBuffers, without_modules
from tp_triton.models.runtime.inputs import ComparesInputs
from tp_triton.models.surgery import Surgery
from tp_triton.models.trainers.model import Trainable
from tp_triton.nn.base import ShardedLayer
from tp_triton.nn.linear import RowParallelLinear
from tp_triton.nn.peft_guard import from_peft
from tp_triton.nn.state import restore_transposed_entries, splits_of


def apply(surgery: Surgery, recipes: dict[str, Recipe]) -> None:
    link_named(surgery.group).compared_calls.clear()
    root = adapters.unwrapped(surgery.model)
    around = families.pretrained_around(surgery.model)
    transposes = any(split.transposed for layer in surgery.layers.values() for split in splits_of(layer).values())
    for name, recipe in recipes.items():
        surgery.last_steps.append(partial(vars(surgery.get(name)).update, tp_whole=recipe.whole))
        if recipe.random and surgery.group:
            _share_seed(surgery, name)
    for name, module in surgery.model.named_modules():
        # Their fast paths, for inference, read the weights of their parts.
        if isinstance(module, nn.TransformerEncoderLayer):
            surgery.last_steps.append(partial(vars(module).update, activation_relu_or_gelu=0))
        if isinstance(module, nn.TransformerEncoder):
            surgery.last_steps.append(partial(vars(module).update, use_nested_tensor=False))
        known, wrapper = families.is_pretrained(module), adapters.unwrapped(module) is not module
        if from_peft(module) and hasattr(type(module), "update_layer"):
            surgery.mix_in(name, adapters.ShardedLora)
        elif known or wrapper:
            mixin = pretrained.ShardedPretrained if known else pretrained.SavedTogether
            surgery.mixins.append(
                (name, mixin, dict(tp_group=surgery.group, tp_parameters=len([*module.parameters()])))
            )
        if known:
            surgery.mixins.append((name, InitialisesAsDense, {}))
        if module._non_persistent_buffers_set and name not in surgery.layers and (model := around.get(name)):
            surgery.mixins.append((name, KeepsBuffers, dict(tp_model=without_modules(model))))
        if transposes and (known or module is root):
            surgery.last_steps.append(partial(_accept_own_layout, module))
        if known or wrapper or not name:
            surgery.mixins.append((name, Trainable, dict(tp_mesh=surgery.mesh, tp_ranks=surgery.ranks)))
        if surgery.group and (known or (module is root and not _may_take_a_shard(surgery))):
            compares = dict(tp_compares_in=surgery.group, tp_all_replicated=known, tp_compared_calls={})
            surgery.mixins.append((name, ComparesInputs, compares))


def _share_seed(surgery: Surgery, name: str) -> None:
    """Trainers also call the models inside."""
    functions = dict(tp_begin=seeds.uncompiled(seeds.begin_shared), tp_end=seeds.uncompiled(seeds.end_shared))
    for key, module in surgery.get(name).named_modules():
        if families.is_pretrained(module):
            surgery.mixins.append((join(name, key), seeds.SharesSeed, dict(tp_seed_group=surgery.group, **functions)))


def _accept_own_layout(module: nn.Module) -> None:
    module.register_load_state_dict_pre_hook(restore_transposed_entries)


def _may_take_a_shard(surgery: Surgery) -> bool:
    """A model whose first sharded layer is a row layer may be given each rank's own features."""
    layers: list[nn.Module | None] = [surgery.layers.get(name) for name, _ in surgery.model.named_modules()]
    first = next((layer for layer in layers if isinstance(layer, ShardedLayer)), None)
    return type(first) is RowParallelLinear
