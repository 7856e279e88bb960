import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

import tp_triton as tp
from tests.support.helpers import DEVICE, assert_equal, from_all_ranks
from tp_triton.compute import fallback
from tp_triton.ops.attention import attend


def agreement(mask, mesh):
    first, second = from_all_ranks(mask != 0, mesh)
    return (first == second).float().mean().item()


@pytest.mark.parametrize("apart", [False, True])
@pytest.mark.parametrize("sharded", [False, True])
def test_masks_agree_differ_and_replay(mesh, apart, sharded):
    layer = tp.Dropout(0.5, mesh=mesh, sharded=sharded)
    x = torch.ones(50, 100, device=DEVICE, requires_grad=True)
    torch.manual_seed(apart * mesh.get_local_rank())
    y = checkpoint(lambda x: layer(x).square(), x, use_reentrant=False)
    y.sum().backward()
    assert set(y.unique().tolist()) == {0, 4}
    assert_equal(x.grad, 2 * y.detach())
    assert agreement(y, mesh) == (pytest.approx(0.5, abs=0.03) if sharded else 1)
    assert ((layer(x) != 0) == (y != 0)).float().mean().item() == pytest.approx(0.5, abs=0.03)
    assert layer.eval()(x) is x


@pytest.mark.fallback
@pytest.mark.parametrize("sharded", [False, True])
def test_the_fallback_does_the_same(mesh, sharded):
    test_masks_agree_differ_and_replay(mesh, False, sharded)
    test_masks_agree_differ_and_replay(mesh, True, sharded)


def test_the_fallback_draws_on_its_generators_device():
    """CUDA refuses a CPU generator. Meta stands for it here, and would take any."""
    devices = []

    class Draws(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if generator := (kwargs or {}).get("generator"):
                devices.append((generator.device.type, result.device.type))
            return result

    x = torch.ones(8, device="meta")
    with Draws():
        fallback.dropout(x, torch.empty_like(x), torch.tensor([7]), 0.5, 2.0)
    assert devices == [("cpu", "cpu")]


@pytest.mark.parametrize("p", [0.1, 1.0])
def test_the_share_dropped(mesh, p):
    y = tp.Dropout(p, mesh=mesh)(torch.ones(9001, device=DEVICE))
    assert (y == 0).float().mean().item() == pytest.approx(p, abs=0.01)


def test_heads_on_ranks_seeded_alike_drop_differently_and_stay_in_step(mesh):
    q = torch.zeros(1, 1, 64, 64, device=DEVICE)
    weights = attend(q, q, torch.eye(64, device=DEVICE)[None, None], None, 0.5, False, mesh.get_local_rank())
    assert agreement(weights, mesh) == pytest.approx(0.5, abs=0.03)
    assert_equal(*from_all_ranks(torch.rand(4, device=DEVICE), mesh))
