"""`parallelize(sequence_parallel=True)`."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard

import tp_triton as tp
from tests.support.helpers import assert_equal, assert_same_on_all_ranks, saved_bytes
from tests.support.models import (
    DECODERS,
    VOCAB,
    adam,
    adapted,
    assert_close,
    assert_step_as_dense,
    batch,
    build,
    gradients,
    grid,
    pair,
    train,
)
from tests.support.ranks import DEVICE

fallback = pytest.mark.fallback
SLICED = dict(sequence_parallel=True)


def tokens(rows, length):
    ids = torch.randint(2, VOCAB, (rows, length)).to(DEVICE)
    return dict(input_ids=ids, labels=ids, shift_labels=ids)


@fallback
@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize("family", DECODERS)
def test_a_family_matches_dense(mesh, family):
    """14 tokens do not split over 4 ranks."""
    ours, dense = pair(mesh, family, options=SLICED)
    with tp.explain() as trace:
        assert_step_as_dense(ours, dense, batch())
    assert "reduce_scatter" in {event.kind for event in trace.collectives}
    assert {event.reason for event in trace.unfused} <= {"the residual is parallel"}


def test_through_the_kernels(mesh):
    assert_step_as_dense(*pair(mesh, "gemma2", options=SLICED | dict(chunks=2), num_hidden_layers=1), batch())


@fallback
@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("family", ["gpt2", "qwen3"])
def test_any_batch_shape(mesh, family):
    ours, dense = pair(mesh, family, options=SLICED)
    for shape in [(1, 1), (4, 1), (1, 2), (1, 3), (5, 2), (2, 17)]:
        assert_step_as_dense(ours, dense, tokens(*shape))


@fallback
@pytest.mark.ranks(3)
@pytest.mark.parametrize("family", ["gpt2", "mistral"])
def test_padding_packing_embeddings_and_a_cache(mesh, family):
    models, inputs = pair(mesh, family, options=SLICED), batch()
    mask = torch.tensor([[1] * 7, [1] * 4 + [0] * 3], device=DEVICE)
    packed = torch.tensor([[0, 1, 2, 0, 1, 2, 3], [0, 0, 1, 2, 3, 4, 5]], device=DEVICE)
    assert_step_as_dense(*models, inputs | dict(attention_mask=mask))
    assert_step_as_dense(*models, inputs | dict(position_ids=packed, use_cache=False))
    results, drawn = [], torch.randn(2, 7, 32).to(DEVICE)
    for model in models:
        first = model(inputs_embeds=(embedded := drawn.clone().requires_grad_()), use_cache=True)
        logits = model(inputs["input_ids"][:, :4], past_key_values=first.past_key_values).logits
        results.append((logits, *torch.autograd.grad(logits.sin().sum(), embedded)))
    assert_close(*results)


@fallback
@pytest.mark.ranks(3)
def test_hidden_states_attentions_and_hooks_see_whole_tensors(mesh):
    models, seen = pair(mesh, "llama", options=SLICED, num_hidden_layers=3), []
    for model in models:
        model.set_attn_implementation("eager")
    for asked in ("output_hidden_states", "output_attentions"):
        assert_close(*[tuple(model(**batch(), use_cache=False, **{asked: True}).values()) for model in models])
    for model in models:
        model.model.layers[1].mlp.register_forward_hook(lambda module, args, out: out.flip(1))
    assert_step_as_dense(*models, batch())
    for model in models:
        model.model.layers[0].register_forward_hook(lambda module, args, out: seen.append(out) or out.flip(1))
    assert_step_as_dense(*models, batch())
    assert_close(*seen)


@fallback
def test_layers_that_are_dropped_or_reordered_afterwards(mesh):
    models = pair(mesh, "qwen2", options=SLICED, num_hidden_layers=3, use_cache=False)
    for change in (lambda layers: layers[::-1], lambda layers: layers[:2]):
        for model in models:
            model.model.layers = change(model.model.layers)
        assert_close(*[model(**batch()).logits for model in models])


@fallback
@pytest.mark.ranks(3)
def test_generation_as_dense(mesh):
    ours, dense = (model.eval() for model in pair(mesh, "qwen2", options=SLICED))
    ids = batch()["input_ids"]
    ids[0, :3] = 0
    for options in [{}, dict(use_cache=False), dict(num_beams=2), dict(cache_implementation="static")]:
        options |= dict(attention_mask=ids != 0, max_new_tokens=3, disable_compile=True)
        assert_equal(ours.generate(ids, **options), dense.generate(ids, **options))


@fallback
@pytest.mark.ranks(3)
@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "llama", "gemma2"])
def test_lora_matches_dense(mesh, family):
    dense = adapted(build(family), lora_bias=family == "gpt2")
    assert_step_as_dense(tp.parallelize(copy.deepcopy(dense), mesh, **SLICED), dense, batch())


@fallback
@pytest.mark.parametrize("lora", [False, True])
def test_dropout_differs_by_slice_agrees_among_ranks_and_replays(mesh, lora):
    """Both rows are the same, and each is one rank's slice, so they differ only if the ranks' masks do."""
    model = adapted(build("gpt2"), lora_dropout=0.5) if lora else build("gpt2", resid_pdrop=0.5)
    tp.parallelize(model, mesh, **SLICED).train()
    ids, results = batch()["input_ids"][:1].repeat(2, 1), []
    for checkpointing in (False, True):
        if checkpointing:
            model.gradient_checkpointing_enable()
        torch.manual_seed(mesh.get_local_rank())
        model.zero_grad()
        out = model(ids, labels=ids, use_cache=False)
        out.loss.backward()
        results.append(gradients(model))
        for tensor in (out.logits, *results[-1].values()):
            assert_same_on_all_ranks(tensor, mesh)
    assert not torch.allclose(*out.logits)
    assert_close(*results)


@fallback
@pytest.mark.parametrize("how", ["reentrant", "not reentrant", "wrapper"])
def test_activation_checkpointing_keeps_slices(mesh, how):
    ours, dense = pair(mesh, "qwen3", options=SLICED, use_cache=False)
    if how == "wrapper":
        ours.model.layers = torch.nn.ModuleList(map(checkpoint_wrapper, ours.model.layers))
    else:
        ours.gradient_checkpointing_enable(dict(use_reentrant=how == "reentrant"))
    with tp.explain() as trace:
        for model in (ours, dense):
            model(**batch()).loss.backward()
    found = {name.replace("._checkpoint_wrapped_module", ""): grad for name, grad in gradients(ours).items()}
    assert_close(found, gradients(dense))
    assert not trace.unfused


@fallback
@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_rank_saves_its_share_of_a_layers_activations(mesh, checkpointing):
    sizes, saved = dict(hidden_size=128, intermediate_size=256, num_key_value_heads=4, use_cache=False), []
    for layers in (1, 2):
        models = [pair(on, "qwen2", options=SLICED, num_hidden_layers=layers, **sizes)[0] for on in (mesh, None)]
        for model in models if checkpointing else ():
            model.gradient_checkpointing_enable(dict(use_reentrant=True))
        saved.append([saved_bytes(model, lambda: model(**tokens(4, 32))) for model in models])  # noqa: B023
    sliced, whole = (more - fewer for fewer, more in zip(*saved))
    assert 0.95 * whole / mesh.size() < sliced < 1.05 * whole / mesh.size()


@fallback
@pytest.mark.parametrize(("family", "shapes", "each"), [("gpt2", False, 1), ("gpt2", None, 2), ("qwen3", None, 1)])
def test_a_layers_small_gradients_share_one_all_reduce(mesh, family, shapes, each):
    """The whole bias of a weight that keeps an axis has one of its own."""
    counts, options = [], SLICED | dict(dense_shapes=shapes)
    for layers in (1, 3):
        loss = pair(mesh, family, options=options, num_hidden_layers=layers)[0](**batch()).loss
        with tp.explain() as trace:
            loss.backward()
        counts.append([event.kind for event in trace.collectives].count("all_reduce"))
    assert counts[1] - counts[0] == 2 * each


@fallback
@pytest.mark.parametrize(("family", "checkpointing"), [("qwen3", False), ("gemma2", False), ("gpt2", True)])
@pytest.mark.long
def test_compiles_as_one_graph_with_the_fused_loss(mesh, family, checkpointing):
    """From transformers 5.27 on, the dense families with rotary positions do not compile inside a checkpoint."""
    torch.compiler.reset()
    ours, dense = pair(mesh, family, options=SLICED | dict(fused_loss=True), use_cache=False)
    if checkpointing:
        ours.gradient_checkpointing_enable()
    losses = [
        model(**batch(rows=3)).loss for model in (torch.compile(ours, backend="aot_eager", fullgraph=True), dense)
    ]
    sum(losses).backward()
    assert_close((losses[0], gradients(ours)), (losses[1], gradients(dense)))


@fallback
@pytest.mark.ranks(4)
@pytest.mark.parametrize("own_head", [False, True])
@pytest.mark.long
def test_fsdp2_trains_as_dense_with_the_fused_loss(mesh, own_head):
    whole = grid("dp", "tp")
    ours, dense = pair(whole["tp"], "llama", options=SLICED | dict(fused_loss=True), tie_word_embeddings=not own_head)
    for module in (*ours.model.layers, *[ours.lm_head] * own_head, ours):
        fully_shard(module, mesh=whole["dp"])
    half = dist.get_rank() // 2 * 2
    with tp.explain() as trace:
        train(ours, adam(ours), range(2), rows=slice(half, half + 2))
    train(dense, adam(dense), range(2))
    assert_close(tp.full_state_dict(ours), dict(dense.state_dict()))
    assert not trace.unfused
