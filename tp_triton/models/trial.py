"""Comparing sharded copies of a small model with the dense one, on these ranks."""

import copy
import random
import traceback
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tp_triton.comm.agreement import describe
from tp_triton.models import compat, hints, small
from tp_triton.models.loss import Logits
from tp_triton.models.plan import DEFAULTS, HOW_TO_PLAN, MLP, Options, join
from tp_triton.models.recognise import Part, Recipe, compose, parts_of
from tp_triton.models.roles import MissingMethodError
from tp_triton.models.shard import shard
from tp_triton.ops.dropout import default_generator
from tp_triton.verification import sharding
from tp_triton.verification.ranks import Ranks
from tp_triton.verification.runner import loss_step, own_generators, seeded_step, tensors_of

_BUILDER = "triton.runtime.build"
_OUT_OF_MEMORY = ("CUDA error: out of memory", "CUBLAS_STATUS_ALLOC_FAILED")  # from outside PyTorch's allocator
_REMEDIES: dict[str, tuple[type[Exception], str]] = {
    "memory": (torch.OutOfMemoryError, "Free some of the device's memory, or load the model by tp.from_pretrained."),
    "library": (MissingMethodError, "No model can be sharded until then."),
    "compiler": (
        RuntimeError,
        "Triton builds its launcher at first use, and needs a C compiler and Python.h. On Debian or Ubuntu they are "
        "in the packages gcc and python3-dev, and the variable CC names another compiler.",
    ),
}


def lacking(error: BaseException | None) -> str | None:
    """What the machine lacks, if that is the cause of `error`. It says nothing of whether a model can be sharded."""
    seen: set[int] = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or any(
            text in str(error) for text in _OUT_OF_MEMORY
        ):
            return "memory"
        if isinstance(error, MissingMethodError):
            return "library"
        if any(frame.f_globals.get("__name__") == _BUILDER for frame, _ in traceback.walk_tb(error.__traceback__)):
            return "compiler"
        error = error.__cause__
    return None


def first_failure(ranks: Ranks, work: Callable[[], Any]) -> str | None:
    """`ranks.first_failure`, except that a failure of the machine is raised, on every rank."""
    found = ranks.first_failure(work, lambda error: (lacking(error), ranks.rank, describe(error)))
    if found is None:
        return None
    lacks, rank, cause = found
    if lacks is None:
        return cause
    kind, remedy = _REMEDIES[lacks]
    raise kind(f"rank {rank} could not run the small copy by which a model is verified ({cause}). {remedy}")


class Check(NamedTuple):
    what: str
    run: Callable[[Any], dict[str, Tensor]]
    expected: dict[str, Tensor] | None  # None where it is random, so that the ranks only have to agree


