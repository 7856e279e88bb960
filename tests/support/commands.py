"""Runs a program as a user would: from the checkout, and without the interpreter.

`python` and `torchrun` start fresh processes, which take seconds to import torch. `forked` does not.
"""

import gc
import os
import runpy
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from hypothesis import settings

from tests.support import ranks

ROOT = Path(__file__).parents[2]


def python(*arguments, cwd=ROOT, path=ROOT):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(
        command, cwd=cwd, env=environment | {"PYTHONPATH": str(path)}, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def torchrun(*arguments, cwd=ROOT):
    if torch.cuda.device_count() == 1:
        pytest.skip("NCCL takes one rank a GPU")
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return python("-m", "torch.distributed.run", *loopback, "--nproc-per-node=2", *arguments, cwd=cwd)


class Ended(NamedTuple):
    status: int
    out: str
    err: str


def _be_rank(function, environment, logs):
    gc.freeze()
    os.environ.update(environment)
    torch.set_num_threads(1)
    for number, log in enumerate(logs, 1):
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), number)
    with ranks.kernels(fallback=True):
        function()


def forked(function, count):
    """How `function()` ended on each of `count` new processes, which have the environment that torchrun gives."""
    store = ranks.new_store()
    shared = dict(WORLD_SIZE=count, LOCAL_WORLD_SIZE=count, MASTER_ADDR="127.0.0.1", MASTER_PORT=store.port)
    shared |= dict(TORCHELASTIC_RUN_ID="test", TORCHELASTIC_USE_AGENT_STORE=True, TORCHELASTIC_RESTART_COUNT=0)
    shared |= dict(CI=1)  # or TRL reports each trainer to its makers
    with tempfile.TemporaryDirectory() as folder:
        logs, processes = [[Path(folder, f"{name}{rank}") for name in ("out", "err")] for rank in range(count)], []
        try:
            for rank in range(count):
                environment = {name: str(value) for name, value in (shared | dict(RANK=rank, LOCAL_RANK=rank)).items()}
                process = ranks.FORKING.Process(target=_be_rank, args=(function, environment, logs[rank]))
                process.start()
                processes.append(process)
            for process in processes:
                process.join(max(240, settings().max_examples))
        finally:
            for process in processes:
                process.kill()
                process.join()
        return [Ended(process.exitcode, *map(Path.read_text, log)) for process, log in zip(processes, logs)]


def _run_script(argv, cwd):
    os.chdir(cwd)
    sys.argv = argv
    runpy.run_path(argv[0], run_name="__main__")


def script(*argv, count=1, cwd=ROOT):
    """What a script prints on `count` forked ranks."""
    if 0 < torch.cuda.device_count() < count:
        pytest.skip("NCCL takes one rank a GPU")
    ends = forked(partial(_run_script, list(map(str, argv)), cwd), count)
    assert not any(end.status for end in ends), "\n".join(end.out + end.err for end in ends)
    return "".join(end.out for end in ends)
