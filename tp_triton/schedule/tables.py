"""Measured GEMM configurations and link profiles: the user's table, over those shipped in the package.

A table is JSON: `{"format": "tp-triton-table", "version": 1, "gemms": {key: entry}, "links": {key: profile}}`.
"""

import json
import os
import time
import unicodedata
import warnings
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import triton
from filelock import FileLock

from tp_triton.kernels.config import Card, Config, Problem, cdiv
from tp_triton.schedule import profiles
from tp_triton.schedule.profiles import Profile

FORMAT, VERSION = "tp-triton-table", 1
BESIDE = "|beside a transfer"  # ends the key of a GEMM that leaves SMs free
SHIPPED = Path(__file__).parent.parent / "tuned"


class Tuned(NamedTuple):
    config: Config  # our fastest
    use_cublas: bool = False  # cuBLAS measured faster still
    us: float | None = None
    cublas_us: float | None = None

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Tuned":
        if type(fields.get("use_cublas", False)) is not bool:
            raise ValueError(f"use_cublas must be true or false, not {fields['use_cublas']!r}")
        return cls(Config(**fields["config"]), **{name: fields[name] for name in cls._fields[1:] if name in fields})


class Table(NamedTuple):
    gemms: dict[str, Tuned]
    links: dict[str, Profile]


class StartingPoint(NamedTuple):
    """A configuration that was tuned for the same GEMM, but under another Triton or on other SMs."""

    config: Config
    triton: str
    beside: bool
    path: Path


def user_path() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.path.expanduser(os.environ.get("TP_TRITON_CACHE") or home / "tp-triton")) / "table.json"


def gemm_key(card: Card, problem: Problem, sms: int | None = None) -> str:
    """Tokens round up to a power of two, and a weight's sides to a multiple of 128. No `sms` means all."""
    tokens = 2 if problem.layout == "TN" else 0  # in a weight gradient they are K
    sizes = [
        max(16, 1 << (size - 1).bit_length()) if axis == tokens else cdiv(size, 128) * 128
        for axis, size in enumerate(problem[:3])
    ]
    layout = problem.layout + "+unaligned" * (not problem.aligned)
    epilogue = problem.epilogue + "+gated" * (problem.ways > 1)
    for sides, name in ((problem.widths, "outputs"), (problem.depths, "terms")):
        epilogue += f"+{len(sides)} {name}" * bool(sides)
    key = f"{card.name}|triton {triton.__version__}|{problem.dtype}|{layout}|{epilogue}|{'x'.join(map(str, sizes))}"
    return key + BESIDE * (sms is not None and sms < card.sms)


def _key_parts(key: str) -> tuple[str, str, bool]:
    """The card and the GEMM, Triton's version, and whether it is beside a transfer."""
    card, _, rest = key.removesuffix(BESIDE).partition("|triton ")
    version, _, gemm = rest.partition("|")
    return f"{card}|{gemm}", version, key.endswith(BESIDE)


def link_key(card: Card, ranks: int, hosts: int) -> str:
    return f"{card.name}|{ranks} ranks|{hosts} hosts"


class Tables:
    """Several tables, of which the first that has a key counts."""

    def __init__(self, *paths: Path) -> None:
        self.tables = {path: read(path) for path in paths}
        self._by_gemm: dict[str, list[StartingPoint]] = {}
        for path, table in self.tables.items():
            for key, tuned in table.gemms.items():
                gemm, version, beside = _key_parts(key)
                if version.isprintable():  # `explain` prints it
                    self._by_gemm.setdefault(gemm, []).append(StartingPoint(tuned.config, version, beside, path))

    def gemm(self, card: Card, problem: Problem, sms: int | None = None) -> tuple[Tuned, Path] | None:
        key = gemm_key(card, problem, sms)
        return next(((table.gemms[key], path) for path, table in self.tables.items() if key in table.gemms), None)

    def starting_points(self, card: Card, problem: Problem, sms: int) -> list[StartingPoint]:
        """The GEMM's entries under other keys that fit the card: this Triton's first, then those of the same kind.

        Beside a transfer an SM gets one block, so a configuration that won with several says nothing there.
        """
        gemm, version, beside = _key_parts(gemm_key(card, problem, sms))
        points = [
            point
            for point in self._by_gemm.get(gemm, ())
            if (point.triton, point.beside) != (version, beside)
            and not (beside and point.config.blocks_per_sm > 1)
            and point.config.fits(problem, card)
        ]
        return sorted(points, key=lambda point: (point.triton != version, point.beside != beside))

    def link(self, key: str) -> Profile | None:
        return next((table.links[key] for table in self.tables.values() if key in table.links), None)


