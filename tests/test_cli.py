"""Bad command lines, and `check`."""

import json
import re
import sys
from unittest import mock

import pytest
import torch

import tp_triton as tp
from tests.ranks import DEVICE
from tp_triton.cli import check, ranks
from tp_triton.cli.main import main
from tp_triton.models.sizes import Sizes
from tp_triton.ops import mlp
from tp_triton.schedule.chunks import Schedule
from tp_triton.tuning.shard import Shard

BACKEND = "triton-cuda" if DEVICE == "cuda" else "triton-interpreter"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "required: COMMAND"),
        ("check --tp 0", "from 1 to 1024, not '0'"),
        ("check --tp 500", "1 to 16 local ranks"),
        ("check --dtype int8", "invalid choice: 'int8'"),
        ("check --model ./no/such/folder", "there is no folder ./no/such/folder"),
        ("estimate", "--model --hidden is required"),
        ("estimate --hidden -4", "from 1 to 1048576, not '-4'"),
        ("estimate --hidden 8,192", "whole number"),
        ("estimate --hidden 1048576", "4194304 wide is past the limit of 1048576"),
        ("estimate --hidden 64 --tokens 99999999999999999999999", "from 1 to 16777216"),
        ("estimate --hidden 64 --tp 100000", "from 1 to 1024"),
        ("estimate --hidden 64 --link-gbps 0", "gigabytes a second, not '0'"),
        ("estimate --hidden 64 --link-gbps nan", "gigabytes a second, not 'nan'"),
        ("estimate --hidden 64 --link-gbps fast", "gigabytes a second, not 'fast'"),
        ("estimate --hidden 64 --link pcie --link-gbps 3", "not allowed with"),
        ("estimate --hidden 64 --heads 5", "64 does not divide into 5 heads"),
        ("estimate --hidden 64 --heads 4 --kv-heads 3", "4 heads are not a multiple of 3"),
        ("estimate --model x --heads 4", "cannot go with --heads"),
        ("tune --hidden 64 --tokens 16 0", "from 1 to 16777216"),
        ("tune --hidden 64 --tp 3 --sequence-parallel", "16 tokens do not split evenly over 3 ranks"),
        ("tune --hidden 64 --json", "on a CUDA GPU, and there is none"),
    ],
)
def test_a_bad_command_line_is_refused_with_its_cause(capsys, line, cause):
    with pytest.raises(SystemExit, match="2"), mock.patch("torch.cuda.device_count", return_value=0):
        sys.exit(main(line.split()))
    printed = capsys.readouterr()
    assert cause in printed.err and not printed.out


@pytest.mark.slow
def test_check_as_a_user_runs_it(capfd):
    """`test_packaging` runs the command in a fresh process."""
    assert main(["check", "--json"]) == 0
    report = json.loads(capfd.readouterr().out)
    assert ("overlap" in report) == (torch.cuda.device_count() > 1)
    assert (report["passed"], report["backend"], report["dtype"]) == (True, BACKEND, "bfloat16")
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

    with mock.patch.object(mlp, "bias_gradient", wrong):
        report = check.on_ranks(None, "bfloat16", mesh)
    assert [name for name, error in report["checks"]["MLP"]["errors"].items() if not error["passed"]] == [
        "fc2.bias.grad"
    ]
    with mock.patch.object(ranks, "run", return_value=report), mock.patch("builtins.print") as printed:
        assert main(["check"]) == main(["check", "--json"]) == 1
    text, as_json = (call.args[0] for call in printed.call_args_list)
    assert "MISMATCH" in text and text.endswith("FAILED")
    assert json.loads(as_json, parse_constant=pytest.fail)["passed"] is False


@pytest.mark.fallback
def test_check_reports_the_chosen_schedule_even_where_it_loses(mesh):
    shard = Shard(Sizes(16, 32, 2, 2, 8, 1, 0, "gelu", False, True, "layer"), 2, torch.float32)

    def slower_in_chunks(call, **_):
        with tp.explain() as trace:
            call()
        return 100.0 * len(trace.schedules[0].sizes)

    with mock.patch.object(check, "time_us", slower_in_chunks), mock.patch.object(check, "schedule") as schedule:
        schedule.plan.return_value = Schedule((128, 128), "")
        rows = check.overlap_gain(mesh, shard, 256)
    assert [(row["chunks"], row["one_chunk_us"], row["us"]) for row in rows] == [([128, 128], 100, 200)] * 2
    report = dict(tp=2, shared_gpus=False, device="", link="", backend="", dtype="", checks={}, passed=True)
    assert check.render(report | dict(overlap=rows, peer=None, peer_fault=None)).count("0.50x") == 2


@pytest.mark.fallback
@pytest.mark.parametrize("gpus", [1, 2])
def test_check_times_the_overlap_only_if_each_rank_has_a_gpu(mesh, gpus):
    """The ranks are told that their link is NCCL. They check and race real layers, at a small size."""
    small = Sizes(16, 32, 2, 2, 8, 1, 0, "gelu", False, True, "layer")
    with (
        mock.patch.multiple(check, _TIMED=small, _TIMED_TOKENS=256, time_us=lambda call, **_: (call(), 50.0)[1]),
        mock.patch.object(check, "dist", mock.Mock(**{"get_backend.return_value": "cpu:gloo,cuda:nccl"})),
        mock.patch.object(ranks, "torch", mock.Mock(**{"cuda.device_count.return_value": gpus})),
    ):
        printed = check.render(check.on_ranks(None, "float32", mesh))
    assert printed.endswith("PASSED") and f"2 rank(s) {'on' if gpus == 2 else 'sharing'}" in printed
    assert re.findall(r"(mlp|block) +256 +50 +50 +1.00x", printed) == (["mlp", "block"] if gpus == 2 else [])


@pytest.mark.parametrize(("gpus", "status"), [(4, 0), (2, 2)])
def test_tune_under_torchrun_needs_a_gpu_for_each_rank(monkeypatch, capsys, gpus, status):
    for name in ("TORCHELASTIC_RUN_ID", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
        monkeypatch.setenv(name, "4")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    with mock.patch.object(ranks, "run", return_value=None) as run:  # as on any rank but the first
        assert main(["tune", "--hidden", "64"]) == status
    printed = capsys.readouterr()
    assert not printed.out and ("share a GPU" in printed.err) == bool(status)
    assert [call.args[0].args[0].ranks for call in run.call_args_list] == ([] if status else [4])
