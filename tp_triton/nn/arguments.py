"""From a layer's parts to the arguments of its op, for our own modules and for a model's layers alike.

`layers` are our linear layers, and `tensors` is this rank's weight and bias of each.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from tp_triton.ops import block, column, mlp, pairs
from tp_triton.ops.dropout import draw_seed
from tp_triton.ops.parallel import Parallel
from tp_triton.ops.tensors import MLP, Adapter, Adapters, Block, Linear, Norm


class Adapted(NamedTuple):
    """LoRA on one linear layer."""

    factors: Adapter
    scale: float
    rate: float  # of its dropout


def tensors_of(layers: Sequence[Any]) -> list[Linear]:
    return [layer._tensors() for layer in layers]


def parallel_of(
    layers: Sequence[Any],
    scattered: bool | None = None,
    tensors: Sequence[Linear] = (),
    adapted: Sequence[Adapted | None] = (),
) -> Parallel:
    """With the first layer's settings, which the others share if they may be fused.

    A model's layer says whether its tokens are `scattered`, and itself sums the gradients of replicated parameters.
    `tensors` and `adapted` are those of all the op's layers.
    """
    first, widths = layers[0], [layer._width() for layer in layers]
    sliced = first.sequence_parallel if scattered is None else scattered
    frozen = len(tensors) > 0 and torch.is_grad_enabled() and not any([each.weight.requires_grad for each in tensors])
    scales = rates = None
    if len(adapted) > 0:
        scales = [0.0 if one is None else one.scale for one in adapted]
        rates = [0.0 if one is None else one.rate for one in adapted]
    return Parallel(
        first.group,
        first.ranks,
        widths,
        first.chunks,
        sliced,
        first.reduce_dtype,
        scattered is None,
        frozen,
        scales,
        rates,
    )


def adapters_of(adapted: Sequence[Adapted | None], group: str) -> Adapters | None:
    """`adapted` has an entry for each of the op's `Linear`s, or is empty. With dropout, this is a collective."""
    found = [one for one in adapted if one is not None]
    if len(found) == 0:
        return None
    device = found[0].factors.a.device
    if any([one.rate > 0 for one in found]):
        seed = pairs.from_first_rank(draw_seed(device, 0), group)
    else:
        seed = torch.empty(0, dtype=torch.int64, device=device)
    return Adapters(seed, *[None if one is None else one.factors for one in adapted])


def for_columns(
    layers: Sequence[Any],
    tensors: Sequence[Linear],
    scattered: bool | None = None,
    adapted: Sequence[Adapted | None] = (),
) -> tuple[tuple[Linear, ...], column.Settings]:
    rows = [layer._rows_used() for layer in layers]
    starts, stops = [start for start, _ in rows], [stop for _, stop in rows]
    parallel = parallel_of(layers, scattered, tensors, adapted)
    return tuple(tensors), column.Settings(parallel, starts, stops, layers[0].activation)


def for_mlp(
    layers: Sequence[Any],
    tensors: Sequence[Linear],
    activation: str,
    scattered: bool | None = None,
    adapted: Sequence[Adapted | None] = (),
) -> tuple[MLP, mlp.Settings]:
    """The layers are the activated one, the one that it gates if any, and the row layer."""
    return _mlp_weights(layers, tensors), mlp.Settings(
        parallel_of(layers[-1:], scattered, tensors, adapted), activation
    )


def for_block(
    layers: Sequence[Any],
    tensors: Sequence[Linear],
    norms: Sequence[Any],
    *settings: Any,
    scattered: bool | None = None,
    adapted: Sequence[Adapted | None] = (),
    stacks: Sequence[Linear] = (),
) -> tuple[Block, block.Settings]:
    """The layers are attention's output projection and the MLP's. Experts with no shared one get an MLP of no width.

    `norms` are the tensors of the MLP's `Norm`, and of any at the end of each branch. `settings` are the block's own.
    `stacks` are the weights of any experts.
    """
    middle: Norm = norms[0]
    every = [*tensors, *stacks]
    if len(layers) == 1:
        weight, shared = tensors[0].weight, parallel_of(layers, scattered, every, adapted)
        absent = MLP(Linear(weight.new_empty(0, weight.shape[0])), None, Linear(weight.new_empty(weight.shape[0], 0)))
        shared = Parallel(shared.group, shared.ranks, [*shared.widths, 0], *shared[3:])
        return Block(tensors[0], middle, absent, *norms[1:]), block.Settings(shared, *settings)
    weights = Block(tensors[0], middle, _mlp_weights(layers[1:], tensors[1:]), *norms[1:])
    return weights, block.Settings(parallel_of([layers[0], layers[-1]], scattered, every, adapted), *settings)


def _mlp_weights(layers: Sequence[Any], tensors: Sequence[Linear]) -> MLP:
    if not layers[0].packed:
        return MLP(tensors[0], tensors[1] if len(tensors) == 3 else None, tensors[-1])
    weight, bias = tensors[0]
    weights, biases = weight.chunk(2), (None, None) if bias is None else bias.chunk(2)
    return MLP(Linear(weights[0], biases[0]), Linear(weights[1], biases[1]), tensors[-1])
