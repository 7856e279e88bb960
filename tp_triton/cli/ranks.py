"""Runs a function of the mesh on local ranks that it starts, or on the ranks that torchrun started.

Whatever a rank prints goes to standard error, gloo's banner included. Standard output is left to the caller.

PyTorch's launchers (`torch.multiprocessing.start_processes`, and elastic's on top of it) were tried on torch 2.14. From
a fork server, their ranks outlive a SIGKILL of the command, since they watch only their own parent, the server. Without
one, each rank imports torch anew. They also take a rank that exits with 0 for finished, and blame the ranks it left.
"""

import gc
import os
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from tp_triton.kernels.interpreter import INTERPRETED
from tp_triton.tuning import processes
from tp_triton.tuning.processes import handling

MAX_LOCAL_RANKS = 16
Result = TypeVar("Result")


class RankError(RuntimeError):
    """A rank raised, died or hung. `details` is its traceback, if it has one."""

    def __init__(self, message: str, details: str = "") -> None:
        super().__init__(message)
        self.details = details


def launched_ranks() -> int | None:
    """How many ranks torchrun started, or None if it did not start this process."""
    return int(os.environ["WORLD_SIZE"]) if dist.is_torchelastic_launched() else None


def shares_gpus(ranks: int) -> bool:
    return 0 < torch.cuda.device_count() < int(os.environ.get("LOCAL_WORLD_SIZE", ranks))


def run(
    function: Callable[[DeviceMesh], Result], ranks: int, backend: str | None = None, timeout: float | None = None
) -> Result | None:
    """Rank 0's `function(mesh)`. Under torchrun, the other ranks get None. The function and its result must pickle.

    `backend` is "nccl" or "gloo"; by default NCCL if each rank has a GPU. `timeout` is in seconds, for local ranks.
    """
    if launched_ranks() not in (None, ranks):
        raise ValueError(f"{ranks} ranks were asked for, but torchrun started {launched_ranks()}")
    if not launched_ranks() and not 1 <= ranks <= MAX_LOCAL_RANKS:
        raise ValueError(f"1 to {MAX_LOCAL_RANKS} local ranks can be started, not {ranks}: use torchrun for more")
    gpus = torch.cuda.device_count()
    backend = backend or ("nccl" if gpus and not shares_gpus(ranks) else "gloo")
    if shares_gpus(ranks) and os.environ.get("RANK", "0") == "0":
        print(f"{ranks} ranks share {gpus} GPU(s) over {backend}: this shows correctness, not speed", file=sys.stderr)
    # The interpreter multiplies with NumPy, whose threads would spin against the other ranks'.
    environment = {} if gpus else {"TRITON_INTERPRET": "1", "OPENBLAS_NUM_THREADS": "1"}
    if not launched_ranks():
        with processes.environment(environment | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}):
            return _start(function, ranks, backend, timeout)
    if environment and not INTERPRETED:  # Triton read the variable when it was imported
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | environment)
    return _join(function, ranks, backend)


def _mesh(rank: int, local_rank: int, ranks: int, backend: str, address: str) -> DeviceMesh:
    if gpus := torch.cuda.device_count():
        torch.cuda.set_device(local_rank % gpus)
    if backend == "nccl" and shares_gpus(ranks):  # NCCL 2.30 has a switch; earlier ones must see separate hosts
        os.environ.update(NCCL_MULTI_RANK_GPU_ENABLE="1", NCCL_HOSTID=f"tp-triton-{rank}")
    backends = "cpu:gloo,cuda:nccl" if backend == "nccl" else backend
    dist.init_process_group(backends, init_method=address, rank=rank, world_size=ranks)
    assert dist.group.WORLD is not None
    # Given GPUs, `init_device_mesh` would put a new NCCL group in gloo's place.
    return DeviceMesh.from_group(dist.group.WORLD, "cuda" if gpus else "cpu", mesh_dim_names=("tp",))


def _finished(function: Callable[[DeviceMesh], Result], mesh: DeviceMesh) -> Result:
    result = function(mesh)
    torch.get_device_module(mesh.device_type).synchronize()
    sys.stdout.flush()
    return result


