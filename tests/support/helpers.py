"""The two ways that results are judged: exactly, on small integers, and by the accuracy rule, on random data."""

import contextlib
import copy
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

import tp_triton as tp
from tests.support.ranks import DEVICE
from tp_triton.comm.groups import link_named
from tp_triton.verification import reference, rounding, runner

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def integers(*shape, dtype=torch.float32, most=2):
    return torch.randint(-most, most + 1, shape).to(DEVICE, dtype)


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype)


def with_integer_weights(module):
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.copy_(integers(*parameter.shape))
    return module.to(DEVICE)


@contextlib.contextmanager
def carved_out(sms):
    torch._C._set_sm_carveout_experimental(sms)
    try:
        yield
    finally:
        torch._C._set_sm_carveout_experimental(None)


@contextlib.contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def assert_accurate(ours, plain, exact):
    verdict = rounding.judge(ours, plain, exact)
    assert verdict.passed, verdict


def assert_same_on_all_ranks(tensor, mesh):
    for other in from_all_ranks(tensor, mesh):
        assert_equal(other, tensor.detach().cpu())


def from_all_ranks(tensor, mesh):
    everyone = [None] * mesh.size()
    dist.all_gather_object(everyone, tensor.detach().cpu(), group=mesh.get_group())
    return everyone


@contextlib.contextmanager
def fresh_mesh(mesh):
    """The same ranks in a group of their own, with a new link, for a test that changes or breaks it."""
    members, store = dist.get_process_group_ranks(mesh.get_group()), mesh.get_group().get_group_store()
    name = f"fresh {members} {store.add(f'fresh/{mesh.get_local_rank()}', 1)}"
    # `new_group` would need the workers that sit this test out.
    with mock.patch.object(dist.distributed_c10d, "_process_group_name", lambda *_, **__: name):
        group = dist.new_group(members, use_local_synchronization=True)
    try:
        yield DeviceMesh.from_group(group, DEVICE, mesh_dim_names=(name,))  # DTensor caches by equal meshes
    finally:
        dist.barrier(mesh.get_group())
        dist.destroy_process_group(group)


def profile_of(module):
    return link_named(module.group).profile


def on_whole_sequence(module, *arguments, call=None):
    """`module` as a function of a replicated input, whether or not it is sequence parallel."""
    call = module if call is None else call
    if not module.sequence_parallel:
        return lambda x: call(x, *arguments)
    return lambda x: tp.gather_sequence(call(tp.split_sequence(x, module.mesh), *arguments), module.mesh)


def assert_exactly_dense(ours, dense, x, call=None):
    """For small integers, where every sum is exact."""
    dy = integers(*dense(x).shape, dtype=x.dtype)
    call = on_whole_sequence(ours) if call is None else call
    assert_equal(runner.results(ours, x, dy, call), runner.results(dense, x, dy))


def assert_as_dense(ours, dense, x, *arguments, call=None, autocast=None):
    """The output and every gradient, by the accuracy rule. `dense` is one of `reference`'s, in `x`'s dtype."""
    dy = randn(*x.shape, dtype=autocast or x.dtype)
    plain = reference.split_over(copy.deepcopy(dense), ours.ranks)
    precise = copy.deepcopy(dense).double()
    exact = runner.results(precise, x.double(), dy, lambda x: precise(x, *arguments))
    cast = torch.autocast(DEVICE, autocast, enabled=autocast is not None)
    mine = runner.results(ours, x, dy, cast(on_whole_sequence(ours, *arguments) if call is None else call))
    theirs = runner.results(plain, x, dy, cast(lambda x: plain(x, *arguments)))
    assert {name: t.dtype for name, t in mine.items()} == {name: t.dtype for name, t in theirs.items()}
    verdicts = rounding.judge_all(mine, theirs, exact, autocast)
    assert all(verdict.passed for verdict in verdicts.values()), {n: v for n, v in verdicts.items() if not v.passed}
    return mine


def mlp_pair(mesh, hidden=16, inner=40, activation="gelu", bias=True, gated=False, dtype=torch.float32, **options):
    dense = reference.MLP(hidden, inner, activation, bias, gated).to(DEVICE, dtype)
    kind = tp.ParallelGatedMLP if gated else tp.ParallelMLP
    return kind.from_dense(*dense.children(), mesh, activation=activation, **options), dense


def block_pair(mesh, hidden=16, heads=4, inner=40, dtype=torch.float32, chunks=None, sequence_parallel=False, **shape):
    dense = reference.Block(hidden, heads, inner, **shape).to(DEVICE, dtype)
    for parameter in [*dense.norm1.parameters(), *dense.norm2.parameters()]:
        parameter.data += randn(hidden) / 4
    ours = tp.ParallelBlock(
        hidden,
        heads,
        inner,
        mesh=mesh,
        chunks=chunks,
        sequence_parallel=sequence_parallel,
        device=DEVICE,
        dtype=dtype,
        **shape,
    )
    ours.load_state_dict(dense.state_dict())
    return ours, dense


def saved_bytes(module, call):
    """What autograd keeps of `call()`, other than `module`'s parameters."""
    storages = {}

    def pack(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        result = call()
    for parameter in module.parameters():
        storages.pop(getattr(parameter, "_local_tensor", parameter).untyped_storage().data_ptr(), None)
    del result
    return sum(storages.values())
