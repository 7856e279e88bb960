"""Each card's curves and rates: against public measurements, how they are derived, and which a program gets."""

import runpy
import shutil
import sys
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import pytest

from bench import fit_cards
from bench.common import results
from tp_triton.kernels.config import Card
from tp_triton.schedule import cards, chunks, cost, profiles, public_timings, steps
from tp_triton.schedule.cards import CARDS
from tp_triton.schedule.work import Work

LINKS, GEMMS = fit_cards.read(Path(__file__).parents[1] / "public_timings")
each_card = pytest.mark.parametrize("card", CARDS)


def preset(card, ranks=8):
    return profiles.preset(CARDS[card].link, ranks, card)


@each_card
@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_an_all_reduce_is_within_a_tenth_of_the_measurements(card, ranks):
    errors = fit_cards.link_errors(LINKS[card, ranks, "all_reduce"], preset(card, ranks))
    assert len(errors) == 3 and max(errors) <= 0.10
    gather, scatter = (LINKS[card, ranks, op][2**25] for op in ("all_gather", "reduce_scatter"))
    assert preset(card, ranks).link_us("all_gather", 2**25) == pytest.approx((gather * scatter) ** 0.5, rel=0.01)


@each_card
def test_gemms_are_within_a_median_of_15_percent_of_the_measurements(card):
    errors = fit_cards.gemm_errors(GEMMS[card], preset(card))
    assert len(errors) == 25 and np.median(errors) <= 0.15


def test_the_sample_tells_the_cards_apart():
    for card, other in product(["a100", "h100", "b200", "rtx-pro-6000"], repeat=2):
        if card != other:
            assert np.median(fit_cards.gemm_errors(GEMMS[card], preset(other))) > 0.15
            assert max(fit_cards.link_errors(LINKS[card, 8, "all_reduce"], preset(other))) > 0.10


@pytest.fixture
def invented(tmp_path, monkeypatch):
    """A checkout, and tables that follow the model exactly, but for one all-reduce that takes twice as long."""
    for folder in ("docs", "tp_triton/schedule"):
        (tmp_path / folder).mkdir(parents=True)
    shutil.copy(results.ROOT / "docs/performance.md", tmp_path / "docs")
    links, gemms = ["card,op,ranks,bytes,us"], ["card,m,n,k,us"]
    for card, known in CARDS.items():
        for op, ranks, size in product(fit_cards.OPS, fit_cards.RANKS, fit_cards.SIZES):
            slow = 2 if (card, op, ranks, size) == ("b200", "all_reduce", 4, 2**25) else 1
            links.append(f"{card},{op},{ranks},{size},{slow * (ranks + size / 2**15)}")
        truth = replace(preset(card), tflops=3.0 * known.sms, memory_gbps=1234.0)
        for m, n, k in product([1, 128, 4096], *[[512, 8192, 16384]] * 2):
            gemms.append(f"{card},{m},{n},{k},{steps.gemm_us(m, n, k, 2, known.sms, truth)}")
    (tmp_path / "nccl.csv").write_text("\n".join(links))
    (tmp_path / "gemm.csv").write_text("\n".join(gemms))
    monkeypatch.setattr(results, "ROOT", tmp_path)
    monkeypatch.setattr(sys, "argv", ["fit_cards", str(tmp_path)])
    return tmp_path


def test_the_script_finds_planted_rates_and_only_holding_out_shows_a_planted_outlier(invented):
    fit_cards.main()
    written = runpy.run_path(invented / "tp_triton/schedule/public_timings.py")
    assert written["RATES"] == {card: (3.0 * known.sms, 1234.0) for card, known in CARDS.items()}
    assert written["SIZES"] == public_timings.SIZES and written["ALL_REDUCE"]["h200"][4][-1] == 4 + 2**14
    section = (invented / "docs/performance.md").read_text().split("<!-- begin fit -->")[1].split("<!-- end fit")[0]
    rows = [
        [cell.strip(" %") for cell in line.split("|")[1:6]] for line in section.strip().splitlines()[2 : 2 + len(CARDS)]
    ]
    missed = {card: [float(error) > 100 * fit_cards.LINK_TARGET for error in errors] for card, *errors in rows}
    assert {card: row for card, row in missed.items() if any(row)} == {"b200": [False, False, True, False]}


