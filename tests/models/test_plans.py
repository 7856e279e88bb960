"""Users' own models, through a plan."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tp_triton as tp
from tests.support.helpers import assert_equal, assert_same_on_all_ranks, from_all_ranks, randn
from tests.support.models import assert_close, batch, build, gradients
from tests.support.ranks import DEVICE

pytestmark = pytest.mark.fallback


class Attention(nn.Module):
    """It uses its input outside the projections too, and may read another sequence."""

    def __init__(self):
        super().__init__()
        self.n_heads, self.n_kv_heads = 6, 3
        self.q, self.k, self.v, self.o = nn.Linear(12, 24), nn.Linear(12, 12), nn.Linear(12, 12), nn.Linear(24, 12)

    def forward(self, x, memory=None):
        memory = x if memory is None else memory
        q = self.q(x).unflatten(2, (self.n_heads, -1)).transpose(1, 2)
        k, v = (layer(memory).unflatten(2, (self.n_kv_heads, -1)).transpose(1, 2) for layer in (self.k, self.v))
        return x + self.o(F.scaled_dot_product_attention(q, k, v, enable_gqa=True).transpose(1, 2).flatten(2))


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.w1, self.w2, self.w3 = nn.Linear(12, 10), nn.Linear(10, 12), nn.Linear(12, 10)

    def forward(self, x):
        return self.w2(F.silu(self.w1(x)) * self.w3(x))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.head = nn.Embedding(131, 12), nn.Linear(12, 131, bias=False)
        self.head.weight = self.tokens.weight
        self.scale, self.shifts = nn.Parameter(torch.rand(12)), nn.ParameterList([torch.rand(12)])
        self.attention, self.gated = Attention(), Gated()
        self.stock = nn.MultiheadAttention(12, 2, batch_first=True)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(12, 5), nn.GELU(), nn.Linear(5, 12)) for _ in range(2))
        self.up, self.down = nn.Linear(12, 7), nn.Linear(7, 12)
        self.norm = self.same_norm = nn.LayerNorm(12)
        self.blocks.append(self.blocks[0])

    def forward(self, ids):
        x = self.attention(self.tokens(ids) * self.scale + self.shifts[0])
        x = self.attention(x, x.flip(1)[:, :3])
        x = x + self.gated(self.norm(x)) + self.stock(x, x, x)[0]
        for block in self.blocks:
            x = x + block(x)
        return self.head(self.same_norm(x + self.down(self.up(x).tanh())))


ATTENTION = dict(style="attention", qkv=("q", "k", "v"), out="o", head_dim=4)
PLAN = {
    "tokens": "embedding",
    "head": "head",
    "attention": ATTENTION | dict(counts={"n_heads": "heads", "n_kv_heads": "kv_heads"}),
    "gated": dict(style="mlp", first="w1", up="w3", out="w2", activation="silu"),
    "blocks.*": "mlp",
    "up": "column",
    "down": "row",
}


def assert_as_dense(ours, dense, call):
    outputs = [call(model) for model in (ours, dense)]
    for output in outputs:
        output.sin().mean().backward()
    assert_close(*outputs)
    assert_close(gradients(ours), gradients(dense))


@pytest.mark.ranks(1, 2, 4)
def test_every_style_matches_dense(mesh):
    dense = Model().to(DEVICE)
    ours = tp.parallelize(copy.deepcopy(dense), mesh, PLAN)
    assert_as_dense(ours, dense, lambda model: model(batch()["input_ids"]))
    other = Model().state_dict()
    ours.load_state_dict(other)
    assert_equal({name: value.cpu() for name, value in tp.full_state_dict(ours).items()}, dict(other))


def test_a_sequential_is_fused_in_place(mesh):
    dense = nn.Sequential(nn.Linear(8, 10), nn.GELU("tanh"), nn.Linear(10, 8), nn.Tanh()).to(DEVICE)
    ours, x = copy.deepcopy(dense), randn(5, 8)
    assert tp.parallelize(ours, mesh, {"": "mlp"}) is ours
    with tp.explain() as trace:
        assert_close(ours(x), dense(x))
    assert [choice.layer for choice in trace.schedules] == ["mlp"]
    assert_close(ours[:3](x), dense[:3](x))
    ours[1] = dense[1] = nn.GELU()
    torch.testing.assert_close(ours(x * 3), dense(x * 3))


def test_dropout_inside_a_sequential_differs_between_shards(mesh):
    model = nn.Sequential(nn.Linear(8, 64), nn.SiLU(), nn.Dropout(), nn.Linear(64, 8), nn.Dropout())
    tp.parallelize(model, mesh, {"": "mlp"})
    assert not torch.equal(*from_all_ranks(model[:3](randn(5, 8)) == 0, mesh))
    assert_same_on_all_ranks(model(randn(5, 8)), mesh)


def test_a_family_inside_a_model_of_ones_own(mesh):
    dense = nn.ModuleDict(dict(body=build("bert", ""), score=nn.Linear(32, 3))).to(DEVICE)
    ours = tp.parallelize(copy.deepcopy(dense), mesh, {"body": "auto"})
    assert_as_dense(ours, dense, lambda model: model.score(model.body(**batch(labels=False)).pooler_output))
    assert tp.sharding_report(ours).nbytes < 0.7 * tp.sharding_report(dense).nbytes


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"blocks.*.mlp": "mlp"}, "matches no module"),
        ({"up": "colwise"}, "unknown style 'colwise'"),
        ({"norm": "row"}, "norm is a .*LayerNorm"),
        ({"gated": "mlp"}, "name its parts"),
        ({"gated": dict(style="mlp", first="w1", out="w2", activation="silu")}, "gated.w3"),
        ({"gated": dict(style="mlp", first="w1", out="w3", activation="silu")}, "do not make an MLP"),
        ({"gated": dict(style="mlp", first="w1", out="w2", activation="act")}, "gated.act"),
        ({"gated": dict(style="mlp", fc1="w1")}, "malformed"),
        ({"attention": ATTENTION}, "n_heads=6 looks like a head count"),
        ({"attention": PLAN["attention"] | dict(head_dim=5)}, "heads of 5"),
        ({"head": "row"}, "tokens.weight and head.weight are tied"),
        ({"u*": "row"}, "two styles"),
        ({"blocks.0.0": "column"}, "twice"),
    ],
)
def test_a_bad_plan_is_refused_with_the_model_unchanged(mesh, changes, cause):
    model, ids = Model().to(DEVICE), batch()["input_ids"]
    kinds, before = [type(module) for module in model.modules()], model(ids)
    with pytest.raises(ValueError, match=cause):
        tp.parallelize(model, mesh, PLAN | changes)
    assert [type(module) for module in model.modules()] == kinds
    assert_equal(model(ids), before)


def test_layers_that_are_more_than_they_seem_are_refused(mesh):
    for layer, cause in [
        (nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)), "ParametrizedLinear"),
        (nn.LazyLinear(4), "UninitializedParameter"),
    ]:
        with pytest.raises(ValueError, match=cause):
            tp.parallelize(nn.Sequential(layer), mesh, {"0": "head"})
    with pytest.raises(ValueError, match="0 is an embedding with max_norm=1"):
        tp.parallelize(nn.Sequential(nn.Embedding(4, 4, max_norm=1)), mesh, {"0": "embedding"})
    with pytest.raises(ValueError, match=r"2 is a .*GELU"):
        tp.parallelize(nn.Sequential(nn.Linear(4, 4), *[nn.GELU()] * 2, nn.Linear(4, 4)), mesh, {"": "mlp"})


def test_dropout_between_a_column_and_a_row_has_a_mask_for_each_rank(mesh):
    model = nn.Sequential(nn.Linear(4, 128), nn.Dropout(), nn.Linear(128, 4)).to(DEVICE)
    tp.parallelize(model, mesh, {"0": "column", "1": "shard_dropout", "2": "row"})
    first, second = from_all_ranks(model[1](torch.ones(64, device=DEVICE)), mesh)
    assert not torch.equal(first, second)
