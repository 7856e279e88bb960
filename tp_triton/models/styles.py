"""What each style of a plan does to a module. These functions check, and add to a `Surgery`; they change nothing."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from tp_triton.kernels.activation import ACTIVATIONS
from tp_triton.models import adapters
from tp_triton.models.families import activation_of
from tp_triton.models.plan import COUNTS, MLP, Attention, BertMLP, Style, join, matches
from tp_triton.models.runtime import attention, mixins
from tp_triton.models.runtime.layers import ModelDropout, OutProjection, Projection, ScaledEmbedding
from tp_triton.models.surgery import Surgery, is_conv1d
from tp_triton.nn.base import check_sizes
from tp_triton.nn.heads import Heads
from tp_triton.nn.linear import ColumnParallelLinear, RowParallelLinear
from tp_triton.nn.vocabulary import VocabParallelEmbedding, check_embedding


def apply(surgery: Surgery, name: str, style: Style) -> None:
    module: Any = _get(surgery, name)
    if isinstance(style, Attention):
        _attention(surgery, name, style)
    elif isinstance(style, MLP):
        _mlp(surgery, name, style)
    elif style == "mlp":
        _sequential(surgery, name)
    elif style in ("column", "head"):
        _column(surgery, name, gather_output=style == "head")
    elif style == "row":
        _row(surgery, name)
    elif style == "embedding":
        _embedding(surgery, name)
    elif style == "stripe_dropout":
        _require(name, module, nn.Dropout)
        surgery.replace(name, ModelDropout(module.p, mesh=surgery.mesh, sharded=True))
    elif style == "alias":
        surgery.aliases.add(name)


def _get(surgery: Surgery, path: str) -> Any:
    try:
        return mixins.find(surgery.model, path) if path else surgery.model
    except AttributeError:
        raise ValueError(f"the plan names {path}, which the model does not have") from None


def _require(name: str, module: Any, kind: type) -> None:
    """A subclass or a wrapper may compute anything."""
    if type(module) is not kind:
        found = f"{type(module).__module__}.{type(module).__name__}"
        raise ValueError(f"{name} is a {found}, and only a plain nn.{kind.__name__} can be sharded that way")


def _embedding(surgery: Surgery, name: str) -> None:
    module = _get(surgery, name)
    kind = type(module)
    make: Callable[..., nn.Module] = VocabParallelEmbedding
    if kind.__module__.startswith("transformers.") and hasattr(module, "scalar_embed_scale"):
        make = partial(ScaledEmbedding, scale=module.scalar_embed_scale)
    else:
        _require(name, module, nn.Embedding)
    check_embedding(name, module)
    surgery.replace(name, make(*module.weight.shape, module.padding_idx, mesh=surgery.mesh, device="meta"))


def _features(surgery: Surgery, name: str) -> tuple[int, int]:
    """A linear layer's inputs and outputs."""
    layer = _get(surgery, name)
    layer = layer.base_layer if adapters.is_lora(layer) else layer
    if not is_conv1d(layer):
        _require(name, layer, nn.Linear)
    held = {key for key, _ in (*layer.named_parameters(), *layer.named_buffers())}
    if held - {"bias"} != {"weight"} or type(layer.weight) is not nn.Parameter or not layer.weight.is_floating_point():
        raise ValueError(f"{name} holds {sorted(held)}, not just a plain floating-point weight and a bias")
    rows, columns = layer.weight.shape
    return (rows, columns) if is_conv1d(layer) else (columns, rows)


def _linear(surgery: Surgery, name: str, make: Callable[..., nn.Module], row: bool = False) -> None:
    """`make` takes the features of the side that is not split, which for a LoRA factor is its rank."""
    layer, names = _get(surgery, name), [name]
    if adapters.is_lora(layer):
        names = [f"{name}.base_layer", *(f"{name}.lora_{'A' if row else 'B'}.{key}" for key in layer.lora_A)]
        for key, dropout in layer.lora_dropout.items():
            if row and type(dropout) is nn.Dropout:
                apply(surgery, f"{name}.lora_dropout.{key}", "stripe_dropout")
    for path in names:
        whole, bias = _features(surgery, path)[row], _get(surgery, path).bias is not None
        surgery.replace(path, make(whole, bias=bias, device="meta", mesh=surgery.mesh))


def _column(surgery: Surgery, name: str, gather_output: bool = False) -> None:
    make = partial(ColumnParallelLinear, out_features=_features(surgery, name)[1], gather_output=gather_output)
    _linear(surgery, name, make)


def _row(surgery: Surgery, name: str) -> None:
    _linear(surgery, name, partial(RowParallelLinear, _features(surgery, name)[0]), row=True)


def _sequential(surgery: Surgery, name: str) -> None:
    module = _get(surgery, name)
    keys = matches(module, "*")  # `named_children` would leave out a module's second use
    if not isinstance(module, nn.Sequential) or type(module).forward is not nn.Sequential.forward or len(keys) < 3:
        raise ValueError(
            f"{name or 'the model'} is a {type(module).__name__}, not an nn.Sequential of a linear layer, an "
            "activation and another: name its parts, as {'style': 'mlp', 'first': ..., 'activation': ..., 'out': ...}"
        )
    if type(module[2]) is nn.Dropout and len(keys) > 3:  # between the GEMMs, so they cannot be one op
        activation_of(module[1], join(name, keys[1]))
        for key, style in ((keys[0], "column"), (keys[2], "stripe_dropout"), (keys[3], "row")):
            apply(surgery, join(name, key), style)
    else:
        _mlp(surgery, name, MLP(keys[0], keys[1], keys[2]))


