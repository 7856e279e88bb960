"""The kernels alone, against float64. Operands lie in fields of NaN, which show any read or write outside them."""

from contextlib import contextmanager

import pytest
import torch
import triton
import triton.language as tl
from hypothesis import given
from hypothesis import strategies as st

import tp_triton as tp
from tests.support.helpers import DEVICE, DTYPES, assert_accurate, assert_equal, integers, randn
from tp_triton.compute import fallback
from tp_triton.compute.backend import TRITON
from tp_triton.compute.matmul import matmul
from tp_triton.kernels.activation import ACTIVATIONS
from tp_triton.kernels.config import Config
from tp_triton.kernels.epilogue import Epilogue
from tp_triton.kernels.launch import MAX_SIZE, describe, launch_gemm
from tp_triton.verification import rounding

HAS_TMA = DEVICE == "cpu" or torch.cuda.get_device_capability()[0] >= 9
CONFIGS = [
    Config(64, 64, 32, 4, 3, subtiles=4, group_m=2, tma=HAS_TMA),
    Config(32, 32, 32, 4, 2, subtiles=2, group_m=3),
    Config(32, 64, 16, 4, 2, split_k=3),
    Config(64, 32, 32, 4, 2, subtiles=2, split_k=2, tma=HAS_TMA),
]
PLACINGS = ["aligned", "transposed", "offset", "strided"]


