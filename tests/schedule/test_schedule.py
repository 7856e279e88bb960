from dataclasses import replace
from itertools import combinations, pairwise, product
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import tp_triton as tp
from tests.nn.test_mlp import integer_pair
from tests.support.helpers import assert_exactly_dense, fresh_mesh, integers
from tp_triton.schedule import chunks as schedule
from tp_triton.schedule import order, profiles, search, steps, transports
from tp_triton.schedule.batch import COUNTS, SLOTS, Batch
from tp_triton.schedule.cost import best_backward, layer_of, timeline, total_us
from tp_triton.schedule.ways import buffer_bytes
from tp_triton.schedule.work import Mixture, Work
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
    **dict.fromkeys(("peer", "copies", "last_only"), st.just(False)),  # the schedule sets these
    adapters=st.just(()) | st.tuples(*[st.sampled_from([0, 1, 16, 256])] * 4),
    mixture=st.none() | st.builds(Mixture, st.integers(1, 256), st.integers(1, 8), st.integers(1, 2048)),
).map(
    lambda work: work._replace(
        adapters=work.adapters[: len(work.weights())], mixture=work.mixture if work.layer == "block" else None
    )
)
SLOW_BESIDE = replace(NVLINK, capped=tuple((size, 1.5 * us) for size, us in NVLINK.all_reduce), beside_rate=0.8)
links = st.sampled_from([SLOW_BESIDE, *(profiles.preset(link, 8) for link in profiles.LINKS)])
LAYERS = [
    Work(layer, 8192, (1024, 3584) if layer == "block" else (3584,), 8, True, sequence_parallel)
    for layer, sequence_parallel in product(["column", "row", "mlp", "block"], [False, True])
    if layer != "column" or sequence_parallel
]
each_layer = pytest.mark.parametrize("work", LAYERS, ids=lambda work: work.layer + "+sp" * work.sequence_parallel)


def passes_us(work, sizes, profile, training):
    return total_us(work, sizes, profile) + (best_backward(work, sizes, profile)[0] if training else 0.0)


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


@given(works, st.integers(1, 40000), st.none() | st.integers(1, 9), st.sampled_from(["auto", "peer"]), st.booleans())
def test_a_schedule_takes_peer_memory_only_where_its_messages_fit(work, tokens, chunks, transport, multicast):
    profile = transports.in_use(replace(NVLINK, peer=transports.assumed_peer(NVLINK, multicast)), transport, 2**26)
    for backward, plan in enumerate((schedule.plan, schedule.plan_backward)):
        found, needed = plan(work, tokens, chunks, profile), buffer_bytes(work, tokens * work.slices, backward)
        assert sum(found.sizes) == tokens and found.way.peer <= (0 < needed <= 2**26)
        assert transport == "auto" or found.way.peer == (0 < needed <= 2**26)
        assert not found.way.last_only or (work.layer, chunks, backward) == ("mlp", None, False)


@pytest.mark.parametrize("tokens", [1, 64])
def test_small_batches_are_one_chunk(tokens):
    assert schedule.plan(HEADLINE, tokens, None, NVLINK).sizes == (tokens,)


@pytest.mark.parametrize("adapters", [(), (16,) * 4])
def test_backward_is_cut_only_where_frozen_weights_leave_its_reduction_nothing_to_hide_behind(adapters):
    trained = Work("block", 8192, (1024, 3584), 8, True, adapters=adapters)
    assert schedule.plan_backward(trained, 8192, None, NVLINK).sizes == (8192,)
    plan = schedule.plan_backward(frozen := trained._replace(frozen=True), 8192, None, NVLINK)
    assert total_us(frozen, plan.sizes, NVLINK, plan.beside) < 0.95 * best_backward(frozen, [8192], NVLINK)[0]
    assert schedule.plan_backward(frozen, 8192, 2, NVLINK).sizes == (4096, 4096)


def test_the_headline_shape_is_cut_unevenly_and_says_why():
    sizes, reason, *_ = schedule.plan(HEADLINE, 8192, None, NVLINK)
    assert sizes[-1] < sizes[0] and "modelled" in reason and "NVLink" in reason
    assert total_us(HEADLINE, [8192], NVLINK) / total_us(HEADLINE, sizes, NVLINK) == pytest.approx(1.22, abs=0.005)


@pytest.mark.parametrize(
    "change",
    [
        dict(all_reduce=((1, 1.0), (2**40, 2.0))),  # nothing to hide
        dict(all_reduce=((1, 5000.0), (2**40, 5001.0))),  # all latency
        dict(link_sms=120),
        dict(capped=((1, 5000.0), (2**40, 5001.0))),
        dict(beside_rate=0.1),
        dict(launch_us=2000.0),
    ],
)
def test_one_chunk_where_overlap_would_lose(change):
    assert schedule.plan(HEADLINE, 8192, None, replace(NVLINK, **change)).sizes == (8192,)


