from dataclasses import replace
from unittest import mock

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import tp_triton as tp
from tests.helpers import assert_exactly_dense, integers
from tests.test_mlp import integer_pair
from tp_triton.comm import agreement
from tp_triton.kernels.config import Card
from tp_triton.schedule import chunks as schedule
from tp_triton.schedule import profiles
from tp_triton.schedule.cost import Work, total_us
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
    assert chunks is None or len(sizes) == min(chunks, tokens)


@given(works, st.integers(1, 40000), links)
@example(Work("block", 4096, (1024, 3584), 4, gated=True), 513, profiles.preset("infiniband", 8))  # a bucket's bottom
def test_the_model_never_expects_a_loss(work, tokens, profile):
    fan = work.ranks if work.sequence_parallel else 1
    sizes = [size * fan for size in schedule.plan(work, tokens, None, profile).sizes]
    assert total_us(work, sizes, profile) <= total_us(work, [tokens * fan], profile)


@pytest.mark.parametrize("tokens", [1, 64])
def test_small_batches_are_one_chunk(tokens):
    assert schedule.plan(HEADLINE, tokens, None, NVLINK).sizes == (tokens,)


def test_the_headline_shape_is_cut_unevenly_and_says_why():
    sizes, reason = schedule.plan(HEADLINE, 8192, None, NVLINK)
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


def test_the_curves():
    assert [NVLINK.link_us("all_reduce", mib * 2**20) for mib in (64, 96, 1024)] == [348, 497, 4810]
    assert NVLINK.link_us("all_gather", 2**20) == 29
    cards = [Card("H100 HBM3", 90, 132, 0), Card("H100 PCIe", 90, 114, 0), Card("RTX 5090", 120, 170, 0)]
    assert ["NVLink" in profiles.assumed(card, 2, False).source for card in cards] == [True, False, False]
    assert "infiniband" in profiles.assumed(cards[0], 2, True).source


@pytest.mark.fallback
@pytest.mark.ranks(3)
@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_ranks_with_uneven_shards_and_other_profiles_cut_alike(mesh, sequence_parallel):
    slow = replace(profiles.flat_link(1e-3, 1.0, 3, "the first rank's"), tflops=1e-3, sms=2, link_sms=0)
    assumed = mock.patch.object(profiles, "assumed", lambda *_: NVLINK if mesh.get_local_rank() else slow)
    with assumed, mock.patch.object(agreement, "_profiles", {}):
        ours, dense = integer_pair(mesh, 7, sequence_parallel=sequence_parallel)
    with tp.explain() as trace:
        assert_exactly_dense(ours, dense, integers(2, 600, 8))
    assert len(trace.schedules[0].sizes) > 1 and "the first rank's" in trace.schedules[0].reason


@given(st.lists(st.integers(1, 9), min_size=1, max_size=3), st.integers(0, 2), st.integers(1, 8), st.booleans())
def test_slice_then_join_is_the_identity(leading, dim, ranks, transposed):
    shape, rows = (*leading, 5), torch.Size(leading).numel()
    split = Split(shape, dim % len(shape), (5, rows) if transposed else (rows, 5), transposed)
    dense = torch.arange(rows * 5).view(split.dense_shape)
    pieces = [split.slice(split.from_dense(dense), ranks, rank) for rank in range(ranks)]
    assert torch.equal(split.to_dense(torch.cat(pieces, split.dim)), dense)
    assert all(torch.equal(*pair) for pair in zip(pieces, split.from_dense(dense).chunk(ranks, split.dim)))
