"""The kernels that are not GEMMs, each compared with its PyTorch version at first use, which then stands in if need be.

Each function has a recipe for scratch arguments: the call's widths, dtypes and layouts, at a fixed number of rows.
"""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
import triton
from torch import Tensor

from tp_triton import private, trace
from tp_triton.compute import fallback, first_use, grouped_torch
from tp_triton.compute.scratch import Scratch, difference, kind
from tp_triton.kernels import launch, loss
from tp_triton.kernels.device import card_of
from tp_triton.kernels.epilogue import Epilogue
from tp_triton.kernels.grouped import SORT_BLOCK, Groups, launch_combine, launch_sort
from tp_triton.kernels.lora import MASK_STEPS, Factors, Mask, launch_masked, launch_pack
from tp_triton.kernels.loss import Labels
from tp_triton.kernels.norm import launch_norm, launch_norm_backward
from tp_triton.kernels.rotary import launch_rotary, launch_rotary_tables
from tp_triton.schedule.tables import Finding

Recipe = Callable[[Scratch, int], Sequence[Any]]  # from a number of rows to the arguments
_ELEMENTS_AN_SM, _MOST_ROWS_AN_SM, _FEWEST_ROWS = 2**15, 8, 3
_LAST_POSITION = 2**17


def _run(
    name: str,
    kernel: Callable[..., None],
    plain: Callable[..., None],
    arguments: Sequence[Any],
    recipe: Recipe,
    constants: Hashable,
    precision: torch.dtype | None = None,
) -> None:
    """The first argument is a tensor. `precision` is by default that of the narrowest one."""
    first = arguments[0]
    if not first.is_meta and not first_use.TRUSTING:
        nested = (value if isinstance(value, tuple | list) else (value,) for value in arguments)
        tensors = [value if isinstance(value, Tensor) else None for values in nested for value in values]
        card, width = card_of(first.device), first.shape[-1]

        def fault(rows: int) -> str | None:
            ours, exact = Scratch(first.device), Scratch(first.device, wide=True)
            kernel(*recipe(ours, rows))
            plain(*recipe(exact, rows))
            dtypes = [tensor.dtype for tensor in tensors if tensor is not None and tensor.is_floating_point()]
            narrowest = precision or max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)
            return difference(ours.results, exact.results, str(narrowest).removeprefix("torch."))

        def measure(stored: Finding | None) -> Finding:
            if stored:
                return stored
            rows = card.sms * min(_MOST_ROWS_AN_SM, _ELEMENTS_AN_SM / max(1, width))
            with suppress(torch.OutOfMemoryError):
                return Finding(fault(int(rows) | _FEWEST_ROWS))  # an odd number, so that the last tile is ragged
            return Finding(fault(_FEWEST_ROWS))

        title = f"{card.name}|triton {triton.__version__}|{name}|{width} wide"
        found = first_use.finding(title, (constants, *map(kind, tensors)), measure)
        if found is None or found.fault:
            kernel = plain
    if not trace.this_thread.rehearsing:
        kernel(*arguments)


def finish(
    partials: Tensor, up_partials: Tensor | None, out: Tensor, e: Epilogue, dtype: torch.dtype, sms: int | None = None
) -> None:
    """As `launch_finish`."""
    tile_for = partial(launch.finish_tile, len(partials), widths=out.shape[1:], card=card_of(out.device))
    tile = tile_for(len(out))

    def recipe(new: Scratch, rows: int) -> Sequence[Any]:
        rows = rows if tile_for(rows) == tile else _FEWEST_ROWS
        while tile_for(rows) != tile:  # each tile is a kernel of its own
            rows = 2 * rows + 1
        shape = len(partials), rows, partials.shape[2]
        sources = [None if tensor is None else new.like(tensor, shape) for tensor in (partials, up_partials)]
        drawn = {
            name: new.rows(tensor, None if "bias" in name else rows, name if name in e.written else "")
            for name, tensor in e._asdict().items()
            if isinstance(tensor, Tensor)
        }
        return *sources, new.rows(out, rows, "out"), e._replace(**drawn), dtype, sms

    arguments = partials, up_partials, out, e, dtype, sms
    _run(
        f"epilogue {e.name}",
        launch.launch_finish,
        fallback.finish,
        arguments,
        recipe,
        (dtype, tile, len(partials) > 1),
        dtype,
    )


