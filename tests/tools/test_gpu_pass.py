"""`gpu_pass`'s order, budget and resuming: its real plan, on a fake clock and with steps that only take time."""

import os
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from bench.common import isolation, results, summary
from bench.common.race import Rig
from tools import gpu_pass, steps
from tools.commands import Command

RIG = Rig(torch.device("cpu"), dry_run=False)
PLAN = steps.plan(RIG)
HEADLINE = [
    ("tests", "the kernels' tests"),
    ("tuning", "headline at 8192 tokens"),
    ("gemm", "8192x4096x8192 NT at 8192 tokens"),
    ("gemm", "8192x8192x4096 NN at 8192 tokens"),
    ("gemm", "4096x8192x8192 TN at 8192 tokens"),
    ("mlp", "headline forward at 8192 tokens"),
    ("mlp", "headline forward + backward at 8192 tokens"),
    ("overlap-emulated", "headline mlp at 8192 tokens"),
    ("overlap-emulated", "headline block at 8192 tokens"),
    ("overlap-emulated", "headline mlp, forward + backward at 8192 tokens"),
    ("overlap-emulated", "headline block, forward + backward at 8192 tokens"),
]
KERNELS, TUNING = HEADLINE[:2]
HANGS, FAILS = float("inf"), "RuntimeError: an illegal memory access"


