"""The search runs the real kernels, and a fake timer says which is fastest."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from unittest import mock

import pytest
import torch

import tp_triton as tp
from tests.support.helpers import profile_of, randn
from tests.support.ranks import DEVICE
from tp_triton.cli import tune
from tp_triton.cli import tune as command
from tp_triton.cli.main import main
from tp_triton.comm import machine
from tp_triton.compute import grouped_torch, race
from tp_triton.compute.matmul import PLAIN, matmul
from tp_triton.compute.operands import Gemm
from tp_triton.kernels.config import Config, Problem
from tp_triton.kernels.device import card_of
from tp_triton.kernels.offline import CARDS
from tp_triton.kernels.tilings import defaults
from tp_triton.models.sizes import ExpertSizes, Sizes
from tp_triton.schedule import chunks as schedule
from tp_triton.schedule import profiles, tables
from tp_triton.tuning import trial, tuner
from tp_triton.tuning.candidates import candidates
from tp_triton.tuning.shard import Lora, Shard

CARD = card_of(torch.device(DEVICE))
GPT = Sizes(32, 64, 2, 2, 16, 1, 0, "gelu", False, True, "layer")
LLAMA = Sizes(32, 64, 2, 1, 16, 1, 0, "silu", True, False, "rms")
FEW = [Config(64, 32, 32, 4, 2), Config(32, 64, 32, 4, 2), Config(64, 64, 32, 4, 2, split_k=2)]


@pytest.fixture
def few(monkeypatch):
    monkeypatch.setattr(tuner, "candidates", lambda problem, *_: [config for config in FEW if config.suits(problem)])


def last_is_fastest(attempt):
    return 100.0 if attempt.config is None else 30.0 - 10 * FEW.index(attempt.config)


def block_gemms(sizes, tokens, mesh=None, **options):
    """What a real block, and its parts on their own, ask for in inference and in training."""
    block = tp.ParallelBlock(
        sizes.hidden, sizes.heads, sizes.intermediate, num_kv_heads=sizes.kv_heads, gated=sizes.gated, bias=sizes.bias,
        norm=sizes.norm, mesh=mesh, device=DEVICE, dtype=torch.bfloat16, **options,
    )  # fmt: skip
    x = randn(1, tokens, sizes.hidden, dtype=torch.bfloat16).requires_grad_()
    with tp.explain() as trace:
        for module in (block, block.attn, block.mlp):
            module(x).backward(torch.ones_like(x))
            with torch.no_grad():
                module(x)
    return trace.gemms, profile_of(block)


@pytest.mark.parametrize("sizes", [GPT, LLAMA], ids=["gpt", "llama"])
@pytest.mark.long
def test_a_block_then_runs_every_gemm_as_tuned(cache, few, sizes):
    rows = tuner.tune(Shard(sizes, 1, torch.bfloat16), [72], DEVICE, last_is_fastest)
    found = {(bool(r["widths"]), r["default_us"], r["tuned_us"], r["cublas_us"], r["timed"]) for r in rows}
    assert found == {(False, 30, 10, 100, 3), (True, 30, 10, 100, 3)}
    gemms, reason = block_gemms(sizes, 72)[0], f"tuned, in {cache / 'table.json'}"
    assert all((gemm.config, gemm.reason) == (FEW[2], reason) for gemm in gemms)
    assert {tables.gemm_key(CARD, gemm.problem) for gemm in gemms} == {row["key"] for row in rows}


@pytest.mark.fallback
@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_the_problems_are_those_of_every_ranks_shard(mesh, sequence_parallel):
    sizes = Sizes(384, 257, 3, 1, 128, 1, 0, "silu", True, False, "rms")  # the two ranks' widths have other keys
    gemms, profile = block_gemms(sizes, 512 // (1 + sequence_parallel), mesh, sequence_parallel=sequence_parallel)
    shard = Shard(sizes, 2, torch.bfloat16, sequence_parallel)
    found = tuner.problems(shard, [512], CARD, profile)
    keys = {tables.gemm_key(CARD, attempt.problem) for attempt in found.values()}  # CPUs leave the link no SMs
    # The fallback has no need to copy the operands that TMA refuses. At these sizes, the kernels' path copies them all.
    assert {tables.gemm_key(CARD, gemm.problem._replace(aligned=True)) for gemm in gemms} < keys


def test_an_adapted_gemm_is_judged_and_stored_under_a_key_of_its_own(cache, few):
    shard = Shard(LLAMA, 1, torch.bfloat16, lora=Lora(8))
    keys = tuner.problems(shard, [3], CARD, tables.known_profile(CARD, 1))
    (row,) = tuner.tune(shard, [3], DEVICE, last_is_fastest, skip=[key for key in keys if "gated+lora|" not in key])
    assert (row["rank"], row["timed"], row["rejected"]) == (32, 3, {})


@pytest.mark.long
@pytest.mark.parametrize("has_rival", [False, True])
def test_grouped_gemms_are_judged_and_then_run_as_tuned(cache, has_rival):
    shard, right = Shard(LLAMA._replace(experts=ExpertSizes(2, 2)), 1, torch.bfloat16), trial.launch_grouped

    def first_is_wrong(call, config, sms):
        right(call, config, sms)
        if config == FEW[0]:
            call.out[-1] = 0

    keys = tuner.problems(shard, [72], CARD, tables.known_profile(CARD, 1))
    with (
        mock.patch.object(tuner, "tilings", lambda *_: FEW[:2]),
        mock.patch.object(trial, "launch_grouped", first_is_wrong),
        mock.patch.object(grouped_torch, "_has_cutlass", lambda device: has_rival),
    ):
        rows = tuner.tune(shard, [72], DEVICE, last_is_fastest, skip=[key for key in keys if "groups" not in key])
    assert {(row["tuned"], *row["rejected"], row["cublas_us"]) for row in rows} == {
        (str(FEW[1]), str(FEW[0]), 100 if has_rival else None)
    }
    assert "in 2 groups" in tune.render({"device": "", "table": "", "stored": True, "gemms": rows})
    with tp.explain() as trace:
        shard.call("block", shard.inputs("block", 72, DEVICE), "", train=True)()
    assert [gemm.config for gemm in trace.gemms if "groups" in gemm.problem.epilogue] == [FEW[1]] * 6


def test_the_problems_include_those_of_ranks_that_add_no_residual():
    """In fp32, the first rank's last GEMM adds it. Only the block runs in chunks of 256 here."""
    shard = Shard(GPT._replace(intermediate=512), 2, torch.float32)
    chunks = {"row": (512,), "mlp": (512,), "block": (256, 256)}
    confirmed = tuple((schedule.key(shard.work(layer), 512), sizes) for layer, sizes in chunks.items())
    found = tuner.problems(shard, [512], CARD, replace(profiles.preset("pcie", 2), confirmed=confirmed))
    assert {t.problem.epilogue for t in found.values() if t.problem[:3] == (256, 32, 256)} == {"none", "none+add"}


