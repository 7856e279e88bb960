"""What `mesh="auto"` does on GPUs, through stand-ins. The examples' tests run it on real ranks."""

import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import tp_triton as tp
from tests.support.helpers import assert_equal
from tests.support.models import build, wait
from tests.support.ranks import DEVICE
from tp_triton.comm import world


@pytest.mark.parametrize(("gpus", "chosen"), [(4, 3), (1, 0), (2, None)])
def test_a_rank_takes_its_own_gpu_before_the_group_starts(gpus, chosen):
    calls = mock.Mock()
    calls.dist.is_initialized.return_value = False
    calls.torch.cuda.device_count.return_value = gpus
    with (
        mock.patch.dict(os.environ, WORLD_SIZE="8", LOCAL_WORLD_SIZE="4", LOCAL_RANK="3"),
        mock.patch.multiple(world, torch=calls.torch, dist=calls.dist, DeviceMesh=calls.mesh, atexit=calls.atexit),
    ):
        if chosen is None:
            with pytest.raises(ValueError, match="4 ranks and 2 GPUs"):
                world.mesh()
            return
        world.mesh()
    assert [call for call in calls.mock_calls if call.args] == [
        mock.call.torch.cuda.set_device(chosen),
        mock.call.dist.init_process_group("cpu:gloo,cuda:nccl"),
        mock.call.atexit.register(world._end),
        mock.call.mesh.from_group(calls.dist.group.WORLD, "cuda"),
    ]


@pytest.mark.fallback
def test_without_torchrun_the_model_is_on_one_device(tmp_path):
    (dense := build("gpt2")).save_pretrained(tmp_path)
    model = tp.from_pretrained(tmp_path)
    assert model.device.type == DEVICE and not torch.distributed.is_initialized()
    assert_equal(tp.full_state_dict(model), dict(dense.state_dict()))
    with pytest.raises(TypeError, match="mesh must be a DeviceMesh"):
        tp.from_pretrained(tmp_path, "cuda")


def test_at_exit_the_group_is_destroyed_only_if_every_rank_ends(mesh):
    with mock.patch.object(world.dist, "destroy_process_group") as destroy:
        with mock.patch.object(world.dist, "group", SimpleNamespace(WORLD=mesh.get_group())):
            if mesh.get_local_rank() == 1:
                with mock.patch.object(world, "_EXIT_PATIENCE_SECONDS", 0):
                    world._end()
            assert not destroy.called
            wait(mesh)
            world._end()
        assert destroy.call_count == 1
