"""The steps of one call of a model's layer. They read the weights of the layer's parts, and do not call the parts.

So the parts hold no state of the call: whether the tokens are scattered over the ranks is known only here.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tp_triton.compute.fallback import activate
from tp_triton.models.runtime.layers import ModelDropout, PackedColumn, Projection, halves
from tp_triton.models.runtime.norms import FusedNorm
from tp_triton.nn.base import ShardedLayer
from tp_triton.ops import block, column, mlp, norm, pairs
from tp_triton.ops.add_norm import add_norm
from tp_triton.ops.checks import compute_dtype
from tp_triton.ops.dropout import dropout
from tp_triton.ops.parallel import Parallel
from tp_triton.ops.row import row
from tp_triton.ops.tensors import MLP, Block, Linear, Norm
from tp_triton.sharding import local


def base_of(parts: dict[str, Any], name: str) -> str:
    """The name of a linear layer itself, which peft may have wrapped."""
    return f"{name}.base_layer" if f"{name}.base_layer" in parts else name


class Steps:
    def __init__(
        self, parts: dict[str, Any], norms: Sequence[str], linears: Sequence[str], leader: Any, scattered: bool
    ) -> None:
        """`parts` is the layer's modules by name. The steps use its `norms` and `linears`, and `leader`'s settings."""
        self.parts, self.leader, self.scattered = parts, leader, scattered
        names = [*norms, *[base_of(parts, name) for name in linears]]
        names += [f"{name}.lora_{side}.{key}" for name in linears for key in self.adapters(name) for side in "AB"]
        held = {name: list(_tensors(parts[name])) for name in names}
        partial = [name for name in names if self._gets_partial_gradient(parts[name])]
        places = [(name, place) for name in partial for place in (0, 1) if held[name][place] is not None]
        summed = pairs.sum_gradients([held[name][place] for name, place in places], leader.group)
        for (name, place), tensor in zip(places, summed):
            held[name][place] = tensor
        self.held = held  # each part's weight and bias

    def _gets_partial_gradient(self, part: Any) -> bool:
        """Whether it is whole on every rank, and a rank applies it to its own heads or tokens only."""
        if isinstance(part, ShardedLayer):
            return isinstance(part, Projection) and part.used is not None
        return self.scattered or bool(part.tp_summed_over)

    def adapters(self, name: str) -> list[str]:
        """The LoRA adapters that a call of that linear layer would apply."""
        layer = self.parts[name]
        if base_of(self.parts, name) == name or layer.disable_adapters:
            return []
        return [key for key in layer.active_adapters if key in layer.lora_A]

    def drops(self, name: str | None) -> bool:
        part = self.parts[name] if name else None
        return isinstance(part, ModelDropout) and part.training and part.p > 0

    def dropout(self, name: str | None, x: Tensor) -> Tensor:
        if name is None or not self.drops(name):
            return x
        part = self.parts[name]
        return dropout(x, part.p, part.group, part.rank, sharded=True) if self.scattered else part(x)

    def norm(self, name: str | None, x: Tensor) -> Tensor:
        """As the dense module returns it."""
        if name is None:
            return x
        settings = self.parts[name].tp_settings(self.parts[name].tp_dtype(x.dtype, x.device))
        return norm.norm(x, Norm(*self.held[name]), settings)[0]

    def open_branch(self, name: str | None, x: Tensor, closed: Tensor | None = None) -> Sequence[Tensor]:
        """The norm of `x + closed` in the GEMMs' dtype, and that sum, whose gradient the norm's kernel then adds."""
        if name is None:
            return (x, x) if closed is None else [x + closed] * 2
        weights = Norm(*self.held[name])
        if closed is not None:
            return add_norm(x, closed, weights, self.parts[name].tp_settings(compute_dtype(x), residual=True))
        trains = torch.is_grad_enabled() and x.requires_grad
        results = norm.norm(x, weights, self.parts[name].tp_settings(compute_dtype(x), residual=trains))
        return results if trains else (results[0], x)

    def columns(self, names: Sequence[str], x: Tensor) -> list[Tensor]:
        """Each layer's shard of the features, for all the tokens."""
        shards = []
        for name, shard in zip(names, self._project([base_of(self.parts, name) for name in names], x)):
            dtype = shard.dtype
            for key in self.adapters(name):
                low = F.linear(self._for_adapter(name, key, x), *self.held[f"{name}.lora_A.{key}"])
                shard = shard + self._project([f"{name}.lora_B.{key}"], low)[0] * self.parts[name].scaling[key]
            shards.append(shard.to(dtype))
        return shards

    def row(self, name: str, shard: Tensor) -> Tensor:
        out = self._reduce(base_of(self.parts, name), shard)
        dtype = out.dtype
        for key in self.adapters(name):
            low = self._reduce(f"{name}.lora_A.{key}", self._for_adapter(name, key, shard))
            out = out + F.linear(low, *self.held[f"{name}.lora_B.{key}"]) * self.parts[name].scaling[key]
        return out.to(dtype)

    def mlp(self, names: Sequence[str], activation: str, x: Tensor) -> Tensor:
        """`names` are the activated layer's, that of the one it gates if any, and the row layer's."""
        if not any([self.adapters(name) for name in names]):
            settings = mlp.Settings(self._parallel([base_of(self.parts, names[-1])]), activation)
            return mlp.mlp(x, self._mlp(names), settings)
        shards = self.columns(names[:-1], x)
        first, *up = shards[0].chunk(2, -1) if self._packed(names[0]) else shards
        return self.row(names[-1], activate(first, activation) * up[0] if up else activate(first, activation))

    def block(
        self, linears: Sequence[str], norms: Sequence[Any], activation: str, scale: float, x: Tensor, attended: Tensor
    ) -> Tensor:
        """`linears` are `o_proj` and the MLP's. `norms` are the MLP's, and the two branches' or None."""
        o_proj, out = base_of(self.parts, linears[0]), base_of(self.parts, linears[-1])
        middle, *after = [Norm(*self.held[name]) if name else None for name in norms]
        assert middle is not None
        weights = Block(Linear(*self.held[o_proj]), middle, self._mlp(linears[1:]), *after)
        kind = self.parts[norms[0]].tp_settings(x.dtype)
        settings = block.Settings(self._parallel([o_proj, out]), activation, kind.eps, kind.centre, scale)
        return block.block(x, attended, weights, settings)

    def _mlp(self, names: Sequence[str]) -> MLP:
        *columns, out = [Linear(*self.held[base_of(self.parts, name)]) for name in names]
        first, *up = halves(columns[0]) if self._packed(names[0]) else columns
        return MLP(first, up[0] if up else None, out)

    def _packed(self, name: str) -> bool:
        return isinstance(self.parts[base_of(self.parts, name)], PackedColumn)

    def _for_adapter(self, name: str, key: str, x: Tensor) -> Tensor:
        cast = x.to(self.held[f"{name}.lora_A.{key}"][0].dtype) if self.parts[name].cast_input_dtype_enabled else x
        return self.dropout(f"{name}.lora_dropout.{key}", cast)

    def _parallel(self, names: Sequence[str]) -> Parallel:
        lead, widths = self.leader, [self.parts[name]._width() for name in names]
        return Parallel(lead.group, lead.ranks, widths, lead.chunks, self.scattered, lead.reduce_dtype, False)

    def _project(self, names: Sequence[str], x: Tensor) -> Sequence[Tensor]:
        rows = [self.parts[name]._rows_used() for name in names]
        settings = column.Settings(self._parallel(names), [start for start, _ in rows], [stop for _, stop in rows])
        return column.column(x, tuple([Linear(*self.held[name]) for name in names]), settings)

    def _reduce(self, name: str, shard: Tensor) -> Tensor:
        return row(shard, Linear(*self.held[name]), self._parallel([name]))


def _tensors(part: Any) -> Sequence[Any]:
    if isinstance(part, ShardedLayer):
        return part._tensors()  # type: ignore[operator]
    if isinstance(part, FusedNorm):
        return part.tp_tensors()
    return local(part._parameters["weight"]), local(part._parameters["bias"])
