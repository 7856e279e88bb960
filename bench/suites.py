"""The suites that one GPU can run. A case yields its row as soon as it has one, and again when it has added to it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import tp_triton as tp
from bench import layers, model_row
from bench.link import EmulatedLink, imaginary_mesh, nvlink_profile
from bench.overlap_row import PEER, Overlap
from bench.overlap_row import PLAIN as PLAIN_PEER
from bench.race import DTYPE, Contender, Rig, WrongResult, check, timings
from bench.results import Row
from bench.shapes import LayerCall, Shape, Sizes
from tp_triton.compute.matmul import PLAIN
from tp_triton.kernels.device import card_of
from tp_triton.kernels.launch import describe, launch_gemm
from tp_triton.kernels.tilings import defaults
from tp_triton.schedule import tables, transports

_UNCAPPED = {"NCCL's defaults": False, "NCCL's ring": True}  # whether all-reduces go round a ring too


@dataclass(frozen=True)
class Case:
    suite: str
    name: str
    tokens: int
    run: Callable[[Rig], Iterator[Row]]

    def __str__(self) -> str:
        return f"{self.name} at {self.tokens} tokens"

    def __call__(self, rig: Rig) -> Iterator[Row]:
        return ({"suite": self.suite, "case": self.name, "tokens": self.tokens} | row for row in self.run(rig))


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
    check("ours", *({"output": product} for product in (out, theirs, a.double() @ b.double())))
    row = timings(rig.time(contenders, graph=True))
    yield row | {"config": str(config), "tuned": bool(tuned), "tflops": round(2e-6 * m * n * k / row["ours_us"], 1)}


def _cublaslt(mlp: Any, x: Tensor) -> Tensor:
    hidden = torch._addmm_activation(mlp.fc1.bias, x, mlp.fc1.weight.T, use_gelu=True)
    return F.linear(hidden, mlp.fc2.weight, mlp.fc2.bias)


class _Shard:
    """The checked contenders for one rank's shard of an "mlp" or a "block"."""

    def __init__(self, layer: str, shape: Shape, tokens: int, train: bool, rig: Rig, plain_name: str) -> None:
        ours = layers.our_layer(layer, shape, shape.heads, device=rig.device, dtype=DTYPE)
        self.plain = partial(layers.plain_shard, layer, shape, shape.heads, ours)
        x, dy = rig.randn(2, *[1] * (layer == "block"), tokens, shape.hidden)
        self.step = partial(layers.step, x=x, dy=dy, train=train)
        self.exact = layers.step(self.plain(torch.float64), x.double(), dy.double(), train)()
        self.contenders: dict[str, Contender] = {plain_name: self.step(self.plain(DTYPE))}
        self.expected = self.contenders[plain_name]()
        with tp.explain() as trace:
            self.enter("ours", ours)
        self.choices = {"gemms": [f"{choice.config or choice.backend}: {choice.reason}" for choice in trace.gemms]}
        if (layer, shape.activation, shape.gated, train) == ("mlp", "gelu_tanh", False, False):
            self.enter("cublaslt", partial(_cublaslt, self.plain(DTYPE)))

    def enter(self, name: str, layer: Any) -> None:
        self.contenders[name] = self.step(layer)
        check(name, self.contenders[name](), self.expected, self.exact)


def against_eager_and_compiled(layer: str, shape: Shape, tokens: int, train: bool, rig: Rig) -> Iterator[Row]:
    shard = _Shard(layer, shape, tokens, train, rig, "eager")
    absent = {"absent": {"compile": "the case ended before it had compiled"}}
    yield timings(rig.time(shard.contenders, graph=False)) | shard.choices | absent
    torch.compiler.reset()  # or past eight shapes it would run eagerly, in silence
    # Inductor's own graphs could not be freed when we choose. The second timing puts every contender in one.
    how = {"backend": "eager"} if rig.dry_run else {"mode": "max-autotune-no-cudagraphs"}
    shard.step(compiled := shard.plain(DTYPE))()  # its first call makes the table of rotary angles
    compiled.compile(fullgraph=True, dynamic=False, **how)
    shard.enter("compile", compiled)
    yield (row := timings(rig.time(shard.contenders, graph=False)) | shard.choices)
    yield row | {"in_graph": timings(rig.time(shard.contenders, graph=True))}


