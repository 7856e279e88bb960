"""The parts of peft's adapters on layers that are sharded, or are about to be: how each is split, and how it runs.

Of LoRA's factors, the one on a layer's sharded side is sharded as that layer is, and so is a copy in `modules_to_save`.
The rest is small and replicated: the other factor, both factors of an embedding, DoRA's magnitude, and trained tokens.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.func import functional_call

from tp_triton.comm.groups import meet
from tp_triton.models import compat, linear, replicated
from tp_triton.models.attention import Projection, SharedKey
from tp_triton.models.gathered import gathered, stand_in, whole
from tp_triton.models.parameter_adapters import adapted
from tp_triton.models.plan import join
from tp_triton.models.roles import Role, View, overrides, role_of
from tp_triton.models.surgery import Surgery
from tp_triton.nn.base import ShardedLayer
from tp_triton.nn.linear import ColumnParallelLinear, RowParallelLinear
from tp_triton.nn.state import split_of, splits_of, widest_mesh
from tp_triton.nn.vocabulary import VocabParallelEmbedding
from tp_triton.ops import column, pairs
from tp_triton.ops.tensors import Linear
from tp_triton.sharding import local, span

# Sharding them


def shard(surgery: Surgery) -> None:
    """After the styles, which have dealt with the layers inside peft's wrappers."""
    for name, module in surgery.model.named_modules():
        kind = type(module).__name__ if compat.from_peft(module) else None
        if kind == "ModulesToSaveWrapper":
            _shard_copies(surgery, name)
        elif kind == "TrainableTokensLayer":
            require_vocabulary(name, _sharded(surgery, join(name, "base_layer")))
            surgery.add(name, ShardedTokens())
        elif compat.is_parameter_lora(module):
            surgery.add(name, ParameterLora(surgery.group, surgery.ranks, surgery.rank))
        elif kind and hasattr(type(module), "lora_variants"):
            _shard_lora(surgery, name)


def _sharded(surgery: Surgery, name: str) -> Any:
    """The module as it will be."""
    return surgery.layers.get(name, surgery.get(name))


def _shard_lora(surgery: Surgery, name: str) -> None:
    layer, inner = surgery.get(name), join(name, "base_layer")
    base = _sharded(surgery, inner)
    shared_key = surgery.role(inner, SharedKey) or role_of(base, SharedKey)
    is_row = isinstance(base, RowParallelLinear)
    for key in layer.lora_A:
        first, second, dropout = (join(name, f"lora_{part}.{key}") for part in ("A", "B", "dropout"))
        if surgery.is_settled(surgery.get(first)):
            continue
        if isinstance(base, ShardedLayer):
            factor = first if is_row else second
            inputs, outputs = linear.features(surgery, factor)
            surgery.replace(factor, _blank_like(base, in_features=inputs, out_features=outputs))
        if is_row and type(surgery.get(dropout)) is nn.Dropout:
            linear.shard_dropout(surgery, dropout)
        if shared_key:
            surgery.add(second, shared_key)
    for key in layer.lora_magnitude_vector:
        magnitude = join(name, f"lora_magnitude_vector.{key}")
        if isinstance(base, VocabParallelEmbedding):
            surgery.add(magnitude, EmbeddingMagnitude())
        elif compat.is_lora(layer):
            surgery.add(magnitude, LinearMagnitude())
        else:  # peft's own code reads their weights
            replicated.replicate(surgery, name).reads = ("base_layer", "lora_A", "lora_B")
    surgery.add(name, ShardedLora())


def _shard_copies(surgery: Surgery, name: str) -> None:
    original = _sharded(surgery, join(name, "original_module"))
    for key, copy in surgery.get(name).modules_to_save.items():
        path = join(name, f"modules_to_save.{key}")
        if isinstance(original, ShardedLayer) and not (
            path in surgery.layers or surgery.is_settled(copy) or compat.is_wrapper(copy)
        ):
            surgery.replace(path, _blank_like(original))
    surgery.add(name, ShardedCopies(), may_be_patched=True)


