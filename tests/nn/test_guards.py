"""What a dense script does to a parameter gives the dense result or raises, and other meshes are left alone."""

import copy
import io
import pickle
from contextlib import suppress
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import tp_triton as tp
from tests.support.helpers import (
    DEVICE,
    assert_equal,
    assert_same_on_all_ranks,
    integers,
    mlp_pair,
    with_integer_weights,
)
from tp_triton.comm import meeting

pytestmark = pytest.mark.fallback
PLAN = {"0": "embedding", "2": "column", "3": "row"}
WEIGHTS = ("0.weight", "2.weight", "3.weight")


def build():
    """No sharded size divides by 2 or 3."""
    return with_integer_weights(nn.Sequential(nn.Embedding(97, 8), nn.LayerNorm(8), nn.Linear(8, 11), nn.Linear(11, 8)))


def pair(mesh):
    dense = build()
    return tp.parallelize(copy.deepcopy(dense), mesh, PLAN), dense


def ids():
    return torch.arange(97, device=DEVICE)[None]


def backward(*models):
    for model in models:
        model(ids()).square().mean().backward()


def assert_as_dense(ours, dense):
    torch.testing.assert_close(tp.full_state_dict(ours), dict(dense.state_dict()))
    with torch.no_grad():
        torch.testing.assert_close(ours(ids()), dense(ids()), rtol=1e-4, atol=1e-3)


def impatient():
    """For a call that the other ranks never make."""
    return mock.patch.object(meeting, "PATIENCE_SECONDS", 0.0)


def ramp(*shape):
    return torch.arange(torch.Size(shape).numel(), device=DEVICE).view(shape).float() % 5


def at(*places):
    return torch.tensor(places, device=DEVICE)


def new_rows_get_the_mean(w):
    w.data[-2:] = w.data[:-2].mean(0)


def one_row_from_another(w):
    w[6] = w[1]


def through_masks_and_lists(w):
    w[w > 1] = 0
    w[ramp(*w.shape) == 3] = 7
    w[[0, 7]] = ramp(2, w.shape[1])
    w[at(1, 6), at(7, 0)] += at(2, 3)


def augmented(w):
    w[5] += 1
    w[:, -3:] *= 2
    w.data -= 1


def each_row(w):
    for number, row in enumerate(w.data[-4:].split(1)):
        row.fill_(number)


def through_a_kept_view(w):
    row, column = w[5], w[:, 5]
    w.add_(1)
    row.zero_()
    column.fill_(4)


def assigned(w):
    w.data = w.data * 2
    w.data = ramp(*w.shape) if w.shape[0] > 8 else w.data + 1


WRITES = [
    new_rows_get_the_mean,
    one_row_from_another,
    through_masks_and_lists,
    augmented,
    each_row,
    through_a_kept_view,
    assigned,
    lambda w: w[5].zero_(),
    lambda w: w.data[:, :3].copy_(ramp(len(w), 3)),
    lambda w: w.data[2:7][:, 1:7][3].add_(1),
    lambda w: w[1::2].mul_(2),
    lambda w: w.detach().T[7].fill_(3),
    lambda w: w.narrow(0, 3, 4).narrow(1, 2, 5).neg_(),
    lambda w: w.chunk(2)[1].zero_(),
    lambda w: w.split(3, 1)[1].sub_(1),
    lambda w: torch._foreach_add_([w[7]], 1),
    lambda w: torch.neg(w[0], out=w[7]),
    lambda w: w.index_fill_(0, at(0, 7), 3).index_fill_(1, at(6), 1),
    lambda w: w.index_add_(0, at(7, 7), ramp(2, w.shape[1])),
    lambda w: w.index_copy_(1, at(7), ramp(len(w), 1)),
    lambda w: w.masked_fill_(ramp(*w.shape) == 1, 2),
    lambda w: w.fill_diagonal_(1).tril_(),
    lambda w: w.copy_(ramp(*w.shape)),
    lambda w: w.copy_(ramp(w.shape[1])),
    lambda w: nn.init.constant_(w[2:6], 3),
    lambda w: nn.init.eye_(w[2:6]),
]


