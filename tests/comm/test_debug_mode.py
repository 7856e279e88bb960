"""`TP_TRITON_DEBUG=1` names the ranks that differ, on every rank, where they would otherwise hang or drift."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

import tp_triton as tp
from tests.support.helpers import DEVICE, assert_as_dense, block_pair, mlp_pair, randn

pytestmark = pytest.mark.fallback
debug = mock.patch.dict(os.environ, {"TP_TRITON_DEBUG": "1"})


@pytest.mark.ranks(3)
def test_each_kind_of_disagreement(mesh):
    (mlp, _), odd, x = mlp_pair(mesh), mesh.get_local_rank() == 2, randn(6, 16)
    chunked, _ = mlp_pair(mesh, chunks=2 + odd)
    with debug:
        for subject, call in [
            ("shape", lambda: mlp(x[odd:])),
            ("chunks", lambda: chunked(x)),
            ("checksum of the input", lambda: mlp(x + odd)),
            ("which call comes next", lambda: mlp.fc1(x) if odd else mlp(x)),
        ]:
            with pytest.raises(ValueError, match=f"disagree on .*{subject}.*rank 0, 1: .*; rank 2: "):
                call()


@pytest.mark.parametrize(
    "name", ["norm1.weight", "norm2.bias", "attn.k_proj.weight", "attn.o_proj.bias", "mlp.fc2.bias"]
)
@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_a_replicated_weight_that_has_drifted(mesh, name, sequence_parallel):
    ours, dense = block_pair(mesh, num_kv_heads=1, sequence_parallel=sequence_parallel)
    with debug:
        assert_as_dense(ours, dense, x := randn(2, 4, 16))
        with torch.no_grad():
            ours.get_parameter(name).to_local().add_(1e-3 * mesh.get_local_rank())
        with pytest.raises(ValueError, match=r"disagree on the checksum of (?!the input)"):
            ours(x)


def test_inputs_that_no_op_is_given_whole(mesh):
    rank, x, ids = mesh.get_local_rank(), randn(1, 4, 16), torch.arange(4, device=DEVICE)
    embedding, block = tp.VocabParallelEmbedding(9, 16, mesh=mesh), block_pair(mesh, rope_theta=1e4)[0]
    with debug:
        for subject, call in [
            ("the ids", lambda: embedding(ids + rank)),
            ("the input in split_sequence", lambda: tp.split_sequence(x + rank, mesh)),
            ("attention_mask", lambda: block(x, (ids >= rank)[None])),
            ("position_ids", lambda: block.attn(x, position_ids=ids + rank)),
        ]:
            with pytest.raises(ValueError, match=f"disagree on the checksum of {subject}"):
                call()


@pytest.mark.ranks(4)
def test_a_rank_that_never_arrives_is_named(mesh):
    group = dist.new_group()  # its own, since this one will be out of step
    mlp = tp.ParallelMLP(4, mesh=DeviceMesh.from_group(group, DEVICE))
    if mesh.get_local_rank() == 0:
        patience = mock.patch.dict(os.environ, {"TP_TRITON_DEBUG_TIMEOUT": "0.2"})
        with debug, patience, pytest.raises(RuntimeError, match=r"ranks \[1, 2, 3\] did not reach an MLP within 0.2 s"):
            mlp(randn(2, 4))
    dist.destroy_process_group(group)
