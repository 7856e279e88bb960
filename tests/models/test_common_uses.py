"""What people commonly do to a transformers model works as it does on the dense one, or raises an error."""

import copy
import io

import pytest
import torch
from torch import nn

import tp_triton as tp
from tests.support.models import (
    VOCAB,
    adapted,
    assert_close,
    assert_step_as_dense,
    batch,
    build,
    gradients,
    pair,
    transformers,
)
from tests.support.ranks import DEVICE
from tp_triton.sharding import local

pytestmark = pytest.mark.fallback
IDS = batch()["input_ids"]
BOTH = dict(sequence_parallel=True, fused_loss=True)


def logits(model):
    return model.eval()(IDS).logits


def backward(model):
    model.train()(IDS, labels=IDS).loss.backward()
    return model


def generated(model, **options):
    torch.manual_seed(0)
    return model.eval().generate(IDS[:1], max_new_tokens=3, **options)


def other_ends(model):
    model.set_input_embeddings(nn.Embedding.from_pretrained(torch.arange(VOCAB * 32.0).view(VOCAB, 32).sin()))
    torch.manual_seed(0)
    model.set_output_embeddings(nn.Linear(32, 5))
    return logits(model.to(DEVICE))


def tied_later(model):
    model.config.tie_word_embeddings = True
    model.tie_weights()
    return logits(model)


def averaged(model):
    average = torch.optim.swa_utils.AveragedModel(model)
    for _ in range(2):
        average.update_parameters(model)
    return logits(average)


def scaled_step(model):
    scaler, optimizer = torch.amp.GradScaler(DEVICE), torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    scaler.scale(model(IDS, labels=IDS).loss).backward()
    scaler.step(optimizer)
    return logits(model)


def clipped(model):
    norm = local(nn.utils.clip_grad_norm_(backward(model).parameters(), 0.1, norm_type=torch.inf))
    nn.utils.clip_grad_value_(model.parameters(), 0.01)
    return norm.isfinite(), gradients(model)


def in_a_pipeline(model):
    import tokenizers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(word): word for word in range(VOCAB)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="1")
    pipeline = transformers.pipeline("text-generation", model=model, tokenizer=tokenizer, device=DEVICE)
    return pipeline("5 6 7", max_new_tokens=3, do_sample=False, return_tensors=True)[0]["generated_token_ids"]


def rebuilt(model):
    torch.manual_seed(0)
    return [type(part)(model.config).to(DEVICE)(IDS, labels=IDS)[0] for part in (model, model.model)]


HABITS = [
    lambda model: (model.num_parameters(), model.num_parameters(exclude_embeddings=True), model.get_memory_footprint()),
    lambda model: model.lm_head(model.model.norm(model(IDS, output_hidden_states=True).hidden_states[1])),
    lambda model: model.get_decoder()(inputs_embeds=model.get_input_embeddings()(IDS)).last_hidden_state,
    lambda model: logits(copy.copy(copy.deepcopy(model))),
    lambda model: torch.inference_mode()(logits)(model),
    lambda model: torch.func.functional_call(model.eval(), {k: 2 * v for k, v in model.named_parameters()}, IDS).logits,
    lambda model: generated(model, prompt_lookup_num_tokens=2),
    lambda model: generated(model, assistant_model=model),
    lambda model: generated(model, guidance_scale=2.0),
    other_ends,
    tied_later,
    averaged,
    scaled_step,
    clipped,
    in_a_pipeline,
    rebuilt,
]


@pytest.mark.parametrize("options", [{}, BOTH], ids=["default", "both options"])
@pytest.mark.long
def test_it_works_as_on_the_dense_model(mesh, options):
    for habit in HABITS:
        assert_close(*map(habit, pair(mesh, "qwen2", options=options)))


def test_pickling_is_refused_by_name(mesh):
    with pytest.raises(NotImplementedError, match=r"torch.save\(model\).*tp_triton.save_pretrained"):
        torch.save(pair(mesh, "qwen2")[0], io.BytesIO())


def test_generate_refuses_a_head_that_does_not_gather(mesh):
    dense = pair(None, "qwen2")[1]
    with pytest.raises(ValueError, match='the style "head"'):
        generated(tp.parallelize(dense, mesh, {"model": "auto", "lm_head": "column"}))


@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3"])
@pytest.mark.long
def test_a_static_cache_is_made_ahead_of_a_compiled_prefill(mesh, family):
    """transformers compiles by default on GPUs only. Llama's heads split unevenly, and leave the last rank none."""
    torch.compiler.reset()
    (ours, dense), made = pair(mesh, family, num_hidden_layers=1), []
    config = transformers.CompileConfig(backend="eager", mode=None)
    config._compile_all_devices = True

    def watch(module, args, kwargs):
        cache = kwargs.get("past_key_values", kwargs.get("cache"))
        made.append(cache.layers[0].is_initialized)

    ours.register_forward_pre_hook(watch, with_kwargs=True)
    tokens = generated(ours, cache_implementation="static", prefill_chunk_size=4, compile_config=config)
    assert made and all(made)
    assert_close(tokens, generated(dense))


def test_checkpointing_may_be_turned_on_before_sharding_and_its_hook_removed_after(mesh):
    """With a frozen embedding, reentrant checkpointing gives no gradient without that hook."""
    dense = build("llama")
    dense.gradient_checkpointing_enable(dict(use_reentrant=True))
    ours = copy.deepcopy(dense := adapted(dense).train())
    assert_step_as_dense(tp.parallelize(ours, mesh), dense, batch())
    assert len(gradients(ours)) == 28
    model = build("llama").requires_grad_(False)
    model.enable_input_require_grads()
    embed = tp.parallelize(model, mesh).get_input_embeddings()
    assert embed(batch()["input_ids"]).requires_grad
    model.disable_input_require_grads()
    assert not embed(batch()["input_ids"]).requires_grad


@pytest.mark.fallback
def test_a_model_with_gradients_can_be_copied(mesh):
    """K's and V's are views of one buffer."""
    ours, dense = pair(mesh, "llama")
    assert_step_as_dense(ours, dense, batch())
    assert_close(copy.deepcopy(ours)(**batch()).logits, dense(**batch()).logits)
