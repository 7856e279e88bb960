"""Self-attention, split by whole heads."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from tp_triton.nn.base import Device, ParallelModule, check_probability, check_sizes
from tp_triton.nn.fusion import Decision, Part, fuses_unless, obstacle
from tp_triton.nn.heads import Heads, HeadsIn, HeadsOut
from tp_triton.nn.linear import project
from tp_triton.ops import pairs
from tp_triton.ops.attention import attend
from tp_triton.ops.checks import check_device, check_integers, check_tensor, compute_dtype
from tp_triton.ops.inputs import compare_inputs
from tp_triton.ops.rotary import rotate
from tp_triton.sharding import check_dense_shapes


class ParallelAttention(ParallelModule):
    """`o_proj(attention(q_proj(x), k_proj(x), v_proj(x)))`, for any head count on any rank count.

    Args:
        hidden_size: The size of each input and output.
        num_heads: Of the queries, over all ranks. It need not divide by their number.
        num_kv_heads: Of the keys and values, which must divide `num_heads`. By default it is `num_heads`.
        head_dim: The size of a head. By default it is `hidden_size // num_heads`.
        causal: A token attends only to itself and to earlier ones.
        dropout: The probability of dropping an attention weight, in training.
        rope_theta: The base of rotary positions, which are paired as in Llama; or None for no positions.
        bias: Whether the four projections have biases.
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
        *,
        num_kv_heads: int | None = None,
        head_dim: int | None = None,
        causal: bool = True,
        bias: bool = True,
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
        num_kv_heads = num_heads if num_kv_heads is None else num_kv_heads
        check_sizes(hidden_size=hidden_size, num_heads=num_heads, num_kv_heads=num_kv_heads)
        if num_heads % num_kv_heads:
            raise ValueError(f"num_heads={num_heads} must be a multiple of num_kv_heads={num_kv_heads}")
        if head_dim is None and hidden_size % num_heads:
            raise ValueError(f"hidden_size={hidden_size} does not divide into num_heads={num_heads}: pass head_dim")
        head_dim = hidden_size // num_heads if head_dim is None else head_dim
        check_sizes(head_dim=head_dim)
        check_probability(dropout)
        check_dense_shapes(dense_shapes)
        if rope_theta is not None and (head_dim % 2 or not rope_theta > 0):
            raise ValueError(
                f"rotary positions need an even head_dim and rope_theta > 0, not {head_dim} and {rope_theta}"
            )
        super().__init__(mesh, chunks, sequence_parallel, reduce_dtype)
        self.hidden_size, self.num_heads, self.num_kv_heads, self.head_dim = (
            hidden_size,
            num_heads,
            num_kv_heads,
            head_dim,
        )
        self.causal, self.dropout, self.rope_theta = causal, dropout, rope_theta
        self.heads = heads = Heads.of(num_heads, num_kv_heads, self.ranks, self.rank)
        self._fusion = Decision()

        shared: dict[str, Any] = dict(bias=bias, dense_shapes=dense_shapes, device=device, dtype=dtype)
        shared |= self._settings()
        used = None if heads.kv_sharded else (heads.kv_start, heads.kv_stop)
        self.q_proj = HeadsIn(hidden_size, num_heads, head_dim, **shared)
        self.k_proj = HeadsIn(hidden_size, num_kv_heads, head_dim, used, **shared)
        self.v_proj = HeadsIn(hidden_size, num_kv_heads, head_dim, used, **shared)
        self.o_proj = HeadsOut(num_heads, head_dim, hidden_size, **shared)

    def forward(self, x: Tensor, attention_mask: Tensor | None = None, *, position_ids: Tensor | None = None) -> Tensor:
        """`x` is `[batch, sequence, hidden]`. The mask covers the whole sequence, and applies on top of `causal`.

        It is `[batch, keys]`, `[queries, keys]`, or 4-D and broadcastable to `[batch, heads, queries, keys]`.
        True or 1 means attend; a floating-point mask is added to the scores. A 2-D mask that could be read both ways is
        refused. A query that may attend to no key, as in left padding, gives zeros before `o_proj`.

        `position_ids` are the rotary positions of the whole sequence, `[batch, sequence]` or `[sequence]`. They mask
        nothing: sequences that are packed into one row also need a mask that keeps them apart, such as
        `(ids[:, :, None] == ids[:, None, :])[:, None]` for `ids = (position_ids == 0).cumsum(1)`.
        """
        return self.o_proj(self._attend(x, attention_mask, position_ids))

    def _attend(self, x: Tensor, mask: Tensor | None, positions: Tensor | None) -> Tensor:
        """This rank's heads, `[batch, whole sequence, heads * head_dim]`."""
        check_tensor("the input", x)
        if x.dim() != 3:
            raise ValueError(f"attention takes [batch, sequence, hidden], not shape {list(x.shape)}")
        if mask is not None or positions is not None:
            compare_inputs(self, self.group, "attention", {"attention_mask": mask, "position_ids": positions})
        if mask is not None:
            mask = self._local_mask(x, mask)
        if positions is not None:
            self._check_positions(x, positions)
        layers = [self.q_proj, self.k_proj, self.v_proj]
        fused = fuses_unless("Q, K and V", self._fusion.about(self, ParallelAttention._obstacle), self, self.group)
        q, k, v = project(x, layers) if fused else [layer(x) for layer in layers]
        if self.rope_theta is not None:
            q, k = rotate(q, k, positions, self.head_dim, self.rope_theta)
        q, k, v = [
            torch.unflatten(s, 2, (s.shape[2] // self.head_dim, self.head_dim)).transpose(1, 2) for s in (q, k, v)
        ]
        k, v = self.heads.match(k, 1), self.heads.match(v, 1)
        p = self.dropout if self.training else 0.0
        return attend(q, k, v, mask, p, self.causal, self.rank if self.group else None).transpose(1, 2).flatten(2)

    def _obstacle(self) -> str | None:
        return obstacle([Part(name, getattr(self, name), (HeadsIn,)) for name in ("q_proj", "k_proj", "v_proj")], self)

    def _check_positions(self, x: Tensor, positions: Tensor) -> None:
        if self.rope_theta is None:
            raise ValueError("position_ids would have no effect, since the layer was built without rope_theta")
        check_integers("position_ids", positions)
        check_device(x, positions, "position_ids")
        batch, length = x.shape[0], x.shape[1] * (self.ranks if self.sequence_parallel else 1)
        if list(positions.shape) not in ([batch, length], [1, length], [length]):
            raise ValueError(
                f"position_ids {list(positions.shape)} must be [batch, whole sequence] = {[batch, length]}, or one row"
            )

    def _local_mask(self, x: Tensor, mask: Tensor) -> Tensor:
        check_tensor("attention_mask", mask)
        check_device(x, mask, "attention_mask")
        batch, length = x.shape[0], x.shape[1] * (self.ranks if self.sequence_parallel else 1)
        whole, given = (batch, self.num_heads, length, length), list(mask.shape)
        if mask.dim() == 2:
            if batch == length == mask.shape[0] > 1:
                raise ValueError(
                    f"attention_mask {given} could be [batch, keys] or [queries, keys]: "
                    "pass mask[:, None, None] for the first, or mask[None, None] for the second"
                )
            mask = mask[:, None, None] if mask.shape[0] == batch else mask[None, None]
        if mask.dim() != 4 or any(size != 1 and size != full for size, full in zip(mask.shape, whole)):
            raise ValueError(f"attention_mask {given} does not fit [batch, heads, queries, keys] = {list(whole)}")
        mask = pairs.sum_gradient(mask, self.group)
        mask = mask.to(compute_dtype(x)) if mask.is_floating_point() else mask.bool()
        return mask if mask.shape[1] == 1 else mask[:, self.heads.q_start : self.heads.q_stop]

    def extra_repr(self) -> str:
        heads = f"num_heads={self.num_heads}, num_kv_heads={self.num_kv_heads}, head_dim={self.head_dim}"
        return f"{heads}, causal={self.causal}, {super().extra_repr()}"
