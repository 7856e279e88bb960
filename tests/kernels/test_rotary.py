"""The rotary kernel, and `position_ids`."""

import pytest
import torch

import tp_triton as tp
from tests.ops.test_compile import compiled
from tests.support.helpers import DEVICE, DTYPES, assert_accurate, assert_equal, block_pair, on_whole_sequence, randn
from tp_triton.ops.rotary import rotate
from tp_triton.verification import runner


def turned(x, positions, head_dim, theta):
    """In `x`'s dtype, but for the angles."""
    angles = positions[..., None, None] * theta ** -(torch.arange(0, head_dim, 2).to(DEVICE, torch.float64) / head_dim)
    first, second = x.unflatten(2, (-1, 2, head_dim // 2)).unbind(3)
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    return torch.stack([first * cos - second * sin, second * cos + first * sin], 3).flatten(2)


def check_rotation(dtype, head_dim, heads, positions):
    q, k, dq, dk = (randn(3, 7, count * head_dim + 8, dtype=dtype)[..., :-8] for count in heads * 2)
    places = torch.arange(7, device=DEVICE) if positions is None else positions

    def results(function, dtype):
        leaves = [x.to(dtype).detach().requires_grad_() for x in (q, k)]
        outs = function(*leaves)
        return *outs, *torch.autograd.grad(outs, leaves, (dq.to(dtype), dk.to(dtype)))

    def plain(*leaves):
        return [turned(x, places, head_dim, 5e5) for x in leaves]

    ours = results(lambda q, k: rotate(q, k, positions, head_dim, 5e5), dtype)
    for found in zip(ours, results(plain, dtype), results(plain, torch.float64)):
        assert_accurate(*found)


@pytest.mark.parametrize(("dtype", "head_dim", "heads"), [*zip(DTYPES, [6, 2, 128], [(3, 3), (1, 1), (5, 1)])])
def test_the_kernel_is_accurate_at_any_position(dtype, head_dim, heads):
    far = torch.randint(-10, 2**20, (7, 3), device=DEVICE).T
    for positions in (None, far, far[0].int()):
        check_rotation(dtype, head_dim, heads, positions)


@pytest.mark.fallback
def test_so_is_its_fallback():
    for positions in (None, torch.randint(2**20, (3, 7), device=DEVICE)):
        check_rotation(torch.float32, 6, (4, 2), positions)


def test_training_saves_neither_queries_nor_keys():
    q, saved = randn(1, 3, 8).requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        rotate(q, q, None, 4, 1e4)
    assert not saved


LENGTHS = [5, 1, 6]
PACKED = torch.cat([torch.arange(length) for length in LENGTHS]).to(DEVICE)
APART = torch.block_diag(*[torch.ones(length, length, dtype=torch.bool) for length in LENGTHS]).to(DEVICE)


def check_packed(mesh, sequence_parallel, wrap=lambda block: block):
    shape = dict(heads=3, head_dim=4, num_kv_heads=1, rope_theta=10.0, sequence_parallel=sequence_parallel)
    (ours, dense), (x, dy) = block_pair(mesh, **shape), randn(2, 2, 12, 16)
    expected = runner.results(dense, x, dy, lambda x: torch.cat([dense(one) for one in x.split(LENGTHS, 1)], 1))
    layer = wrap(ours)

    def results(positions):
        call = on_whole_sequence(ours, call=lambda x: layer(x, APART, position_ids=positions))
        return runner.results(ours, x, dy, call)

    torch.testing.assert_close(results(PACKED), expected)
    # Attention sees only differences of positions, so a restart alone would not show that they are used.
    assert not torch.allclose(results(2 * PACKED)["output"], expected["output"], atol=1e-3)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_packed_sequences_give_what_each_gives_alone(mesh, sequence_parallel):
    check_packed(mesh, sequence_parallel)


@pytest.mark.fallback
def test_the_same_unfused_and_compiled(mesh):
    check_packed(mesh, False, lambda block: block.norm2.register_forward_hook(lambda *_: None) and block)
    check_packed(mesh, False, compiled)


def test_each_row_of_a_batch_has_its_own_positions():
    attention, x = tp.ParallelAttention(8, 2, rope_theta=10.0, device=DEVICE), randn(2, 12, 8)
    rows = torch.stack([PACKED, 3 * PACKED])
    alone = [attention(one[None], position_ids=row[None]) for one, row in zip(x, rows)]
    torch.testing.assert_close(attention(x, position_ids=rows), torch.cat(alone))
    assert_equal(attention(x, position_ids=torch.arange(12, device=DEVICE)), attention(x))


def test_bad_positions_are_refused_by_name():
    attention, x = tp.ParallelAttention(8, 2, rope_theta=10.0, device=DEVICE), randn(2, 12, 8)
    for layer, positions, error, message in [
        (tp.ParallelBlock(8, 2, device=DEVICE), PACKED, ValueError, "without rope_theta"),
        (attention, PACKED[:6], ValueError, r"\[6\] must be \[batch, whole sequence\] = \[2, 12\]"),
        (attention, PACKED.expand(3, 12), ValueError, r"\[3, 12\]"),
        (attention, PACKED.float(), TypeError, "int64 or int32"),
        (attention, PACKED.tolist(), TypeError, "position_ids must be a tensor"),
        (attention, PACKED.to("meta"), ValueError, "position_ids is on meta"),
    ]:
        with pytest.raises(error, match=message):
            layer(x, position_ids=positions)
