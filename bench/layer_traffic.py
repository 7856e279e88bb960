"""Lists a Llama 3 8B layer's launches on 2 ranks, and the bytes that each moves, beside eager PyTorch with DTensor TP.

It does so for our own block, and for transformers' layer after `parallelize`. Then it counts a training step of
a Llama 3 70B layer on 8 ranks, with and without LoRA, and of two layers of experts. All run on meta tensors, so it
needs no GPU and times nothing.
"""

import argparse
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import tp_triton as tp
from bench.common import layers, llama, peers, plain, results
from bench.common.launches import meta
from bench.common.link import imaginary_mesh
from bench.common.race import DTYPE
from bench.common.results import Row
from bench.common.shapes import LLAMA_8B, LLAMA_70B, LORA_RANK, MIXTRAL, QWEN3_30B, Shape
from tp_triton.comm.groups import substitute
from tp_triton.comm.link import SilentLink
from tp_triton.kernels import device, launcher
from tp_triton.kernels.offline import CARDS
from tp_triton.models.sizes import ExpertSizes, Sizes
from tp_triton.schedule import chunks, cost, profiles
from tp_triton.schedule.work import Elementwise, Gemm, Gradient, Grouped
from tp_triton.tuning import estimates
from tp_triton.tuning.shard import Lora, Shard

SHAPE, TOKENS = LLAMA_8B._replace(ranks=2), 8192
TARGETS = {"forward": 12, "backward": 24}  # our launches, at most
MODEL_TARGETS = {"transformers' layer, forward": 22, "transformers' layer, backward": 44}
FULL_STEP, LORA_STEP, DROPOUT_STEP = "full fine-tuning", f"rank-{LORA_RANK} LoRA", f"rank-{LORA_RANK} LoRA with dropout"
# At most: launches, all-reduces, GiB moved, and the modelled time over full fine-tuning's.
STEP_TARGETS = {FULL_STEP: (36, None, None, None), LORA_STEP: (70, 5, 7.5, 0.9), DROPOUT_STEP: (None,) * 4}
# At most: launches, GiB moved, and the modelled time over that with transformers' own code for the experts.
EXPERT_TARGETS = {MIXTRAL.name: (70, 6, 0.75), QWEN3_30B.name: (75, 5.5, 0.75)}
_PIPELINES = ("column", "row", "mlp", "block", "expert_block")  # the ops whose times the cost model has
_ATTENTION_TFLOPS = 600  # assumed of an H100's causal attention, forward and backward
_NO_LAUNCH = ("empty", "new_empty", "_unsafe_view", "wait_tensor", "_wrap_tensor_autograd")


class Listing(TorchDispatchMode):
    """PyTorch's kernels, also those inside our ops. A launch moves each of its tensors once."""

    def __init__(self) -> None:
        super().__init__()
        self.launches: list[tuple[str, int]] = []
        self.piped: set[int] = set()  # the places of those inside one of `_PIPELINES`

    def add(self, name: str, tensors: Iterable[Any]) -> None:
        distinct = {id(tensor): tensor for tensor in tensors if isinstance(tensor, Tensor)}.values()
        if distinct and not any(isinstance(tensor, FakeTensor) for tensor in distinct):  # DTensor works out shapes so
            self.launches.append((name, sum(tensor.nbytes for tensor in distinct)))

    def __torch_dispatch__(self, op: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if any(kind not in (Tensor, FakeTensor) for kind in types):
            return NotImplemented  # the subclass runs first, and its ops on local tensors come back here
        if op.namespace == "tp_triton":  # meta tensors would go to the op's fake
            with self:
                before, result = (
                    len(self.launches),
                    op._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *arguments),
                )
            if op.overloadpacket.__name__.removesuffix("_backward") in _PIPELINES:
                self.piped.update(range(before, len(self.launches)))
            return result
        result, name = op(*arguments, **(keywords or {})), op.overloadpacket.__name__
        if not op.is_view and not name.startswith(_NO_LAUNCH) and not isinstance(result, DTensor):
            self.add(name, tree_leaves((arguments[name == "all_reduce" :], keywords, result)))
        return result


