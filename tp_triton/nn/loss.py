"""Cross entropy over a vocabulary that is split between the ranks: from logits, or together with the head."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from tp_triton.comm.groups import locate
from tp_triton.nn import arguments
from tp_triton.nn.fusion import Part, fuses_unless, obstacle
from tp_triton.nn.linear import ColumnParallelLinear
from tp_triton.ops import head_loss
from tp_triton.ops.checks import check_device, check_dtype, check_ids, check_input, check_integers, check_tensor
from tp_triton.ops.cross_entropy import Options, cross_entropy
from tp_triton.ops.inputs import CLASSES, SLICE, WHOLE, compare_inputs

_FP32 = torch.finfo(torch.float32)


def vocab_parallel_cross_entropy(
    logits: Tensor, target: Tensor, mesh: DeviceMesh | None, *, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:
    """`F.cross_entropy` over a vocabulary that is split between the ranks. The logits are never gathered.

    Args:
        logits: This rank's classes, `[..., classes]`, as a `ColumnParallelLinear` returns them.
        target: The class of each token, `[...]`, in the whole vocabulary and the same on every rank.
        mesh: The ranks that share the vocabulary. It has no default, since without it each rank would take its own
            classes for all of them.
        ignore_index: A target with this value adds nothing to the loss, and is left out of the mean.
        reduction: "mean", "sum", or "none" for a loss of `target`'s shape.
    """
    group, _, _ = locate(mesh)
    flat, counted = _targets(target, logits, "the logits", ignore_index, reduction)
    losses = _from_logits(logits, target.shape, flat, counted, group, Options())
    return _reduced(losses, counted, target.shape, reduction)


def linear_cross_entropy(
    hidden: Tensor,
    head: ColumnParallelLinear,
    target: Tensor,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
) -> Tensor:
    """`F.cross_entropy` of `head(hidden)` over the whole vocabulary, with logits for one chunk of tokens at a time.

    The result is in fp32 or wider, and the same on every rank. If every target is ignored, the mean is NaN and the
    gradients are zero.

    Backward computes each chunk's logits again, so a training step has four GEMMs where a separate loss has three. In
    return any gradient may come in, as with a `GradScaler` or `retain_graph=True`. By default a chunk has as many
    tokens as the hidden size, at least 256, but at most about a quarter of them all. A 16-bit weight's gradient is
    summed in an fp32 buffer of the weight's shape, so with fewer tokens than the hidden size no memory is saved.

    Args:
        hidden: `[..., features]`. If the head is sequence parallel, this rank's slice of dim -2.
        head: The projection onto the vocabulary. Its `chunks`, `sequence_parallel` and `reduce_dtype` apply. If it
            has a hook, a patched forward or an activation, it is called on all tokens, and `tp.explain()` says so.
        target: The class of each token, `[...]`, for the full sequence and the same on every rank.
        ignore_index: A target with this value adds nothing to the loss, and is left out of the mean.
        reduction: "mean", "sum", or "none" for a loss of `target`'s shape.
        label_smoothing: The part of each target's probability, from 0 to 1, that is spread over all classes.
        softcap: If given, the loss is that of `softcap * tanh(logits / softcap)`.
    """
    if not isinstance(head, ColumnParallelLinear):
        raise TypeError(f"the head must be a tp.ColumnParallelLinear, not a {type(head).__name__}")
    part = Part("the head", head, (ColumnParallelLinear,), ignored=("gather_output",))
    options = _options(label_smoothing, softcap)
    fused = fuses_unless("head and loss", obstacle([part], head), head, head.group)
    return _with_head(hidden, head, target, ignore_index, reduction, options, fused)


def inside_head(
    head: ColumnParallelLinear, hidden: Tensor, target: Tensor, ignore_index: int, reduction: str, softcap: float | None
) -> Tensor:
    """`linear_cross_entropy`, for a head's own forward to call once its hooks have been seen to."""
    return _with_head(hidden, head, target, ignore_index, reduction, _options(0.0, softcap), True)


def _with_head(
    hidden: Tensor,
    head: ColumnParallelLinear,
    target: Tensor,
    ignore_index: int,
    reduction: str,
    options: Options,
    fused: bool,
) -> Tensor:
    check_input(hidden, head.in_features, head.sequence_parallel, "the head takes")
    flat, counted = _targets(target, hidden, "the input", ignore_index, reduction)
    parallel, tokens = arguments.parallel_of([head]), list(hidden.shape[:-1])
    if parallel.scattered:
        tokens[-1] *= parallel.slices
    if list(target.shape) != tokens:
        whole = ", for the whole sequence" if parallel.scattered else ""
        raise ValueError(
            f"an input of shape {list(hidden.shape)} needs a target of shape {tokens}{whole}, not {list(target.shape)}"
        )
    size = head.out_features
    check_ids(flat, ~counted | ((flat >= 0) & (flat < size)), "target", size)
    if fused:
        given = {"the input": hidden, "the target": target}
        compare_inputs(head, head.group, "the head and the loss", given, SLICE if parallel.scattered else WHOLE)
        settings = head_loss.Settings(parallel, size, options)
        losses = head_loss.head_loss(hidden, flat, counted, head._tensors(), settings)
    else:
        group = locate(None)[0] if head.gather_output else head.group
        losses = _from_logits(head(hidden), target.shape, flat, counted, group, options)
    return _reduced(losses, counted, target.shape, reduction)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _options(smoothing: Any, softcap: Any) -> Options:
    if not (_is_number(smoothing) and 0 <= smoothing <= 1):
        raise ValueError(f"label_smoothing must be a number from 0 to 1, not {smoothing!r}")
    if softcap is not None and not (_is_number(softcap) and _FP32.tiny <= softcap <= _FP32.max):
        raise ValueError(f"softcap must be None, or a positive number that is finite in fp32, not {softcap!r}")
    return Options(float(smoothing), 0.0 if softcap is None else float(softcap))


def _targets(target: Tensor, x: Tensor, name: str, ignore_index: Any, reduction: Any) -> tuple[Tensor, Tensor]:
    """The flattened target and which of it counts, after the checks that both losses share."""
    check_tensor(name, x)
    check_integers("the target", target)
    check_device(target, x, "what it indexes")
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    if not isinstance(ignore_index, int) and not hasattr(ignore_index, "__index__"):
        raise TypeError(f"ignore_index must be an integer, not {ignore_index!r}")
    flat = target.flatten().long()
    return flat, flat != ignore_index


def _from_logits(
    logits: Tensor, shape: torch.Size, flat: Tensor, counted: Tensor, group: str, options: Options
) -> Tensor:
    check_dtype(logits)
    if logits.dim() == 0 or logits.shape[:-1] != shape:
        raise ValueError(f"logits of shape {list(logits.shape)} do not go with a target of shape {list(shape)}")
    logits = logits.reshape(flat.shape[0], logits.shape[-1])
    compare_inputs(None, group, "the loss", {"the target": flat})
    compare_inputs(None, group, "cross entropy", {"logits": logits}, CLASSES)
    return cross_entropy(logits, flat, counted, group, options)


def _reduced(losses: Tensor, counted: Tensor, shape: torch.Size, reduction: str) -> Tensor:
    if reduction == "none":
        return losses.view(shape)
    return losses.sum() / counted.sum() if reduction == "mean" else losses.sum()
