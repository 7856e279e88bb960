"""What happens the first time that a machine needs a kernel, with stand-in timers and planted faults."""

import json
import os
import warnings
from contextlib import contextmanager
from itertools import permutations
from unittest import mock

import pytest
import torch
import triton
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

import tp_triton as tp
from tests.kernels.test_gemm import tf32
from tests.nn.test_mlp import integer_pair
from tests.ops.test_compile import compiled
from tests.support.helpers import (
    DEVICE,
    DTYPES,
    assert_as_dense,
    assert_equal,
    assert_exactly_dense,
    assert_same_on_all_ranks,
    block_pair,
    carved_out,
    deterministic,
    integers,
    mlp_pair,
    randn,
)
from tp_triton import timer
from tp_triton.comm.link import Link
from tp_triton.compute import checked, first_use, matmul, race, scratch
from tp_triton.compute.backend import TRITON
from tp_triton.compute.operands import Gemm
from tp_triton.kernels import launch, loss
from tp_triton.kernels.config import Problem
from tp_triton.kernels.device import card_of
from tp_triton.kernels.offline import CARDS
from tp_triton.kernels.tilings import defaults
from tp_triton.ops import mlp
from tp_triton.ops.parallel import Parallel
from tp_triton.ops.rotary import TableInputs, rotate_by_tables
from tp_triton.ops.tensors import MLP, Adapter, Adapters, Linear
from tp_triton.schedule import tables
from tp_triton.verification import runner

BF16 = torch.bfloat16


@contextmanager
def process(folder, us=(1.0, 2.0), **environment):
    """As a new process on a machine where our kernels and cuBLAS take those times. Yields the timer."""

    def stand_in(calls, budget_us):
        for call in calls:
            call()
        return list(us)

    timed = mock.Mock(side_effect=stand_in)
    with (
        mock.patch.dict(os.environ, TP_TRITON_CACHE=str(folder), **environment),
        mock.patch.object(first_use, "TRUSTING", False),
        mock.patch.object(timer, "racer", lambda device: timed if us else None),
    ):
        tables.loaded.cache_clear()
        try:
            yield timed
        finally:
            tables.loaded.cache_clear()


def choice(*arguments, **keywords):
    """Of `tp.linear`'s one GEMM, whose result must be exact."""
    x, weight = arguments or (integers(5, 24), integers(40, 24))
    with tp.explain() as trace:
        assert_equal(tp.linear(x, weight, **keywords), x @ weight.T)
    (gemm,) = trace.gemms
    return gemm


def stored(folder):
    return json.loads((folder / "table.json").read_text())["first_use"]


@contextmanager
def miscompiled(spoil):
    """Our GEMM kernel, wherever it is launched from, with `spoil(its results)` after it."""

    def wrong(a, b, out, epilogue, b_up, problem, config, sms, joined):
        launch.launch_gemm(a, b, out, epilogue, b_up, problem, config, sms, joined)
        spoil(Gemm(a, b, out, epilogue, b_up, 0, joined).results())

    with mock.patch.object(race, "launch_gemm", wrong), mock.patch.object(matmul, "launch_gemm", wrong):
        yield


def doubled(results):
    results["out"].mul_(2)


@pytest.mark.parametrize(("us", "ours"), [((1, 2), True), ((101.9, 100), True), ((102.1, 100), False)])
def test_cublas_runs_where_it_is_over_two_percent_faster_and_a_later_run_measures_nothing(tmp_path, us, ours):
    with process(tmp_path, us) as timed:
        first = [choice() for _ in range(3)][-1]
    assert (first.backend, timed.call_count) == (TRITON.name if ours else "cublas", 1)
    assert f"ours {us[0]:.1f} us, cuBLAS {us[1]:.1f} us" in first.reason
    with process(tmp_path, us[::-1]), mock.patch.object(race, "Scratch", side_effect=AssertionError("measured")):
        assert choice() == first


