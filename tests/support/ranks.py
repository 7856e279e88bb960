"""Four worker processes that outlive a test. After a failure they are replaced, since some may be in a collective."""

import faulthandler
import gc
import importlib
import multiprocessing
import multiprocessing.forkserver
import os
import signal
import socket
import sys
import tempfile
import time
import traceback
from contextlib import contextmanager
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import HealthCheck, settings
from torch.distributed.device_mesh import DeviceMesh

from tests.support.seeds import CommonData
from tp_triton import private
from tp_triton.comm import collectives
from tp_triton.comm import groups as links
from tp_triton.compute import backend, first_use, matmul

WORLD = 4
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SEEDED = dict(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
_PATIENCE = 240  # seconds
_GRACE = 10 if os.environ.get("COVERAGE_PROCESS_CONFIG") else 0  # seconds, for a worker to write its coverage
_MOST_THREADS = 80
FORKING = multiprocessing.get_context("forkserver")
_FAMILIES = ("gpt2", "gpt_neox", "bert", "vit", "llama", "mistral", "qwen2", "qwen3")
_servers = [multiprocessing.forkserver._forkserver]  # the first is also the one that a command's local ranks use


def start_servers(count):
    """A child keeps its server's hash seed, so each rank that the chosen tests use has a server of its own.

    A server imports once what its children would: the workers, a command's local ranks, and `commands.forked`.
    """
    _servers.extend(multiprocessing.forkserver.ForkServer() for _ in range(len(_servers), count))
    modules = ["tp_triton", "torch._dynamo", "pytest", "hypothesis"]
    if DEVICE == "cpu":  # importing these can initialise CUDA, which a forked process then cannot use
        modules += ["torch._inductor.compile_fx"]
        if "transformers" in sys.modules:
            modules += ["peft", *(f"transformers.models.{name}.modeling_{name}" for name in _FAMILIES)]
    for rank, server in enumerate(_servers):
        server.set_forkserver_preload(modules)
        with mock.patch.dict(os.environ, PYTHONHASHSEED=str(1 + rank)):
            server.ensure_running()


def fork(rank, target, *arguments):
    """Starts a process with that rank's hash seed. As under torchrun, ranks then loop over a set in other orders."""
    process, server = FORKING.Process(target=target, args=arguments), _servers[rank % len(_servers)]
    with mock.patch("multiprocessing.forkserver.connect_to_new_process", server.connect_to_new_process):
        process.start()
    return process


def new_store():
    """On a free port of the loopback interface. A file store would poll, at 10 ms a wait."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    return dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


@contextmanager
def kernels(fallback):
    """Our kernels run unmeasured, or PyTorch would stand in for a wrong one, and its tests would pass.

    Also forgets the calls that earlier tests made, since a replay would go round this one's mocks.
    """
    for replays in (matmul.replays, *(link.replays for link in links._links.values())):
        replays.clear()
    on_cpu = backend.FALLBACK if fallback else backend.ON_CPU
    with mock.patch.object(backend, "ON_CPU", on_cpu), mock.patch.object(first_use, "TRUSTING", True):
        yield


def _all_gather(x, size, group):
    out = x.new_empty((size * x.shape[0], *x.shape[1:]))
    collectives.start(
        "all_gather", out, x.contiguous(), private.group_named(group) if isinstance(group, str) else group, int
    )
    return out


def _serve(rank, port, folder, pipe, examples):
    gc.freeze()  # or each full collection walks all that was imported
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1, os.open(f"{folder}/stack{rank}", os.O_WRONLY | os.O_CREAT), all_threads=False)
    settings.register_profile("rank", max_examples=examples, **SEEDED)
    settings.load_profile("rank")
    torch.set_num_threads(1)
    gpus = torch.cuda.device_count()
    if gpus:
        torch.cuda.set_device(rank % gpus)
    if 0 < gpus < WORLD:  # DTensor's all-gather would have gloo read device memory from the host
        torch.library.impl("_c10d_functional::all_gather_into_tensor", "cuda", _all_gather)
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if gpus >= WORLD else "gloo",
        store=dist.TCPStore("127.0.0.1", port, timeout=timedelta(seconds=2 * _PATIENCE)),
        rank=rank,
        world_size=WORLD,
        timeout=timedelta(seconds=2 * _PATIENCE),
    )
    groups = {count: dist.new_group(list(range(count))) for count in range(1, WORLD + 1)}
    meshes = {n: DeviceMesh.from_group(g, DEVICE, mesh_dim_names=("tp",)) for n, g in groups.items() if rank < n}
    data = CommonData(DEVICE)
    while True:
        try:
            module, name, arguments, fallback = pipe.recv()
        except EOFError:
            return
        try:
            data.restart(rank)
            kept = {key: link for key, link in links._links.items() if link.group in groups.values()}
            with kernels(fallback):
                getattr(importlib.import_module(module), name)(**arguments | {"mesh": meshes[arguments["mesh"]]})
            # Workers that sat this test out still remember, so a later test on more ranks would hang.
            assert kept.items() <= links._links.items(), "the test dropped a shared group's link"
            pipe.send(None)
        except BaseException:
            pipe.send(traceback.format_exc())


class Pool:
    def __init__(self):
        self.workers, self.pipes = [], []

    def start(self):
        self.folder, self.store = tempfile.TemporaryDirectory(), new_store()
        for rank in range(WORLD):
            ours, theirs = FORKING.Pipe()
            arguments = (rank, self.store.port, self.folder.name, theirs, settings().max_examples)
            self.workers.append(fork(rank, _serve, *arguments))
            self.pipes.append(ours)
            theirs.close()

    def stop(self, grace=0):
        for worker, pipe in zip(self.workers, self.pipes):
            if grace:
                pipe.close()
                worker.join(grace)
            worker.kill()
            worker.join()
        self.workers, self.pipes = [], []

    def _where(self, rank):
        os.kill(self.workers[rank].pid, signal.SIGUSR1)
        time.sleep(1)
        return f"rank {rank} hangs. " + Path(self.folder.name, f"stack{rank}").read_text()

    def run(self, module, name, arguments, fallback):
        # The groups that tests make stay, and their threads use the CPU even while they are idle.
        if self.workers and len(os.listdir(f"/proc/{self.workers[0].pid}/task")) > _MOST_THREADS:
            self.stop(grace=_GRACE)
        if not self.workers:
            self.start()
        busy = self.pipes[: arguments["mesh"]]
        for pipe in busy:
            pipe.send((module, name, arguments, fallback))
        try:
            while busy:
                ready = wait(busy, max(_PATIENCE, 2 * settings().max_examples))
                if not ready:
                    pytest.fail("\n".join(self._where(self.pipes.index(pipe)) for pipe in busy), pytrace=False)
                for pipe in ready:
                    if failure := pipe.recv():
                        pytest.fail(f"rank {self.pipes.index(pipe)}:\n{failure}", pytrace=False)
                    busy.remove(pipe)
        finally:
            if busy:
                self.stop()


pool = Pool()
