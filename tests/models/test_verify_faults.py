"""`tp.verify` fails on faults that only a later call shows."""

from contextlib import nullcontext

import pytest
from torch import nn

import tp_triton as tp
from tests.support import faults
from tests.support.helpers import randn
from tp_triton.verification.runner import CALLS


def verified(mesh, **options):
    model = nn.Sequential(nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16)))
    return tp.verify(model.eval(), mesh, randn(6, 16), plan={"0": "mlp"}, options=options)


@pytest.mark.parametrize(("chunks", "explained"), [(1, False), (2, False), (1, True)])
def test_verify_fails_on_backward_replays_that_double_their_results(mesh, chunks, explained):
    with faults.doubled_replays("backward"), tp.explain() if explained else nullcontext() as trace:
        found = verified(mesh, chunks=chunks)
    assert not found and "Its first call matched" in found.cause and "tp-triton check" in found.cause, str(found)
    assert found.errors["output"] < found.limit < max(found.errors.values())
    assert not explained or trace.gemms


@pytest.mark.fallback
@pytest.mark.parametrize("call", range(1, CALLS + 1))
@pytest.mark.parametrize("factor", [2, None])
def test_verify_fails_on_a_gradient_that_is_wrong_in_one_call_on_one_rank(mesh, call, factor):
    with faults.spoiled_gradient("0.0.weight", call, factor, mesh):
        found = verified(mesh)
    assert not found and [name for name, error in found.errors.items() if error > found.limit] == ["0.0.weight.grad"]
    assert (f"call {call} did not" in found.cause) == (call > 1)
