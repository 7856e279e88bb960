"""Turns a layer's three plain functions into a `torch.library` op, a backward op, and the autograd between them.

A layer has named tuples of its own for its `inputs`, its `settings`, and what it has `saved` for backward.
- `allocate(inputs, settings, save)` returns the empty results, and the empty `saved` if `save`. It is also the fake.
- `forward(inputs, settings, results, saved)` fills them. In inference `saved` is None.
- `backward(inputs, settings, saved, grads, d)` fills each tensor of `d`, which is laid out as `inputs` is.

The first setting is the key of the layer's group. All of a layer's collectives are inside its two ops, and an op that
has one is called as its `ordered` overload, which a compiler may not move, drop or repeat. So the ranks stay in step
even where uneven shards give them different graphs to compile.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar, get_type_hints

import torch
from torch import Tensor

from tp_triton import private
from tp_triton.comm.agreement import debugging
from tp_triton.comm.groups import report_failure
from tp_triton.ops import flat, repeats

Inputs = TypeVar("Inputs", bound=tuple[Any, ...])
Settings = TypeVar("Settings", bound=tuple[Any, ...])
Saved = TypeVar("Saved", bound=tuple[Any, ...])
Results = Sequence[Tensor]
_PLAIN = frozenset((Tensor, torch.nn.Parameter, type(None)))


class Nothing(NamedTuple):
    """What a layer saves if backward needs only its inputs."""


class Op(NamedTuple, Generic[Inputs, Settings]):
    apply: Callable[[Inputs, Settings], Results]
    name: str
    inputs: type[Inputs]
    settings: type[Settings]
    # With no autograd, and past the dispatcher, which would give meta tensors to the fake. Backward too, if true.
    run_directly: Callable[[Inputs, Settings, bool], None]


def define(
    name: str,
    allocate: Callable[[Inputs, Settings, bool], tuple[Results, Saved | None]],
    forward: Callable[[Inputs, Settings, Results, Saved | None], None],
    backward: Callable[[Inputs, Settings, Saved, Results, Inputs], None],
    sends_forward: Callable[[Settings], bool] = lambda settings: True,
    count_results: Callable[[Inputs], int] = lambda inputs: 1,
    returns_input: Callable[[Settings], bool] = lambda settings: False,
    repeatable: bool = False,
) -> Op[Inputs, Settings]:
    """With `returns_input`, the first input follows the results, and its gradient follows theirs in `grads`.

    A `repeatable` layer reads no tensor's values on the host, so its calls can be replayed.
    """
    hints = get_type_hints(backward)
    inputs_type, settings_type, saved_type = hints["inputs"], hints["settings"], hints["saved"]

    def allocated(tensors: list[Any], save: bool, *fields: Any, run: bool = False) -> list[Tensor]:
        inputs = flat.unflatten(inputs_type, _plain(tensors) if run else tensors)
        settings = flat.unflatten(settings_type, fields)
        results, saved = allocate(inputs, settings, save)
        if run:
            forward(inputs, settings, results, saved)
        return [*results, *(tensor for tensor in flat.flatten(saved or ()) if tensor is not None)]

    def run_forward(tensors: list[Any], save: bool, *fields: Any) -> list[Tensor]:
        if torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors):
            raise NotImplementedError("an exported tp-triton layer has no backward: run it under torch.no_grad()")
        call = partial(allocated, tensors, save, *fields, run=True)
        return repeats.run((name, save), fields, tensors, call) if repeatable else call()

    def new_gradients(grads: Results, tensors: list[Any], kept: Results, needs: list[bool], *_: Any) -> list[Tensor]:
        return [empty_like(tensor) for tensor, need in zip(tensors, needs) if need]

    def gradients(
        grads: Results, tensors: list[Any], kept: Results, needs: list[bool], again: bool, *fields: Any
    ) -> list[Tensor]:
        inputs, settings = flat.unflatten(inputs_type, _plain(tensors)), flat.unflatten(settings_type, fields)
        saved = flat.unflatten(saved_type, kept)
        if again:
            results, saved = allocate(inputs, settings, True)
            if any(tensor is not None for tensor in flat.flatten(saved or ())):
                forward(inputs, settings, results, saved)
            del results
        wanted = new_gradients(grads, tensors, kept, needs)
        backward(inputs, settings, saved, grads, flat.refilled(inputs, _spread(wanted, needs)))
        return wanted

    def run_backward(
        grads: Results, tensors: list[Any], kept: Results, needs: list[bool], again: bool, *fields: Any
    ) -> list[Tensor]:
        call, what = partial(gradients, grads, tensors, kept, needs, again, *fields), (name, len(grads), again, *needs)
        return repeats.run(what, fields, [*grads, *tensors, *kept], call) if repeatable else call()

    def run_directly(inputs: Inputs, settings: Settings, train: bool) -> None:
        tensors, fields, count = flat.flatten(inputs), flat.flatten(settings), count_results(inputs)
        outputs = allocated(tensors, train, *fields, run=True)
        if train:
            gradients(outputs[:count], tensors, outputs[count:], [t is not None for t in tensors], False, *fields)

    settings_schema = flat.schema(settings_type)
    forward_op = register_on_group(
        name, f"(Tensor?[] inputs, bool save, {settings_schema}) -> Tensor[]", run_forward, allocated
    )
    backward_op = register_on_group(
        f"{name}_backward",
        f"(Tensor[] grads, Tensor?[] inputs, Tensor[] saved, bool[] needs, bool again, {settings_schema}) -> Tensor[]",
        run_backward,
        new_gradients,
    )

    class Layer(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, call: _Call, *tensors: Any) -> tuple[Tensor, ...]:
            op = forward_op.ordered if call.ordered else forward_op.default
            outputs = op(list(tensors), not call.again, *call.fields)
            ctx.call = call
            ctx.save_for_backward(*tensors, *outputs[call.results :])
            return *outputs[: call.results], *[x.view_as(x) for x in tensors[: call.returned]]

        @staticmethod
        def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
            refuse_second_order()
            call, saved = ctx.call, list(ctx.saved_tensors)
            op, count = backward_op.ordered if call.fields[0] else backward_op.default, len(call.needs)
            wanted = op(list(grads), saved[:count], saved[count:], call.needs, call.again, *call.fields)
            return None, *_spread(wanted, call.needs)

    def apply(inputs: Inputs, settings: Settings) -> Results:
        refuse_transforms()
        tensors, fields = flat.flatten(inputs), flat.flatten(settings)
        needs = [tensor is not None and tensor.requires_grad for tensor in tensors] if torch.is_grad_enabled() else []
        returned = int(returns_input(settings))
        if not any(needs) and unobserved(tensors):
            return forward_op.direct(tensors, False, *fields) + tensors[:returned]
        ordered = bool(fields[0]) and (sends_forward(settings) or debugging())
        if not any(needs):
            return (forward_op.ordered if ordered else forward_op.default)(tensors, False, *fields) + tensors[:returned]
        # A compiled checkpoint cannot repeat an ordered op, so the op saves nothing and repeats itself.
        again = ordered and torch.compiler.is_dynamo_compiling() and private.compiling_a_checkpoint()
        return Layer.apply(_Call(fields, needs, count_results(inputs), returned, ordered, again), *tensors)

    return Op(apply, name, inputs_type, settings_type, run_directly)


class _Call(NamedTuple):
    fields: list[Any]  # the flattened settings
    needs: list[bool]  # which inputs get a gradient
    results: int
    returned: int  # how many of the inputs follow them
    ordered: bool
    again: bool  # backward runs the forward pass first


def register(name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """An op with no autograd of its own, which costs a fraction of `torch.library.custom_op`'s host time."""
    private.never_compile(run)
    torch.library.define(f"tp_triton::{name}", schema, tags=(torch.Tag.pt2_compliant_tag,))
    torch.library.impl(f"tp_triton::{name}", "default", run)
    packet, _, overload = name.partition(".")
    op = getattr(getattr(torch.ops.tp_triton, packet), overload or "default")
    private.keep_in_order(op, fake) if overload == "ordered" else torch.library.register_fake(op, fake)
    return op


