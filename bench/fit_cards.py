"""Derives each card's curves and rates from tables of measurements, and writes their errors into the manual.

FOLDER holds `nccl.csv`, with the columns `card, op, ranks, bytes, us`, and `gemm.csv`, with `card, m, n, k, us` for
16-bit products through cuBLAS. `tests/public_timings` is a small sample of both.
"""

import argparse
import csv
from collections import defaultdict
from collections.abc import Iterator, Sequence
from math import inf
from pathlib import Path
from statistics import geometric_mean

import numpy as np

from bench.common import results
from tp_triton.schedule import steps
from tp_triton.schedule.cards import CARDS
from tp_triton.schedule.profiles import Curve, Profile

RANKS, OPS = (2, 4, 8), ("all_reduce", "all_gather", "reduce_scatter")
SIZES = (2**12, 2**16, 2**18, *(2**power for power in range(20, 30)))  # that a curve keeps
LEAST_BYTES, LINK_TARGET = 2**23, 0.10  # the worst error of an all-reduce from that size up
LEAST_ROWS = 65  # of the GEMMs that are judged

Links = dict[tuple[str, int, str], dict[int, float]]  # microseconds by card, ranks and collective, and then by bytes
Gemms = dict[str, np.ndarray]  # by card, a row of m, n, k and microseconds for each product

_HEADER = '''"""Curves and rates of the cards in `cards.CARDS`. `python -m bench.fit_cards` writes this file.

They are derived from NVIDIA's measurements in ai-dynamo/aiconfigurator (Apache-2.0, commit 095f58a), which timed the
collectives with nccl-tests and the GEMMs through cuBLAS.
"""
'''
_NO_LINK: Curve = ((1, 1.0), (2, 2.0))


def _rows(path: Path, names: Sequence[str], numbers: Sequence[str]) -> Iterator[tuple[list[str], list[float]]]:
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            for row in (reader := csv.DictReader(file, restval="")):
                values = [float(row[column]) for column in numbers]
                if not all(0 < value < inf for value in values):
                    raise ValueError(f"line {reader.line_num} has a number that is not positive")
                yield [row[column] for column in names], values
    except (OSError, KeyError, ValueError) as error:
        raise SystemExit(f"{path} must be a table of {', '.join((*names, *numbers))}: {error!r}") from None


def read(folder: Path) -> tuple[Links, Gemms]:
    links: Links = defaultdict(dict)
    for (card, op), (ranks, nbytes, us) in _rows(folder / "nccl.csv", ("card", "op"), ("ranks", "bytes", "us")):
        links[card, int(ranks), op][int(nbytes)] = us
    gemms = defaultdict(list)
    for (card,), values in _rows(folder / "gemm.csv", ("card",), ("m", "n", "k", "us")):
        gemms[card].append(values)
    return dict(links), {card: np.array(rows) for card, rows in gemms.items()}


def curve(*timings: dict[int, float], sizes: Sequence[int] = SIZES) -> Curve:
    """The measurements at `sizes`. Collectives that share a curve get their geometric mean."""
    means = [geometric_mean(times[size] for times in timings) for size in sizes]
    return tuple((size, round(us, 1) if us < 100 else round(us)) for size, us in zip(sizes, means))


def rates(card: str, gemms: np.ndarray) -> tuple[float, float]:
    """TFLOP/s and memory gigabytes a second: each the median over the products that are clearly bound by it."""
    m, n, k, us = gemms.T
    large, thin = (m >= 2048) & (n * k >= 2**23), (m <= 64) & (n * k >= 2**25)  # that weight is too large to be cached
    if not (large.any() and thin.any()):
        raise SystemExit(f"gemm.csv lacks {card}'s products of large weights by over 2047 rows, or by under 65")

    def rate(bound: np.ndarray, tflops: float, memory_gbps: float) -> float:
        """The model's time at a rate of 1, over the measured time."""
        at_one = _gemm_us(gemms[bound], _card(card, tflops, memory_gbps))
        return float(round(np.median((at_one - steps.GAP_US) / (us[bound] - steps.GAP_US))))

    return rate(large, 1.0, 1e12), rate(thin, 1e12, 1.0)


def _card(card: str, tflops: float, memory_gbps: float) -> Profile:
    return Profile(card, _NO_LINK, _NO_LINK, sms=CARDS[card].sms, tflops=tflops, memory_gbps=memory_gbps)


def _gemm_us(gemms: np.ndarray, profile: Profile) -> np.ndarray:
    m, n, k, _ = gemms.T
    return steps.gemm_us(m, n, k, 2, profile.sms, profile)


def gemm_errors(gemms: np.ndarray, profile: Profile) -> np.ndarray:
    """Relative, for the products of `LEAST_ROWS` rows or more."""
    judged = gemms[gemms[:, 0] >= LEAST_ROWS]
    return abs(_gemm_us(judged, profile) / judged[:, 3] - 1)


