"""Turns a layer's three plain functions into a `torch.library` op, a backward op, and the autograd between them.

`inputs` is the layer's tensors, with None for one that it lacks.
- `allocate(inputs, options, save)` returns empty results, then what backward needs if `save`. It is also the fake.
- `forward(inputs, outputs, options)` fills them.
- `backward(grads, inputs, saved, d_inputs, options)` fills each of `d_inputs` that is not None.

All of a layer's collectives are inside these two ops. So along a chain of layers, data dependence alone keeps them in
one order on every rank, even where uneven shards give the ranks different graphs to compile.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tp_triton import private
from tp_triton.ops.options import SCHEMA, Options

Tensors = Sequence[Any]  # each a Tensor or None


def define(
    name: str,
    allocate: Callable[[Tensors, Options, bool], list[Tensor]],
    forward: Callable[[Tensors, list[Tensor], Options], None],
    backward: Callable[[Tensors, Tensors, Tensors, Tensors, Options], None],
    results: Callable[[Tensors], int] = lambda inputs: 1,
) -> Callable[[Tensors, Options], Sequence[Tensor]]:
    def run_forward(inputs: Tensors, save: bool, *fields: Any) -> list[Tensor]:
        if torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in inputs):
            raise NotImplementedError("an exported tp-triton layer has no backward: run it under torch.no_grad()")
        options = Options(*fields)
        outputs = allocate(inputs, options, save)
        forward(inputs, outputs, options)
        return outputs

    def fake_forward(inputs: Tensors, save: bool, *fields: Any) -> list[Tensor]:
        return allocate(inputs, Options(*fields), save)

    def fake_backward(grads: Tensors, inputs: Tensors, saved: Tensors, needs: list[bool], *fields: Any) -> list[Tensor]:
        return [empty_like(tensor) for tensor, need in zip(inputs, needs) if need]

    def run_backward(grads: Tensors, inputs: Tensors, saved: Tensors, needs: list[bool], *fields: Any) -> list[Tensor]:
        wanted = fake_backward(grads, inputs, saved, needs)
        backward(grads, inputs, saved, _spread(wanted, needs), Options(*fields))
        return wanted

    forward_op = register(name, f"(Tensor?[] inputs, bool save, {SCHEMA}) -> Tensor[]", run_forward, fake_forward)
    backward_op = register(
        f"{name}_backward",
        f"(Tensor[] grads, Tensor?[] inputs, Tensor[] saved, bool[] needs, {SCHEMA}) -> Tensor[]",
        run_backward,
        fake_backward,
    )

    class Layer(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, options: Options, needs: list[bool], *inputs: Any) -> tuple[Tensor, ...]:
            outputs, count = forward_op(list(inputs), True, *options), results(inputs)
            ctx.options, ctx.needs = options, needs
            ctx.save_for_backward(*inputs, *outputs[count:])
            return tuple(outputs[:count])

        @staticmethod
        def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
            refuse_second_order()
            saved, count = list(ctx.saved_tensors), len(ctx.needs)
            wanted = backward_op(list(grads), saved[:count], saved[count:], ctx.needs, *ctx.options)
            return None, None, *_spread(wanted, ctx.needs)

    def apply(inputs: Tensors, options: Options) -> Sequence[Tensor]:
        refuse_transforms()
        if torch.is_grad_enabled():
            needs = [tensor is not None and tensor.requires_grad for tensor in inputs]
            if any(needs):
                return Layer.apply(options, needs, *inputs)
        return forward_op(list(inputs), False, *options)

    return apply


def register(name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """An op with no autograd of its own, which costs a fraction of `torch.library.custom_op`'s host time."""
    torch.library.define(f"tp_triton::{name}", schema, tags=(torch.Tag.pt2_compliant_tag,))
    private.never_compile(run)
    torch.library.impl(f"tp_triton::{name}", "default", run)
    torch.library.register_fake(f"tp_triton::{name}", fake)
    return getattr(torch.ops.tp_triton, name).default


def empty_like(tensor: Tensor) -> Tensor:
    return torch.empty_like(tensor, memory_format=torch.contiguous_format)


def refuse_second_order() -> None:
    if torch.is_grad_enabled() and not torch.compiler.is_compiling():
        raise NotImplementedError("tp-triton's layers have no double backward: do not pass create_graph=True")


def refuse_transforms() -> None:
    if not torch.compiler.is_compiling() and private.transforming():
        raise NotImplementedError(
            "tp-triton's layers do not support forward-mode AD, torch.func transforms (vmap) or torch.jit.trace"
        )


def _spread(wanted: list[Tensor], needs: list[bool]) -> list[Tensor | None]:
    rest = iter(wanted)
    return [next(rest) if need else None for need in needs]
