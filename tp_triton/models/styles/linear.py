"""The styles of single layers: linear ones, with their LoRA factors, embeddings and dropout."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from tp_triton.models import adapters, families
from tp_triton.models.runtime.layers import ModelDropout, ScaledEmbedding
from tp_triton.models.surgery import Surgery, is_conv1d
from tp_triton.nn.linear import ColumnParallelLinear, RowParallelLinear
from tp_triton.nn.vocabulary import VocabParallelEmbedding, check_embedding


def require(name: str, module: Any, kind: type) -> None:
    """A subclass or a wrapper may compute anything."""
    if type(module) is not kind:
        found = f"{type(module).__module__}.{type(module).__name__}"
        raise ValueError(f"{name} is a {found}, and only a plain nn.{kind.__name__} can be sharded that way")


def features_of(layer: Any) -> tuple[int, int] | None:
    """A linear layer's inputs and outputs. None for anything else."""
    layer = adapters.base_of(layer)
    plain = type(layer) in (nn.Linear, nn.modules.linear.NonDynamicallyQuantizableLinear)
    if not (plain or is_conv1d(layer) or (families.is_builtin(layer) and type(layer).__name__ in families.LINEARS)):
        return None
    rows, columns = layer.weight.shape
    return (rows, columns) if is_conv1d(layer) else (columns, rows)


def features(surgery: Surgery, name: str) -> tuple[int, int]:
    """`features_of` a layer that is to be sharded."""
    layer = adapters.base_of(surgery.get(name))
    if (found := features_of(layer)) is None:
        require(name, layer, nn.Linear)
    held = {key for key, _ in (*layer.named_parameters(), *layer.named_buffers())}
    if held - {"bias"} != {"weight"} or type(layer.weight) is not nn.Parameter or not layer.weight.is_floating_point():
        raise ValueError(f"{name} holds {sorted(held)}, not just a plain floating-point weight and a bias")
    assert found is not None
    return found


def replace(surgery: Surgery, name: str, make: Callable[..., nn.Module], row: bool = False) -> str:
    """`make` takes the features of the side that is not split, which for a LoRA factor is its rank.

    Returns the name of the layer itself, which peft may have wrapped.
    """
    layer, names = surgery.get(name), [name]
    if adapters.is_lora(layer):
        names = [f"{name}.base_layer", *(f"{name}.lora_{'A' if row else 'B'}.{key}" for key in layer.lora_A)]
        for key, dropout in layer.lora_dropout.items():
            if row and type(dropout) is nn.Dropout:
                shard_dropout(surgery, f"{name}.lora_dropout.{key}")
    for path in names:
        whole, bias = features(surgery, path)[row], surgery.get(path).bias is not None
        surgery.replace(path, make(whole, bias=bias, device="meta", mesh=surgery.mesh))
    return names[0]


def column(surgery: Surgery, name: str, kind: type = ColumnParallelLinear, **options: Any) -> str:
    return replace(surgery, name, partial(kind, out_features=features(surgery, name)[1], **options))


def row(surgery: Surgery, name: str) -> str:
    return replace(surgery, name, partial(RowParallelLinear, features(surgery, name)[0]), row=True)


def shard_dropout(surgery: Surgery, name: str) -> None:
    require(name, module := surgery.get(name), nn.Dropout)
    surgery.replace(name, ModelDropout(module.p, mesh=surgery.mesh, sharded=True))


def embedding(surgery: Surgery, name: str) -> None:
    module = surgery.get(name)
    make: Callable[..., nn.Module] = VocabParallelEmbedding
    if (scale := scale_of(module)) is not None:
        make = partial(ScaledEmbedding, scale=scale, rounds=isinstance(getattr(module, "embed_scale", None), Tensor))
    else:
        require(name, module, nn.Embedding)
    check_embedding(name, module)
    surgery.replace(name, make(*module.weight.shape, module.padding_idx, mesh=surgery.mesh, device="meta"))


def scale_of(module: nn.Module) -> float | None:
    """By which one of transformers' scaled embeddings multiplies."""
    scale = getattr(module, "scalar_embed_scale", getattr(module, "embed_scale", None))
    scaled = isinstance(module, nn.Embedding) and families.is_builtin(module) and isinstance(scale, int | float)
    return scale if scaled else None