def held_out_gemm_errors(card: str, gemms: np.ndarray) -> np.ndarray:
    """The products of each N, by rates that were fitted without any product that has that N or K."""
    errors = []
    for side in np.unique(gemms[:, 1]):
        unseen = _card(card, *rates(card, gemms[(gemms[:, 1:3] != side).all(1)]))
        errors.append(gemm_errors(gemms[gemms[:, 1] == side], unseen))
    return np.concatenate(errors)


def link_errors(times: dict[int, float], profile: Profile, op: str = "all_reduce") -> list[float]:
    """Relative, for the messages of `LEAST_BYTES` or more."""
    return [abs(profile.link_us(op, size) / us - 1) for size, us in times.items() if size >= LEAST_BYTES]


def held_out_link_errors(times: dict[int, float]) -> list[float]:
    """Each size, by a curve that lacks it. That curve's gap is twice as wide as any in the one that we ship."""
    errors = []
    for size, us in times.items():
        others = curve(times, sizes=[other for other in SIZES if other != size])
        errors += link_errors({size: us}, Profile("held out", others, others))
    return errors


def module(links: Links, gemms: Gemms) -> str:
    """The source of `public_timings.py`."""
    lines = [_HEADER, f"SIZES = tuple(2**power for power in {tuple(size.bit_length() - 1 for size in SIZES)})"]
    lines += ["", "# 16-bit TFLOP/s, and memory gigabytes a second.", "RATES = {"]
    lines += [*(f'    "{card}": {rates(card, gemms[card])},' for card in CARDS), "}"]
    for name, about, ops in (
        ("ALL_REDUCE", "Microseconds at `SIZES`, by card and ranks.", OPS[:1]),
        ("SCATTER", "The geometric mean of an all-gather and a reduce-scatter, by the whole tensor's size.", OPS[1:]),
    ):
        lines += ["", f"# {about}", f"{name}: dict[str, dict[int, tuple[float, ...]]] = {{"]
        for card in CARDS:
            lines.append(f'    "{card}": {{')
            for ranks in RANKS:
                times = (us for _, us in curve(*(links[card, ranks, op] for op in ops)))
                lines.append(f"        {ranks}: {tuple(times)},")
            lines.append("    },")
        lines.append("}")
    return "\n".join(lines) + "\n"


def error_tables(links: Links, gemms: Gemms) -> Iterator[str]:
    link_rows, gemm_rows = [], []
    for card in CARDS:
        own, held_out, halves = [], [], []
        for ranks in RANKS:
            times, *both = (links[card, ranks, op] for op in OPS)
            profile = Profile(card, curve(times), curve(*both))
            own += link_errors(times, profile)
            held_out.append(held_out_link_errors(times))
            halves += [error for op, half in zip(OPS[1:], both) for error in link_errors(half, profile, op)]
        worst = (f"{max(errors):.1%}" for errors in (own, *held_out))
        link_rows.append((card, *worst, f"{np.median(np.concatenate(held_out)):.1%}", f"{max(halves):.1%}"))
        profile = _card(card, *rates(card, gemms[card]))
        errors, unseen = gemm_errors(gemms[card], profile), held_out_gemm_errors(card, gemms[card])
        medians = (f"{np.median(each):.1%}" for each in (errors, unseen))
        few_rows = np.median(gemm_errors(gemms[card][gemms[card][:, 0] <= 1024], profile))
        fitted = f"{profile.tflops:.0f}", f"{profile.memory_gbps:.0f}"
        gemm_rows.append((card, *fitted, len(errors), *medians, f"{few_rows:.1%}", f"{np.quantile(errors, 0.9):.1%}"))
    held = [f"held out, worst on {ranks} ranks" for ranks in RANKS]
    yield results.table(("card", "all-reduce, worst", *held, "held out, median", "gather or scatter, worst"), link_rows)
    columns = "TFLOP/s", "memory, GB/s", "GEMMs", "median", "held out, median", "median to 1024 rows", "90th percentile"
    yield results.table(("card", *columns), gemm_rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.fit_cards", description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    links, gemms = read(parser.parse_args().folder)
    for card in CARDS:
        if card not in gemms:
            raise SystemExit(f"gemm.csv lacks {card}")
        for ranks in RANKS:
            for op in OPS:
                if missing := [size for size in SIZES if size not in links.get((card, ranks, op), ())]:
                    raise SystemExit(f"nccl.csv lacks {op} of {missing[0]} bytes on {ranks} ranks of {card}")
    source, tables = module(links, gemms), list(error_tables(links, gemms))
    page = results.ROOT / "docs/performance.md"
    page.write_text(results.with_section(page, page.read_text("utf-8"), "fit", tables), "utf-8")
    (results.ROOT / "tp_triton/schedule/public_timings.py").write_text(source, "utf-8")
    print(*tables, sep="\n\n")


if __name__ == "__main__":
    main()