@pytest.mark.ranks(2, 3)
def test_writes_are_as_dense(mesh):
    ours, dense = pair(mesh)
    start = copy.deepcopy(dense.state_dict())
    for write in WRITES:
        for model in (ours, dense):
            model.load_state_dict(start)
            with torch.no_grad():
                for name in WEIGHTS:
                    write(model.get_parameter(name))
        assert_as_dense(ours, dense)


def test_writes_that_cannot_be_as_dense_are_refused(mesh):
    ours, dense = pair(mesh)
    weight = ours[0].weight
    with pytest.raises(RuntimeError, match="leaf Variable"):
        weight[5] = 0
    with pytest.raises(ValueError, match=r"shape \[97, 8\].*shape \[98, 8\]"):
        weight.data = ramp(98, 8)
    row = weight.data[5]
    weight.data.mul_(1)
    with pytest.raises(RuntimeError, match="after the tensor has changed"):
        row.add_(1)
    assert_as_dense(ours, dense)
    with pytest.raises(RuntimeError, match="after the tensor has changed"):
        torch._foreach_add_([weight.data[0], weight.data[7]], 1)


def descend_and_swap(model):
    """Steps by hand, and returns the output of an average of the weights, which it swaps in and out."""
    average = [p.detach().clone() for p in model.parameters()]
    for _ in range(2):
        model.zero_grad()
        backward(model)
        for p, mean in zip(model.parameters(), average):
            p.data = p.data - 1e-3 * p.grad
            mean.lerp_(p.data, 0.5)
    kept = [p.data for p in model.parameters()]
    for p, mean in zip(model.parameters(), average):
        p.data = mean
    output = model(ids())
    output.sum().backward()
    for p, own in zip(model.parameters(), kept):
        p.data = own
    return output.detach()


@pytest.mark.ranks(1, 2)
def test_a_step_by_hand_and_an_average_that_is_swapped_in(mesh):
    ours, dense = pair(mesh)
    torch.testing.assert_close(descend_and_swap(ours), descend_and_swap(dense), rtol=1e-4, atol=1e-3)
    assert_as_dense(ours, dense)


@pytest.mark.ranks(4)
def test_writes_and_draws_under_fsdp2(mesh):
    whole = DeviceMesh(DEVICE, torch.arange(4).view(2, 2), mesh_dim_names=("dp", "tp"))
    ours, dense = pair(whole["tp"])
    fully_shard(ours, mesh=whole["dp"])
    torch.testing.assert_close(descend_and_swap(ours), descend_and_swap(dense), rtol=1e-4, atol=1e-3)
    for model in (ours, dense):
        torch.manual_seed(1)
        for weight in (model.get_parameter(name).data for name in WEIGHTS):
            nn.init.normal_(weight)
            weight[3] = 2
            if torch.__version__ >= "2.12":  # before that, DTensor refuses to take a row of what both axes cut
                one_row_from_another(weight)
                weight[5].zero_()
    assert_as_dense(ours, dense)


def test_parameters_as_one_vector(mesh):
    ours, dense = pair(mesh)
    assert_equal(vector := parameters_to_vector(ours.parameters()), parameters_to_vector(dense.parameters()))
    for model in (ours, dense):
        vector_to_parameters(vector.flip(0), model.parameters())
    assert_as_dense(ours, dense)


def test_a_weight_that_keeps_an_axis_takes_dense_values_and_refuses_an_index(mesh):
    dense = with_integer_weights(nn.Sequential(nn.MultiheadAttention(8, 2)))
    ours = tp.parallelize(copy.deepcopy(dense), mesh, {"0": "attention"})
    weight, values = ours[0].in_proj_weight, integers(24, 8)
    for write in (lambda: weight[:8].zero_(), lambda: weight.data.__setitem__(5, 0), lambda: weight.narrow(0, 0, 1)):
        with pytest.raises(ValueError, match=r"dense model's has \[24, 8\]"):
            write()
    weight.data = values
    assert_equal(tp.full_state_dict(ours)["0.in_proj_weight"], values)
    weight.data.copy_(-values)
    assert_equal(tp.full_state_dict(ours)["0.in_proj_weight"], -values)


