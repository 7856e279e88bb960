"""A transformer layer's memory, traffic and time on one rank, modelled from the ops that it runs."""

from typing import Any

from tp_triton.kernels.config import cdiv
from tp_triton.kernels.lora import padded
from tp_triton.nn.heads import Heads
from tp_triton.schedule import chunks as schedule
from tp_triton.schedule import cost, profiles
from tp_triton.schedule.loss import plan_loss
from tp_triton.schedule.profiles import Profile
from tp_triton.schedule.work import Elementwise, Gemm, Send, Work
from tp_triton.tuning.shard import Shard

# The kernels outside the ops' pipelines, forward and backward, each as the full-width tensors that it reads and writes.
_NORMS_AND_ADDS = {
    "pre-norm": ((2,), (4,)),  # the first norm, whose backward kernel adds the residual's gradient
    "parallel": ((2, 2, 3, 3), (4, 4)),
    "post-norm": ((4, 4), (3, 3, 3, 3)),
}
_BRANCH_NORMS, _SCALES = ((2, 2, 2, 2), (3, 3)), ((2, 2), (2, 2))


def _adapters(shard: Shard) -> list[tuple[int, Gemm]]:
    """The rank of each, with the shard of the weight that it adapts."""
    works = map(shard.work, shard.layers())
    return [(rank, weight) for work in works for rank, weight in zip(work.adapters, work.weights()) if rank]


def _summed_bytes(shard: Shard) -> int:
    """Of the gradients of the factors that all ranks hold whole, which one all-reduce a layer sums in fp32."""
    return 4 * shard.sizes.hidden * sum(rank for rank, _ in _adapters(shard)) if shard.ranks > 1 else 0


def bytes_per_layer(shard: Shard, tokens: int) -> int:
    """What a rank sends on a ring, forward and backward."""
    sent = profiles.ring_bytes("all_reduce", _summed_bytes(shard), shard.ranks)
    for work in map(shard.work, shard.layers()):
        for step in (step for stage in (*work.forward(), *work.backward()) for step in stage.steps):
            if isinstance(step, Send):
                nbytes = work.message_bytes(step.kind, shard.padded(tokens), step.width)
                sent += profiles.ring_bytes(step.kind, nbytes, shard.ranks)
    return round(sent)


def memory(shard: Shard, tokens: int) -> dict[str, int]:
    """Bytes on the fullest rank: a layer's weights, and what it keeps for backward."""
    sizes, (q, kv, inner), itemsize = shard.sizes, shard.widths(), shard.dtype.itemsize
    held_kv = (
        kv if Heads.of(sizes.heads, sizes.kv_heads, shard.ranks, 0).kv_sharded else sizes.kv_heads * sizes.head_dim
    )
    firsts, norms = inner * (1 + sizes.gated), 4 if sizes.branch_norms else 2
    matrices = sizes.hidden * (2 * q + 2 * held_kv + firsts + inner)
    qkv_biases = (sizes.heads + 2 * sizes.kv_heads) * sizes.head_dim if sizes.packed_qkv else q + 2 * held_kv
    biases = (qkv_biases + firsts + 2 * sizes.hidden) * sizes.bias
    weights = (matrices + biases + norms * (1 + (sizes.norm == "layer")) * sizes.hidden) * itemsize
    # Each norm's input, and the two that the GEMMs read; then Q, K, V and attention's output, and the pre-activations.
    full_width, tokens = norms + 2 - (sizes.residual == "parallel"), shard.padded(tokens)
    held = tokens // shard.work("mlp").slices
    narrow, lora = 2 * q + 2 * kv + firsts, {}
    if shard.lora:  # a frozen layer's input is kept only for an adapter
        qkv, mlp = (any(ranks) for ranks in (shard.work("column").adapters, shard.work("mlp").adapters[:-1]))
        full_width, narrow = full_width - 2 + qkv + mlp, narrow + sum(padded(rank) for rank, _ in _adapters(shard))
        lora = {"layer_adapters": 4 * sum(rank * sum(weight) for rank, weight in _adapters(shard))}
    saved = (held * full_width * sizes.hidden + tokens * narrow) * itemsize
    embedding = cdiv(sizes.vocab, shard.ranks) * sizes.hidden * itemsize
    return {"layer_weights": weights, "layer_saved": saved, "model_weights": sizes.layers * weights + embedding} | lora


