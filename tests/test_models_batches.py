"""Ranks that are given different batches raise, and a model that has passed its first calls compares no more."""

import copy
import os
from unittest import mock

import pytest
import torch
from torch import nn

import tp_triton as tp
from tests.helpers import randn
from tests.ranks import DEVICE
from tests.tiny_models import assert_close, assert_step_as_dense, batch, build, pair
from tp_triton.comm import agreement
from tp_triton.ops import inputs
from tp_triton.ops.inputs import FIRST_CALLS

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
        ("checksum of input_ids", lambda: ours.generate(ids + rank, max_new_tokens=2)),
        ("checksum of pixel_values", lambda: pair(mesh, "vit")[0](**batch("vit", seed=rank))),
    ]:
        with pytest.raises(ValueError, match=f"disagree on the {subject}{REMEDY}"):
            call()
    assert_step_as_dense(ours, dense, same)


def test_each_mode_has_its_first_calls_and_debug_mode_has_all(mesh):
    model, own = pair(mesh, "gpt2")[0], batch(seed=mesh.get_local_rank())
    for training, mode in ((True, "training"), (False, "evaluation")):
        model.train(training)
        for _ in range(FIRST_CALLS):
            with pytest.raises(ValueError, match=f"in {mode}"):
                model(**own)
            model(**batch())
        with exchanges() as exchange, mock.patch.object(inputs, "checksum") as checksum:
            model(**batch())
        assert not exchange.called and not checksum.called
        with mock.patch.dict(os.environ, TP_TRITON_DEBUG="1"), pytest.raises(ValueError, match=REMEDY):
            model(**own)


def test_a_capture_compares_nothing_and_uses_up_no_call(mesh):
    model = pair(mesh, "gpt2")[0]
    with mock.patch.object(inputs, "capturing", lambda: True), exchanges() as exchange:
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
def test_one_compiled_graph_compares_its_first_calls(mesh, backend):
    torch.compiler.reset()
    dense, x = nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 4)).to(DEVICE), randn(2, 4)
    expected = dense(x)
    model = torch.compile(tp.parallelize(dense, mesh, {"": "mlp"}), backend=backend, fullgraph=True)
    with pytest.raises(ValueError, match=REMEDY):
        model(x + mesh.get_local_rank())
    with torch.compiler.set_stance("fail_on_recompile"), exchanges() as exchange:
        for _ in range(FIRST_CALLS + 2):
            assert_close(model(x), expected)
    assert exchange.call_count == FIRST_CALLS
