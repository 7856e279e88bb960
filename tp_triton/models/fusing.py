"""What a Hugging Face model gets beyond its styles: fused norms, layers that run as blocks, and the options.

As with the styles, these functions check and add to a `Surgery`.
"""

from functools import partial
from inspect import Parameter
from typing import Any

from torch import nn

from tp_triton.models import families
from tp_triton.models.plan import MLP, Attention, Layer, join
from tp_triton.models.recipe import Recipe, is_own
from tp_triton.models.runtime.block import BlockLayer, Names
from tp_triton.models.runtime.loss import FusedLoss, LossHead
from tp_triton.models.runtime.norms import FusedNorm, PostNorm
from tp_triton.models.runtime.sequence import SequenceParallel
from tp_triton.models.surgery import Surgery
from tp_triton.models.tracing import arguments_of
from tp_triton.nn.base import ParallelModule


def apply(surgery: Surgery, recipes: dict[str, Recipe]) -> None:
    """`recipes` is by the names of the Hugging Face models."""
    options = surgery.options
    asked = [option for option in ("sequence_parallel", "fused_loss") if getattr(options, option)]
    if asked and not recipes:
        raise ValueError(f"{asked[0]}=True needs a Hugging Face model of a known family, and the plan has no 'auto'")
    for layer in surgery.layers.values():
        if isinstance(layer, ParallelModule):
            layer.chunks, layer.reduce_dtype = options.chunks, options.reduce_dtype
    for name, recipe in recipes.items():
        for option in asked:
            if option in recipe.refusals:
                raise ValueError(f"{option}=True {recipe.refusals[option]}")
        for path, kind in recipe.norms.items():
            if join(name, path) not in surgery.slices:
                surgery.mix_in(join(name, path), FusedNorm, tp_norm=kind, tp_group=surgery.group)
        surgery.mixins += [(join(name, path), PostNorm, {}) for path in recipe.post_norms]
        if options.sequence_parallel and surgery.ranks > 1:
            _sequence_parallel(surgery, name, recipe)
        for path in recipe.layers:
            _block(surgery, name, path, recipe)
        if options.fused_loss:
            _fused_loss(surgery, name, recipe)


def _names(recipe: Recipe, path: str, layer: Layer) -> Names:
    attention, mlp = (recipe.styles[join(path, part)] for part in (layer.attention, layer.mlp))
    assert isinstance(attention, Attention) and isinstance(mlp, MLP)
    head_norms = [join(layer.attention, key) for key in attention.head_norms]
    reads_input = attention.gates or attention.latent or attention.others
    return Names(
        () if reads_input else tuple(join(layer.attention, key) for key in attention.qkv),
        join(layer.attention, attention.out),
        tuple(join(layer.mlp, key) for key in (mlp.first, mlp.up, mlp.out) if key),
        layer.norms,
        tuple(key for key in head_norms if recipe.source or join(path, key) in recipe.norms),
    )


def _block(surgery: Surgery, model: str, path: str, recipe: Recipe) -> None:
    name, layer = join(model, path), recipe.layers[path]
    module, names = surgery.get(name), _names(recipe, path, layer)
    own, theirs = arguments_of(module), arguments_of(module.get_submodule(layer.attention))
    parts = dict(module.named_modules(remove_duplicate=False))
    foreign = [key for key in (*names.norms, *names.head_norms) if join(path, key) not in recipe.norms]
    foreign += [key or "the layer" for key in ("", layer.attention) if not is_own(parts[key], recipe.source)]
    dropouts = [key for key in (layer.attention_dropout, layer.mlp_dropout) if key]
    dropouts += [key for key in parts if key.rpartition(".")[0].endswith(".lora_dropout")]
    foreign += [key for key in dropouts if type(parts.get(key)) not in (nn.Dropout, nn.Identity)]
    reason = f"{foreign[0]} is not its family's own" if foreign else None
    if recipe.source and (unknown := set(theirs) - set(own) - {"output_attentions"}):
        reason = reason or f"{layer.attention} takes {sorted(unknown)}, which the layer does not"
    if join(name, layer.mlp) not in surgery.fused:
        reason = reason or f"the activation of {layer.mlp} is not one of our epilogue's"
    siblings = [key for key in recipe.layers if key.rpartition(".")[0] == recipe.stack]
    scatters = surgery.options.sequence_parallel and path in siblings
    if reason and scatters:
        raise ValueError(f"sequence_parallel=True needs {name} to run as a block, but {reason}")
    if not own:  # a wrapper that takes anything, and is not ours to stand in for
        return
    required = [key for key in list(theirs)[1:] if key in own and theirs[key].default is Parameter.empty]
    attributes = dict(
        tp_layer=layer, tp_names=names, tp_foreign=reason, tp_arguments=tuple(own),
        tp_defaults={key: own[key].default for key in required if own[key].default is not Parameter.empty},
        tp_group=surgery.group, tp_ranks=surgery.ranks, tp_last=[path] == siblings[-1:],
        tp_scatters=scatters and surgery.ranks > 1,
    )  # fmt: skip
    surgery.mixins.append((name, BlockLayer, attributes))
    surgery.last_steps.append(partial(_remember_kinds, module))


def _remember_kinds(layer: Any) -> None:
    layer.tp_kinds = {name: type(part) for name, part in layer.named_modules(remove_duplicate=False) if name}


def _sequence_parallel(surgery: Surgery, name: str, recipe: Recipe) -> None:
    assert recipe.stack is not None
    owner, _, layers = join(name, recipe.stack).rpartition(".")
    unusual = [key for key in arguments_of(surgery.get(owner)) if key not in families.DECODER_ARGUMENTS]
    surgery.mix_in(owner, SequenceParallel, tp_layers=layers, tp_unusual=() if recipe.source else tuple(unusual))


def _fused_loss(surgery: Surgery, name: str, recipe: Recipe) -> None:
    model = surgery.get(name)
    if getattr(model.loss_function, "__name__", None) != "ForCausalLMLoss":
        raise ValueError(f"fused_loss=True stands for transformers' ForCausalLMLoss, not for {model.loss_function}")
    key = next(key for key, child in model.named_children() if child is model.get_output_embeddings())
    if join(name, key) not in surgery.layers:
        raise ValueError(f"fused_loss=True needs a plain head, but {join(name, key)} has an adapter")
    ours: Any = surgery.layers[join(name, key)]
    ours.__class__, ours.chunks = LossHead, None  # its chunks bound the logits' memory
    labels = list(arguments_of(model)).index("labels")
    surgery.mix_in(name, FusedLoss, tp_model_class=type(model), tp_head=key, tp_labels=labels, tp_logits=recipe.logits)