def _blank_like(layer: Any, **sizes: int) -> nn.Module:
    """A layer with no parameters yet, which splits its features as `layer` does."""
    ours = (kind for kind in type(layer).__mro__ if kind.__module__.startswith("tp_triton."))
    twin: Any = object.__new__(next(kind for kind in ours if not hasattr(kind, "tp_sharding")))
    own = {name: value for name, value in vars(layer).items() if not name.startswith("tp_")}
    for name in ("transposed", "forward", compat.INITIALISED):
        own.pop(name, None)
    vars(twin).update(own | vars(nn.Module()) | sizes, _parameters=dict.fromkeys(layer._parameters))
    twin.splits = twin._splits()
    return twin


def require_vocabulary(name: str, layer: nn.Module) -> None:
    is_head = isinstance(layer, ColumnParallelLinear) and layer.gather_output
    if isinstance(layer, ShardedLayer) and not (is_head or isinstance(layer, nn.Embedding)):
        raise ValueError(f"trainable_token_indices needs an embedding or a head, but {name} is neither")


# Running them


class Merges(Role):
    """peft's own code merges, on one gathered layer at a time. So these methods are collectives."""

    @overrides("merge")
    def merge(self, layer: Any, dense: Any, /, *args: Any, **kwargs: Any) -> None:
        if layer.disable_adapters:
            raise ValueError("a sharded model cannot merge adapters while they are disabled: enable them first")
        _on_gathered(layer, dense, *args, **kwargs)

    @overrides("unmerge")
    def unmerge(self, layer: Any, dense: Any, /) -> None:
        _on_gathered(layer, dense)

    @overrides("enable_adapters")
    def enable(self, layer: Any, dense: Callable[[bool], None], /, enabled: bool) -> None:
        """peft would unmerge in the layer's next call, but our ops read its weight before that call, or without it."""
        if layer.merged and not enabled:
            layer.unmerge()
        dense(enabled)


def _on_gathered(layer: Any, method: Any, *args: Any, **kwargs: Any) -> None:
    meet(widest_mesh(layer), f"{method.__name__}() of an adapter")
    base = compat.base_of(layer) if compat.is_parameter_lora(layer) else layer.base_layer
    with torch.no_grad(), gathered(layer, keeps=lambda owner, _: owner is not base) as dense:
        method.__func__(dense, *args, **kwargs)


def _sorted_adapters(layer: Any) -> list[str]:
    """The program may have taken them from a set. Their order matters only to DoRA, which scales those before it."""
    if isinstance(active := layer.active_adapter, str):
        return [active]
    own = [name for name in active if name in layer.r]
    if own != sorted(own) and any([name in layer.lora_variant for name in own]):
        raise ValueError(
            f"a sharded model applies adapters in the order of their names, and with DoRA that gives another result "
            f"than {own}: list them as {sorted(own)}"
        )
    return sorted(active)


