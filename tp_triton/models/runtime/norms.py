"""A model's own norms, computed by our kernel."""

from typing import Any

import torch
from torch import Tensor, nn

from tp_triton.models.runtime.replicated import ReplicatedLeaf
from tp_triton.nn.fusion import Part, may_fuse, unless
from tp_triton.ops import norm
from tp_triton.ops.add_norm import add_norm
from tp_triton.ops.tensors import Norm
from tp_triton.sharding import local


class FusedNorm(ReplicatedLeaf):
    tp_norm: str  # as `Family.norm`
    tp_eps: str  # the attribute that holds it
    tp_group: str

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 1 or not unless("norm", self.tp_obstacle()):
            return super().forward(*args, **kwargs)
        weight, bias = self.tp_tensors()
        weights = Norm(self.tp_local(weight), None if bias is None else self.tp_local(bias))
        return norm.norm(args[0], weights, self.tp_settings(self.tp_dtype(args[0].dtype, args[0].device)))[0]

    def tp_obstacle(self) -> str | None:
        own = self._parameters
        plain = own.get("weight") is not None and ("bias" in own or self.tp_norm != "layer")
        return None if plain else "its weight or its bias is not a plain parameter"

    def tp_tensors(self) -> Norm:
        """As the kernel takes them. Nothing here sums their gradients."""
        weight, bias = local(self._parameters["weight"]), local(self._parameters.get("bias"))
        return Norm(1 + weight.float() if self.tp_norm == "gemma" else weight, bias)

    def tp_settings(self, dtype: torch.dtype, residual: bool = False) -> norm.Settings:
        return norm.Settings(self.tp_group, False, getattr(self, self.tp_eps), self.tp_norm == "layer", residual, dtype)

    def tp_dtype(self, given: torch.dtype, device: torch.device) -> torch.dtype:
        """That of the dense module's result."""
        weight: Any = self._parameters["weight"]
        if self.tp_norm == "rms":
            return torch.promote_types(given, weight.dtype)
        widened = self.tp_norm == "layer" and device.type == "cuda" and torch.is_autocast_enabled("cuda")
        return torch.promote_types(given, torch.float32) if widened else given


def add_and_normalise(module: Any, x: Tensor, branch: Tensor) -> Tensor:
    """`module(x + branch)`."""
    reason = module.tp_obstacle() if isinstance(module, FusedNorm) else f"the norm is a {type(module).__name__}"
    if not (unless("add and norm", reason) and may_fuse("add and norm", [Part("the norm", module)], None)):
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
