"""Starting ranks, and what is left when one of them, or the command, comes to a bad end.

Run as a program, this is a command whose ranks wait in a collective for ever.
"""

import json
import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tp_triton.cli import ranks
from tp_triton.compute.backend import backend_for

pytestmark = pytest.mark.slow
TORCHRUN = [
    sys.executable,
    "-m",
    "torch.distributed.run",
    "--rdzv-backend=c10d",
    "--rdzv-endpoint=127.0.0.1:0",
    "--local-addr=127.0.0.1",
    "--nproc-per-node=2",
]


def on_rank(folder, fate, mesh):
    """Rank 1 meets `fate` while the others wait for it."""
    total = torch.tensor(mesh.get_rank() + 1.0, device=mesh.device_type)
    dist.all_reduce(total)
    os.write(1, b"a banner\n")
    Path(folder, str(os.getpid())).touch()
    dist.all_reduce(torch.zeros(1))
    if mesh.get_rank() == 1:
        exec(fate)
    dist.all_reduce(torch.zeros(1))
    return [mesh.get_rank(), total.item(), backend_for(total).name]


def running(session):
    """The live processes that `start` started, and all of theirs."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        try:
            if f"TEST_SESSION={session}\0".encode() in (process / "environ").read_bytes():
                found.append(int(process.name))
        except OSError:
            continue
    return found


def eventually(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.fixture
def start(tmp_path):
    folders = []

    def start(launcher, fate):
        folders.append(folder := tmp_path / str(len(folders)))
        folder.mkdir()
        environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
        command = subprocess.Popen(
            [*launcher, "-m", __name__, folder, fate], env=environment | {"TEST_SESSION": str(folder)},
            stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, start_new_session=True,
        )  # fmt: skip
        return command, folder

    yield start
    for pid in [pid for folder in folders for pid in running(folder)]:
        os.kill(pid, signal.SIGKILL)


def test_rank_0s_result_comes_back(tmp_path):
    before = dict(os.environ)
    assert ranks.run(partial(on_rank, tmp_path, ""), 3)[:2] == [0, 6]
    assert dict(os.environ) == before


@pytest.mark.parametrize(
    ("fate", "message"),
    [
        ("raise KeyError('lost')", "rank 1 raised KeyError: 'lost'"),
        ("os.kill(os.getpid(), 9)", "rank 1 was killed by SIGKILL"),
        ("os._exit(0)", "rank 1 exited with status 0"),
        ("time.sleep(1e6)", r"ranks \[0, 1, 2\] did not finish within 3 s"),
    ],
)
def test_the_rank_and_the_cause_are_named(tmp_path, fate, message):
    with pytest.raises(ranks.RankError, match=message):
        ranks.run(partial(on_rank, tmp_path, fate), 3, timeout=3 if "sleep" in fate else 120)
    assert not [pid for pid in os.listdir(tmp_path) if os.path.exists(f"/proc/{pid}")]


def test_commands_run_side_by_side_and_a_signal_leaves_nothing(start):
    endings = [(os.killpg, signal.SIGINT, 130), (os.kill, signal.SIGTERM, 143), (os.kill, signal.SIGKILL, -9)]
    commands = [start([sys.executable], "time.sleep(1e6)") for _ in endings]
    eventually(lambda: all(len(os.listdir(folder)) == 2 for _, folder in commands), 300)
    for (command, folder), (send, number, status) in zip(commands, endings):
        assert len(running(folder)) >= 3
        send(command.pid, number)
        out, err = command.communicate(timeout=20)
        assert (command.returncode, out) == (status, "")
        assert "Traceback" not in err and (number.name in err or number == signal.SIGKILL)
        eventually(lambda folder=folder: not running(folder), 10)


def test_a_signal_while_the_ranks_start_leaves_nothing(start):
    command, folder = start([sys.executable], "time.sleep(1e6)")
    eventually(lambda: len(running(folder)) >= 3, 300)  # the command, Python's resource tracker and the fork server
    time.sleep(0.5)
    command.terminate()
    assert "Traceback" not in command.communicate(timeout=20)[1] and command.returncode == 143
    eventually(lambda: not running(folder), 2)


def test_torchruns_ranks_are_joined_with_the_kernels_on(start):
    command, _ = start(TORCHRUN, "")
    out, err = command.communicate(timeout=300)
    assert command.returncode == 0, err
    assert json.loads(out) == [0, 3, "triton-cuda" if torch.cuda.is_available() else "triton-interpreter"]


def test_under_torchrun_the_rank_and_the_cause_are_named(start):
    command, folder = start(["env", "TRITON_INTERPRET=1", *TORCHRUN], "raise KeyError('lost')")
    out, err = command.communicate(timeout=300)
    assert command.returncode and not out and "rank 1 raised KeyError: 'lost'" in err
    eventually(lambda: not running(folder), 10)


def test_a_count_other_than_torchruns_is_refused(monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match="4 ranks were asked for, but torchrun started 2"):
        ranks.run(print, 4)


@pytest.mark.parametrize(
    ("gpus", "asked", "backends", "device"),
    [(4, None, "cpu:gloo,cuda:nccl", 3), (1, None, "gloo", 0), (2, "nccl", "cpu:gloo,cuda:nccl", 1)],
)
def test_gpus_get_nccl_unless_they_are_shared(capsys, gpus, asked, backends, device):
    def as_rank_3(function, count, backend, timeout):
        return ranks._mesh(3, 3, count, backend, ""), dict(os.environ)

    with (
        mock.patch.dict(os.environ),
        mock.patch.multiple(torch.cuda, device_count=lambda: gpus, set_device=mock.DEFAULT) as cuda,
        mock.patch.multiple(ranks, _start=as_rank_3, dist=mock.DEFAULT, DeviceMesh=mock.DEFAULT) as stand_ins,
    ):
        stand_ins["dist"].is_torchelastic_launched.return_value = False
        _, environment = ranks.run(print, 4, asked)
    assert stand_ins["dist"].init_process_group.call_args.args == (backends,)
    cuda["set_device"].assert_called_once_with(device)
    assert ("NCCL_HOSTID" in environment) == (asked == "nccl")
    assert (f"4 ranks share {gpus} GPU" in capsys.readouterr().err) == (gpus < 4)


if __name__ == "__main__" and (result := ranks.run(partial(on_rank, *sys.argv[1:]), 2)):
    print(json.dumps(result))