def activation_backward(grad: Tensor, out: Tensor, epilogue: Epilogue) -> None:
    finish(grad[None], None, out, epilogue, grad.dtype)


def norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    out: Tensor,
    eps: float,
    centre: bool,
    branch: Tensor | None = None,
    total: Tensor | None = None,
) -> None:
    def recipe(new: Scratch, rows: int) -> Sequence[Any]:
        given = new.rows(x, rows), new.rows(weight), new.rows(bias), new.rows(out, rows, "out")
        return *given, eps, centre, new.rows(branch, rows), new.rows(total, rows, "total")

    _run("norm", launch_norm, fallback.norm, (x, weight, bias, out, eps, centre, branch, total), recipe, centre)


def norm_backward(
    d_out: Tensor,
    x: Tensor,
    weight: Tensor,
    d_skip: Tensor | None,
    dx: Tensor,
    d_parameters: Sequence[Tensor | None],
    eps: float,
    centre: bool,
    spare_sms: int = 0,
) -> None:
    """Persistent, like the GEMM, so it leaves the same SMs free."""

    def recipe(new: Scratch, rows: int) -> Sequence[Any]:
        given = new.rows(d_out, rows), new.rows(x, rows), new.rows(weight), new.rows(d_skip, rows)
        wanted = [new.rows(grad, None, name) for grad, name in zip(d_parameters, ("d_weight", "d_bias"))]
        return *given, new.rows(dx, rows, "dx"), wanted, eps, centre

    sms = max(1, card_of(x.device).sms - spare_sms - private.sm_carveout())
    arguments = d_out, x, weight, d_skip, dx, d_parameters, eps, centre
    _run("norm backward", partial(launch_norm_backward, sms=sms), fallback.norm_backward, arguments, recipe, centre)


def rotary(
    q: Tensor,
    k: Tensor,
    q_out: Tensor,
    k_out: Tensor,
    positions: Tensor | None,
    length: int,
    head_dim: int,
    theta: float,
    direction: int,
) -> None:
    def recipe(new: Scratch, rows: int) -> Sequence[Any]:
        places = None if positions is None else new.integers(positions, (2, rows), 0, _LAST_POSITION)
        given = new.rows(q, 2 * rows), new.rows(k, 2 * rows)
        results = new.rows(q_out, 2 * rows, "q"), new.rows(k_out, 2 * rows, "k")
        return *given, *results, places, rows, head_dim, theta, direction

    arguments = q, k, q_out, k_out, positions, length, head_dim, theta, direction
    _run("rotary", launch_rotary, fallback.rotary, arguments, recipe, (k.shape[1], head_dim, theta, direction))


def rotary_tables(
    q: Tensor,
    k: Tensor | None,
    q_out: Tensor,
    k_out: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    half: int,
    transposed: bool,
) -> None:
    def recipe(new: Scratch, rows: int) -> Sequence[Any]:
        heads = [None if x is None else new.like(x, (2, x.shape[1], rows, x.shape[3])) for x in (q, k, q_out, k_out)]
        new.results |= {name: out for name, out in zip("qk", heads[2:]) if out is not None}
        return *heads, *[new.like(x, (min(2, len(x)), rows, x.shape[2])) for x in (cos, sin)], half, transposed

    arguments = q, k, q_out, k_out, cos, sin, half, transposed
    constants = q.shape[1], 0 if k is None else k.shape[1], cos.shape[2], half, transposed
    _run("rotary tables", launch_rotary_tables, fallback.rotary_tables, arguments, recipe, constants)


def pack(stacked: Tensor, diagonal: Tensor, layers: Sequence[Factors]) -> None:
    def recipe(new: Scratch, rows: int) -> Sequence[Any]:
        def drawn(factor: Tensor | None) -> Tensor | None:
            return None if factor is None else new.rows(factor).contiguous()

        given = [layer._replace(a=drawn(layer.a), b=drawn(layer.b)) for layer in layers]
        return new.rows(stacked, None, "A"), new.rows(diagonal, None, "B"), given

    factors = [factor for layer in layers for factor in layer[:2]]
    constants = tuple(map(kind, factors)), len(stacked), diagonal.shape[1]
    _run("LoRA's factors", launch_pack, fallback.pack, (stacked, diagonal, layers), recipe, constants, stacked.dtype)