def test_compiled_writes(mesh):
    def write(model):
        with torch.no_grad():
            model[0].weight[96] = model[0].weight[7]
            model[2].weight.data = model[2].weight.data * 2
        return model(ids())

    torch.compiler.reset()
    ours, dense = pair(mesh)
    compiled = torch.compile(write, backend="aot_eager")
    for _ in range(2):
        torch.testing.assert_close(compiled(ours), write(dense), rtol=1e-4, atol=1e-3)
    assert_as_dense(ours, dense)


DRAWS = [
    nn.init.normal_,
    nn.init.uniform_,
    nn.init.kaiming_uniform_,
    lambda w: nn.init.trunc_normal_(w, a=-1, b=1),
    lambda w: w.normal_(generator=torch.Generator(DEVICE).manual_seed(3)),
    lambda w: w[3:6].normal_(),
    lambda w: w.bernoulli_(0.3),
    lambda w: w.exponential_(),
    lambda w: w.log_normal_(0, 0.1),
    lambda w: w.random_(1, 4),
    lambda w: w.add_(torch.randn_like(w)),
    lambda w: w.copy_(torch.randint_like(w, 5) + torch.rand_like(w)),
    lambda w: w.copy_(torch.normal(w, 0.1) * torch.bernoulli(w.sigmoid())),
]


@pytest.mark.ranks(2, 3)
def test_draws_are_the_dense_ones_and_leave_the_generators_in_step(mesh):
    ours, dense = pair(mesh)
    for draw in DRAWS:
        following = []
        for model in (ours, dense):
            torch.manual_seed(1)
            for name in WEIGHTS:
                draw(model.get_parameter(name).data)
            following.append(torch.rand(4, device=DEVICE))
        assert_equal(*following)
        assert_as_dense(ours, dense)


def test_ranks_that_were_seeded_apart_write_the_first_ones_values(mesh):
    ours, _ = pair(mesh)
    torch.manual_seed(mesh.get_local_rank())
    nn.init.normal_(ours[1].weight)
    ours[1].bias.data = torch.randn(8, device=DEVICE)
    ours[3].bias.data[:4] = torch.randn(4, device=DEVICE)
    assert_same_on_all_ranks(ours(ids()), mesh)


READS = [
    lambda g: g.norm().item(),
    lambda g: float(g.sum()),
    lambda g: g.mean().item(),
    lambda g: int(g.max()),
    lambda g: bool(g.abs().sum()),
    lambda g: g.abs().sum().tolist(),
    lambda g: g.tolist()[0],
    lambda g: float(f"{g.norm():.6f}"),
]


def test_one_rank_alone_reads_the_dense_number_or_is_refused(mesh):
    ours, dense = pair(mesh)
    backward(ours, dense)
    for read in READS if mesh.get_local_rank() == 0 else ():
        for name in WEIGHTS:
            with pytest.raises(RuntimeError, match=r"only its share.*full_tensor"):
                read(ours.get_parameter(name).grad)
        assert read(ours[1].weight.grad) == pytest.approx(read(dense[1].weight.grad), rel=1e-4)
    assert "full_tensor" in str(ours[0].weight.grad.norm())
    for name in WEIGHTS:
        torch.testing.assert_close(ours.get_parameter(name).mean().full_tensor(), dense.get_parameter(name).mean())


@pytest.mark.parametrize("foreach", [False, True])
def test_one_rank_alone_reads_the_clipped_norm_of_sharded_gradients(mesh, foreach):
    ours, dense = pair(mesh)
    backward(ours, dense)
    chosen = ([model.get_parameter(name) for name in WEIGHTS] for model in (ours, dense))
    mine, theirs = (nn.utils.clip_grad_norm_(each, 0.1, error_if_nonfinite=True, foreach=foreach) for each in chosen)
    if mesh.get_local_rank() == 1:
        assert mine.item() == pytest.approx(theirs.item(), rel=1e-5)


def test_a_gather_by_one_rank_alone_raises_and_the_group_goes_on(mesh):
    ours, dense = pair(mesh)
    weight = ours[0].weight.data
    for call in (
        weight.isnan().any,
        weight.std,
        weight.normal_,
        lambda: weight[5],
        lambda: torch.equal(weight, weight),
    ):
        if mesh.get_local_rank() == 0:
            with impatient(), pytest.raises(RuntimeError, match="Call it on every rank"):
                call()
    dist.barrier(mesh.get_group())
    assert not weight.isnan().any() and weight.std().item() == pytest.approx(dense[0].weight.std().item())
    assert torch.equal(weight, weight.clone()) and not torch.equal(weight, weight * 2)
    assert_as_dense(ours, dense)


