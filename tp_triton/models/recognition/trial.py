"""Keeps those of a model's recognised parts with which a small copy of it matches the dense one, on these ranks."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from tp_triton.models import families
from tp_triton.models.options import Options
from tp_triton.models.plan import HOW_TO_PLAN, MLP, join
from tp_triton.models.recipe import Recipe
from tp_triton.models.recognition import leftovers, small
from tp_triton.models.recognition.checks import Baseline, Check
from tp_triton.models.recognition.parts import Part, compose, parts_of
from tp_triton.models.runtime.loss import Logits
from tp_triton.models.shard import shard
from tp_triton.models.tracing import arguments_of
from tp_triton.models.verification import compare
from tp_triton.models.verification.ranks import Ranks


def verified_recipe(model: Any, mesh: DeviceMesh | None, options: Options) -> Recipe:
    """A collective. The model is not touched, and may be on the meta device."""
    ranks, parts = Ranks(mesh), parts_of(model)
    with compare.in_plain_fp32(ranks.device), compare.own_generators(ranks.device, 0), _quiet():
        trial = _Trial(model, ranks, seed=0)
        chosen = {part.group: 0 for part in trial.parts}
        failure = trial.failure(chosen)
        if failure and any(part.role == "experts" for part in parts):  # rounding can flip a router's near tie
            trial = _Trial(model, ranks, seed=1)
            failure = trial.failure(chosen)
        chosen, reasons = trial.one_by_one() if failure else (chosen, {})
        refusals = trial.refusals(chosen, options)
    held = {(part.role, part.outline, repr(part.readings)) for part in trial.parts}
    verified = [part for part in parts if (part.role, part.outline, repr(part.readings)) in held]
    recipe = trial.completed(model, compose(model, verified, chosen))
    recipe.refusals = refusals | recipe.refusals
    recipe.whole = leftovers.reasons(model, recipe, parts, reasons)
    if not recipe.styles:
        why = next((f": {name} stays whole, since {reason}" for name, reason in recipe.whole.items()), "")
        raise ValueError(f"no part of {type(model).__name__} can be sharded without a plan{why}. {HOW_TO_PLAN}")
    if ranks.count > 1:
        leftovers.warn_if_many(model, recipe)
    return recipe


@contextmanager
def _quiet() -> Iterator[None]:
    """Warnings about the small copy would be taken for warnings about the model."""
    logging = families.import_transformers().logging
    verbosity = logging.get_verbosity()
    logging.set_verbosity(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.set_verbosity(verbosity)


class _Trial:
    baseline: Baseline
    logits: Logits | None

    def __init__(self, model: Any, ranks: Ranks, seed: int) -> None:
        self.ranks, self.name, self.logits, failures = ranks, type(model).__name__, None, []

        def build(config: Any) -> None:
            self.baseline = Baseline(small.build(model, config(), seed).to(ranks.device), ranks)

        for config in small.configs(model, ranks.count):
            failures.append(ranks.first_failure(partial(build, config)))
            if failures[-1] is None:
                break
        else:
            causes = [failure for failure in failures if "it would have" not in failure] or failures
            raise ValueError(f"no small copy of {self.name} could be made to verify it ({causes[-1]}). {HOW_TO_PLAN}")
        self.dense = self.baseline.dense
        if len(set(ranks.exchange(repr([check.what for check in self.baseline.checks])))) > 1:
            raise ValueError(f"the ranks' copies of {self.name} differ in what they can run")
        parts = parts_of(self.dense)
        ran = {(part.role, part.outline) for part in parts if self._ran(part)}
        self.parts = [part for part in parts if part.role == "vocabulary" or (part.role, part.outline) in ran]

    def _ran(self, part: Part) -> bool:
        inner = part.readings[0].out if isinstance(part.readings[0], MLP) else ""
        return id(self.dense.get_submodule(join(part.name, inner))) in self.baseline.ran

    def completed(self, model: Any, recipe: Recipe) -> Recipe:
        """With what the options need, or why they cannot be had."""
        stacks = dict.fromkeys(name.rpartition(".")[0] for name in recipe.layers)
        stacks = {
            name: None
            for name in stacks
            if isinstance(layers := model.get_submodule(name), nn.ModuleList)
            and all(f"{name}.{place}" in recipe.layers for place in range(len(layers)))
            and "input_ids" in arguments_of(model.get_submodule(name.rpartition(".")[0]))
        }
        refusals = {}
        if len(stacks) != 1:
            refusals["sequence_parallel"] = f"needs a decoder whose layers all run as blocks, and {self.name} has none"
        heads = [key for key, child in model.named_children() if child is model.get_output_embeddings()]
        if not (heads and recipe.styles.get(heads[0]) == "head" and "labels" in arguments_of(model)):
            refusals["fused_loss"] = f"needs a causal language model with a plain head, not a {self.name}"
        stack = next(iter(stacks), None)
        return replace(recipe, stack=stack, logits=self.logits, refusals=refusals, random=self.baseline.random)

    def failure(self, chosen: dict[Any, int], options: Options = Options(), *more: Check) -> str | None:  # noqa: B008
        """Why the small copy does not match with those parts. The same on every rank."""
        ours, ranks = copy.deepcopy(self.dense), self.ranks
        recipe, checks = self.completed(ours, compose(ours, self.parts, chosen)), [*more, *self.baseline.checks]

        def dry_run() -> None:
            shard(ours, ranks.mesh, {}, {"": recipe}, options)
            buffers = {name: buffer.clone() for name, buffer in ours.named_buffers()}
            for check in checks if ranks.group else ():
                check.run(ours)
            for name, buffer in ours.named_buffers():  # training mode moves a batch norm's
                if name in buffers and buffer.shape == buffers[name].shape:
                    buffer.copy_(buffers[name])

        if failure := ranks.first_failure(dry_run):
            return f"a small copy failed with {failure}"
        for check in checks if ranks.computes else ():
            found: dict[str, Any] = {}
            if ranks.group:
                found = check.run(ours)
            elif failure := ranks.first_failure(lambda: found.update(check.run(ours))):  # noqa: B023
                return f"a small copy failed with {failure}"
            if check.expected is None:
                if not compare.alike(ranks.exchange(compare.fingerprint(found))):
                    return f"the ranks of a small copy disagreed in {check.what}"
                continue
            for name, error in ranks.worst(compare.errors(found, check.expected)).items():
                if error > compare.LIMIT:
                    return f"in {check.what}, a small copy's {name} was {error:.2g} from the dense one's"
        return None

    def one_by_one(self) -> tuple[dict[Any, int], dict[Any, str]]:
        """The reading of each group that passes beside those before it, and why the other groups do not."""
        if failure := self.failure({}):
            raise ValueError(f"{self.name} cannot be sharded, since even with every part whole {failure}")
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
        found, more = self.completed(self.dense, compose(self.dense, self.parts, chosen)).refusals, []

        def prepare() -> None:
            self.logits = self.baseline.logits()
            more.append(self.baseline.loss())

        if options.fused_loss and "fused_loss" not in found and (self.ranks.first_failure(prepare) or not self.logits):
            found["fused_loss"] = f"does not know how {self.name} gets from its head's output to its loss"
        asked = Options()
        for name in ("sequence_parallel", "fused_loss"):
            if getattr(options, name) and name not in found:
                asked = asked._replace(**{name: True})  # type: ignore[arg-type]
                if failure := self.failure(chosen, asked, *(more if asked.fused_loss else ())):
                    return found | {name: f"cannot be honoured for {self.name}: {failure}"}
        return found