def masked(wide: Tensor, low: Tensor, a: Tensor, mask: Mask, result: str) -> None:
    def recipe(new: Scratch, rows: int) -> Sequence[Any]:
        seed, places = new.integers(mask.seed, (1,), 0, 2**62), new.integers(mask.places, (rows,), 0, _LAST_POSITION)
        drawn = {"wide": new.rows(wide, rows), "low": new.rows(low, rows), "a": new.rows(a)}
        new.results[result] = drawn[result]
        return *drawn.values(), Mask(seed, places, 1, MASK_STEPS // 4), result

    arguments, constants = (wide, low, a, mask, result), (result, len(a))
    _run("LoRA's dropout", launch_masked, fallback.masked, arguments, recipe, constants)


def sort(indices: Tensor, groups: Groups) -> None:
    def recipe(new: Scratch, rows: int) -> Sequence[Any]:
        drawn = new.integers(indices, (SORT_BLOCK + rows, indices.shape[1]), 0, len(groups.starts) - 1)
        new.results |= {"order": drawn.new_empty(drawn.numel()), "starts": torch.empty_like(groups.starts)}
        return drawn, Groups(**new.results)

    _run("sorting by expert", launch_sort, grouped_torch.sort, (indices, groups), recipe, None, torch.float32)


def combine(
    rows: Tensor,
    out: Tensor,
    start: Tensor | None = None,
    more: Tensor | None = None,
    bias: Tensor | None = None,
    indices: Tensor | None = None,
    weights: Tensor | None = None,
) -> None:
    top_k = len(rows) // len(out)

    def recipe(new: Scratch, count: int) -> Sequence[Any]:
        def drawn(like: Tensor | None, height: int) -> Any:
            return None if like is None else new.rows(like, height).contiguous()

        given = [drawn(rows, count * top_k), *(drawn(each, count) for each in (out, start, more))]
        new.results["out"] = given[1]
        if bias is None or indices is None:
            return given
        picks = new.integers(indices, (count, top_k), 0, len(bias))
        return *given, drawn(bias, len(bias)), picks, drawn(weights, count * top_k)

    arguments = rows, out, start, more, bias, indices, weights
    _run("combining experts", launch_combine, grouped_torch.combine, arguments, recipe, top_k)


def _labels(new: Scratch, labels: Labels, rows: int, classes: int) -> Labels:
    """Some of the targets are other ranks'."""
    column = new.integers(labels.column, (rows,), -(classes // 4), classes + classes // 4)
    return Labels(column, labels.smoothing, new.rows(labels.share, std=classes**-0.5))


def loss_statistics(logits: Tensor, labels: Labels, cap: float | None, out: Tensor) -> None:
    def recipe(new: Scratch, rows: int) -> Sequence[Any]:
        statistics = new.rows(out, rows)
        new.results |= zip(("the maximum", "the sum", "the score"), statistics.T)  # each on a scale of its own
        return new.rows(logits, rows), _labels(new, labels, rows, logits.shape[1]), cap, statistics

    arguments, capped = (logits, labels, cap, out), cap is not None
    _run("loss", loss.launch_statistics, fallback.loss_statistics, arguments, recipe, capped, out.dtype)


def loss_gradient(
    logits: Tensor, labels: Labels, cap: float | None, normaliser: Tensor, d_loss: Tensor, out: Tensor
) -> None:
    def recipe(new: Scratch, rows: int) -> Sequence[Any]:
        given = new.rows(logits, rows), _labels(new, labels, rows, logits.shape[1]), cap
        # With a true normaliser, the targets' columns would dwarf all the others, and hide their errors.
        return *given, new.rows(normaliser, rows, std=0.25), new.rows(d_loss, rows), new.rows(out, rows, "d_logits")

    arguments = logits, labels, cap, normaliser, d_loss, out
    _run("loss backward", loss.launch_gradient, fallback.loss_gradient, arguments, recipe, cap is not None)
