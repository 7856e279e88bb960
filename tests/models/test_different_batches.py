"""Ranks that are given different batches raise, however late, and so do ranks whose hooks differ."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn

import tp_triton as tp
from tests.support.helpers import fresh_mesh, randn
from tests.support.models import assert_close, assert_step_as_dense, batch, build, pair
from tests.support.ranks import DEVICE
from tp_triton.comm import agreement, lockstep
from tp_triton.comm.lockstep import FIRST_CALLS, MODEL

pytestmark = pytest.mark.fallback
REMEDY = r".*rank 0: .*rank 1: .*DistributedSampler"


def exchanges():
    return mock.patch.object(agreement, "exchange", wraps=agreement.exchange)


def test_each_input_that_differs_is_named_on_every_rank(mesh):
    (ours, dense), rank, same = pair(mesh, "llama"), mesh.get_local_rank(), batch()
    ids = same["input_ids"]
    for subject, call in [
        ("checksum of input_ids", lambda: ours(**batch(seed=rank))),
        ("shape of argument 0", lambda: ours(ids[:, rank:])),
        ("checksum of labels", lambda: ours(ids, labels=batch(seed=rank)["labels"])),
        ("checksum of attention_mask", lambda: ours.forward(ids, attention_mask=ids > 60 * rank)),
        ("shape of labels", lambda: ours(ids, labels=ids if rank else None)),
        ("checksum of inputs_embeds", lambda: ours.model(inputs_embeds=randn(1, 3, 36) + rank)),
        ("checksum of argument 0 in generate", lambda: ours.generate(ids + rank, max_new_tokens=2)),
        ("checksum of pixel_values", lambda: pair(mesh, "vit")[0](**batch("vit", seed=rank))),
    ]:
        with pytest.raises(ValueError, match=f"disagree on the {subject}{REMEDY}"):
            call()
    assert_step_as_dense(ours, dense, same)


@pytest.mark.parametrize("odd", range(FIRST_CALLS, FIRST_CALLS + MODEL.period, 3))
def test_one_other_batch_is_caught_however_late(mesh, odd):
    model = pair(mesh, "llama")[0]
    with torch.no_grad():
        for _ in range(odd):
            model(**batch())
        model(**batch(seed=mesh.get_local_rank()))
        with pytest.raises(ValueError, match=f"checksum of .*a few calls ago{REMEDY}"):
            for _ in range(MODEL.period + 3):
                model(**batch())


def test_other_prompts_after_a_first_generation_raise_at_once(mesh):
    model, ids = pair(mesh, "llama")[0].eval(), batch()["input_ids"]
    model.generate(ids, max_new_tokens=5)
    with pytest.raises(ValueError, match=REMEDY):
        model.generate(ids + mesh.get_local_rank(), max_new_tokens=1)


@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_noise_that_a_hook_adds_on_each_rank_is_caught(mesh, sequence_parallel):
    model = pair(mesh, "llama", options=dict(sequence_parallel=sequence_parallel))[0].model
    model.embed_tokens.register_forward_hook(lambda _, __, y: y + 0.01 * mesh.get_local_rank())
    with pytest.raises(ValueError, match=f"checksum of the hidden states{REMEDY}"):
        model(batch()["input_ids"])


@pytest.mark.parametrize("sequence_parallel", [False, True])
@pytest.mark.parametrize("part", ["layers.0.mlp", "layers.1.self_attn.q_proj"])
def test_a_hook_on_one_rank_raises_on_all(mesh, part, sequence_parallel):
    with fresh_mesh(mesh) as fresh:
        model = pair(fresh, "llama", options=dict(sequence_parallel=sequence_parallel))[0]
        for _ in range(FIRST_CALLS + 1):
            model(**batch())
        if mesh.get_local_rank() == 1:
            model.model.get_submodule(part).register_forward_hook(lambda *_: None)
        with pytest.raises((RuntimeError, ValueError), match=r"rank 1.* layer, not fused because .* has a hook"):
            model(**batch())


def test_a_capture_compares_nothing_and_uses_up_no_call(mesh):
    model = pair(mesh, "llama")[0].eval()
    with mock.patch.object(lockstep, "capturing", lambda: True), exchanges() as exchange:
        for _ in range(FIRST_CALLS):
            model(**batch())
    assert not exchange.called
    with pytest.raises(ValueError, match=REMEDY):
        model(**batch(seed=mesh.get_local_rank()))


def test_an_adapted_model_compares_too(mesh):
    peft = pytest.importorskip("peft")
    model = tp.parallelize(peft.get_peft_model(build("llama"), peft.LoraConfig(task_type="CAUSAL_LM")), mesh)
    with pytest.raises(ValueError, match=REMEDY):
        model(**batch(seed=mesh.get_local_rank()))


class Cached(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(4, 6), nn.Linear(6, 4)

    def forward(self, inputs, cache):
        return self.down(self.up(inputs["x"]) + cache)


def test_a_model_of_ones_own_may_take_a_ranks_own_features(mesh):
    rank, x, whole, dense = mesh.get_local_rank(), randn(2, 4), randn(2, 6), Cached().to(DEVICE)
    expected, mine = (dense(dict(x=x), whole), dense.down(whole)), whole.chunk(2, 1)[rank]
    row = tp.parallelize(nn.Sequential(copy.deepcopy(dense.down)), mesh, {"0": "row"})
    model = tp.parallelize(dense, mesh, {"up": "column", "down": "row"})
    assert_close((model(dict(x=x), mine), row(mine)), expected)
    with pytest.raises(ValueError, match=f"checksum of x in argument 0{REMEDY}"):
        model(dict(x=x + rank), mine)


@pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=[pytest.mark.slow, pytest.mark.oldest])]
)
def test_one_compiled_graph_compares_its_first_calls_and_later_ones(mesh, backend):
    torch.compiler.reset()
    dense, x = nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 4)).to(DEVICE), randn(2, 4)
    expected = dense(x)
    model = torch.compile(tp.parallelize(dense, mesh, {"": "mlp"}), backend=backend, fullgraph=True)
    with pytest.raises(ValueError, match=REMEDY):
        model(x + mesh.get_local_rank())
    with torch.compiler.set_stance("fail_on_recompile"):
        for _ in range(FIRST_CALLS + 2):
            assert_close(model(x), expected)
        with pytest.raises(ValueError, match=REMEDY):
            for _ in range(50):
                model(x + mesh.get_local_rank())
