"""The plain and the gated MLP."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from tp_triton.compute.fallback import activate
from tp_triton.nn import arguments
from tp_triton.nn.base import Device, ParallelModule, check_sizes
from tp_triton.nn.dense import check_dense, copy_options
from tp_triton.nn.fusion import Decision, Part, fuses_unless, obstacle
from tp_triton.nn.linear import ColumnParallelLinear, RowParallelLinear
from tp_triton.ops import mlp
from tp_triton.ops.checks import check_activation
from tp_triton.ops.inputs import SLICE, WHOLE, compare_gradient, compare_inputs
from tp_triton.ops.tensors import MLP


def mlp_parts(names: Sequence[str], layers: Sequence[Any], prefix: str = "") -> list[Part]:
    """The layers are the activated one, the one that it gates if any, and the row layer."""
    kinds = [*[ColumnParallelLinear] * (len(layers) - 1), RowParallelLinear]
    return [Part(prefix + name, layer, (kind,)) for name, layer, kind in zip(names, layers, kinds)]


def fused_mlp(x: Tensor, layers: Sequence[Any], activation: str) -> Tensor:
    row, (weights, settings) = layers[-1], arguments.for_mlp(layers, arguments.tensors_of(layers), activation)
    scattered = settings.parallel.scattered
    looked = compare_inputs(row, row.group, "an MLP", {"the input": x}, SLICE if scattered else WHOLE)
    y = mlp.mlp(x, weights, settings)
    return compare_gradient(row, row.group, "an MLP", y) if looked and not scattered else y


class FusedMLP(ParallelModule):
    """Column layers, an activation and a row layer, run as one op.

    If a layer has a hook, or has been wrapped or replaced, the layers are called one by one instead.
    """

    names: tuple[str, ...]  # of the layers: the activated one, the one that it gates if any, and the row layer

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        *,
        activation: str,
        bias: bool,
        device: Device,
        dtype: torch.dtype | None,
        **shared: Any,
    ) -> None:
        check_sizes(hidden_size=hidden_size, intermediate_size=intermediate_size)
        check_activation(activation)
        super().__init__(**shared)
        self.hidden_size, self.intermediate_size, self.activation = hidden_size, intermediate_size, activation
        self._fusion = Decision()
        for name in self.names[:-1]:
            self.add_module(name, ColumnParallelLinear(hidden_size, intermediate_size, bias, device, dtype, **shared))
        self.add_module(
            self.names[-1], RowParallelLinear(intermediate_size, hidden_size, bias, device, dtype, **shared)
        )

    @classmethod
    def _from_dense(cls, dense: tuple[nn.Linear, ...], mesh: DeviceMesh | None, options: dict[str, Any]) -> Self:
        for name, linear in zip(cls.names, dense):
            check_dense(name, linear, nn.Linear)
        inner, hidden = dense[0].weight.shape
        if (shapes := [tuple(d.weight.shape) for d in dense]) != [(inner, hidden)] * len(dense[1:]) + [(hidden, inner)]:
            raise ValueError(f"weights of shapes {dict(zip(cls.names, shapes))} do not make an MLP")
        copying = copy_options(options)
        module = cls(hidden, inner, device="meta", mesh=mesh, **options)
        for layer, linear in zip(module._layers(), dense):
            layer._adopt(linear, **copying)
        return module.train(dense[0].training)

    def _layers(self) -> list[Any]:
        return [self._modules[name] for name in self.names]

    def _weights(self) -> MLP:
        layers = self._layers()
        return arguments.for_mlp(layers, arguments.tensors_of(layers), self.activation)[0]

    def _obstacle(self) -> str | None:
        return obstacle(mlp_parts(self.names, self._layers()), self)

    def forward(self, x: Tensor) -> Tensor:
        layers = self._layers()
        if fuses_unless("mlp", self._fusion.about(self, FusedMLP._obstacle), self, self.group):
            return fused_mlp(x, layers, self.activation)
        check_activation(self.activation)
        first, *up, row = layers
        hidden = activate(first(x), self.activation)
        return row(hidden * up[0](x) if up else hidden)

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}, {super().extra_repr()}"


class ParallelMLP(FusedMLP):
    """`fc2(activation(fc1(x)))`, with the intermediate features split over the ranks.

    Args:
        hidden_size: The size of each input and output.
        intermediate_size: The width between the layers, over all ranks. By default it is `4 * hidden_size`.
        activation: "gelu", "gelu_tanh", "relu" or "silu".
        bias: Whether the linear layers have biases.
        mesh: The one-dimensional mesh of the ranks that share the layer, or None for one device.
        chunks: How many chunks the tokens are split into, to overlap communication. By default a cost model chooses.
        sequence_parallel: Full-width inputs and outputs hold only this rank's contiguous slice of dim -2.
        reduce_dtype: The dtype in which the ranks' partial results are summed. By default it is that of the GEMMs.
        device: As in PyTorch. With a mesh it must be of the mesh's type, or "meta".
        dtype: Of the parameters: bf16, fp16 or fp32.
    """

    names = ("fc1", "fc2")
    fc1: ColumnParallelLinear
    fc2: RowParallelLinear

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int | None = None,
        *,
        activation: str = "gelu",
        bias: bool = True,
        mesh: DeviceMesh | None = None,
        chunks: int | None = None,
        sequence_parallel: bool = False,
        reduce_dtype: torch.dtype | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        check_sizes(hidden_size=hidden_size)
        super().__init__(
            hidden_size, 4 * hidden_size if intermediate_size is None else intermediate_size,
            activation=activation, bias=bias, device=device, dtype=dtype,
            mesh=mesh, chunks=chunks, sequence_parallel=sequence_parallel, reduce_dtype=reduce_dtype,
        )  # fmt: skip

    @classmethod
    def from_dense(cls, fc1: nn.Linear, fc2: nn.Linear, mesh: DeviceMesh | None = None, **options: Any) -> Self:
        """An MLP with copies of this rank's slices of the first rank's `fc1` and `fc2`. All of `mesh` call this.

        `options` are the constructor's keywords. By default the copies have the layers' device, dtype and biases.
        """
        return cls._from_dense((fc1, fc2), mesh, options)


class ParallelGatedMLP(FusedMLP):
    """`down_proj(activation(gate_proj(x)) * up_proj(x))`: SwiGLU with "silu", and GeGLU with a GELU.

    Args:
        hidden_size: The size of each input and output.
        intermediate_size: The width between the layers, over all ranks.
        activation: "gelu", "gelu_tanh", "relu" or "silu".
        bias: Whether the linear layers have biases.
        mesh: The one-dimensional mesh of the ranks that share the layer, or None for one device.
        chunks: How many chunks the tokens are split into, to overlap communication. By default a cost model chooses.
        sequence_parallel: Full-width inputs and outputs hold only this rank's contiguous slice of dim -2.
        reduce_dtype: The dtype in which the ranks' partial results are summed. By default it is that of the GEMMs.
        device: As in PyTorch. With a mesh it must be of the mesh's type, or "meta".
        dtype: Of the parameters: bf16, fp16 or fp32.
    """

    names = ("gate_proj", "up_proj", "down_proj")
    gate_proj: ColumnParallelLinear
    up_proj: ColumnParallelLinear
    down_proj: RowParallelLinear

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        *,
        activation: str = "silu",
        bias: bool = False,
        mesh: DeviceMesh | None = None,
        chunks: int | None = None,
        sequence_parallel: bool = False,
        reduce_dtype: torch.dtype | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            hidden_size, intermediate_size, activation=activation, bias=bias, device=device, dtype=dtype,
            mesh=mesh, chunks=chunks, sequence_parallel=sequence_parallel, reduce_dtype=reduce_dtype,
        )  # fmt: skip

    @classmethod
    def from_dense(
        cls,
        gate_proj: nn.Linear,
        up_proj: nn.Linear,
        down_proj: nn.Linear,
        mesh: DeviceMesh | None = None,
        **options: Any,
    ) -> Self:
        """An MLP with copies of this rank's slices of the first rank's `gate_proj`, `up_proj` and `down_proj`.

        Every rank of `mesh` calls this. `options` are the constructor's keywords. By default the copies have
        the layers' device, dtype and biases.
        """
        return cls._from_dense((gate_proj, up_proj, down_proj), mesh, options)
