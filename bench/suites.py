"""The suites that one GPU can run. A case yields its row as soon as it has one, and again when it has added to it."""

from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import tp_triton as tp
from bench import layers
from bench.link import EmulatedLink, imaginary_mesh
from bench.overlap_row import Overlap
from bench.race import DTYPE, Contender, Rig, WrongResult, check, timings
from bench.results import Row
from bench.shapes import Shape, Sizes
from tp_triton.compute.matmul import PLAIN
from tp_triton.kernels.device import card_of
from tp_triton.kernels.launch import describe, launch_gemm
from tp_triton.kernels.tilings import defaults
from tp_triton.nn.base import ParallelModule
from tp_triton.schedule import profiles, tables


class Case(NamedTuple):
    name: str
    tokens: int
    run: Callable[[Rig], Iterator[Row]]

    def __str__(self) -> str:
        return f"{self.name} at {self.tokens} tokens"


def gemm(m: int, n: int, k: int, layout: str, rig: Rig) -> Iterator[Row]:
    """Our kernel, even where a table would give the product to cuBLAS."""
    a = rig.randn(m, k) if layout[0] == "N" else rig.randn(k, m).T
    b = rig.randn(1, k, n)[0] if layout[1] == "N" else rig.randn(1, n, k)[0].T
    out, theirs = a.new_full((m, n), torch.nan), a.new_empty((m, n))
    problem, card = describe(a, b, PLAIN), card_of(rig.device)
    tuned = tables.loaded().gemm(card, problem)
    config = tuned[0].config if tuned else defaults(problem, card, card.sms)[0]
    contenders: dict[str, Callable[[], object]] = {
        "ours": partial(launch_gemm, a, b, out, PLAIN, None, problem, config, card.sms),
        "cublas": partial(torch.mm, a, b, out=theirs),
    }
    for call in contenders.values():
        call()
    check("ours", [out], [theirs], [a.double() @ b.double()])
    row = timings(rig.time(contenders, graph=True))
    yield row | {"config": str(config), "tuned": bool(tuned), "tflops": round(2e-6 * m * n * k / row["ours_us"], 1)}


def _cublaslt(mlp: Any, x: Tensor) -> Tensor:
    hidden = torch._addmm_activation(mlp.fc1.bias, x, mlp.fc1.weight.T, use_gelu=True)
    return F.linear(hidden, mlp.fc2.weight, mlp.fc2.bias)


def _shard(
    shape: Shape, tokens: int, train: bool, rig: Rig, plain_name: str, compiled: bool
) -> tuple[dict[str, Contender], Row]:
    """The checked contenders for one rank's shard of an MLP, and what ours chose."""
    ours = layers.our_layer("mlp", shape, device=rig.device, dtype=DTYPE)
    plain = layers.plain_layer("mlp", shape, 1, layers.shard_state(ours, DTYPE))
    x, dy = rig.randn(2, tokens, shape.hidden)

    def step(layer: Any, dtype: torch.dtype = DTYPE) -> Contender:
        return layers.training(layer, x.to(dtype), dy.to(dtype)) if train else layers.inference(layer, x.to(dtype))

    contenders = {"ours": step(ours), plain_name: step(plain)}
    if compiled:
        torch.compiler.reset()  # or past eight shapes it would run eagerly, in silence
        backend = "eager" if rig.rehearsal else "inductor"
        contenders["compile"] = step(torch.compile(plain, fullgraph=True, dynamic=False, backend=backend))
    if shape.activation == "gelu_tanh" and not shape.gated and not train:
        contenders["cublaslt"] = step(partial(_cublaslt, plain))
    expected, exact = contenders[plain_name](), step(deepcopy(plain).double(), torch.float64)()
    with tp.explain() as trace:
        for name, contender in contenders.items():
            check(name, contender(), expected, exact)
    return contenders, {"gemms": [f"{choice.config or choice.backend}: {choice.reason}" for choice in trace.gemms]}


