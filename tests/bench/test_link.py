"""The emulated link. `gpu_pass`'s dry run runs a part of this file as its tests phase."""

import pytest
import torch

from bench.common.link import PIECE_WORDS, EmulatedLink
from tests.support.helpers import assert_equal, integers
from tp_triton.schedule import profiles
from tp_triton.timer import time_us

NVLINK = profiles.preset("nvlink", 8)
PIECE = PIECE_WORDS.value
KINDS = ("all_reduce", "all_gather", "reduce_scatter")


def ends(kind, ranks, size, dtype=torch.bfloat16):
    """The source, and what the first rank gets of it."""
    source = integers(size * (ranks if kind == "reduce_scatter" else 1), dtype=dtype, most=100)
    return source, source.repeat(ranks) if kind == "all_gather" else source[:size]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("size", "dtype", "capped"),
    [(1, torch.bfloat16, True), (PIECE + 1, torch.float32, False), (17 * PIECE + 3, torch.bfloat16, True)],
)
def test_it_moves_every_byte_and_no_more(kind, size, dtype, capped):
    source, expected = ends(kind, 3, size, dtype)
    out = source.new_full((len(expected) + 64,), torch.nan)
    EmulatedLink(3, NVLINK).start(kind, out[:-64], source, capped)
    assert_equal(out[:-64], expected)
    assert out[-64:].isnan().all()


def test_it_refuses_what_its_offsets_cannot_reach():
    message = torch.empty(2**30 + 1, dtype=torch.bfloat16, device="meta")
    with pytest.raises(ValueError, match="up to 2 GiB"):
        EmulatedLink(8, NVLINK).run("all_reduce", message)


@pytest.mark.gpu
@pytest.mark.parametrize("capped", [True, False])
@pytest.mark.parametrize(("kind", "us"), list(zip(KINDS, (200, 118, 118))))
def test_it_is_never_faster_than_the_curve(kind, us, capped):
    source, out = ends(kind, 8, 2**24 if kind == "all_reduce" else 2**21)
    link, out = EmulatedLink(8, NVLINK), out.clone()
    assert time_us(lambda: link.start(kind, out, source, capped), "cuda") >= us
