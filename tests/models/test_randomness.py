"""A model's own draws, and `generate()`'s decisions, on ranks whose generators and clocks differ."""

import copy
import random
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import tp_triton as tp
from tests.support.helpers import assert_equal, assert_same_on_all_ranks, fresh_mesh, randn
from tests.support.models import assert_close, batch, build, gradients, pair, transformers
from tests.support.ranks import DEVICE
from tests.support.seeds import seed_generators
from tp_triton.comm.announcement import announce
from tp_triton.comm.groups import link_named, locate
from tp_triton.comm.lockstep import FIRST_CALLS
from tp_triton.models import draws
from tp_triton.ops import generators

pytestmark = pytest.mark.fallback
PAIR = {"up": "column", "down": "row"}


def next_numbers():
    return [torch.rand(()).item(), np.random.rand(), random.random()]


class Drawing(nn.Module):
    """Draws from every generator, on whole activations only, and between its layers too."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 9), nn.Linear(9, 8)

    def forward(self, x):
        hidden = self.up(F.dropout(x, 0.5, self.training)).relu()
        noise = torch.randn_like(x)
        y = self.down(hidden) + noise * float(np.random.rand())
        return y if random.random() < 0.3 else F.dropout(y, 0.5, self.training)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("inside", [False, True])
def test_all_ranks_draw_what_the_first_would_alone_and_keep_their_own_numbers(mesh, training, inside):
    dense, x, rank = nn.Sequential(Drawing()).to(DEVICE).train(training), randn(5, 8), mesh.get_local_rank()
    ours = tp.parallelize(copy.deepcopy(dense), mesh, {f"0.{name}": style for name, style in PAIR.items()})
    seed_generators(7)
    expected, own = [dense(x) for _ in range(4)], next_numbers()
    if rank:
        seed_generators(7 + rank)
        own = next_numbers()
    seed_generators(7 + rank)
    found = [(ours[0] if inside else ours)(x) for _ in range(4)]
    assert next_numbers() == own
    assert_close(found, expected)
    sum(found).sum().backward(), sum(expected).sum().backward()
    assert_close(gradients(ours), gradients(dense))


def test_generators_that_were_seeded_alike_stay_in_step_though_the_others_differ(mesh):
    model = tp.parallelize(Drawing().to(DEVICE), mesh, PAIR)
    seed_generators(mesh.get_local_rank())
    torch.manual_seed(0)
    model(torch.ones(5, 8, device=DEVICE))
    assert_same_on_all_ranks(torch.rand(4), mesh)


def noisy(y):
    return y + torch.rand_like(y)


def test_a_task_head_and_a_hook_that_draw(mesh):
    class Classifier(transformers.LlamaForCausalLM):
        def forward(self, input_ids):
            return F.dropout(self.model(input_ids).last_hidden_state, 0.5, training=True)

    dense = Classifier(build("llama").config).to(DEVICE).eval()
    ours, (hooked, plain) = tp.parallelize(copy.deepcopy(dense), mesh), pair(mesh, "llama")
    for model in (hooked, plain):
        model.train().model.embed_tokens.register_forward_hook(lambda _, __, y: noisy(y))
    results = []
    for seed, classifier, model in ((mesh.get_local_rank(), ours, hooked), (0, dense, plain)):
        seed_generators(seed)
        results.append([classifier(**batch(labels=False)), model(**batch()).logits])
    assert_close(*results)


def test_a_hook_that_draws_in_evaluation_from_every_generator(mesh):
    results = []
    for seed, model in zip((mesh.get_local_rank(), 0), pair(mesh, "llama")):
        for _ in range(FIRST_CALLS):
            model.eval()(**batch())
        model.model.embed_tokens.register_forward_hook(lambda _, __, y: noisy(y) * sum(next_numbers()))
        seed_generators(seed)
        results.append(model(**batch()).logits)
    assert_close(*results)


def test_each_call_gets_its_own_announcement_however_far_ahead_the_first_rank_is(mesh):
    link, rank = link_named(locate(mesh)[0]), mesh.get_local_rank()
    sent = [f"{rank} {turn}".encode() for turn in range(300)]
    assert [announce(link, message, "a test") for message in sent] == [b"0" + message[1:] for message in sent]


def drop_path(x, rate):
    return x * x.new_empty((x.shape[0],) + (1,) * (x.ndim - 1)).bernoulli_(1 - rate)


class DropPath(nn.Module):
    def forward(self, x):
        return drop_path(x, 0.5)


@pytest.mark.parametrize("kind", [DropPath, nn.Dropout1d])
def test_a_draw_for_each_token_of_a_shard_is_the_same_on_all_ranks(mesh, kind):
    dense, x = nn.Sequential(nn.Linear(8, 9), kind(), nn.Linear(9, 8), kind()).to(DEVICE), randn(20, 8)
    ours, results = tp.parallelize(copy.deepcopy(dense), mesh, {"0": "column", "2": "row"}), []
    for seed, model in ((mesh.get_local_rank(), ours), (0, dense)):
        seed_generators(seed)
        results.append(model(x))
    assert_close(*results)


def test_rates_that_are_set_after_sharding(mesh):
    sizes = dict(hidden_size=32, num_attention_heads=4, num_hidden_layers=4, ffn_dim=32, word_embed_proj_dim=32)
    model = transformers.OPTForCausalLM(transformers.OPTConfig(vocab_size=131, dropout=0.0, use_cache=False, **sizes))
    model, results = tp.parallelize(model.to(DEVICE), mesh).train(), []
    before = model(**batch()).logits
    model.model.decoder.layerdrop = 0.4
    for layer in model.model.decoder.layers:
        layer.dropout = 0.5
    for checkpointing in (False, True):
        if checkpointing:
            model.gradient_checkpointing_enable()
        model.zero_grad()
        seed_generators(mesh.get_local_rank())
        (out := model(**batch())).loss.backward()
        assert_same_on_all_ranks(out.logits, mesh)
        results.append((out.logits, gradients(model)))
    assert_close(*results)
    assert not torch.allclose(out.logits, before)


class Wide(nn.Module):
    """Its output shows the mask on all its hidden features, and then a mask on that whole activation."""

    def __init__(self, width):
        super().__init__()
        self.up, self.down, self.rate = nn.Linear(8, width), nn.Linear(width, width), 0.0
        with torch.no_grad():
            self.up.weight.zero_(), self.up.bias.fill_(1), self.down.bias.zero_()
            self.down.weight.copy_(torch.eye(width))

    def forward(self, x):
        return self.down(F.dropout(F.relu(self.up(x)), self.rate, self.training))


class WithLater(Wide):
    def forward(self, x):
        hidden = self.up(x)
        if self.training and self.rate:
            hidden = hidden * (torch.rand(hidden.shape, device=x.device) > self.rate) * 2
        y = self.down(hidden)
        return y + F.dropout(torch.ones_like(y), self.rate, self.training) / 8


class WithModule(Wide):
    def __init__(self, width):
        super().__init__(width)
        self.drop = nn.Dropout(0.0)

    def forward(self, x):
        self.drop.p = self.rate
        return self.down(self.drop(self.up(x)))


def thinned(x, rate):
    return F.dropout(x, rate)


class WithHelper(Wide):
    def forward(self, x):
        return self.down(thinned(self.up(x), self.rate))


class Heads(Wide):
    """With one token, each head's output is its one attention weight, after dropout."""

    def __init__(self, width):
        super().__init__(width)
        self.q, self.k = nn.Linear(8, width), nn.Linear(8, width)

    def forward(self, x):
        q, k, v = self.q(x)[..., None, None], self.k(x)[..., None, None], self.up(x)[..., None, None]
        return self.down(F.scaled_dot_product_attention(q, k, v, dropout_p=self.rate * self.training).flatten(1))


