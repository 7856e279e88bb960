"""Uneven shards give each rank its own graph to compile. Under the real Inductor, they must still send in one order."""

import copy
import os
from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import all_reduce
from torch.distributed.device_mesh import DeviceMesh
from torch.utils import checkpoint

import tp_triton as tp
from tests.support.commands import forked
from tests.support.helpers import DEVICE, assert_equal, block_pair, mlp_pair, on_whole_sequence, randn, saved_bytes
from tests.support.models import assert_close, assert_step_as_dense, batch, build, pair
from tp_triton import private
from tp_triton.comm import collectives
from tp_triton.comm.groups import locate
from tp_triton.ops import pairs
from tp_triton.verification import runner

pytestmark = [pytest.mark.fallback, pytest.mark.slow, pytest.mark.oldest]


def inductor(function):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, dynamic=False, options={"cpp.simdlen": 1})  # builds sooner


@contextmanager
def sending_alike(mesh):
    """Yields a list that will hold the collectives of the calls inside, which every rank must have too."""
    sent, everyone = [], [None] * mesh.size()
    with tp.explain() as trace:
        yield sent
    sent += map(str, trace.collectives)
    dist.all_gather_object(everyone, sent, group=mesh.get_group())
    assert sent and everyone == [sent] * mesh.size()


def assert_trains_as_dense(ours, dense, mesh):
    compiled = inductor(ours)
    with sending_alike(mesh):
        assert_step_as_dense(ours, dense, batch(rows=1), compiled)


def test_a_rank_with_no_heads_gives_the_dense_gradients(mesh):
    sizes = dict(hidden_size=64, intermediate_size=176, vocab_size=500, num_hidden_layers=3)
    dense = build("llama", num_attention_heads=1, num_key_value_heads=1, use_cache=False, **sizes)
    for name, parameter in dense.named_parameters():
        parameter.requires_grad_("self_attn" in name)
    ours, ids = tp.parallelize(copy.deepcopy(dense), mesh), torch.randint(2, 500, (1, 16)).to(DEVICE)
    compiled = inductor(ours)
    with sending_alike(mesh):
        assert_step_as_dense(ours, dense, dict(input_ids=ids, labels=ids), compiled)


def test_lora_on_uneven_shards(mesh):
    peft = pytest.importorskip("peft")
    base = build("llama", num_hidden_layers=1, num_attention_heads=3, intermediate_size=37, use_cache=False)
    dense = peft.get_peft_model(base, peft.LoraConfig(r=3, target_modules="all-linear", init_lora_weights=False))
    assert_trains_as_dense(tp.parallelize(copy.deepcopy(dense), mesh), dense, mesh)


def test_a_parallel_residual_with_an_idle_rank_and_checkpointing(mesh):
    ours, dense = pair(mesh, "gpt_neox", num_attention_heads=1, intermediate_size=37, use_cache=False)
    assert ours.config.use_parallel_residual
    ours.gradient_checkpointing_enable()
    assert_trains_as_dense(ours, dense, mesh)


def test_an_idle_rank_still_gathers_the_sequence(mesh):
    ours = tp.ParallelAttention(8, 1, mesh=mesh, sequence_parallel=True, bias=False, device=DEVICE)
    x, dy, found = randn(2, 4, 8), randn(2, 4, 8), []
    for call in (ours, inductor(ours)):
        step = on_whole_sequence(ours, call=call)
        with sending_alike(mesh) as sent:
            step(x.detach().requires_grad_()).backward(dy)
        found.append((runner.results(ours, x, dy, step), sent))
    assert_close(found[1][0], found[0][0])
    assert found[1][1] == found[0][1]


def test_the_programs_own_collectives_keep_their_places_among_ours(mesh):
    """To save memory, Inductor would start the wide all-reduce late, and the one that frees a wide tensor early."""
    mlp, x, start = mlp_pair(mesh, chunks=1)[0], randn(64, 16), collectives.start

    def program(x):
        first = all_reduce(x.repeat(64, 1).sin(), "sum", mesh)
        wide = x.repeat(256, 1) @ x.T
        y = mlp(mlp(x + wide[:64, :16]).repeat(16, 1))
        return y, first, all_reduce(wide.amax(0), "sum", mesh)

    def places(call):
        counts = []

        def count(*message):
            counts.append(max(private.collectives_started(mesh.get_group())))
            return message and start(*message)

        count()
        with torch.no_grad(), mock.patch.object(collectives, "start", count):
            results = [result + 0 for result in call(x)]
        return [later - counts[0] for later in counts[1:]], results

    (eager, expected), (compiled, found) = places(program), places(inductor(program))
    assert compiled == eager == [1, 2], (compiled, eager)
    assert_close(found, expected)


def _policy(_, op, *arguments, **keywords):
    saved = op in (torch.ops.aten.mm.default, torch.ops.aten.bmm.default)
    return checkpoint.CheckpointPolicy.MUST_SAVE if saved else checkpoint.CheckpointPolicy.MUST_RECOMPUTE


CHECKPOINTS = {
    "none": lambda function, x: function(x),
    "plain": partial(checkpoint.checkpoint, use_reentrant=False),
    "reentrant": partial(checkpoint.checkpoint, use_reentrant=True),
    "selective": partial(
        checkpoint.checkpoint,
        use_reentrant=False,
        context_fn=partial(checkpoint.create_selective_checkpoint_contexts, _policy),
    ),
}


@pytest.mark.parametrize("kind", ["plain", "reentrant", "selective"])
def test_a_checkpointed_block_with_an_idle_rank_is_right_and_saves_less(mesh, kind):
    ours, dense = block_pair(mesh, 8, 1, 513, sequence_parallel=True, gated=True, norm="rms")
    x, dy = randn(2, 16, 8), randn(2, 16, 8)
    compiled = inductor(lambda x: CHECKPOINTS[kind](ours, x))
    with sending_alike(mesh):
        found = runner.results(ours, x, dy, on_whole_sequence(ours, call=compiled))
    assert_close(found, runner.results(dense, x, dy))
    held = tp.split_sequence(x.requires_grad_(), mesh)
    assert saved_bytes(ours, lambda: compiled(held)) < saved_bytes(ours, lambda: ours(held)) / 4


def _split_compiled(cache):
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
    dist.init_process_group("gloo")
    mesh, x = DeviceMesh.from_group(dist.group.WORLD, "cpu"), torch.arange(16.0).view(8, 2)
    group = locate(mesh)[0]  # `split_sequence` also compares its input, and a graph with that op is never cached
    assert_equal(inductor(lambda x: pairs.split(x, group, -2))(x), x.chunk(mesh.size())[mesh.get_rank()])


def test_code_compiled_on_two_ranks_is_not_used_on_four(tmp_path):
    """The processes share one disk cache, and both groups have the same name."""
    for count in (2, 4):
        ends = forked(partial(_split_compiled, str(tmp_path)), count)
        assert not any(end.status for end in ends), "\n".join(end.err for end in ends)
        assert any(tmp_path.glob("fxgraph/*/*/*"))