def test_token_counts_share_a_finding_up_to_a_power_of_two_but_layouts_and_dtypes_do_not(tmp_path):
    weight = integers(40, 24)
    with process(tmp_path) as timed:
        for tokens in (2, 7, 16):
            choice(integers(tokens, 24), weight)
        assert timed.call_count == 1
        choice(integers(17, 24), weight)
        choice(integers(7, 25)[:, 1:], weight)
        choice(integers(7, 24).half(), weight.half())
        assert timed.call_count == 4


@pytest.mark.parametrize("other", ["torch.__version__", "triton.__version__"])
def test_another_torch_or_triton_measures_again(tmp_path, other):
    with process(tmp_path):
        choice()
    with (
        mock.patch.object(first_use, "_build", first_use._build.__wrapped__),
        mock.patch(other, "9.9.9"),
        process(tmp_path) as timed,
    ):
        choice()
    assert timed.call_count == 1


SPOILS = {
    "a scale": lambda result: result.mul_(1.05),
    "one element": lambda result: result[-1, -1].add_(result.abs().max()),
    "one NaN": lambda result: result[0, 1].fill_(torch.nan),
}


@pytest.mark.parametrize("spoil", SPOILS)
@pytest.mark.parametrize("forced", ["auto", "triton"])
def test_a_wrong_gemm_is_never_used_and_is_named_once_in_each_run(tmp_path, spoil, forced):
    x, weight = integers(5, 24, dtype=BF16), integers(40, 24, dtype=BF16)
    for _ in range(2):
        with (
            process(tmp_path, TP_TRITON_GEMM=forced) as timed,
            miscompiled(lambda results: SPOILS[spoil](results["out"])),
            warnings.catch_warnings(record=True, action="always") as caught,
        ):
            assert {choice(x, weight).backend for _ in range(3)} == {"cublas"}
            (fault,) = first_use.faults()
        assert ["bfloat16|NT|none" in str(warning.message) for warning in caught] == [True]
        assert "out is off by" in fault and not timed.called


@pytest.mark.parametrize("us", [None, (1, 2)])
@pytest.mark.parametrize("where", [(slice(8, 16), 0), (0, slice(8, 16))], ids=["rows", "columns"])
def test_a_small_call_does_not_vouch_for_parts_of_a_tile_that_it_never_reached(tmp_path, where, us):
    with (
        process(tmp_path, us),
        miscompiled(lambda results: results["out"][where].add_(9)),
        pytest.warns(UserWarning, match="wrong results"),
    ):
        choice(integers(1, 24), integers(8, 24))
        choice(integers(16, 24), integers(40, 24))


@pytest.mark.parametrize("card", ["sm80", "sm90"])
@pytest.mark.parametrize("sides", [(8192, 4096, 8192), (1, 1283, 8200), (128, 1024, 8192)], ids=str)
def test_the_small_gemm_reuses_every_buffer_and_has_whole_and_ragged_tiles(card, sides):
    (m, n, k), card = sides, CARDS[card]
    a, b, out = (torch.empty(shape, dtype=BF16, device="meta") for shape in ((m, k), (n, k), (m, n)))
    gemm = Gemm(a, b.T, out, matmul.PLAIN)
    config = defaults(gemm.problem, card, card.sms)[0]
    rows, width, depth = map(sum, race._Sides.of(gemm).covering(gemm, config, card))
    assert rows // config.block_m >= 2 and rows % config.block_m and width > config.block_n
    assert depth // config.block_k // config.split_k > config.stages and (width % 16, depth % 16) == (n % 16, k % 16)


def test_a_gradient_that_is_laid_out_by_columns_is_not_measured_at_every_token_count(tmp_path):
    weight, counts = integers(24, 32).requires_grad_(), []
    with process(tmp_path) as timed:
        for tokens in (33, 35, 37):
            tp.linear(integers(tokens, 32).requires_grad_(), weight).backward(integers(24, tokens).T)
            counts.append(timed.call_count)
    assert counts == [3] * 3


