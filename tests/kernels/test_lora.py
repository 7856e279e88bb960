"""LoRA's term in the GEMM, the packing of its factors, and its thin products under dropout."""

import pytest
import torch

from tests.kernels.test_gemm import HAS_TMA, Field
from tests.kernels.test_gemm_joined import run
from tests.support.helpers import DEVICE, assert_equal, integers
from tp_triton.compute import fallback
from tp_triton.compute.matmul import matmul
from tp_triton.compute.operands import new_factors
from tp_triton.kernels.config import Config
from tp_triton.kernels.epilogue import Epilogue
from tp_triton.kernels.launch import Joined, describe
from tp_triton.kernels.lora import MASK_STEPS, Factors, Mask, launch_masked, launch_pack

BF16 = torch.bfloat16
CONFIGS = [Config(64, 64, 16, 4, 2, tma=HAS_TMA), Config(64, 64, 32, 4, 2, 2), Config(64, 64, 16, 4, 2, split_k=3)]


def ones(*shape):
    return integers(*shape, dtype=BF16, most=1)


def factors(rank, widths, by_columns):
    room = new_factors(ones(1), len(widths), rank, max(widths), by_columns).fill_(torch.nan)
    return [place[:, :width].copy_(ones(rank, width)) for place, width in zip(room, widths)]


@pytest.mark.parametrize("config", CONFIGS, ids=str)
def test_each_output_gains_its_own_factor(config):
    field, a, low, widths = Field(), ones(70, 24), ones(70, 40), (72, 8, 40)
    weights, parts = [ones(width, 24).T for width in widths], factors(40, widths, True)
    outs = [field.place(a.new_full((70, width), torch.nan)) for width in widths]
    joined = [Joined(b, None, out, None, factor) for b, out, factor in zip(weights, outs, parts)]
    epilogue = Epilogue(low=low, factor=parts[0])
    assert describe(a, weights[0], epilogue, None, joined[1:]).aligned
    run(a, weights[0], outs[0], epilogue, config, joined[1:])
    assert_equal(outs, [a @ b + low @ factor for b, factor in zip(weights, parts)])
    field.assert_untouched()


@pytest.mark.parametrize("config", CONFIGS, ids=str)
@pytest.mark.parametrize("depths", [(24, 8, 40), (0,)], ids=str)
def test_it_follows_the_terms_of_a_sum(config, depths):
    terms, low, (factor,) = [(ones(70, k), ones(k, 72)) for k in depths], ones(70, 16), factors(16, [72], False)
    out = low.new_empty(70, 72)
    run(*terms[0], out, Epilogue(low=low, factor=factor), config, [Joined(b, a) for a, b in terms[1:]])
    assert_equal(out, low @ factor + sum(a @ b for a, b in terms))


@pytest.mark.parametrize("config", [*CONFIGS, Config(64, 96, 16, 4, 2, 3, tma=HAS_TMA)], ids=str)
def test_gate_and_up_gain_theirs_before_the_activation(config):
    a, low, (gate, up), (first, second) = ones(20, 24), ones(20, 32), ones(2, 104, 24), factors(32, [104] * 2, True)
    out, pre, product = a.new_empty(3, 20, 104)
    epilogue = Epilogue("relu", pre=pre, up=product, low=low, factor=first, up_factor=second)
    run(a, gate.T, out, epilogue, config, b_up=up.T)
    assert_equal((pre, product, out), (a @ gate.T + low @ first, a @ up.T + low @ second, pre.relu() * product))


def test_its_operands_may_be_laid_out_in_any_way():
    a, low, weights = integers(5, 8), integers(3, 5).T, [integers(6, 8).T, integers(7, 8).T]
    parts, outs = [integers(3, 12)[:, ::2], integers(7, 3).T], [a.new_empty(5, 6), a.new_empty(5, 7)]
    joined = (Joined(weights[1], None, outs[1], None, parts[1]),)
    matmul(a, weights[0], outs[0], Epilogue(low=low, factor=parts[0]), joined=joined)
    assert_equal(outs, [a @ b + low @ factor for b, factor in zip(weights, parts)])


@pytest.mark.parametrize("pack", [launch_pack, fallback.pack])
def test_factors_are_stacked_and_laid_along_a_diagonal(pack):
    (a, b), (other_a, other_b) = ((integers(rank, 70), integers(width, rank)) for rank, width in ((3, 66), (17, 5)))
    layers = [Factors(a, b, 66, 0, 2.0), Factors(None, None, 9), Factors(other_a.to(BF16), other_b, 5, 16, 1.0, 0.5)]
    stacked, diagonal = (torch.full(shape, torch.nan, dtype=BF16, device=DEVICE) for shape in ((70, 48), (3, 66, 48)))
    pack(stacked.T, diagonal, layers)
    rows, blocks = torch.zeros_like(stacked.T), torch.zeros_like(diagonal)
    rows[:3], rows[16:33], blocks[0, :, :3], blocks[2, :5, 16:33] = 2 * a, other_a, b, other_b / 2
    blocks[1, 9:] = blocks[2, 5:] = torch.nan  # past a layer's width
    assert_equal((stacked.T, diagonal), (rows, blocks))


def mask_of(places, seed=2**40 + 7, stream=0, p=0.25):
    return Mask(torch.tensor([seed], device=DEVICE), places.to(DEVICE), stream, round(p * MASK_STEPS))


@pytest.mark.parametrize("masked", [launch_masked, fallback.masked])
@pytest.mark.parametrize(("rank", "dtype"), [(3, torch.float32), (70, BF16)])
def test_the_three_thin_products_apply_one_mask(masked, rank, dtype):
    wide, low, a = (ones(*shape).to(dtype) for shape in ((35, 43), (35, rank), (rank, 43)))
    keep = fallback.kept(mask := mask_of(torch.randperm(35), stream=5), 43)
    expected = {"low": (wide * keep) @ a.T, "a": low.T @ (wide * keep), "wide": wide + (low @ a) * keep}
    for result, value in expected.items():
        given = {"wide": wide.clone(), "low": low.clone(), "a": a.clone()}
        masked(*given.values(), mask, result)
        assert_equal(given[result], value)


def test_a_mask_has_its_rate_goes_by_a_tokens_place_and_is_independent_of_the_others():
    places = torch.arange(256)
    keep = fallback.kept(mask_of(places), 256)
    assert_equal(fallback.kept(mask_of(places.flip(0)), 256), keep.flip(0))
    others = [fallback.kept(mask_of(places, **change), 256) for change in (dict(stream=1), dict(seed=7))]
    assert abs(keep.float().mean() - 0.75) < 0.01  # six standard deviations
    for other in (*others, keep.roll(1, 0), keep.roll(1, 1), keep.roll(8, 1)):
        assert abs((keep & other).float().mean() - 0.75**2) < 0.012
    assert fallback.kept(mask_of(places, p=0), 9).all() and not fallback.kept(mask_of(places, p=1), 9).any()
