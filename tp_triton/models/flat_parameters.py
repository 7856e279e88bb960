"""`dense_shapes=True`: takes the head axis off the parameters, where the cuts then still fall between heads."""

from tp_triton.models.runtime.layers import PackedColumn, Projection
from tp_triton.models.surgery import Surgery
from tp_triton.nn.base import ShardedLayer
from tp_triton.sharding import Split


def apply(surgery: Surgery) -> None:
    for name, layer in surgery.layers.items():
        if isinstance(layer, ShardedLayer):
            if reason := _obstacle(layer):
                raise ValueError(f"dense_shapes=True cannot be honoured for {name}: {reason}")
            layer.splits = {key: _flat(layer, split) for key, split in layer.splits.items()}


def _obstacle(layer: ShardedLayer) -> str | None:
    weight = layer.splits["weight"]
    if isinstance(layer, Projection) and ((layer.parts > 1 and layer.ranks > 1) or layer.sections):
        return "it holds all of Q, then all of K, then all of V, so one cut of it does not fall between heads"
    if isinstance(layer, PackedColumn):
        return "it holds all of the gate and then all of what that gates, so one cut of it does not pair them"
    if weight.transposed:
        return "it is a Conv1D, whose weight is stored transposed"
    if weight.dense_shape and weight.dim is not None and (heads := weight.shape[weight.dim]) % layer.ranks:
        return f"its {heads} heads do not split evenly over {layer.ranks} ranks, so a cut would fall inside a head"
    return None


def _flat(layer: ShardedLayer, split: Split) -> Split:
    """A projection into heads has them in its rows, and one out of heads in its columns."""
    if split.dense_shape is None:
        return split
    return Split(split.dense_shape, None if split.dim is None else 0 if isinstance(layer, Projection) else 1)
