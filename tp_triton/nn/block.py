"""The pre-norm transformer block."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from tp_triton.nn import arguments
from tp_triton.nn.attention import ParallelAttention
from tp_triton.nn.base import SETTINGS, Device, ParallelModule, check_sizes
from tp_triton.nn.fusion import Decision, Part, fuses_unless, obstacle
from tp_triton.nn.heads import HeadsOut
from tp_triton.nn.mlp import FusedMLP, ParallelGatedMLP, ParallelMLP, mlp_parts
from tp_triton.nn.norm import LayerNorm, RMSNorm
from tp_triton.ops import block
from tp_triton.ops.checks import check_activation, check_tensor
from tp_triton.ops.inputs import compare_gradient, compare_inputs

_NORMS = (LayerNorm, RMSNorm)


class ParallelBlock(ParallelModule):
    """`h = x + attn(norm1(x))`, then `h + mlp(norm2(h))`. All that follows the attention core is one pipeline.

    If a part has a hook, or has been wrapped or replaced, the parts are called one by one instead.

    Args:
        hidden_size: The size of each input and output.
        num_heads: Of the queries, over all ranks. It need not divide by their number.
        intermediate_size: The MLP's width, over all ranks. By default it is `4 * hidden_size`.
        norm: "layer" for LayerNorm, or "rms" for RMSNorm.
        gated: The MLP is a `ParallelGatedMLP`, and not a `ParallelMLP`.
        norm_eps: What the norms add to the variance.
        activation: "gelu", "gelu_tanh", "relu" or "silu". By default it is "gelu", or "silu" if gated.
        bias: Whether the parts have biases. By default all have, except a gated MLP and RMSNorm.
        num_kv_heads: Of the keys and values, which must divide `num_heads`. By default it is `num_heads`.
        head_dim: The size of a head. By default it is `hidden_size // num_heads`.
        causal: A token attends only to itself and to earlier ones.
        dropout: The probability of dropping an attention weight, in training.
        rope_theta: The base of rotary positions, which are paired as in Llama; or None for no positions.
        mesh: The one-dimensional mesh of the ranks that share the layer, or None for one device.
        chunks: How many chunks the tokens are split into, to overlap communication. By default a cost model chooses.
        sequence_parallel: Full-width inputs and outputs hold only this rank's contiguous slice of dim -2.
        reduce_dtype: The dtype in which the ranks' partial results are summed. By default it is that of the GEMMs.
        dense_shapes: By default the parameters have the dense layer's shapes, except that the weights keep an axis for
            the heads if those do not split evenly over the ranks. True refuses that, and False always keeps the axis.
        device: As in PyTorch. With a mesh it must be of the mesh's type, or "meta".
        dtype: Of the parameters: bf16, fp16 or fp32.
    """

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        intermediate_size: int | None = None,
        *,
        norm: str = "layer",
        gated: bool = False,
        norm_eps: float = 1e-5,
        activation: str | None = None,
        bias: bool | None = None,
        num_kv_heads: int | None = None,
        head_dim: int | None = None,
        causal: bool = True,
        dropout: float = 0.0,
        rope_theta: float | None = None,
        mesh: DeviceMesh | None = None,
        chunks: int | None = None,
        sequence_parallel: bool = False,
        reduce_dtype: torch.dtype | None = None,
        dense_shapes: bool | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        check_sizes(hidden_size=hidden_size)
        intermediate_size = 4 * hidden_size if intermediate_size is None else intermediate_size
        check_sizes(intermediate_size=intermediate_size)
        check_activation(activation, optional=True)
        if norm not in ("layer", "rms"):
            raise ValueError(f"norm must be 'layer' or 'rms', not {norm!r}")
        if not norm_eps >= 0:
            raise ValueError(f"norm_eps must not be negative, as {norm_eps!r} is")
        super().__init__(mesh, chunks, sequence_parallel, reduce_dtype)
        self._fusion = Decision()
        shared: dict[str, Any] = dict(device=device, dtype=dtype, **self._settings())
        biases: dict[str, Any] = {} if bias is None else {"bias": bias}
        attn = ParallelAttention(
            hidden_size, num_heads, num_kv_heads=num_kv_heads, head_dim=head_dim,
            causal=causal, dropout=dropout, rope_theta=rope_theta, dense_shapes=dense_shapes, **biases, **shared,
        )  # fmt: skip
        kind: Any = partial(LayerNorm, bias=bias is not False) if norm == "layer" else RMSNorm
        norm1, norm2 = (kind(hidden_size, norm_eps, mesh=mesh, device=device, dtype=dtype) for _ in range(2))
        self.norm1, self.attn, self.norm2 = norm1, attn, norm2
        for name in SETTINGS:  # so that the norms have them too
            setattr(self, name, getattr(self, name))
        mlp, default = (ParallelGatedMLP, "silu") if gated else (ParallelMLP, "gelu")
        self.mlp = mlp(hidden_size, intermediate_size, activation=activation or default, **biases, **shared)

    def _later_parts(self) -> Any:
        parts = self._modules  # a module's own getattr takes ten times as long
        return parts["attn"], parts["norm2"], parts["mlp"]

    def _obstacles(self) -> tuple[str | None, str | None]:
        """To the block's op, and to fusing the first norm with the residual. A replaced part has no parts of ours."""
        attn, norm2, mlp = self._later_parts()
        parts = [
            Part("attn", attn, (ParallelAttention,)),
            Part("attn.o_proj", getattr(attn, "o_proj", None), (HeadsOut,)),
            Part("norm2", norm2, _NORMS),
            Part("mlp", mlp, (ParallelMLP, ParallelGatedMLP)),
            *(mlp_parts(mlp.names, mlp._layers(), "mlp.") if isinstance(mlp, FusedMLP) else ()),
        ]
        return obstacle(parts, self), obstacle([Part("norm1", self.norm1, _NORMS)], self)

    def forward(self, x: Tensor, attention_mask: Tensor | None = None, *, position_ids: Tensor | None = None) -> Tensor:
        """The arguments are those of `ParallelAttention.forward`."""
        reason, norm1_reason = self._fusion.about(self, ParallelBlock._obstacles)
        if not fuses_unless("block", reason, self, self.group):
            positions = {} if position_ids is None else {"position_ids": position_ids}  # a wrapper may not take them
            x = x + self.attn(self.norm1(x), attention_mask, **positions)
            return x + self.mlp(self.norm2(x))
        check_tensor("the input", x)
        attn, norm2, mlp = self._later_parts()
        layers = [attn.o_proj, *mlp._layers()]
        weights, settings = arguments.for_block(
            layers, arguments.tensors_of(layers), [norm2._tensors()], mlp.activation, norm2._eps(x), norm2.centre
        )
        trains = torch.is_grad_enabled() and x.requires_grad
        if trains and fuses_unless("norm1 and the residual", norm1_reason):
            normed, x = self.norm1._run(x, residual=True)
        else:
            normed = self.norm1(x)
        looked = compare_inputs(self, self.group, "a block", {})  # its parts compare the inputs
        y = block.block(x, attn._attend(normed, attention_mask, position_ids), weights, settings)
        return compare_gradient(self, self.group, "a block", y) if looked and not settings.parallel.scattered else y
