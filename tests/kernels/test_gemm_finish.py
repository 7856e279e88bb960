"""`finish` as the one pass after cuBLAS's products. Small integers and ReLU make every result exact."""

import pytest
import torch

from tests.kernels.test_gemm import Field
from tests.support.helpers import assert_equal, integers
from tp_triton.kernels.epilogue import Epilogue
from tp_triton.kernels.launch import launch_finish

BF16 = torch.bfloat16
# The small tile, then the interpreter's large one: with whole vectors, a ragged last tile, and rows that allow none.
CASES = pytest.mark.parametrize(
    ("shape", "how"),
    [((20, 136), "aligned"), ((70, 136), "aligned"), ((70, 133), "aligned"), ((70, 133), "packed")],
    ids=str,
)


@CASES
@pytest.mark.parametrize("biased", [False, True])
def test_products_may_lie_where_the_pre_activations_are_saved(shape, how, biased):
    field, (gate, up) = Field(), integers(2, *shape, dtype=BF16)
    biases = integers(2, shape[1], dtype=BF16) * biased
    pre, saved_up, out = (field.place(value, how) for value in (gate, up, gate * torch.nan))
    epilogue = Epilogue("relu", *(biases if biased else ()), pre=pre, up=saved_up)
    launch_finish(pre[None], saved_up[None], out, epilogue, BF16)
    assert_equal((pre, saved_up, out), (gate + biases[0], up + biases[1], pre.relu() * saved_up))
    field.assert_untouched()


@CASES
@pytest.mark.parametrize("sms", [None, 1])
def test_the_product_may_lie_in_the_output(shape, how, sms):
    field, (product, residual) = Field(), integers(2, *shape, dtype=BF16)
    out, pre = field.place(product, how), field.place(product * torch.nan, how)
    launch_finish(out[None], None, out, Epilogue("relu", residual=field.place(residual, how), pre=pre), BF16, sms)
    assert_equal((pre, out), (product, product.relu() + residual))
    field.assert_untouched()


def test_a_product_elsewhere_in_the_same_storage_is_still_saved():
    both = integers(2, 5, 16, dtype=BF16)
    launch_finish(both[:1], None, torch.empty_like(both[0]), Epilogue("relu", pre=both[1]), BF16)
    assert_equal(both[1], both[0])


@CASES
@pytest.mark.parametrize("dtype", [BF16, torch.float32])
def test_backward_in_place_or_from_fp32(shape, how, dtype):
    field, (grad, pre, up) = Field(), integers(3, *shape, dtype=BF16)
    product, sums = field.place(grad.to(dtype), how), grad.new_empty(2, shape[1], dtype=torch.float32)
    out, d_up, hidden = (field.place(grad * torch.nan, how) for _ in range(3))
    out = product if dtype == BF16 else out
    saved = dict(pre=field.place(pre, how), up=field.place(up, how))
    epilogue = Epilogue("relu", **saved, backward=True, d_up=d_up, hidden=hidden, bias_grads=sums)
    launch_finish(product[None], None, out, epilogue, BF16)
    assert_equal((out, d_up, hidden), (grad * up * (pre > 0), grad * pre.relu(), pre.relu() * up))
    assert_equal(sums, torch.stack([out, d_up]).float().sum(1))
    field.assert_untouched()
