"""Lists a Llama 3 8B layer's launches on 2 ranks, and the bytes that each moves, beside eager PyTorch with DTensor TP.

It does so for our own block, and for transformers' layer after `parallelize`. They run on meta tensors, so it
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
from bench.common.shapes import LLAMA_8B, Shape
from tp_triton.comm.groups import substitute
from tp_triton.comm.link import SilentLink
from tp_triton.kernels import device, launcher
from tp_triton.kernels.offline import CARDS
from tp_triton.schedule import profiles

SHAPE, TOKENS = LLAMA_8B._replace(ranks=2), 8192
TARGETS = {"forward": 12, "backward": 24}  # our launches, at most
MODEL_TARGETS = {"transformers' layer, forward": 22, "transformers' layer, backward": 44}
_NO_LAUNCH = ("empty", "new_empty", "_unsafe_view", "wait_tensor", "_wrap_tensor_autograd")


class Listing(TorchDispatchMode):
    """PyTorch's kernels, also those inside our ops. A launch moves each of its tensors once."""

    def __init__(self) -> None:
        super().__init__()
        self.launches: list[tuple[str, int]] = []

    def add(self, name: str, tensors: Iterable[Any]) -> None:
        distinct = {id(tensor): tensor for tensor in tensors if isinstance(tensor, Tensor)}.values()
        if distinct and not any(isinstance(tensor, FakeTensor) for tensor in distinct):  # DTensor works out shapes so
            self.launches.append((name, sum(tensor.nbytes for tensor in distinct)))

    def __torch_dispatch__(self, op: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if any(kind not in (Tensor, FakeTensor) for kind in types):
            return NotImplemented  # the subclass runs first, and its ops on local tensors come back here
        if op.namespace == "tp_triton":  # meta tensors would go to the op's fake
            with self:
                return op._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *arguments)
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
    return {"forward": listing.launches[:count], "backward": listing.launches[count:]}


class _Layer(nn.Module):
    """The first layer of a Llama, given what its model would give it."""

    def __init__(self, model: Any, tokens: int) -> None:
        super().__init__()
        self.layer, self.angles = model.model.layers[0], tuple(meta(1, tokens, model.config.head_dim) for _ in range(2))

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


def _mib(launches: list[Any]) -> str:
    return f"{sum(nbytes for _, nbytes in launches) / 2**20:,.0f}"


def totals(rows: list[Row]) -> str:
    header = ("pass", "our launches", "target", "DTensor TP's", "ours move, MiB", "DTensor TP's move, MiB")
    lines = []
    for row in rows:
        ours, theirs, target = row["ours"], row["dtensor"], (TARGETS | MODEL_TARGETS)[row["case"]]
        verdict = f"at most {target}: {'met' if len(ours) <= target else 'missed'}"
        lines.append((row["case"], len(ours), verdict, len(theirs), _mib(ours), _mib(theirs)))
    return results.table(header, lines)


def table(rows: list[Row]) -> str:
    lists = [
        (row["case"], who, ", ".join(f"{launch[0]} {_mib([launch])}" for launch in row[key]))
        for row in rows
        for key, who in (("ours", "ours"), ("dtensor", "DTensor TP"))
    ]
    return f"{totals(rows)}\n\n{results.table(('pass', 'layer', 'each launch, and its MiB'), lists)}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.layer_traffic", description=__doc__)
    parser.add_argument("--out", type=Path, help="the folder for layer-traffic.json")
    out, document = parser.parse_args().out, results.new("meta tensors", results.MODELS)
    document["rows"] = measure() + measure_model()
    if out:
        results.save(out / "layer-traffic.json", document)
    print(table(document["rows"]))


if __name__ == "__main__":
    main()
