"""One rank's part of a transformer layer and a head, as sizes. It runs the real ops, and so finds their GEMMs."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tp_triton.comm.groups import substitute
from tp_triton.comm.link import SilentLink
from tp_triton.compute import backend
from tp_triton.compute.operands import Gemm
from tp_triton.kernels.config import SMALL_BATCH, cdiv
from tp_triton.models.sizes import Sizes
from tp_triton.nn.heads import Heads
from tp_triton.ops import block, column, flat, head_loss, mlp, row
from tp_triton.ops.parallel import Parallel
from tp_triton.ops.tensors import MLP, Adapter, Adapters, Block, Linear, Norm
from tp_triton.schedule.profiles import Profile
from tp_triton.schedule.work import Work
from tp_triton.sharding import span
from tp_triton.timer import Call

# "column" is Q, K and V as three layers, and "qkv" as one. "head" is the vocabulary's, and "loss" adds its loss.
LAYERS = ("column", "qkv", "head", "loss", "row", "mlp", "block")
TARGETS = ("q", "k", "v", "o", "gate", "up", "down")  # of LoRA. An MLP with no gate has only "up" and "down".


class Lora(NamedTuple):
    """As peft makes it by default: fp32 factors on frozen weights."""

    rank: int
    targets: tuple[str, ...] = TARGETS
    dropout: bool = False


@contextmanager
def unplugged(ranks: int, rank: int, profile: Profile) -> Iterator[str]:
    """The key of a group of `ranks` whose collectives send nothing."""
    with substitute("unplugged", SilentLink(rank, ranks, profile)):
        yield "unplugged"


class Shard(NamedTuple):
    sizes: Sizes
    ranks: int
    dtype: torch.dtype
    sequence_parallel: bool = False
    reduce_dtype: torch.dtype | None = None
    chunks: int | None = None
    lora: Lora | None = None

    def padded(self, tokens: int) -> int:
        """A model fills up the last rank's slice."""
        return cdiv(tokens, self.ranks) * self.ranks if self.sequence_parallel else tokens

    def layers(self) -> tuple[str, ...]:
        """Those of `LAYERS` that one transformer layer runs, while its branches have no dropout."""
        rest = ("block",) if self.sizes.residual == "pre-norm" else ("row", "mlp")
        return "qkv" if self.sizes.fused_qkv else "column", *rest

    def widths(self, rank: int = 0) -> tuple[int, int, int]:
        """Of a rank's queries, its keys and its MLP. Rank 0's are those that a schedule goes by."""
        sizes = self.sizes
        heads = Heads.of(sizes.heads, sizes.kv_heads, self.ranks, rank)
        q, kv = (heads.q_stop - heads.q_start) * sizes.head_dim, (heads.kv_stop - heads.kv_start) * sizes.head_dim
        return q, kv, len(span(sizes.intermediate, self.ranks, rank))

    def work(self, layer: str, rank: int = 0) -> Work:
        """One of `LAYERS`."""
        (q, kv, inner), head = self.widths(rank), len(span(self.sizes.vocab, self.ranks, rank))
        columns = {"column": (q, kv, kv), "qkv": (q + 2 * kv,), "head": (head,), "loss": (head,)}
        widths = (columns | {"row": (q,), "mlp": (inner,), "block": (q, inner)})[layer]
        gated, itemsize = self.sizes.gated and layer in ("mlp", "block"), self.dtype.itemsize
        name = "column" if layer in columns else layer
        reduce_itemsize = (self.reduce_dtype or self.dtype).itemsize
        scattered = self.sequence_parallel and layer not in ("head", "loss")  # a model's last layer gathers the tokens
        work = Work(name, self.sizes.hidden, widths, self.ranks, gated, scattered, itemsize, reduce_itemsize)
        if self.lora is None:
            return work
        ranks = self._adapters(layer, self.lora)
        return work._replace(frozen=True, adapters=ranks, dropout=self.lora.dropout and bool(ranks))

    def _adapters(self, layer: str, lora: Lora) -> tuple[int, ...]:
        """As `Work` has them. One layer for Q, K and V has an adapter if any of the three is a target."""
        mlp = ["gate", "up", "down"] if self.sizes.gated else ["up", "down"]
        names = {"column": ["q", "k", "v"], "qkv": ["q k v"], "row": ["o"], "mlp": mlp, "block": ["o", *mlp]}
        ranks = tuple(lora.rank if {*name.split()} & {*lora.targets} else 0 for name in names.get(layer, ()))
        return ranks if any(ranks) else ()

    def _is_transposed(self, layer: str, place: int) -> bool:
        """Whether that weight of the layer is `[in, out]`. One that keeps an axis for the heads never is."""
        if not self.sizes.transposed or layer in ("head", "loss"):
            return False
        if layer == "qkv":
            return self.ranks == 1
        is_attentions = layer != "mlp" and place == 0
        return not is_attentions or self.sizes.heads % self.ranks == 0

    def inputs(self, layer: str, tokens: int, device: torch.device | str, rank: int = 0) -> Any:
        """Random inputs for the layer's op. `tokens` counts those of all ranks."""
        work = self.work(layer, rank)
        tokens = self.padded(tokens) if work.sequence_parallel else tokens

        def new(*shape: int, std: float = 1.0) -> Tensor:
            return torch.empty(shape, dtype=self.dtype, device=device).normal_(std=std)

        def linear(place: int, outputs: int, inputs: int) -> Linear:
            weight = new(outputs, inputs, std=max(1, inputs) ** -0.5)
            if self._is_transposed(layer, place):
                weight = weight.t().contiguous().t()
            return Linear(weight, new(outputs) if self.sizes.bias else None)

        linears = [linear(place, *shape) for place, shape in enumerate(work.weights())]
        adapters = None
        if work.adapters:
            each = [
                Adapter(new(r, inputs, std=max(1, inputs) ** -0.5).float(), new(outputs, r, std=0.1).float())
                if r
                else None
                for (outputs, inputs), r in zip(work.weights(), work.adapters)
            ]
            adapters = Adapters(torch.zeros(int(work.dropout), dtype=torch.int64, device=device), *each)
        if work.layer == "row":
            return row.Inputs(new(tokens, work.widths[0]), linears[0], adapters)
        x = new(tokens // work.slices, work.hidden)
        if layer == "loss":
            target = torch.zeros(len(x) * work.slices, dtype=torch.int64, device=device)
            return head_loss.Inputs(x, target, target == 0, *linears)
        if work.layer == "column":
            return column.Inputs(x, adapters, tuple(linears))
        first, *up, out = linears[work.layer == "block" :]
        inner = MLP(first, up[0] if up else None, out)
        if work.layer == "mlp":
            return mlp.Inputs(x, inner, adapters)
        norm = Norm(new(work.hidden), new(work.hidden) if self.sizes.norm == "layer" else None)
        after = [norm] * 2 * self.sizes.branch_norms
        return block.Inputs(x, new(tokens, work.widths[0]), Block(linears[0], norm, inner, *after), adapters)

    def call(self, layer: str, inputs: Any, group: str, train: bool = False) -> Call:
        """A call of the layer's op on the link of `group`, forward and, if `train`, backward."""
        work, activation = self.work(layer), self.sizes.activation
        chunks = None if layer == "loss" else self.chunks
        parallel = Parallel(group, self.ranks, list(work.widths), chunks, work.sequence_parallel, self.reduce_dtype)
        parallel, frozen = parallel._replace(frozen=work.frozen), []
        if work.adapters:
            rates = [0.1 if work.dropout else 0.0] * len(work.adapters)
            parallel, frozen = parallel._replace(scales=[2.0] * len(rates), rates=rates), [inputs.adapters.seed]
        if work.frozen:
            frozen += flat.flatten(
                tuple(part for part in inputs if isinstance(part, tuple) and type(part) is not Adapters)
            )
        sharded = [column.SHARDED] * len(work.widths)
        ops: dict[str, tuple[Any, Any]] = {
            "column": (column.OP, column.Settings(parallel, sharded, sharded)),
            "loss": (head_loss.OP, head_loss.Settings(parallel, self.sizes.vocab)),
            "row": (row.OP, parallel),
            "mlp": (mlp.OP, mlp.Settings(parallel, activation)),
            "block": (
                block.OP,
                block.Settings(parallel, activation, 1e-5, self.sizes.norm == "layer", self.sizes.scale),
            ),
        }
        op, settings = ops.get(layer) or ops["column"]
        return partial(op.run_directly, inputs, settings, train, frozen)

    def gemms(self, tokens: int, profile: Profile) -> list[Gemm]:
        """Every GEMM of the layers on any rank, on meta tensors: for inference and, past small batches, training."""
        absent = {
            "qkv": not self.sizes.fused_qkv,
            "head": not self.sizes.vocab,
            "loss": not self.sizes.vocab or tokens <= SMALL_BATCH,
            "block": "block" not in self.layers(),
        }
        layers = [layer for layer in LAYERS if not absent.get(layer)]
        # Ranks differ in their widths, and in that the first one's GEMMs add the residual.
        kinds = {(not rank, self.widths(rank), self.work("head", rank)): rank for rank in range(self.ranks)}
        with backend.dry_run() as calls:
            for rank, layer, train in product(kinds.values(), layers, {False, tokens > SMALL_BATCH}):
                with unplugged(self.ranks, rank, profile) as group:
                    self.call(layer, self.inputs(layer, tokens, "meta", rank), group, train)()
        found = [gemm for gemm in calls if gemm.a.numel()]
        if self.sequence_parallel and self.sizes.vocab and tokens <= SMALL_BATCH:  # a model decodes on whole tokens
            found += self._replace(sequence_parallel=False).gemms(tokens, profile)
        return found
