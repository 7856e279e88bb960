"""Modules against dense over random sizes, and how their cost grows. Seeded, so every rank draws the same cases."""

import gc

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import tp_triton as tp
from tests.helpers import assert_as_dense, assert_exactly_dense, block_pair, integers, mlp_pair, randn
from tests.test_mlp import integer_pair

pytestmark = pytest.mark.twin
sizes, chunks = st.integers(1, 12), st.none() | st.integers(1, 7)


@pytest.mark.ranks(1, 2, 3, 4)
def test_any_mlp_is_exact(mesh):
    @settings(phases=[Phase.generate])  # a rank that shrank a failure alone would leave the others waiting
    @given(sizes, st.integers(0, 3), st.integers(0, 5), chunks, st.booleans(), st.booleans(), st.booleans())
    def check(inner, batch, length, chunks, gated, bias, sequence_parallel):
        pair = integer_pair(mesh, inner, gated, bias=bias, chunks=chunks, sequence_parallel=sequence_parallel)
        assert_exactly_dense(*pair, integers(length * mesh.size(), batch, 8).transpose(0, 1))

    check()


@pytest.mark.ranks(2, 3, 4)
def test_any_block_is_accurate(mesh):
    @settings(phases=[Phase.generate])
    @given(st.integers(1, 5), st.integers(1, 3), sizes, chunks, st.booleans(), st.booleans(), st.booleans())
    def check(kv_heads, group_size, inner, chunks, llama, causal, sequence_parallel):
        shape = dict(num_kv_heads=kv_heads, head_dim=4, causal=causal, gated=llama, norm="rms" if llama else "layer")
        pair = block_pair(mesh, 12, kv_heads * group_size, 8 + inner, torch.float64, chunks, sequence_parallel, **shape)
        assert_as_dense(*pair, randn(2, 12, 12, dtype=torch.float64))

    check()


def test_ten_times_the_tokens_is_ten_times_the_work_and_no_more_launches(mesh):
    ours, _ = mlp_pair(mesh, chunks=4, sequence_parallel=True)
    found = []
    for tokens in (1024, 10240):
        with tp.explain() as trace, torch.profiler.profile(profile_memory=True) as profile:
            ours(randn(2, tokens, 16).requires_grad_()).sum().backward()
        allocated = sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())
        operations = sum(gemm.problem.m * gemm.problem.n * gemm.problem.k for gemm in trace.gemms)
        found.append((len(trace.events), operations, sum(c.nbytes for c in trace.collectives), allocated))
    (launches, operations, sent, allocated), tenfold = found
    assert tenfold[:3] == (launches, 10 * operations, 10 * sent) and tenfold[3] <= 10.5 * allocated
    assert {f"chunk {number}" for number in range(4)} <= {event.name for event in profile.events()}


def test_a_thousand_steps_leak_nothing(mesh):
    ours, _ = mlp_pair(mesh, chunks=2, sequence_parallel=True)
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