@each_layer
def test_only_overlapped_work_pays_for_the_cap_and_the_slower_gemm(work):
    free = replace(NVLINK, capped=(), capped_scatter=(), beside_rate=1.0)
    for change in (dict(capped=tuple((size, 9 * us) for size, us in free.all_reduce)), dict(beside_rate=0.2)):
        slow = replace(free, **change)
        assert total_us(work, [8192], slow) == total_us(work, [8192], free)
        assert total_us(work, [4096] * 2, slow) > 1.1 * total_us(work, [4096] * 2, free)
    assert total_us(work, [4096] * 2, replace(free, beside_rate=1.5)) == total_us(work, [4096] * 2, free)


def test_the_cap_slows_a_scatter_as_it_slows_an_all_reduce_unless_that_is_known_too():
    plain = profiles.Profile("invented", ((100, 10.0), (200, 20.0)), ((100, 6.0), (200, 12.0)))
    capped = replace(plain, capped=((50, 10.0), (400, 80.0)))
    both = replace(capped, capped_scatter=((100, 7.0), (200, 14.0)))
    assert [profile.link_us("all_gather", 150, capped=True) for profile in (plain, capped, both)] == [9, 18, 10.5]
    assert profiles.decode(both.encode()) == both


@pytest.mark.parametrize(
    "change",
    [
        dict(capped=((1, 1.0),)),
        dict(capped_scatter=((2, 1.0), (1, 2.0))),
        dict(beside_rate=0),
        dict(beside_rate=np.nan),
    ],
)
def test_a_profile_refuses_impossible_figures_for_overlap(change):
    with pytest.raises(ValueError, match="positive"):
        replace(NVLINK, **change)


def test_a_changing_token_count_seldom_searches():
    schedule.forget()
    for tokens in range(1, 8193):
        schedule.plan(HEADLINE, tokens, None, NVLINK)
    assert schedule._choose.cache_info().misses < 50


@each_layer
def test_a_new_token_count_plays_a_few_batches_and_prepares_nothing(work):
    def step(tokens):
        schedule.plan(work, tokens // work.slices, None, NVLINK, training=True)
        schedule.plan_backward(work, tokens // work.slices, None, NVLINK)

    def counted(owner, name):
        return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))

    search.search_for.cache_clear()
    layer_of.cache_clear()
    schedule.forget()
    step(256)
    step(8192)
    for tokens in (300, 1000, 5000, 20000, 123456, 10**6):
        with counted(Batch, "times_us") as batches, counted(steps.Steps, "table") as tables:
            with counted(order, "record") as recordings:
                step(tokens)
            assert 1 <= batches.call_count <= 3 and tables.call_count <= 1 and not recordings.called


@each_layer
@pytest.mark.parametrize("link", profiles.LINKS)
def test_the_search_comes_close_to_trying_every_cut(work, link):
    profile, training = profiles.preset(link, 8), work.sequence_parallel
    for tiles in (2, 5, 8):
        edges = (ends for count in range(tiles) for ends in combinations(range(1, tiles), count))
        cuts = [[128 * (stop - start) for start, stop in pairwise((0, *ends, tiles))] for ends in edges]
        least_us = min(passes_us(work, cut, profile, training) for cut in cuts)
        assert min(search.search_for(work, profile, training).best_cuts(128 * tiles))[0] <= 1.03 * least_us


@given(works, st.integers(1, 2**22), links, st.booleans())
def test_the_search_reports_the_models_own_times_to_the_bit(work, tokens, profile, training):
    cuts = search.search_for(work, profile, training).best_cuts(tokens := schedule.bucket(tokens))
    assert cuts[0][1] == (tokens,)
    for us, sizes in cuts:
        assert sum(sizes) == tokens and all(size > 0 and size % 128 == 0 for size in sizes)
        assert us == passes_us(work, sizes, profile, training)


@given(works, links, st.booleans(), st.randoms(use_true_random=True))
def test_a_batch_times_any_cut_as_the_model_does(work, profile, training, random):
    layer, tokens = layer_of(work), 1000
    ends = [sorted(random.sample(range(1, tokens), count - 1)) for count in COUNTS]
    sizes = np.concatenate([np.diff([0, *own, tokens]) for own in ends])
    batch = Batch([layer.forward, layer.backward][: 1 + training], profile)
    times = batch.times_us(sizes[:, None], layer.steps.table(np.arange(tokens + 1.0), profile))
    assert times[:, 0].tolist() == [passes_us(work, sizes[slots].tolist(), profile, training) for slots in SLOTS]


@given(works, st.lists(st.integers(1, 30000), min_size=1, max_size=10), st.none() | st.integers(0, 4), links)
def test_the_total_is_the_end_of_the_timeline(work, sizes, beside, profile):
    profile = replace(profile, launch_us=1e-9, collective_launch_us=1e-9)
    assert total_us(work, sizes, profile, beside) == max(span.end_us for span in timeline(work, sizes, profile, beside))


@given(works, st.lists(st.integers(1, 40000), min_size=2, max_size=4), links)
def test_a_schedule_does_not_depend_on_what_was_planned_before(work, counts, profile):
    def plans(tokens):
        return schedule.plan(work, tokens, None, profile), schedule.plan_backward(work, tokens, None, profile)

    schedule.forget()
    in_turn = [plans(tokens) for tokens in counts]
    search.search_for.cache_clear()
    layer_of.cache_clear()
    schedule.forget()
    assert plans(counts[-1]) == in_turn[-1]


