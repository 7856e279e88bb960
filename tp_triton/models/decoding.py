"""The step of `generate()`, replayed as a CUDA graph wherever the caller cannot tell.

A graph lasts for one call at most. So whatever a program does to a model between two calls takes effect, and no memory
stays taken. Within a call:

1. The first step is eager, and watched for all that a replay would miss.
2. The next is captured, and its replay compared with the eager step. So is the first one in each larger bucket.
3. The others are replayed. If code of the program's runs between them, each begins with a look at the model.

The ranks agree after each of these. If one has a reason against the graph, all go on eagerly until the call ends.
"""

import copy
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from tp_triton import trace
from tp_triton.comm import agreement, capture
from tp_triton.comm.groups import link_named
from tp_triton.kernels.device import capturing
from tp_triton.models import one_token, watching
from tp_triton.models.roles import Role, overrides

FEWEST_STEPS = 16  # that may still come. A capture takes as long as several eager steps.
_MODES = ("greedy_search", "sample")
_BEAMS = ("beam_search", "beam_sample")
_PLAIN = (type(None), bool, int, float, str)
# How far a replay's logits may be from the eager ones, as a part of their size. With a mask, attention takes another
# kernel, which rounds in its own way. A wrong position or a stale key is off by far more.
_TOLERANCE_16_BITS, _TOLERANCE = 2**-4, 2**-8
Step = Callable[..., Any]
Arguments = dict[str, Any]


class _Thread(threading.local):
    def __init__(self) -> None:
        self.calls: dict[int, _Call] = {}  # by the id of the model


_thread = _Thread()
_generating: list[int] = []  # a thread for each running `generate()`
_capture = threading.Lock()  # while one thread captures, no other can draw on the device or wait for it


