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
from tp_triton.kernels.grouped import ALIGNMENT, Grouped, pads_width
from tp_triton.models.sizes import Sizes
from tp_triton.nn.heads import Heads
from tp_triton.ops import block, column, experts, flat, head_loss, mlp, routers, row
from tp_triton.ops.parallel import Parallel
from tp_triton.ops.tensors import MLP, Adapter, Adapters, Block, Experts, Linear, Norm, Router
from tp_triton.schedule.profiles import Profile
from tp_triton.schedule.work import Mixture, Work
from tp_triton.sharding import span
from tp_triton.timer import Call

# "column" is Q, K and V as three layers, and "qkv" as one. "head" is the vocabulary's, and "loss" adds its loss.
# Latent attention has "query" and "kv" in place of those. With experts, "mlp" is as wide as a token's experts together.
LAYERS = ("column", "qkv", "query", "kv", "head", "loss", "row", "mlp", "block")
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
        return *self.projections(), *rest

    def projections(self) -> tuple[str, ...]:
        """Those of them that come before the attention core."""
        return ("query", "kv") if self.sizes.latent else ("qkv" if self.sizes.fused_qkv else "column",)

    def adapts_experts(self) -> bool:
        """LoRA's factors are then added to the experts' weights, which get their gradients as if they were trained."""
        return bool(self.sizes.experts and self.lora and {"gate", "up", "down"} & {*self.lora.targets})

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
        hidden, mixture, sizes = self.sizes.hidden, None, self.sizes
        gated, itemsize = sizes.gated and layer in ("mlp", "block"), self.dtype.itemsize
        if sizes.latent and layer in ("query", "kv"):
            hidden, size = sizes.latent[:2] if layer == "query" else sizes.latent[2:4]
            columns[layer] = (q // sizes.head_dim * size,)
        if sizes.experts and layer == "block":
            mixture, gated = Mixture(*sizes.experts[:2], inner), sizes.experts.shared > 0
            inner = len(span(sizes.experts.shared, self.ranks, rank))
        elif sizes.experts:
            inner *= sizes.experts.top_k
        widths = (columns | {"row": (q,), "mlp": (inner,), "block": (q, inner)})[layer]
        name = "column" if layer in columns else layer
        reduce_itemsize = (self.reduce_dtype or self.dtype).itemsize
        # A model's last layer gathers the tokens, and so does latent attention.
        scattered = self.sequence_parallel and layer not in ("head", "loss", "query", "kv")
        work = Work(name, hidden, widths, self.ranks, gated, scattered, itemsize, reduce_itemsize, mixture=mixture)
        if self.lora is None:
            return work
        ranks = self._adapters(layer, self.lora)
        frozen = not (mixture and self.adapts_experts())
        return work._replace(frozen=frozen, adapters=ranks, dropout=self.lora.dropout and bool(ranks))

    def _adapters(self, layer: str, lora: Lora) -> tuple[int, ...]:
        """As `Work` has them. One layer for Q, K and V has an adapter if any of the three is a target."""
        mlp = ["gate", "up", "down"] if self.sizes.gated else ["up", "down"]
        names = {"column": ["q", "k", "v"], "qkv": ["q k v"], "row": ["o"], "mlp": mlp, "block": ["o", *mlp]}
        if self.sizes.experts and not self.sizes.experts.shared:
            names["block"] = ["o", "", ""]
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
            is_shared_expert = work.mixture is not None and place > 0
            return Linear(weight, new(outputs) if self.sizes.bias and not is_shared_expert else None)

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
        given = block.Inputs(x, new(tokens, work.widths[0]), Block(linears[0], norm, inner, *after), adapters)
        if work.mixture is None or (kind := self.sizes.experts) is None:
            return given
        (count, _, width), hidden, order = work.mixture, work.hidden, -1 if kind.clamped else 1
        if self.ranks > 1 and pads_width(tokens):
            width = max(1, cdiv(width, ALIGNMENT)) * ALIGNMENT
        shapes = (2 * width, hidden), (hidden, width)
        stacks = [new(count, *shape[::order], std=max(1, shape[1]) ** -0.5) for shape in shapes]
        biases = [new(count, shape[0]) for shape in shapes if kind.clamped]
        gate = new(1, hidden, std=hidden**-0.5) if kind.shared_gate else None
        return experts.Inputs(
            given, Experts(*stacks, *biases), Router(new(count, hidden, std=hidden**-0.5), shared_gate=gate)
        )

    def call(self, layer: str, inputs: Any, group: str, train: bool = False) -> Call:
        """A call of the layer's op on the link of `group`, forward and, if `train`, backward."""
        work, activation = self.work(layer), self.sizes.activation
        chunks = None if layer == "loss" else self.chunks
        parallel = Parallel(group, self.ranks, list(work.widths), chunks, work.sequence_parallel, self.reduce_dtype)
        parallel, frozen = parallel._replace(frozen=work.frozen), []
        own = inputs if work.mixture is None else inputs.block
        if work.adapters:
            rates = [0.1 if work.dropout else 0.0] * len(work.adapters)
            parallel, frozen = parallel._replace(scales=[2.0] * len(rates), rates=rates), [own.adapters.seed]
        if self.lora:
            parts = [part for part in own if isinstance(part, tuple) and type(part) is not Adapters]
            parts += [] if work.mixture is None else [inputs.router, inputs.experts[2 * self.adapts_experts() :]]
            frozen += flat.flatten(tuple(parts))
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
        if work.mixture is not None and (kind := self.sizes.experts) is not None:
            form: Any = (1.702, 7.0, True, True, True) if kind.clamped else ()  # gpt-oss's
            mixing = experts.Mixing(routers.stock(kind.top_k), kind.top_k, work.mixture.width, activation, *form)
            op, settings = experts.OP, experts.Settings(settings, mixing)
        return partial(op.run_directly, inputs, settings, train, frozen)

    def gemms(self, tokens: int, profile: Profile) -> list[Gemm | Grouped]:
        """Every GEMM of the layers on any rank, on meta tensors: for inference and, past small batches, training."""
        absent = {
            "column": self.sizes.latent is not None,
            "qkv": not self.sizes.fused_qkv,
            "query": self.sizes.latent is None,
            "kv": self.sizes.latent is None,
            "mlp": self.sizes.experts is not None,
            "head": not self.sizes.vocab,
            "loss": not self.sizes.vocab or tokens <= SMALL_BATCH,
            "block": "block" not in self.layers(),
        }
        layers = [layer for layer in LAYERS if not absent.get(layer)]
        # Ranks differ in their widths, and in that the first one's GEMMs add the residual.
        kinds = {
            (not rank, self.widths(rank), self.work("block", rank), self.work("head", rank)): rank
            for rank in range(self.ranks)
        }
        with backend.dry_run() as calls:
            for rank, layer, train in product(kinds.values(), layers, {False, tokens > SMALL_BATCH}):
                with unplugged(self.ranks, rank, profile) as group:
                    self.call(layer, self.inputs(layer, tokens, "meta", rank), group, train)()
        found = [gemm for gemm in calls if gemm.a.numel()]
        if self.sequence_parallel and self.sizes.vocab and tokens <= SMALL_BATCH:  # a model decodes without slicing
            found += self._replace(sequence_parallel=False).gemms(tokens, profile)
        return found