@pytest.mark.parametrize("us", [(1, 2), (2, 1)])
@pytest.mark.parametrize(("dtype", "other"), list(permutations(DTYPES, 2)))
def test_a_result_may_have_any_other_dtype_on_either_side(tmp_path, dtype, other, us):
    a, b, out = integers(5, 8, dtype=dtype), integers(8, 24, dtype=dtype), integers(5, 24, dtype=other)
    with process(tmp_path, us), tp.explain() as trace:
        matmul.matmul(a, b, out)
        assert not first_use.faults()
    assert_equal(out, (a @ b).to(other))
    assert (trace.gemms[0].backend == "cublas") == (us[0] > us[1])


@pytest.mark.parametrize(("biased", "ours"), [(False, True), (True, False)])
def test_under_a_carve_out_cublas_is_charged_only_where_it_may_not_obey(tmp_path, biased, ours):
    with process(tmp_path, (1.1, 1)), carved_out(card_of(torch.device(DEVICE)).sms // 2):
        assert (choice(bias=integers(40, most=0) if biased else None).backend != "cublas") == ours


@pytest.mark.parametrize("name", ["pre", "up", "d_up", "hidden", "bias_grads", "out 3"])
def test_each_of_a_gemms_results_is_compared(tmp_path, name):
    ours, dense = block_pair(None, gated=name != "bias_grads")
    with (
        process(tmp_path),
        miscompiled(lambda results: results.get(name, torch.zeros(1)).mul_(2)),
        pytest.warns(UserWarning, match=f"{name} is off by"),
    ):
        assert_as_dense(ours, dense, randn(1, 5, 16))


def whole_model(dtype=torch.float32):
    """A training step that reaches every kernel but dropout's."""
    torch.manual_seed(0)
    ours, _ = block_pair(None, dtype=dtype, gated=True, rope_theta=1e4, num_kv_heads=2)
    first, head = randn(16, 16, dtype=dtype) / 4, tp.ColumnParallelLinear(16, 37, device=DEVICE, dtype=dtype)
    x, target = randn(2, 3, 16, dtype=dtype), torch.randint(37, (2, 3), device=DEVICE)

    cos, sin = randn(2, 1, 3, 4, dtype=dtype)

    def step(x):
        x = rotate_by_tables(TableInputs(x[:, None], None, cos, sin), 2, True, dtype)[0][:, 0]
        hidden = ours(tp.linear(x, first, activation="gelu"), position_ids=target)
        return tp.linear_cross_entropy(hidden, head, target, label_smoothing=0.1, softcap=30.0)

    return runner.results(ours, x, x.new_ones(()), step)


@pytest.mark.parametrize(
    ("module", "launcher", "result", "name"),
    [
        (checked, "launch_norm", 3, "norm"),
        (checked, "launch_norm_backward", 4, "norm backward"),
        (checked, "launch_rotary", 3, "rotary"),
        (checked, "launch_rotary_tables", 2, "rotary tables"),
        (launch, "launch_finish", 2, "epilogue dgelu"),
        (loss, "launch_statistics", 3, "loss"),
        (loss, "launch_gradient", 5, "loss backward"),
    ],
)
@pytest.mark.long
def test_pytorch_stands_in_for_any_other_kernel_that_is_wrong(tmp_path, module, launcher, result, name):
    right, expected = getattr(module, launcher), whole_model()

    def wrong(*arguments, **keywords):
        right(*arguments, **keywords)
        arguments[result][:, -1] *= 1.1

    with process(tmp_path, None), mock.patch.object(module, launcher, wrong):
        with pytest.warns(UserWarning, match=rf"\|{name}\|\d+ wide gives wrong results"):
            torch.testing.assert_close(whole_model(), expected)
        assert {fault.split("|")[2] for fault in first_use.faults()} == {name}


def adapted_mlp(rate):
    torch.manual_seed(0)
    x, *factors = (randn(*shape).requires_grad_() for shape in [(5, 16), (3, 16), (24, 3), (17, 24), (16, 17)])
    weights = MLP(Linear(randn(24, 16)), Linear(randn(24, 16)), Linear(randn(16, 24)))
    adapters = Adapters(torch.tensor([1], device=DEVICE), None, Adapter(*factors[:2]), Adapter(*factors[2:]))
    settings = mlp.Settings(Parallel("", 1, [24], frozen=True, scales=[0.1] * 3, rates=[rate] * 3), "silu")
    y = mlp.mlp(x, weights, settings, adapters)
    return y, *torch.autograd.grad(y.sum(), (x, *factors))


@pytest.mark.parametrize(("launcher", "name"), [("launch_pack", "LoRA's factors"), ("launch_masked", "LoRA's dropout")])
@pytest.mark.long
def test_pytorch_stands_in_for_a_wrong_kernel_of_loras_and_the_right_ones_are_not_blamed(tmp_path, launcher, name):
    rate = 0.5 if launcher == "launch_masked" else 0.0
    right, expected = getattr(checked, launcher), adapted_mlp(rate)

    def wrong(*arguments):
        right(*arguments)
        arguments[1 if rate and arguments[-1] == "low" else 0][:, -1] *= 1.1

    with process(tmp_path, None), mock.patch.object(checked, launcher, wrong):
        with pytest.warns(UserWarning, match=f"{name}.* gives wrong results"):
            torch.testing.assert_close(adapted_mlp(rate), expected, rtol=1e-4, atol=1e-3)
        assert {fault.split("|")[2] for fault in first_use.faults()} == {name}


@pytest.mark.parametrize("dtype", [*DTYPES, "tf32"])
def test_right_kernels_are_not_blamed_and_measuring_changes_no_bit_and_no_random_number(tmp_path, dtype):
    def run():
        with tf32() if dtype == "tf32" else torch.enable_grad():
            return whole_model(torch.float32 if dtype == "tf32" else dtype), torch.rand(3), torch.rand(3, device=DEVICE)

    expected = run()
    with process(tmp_path):
        assert_equal(run(), expected)
        assert not first_use.faults()
    kernels = {key.split("|")[2] for key in stored(tmp_path)}
    assert kernels > {"norm", "norm backward", "rotary", "rotary tables", "loss", "loss backward", "epilogue dgelu"}


@pytest.mark.parametrize("rows", [[1, 300], [300, 1]])
def test_each_tile_of_the_epilogues_pass_is_checked_by_itself(tmp_path, rows):
    right, card = launch.launch_finish, card_of(torch.device(DEVICE))
    width = 128 * card.sms

    def wrong_in_large_tiles(partials, up_partials, out, *rest):
        right(partials, up_partials, out, *rest)
        out += launch.finish_tile(1, len(out), [width], card) != launch.finish_tile(1, 1, [width], card)

    with (
        process(tmp_path, TP_TRITON_GEMM="cublas"),
        mock.patch.object(launch, "launch_finish", wrong_in_large_tiles),
        pytest.warns(UserWarning, match="epilogue relu"),
    ):
        for x, weight in ((integers(count, 8), integers(width, 8)) for count in rows):
            assert_equal(tp.linear(x, weight, activation="relu"), (x @ weight.T).relu())
    assert sorted(bool(found["fault"]) for found in stored(tmp_path).values()) == [False, True]


@given(data=st.data(), shape=st.tuples(st.integers(1, 70), st.integers(1, 70)), dtype=st.sampled_from(DTYPES))
def test_a_stand_in_is_of_its_tensors_kind_and_no_two_elements_share_memory(data, shape, dtype):
    start, step, pad = (data.draw(st.integers(low, high)) for low, high in ((0, 9), (1, 2), (0, 40)))
    tensor = torch.empty(shape[0], start + step * shape[1] + pad, dtype=dtype)[:, start::step][:, : shape[1]]
    tensor = tensor.T if data.draw(st.booleans()) else tensor
    other = [size + 256 * data.draw(st.integers(0, 1)) * (size > 1) for size in tensor.shape]
    drawn = scratch.Scratch(tensor.device).like(tensor, other)
    assert list(drawn.shape) == other and scratch.kind(drawn) == scratch.kind(tensor)
    places = torch.arange(drawn.untyped_storage().nbytes()).as_strided(other, drawn.stride())
    assert places.unique().numel() == drawn.numel()


def test_one_row_at_any_stride_stands_for_contiguous_rows():
    assert scratch.Scratch(torch.device("cpu")).like(torch.empty(24, 1).T, (5, 24)).is_contiguous()


@pytest.mark.parametrize(
    ("sides", "raced"),
    [
        ((8192, 4096, 8192), (8192, 4096, 8192)),  # the headline shape, whole
        ((8192, 128_300, 8192), (8192, 4140, 8192)),
        ((1, 256_000, 8192), (1, 128_000, 8192)),
    ],
)
def test_a_large_gemm_is_raced_at_a_part_of_its_size(sides, raced):
    (m, n, k), card = sides, CARDS["sm90"]
    gemm = Gemm(*(torch.empty(shape, dtype=BF16, device="meta") for shape in ((m, k), (k, n), (m, n))), matmul.PLAIN)
    found = race._Sides.of(gemm).within(gemm, card.sms * race._FLOPS_AN_SM, card.sms * race._BYTES_AN_SM)
    assert tuple(map(sum, found)) == raced


def short_of_memory():
    return mock.patch.object(race, "free_bytes", return_value=1000)


def out_of_memory():
    return mock.patch.object(timer, "racer", return_value=mock.Mock(side_effect=torch.OutOfMemoryError))


def captured():
    return mock.patch.object(first_use, "capturing", return_value=True)


@pytest.mark.parametrize("untimed", [deterministic, short_of_memory, out_of_memory, captured])
def test_where_nothing_may_be_timed_the_table_counts_or_else_the_rule_and_the_choice_holds(tmp_path, untimed):
    with mock.patch.object(matmul, "card_of", return_value=CARDS["sm90"]):
        with process(tmp_path) as timed:
            with untimed():
                first = choice()
            assert first.backend == "cublas" and ("captured" if untimed is captured else "by the rule") in first.reason
            assert choice() == first and not timed.called
        with process(tmp_path):
            assert choice().backend == TRITON.name
        with process(tmp_path, (2, 1)), untimed():
            assert choice().backend == TRITON.name


@pytest.mark.parametrize("untimed", [deterministic, short_of_memory])
def test_a_kernel_that_cannot_be_timed_is_still_checked(tmp_path, untimed):
    with process(tmp_path), untimed(), miscompiled(doubled), pytest.warns(UserWarning, match="wrong results"):
        assert "wrong here" in choice().reason


def test_a_capture_launches_no_kernel_that_has_not_been_checked(tmp_path):
    expected = whole_model()
    with process(tmp_path), captured(), mock.patch("tp_triton.kernels.launcher.Request", side_effect=AssertionError):
        torch.testing.assert_close(whole_model(), expected)


@pytest.mark.parametrize(
    ("card", "changes", "spare_sms", "ours"),
    [
        ("sm90", {}, 0, True),
        ("sm90", {"epilogue": "none"}, 0, False),
        ("sm90", {"epilogue": "none"}, 16, True),
        ("sm90", {"m": 16}, 0, False),
        ("sm90", {"dtype": "tf32"}, 0, False),
        ("sm90", {"aligned": False}, 0, False),
        ("sm80", {}, 0, False),
        ("sm100", {}, 16, False),
    ],
)
def test_the_rule_gives_us_only_large_gemms_on_hopper_that_gain_something(card, changes, spare_sms, ours):
    problem = Problem(8192, 4096, 8192, "bfloat16", "NT", "gelu")._replace(**changes)
    assert race.by_rule(problem, CARDS[card], CARDS[card].sms - spare_sms) == ours


@pytest.mark.parametrize(("card", "least"), [("sm80", 100 * 108 / 92 * 1.02), ("sm90", 204)])
def test_beside_a_transfer_cublas_is_charged_for_the_sms_that_it_would_not_get(card, least):
    card = CARDS[card]
    assert [race.cublas_wins(us, 100, card, card.sms - 16) for us in (least - 0.1, least + 0.1)] == [False, True]


@pytest.mark.parametrize(
    ("version", "card", "ours"), [("3.6.0", "sm100", False), ("3.6.0", "sm90", True), ("3.8.0", "sm100", True)]
)
def test_triton_3_6_on_blackwell_gets_cublas(tmp_path, version, card, ours):
    with (
        mock.patch.object(triton, "__version__", version),
        mock.patch.object(matmul, "card_of", lambda _: CARDS[card]),
        process(tmp_path) as timed,
    ):
        assert (choice().backend != "cublas", timed.called) == (ours, ours)


@pytest.mark.parametrize(("forced", "us"), [("triton", (2, 1)), ("cublas", (1, 2))])
def test_the_environment_forces_either_side_even_after_a_replay(tmp_path, forced, us):
    x, weight = integers(5, 24), integers(40, 24)
    with process(tmp_path, us):
        for _ in range(3):
            tp.linear(x, weight)
        with (
            mock.patch.dict(os.environ, TP_TRITON_GEMM=forced),
            mock.patch.object(matmul, "launch_gemm", wraps=launch.launch_gemm) as ours,
            mock.patch.object(matmul.cublas, "matmul", wraps=matmul.cublas.matmul) as theirs,
        ):
            tp.linear(x, weight)
            assert (ours.called, theirs.called) == (forced == "triton", forced == "cublas")
            assert f"TP_TRITON_GEMM={forced}" in choice(x, weight).reason


def test_a_bad_value_is_named_on_every_rank(mesh):
    ours, _ = mlp_pair(mesh)
    ours(randn(2, 16))
    with (
        mock.patch.dict(os.environ, TP_TRITON_GEMM="cutlass"),
        mock.patch("tp_triton.ops.library.report_failure"),
        pytest.raises(ValueError, match="TP_TRITON_GEMM must be auto, triton or cublas, not 'cutlass'"),
    ):
        ours(randn(2, 16))


def test_a_table_that_cannot_be_written_costs_only_the_measuring(tmp_path):
    (folder := tmp_path / "a file").touch()
    with process(folder, (2, 1)) as timed, warnings.catch_warnings(record=True, action="always") as caught:
        assert {choice(integers(5, k), integers(8, k)).backend for k in (8, 8, 16, 16)} == {"cublas"}
    assert timed.call_count == 2 and ["cannot be written" in str(warning.message) for warning in caught] == [True]


def test_of_two_processes_that_measure_at_once_the_first_counts_unless_the_second_finds_a_fault(cache):
    timed, later, wrong = tables.Finding(None, 1.0, 2.0), tables.Finding(None, 2.0, 1.0), tables.Finding("off")
    offered = [tables.Finding(), timed, later, tables.Finding(), wrong, timed]
    assert [tables.remember_finding("a", found) for found in offered] == [offered[0], *[timed] * 3, wrong, wrong]


@pytest.mark.parametrize("fields", [{"us": 1.0}, {"us": "1", "cublas_us": 2}, {"fault": "\x1b[2J"}, {"other": 1}, []])
def test_a_bad_entry_is_measured_again_and_mended(tmp_path, fields):
    with process(tmp_path):
        choice()
    document = json.loads((path := tmp_path / "table.json").read_text())
    path.write_text(json.dumps(document | {"first_use": dict.fromkeys(document["first_use"], fields)}))
    with process(tmp_path), pytest.warns(UserWarning, match="1 entries that are ignored"):
        choice()
    assert stored(tmp_path) == document["first_use"]


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_recomputes_with_the_kernels_that_forward_had(tmp_path, reentrant):
    (ours, _), outputs = mlp_pair(None, dtype=BF16), []
    with process(tmp_path, (2, 1)) as timed, tp.explain() as trace, set_checkpoint_early_stop(False):
        x = randn(5, 16, dtype=BF16).requires_grad_()
        y = checkpoint(lambda x: outputs.append(ours(x)) or outputs[-1], x, use_reentrant=reentrant)
        timed.side_effect = lambda *_: (1, 2)
        y.sum().backward()
    assert_equal(*outputs)
    assert [gemm.backend for gemm in trace.gemms[:5]] == [*["cublas"] * 4, TRITON.name]


@pytest.mark.parametrize("sequence_parallel", [False, True])
@pytest.mark.parametrize("layer", ["block", "loss"])
def test_all_of_a_layers_kernels_are_measured_before_it_sends_anything(mesh, tmp_path, layer, sequence_parallel):
    block, _ = block_pair(mesh, chunks=2, sequence_parallel=sequence_parallel)
    head = tp.ColumnParallelLinear(16, 37, mesh=mesh, chunks=2, sequence_parallel=sequence_parallel, device=DEVICE)
    x, events = randn(1, 8, 16).requires_grad_(), []
    target = torch.randint(37, (1, 8 * (1 + sequence_parallel)), device=DEVICE)

    def noted(owner, name, event):
        real = getattr(owner, name)
        return mock.patch.object(owner, name, lambda *a, **k: (events.append(event), real(*a, **k))[1])

    with (
        process(tmp_path / str(mesh.get_rank()), (2, 1) if mesh.get_rank() else (1, 2)),
        noted(tables, "remember_finding", "m"),
        noted(Link, "send", "s"),
        noted(tp.ops.repeats, "run", " "),
    ):
        (block(x) if layer == "block" else tp.linear_cross_entropy(x, head, target)).sum().backward()
    ops = "".join(events).split()
    assert sum("ms" in op for op in ops) >= 2 and not any("sm" in op for op in ops), ops


@pytest.mark.parametrize("compiler", [None, "aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.ranks(3)
def test_ranks_that_choose_differently_send_the_same_and_agree(mesh, tmp_path, compiler):
    """On rank 1 our kernels are slow, and on rank 2 they are wrong."""
    rank, (ours, dense) = mesh.get_rank(), integer_pair(mesh, 9, chunks=2)
    call = compiled(ours, compiler) if compiler else ours
    with (
        process(tmp_path / str(rank), (2, 1) if rank == 1 else (1, 2)),
        miscompiled(doubled if rank == 2 else len),
        warnings.catch_warnings(record=True, action="always") as caught,
    ):
        for _ in range(3):  # the last is replayed
            assert_exactly_dense(ours, dense, integers(2, 3, 8), call)
        with tp.explain() as trace:
            assert_same_on_all_ranks(call(randn(2, 3, 8)), mesh)
    assert {gemm.backend for gemm in trace.gemms} == {"cublas" if rank else TRITON.name}
    assert len(trace.collectives) == 2
    assert any("wrong results" in str(warning.message) for warning in caught) == (rank == 2)


def test_ranks_that_share_a_table_choose_alike_and_a_later_run_gives_the_same_bits(mesh, tmp_path):
    (ours, _), (x, dy), runs = mlp_pair(mesh, dtype=BF16), randn(2, 6, 16, dtype=BF16), []
    for us in ((2, 1) if mesh.get_rank() else (1, 2), (3, 3)):
        with process(tmp_path, us) as timed, tp.explain() as trace:
            runs.append(runner.results(ours, x, dy))
        assert_same_on_all_ranks(torch.tensor([gemm.backend == "cublas" for gemm in trace.gemms[:1]]), mesh)
    assert_equal(*runs)
    assert not timed.called
