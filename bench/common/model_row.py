"""One row of a model suite: a step of a whole Hugging Face model, ours beside a peer that runs eager and compiled."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

import tp_triton as tp
from bench.common import layers, llama
from bench.common.link import EmulatedLink, imaginary_mesh, nvlink_profile
from bench.common.race import DTYPE, Contender, Results, Rig, WrongResult, slowest, timings, unless_it_fails
from bench.common.results import Row
from bench.common.shapes import LORA_TRAINING, ModelCall
from tp_triton.comm.groups import locate, substitute
from tp_triton.comm.link import Link
from tp_triton.ops import head_loss
from tp_triton.sharding import local
from tp_triton.verification import rounding


def _step(model: Any, call: ModelCall, ids: Tensor, compiled: dict[str, Any] | None = None) -> Contender:
    """A training step returns the first norm's gradient, or the first adapter's A's.

    Either is whole on every rank, and depends on all the rest.
    """
    forward, layer = model.train(call.step.endswith("training step")), model.model.layers[0]
    first = layer.self_attn.q_proj.lora_A.default if call.step == LORA_TRAINING else layer.input_layernorm
    if compiled is not None:
        forward = torch.compile(model, dynamic=False, **compiled)

    def train() -> Results:
        loss = forward(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        gradient = local(first.weight.grad)
        model.zero_grad()
        return {"loss": local(loss.detach()), "gradient": layers.finished(gradient)}

    @torch.no_grad()
    def prefill() -> Results:
        return {"logits": layers.finished(forward(input_ids=ids, use_cache=True, logits_to_keep=1).logits)}

    @torch.no_grad()
    def decode() -> Results:
        cache = copy.copy(filled)  # a step puts new tensors in the cache's layers, and leaves the old ones as they are
        cache.layers = [copy.copy(layer) for layer in filled.layers]
        return {"logits": layers.finished(forward(input_ids=ids[:, -1:], past_key_values=cache).logits)}

    if call.step == "decode step":
        with torch.no_grad():
            filled = model(input_ids=ids[:, :-1], use_cache=True, logits_to_keep=1).past_key_values
    return {"prefill": prefill, "decode step": decode}.get(call.step, train)


def rows(call: ModelCall, mesh: DeviceMesh, rig: Rig, real: bool) -> Iterator[Row]:
    """The row before the peer is compiled, and after. On `real` ranks the peer is transformers' own."""
    sizes, trains = rig.sizes, call.step.endswith("training step")
    dense = llama.dense(call.shape, sizes.model_layers, sizes.vocab, rig.device, DTYPE)
    dense = llama.adapted(dense) if call.step == LORA_TRAINING else dense
    count = call.tokens if call.step == "decode step" else call.tokens // sizes.sequence
    known = sizes.vocab if real else sizes.vocab // mesh.size()  # imaginary ranks hold no embeddings
    ids = torch.randint(known, (count, sizes.sequence), generator=torch.Generator().manual_seed(0)).to(rig.device)
    by_hand = llama.by_hand(dense, mesh)
    plain, exact = _step(by_hand, call, ids)(), _step(copy.deepcopy(by_hand).float(), call, ids)()
    contenders: dict[str, Contender] = {}
    weights: dict[str, int] = {}

    def enter(name: str, model: Any, compiled: dict[str, Any] | None = None) -> Any:
        contender = _step(model, call, ids, compiled)
        for what, result in contender().items():
            if not (verdict := rounding.judge(result, plain[what], exact[what], DTYPE)).passed:
                raise WrongResult(f"the {what} of {name} is off: {verdict}")
        contenders[name], weights[name] = contender, sum(local(p).nbytes for p in model.parameters())
        return model

    def measure() -> Row:
        entered = {name: contender for name, contender in contenders.items() if name not in absent}
        times = slowest(rig.time(entered, graph=False), group)
        peaks = {name: weights[name] + rig.peak_bytes(contender) for name, contender in entered.items()}
        own = {name: times.pop(name) for name in ("default options", "sequence parallel") if name in times}
        return timings(times) | {"options_us": own, "peak_bytes": slowest(peaks, group), "absent": dict(absent)}

    group = mesh.get_group() if real else None
    options: dict[str, dict[str, Any]] = {"ours": dict(fused_loss=trains)}
    options |= {"default options": {}} if trains else {}
    if real and call.step != "decode step":  # imaginary ranks would give the other slices of the tokens wrong values
        options["sequence parallel"] = options["ours"] | dict(sequence_parallel=True)
    for name, chosen in options.items():
        enter(name, tp.parallelize(copy.deepcopy(dense), mesh, **chosen))
    peer = unless_it_fails(lambda: enter("eager", llama.by_transformers(dense, mesh) if real else by_hand), group)
    dense = by_hand = None
    absent = dict.fromkeys(("eager", "compile"), peer) if isinstance(peer, str) else {}
    if absent:
        yield measure()
        return
    yield measure() | {"absent": {"compile": "the case ended before it had compiled"}}
    torch.compiler.reset()
    how = {"backend": "eager"} if rig.dry_run else {"mode": "max-autotune-no-cudagraphs"}
    if isinstance(fault := unless_it_fails(lambda: enter("compile", peer, how), group), str):
        absent["compile"] = fault
    yield measure()


@contextmanager
def targets_on_this_rank() -> Iterator[None]:
    """The imaginary ranks repeat this one's logits, so each would report the target's, and it must count once."""
    combine = head_loss.combine

    def counted_once(link: Link, statistics: Tensor, normaliser: Tensor | None) -> Tensor:
        statistics[:, 2].div_(link.ranks)
        return combine(link, statistics, normaliser)

    with mock.patch.object(head_loss, "combine", counted_once):
        yield


def emulated(call: ModelCall, rig: Rig) -> Iterator[Row]:
    """This GPU as the first of the ranks."""
    with imaginary_mesh(rig.device, call.shape.ranks) as mesh:
        link = EmulatedLink(mesh.size(), nvlink_profile(rig.device, mesh.size()))
        with substitute(locate(mesh)[0], link), targets_on_this_rank():
            for row in rows(call, mesh, rig, real=False):
                yield row | {"ranks": mesh.size(), "emulated": True}