def mlp(shape: Shape, tokens: int, train: bool, rig: Rig) -> Iterator[Row]:
    contenders, choices = _shard(shape, tokens, train, rig, "eager", compiled=True)
    yield (row := timings(rig.time(contenders, graph=False)) | choices)
    yield row | {"in_graph": timings(rig.time(contenders, graph=True))}


@cache
def _copy_gbps(rig: Rig) -> float:
    """The card's memory bandwidth, as a large copy's bytes read and written."""
    source = rig.randn(2**12 if rig.rehearsal else 2**29)
    us = rig.time({"copy": partial(torch.empty_like(source).copy_, source)}, graph=True)["copy"]
    return 2e-3 * source.nbytes / us


def decode(shape: Shape, tokens: int, rig: Rig) -> Iterator[Row]:
    contenders, choices = _shard(shape, tokens, False, rig, "cublas", compiled=False)
    row = timings(rig.time(contenders, graph=True))
    gbps = 1e-3 * (2 + shape.gated) * shape.hidden * shape.stripe * DTYPE.itemsize / row["ours_us"]
    yield row | choices | {"bandwidth_share": round(gbps / _copy_gbps(rig), 3), "copy_gbps": round(_copy_gbps(rig))}


def emulated_overlap(layer: str, shape: Shape, tokens: int, mesh: Any, rig: Rig) -> Overlap:
    """Whatever link this card is assumed to have, the layer schedules for the one that is emulated."""
    ours = layers.our_layer(layer, shape, rig.sizes.heads, mesh, device=rig.device, dtype=DTYPE)
    nvlink = profiles.preset("nvlink", shape.ranks)
    curves: dict[str, Any] = {name: getattr(nvlink, name) for name in ("source", "all_reduce", "scatter")}
    profile = replace(profiles.decode(ours.profile), confirmed=(), **curves)
    for module in ours.modules():
        if isinstance(module, ParallelModule):
            module.profile = profile.encode()
    return Overlap(layer, shape, tokens, ours, EmulatedLink(mesh.get_group(), profile), rig, exact_link=None)


def overlap_emulated(layer: str, shape: Shape, tokens: int, rig: Rig) -> Iterator[Row]:
    with imaginary_mesh(rig.device, shape.ranks) as mesh:
        overlap = emulated_overlap(layer, shape, tokens, mesh, rig)
        curve_us = overlap.messages * profiles.preset("nvlink", shape.ranks).link_us("all_reduce", overlap.x.nbytes)
        row = overlap.measure() | {"emulated": True, "curve_us": round(curve_us, 1)}
        yield row
        in_graph = rig.time(overlap.contenders | {"link": overlap.link_alone}, graph=True)
        link_us = in_graph.pop("link")
        yield row | {"in_graph": timings(in_graph) | {"link_us": link_us}}
        if not rig.rehearsal and abs(link_us - curve_us) > 0.05 * curve_us + 10 * overlap.messages:
            raise WrongResult(f"the emulated link took {link_us} us, where the curve says {curve_us:.0f}")


def cases(suite: str, sizes: Sizes) -> list[Case]:
    if suite == "overlap-emulated":
        return [
            Case(f"{s.name} {layer}", t, partial(overlap_emulated, layer, s, t)) for layer, s, t in sizes.overlaps()
        ]
    if suite == "decode":
        return [Case(s.name, t, partial(decode, s, t)) for t in sizes.decode_tokens for s in sizes.shapes]
    found = []
    for t, s in ((t, s) for t in sizes.tokens for s in sizes.shapes):
        if suite == "mlp":
            for train, what in enumerate(("forward", "forward + backward")):
                found.append(Case(f"{s.name} {what}", t, partial(mlp, s, t, bool(train))))
        else:  # fc1: forward, its input's gradient and its weight's
            products = {"NT": (t, s.stripe, s.hidden), "NN": (t, s.hidden, s.stripe), "TN": (s.stripe, s.hidden, t)}
            for layout, (m, n, k) in products.items():
                found.append(Case(f"{m}x{n}x{k} {layout}", t, partial(gemm, m, n, k, layout)))
    return found