class Machine:
    """A step takes 10 s unless `fates` has other seconds for it, or a fault."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.now, self.fates = folder, 0.0, {}
        worker = SimpleNamespace(run=self.run_job, close=lambda: None)
        monkeypatch.setattr(gpu_pass, "time", SimpleNamespace(monotonic=lambda: self.now))
        monkeypatch.setattr(gpu_pass, "parse_with_rig", lambda parser: (parser.parse_args(), RIG))
        monkeypatch.setattr(gpu_pass, "signal", mock.Mock())
        monkeypatch.setattr(steps, "plan", lambda rig: PLAN)
        monkeypatch.setattr(isolation, "Worker", lambda log: worker)
        monkeypatch.setattr(isolation, "run_command", self.run_command)

    def spend(self, step, seconds):
        self.ran.append(step.key)
        fate = self.fates.get(step.key, 10)
        needed = 10 if fate == FAILS else fate
        self.now += min(needed, seconds)
        if needed > seconds:
            return isolation.Ended("stopped", timed_out=True)
        return isolation.Ended(FAILS if fate == FAILS else None)

    def run_command(self, words, environment, seconds, log):
        return self.spend(next(s for s in PLAN if isinstance(s.action, Command) and s.action.words is words), seconds)

    def run_job(self, job, seconds, report):
        tuning = (s for s in PLAN if s.phase == "tuning" and s.action.args == job.args[:-1])
        step = next((s for s in PLAN if s.action is job.func), None) or next(tuning)
        ended = self.spend(step, seconds)
        if step.phase == "tuning":
            (self.folder / "table.json").touch()
        elif not ended.fault:
            case = {"suite": step.phase, "case": step.action.name, "tokens": step.action.tokens}
            report(case | {"ours_us": 1.0, "peers_us": {"peer": 2.0}})
        return ended

    def run(self, *flags, starting=15):
        """The steps that it began. `starting` is the seconds that the imports took."""
        self.ran, self.now = [], starting
        argv = ["gpu_pass", "--out", str(self.folder), *map(str, flags)]
        with mock.patch.object(sys, "argv", argv), mock.patch.dict(os.environ), pytest.raises(SystemExit) as ended:
            gpu_pass.main(0.0)
        self.status = ended.value.code
        return self.ran

    def saved(self, section):
        return results.load(self.folder / "cpu.json")[section]


@pytest.fixture
def machine(tmp_path, monkeypatch):
    return Machine(tmp_path, monkeypatch)


def test_the_plan_tunes_what_it_times_first_and_covers_the_targets():
    keys = [step.key for step in PLAN]
    assert keys[: len(HEADLINE)] == HEADLINE and len(set(keys)) == len(keys)
    assert {step.phase for step in PLAN} == set(steps.PHASES)
    timed = [step for step in PLAN if step.phase != "tuning" and not isinstance(step.action, Command)]
    for step in timed:
        shape, tokens, sequence_parallel = PLAN[keys.index(step.tuning)].action.args
        assert keys.index(step.tuning) < keys.index(step.key)
        assert (shape.name, tokens, sequence_parallel) == (step.shape, step.action.tokens, "sequence" in step.case)
    for target in summary.TARGETS:
        rows = [{"case": s.action.name, "tokens": s.action.tokens} for s in timed if s.phase == target.suite]
        assert sum(map(target.covers, rows)) == target.cases > 0


def test_the_plan_runs_every_test_file():
    named = [word for s in PLAN if s.phase == "tests" for word in s.action.words if str(word).startswith("tests/")]
    assert sorted(named) == sorted(
        str(path.relative_to(results.ROOT)) for path in results.ROOT.glob("tests/**/test_*.py")
    )


@pytest.mark.parametrize("minutes", [None, 0.1, 0.5, 3])
def test_the_budget_holds_if_everything_hangs(machine, minutes, capsys):
    machine.fates = {step.key: HANGS for step in PLAN}
    ran = machine.run(*(["--minutes", minutes] if minutes else []), starting=5)
    assert machine.now < 60 * (minutes or 9) and machine.status == 0
    assert f"{len(PLAN)} of {len(PLAN)} steps left" in capsys.readouterr().out
    assert minutes or ran[: len(HEADLINE)] == HEADLINE


def test_slow_first_steps_leave_the_headline_figures_their_shares(machine):
    machine.fates = {step.key: step.share for step in PLAN[: len(HEADLINE)]} | {KERNELS: HANGS, TUNING: HANGS}
    machine.run()
    assert [(o["suite"], o["case"]) for o in machine.saved("checks") if o["passed"]] == HEADLINE[2:]


def test_what_a_quick_step_leaves_goes_to_a_slow_one(machine):
    machine.fates = {TUNING: 1.2 * PLAN[1].share}
    machine.run("--only", "headline")
    assert all(row["after_tuning"] for row in machine.saved("rows"))


def test_later_runs_go_on_until_all_is_done(machine, capsys):
    flags = ("--only", "Llama 3 70B")
    first, second = machine.run(*flags, "--minutes", 1.1), machine.run(*flags)
    assert len(first) == 5 and first[-1] == second[0]  # which was cut off
    assert first + second[1:] == [step.key for step in PLAN if step.shape == "Llama 3 70B"]
    assert machine.run(*flags) == [] and machine.status == 0 and "Every step has passed" in capsys.readouterr().out
    assert len(machine.run(*flags, "--phases", "gemm", "--again", "--minutes", 1)) == 4
    assert len(machine.run(*flags)) == 5  # the rest of its nine GEMMs


def test_figures_from_before_the_tuning_are_marked_and_measured_again(machine, capsys):
    flags = ("--only", "at 8192", "--phases", "tuning", "gemm", "--minutes", 3)
    machine.fates = {TUNING: HANGS}
    assert machine.run(*flags) == [*HEADLINE[1:5], TUNING] and machine.status == 0
    assert [row["after_tuning"] for row in machine.saved("rows")] == [False] * 3
    assert "(untuned)" in capsys.readouterr().out
    machine.fates = {}
    assert machine.run(*flags)[:4] == HEADLINE[1:5]
    assert [row["after_tuning"] for row in machine.saved("rows")[:3]] == [True] * 3


def test_a_step_that_overran_its_share_keeps_its_place_once(machine):
    machine.fates = {KERNELS: HANGS}
    assert machine.run("--minutes", 3)[0] == machine.run("--minutes", 3)[0] == KERNELS
    assert KERNELS not in machine.run("--minutes", 3)


@pytest.mark.parametrize("fate", [FAILS, HANGS])
def test_a_step_that_never_passes_goes_last_and_is_a_failure(machine, fate):
    flags, bad = ("--phases", "decode"), ("decode", "headline at 64 tokens")
    machine.fates = {bad: fate}
    assert machine.run(*flags, "--minutes", 1)[0] == bad
    ran = machine.run(*flags)
    assert ran.index(bad) == len(ran) - 1 and machine.status == 1
    assert [outcome["passed"] for outcome in machine.saved("checks")] == [False] + [True] * 20
    assert f"decode, {bad[1]}: " in (machine.folder / "log.txt").read_text()


def test_a_failure_that_goes_away_is_still_shown(machine, capsys):
    machine.fates = {KERNELS: FAILS}
    machine.run("--only", "kernels")
    machine.fates = {}
    assert machine.run("--only", "kernels") == [KERNELS] and machine.status == 0
    assert "the kernels' tests (on an earlier try)" in capsys.readouterr().out


def test_an_optional_step_cannot_fail_the_pass(machine):
    machine.fates = {("shared-card", "nccl"): FAILS}
    assert len(machine.run("--phases", "shared-card")) == 4 and machine.status == 0


def test_other_sources_or_a_lost_table_start_the_steps_anew(machine, monkeypatch):
    flags = ("--only", "headline", "--phases", "tuning", "gemm")
    first = machine.run(*flags)
    (machine.folder / "table.json").unlink()
    assert machine.run(*flags) == first
    monkeypatch.setattr(results, "EVERYTHING", results.KERNELS)
    assert machine.run(*flags) == first and machine.run(*flags) == []


@pytest.mark.parametrize("flags", [("--only", "no such case"), *(("--minutes", bad) for bad in (0, -1, "nan", "inf"))])
def test_bad_flags_are_refused(machine, flags, capsys):
    assert machine.run(*flags) == [] and machine.status == 2 and str(flags[1]) in capsys.readouterr().err
