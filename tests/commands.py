"""Runs a program as a user would: in a fresh process, from the checkout, without the interpreter."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parent.parent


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