def test_a_step_that_raises_leaves_the_guards_on(mesh):
    weight = mlp_pair(mesh)[0].fc1.weight
    with suppress(ZeroDivisionError):
        torch.optim.SGD([weight]).step(lambda: 1 / 0)
    if mesh.get_local_rank() == 0:
        with impatient(), pytest.raises(RuntimeError, match="Call it on every rank"):
            weight.std()
    dist.barrier(mesh.get_group())
    assert weight.std() > 0


@pytest.mark.parametrize("kind", ["foreach", "fused"])
def test_a_step_between_forward_and_backward_is_caught(mesh, kind):
    ours, _ = pair(mesh)
    optimizer = torch.optim.AdamW(ours.parameters(), **{kind: True})
    backward(ours)
    loss = ours(ids()).sum()
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("compiled", [False, True])
def test_a_change_to_a_frozen_weight_or_under_a_compiled_layer_is_caught(mesh, compiled):
    torch.compiler.reset()
    layer = tp.ParallelMLP(8, mesh=mesh, device=DEVICE).requires_grad_(compiled)
    loss = (torch.compile(layer, backend="aot_eager") if compiled else layer)(integers(2, 8).requires_grad_()).sum()
    with torch.no_grad():
        layer.fc2.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("way", ["parallelize", "one device", "meta", "from_dense", "assign"])
