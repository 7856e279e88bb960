"""The GEMMs that cuBLAS computes: as right as ours, with one kernel for the epilogue, and replayed."""

import os
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import tp_triton as tp
from tests.compute.test_replay import counting, redraw, worked_out
from tests.support.helpers import DTYPES, assert_as_dense, assert_equal, block_pair, integers, randn
from tp_triton.compute import cublas, fallback, matmul
from tp_triton.compute.operands import Gemm
from tp_triton.kernels import launch
from tp_triton.kernels.epilogue import Epilogue
from tp_triton.kernels.launch import Joined
from tp_triton.verification import runner

BF16 = torch.bfloat16
forced = mock.patch.dict(os.environ, TP_TRITON_GEMM="cublas")


class Ops(TorchDispatchMode):
    """The names of those that compute. The interpreter's own copies are left out."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        name = op.overloadpacket.__name__
        if not op.is_view and name not in ("empty", "new_empty", "_to_copy", "set_", "copy_", "detach"):
            self.names.append(name)
        return op(*arguments, **(keywords or {}))


def case(name, dtype):
    """On small integers, where ReLU is exact."""

    def new(*shape, dtype=dtype):
        return integers(*shape, dtype=dtype, most=1)

    out, wide = new(5, 24), new(5, 24, dtype=torch.float32)
    saved, terms = {"pre": new(5, 24), "up": new(5, 24)}, (Joined(new(3, 24), new(5, 3)),)
    gated = {"b_up": new(8, 24), "epilogue": Epilogue("relu", new(24), new(24))}
    backward = Epilogue("relu", backward=True, d_up=new(5, 24), hidden=new(5, 24), bias_grads=wide[:2], **saved)
    lora = {"low": new(5, 4), "factor": new(4, 24)}
    changes = {
        "plain": {},
        "bias": {"epilogue": Epilogue(bias=new(24))},
        "residual": {"epilogue": Epilogue(residual=new(5, 24))},
        "bias and residual in place": {"epilogue": Epilogue(bias=new(24), residual=out)},
        "activation": {"epilogue": Epilogue("relu", new(24))},
        "saved": {"epilogue": Epilogue("relu", new(24), pre=saved["pre"])},
        "gated": gated,
        "gated and saved": gated | {"epilogue": gated["epilogue"]._replace(**saved)},
        "backward": {"epilogue": backward},
        "outputs": {"joined": (Joined(new(8, 7), None, new(5, 7), new(7)),)},
        "terms": {"joined": terms},
        "lora": {"epilogue": Epilogue(bias=new(24), **lora)},
        "lora, gated and saved": gated
        | {"epilogue": gated["epilogue"]._replace(up_factor=new(4, 24), **lora, **saved)},
        "lora, backward": {"epilogue": backward._replace(**lora)},
        "lora, outputs": {
            "epilogue": Epilogue(**lora),
            "joined": (Joined(new(8, 7), None, new(5, 7), None, new(4, 7)),),
        },
        "lora, terms into fp32": {"out": wide, "joined": terms, "epilogue": Epilogue(**lora)},
        "into fp32": {"out": wide},
        "terms added to fp32 in place": {"out": wide, "joined": terms, "epilogue": Epilogue(residual=wide)},
    }
    return Gemm(new(5, 8), new(8, 24), out, Epilogue())._replace(**changes[name])


@pytest.mark.parametrize(
    ("name", "ops", "passes"),
    [
        ("plain", "mm", 0),
        ("lora", "addmm addmm", 0),
        ("lora, gated and saved", "addmm addmm addmm addmm", 1),
        ("lora, backward", "mm addmm sum", 1),
        ("lora, outputs", "mm addmm mm addmm", 0),
        ("lora, terms into fp32", "mm mm mm", 1),
        ("bias", "addmm", 0),
        ("residual", "addmm", 0),
        ("bias and residual in place", "addmm", 1),
        ("activation", "addmm", 1),
        ("saved", "addmm", 1),
        ("gated", "addmm addmm", 1),
        ("gated and saved", "addmm addmm", 1),
        ("backward", "mm sum", 1),
        ("outputs", "addmm mm", 0),
        ("terms", "mm addmm", 0),
        ("into fp32", "mm", 0),
        ("terms added to fp32 in place", "mm mm", 1),
    ],
)
def test_each_epilogue_is_exact_and_takes_one_pass_at_most(name, ops, passes):
    gemm = case(name, BF16)
    exact = gemm.map(lambda _, tensor: tensor.double())
    fallback.matmul(*exact[:5], exact.joined)
    with Ops() as seen, counting(launch, "launch_finish") as finish:
        cublas.matmul(gemm, 3)
    assert_equal({name: result.double() for name, result in gemm.results().items()}, exact.results())
    assert (seen.names, finish.call_count) == (ops.split(), passes)


def test_a_product_is_not_rounded_on_its_way_into_fp32():
    a, b = torch.tensor([[256.0, 1.0]]).to(randn(1, dtype=BF16)), integers(2, 1, most=0, dtype=BF16) + 1
    for epilogue in (Epilogue(), Epilogue(bias=b.new_zeros(1))):
        cublas.matmul(Gemm(a, b, out := randn(1, 1), epilogue), 3)
        assert out.item() == 257


def test_on_a_gpu_the_operands_are_not_widened_for_that():
    """Meta tensors take the GPU's branch, and PyTorch's own checks of its arguments."""
    gemm = case("into fp32", BF16).map(lambda _, tensor: tensor.to("meta"))
    with counting(torch, "mm") as product:
        cublas.matmul(gemm, 3)
    product.assert_called_once_with(gemm.a, gemm.b, out_dtype=torch.float32, out=gemm.out)


def test_fp16_operands_are_widened_where_pytorch_would_refuse_an_fp32_result():
    gemm = case("into fp32", torch.float16).map(lambda _, tensor: tensor.to("meta"))
    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    try:
        with counting(torch, "mm") as product:
            cublas.matmul(gemm, 3)
    finally:
        torch.backends.cuda.matmul.allow_fp16_accumulation = False
    assert [operand.dtype for operand in product.call_args.args] == [torch.float32] * 2


def test_a_large_fp32_sum_is_added_to_in_pieces():
    a, b, total = integers(8, 300, dtype=BF16).T, integers(8, 24, dtype=BF16), integers(300, 24)
    expected = total + a @ b
    with mock.patch.object(cublas, "_PIECE", 128 * 24), counting(torch, "mm") as products:
        cublas.matmul(Gemm(a, b, total, Epilogue(residual=total)), 3)
    assert_equal(total, expected)
    assert [len(call.kwargs["out"]) for call in products.call_args_list] == [128, 128, 44]


@pytest.mark.parametrize(("dtype", "gated"), list(zip(DTYPES, (True, False, True))))
def test_a_block_is_as_accurate_as_pytorchs(mesh, dtype, gated):
    ours, dense = block_pair(mesh, inner=21, dtype=dtype, gated=gated, chunks=2)
    with forced, mock.patch.object(matmul, "launch_gemm", side_effect=AssertionError):
        assert_as_dense(ours, dense, randn(2, 6, 16, dtype=dtype))


def test_a_block_is_replayed_whole_and_gives_the_same_bits():
    ours, _ = block_pair(None, inner=21, dtype=BF16, gated=True, rope_theta=1e4, num_kv_heads=2)
    with forced:
        for _ in range(3):
            redraw(ours)
            x, dy = randn(2, 2, 3, 16, dtype=BF16)
            infer, train = torch.no_grad()(lambda x=x: ours(x)), lambda x=x, dy=dy: runner.results(ours, x, dy)
            with counting(cublas, "matmul") as gemms:
                found = infer(), train()
        assert not gemms.called
        assert_equal(found, (worked_out(infer), worked_out(train)))


@pytest.mark.parametrize("biased", [False, True])
def test_a_replay_that_was_recorded_on_a_separate_residual_is_right_in_place(biased):
    a, b, bias = integers(5, 8), integers(8, 24), integers(24) * biased
    with forced:
        for in_place in (False, False, True):
            out, other = integers(5, 24), integers(5, 24)
            expected = a @ b + bias + (residual := out if in_place else other)
            matmul.matmul(a, b, out, Epilogue(bias=bias if biased else None, residual=residual))
            assert_equal(out, expected)


def test_an_empty_sum_leaves_the_bias():
    with forced:
        assert_equal(
            tp.linear(randn(3, 0), randn(4, 0), bias := integers(4), activation="relu"), bias.relu().expand(3, 4)
        )
