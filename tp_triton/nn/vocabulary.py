"""An embedding that is split by vocabulary. The head that goes with it is a `ColumnParallelLinear`."""

from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from tp_triton.nn.base import Device, ShardedLayer, check_sizes
from tp_triton.nn.dense import check_dense
from tp_triton.ops import pairs
from tp_triton.ops.checks import check_device, check_ids, check_integers, check_sequence
from tp_triton.ops.inputs import compare_inputs
from tp_triton.sharding import Split, span


def check_embedding(name: str, embedding: nn.Embedding) -> None:
    for option in ("max_norm", "scale_grad_by_freq", "sparse"):
        if value := getattr(embedding, option):
            raise ValueError(f"{name} is an embedding with {option}={value}, which cannot be sharded")


class VocabParallelEmbedding(ShardedLayer, nn.Embedding):
    """An embedding whose rows are split over the ranks. It takes the same ids on all of them.

    To tie a head to it, set `head.weight = embedding.weight`.

    Args:
        num_embeddings: The size of the vocabulary. It need not divide by the number of ranks.
        embedding_dim: The size of each vector.
        padding_idx: A row that starts as zeros and gets no gradient, as in PyTorch.
        mesh: The one-dimensional mesh of the ranks that share the layer, or None for one device.
        sequence_parallel: Return only this rank's contiguous slice of the sequence.
        device: As in PyTorch. With a mesh it must be of the mesh's type, or "meta".
        dtype: Of the parameters: bf16, fp16 or fp32.
    """

    max_norm, norm_type, scale_grad_by_freq, sparse = None, 2.0, False, False

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        mesh: DeviceMesh | None = None,
        sequence_parallel: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        check_sizes(num_embeddings=num_embeddings, embedding_dim=embedding_dim)
        if padding_idx is not None and not -num_embeddings <= padding_idx < num_embeddings:
            raise ValueError(f"padding_idx={padding_idx} is outside the vocabulary of {num_embeddings}")
        super().__init__(mesh, sequence_parallel=sequence_parallel)
        self.num_embeddings, self.embedding_dim = int(num_embeddings), int(embedding_dim)
        self.padding_idx = None if padding_idx is None else padding_idx % num_embeddings
        self._create(self._splits(), device, dtype)

    def _splits(self) -> dict[str, Split]:
        return {"weight": Split((self.num_embeddings, self.embedding_dim), 0)}

    @property
    def first_id(self) -> int:
        """Of those whose rows this rank holds."""
        return span(self.num_embeddings, self.ranks, self.rank).start

    def _dense(self, device: Device, dtype: torch.dtype | None) -> nn.Module:
        return nn.Embedding(self.num_embeddings, self.embedding_dim, self.padding_idx, device=device, dtype=dtype)

    @classmethod
    def from_dense(cls, embedding: nn.Embedding, mesh: DeviceMesh | None = None, **options: Any) -> Self:
        """A layer with a copy of this rank's rows of the first rank's `embedding`. Every rank of `mesh` calls this.

        `options` are the constructor's keywords. By default the copy has `embedding`'s device and dtype.
        """
        check_dense("the dense layer", embedding, nn.Embedding)
        check_embedding("the dense layer", embedding)
        size, width = embedding.weight.shape
        device, dtype = options.pop("device", None), options.pop("dtype", None)
        layer = cls(size, width, embedding.padding_idx, mesh=mesh, device="meta", **options)
        layer._adopt(embedding, device, dtype)
        return layer.train(embedding.training)

    def forward(self, input: Tensor) -> Tensor:
        weight = self._local("weight")
        check_integers("the ids", input)
        check_device(input, weight, "what it indexes")
        compare_inputs(self, self.group, "the embedding", {"the ids": input})
        scattered = self.sequence_parallel and self.ranks > 1
        if scattered:
            check_sequence(input.shape[-1] if input.dim() else 1, self.ranks)
        check_ids(input, (input >= 0) & (input < self.num_embeddings), "token id", self.num_embeddings)
        first = self.first_id
        rows, held = input - first, weight.shape[0]
        mine = (rows >= 0) & (rows < held)
        padding = -1 if self.padding_idx is None else self.padding_idx - first
        table = weight if held else F.pad(weight, (0, 0, 0, 1))  # an empty shard stays in the graph
        found = F.embedding(torch.where(mine, rows, 0), table, padding if 0 <= padding < held else None)
        partial = torch.where(mine[..., None], found, 0)
        return pairs.scatter_partials(partial, self.group) if scattered else pairs.sum_partials(partial, self.group)

    def extra_repr(self) -> str:
        return f"{nn.Embedding.extra_repr(self)}, {super().extra_repr()}"