@dataclass(eq=False)
class Decodes(Role):
    group: str

    @overrides("generate")
    def generate(self, model: Any, dense: Step, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or id(model) in _thread.calls:
            return dense(*args, **kwargs)
        call = _Call(model, self.group)
        call.expect([kwargs.get("streamer"), *args[7:8]])  # its place among the arguments
        if kwargs.get("custom_generate") is not None:
            call.unfit, call.runs_foreign = "custom_generate is given", True
        with _capture:
            _generating.append(threading.get_ident())
        _thread.calls[id(model)] = call
        try:
            return dense(*args, **kwargs)
        finally:
            _generating.remove(threading.get_ident())
            _thread.calls.pop(id(model)).release()

    @overrides("_prepare_cache_for_generation")
    def prepare_cache(self, model: Any, dense: Step, /, *args: Any, **kwargs: Any) -> Any:
        """A family with a loop of its own may pass other arguments."""
        result = dense(*args, **kwargs)
        if not torch.compiler.is_compiling() and (call := _thread.calls.get(id(model))) and len(args) == 5:
            call.begin(args[0], args[1], args[2], args[4])
        return result

    @overrides("_get_logits_processor")
    def logits_processor(self, model: Any, dense: Step, /, *args: Any, **kwargs: Any) -> Any:
        return _expected(model, dense(*args, **kwargs))

    @overrides("_get_stopping_criteria")
    def stopping_criteria(self, model: Any, dense: Step, /, *args: Any, **kwargs: Any) -> Any:
        return _expected(model, dense(*args, **kwargs))

    @overrides("forward")
    def forward(self, model: Any, dense: Step, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or args or (call := _thread.calls.get(id(model))) is None or call.compiles:
            return dense(*args, **kwargs)
        if call.cache is None:
            return one_token.within(call.stretch, dense, kwargs)
        return call.step(dense, dense, dense, kwargs)

    @overrides("get_compiled_call")
    def compiled_call(self, model: Any, dense: Step, /, config: Any) -> Step:
        """The compiler's own graphs are behind its guards, which look at every parameter at every token."""
        theirs = dense(config)
        if (call := _thread.calls.get(id(model))) is None or theirs == model.__call__:
            return theirs
        call.compiles = True
        ours = _compiled_without_graphs(model, config or model._default_compile_config())
        return lambda **kwargs: call.step(model.__call__, ours, theirs, kwargs)


def _expected(model: Any, steps: Any) -> Any:
    if not torch.compiler.is_compiling() and (call := _thread.calls.get(id(model))):
        call.expect(steps)
    return steps


def _compiled_without_graphs(model: Any, config: Any) -> Step:
    settings = copy.deepcopy(config.to_dict())
    modes = {"reduce-overhead": "default", "max-autotune": "max-autotune-no-cudagraphs"}
    settings["mode"] = modes.get(settings["mode"], settings["mode"])
    if settings["options"]:
        settings["options"].pop("triton.cudagraphs", None)
    if settings["backend"] == "cudagraphs":
        settings["backend"] = "aot_eager"
    return torch.compile(model.__call__, **settings)


class _Call:
    """One call of `generate()`."""

    def __init__(self, model: Any, group: str) -> None:
        self.model, self.group, self.device = model, group, model.device
        self.off = capture.turned_off()
        self.cache: Any = None  # once steps with it may be replayed
        self.unfit: str | None = None  # what the call's arguments have against that, on this rank
        self.compiles = False
        self.runs_foreign = watching.has_foreign_loop(model)  # between the steps
        self.snapshot: watching.Snapshot | None = None
        self.graph: _Graph | None = None

    @cached_property
    def stretch(self) -> one_token.Stretch | None:
        """For `one_token`. Read it once the call has its processors and criteria."""
        is_alone = not (self.runs_foreign or watching.observer(self.model, self.group, with_own_hooks=True))
        return {} if is_alone and watching.is_all_library_code(self.model) else None

    def expect(self, between_steps: Any) -> None:
        for each in between_steps:
            is_callback = type(each).__name__ == "PrefixConstrainedLogitsProcessor"
            self.runs_foreign |= each is not None and (is_callback or watching.is_foreign(each))

    def begin(self, config: Any, arguments: Arguments, mode: Any, most: int) -> None:
        """What it decides by must be the same on every rank, since the others would wait for this one's answer."""
        from tp_triton.models import caches

        self.release()  # a family's `generate()` may run transformers' several times
        self.cache = self.snapshot = None
        vars(self).pop("stretch", None)
        name = caches.name_among(arguments)
        if capture.api_for(self.device) is None:
            self._say(f"the model is on {self.device.type}")
        elif name is None:
            self._say("there is no cache")
        elif type(arguments[name]) not in caches.LAYERS:
            self._say(f"the cache's class is {type(arguments[name]).__name__}")
        elif config.is_assistant or mode not in _MODES + (() if arguments[name].is_compileable else _BEAMS):
            self._say(f"it is {'an assistant' if config.is_assistant else getattr(mode, 'value', mode)}")
        else:
            self.cache, self.name, self.most = arguments[name], name, most

    def step(self, eager: Step, captured: Step, otherwise: Step, arguments: Arguments) -> Any:
        """The three functions compute the same. They differ if `generate()` compiles."""
        if self.cache is None or arguments.get(self.name) is not self.cache:
            return otherwise(**arguments)
        ids = arguments.get("input_ids")
        if not (isinstance(ids, Tensor) and ids.dim() == 2 and ids.shape[1] == 1):
            if self.snapshot is not None:
                self._stop("a step has other inputs than one token a row")
            return otherwise(**arguments)
        if self.snapshot is None:
            is_prefill = not any(getattr(layer, "is_initialized", True) for layer in arguments[self.name].layers)
            return otherwise(**arguments) if is_prefill else self._first_step(eager, otherwise, arguments)
        reason = None if self.graph is None or self.graph.takes(arguments) else "the inputs or the cache have changed"
        if self.runs_foreign:
            reason = self._agreed(reason or (None if self.snapshot.holds() else "the model has changed in mid-call"))
        if reason is None and (self.graph is None or self.graph.store.is_full()):
            self.release()
            reason = self._too_few(1) or self._capture(captured, arguments)
        if reason is not None:
            self._stop(reason)
            return otherwise(**arguments)
        assert self.graph is not None
        return self.graph.replay(arguments)

    def _first_step(self, eager: Step, otherwise: Step, arguments: Arguments) -> Any:
        from tp_triton.models import caches

        reason = self._obstacle() or caches.obstacle(self.cache, self.model.config.get_text_config(decoder=True))
        if (link := link_named(self.group)).health:
            everyone = link.exchange("the first step of generate()", [self.runs_foreign, self.most])
            self.runs_foreign, self.most = any(each[0] for each in everyone), min(each[1] for each in everyone)
        if reason := self._agreed(reason or self._too_few(2)):
            self._stop(reason)
            return otherwise(**arguments)
        self.snapshot = watching.Snapshot(self.model, self.cache.layers if self.cache.is_compileable else ())
        result, reason = watching.watched(partial(eager, **arguments), self.device)
        if not self.snapshot.holds():
            reason = reason or "the step changes an attribute of the model"
        if not hasattr(result, "logits") or not all(x is self.cache or isinstance(x, Tensor) for x in result.values()):
            reason = reason or "the step returns more than tensors and its cache, such as hidden states"
        if reason := self._agreed(reason):
            self._stop(reason)
        return result

    def _obstacle(self) -> str | None:
        attention = self.model.config.get_text_config(decoder=True)._attn_implementation
        if self.off:
            return f"{capture.SETTING}=0"
        if agreement.debugging():
            return "debug mode is on"
        if capturing() or torch.is_grad_enabled():
            return "the caller is capturing, or gradients are on"
        if not capture.can_carry(link := link_named(self.group), self.device):
            return f"the group's backend is {link.backend(self.device)}"
        if not self.model._can_compile_fullgraph:
            return f"transformers does not say that {type(self.model).__name__} can run as one graph"
        if attention not in ("sdpa", "eager"):
            return f"attention is {attention}, not sdpa or eager"
        return self.unfit or watching.observer(self.model, self.group, self.compiles)

    def _too_few(self, step: int) -> str | None:
        """For a capture at that step from now. A compiled call has no such limit, or it would compile twice."""
        if self.compiles:
            return None
        left = self.most - int(self.cache.get_seq_length()) - step + 1
        return f"fewer than {FEWEST_STEPS} steps are left" if left < FEWEST_STEPS else None

    def _capture(self, step: Step, arguments: Arguments) -> str | None:
        from tp_triton.models import caches

        is_static = self.cache.is_compileable
        store: Any = (
            caches.Fixed(self.cache, self.name) if is_static else caches.Bucket(self.cache, self.name, self.most)
        )
        self.graph, reason = _Graph(self.group, store), None
        try:
            with _capture:
                if set(_generating) != {threading.get_ident()}:
                    raise capture.Uncapturable("another thread is generating")
                self.graph.capture(step, arguments, self.device, self.compiles)
        except capture.Uncapturable as error:
            reason = str(error)
        except Exception as error:  # whatever it is, the eager step may work, and raises it again if it does not
            reason = f"the capture failed with {agreement.describe(error)}"
        if reason := self._agreed(reason):
            store.rewind()
            return reason
        expected = store.peek(self.model.__call__ if self.compiles else step, arguments).logits
        reason = self._agreed(self._difference(self.graph.try_out(arguments), expected))
        if reason is None:
            trace.record(trace.Decoding(True, "a static cache" if is_static else f"room for {store.capacity} tokens"))
        return reason

    def _difference(self, found: Tensor, expected: Tensor) -> str | None:
        narrow = min(self.model.dtype.itemsize, expected.itemsize) < 4 or torch.is_autocast_enabled(self.device.type)
        found, expected = found.float(), expected.float()
        error = torch.where(found == expected, 0, found - expected).norm()  # a head may rule classes out with -inf
        share = float(error / expected.nan_to_num(0, 0, 0).norm().clamp(min=1e-30))
        if share <= (_TOLERANCE_16_BITS if narrow else _TOLERANCE):
            return None
        return f"the first replay's logits differ from the eager step's by {share:.2g} of their size"

    def _agreed(self, reason: str | None) -> str | None:
        if (link := link_named(self.group)).health is None:
            return reason
        everyone = link.exchange("a step of generate()", reason)
        if len(set(everyone)) == 1:
            return reason
        return next(f"on rank {rank}, {theirs}" for rank, theirs in enumerate(everyone) if theirs)

    def _stop(self, reason: str) -> None:
        self.release()
        self.cache = self.snapshot = None
        self._say(reason)

    def _say(self, reason: str) -> None:
        trace.record(trace.Decoding(False, reason))

    def release(self) -> None:
        graph, self.graph = self.graph, None
        if graph is not None:
            graph.close()


class _Graph:
    """A captured step, with the tensors that it reads and writes."""

    def __init__(self, group: str, store: Any) -> None:
        self.group, self.store = group, store
        self.graph: Any = None

    def _leaves(self, arguments: Arguments) -> dict[tuple[str, ...], Any]:
        """All but the store's. A static cache's masks come in a dict."""
        leaves: dict[tuple[str, ...], Any] = {}
        for name, value in arguments.items():
            if type(value) is dict and value:
                leaves.update({(name, key): inner for key, inner in value.items()})
            elif name != self.store.name and name not in self.store.own_arguments:
                leaves[name,] = value
        return leaves

    def _outline(self, arguments: Arguments) -> Any:
        leaves = self._leaves(arguments)
        kinds = {key: (x.shape, x.dtype, x.device) if isinstance(x, Tensor) else x for key, x in leaves.items()}
        return kinds, [torch.is_autocast_enabled(kind) for kind in ("cpu", "cuda")], torch.is_grad_enabled()

    def capture(self, step: Step, arguments: Arguments, device: torch.device, compiles: bool) -> None:
        self.inputs: dict[tuple[str, ...], Tensor] = {}
        fixed: Arguments = {}
        self.device = device
        for key, value in self._leaves(arguments).items():
            if type(value) is Tensor and value.device == device:
                value = self.inputs[key] = value.clone(memory_format=torch.contiguous_format)
            elif type(value) not in _PLAIN:
                raise capture.Uncapturable(f"the step is given {key[0]}, which is not a tensor on {device}")
            (fixed.setdefault(key[0], {}) if len(key) > 1 else fixed)[key[-1]] = value
        self.outline = self._outline(arguments)
        self.store.open(arguments)
        if not self.store.takes(arguments):
            raise capture.Uncapturable("the attention mask does not have one column for each token")
        self.store.load(arguments)

        def run() -> Any:
            if not capturing():  # or a static cache could overflow
                self.store.rewind()
            return step(**fixed, **self.store.arguments())

        self.graph, result = capture.capture(self.group, device, run, compiles)
        self.kind, self.results = type(result), {name: x for name, x in result.items() if isinstance(x, Tensor)}

    def takes(self, arguments: Arguments) -> bool:
        return self._outline(arguments) == self.outline and self.store.takes(arguments)

    def try_out(self, arguments: Arguments) -> Tensor:
        """The logits of a replay that the cache does not count."""
        self._launch(arguments)
        self.store.rewind()
        return self.results["logits"]

    def replay(self, arguments: Arguments) -> Any:
        self._launch(arguments)
        self.store.advance()
        return self.kind(**{name: x.clone() for name, x in self.results.items()}, **{self.store.name: self.store.cache})

    def _launch(self, arguments: Arguments) -> None:
        if health := link_named(self.group).health:
            health.step()
        leaves = self._leaves(arguments)
        for key, tensor in self.inputs.items():
            tensor.copy_(leaves[key])
        self.store.load(arguments)
        capture.replay(self.graph, self.device)

    def close(self) -> None:
        """CUDA and NCCL keep what a running replay needs, so this does not wait: a peer may have left the step."""
        if self.graph is not None:
            self.graph.reset()
        self.store.close()
