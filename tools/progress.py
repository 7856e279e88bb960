"""Which steps of `gpu_pass` are left, which goes next, and for how long. It outlasts a run, in the result file."""

from collections import Counter
from collections.abc import Iterable, Sequence

from bench.common import results
from bench.common.isolation import Ended
from bench.common.results import Row, failed
from tools.steps import Key, Step


class Progress:
    def __init__(self, plan: Sequence[Step], chosen: Sequence[Step], checks: list[Row]) -> None:
        """`checks` has an outcome for each step that was ever tried, and is kept up to date."""
        self.plan, self.chosen, self.checks = plan, chosen, checks
        self._code = results.source_hash(results.EVERYTHING)
        self._code_and_tests = results.source_hash((*results.EVERYTHING, "tests/**/*.py"))
        self._tries: Counter[Key] = Counter()  # in this run

    def _sources(self, step: Step) -> str:
        return self._code_and_tests if step.phase == "tests" else self._code

    def outcome(self, step: Step) -> Row:
        """Empty if the step has not been tried with today's sources."""
        found: Row = next((row for row in self.checks if (row["suite"], row["case"]) == step.key), {})
        return found if found.get("sources") == self._sources(step) else {}

    def left(self) -> list[Step]:
        """In the order in which they will run: a step that wasted its turn goes behind those that have wasted fewer."""

        def setbacks(step: Step) -> int:
            outcome = self.outcome(step)
            forgiven = bool(step.share and outcome.get("cut_off"))  # a share is only an estimate
            return max(0, outcome.get("setbacks", 0) - forgiven)

        return sorted((step for step in self.chosen if not self.outcome(step).get("passed")), key=setbacks)

    def next(self, seconds_left: float) -> tuple[Step, float] | None:
        """A step and its seconds. What one of the first steps leaves of its share goes to the later ones."""
        left = self.left()
        steps = [step for step in left if not self._tries[step.key]]
        if not any(step.share for step in steps):  # tuning goes on where it stopped, so it is worth a second try
            cut_off = [step for step in left if step.share and self.outcome(step).get("cut_off")]
            steps[:0] = [step for step in cut_off if step.phase == "tuning" and self._tries[step.key] == 1]
        if not steps or seconds_left <= 0:
            return None
        step = steps[0]
        share = step.share and step.share * max(1, seconds_left / sum(other.share for other in steps))
        return step, min(seconds_left, step.limit, share or step.limit)

    def record(self, step: Step, ended: Ended, allowed: float, seconds_left: float, seconds: float) -> Row:
        """`allowed` and `seconds_left` are the step's time and the run's when the step began."""
        before = self.outcome(step)
        outcome = {"suite": step.phase, "case": step.case, "passed": not ended.fault, "seconds": round(seconds, 1)}
        outcome["sources"] = self._sources(step)
        if failure := before.get("fault") if failed(before) else before.get("earlier_fault"):
            outcome["earlier_fault"] = failure  # one that comes and goes may be a race
        if ended.fault:
            only_came_last = ended.timed_out and allowed == seconds_left and bool(self._tries)
            outcome |= {
                "fault": ended.fault.splitlines()[0][:300],
                "optional": step.optional,
                "cut_off": ended.timed_out and allowed < step.limit,
                "setbacks": before.get("setbacks", 0) + (not only_came_last),
            }
        else:  # what was timed before its GEMMs were tuned is timed again
            self.forget(other for other in self.plan if other.tuning == step.key)
        results.put(self.checks, outcome)
        self._tries[step.key] += 1
        return outcome

    def forget(self, steps: Iterable[Step]) -> None:
        keys = {step.key for step in steps}
        self.checks[:] = [row for row in self.checks if (row["suite"], row["case"]) not in keys]
        for key in keys:
            del self._tries[key]
