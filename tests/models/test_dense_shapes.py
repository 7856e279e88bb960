"""`dense_shapes`, and the tools that go by a parameter's shape."""

import copy
from functools import partial
from itertools import product

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict
from torch.distributed.fsdp import fully_shard
from torch.nn.init import eye_, kaiming_normal_, kaiming_uniform_, orthogonal_, sparse_, xavier_normal_, xavier_uniform_

import tp_triton as tp
from tests.support.helpers import assert_equal, block_pair
from tests.support.models import (
    CONFIGS,
    adam,
    adapted,
    assert_close,
    assert_step_as_dense,
    assert_unchanged_by_refusal,
    batch,
    build,
    grid,
    pair,
    save_dense,
    train,
    wait,
)
from tests.support.ranks import DEVICE

pytestmark = pytest.mark.fallback
FLAT = dict(dense_shapes=True)


def shapes(model):
    return {name: parameter.shape for name, parameter in model.named_parameters()}


def kept_axes(ours, dense):
    """The last two parts of the names of the parameters that do not have the dense shape."""
    return {".".join(name.split(".")[-2:]) for name, _ in shapes(ours).items() - shapes(dense).items()}


def attention_weights(*names):
    return {f"{name}_proj.weight" for name in names}


@pytest.mark.ranks(1, 4)
@pytest.mark.parametrize("family", [family for family in CONFIGS if family not in ("gpt2", "llama")])
def test_a_family_has_the_dense_shapes_and_true_is_the_default_layout(mesh, family):
    """On 4 ranks, most of them share KV heads."""
    ours, dense = pair(mesh, family, num_hidden_layers=1)
    asked = tp.parallelize(copy.deepcopy(dense), mesh, **FLAT)
    assert shapes(ours) == shapes(dense) == shapes(asked)
    assert [p.placements for p in ours.parameters()] == [p.placements for p in asked.parameters()]
    assert_equal({name: p.full_tensor() for name, p in ours.named_parameters()}, dict(dense.named_parameters()))


@pytest.mark.ranks(1, 2, 3)
def test_only_a_weight_that_one_cut_cannot_split_keeps_an_axis(mesh):
    """Qwen2 has 4 heads and 2 KV heads, which three ranks share as two, two and none. Llama has 9 and 3."""
    expected = {
        "gpt2": [set(), {"c_attn.weight"}, {"c_attn.weight", "c_proj.weight"}],
        "qwen2": [set(), set(), attention_weights(*"qkvo")],
        "llama": [set(), attention_weights(*"qo"), set()],
    }
    for family, kept in expected.items():
        ours, dense = pair(mesh, family)
        assert kept_axes(ours, dense) == kept[mesh.size() - 1], family
        for (name, mine), theirs in zip(ours.named_parameters(), dense.parameters()):
            assert mine.shape != theirs.shape or torch.equal(mine.full_tensor(), theirs), name
            assert (mine.ndim >= 2) == (theirs.ndim >= 2), name


@pytest.mark.ranks(3)
@pytest.mark.parametrize("family", ["gpt2", "qwen2"])
def test_false_gives_every_part_of_attention_its_head_axis(mesh, family):
    ours, dense = pair(mesh, family, options=dict(dense_shapes=False))
    of_gpt2 = {"c_attn.weight", "c_attn.bias", "c_proj.weight", "c_fc.weight"}
    of_qwen2 = attention_weights(*"qkvo") | {f"{name}_proj.bias" for name in "qkv"}
    assert kept_axes(ours, dense) == (of_gpt2 if family == "gpt2" else of_qwen2)
    assert_step_as_dense(ours, dense, batch(family))


def test_our_own_layers_take_the_same_choices(mesh):
    def q_proj(heads, **options):
        layer = tp.ParallelBlock(12, heads, mesh=mesh, **options).attn.q_proj
        return list(layer.weight.shape), list(layer.bias.shape)

    assert q_proj(4) == q_proj(4, **FLAT) == ([12, 12], [12])
    assert q_proj(3) == ([3, 4, 12], [12])
    assert q_proj(4, dense_shapes=False) == ([4, 3, 12], [4, 3])
    with pytest.raises(ValueError, match=r"dense_shapes=True.*3 heads do not split evenly over 2 ranks"):
        q_proj(3, **FLAT)
    with pytest.raises(ValueError, match="dense_shapes must be"):
        tp.ParallelAttention(12, 4, dense_shapes="yes")


def test_with_lora_and_sequence_parallelism(mesh):
    dense = adapted(build("qwen3"))
    ours = tp.parallelize(copy.deepcopy(dense), mesh, sequence_parallel=True, **FLAT)
    assert shapes(ours) == shapes(dense)
    assert_step_as_dense(ours, dense, batch())


