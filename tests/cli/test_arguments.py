"""Bad command lines."""

import sys
from unittest import mock

import pytest
import torch

from tp_triton.cli import ranks
from tp_triton.cli.main import main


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
        ("estimate --hidden 64 --lora-targets q", "need --lora-rank"),
        ("estimate --hidden 64 --lora-rank 8 --lora-targets gate", "the MLP is not gated"),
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
