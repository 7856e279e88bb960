"""Which attention heads a rank computes, and the projections into and out of them."""

from typing import Any, NamedTuple

from torch import Tensor

from tp_triton.kernels.config import cdiv
from tp_triton.nn.linear import ColumnParallelLinear, RowParallelLinear
from tp_triton.nn.state import bias_in_use
from tp_triton.ops.tensors import Linear
from tp_triton.sharding import Split, span


class Heads(NamedTuple):
    """One rank's query heads, and the key and value heads that they read."""

    q_start: int
    q_stop: int
    kv_start: int
    kv_stop: int
    group_size: int  # query heads to a KV head
    kv_sharded: bool  # otherwise some KV head serves two ranks, and all ranks hold all of K's and V's weights

    @classmethod
    def of(cls, num_heads: int, num_kv_heads: int, ranks: int, rank: int) -> "Heads":
        size = num_heads // num_kv_heads

        def needed(rank: int) -> range:
            q = span(num_heads, ranks, rank)
            return range(q.start // size, cdiv(q.stop, size)) if q else range(num_kv_heads, num_kv_heads)

        q, kv = span(num_heads, ranks, rank), needed(rank)
        sharded = all(needed(other) == span(num_kv_heads, ranks, other) for other in range(ranks))
        return cls(q.start, q.stop, kv.start, kv.stop, size, sharded)

    def match(self, kv: Tensor, dim: int) -> Tensor:
        """`kv`, with heads repeated where this rank's queries don't fall into equal groups."""
        queries, count = self.q_stop - self.q_start, self.kv_stop - self.kv_start
        if count <= 1 or queries == count * self.group_size:
            return kv
        return kv.repeat_interleave(self.group_size, dim).narrow(dim, self.q_start % self.group_size, queries)


class ColumnWithAxes(ColumnParallelLinear):
    """A column layer whose parameters may have several axes for the outputs."""

    def _tensors(self) -> Linear:
        tensors = weight, bias = super()._tensors()
        if weight.dim() == 2:
            return tensors
        if bias is not None:
            bias = bias_in_use(bias, self.splits["bias"], self.group, self.ranks, self.rank).flatten()
        return Linear(weight.flatten(0, -2), bias)


class HeadsIn(ColumnWithAxes):
    """A projection into heads. With its head axis, the weight is `[heads, head_dim, in_features]`.

    With `used`, it is replicated, and a rank computes those heads only.
    """

    def __init__(
        self,
        in_features: int,
        heads: int,
        head_dim: int,
        used: tuple[int, int] | None = None,
        dense_shapes: bool | None = False,
        **options: Any,
    ) -> None:
        self.heads, self.head_dim, self.used, self.dense_shapes = heads, head_dim, used, dense_shapes
        super().__init__(in_features, heads * head_dim, **options)

    def _splits(self) -> dict[str, Split]:
        dim, heads = 0 if self.used is None else None, (self.heads, self.head_dim)
        return {
            "weight": Split((*heads, self.in_features), dim, (self.out_features, self.in_features)),
            "bias": Split(heads, dim, (self.out_features,)),
        }

    def _width(self) -> int:
        return cdiv(self.heads, self.ranks) * self.head_dim

    def _rows_used(self) -> tuple[int, int]:
        return (
            super()._rows_used() if self.used is None else (self.used[0] * self.head_dim, self.used[1] * self.head_dim)
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "gather_output" and value:
            raise ValueError(
                "a projection into heads cannot have gather_output: attention takes this rank's heads only"
            )
        super().__setattr__(name, value)


class HeadsOut(RowParallelLinear):
    """A projection out of heads. With its head axis, the weight is `[out_features, heads, head_dim]`."""

    def __init__(
        self, heads: int, head_dim: int, out_features: int, dense_shapes: bool | None = False, **options: Any
    ) -> None:
        self.heads, self.head_dim, self.dense_shapes = heads, head_dim, dense_shapes
        super().__init__(heads * head_dim, out_features, **options)

    def _splits(self) -> dict[str, Split]:
        shape, dense = (self.out_features, self.heads, self.head_dim), (self.out_features, self.in_features)
        return super()._splits() | {"weight": Split(shape, 1, dense, axis=1)}

    def _width(self) -> int:
        return cdiv(self.heads, self.ranks) * self.head_dim

    def _tensors(self) -> Linear:
        tensors = weight, bias = super()._tensors()
        return tensors if weight.dim() == 2 else Linear(weight.flatten(1), bias)