def test_an_optimizer_of_replaced_parameters_is_refused(mesh, way):
    model = pair(mesh)[0] if way == "assign" else build().to("meta" if way == "meta" else DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    if way == "assign":
        model.load_state_dict(build().state_dict(), assign=True)
    elif way == "from_dense":
        model[0] = tp.VocabParallelEmbedding.from_dense(model[0], mesh)
    else:
        tp.parallelize(model, None if way == "one device" else mesh, PLAN)
    if way == "meta":
        model.to_empty(device=DEVICE).load_state_dict(build().state_dict())
    backward(model)
    with pytest.raises(ValueError, match="Make the optimizer last"):
        optimizer.step()


def test_optimizers_of_live_parameters_train(mesh):
    """One was made before `to_empty` and loading, and one has the dense layer that another was copied from."""
    dense = build()
    ours = tp.parallelize(copy.deepcopy(dense).to("meta"), mesh, PLAN)
    optimizers = [torch.optim.SGD(model.parameters(), lr=1e-3) for model in (ours, dense)]
    ours.to_empty(device=DEVICE).load_state_dict(dense.state_dict())
    copied = tp.VocabParallelEmbedding.from_dense(dense[0], mesh)
    backward(ours, dense, copied)
    for optimizer in optimizers:
        optimizer.step()
    assert_as_dense(ours, dense)


def stepped(mesh):
    model, _ = pair(mesh)
    optimizer = torch.optim.AdamW(model.parameters())
    backward(model)
    optimizer.step()
    return model, optimizer


def test_a_save_that_would_lose_shards_is_refused_before_the_file_is_touched(mesh, tmp_path):
    import safetensors.torch

    (model, optimizer), file = stepped(mesh), tmp_path / "checkpoint"
    if mesh.get_local_rank() == 0:
        file.write_text("an earlier one")
        for state in (model.state_dict(), {"optimizer": optimizer.state_dict()}, model):
            with impatient(), pytest.raises(RuntimeError, match=r"only this rank's shards.*full_state_dict"):
                torch.save(state, file)
        with pytest.raises(RuntimeError, match=r"safetensors cannot.*full_state_dict"):
            safetensors.torch.save_file(model.state_dict(), file)
        torch.save(model[1].state_dict(), io.BytesIO())  # which every rank holds whole
    dist.barrier(mesh.get_group())
    with pytest.raises(RuntimeError, match="to one file"):
        torch.save(model.state_dict(), file)
    assert file.read_text() == "an earlier one"


def test_each_rank_resumes_from_its_own_file_and_from_no_other(mesh, tmp_path):
    (model, optimizer), (second, resumed) = stepped(mesh), stepped(mesh)
    own = tmp_path / str(mesh.get_local_rank())
    torch.save([model.state_dict(), optimizer.state_dict()], own)
    before = tp.full_state_dict(second)
    for target, state in zip((second, resumed), torch.load(tmp_path / "0", weights_only=True)):
        with pytest.raises(RuntimeError, match="rank 1 was given rank 0's shard"):
            target.load_state_dict(state)
    assert_equal(tp.full_state_dict(second), before)
    for target, state in zip((second, resumed), torch.load(own, weights_only=True)):
        target.load_state_dict(state)
    third = copy.deepcopy(second)
    third.load_state_dict(pickle.loads(pickle.dumps(copy.deepcopy(model.state_dict()))))
    assert_equal(tp.full_state_dict(third), tp.full_state_dict(model))
    for each, its in ((model, optimizer), (second, resumed)):
        each.zero_grad()
        backward(each)
        its.step()
    assert_equal(tp.full_state_dict(second), tp.full_state_dict(model))


def test_a_replicated_tensor_from_another_ranks_file_is_this_ranks_too(mesh, tmp_path):
    ours, dense = pair(mesh)
    if mesh.get_local_rank() == 0:
        torch.save(ours[1].weight.data, tmp_path / "norm")
    dist.barrier(mesh.get_group())
    loaded = torch.load(tmp_path / "norm", weights_only=True)
    assert_equal(loaded.redistribute(placements=[Shard(0)]).full_tensor(), dense[1].weight.data)


def test_another_ranks_shard_is_refused_after_a_cast_and_without_load_state_dict(mesh, tmp_path):
    model, _ = pair(mesh)
    weight = model[2].weight
    torch.save(weight.data.double().float(), tmp_path / str(mesh.get_local_rank()))
    other = torch.load(tmp_path / str(1 - mesh.get_local_rank()), weights_only=True).double()
    for write in (weight.data.copy_, lambda value: setattr(weight, "data", value)):
        with pytest.raises(RuntimeError, match="was given rank"):
            write(other)


@pytest.mark.ranks(4)
def test_uneven_shards_come_back_from_one_ranks_whole_state(mesh, tmp_path):
    (model, optimizer), (second, resumed), (third, _) = (stepped(mesh) for _ in range(3))
    whole = states.StateDictOptions(full_state_dict=True, cpu_offload=True)
    weights, moments = states.get_state_dict(model, optimizer, options=whole)
    options = states.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    states.set_model_state_dict(second, weights, options=options)
    states.set_optimizer_state_dict(second, resumed, moments, options=options)
    dcp.async_save(model.state_dict(), checkpoint_id=tmp_path).result()
    dcp.load(third.state_dict(), checkpoint_id=tmp_path)
    for each in (second, third):
        assert_equal(tp.full_state_dict(each), tp.full_state_dict(model))
    for mine, theirs in zip(second.parameters(), model.parameters()):
        assert_equal(resumed.state[mine]["exp_avg"].to_local(), optimizer.state[theirs]["exp_avg"].to_local())


def test_a_mesh_with_nothing_of_ours_is_left_alone(mesh):
    pair(mesh)
    other = DeviceMesh.from_group(mesh.get_group(), DEVICE, mesh_dim_names=("theirs",))
    tensor = distribute_tensor(torch.ones(4, 2, device=DEVICE), other, [Shard(0)])
    assert tensor.sum().item() == 4 and tensor.mean().full_tensor() == 1
    tensor[1].zero_()
    tensor.data = tensor * 2
    assert_equal(tensor.full_tensor(), torch.ones(4, 2, device=DEVICE))
    if DEVICE == "cpu":  # where DTensor draws each shard by itself
        torch.manual_seed(1)
        assert_same_on_all_ranks(tensor.normal_().to_local() + torch.rand_like(tensor).to_local(), mesh)
    if mesh.get_local_rank() == 0:
        torch.save(tensor, io.BytesIO())


@pytest.mark.ranks(3)
def test_the_extremes_of_a_weight_with_an_empty_shard_are_the_dense_ones(mesh):
    dense = nn.Linear(4, 2, device=DEVICE)
    weight = tp.ColumnParallelLinear.from_dense(dense, mesh).weight
    assert [each.full_tensor() for each in (weight.max(), weight.min())] == [dense.weight.max(), dense.weight.min()]
    assert weight.abs().max() != 0
