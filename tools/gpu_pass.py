"""Everything that one GPU can show: tests, tuning, benchmarks, the sanitizer, and two ranks on the card.

The steps run most important first, until the time is up. Run it again with the same folder, and it goes on from there.
Results are saved after every case, and a failing case costs only itself.
"""

import argparse
import math
import os
import signal
import sys
import time
from collections import Counter
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from bench.common import isolation, results, summary
from bench.common.race import Rig, parse_with_rig
from bench.common.results import failed
from tools import STARTED, steps
from tools.commands import Command
from tools.progress import Progress
from tools.steps import PHASES, Step
from tp_triton.schedule import tables

_CLOSING_SECONDS = 5  # to stop the last step, print the tables and exit


class Pass:
    def __init__(self, rig: Rig, out: Path, plan: list[Step], chosen: list[Step]) -> None:
        self.rig, self.log = rig, out / "log.txt"
        self.document: dict[str, Any] = results.new(rig.name, results.PIPELINE, rig.dry_run) | {"checks": []}
        self.path = out / results.file_name(self.document)
        if self.path.exists():
            self.document = results.merged(results.load(self.path), self.document)
        self.progress = Progress(plan, chosen, self.document["checks"])

    def run(self, deadline: float) -> None:
        results.save(self.path, self.document)
        with closing(isolation.Worker(self.log)) as worker:
            while turn := self.progress.next(left := deadline - (began := time.monotonic())):
                step, seconds = turn
                if isinstance(step.action, Command):
                    worker.close()  # it holds the card's memory
                    ended = self._run_command(step.action, min(seconds, deadline - time.monotonic()))
                else:
                    ended = worker.run(partial(step.action, self.rig), seconds, partial(self._keep, step))
                outcome = self.progress.record(step, ended, seconds, left, time.monotonic() - began)
                results.save(self.path, self.document)
                if ended.fault:
                    with self.log.open("a", encoding="utf-8") as log:
                        print(f"\n{step.phase}, {step.case}: {ended.fault}", file=log)
                verdict = "cut off" if outcome.get("cut_off") else outcome.get("fault", "ok")
                print(f"{step.phase}, {step.case}: {verdict} ({outcome['seconds']:.0f} s)", flush=True)

    def _keep(self, step: Step, row: results.Row) -> None:
        tuning = next(other for other in self.progress.plan if other.key == step.tuning)
        results.put(self.document["rows"], row | {"after_tuning": bool(self.progress.outcome(tuning).get("passed"))})
        results.save(self.path, self.document)

    def _run_command(self, command: Command, seconds: float) -> isolation.Ended:
        with self.log.open("a+", encoding="utf-8", errors="replace") as log:
            print("\n$", *command.words, file=log, flush=True)
            start = log.tell()
            ended = isolation.run_command(command.words, command.environment, seconds, log)
            if ended.fault:
                log.seek(start)
                print(log.read()[-2000:])
        return ended

    def show(self) -> int:
        """Prints where the chosen steps stand, over all runs. Returns the exit status."""
        progress, rows = self.progress, self.document["rows"]
        for suite in dict.fromkeys(row["suite"] for row in rows):
            if any(step.phase == suite for step in progress.chosen):
                print(f"\n{suite}\n{summary.table(suite, rows)}")
        print(f"\n{self.document['device']}")
        if not self.rig.dry_run:
            print(f"{summary.targets(rows)}\n")
        outcomes = [outcome for outcome in map(progress.outcome, progress.chosen) if outcome]
        print(f"{summary.checks(outcomes)}\nSaved in {self.path}")
        if left := [step for step in progress.left() if not failed(progress.outcome(step))]:
            counts = ", ".join(f"{count} of {phase}" for phase, count in Counter(s.phase for s in left).items())
            print(f"Time is up, with {len(left)} of {len(progress.chosen)} steps left: {counts}.")
            print(f"The same command goes on with {left[0].phase}, {left[0].case}.")
        elif not progress.left():
            print("Every step has passed. To measure them again, add --again.")
        return int(any(failed(outcome) and not outcome["optional"] for outcome in outcomes))


def _minutes(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be a positive number of minutes, not {text!r}")
    return float(text)


def main(started: float) -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.gpu_pass", description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="the folder for the results, the log and the table")
    parser.add_argument("--minutes", type=_minutes, default=9.0, help="the time for the whole run (default: 9)")
    parser.add_argument("--phases", nargs="+", choices=PHASES, default=PHASES, metavar="PHASE", help=", ".join(PHASES))
    parser.add_argument("--only", default="", metavar="TEXT", help="only the cases whose name or shape holds this")
    parser.add_argument("--again", action="store_true", help="forget which of these cases have run; keep the table")
    arguments, rig = parse_with_rig(parser)
    # Tuning fills a table in the folder, and the suites go by that and by the shipped ones, never by the user's.
    os.environ.update(TP_TRITON_CACHE=str(arguments.out.resolve()), PYTHONUNBUFFERED="1")
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))

    plan, only = steps.plan(rig), arguments.only.lower()
    chosen = [s for s in plan if s.phase in arguments.phases and (only in s.case.lower() or only in s.shape.lower())]
    if not chosen:
        parser.error(f"no case of {', '.join(arguments.phases)} has {arguments.only!r} in its name")
    run = Pass(rig, arguments.out, plan, chosen)
    if arguments.again:
        run.progress.forget(chosen)
    if not tables.user_path().exists():
        run.progress.forget(step for step in plan if step.phase == "tuning")
    run.run(started + 60 * arguments.minutes - _CLOSING_SECONDS)
    sys.exit(run.show())


if __name__ == "__main__":
    main(STARTED)