def _mlp(surgery: Surgery, name: str, style: MLP) -> None:
    module, columns = _get(surgery, name), [join(name, key) for key in (style.first, style.up) if key]
    named = style.activation in ACTIVATIONS and not hasattr(module, style.activation)
    function = None if named else _get(surgery, join(name, style.activation))
    activation = style.activation if named else activation_of(function, join(name, style.activation))
    shapes = {path: _features(surgery, path) for path in (*columns, join(name, style.out))}
    inner, outer = shapes[join(name, style.out)]
    if len({shapes[path] for path in columns}) > 1 or shapes[columns[0]][1] != inner:
        raise ValueError(f"layers with the inputs and outputs {shapes} do not make an MLP")
    parts = {style.first, style.up, style.activation, style.out, *style.then}
    for key in style.then:
        _get(surgery, join(name, key))
    if not isinstance(module, nn.Sequential) and not isinstance(style, BertMLP):
        for key, _ in (*module.named_children(), *module.named_parameters(recurse=False)):
            if key not in parts:
                raise ValueError(f"the plan does not say what the MLP does with {join(name, key)}: it would be skipped")
    for path in columns:
        _column(surgery, path)
    _row(surgery, join(name, style.out))
    if shapes[columns[0]][0] == outer:  # as the fused op needs
        mixin = mixins.FusedBertLayer if isinstance(style, BertMLP) else mixins.FusedModule
        surgery.mix_in(name, mixin, tp_mlp=style, tp_activation=(function, activation))


def _attention(surgery: Surgery, name: str, style: Attention) -> None:
    module, paths, out = _get(surgery, name), [join(name, key) for key in style.qkv], join(name, style.out)
    size = _get(surgery, join(name, style.head_dim)) if isinstance(style.head_dim, str) else style.head_dim
    check_sizes(head_dim=size)
    width, widths = _features(surgery, out)[0], [_features(surgery, path)[1] for path in paths]
    kv_width = widths[-1] if len(paths) == 3 else width
    if widths not in ([3 * width], [width, kv_width, kv_width]) or kv_width % size or width % kv_width:
        raise ValueError(
            f"{name} projects to {widths} features and back from {width}, which are not Q, K and V in heads of {size}"
        )
    count, kv_count = width // size, kv_width // size
    heads = Heads.of(count, kv_count, surgery.ranks, surgery.rank)

    if len(paths) == 1:
        layout = dict(head_dim=3 * size) if style.interleaved else dict(head_dim=size, parts=3)
        _linear(surgery, paths[0], partial(Projection, heads=count, **layout))
    else:
        _linear(surgery, paths[0], partial(Projection, heads=count, head_dim=size))
        for path in paths[1:]:
            _linear(surgery, path, partial(Projection, heads=kv_count, head_dim=size, serves=heads))
    _linear(surgery, out, partial(OutProjection, count, size), row=True)

    if style.dropout and isinstance(_get(surgery, join(name, style.dropout)), nn.Dropout):
        surgery.kept.add(join(name, style.dropout))
    for key in style.head_norms:
        norm = _get(surgery, join(name, key))
        if any(parameter.shape != (size,) for parameter in norm.parameters()):
            raise ValueError(f"{join(name, key)} is not a norm over one head of {size} features")
        surgery.summed.update(path for path, _ in norm.named_modules(prefix=join(name, key)))
    for key, _ in module.named_parameters():
        if not key.startswith(tuple(f"{part}." for part in (*style.qkv, style.out, *style.head_norms, *style.others))):
            raise ValueError(
                f"the plan does not say how attention uses {join(name, key)}: list its module in 'head_norms' if it "
                "acts on each head, or in 'others' if it acts before or after the projections"
            )

    arguments = list(inspect.signature(type(module).forward).parameters)[1:]
    share = attention.HeadShare(
        surgery.group, surgery.rank, count, heads.q_start, heads.q_stop - heads.q_start, style,
        known=type(module).__module__.startswith("transformers.models."),
        mask=arguments.index("attention_mask") if "attention_mask" in arguments else None,
    )  # fmt: skip
    counts = _local_counts(name, module, style, heads, size, (count, kv_count))
    seeded = torch.compiler.disable(attention.with_own_seed, reason="attention dropout reseeds for each rank's heads")
    attributes = dict(tp_share=share, tp_with_own_seed=seeded, tp_attention_class=type(module))
    surgery.mix_in(name, attention.ShardedAttention, **attributes, **counts)


def _local_counts(
    name: str, module: nn.Module, style: Attention, heads: Heads, size: int, whole: tuple[int, int]
) -> dict[str, int]:
    """A forward that still went by the whole head count could cut this rank's heads smaller, with no error."""
    for key, value in vars(module).items():
        counts_heads = "head" in key and not any(word in key for word in ("dim", "size", "width"))
        if counts_heads and type(value) is int and value in whole and key not in (*style.counts, style.head_dim):
            raise ValueError(f"{join(name, key)}={value} looks like a head count: list it in the plan's 'counts'")
    queries, keys = max(heads.q_stop - heads.q_start, 1), max(heads.kv_stop - heads.kv_start, 1)
    keys = keys if keys == 1 or queries == keys * heads.group_size else queries  # as `Heads.match` leaves them
    local = dict(zip(COUNTS, (queries, keys, queries // keys, queries * size)))
    for key, meaning in style.counts.items():
        if meaning not in local or not hasattr(module, key):
            raise ValueError(f"'counts' must map attributes of {name} to one of {COUNTS}, not {key!r} to {meaning!r}")
    return {key: local[meaning] for key, meaning in style.counts.items()}
