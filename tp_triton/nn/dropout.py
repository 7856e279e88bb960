"""Dropout for the activations between parallel layers."""

import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from tp_triton.nn.base import ParallelModule, check_probability
from tp_triton.ops.dropout import dropout


class Dropout(ParallelModule):
    """Dropout with the same mask on every rank, however they were seeded.

    Args:
        p: The probability of dropping an element, in training.
        mesh: The one-dimensional mesh of the ranks that share the layer, or None for one device.
        sharded: The input is a rank's own features or tokens, so each rank has a mask of its own.
    """

    def __init__(self, p: float = 0.5, *, mesh: DeviceMesh | None = None, sharded: bool = False) -> None:
        check_probability(p)
        super().__init__(mesh)
        self.p, self.sharded = p, sharded

    def forward(self, x: Tensor) -> Tensor:
        if self.group and self.training and self.p:
            return dropout(x, self.p, self.group, self.rank, self.sharded)
        return F.dropout(x, self.p, self.training)

    def extra_repr(self) -> str:
        return f"p={self.p}, sharded={self.sharded}"
