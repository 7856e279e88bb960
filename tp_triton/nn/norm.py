"""Norms whose parameters are replicated, and that can work on a slice of the sequence."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from tp_triton.nn.base import Device, ShardedLayer, check_sizes
from tp_triton.nn.dense import check_dense
from tp_triton.ops import norm, tensors
from tp_triton.ops.checks import check_tensor
from tp_triton.ops.inputs import SLICE, compare_inputs
from tp_triton.sharding import Split


class _Norm(ShardedLayer):
    dense_class: type[nn.Module]
    centre: bool  # as LayerNorm does, and RMSNorm does not
    eps: Any
    elementwise_affine = True

    def _create_norm(self, size: int, eps: float | None, bias: bool, device: Device, dtype: torch.dtype | None) -> None:
        check_sizes(hidden_size=size)
        if eps is not None and not (isinstance(eps, int | float) and eps >= 0):
            raise ValueError(f"eps must be a number that is not negative, or None, not {eps!r}")
        self.normalized_shape: Any = (int(size),)
        self.eps, self.biased = eps, bias
        self._create(dict.fromkeys(("weight", "bias"), Split(self.normalized_shape)), device, dtype)

    def _dense(self, device: Device, dtype: torch.dtype | None) -> nn.Module:
        return nn.LayerNorm(self.normalized_shape, bias=self.biased, device=device, dtype=dtype)

    @classmethod
    def from_dense(cls, dense: Any, mesh: DeviceMesh | None = None, **options: Any) -> Self:
        """A copy of the first rank's `dense`, which is PyTorch's norm of the same name, over one dimension.

        Every rank of `mesh` calls this. `options` are the constructor's keywords. By default the copy has the dense
        norm's device and dtype.
        """
        check_dense("the dense norm", dense, cls.dense_class)
        if dense.weight is None or dense.weight.dim() != 1:
            raise ValueError(f"the dense norm must have a weight over one dimension, but is {dense}")
        device, dtype = options.pop("device", None), options.pop("dtype", None)
        biased = {"bias": dense.bias is not None} if cls.centre else {}
        build: Any = cls
        layer = build(len(dense.weight), mesh=mesh, device="meta", **{"eps": dense.eps} | biased | options)
        layer._adopt(dense, device, dtype, layer.biased)
        return layer.train(dense.training)

    def _tensors(self) -> tensors.Norm:
        return tensors.Norm(self._local("weight"), self._local("bias"))

    def _eps(self, x: Tensor) -> float:
        return torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps if self.eps is None else self.eps

    def _run(self, x: Tensor, residual: bool) -> Sequence[Tensor]:
        check_tensor("the input", x)
        scattered = self.sequence_parallel and self.ranks > 1
        if scattered:  # a replicated input is compared by the layer that comes next
            compare_inputs(self, self.group, "a norm", {"the input": x}, SLICE)
        settings = norm.Settings(self.group, scattered, self._eps(x), self.centre, residual)
        return norm.norm(x, self._tensors(), settings)

    def forward(self, x: Tensor) -> Tensor:
        return self._run(x, False)[0]

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, eps={self.eps}, {super().extra_repr()}"


class LayerNorm(_Norm, nn.LayerNorm):
    """`nn.LayerNorm` over the last dimension. Its parameters are on the mesh, and get the gradient of all the tokens.

    Args:
        hidden_size: The size of each input and output.
        eps: What is added to the variance. By default it is 1e-5.
        bias: Whether there is one.
        mesh: The one-dimensional mesh of the ranks that share the layer, or None for one device.
        sequence_parallel: The input and the output hold only this rank's contiguous slice of dim -2.
        device: As in PyTorch. With a mesh it must be of the mesh's type, or "meta".
        dtype: Of the parameters: bf16, fp16 or fp32.
    """

    dense_class, centre = nn.LayerNorm, True

    def __init__(
        self,
        hidden_size: int,
        eps: float | None = None,
        *,
        bias: bool = True,
        mesh: DeviceMesh | None = None,
        sequence_parallel: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(mesh, sequence_parallel=sequence_parallel)
        self._create_norm(hidden_size, 1e-5 if eps is None else eps, bias, device, dtype)


class RMSNorm(_Norm, nn.RMSNorm):
    """`nn.RMSNorm` over the last dimension. Its weight is on the mesh, and gets the gradient of all the tokens.

    Args:
        hidden_size: The size of each input and output.
        eps: What is added to the mean square. By default it is the machine epsilon of fp32, or of float64 for such an
            input, as in PyTorch.
        mesh: The one-dimensional mesh of the ranks that share the layer, or None for one device.
        sequence_parallel: The input and the output hold only this rank's contiguous slice of dim -2.
        device: As in PyTorch. With a mesh it must be of the mesh's type, or "meta".
        dtype: Of the weight: bf16, fp16 or fp32.
    """

    dense_class, centre = nn.RMSNorm, False

    def __init__(
        self,
        hidden_size: int,
        eps: float | None = None,
        *,
        mesh: DeviceMesh | None = None,
        sequence_parallel: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(mesh, sequence_parallel=sequence_parallel)
        self._create_norm(hidden_size, eps, False, device, dtype)