class ShardedLora(Merges):
    """An adapter's factors communicate, so all ranks must apply several adapters in one order."""

    properties: ClassVar[dict[str, property]] = {"active_adapters": property(_sorted_adapters)}

    @overrides("_mixed_batch_forward")
    def by_row(
        self, layer: Any, dense: Any, /, x: Tensor, *args: Any, adapter_names: list[str], **kwargs: Any
    ) -> Tensor:
        """peft would loop over a set of the names, so it is given one at a time. It adds to the base layer's result."""
        results: list[Tensor] = []

        def base_layer(*args: Any, **kwargs: Any) -> Tensor:
            return results[-1] if results else layer.base_layer(*args, **kwargs)

        view = View(layer, {"base_layer": base_layer})
        for adapter in dict.fromkeys(["__base__", *adapter_names]):
            names = [name if name == adapter else "__base__" for name in adapter_names]
            results = [dense.__func__(view, x, *args, adapter_names=names, **kwargs)]
        return results[-1]

    @overrides("_apply")
    def convert(self, layer: nn.Module, dense: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """`to_empty` leaves the factors as NaN and not as stray memory, so that `load_pretrained` initialises them."""
        blank = [name for name, factor in layer.named_parameters() if name.startswith("lora_") and factor.is_meta]
        dense(*args, **kwargs)
        for name in blank:
            local(layer.get_parameter(name).detach()).fill_(float("nan"))
        return layer

    @overrides("get_delta_weight")
    def delta(self, layer: nn.Module, dense: Any, /, adapter: str) -> Tensor:
        """An ordinary tensor of the dense shape. A collective."""
        meet(widest_mesh(layer), "get_delta_weight()")
        return dense.__func__(stand_in(layer, whole), adapter)


@dataclass(eq=False)
class ParameterLora(ShardedLora):
    """On peft's wrapper for one parameter of a module, which may be inside further such wrappers."""

    group: str
    ranks: int
    rank: int

    @overrides("forward")
    def forward(self, layer: Any, _: Any, /, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        layer._check_forward_args(x, *args, **kwargs)
        kwargs.pop("adapter_names", None)
        core, name = compat.core_of(layer), layer.parameter_name
        split = splits_of(core).get(name)
        weight = adapted(layer, local(core._parameters[name]), split, self.group, self.ranks, self.rank)
        path = join(compat.path_inside(layer.base_layer), name)
        return functional_call(layer.base_layer, {path: weight}, (x, *args), kwargs)


class ShardedCopies(Role):
    """On the wrapper of one of `modules_to_save`, which has a copy of it for each adapter."""

    @overrides("_mixed_batch_forward")
    def by_row(
        self, _: Any, dense: Any, /, input: Tensor, *args: Any, adapter_names: list[str], **kwargs: Any
    ) -> Tensor:
        """peft would loop over a set of the names here too, so it is given one adapter's rows at a time."""
        results: dict[int, Tensor] = {}
        for adapter in dict.fromkeys(adapter_names):
            rows = [row for row, name in enumerate(adapter_names) if name == adapter]
            results.update(zip(rows, dense(input[rows], *args, adapter_names=[adapter] * len(rows), **kwargs)))
        return torch.stack([results[row] for row in range(len(input))])


class ShardedTokens(Merges):
    """`trainable_token_indices`. Each rank puts the trained rows that it holds into a copy of its shard."""

    @overrides("get_merged_weights")
    def weight(self, layer: Any, _: Any, /, active_adapters: list[str]) -> Tensor:
        base = layer.base_layer
        weight, own, group = base._parameters["weight"], range(len(base.weight)), ""
        if isinstance(base, ShardedLayer):
            own, group = span(len(own), base.ranks, base.rank), base.group
        shard = local(weight)
        for name in active_adapters:
            if name in layer.trainable_tokens_delta:
                held = [(place, row - own.start) for place, row in enumerate(layer.token_indices[name]) if row in own]
                places, rows = torch.tensor(held, dtype=torch.long, device=shard.device).view(-1, 2).unbind(1)
                trained = pairs.sum_gradient(local(layer.trainable_tokens_delta[name]), group)
                shard = shard.index_copy(0, rows, trained[places].to(shard))
        if not isinstance(weight, DTensor):
            return shard
        return DTensor.from_local(
            shard, weight.device_mesh, weight.placements, shape=weight.shape, stride=weight.stride()
        )

    @overrides("forward_adapters")
    def forward(
        self, layer: Any, dense: Any, /, x: Tensor, active_adapters: list[str], *args: Any, **kwargs: Any
    ) -> Any:
        names = [name for name in active_adapters if name in layer.trainable_tokens_delta]
        if layer.disable_adapters or layer.merged or not names:
            return dense(x, active_adapters, *args, **kwargs)
        layer._check_overlapping_tokens(names)
        return functional_call(layer.base_layer, {"weight": layer.get_merged_weights(names)}, (x,))


class LinearMagnitude(Role):
    """DoRA scales each output by a trained magnitude over the norm of its adapted row. The norm has no gradient."""

    @overrides("forward")
    def forward(
        self,
        module: nn.Module,
        _: Any,
        /,
        x: Tensor,
        *,
        lora_A: nn.Module,
        lora_B: nn.Module,
        scaling: float,
        base_layer: Any,
        base_result: Tensor | None = None,
        adapter_name: str = "",
    ) -> Tensor:
        weight, bias = _tensors(base_layer)
        with torch.no_grad():
            rows = weight.to(x.dtype) + scaling * (_tensors(lora_B).weight @ _tensors(lora_A).weight).to(x.dtype)
            norms = _norms(rows, 1, base_layer.group if isinstance(base_layer, RowParallelLinear) else "")
        magnitude = local(module._parameters["weight"])
        if isinstance(base_layer, ColumnParallelLinear):
            magnitude, split = pairs.sum_gradient(magnitude, base_layer.group), split_of(base_layer, "bias")
            split = split.with_axes if split.is_used_in_slices else split
            magnitude = split.slice(split.from_dense(magnitude), base_layer.ranks, base_layer.rank).flatten()
            if bias is not None and split.dim is None:
                bias = pairs.sum_gradient(bias, base_layer.group)
        if base_result is None:  # `x` has been through the adapter's dropout
            base_result = base_layer(x.to(weight.dtype))
        if bias is not None:
            base_result = base_result - _as_output(base_layer, bias)
        scale = _as_output(base_layer, magnitude / norms)
        return (scale - 1) * base_result + scale * lora_B(lora_A(x)) * scaling


class EmbeddingMagnitude(Role):
    """DoRA on an embedding takes each feature's norm over the whole vocabulary."""

    @overrides("forward")
    def forward(
        self,
        module: nn.Module,
        _: Any,
        /,
        x: Tensor,
        *,
        lora_A: Tensor,
        lora_B: Tensor,
        scaling: float,
        base_layer: Any,
        embed_fn: Callable[[Tensor, Tensor], Tensor],
        adapter_name: str = "",
    ) -> tuple[Tensor, Tensor]:
        with torch.no_grad():
            weight = local(base_layer.weight)
            rows = weight + scaling * (lora_A.narrow(0, base_layer.first_id, len(weight)) @ lora_B)
            norms = _norms(rows, 0, base_layer.group)
        scale = local(module._parameters["weight"]) / norms
        return scale, scale * (embed_fn(x, lora_A) @ lora_B) * scaling


def _tensors(layer: Any) -> Linear:
    """This rank's `[out, in]` weight and its bias, whether or not the layer is sharded."""
    if isinstance(layer, ShardedLayer):
        return layer._tensors()  # type: ignore[operator]
    weight = local(layer.weight)
    return Linear(weight.t() if compat.is_conv1d(layer) else weight, local(layer.bias))


def _norms(shard: Tensor, dim: int, group: str) -> Tensor:
    """Along a `dim` that the group's ranks share."""
    squares = torch.linalg.vector_norm(shard, dim=dim, dtype=torch.promote_types(shard.dtype, torch.float32)) ** 2
    return pairs.sum_partials(squares, group).sqrt().to(shard.dtype)


def _as_output(layer: Any, vector: Tensor) -> Tensor:
    """From an entry for each row of this rank's weight to one for each feature that the layer returns."""
    if not isinstance(layer, ColumnParallelLinear):
        return role.with_summed_key(vector) if (role := role_of(layer, SharedKey)) else vector
    start, stop = layer._rows_used()
    vector = vector if start == column.SHARDED else vector[start:stop]
    if isinstance(layer, Projection):
        return layer.for_attention(vector)
    return pairs.gather(vector, layer.group, -1, layer.out_features) if layer.gather_output else vector
