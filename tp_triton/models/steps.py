"""The steps of one call of a fused Hugging Face layer: from its parts and their adapters to our ops' arguments."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tp_triton.compute.fallback import activate
from tp_triton.models import compat
from tp_triton.models.attention import Projection
from tp_triton.models.linear import ModelDropout
from tp_triton.models.norms import FusedNorm
from tp_triton.models.replicated import Replicated
from tp_triton.models.roles import known_role, role_of
from tp_triton.nn import arguments
from tp_triton.nn.arguments import Adapted
from tp_triton.nn.base import ShardedLayer
from tp_triton.nn.fusion import fuses_unless
from tp_triton.ops import block, column, mlp, norm, pairs
from tp_triton.ops.add_norm import add_norm
from tp_triton.ops.checks import compute_dtype
from tp_triton.ops.dropout import dropout
from tp_triton.ops.inputs import choose_together
from tp_triton.ops.row import row
from tp_triton.ops.tensors import Adapter, Adapters, Block, Linear, Norm
from tp_triton.sharding import local


class Names(NamedTuple):
    """Of the parts whose weights a call reads, from the layer on."""

    qkv: tuple[str, ...]  # none if attention reads its input in other ways too, and so projects it itself
    out: str
    mlp: tuple[str, ...]  # the activated layer, any that it gates, and the row layer. With experts, the shared one's.
    norms: tuple[str, ...]
    head_norms: tuple[str, ...]
    called: tuple[str, ...]  # the prefixes of parts that attention still calls itself, so they may have any code


def base_name(parts: dict[str, Any], name: str) -> str:
    """The name of a linear layer itself, which peft may have wrapped."""
    return f"{name}.base_layer" if f"{name}.base_layer" in parts else name


class Steps:
    """The steps of one call of a layer. They read the weights of the layer's parts, and do not call the parts.

    So the parts hold no state of the call: whether the tokens are scattered over the ranks is known only here.
    """

    def __init__(self, parts: dict[str, Any], read: Names, group: str, scattered: bool) -> None:
        self.parts, self.group, self.scattered = parts, group, scattered
        linears = (*read.qkv, read.out, *read.mlp)
        names = [*read.norms, *read.head_norms, *[base_name(parts, name) for name in linears]]
        self.keys = {name: compat.applied_adapters(parts[name]) for name in linears if base_name(parts, name) != name}
        factors = [f"{name}.lora_{side}.{key}" for name, keys in self.keys.items() for key in keys for side in "AB"]
        self.held = held = {name: list(_tensors(parts[name])) for name in (*names, *factors)}  # weight and bias
        self.fused = False  # whether there are adapters, and the ops compute them
        if len(self.keys) > 0:  # ranks that differ in either choice would sum different things
            choose_together("adapters on", group, "a layer's adapters", None if len(factors) > 0 else "they are off")
            self.fused = len(factors) > 0 and fuses_unless("adapters", self._obstacle_to_adapters(), "adapters", group)
        if torch.is_grad_enabled():
            summed = [name for name in held if self._gets_partial_gradient(parts[name], self.fused and name in factors)]
            places = [(name, place) for name in summed for place in (0, 1) if held[name][place] is not None]
            for (name, place), tensor in zip(places, pairs.sum_gradients([held[n][p] for n, p in places], group)):
                held[name][place] = tensor

    def _obstacle_to_adapters(self) -> str | None:
        for name, keys in self.keys.items():
            if len(keys) > 1:
                return f"{name} has {len(keys)} active adapters"
            for key in keys:
                (a, _), (b, bias) = self.held[f"{name}.lora_A.{key}"], self.held[f"{name}.lora_B.{key}"]
                if bias is not None:
                    return f"{name} has an adapter with lora_bias"
                if torch.float64 in (a.dtype, b.dtype) and self.held[f"{name}.base_layer"][0].dtype != torch.float64:
                    return f"{name} has a float64 adapter"
        return None

    def _gets_partial_gradient(self, part: Any, fused_factor: bool) -> bool:
        """Whether it is whole on every rank, and a rank applies it to its own heads, features or tokens only."""
        if isinstance(part, ShardedLayer):
            return isinstance(part, Projection) and part.used is not None
        return fused_factor or self.scattered or bool(known_role(part, Replicated).summed_over)

    def apart(self, name: str) -> list[str]:
        """The adapters of that linear layer that run beside the layer's op, one by one."""
        return [] if self.fused else self.keys.get(name, [])

    def drops(self, name: str | None) -> bool:
        part = self.parts[name] if name else None
        return isinstance(part, ModelDropout) and part.training and part.p > 0

    def dropout(self, name: str | None, x: Tensor) -> Tensor:
        if name is None or not self.drops(name):
            return x
        part = self.parts[name]
        return dropout(x, part.p, part.group, part.rank, sharded=True) if self.scattered else part(x)

    def norm_kind(self, name: str) -> tuple[float, bool]:
        """Its eps, and whether it centres."""
        kind = known_role(self.parts[name], FusedNorm).kind
        return getattr(self.parts[name], kind.eps), kind.centres

    def norm(self, name: str | None, x: Tensor) -> Tensor:
        """As the dense module returns it."""
        if name is None:
            return x
        part, role = self.parts[name], known_role(self.parts[name], FusedNorm)
        return norm.norm(x, Norm(*self.held[name]), role.settings(part, role.dtype(part, x.dtype, x.device)))[0]

    def open_branch(self, name: str | None, x: Tensor, closed: Tensor | None = None) -> Sequence[Tensor]:
        """The norm of `x + closed` in the GEMMs' dtype, and that sum, whose gradient the norm's kernel then adds."""
        if name is None:
            return (x, x) if closed is None else [x + closed] * 2
        residual = closed is not None or (torch.is_grad_enabled() and x.requires_grad)
        settings = known_role(self.parts[name], FusedNorm).settings(self.parts[name], compute_dtype(x), residual)
        if closed is not None:
            return add_norm(x, closed, Norm(*self.held[name]), settings)
        results = norm.norm(x, Norm(*self.held[name]), settings)
        return results if residual else (results[0], x)

    def columns(self, names: Sequence[str], x: Tensor) -> list[Tensor]:
        """Each layer's shard of the features, for all the tokens."""
        shards = []
        for name, shard in zip(names, self._project(names, x)):
            dtype = shard.dtype
            for key in self.apart(name):
                low = F.linear(self._for_adapter(name, key, x), *self.held[f"{name}.lora_A.{key}"])
                shard = shard + self._project([f"{name}.lora_B.{key}"], low)[0] * self.parts[name].scaling[key]
            shards.append(shard.to(dtype))
        return shards

    def row(self, name: str, shard: Tensor) -> Tensor:
        out = self._reduce(name, shard)
        dtype = out.dtype
        for key in self.apart(name):
            low = self._reduce(f"{name}.lora_A.{key}", self._for_adapter(name, key, shard))
            out = out + F.linear(low, *self.held[f"{name}.lora_B.{key}"]) * self.parts[name].scaling[key]
        return out.to(dtype)

    def mlp(self, names: Sequence[str], activation: str, x: Tensor) -> Tensor:
        """`names` are the activated layer's, that of the one it gates if any, and the row layer's."""
        layers, tensors = self._linears(names)
        if not any([len(self.apart(name)) > 0 for name in names]):
            adapted = self._adapted(names)
            given = arguments.for_mlp(layers, tensors, activation, self.scattered, adapted)
            return mlp.mlp(x, *given, arguments.adapters_of(adapted, self.group))
        shards = self.columns(names[:-1], x)
        first, *up = shards[0].chunk(2, -1) if layers[0].packed else shards
        return self.row(names[-1], activate(first, activation) * up[0] if up else activate(first, activation))

    def for_block(
        self, linears: Sequence[str], norms: Sequence[Any], activation: str, scale: float, stacks: Sequence[Linear] = ()
    ) -> tuple[Block, block.Settings, Adapters | None]:
        """`linears` are `o_proj` and any MLP's. `norms` are the MLP's, and the two branches' or None."""
        held, (eps, centre) = [Norm(*self.held[name]) if name else None for name in norms], self.norm_kind(norms[0])
        adapted = self._adapted(linears)
        given = arguments.for_block(
            *self._linears(linears),
            held,
            activation,
            eps,
            centre,
            scale,
            scattered=self.scattered,
            adapted=adapted,
            stacks=stacks,
        )
        return *given, arguments.adapters_of(adapted, self.group)

    def _linears(self, names: Sequence[str]) -> tuple[list[Any], list[Linear]]:
        """The layers themselves, from inside any adapter, and their tensors."""
        bases = [base_name(self.parts, name) for name in names]
        return [self.parts[name] for name in bases], [Linear(*self.held[name]) for name in bases]

    def _adapted(self, names: Sequence[str]) -> list[Adapted | None]:
        """The adapters that the op of those layers computes. Packed gate and up are two of its layers, and have one."""
        if not self.fused:
            return []
        found: list[Adapted | None] = []
        for name in names:
            one = None
            for key in self.keys.get(name, []):
                factors = Adapter(self.held[f"{name}.lora_A.{key}"][0], self.held[f"{name}.lora_B.{key}"][0])
                dropout = f"{name}.lora_dropout.{key}"
                rate = float(self.parts[dropout].p) if self.drops(dropout) else 0.0
                one = Adapted(factors, float(self.parts[name].scaling[key]), rate)
            found += [one, None] if getattr(self.parts[base_name(self.parts, name)], "packed", False) else [one]
        return found

    def _for_adapter(self, name: str, key: str, x: Tensor) -> Tensor:
        cast = x.to(self.held[f"{name}.lora_A.{key}"][0].dtype) if self.parts[name].cast_input_dtype_enabled else x
        return self.dropout(f"{name}.lora_dropout.{key}", cast)

    def _project(self, names: Sequence[str], x: Tensor) -> Sequence[Tensor]:
        adapted = self._adapted(names)
        given = arguments.for_columns(*self._linears(names), self.scattered, adapted)
        return column.column(x, *given, arguments.adapters_of(adapted, self.group))

    def _reduce(self, name: str, shard: Tensor) -> Tensor:
        (layers, tensors), adapted = self._linears([name]), self._adapted([name])
        parallel = arguments.parallel_of(layers, self.scattered, tensors, adapted)
        return row(shard, tensors[0], parallel, arguments.adapters_of(adapted, self.group))


def _tensors(part: Any) -> Sequence[Any]:
    if isinstance(part, ShardedLayer):
        return part._tensors()  # type: ignore[operator]
    if (role := role_of(part, FusedNorm)) is not None:
        return role.tensors(part)
    return local(part._parameters["weight"]), local(part._parameters["bias"])