def test_a_cut_inside_a_head_is_refused_by_name(mesh):
    assert_unchanged_by_refusal(build("llama"), mesh, r"dense_shapes=True.*q_proj: its 9 heads.*2 ranks", **FLAT)
    assert_unchanged_by_refusal(build("gpt2"), mesh, r"dense_shapes=True.*c_attn: it holds all of Q", **FLAT)
    assert_unchanged_by_refusal(build("qwen2"), mesh, "dense_shapes must be True or False", dense_shapes=1)


def test_muon_and_decay_by_the_number_of_dimensions(mesh):
    """Muon orthogonalises in bfloat16, so the two updates are compared by their direction."""
    models, updates = pair(mesh, "qwen2"), []
    for model in models:
        start = copy.deepcopy(tp.full_state_dict(model))
        matrices = [p for p in model.model.layers.parameters() if p.ndim == 2]
        assert len(matrices) == 14 and sum(p.ndim < 2 for p in model.model.layers.parameters()) == 10
        train(model, torch.optim.Muon(matrices), range(1))
        updates.append({name: value - start[name] for name, value in tp.full_state_dict(model).items()})
    moved = [name for name, update in updates[1].items() if update.any()]
    assert len(moved) == 14
    for name in moved:
        assert (updates[0][name] - updates[1][name]).norm() < 0.1 * updates[1][name].norm(), name


@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
def test_pytorchs_readers_of_dense_checkpoints(mesh, family, tmp_path):
    """GPT-2's packed weight keeps its axes, and its MLP's weights are square."""
    changes = dict(tie_word_embeddings=False) | (dict(n_inner=32) if family == "gpt2" else {})
    save_dense(dense := build(family, **changes), tmp_path, mesh)
    first, second = (tp.parallelize(build(family, **changes), mesh) for _ in range(2))
    set_model_state_dict(first, dense.state_dict(), options=StateDictOptions(full_state_dict=True))
    dcp.load(
        second.state_dict(), storage_reader=dcp.HuggingFaceStorageReader(str(tmp_path)), process_group=mesh.get_group()
    )
    for ours in (first, second):
        assert_equal(tp.full_state_dict(ours), dict(dense.state_dict()))
        if family == "qwen2":
            whole = get_model_state_dict(ours, options=StateDictOptions(full_state_dict=True))
            assert_equal(whole, dict(dense.state_dict()))


@pytest.mark.ranks(4)
def test_it_trains_under_fsdp2(mesh):
    whole = grid("dp", "tp")
    ours, dense = pair(whole["tp"], "qwen2")
    for module in (*ours.model.layers, ours):
        fully_shard(module, mesh=whole["dp"])
    half = mesh.get_rank() // 2 * 2
    train(ours, adam(ours), range(2), rows=slice(half, half + 2))
    train(dense, adam(dense), range(2))
    assert_close(tp.full_state_dict(ours), dict(dense.state_dict()))


@pytest.mark.slow
def test_compiled_gradients_of_transposed_weights_suit_a_fused_optimizer(mesh):
    """Which reads a weight and its gradient as flat memory. The MLP's shards are uneven."""
    ours, dense = pair(mesh, "gpt2", n_inner=37, num_hidden_layers=1)
    ours.loss_type = "ForCausalLM"  # or GPT-2 logs a warning, which breaks the dense model's graph too
    ours.compile(backend="aot_eager", fullgraph=True)
    for model in (ours, dense):
        train(model, adam(model, fused=True), range(2))
    assert_close(tp.full_state_dict(ours), dict(dense.state_dict()))


@pytest.mark.parametrize("inner", [38, 32], ids=["oblong", "square"])
@pytest.mark.parametrize(("saved_as", "loaded_as"), list(product([False, None], repeat=2)))
def test_gpt2_loads_a_consolidated_checkpoint_of_either_layout(mesh, inner, saved_as, loaded_as, tmp_path):
    saved, dense = pair(mesh, "gpt2", options=dict(dense_shapes=saved_as), n_inner=inner, num_hidden_layers=1)
    dcp.save(saved.state_dict(), checkpoint_id=tmp_path, process_group=mesh.get_group())
    wait(mesh)
    dcp_to_torch_save(tmp_path, file := tmp_path / f"{mesh.get_rank()}.pt")
    for state in (torch.load(file), dense.state_dict(), saved.state_dict()):
        ours = pair(mesh, "gpt2", options=dict(dense_shapes=loaded_as), n_inner=inner, num_hidden_layers=1)[0]
        ours.load_state_dict(state)
        assert_equal(tp.full_state_dict(ours), dict(dense.state_dict()))


