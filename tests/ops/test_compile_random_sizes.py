"""Models of random sizes, compiled by the real Inductor as the fullest and the emptiest of up to 8 ranks.

One process plays each rank in turn, in a group that sends nothing, so ranks that disagree fail here and do not hang.
"""

import random
from contextlib import contextmanager
from itertools import count
from unittest import mock

import pytest
import torch.distributed as dist
from hypothesis import settings
from torch import nn
from torch._inductor import codecache
from torch.distributed.device_mesh import DeviceMesh
from torch.testing._internal.distributed.fake_pg import FakeStore

import tp_triton as tp
from tests.ops.test_compile_order import CHECKPOINTS, inductor
from tests.support.helpers import DEVICE, randn
from tp_triton.ops import parallel

pytestmark = [pytest.mark.fallback, pytest.mark.slow, pytest.mark.oldest]
_meshes = count()


class Drawn(nn.Module):
    """Two layers, each a block, or attention before or beside an MLP. Some of their weights are frozen."""

    def __init__(self, mesh, draw):
        super().__init__()
        self.wrap, self.beside = draw.choice(["none", *CHECKPOINTS]), draw.random() < 0.5
        shared = dict(mesh=mesh, device=DEVICE, sequence_parallel=draw.random() < 0.3, bias=draw.random() < 0.3)
        hidden, inner, kv_heads = draw.choice([4, 16, 64]), draw.choice([1, 5, 176]), draw.choice([1, 1, 2, 4])
        heads = kv_heads * draw.choice([1, 1, 3, 7])
        attention = dict(num_kv_heads=kv_heads, head_dim=draw.choice([2, 64])) | shared
        self.layers = nn.ModuleList()
        for first in (1, 3):  # each part has its own `chunks`, by which its calls are told apart
            if draw.random() < 0.3:
                parts = [tp.ParallelBlock(hidden, heads, inner, gated=draw.random() < 0.5, chunks=first, **attention)]
            else:
                parts = [tp.ParallelAttention(hidden, heads, chunks=first, **attention)]
                parts += [tp.ParallelMLP(hidden, inner, chunks=first + 1, **shared)]
            self.layers.append(nn.ModuleList(parts))
        frozen = draw.choice([0.0, 0.3, 0.8])
        for parameter in self.parameters():
            parameter.requires_grad_(draw.random() >= frozen)
        self.shape = draw.choice([1, 3]), mesh.size() * draw.choice([1, 4, 32]), hidden

    def layer(self, parts, x):
        y = x
        for part in parts:
            y = y + part(x if self.beside else y)
        return y

    def forward(self, x):
        for parts in self.layers:
            x = CHECKPOINTS[self.wrap](lambda x, parts=parts: self.layer(parts, x), x)
        return x


@contextmanager
def as_rank(rank, ranks):
    dist.init_process_group("fake", rank=rank, world_size=ranks, store=FakeStore())
    try:  # DTensor caches by equal meshes, whatever rank they were made on
        yield DeviceMesh.from_group(dist.group.WORLD, DEVICE, mesh_dim_names=(f"drawn {next(_meshes)}",))
    finally:
        dist.destroy_process_group()


def sent_by(call, shape):
    """A training step's collectives, each with whether it was capped, and the layers' calls that send, in order."""
    # The C++ compiler would take most of the time, and has no say in the order of calls.
    no_kernels = classmethod(lambda *_, **__: lambda: lambda *_: None)
    with (
        mock.patch.object(codecache.CppPythonBindingsCodeCache, "load_pybinding_async", no_kernels),
        mock.patch.object(parallel, "begin", wraps=parallel.begin) as begin,
        tp.explain() as trace,
    ):
        call(randn(*shape).requires_grad_()).sum().backward()
    calls = [(call.work.layer, spread, which) for call, spread, _, which, *_ in (c.args for c in begin.mock_calls)]
    return list(map(str, trace.collectives)), [
        (layer, spread.chunks, which == "backward")
        for layer, spread, which in calls
        if layer != "column" or spread.scattered or which == "backward"
    ]


def check(seed, wrap):
    ranks, found = random.Random(seed).choice([2, 3, 8, 8]), []
    for rank in (0, ranks - 1):
        with as_rank(rank, ranks) as mesh:
            model = Drawn(mesh, random.Random(seed))
            found.append(sent_by(wrap(model), model.shape))
            if wrap is inductor and model.wrap == "none":
                assert found[-1] == sent_by(model, model.shape), "the order is not eager's"
    assert all(found[0]) and found[0] == found[1], "the ranks' orders differ"


@pytest.mark.parametrize("seed", range(settings().max_examples // 4))
def test_the_ranks_send_alike(seed):
    """`--hypothesis-profile long` draws 250."""
    check(seed, inductor)


def test_the_ranks_choose_the_same_communicator_for_each_transfer():
    """NCCL would hang otherwise, and gloo cannot show it. Eager mode is quick, so it draws many more."""
    for seed in range(2 * settings().max_examples):
        check(seed, lambda model: model)
