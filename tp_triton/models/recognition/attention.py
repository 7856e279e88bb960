"""Recognising an attention module."""

from dataclasses import replace
from typing import Any

from torch import nn

from tp_triton.models import families
from tp_triton.models.plan import Attention, join
from tp_triton.models.recognition.graphs import rates_of
from tp_triton.models.recognition.mlp import part_of
from tp_triton.models.styles.attention import counts_heads, head_counts
from tp_triton.models.styles.linear import features_of
from tp_triton.models.tracing import arguments_of, attributes_read


def styles_of(model: nn.Module, name: str) -> list[Attention]:
    """What the module may be, the likeliest first."""
    module: Any = model.get_submodule(name)

    def features(key: str) -> Any:
        return features_of(part_of(model, join(name, key)))

    qkv = next((keys for keys in families.PROJECTIONS if all(map(features, keys))), None)
    out = qkv and next((key for key in families.OUTS if features(key)), None)
    if not (qkv and out):
        return []
    widths, width, usual = [features(key)[1] for key in qkv], features(out)[0], qkv[-1] in families.INTERLEAVED
    latent = families.LATENT if features(families.LATENT) else None
    sizes = [key for key in families.HEAD_DIMS[:: -1 if latent else 1] if type(getattr(module, key, None)) is int]
    numbers = [value for key, value in vars(module).items() if counts_heads(key, value)]
    size = getattr(module, sizes[0]) if sizes else width // max(numbers) if numbers else 0
    if not size or (found := head_counts(widths, width, size, usual)) is None or (len(qkv) == 1 and found[1] == 1):
        return []
    others = tuple(key for key in families.BEFORE_LATENT if latent and isinstance(part_of(module, key), nn.Module))
    gates = tuple(key for key in families.GATES if features(key))
    style = Attention(
        qkv, out, sizes[0] if sizes else None, usual, _counts(module, *found, width), _dropout(module),
        others=others, gates=gates, latent=latent,
    )  # fmt: skip
    if not (styles := _with_parameters(module, style, size, *found)):
        return []
    if biases := tuple(key for key in arguments_of(module) if key in families.BIASES):
        styles += [replace(each, biases=biases) for each in styles]
    if len(qkv) < 3 and not latent:
        styles += [replace(each, interleaved=not usual) for each in styles]
    if "width" in style.counts.values():  # which may be the input's
        narrower = {key: meaning for key, meaning in style.counts.items() if meaning != "width"}
        styles += [replace(each, counts=narrower) for each in styles]
    return styles


def _counts(module: Any, count: int, kv_count: int, width: int) -> dict[str, str]:
    read, values = attributes_read(module), dict(vars(module))
    values |= {".".join(path): part_of(module, ".".join(path)) for path in read if path[:-1] == ("config",)}
    found = {}
    for key, value in values.items():
        if key in families.GROUP_COUNTS:
            found[key] = "groups"
        elif counts_heads(key, value) and value in (count, kv_count):
            found[key] = "kv_heads" if value != count or "kv" in key or "key" in key else "heads"
        elif key in families.WIDTHS and value == width and (key,) in read:
            found[key] = "width"
    return found


def _dropout(module: Any) -> tuple[str, ...]:
    """A rank's own draws end at the output projection, so any rate may be listed, and only a module must be right."""
    modules = [key for key in families.WEIGHT_DROPOUTS if type(part_of(module, key)) is nn.Dropout]
    read = attributes_read(module)
    return *modules, *rates_of(module), *sorted(".".join(p) for p in read if p[:-1] == ("config",) and "drop" in p[1])


def _with_parameters(module: Any, style: Attention, size: int, count: int, kv_count: int) -> list[Attention]:
    """Empty if the module has parameters of no kind that a plan can name."""
    taken = (*style.qkv, style.out, *style.gates, style.latent, *style.others)
    kinds: dict[str, list[str]] = {"head_norms": [], "wide_norms": [], "per_head": []}
    for key, part in (*module.named_children(), *module.named_parameters(recurse=False)):
        own = isinstance(part, nn.Module)
        shapes = {tuple(p.shape) for p in (part.parameters() if own else [part])}
        if key in taken or not shapes:
            continue
        if own and (list(part.children()) or features_of(part)):
            return []
        if own and shapes == {(size,)}:
            kinds["head_norms"].append(key)
        elif own and shapes in ({(count * size,)}, {(kv_count * size,)}):
            kinds["wide_norms"].append(key)
        elif all(count in shape or kv_count in shape for shape in shapes):
            kinds["per_head"].append(key)
        else:
            return []
    found: Any = {kind: tuple(keys) for kind, keys in kinds.items()}
    return [replace(style, **found)]
