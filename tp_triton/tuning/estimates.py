"""A transformer layer's memory, traffic and time on one rank, modelled from the ops that it runs."""

from math import prod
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


def _stacks(shard: Shard) -> int:
    """The elements of a rank's experts in one layer."""
    return 3 * shard.sizes.experts.number * shard.widths()[2] * shard.sizes.hidden if shard.sizes.experts else 0


def _stacked_factors(shard: Shard) -> int:
    """The elements of LoRA's factors on the experts, which are replicated. Gate and up share twice the rank."""
    if not (shard.lora and shard.sizes.experts and shard.adapts_experts()):
        return 0
    return shard.sizes.experts.number * shard.lora.rank * (3 * shard.sizes.hidden + 5 * shard.sizes.intermediate)


def _summed_bytes(shard: Shard) -> int:
    """Of the gradients of the replicated factors, which one all-reduce a layer sums in fp32."""
    whole = shard.sizes.hidden * sum(rank for rank, _ in _adapters(shard)) + _stacked_factors(shard)
    return 4 * whole if shard.ranks > 1 else 0


def bytes_per_layer(shard: Shard, tokens: int) -> int:
    """What a rank sends on a ring, forward and backward."""
    sent = profiles.ring_bytes("all_reduce", _summed_bytes(shard), shard.ranks)
    for work in map(shard.work, shard.layers()):
        for step in (step for stage in (*work.forward(), *work.backward()) for step in stage.steps):
            if isinstance(step, Send):
                nbytes = work.message_bytes(step.kind, shard.padded(tokens), step.width)
                sent += profiles.ring_bytes(step.kind, nbytes, shard.ranks)
    return round(sent + profiles.ring_bytes("all_gather", _gathered_bytes(shard, tokens), shard.ranks))


def _gathered_bytes(shard: Shard, tokens: int) -> int:
    """Under sequence parallelism, latent attention's input is gathered outside any pipeline."""
    is_gathered = shard.sizes.latent and shard.sequence_parallel
    return shard.padded(tokens) * shard.sizes.hidden * shard.dtype.itemsize if is_gathered else 0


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
    narrow = 2 * q + 2 * kv + firsts
    if mixture := sizes.experts:
        shared = shard.work("block").widths[-1]
        matrices += _stacks(shard) + sizes.hidden * (3 * (shared - inner) + mixture.number + mixture.shared_gate)
        biases += (mixture.number * (1 + sizes.hidden + firsts) - sizes.hidden - firsts) * sizes.bias
        narrow += (mixture.top_k - 1) * firsts + 2 * shared + 8 * mixture.top_k // itemsize
    if latent := sizes.latent:
        own = [weight for layer in shard.projections() for weight in shard.work(layer).weights()]
        matrices += sum(map(prod, own)) + sizes.hidden * (latent.replicated - q - 2 * held_kv)
        narrow += 2 * own[0].outputs + 2 * latent.replicated - q - kv
    weights = (matrices + biases + norms * (1 + (sizes.norm == "layer")) * sizes.hidden) * itemsize
    # Each norm's input, and the two that the GEMMs read; then Q, K, V and attention's output, and the pre-activations.
    full_width, tokens = norms + 2 - (sizes.residual == "parallel"), shard.padded(tokens)
    held = tokens // shard.work("mlp").slices
    lora = {}
    if shard.lora:  # a frozen layer's input is kept only for an adapter
        qkv, mlp = any(shard.work("column").adapters), any(shard.work("mlp").adapters[:-1]) or mixture is not None
        full_width, narrow = full_width - 2 + qkv + mlp, narrow + sum(padded(rank) for rank, _ in _adapters(shard))
        factors = sum(rank * sum(weight) for rank, weight in _adapters(shard)) + _stacked_factors(shard)
        lora = {"layer_adapters": 4 * factors}
    saved = (held * full_width * sizes.hidden + tokens * narrow + _stacks(shard) * shard.adapts_experts()) * itemsize
    embedding = cdiv(sizes.vocab, shard.ranks) * sizes.hidden * itemsize
    return {"layer_weights": weights, "layer_saved": saved, "model_weights": sizes.layers * weights + embedding} | lora


def logits_bytes(shard: Shard, tokens: int, fused_loss: bool) -> int:
    """The largest tensor of logits that a rank holds in a training step. transformers' loss takes them in fp32."""
    if not fused_loss:
        return tokens * shard.sizes.vocab * 4
    rows = max(plan_loss(tokens, shard.sizes.hidden, 1, None)[0])
    return rows * cdiv(shard.sizes.vocab, shard.ranks) * shard.dtype.itemsize


def _outside_us(shard: Shard, tokens: int, profile: Profile, backward: bool) -> float:
    """Of the work outside the ops' pipelines."""
    sizes, work = shard.sizes, shard.work("mlp")
    kernels = _NORMS_AND_ADDS[sizes.residual][backward]
    kernels += (_BRANCH_NORMS[backward] if sizes.branch_norms else ()) + (_SCALES[backward] if sizes.scale != 1 else ())
    us = sum(cost.elementwise_us(work.norm(tensors), tokens, profile) for tensors in kernels)
    if shard.adapts_experts():  # the weights are read and written, or their gradients read for each factor
        us += cost.elementwise_us(Elementwise(2 * _stacks(shard) * work.itemsize), 1, profile)
    if sizes.latent:
        sides = tokens, sizes.latent.replicated, sizes.hidden
        us += (1 + backward) * cost.gemm_us(*sides, work.itemsize, profile.sms, profile)
    if (gathered := _gathered_bytes(shard, tokens)) and not backward:
        us += profile.link_us("all_gather", gathered)
    return us


def as_run(work: Work, plan: schedule.Schedule, tokens: int, profile: Profile) -> tuple[Work, list[int], Profile]:
    """The arguments of the cost model for that schedule."""
    own, machine = plan.way.of(work, tokens, profile)
    return own, [size * work.slices for size in plan.sizes], machine


def forward(shard: Shard, tokens: int, profile: Profile) -> dict[str, Any]:
    """All but the attention core, whose time depends on the sequence's length. The timeline starts after it.

    `serial_ms` is for one chunk on the process group, whichever transport the schedule takes.
    """
    tokens, works = shard.padded(tokens), [shard.work(layer) for layer in shard.layers()]
    outside_us = _outside_us(shard, tokens, profile, backward=False)
    plans = [schedule.plan(work, tokens // work.slices, shard.chunks, profile) for work in works]
    runs = [as_run(work, plan, tokens, profile) for work, plan in zip(works, plans)]
    serial = [span for own, _, machine in runs for span in cost.timeline(own, (tokens,), machine)]
    busy = {name: sum(s.end_us - s.start_us for s in serial if s.stream == name) for name in ("compute", "link")}
    spans: list[cost.Span] = []
    for run in runs[len(shard.projections()) :]:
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
    outside_us, overlapped_us = _outside_us(shard, tokens, profile, backward=True), 0.0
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
