"""Starting ranks, and what is left when one of them, or the command, comes to a bad end.

Run as a program, this is a command whose ranks wait in a collective for ever.
"""

import gc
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

from tests.support.commands import forked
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


def test_under_torchrun_the_rank_and_the_cause_are_named(tmp_path):
    first, second = forked(partial(ranks.run, partial(on_rank, tmp_path, "raise KeyError('lost')"), 2), 2)
    assert (first.status, second.status, first.out, second.out) == (1, 1, "", "")
    assert "rank 1 raised KeyError: 'lost'" in second.err


class Graph:
    """Stands for a CUDA graph that holds a collective. It says whether its group was still there when it went."""

    def __init__(self, name):
        self.name, self.cycle = name, self

    def __del__(self):
        print(self.name, "went first" if dist.is_initialized() else "outlived its group", file=sys.stderr)


def leave_graphs(mesh):
    def backend(module, inputs):
        return lambda *inputs, graph=Graph("the compiler's graph"): module(*inputs)  # noqa: B008

    gc.disable()
    torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))
    Graph("a graph in a cycle")


def test_under_torchrun_graphs_are_freed_before_their_group():
    (end,) = forked(partial(ranks.run, leave_graphs, 1), 1)
    assert end.status == 0 and "the compiler's graph went first" in end.err and "a cycle went first" in end.err, end.err


def test_a_count_other_than_torchruns_is_refused(monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match="4 ranks were asked for, but torchrun started 2"):
        ranks.run(print, 4)


def link_and_device(mesh):
    """What every rank ended up with, sent through the link itself."""
    devices = torch.zeros(mesh.size())
    devices[mesh.get_rank()] = torch.cuda.current_device()
    dist.all_reduce(devices, group=mesh.get_group())
    return [dist.get_backend(mesh.get_group()), mesh.device_type, devices.tolist()]


def with_pretended_gpus(gpus, asked):
    """gloo takes NCCL's name, and notes the hosts that NCCL would see."""

    def nccl(store, rank, size, timeout):
        print("host", os.environ.get("NCCL_HOSTID"), file=sys.stderr)
        return dist.ProcessGroupGloo(store, rank, size, timeout)

    chosen, init = [], dist.init_process_group
    dist.Backend.register_backend("pretended_nccl", nccl, devices=["cuda"])
    cuda = dict(
        device_count=lambda: gpus, set_device=chosen.append, current_device=chosen.pop, synchronize=lambda: None
    )
    with (
        mock.patch.multiple(torch.cuda, **cuda),
        mock.patch.object(
            dist, "init_process_group", lambda b, **rest: init(b.replace("nccl", "pretended_nccl"), **rest)
        ),
    ):
        print(json.dumps(ranks.run(link_and_device, 3, asked)))


@pytest.mark.parametrize(
    ("gpus", "asked", "nccl", "devices", "hosts"),
    [(4, None, True, [0, 1, 2], 1), (2, None, False, [0, 1, 0], 0), (1, "nccl", True, [0, 0, 0], 3)],
)
def test_ranks_spread_over_the_gpus_and_get_nccl_unless_they_share(gpus, asked, nccl, devices, hosts):
    ends = forked(partial(with_pretended_gpus, gpus, asked), 3)
    assert not any(end.status for end in ends), ends
    link, kind, found = json.loads(ends[0].out)
    assert ("nccl" in link, kind, found) == (nccl, "cuda", devices)
    assert len({line for end in ends for line in end.err.splitlines() if line.startswith("host")}) == hosts
    assert [f"3 ranks share {gpus} GPU" in end.err for end in ends] == [gpus < 3, False, False]


@pytest.mark.gpu
def test_real_gpus_get_nccl_unless_they_are_shared():
    link, kind, devices = ranks.run(link_and_device, 2)
    assert ("nccl" in link, kind, devices) == ((several := torch.cuda.device_count() > 1), "cuda", [0, int(several)])


if __name__ == "__main__" and (result := ranks.run(partial(on_rank, *sys.argv[1:]), 2)):
    print(json.dumps(result))