@each_layer
def test_the_tuner_gets_one_cut_of_each_length_and_none_worse_than_a_call_finds(work):
    ranked = schedule.candidates(work, 8192, NVLINK)
    assert ranked == sorted(ranked) and sorted(len(sizes) for _, sizes in ranked) == list(COUNTS)
    quick = {len(sizes): us for us, sizes in search.search_for(work, NVLINK, False).best_cuts(8192)}
    assert all(us <= quick[len(sizes)] for us, sizes in ranked)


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
    if work.sequence_parallel or not work.frozen:
        assert backward.sizes == (forward.sizes if work.sequence_parallel else (tokens,))
    assert not work.sequence_parallel or step_us(forward.sizes) <= step_us([tokens])


@pytest.mark.parametrize(("link_us", "beside"), [(1.0, 0), (600.0, 1), (5000.0, 2)])
def test_only_as_many_weight_gradients_give_up_sms_as_the_transfer_needs(link_us, beside):
    """Each takes about 900 us beside the link, and 800 alone."""
    profile = replace(NVLINK, all_reduce=((1, link_us), (2**40, link_us + 1)))
    assert schedule.plan_backward(HEADLINE, 8192, None, profile).beside == beside


def test_the_norms_and_adds_are_counted():
    """128 MiB a tensor at 2869 GB/s. The norm moves four each way, and the forward pass's closing add three."""
    block, tensor_us = Work("block", 8192, (1024, 4096), 8), 2**27 / 2869e3
    parts = [Work("row", 8192, (1024,), 8), HEADLINE]
    for beside, kernels, tensors in [(None, 2, 7), (0, 1, 4)]:
        apart = sum(total_us(part, [8192], NVLINK, beside) for part in parts)
        assert total_us(block, [8192], NVLINK, beside) - apart == pytest.approx(3 * kernels + tensors * tensor_us)


@given(works, st.lists(st.integers(1, 3000), min_size=1, max_size=5), st.none() | st.integers(0, 3))
def test_there_is_one_compute_stream_and_one_link(work, sizes, beside):
    spans = timeline(work, sizes, NVLINK, beside)
    for stream in ("compute", "link"):
        own = [span for span in spans if span.stream == stream]
        assert all(before.end_us <= after.start_us for before, after in pairwise(own))


def test_the_curves():
    assert [NVLINK.link_us("all_reduce", mib * 2**20) for mib in (64, 96, 1024)] == [325, 452, 4222]
    assert NVLINK.link_us("all_gather", 2**20) == 15.8
    sizes = np.array([0, 1, 1000, 2**20, 96 * 2**20, 2**29, 2**30])
    assert NVLINK.link_us("all_reduce", sizes).tolist() == [NVLINK.link_us("all_reduce", int(n)) for n in sizes]


@pytest.mark.fallback
@pytest.mark.ranks(3)
@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_ranks_with_uneven_shards_and_other_profiles_cut_alike(mesh, sequence_parallel):
    slow = replace(profiles.flat_link(1e-3, 1.0, 3, "the first rank's"), tflops=3e-3, sms=2, link_sms=0)
    assumed = mock.patch.object(profiles, "assumed", lambda *_: NVLINK if mesh.get_local_rank() else slow)
    with assumed, fresh_mesh(mesh) as fresh, tp.explain() as trace:
        assert_exactly_dense(*integer_pair(fresh, 700, sequence_parallel=sequence_parallel), integers(2, 600, 8))
    assert len(trace.schedules[0].sizes) > 1 and "the first rank's" in trace.schedules[0].reason


@given(st.lists(st.integers(1, 9), min_size=1, max_size=3), st.integers(0, 2), st.integers(1, 8), st.booleans())
def test_slice_then_join_is_the_identity(leading, dim, ranks, transposed):
    shape, rows = (*leading, 5), torch.Size(leading).numel()
    split = Split(shape, dim % len(shape), (5, rows) if transposed else (rows, 5), transposed)
    dense = torch.arange(rows * 5).view(split.dense_shape)
    pieces = [split.slice(split.from_dense(dense), ranks, rank) for rank in range(ranks)]
    assert torch.equal(split.to_dense(torch.cat(pieces, split.dim)), dense)
    assert all(torch.equal(*pair) for pair in zip(pieces, split.from_dense(dense).chunk(ranks, split.dim)))


@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_a_router_gets_the_same_chunks_in_every_pass(sequence_parallel):
    profile, tokens = profiles.preset("nvlink", 8), 16384 // (8 if sequence_parallel else 1)
    work = Work("block", 4096, (512, 0), 8, False, sequence_parallel, mixture=Mixture(8, 2, 1792))
    sizes = schedule.plan(work, tokens, None, profile).sizes
    assert len(sizes) > 1
    for each in (work, work._replace(frozen=True)):
        assert schedule.plan(each, tokens, None, profile, training=True).sizes == sizes
        assert schedule.plan_backward(each, tokens, None, profile).sizes in (sizes, (tokens,))
