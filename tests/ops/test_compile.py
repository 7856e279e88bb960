"""`torch.compile(fullgraph=True)`, and what it assumes of each op."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import tp_triton as tp
from tests.nn.test_mlp import integer_pair
from tests.support.helpers import (
    DEVICE,
    assert_as_dense,
    assert_equal,
    assert_exactly_dense,
    assert_same_on_all_ranks,
    block_pair,
    integers,
    on_whole_sequence,
    randn,
)
from tests.support.scenarios import Scenario
from tp_triton.ops import attention, column, flat, norm, rotary
from tp_triton.ops.add_norm import add_norm
from tp_triton.ops.parallel import Parallel
from tp_triton.ops.tensors import Linear, Norm
from tp_triton.verification import runner


def compiled(function, backend="aot_eager", **options):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend=backend, **options)


@pytest.mark.slow
def test_inductor_through_the_kernels(mesh):
    ours, dense = integer_pair(mesh, 9, chunks=2)
    assert_exactly_dense(ours, dense, integers(2, 3, 8), compiled(ours, "inductor"))


def test_linear_without_a_mesh():
    function = compiled(lambda x, weight: tp.linear(x, weight, activation="relu"))
    x, weight = integers(5, 8), integers(3, 8).requires_grad_()
    found = [torch.autograd.grad(y.sum(), weight) for y in (function(x, weight), (x @ weight.T).relu())]
    assert_equal(*found)


def test_the_inside_of_an_op_is_never_compiled():
    """Where the compiler gives up on a frame, it still looks at every frame that this one calls."""
    x, weight, graphs = integers(5, 8), integers(3, 8), []

    @torch.compiler.disable(recursive=False)
    def given_up():
        return torch.ops.tp_triton.column.default(
            flat.flatten(column.Inputs(x, None, (Linear(weight),))), False, *options
        )

    options = flat.flatten(column.Settings(Parallel("", 1, [3]), [-1], [-1]))
    torch.compiler.reset()
    (y,) = torch.compile(lambda: given_up(), backend=lambda graph, _: graphs.append(graph) or graph)()
    assert_equal(y, x @ weight.T)
    assert not graphs


@pytest.mark.fallback
@pytest.mark.ranks(4)
def test_a_changing_token_count_with_an_empty_shard(mesh):
    ours, dense = integer_pair(mesh, 5, gated=True)
    function = compiled(ours, dynamic=True)
    assert_exactly_dense(ours, dense, integers(6, 8), function)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_exactly_dense(ours, dense, integers(300, 8), function)
    with torch.no_grad():
        assert_equal(function(x := integers(7, 8)), dense(x))


@pytest.mark.fallback
@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_block(mesh, sequence_parallel):
    shape = dict(heads=9, num_kv_heads=3, rope_theta=1e4, gated=sequence_parallel)
    ours, dense = block_pair(mesh, 18, chunks=2, sequence_parallel=sequence_parallel, **shape)
    autocast = None if sequence_parallel else torch.bfloat16
    assert_as_dense(ours, dense, randn(2, 6, 18), call=compiled(on_whole_sequence(ours)), autocast=autocast)


class Model(nn.Module):
    """Every op, once."""

    def __init__(self, mesh):
        super().__init__()
        shared = dict(mesh=mesh, sequence_parallel=True)
        self.mesh, self.embedding = mesh, tp.VocabParallelEmbedding(11, 8, **shared)
        self.block = tp.ParallelBlock(8, 2, num_kv_heads=1, rope_theta=1e4, dropout=0.3, chunks=2, **shared)
        self.mlp, self.dropout = tp.ParallelMLP(8, **shared), tp.Dropout(0.3, mesh=mesh)
        self.up = tp.ColumnParallelLinear(8, 5, activation="gelu", **shared)
        self.down, self.head = tp.RowParallelLinear(5, 8, mesh=mesh), tp.ColumnParallelLinear(8, 11, mesh=mesh)

    def forward(self, ids):
        x = self.dropout(self.down(self.up(self.mlp(self.block(self.embedding(ids))))))
        fused = tp.linear_cross_entropy(x, self.head, ids, label_smoothing=0.1, softcap=3.0)
        return fused + tp.vocab_parallel_cross_entropy(self.head(x), ids, self.mesh)


@pytest.mark.fallback
def test_a_whole_model_with_dropout_gives_eager_results(mesh):
    model, ids = Model(mesh), torch.randint(11, (2, 6)).to(DEVICE)
    found = []
    for function in (model, compiled(model)):
        torch.manual_seed(mesh.get_local_rank())
        found.append(runner.results(model, randn(1), randn(1)[0] * 0 + 1, lambda x, f=function: f(ids) + 0 * x.sum()))
    torch.testing.assert_close(*found)
    assert_same_on_all_ranks(found[1]["output"], mesh)


@pytest.mark.fallback
def test_opcheck_on_every_op(mesh):
    calls = {}

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
            if op.namespace == "tp_triton":
                calls.setdefault(op, tree_map_only(torch.Tensor, lambda t: t.detach().clone(), arguments))
            return op(*arguments, **(keywords or {}))

    model, q, ops = Model(mesh), randn(1, 2, 4, 8), torch.ops.tp_triton
    norming = norm.Settings("", False, 1e-5, False, False, q.dtype)
    mixture = Scenario("experts", False)
    mixture.parallel = mixture.parallel._replace(group=model.head.group)
    with Record():
        model(torch.randint(11, (2, 6)).to(DEVICE)).backward()
        add_norm(q.clone().requires_grad_(), q, Norm(q[0, 0, 0], None), norming)[0].sum().backward()
        ops.compare.ordered([q], model.head.group, "a call", "q", "whole", False)
        ops.stay_in_step.ordered(model.head.group, False)
        seeded = attention.Inputs(q.clone().requires_grad_(), q + 1, q + 2, None, torch.tensor([1]))
        attention.OP.apply(seeded, attention.Settings("", 0.5, True, False))[0].sum().backward()
        rotary.rotate_by_tables(rotary.TableInputs(q, q + 1, q[0, :1], q[0, 1:]), 2, False, q.dtype)
        mixture.call(*[tensor.requires_grad_() for tensor in mixture.tensors]).sum().backward()
    defined = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("tp_triton::")}
    assert {op.name().removesuffix(".ordered") for op in calls} == {name.removesuffix(".ordered") for name in defined}
    for op, arguments in calls.items():
        torch.library.opcheck(op, arguments)