MLP = dict(style="mlp", first="up", activation="relu", out="down", dropout="rate")
OWN = {
    "a pair": (Wide, PAIR),
    "an MLP": (Wide, {"": MLP}),
    "an inline MLP": (Wide, {"": MLP | dict(inline=True)}),
    "a mask by hand": (WithLater, PAIR),
    "a helper": (WithHelper, PAIR),
    "a module": (WithModule, PAIR),
    "attention": (Heads, {"": dict(style="attention", qkv=("q", "k", "up"), out="down", head_dim=1)}),
}


@pytest.mark.parametrize("name", OWN)
def test_a_ranks_own_features_have_their_own_mask_which_checkpointing_replays(mesh, name):
    kind, plan = OWN[name]
    model, x = tp.parallelize(kind(63).to(DEVICE), mesh, plan), randn(40, 8).requires_grad_()
    with tp.explain() as trace:
        assert_close(model(x).floor(), torch.ones(40, 63, device=DEVICE))
    assert "not fused" not in str(trace)
    model.rate = 0.5
    for apart, reentrant in ((False, False), (True, False), (True, True)):
        model.zero_grad()
        seed_generators(apart * mesh.get_local_rank())
        y = checkpoint(model, x, use_reentrant=reentrant)
        y.sum().backward()
        assert_same_on_all_ranks(y, mesh)
        kept = y > 1
        assert (kept[:, :31] == kept[:, 32:]).float().mean().item() == pytest.approx(0.5, abs=0.06)
        assert_close(gradients(model)["up.bias"], 2.0 * kept.sum(0))
        assert not torch.equal(model(x) > 1, kept)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_compiled_model_that_draws_is_one_graph_with_one_mask(mesh, backend):
    torch.compiler.reset()
    model = nn.Sequential(Noise(), nn.Linear(8, 8), nn.Linear(8, 8), Noise()).to(DEVICE)
    model = tp.parallelize(model, mesh, {"1": "column", "2": "row"})
    compiled, x = torch.compile(model, backend=backend, fullgraph=True), randn(5, 8)
    for step in range(2):
        seed_generators(2 * step + mesh.get_local_rank())
        assert_same_on_all_ranks(compiled(x), mesh)


class Noise(nn.Module):
    def forward(self, x):
        return noisy(x)


