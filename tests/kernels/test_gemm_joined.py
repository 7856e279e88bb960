"""Several weights in one launch, tiles of 96 columns, and matrices with padded rows."""

import pytest
import torch

import tp_triton as tp
from tests.kernels.test_gemm import CONFIGS, HAS_TMA, Field
from tests.support.helpers import DEVICE, assert_equal, assert_exactly_dense, integers, randn
from tp_triton.compute.matmul import PLAIN, matmul
from tp_triton.kernels.config import Config, Problem, cdiv
from tp_triton.kernels.device import card_of
from tp_triton.kernels.epilogue import Epilogue
from tp_triton.kernels.launch import Joined, describe, launch_gemm
from tp_triton.kernels.offline import CARDS
from tp_triton.kernels.pitch import new_matrix
from tp_triton.kernels.tilings import defaults
from tp_triton.verification import reference

BF16, H100 = torch.bfloat16, CARDS["sm90"]
SIDES = [(72, 8, 40), (33, 70), (1, 1, 65)]


def run(a, b, out, epilogue, config, joined=(), b_up=None):
    launch_gemm(a, b, out, epilogue, b_up, describe(a, b, epilogue, b_up, joined), config, 3, joined)


@pytest.mark.parametrize("config", CONFIGS, ids=str)
@pytest.mark.parametrize("widths", SIDES, ids=str)
def test_each_output_gets_its_own_product_and_bias(config, widths):
    field, a = Field(), integers(70, 40, dtype=BF16)
    weights = [field.place(integers(width, 40, dtype=BF16)).T for width in widths]
    biases = [integers(width, dtype=BF16) for width in widths]
    outs = [field.place(a.new_full((70, width), torch.nan)) for width in widths]
    joined = [Joined(b, None, out, bias) for b, out, bias in zip(weights, outs, biases)]
    run(field.place(a), weights[0], outs[0], Epilogue(bias=biases[0]), config, joined[1:])
    assert_equal(outs, [a @ b + bias for b, bias in zip(weights, biases)])
    field.assert_untouched()


@pytest.mark.parametrize("config", CONFIGS, ids=str)
@pytest.mark.parametrize("depths", SIDES, ids=str)
def test_the_terms_of_a_sum_share_one_accumulator(config, depths):
    field = Field()
    terms = [(field.place(integers(70, k, dtype=BF16)), field.place(integers(k, 72, dtype=BF16))) for k in depths]
    out, skip = field.place(randn(70, 72, dtype=BF16)), integers(70, 72, dtype=BF16)
    run(*terms[0], out, Epilogue(residual=skip), config, [Joined(b, a) for a, b in terms[1:]])
    assert_equal(out, skip + sum(a @ b for a, b in terms))
    field.assert_untouched()


def check_rounded_once():
    """In bf16, 256 + 1 is 256."""
    terms = [
        (torch.full((1, 8), value / 8).to(DEVICE, BF16), torch.ones(8, 8).to(DEVICE, BF16)) for value in (256, 1, 1)
    ]
    matmul(*terms[0], out := terms[0][0].new_empty(1, 8), joined=tuple(Joined(b, a) for a, b in terms[1:]))
    assert out.unique().tolist() == [258]


def test_the_sum_is_rounded_once():
    check_rounded_once()


@pytest.mark.fallback
def test_the_fallback_rounds_it_once_too():
    check_rounded_once()


def test_joined_operands_may_be_laid_out_in_any_way():
    a, weights = integers(5, 8), [integers(1, 20)[:, :8].T, integers(8, 6), integers(16, 6)[::2]]
    biases, outs = [None, integers(12)[::2], integers(6)], [a.new_empty(5, len(b.T)) for b in weights]
    matmul(a, weights[0], outs[0], joined=tuple(map(Joined, weights[1:], [None] * 2, outs[1:], biases[1:])))
    assert_equal(outs, [a @ b + (0 if bias is None else bias) for b, bias in zip(weights, biases)])
    lefts = [integers(1, 5).T, integers(6, 5).T, integers(5, 12)[:, ::2]]
    matmul(
        lefts[0],
        weights[0].T,
        out := torch.empty_like(a),
        joined=tuple(Joined(b.T, a) for a, b in zip(lefts[1:], weights[1:])),
    )
    assert_equal(out, sum(left @ b.T for left, b in zip(lefts, weights)))
    with pytest.raises(ValueError, match="up to 3 weights, not 4"):
        matmul(a, weights[1], outs[1], joined=(Joined(weights[1], a),) * 3)


@pytest.mark.parametrize("options", [dict(tma=HAS_TMA), dict(subtiles=6), dict(split_k=2)], ids=str)
def test_a_gated_tile_of_96_columns(options):
    field, a, (gate, up) = Field(), integers(70, 24, dtype=BF16, most=1), integers(2, 200, 24, dtype=BF16, most=1)
    bias, (out, pre, product) = integers(200, dtype=BF16), (field.place(randn(70, 200, dtype=BF16)) for _ in range(3))
    config = Config(**dict(block_m=64, block_n=96, block_k=16, warps=4, stages=2, subtiles=3) | options)
    run(a, gate.T, out, Epilogue("relu", bias, bias, pre=pre, up=product), config, b_up=up.T)
    assert_equal((pre, product, out), (a @ gate.T + bias, a @ up.T + bias, pre.relu() * product))
    field.assert_untouched()
    with pytest.raises(ValueError, match="cannot compute"):
        run(a, gate.T, out, PLAIN, config)


