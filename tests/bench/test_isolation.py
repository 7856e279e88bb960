"""The processes that the benchmarks' cases and commands run in."""

import os
import time
from contextlib import closing
from functools import partial

from bench.common import isolation


def job(fate):
    yield {"process": os.getpid(), "setting": os.environ.get("SET_LATER")}
    if fate == "raises":
        raise RuntimeError("an illegal memory access")
    if fate == "dies":
        os._exit(7)
    while fate == "chatters":
        yield {}
        time.sleep(0.01)


def test_a_failing_case_costs_only_itself(monkeypatch):
    rows, faults = [], []
    with closing(isolation.Worker()) as worker:
        for fate in ("ends", "raises", "dies"):
            faults.append(worker.run(partial(job, fate), 120, rows.append).fault)
            monkeypatch.setenv("SET_LATER", "yes")
    assert faults[0] is None and faults[2] == "the process died with status 7"
    assert faults[1].startswith("RuntimeError: an illegal memory access\nTraceback")
    assert rows[0]["process"] == rows[1]["process"] != rows[2]["process"] and rows[2]["setting"] == "yes"


def test_a_case_is_stopped_when_its_time_is_up_even_if_it_keeps_talking():
    rows = []
    with closing(isolation.Worker()) as worker:
        worker.run(partial(job, "ends"), 120, rows.append)
        assert worker.run(partial(job, "chatters"), 0.2, rows.append).timed_out
        assert not os.path.exists(f"/proc/{rows[0]['process']}")


def test_a_command_that_fails_hangs_or_is_missing_is_reported(tmp_path):
    with (tmp_path / "log").open("w") as log:
        run = partial(isolation.run_command, environment={"STATUS": "3"}, log=log)
        assert run(["true"], seconds=60) == (None, False)
        assert run(["sh", "-c", "exit $STATUS"], seconds=60) == ("exit status 3", False)
        assert run(["sleep", 600], seconds=0.1) == ("stopped after 0 s", True)
        assert "cannot be started" in run([tmp_path / "absent"], seconds=1).fault
