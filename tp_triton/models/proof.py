"""Which of a model's recognised parts may be sharded: those with which a small copy of it matches the dense one.

A proof is stored beside the tuning table, under a digest of all that it rests on: the config, the code, the ranks and
the options.
"""

import copy
import hashlib
import inspect
import json
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch.distributed.device_mesh import DeviceMesh

from tp_triton.compute.backend import without_kernels
from tp_triton.models import compat, hints
from tp_triton.models.bytecode import closure_of, names_in
from tp_triton.models.loss import Logits
from tp_triton.models.plan import HOW_TO_PLAN, Options, Style
from tp_triton.models.recognise import Part, Recipe, compose, left_whole, parts_of
from tp_triton.models.roles import dense_class_of
from tp_triton.models.trial import Trial
from tp_triton.models.watching import LIBRARIES
from tp_triton.nn.guards import patching
from tp_triton.schedule import tables
from tp_triton.verification import runner
from tp_triton.verification.ranks import Ranks


class Proof(NamedTuple):
    """Parts are named by their `key`."""

    kept: dict[str, int]  # the reading of each that passed
    failures: dict[str, str]  # why others did not
    logits: Any  # the fields of `Logits`, or None
    refusals: dict[str, str]  # of the options that were asked for


def proved_recipe(model: Any, mesh: DeviceMesh | None, options: Options) -> Recipe:
    """A collective. The model is not touched, and may be on the meta device."""
    ranks, parts = Ranks(mesh), parts_of(model)
    path = tables.user_path().with_name("proofs") / f"{_digest(model, parts, ranks, options)}.json"
    names, stored = zip(*ranks.exchange([path.name, None if ranks.rank else _read(path)]))
    if stored[0] is not None and len(set(names)) == 1:
        proof = Proof(*stored[0])
    else:
        proof = _prove(model, parts, ranks, options)
        if ranks.rank == 0 and len(set(names)) == 1:
            _write(path, proof)
    recipe = compose(model, parts, proof.kept, proof.logits and Logits(*proof.logits))
    recipe.refusals = proof.refusals | recipe.refusals
    recipe.whole = left_whole(model, recipe, parts, proof.failures)
    if not recipe.styles:
        why = next((f": {name} is replicated, since {reason}" for name, reason in recipe.whole.items()), "")
        raise ValueError(f"no part of {type(model).__name__} can be sharded without a plan{why}. {HOW_TO_PLAN}")
    if ranks.count > 1:
        _warn_if_much_is_whole(model, recipe)
    return recipe


def _prove(model: Any, parts: list[Part], ranks: Ranks, options: Options) -> Proof:
    with _on_the_side(ranks):
        trial = Trial(model, ranks, seed=0)
        chosen = {part.group: 0 for part in trial.parts}
        failure = trial.failure(chosen)
        if failure and any(part.kind == "experts" for part in parts):  # rounding can flip a router's near tie
            trial = Trial(model, ranks, seed=1)
            failure = trial.failure(chosen)
        chosen, reasons = trial.one_by_one() if failure else (chosen, {})
        refusals = trial.refusals(chosen, options)
    if type(trial.dense) is not dense_class_of(model):
        refusals["fused_loss"] = f"needs a small copy of {type(model).__name__} itself, which could not be made"
    if type(trial.dense.base_model) is not dense_class_of(model.base_model):
        refusals["sequence_parallel"] = f"needs the loop over the layers that the config builds, not {trial.name}'s"
    tried, built = ({_likeness(part) for part in each} for each in (trial.parts, trial.all_parts))
    kept, failures = {}, {}
    for part in parts:
        if _likeness(part) in tried and part.group in chosen:
            kept[part.key] = chosen[part.group]
        elif part.group in reasons:
            failures[part.key] = reasons[part.group]
        elif _likeness(part) not in built and part.is_traced:  # it was put in after the model was built
            kept[part.key] = 0
        elif _likeness(part) not in built:
            failures[part.key] = "it is not what the model's config builds"
    return Proof(kept, failures, trial.logits, refusals)


def later_failure(model_class: Any, config: Any, mesh: DeviceMesh, styles: dict[str, Style]) -> str | None:
    """Why the code, as it is now, is wrong under those styles. A collective, for a model that is already sharded."""
    ranks, built = Ranks(mesh), []

    def build() -> None:
        with torch.device("meta"):
            built.append(model_class._from_config(copy.deepcopy(config), dtype=torch.float32))

    with _on_the_side(ranks):
        if failure := ranks.first_failure(build):
            return f"no copy could be built from the config: {failure}"
        trial = Trial(built[0], ranks, seed=0)
        held = dict(trial.dense.named_modules(remove_duplicate=False))
        trial.parts = [Part("patched", name, [style], ("",)) for name, style in styles.items() if name in held]
        return trial.failure({trial.parts[0].group: 0}) if trial.parts else "a small copy has no such part"


