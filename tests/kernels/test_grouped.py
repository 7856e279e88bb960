"""The experts' kernels, against each pick worked out by itself in float64."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from tests.support.helpers import DEVICE, DTYPES, assert_accurate, assert_equal, integers, randn
from tp_triton.compute import grouped_torch
from tp_triton.kernels import grouped as kernels
from tp_triton.kernels.config import Config
from tp_triton.kernels.grouped import Gating, Grouped, Groups
from tp_triton.models.experts import clamp_is_closed

EXPERTS, TOKENS, TOP_K = 5, 19, 2
CONFIG = Config(16, 32, 16, 4, 2, 2, group_m=2)
CLAMPED = Gating("silu", 1.702, 1.5, clamp_is_closed())
ROUTINGS = {
    "some experts unused": lambda: torch.tensor([0, 2, 3])[torch.randint(3, (TOKENS, TOP_K))],
    "all on the last": lambda: torch.full((TOKENS, TOP_K), EXPERTS - 1),
    "one token": lambda: torch.tensor([[3, 1]]),
}
SIDES = {
    "ours": lambda call: kernels.launch_grouped(call, CONFIG, 3),
    "PyTorch's": grouped_torch.grouped,
}


def sorted_picks(indices, sort=kernels.launch_sort):
    indices = indices.to(DEVICE, torch.int32)
    sort(indices, groups := Groups(indices.new_full((indices.numel(),), -1), indices.new_full((EXPERTS + 1,), -1)))
    return groups


def unwritten(*shape, dtype=torch.float32):
    return torch.full(shape, torch.nan, dtype=dtype, device=DEVICE)


def stored(stack, halves, transposed):
    """A stack in which gate and up alternate, as a model would hold it."""
    if halves:
        stack = torch.cat(stack.unflatten(halves, (-1, 2)).unbind(halves + 1), halves)
    return stack.mT.contiguous().mT if transposed else stack


def gated(pre, gating):
    gate, up = pre[:, ::2], pre[:, 1::2]
    if gating.limit is None:
        return getattr(F, gating.activation)(gate) * up
    gate, up = gate.clamp(max=gating.limit), up.clamp(-gating.limit, gating.limit)
    return gate * torch.sigmoid(gating.alpha * gate) * (up + 1)


@pytest.mark.parametrize("sort", [kernels.launch_sort, grouped_torch.sort])
@pytest.mark.parametrize("routing", ROUTINGS)
def test_picks_are_sorted_by_expert_and_then_by_row(routing, sort):
    picks = (indices := ROUTINGS[routing]()).flatten().tolist()
    with mock.patch.object(kernels, "SORT_BLOCK", 16):
        order, starts = sorted_picks(indices, sort)
    assert order.tolist() == sorted(range(len(picks)), key=picks.__getitem__)
    assert starts.tolist() == [sum(pick < expert for pick in picks) for expert in range(EXPERTS + 1)]


@pytest.mark.parametrize("side", SIDES)
@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize(("halves", "transposed", "k", "n"), [(0, True, 21, 37), (1, False, 40, 24), (0, False, 1, 1)])
def test_products_and_weight_gradients_are_exact(side, routing, halves, transposed, k, n):
    groups, experts = sorted_picks(indices := ROUTINGS[routing]()), indices.flatten().to(DEVICE)
    a, stack, out = integers(len(experts), k), integers(EXPERTS, k, n), unwritten(len(experts), n)
    SIDES[side](Grouped(groups, a, stored(stack, halves, transposed), out, halves))
    assert_equal(out, torch.einsum("pk,pkn->pn", a, stack[experts]))

    by_token = integers(len(indices), n)
    expected = torch.einsum(
        "pe,pk,pn->ekn", F.one_hot(experts, EXPERTS).float(), a, by_token.repeat_interleave(TOP_K, 0)
    )
    for other in (False, True):
        SIDES[side](Grouped(groups, a, by_token, grad := stored(unwritten(EXPERTS, k, n), 0, other), halves))
        assert_equal(grad, stored(expected, halves, other))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("gating", "halves", "width"), [(Gating("silu"), 2, 24), (Gating("gelu"), 2, 19), (CLAMPED, 0, 19)]
)
def test_both_epilogues_meet_the_accuracy_rule(gating, halves, width, dtype):
    groups, experts = sorted_picks(indices := ROUTINGS["some experts unused"]()), indices.flatten().to(DEVICE)
    x, dy, bias = randn(TOKENS, 24, dtype=dtype), randn(TOKENS, 24, dtype=dtype), randn(EXPERTS, 2 * width, dtype=dtype)
    first, last = (randn(EXPERTS, 24, columns, dtype=dtype) / 4 for columns in (2 * width, width))
    weights, picks = randn(len(experts)), len(experts)
    ours = {
        name: unwritten(picks, count * width, dtype=dtype)
        for name, count in dict(out=1, pre=2, d_pre=2, again=1).items()
    }
    ours["d_weights"] = unwritten(picks)
    given = (
        stored(first, halves, bool(halves)),
        ours["out"],
        halves,
        gating,
        weights,
        stored(bias[:, None], halves, False)[:, 0],
    )
    SIDES["ours"](Grouped(groups, x, *given, ours["pre"]))
    SIDES["ours"](
        Grouped(
            groups, dy, last, ours["d_pre"], 0, gating, weights, None, ours["pre"], ours["again"], ours["d_weights"]
        )
    )

    def by_pick(wide):
        def product(rows, stack):
            return torch.einsum("pk,pkn->pn", rows.repeat_interleave(TOP_K, 0).to(wide), stack[experts].to(wide))

        pre = product(x, first) + bias[experts]
        # From the rounded one, which may lie on the other side of a clamp.
        saved, own = ours["pre"].to(wide, copy=True).requires_grad_(), weights.to(wide, copy=True).requires_grad_()
        (again := gated(saved, gating) * own[:, None]).backward(product(dy, last))
        out = gated(pre, gating) * own.detach()[:, None]
        return dict(out=out, pre=pre, d_pre=saved.grad, again=again.detach(), d_weights=own.grad)

    plain, exact = by_pick(dtype), by_pick(torch.float64)
    for name, result in ours.items():
        assert_accurate(result, plain[name], exact[name])


@pytest.mark.parametrize("gating", [Gating("relu"), CLAMPED])
def test_a_nan_reaches_only_its_own_picks(gating):
    groups, x = sorted_picks(ROUTINGS["some experts unused"]()), integers(TOKENS, 8)
    x[-1, 0], out = torch.nan, unwritten(TOKENS * TOP_K, 4)
    SIDES["ours"](Grouped(groups, x, integers(EXPERTS, 8, 8), out, 0, gating, randn(len(out))))
    assert out[-TOP_K:].isnan().all() and out[:-TOP_K].isfinite().all()


@pytest.mark.parametrize("combine", [kernels.launch_combine, grouped_torch.combine])
@pytest.mark.parametrize("width", [520, 7])
def test_a_tokens_picks_are_added_up_in_fp32(combine, width):
    indices, rows = ROUTINGS["some experts unused"]().to(DEVICE, torch.int32), integers(TOKENS * TOP_K, width)
    out, more, bias, weights = (
        integers(TOKENS, width),
        integers(TOKENS, width),
        integers(EXPERTS, width),
        integers(len(rows)),
    )
    expected = out + more + (rows + weights[:, None] * bias[indices.flatten()]).view(TOKENS, TOP_K, width).sum(1)
    combine(rows, out, out, more, bias, indices, weights)
    assert_equal(out, expected)
    combine(
        torch.tensor([[256.0], [1.0], [1.0]]).to(DEVICE, torch.bfloat16), total := unwritten(1, 1, dtype=torch.bfloat16)
    )
    assert total.item() == 258


def test_pytorchs_kernel_gives_an_unused_expert_zeros_whatever_it_leaves_there():
    groups = sorted_picks(ROUTINGS["some experts unused"]())
    a, b = (integers(TOKENS * TOP_K, 8, dtype=torch.bfloat16) for _ in range(2))
    stack, real = integers(EXPERTS, 8, 8, dtype=torch.bfloat16), F.grouped_mm

    def as_on_blackwell(*operands, offs):
        result = real(*operands, offs=offs)
        return result.index_fill_(0, torch.tensor([1, 4], device=DEVICE), 7) if result.dim() == 3 else result

    for call in (Grouped(groups, a, b, torch.empty_like(stack)), Grouped(groups, a, stack, torch.empty_like(b))):
        SIDES["ours"](call)
        with (
            mock.patch.object(grouped_torch, "_has_cutlass", lambda device: True),
            mock.patch.object(F, "grouped_mm", side_effect=as_on_blackwell) as theirs,
        ):
            grouped_torch.grouped(call._replace(out=(out := torch.empty_like(call.out))))
        assert theirs.called
        assert_equal(out, call.out)
