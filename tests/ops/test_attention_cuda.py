"""What the attention core hands to PyTorch on CUDA: against stand-ins of its fused kernels, and on a GPU."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from tp_triton.ops import attention

SDPA = F.scaled_dot_product_attention


def fused_kernel(q, k, v, mask, p, causal, enable_gqa=False):
    """Has the faults of all the fused kernels at once, and raises where PyTorch would store the scores."""
    assert k.shape[1] == q.shape[1] or (mask is None and q.dtype == torch.bfloat16), "grouped heads"
    if mask is None:
        return SDPA(q, k, v, None, p, causal, enable_gqa=enable_gqa)
    assert mask.shape[-1] == k.shape[2] and mask.stride(-1) == 1, "the mask's stride"
    bias = torch.where(mask, 0.0, -torch.inf) if mask.dtype == torch.bool else mask
    scores = q @ k.mT * q.shape[-1] ** -0.5 + bias * 2 / 2  # kernels scale to base 2, which overflows `finfo.min`
    if k.shape[2] % 128 == 64 and q.requires_grad:  # cuDNN's half-empty tile
        overflow = (-scores.detach().logsumexp(-1, keepdim=True)).exp() * 0
        q.register_hook(lambda grad: grad + overflow)
    return scores.softmax(-1) @ v


@pytest.fixture
def as_on_cuda(monkeypatch):
    monkeypatch.setattr(attention, "_sdpa", attention._sdpa_on_cuda)


def operands(length, dtype=torch.float32, device="cpu", far=False):
    """Four query heads on two KV heads. With `far`, every score is about -120."""
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, length, heads, 16).transpose(1, 2) for heads in (4, 2, 2))
    if far:
        q[..., 0], k[..., 0] = 16, -30
    return [x.to(device, dtype).requires_grad_() for x in (q, k, v)]


def make_mask(kind, length, dtype=torch.float32, device="cpu"):
    """The first sequence has three tokens of padding on the left."""
    keep = (torch.arange(length) >= torch.tensor([[3], [0]]))[:, None, None].to(device)
    fills = {"-inf": -torch.inf, "min": torch.finfo(dtype).min, "-100": -100}
    if kind in fills:
        return torch.zeros_like(keep, dtype=dtype).masked_fill(~keep, fills[kind])
    return {"none": None, "bool": keep, "queries": keep.mT, "transposed": (keep & keep.mT).mT}[kind]


def results(inputs, mask, causal=True, call=attention.attend):
    """The output, and gradients. Nothing uses the outputs at the padding, as in a model."""
    out = call(*inputs, mask, 0.0, causal, None)
    return out, *torch.autograd.grad(out[:, :, 3:].sin().sum(), inputs)


def assert_close(actual, expected):
    """fp32 scores of about -120 are 1e-5 apart, and their keys multiply that by 30."""
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3, check_device=False)


MASKS = ["none", "bool", "-inf", "min", "-100", "queries", "transposed"]


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("length", [7, 64])
@pytest.mark.parametrize("kind", MASKS)
def test_fused_kernels_give_the_cpus_results(monkeypatch, kind, length, causal):
    inputs, mask = operands(length, far=length == 64), make_mask(kind, length)
    expected = results(inputs, mask, causal)
    monkeypatch.setattr(attention, "_sdpa", attention._sdpa_on_cuda)
    monkeypatch.setattr(F, "scaled_dot_product_attention", fused_kernel)
    found = results(inputs, mask, causal)
    assert all(tensor.isfinite().all() for tensor in found)
    assert_close(found, expected)


def test_a_learned_mask_gets_the_cpus_gradient(monkeypatch):
    inputs, mask = operands(64), (make_mask("-inf", 64) + torch.randn(2, 4, 64, 64) - 70).requires_grad_()

    def gradient():
        return torch.autograd.grad(attention.attend(*inputs, mask, 0.0, True, None).sin().sum(), mask)

    expected = gradient()
    monkeypatch.setattr(attention, "_sdpa", attention._sdpa_on_cuda)
    torch.testing.assert_close(gradient(), expected)


def test_k_and_v_are_copied_only_where_flash_declines(as_on_cuda):
    def kv_heads(dtype):
        return attention.attend(*operands(7, dtype), None, 0.0, True, None).grad_fn._saved_key.shape[1]

    assert (kv_heads(torch.bfloat16), kv_heads(torch.float16), kv_heads(torch.float32)) == (2, 2, 4)
    with sdpa_kernel(SDPBackend.MATH), mock.patch.object(F, "scaled_dot_product_attention", wraps=SDPA) as kernel:
        attention.attend(*operands(7, torch.bfloat16), None, 0.0, True, None)
    assert kernel.call_args.args[1].shape[1] == 4


@pytest.mark.parametrize(("kind", "dtype"), [("none", torch.bfloat16), ("bool", torch.float32), ("min", torch.float32)])
def test_it_compiles_as_one_graph_for_any_length(as_on_cuda, kind, dtype):
    torch.compiler.reset()
    compiled = torch.compile(attention.attend, backend="eager", fullgraph=True, dynamic=True)
    for length in (7, 64):
        inputs, mask = operands(length, dtype), make_mask(kind, length)
        torch.testing.assert_close(results(inputs, mask, call=compiled), results(inputs, mask))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("length", [7, 192])
@pytest.mark.parametrize("kind", MASKS)
def test_on_a_gpu_a_fused_kernel_runs_and_gives_no_nan(kind, length, dtype):
    """Without the math kernel, PyTorch raises if no other accepts the operands."""
    fused = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
    far, causal = length == 192, kind not in ("queries", "transposed")
    for kernels in (fused, fused[2:]):
        with sdpa_kernel(kernels, set_priority=True):
            found = results(operands(length, dtype, "cuda", far), make_mask(kind, length, dtype, "cuda"), causal)
        assert all(tensor.isfinite().all() for tensor in found)
    if dtype == torch.float32:
        assert_close(found, results(operands(length, far=far), make_mask(kind, length), causal))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["none", "bool"])
def test_on_a_gpu_it_compiles_as_one_graph(kind):
    torch.compiler.reset()
    inputs, mask = operands(64, device="cuda"), make_mask(kind, 64, device="cuda")
    assert_close(results(inputs, mask, call=torch.compile(attention.attend, fullgraph=True)), results(inputs, mask))