class _OneKernel(torch.autograd.Function):
    """Stands for an op that is one kernel each way on CUDA, but many on meta tensors."""

    @staticmethod
    def forward(ctx: Any, listing: Listing, name: str, *inputs: Tensor) -> Tensor:
        ctx.listing, ctx.name, ctx.inputs = listing, name, inputs
        listing.add(name, [*inputs, out := torch.empty_like(inputs[0])])
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        grads = [torch.empty_like(tensor) for tensor in ctx.inputs]
        ctx.listing.add(f"{ctx.name}_backward", [grad, *ctx.inputs, *grads])
        return None, None, *grads


@contextmanager
def listed(ours: Any) -> Iterator[Listing]:
    listing, link = Listing(), SilentLink(0, ours.ranks, profiles.preset("nvlink", ours.ranks))

    def launch(request: launcher.Request) -> None:
        listing.add(request.kernel.__name__, request.tensors().values())

    with (
        mock.patch.object(launcher.Request, "run", launch),
        mock.patch.object(device, "driver", SimpleNamespace(active=SimpleNamespace(card=CARDS["sm90"]))),
        mock.patch.object(link, "send", lambda kind, out, source, capped: listing.add(kind, [out, source])),
        mock.patch.multiple(
            F,
            scaled_dot_product_attention=lambda q, k, v, *_, **__: _OneKernel.apply(listing, "attention", q, k, v),
            rms_norm=lambda x, shape, weight, eps: _OneKernel.apply(listing, "rms_norm", x, weight),
        ),
        substitute(ours.group, link),
        listing,
    ):
        yield listing


def passes(ours: Any, layer: Any, x: Tensor) -> dict[str, list[tuple[str, int]]]:
    """Of a training step with no earlier gradients to add to. A first step does what is done only once."""
    for _ in range(2):
        with listed(ours) as listing:
            y = layers.finished(layer(x.detach().requires_grad_()))
            count = len(listing.launches)
            y.backward(torch.empty_like(y))
        layer.zero_grad()
    outside = [launch for place, launch in enumerate(listing.launches) if place not in listing.piped]
    return {"forward": listing.launches[:count], "backward": listing.launches[count:], "outside pipelines": outside}


class _Layer(nn.Module):
    """The first layer of a model, given what its model would give it."""

    def __init__(self, model: Any, tokens: int) -> None:
        super().__init__()
        size = model.model.layers[0].self_attn.head_dim
        self.layer, self.angles = model.model.layers[0], (meta(1, tokens, size), meta(1, tokens, size))

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x, position_embeddings=self.angles)


def measure_model(shape: Shape = SHAPE, tokens: int = TOKENS) -> list[Row]:
    with imaginary_mesh(torch.device("cpu"), shape.ranks) as mesh:
        ours, theirs = (llama.dense(shape, 1, 64, "meta", DTYPE) for _ in range(2))
        tp.parallelize(ours, mesh, chunks=1)
        peers.distributed(theirs.model.layers[0], mesh, ("o_proj", "down_proj"))
        x = meta(1, tokens, shape.hidden)
        mine, peer = (passes(ours.lm_head, _Layer(model, tokens), x) for model in (ours, theirs))
    return [
        {"suite": "layer-traffic", "case": case, "tokens": tokens, "ours": mine[which], "dtensor": peer[which]}
        for case, which in zip(MODEL_TARGETS, TARGETS)
    ]


def measure(shape: Shape = SHAPE, tokens: int = TOKENS) -> list[Row]:
    with imaginary_mesh(torch.device("cpu"), shape.ranks) as mesh:
        ours = layers.our_layer("block", shape, shape.heads, mesh, chunks=1, device="meta", dtype=DTYPE)
        theirs = peers.distributed(plain.empty("block", shape._replace(ranks=1), shape.heads).to(DTYPE), mesh)
        mine, peer = (passes(ours, layer, meta(1, tokens, shape.hidden)) for layer in (ours, theirs))
    return [
        {"suite": "layer-traffic", "case": case, "tokens": tokens, "ours": mine[case], "dtensor": peer[case]}
        for case in TARGETS
    ]


