"""Attention's parameters outside its projections. Each stays whole, and the ranks sum its gradient."""

from torch import nn

from tp_triton.models.plan import Attention, join
from tp_triton.models.probes import norm_kind
from tp_triton.models.runtime.norms import WideNorm
from tp_triton.models.runtime.replicated import HeadSlice
from tp_triton.models.styles.assignment import HeadAssignment
from tp_triton.models.surgery import Surgery


def share(surgery: Surgery, name: str, style: Attention, assignment: HeadAssignment, size: int) -> None:
    for path in (join(name, key) for key in style.head_norms):
        norm = surgery.get(path)
        if any(parameter.shape != (size,) for parameter in norm.parameters()):
            raise ValueError(
                f"{path} is not a norm over one head of {size} features: see 'wide_norms' and 'per_head' in "
                "docs/plans.md"
            )
        surgery.summed.update(inner for inner, _ in norm.named_modules(prefix=path))
    for key in style.wide_norms:
        _wide_norm(surgery, join(name, key), assignment, size)
    for path in (join(name, key) for key in style.per_head):
        part = surgery.get(path)
        for inner in [key for key, _ in part.named_parameters(path)] if isinstance(part, nn.Module) else [path]:
            _per_head(surgery, inner, assignment)

    parts = (*style.qkv, style.out, *style.gates, style.latent, *style.head_norms, *style.wide_norms, *style.per_head)
    for key, _ in surgery.get(name).named_parameters():
        if not f"{key}.".startswith(tuple(f"{part}." for part in (*parts, *style.others))):
            raise ValueError(
                f"the plan does not say how attention uses {join(name, key)}: list its module in 'head_norms' if it "
                "acts on each head alike, in 'per_head' if it has an entry for each head, in 'wide_norms' if it is a "
                "norm over all heads, or in 'others' if it acts before or after the projections"
            )


def _use(surgery: Surgery, path: str, heads: HeadSlice) -> None:
    owner, _, key = path.rpartition(".")
    surgery.summed.add(owner)
    surgery.slices.setdefault(owner, {})[key] = heads


def _wide_norm(surgery: Surgery, path: str, assignment: HeadAssignment, size: int) -> None:
    norm, widths = surgery.get(path), (assignment.query_count * size, assignment.kv_count * size)
    if (kind := norm_kind(norm)) is None or len(norm.weight) not in widths:
        raise ValueError(f"{path} is not a LayerNorm or an RMSNorm over all heads, which have {widths} features")
    of_keys = len(norm.weight) != widths[0]
    if surgery.group:
        for key, _ in norm.named_parameters(path):
            _use(surgery, key, HeadSlice(0, size, assignment.keys() if of_keys else assignment.queries()))
        surgery.mix_in(path, WideNorm, tp_norm=kind, tp_counted=HeadSlice(-1, size, assignment.counted(of_keys)))


def _per_head(surgery: Surgery, path: str, assignment: HeadAssignment) -> None:
    shape, counts = surgery.get(path).shape, (assignment.query_count, assignment.kv_count)
    table = isinstance(surgery.get(path.rpartition(".")[0]), nn.Embedding)  # which has a row for each distance
    axes = [axis for axis, length in enumerate(shape) if length in counts and (axis or not table)]
    axes.sort(key=lambda axis: shape[axis] == 1)
    if not axes:
        raise ValueError(f"{path} has shape {list(shape)}, with no axis for {counts[0]} or {counts[1]} heads")
    _use(
        surgery, path, HeadSlice(axes[0], 1, assignment.queries() if shape[axes[0]] == counts[0] else assignment.keys())
    )
