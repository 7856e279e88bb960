"""Modules that a plan leaves whole: what their own code sees, in threads and under the compiler."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

import tp_triton as tp
from tests.support.helpers import randn
from tests.support.models import assert_close, assert_step_as_dense, batch, gradients, pair
from tests.support.ranks import DEVICE

pytestmark = [pytest.mark.fallback, pytest.mark.ranks(1)]


class Scaled(nn.Module):
    """Reads its parameters in every way that a module can. `pause` runs in the middle."""

    def __init__(self, pause):
        super().__init__()
        self.scale, self.pause = nn.Parameter(torch.rand(8)), pause
        self.listed, self.named = nn.ParameterList([torch.rand(8)]), nn.ParameterDict(dict(shift=torch.rand(8)))

    def forward(self, x):
        x = x * self.scale
        x = self.pause(self, x)
        return x * self.listed[0] + self.named["shift"] + sum([x * parameter for parameter in self.parameters()]) / 8


class Model(nn.Module):
    def __init__(self, pause=lambda module, x: x, blocks=1, rnn=False):
        super().__init__()
        self.blocks = nn.Sequential(*(Scaled(pause) for _ in range(blocks)))
        self.attention, self.head = nn.MultiheadAttention(8, 2, batch_first=True), nn.Linear(8, 4)
        self.rnn = nn.LSTM(8, 8, batch_first=True) if rnn else None

    def forward(self, x):
        x = self.blocks(x)
        x = self.attention(x, x, x)[0]
        return self.head(x if self.rnn is None else self.rnn(x)[0])


def models(mesh, **options):
    dense = Model(**options).to(DEVICE)
    return tp.parallelize(copy.deepcopy(dense), mesh, {"head": "head"}), dense


def assert_as_dense(ours, dense, call):
    x = randn(2, 3, 8)
    outputs = [call(x), dense(x)]
    for output in outputs:
        output.sin().sum().backward()
    assert_close(*outputs)
    assert_close(gradients(ours), gradients(dense))
    assert all(isinstance(parameter, DTensor) for parameter in ours.parameters())


def held(model):
    """The identity of each parameter, and of each weight in an RNN's list."""
    lists = [getattr(module, "_flat_weights", []) for module in model.modules()]
    return [id(tensor) for tensors in (model.parameters(), *lists) for tensor in tensors]


def in_two_threads(model, inside, call):
    """Both threads stop inside the forward of `inside`, and the first to enter is the first to leave."""
    base, before = [kind for kind in type(inside).__mro__[:-2] if "forward" in vars(kind)][-1], held(model)
    forward, gates, arrived = base.forward, [], threading.Semaphore(0)

    def stopping(self, *args, **kwargs):
        if self is inside:
            gates.append(gate := threading.Event())
            arrived.release()
            assert gate.wait(60)
        return forward(self, *args, **kwargs)

    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(2) as threads:
        patch.setattr(base, "forward", stopping)
        futures = []
        for _ in range(2):
            futures.append(threads.submit(torch.no_grad()(call)))
            assert arrived.acquire(timeout=60)
        meanwhile, results = held(model), []
        for gate, future in zip(gates, futures):
            gate.set()
            results.append(future.result())
    assert before == meanwhile == held(model)
    return results


def test_two_threads_leave_a_llama_that_still_trains(mesh):
    ours, dense = pair(mesh, "llama")
    logits = in_two_threads(ours, ours.model.norm, lambda: ours(**batch()).logits)
    assert_close(logits, [dense(**batch()).logits] * 2)
    assert_step_as_dense(ours, dense, batch())


@pytest.mark.parametrize("inside", ["blocks.0", "attention", "rnn"])
def test_two_threads_leave_every_kind_of_module_as_it_was(mesh, inside):
    (ours, dense), x = models(mesh, rnn=True), randn(2, 3, 8)
    assert_close(in_two_threads(ours, ours.get_submodule(inside), lambda: ours(x)), [dense(x)] * 2)
    assert_as_dense(ours, dense, ours)
    ours.zero_grad(), dense.zero_grad()
    ours = copy.deepcopy(ours)
    assert_as_dense(ours, dense, lambda x: checkpoint(ours, x, use_reentrant=False))


def test_a_forward_that_raises_leaves_the_parameters_distributed(mesh):
    block = models(mesh)[0].blocks[0]
    with pytest.raises(RuntimeError, match="size"):
        block(randn(3))
    assert isinstance(block.scale, DTensor) and isinstance(block.listed[0], DTensor)


def test_compiles_as_one_graph_for_any_thread(mesh):
    torch.compiler.reset()
    ours, dense = models(mesh)
    compiled = torch.compile(ours, backend=(counter := CompileCounter()), fullgraph=True)
    assert_as_dense(ours, dense, compiled)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(assert_as_dense, ours, dense, compiled).result()
    assert counter.frame_count == 1


@pytest.mark.long
def test_code_between_graphs_sees_plain_tensors_and_layers_share_their_graphs(mesh):
    counts = []
    for blocks in (2, 4):
        torch.compiler.reset()
        pause = torch.compiler.disable(lambda module, x: x + module.scale * module.listed[0])
        ours, dense = models(mesh, pause=pause, blocks=blocks, rnn=True)
        assert_as_dense(ours, dense, torch.compile(ours, backend=(counter := CompileCounter())))
        counts.append(counter.frame_count)
    assert 1 < counts[0] == counts[1]


def test_compiled_code_outside_the_forward_sees_the_parameters_themselves(mesh):
    torch.compiler.reset()
    block = models(mesh)[0].blocks[0]
    found = torch.compile(lambda x: (block(x), block.scale, *block.parameters()), backend="eager")(randn(8))
    assert [id(tensor) for tensor in found[1:]] == [id(tensor) for tensor in (block.scale, *block.parameters())]
