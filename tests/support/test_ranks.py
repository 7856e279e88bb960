"""The workers differ as torchrun's ranks do, or no test could see a result that depends on it."""

import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import tp_triton as tp
from tests.support.helpers import assert_same_on_all_ranks, from_all_ranks, randn
from tests.support.ranks import DEVICE


def assert_apart(value, mesh):
    assert not torch.equal(*from_all_ranks(torch.as_tensor(value), mesh))


def test_each_rank_has_its_own_hash_seed(mesh):
    assert_apart(hash("adapter"), mesh)


def test_each_rank_has_its_own_generators_and_the_same_data(mesh):
    class Noise(nn.Module):
        def forward(self, x):
            return torch.randn_like(x)

    x = randn(64)
    for own in (tp.ColumnParallelLinear(4, 4).weight, Noise()(x), F.dropout(x), np.random.rand(), random.random()):
        assert_apart(own, mesh)
    for data in (x, torch.rand(4, device=DEVICE), torch.randint(99, (4,)), torch.randperm(9), nn.Linear(4, 4).weight):
        assert_same_on_all_ranks(data, mesh)
    torch.manual_seed(mesh.get_local_rank())
    assert_apart(randn(4), mesh)
