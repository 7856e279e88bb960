"""Modules against dense over random sizes, and how their cost grows."""

import gc

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

import tp_triton as tp
from tests.nn.test_mlp import integer_pair
from tests.support.helpers import DEVICE, assert_as_dense, assert_exactly_dense, block_pair, integers, mlp_pair, randn

pytestmark = pytest.mark.fallback
sizes, chunk_counts, flags = st.integers(1, 12), st.none() | st.integers(1, 7), st.booleans()


def cases(mesh, *strategies):
    """The first rank's draws. Hypothesis mixes in constants from whatever a process has imported, so ranks' differ."""
    drawn = [[]]
    given(st.tuples(*strategies))(lambda case: drawn[0].append(case))()
    dist.broadcast_object_list(drawn, group=mesh.get_group(), group_src=0)
    assert drawn[0]
    return drawn[0]


@pytest.mark.ranks(1, 2, 3, 4)
def test_any_mlp_is_exact(mesh):
    for case in cases(mesh, sizes, st.integers(0, 3), st.integers(0, 5), chunk_counts, flags, flags, flags):
        inner, batch, length, chunks, gated, bias, sequence_parallel = case
        pair = integer_pair(mesh, inner, gated, bias=bias, chunks=chunks, sequence_parallel=sequence_parallel)
        assert_exactly_dense(*pair, integers(length * mesh.size(), batch, 8).transpose(0, 1))


@pytest.mark.ranks(2, 3, 4)
@pytest.mark.long
def test_any_block_is_accurate(mesh):
    dtype = torch.float64 if DEVICE == "cpu" else torch.float32
    for case in cases(mesh, st.integers(1, 5), st.integers(1, 3), sizes, chunk_counts, flags, flags, flags):
        kv_heads, group_size, inner, chunks, llama, causal, sequence_parallel = case
        shape = dict(num_kv_heads=kv_heads, head_dim=4, causal=causal, gated=llama, norm="rms" if llama else "layer")
        pair = block_pair(mesh, 12, kv_heads * group_size, 8 + inner, dtype, chunks, sequence_parallel, **shape)
        assert_as_dense(*pair, randn(2, 12, 12, dtype=dtype))


def test_ten_times_the_tokens_is_ten_times_the_work_and_no_more_launches(mesh):
    ours, _ = mlp_pair(mesh, chunks=4, sequence_parallel=True)
    found = []
    for tokens in (1024, 10240):
        with tp.explain() as trace, torch.profiler.profile() as profile:
            ours(randn(2, tokens, 16).requires_grad_()).sum().backward()
        operations = sum(gemm.problem.m * gemm.problem.n * gemm.problem.k for gemm in trace.gemms)
        found.append((len(trace.events), operations, sum(c.nbytes for c in trace.collectives)))
    (launches, operations, sent), tenfold = found
    assert tenfold == (launches, 10 * operations, 10 * sent)
    assert {f"chunk {number}" for number in range(4)} <= {event.name for event in profile.events()}


@pytest.mark.long
def test_a_thousand_steps_leak_nothing(mesh):
    ours, _ = mlp_pair(mesh, sequence_parallel=True)
    store, x = mesh.get_group().get_group_store(), randn(4, 16).requires_grad_()

    def after(steps):
        for _ in range(steps):
            ours(x).sum().backward()
        return len(gc.get_objects())

    gc.collect()
    gc.disable()  # a cycle would hold GPU memory until the collector came by
    try:
        before = after(20)
        assert after(1000) - before < 500
    finally:
        gc.enable()
    assert not store.check([f"tp_triton/{store.add(f'tp_triton/turn/{mesh.get_local_rank()}', 0) - 5}/0"])
