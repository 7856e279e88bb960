"""A model's own norms, computed by our kernel."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tp_triton.models.runtime.replicated import HeadSlice, ReplicatedLeaf
from tp_triton.nn.fusion import Part, fuses_unless, may_fuse
from tp_triton.ops import norm, pairs
from tp_triton.ops.add_norm import add_norm
from tp_triton.ops.tensors import Norm
from tp_triton.sharding import local


class NormKind(NamedTuple):
    eps: str  # the attribute that holds it
    centres: bool  # as LayerNorm does, and RMSNorm does not
    offset: bool  # the weight is stored less one
    biased: bool
    promotes: bool  # the result has the weight's dtype where that is wider than the input's
    narrows: bool  # and where that is narrower, as T5's has
    stock: bool  # it calls PyTorch's own op, which autocast on CUDA runs in fp32

    def compute(self, x: Tensor, mean: Any, variance: Tensor, eps: float, weight: Tensor, bias: Any) -> Tensor:
        """In plain PyTorch. Without `centres`, `variance` is the mean square."""
        y = (x - mean if self.centres else x) * torch.rsqrt(variance + eps) * (1 + weight if self.offset else weight)
        return y + bias if self.biased else y

    def result_dtype(self, given: torch.dtype, weight: torch.dtype, device: torch.device) -> torch.dtype:
        if self.narrows and weight.itemsize == 2:
            return weight
        if self.promotes:
            return torch.promote_types(given, weight)
        widened = self.stock and device.type == "cuda" and torch.is_autocast_enabled("cuda")
        return torch.promote_types(given, torch.float32) if widened else given


class FusedNorm(ReplicatedLeaf):
    tp_norm: NormKind
    tp_group: str

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 1 or not fuses_unless("norm", self.tp_obstacle()):
            return super().forward(*args, **kwargs)
        weight, bias = self.tp_tensors()
        weights = Norm(self.tp_local(weight), None if bias is None else self.tp_local(bias))
        return norm.norm(args[0], weights, self.tp_settings(self.tp_dtype(args[0].dtype, args[0].device)))[0]

    def tp_obstacle(self) -> str | None:
        own = self._parameters
        plain = own.get("weight") is not None and (own.get("bias") is not None) == self.tp_norm.biased
        return None if plain else "its weight or its bias is not a plain parameter"

    def tp_tensors(self) -> Norm:
        """As the kernel takes them. Nothing here sums their gradients."""
        weight, bias = local(self._parameters["weight"]), local(self._parameters.get("bias"))
        return Norm(1 + weight.float() if self.tp_norm.offset else weight, bias)

    def tp_settings(self, dtype: torch.dtype, residual: bool = False) -> norm.Settings:
        kind = self.tp_norm
        return norm.Settings(self.tp_group, False, getattr(self, kind.eps), kind.centres, residual, dtype)

    def tp_dtype(self, given: torch.dtype, device: torch.device) -> torch.dtype:
        """That of the dense module's result."""
        weight: Any = self._parameters["weight"]
        return self.tp_norm.result_dtype(given, weight.dtype, device)


class WideNorm(ReplicatedLeaf):
    """A norm over the features of all heads, given this rank's. The ranks exchange two sums for each token."""

    tp_norm: NormKind
    tp_counted: HeadSlice  # of its input's heads: a KV head that several ranks compute counts on one of them

    def forward(self, x: Tensor) -> Tensor:
        own: Any = self._parameters
        kind, group, whole = self.tp_norm, self.tp_summed_over, own["weight"]
        weight = self.tp_local(whole, "weight").float()
        bias = self.tp_local(own["bias"], "bias").float() if kind.biased else None
        counted = self.tp_counted.of(wide := x.float())
        sums = torch.stack([counted.sum(-1), counted.square().sum(-1)], -1)
        mean, square = (pairs.sum_gradient(pairs.sum_partials(sums, group), group) / len(whole)).split(1, -1)
        variance = (square - mean.square()).clamp(min=0) if kind.centres else square
        y = kind.compute(wide, mean, variance, getattr(self, kind.eps), weight, bias)
        return y.to(kind.result_dtype(x.dtype, whole.dtype, x.device))


def add_and_normalise(module: Any, x: Tensor, branch: Tensor) -> Tensor:
    """`module(x + branch)`."""
    reason = module.tp_obstacle() if isinstance(module, FusedNorm) else f"the norm is a {type(module).__name__}"
    if not (fuses_unless("add and norm", reason) and may_fuse("add and norm", [Part("the norm", module)], None)):
        return module(x + branch)
    dtype = module.tp_dtype(torch.promote_types(x.dtype, branch.dtype), x.device)
    return add_norm(x, branch, module.tp_tensors(), module.tp_settings(dtype))[0]


class PostNorm(nn.Module):
    """BERT's module for the end of a branch."""

    dense: Any
    dropout: Any
    LayerNorm: Any

    def forward(self, hidden_states: Tensor, input_tensor: Tensor) -> Tensor:
        return add_and_normalise(self.LayerNorm, input_tensor, self.dropout(self.dense(hidden_states)))