class Field:
    """Places matrices inside larger buffers of NaN."""

    def __init__(self):
        self.placed = []

    def place(self, value, how="aligned"):
        if how == "transposed":
            return self.place(value.T).T
        rows, columns = value.shape
        if how == "packed":
            buffer = value.new_full((rows * columns + 64,), torch.nan)
            view = buffer[32:-32].view(rows, columns)
        else:
            step, start = 2 if how == "strided" else 1, 9 if how == "offset" else 8
            buffer = value.new_full((rows + 2, (columns * step + 32) // 8 * 8), torch.nan)
            view = buffer[1:-1, start : start + columns * step : step]
        self.placed.append((buffer, view))
        return view.copy_(value)

    def assert_untouched(self):
        for buffer, view in self.placed:
            view.fill_(torch.nan)
            assert buffer.isnan().all()


def run(a, b, out, epilogue, b_up, config):
    launch_gemm(a, b, out, epilogue, b_up, describe(a, b, epilogue, b_up), config, sms=3)


@pytest.mark.parametrize("config", CONFIGS, ids=str)
@pytest.mark.parametrize("dtype", DTYPES)
def test_small_integers_are_exact_in_every_layout(config, dtype):
    a, b = integers(131, 50, dtype=dtype), integers(50, 72, dtype=dtype)
    for left, right in [(0, 1), (0, 0), (1, 0), (1, 1), (2, 3)]:
        field = Field()
        out = field.place(a.new_full((131, 72), torch.nan), PLACINGS[right])
        run(field.place(a, PLACINGS[left]), field.place(b, PLACINGS[right]), out, Epilogue(), None, config)
        assert_equal(out.double(), a.double() @ b.double())
        field.assert_untouched()


sizes = st.integers(1, 12).map(lambda size: 8 * size) | st.integers(1, 100)


@given(
    shape=st.tuples(sizes, sizes, sizes),
    placings=st.tuples(*[st.sampled_from(PLACINGS)] * 3),
    flags=st.tuples(*[st.booleans()] * 4),
    activation=st.sampled_from(ACTIVATIONS),
    dtype=st.sampled_from(DTYPES),
    config=st.sampled_from(CONFIGS),
)
def test_any_epilogue_on_any_operands(shape, placings, flags, activation, dtype, config):
    (m, n, k), (backward, gated, biased, extra) = shape, flags
    torch.manual_seed(m * n * k)
    a, b, b_up = randn(m, k, dtype=dtype), *(randn(2, k, n) / k**0.5).to(dtype)
    pre, up, residual = randn(3, m, n, dtype=dtype)
    biases = randn(n, 2, dtype=dtype)

    def results(launch, dtype):
        field, written = Field(), {}

        def given(value, how="packed"):
            return field.place(value.to(dtype), how)

        def blank(name, how="packed"):
            return written.setdefault(name, given(torch.full_like(pre, torch.nan), how))

        if backward:
            parts = dict(pre=given(pre), backward=True) | (dict(up=given(up), d_up=blank("d_up")) if gated else {})
            parts |= dict(hidden=blank("hidden")) if extra else {}
            if biased:
                sums = a.new_empty(1 + gated, n, dtype=torch.promote_types(dtype, torch.float32))
                parts["bias_grads"] = written["sums"] = sums
        else:
            parts = dict(zip(["bias", "up_bias"], given(biases).T)) if biased else {}
            parts |= dict(residual=given(residual, placings[0])) if extra else {}
            parts |= {name: blank(name) for name in ["pre", "up"][: 1 + gated]}
        second = given(b_up, placings[1]) if gated and not backward else None
        launch(
            given(a, placings[0]),
            given(b, placings[1]),
            blank("out", placings[2]),
            Epilogue(activation, **parts),
            second,
        )
        written = {name: tensor.clone() for name, tensor in written.items()}
        field.assert_untouched()
        return written

    ours = results(lambda *arguments: run(*arguments, config), dtype)
    plain, exact = results(fallback.matmul, dtype), results(fallback.matmul, torch.float64)
    for name in exact:  # a few elements can all be near zero by chance, so they count against the data's size
        verdict = rounding.judge(ours[name], plain[name], exact[name], dtype, scale=0.5)
        assert verdict.passed, (name, verdict)


def through(activation, values, dtype):
    x = torch.tensor(values, dtype=dtype, device=DEVICE)[:, None].requires_grad_()
    y = tp.linear(x, x.new_ones(1, 1), activation=activation)
    return y[:, 0], torch.autograd.grad(y.sum(), x)[0][:, 0]


@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_extreme_pre_activations(activation, dtype):
    value, slope = through(activation, [-6e4, -300, 12, 300, 6e4, torch.nan], dtype)
    assert_equal(value, value.new_tensor([0, 0, 12, 300, 6e4, torch.nan]))
    assert_equal(slope, value.new_tensor([0, 0, 1, 1, 1, torch.nan]))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_nan_and_infinity_come_through(activation):
    value, _ = through(activation, [torch.nan, torch.inf], torch.float16)
    assert_equal(value, value.new_tensor([torch.nan, torch.inf]))


@pytest.mark.parametrize(("activation", "expected"), [("gelu", -0.0093608), ("gelu_tanh", -0.0088876)])
def test_the_two_gelus_differ(activation, expected):
    assert through(activation, [-2.7], torch.float32)[0].item() == pytest.approx(expected, abs=2e-7)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_cheap_formulas_are_within_a_rounding_of_fp16_everywhere(activation):
    values = torch.linspace(-20, 20, 1601).half().tolist()
    x = torch.tensor(values, dtype=torch.float64, device=DEVICE, requires_grad=True)
    y = fallback.activate(x, activation)
    for ours, exact in zip(through(activation, values, torch.float16), (y, *torch.autograd.grad(y.sum(), x))):
        torch.testing.assert_close(ours.double(), exact, rtol=2**-11, atol=3e-6)


def test_offsets_have_64_bits():
    x = torch.empty(2**31 + 16, dtype=torch.float16, device=DEVICE).as_strided((3, 16), (2**30, 1))
    x.copy_(torch.tensor([[1.0], [2.0], [3.0]]))
    assert tp.linear(x, x.new_ones(1, 16)).flatten().tolist() == [16, 32, 48]
    out = x.new_empty(3, 8)
    run(x, x.new_ones(16, 8), out, Epilogue(), None, CONFIGS[0])
    assert out[:, 0].tolist() == [16, 32, 48]


def test_a_side_past_the_limit_is_refused():
    a = torch.ones(1, 1, device=DEVICE).expand(MAX_SIZE + 1, 1)
    with pytest.raises(ValueError, match=f"limit of {MAX_SIZE}"):
        describe(a, a[:1], Epilogue())


@pytest.mark.parametrize(("k", "offset", "aligned"), [(512, 0, True), (511, 0, False), (512, 1, False)])
def test_operands_that_tma_refuses_take_the_pointer_path(k, offset, aligned):
    x = randn(70 * k + offset, dtype=torch.bfloat16)[offset:].view(70, k)
    weight = randn(24, k, dtype=torch.bfloat16)
    with tp.explain() as trace:
        y = tp.linear(x, weight)
    assert (trace.gemms[0].backend, trace.gemms[0].config.tma) == (TRITON.name, aligned and HAS_TMA)
    assert_accurate(y, x @ weight.T, x.double() @ weight.double().T)


@pytest.mark.parametrize("rows", [32, 128])
def test_marks_beside_a_ragged_output_survive(rows):
    a, b = integers(rows, 16, dtype=torch.bfloat16), integers(470, 16, dtype=torch.bfloat16).T
    buffer = a.new_full((rows, 512), 99)
    matmul(a, b, buffer[:, :470])
    assert_equal(buffer, torch.cat([a @ b, a.new_full((rows, 42), 99)], 1))


@contextmanager
def tf32():
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")


def test_no_tf32_unless_torch_allows_it():
    x = torch.full((16, 16), 1 + 2**-12, device=DEVICE)
    assert_equal(tp.linear(x, torch.eye(16, device=DEVICE)), x)
    assert describe(x, x, Epilogue()).dtype == "float32"
    with tf32():
        assert describe(x, x, Epilogue()).dtype == "tf32"


@triton.jit
def _bare_tf32(x, out):
    offsets = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    tl.store(out + offsets, tl.dot(tl.load(x + offsets), tl.load(x + offsets), input_precision="tf32"))


def test_a_bare_tf32_product_truncates():
    x = torch.eye(16, device=DEVICE) * (1 + 2**-10 - 2**-20)
    _bare_tf32[(1,)](x, out := torch.empty_like(x))
    assert_equal(out, torch.eye(16, device=DEVICE))


@pytest.mark.parametrize("operand", ["a", "b", "b_up"])
def test_tf32_operands_are_rounded_to_nearest(operand):
    step = 2**-10
    pairs = [
        (1 + 0.49 * step, 1),
        (1 + 0.51 * step, 1 + step),
        (-1 - 0.75 * step, -1 - step),
        (2 - step / 4, 2),
        (0, 0),
    ]
    given, rounded = torch.tensor([*pairs, (torch.inf,) * 2, (-torch.inf,) * 2], device=DEVICE).T
    # The GPU's own NaN and its negative, which would carry, and one that truncation would make infinite.
    nans = torch.tensor([0x7FFFFFFF, -1, 0x7F800001], dtype=torch.int32, device=DEVICE).view(torch.float32)
    given, rounded = torch.cat([given, nans]), torch.cat([rounded, nans])
    a, b, b_up = torch.ones(3, 1, 10, device=DEVICE)
    {"a": a, "b": b, "b_up": b_up}[operand].copy_(given)
    with tf32():
        matmul(a.T, b, out := a.new_empty(10, 10), Epilogue(), b_up)
    assert_equal(out.diagonal(), rounded**2 if operand == "a" else rounded)  # `a` is in both products


def test_tf32_products_are_not_biased():
    a, b = randn(64, 256).abs(), randn(256, 64).abs()
    with tf32():
        matmul(a, b, out := a.new_empty(64, 64))
    assert abs((out / (a.double() @ b.double())).mean() - 1) < 2e-5  # truncation makes them 7e-4 small


def test_a_small_batch_splits_k_and_gives_the_same_bits():
    x, weight = randn(1, 2048, dtype=torch.bfloat16), randn(24, 2048, dtype=torch.bfloat16)
    with tp.explain() as trace:
        first, second = (tp.linear(x, weight, activation="silu") for _ in range(2))
    assert trace.gemms[0].config.split_k > 1
    assert_equal(first, second)
    assert_accurate(first, *(fallback.activate(x.to(d) @ weight.to(d).T, "silu") for d in (x.dtype, torch.float64)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("rows", [3, 70])
def test_the_defaults_beside_a_transfer_are_exact(dtype, rows):
    a, (gate, up) = integers(rows, 48, dtype=dtype, most=1), integers(2, 48, 272, dtype=dtype, most=1)
    matmul(a, gate, out := a.new_empty(rows, 272), Epilogue("relu"), up, spare_sms=1)
    assert_equal(out, (a @ gate).relu() * (a @ up))


def test_gate_and_up_may_be_laid_out_differently():
    a, gate, up = integers(5, 8), integers(8, 12), integers(12, 8).T
    matmul(a, gate, out := a.new_empty(5, 12), Epilogue("relu"), up)
    assert_equal(out, (a @ gate).relu() * (a @ up))


@pytest.mark.parametrize("centre", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(300, 50), (3, 2500)])
def test_add_and_norm(centre, dtype, shape):
    tensors = [*(randn(4, *shape) + 1).to(dtype), *randn(2, shape[1], dtype=dtype)]

    def with_torch(dtype):
        x, branch, d_out, d_skip, weight, bias = (t.to(dtype).detach().requires_grad_() for t in tensors)
        total, norm = x + branch, torch.layer_norm if centre else torch.rms_norm
        out = norm(total, shape[1:], weight, eps=1e-5) + bias
        return [total, out, *torch.autograd.grad([out, total], [x, weight, bias], [d_out, d_skip])]

    field = Field()
    x, branch, d_out, d_skip, total, out, dx = (field.place(tensors[i % 4], "packed") for i in range(7))
    TRITON.norm(x, *tensors[4:], out, 1e-5, centre, branch, total)
    sums = [field.place(tensors[4][None], "packed")[0] for _ in range(2)]
    TRITON.norm_backward(d_out, total, tensors[4], d_skip, dx, sums, 1e-5, centre)
    for found in zip([total, out, dx, *sums], with_torch(dtype), with_torch(torch.float64)):
        assert_accurate(*found)
    field.assert_untouched()


@triton.jit
def _round_trip(source, narrow, wide, SIZE: tl.constexpr):
    offsets = tl.arange(0, SIZE)
    value = tl.load(source + offsets).to(tl.bfloat16)
    tl.store(narrow + offsets, value)
    tl.store(wide + offsets, value.to(tl.float32))


def test_bf16_casts_round_as_torch_does():
    edges = [1 + 2**-8, 1 + 3 * 2**-8, 255.9, 3.4e38, -torch.inf, torch.nan, 0.0, -2.0]  # ties, a carry, overflow
    x = torch.cat([randn(120), torch.tensor(edges, device=DEVICE)])
    _round_trip[(1,)](x, narrow := torch.empty_like(x).bfloat16(), wide := torch.empty_like(x), 128)
    assert_equal((narrow, wide), (x.bfloat16(), x.bfloat16().float()))
