"""What a known family gets beyond its plan: fused norms, layers that run as blocks, and `parallelize`'s options.

As with the styles, these functions check and add to a `Surgery`. Only code that is the family's own is stood in for.
"""

import inspect
from functools import partial
from typing import Any

from torch import nn

from tp_triton.models.families import Family, family_of, source_of
from tp_triton.models.options import Options
from tp_triton.models.plan import MLP, Attention, Layer, join, matches
from tp_triton.models.runtime.block import BlockLayer, Names
from tp_triton.models.runtime.loss import FusedLoss, LossHead
from tp_triton.models.runtime.norms import FusedNorm, PostNorm
from tp_triton.models.runtime.sequence import SequenceParallel
from tp_triton.models.surgery import Surgery
from tp_triton.nn.base import ParallelModule


def apply(surgery: Surgery, known: list[str], options: Options) -> None:
    """`known` names the Hugging Face models that are sharded as their family is."""
    for option in ("sequence_parallel", "fused_loss"):
        if getattr(options, option) and not known:
            raise ValueError(f"{option}=True needs a Hugging Face model of a known family, and the plan has no 'auto'")
    for layer in surgery.layers.values():
        if isinstance(layer, ParallelModule):
            layer.chunks, layer.reduce_dtype = options.chunks, options.reduce_dtype
    for name in known:
        model: Any = surgery.model.get_submodule(name)
        family = family_of(model.config)
        base = next(path for path, module in model.named_modules(prefix=name) if module is model.base_model)
        norms = _norms(surgery, name, family)
        layers = matches(surgery.model, join(base, f"{family.layers}.*"))
        if options.sequence_parallel:
            _sequence_parallel(surgery, model, base, family)
        for path in layers:
            if family.layer is None:
                _post_norms(surgery, path, source_of(model))
            else:
                _block(surgery, path, family, source_of(model), norms, options, last=path == layers[-1])
        if options.fused_loss:
            _fused_loss(surgery, name, family)


def _is_own(module: nn.Module, source: str) -> bool:
    """Libraries replace a class's forward as well as its instances'."""
    return type(module).__module__ == type(module).forward.__module__ == source


def _norms(surgery: Surgery, name: str, family: Family) -> set[str]:
    model, found = surgery.model.get_submodule(name), set()
    for path, module in model.named_modules(prefix=name):
        if type(module) is nn.LayerNorm and _is_own(module, nn.LayerNorm.__module__):
            kind, fits = "layer", module.elementwise_affine and len(module.normalized_shape) == 1
        else:
            kind, fits = family.norm, type(module).__name__.endswith("RMSNorm") and _is_own(module, source_of(model))
        if fits:
            eps = "variance_epsilon" if hasattr(module, "variance_epsilon") else "eps"
            surgery.mix_in(path, FusedNorm, tp_norm=kind, tp_eps=eps, tp_group=surgery.group)
            found.add(path)
    return found


def _post_norms(surgery: Surgery, name: str, source: str) -> None:
    for path in (join(name, "attention.output"), join(name, "output")):
        if _is_own(surgery.model.get_submodule(path), source):
            surgery.mixins.append((path, PostNorm, {}))


def _names(family: Family, layer: Layer) -> Names:
    attention, mlp = (family.plan[f"{family.layers}.*.{part}"] for part in (layer.attention, layer.mlp))
    assert isinstance(attention, Attention) and isinstance(mlp, MLP)
    return Names(
        tuple(join(layer.attention, key) for key in attention.qkv),
        join(layer.attention, attention.out),
        tuple(join(layer.mlp, key) for key in (mlp.first, mlp.up, mlp.out) if key),
        tuple(key for key in (layer.attention_norm, layer.mlp_norm, layer.after_attention, layer.after_mlp) if key),
        tuple(join(layer.attention, key) for key in attention.head_norms),
    )


def _arguments(module: nn.Module) -> dict[str, inspect.Parameter]:
    named = list(inspect.signature(type(module).forward).parameters.values())[1:]
    return {each.name: each for each in named if each.kind is each.POSITIONAL_OR_KEYWORD}