def logits_bytes(shard: Shard, tokens: int, fused_loss: bool) -> int:
    """The largest tensor of logits that a rank holds in a training step. transformers' loss takes them in fp32."""
    if not fused_loss:
        return tokens * shard.sizes.vocab * 4
    rows = max(plan_loss(tokens, shard.sizes.hidden, 1, None)[0])
    return rows * cdiv(shard.sizes.vocab, shard.ranks) * shard.dtype.itemsize


def _elementwise_us(shard: Shard, tokens: int, profile: Profile, backward: bool) -> float:
    sizes, work = shard.sizes, shard.work("mlp")
    kernels = _NORMS_AND_ADDS[sizes.residual][backward]
    kernels += (_BRANCH_NORMS[backward] if sizes.branch_norms else ()) + (_SCALES[backward] if sizes.scale != 1 else ())
    return sum(cost.elementwise_us(work.norm(tensors), tokens, profile) for tensors in kernels)


def as_run(work: Work, plan: schedule.Schedule, tokens: int, profile: Profile) -> tuple[Work, list[int], Profile]:
    """The arguments of the cost model for that schedule."""
    own, machine = plan.way.of(work, tokens, profile)
    return own, [size * work.slices for size in plan.sizes], machine


def forward(shard: Shard, tokens: int, profile: Profile) -> dict[str, Any]:
    """All but the attention core, whose time depends on the sequence's length. The timeline starts after it.

    `serial_ms` is for one chunk on the process group, whichever transport the schedule takes.
    """
    tokens, works = shard.padded(tokens), [shard.work(layer) for layer in shard.layers()]
    outside_us = _elementwise_us(shard, tokens, profile, backward=False)
    plans = [schedule.plan(work, tokens // work.slices, shard.chunks, profile) for work in works]
    runs = [as_run(work, plan, tokens, profile) for work, plan in zip(works, plans)]
    serial = [span for own, _, machine in runs for span in cost.timeline(own, (tokens,), machine)]
    busy = {name: sum(s.end_us - s.start_us for s in serial if s.stream == name) for name in ("compute", "link")}
    spans: list[cost.Span] = []
    for run in runs[1:]:
        start = max((span.end_us for span in spans), default=0.0)
        timeline = cost.timeline(*run)
        spans += [span._replace(start_us=start + span.start_us, end_us=start + span.end_us) for span in timeline]
    return {
        "compute_ms": (outside_us + busy["compute"]) / 1e3,
        "link_ms": busy["link"] / 1e3,
        "serial_ms": (outside_us + sum(cost.total_us(work, (tokens,), profile) for work in works)) / 1e3,
        "overlapped_ms": (outside_us + sum(cost.total_us(*run) for run in runs)) / 1e3,
        "ops": list(shard.layers()),
        "chunks": runs[-1][1],
        "transports": ["peer" if plan.way.peer else "nccl" for plan in plans],
        "reason": plans[-1].reason,
        "timeline": [span._asdict() for span in spans],
    }


def backward(shard: Shard, tokens: int, profile: Profile) -> dict[str, float]:
    """Of the same parts, with every weight trained, or else with LoRA's factors."""
    tokens, works = shard.padded(tokens), [shard.work(layer) for layer in shard.layers()]
    outside_us, overlapped_us = _elementwise_us(shard, tokens, profile, backward=True), 0.0
    if summed := _summed_bytes(shard):  # they are gathered into one tensor, which is copied and then sent
        outside_us += 2 * cost.elementwise_us(Elementwise(2 * summed), 1, profile)
        outside_us += profile.link_us("all_reduce", summed)
    for work in works:
        plan = schedule.plan_backward(work, tokens // work.slices, shard.chunks, profile)
        overlapped_us += cost.total_us(*as_run(work, plan, tokens, profile), beside=plan.beside)
    return {
        "serial_ms": (outside_us + sum(cost.total_us(work, (tokens,), profile, beside=0) for work in works)) / 1e3,
        "overlapped_ms": (outside_us + overlapped_us) / 1e3,
    }
