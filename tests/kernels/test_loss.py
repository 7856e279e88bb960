"""The loss's two kernels and their PyTorch versions, on logits that are given."""

import pytest
import torch
import torch.nn.functional as F

from bench.common import sass
from bench.common.launches import meta
from tests.kernels.test_machine_code import compiler  # noqa: F401
from tests.support.helpers import DEVICE, DTYPES, assert_accurate, randn
from tp_triton.compute import loss
from tp_triton.kernels.loss import Labels
from tp_triton.kernels.offline import CARDS, compiling_for
from tp_triton.ops.cross_entropy import Options, cross_entropy

either = pytest.mark.parametrize("backend", ["triton", pytest.param("torch", marks=pytest.mark.fallback)])
OPTIONS = [Options(), Options(0.2), Options(0.0, 30.0), Options(0.2, 2.0)]


def results(logits, target, dy, options, dtype=None):
    """The losses and the gradient: ours, or PyTorch's in `dtype`."""
    logits = (logits.double() if dtype == torch.float64 else logits).detach().requires_grad_()
    if dtype is None:
        losses = cross_entropy(logits, target, target != -100, "", options)
    else:
        x = logits.to(dtype) if options.cap is None else options.cap * torch.tanh(logits.to(dtype) / options.cap)
        losses = F.cross_entropy(x, target, reduction="none", label_smoothing=options.smoothing)
    return losses.detach(), torch.autograd.grad(losses, logits, dy.to(losses.dtype))[0]


def assert_as_pytorch(logits, options):
    target, dy = torch.randint(logits.shape[1], logits.shape[:1]).to(DEVICE), randn(len(logits))
    target[0], target[1] = -100, logits.shape[1] - 1
    for found in zip(*(results(logits, target, dy, options, d) for d in (None, torch.float32, torch.float64))):
        assert_accurate(*found)


@either
@pytest.mark.parametrize(("dtype", "rows", "width"), [*zip(DTYPES * 2, [35, 4, 8, 3], [100, 4096, 8200, 1])])
def test_any_width_and_strides(backend, dtype, rows, width):
    for number, options in enumerate(OPTIONS):
        logits = 8 * randn(rows, width + 3, dtype=dtype)
        assert_as_pytorch((logits.T.contiguous().T if number == 1 else logits)[:, 3:], options)


@either
def test_large_logits_and_a_large_cap_cost_no_precision(backend):
    assert_as_pytorch(randn(20, 50) - 1000, Options())
    assert_as_pytorch(randn(20, 50), Options(0.0, 1e4))


@either
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_infinite_and_nan_logits_do_what_they_do_in_pytorch(backend, options):
    logits, target = randn(9, 4100), torch.tensor([0, 0, 0, 0, 0, 0, -100, -100, 0], device=DEVICE)
    logits[0, 1:] = logits[1, 0] = logits[2] = logits[6, 5] = -torch.inf
    logits[3, 7] = logits[4, -1] = logits[7, 1] = torch.nan
    logits[5, 9], logits[8, 3] = torch.inf, torch.finfo(torch.float32).min
    dy = randn(9)
    torch.testing.assert_close(
        *(results(logits, target, dy, options, d) for d in (None, torch.float32)), equal_nan=True
    )


@either
def test_the_gradient_in_place_leaves_a_rows_padding_alone(backend):
    buffer, labels, d_loss = randn(5, 48), Labels(torch.arange(5, device=DEVICE)), randn(5)
    logits, before = buffer[:, :37], buffer.clone()
    normaliser = torch.stack([logits.amax(1), logits.logsumexp(1) - logits.amax(1)], 1)
    loss.gradient(logits, labels, None, normaliser, d_loss, logits)
    expected = (before[:, :37].softmax(1) - F.one_hot(labels.column, 37)) * d_loss[:, None]
    torch.testing.assert_close(buffer, torch.cat([expected, before[:, 37:]], 1))


def compiled_kernels():
    """For each variant, its faults on Hopper and whether it has 16-byte loads."""
    with compiling_for(CARDS["sm90"]) as launched:
        for extras, dtype in [(False, torch.float32), (True, torch.bfloat16)]:
            for start, stop in [(0, 256), (1, 2), (3, 80)]:
                logits, rows = meta(256, 16016, dtype=dtype)[: stop - start, :16001], slice(start, stop)
                labels = Options(0.1 * extras).labels(meta(256, dtype=torch.int64), meta(dtype=torch.float32)).of(rows)
                out, normaliser, d_loss = (meta(256, *width, dtype=torch.float32)[rows] for width in ([3], [2], []))
                loss.statistics(logits, labels, 30.0 if extras else None, out)
                loss.gradient(logits, labels, 30.0 if extras else None, normaliser, d_loss, logits)
    codes = map(sass.disassemble, {launch.metadata.hash: launch for launch in launched}.values())
    return [(code.faults(hopper=True), any("LDG.E.128" in text for text in code.instructions)) for code in codes]


@pytest.mark.slow
@pytest.mark.oldest
def test_each_compiles_once_for_any_rows_and_passes_the_gates(compiler):  # noqa: F811
    assert compiler(compiled_kernels) == [([], True)] * 4
