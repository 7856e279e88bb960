"""Each op, forward and backward, as the first of two ranks in one process. The other rank is a formula."""

import torch

from tests.helpers import integers
from tp_triton.comm import link as collectives
from tp_triton.ops.block import block
from tp_triton.ops.column import column
from tp_triton.ops.mlp import Weights, mlp
from tp_triton.ops.options import Options
from tp_triton.ops.row import row
from tp_triton.schedule import profiles

LAYERS = ["column", "row", "mlp", "block"]
PROFILE = profiles.preset("nvlink", 2).encode()
COLLECTIVES = {
    "all_reduce": lambda mine: mine + mine.flip(-1),
    "all_gather": lambda mine: torch.cat([mine, 1 - mine]),
    "reduce_scatter": lambda mine: mine.chunk(2)[0] - mine.chunk(2)[1],
}


class FormulaLink(collectives.Link):
    """`deliver(collective, out, source)` decides when and how the result arrives."""

    def __init__(self, deliver):
        super().__init__(None)
        self.ranks, self.deliver = 2, deliver

    def send(self, kind, out, source):
        return self.deliver(COLLECTIVES[kind], out, source)


def at_once(collective, out, source):
    out.copy_(collective(source))


class Scenario:
    def __init__(self, layer, sequence_parallel, chunks=3, reduce_dtype=None, tokens=6, size=8, dtype=torch.float32):
        widths = (size,) * (2 if layer == "block" else 1)
        self.layer = layer
        self.options = Options("formula", 2, PROFILE, chunks, sequence_parallel, reduce_dtype, widths, "relu", 1e-5)
        own, stripe = (2, tokens, size), (2, tokens * (1 + sequence_parallel), size)
        linear = [(size, size), (size,)]
        shapes = {
            "column": [own, *linear * 2],
            "row": [stripe, *linear],
            "mlp": [own, *linear * 3],
            "block": [own, (size,), (size,), stripe, *linear * 4],
        }
        self.tensors = [integers(*shape, dtype=dtype, most=1) for shape in shapes[layer]]

    def run(self, deliver=at_once):
        """The inputs are made just before the call, and the results read just after it, on the caller's stream."""
        x, *rest = inputs = [(tensor + 0).requires_grad_() for tensor in self.tensors]
        with collectives.substitute("formula", FormulaLink(deliver)):
            if self.layer == "column":
                y = torch.add(*column(x, rest, self.options))
            elif self.layer == "row":
                y = row(x, *rest, self.options)
            elif self.layer == "mlp":
                y = mlp(x, Weights(*rest), self.options)
            else:
                y = block(x, rest[:2], rest[2], rest[3:], self.options)
            seen = y.detach() + 0
            return [seen, *(grad + 0 for grad in torch.autograd.grad(y, inputs, seen.sign()))]
