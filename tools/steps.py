"""The steps of `gpu_pass`, most important first, and the time that each may take."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from bench import decode, gemm, mlp, overlap_emulated
from bench.common import model_row
from bench.common.cases import Case
from bench.common.race import Rig
from bench.common.results import Row
from bench.common.shapes import Shape, Sizes
from tools import commands, tuning
from tools.commands import Command

PHASES = (
    "tests",
    "gemm",
    "mlp",
    "layer",
    "decode",
    "overlap-emulated",
    "model-emulated",
    "sanitizer",
    "shared-card",
    "tuning",
)
Key = tuple[str, str]

# Seconds that the first steps can count on. They are estimates for 16 cores, and add up to just under 9 minutes.
# The kernels' tests compile a few hundred kernels. Tuning the headline at 8192 tokens times about 300 candidates for 24
# GEMMs, at 0.1 to 0.2 s each, after compiling about 100 distinct kernels. max-autotune compiles and times about 20
# kernels for each of an MLP's GEMMs, two forward and four backward. The other steps find most of their kernels cached.
_SHARES = {"tests": 100, "tuning": 110, "gemm": 12, "mlp": 70, "overlap-emulated": 32}
# Seconds after which a step has hung. The longest fits into one run of the default length.
_LIMITS = {
    "tests": 450,
    "sanitizer": 450,
    "tuning": 300,
    "mlp": 240,
    "layer": 300,
    "shared-card": 240,
    "model-emulated": 450,
}
_LIMIT = 150


class Step(NamedTuple):
    phase: str
    case: str
    action: Command | Callable[[Rig], Iterator[Row]]
    shape: str = ""
    tuning: Key | None = None  # the step that tunes its GEMMs
    share: float = 0  # only the first steps have one

    @property
    def key(self) -> Key:
        return self.phase, self.case

    @property
    def optional(self) -> bool:
        return isinstance(self.action, Command) and self.action.optional

    @property
    def limit(self) -> float:
        return 90 if self.optional else _LIMITS.get(self.phase, _LIMIT)  # NCCL may well hang on a shared card


def _commands(phase: str, *found: Command) -> list[Step]:
    return [Step(phase, command.name, command) for command in found]


def _cases(sizes: Sizes, shape: Shape, tokens: int, sequence_parallel: bool) -> list[Case]:
    """All that is timed of one shape at one token count."""
    overlaps = overlap_emulated.cases(sizes, shape, tokens, sequence_parallel)
    if sequence_parallel:
        return overlaps
    models = [
        Case("model-emulated", call.name, tokens, partial(model_row.emulated, call))
        for call in sizes.model_calls(real=False)
        if (call.shape.name, call.tokens) == (shape.name, tokens)
    ]
    return [*(case for suite in (gemm, mlp, decode) for case in suite.cases(sizes, shape, tokens)), *overlaps, *models]


def _tuned_then_timed(sizes: Sizes, shape: Shape, tokens: int, sequence_parallel: bool = False) -> list[Step]:
    name = f"{shape.name}{', sequence parallel' if sequence_parallel else ''} at {tokens} tokens"
    tune = Step("tuning", name, partial(tuning.tune, shape, tokens, sequence_parallel), shape.name)
    cases = _cases(sizes, shape, tokens, sequence_parallel)
    return [tune, *(Step(case.suite, str(case), case, shape.name, tune.key) for case in cases)] if cases else []


def plan(rig: Rig) -> list[Step]:
    sizes, real = rig.sizes, not rig.dry_run
    (headline, *others), (most, *fewer) = sizes.shapes, sizes.token_counts()
    first = [*_commands("tests", commands.kernel_tests(rig.dry_run)), *_tuned_then_timed(sizes, headline, most)]
    steps = sorted((step._replace(share=_SHARES.get(step.phase, 0)) for step in first), key=lambda step: not step.share)
    steps += _tuned_then_timed(sizes, headline, most, sequence_parallel=True)
    check, *ragged = _commands("shared-card", *commands.shared_card(rig.dry_run))
    steps += [check, *_commands("tests", *(commands.stream_tests() if real else ()))]
    for tokens in fewer:
        steps += _tuned_then_timed(sizes, headline, tokens) + _tuned_then_timed(sizes, headline, tokens, True)
    steps += [*_commands("sanitizer", commands.sanitizer(rig.dry_run)), *ragged]
    for tokens in (most, *fewer):
        for shape in others:
            steps += _tuned_then_timed(sizes, shape, tokens)
    return steps + _commands("tests", *(commands.other_tests() if real else ()))
