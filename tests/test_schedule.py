from dataclasses import replace
from itertools import pairwise
from unittest import mock

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import tp_triton as tp
from tests.helpers import assert_exactly_dense, fresh_mesh, integers
from tests.test_mlp import integer_pair
from tp_triton.schedule import chunks as schedule
from tp_triton.schedule import profiles
from tp_triton.schedule.cost import best_backward, timeline, total_us
from tp_triton.schedule.work import Work
from tp_triton.sharding import Split

NVLINK = profiles.preset("nvlink", 8)
HEADLINE = Work("mlp", 8192, (4096,), 8)

works = st.builds(
    Work,
    st.sampled_from(["column", "row", "mlp", "block"]),
    st.integers(1, 16384),
    st.tuples(st.integers(1, 8192), st.integers(1, 8192)),
    st.integers(2, 8),
    st.booleans(),
    st.booleans(),
    st.sampled_from([2, 4, 8]),
    st.sampled_from([2, 4, 8]),
)
links = st.sampled_from([profiles.preset(link, 8) for link in profiles.LINKS])


@given(works, st.integers(0, 300) | st.integers(0, 10**6), st.none() | st.integers(1, 400), links)
def test_a_schedule_covers_each_token_once(work, tokens, chunks, profile):
    sizes = schedule.plan(work, tokens, chunks, profile).sizes
    assert sum(sizes) == tokens and all(size > 0 for size in sizes)
    if work.layer == "column" and not work.sequence_parallel:  # its forward pass sends nothing
        chunks = 1
    assert chunks is None or len(sizes) == min(chunks, tokens)


@given(works, st.integers(1, 40000), links)
@example(Work("block", 4096, (1024, 3584), 4, gated=True), 513, profiles.preset("infiniband", 8))  # a bucket's bottom
def test_the_model_never_expects_a_loss(work, tokens, profile):
    sizes = [size * work.slices for size in schedule.plan(work, tokens, None, profile).sizes]
    assert total_us(work, sizes, profile) <= total_us(work, [tokens * work.slices], profile)


@pytest.mark.parametrize("tokens", [1, 64])
def test_small_batches_are_one_chunk(tokens):
    assert schedule.plan(HEADLINE, tokens, None, NVLINK).sizes == (tokens,)


def test_the_headline_shape_is_cut_unevenly_and_says_why():
    sizes, reason, *_ = schedule.plan(HEADLINE, 8192, None, NVLINK)
    assert sizes[-1] < sizes[0] and "modelled" in reason and "NVLink" in reason


@pytest.mark.parametrize(
    "change",
    [
        dict(all_reduce=((1, 1.0), (2**40, 2.0))),  # nothing to hide
        dict(all_reduce=((1, 5000.0), (2**40, 5001.0))),  # all latency
        dict(link_sms=120),
        dict(launch_us=2000.0),
    ],
)
def test_one_chunk_where_overlap_would_lose(change):
    assert schedule.plan(HEADLINE, 8192, None, replace(NVLINK, **change)).sizes == (8192,)


def test_a_changing_token_count_seldom_searches():
    schedule._choose.cache_clear()
    for tokens in range(1, 8193):
        schedule.plan(HEADLINE, tokens, None, NVLINK)
    assert schedule._choose.cache_info().misses < 50


def test_a_measured_schedule_overrules_the_model_and_survives_encoding():
    profile = replace(NVLINK, confirmed=((schedule.key(HEADLINE, 8192), (8000, 192)),))
    assert profiles.decode(profile.encode()) == profile
    assert schedule.plan(HEADLINE, 8190, None, profile).sizes == (8000, 190)


@given(works, st.integers(1, 40000), links)
def test_a_training_step_never_expects_a_loss_and_both_passes_share_their_chunks(work, tokens, profile):
    def step_us(sizes):
        sizes = [size * work.slices for size in sizes]
        return total_us(work, sizes, profile) + best_backward(work, sizes, profile)[0]

    forward, backward = (
        schedule.plan(work, tokens, None, profile, True),
        schedule.plan_backward(work, tokens, None, profile),
    )
    assert backward.sizes == (forward.sizes if work.sequence_parallel else (tokens,))
    assert not work.sequence_parallel or step_us(forward.sizes) <= step_us([tokens])


@pytest.mark.parametrize(("link_us", "beside"), [(1.0, 0), (600.0, 1), (5000.0, 2)])
def test_only_as_many_weight_gradients_give_up_sms_as_the_transfer_needs(link_us, beside):
    """Each takes about 900 us beside the link, and 800 alone."""
    profile = replace(NVLINK, all_reduce=((1, link_us), (2**40, link_us + 1)))
    assert schedule.plan_backward(HEADLINE, 8192, None, profile).beside == beside


def test_the_norms_and_adds_are_counted():
    """128 MiB a tensor at 3000 GB/s. The norm moves four each way, and the forward pass's closing add three."""
    block, tensor_us = Work("block", 8192, (1024, 4096), 8), 2**27 / 3e6
    parts = [Work("row", 8192, (1024,), 8), HEADLINE]
    for beside, kernels, tensors in [(None, 2, 7), (0, 1, 4)]:
        apart = sum(total_us(part, [8192], NVLINK, beside) for part in parts)
        assert total_us(block, [8192], NVLINK, beside) - apart == pytest.approx(3 * kernels + tensors * tensor_us)


@given(works, st.lists(st.integers(1, 3000), min_size=1, max_size=5), st.none() | st.integers(0, 3))
def test_there_is_one_compute_stream_and_one_link(work, sizes, beside):
    spans = timeline(work, sizes, NVLINK, beside)
    for lane in ("compute", "link"):
        own = [span for span in spans if span.lane == lane]
        assert all(before.end_us <= after.start_us for before, after in pairwise(own))


def test_the_curves():
    assert [NVLINK.link_us("all_reduce", mib * 2**20) for mib in (64, 96, 1024)] == [348, 497, 4810]
    assert NVLINK.link_us("all_gather", 2**20) == 29


@pytest.mark.fallback
@pytest.mark.ranks(3)
@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_ranks_with_uneven_shards_and_other_profiles_cut_alike(mesh, sequence_parallel):
    slow = replace(profiles.flat_link(1e-3, 1.0, 3, "the first rank's"), tflops=1e-3, sms=2, link_sms=0)
    assumed = mock.patch.object(profiles, "assumed", lambda *_: NVLINK if mesh.get_local_rank() else slow)
    with assumed, fresh_mesh(mesh) as fresh, tp.explain() as trace:
        assert_exactly_dense(*integer_pair(fresh, 7, sequence_parallel=sequence_parallel), integers(2, 600, 8))
    assert len(trace.schedules[0].sizes) > 1 and "the first rank's" in trace.schedules[0].reason


@given(st.lists(st.integers(1, 9), min_size=1, max_size=3), st.integers(0, 2), st.integers(1, 8), st.booleans())
def test_slice_then_join_is_the_identity(leading, dim, ranks, transposed):
    shape, rows = (*leading, 5), torch.Size(leading).numel()
    split = Split(shape, dim % len(shape), (5, rows) if transposed else (rows, 5), transposed)
    dense = torch.arange(rows * 5).view(split.dense_shape)
    pieces = [split.slice(split.from_dense(dense), ranks, rank) for rank in range(ranks)]
    assert torch.equal(split.to_dense(torch.cat(pieces, split.dim)), dense)
    assert all(torch.equal(*pair) for pair in zip(pieces, split.from_dense(dense).chunk(ranks, split.dim)))