class Baseline:
    """Raises if the dense model cannot take a step. Any other check that it cannot run itself is left out."""

    def __init__(self, dense: Any, ranks: Ranks) -> None:
        self.dense, self.ranks, self.checks = dense, ranks, list[Check]()
        self.ran: set[int] = set()  # the ids of the modules that the steps call
        hooks = [module.register_forward_pre_hook(lambda m, _: self.ran.add(id(m))) for module in dense.modules()]
        try:
            self.inputs = self._add_step("")
            for name, module in dense.named_modules():  # such as a vision tower
                if compat.is_pretrained(module) and not any(id(inner) in self.ran for inner in module.modules()):
                    self._attempt(partial(self._add_step, name))
        finally:
            for hook in hooks:
                hook.remove()
        self._attempt(partial(self._add, "the attention weights", partial(_attentions, self.inputs)))
        if hasattr(dense.config.get_text_config(), "output_router_logits"):
            routed = partial(_step, "", {**self.inputs, "output_router_logits": True})
            self._attempt(partial(self._add, "a step with the routers' logits", routed))
        if dense.can_generate():
            self._attempt(partial(self._add, "generate()", partial(_generate, self.inputs)))
        self._attempt(self._add_training)

    def _attempt(self, add: Callable[[], Any]) -> None:
        ran = set(self.ran)
        try:
            add()
        except Exception as error:  # the model's own code, which need not support this
            if lacking(error):
                raise
            self.ran &= ran

    def _add(self, what: str, run: Callable[[Any], dict[str, Tensor]]) -> None:
        def seeded(model: Any) -> dict[str, Tensor]:  # a model may draw even in evaluation
            with own_generators(self.ranks.device, 0):
                return run(model)

        expected = seeded(self.dense)
        if not expected or any(value.isnan().any() for value in expected.values()):
            raise ValueError("the dense model's result is empty, or not a number")
        self.checks.append(Check(what, seeded, expected))

    def _add_step(self, name: str) -> dict[str, Tensor]:
        failure: Exception = ValueError("it takes neither tokens, images nor speech")
        for candidate in small.inputs_for(self.dense.get_submodule(name)):
            given, ran = {key: value.to(self.ranks.device) for key, value in candidate.items()}, set(self.ran)
            try:
                self._add(f"a step of {name or 'the model'}", partial(_step, name, given))
                return given
            except Exception as error:
                if lacking(error):
                    raise
                failure = error
                self.ran &= ran
        raise failure

    def _add_training(self) -> None:
        def states() -> list[Any]:
            own = [default_generator(each).get_state().tolist() for each in (self.ranks.device, torch.device("cpu"))]
            return [*own, np.random.get_state(legacy=False)["state"]["pos"], random.getstate()]

        before, expected = states(), _training(self.inputs, copy.deepcopy(self.dense))
        draws = states() != before

        def seeded_apart(model: Any) -> dict[str, Tensor]:
            with own_generators(self.ranks.device, 1 + self.ranks.rank):
                return _training(self.inputs, model)

        self.checks.append(Check("training mode", seeded_apart, None if draws else expected))

    def loss(self) -> Check:
        run = partial(loss_step, (), self.inputs | {"labels": self.inputs["input_ids"].flip(-1)})
        return Check("the loss", run, run(self.dense))

    @torch.no_grad()
    def logits(self) -> Logits | None:
        """What the model does to its head's output, seen on values that are large enough for any cap to show."""
        given: list[Tensor] = []

        def large(_: Any, __: Any, y: Tensor) -> Tensor:
            given.append(torch.linspace(-200, 200, y.numel(), device=y.device).view_as(y))
            return given[0].clone()

        with self.dense.get_output_embeddings().register_forward_hook(large):
            found = self.dense(**self.inputs).logits
        config = self.dense.config.get_text_config()
        lists = (hints.MULTIPLIERS, hints.DIVISORS, hints.SOFTCAPS)
        for names in product(*[[*(key for key in keys if getattr(config, key, None)), None] for keys in lists]):
            multiplier, divisor, cap = Logits(*names).values(self.dense.config)
            y = given[0] * (multiplier or 1) / (divisor or 1)
            if y.shape == found.shape and torch.allclose(found, torch.tanh(y / cap) * cap if cap else y, 1e-5, 1e-5):
                return Logits(*names)
        return None


def _step(name: str, given: dict[str, Any], model: Any) -> dict[str, Tensor]:
    return seeded_step(model.get_submodule(name), (), given)


@torch.no_grad()
def _attentions(given: dict[str, Tensor], model: Any) -> dict[str, Tensor]:
    before = model.config._attn_implementation
    model.set_attn_implementation("eager")
    try:
        return tensors_of(model(**given, output_attentions=True, output_hidden_states=True))
    finally:
        model.set_attn_implementation(before)


def _generate(given: dict[str, Tensor], model: Any) -> dict[str, Tensor]:
    """Through the cache, and for as many steps on every rank."""
    prompt = {key: given[key][:1] for key in (model.main_input_name, "attention_mask") if key in given}
    result = compat.import_transformers().GenerationMixin.generate(
        model, **prompt, min_new_tokens=2, max_new_tokens=2, do_sample=False, num_beams=1, disable_compile=True,
        output_logits=True, return_dict_in_generate=True,
    )  # fmt: skip
    return tensors_of(result.logits, "logits")


@torch.no_grad()
def _training(given: dict[str, Tensor], model: Any) -> dict[str, Tensor]:
    try:
        return tensors_of(model.train()(**given))
    finally:
        model.eval()


