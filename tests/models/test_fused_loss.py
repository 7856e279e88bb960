"""`parallelize(fused_loss=True)`."""

import copy

import pytest
import torch

import tp_triton as tp
from bench.common.memory import peak_bytes
from tests.support.helpers import assert_accurate
from tests.support.models import DECODERS, adapted, assert_close, batch, build, gradients, pair
from tests.support.ranks import DEVICE

pytestmark = pytest.mark.fallback
FUSED = dict(fused_loss=True)


def assert_loss_as_dense(ours, dense, inputs):
    mine, theirs = ours(**inputs), dense(**inputs)
    assert mine.logits is None and type(mine) is type(theirs)
    (mine.loss + theirs.loss).backward()
    assert_close((mine.loss, gradients(ours)), (theirs.loss, gradients(dense)))


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("family", DECODERS)
def test_a_family_matches_dense(mesh, family):
    """Gemma 2 caps its logits, and Granite scales them."""
    with tp.explain() as trace:
        assert_loss_as_dense(*pair(mesh, family, options=FUSED), batch())
    assert "head and loss" not in {event.layer for event in trace.unfused}


def test_the_keywords_of_transformers_loss(mesh):
    models, inputs = pair(mesh, "llama", options=FUSED | dict(sequence_parallel=True)), batch()
    labels = inputs["labels"]
    for more in [
        dict(labels=labels.masked_fill(labels % 3 == 0, -100)),
        dict(labels=labels.masked_fill(labels % 3 == 0, 5), ignore_index=5),
        dict(num_items_in_batch=40),
        dict(num_items_in_batch=torch.tensor(40)),
        dict(shift_labels=labels.flip(1)),
        dict(shift_labels=labels.flatten()),
        dict(logits_to_keep=3, labels=labels[:, -3:]),
    ]:
        assert_loss_as_dense(*models, inputs | more)
    with pytest.raises(ValueError, match="needs a target of shape"):
        models[0](**inputs | dict(labels=labels[:, :3]))


def test_logits_are_returned_without_labels_and_in_evaluation(mesh):
    models = pair(mesh, "gemma2", options=FUSED, use_cache=False)
    mine, theirs = (model(**batch(), return_dict=False) for model in models)
    assert len(mine) == 1
    assert_close(mine[0], theirs[0])
    assert_close(*[model(**batch(labels=False)).logits for model in models])
    assert_close(*[model.eval()(**batch(), return_dict=False) for model in models])


def test_lora_and_a_copy(mesh):
    dense = adapted(build("llama"), task_type="CAUSAL_LM")
    assert_loss_as_dense(copy.deepcopy(tp.parallelize(copy.deepcopy(dense), mesh, **FUSED)), dense, batch())


def test_a_hook_on_the_head_or_a_later_loss_function_takes_effect(mesh):
    for change, cause in [
        (lambda model: model.lm_head.register_forward_hook(lambda module, args, out: out * 2), "lm_head has a hook"),
        (lambda model: setattr(model, "loss_function", lambda logits, **_: logits.sin().mean()), "loss_function"),
    ]:
        models = pair(mesh, "qwen2", options=FUSED)
        for model in models:
            change(model)
        with tp.explain() as trace:
            assert_loss_as_dense(*models, batch())
        assert cause in trace.unfused[0].reason


@pytest.mark.parametrize("family", ["gemma2", "granite", "gpt2"])
def test_autocast_follows_the_accuracy_rule_with_both_options(mesh, family):
    models, results = pair(mesh, family, options=FUSED | dict(sequence_parallel=True)), []
    for model in (*models, copy.deepcopy(models[1]).double()):
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = model(**batch()).loss
        loss.backward()
        results.append(torch.cat([grad.flatten() for grad in gradients(model).values()]))
    assert_accurate(*results)


@pytest.mark.long
def test_a_step_peaks_at_a_fifth_of_the_dense_models(mesh):
    sizes = dict(hidden_size=64, intermediate_size=256, vocab_size=32001, max_position_embeddings=512, use_cache=False)
    ours, dense = pair(mesh, "qwen2", options=FUSED | dict(sequence_parallel=True), **sizes)
    ids = torch.randint(32001, (8, 512)).to(DEVICE)

    def peak(model):
        weights = sum(getattr(p, "_local_tensor", p).nbytes for p in model.parameters())
        return weights + peak_bytes(lambda: model(ids, labels=ids).loss.backward(), torch.device(DEVICE))

    mine = peak(ours)
    if mesh.get_local_rank() == 0:
        theirs = peak(dense)
        assert theirs > 2 * 4096 * 32001 * 4  # the logits and their softmax
        assert mine <= 0.2 * theirs