@cache
def loaded() -> Tables:
    """Read once a process, and again after `store`."""
    return Tables(user_path(), *sorted(SHIPPED.glob("*.json")))


def known_profile(card: Card | None, ranks: int, hosts: int = 1, nvlinks: int = 0) -> Profile:
    """Measured if a table has it, and otherwise assumed. No card means CPUs, which have no entries."""
    measured = loaded().link(link_key(card, ranks, hosts)) if card else None
    if measured and not measured.link_sms:  # the format allows it, but NCCL cannot run on none
        return replace(measured, sms=max(2, measured.sms), link_sms=1)
    return measured or profiles.assumed(card, ranks, hosts > 1, nvlinks)


def read(path: Path) -> Table:
    """A table only makes things faster, so a bad one costs a warning. Its good entries still count."""
    table, faults = Table({}, {}), []
    try:
        document = _document(path)
    except (OSError, ValueError, RecursionError) as error:
        _warn(path, f"is ignored: {error}")
        return table
    parsers: dict[str, Callable[[Any], Any]] = {"gemms": Tuned.from_json, "links": _profile}
    for section, parse in parsers.items():
        for key, fields in document[section].items():
            try:
                getattr(table, section)[key] = parse(fields)
            except (ValueError, TypeError, KeyError, AttributeError) as error:
                faults.append(f"{key!r}: {error!r}")
    if faults:
        _warn(path, f"has {len(faults)} entries that are ignored. The first is {faults[0]}")
    return table


def store(gemms: dict[str, Tuned] | None = None, links: dict[str, Profile] | None = None) -> bool:
    """Adds entries to the user's table, atomically and under a lock. Warns and returns False if it cannot."""
    path = Path(os.path.realpath(user_path()))  # replacing a link would part it from the table that it shares
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock"), timeout=60):
            try:
                document = _document(path)
            except (ValueError, RecursionError) as error:  # not ours to destroy
                aside = path.rename(path.with_suffix(f".{time.time_ns()}.bad"))
                _warn(path, f"is moved to {aside.name}: {error}")
                document = _document(path)
            for key, tuned in (gemms or {}).items():
                document["gemms"][key] = tuned._asdict() | {"config": asdict(tuned.config)}
            document["links"] |= {key: profile.to_json() for key, profile in (links or {}).items()}
            with (draft := path.with_suffix(".draft")).open("w", encoding="utf-8") as file:
                json.dump(document, file, indent=1, sort_keys=True)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
    except OSError as error:
        _warn(path, f"cannot be written: {error}")
        return False
    loaded.cache_clear()
    return True


def _profile(fields: dict[str, Any]) -> Profile:
    profile = Profile.from_json(fields)
    sources = (profile.source, profile.peer.source if profile.peer else "")
    for name in (*sources, *dict(profile.confirmed)):  # `explain` prints the sources
        if not isinstance(name, str) or {"Cc", "Cs"}.intersection(map(unicodedata.category, name)):
            raise ValueError(f"{name!r} is not a line of text")
    return profile


def _document(path: Path) -> dict[str, Any]:
    empty: dict[str, Any] = {"format": FORMAT, "version": VERSION, "gemms": {}, "links": {}}
    document = json.loads(path.read_bytes()) if path.exists() else empty
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError(f'it does not say "format": "{FORMAT}"')
    if document.get("version") != VERSION:  # an OSError, so that `store` leaves it to the release that reads it
        raise OSError(f"it has version {document.get('version')!r}, and this release reads version {VERSION}")
    document = empty | document
    if not all(isinstance(document[section], dict) for section in ("gemms", "links")):
        raise ValueError('its "gemms" and "links" must be objects')
    return document


_warned: set[str] = set()


def _warn(path: Path, what: str) -> None:
    if (real := os.path.realpath(path)) not in _warned:
        _warned.add(real)
        warnings.warn(f"the tuning table {path} {what}", stacklevel=2)
