"""Faults to plant, on which `check`, `check --model` and `tp.verify` must all fail."""

from contextlib import contextmanager
from unittest import mock

import torch

from tp_triton.compute.recording import Replay
from tp_triton.models import proof
from tp_triton.nn.base import ShardedLayer
from tp_triton.sharding import local
from tp_triton.verification import runner


@contextmanager
def after_the_proof(patch):
    """A fault that a model's proof does not see. It would leave the faulty parts unsharded, and store that."""
    prove = proof._prove

    def without_it(*arguments):
        patch.stop()
        try:
            return prove(*arguments)
        finally:
            patch.start()

    patch.start()
    try:
        with mock.patch.object(proof, "_prove", without_it):
            yield
    finally:
        patch.stop()


def doubled_replays(direction):
    """Of "forward" or "backward". A single GEMM's replay returns nothing, and writes to its third tensor."""
    right = Replay.__call__

    def wrong(replay, tensors):
        results = right(replay, tensors)
        if (torch._C._current_graph_task_id() >= 0) == (direction == "backward"):
            for result in results or tensors[2:3]:
                result.data.mul_(2)
        return results

    return mock.patch.object(Replay, "__call__", wrong)


@contextmanager
def spoiled_gradient(name, call, factor, mesh):
    """After the sharded model's backward pass of that number, the last rank's is multiplied, or with None lost."""
    right, calls = runner.gradients, []

    def wrong(module, *arguments):
        parameter = dict(module.named_parameters()).get(name)
        is_checked = arguments and arguments[0] is not None  # a proof's small copy is given no mesh
        if is_checked and parameter is not None and any(isinstance(part, ShardedLayer) for part in module.modules()):
            calls.append(name)
            if len(calls) == call and mesh.get_local_rank() == mesh.size() - 1:
                if factor is None:
                    parameter.grad = None
                else:
                    local(parameter.grad).mul_(factor)
        return right(module, *arguments)

    with mock.patch.object(runner, "gradients", wrong):
        yield
    assert len(calls) >= call