@pytest.mark.parametrize(("saved_as", "loaded_as"), list(product([False, None], repeat=2)))
def test_square_transposed_weights_with_nothing_else_to_tell_their_layout(mesh, saved_as, loaded_as, tmp_path):
    def sharded(dense, dense_shapes):
        plan = {"transformer.h.*.mlp": dict(style="mlp", first="c_fc", activation="act", out="c_proj", then="dropout")}
        return tp.parallelize(copy.deepcopy(dense), mesh, plan, dense_shapes=dense_shapes)

    dense, other = (build("gpt2", n_inner=32, num_hidden_layers=1) for _ in range(2))
    saved, first, second = sharded(dense, saved_as), sharded(other, loaded_as), sharded(other, loaded_as)
    dcp.save(saved.state_dict(), checkpoint_id=tmp_path, process_group=mesh.get_group())
    dcp.load(first.state_dict(), checkpoint_id=tmp_path, process_group=mesh.get_group())
    second.load_state_dict(saved.state_dict())
    for ours in (first, second):
        assert_equal(tp.full_state_dict(ours), dict(dense.state_dict()))


def test_a_copy_of_the_state_that_cannot_be_converted_names_the_remedy(mesh, tmp_path):
    where = dict(checkpoint_id=tmp_path, process_group=mesh.get_group())
    dcp.save(tp.ParallelAttention(8, 2, mesh=mesh, dense_shapes=False).state_dict(), **where)
    ours = tp.ParallelAttention(8, 2, mesh=mesh)
    with pytest.raises(dcp.CheckpointException, match=r"_proj.\w+ as \[2, 4.*dense_shapes=False"):
        dcp.load({name: value.clone() for name, value in ours.state_dict().items()}, **where)


