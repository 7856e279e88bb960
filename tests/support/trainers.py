"""The ranks as a launcher would present them to a trainer, and one process alone for the dense model."""

import os
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import tp_triton as tp
from tests.support.models import VOCAB, grid
from tests.support.ranks import DEVICE

accelerate = pytest.importorskip("accelerate")
on_all_ranks = [
    pytest.mark.fallback,
    pytest.mark.ranks(4),
    pytest.mark.skipif(0 < torch.cuda.device_count() < 4, reason="accelerate takes one rank a GPU"),
]


@contextmanager
def _fresh_accelerate(environment):
    environment = environment | dict(CI=1)  # or TRL reports each trainer to its makers
    with mock.patch.dict(os.environ, {name: str(value) for name, value in environment.items()}):
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        accelerate.state.GradientState._reset_state()
        try:
            yield
        finally:
            accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


@contextmanager
def launched(gpu_branch=False):
    """With `gpu_branch`, accelerate takes the branches that it takes on GPUs."""
    rank, world = dist.get_rank(), dist.get_world_size()
    environment = dict(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=world, LOCAL_WORLD_SIZE=world, OMP_NUM_THREADS=1)
    kind = accelerate.Accelerator
    with (
        _fresh_accelerate(environment | dict(MASTER_ADDR="127.0.0.1")),
        mock.patch.object(kind, "multi_device", True if gpu_branch else kind.multi_device),
    ):
        yield


@contextmanager
def alone():
    with (
        _fresh_accelerate({}),
        mock.patch.object(dist, "is_initialized", lambda: False),
        mock.patch.object(torch.cuda, "device_count", lambda: int(DEVICE == "cuda")),
    ):
        yield


def as_dense(run):
    """What `run` returns in one process alone. The first rank runs it for all."""
    found = [None]
    if dist.get_rank() == 0:
        with alone():
            found = [run()]
    dist.broadcast_object_list(found)
    return found[0]


def shard(model, mesh, groups=1, **options):
    """Over all four ranks, or over two of them with FSDP2 between the two groups."""
    if groups == 1:
        return tp.parallelize(model, mesh, **options)
    whole = grid("dp", "tp")
    return with_fsdp(tp.parallelize(model, whole["tp"], **options), whole["dp"])


def with_fsdp(model, mesh):
    for layer in model.modules():
        if type(layer).__name__ in model._no_split_modules:
            fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def samples(count, seed=0):
    """Each has its own number of labels, so that a mean of means is not the mean."""
    ids = torch.randint(2, VOCAB, (count, 7), generator=torch.Generator().manual_seed(seed))
    return [
        dict(input_ids=row.tolist(), labels=[-100] * (place % 4) + row[place % 4 :].tolist())
        for place, row in enumerate(ids)
    ]