def _free_graphs() -> None:
    """NCCL cannot destroy a communicator while a CUDA graph holds one of its collectives, and waits for ever."""
    torch.compiler.reset()
    gc.collect()


def _raised(rank: int, error: BaseException) -> tuple[str, str]:
    return f"rank {rank} raised {type(error).__name__}: {error}", traceback.format_exc()


def _join(function: Callable[[DeviceMesh], Result], ranks: int, backend: str) -> Result | None:
    rank, launcher = int(os.environ["RANK"]), os.getppid()

    def orphaned() -> None:
        while os.getppid() == launcher:
            time.sleep(0.5)

    processes.exit_after(orphaned)
    sys.stdout.flush()
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        # A handler in Python would not run while the rank waits in a collective.
        with handling(signal.SIG_DFL, signal.SIGINT):
            result = _finished(function, _mesh(rank, int(os.environ["LOCAL_RANK"]), ranks, backend, "env://"))
            _free_graphs()
            dist.all_reduce(torch.zeros(1))  # nobody leaves while another still needs its connections
            dist.destroy_process_group()
    except Exception as error:  # an ordinary exit could wait for a collective that the others never join
        print(*_raised(rank, error)[::-1], sep="", file=sys.stderr, flush=True)
        os._exit(1)
    os.dup2(stdout, 1)
    os.close(stdout)
    return result if rank == 0 else None


def _serve(pipe: Connection, rank: int, ranks: int, backend: str, address: str, environment: dict[str, str]) -> None:
    processes.become_child()
    os.environ.update(environment)
    torch.set_num_threads(max(1, processes.cores() // ranks))
    try:
        result = _finished(pipe.recv(), _mesh(rank, rank, ranks, backend, address))
        pipe.send((None, result if rank == 0 else None))
    except BaseException as error:
        pipe.send((_raised(rank, error), None))
    time.sleep(1e9)  # a rank that left now would break the others' connections, and they would seem to be the cause


def _start(function: Callable[[DeviceMesh], Result], ranks: int, backend: str, timeout: float | None) -> Result:
    def stop(number: int, frame: object) -> None:
        print(f"{signal.Signals(number).name}: stopping all {ranks} ranks", file=sys.stderr)
        processes.stop_server()
        raise SystemExit(128 + number)

    context = processes.context()
    workers: dict[Any, Any] = {}
    # The ranks meet through a file, and so need no port that another command could hold.
    with tempfile.TemporaryDirectory(prefix="tp-triton-") as folder, handling(stop, signal.SIGINT, signal.SIGTERM):
        try:
            for rank in range(ranks):
                ours, theirs = context.Pipe()
                arguments = (theirs, rank, ranks, backend, f"file://{folder}/store", dict(os.environ))
                worker = context.Process(target=_serve, args=arguments)
                worker.start()
                workers[ours] = worker
                theirs.close()
                ours.send(function)
            return _collect(workers, timeout)
        finally:
            for worker in workers.values():
                worker.kill()
            for worker in workers.values():
                worker.join()


def _collect(workers: dict[Any, Any], timeout: float | None) -> Any:
    pipes, results = list(workers), {}
    deadline = None if timeout is None else time.monotonic() + timeout
    while busy := [pipe for pipe in pipes if pipe not in results]:
        ready: list[Any] = wait(busy, None if deadline is None else deadline - time.monotonic())
        if not ready:
            raise RankError(f"ranks {[pipes.index(pipe) for pipe in busy]} did not finish within {timeout:g} s")
        try:
            failure, results[ready[0]] = ready[0].recv()
        except (EOFError, ConnectionError):
            failure = (f"rank {pipes.index(ready[0])} closed its connection",)
        if failure:
            # A death makes the other ranks raise, so it is the cause even if their reports come first.
            ended = wait([worker.sentinel for worker in workers.values()], 0.5)
            for rank, worker in enumerate(workers.values()):
                if worker.sentinel in ended:
                    worker.join()
                    raise RankError(f"rank {rank} {processes.how_it_ended(worker.exitcode)}")
            raise RankError(*failure)
    return results[pipes[0]]