class Trial:
    """The parts of one small copy, and which of them may be kept. Parts are chosen by their `group`."""

    baseline: Baseline

    def __init__(self, model: Any, ranks: Ranks, seed: int) -> None:
        self.ranks, self.name = ranks, type(model).__name__
        self.logits: Logits | None = None
        self._build(model, seed)
        self.dense = self.baseline.dense
        if len(set(ranks.exchange(repr([check.what for check in self.baseline.checks])))) > 1:
            raise ValueError(f"the ranks' copies of {self.name} differ in what they can run")
        self.all_parts = parts_of(self.dense)
        ran = {(part.kind, part.outline) for part in self.all_parts if self._ran(part)}
        self.parts = [part for part in self.all_parts if part.kind == "vocabulary" or (part.kind, part.outline) in ran]

    def _build(self, model: Any, seed: int) -> None:
        """The smallest copy that has every kind of layer, or for a model that was edited, the smallest that runs."""

        def build(kind: Any, config: Any, every_layer: bool) -> None:
            dense = small.build(model, kind, config(), seed, every_layer)
            self.baseline = Baseline(dense.to(self.ranks.device), self.ranks)

        failures: list[str] = []
        for kind, every_layer in product(small.classes(model), (True, False)):
            if not every_layer and not failures[-1].startswith(small.EditedError.__name__):
                continue
            for config in small.configs(model, self.ranks.count):
                if (failure := first_failure(self.ranks, partial(build, kind, config, every_layer))) is None:
                    return
                if "it would have" not in failure or not failures:
                    failures.append(failure)
        raise ValueError(f"no small copy of {self.name} could be made to verify it ({failures[-1]}). {HOW_TO_PLAN}")

    def _ran(self, part: Part) -> bool:
        inner = part.readings[0].out if isinstance(part.readings[0], MLP) else ""
        return id(self.dense.get_submodule(join(part.name, inner))) in self.baseline.ran

    def _recipe(self, model: Any, chosen: dict[Any, int]) -> Recipe:
        kept = {part.key: chosen[part.group] for part in self.parts if part.group in chosen}
        return compose(model, self.parts, kept, self.logits)

    def failure(self, chosen: dict[Any, int], options: Options = DEFAULTS, *more: Check) -> str | None:
        """Why the small copy does not match with those parts. The same on every rank."""
        ours, ranks = copy.deepcopy(self.dense), self.ranks
        recipe, checks = self._recipe(ours, chosen), [*more, *self.baseline.checks]

        def dry_run() -> None:
            shard(ours, ranks.mesh, {}, {"": recipe}, options)
            buffers = {name: buffer.clone() for name, buffer in ours.named_buffers()}
            for check in checks if ranks.group else ():
                check.run(ours)
            for name, buffer in ours.named_buffers():  # training mode moves a batch norm's
                if name in buffers and buffer.shape == buffers[name].shape:
                    buffer.copy_(buffers[name])

        if failure := first_failure(ranks, dry_run):
            return f"a small copy failed with {failure}"
        for check in checks if ranks.computes else ():
            found: dict[str, Any] = {}
            if ranks.group:
                found = check.run(ours)
            elif failure := first_failure(ranks, lambda: found.update(check.run(ours))):  # noqa: B023
                return f"a small copy failed with {failure}"
            if check.expected is None:
                if not sharding.alike(ranks.exchange(sharding.fingerprint(found))):
                    return f"the ranks of a small copy disagreed in {check.what}"
                continue
            for name, error in ranks.worst(sharding.errors(found, check.expected)).items():
                if error > sharding.LIMIT:
                    return f"in {check.what}, a small copy's {name} was {error:.2g} from the dense one's"
        return None

    def one_by_one(self) -> tuple[dict[Any, int], dict[Any, str]]:
        """The reading of each group that passes together with those before it, and why the other groups do not."""
        if failure := self.failure({}):
            raise ValueError(f"{self.name} cannot be sharded: even with every part replicated, {failure}")
        chosen: dict[Any, int] = {}
        reasons: dict[Any, str] = {}
        for group in dict.fromkeys(part.group for part in self.parts):
            for index in range(max(len(part.readings) for part in self.parts if part.group == group)):
                if (failure := self.failure(chosen | {group: index})) is None:
                    chosen[group] = index
                    break
                reasons.setdefault(group, failure)
        return chosen, reasons

    def refusals(self, chosen: dict[Any, int], options: Options) -> dict[str, str]:
        """Of the options that are asked for."""
        found, more = self._recipe(self.dense, chosen).refusals, []

        def prepare() -> None:
            self.logits = self.baseline.logits()
            more.append(self.baseline.loss())

        if options.fused_loss and "fused_loss" not in found and (first_failure(self.ranks, prepare) or not self.logits):
            found["fused_loss"] = f"does not know how {self.name} gets from its head's output to its loss"
        asked = Options()
        for name in ("sequence_parallel", "fused_loss"):
            if getattr(options, name) and name not in found:
                asked = asked._replace(**{name: True})  # type: ignore[arg-type]
                if failure := self.failure(chosen, asked, *(more if asked.fused_loss else ())):
                    return found | {name: f"is not supported for {self.name}: {failure}"}
        return found
