"""A layer's eager step of decoding, as one `replay` with the call of its attention module in the middle.

At one token a row, finding a layer's tensors and checking its ops' arguments takes longer than launching them. The
weights are inputs of the replay, so a write to one takes effect. Any other change to a part starts a new recording.

Looking for such a change is left out in a stretch of calls in which none of the program's own code runs.
"""

import threading
from collections.abc import Callable
from functools import partial
from itertools import chain
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from tp_triton import private
from tp_triton.comm.agreement import debugging
from tp_triton.comm.groups import link_named, report_failure
from tp_triton.compute import replay
from tp_triton.compute.backend import backend_for
from tp_triton.kernels import launcher
from tp_triton.models.attention import ready
from tp_triton.ops.library import unobserved

Parts = dict[str, Any]
Stretch = dict["OneToken", tuple[Any, Any]]  # for a layer, the layout of its last input, and the replay for that


class _Thread(threading.local):
    call: Any = None  # the attention module that the running replay is to call, and its keywords
    stretch: Stretch | None = None


_thread = _Thread()


def within(stretch: Stretch | None, step: Callable[..., Any], arguments: Parts) -> Any:
    """Nothing can have changed the model since any earlier step with the same `stretch`, unless that is None."""
    outer, _thread.stretch = _thread.stretch, stretch
    try:
        return step(**arguments)
    finally:
        _thread.stretch = outer


def applies(x: Tensor) -> bool:
    if torch.compiler.is_compiling() or torch.is_grad_enabled() or x.shape[1] != 1:
        return False
    return unobserved([x]) and not (private.transforming() or debugging())


class OneToken:
    """A layer's own. It holds no reference to the layer, which would keep the weights until a garbage collection."""

    def __init__(self) -> None:
        self.parts: Parts | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return OneToken, ()

    def can_repeat(self, x: Tensor) -> bool:
        if torch.compiler.is_compiling() or _thread.stretch is None or self not in _thread.stretch:
            return False
        return _layout(x) == _thread.stretch[self][0]

    def again(self, x: Tensor, named: Parts, group: str) -> Tensor:
        assert _thread.stretch is not None
        return self._calling(partial(_thread.stretch[self][1], [x, *self._weights()]), named, group)

    def run(
        self, run: Callable[..., Tensor], parts: Parts, x: Tensor, named: Parts, group: str, attention: str, scale: Any
    ) -> Tensor:
        """`run(parts, x, named, None)`. It may depend on `scale`, and on the attributes of the `parts`."""
        if parts is not self.parts or len(now := self._now()) != len(self.held) or not all(map(is_, now, self.held)):
            self._look_at(parts)
        weights = self._weights()
        if not unobserved([x, *weights]):
            return run(parts, x, named, None)

        def step() -> list[Tensor]:
            if launcher.this_thread.watcher is None:
                return [run(parts, x, named, None)]
            return [run(parts | {attention: partial(_record_attention, group)}, x, {}, None)]

        link, kind = link_named(group), x.device.type
        autocast = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
        what = self.version, scale, autocast, link.serial, backend_for(x).name
        self.attention, tensors = parts[attention], [x, *weights]
        y = self._calling(partial(replay.run_on_any_backend, link.replays, what, tensors, step), named, group)
        if _thread.stretch is not None and (found := replay.recorded(link.replays, what, tensors)):
            _thread.stretch[self] = _layout(x), found
        return y

    def _weights(self) -> list[Tensor]:
        return [private.own_part(each) if type(each) is DTensor else each for each in self.parameters]

    def _calling(self, function: Callable[[], list[Tensor]], named: Parts, group: str) -> Tensor:
        _thread.call = self.attention, named
        try:
            return function()[0]
        except BaseException as error:
            report_failure(group, error)
            raise
        finally:
            _thread.call = None

    def _look_at(self, parts: Parts) -> None:
        """Hooks, classes and children are left out: after a change to those, the layer has found its `parts` anew."""
        owners: list[Any] = [vars(part) for part in parts.values()]
        attributes = [(name, value) for owner in owners for name, value in owner.items()]
        tables = [value for name, value in attributes if isinstance(value, dict) and _may_matter(name)]
        self.views = [*map(dict.values, (*owners, *tables)), *(value for _, value in attributes if type(value) is list)]
        self.parts, self.held, self.version = parts, self._now(), object()
        found = (
            parameter for part in parts.values() for parameter in (*part._parameters.values(), *part._buffers.values())
        )
        self.parameters = list({id(each): each for each in found if each is not None}.values())

    def _now(self) -> list[Any]:
        return [*chain.from_iterable(self.views)]


def _layout(x: Tensor) -> Any:
    return x.shape, x.stride(), x.dtype, x.data_ptr() % 16


def _may_matter(name: str) -> bool:
    """Of a module's dicts, such as an adapter's `scaling`."""
    return name in ("_parameters", "_buffers") or not name.startswith("_")


def _record_attention(group: str, x: Tensor, tp_stand_ins: Parts) -> tuple[Tensor]:
    """Stands for the attention module while the layer is recorded."""
    computed = {name: f.args[0] for name, f in tp_stand_ins.items() if type(f) is partial and f.func is ready}
    # The others are the heads' norms, which hold this call's tensors, and plain functions.
    norms = [name for name, f in tp_stand_ins.items() if type(f) is partial and name not in computed]
    plain = {name: f for name, f in tp_stand_ins.items() if type(f) is not partial}
    attend = _Attention(group, list(computed), norms, plain)
    watcher = launcher.this_thread.watcher
    return (watcher.borrow(attend, x, *computed.values()) if watcher else attend(x, *computed.values()),)


class _Attention:
    """The step that calls attention. Its result is always laid out as it was in the recording."""

    def __init__(self, group: str, computed: list[str], norms: list[str], plain: Parts) -> None:
        self.group, self.computed, self.norms, self.plain = group, computed, norms, plain
        self.shape: Any = None

    def __call__(self, x: Tensor, *shards: Tensor) -> Tensor:
        module, named = _thread.call
        stand_ins = self.plain | {name: partial(ready, shard) for name, shard in zip(self.computed, shards)}
        for name in self.norms:
            stand_ins[name] = partial(self._norm, name, getattr(module, name))
        attended = module(x, tp_stand_ins=stand_ins, **named)[0]
        if self.shape is None:
            self.shape, self.dtype = attended.shape, attended.dtype
        if attended.shape != self.shape or attended.dtype != self.dtype:
            attended = attended.reshape(self.shape).to(self.dtype)
        fits = attended.is_contiguous() and attended.data_ptr() % 16 == 0
        return attended if fits else attended.clone(memory_format=torch.contiguous_format)

    def _norm(self, name: str, norm: nn.Module, x: Tensor) -> Tensor:
        tensors = [private.own_part(each) if type(each) is DTensor else each for each in norm._parameters.values()]
        replays = link_named(self.group).replays
        return replay.run_on_any_backend(replays, (self, name), [x, *tensors], lambda: [norm(x)])[0]
