"""Uneven shards give each rank its own graph to compile. Under the real Inductor, they must still send in one order."""

import copy
import os
import random
from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import settings
from torch import nn
from torch._inductor import codecache, config
from torch.distributed.device_mesh import DeviceMesh
from torch.utils import checkpoint

import tp_triton as tp
from tests.commands import forked
from tests.helpers import DEVICE, assert_equal, block_pair, on_whole_sequence, randn, saved_bytes
from tests.tiny_models import assert_close, assert_step_as_dense, batch, build, pair
from tp_triton.comm.groups import link_named, substitute
from tp_triton.comm.link import SilentLink
from tp_triton.nn import reference

pytestmark = [pytest.mark.fallback, pytest.mark.slow, pytest.mark.oldest]


def inductor(function):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, dynamic=False)


@contextmanager
def sending_alike(mesh):
    """Yields a list that will hold the collectives of the calls inside, which every rank must have too."""
    sent, everyone = [], [None] * mesh.size()
    with tp.explain() as trace:
        yield sent
    sent += map(tuple, trace.collectives)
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
        with sending_alike(mesh) as sent:
            results = reference.results(ours, x, dy, on_whole_sequence(ours, call=call))
        found.append((results, sent))
    assert_close(found[1][0], found[0][0])
    assert found[1][1] == found[0][1]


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
        found = reference.results(ours, x, dy, on_whole_sequence(ours, call=compiled))
    assert_close(found, reference.results(dense, x, dy))
    held = tp.split_sequence(x.requires_grad_(), mesh)
    assert saved_bytes(ours, lambda: compiled(held)) < saved_bytes(ours, lambda: ours(held)) / 4


class Drawn(nn.Module):
    """Two layers of random sizes, each a block or attention beside an MLP, with some of their weights frozen."""

    def __init__(self, mesh, seed):
        super().__init__()
        draw = random.Random(seed)
        self.sequence_parallel, self.wrap = draw.random() < 0.5, draw.choice(list(CHECKPOINTS))
        shared = dict(mesh=mesh, device=DEVICE, sequence_parallel=self.sequence_parallel, bias=draw.random() < 0.5)
        hidden, inner, kv_heads = draw.choice([4, 16, 64]), draw.choice([1, 2, 5, 176]), draw.choice([1, 1, 2])
        heads = kv_heads * draw.choice([1, 1, 3])
        attention = dict(num_kv_heads=kv_heads, head_dim=draw.choice([2, 16]), rope_theta=1e4) | shared
        self.layers = nn.ModuleList(
            nn.ModuleList([tp.ParallelBlock(hidden, heads, inner, gated=draw.random() < 0.5, **attention)])
            if draw.random() < 0.4
            else nn.ModuleList(
                [tp.ParallelAttention(hidden, heads, **attention), tp.ParallelMLP(hidden, inner, **shared)]
            )
            for _ in range(2)
        )
        frozen = draw.choice([0.0, 0.3, 0.8])
        for parameter in self.parameters():
            parameter.requires_grad_(draw.random() >= frozen)
        self.shape = draw.choice([1, 3]), mesh.size() * draw.choice([1, 4, 32]), hidden

    def forward(self, x):
        for branches in self.layers:
            x = CHECKPOINTS[self.wrap](lambda x, branches=branches: x + sum(branch(x) for branch in branches), x)
        return x


@contextmanager
def without_building_kernels():
    """All of Inductor runs but the C++ compiler, which takes most of the time and has no say in the order of calls."""
    nothing = classmethod(lambda *_, **__: lambda: lambda *_: None)
    with (
        mock.patch.object(codecache.CppPythonBindingsCodeCache, "load_pybinding_async", nothing),
        config.patch(fx_graph_cache=False),
    ):
        yield


@pytest.mark.ranks(3)
def test_the_ranks_send_alike_at_any_sizes(mesh):
    """Nothing is really sent, so ranks that disagree fail here and do not hang. `--hypothesis-profile` draws more."""
    for seed in range(settings().max_examples // 4):
        model = Drawn(mesh, seed)
        key, found = model.layers[0][0].group, []
        silent = SilentLink(mesh.get_local_rank(), mesh.size(), link_named(key).profile)
        for call in (model, inductor(model)):
            with without_building_kernels(), substitute(key, silent), sending_alike(mesh) as sent:
                call(randn(*model.shape).requires_grad_()).sum().backward()
            found.append(sent)
        assert model.wrap != "none" or found[1] == found[0], f"seed {seed}"


def _split_compiled(cache):
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
    dist.init_process_group("gloo")
    mesh, x = DeviceMesh.from_group(dist.group.WORLD, "cpu"), torch.arange(16.0).view(8, 2)
    assert_equal(inductor(lambda x: tp.split_sequence(x, mesh))(x), x.chunk(mesh.size())[mesh.get_rank()])


def test_code_compiled_on_two_ranks_is_not_used_on_four(tmp_path):
    """The processes share one disk cache, and both groups have the same name."""
    for count in (2, 4):
        ends = forked(partial(_split_compiled, str(tmp_path)), count)
        assert not any(end.status for end in ends), "\n".join(end.err for end in ends)
        assert any(tmp_path.glob("fxgraph/*/*/*"))
