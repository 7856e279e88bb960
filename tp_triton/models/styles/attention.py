"""The style of a model's own attention module: its projections, and the counts that its forward goes by."""

from functools import partial
from typing import Any

from torch import nn

from tp_triton.models import families
from tp_triton.models.plan import COUNTS, Attention, join
from tp_triton.models.runtime import seeds
from tp_triton.models.runtime.attention import HeadShare, LocalConfig, ShardedAttention, SharedKey
from tp_triton.models.runtime.layers import OutProjection, Projection
from tp_triton.models.styles import head_parameters, linear
from tp_triton.models.styles.assignment import HeadAssignment
from tp_triton.models.styles.input_width import takes_width_from_input
from tp_triton.models.surgery import Surgery
from tp_triton.models.tracing import arguments_of
from tp_triton.nn.base import check_sizes


def shard(surgery: Surgery, name: str, style: Attention) -> None:
    module, paths, out = surgery.get(name), [join(name, key) for key in style.qkv], join(name, style.out)
    width, widths = linear.features(surgery, out)[0], [linear.features(surgery, path)[1] for path in paths]
    size = _head_dim(surgery, name, style, width)
    if (found := head_counts(widths, width, size, style.interleaved)) is None:
        raise ValueError(
            f"{name} projects to {widths} features and back from {width}, which are not Q, K and V in heads of {size}"
        )
    count, kv_count = found
    assignment = HeadAssignment(
        count, kv_count, count // kv_count if len(paths) == 1 else 1, surgery.ranks, surgery.rank
    )
    for path, layout in zip(paths, _layouts(widths, assignment, size, style.interleaved)):
        linear.replace(surgery, path, partial(Projection, **layout))
    units = count // assignment.together
    row = linear.replace(surgery, out, partial(OutProjection, units, width // units), row=True)
    for gate in (join(name, key) for key in style.gates):
        if (features := linear.features(surgery, gate)[1]) % count:
            raise ValueError(f"{gate} has {features} outputs, which do not divide among {count} heads")
        linear.replace(surgery, gate, partial(Projection, heads=units, head_dim=features // units))
    if style.latent:
        latent = linear.features(surgery, paths[-1])[0]
        surgery.mix_in(join(name, style.latent), SharedKey, tp_latent=latent, tp_key_group=surgery.group)
    for key in style.dropout:
        if isinstance(surgery.get(join(name, key)), nn.Dropout):
            surgery.kept.add(join(name, key))
    head_parameters.share(surgery, name, style, assignment, size)

    counts = _local_counts(name, module, style, assignment, width // count)
    known, own = families.is_builtin(module) or surgery.is_verified(name), assignment.heads()
    narrows = not known and linear.features(surgery, paths[0])[0] == width
    narrows = narrows and takes_width_from_input(module, style, count)
    share = HeadShare(
        surgery.group, count, own.q_start, own.q_stop - own.q_start, assignment.together,
        cached=0 if style.latent else len(assignment.keys()), style=style, known=known,
        arguments=tuple(arguments_of(module)), width=len(assignment.queries()) * width // count * narrows,
    )  # fmt: skip
    surgery.mix_in(
        name, ShardedAttention, tp_share=share, tp_attention_class=type(module), tp_out=[surgery.layers[row]],
        tp_with_own_seed=seeds.uncompiled(seeds.with_own_seed), **counts,
    )  # fmt: skip


def _head_dim(surgery: Surgery, name: str, style: Attention, width: int) -> int:
    size: Any = surgery.get(join(name, style.head_dim)) if isinstance(style.head_dim, str) else style.head_dim
    counts = [surgery.get(join(name, key)) for key, meaning in style.counts.items() if meaning == "heads"]
    if size is None and counts:
        check_sizes(heads=counts[0])
        size = width // counts[0]
    check_sizes(head_dim=size)
    return size


def head_counts(widths: list[int], width: int, size: int, interleaved: bool) -> tuple[int, int] | None:
    """Query and KV heads, from the projections' outputs and the output projection's inputs. None if they don't fit.

    With three layers, `size` is that of K's heads. Q's may be wider, to hold a gate, and V's may differ.
    """
    if len(widths) == 3:
        kv_count = widths[1] // size
        count = kv_count * width // widths[2]
        fits = kv_count * size == widths[1] and count * widths[2] == kv_count * width and kv_count > 0
        fits = fits and widths[2] % kv_count == 0 and widths[0] % (count * size) == 0
    elif len(widths) == 2:
        count = kv_count = width // size
        fits = count * size == width and widths[0] % count == widths[1] % count == 0
        fits = fits and (interleaved or widths[1] == 2 * width)
    else:
        count, kv_count = width // size, (sum(widths) - width) // (2 * size)
        fits = count * size == width and widths == [(count + 2 * kv_count) * size]
    return (count, kv_count) if fits and count >= kv_count > 0 and count % kv_count == 0 else None


def _layouts(widths: list[int], assignment: HeadAssignment, size: int, interleaved: bool) -> list[dict[str, Any]]:
    """For each projection, `Projection`'s keywords."""
    count, kv_count = assignment.query_count, assignment.kv_count
    queries = dict(heads=count, head_dim=widths[0] // count)
    if len(widths) == 3:
        return [queries, *(dict(heads=kv_count, head_dim=w // kv_count, serves=assignment.heads()) for w in widths[1:])]
    last: dict[str, Any] = dict(heads=kv_count, head_dim=widths[-1] // kv_count)
    if not interleaved and count == kv_count:
        last = dict(heads=count, head_dim=size, parts=widths[-1] // (count * size))
    elif not interleaved:
        last["sections"] = (assignment.together * size, size, size)
    return [queries, last] if len(widths) == 2 else [last]


def counts_heads(key: str, value: Any) -> bool:
    """Whether an attribute looks like a number of heads."""
    return type(value) is int and "head" in key and not any(word in key for word in ("dim", "size", "width"))


def _local_counts(
    name: str, module: nn.Module, style: Attention, assignment: HeadAssignment, size: int
) -> dict[str, Any]:
    """A forward that still went by the whole head count could cut this rank's heads smaller, with no error."""
    for key, value in vars(module).items():
        whole = counts_heads(key, value) and value in (assignment.query_count, assignment.kv_count)
        if whole and key not in (*style.counts, style.head_dim):
            raise ValueError(f"{join(name, key)}={value} looks like a head count: list it in the plan's 'counts'")
    queries, keys = len(assignment.queries()), len(assignment.keys())
    local = dict(zip(COUNTS, (queries, keys, queries // keys, queries * size)))
    own: dict[str, Any] = {}
    of_config: dict[str, int] = {}
    for key, meaning in style.counts.items():
        owner, _, attribute = key.rpartition(".")
        holder = getattr(module, "config", None) if owner == "config" else None if owner else module
        if meaning not in local or not hasattr(holder, attribute):
            raise ValueError(f"'counts' must map attributes of {name} to one of {COUNTS}, not {key!r} to {meaning!r}")
        (of_config if owner else own)[attribute] = local[meaning]
    return own | {"config": LocalConfig(module.config, of_config)} if of_config else own
