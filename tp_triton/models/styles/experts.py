"""The styles of a mixture of experts, whose weights are bare 3-D parameters."""

from typing import Any

from tp_triton.models import adapters
from tp_triton.models.plan import Mixture, join
from tp_triton.models.runtime.experts import ShardedExperts, SumsOnce
from tp_triton.models.surgery import Surgery
from tp_triton.sharding import Split


def layout_of(module: Any) -> tuple[dict[str, Split], dict[str, int]] | None:
    """Each parameter's split, and the axis that holds gate and up together. None unless they are such experts."""
    shapes = {name: tuple(parameter.shape) for name, parameter in module.named_parameters()}
    first = "gate_up_proj" if "gate_up_proj" in shapes else "up_proj"
    known = {first, "down_proj", f"{first}_bias", "down_proj_bias"}
    if set(shapes) - known or any(len(shapes.get(name, ())) != 3 for name in (first, "down_proj")):
        return None
    if getattr(module, "has_post_expert_norm", False):  # which needs the sum
        return None
    parts, (_, rows, columns) = 1 + (first == "gate_up_proj"), shapes["down_proj"]
    transposed = getattr(module, "is_transposed", shapes[first][1:] != (parts * columns, rows))
    width = rows if transposed else columns
    if shapes[first][1:] != ((columns, parts * width) if transposed else (parts * width, rows)):
        return None
    splits = {name: Split(shape) for name, shape in shapes.items()}
    splits["down_proj"] = Split(shapes["down_proj"], 1 if transposed else 2)
    packed = {name: axis for name, axis in ((first, 1 + transposed), (f"{first}_bias", 1)) if name in shapes}
    apart = getattr(module, "is_concatenated", True)  # all of gate and then all of up, and not feature by feature
    for name, axis in packed.items():
        shape, two = shapes[name], (2, width) if apart else (width, 2)
        unpacked = Split((*shape[:axis], *two, *shape[axis + 1 :]), axis + apart, shape)
        splits[name] = unpacked if parts == 2 else Split(shape, axis)
    return splits, packed


def shard(surgery: Surgery, name: str) -> None:
    module = surgery.get(name)
    if (layout := layout_of(module)) is None:
        held = {key: list(parameter.shape) for key, parameter in module.named_parameters()}
        raise ValueError(f"{name} holds {held}, not experts in 3-D parameters gate_up_proj (or up_proj) and down_proj")
    surgery.split_in_place(
        name, layout[0], ShardedExperts, tp_packed=layout[1], tp_experts_class=type(module), tp_group=surgery.group,
        tp_rank=surgery.rank, tp_reduce_dtype=surgery.options.reduce_dtype,
    )  # fmt: skip


def sum_once(surgery: Surgery, name: str, style: Mixture) -> None:
    """After the shared expert's own style. One with a bias on its output keeps its own sum."""
    shared = join(name, style.shared)
    rows = [layer for path, layer in surgery.layers.items() if path.startswith(f"{shared}.")]
    adapted = any(map(adapters.is_lora, surgery.get(shared).modules()))
    if shared in surgery.fused and not adapted and all(getattr(layer, "bias", None) is None for layer in rows):
        surgery.mix_in(name, SumsOnce, tp_mixture=style, tp_mixture_class=type(surgery.get(name)))
