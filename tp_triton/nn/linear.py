"""The two halves of a tensor-parallel pair of linear layers."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from tp_triton.kernels.config import cdiv
from tp_triton.nn import arguments
from tp_triton.nn.base import Device, ShardedLayer, check_sizes
from tp_triton.nn.dense import check_dense, copy_options
from tp_triton.ops import column, pairs
from tp_triton.ops.checks import check_activation
from tp_triton.ops.inputs import OWN, SLICE, WHOLE, compare_gradient, compare_inputs
from tp_triton.ops.row import row
from tp_triton.ops.tensors import Linear
from tp_triton.sharding import Split


class _ParallelLinear(ShardedLayer, nn.Linear):
    """`in_features` and `out_features` are the dense layer's."""

    transposed = False  # the weight is `[in, out]`, as GPT-2's is

    def _create_linear(self, features: tuple[int, int], bias: bool, device: Device, dtype: torch.dtype | None) -> None:
        self.in_features, self.out_features = map(int, features)
        self.register_parameter("weight", None)
        self.register_parameter("bias", nn.Parameter() if bias else None)  # for now, only to say whether there is one
        self._create(self._splits(), device, dtype)

    def _dense(self, device: Device, dtype: torch.dtype | None) -> nn.Module:
        return nn.Linear(self.in_features, self.out_features, self.bias is not None, device, dtype)

    def _splits(self) -> dict[str, Split]:
        raise NotImplementedError

    def _tensors(self) -> Linear:
        """This rank's weight and bias, as the ops take them."""
        weight = self._local("weight")
        return Linear(weight.t() if self.transposed else weight, self._local("bias"))

    @classmethod
    def from_dense(cls, linear: nn.Linear, mesh: DeviceMesh | None = None, **options: Any) -> Self:
        """A layer with a copy of this rank's slice of the first rank's `linear`. Every rank of `mesh` calls this.

        `options` are the constructor's keywords. By default the copy has `linear`'s device, dtype and bias, and a
        bias that `bias=True` adds is zero. A layer with a hook, a parametrization or a patched forward is refused.
        """
        check_dense("the dense layer", linear, nn.Linear)
        build: Any = cls
        copying = copy_options(options)
        layer = build(linear.in_features, linear.out_features, device="meta", mesh=mesh, **options)
        layer._adopt(linear, **copying)
        return layer.train(linear.training)

    def extra_repr(self) -> str:
        return f"{nn.Linear.extra_repr(self)}, {super().extra_repr()}"


class ColumnParallelLinear(_ParallelLinear):
    """`activation(x Wᵀ + b)`, with the outputs split over the ranks. Returns this rank's, unless `gather_output`.

    Args:
        in_features: The size of each input.
        out_features: The size of each output, over all ranks. It is split as `torch.chunk` would split it.
        bias: Whether there is one. It is split like the outputs.
        activation: "gelu", "gelu_tanh", "relu" or "silu", computed in the GEMM's kernel; or None.
        gather_output: Return every rank's features, and not only this rank's shard.
        mesh: The one-dimensional mesh of the ranks that share the layer, or None for one device.
        chunks: How many chunks the tokens are split into, to overlap communication. By default a cost model chooses.
        sequence_parallel: Full-width inputs and outputs hold only this rank's contiguous slice of dim -2.
        reduce_dtype: The dtype in which the ranks' partial results are summed. By default it is that of the GEMMs.
        device: As in PyTorch. With a mesh it must be of the mesh's type, or "meta".
        dtype: Of the parameters: bf16, fp16 or fp32.
    """

    unfusable_options = ("activation", "gather_output")
    packed = False  # it computes the features to activate, and then as many for them to gate

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        mesh: DeviceMesh | None = None,
        activation: str | None = None,
        gather_output: bool = False,
        sequence_parallel: bool = False,
        chunks: int | None = None,
        reduce_dtype: torch.dtype | None = None,
    ) -> None:
        check_sizes(in_features=in_features, out_features=out_features)
        check_activation(activation, optional=True)
        super().__init__(mesh, chunks, sequence_parallel, reduce_dtype)
        self.activation, self.gather_output = activation, gather_output
        self._create_linear((in_features, out_features), bias, device, dtype)

    def _splits(self) -> dict[str, Split]:
        return {"weight": Split((self.out_features, self.in_features), 0), "bias": Split((self.out_features,), 0)}

    def _width(self) -> int:
        """Of the widest rank's shard."""
        return cdiv(self.out_features, self.ranks)

    def _rows_used(self) -> tuple[int, int]:
        """As `column.Settings` has them."""
        return column.SHARDED, column.SHARDED

    def forward(self, input: Tensor) -> Tensor:
        (shard,) = project(input, [self])
        return pairs.gather(shard, self.group, -1, self.out_features) if self.gather_output else shard


def project(x: Tensor, layers: Sequence[ColumnParallelLinear]) -> Sequence[Tensor]:
    """Each layer's shard of `x`, with one collective between them all. The first layer's settings count."""
    tensors, settings = arguments.for_columns(layers, arguments.tensors_of(layers))
    given = SLICE if settings.parallel.scattered else WHOLE
    compare_inputs(layers[0], layers[0].group, "a column layer", {"the input": x}, given)
    return column.column(x, tensors, settings)


class RowParallelLinear(_ParallelLinear):
    """`x Wᵀ + b`, with the inputs split over the ranks. Takes this rank's shard of `x`, and returns the full sum.

    Args:
        in_features: The size of each input, over all ranks. It is split as `torch.chunk` would split it.
        out_features: The size of each output.
        bias: Whether there is one. It is replicated, and added once.
        mesh: The one-dimensional mesh of the ranks that share the layer, or None for one device.
        chunks: How many chunks the tokens are split into, to overlap communication. By default a cost model chooses.
        sequence_parallel: Full-width inputs and outputs hold only this rank's contiguous slice of dim -2.
        reduce_dtype: The dtype in which the ranks' partial results are summed. By default it is that of the GEMMs.
        device: As in PyTorch. With a mesh it must be of the mesh's type, or "meta".
        dtype: Of the parameters: bf16, fp16 or fp32.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        mesh: DeviceMesh | None = None,
        chunks: int | None = None,
        sequence_parallel: bool = False,
        reduce_dtype: torch.dtype | None = None,
    ) -> None:
        check_sizes(in_features=in_features, out_features=out_features)
        super().__init__(mesh, chunks, sequence_parallel, reduce_dtype)
        self._create_linear((in_features, out_features), bias, device, dtype)

    def _splits(self) -> dict[str, Split]:
        return {"weight": Split((self.out_features, self.in_features), 1), "bias": Split((self.out_features,))}

    def _width(self) -> int:
        return cdiv(self.in_features, self.ranks)

    def forward(self, input: Tensor) -> Tensor:
        tensors = self._tensors()
        parallel = arguments.parallel_of([self], tensors=[tensors])
        looked = compare_inputs(self, self.group, "a row layer", {"the input": input}, OWN)
        y = row(input, tensors, parallel)
        return compare_gradient(self, self.group, "a row layer", y) if looked and not parallel.scattered else y