@pytest.mark.parametrize("tokens", [3, 72])
def test_every_real_candidate_is_right(cache, tokens):
    shard = Shard(LLAMA._replace(hidden=512), 1, torch.bfloat16)
    skip = [
        key for key in tuner.problems(shard, [tokens], CARD, tables.known_profile(CARD, 1)) if "|silu+gated|" not in key
    ]
    (row,) = tuner.tune(shard, [tokens], DEVICE, lambda _: 1.0, skip=skip)
    assert row["timed"] > 10 and not [why for why in row["rejected"].values() if "OutOfResources" not in why]


@pytest.mark.parametrize("card", CARDS.values(), ids=CARDS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize(("m", "ways"), [(1, 1), (64, 2), (8192, 1), (8192, 2)])
def test_candidates_fit_the_card_and_start_with_the_default(card, dtype, m, ways):
    problem = Problem(m, 1024, 8192, dtype, "NT", ways=ways)
    found = candidates(problem, card, card.sms)
    assert found[0] == defaults(problem, card, card.sms)[0]
    assert 1 < len(found) <= 36 and all(config.fits(problem, card) for config in found)
    assert any(config.split_k > 1 for config in found) == (m <= 64)


@pytest.mark.parametrize("card", CARDS.values(), ids=CARDS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("m", [16, 8192])
def test_beside_a_transfer_all_candidates_are_made_for_one_block_an_sm(card, dtype, m):
    problem, sms = Problem(m, 4096, 8192, dtype, "NT"), card.sms - 16
    found = candidates(problem, card, sms)
    assert found[0] == defaults(problem, card, sms)[0] and found[0].warps == 8
    assert len(found) >= 3 and {config.blocks_per_sm for config in found} == {1}
    assert all(config.tiles(problem) <= sms for config in found if config.split_k > 1)


def test_a_gemm_is_tuned_alone_and_beside_a_transfer_and_each_keeps_its_winner(cache, few):
    a, b = randn(80, 32, dtype=torch.bfloat16), randn(32, 64, dtype=torch.bfloat16)
    gemms = [Gemm(a, b, a.new_empty(80, 64), PLAIN, None, spare_sms) for spare_sms in (0, 1)]

    def timer(attempt):
        fastest = FEW[1] if attempt.sms == CARD.sms else FEW[2]
        return 1.0 if attempt.config == fastest else 2.0

    on_meta = [gemm.map(lambda _, tensor: tensor.to("meta")) for gemm in gemms]
    with mock.patch.object(Shard, "gemms", return_value=on_meta):
        rows = tuner.tune(Shard(GPT, 2, torch.bfloat16), [80], DEVICE, timer)
    assert sorted(row["sms"] for row in rows) == [CARD.sms - 1, CARD.sms]
    with tp.explain() as trace:
        for gemm in gemms:
            matmul(*gemm)
    assert [gemm[2::2] for gemm in trace.gemms] == [(config, f"tuned, in {cache / 'table.json'}") for config in FEW[1:]]


def test_another_tritons_winner_is_a_candidate(cache):
    problem, winner = Problem(80, 64, 32, "bfloat16", "NT"), Config(32, 16, 16, 2, 1)
    assert winner not in (before := candidates(problem, CARD, CARD.sms))
    with mock.patch("triton.__version__", "3.5.0"):
        tables.store({tables.gemm_key(CARD, problem): tables.Tuned(winner)})
    assert candidates(problem, CARD, CARD.sms) == [*before, winner]


@pytest.mark.parametrize("m", [16, 8192])
def test_sm120_is_tuned_as_the_other_cards_with_its_memory_and_instructions(m):
    problem, card = Problem(m, 4096, 8192, "bfloat16", "NT"), CARDS["sm120"]
    found = candidates(problem, card, card.sms)
    assert len(found) >= 8 and not any(config.tma for config in found)
    assert found == candidates(problem, card._replace(capability=89), card.sms)


@pytest.mark.parametrize("fault", ["writes nothing", "is wrong", "raises"])
def test_a_faulty_candidate_never_wins(cache, few, monkeypatch, fault):
    launch = race.launch_gemm

    def faulty(*arguments):
        if arguments[6] != FEW[2]:
            return launch(*arguments)
        if fault == "raises":
            raise RuntimeError("no such kernel")
        if fault == "is wrong":
            launch(*arguments)
            arguments[2][-1, -1] += 4

    monkeypatch.setattr(race, "launch_gemm", faulty)
    monkeypatch.setattr(trial, "_PIECE", 128)  # so the wrong element is in the last of several
    rows = tuner.tune(Shard(GPT, 1, torch.bfloat16), [8], DEVICE, last_is_fastest)
    assert {row["tuned"] for row in rows} == {str(FEW[1])}
    assert {(*row["rejected"],) for row in rows} == {(str(FEW[2]),)}
    report = command._report(torch.device(DEVICE), rows)
    assert report["passed"] == (fault == "raises") == ("wrong result" not in command.render(report))


def test_no_working_candidate_is_an_error(cache, few, monkeypatch):
    monkeypatch.setattr(race, "launch_gemm", lambda *_: None)
    with pytest.raises(RuntimeError, match=r"no configuration works.*wrong result"):
        tuner.tune(Shard(GPT, 1, torch.bfloat16), [8], DEVICE, last_is_fastest)
    assert not tables.read(cache / "table.json").gemms


@pytest.mark.parametrize(("cublas_us", "used"), [(9.0, True), (9.9, False)])
def test_cublas_is_used_where_it_is_clearly_faster(cache, few, cublas_us, used):
    tuner.tune(Shard(GPT, 1, torch.bfloat16), [8], DEVICE, lambda t: last_is_fastest(t) if t.config else cublas_us)
    with tp.explain() as trace, torch.no_grad():
        tp.ParallelMLP(32, 64, device=DEVICE, dtype=torch.bfloat16)(randn(8, 32, dtype=torch.bfloat16))
    assert [gemm.backend == "cublas" for gemm in trace.gemms] == [used, used]


def test_an_interrupted_run_keeps_what_it_finished(cache, few):
    timer = mock.Mock(side_effect=[1.0] * 15 + [KeyboardInterrupt])  # seven timings a GEMM
    with pytest.raises(KeyboardInterrupt):
        tuner.tune(Shard(GPT, 1, torch.bfloat16), [8], DEVICE, timer)
    assert len(tables.read(cache / "table.json").gemms) == 2


def test_a_lost_cuda_context_ends_the_search(cache, few):
    timer = mock.Mock(side_effect=torch.AcceleratorError("an illegal memory access"))
    with pytest.raises(torch.AcceleratorError):
        tuner.tune(Shard(GPT, 1, torch.bfloat16), [8], DEVICE, timer)
    assert timer.call_count == 1 and not tables.read(cache / "table.json").gemms


@pytest.mark.parametrize("writable", [True, False])
@pytest.mark.filterwarnings("ignore:the tuning table")
def test_the_command_with_a_stand_in_gpu(cache, few, monkeypatch, capsys, writable):
    if not writable:
        (cache / "table.json").mkdir()
    search = tuner.tune
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (2**30, 2**30))
    for module in (command, tuner, machine):
        monkeypatch.setattr(module, "card_of", lambda _: CARD)
    monkeypatch.setattr(tuner, "tune", lambda shard, tokens, _: search(shard, tokens, DEVICE, last_is_fastest))
    assert main(["tune", "--hidden", "32", "--tokens", "8", "--json"]) == (0 if writable else 1)
    printed = capsys.readouterr()
    assert "timing: 100%" in printed.err
    text = command.render(json.loads(printed.out))
    assert "30.0   10.0   100.0" in text and ("NOT SAVED" not in text) == writable
    assert main(["tune", "--hidden", "65536", "--tokens", "1000000"]) == 2
    assert "has 1.0 GiB free" in capsys.readouterr().err


def compile_in_workers():
    """Prints the compiler's verdicts, and whether a launch in this process then finds its kernel in the disk cache."""
    import triton

    from tp_triton.kernels import offline

    card, too_large = CARDS["sm90"], Config(128, 128, 256, 8, 4, tma=True)
    key, attempt = tuner.problems(Shard(GPT, 1, torch.bfloat16), [8], card, tables.known_profile(card, 1)).popitem()
    with mock.patch.object(tuner, "candidates", lambda *_: [FEW[0], too_large]):
        reasons = list(tuner.prepare({key: attempt}, card)[key].values())
    hits = []
    triton.knobs.compilation.listener = lambda cache_hit, **_: hits.append(cache_hit)
    with offline.compiling_for(card):
        attempt._replace(config=FEW[0])()
    print(json.dumps([reasons, hits]))


@pytest.mark.slow
def test_workers_compile_into_the_disk_cache_and_prune(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    program = f"import {__name__} as test; test.compile_in_workers()"
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    (fitting, too_large), hits = json.loads(done.stdout)
    assert fitting is None and too_large.startswith("OutOfResources") and hits == [True]
