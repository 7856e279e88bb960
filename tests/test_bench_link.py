"""The emulated link. The GPU pass's rehearsal runs this file as its tests phase."""

import pytest
import torch

from bench.link import EmulatedLink
from tests.helpers import assert_equal, integers
from tp_triton.schedule import profiles
from tp_triton.tuning.timer import time_us

NVLINK = profiles.preset("nvlink", 8)


@pytest.mark.parametrize("size", [1, 70_001, 1_400_003])
def test_it_moves_every_byte_and_no_more(size):
    source = integers(size, dtype=torch.bfloat16, most=100)
    out = source.new_full((size + 64,), torch.nan)
    EmulatedLink(None, NVLINK).run("all_reduce", out[:size], source)
    assert_equal(out[:size], source)
    assert out[size:].isnan().all()


def test_it_refuses_what_it_cannot_emulate():
    message = integers(8, dtype=torch.bfloat16)
    with pytest.raises(ValueError, match="no all_gather"):
        EmulatedLink(None, NVLINK).run("all_gather", message)


@pytest.mark.gpu
def test_it_is_never_faster_than_the_curve():
    message, link = integers(2**24, dtype=torch.bfloat16), EmulatedLink(None, NVLINK)
    assert time_us(lambda: link.run("all_reduce", message), "cuda") >= 219