def step(model, *optimizers):
    x = torch.randn(4, 16, 12, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    model(x).square().mean().backward()
    for optimizer in optimizers:
        optimizer.step()
    model.zero_grad()


def picked(model, keep):
    return [parameter for name, parameter in model.named_parameters() if keep(name, parameter.ndim)]


def test_muon_on_our_block_gets_the_matrices_of_the_dense_one(mesh):
    models, updates = block_pair(mesh, 12, 4), []
    for model in models:
        start = copy.deepcopy(tp.full_state_dict(model))
        step(model, torch.optim.Muon(picked(model, lambda _, ndim: ndim == 2)))
        updates.append({name: value - start[name] for name, value in tp.full_state_dict(model).items()})
    assert sum(bool(update.any()) for update in updates[1].values()) == 6
    for name, update in updates[1].items():
        assert (updates[0][name] - update).norm() <= 0.1 * update.norm(), name


@pytest.mark.parametrize("family", ["gpt2", "qwen2"])
@pytest.mark.ranks(3)
def test_decay_of_all_but_vectors_trains_as_dense_where_weights_keep_an_axis(mesh, family):
    models = pair(mesh, family)
    for model in models:
        groups = [
            dict(params=picked(model, lambda _, ndim: ndim >= 2), weight_decay=1.0),
            dict(params=picked(model, lambda _, ndim: ndim < 2), weight_decay=0.0),
        ]
        train(model, torch.optim.AdamW(groups, lr=1e-2, eps=1e-3), range(3))
    assert_close(tp.full_state_dict(models[0]), dict(models[1].state_dict()))


def with_three_heads(mesh, kind, **options):
    if kind == "own":
        parts = nn.Sequential(tp.ParallelAttention(12, 3, bias=False, mesh=mesh, **options))
        return nn.Sequential(parts, tp.ParallelMLP(12, mesh=mesh))
    if kind == "planned":
        dense = nn.TransformerEncoderLayer(12, 3, 20, 0.0, batch_first=True, device=DEVICE)
        return tp.parallelize(dense, mesh, {"self_attn": "attention"}, **options)
    block = tp.ParallelBlock(12, 3, mesh=mesh, **options)
    return copy.deepcopy(block) if kind == "copied" else block


@pytest.mark.parametrize("kind", ["block", "copied", "own", "planned"])
def test_an_optimizer_that_was_sorted_by_two_dimensions_raises_unless_the_program_knows(mesh, kind):
    def sorted_by_two(model):
        matrices, others = picked(model, lambda _, ndim: ndim == 2), picked(model, lambda _, ndim: ndim != 2)
        yield [torch.optim.AdamW([dict(params=matrices), dict(params=others, weight_decay=0.0)])]
        yield [torch.optim.Muon(matrices), torch.optim.AdamW(others)]
        yield [torch.optim.Muon(matrices)]
        yield [torch.optim.SGD(matrices), torch.optim.SGD(picked(model, lambda _, ndim: ndim < 2))]

    for case in range(4):
        known, unaware = with_three_heads(mesh, kind, dense_shapes=False), with_three_heads(mesh, kind)
        ours, theirs = (list(sorted_by_two(model))[case] for model in (known, unaware))
        for _ in range(2):
            step(known, *ours)
        with pytest.raises(ValueError, match=r"_proj.weight of a \w+ has shape .*ndim >= 2.*dense_shapes=False"):
            for _ in range(2):
                step(unaware, *theirs)


def test_optimizers_that_were_sorted_by_name_are_left_alone(mesh):
    for word in ("attn", "bias", "norm", "mlp", "q_proj"):
        model = with_three_heads(mesh, "block")
        sides = [picked(model, lambda name, _: (word in name) == side) for side in (False, True)]  # noqa: B023
        apart, together = list(map(torch.optim.SGD, sides)), torch.optim.SGD([dict(params=side) for side in sides])
        for optimizers in (apart, apart, [together], [together]):
            step(model, *optimizers)


@pytest.mark.parametrize(("family", "path"), [
    ("qwen2", "model.layers.0.self_attn.q_proj"),
    ("llama", "model.layers.0.self_attn.q_proj"),
    ("llama", "model.layers.0.self_attn.o_proj"),
    ("gpt2", "transformer.h.0.attn.c_attn"),
    ("gpt2", "transformer.h.0.mlp.c_fc"),
])  # fmt: skip
def test_initialisers_go_by_the_dense_shape(mesh, family, path):
    """The functions were imported by name before anything was sharded, as a program's are."""
    ours, dense = pair(mesh, family, num_hidden_layers=1)
    ours = copy.deepcopy(ours).to(torch.float64).to(torch.float32)  # which makes every parameter anew

    def filled(function):
        for model, seed in ((ours, mesh.get_local_rank()), (dense, 0)):
            torch.manual_seed(seed)
            function(model.get_submodule(path).weight)
        return [tp.full_state_dict(model)[f"{path}.weight"] for model in (ours, dense)]

    scaled = [xavier_uniform_, xavier_normal_, kaiming_uniform_, partial(kaiming_normal_, mode="fan_out")]
    for function in [*scaled, lambda weight: kaiming_normal_(weight.data)]:
        mine, theirs = filled(function)
        assert mine.square().mean().sqrt().item() == pytest.approx(theirs.square().mean().sqrt().item(), rel=0.15)
    for function in (partial(orthogonal_, gain=2), eye_, partial(sparse_, sparsity=0.5)):
        assert_equal(*filled(function))


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_model_that_was_drawn_unseeded_becomes_the_first_ranks(mesh, family):
    first = build(family)
    torch.manual_seed(mesh.get_local_rank())
    ours = tp.parallelize(build(family), mesh)
    assert_equal(tp.full_state_dict(ours), dict(first.state_dict()))
    assert_step_as_dense(ours, first, batch(family))


@pytest.mark.ranks(3)
def test_so_do_our_layers_however_they_are_made(mesh):
    def reset(mesh):
        layer = tp.ParallelAttention(8, 2, mesh=mesh, device="meta").to_empty(device=DEVICE)
        for part in layer.children():
            part.reset_parameters()
        return layer

    for make in (
        lambda mesh: tp.ParallelBlock(12, 4, 10, num_kv_heads=1, mesh=mesh, dtype=torch.bfloat16),
        lambda mesh: tp.ParallelMLP.from_dense(nn.Linear(4, 2), nn.Linear(2, 4), mesh),
        lambda mesh: tp.RowParallelLinear.from_dense(nn.Linear(7, 5), mesh),
        lambda mesh: tp.VocabParallelEmbedding.from_dense(nn.Embedding(7, 4), mesh),
        reset,
    ):
        torch.manual_seed(0)
        expected = make(None).to(DEVICE).state_dict()
        torch.manual_seed(mesh.get_local_rank())
        assert_equal(tp.full_state_dict(make(mesh)), dict(expected))


def test_dense_layers_of_other_sizes_are_refused_on_every_rank(mesh):
    with pytest.raises(ValueError, match=r"disagree on the parameters in a new ColumnParallelLinear.*\[7, 4\]"):
        tp.ColumnParallelLinear.from_dense(nn.Linear(4, 6 + mesh.get_local_rank()), mesh)