@pytest.mark.parametrize(
    ("file", "old", "new", "complaint"),
    [
        ("nccl.csv", "h200,all_gather,4,4096", "h200,all_gather,4,4095", "lacks all_gather of 4096 bytes on 4 ranks"),
        ("nccl.csv", "bytes", "size", "must be a table of card, op, ranks, bytes, us"),
        ("gemm.csv", "a100,1,512,512,", "a100,1,512,512,-", "line 2 has a number that is not positive"),
        ("gemm.csv", "l40s", "l4", "lacks l40s"),
        ("gemm.csv", "b200,4096", "b200,1024", "lacks b200's products of large weights"),
    ],
)
def test_the_script_names_what_a_table_lacks_and_writes_nothing(invented, file, old, new, complaint):
    (invented / file).write_text((invented / file).read_text().replace(old, new))
    with pytest.raises(SystemExit, match=complaint):
        fit_cards.main()
    assert not list((invented / "tp_triton/schedule").iterdir())


@pytest.mark.parametrize(
    ("name", "capability", "sms", "named", "nearest"),
    [
        ("NVIDIA A100-SXM4-80GB", 80, 108, True, "a100"),
        ("NVIDIA H100 80GB HBM3", 90, 132, True, "h100"),
        ("NVIDIA H200", 90, 132, True, "h200"),
        ("NVIDIA B200", 100, 148, True, "b200"),
        ("NVIDIA L40S", 89, 142, True, "l40s"),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", 120, 188, True, "rtx-pro-6000"),
        ("NVIDIA H100 PCIe", 90, 114, False, "h100"),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", 80, 14, False, "a100"),
        ("NVIDIA GH200 480GB", 90, 132, False, "h100"),
        ("NVIDIA L40", 89, 142, False, "l40s"),
        ("NVIDIA RTX A1000", 86, 18, False, "l40s"),
        ("NVIDIA GeForce RTX 5090", 120, 170, False, "rtx-pro-6000"),
        ("a card to come", 130, 200, False, "l40s"),
    ],
)
def test_a_program_gets_its_own_cards_rates_or_the_nearests_by_the_sm(name, capability, sms, named, nearest):
    card = Card(name, capability, sms, 0)
    assert cards.named(card) == (nearest if named else None)
    profile = profiles.assumed(card, 2, False)
    assert profile.sms == sms and profile.tflops / sms == pytest.approx(preset(nearest).tflops / CARDS[nearest].sms)
    assert profile.source.startswith("public NCCL" if named and CARDS[nearest].link == "pcie" else "assumed pcie")
    assert profiles.assumed(card, 2, True, 18).source.startswith("assumed infiniband")


@each_card
@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_an_unmeasured_machine_has_its_cards_curves_and_cuts_only_what_gains_at_a_cautious_price(card, ranks):
    known, free = CARDS[card], preset(card, ranks)
    nvlinks = {"a100": 12, "h100": 18, "h200": 18, "b200": 18}.get(card, 0)
    profile = profiles.assumed(Card(f"NVIDIA {known.label}", known.capability, known.sms, 0), ranks, False, nvlinks)
    assert replace(profile, capped=(), beside_rate=1.0) == free
    work = Work("mlp", 8192, (28672 // ranks,), ranks, gated=True)
    assert profile.beside_rate == 0.9 and profile == profiles.cautious(free, card, ranks)
    for tokens in (1024, 8192):
        sizes = chunks.plan(work, tokens, None, profile).sizes
        assert cost.total_us(work, sizes, profile) <= cost.total_us(work, [tokens], free)


@pytest.mark.parametrize(
    ("card", "ranks", "slowdown"), [("h100", 8, 1), ("h100", 4, 1.5), ("b200", 2, 2), ("l40s", 2, 1)]
)
def test_the_cautious_cap_costs_bandwidth_in_proportion_to_the_sms_that_nccl_would_take(card, ranks, slowdown):
    profile = profiles.cautious(preset(card, ranks), card, ranks)
    capped, plain = (profile.link_us("all_reduce", 2**29, capped) for capped in (True, False))
    assert capped / plain == pytest.approx(slowdown, rel=0.01)


def test_a_rank_count_that_was_not_timed_is_scaled_from_the_next():
    times = [preset("h100", ranks).link_us("all_reduce", 2**28) for ranks in (2, 3, 4, 6, 8, 16)]
    assert times[1] == pytest.approx(9.8 + (1181 - 9.8) * (2 / 3) / (3 / 4))
    assert times[3] < times[4] == 1092 < times[5]
    assert preset("h100", 3).source == "public NCCL timings of 4 x H100 on NVLink, scaled to 3 ranks"
