"""One rank's part of a transformer layer and a head, as sizes. It runs the real ops, and so finds their GEMMs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import product
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tp_triton.comm import link as collectives
from tp_triton.compute import backend
from tp_triton.kernels.config import SMALL_BATCH
from tp_triton.kernels.epilogue import Epilogue
from tp_triton.models.sizes import Sizes
from tp_triton.nn.heads import Heads
from tp_triton.ops import block, column, mlp, row
from tp_triton.ops.options import Options
from tp_triton.schedule.cost import Work
from tp_triton.schedule.profiles import Profile
from tp_triton.sharding import span
from tp_triton.tuning.timer import Call

# "column" is Q, K and V as three layers, and "qkv" as one. "head" is the vocabulary's.
_OPS: dict[str, ModuleType] = {"column": column, "qkv": column, "head": column, "row": row, "mlp": mlp, "block": block}


class Gemm(NamedTuple):
    """The arguments of one call of `matmul`."""

    a: Tensor
    b: Tensor
    out: Tensor
    epilogue: Epilogue
    b_up: Tensor | None
    spare_sms: int

    def map(self, change: Callable[[str, Tensor], Tensor]) -> "Gemm":
        """With each tensor replaced by `change(its field's name, it)`."""

        def changed(fields: Any) -> Any:
            return fields._replace(**{n: change(n, t) for n, t in fields._asdict().items() if isinstance(t, Tensor)})

        return changed(self)._replace(epilogue=changed(self.epilogue))

    def tensors(self) -> dict[str, Tensor]:
        return {name: t for name, t in (self._asdict() | self.epilogue._asdict()).items() if isinstance(t, Tensor)}

    def results(self) -> dict[str, Tensor]:
        written = ("out", "d_up", "hidden", "bias_grads") if self.epilogue.backward else ("out", "pre", "up")
        return {name: tensor for name, tensor in self.tensors().items() if name in written}


class _Silent(collectives.Link):
    def __init__(self, ranks: int, rank: int) -> None:
        self.group, self.rank, self.ranks = None, rank, ranks

    def send(self, kind: collectives.Kind, out: Tensor, source: Tensor) -> None:
        return None


@contextmanager
def unplugged(ranks: int, rank: int) -> Iterator[str]:
    """The name of a group of `ranks` whose collectives send nothing."""
    with collectives.substitute("unplugged", _Silent(ranks, rank)):
        yield "unplugged" if ranks > 1 else ""


class Shard(NamedTuple):
    sizes: Sizes
    ranks: int
    dtype: torch.dtype
    sequence_parallel: bool = False

    def widths(self, rank: int = 0) -> tuple[int, int, int]:
        """Of a rank's queries, its keys and its MLP stripe. Rank 0's are those that a schedule goes by."""
        sizes = self.sizes
        heads = Heads.of(sizes.heads, sizes.kv_heads, self.ranks, rank)
        q, kv = (heads.q_stop - heads.q_start) * sizes.head_dim, (heads.kv_stop - heads.kv_start) * sizes.head_dim
        return q, kv, len(span(sizes.intermediate, self.ranks, rank))

    def projections(self, layer: str, rank: int = 0) -> tuple[int, ...]:
        """The widths of a rank's results in one of the column op's layers."""
        q, kv, _ = self.widths(rank)
        head = len(span(self.sizes.vocab, self.ranks, rank))
        return {"column": (q, kv, kv), "qkv": (q + 2 * kv,), "head": (head,)}[layer]

    def work(self, layer: str) -> Work:
        q, _, stripe = self.widths()
        if _OPS[layer] is column:
            layer, widths = "column", [sum(self.projections(layer))]
        else:
            widths = {"row": [q], "mlp": [stripe], "block": [q, stripe]}[layer]
        gated, itemsize = self.sizes.gated and layer in ("mlp", "block"), self.dtype.itemsize
        sizes = self.sizes.hidden, tuple(widths), self.ranks
        return Work(layer, *sizes, gated, self.sequence_parallel, itemsize, itemsize)

    def inputs(self, layer: str, tokens: int, device: torch.device | str, rank: int = 0) -> list[Any]:
        """Random inputs for one of the ops. `tokens` counts those of all ranks."""
        hidden, (q, _, stripe) = self.sizes.hidden, self.widths(rank)

        def new(*shape: int, std: float = 1.0) -> Tensor:
            return torch.empty(shape, dtype=self.dtype, device=device).normal_(std=std)

        def linear(outputs: int, inputs: int) -> list[Tensor | None]:
            return [new(outputs, inputs, std=max(1, inputs) ** -0.5), new(outputs) if self.sizes.bias else None]

        if layer == "row":
            return [new(tokens, q), *linear(hidden, q)]
        x = new(tokens // self.ranks if self.sequence_parallel else tokens, hidden)
        if _OPS[layer] is column:
            return [x, *(tensor for width in self.projections(layer, rank) for tensor in linear(width, hidden))]
        up = linear(stripe, hidden) if self.sizes.gated else [None, None]
        weights = [*linear(stripe, hidden), *up, *linear(hidden, stripe)]
        if layer == "mlp":
            return [x, *weights]
        norm = [new(hidden), new(hidden) if self.sizes.norm == "layer" else None]
        return [x, *norm, *self.inputs("row", tokens, device, rank), *weights]

    def call(self, layer: str, inputs: list[Any], group: str, profile: Profile, train: bool = False) -> Call:
        """A call of the op's plain functions, since the dispatcher would give meta tensors to its fake."""
        options = Options(
            group, self.ranks, profile.encode(), None, self.sequence_parallel, None, self.work(layer).widths,
            self.sizes.activation if layer in ("mlp", "block") else None, 1e-5, self.sizes.norm == "layer",
        )  # fmt: skip
        op = _OPS[layer]
        results = len(self.projections(layer)) if op is column else 1

        def run() -> None:
            outputs = op.allocate(inputs, options, train)
            op.forward(inputs, outputs, options)
            if train:
                d_inputs = [None if tensor is None else torch.empty_like(tensor) for tensor in inputs]
                op.backward(outputs[:results], inputs, outputs[results:], d_inputs, options)

        return run

    def gemms(self, tokens: int, profile: Profile) -> list[Gemm]:
        """Every GEMM of the layers on any rank, on meta tensors: for inference and, past small batches, training."""
        absent = {"qkv": not self.sizes.fused_qkv, "head": not self.sizes.vocab}
        layers = [layer for layer in _OPS if not absent.get(layer)]
        # Ranks differ in their widths, and in that the first one's GEMMs add the residual.
        kinds = {(not rank, self.widths(rank), self.projections("head", rank)): rank for rank in range(self.ranks)}
        with backend.dry_run() as calls:
            for rank, layer, train in product(kinds.values(), layers, {False, tokens > SMALL_BATCH}):
                with unplugged(self.ranks, rank) as group:
                    self.call(layer, self.inputs(layer, tokens, "meta", rank), group, profile, train)()
        return [gemm for gemm in map(Gemm._make, calls) if gemm.a.numel()]
