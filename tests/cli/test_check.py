"""`check` on its seeded layers: it passes, it fails on each planted fault, and on GPUs it ends with a table."""

import json
import re
from contextlib import nullcontext
from unittest import mock

import pytest
import torch

import tp_triton as tp
from tests.compute.test_first_use import doubled, miscompiled, process
from tests.support import faults
from tests.support.ranks import DEVICE
from tp_triton.cli import check, check_layers, check_speed, ranks, text
from tp_triton.cli.main import main
from tp_triton.kernels.config import SMALL_BATCH, Card
from tp_triton.kernels.tilings import defaults
from tp_triton.models.sizes import Sizes
from tp_triton.ops import mlp
from tp_triton.schedule.chunks import Schedule
from tp_triton.tuning.shard import Shard
from tp_triton.verification import rounding, runner

BACKEND = "triton-cuda" if DEVICE == "cuda" else "triton-interpreter"
SMALL = Sizes(16, 32, 2, 2, 8, 1, 0, "gelu", False, True, "layer")


def only(name):
    """One of the cases, since each takes seconds under the interpreter."""
    cases = check_layers.cases
    return mock.patch.object(check_layers, "cases", lambda *arguments: {name: cases(*arguments)[name]})


def failures(found):
    return {name: error["failed_calls"] for name, error in found["errors"].items() if not error["passed"]}


@pytest.mark.slow
def test_check_as_a_user_runs_it(capfd):
    """`test_packaging` runs the command in a fresh process."""
    assert main(["check", "--json"]) == 0
    report = json.loads(capfd.readouterr().out)
    assert ("overlap" in report, "speed" in report) == (torch.cuda.device_count() > 1, DEVICE == "cuda")
    assert (report["passed"], report["backend"], report["dtype"]) == (True, BACKEND, "bfloat16")
    assert DEVICE == "cuda" or all(list(found["gemms"]) == [BACKEND] for found in report["checks"].values())
    for name, reductions in (("MLP", 1), ("block", 2)):
        found = report["checks"][name]
        assert all(0 < error["ours"] < 0.02 for error in found["errors"].values())
        assert max(found["weights"]["ranks"]) < 0.51 * found["weights"]["dense"]
        forward, backward = found["collectives"].values()
        assert (len(forward), len(backward)) == (2 * reductions, reductions)
        assert sum(event["nbytes"] for event in forward) == sum(event["nbytes"] for event in backward)


@pytest.mark.fallback
@pytest.mark.ranks(1, 3)
def test_check_passes_on_uneven_shards(mesh):
    report = check.on_ranks(None, "float32", mesh)
    assert report["passed"] and check.render(report).endswith("PASSED"), check.render(report)


@pytest.mark.fallback
@pytest.mark.parametrize("factor", [1.1, torch.nan])
def test_check_fails_on_one_ranks_wrong_gradient(mesh, factor):
    """The fault is in rank 1's copy of a replicated bias, which rank 0 never sees."""
    right = mlp.bias_gradient

    def wrong(grad, d):
        right(grad, d)
        if d.bias is not None and mesh.get_local_rank() == 1:
            d.bias.mul_(factor)

    with only("MLP"), mock.patch.object(mlp, "bias_gradient", wrong):
        report = check.on_ranks(None, "bfloat16", mesh)
    assert [name for name, error in report["checks"]["MLP"]["errors"].items() if not error["passed"]] == [
        "fc2.bias.grad"
    ]
    with mock.patch.object(ranks, "run", return_value=report), mock.patch("builtins.print") as printed:
        assert main(["check"]) == main(["check", "--json"]) == 1
    shown, as_json = (call.args[0] for call in printed.call_args_list)
    assert "MISMATCH" in shown and shown.endswith("FAILED")
    assert json.loads(as_json, parse_constant=pytest.fail)["passed"] is False


@pytest.mark.fallback
def test_check_reports_the_chosen_schedule_even_where_it_loses(mesh):
    shard = Shard(SMALL, 2, torch.float32)

    def slower_in_chunks(call, **_):
        with tp.explain() as trace:
            call()
        return 100.0 * len(trace.schedules[0].sizes)

    with (
        mock.patch.object(check_speed, "time_us", slower_in_chunks),
        mock.patch.object(check_speed, "schedule") as schedule,
    ):
        schedule.plan.return_value = Schedule((128, 128), "")
        rows = check_speed.overlap_gain(mesh, shard, 256)
    assert [(row["chunks"], row["one_chunk_us"], row["us"]) for row in rows] == [([128, 128], 100, 200)] * 2
    assert text.overlap(rows).count("0.50x") == 2


