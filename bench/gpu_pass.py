"""Everything that one GPU can show: tests, benchmarks, the sanitizer, two ranks on the card, and tuning.

Each phase stops by itself within 8 minutes. Results are saved after every case, and a failing case costs only itself.
"""

import argparse
import os
import signal
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

from bench import commands, isolation, results, suites, summary
from bench.race import Rig, parse_with_rig

PHASES = ("tests", "gemm", "mlp", "decode", "overlap-emulated", "sanitizer", "shared-card", "tuning")
PHASE_SECONDS = 450
_CASE_SECONDS = 150


class Pass:
    def __init__(self, rig: Rig, out: Path, only: str) -> None:
        self.rig, self.only, self.log = rig, only.lower(), out / "log.txt"
        self.document: dict[str, Any] = results.new(rig.name, results.PIPELINE, rig.rehearsal) | {"checks": []}
        self.path = out / results.file_name(self.document)
        self.outcomes: list[results.Row] = []  # of this run alone
        if self.path.exists():
            self.document = results.merged(results.load(self.path), self.document)
        results.save(self.path, self.document)

    def run(self, phase: str) -> None:
        self._since = time.monotonic()
        (self._run_commands if phase in commands.PHASES else self._run_suite)(phase, self._since + PHASE_SECONDS)

    def _run_suite(self, suite: str, deadline: float) -> None:
        cases = [case for case in suites.cases(suite, self.rig.sizes) if self.only in str(case).lower()]
        jobs = [partial(case.run, self.rig) for case in cases]
        for place, news in isolation.run_jobs(jobs, deadline, _CASE_SECONDS):
            case = cases[place]
            if isinstance(news, isolation.Ended):
                self._record(suite, str(case), news.fault)
            else:
                results.put(self.document["rows"], {"suite": suite, "case": case.name, "tokens": case.tokens} | news)
                results.save(self.path, self.document)

    def _run_commands(self, phase: str, deadline: float) -> None:
        for command in commands.PHASES[phase](self.rig.rehearsal):
            if self.only in command.name.lower():
                seconds = min(command.seconds, deadline - time.monotonic())
                fault = self._fault_of(command, seconds) if seconds > 0 else isolation.OUT_OF_TIME
                self._record(phase, command.name, fault, command.optional)

    def _fault_of(self, command: commands.Command, seconds: float) -> str | None:
        with self.log.open("a+", encoding="utf-8", errors="replace") as log:
            print("\n$", *command.words, file=log, flush=True)
            start = log.tell()
            status = isolation.run_command(command.words, command.environment, seconds, log)
            log.seek(start)
            output = log.read()
        if status == 0 or (command.refusal and command.refusal in output):
            return None
        print(output[-2000:])
        return status if isinstance(status, str) else f"exit status {status}"

    def _record(self, phase: str, case: str, fault: str | None, optional: bool = False) -> None:
        seconds, self._since = round(time.monotonic() - self._since, 1), time.monotonic()
        outcome = {"suite": phase, "case": case, "passed": not fault, "seconds": seconds}
        if fault:
            with self.log.open("a", encoding="utf-8") as log:
                print(f"\n{phase}, {case}: {fault}", file=log)
            outcome |= {"fault": fault.splitlines()[0][:300], "optional": optional}
        self.outcomes.append(outcome)
        results.put(self.document["checks"], outcome)
        results.save(self.path, self.document)
        print(f"{phase}, {case}: {outcome.get('fault', 'ok')} ({seconds:.0f} s)", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu_pass", description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="the folder for the results, the log and the table")
    parser.add_argument("--phases", nargs="+", choices=PHASES, default=PHASES, metavar="PHASE", help=", ".join(PHASES))
    parser.add_argument("--only", default="", metavar="TEXT", help="only the cases whose name holds this")
    arguments, rig = parse_with_rig(parser)
    # Tuning fills a table in the folder, and the suites go by that and by the shipped ones, never by the user's.
    os.environ.update(TP_TRITON_CACHE=str(arguments.out.resolve()), PYTHONUNBUFFERED="1")
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))

    run = Pass(rig, arguments.out, arguments.only)
    for phase in arguments.phases:
        run.run(phase)
    if not run.outcomes:
        parser.error(f"no case of {', '.join(arguments.phases)} has {arguments.only!r} in its name")
    rows = [row for row in run.document["rows"] if row["suite"] in arguments.phases]
    for suite in dict.fromkeys(row["suite"] for row in rows):
        print(f"\n{suite}\n{summary.table(suite, rows)}")
    print(f"\n{run.document['device']}")
    if not rig.rehearsal:
        print(f"{summary.targets(run.document['rows'])}\n")
    print(f"{summary.checks(run.outcomes)}\nSaved in {run.path}")
    sys.exit(any(not (outcome["passed"] or outcome["optional"]) for outcome in run.outcomes))


if __name__ == "__main__":
    main()