class Overloads(NamedTuple):
    default: Any
    ordered: Any
    direct: Callable[..., Any]  # the function itself, for calls that are `unobserved`


def register_on_group(name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Overloads:
    """An op with a `str group` argument. If it raises, the group's other ranks are told."""
    group = schema[: schema.index("str group")].count(",")

    def reporting(*arguments: Any) -> Any:
        try:
            return run(*arguments)
        except BaseException as error:
            report_failure(arguments[group], error)
            raise

    default, ordered = (register(overload, schema, reporting, fake) for overload in (name, f"{name}.ordered"))
    return Overloads(default, ordered, reporting)


def unobserved(tensors: Sequence[Any]) -> bool:
    """Whether the dispatcher would do nothing but call the op's function, which at one token is worth saving."""
    if torch.compiler.is_compiling() or private.profiling() or private.dispatch_modes() or private.function_modes():
        return False
    return _PLAIN.issuperset(map(type, tensors)) and not tensors[0].is_meta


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


def _plain(tensors: list[Any]) -> list[Any]:
    """A kernel reads memory, so it would miss a lazy negation. The dispatcher resolves none in a `Tensor?[]`."""
    return [tensor if tensor is None else tensor.resolve_neg() for tensor in tensors]


def _spread(wanted: list[Tensor], needs: list[bool]) -> list[Tensor | None]:
    rest = iter(wanted)
    return [next(rest) if need else None for need in needs]