@cache
def _copy_gbps(rig: Rig) -> float:
    """The card's memory bandwidth, as a large copy's bytes read and written."""
    source = rig.randn(2**12 if rig.dry_run else 2**29)
    us = rig.time({"copy": partial(torch.empty_like(source).copy_, source)}, graph=True)["copy"]
    return 2e-3 * source.nbytes / us


def decode(shape: Shape, tokens: int, rig: Rig) -> Iterator[Row]:
    shard = _Shard("mlp", shape, tokens, False, rig, "cublas")
    row: Row = timings(rig.time(shard.contenders, graph=True)) | shard.choices
    gbps = 1e-3 * (2 + shape.gated) * shape.hidden * shape.width * DTYPE.itemsize / row["ours_us"]
    yield row | {"bandwidth_share": round(gbps / _copy_gbps(rig), 3), "copy_gbps": round(_copy_gbps(rig))}


def emulated_overlap(call: LayerCall, mesh: Any, rig: Rig) -> Overlap:
    options = {"sequence_parallel": call.sequence_parallel, "device": rig.device, "dtype": DTYPE}
    ours = layers.our_layer(call.layer, call.shape, rig.sizes.heads, mesh, **options)
    link = EmulatedLink(call.shape.ranks, nvlink_profile(rig.device, call.shape.ranks))
    overlap = Overlap(call, ours, link, rig)
    for name, ring in _UNCAPPED.items():
        overlap.add_variant(name, link.uncapped(ring))
    overlap.add_variant(PEER, link.over_peer(rig.device, 2**20 if rig.dry_run else transports.settings()[1]))
    return overlap


def overlap_emulated(call: LayerCall, rig: Rig) -> Iterator[Row]:
    with imaginary_mesh(rig.device, call.shape.ranks) as mesh:
        overlap = emulated_overlap(call, mesh, rig)
        curve_us = sum(overlap.link.profile.link_us(message.kind, message.nbytes) for message in overlap.messages)
        row: Row = overlap.measure() | {"emulated": True, "curve_us": round(curve_us, 1)}
        for name, key in zip(_UNCAPPED, ("default_nccl_speedup", "ring_speedup")):
            row[key] = round(row["peers_us"][PLAIN_PEER] / row["variants_us"][name], 3)
        yield row
        others = {"serial_us": overlap.serial, "link_us": overlap.link_alone, "peer_us": overlap.variants[PEER]}
        in_graph = rig.time(overlap.contenders | others, graph=True)
        link_us, apart = in_graph["link_us"], {name: in_graph.pop(name) for name in others}
        yield row | {"in_graph": timings(in_graph) | apart}
        if not rig.dry_run and abs(link_us - curve_us) > 0.05 * curve_us + 10 * len(overlap.messages):
            raise WrongResult(f"the emulated link took {link_us} us, where the curve says {curve_us:.0f}")


def cases(sizes: Sizes, shape: Shape, tokens: int, sequence_parallel: bool = False) -> list[Case]:
    """All that is timed of one shape at one token count."""
    found, t, s = [], tokens, shape
    if t in sizes.tokens and not sequence_parallel:
        # fc1: forward, its input's gradient and its weight's
        products = {"NT": (t, s.width, s.hidden), "NN": (t, s.hidden, s.width), "TN": (s.width, s.hidden, t)}
        for layout, (m, n, k) in products.items():
            found.append(Case("gemm", f"{m}x{n}x{k} {layout}", t, partial(gemm, m, n, k, layout)))
        for train, what in enumerate(("forward", "forward + backward")):
            for suite, layer in (("mlp", "mlp"), ("layer", "block"))[: 1 + bool(s.heads)]:
                run = partial(against_eager_and_compiled, layer, s, t, bool(train))
                found.append(Case(suite, f"{s.name} {what}", t, run))
    if t in sizes.decode_tokens and not sequence_parallel:
        found.append(Case("decode", s.name, t, partial(decode, s, t)))
    for call in sorted(sizes.layer_calls(), key=lambda call: (call.train, call.layer != "mlp")):
        if (call.shape, call.tokens, call.sequence_parallel) == (s, t, sequence_parallel):
            found.append(Case("overlap-emulated", call.name, t, partial(overlap_emulated, call)))
    for step in sizes.model_calls():
        if (step.shape.name, step.tokens) == (s.name, t) and not sequence_parallel:
            found.append(Case("model-emulated", step.name, t, partial(model_row.emulated, step)))
    return found