def test_neftune_in_a_compiled_model(mesh):
    torch.compiler.reset()
    model = pair(mesh, "llama", num_hidden_layers=1)[0].train()
    embedding = model.get_input_embeddings()
    embedding.neftune_noise_alpha = 5.0
    embedding.register_forward_hook(pytest.importorskip("transformers.integrations.neftune").neftune_post_forward_hook)
    compiled = torch.compile(model, backend="eager")
    assert_same_on_all_ranks(first := compiled(**batch()).logits, mesh)
    assert not torch.equal(compiled(**batch()).logits, first)


def test_only_the_generators_that_a_model_may_use_are_sent_and_only_once(mesh):
    torch.compiler.reset()
    llama, x = pair(mesh, "llama")[0].eval(), randn(5, 8)
    planned = tp.parallelize(Wide(8).to(DEVICE), mesh, {"": MLP})
    quiet = tp.parallelize(nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.0)).to(DEVICE), mesh, {"0": "head"})
    with mock.patch.object(generators, "announce", wraps=generators.announce) as sent:
        torch.compile(quiet.eval(), backend="eager", fullgraph=True)(x)
        assert not sent.called
        llama.generate(**batch(labels=False), max_new_tokens=3)
        assert sent.call_count == 1
        llama(**batch())
        assert sent.call_count == 2
    if mesh.get_local_rank() == 0:
        with_numpy_and_python, without = (len(call.args[1]) for call in sent.call_args_list)
        assert without < with_numpy_and_python - 4000
    assert_close(torch.compile(planned, backend="eager", fullgraph=True)(x), planned(x))


def test_reading_code_tells_a_shard_from_a_whole_activation():
    class Module(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList([nn.Linear(2, 2), nn.Linear(2, 2)])

        def widen(self, x):
            return self.layers[0](x)

        def forward(self, x):
            hidden = self.widen(noisy(x))
            rows, _ = hidden.shape
            each_row = torch.rand(rows) + hidden.new_empty(hidden.size(0)).bernoulli_() + noisy(x.to(hidden))
            hidden *= hidden.new_empty(hidden.shape).bernoulli_()
            return noisy(self.layers[1](hidden)) * each_row

    module = Module()
    found = [(draw.on_shard, draw.between) for draw in draws.read(module, module.layers[:1], module.layers[1:])]
    assert found == [(False, False), *[(False, True)] * 3, (True, True), (False, False)]
    assert draws.read(module, module.layers[1:], module.layers[:1]) is None
    assert draws.may_draw(Noise()) and not draws.may_draw(nn.TransformerEncoderLayer(2, 1, 2))


class Aliased(nn.Module):
    pick = random.choice

    def forward(self, x):
        return x * self.pick([1, 2])


def test_reading_code_finds_the_generators_outside_pytorch():
    assert [draws.may_draw_outside_torch(kind()) for kind in (Drawing, Aliased, Noise)] == [True, True, False]


def stop_at(length):
    return [lambda ids, scores, **_: torch.full((len(ids),), ids.shape[1] >= length, device=ids.device)]


@pytest.mark.parametrize("beams", [1, 2])
def test_all_ranks_stop_when_one_does(mesh, beams):
    (ours, dense), rank = pair(mesh, "llama"), mesh.get_local_rank()
    options = batch(labels=False) | dict(num_beams=beams, max_new_tokens=6)
    expected = dense.generate(**options, stopping_criteria=stop_at(9))
    assert expected.shape[1] == 9
    assert_equal(ours.generate(**options, stopping_criteria=stop_at(11 - 2 * rank)), expected)
    assert_equal(ours.generate(**options, stopping_criteria=stop_at(9) if rank else None), expected)
    late = dense.generate(**options, max_time=1e-9)
    assert late.shape[1] == 8
    assert_equal(ours.generate(**options, max_time=1e-9 if rank else 1e9), late)


def test_all_ranks_follow_the_first_ranks_logits_processor(mesh):
    def processor(seed):
        own = torch.Generator(DEVICE).manual_seed(seed)

        def call(ids, scores):
            torch.rand(seed, device=DEVICE)  # which takes the ranks' default generators apart
            return scores + 3 * torch.randn(scores.shape, generator=own, device=DEVICE)

        return [call]

    tokens = []
    for seed, model in zip((mesh.get_local_rank(), 0), pair(mesh, "llama")):
        seed_generators(seed)
        options = dict(logits_processor=processor(seed), do_sample=True, max_new_tokens=5)
        tokens.append(model.generate(**batch(labels=False), **options))
    assert_equal(*tokens)


def test_a_streamer_that_raises_on_one_rank_stops_the_others(mesh):
    streamer = mock.Mock(**{"put.side_effect": [None, None, BrokenPipeError("the reader left")]})
    with fresh_mesh(mesh) as fresh:
        model, first = pair(fresh, "llama")[0], mesh.get_local_rank() == 0
        with pytest.raises(BrokenPipeError if first else RuntimeError, match="the reader left"):
            model.generate(**batch(labels=False), max_new_tokens=6, streamer=streamer if first else None)