def _block(
    surgery: Surgery, name: str, family: Family, source: str, norms: set[str], options: Options, last: bool
) -> None:
    assert family.layer is not None
    module, layer, names = surgery.model.get_submodule(name), family.layer, _names(family, family.layer)
    own, theirs = _arguments(module), _arguments(module.get_submodule(layer.attention))
    parts = dict(module.named_modules(remove_duplicate=False))
    foreign = [key for key in (*names.norms, *names.head_norms) if join(name, key) not in norms]
    foreign += [key or "the layer" for key in ("", layer.attention) if not _is_own(parts[key], source)]
    dropouts = [key for key in (layer.attention_dropout, layer.mlp_dropout) if key]
    dropouts += [key for key in parts if key.rpartition(".")[0].endswith(".lora_dropout")]
    foreign += [key for key in dropouts if type(parts.get(key)) not in (nn.Dropout, nn.Identity)]
    reason = f"{foreign[0]} is not its family's own" if foreign else None
    if unknown := set(theirs) - set(own) - {"output_attentions"}:
        reason = reason or f"{layer.attention} takes {sorted(unknown)}, which the layer does not"
    if reason and options.sequence_parallel:
        raise ValueError(f"sequence_parallel=True needs {name} to run as a block, but {reason}")
    if not own:  # a wrapper that takes anything, and is not ours to stand in for
        return
    required = [key for key in list(theirs)[1:] if key in own and theirs[key].default is inspect.Parameter.empty]
    attributes = dict(
        tp_layer=layer, tp_names=names, tp_foreign=reason, tp_arguments=tuple(own),
        tp_defaults={key: own[key].default for key in required if own[key].default is not inspect.Parameter.empty},
        tp_group=surgery.group, tp_ranks=surgery.ranks, tp_last=last,
        tp_scatters=options.sequence_parallel and surgery.ranks > 1,
    )  # fmt: skip
    surgery.mixins.append((name, BlockLayer, attributes))
    surgery.last_steps.append(partial(_remember_kinds, module))


def _remember_kinds(layer: Any) -> None:
    layer.tp_kinds = {name: type(part) for name, part in layer.named_modules(remove_duplicate=False) if name}


def _sequence_parallel(surgery: Surgery, model: Any, base: str, family: Family) -> None:
    if family.layer is None or "embedding" not in family.plan.values():
        raise ValueError(f"sequence_parallel=True is for decoders, and {model.config.model_type} is not one")
    if not _is_own(model.base_model, source_of(model)):
        kind = type(model.base_model).__name__
        raise ValueError(
            f"sequence_parallel=True needs the family's own loop over the layers, which {kind} may not have"
        )
    if surgery.ranks > 1:
        surgery.mix_in(base, SequenceParallel, tp_layers=family.layers)


def _fused_loss(surgery: Surgery, name: str, family: Family) -> None:
    model: Any = surgery.model.get_submodule(name)
    kind, head = type(model), model.get_output_embeddings()
    causal = family.layer is not None and kind.__name__.endswith(("ForCausalLM", "LMHeadModel"))
    if not causal or not _is_own(model, source_of(model)):
        raise ValueError(f"fused_loss=True needs a decoder family's own causal language model, not a {kind.__name__}")
    if getattr(model.loss_function, "__name__", None) != "ForCausalLMLoss":
        raise ValueError(f"fused_loss=True stands for transformers' ForCausalLMLoss, not for {model.loss_function}")
    key = next(key for key, child in model.named_children() if child is head)
    if join(name, key) not in surgery.layers:
        raise ValueError(f"fused_loss=True needs a plain head, but {join(name, key)} has an adapter")
    ours: Any = surgery.layers[join(name, key)]
    ours.__class__, ours.chunks = LossHead, None  # its chunks bound the logits' memory
    surgery.mix_in(
        name, FusedLoss, tp_model_class=kind, tp_head=key, tp_labels=list(_arguments(model)).index("labels"),
        tp_softcap=family.softcap, tp_divisor=family.divisor,
    )  # fmt: skip