def _likeness(part: Part) -> Any:
    return part.kind, part.outline, repr(part.readings)


@contextmanager
def _on_the_side(ranks: Ranks) -> Iterator[None]:
    """Apart from the program's settings and generators. The small copy's warnings would be taken for the model's."""
    logging = compat.import_transformers().logging
    verbosity = logging.get_verbosity()
    logging.set_verbosity(logging.CRITICAL)
    try:
        with (
            runner.in_plain_fp32(ranks.device),
            runner.own_generators(ranks.device, 0),
            ranks.free_to_differ(),
            without_kernels(),
            runner.unexplained(),
            warnings.catch_warnings(action="ignore"),
        ):
            yield
    finally:
        logging.set_verbosity(verbosity)


def _warn_if_much_is_whole(model: Any, recipe: Recipe) -> None:
    sizes = {name: sum(p.numel() for p in model.get_submodule(name).parameters()) for name in recipe.whole}
    if (share := sum(sizes.values()) / sum(parameter.numel() for parameter in model.parameters())) > 0.25:
        largest = max(sizes, key=lambda name: sizes[name])
        warnings.warn(
            f"{share:.0%} of the weights of {type(model).__name__} are replicated on every rank, such as {largest}, "
            f"since {recipe.whole[largest]}. tp_triton.sharding_report(model) lists them.",
            stacklevel=7,
        )


def _read(path: Path) -> Proof | None:
    with suppress(OSError, ValueError, TypeError):  # a proof that is missing or damaged is made anew
        return Proof(**json.loads(path.read_bytes()))
    return None


def _write(path: Path, proof: Proof) -> None:
    with suppress(OSError):  # which costs only the next run's proof
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
            json.dump(proof._asdict(), file)
        Path(file.name).replace(path)


def _digest(model: Any, parts: list[Part], ranks: Ranks, options: Options) -> str:
    modules = dict(model.named_modules())
    classes = {base: None for module in modules.values() for base in dense_class_of(module).__mro__[:-2]}
    sources = dict.fromkeys(kind.__module__ for kind in classes if not kind.__module__.startswith("torch."))
    scopes = [*map(vars, classes), *(vars(sys.modules[name]) for name in sources if name in sys.modules)]
    seen: set[Any] = set()
    facts = [
        (_own_source(), torch.__version__, compat.import_transformers().__version__),
        (ranks.count, ranks.computes, ranks.device.type, options.sequence_parallel, options.fused_loss),
        model.config.to_json_string(use_diff=False),
        [
            (name, type(module).__qualname__, sorted(hints.switches_of(module).items()))
            for name, module in modules.items()
        ],
        [(part.key, part.readings) for part in parts],
        [
            (name, code_of(value, seen))
            for scope in scopes
            for name, value in scope.items()
            if inspect.isfunction(value) and name != compat.ADDED_LATER
        ],
    ]
    return hashlib.sha256(repr(facts).encode()).hexdigest()


@cache
def _own_source() -> str:
    files = sorted(Path(__file__).parents[1].glob("**/*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _class_name(value: Any) -> str:
    return (value if isinstance(value, type) else type(value)).__qualname__


def code_of(value: Any, seen: set[Any]) -> Any:
    """What a function computes as it is now, patches included, in a form that is the same in every process."""
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, [code_of(constant, seen) for constant in value.co_consts]
    if inspect.isfunction(value) and value not in seen:
        seen.add(value)
        if value.__code__.co_filename == patching.__file__:  # one of our guards, which the first sharding installs
            return code_of(vars(value)["__wrapped__"], seen)
        held = [*(value.__defaults__ or ()), getattr(value, "__wrapped__", None), *closure_of(value)]
        if value.__globals__.get("__name__", "").partition(".")[0] not in LIBRARIES:  # a patch's own helpers
            held += [each for each in map(value.__globals__.get, names_in(value.__code__)) if callable(each)]
        return [code_of(each, seen) for each in (value.__code__, *held)]
    if isinstance(value, partial):
        return code_of((value.func, value.args, *value.keywords.items()), seen)
    if inspect.ismethod(value):
        return code_of(value.__func__, seen)
    if callable(value):  # a builtin, a class or an object
        return getattr(value, "__qualname__", None) if inspect.isroutine(value) else _class_name(value)
    if isinstance(value, tuple):
        return [code_of(each, seen) for each in value]
    return value if type(value) in (bool, int, float, str) else None