def modelled_ms(shape: Shape, tokens: int, lora: Lora | None) -> float:
    """A layer's training step on H100s, in the chunks that the cost model picks, for one causal sequence."""
    size, profile = shape.hidden // shape.heads, profiles.preset("nvlink", shape.ranks)
    sizes = Sizes(shape.hidden, shape.intermediate, shape.heads, shape.kv_heads, size, 1, 0, "silu", True, False, "rms")
    shard = Shard(sizes, shape.ranks, DTYPE, lora=lora)
    q, kv, _ = shard.widths()
    # Attention has two products forward and five backward, each over half of the square.
    core_us = 7 * tokens**2 * q / _ATTENTION_TFLOPS / 1e6
    rotary_us = 2 * cost.elementwise_us(Elementwise(2 * (q + kv) * DTYPE.itemsize), tokens, profile)
    both = estimates.forward(shard, tokens, profile), estimates.backward(shard, tokens, profile)
    return sum(each["overlapped_ms"] for each in both) + (core_us + rotary_us) / 1e3


def measure_steps(shape: Shape = LLAMA_70B, tokens: int = TOKENS) -> list[Row]:
    """Of transformers' layer, forward and backward together. LoRA is on every linear layer, in fp32."""
    rows = []
    for case, lora in zip(STEP_TARGETS, (None, Lora(LORA_RANK), Lora(LORA_RANK, dropout=True))):
        with imaginary_mesh(torch.device("cpu"), shape.ranks) as mesh:
            model = llama.dense(shape, 1, 64, "meta", DTYPE)
            model = model if lora is None else llama.adapted(model, lora_dropout=0.05 if lora.dropout else 0.0)
            tp.parallelize(model.train(), mesh, chunks=1)
            found = passes(model.lm_head, _Layer(model, tokens), meta(1, tokens, shape.hidden))
        counted = {"ours": found["forward"] + found["backward"], "modelled_ms": modelled_ms(shape, tokens, lora)}
        rows.append({"suite": "layer-traffic", "case": case, "tokens": tokens} | counted)
    return rows


def _experts_ms(shape: Shape, tokens: int, outside: list[tuple[str, int]], as_block: bool) -> float:
    """A step on H100s: the pipelines by the cost model, and each launch `outside` them by the bytes that it moves.

    PyTorch's six grouped GEMMs get the rate of a plain GEMM, and ours a lower one.
    """
    profile, size = profiles.preset("nvlink", shape.ranks), shape.head_dim or shape.hidden // shape.heads
    sizes = Sizes(shape.hidden, shape.intermediate, shape.heads, shape.kv_heads, size, 1, 0, "silu", True, False, "rms")
    shard = Shard(sizes._replace(experts=ExpertSizes(shape.experts, shape.top_k)), shape.ranks, DTYPE)
    us = 7 * tokens**2 * shard.widths()[0] / _ATTENTION_TFLOPS / 1e6
    for work in map(shard.work, ("column", "block" if as_block else "row")):
        forward, backward = (
            chunks.plan(work, tokens, None, profile, True),
            chunks.plan_backward(work, tokens, None, profile),
        )
        us += cost.total_us(*estimates.as_run(work, forward, tokens, profile))
        us += cost.total_us(*estimates.as_run(work, backward, tokens, profile), beside=backward.beside)
    mixture: Any = shard.work("block").mixture
    for weight in () if as_block else (Gemm(2 * shape.width, shape.hidden), Gemm(shape.hidden, shape.width)):
        for step in (Grouped(weight, mixture), Grouped(weight.reversed, mixture), Gradient(Grouped(weight, mixture))):
            us += cost.grouped_us(step, tokens, DTYPE.itemsize, profile.sms, profile, rate=1.0)
    for name, nbytes in outside:
        if name == "all_reduce":
            us += profile.link_us("all_reduce", nbytes)
        elif not name.startswith(("attention", "_grouped_mm")):
            us += cost.elementwise_us(Elementwise(nbytes), 1, profile)
    return us / 1e3


def measure_experts(shapes: Iterable[Shape] = (MIXTRAL, QWEN3_30B), tokens: int = TOKENS) -> list[Row]:
    """A layer's step as a block, and with transformers' own code on the experts' shards, which a hook brings about."""
    rows = []
    for shape in shapes:
        row: Row = {"suite": "layer-traffic", "case": shape.name, "tokens": tokens, "ranks": shape.ranks}
        with imaginary_mesh(torch.device("cpu"), shape.ranks) as mesh:
            model = tp.parallelize(llama.dense(shape, 1, 64, "meta", DTYPE).train(), mesh, chunks=1)
            model.set_experts_implementation("grouped_mm")
            for launches, ms in (("ours", "modelled_ms"), ("unfused", "unfused_ms")):
                found = passes(model.lm_head, _Layer(model, tokens), meta(1, tokens, shape.hidden))
                row[launches] = found["forward"] + found["backward"]
                row[ms] = _experts_ms(shape, tokens, found["outside pipelines"], launches == "ours")
                model.model.layers[0].mlp.register_forward_hook(lambda *_: None)
        rows.append(row)
    return rows


