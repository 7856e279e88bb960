"""Each op, forward and backward, as the first of two ranks in one process. The other rank is a formula."""

from unittest import mock

import torch

from bench.common.link import imaginary_peers
from tests.support.helpers import DEVICE, integers
from tp_triton.comm.groups import substitute
from tp_triton.comm.link import Link
from tp_triton.comm.peer.buffer import Buffer
from tp_triton.compute import grouped_torch
from tp_triton.ops import block, column, experts, head_loss, mlp, routers, row
from tp_triton.ops.parallel import Parallel
from tp_triton.ops.tensors import MLP, Adapter, Adapters, Block, Experts, Linear, Norm, Router
from tp_triton.schedule import profiles, transports

LAYERS = ["column", "row", "mlp", "block"]
PROFILE = profiles.preset("nvlink", 2)
COLLECTIVES = {
    "all_reduce": lambda mine: mine + mine.flip(-1),
    "all_gather": lambda mine: torch.cat([mine, 1 + mine]),  # a softmax's sums must stay positive
    "reduce_scatter": lambda mine: mine.chunk(2)[0] - mine.chunk(2)[1],
}


class FormulaBuffer(Buffer):
    def exchange(self, kind, out, source, slot):
        out, source = (slot if tensor is None else tensor for tensor in (out, source))
        if work := self.deliver(COLLECTIVES[kind], out, source):
            work.wait()


class FormulaLink(Link):
    """`deliver(collective, out, source)` decides when and how the result arrives."""

    def __init__(self, deliver, peer=False):
        super().__init__(None, transports.in_use(PROFILE, "peer" if peer else "nccl", 2**14))
        self.ranks, self.deliver = 2, deliver
        if peer:
            self.buffer = FormulaBuffer(*imaginary_peers(2**14, 2, DEVICE), range(2))
            self.buffer.deliver = deliver

    def send_by_peer(self, *message):
        self.buffer.send(*message)

    def send(self, kind, out, source, capped):
        return self.deliver(COLLECTIVES[kind], out, source)


def at_once(collective, out, source):
    out.copy_(collective(source))


def grouped_mm(a, b, offs):
    """As a GPU's, it does not show the host where the groups end."""
    before = torch.arange(a.shape[b.dim() == 2], device=a.device) < offs[:, None]
    own = torch.cat([before[:1], before[1:] & ~before[:-1]]).to(a.dtype)
    return torch.einsum("ep,pk,ekn->pn" if b.dim() == 3 else "ep,kp,pn->ekn", own, a, b)


class Scenario:
    def __init__(
        self, layer, sequence_parallel, chunks=3, reduce_dtype=None, tokens=6, size=8, dtype=torch.float32, lora=None
    ):
        """With `lora`, a rate of dropout, the weights are frozen and each has an adapter of rank 16."""
        widths = [size] * (2 if layer in ("block", "experts", "column") else 1)
        self.layer = layer
        self.parallel = Parallel("formula", 2, widths, chunks, sequence_parallel, reduce_dtype)
        own, shard = (2, tokens, size), (2, tokens * (1 + sequence_parallel), size)
        linear = [(size, size), (size,)]
        shapes = {
            "column": [own, *linear * 2],
            "row": [shard, *linear],
            "mlp": [own, *linear * 3],
            "head and loss": [own, *linear],
            "block": [own, (size,), (size,), shard, *linear * 4],
            "experts": [own, (3, 4, size), (3, size, 2), (3, size), (1, size), (size,), (size,), shard, *linear * 4],
        }
        self.tensors = [integers(*shape, dtype=dtype, most=1) for shape in shapes[layer]]
        self.trained, self.factors = [True] * len(self.tensors), 0
        if lora is not None:
            count = shapes[layer].count((size, size))
            self.parallel = self.parallel._replace(frozen=True, scales=[2.0] * count, rates=[lora] * count)
            self.trained, self.factors = [len(shape) == 3 for shape in shapes[layer]] + [True] * 2 * count, 2 * count
            self.tensors += [integers(*shape, most=1) for shape in [(16, size), (size, 16)] * count]

    def call(self, x, *rest):
        adapters = None
        if self.factors:
            rest, factors = rest[: -self.factors], rest[-self.factors :]
            adapters = Adapters(torch.tensor([3], device=x.device), *map(Adapter, factors[::2], factors[1::2]))
        if self.layer == "experts":
            first, out, router, gate, *rest = rest
        if self.layer in ("block", "experts"):
            scale, shift, attended, *rest = rest
        linears = [Linear(*pair) for pair in zip(rest[::2], rest[1::2])]
        if self.layer == "column":
            sharded = [column.SHARDED] * 2
            settings = column.Settings(self.parallel, sharded, sharded, None)
            return torch.add(*column.column(x, tuple(linears), settings, adapters))
        if self.layer == "head and loss":
            tokens = x[..., 0].numel() * self.parallel.slices
            target = torch.arange(tokens, device=x.device) % x.shape[-1]
            return head_loss.head_loss(x, target, target != 1, *linears, head_loss.Settings(self.parallel, x.shape[-1]))
        if self.layer == "row":
            return row.row(x, *linears, self.parallel, adapters)
        if self.layer == "mlp":
            return mlp.mlp(x, MLP(*linears), mlp.Settings(self.parallel, "relu"), adapters)
        weights = Block(linears[0], Norm(scale, shift), MLP(*linears[1:]))
        settings = block.Settings(self.parallel, "relu", 1e-5, False)
        if self.layer == "block":
            return block.block(x, attended, weights, settings, adapters)
        weights = weights._replace(mlp=MLP(*(Linear(linear.weight) for linear in linears[1:])))
        settings = experts.Settings(settings, experts.Mixing(routers.stock(2), 2, 2, "relu", logits=x.dtype))
        y, logits = experts.expert_block(
            x, attended, weights, Experts(first, out), Router(router, shared_gate=gate), settings
        )
        return y + logits.mean() + sum(linear.bias for linear in linears[1:])

    def run(self, deliver=at_once, serial=False, peer=False):
        """The inputs are made just before the call, and the results read just after it, on the caller's stream."""
        inputs = [(tensor + 0).requires_grad_(trained) for tensor, trained in zip(self.tensors, self.trained)]
        link, trained = FormulaLink(deliver, peer), [tensor for tensor in inputs if tensor.requires_grad]
        link.serial = serial
        with (
            substitute("formula", link),
            mock.patch.object(grouped_torch, "has_kernel", lambda call: True),
            mock.patch.object(torch.nn.functional, "grouped_mm", grouped_mm),
        ):
            y = self.call(*inputs)
            seen = y.detach() + 0
            return [seen, *(grad + 0 for grad in torch.autograd.grad(y, trained, seen.sign()))]
