"""`Op`, which turns a layer's plain functions into a `torch.library` op with autograd.

A layer has named tuples of its own for its `inputs`, its `settings`, and what it has `saved` for backward.
- `allocate(inputs, settings, save)` returns the empty results, and the empty `saved` if `save`. It is also the fake.
- `forward(inputs, settings, results, saved)` fills them. In inference `saved` is None.
- `backward(inputs, settings, saved, grads, d)` fills each tensor of `d`, which is laid out as `inputs` is.

With frozen weights, backward needs less. `reads(inputs, settings)` then returns a flag for each of the first inputs,
and a `saved` of flags. Of a tensor that is flagged False, backward gets only the shape and dtype.

A linear map has `reverse(settings)` in place of `backward`: the settings with which the same op takes the gradients
back, or None if they pass unchanged. Its first inputs are mapped, one to each result, and only the others are saved.

The first setting is the key of the layer's group. All of a layer's collectives are inside its ops, and an op that
has one is called as its `ordered` overload, which a compiler may not move, drop or repeat. So the ranks stay in step
even where uneven shards give them different graphs to compile.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar, get_type_hints

import torch
from torch import Tensor

from tp_triton import private
from tp_triton.comm.agreement import debugging
from tp_triton.comm.groups import report_failure
from tp_triton.kernels import launcher
from tp_triton.ops import flat, repeats

Inputs = TypeVar("Inputs", bound=tuple[Any, ...])
Settings = TypeVar("Settings", bound=tuple[Any, ...])
Results = Sequence[Tensor]
_PLAIN = frozenset((Tensor, torch.nn.Parameter, type(None)))
_ABSENT = torch.int8  # the dtype of what stands for None among an op's outputs, which must all be tensors
_OPS: dict[str, "Op[Any, Any]"] = {}  # autograd functions take a name, since the compiler cannot pass them an object


class Nothing(NamedTuple):
    """What a layer saves if backward needs only its inputs."""


@dataclass(eq=False)
class Op(Generic[Inputs, Settings]):
    name: str
    allocate: Callable[[Inputs, Settings, bool], tuple[Results, Any]]
    forward: Callable[[Inputs, Settings, Results, Any], None]
    backward: Callable[[Inputs, Settings, Any, Results, Inputs], None] | None = None
    reverse: Callable[[Settings], Settings | None] | None = None
    sends_forward: Callable[[Settings], bool] = lambda settings: True
    count_results: Callable[[Inputs, Settings], int] = lambda inputs, settings: 1
    # The first input follows the results, and its gradient follows theirs in `grads`.
    returns_input: Callable[[Settings], bool] = lambda settings: False
    # The second output is the sum of the first input and the last. Backward has it as the first, and no last one.
    adds: bool = False
    reads: Callable[[Inputs, Settings], tuple[list[bool], Any] | None] = lambda inputs, settings: None
    repeatable: bool = False  # it reads no tensor's values on the host, so its calls can be replayed
    # It has GEMMs, writes only to tensors of its own, and does no harm if all that it receives and computes is garbage.
    rehearsed: bool = False

    def __post_init__(self) -> None:
        hints = get_type_hints(self.backward or self.forward)
        self.inputs, self.settings, self.saved = hints["inputs"], hints["settings"], hints["saved"]
        fields, _OPS[self.name] = flat.schema(self.settings), self
        schema = f"(Tensor?[] inputs, bool save, {fields}) -> Tensor[]"
        self.forward_op = _register_on_group(self.name, schema, self._run_forward, self._outputs)
        if self.backward:
            schema = (
                f"(Tensor[] grads, Tensor?[] inputs, Tensor[] saved, bool[] needs, bool again, {fields}) -> Tensor[]"
            )
            self.backward_op = _register_on_group(f"{self.name}_backward", schema, self._run_backward, _new_gradients)

    def apply(self, inputs: Inputs, settings: Settings) -> Results:
        refuse_transforms()
        tensors, fields = flat.flatten(inputs), flat.flatten(settings)
        needs = [tensor is not None and tensor.requires_grad for tensor in tensors] if torch.is_grad_enabled() else []
        returned = int(self.returns_input(settings))
        if not any(needs) and unobserved(tensors):
            return self.forward_op.direct(tensors, False, *fields) + tensors[:returned]
        ordered = self._is_ordered(settings, fields)
        if not any(needs):
            return self.forward_op.overload(ordered)(tensors, False, *fields) + tensors[:returned]
        results = self.count_results(inputs, settings)
        if self.reverse is not None:
            back = self.reverse(settings)
            reverse = [] if back is None else flat.flatten(back)
            call = _LinearCall(self.name, fields, results, ordered, reverse, self._is_ordered(back, reverse))
            return _LinearMap.apply(call, *tensors)
        # A compiled checkpoint cannot repeat an ordered op, so the op saves nothing and repeats itself.
        again = ordered and torch.compiler.is_dynamo_compiling() and private.compiling_a_checkpoint()
        unread: list[int] = []
        if not again and (reads := self.reads(inputs, settings)) is not None:
            flags = [*reads[0], *[True for _ in tensors[len(reads[0]) :]], *flat.flatten(reads[1])]
            unread = [place for place, flag in enumerate(flags) if not flag]
        return _Layer.apply(_Call(self.name, fields, needs, results, returned, ordered, again, unread), *tensors)

    def run_directly(self, inputs: Inputs, settings: Settings, train: bool, frozen: Sequence[Any] = ()) -> None:
        """With no autograd, and past the dispatcher, which would give meta tensors to the fake.

        In training, all the inputs get a gradient but those that are `frozen`.
        """
        tensors, fields, count = flat.flatten(inputs), flat.flatten(settings), self.count_results(inputs, settings)
        outputs = self._outputs(tensors, train, *fields, run=True)
        if train:
            needs = [tensor is not None and not any(tensor is other for other in frozen) for tensor in tensors]
            self._gradients(outputs[:count], tensors, outputs[count:], needs, False, *fields)

    def _is_ordered(self, settings: Any, fields: list[Any]) -> bool:
        return len(fields) > 0 and bool(fields[0]) and (self.sends_forward(settings) or debugging())

    def _outputs(self, tensors: list[Any], save: bool, *fields: Any, run: bool = False) -> list[Tensor]:
        inputs = flat.unflatten(self.inputs, _plain(tensors) if run else tensors)
        settings = flat.unflatten(self.settings, fields)
        results, saved = self.allocate(inputs, settings, save)
        if run:
            self.forward(inputs, settings, results, saved)
        kept = flat.flatten(saved or ())
        while kept and kept[-1] is None:
            kept.pop()
        return [*results, *(results[0].new_empty(0, dtype=_ABSENT) if tensor is None else tensor for tensor in kept)]

    def _run_forward(self, tensors: list[Any], save: bool, *fields: Any) -> list[Tensor]:
        if torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors):
            raise NotImplementedError("an exported tp-triton layer has no backward: run it under torch.no_grad()")
        if not self.repeatable:
            launcher.unrepeatable()
        body = partial(self._outputs, tensors, save, run=True)
        return repeats.run((self.name, save), fields, tensors, body, self.repeatable, self.rehearsed)

    def _gradients(
        self, grads: Results, tensors: list[Any], kept: Results, needs: list[bool], again: bool, *fields: Any
    ) -> list[Tensor]:
        assert self.backward is not None
        inputs, settings = flat.unflatten(self.inputs, _plain(tensors)), flat.unflatten(self.settings, fields)
        saved = flat.unflatten(self.saved, [None if tensor.dtype == _ABSENT else tensor for tensor in kept])
        if again:
            results, saved = self.allocate(inputs, settings, True)
            if any(tensor is not None for tensor in flat.flatten(saved or ())):
                self.forward(inputs, settings, results, saved)
            del results
        wanted = _new_gradients(grads, tensors, kept, needs)
        self.backward(inputs, settings, saved, grads, flat.refilled(inputs, _spread(wanted, needs)))
        return wanted

    def _run_backward(
        self, grads: Results, tensors: list[Any], kept: Results, needs: list[bool], again: bool, *fields: Any
    ) -> list[Tensor]:
        body, what = (
            partial(self._gradients, grads, tensors, kept, needs, again),
            (self.name, len(grads), again, *needs),
        )
        return repeats.run(what, fields, [*grads, *tensors, *kept], body, self.repeatable, self.rehearsed)


def _new_gradients(grads: Results, tensors: list[Any], kept: Results, needs: list[bool], *_: Any) -> list[Tensor]:
    return [empty_like(tensor) for tensor, need in zip(tensors, needs) if need]


class _Call(NamedTuple):
    op: str
    fields: list[Any]  # the flattened settings
    needs: list[bool]  # which inputs get a gradient
    results: int
    returned: int  # how many of the inputs follow them
    ordered: bool
    again: bool  # backward runs the forward pass first
    unread: list[int]  # by backward, among the inputs and then what is saved


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, *tensors: Any) -> tuple[Tensor, ...]:
        op = _OPS[call.op]
        outputs = op.forward_op.overload(call.ordered)(list(tensors), not call.again, *call.fields)
        ctx.call = call
        if op.adds:
            ctx.save_for_backward(outputs[1], *tensors[1:-1], None)
        else:
            kept = [*tensors, *outputs[call.results :]]
            for place in call.unread:
                if place < len(kept):
                    kept[place] = kept[place].new_empty(()).expand(kept[place].shape)
            ctx.save_for_backward(*kept)
        return *outputs[: call.results], *[x.view_as(x) for x in tensors[: call.returned]]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_order()
        call, saved = ctx.call, list(ctx.saved_tensors)
        op = _OPS[call.op]
        needs = [call.needs[0] or call.needs[-1], *call.needs[1:-1], False] if op.adds else call.needs
        run, count = op.backward_op.overload(bool(call.fields[0])), len(needs)
        found = _spread(run(list(grads), saved[:count], saved[count:], needs, call.again, *call.fields), needs)
        return (None, *found[:-1], found[0]) if op.adds else (None, *found)


class _LinearCall(NamedTuple):
    op: str
    fields: list[Any]
    results: int
    ordered: bool
    reverse: list[Any]  # the flattened settings of the way back
    reverse_ordered: bool


class _LinearMap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _LinearCall, *tensors: Any) -> tuple[Tensor, ...]:
        ctx.call = call
        ctx.save_for_backward(*tensors[call.results :])
        return tuple(_OPS[call.op].forward_op.overload(call.ordered)(list(tensors), False, *call.fields))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_order()
        call, others = ctx.call, list(ctx.saved_tensors)
        run = _OPS[call.op].forward_op.overload(call.reverse_ordered)
        found = run([*grads, *others], False, *call.reverse) if call.reverse else grads
        return None, *found, *[None for _ in others]


def register(name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """An op with no autograd of its own, which costs a fraction of `torch.library.custom_op`'s host time."""
    private.never_compile(run)
    torch.library.define(f"tp_triton::{name}", schema, tags=(torch.Tag.pt2_compliant_tag,))
    torch.library.impl(f"tp_triton::{name}", "default", run)
    packet, _, overload = name.partition(".")
    op = getattr(getattr(torch.ops.tp_triton, packet), overload or "default")
    private.keep_in_order(op, fake) if overload == "ordered" else torch.library.register_fake(op, fake)
    return op


@dataclass(eq=False)
class _Overloads:
    default: Any
    ordered: Any
    direct: Callable[..., Any]  # the function itself, for calls that are `unobserved`

    def overload(self, ordered: bool) -> Any:
        return self.ordered if ordered else self.default


def _register_on_group(name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> _Overloads:
    """If the op raises, the other ranks of its group are told."""
    group = schema[: schema.index("str group")].count(",")

    def reporting(*arguments: Any) -> Any:
        try:
            return run(*arguments)
        except BaseException as error:
            report_failure(arguments[group], error)
            raise

    default, ordered = (register(overload, schema, reporting, fake) for overload in (name, f"{name}.ordered"))
    return _Overloads(default, ordered, reporting)


def unobserved(tensors: Sequence[Any]) -> bool:
    """Whether the dispatcher would do nothing but call the op's function, which at one token is worth saving."""
    if torch.compiler.is_compiling() or private.profiling() or private.function_modes():
        return False
    if private.dispatch_modes() and launcher.this_thread.watcher is None:  # a recording sees into the ops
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
