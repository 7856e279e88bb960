"""A call that has been seen before is replayed. It must give what working it out again would."""

import gc
import threading
import weakref
from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

import tp_triton as tp
from tests.kernels.test_gemm import tf32
from tests.nn.test_mlp import integer_pair
from tests.support.helpers import DEVICE, assert_equal, block_pair, carved_out, fresh_mesh, integers, mlp_pair, randn
from tp_triton.comm.link import Link
from tp_triton.compute import matmul, replay
from tp_triton.compute.recording import Recording
from tp_triton.kernels.config import Config
from tp_triton.kernels.device import card_of
from tp_triton.kernels.launch import describe
from tp_triton.ops import parallel
from tp_triton.schedule import tables
from tp_triton.verification import runner


@contextmanager
def counting(module, name):
    with mock.patch.object(module, name, wraps=getattr(module, name)) as wrapped:
        yield wrapped


def worked_out(call):
    with tp.explain():  # a watched call is never replayed
        return call()


def redraw(layer):
    for parameter in layer.parameters():
        tensor, seed = getattr(parameter, "_local_tensor", parameter), int(torch.randint(2**31, ()))
        generator = torch.Generator().manual_seed(seed)  # or uneven shards would leave the ranks' later data apart
        tensor.data = torch.randn(tensor.shape, generator=generator).to(tensor) / 4  # at another address


@pytest.mark.ranks(1, 2)
@pytest.mark.long
def test_a_replayed_block_gives_the_same_bits_on_new_inputs_and_weights(mesh):
    ours, _ = block_pair(mesh, inner=21, dtype=torch.bfloat16, gated=True, rope_theta=1e4, num_kv_heads=2)
    for _ in range(2 + mesh.size()):
        redraw(ours)
        x, dy = randn(2, 2, 3, 16, dtype=torch.bfloat16)
        infer, train = torch.no_grad()(lambda x=x: ours(x)), lambda x=x, dy=dy: runner.results(ours, x, dy)
        with counting(matmul, "arranged") as gemms, counting(parallel, "begin") as layers:
            found = infer(), train()
    # On several ranks, backward has a transfer beside a GEMM, so only its GEMMs are replayed, from a turn later.
    assert (gemms.call_count, layers.call_count) == (0, 0 if mesh.size() == 1 else 2)
    assert_equal(found, (worked_out(infer), worked_out(train)))


def test_every_result_is_a_new_tensor_and_none_is_kept():
    layers = [mlp_pair(None)[0]]
    with torch.inference_mode():
        inputs = [randn(2, 16) for _ in range(4)]
        results = [layers[0](x) for x in inputs]
        assert_equal(results, [worked_out(partial(layers[0], x)) for x in inputs])
    alive = [weakref.ref(tensor) for tensor in (*inputs, *results, layers.pop().fc1.weight)]
    del inputs, results
    gc.collect()
    assert not any(reference() is not None for reference in alive)


def test_another_layout_or_alignment_is_another_kind_of_input():
    weight, field = integers(16, 16, dtype=torch.bfloat16), integers(70 * 40, dtype=torch.bfloat16)
    square, wide = field[: 70 * 16], field.view(70, 40)
    for x in (square.view(70, 16), field[1 : 70 * 16 + 1].view(70, 16), wide[:, :16], square.view(16, 70).T):
        for _ in range(3):
            assert_equal(tp.linear(x, weight), x @ weight.T)
    x = square.view(70, 16)
    assert_equal(tp.linear(torch._neg_view(x), weight), -x @ weight.T)


def test_what_was_recorded_on_shared_memory_is_not_used_on_separate_tensors():
    x, weight = integers(2, 16, 16)
    for _ in range(3):
        assert_equal(tp.linear(x, x), x @ x.T)
    assert_equal(tp.linear(x, weight), x @ weight.T)


def test_a_new_table_precision_or_carve_out_is_not_passed_over(cache):
    x = integers(16, 16)
    weight, key = x + 1, tables.gemm_key(card_of(x.device), describe(x, x.T, matmul.PLAIN))

    @contextmanager
    def tuned():
        yield tables.store({key: tables.Tuned(Config(16, 16, 16, 4, 2))})

    for change in (tf32, lambda: carved_out(1), tuned):
        with counting(matmul, "arranged") as gemms:
            for _ in range(3):
                before = gemms.call_count
                tp.linear(x, weight)
            assert gemms.call_count == before
            with change():
                tp.linear(x, weight)
            assert gemms.call_count == before + 1


def test_a_function_that_reads_a_value_or_a_tensor_of_its_own_is_always_called():
    outside = torch.zeros(2, device=DEVICE)
    for function in (lambda x: [x + x[0].item()], lambda x: [x + outside], lambda x: [torch.cat([x, outside])]):
        replays = {}
        for value in range(4):
            x = outside.add_(1) + value
            assert_equal(replay.run(replays, "test", [x], lambda f=function, x=x: f(x)), function(x))
        assert list(replays.values()) == [None]


def test_a_replay_frees_each_temporary_after_its_last_use():
    x, replays, made = randn(4), {}, []
    for _ in range(2):
        replay.run(replays, "test", [x], lambda: [x.sin().cos().exp().neg()])

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), keywords=None):
            assert sum(earlier() is not None for earlier in made) <= 1
            made.append(weakref.ref(result := function(*arguments, **(keywords or {}))))
            return result

    (found,) = replays.values()
    with Watch():
        result = found([x])
    assert len(made) == 4 and torch.equal(result[0], x.sin().cos().exp().neg())


def test_recordings_that_overlap_in_time_leave_pytorch_as_it_was():
    inside, done = threading.Event(), threading.Event()

    def second():
        with Recording([randn(1)]):
            inside.set()
            done.wait()

    with Recording([randn(1)]):
        (thread := threading.Thread(target=second)).start()
        inside.wait()
    done.set()
    thread.join()
    assert not is_in_torch_dispatch_mode()


def test_debug_mode_still_compares_the_ranks(mesh):
    (ours, _), x = integer_pair(mesh, 9), integers(2, 8)
    with torch.no_grad():
        for _ in range(3):
            ours(x)
        with mock.patch.dict("os.environ", TP_TRITON_DEBUG="1"), pytest.raises(ValueError, match="disagree"):
            ours(x + mesh.get_local_rank())


def test_a_rank_that_fails_inside_a_replay_tells_the_others(mesh):
    with fresh_mesh(mesh) as fresh, torch.no_grad():
        (ours, _), x = integer_pair(fresh, 9), integers(2, 8)
        for _ in range(3):
            ours(x)
        failing = mock.patch.object(Link, "start", side_effect=torch.OutOfMemoryError("no room"))
        if mesh.get_local_rank():
            with failing, pytest.raises(torch.OutOfMemoryError):
                ours(x)
        else:
            with pytest.raises(RuntimeError, match="rank 1 left a layer early"):
                ours(x)
