"""A model's own MLP as one op."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from tp_triton.models.plan import MLP
from tp_triton.models.runtime.layers import PackedColumn, halves
from tp_triton.models.runtime.mixins import find
from tp_triton.models.runtime.norms import add_and_normalise
from tp_triton.models.runtime.seeds import drops
from tp_triton.nn.fusion import Part, fuses_unless, obstacle
from tp_triton.nn.mlp import mlp_parts, mlp_tensors
from tp_triton.ops import mlp, tensors
from tp_triton.ops.parallel import Parallel


class FusedForward(nn.Module):
    """Runs the module's MLP as one op. If a part has been hooked, wrapped or replaced, its own forward runs."""

    tp_mlp: MLP | None = None  # a slice of a Sequential is a new one, which has none
    tp_activation: tuple[Any, str]  # the module or function, if the plan named an attribute, and our name for it

    def tp_layers(self, *around: str) -> list[Any]:
        """Its linear layers, or none if they cannot be one op. `around` names modules that the op also stands for."""
        if (style := self.tp_mlp) is None:
            return []
        names = [name for name in (style.first, style.up, style.out) if name]
        layers, function = [find(self, name) for name in names], self.tp_activation[0]
        parts = mlp_parts(names, layers) + [Part(name, find(self, name)) for name in (*around, *style.dropout)]
        if style.packed:
            parts[0] = parts[0]._replace(kinds=(PackedColumn,))
        if function is not None and style.activation:
            parts.append(Part(style.activation, find(self, style.activation), original=function))
        reason = obstacle(parts, layers[-1])
        for name in style.dropout:
            reason = reason or (f"{name} is on" if drops(self, name) else None)
        if reason is None and layers[0].weight.dtype != layers[-1].weight.dtype:
            reason = f"{names[0]} and {names[-1]} differ in dtype"
        return layers if fuses_unless("mlp", reason) else []

    def tp_compute(self, x: Tensor, layers: list[Any], summed: bool = True) -> Tensor:
        """Unless `summed`, the result is this rank's term of the sum, and so is the gradient that it gives `x`."""
        row, weights = layers[-1], mlp_tensors(layers)
        if isinstance(layers[0], PackedColumn):
            weights = tensors.MLP(*halves(weights[0]), weights[2])  # type: ignore[call-arg]
        parallel = row._parallel(row._width()) if summed else Parallel("", 1, [row._width()])
        return mlp.mlp(x, weights, mlp.Settings(parallel, self.tp_activation[1]))


class FusedModule(FusedForward):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        layers = self.tp_layers() if len(args) == 1 and not kwargs else []
        if not layers or self.tp_mlp is None:
            return super().forward(*args, **kwargs)
        y = self.tp_compute(args[0], layers)
        rest = list(self)[3:] if isinstance(self, nn.Sequential) else [find(self, name) for name in self.tp_mlp.then]
        for step in rest:
            y = F.dropout(y, step, self.training) if isinstance(step, int | float) else step(y)
        return y


class FusedBertLayer(FusedForward):
    output: Any

    def feed_forward_chunk(self, attention_output: Tensor) -> Tensor:
        if not (layers := self.tp_layers("intermediate", "output")):
            return super().feed_forward_chunk(attention_output)  # type: ignore[misc]
        y = self.output.dropout(self.tp_compute(attention_output, layers))
        return add_and_normalise(self.output.LayerNorm, attention_output, y)


class FusedStockLayer(FusedForward):
    """PyTorch's own `TransformerEncoderLayer` or `TransformerDecoderLayer`."""

    tp_mlp: MLP

    def _ff_block(self, x: Tensor) -> Tensor:
        if not (layers := self.tp_layers()):
            return super()._ff_block(x)  # type: ignore[misc]
        return find(self, self.tp_mlp.then[0])(self.tp_compute(x, layers))