@pytest.mark.parametrize("gated", [False, True])
def test_the_warp_specialised_loop_is_exact(gated):
    """The interpreter runs it as any other loop, so only a Blackwell card tests how the compiler divides it."""
    a, (gate, up) = integers(300, 136, dtype=BF16, most=1), integers(2, 264, 136, dtype=BF16, most=1)
    if a.is_cuda and not card_of(a.device).specialises_warps:
        pytest.skip("needs sm_100 and Triton 3.8")
    config = Config(128, 128, 64, 8, 3, tma=True, warp_specialize=True)
    run(a, gate.T, out := a.new_empty(300, 264), Epilogue("relu"), config, b_up=up.T if gated else None)
    assert_equal(out, (a @ gate.T).relu() * (a @ up.T if gated else 1))


@pytest.mark.parametrize(
    ("fields", "message"), [(dict(warp_specialize=True), "needs tma"), (dict(warp_specialize=1), "true or false")]
)
def test_a_bad_warp_specialisation_is_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        Config(128, 128, 64, 8, 3, **fields)


def filled(problem):
    config = defaults(problem, H100, H100.sms)[0]
    return config.split_k, config.tiles(problem) / (-(-config.tiles(problem) // H100.sms) * H100.sms)


@pytest.mark.parametrize("hidden", [4096, 8192])
def test_the_defaults_fill_the_card_in_one_launch(hidden):
    """A shard of Llama 3 8B on 4 ranks, and of 70B on 8."""
    for tokens in (1, 16, 17, 64, 257, 320, 384):
        split_k, fill = filled(Problem(tokens, 3584, hidden, "bfloat16", "NT", "silu", 2))
        assert split_k == 1 and fill > 0.84, tokens
    for tokens in (1, 16, 17, 64, 65, 128):
        split_k, fill = filled(Problem(tokens, hidden, 3584, "bfloat16", "NT"))
        assert split_k == 1 and fill > 0.96, tokens


# Forward GEMMs of Llama 3 8B on 4 and 8 ranks, and of 70B on 8: the output's widths, K, and whether it is gated.
SHARDS = [
    ((512, 128, 128), 4096, 1),
    ((1024, 128, 128), 8192, 1),
    ((3584,), 4096, 2),
    ((3584,), 8192, 2),
    ((4096,), 3584, 1),
    ((8192,), 3584, 1),
]


@pytest.mark.parametrize("card", CARDS.values(), ids=CARDS)
def test_the_defaults_for_65_to_256_tokens_fill_the_card_and_keep_loads_in_flight(card):
    for tokens in (65, 128, 129, 192, 193, 256):
        for widths, k, ways in SHARDS:
            problem = Problem(tokens, sum(widths), k, "bfloat16", "NT", ways=ways, widths=widths * (len(widths) > 1))
            config = defaults(problem, card, card.sms)[0]
            waves = cdiv(config.tiles(problem), card.sms)
            assert config.tiles(problem) > 2 / 3 * waves * card.sms, (problem, config)
            assert config.shared_bytes(problem, card) >= 72 * 1024, (problem, config)


def test_a_few_tokens_of_q_k_and_v_split_k_by_default():
    a, weights = integers(3, 1024, most=1), [integers(width, 1024, most=1).T for width in (16, 8)]
    outs = [a.new_empty(3, len(b.T)) for b in weights]
    with tp.explain() as trace:
        matmul(a, weights[0], outs[0], joined=(Joined(weights[1], None, outs[1]),))
    assert trace.gemms[0].config.split_k == 2
    assert_equal(outs, [a @ b for b in weights])


@pytest.mark.parametrize("widths", [(136, 8, 264), (130, 7, 129)], ids=str)
def test_split_outputs_without_biases_may_span_several_tiles(widths):
    field, a = Field(), integers(20, 70, dtype=BF16, most=1)
    weights = [field.place(integers(width, 70, dtype=BF16)).T for width in widths]
    outs = [field.place(a.new_full((20, width), torch.nan)) for width in widths]
    joined = [Joined(b, None, out) for b, out in zip(weights, outs)]
    run(a, weights[0], outs[0], PLAIN, Config(32, 64, 16, 4, 2, split_k=4), joined[1:])  # the last split has no K left
    assert_equal(outs, [a @ b for b in weights])
    field.assert_untouched()


@pytest.mark.skipif(not HAS_TMA, reason="only TMA needs padded rows")
@pytest.mark.parametrize(("tokens", "by_tma"), [(256, True), (96, False)])
def test_an_odd_shard_goes_by_tma_where_the_tokens_pay_for_a_copy_of_its_weight(tokens, by_tma):
    dense = reference.MLP(16, 21, "relu", True, True).to(DEVICE, BF16)
    for parameter in dense.parameters():
        parameter.data = integers(*parameter.shape, dtype=BF16, most=1) * (torch.rand_like(parameter) < 0.2)
    ours = tp.ParallelGatedMLP.from_dense(*dense.children(), activation="relu")
    x = integers(tokens, 16, dtype=BF16, most=1) * (torch.rand(tokens, 1, device=DEVICE) < 0.1)
    with tp.explain() as trace:
        assert_exactly_dense(ours, dense, x)
    assert [gemm.problem.aligned for gemm in trace.gemms] == [True, by_tma, by_tma, True, True, True, True]
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda tensor: tensor):
        assert_exactly_dense(ours, dense, x[:70])


def test_only_16_bit_rows_that_tma_would_refuse_are_padded():
    found = [
        new_matrix(randn(1, dtype=dtype), 3, n).stride(0) for dtype, n in [(BF16, 4779), (BF16, 24), (torch.float32, 5)]
    ]
    assert found == [4784, 24, 5]
