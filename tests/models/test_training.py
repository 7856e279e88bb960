"""Stock PyTorch's training tools on sharded models."""

import copy
import socket
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import DTensor

import tp_triton as tp
from tests.support.helpers import assert_accurate
from tests.support.models import adam, assert_close, assert_step_as_dense, batch, build, gradients, grid, pair, train
from tests.support.ranks import DEVICE

pytestmark = pytest.mark.fallback


@pytest.mark.parametrize("foreach", [False, True])
def test_clipping_counts_each_shard_and_a_replica_once(mesh, foreach):
    model = tp.parallelize(nn.Sequential(nn.Linear(2, 1)), mesh, {"0": "row"})
    for parameter, value in ((model[0].weight, mesh.get_local_rank() + 1), (model[0].bias, 2)):
        parameter.grad = torch.zeros_like(parameter)
        parameter.grad.to_local().fill_(value)
    assert torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=foreach).item() == pytest.approx(3)


@pytest.mark.parametrize(("family", "kind"), [("gpt2", dict(foreach=True)), ("qwen3", dict(fused=True))], ids=str)
@pytest.mark.ranks(2, 3)
def test_three_clipped_adam_steps(mesh, family, kind):
    ours, dense = pair(mesh, family)
    for model in (ours, dense):
        train(model, adam(model, **kind), range(3))
    assert_close(tp.full_state_dict(ours), dict(dense.state_dict()))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("family", ["bert", "qwen3"])
def test_accumulation_with_activation_checkpointing(mesh, family, reentrant):
    ours, dense = pair(mesh, family)
    ours.gradient_checkpointing_enable(dict(use_reentrant=reentrant))
    for seed in range(2):
        assert_step_as_dense(ours, dense, batch(seed=seed))


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_autocast_follows_the_accuracy_rule(mesh, family):
    models, results = pair(mesh, family), []
    for model in (*models, copy.deepcopy(models[1]).double()):
        with torch.autocast(DEVICE, torch.bfloat16):
            out = model(**batch())
        out.loss.backward()
        results.append([out.logits, torch.cat([grad.flatten() for grad in gradients(model).values()])])
    assert [tensor.dtype for tensor in results[0]] == [torch.bfloat16, torch.float32]
    for ours, plain, exact in zip(*results):
        assert_accurate(ours.detach(), plain.detach(), exact.detach())


@pytest.mark.parametrize(
    ("family", "backend", "checkpointing"),
    [
        ("bert", "aot_eager", True),
        ("qwen3", "aot_eager", False),
        pytest.param("llama", "inductor", False, marks=pytest.mark.gpu),
    ],
)
@pytest.mark.long
def test_compiles_as_one_graph(mesh, family, backend, checkpointing):
    torch.compiler.reset()
    ours, dense = pair(mesh, family, num_hidden_layers=1, use_cache=False)
    if checkpointing:
        ours.gradient_checkpointing_enable()
    assert_step_as_dense(ours, dense, batch(), torch.compile(ours, backend=backend, fullgraph=True))
    assert all(isinstance(parameter, DTensor) for parameter in ours.parameters())


@pytest.mark.slow
def test_compiled_attention_dropout_replays_eager(mesh):
    torch.compiler.reset()
    model, logits = pair(mesh, "gpt2", attn_pdrop=0.5, resid_pdrop=0.5, num_hidden_layers=1)[0], []
    for call in (model, torch.compile(model, backend="eager")):
        torch.manual_seed(mesh.get_local_rank())
        logits.append(call(**batch()).logits)
    assert_close(*logits)


@pytest.mark.ranks(4)
@pytest.mark.parametrize(("family", "replicated"), [("gpt2", False), ("llama", False), ("bert", True)])
@pytest.mark.long
def test_fsdp2_trains_as_dense_and_keeps_a_tie_of_131_rows(mesh, family, replicated, tmp_path):
    whole = DeviceMesh(
        DEVICE, torch.arange(4).view((2, 1, 2) if replicated else (1, 2, 2)), mesh_dim_names=("copies", "dp", "tp")
    )
    data = whole["copies", "dp"] if replicated else whole["dp"]
    ours, dense = pair(whole["tp"], family)
    for layer in ours.modules():
        if type(layer).__name__ in ours._no_split_modules and "Embeddings" not in type(layer).__name__:
            fully_shard(layer, mesh=data)
    fully_shard(ours, mesh=data)
    half = dist.get_rank() // 2 * 2
    train(ours, adam(ours), range(3), rows=slice(half, half + 2))
    train(dense, adam(dense), range(3))
    assert ours.get_input_embeddings().weight is ours.get_output_embeddings().weight
    with torch.no_grad():
        assert_close(ours(**batch()).logits, dense(**batch()).logits)
    assert_close(tp.full_state_dict(ours), dict(dense.state_dict()))
    tp.save_pretrained(ours, tmp_path)
    assert_close(type(dense).from_pretrained(tmp_path).to(DEVICE).state_dict(), dense.state_dict())

    dcp.save(ours.state_dict(), checkpoint_id=tmp_path / "sharded")
    resumed = pair(mesh, family)[0]
    dcp.load(resumed.state_dict(), checkpoint_id=tmp_path / "sharded")
    assert_close(tp.full_state_dict(resumed), dict(dense.state_dict()))


class Stage(nn.Module):
    """One of a GPT-2's two layers, with what comes before or after it."""

    def __init__(self, model, number):
        super().__init__()
        body = model.transformer
        self.first, self.layer = number == 0, body.h[number]
        self.ends = nn.ModuleList([body.wte, body.wpe] if self.first else [body.ln_f, model.lm_head])

    def forward(self, x):
        if self.first:
            return self.layer(self.ends[0](x) + self.ends[1](torch.arange(x.shape[1], device=x.device)))
        return self.ends[1](self.ends[0](self.layer(x)))


@pytest.mark.ranks(4)
@pytest.mark.skipif(
    0 < torch.cuda.device_count() < 4, reason="ranks that share a GPU use gloo, which cannot send its memory"
)
def test_pipelining_matches_dense(mesh):
    whole = grid("pp", "tp")
    ours, dense = pair(whole["tp"], "gpt2", tie_word_embeddings=False)
    number, ids = whole["pp"].get_local_rank(), batch(rows=4)["input_ids"]

    def loss(logits, target):
        return nn.functional.cross_entropy(logits.flatten(0, 1), target.flatten())

    stage = PipelineStage(Stage(ours, number), number, 2, torch.device(DEVICE), group=whole["pp"].get_group())
    schedule = ScheduleGPipe(stage, 2, loss_fn=loss)
    logits = schedule.step(target=ids) if number else schedule.step(ids)
    expected = dense(ids).logits
    loss(expected, ids).backward()
    if number:
        assert_close(logits, expected)
    assert_close(gradients(Stage(ours, number)), gradients(Stage(dense, number)))


@pytest.mark.ranks(4)
def test_a_group_that_spans_hosts_warns_once(mesh):
    def shard(host):
        group = dist.new_subgroups(2)[0]
        with mock.patch.object(socket, "gethostname", lambda: host), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(2):
                tp.parallelize(build("gpt2"), DeviceMesh.from_group(group, DEVICE))
        return [warning for warning in caught if "spans the hosts" in str(warning.message)]

    assert len(shard(f"node{dist.get_rank() % 2}")) == 1
    assert not shard(f"node{dist.get_rank() // 2}")