def _cell(figure: float, most: float | None, text: str) -> str:
    return text if most is None else f"{text} (at most {most}: {'met' if figure <= most else 'missed'})"


def _gib(launches: list[Any]) -> float:
    return sum(nbytes for _, nbytes in launches) / 2**30


def _experts(rows: list[Row]) -> str:
    lines: list[tuple[object, ...]] = []
    for row in rows:
        name, unfused = f"{row['case']} on {row['ranks']} ranks", row["unfused"]
        figures = len(row["ours"]), _gib(row["ours"]), row["modelled_ms"] / row["unfused_ms"]
        texts = [format(figure, form) for figure, form in zip(figures, ("d", ".1f", ".3f"))]
        *counts, ratio = map(_cell, figures, EXPERT_TARGETS[row["case"]], texts)
        lines.append((name, "transformers' code", len(unfused), f"{_gib(unfused):.1f}", f"{row['unfused_ms']:.1f}", ""))
        lines.append((name, "a block", *counts, f"{row['modelled_ms']:.1f}", ratio))
    return results.table(("a layer's step", "experts as", "launches", "GiB moved", "modelled, ms", "ratio"), lines)


def _steps(rows: list[Row]) -> str:
    lines, full_ms = [], next(row["modelled_ms"] for row in rows if row["case"] == FULL_STEP)
    for row in rows:
        names, gib = [name for name, _ in row["ours"]], _gib(row["ours"])
        figures = len(names), names.count("all_reduce"), gib, row["modelled_ms"] / full_ms
        texts = [format(figure, form) for figure, form in zip(figures, ("d", "d", ".1f", ".3f"))]
        *counts, ratio = map(_cell, figures, STEP_TARGETS[row["case"]], texts)
        lines.append((row["case"], *counts, f"{row['modelled_ms']:.1f}", ratio))
    header = ("launches", "all-reduces", "GiB moved", "modelled, ms", "over full fine-tuning")
    return results.table((f"{LLAMA_70B.name}'s step on {LLAMA_70B.ranks} ranks", *header), lines)


def _mib(launches: list[Any]) -> str:
    return f"{sum(nbytes for _, nbytes in launches) / 2**20:,.0f}"


def totals(rows: list[Row]) -> str:
    header = ("pass", "our launches", "target", "DTensor TP's", "ours move, MiB", "DTensor TP's move, MiB")
    lines, steps = [], [row for row in rows if row["case"] in STEP_TARGETS]
    mixtures = [row for row in rows if row["case"] in EXPERT_TARGETS]
    for row in (row for row in rows if "dtensor" in row):
        ours, theirs, target = row["ours"], row["dtensor"], (TARGETS | MODEL_TARGETS)[row["case"]]
        verdict = f"at most {target}: {'met' if len(ours) <= target else 'missed'}"
        lines.append((row["case"], len(ours), verdict, len(theirs), _mib(ours), _mib(theirs)))
    return "\n\n".join(
        [results.table(header, lines), *(write(own) for write, own in ((_steps, steps), (_experts, mixtures)) if own)]
    )


def table(rows: list[Row]) -> str:
    lists = [
        (row["case"], who, ", ".join(f"{launch[0]} {_mib([launch])}" for launch in row[key]))
        for row in rows
        for key, who in (("ours", "ours"), ("dtensor", "DTensor TP"))
        if key in row
    ]
    return f"{totals(rows)}\n\n{results.table(('pass', 'layer', 'each launch, and its MiB'), lists)}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.layer_traffic", description=__doc__)
    parser.add_argument("--out", type=Path, help="the folder for layer-traffic.json")
    out, document = parser.parse_args().out, results.new("meta tensors", results.MODELS)
    document["rows"] = measure() + measure_model() + measure_steps() + measure_experts()
    if out:
        results.save(out / "layer-traffic.json", document)
    print(table(document["rows"]))


if __name__ == "__main__":
    main()