@pytest.mark.fallback
def test_the_cases_reach_one_token_a_mid_sized_batch_and_the_widest_tiles(mesh):
    """Under the interpreter's four SMs. A GPU's shapes are held to an H100's."""
    gemms = {}
    torch.manual_seed(0)  # as the command does, since the cases draw their targets
    for name, case in check_layers.cases(mesh, torch.bfloat16, shapes := check_layers.SHAPES[DEVICE]).items():
        with tp.explain() as trace, torch.no_grad():
            x = torch.zeros(*case.batch, shapes.hidden, dtype=torch.bfloat16, device=DEVICE)
            (case.call or case.ours)(tp.split_sequence(x, mesh) if case.ours.sequence_parallel else x)
        gemms[name] = [gemm.problem for gemm in trace.gemms]
    assert {problem.m for problem in gemms["SwiGLU block, decoding"]} == {1}
    assert all(SMALL_BATCH < problem.m <= 256 for problem in gemms["SwiGLU block, mid-sized batch"])
    first, large = gemms["MLP"][0], check_layers.SHAPES["cuda"]
    on_h100 = first._replace(m=large.training[0] * large.training[1] // 2, n=4 * large.hidden, k=large.hidden)
    for problem, sms in ((first, 4), (on_h100, 132)):
        config = defaults(problem, Card("", 90, sms, 232448), sms)[0]
        assert config.block_m * config.block_n == 128 * 256


@pytest.mark.parametrize(
    ("fault", "case", "result"),
    [
        ("backward", "SwiGLU block, mid-sized batch", "mlp.down_proj.weight.grad"),
        ("backward", "head and fused loss", "weight.grad"),  # in chunks, so that only its GEMMs are replayed
        ("forward", "SwiGLU block, decoding", "output under no_grad"),
    ],
)
@pytest.mark.long
def test_check_fails_on_replays_that_double_their_results(mesh, fault, case, result):
    with only(case), faults.doubled_replays(fault):
        report = check.on_ranks(None, "bfloat16", mesh)
    calls = failures(report["checks"][case])[result]
    assert not report["passed"] and 1 not in calls and runner.CALLS in calls


@pytest.mark.fallback
@pytest.mark.parametrize("call", range(1, runner.CALLS + 1))
@pytest.mark.parametrize(("factor", "remark"), [(2, "MISMATCH"), (None, "MISSING")])
def test_check_fails_on_a_gradient_that_is_wrong_in_one_call_on_one_rank(mesh, call, factor, remark):
    with only("MLP"), faults.spoiled_gradient("fc1.weight", call, factor, mesh):
        report = check.on_ranks(None, "bfloat16", mesh)
    assert not report["passed"] and failures(report["checks"]["MLP"]) == {"fc1.weight.grad": [call]}
    assert re.search(rf"fc1.weight.grad .* {remark} in call {call}\n", check.render(report))


@pytest.mark.fallback
def test_check_fails_on_a_missing_gradient_of_the_input(mesh):
    forward = tp.ParallelMLP.forward
    with only("MLP"), mock.patch.object(tp.ParallelMLP, "forward", lambda self, x: forward(self, x.detach())):
        errors = check.on_ranks(None, "bfloat16", mesh)["checks"]["MLP"]["errors"]
    assert [name for name, error in errors.items() if error["missing"] and not error["passed"]] == ["input.grad"]


@pytest.mark.filterwarnings("ignore:tp-triton's kernel")
def test_check_fails_and_names_a_kernel_that_one_rank_found_wrong_though_cublas_stood_in(mesh, tmp_path):
    """The second run measures nothing, and goes by the table."""
    rank = mesh.get_local_rank()
    for planted in (miscompiled(doubled) if rank else nullcontext(), nullcontext()):
        with only(case := "SwiGLU block, decoding"), process(tmp_path / str(rank)), planted:
            report = check.on_ranks(None, "bfloat16", mesh)
        assert not report["passed"] and report["checks"][case]["passed"]
        assert report["checks"][case]["gemms"] == {BACKEND: 4, "cublas": 4}
        assert report["wrong_kernels"] and all(found_by == [1] for found_by in report["wrong_kernels"].values())
        assert re.search(
            r"kernels are wrong here.*\n(  .*NT.*: out is off by .* \(rank 1\)\n)+\nFAILED$", check.render(report)
        )


def test_a_bad_choice_of_gemm_is_refused_before_any_rank_starts(monkeypatch, capsys):
    monkeypatch.setenv("TP_TRITON_GEMM", "cutlass")
    with mock.patch.object(ranks, "run") as run:
        assert main(["check"]) == 2
    assert not run.called and "TP_TRITON_GEMM must be auto, triton or cublas, not 'cutlass'" in capsys.readouterr().err


def over_orders(ours, errors):
    return rounding.over_orders([rounding.Verdict(ours, error, 2 * error + 1e-6) for error in errors])


def test_the_limit_over_several_orders_grows_only_with_pytorchs_own_spread_and_never_admits_a_doubled_result():
    assert over_orders(0, [1e-3] * 8).limit == pytest.approx(2e-3 + 1e-6)
    assert over_orders(0, [7e-3, 1e-3])[1:3] == pytest.approx((5e-3, 1e-2 + 1e-6 + 8 * 18**0.5 * 1e-3))
    assert over_orders(0.3, [7e-3, 1e-3]).limit == over_orders(0, [7e-3, 1e-3]).limit
    assert not over_orders(1, [0.3, 0.01] * 4).passed
    assert not over_orders(torch.inf, [torch.inf] * 8).passed and not over_orders(1, [1e-3, torch.nan]).passed


def test_an_error_that_is_pure_chance_on_both_sides_rarely_fails():
    """The worst case, where one normal variable is all of it. Twice PyTorch's error fails three in ten of these."""
    draws = (torch.randn(4000, 9).abs() * 1e-3).tolist()
    assert sum(ours > 2 * first for ours, first, *_ in draws) > 1000
    assert sum(not over_orders(ours, errors).passed for ours, *errors in draws) <= 5


def timed_on_stand_ins(mesh, gpus, free=2**30):
    """Real layers at a small size. The timer says 40 us for ours and 50 for the rest, and 10 more on the last rank."""
    results = {check_speed._our_step: [], check_speed._plain_step: []}

    def timer(call, device, graph):
        results.get(call.func, []).append(call())
        return (40.0 if call.func is check_speed._our_step else 50.0) + 10 * mesh.get_local_rank()

    stand_ins = dict(time_us=timer, on_gpus=lambda mesh: True, _free_bytes=lambda: free, _SIZES=SMALL, _TOKENS=256)
    with (
        only("SwiGLU block, decoding"),
        mock.patch.multiple(check_speed, **stand_ins),
        mock.patch.object(ranks, "torch", mock.Mock(**{"cuda.device_count.return_value": gpus})),
    ):
        return check.on_ranks(None, "float32", mesh), *results.values()


@pytest.mark.fallback
@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("gpus", [1, 2])
def test_on_gpus_check_ends_with_our_time_beside_pytorchs(mesh, gpus):
    report, ours, plain = timed_on_stand_ins(mesh, gpus)
    linked, shared = 1 < mesh.size() <= gpus, gpus < mesh.size()
    assert len(ours) == len(plain) == (0 if shared and mesh.get_local_rank() else 6)
    for mine, theirs in zip(ours, plain):  # both sides did the same work, sums included
        torch.testing.assert_close(mine, theirs, rtol=0.05, atol=0.02)
    assert not ours or [gradient is not None for _, gradient in ours] == [False] * 4 + [True] * 2
    *before, table, verdict = check.render(json.loads(json.dumps(report))).split("\n\n")
    assert verdict == "PASSED" and f"torch {torch.__version__}, Triton" in table and ("alone on" in table) == shared
    figures, link = ("50 +60 +1.20x", "(gloo|nccl), (serial|overlapped)") if linked else ("40 +50 +1.25x", "no link")
    rows = [("decoding +1", 2, "1"), ("forward +256", 2, "256"), ("training step +256", 6, "256, back 256")]
    for line, (case, gemms, chunks) in zip(table.splitlines()[3:], rows, strict=True):
        assert re.fullmatch(rf" +{case} +{figures} +{gemms} \w+ +{chunks}; {link}", line), table
    assert re.findall(r"(mlp|block) +256 +60 +60 +1.00x", before[-1]) == (["mlp", "block"] if linked else [])


@pytest.mark.fallback
def test_if_one_rank_lacks_the_memory_none_is_timed_and_the_report_says_so(mesh):
    report, ours, plain = timed_on_stand_ins(mesh, 2, free=1024 if mesh.get_local_rank() else 2**30)
    assert report["passed"] and not ours and not plain
    assert re.search("Speed was not measured: it needs .* and 1 KiB are free", check.render(report))


def test_the_table_shows_ranks_that_chose_differently():
    gemms = [{"triton-cuda": 4}, {"triton-cuda": 2, "cublas": 2}, {"triton-cuda": 4}]
    row = dict(case="forward", tokens=8, ours_us=20, pytorch_us=10, gemms=gemms, chunks=[[6, 2]])
    shown = check_speed._cells(row | dict(overlapped=True, transports=["nccl"]))
    assert shown[-3:] == ("0.50x", "4 Triton / 2 cuBLAS + 2 Triton", "6+2; nccl, overlapped")
