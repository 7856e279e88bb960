"""What has been measured of kernels and links: the user's table, over those shipped in the package.

A table is JSON: `{"format": "tp-triton-table", "version": 1}`, and an object of entries for each field of `Table`.
"""

import json
import math
import os
import time
import unicodedata
import warnings
from collections.abc import Callable
from contextlib import suppress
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
_PATIENCE_SECONDS, _LAYERS_PATIENCE_SECONDS = 60.0, 2.0  # for the lock
_BAD_ENTRY = ValueError, TypeError, KeyError, AttributeError
_unwritable: set[Path] = set()  # a layer does not wait for one of these again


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


class Finding(NamedTuple):
    """Of one kernel, at its first use. Only a GEMM that is right has times, and only if it could be timed."""

    fault: str | None = None
    us: float | None = None
    cublas_us: float | None = None

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Finding":
        found, times = cls(**fields), [fields.get(name) for name in cls._fields[1:]]
        if found.fault is not None:
            _require_text(found.fault)
        if times != [None, None] and not all(isinstance(us, int | float) and 0 <= us < math.inf for us in times):
            raise ValueError(f"us and cublas_us must both be times, or both be null, not {times}")
        return found


class Table(NamedTuple):
    gemms: dict[str, Tuned]
    links: dict[str, Profile]
    first_use: dict[str, Finding]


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
    layout = problem.layout + ("+unaligned" if not problem.aligned else "")
    epilogue = problem.epilogue + ("+gated" if problem.ways > 1 else "")
    for sides, name in ((problem.widths, "outputs"), (problem.depths, "terms")):
        epilogue += f"+{len(sides)} {name}" if sides else ""
    epilogue += "+lora" if problem.rank else ""
    key = f"{card.name}|triton {triton.__version__}|{problem.dtype}|{layout}|{epilogue}|{'x'.join(map(str, sizes))}"
    return key + BESIDE * (sms is not None and sms < card.sms)


def _key_parts(key: str) -> tuple[str, str, bool]:
    """The card and the GEMM, Triton's version, and whether it overlaps with a transfer."""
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

        During a transfer an SM gets one block, so a configuration that won with several says nothing there.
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

    def finding(self, key: str) -> Finding | None:
        """Only the user's table counts: a shipped one knows the card, but not this machine."""
        return next(iter(self.tables.values())).first_use.get(key)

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
    table, faults = Table({}, {}, {}), []
    try:
        document = _document(path)
    except (OSError, ValueError, RecursionError) as error:
        _warn(path, f"is ignored: {error}")
        return table
    for section, parse in _PARSERS.items():
        for key, fields in document[section].items():
            try:
                getattr(table, section)[key] = parse(fields)
            except _BAD_ENTRY as error:
                faults.append(f"{key!r}: {error!r}")
    if faults:
        _warn(path, f"has {len(faults)} entries that are ignored. The first is {faults[0]}")
    return table


def store(gemms: dict[str, Tuned] | None = None, links: dict[str, Profile] | None = None) -> bool:
    """Adds or replaces entries of the user's table, which layers then use. Warns and returns False if it cannot."""

    def change(document: dict[str, Any]) -> bool:
        for key, tuned in (gemms or {}).items():
            document["gemms"][key] = tuned._asdict() | {"config": asdict(tuned.config)}
        document["links"] |= {key: profile.to_json() for key, profile in (links or {}).items()}
        return True

    if stored := _edit(change, _PATIENCE_SECONDS):
        loaded.cache_clear()
    return stored


def remember_link(key: str, profile: Profile) -> Profile:
    """Stores what a group measured when it opened. Returns the profile to go by: another group's, if that was first."""
    return _remember("links", key, profile, profile.to_json(), lambda theirs: True)


def remember_finding(key: str, found: Finding) -> Finding:
    """Returns the one to go by. That is another process's if it was first, unless this one adds a fault or times."""

    def worth(finding: Finding) -> tuple[bool, bool]:
        return bool(finding.fault), finding.us is not None

    return _remember("first_use", key, found, found._asdict(), lambda theirs: worth(theirs) >= worth(found))


def _remember(section: str, key: str, value: Any, fields: dict[str, Any], yields_to: Callable[[Any], bool]) -> Any:
    """Processes measure the same thing at once. Each must go by the stored result, or a later run would differ.

    The other entries are not read again, since the choices that a process has made must hold.
    """

    def change(document: dict[str, Any]) -> bool:
        nonlocal value
        with suppress(*_BAD_ENTRY):  # or a missing one
            if yields_to(theirs := _PARSERS[section](document[section][key])):
                value = theirs
                return False
        document[section][key] = fields
        return True

    if (path := user_path()) not in _unwritable and not _edit(change, _LAYERS_PATIENCE_SECONDS):
        _unwritable.add(path)
    getattr(next(iter(loaded().tables.values())), section)[key] = value
    return value


def _edit(change: Callable[[dict[str, Any]], bool], seconds: float) -> bool:
    """Changes the user's table, atomically and under a lock. `change` returns whether there is anything to write."""
    path = Path(os.path.realpath(user_path()))  # replacing a link would part it from the table that it shares
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")).acquire(seconds, poll_interval=0.002):
            try:
                document = _document(path)
            except (ValueError, RecursionError) as error:  # not ours to destroy
                aside = path.rename(path.with_suffix(f".{time.time_ns()}.bad"))
                _warn(path, f"is moved to {aside.name}: {error}")
                document = _document(path)
            if change(document):
                with (draft := path.with_suffix(".draft")).open("w", encoding="utf-8") as file:
                    file.write(json.dumps(document, indent=1, sort_keys=True))
                    file.flush()
                    os.fsync(file.fileno())
                draft.replace(path)
    except (OSError, NotImplementedError) as error:  # the second from a file system with no locks
        _warn(path, f"cannot be written: {error}")
        return False
    return True


def _profile(fields: dict[str, Any]) -> Profile:
    profile = Profile.from_json(fields)
    sources = (profile.source, profile.peer.source if profile.peer else "")
    for name in (*sources, *dict(profile.confirmed)):  # `explain` prints the sources
        _require_text(name)
    return profile


def _require_text(line: Any) -> None:
    if not isinstance(line, str) or {"Cc", "Cs"}.intersection(map(unicodedata.category, line)):
        raise ValueError(f"{line!r} is not a line of text")


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "gemms": Tuned.from_json,
    "links": _profile,
    "first_use": Finding.from_json,
}


def _document(path: Path) -> dict[str, Any]:
    empty: dict[str, Any] = {"format": FORMAT, "version": VERSION} | {section: {} for section in _PARSERS}
    document = json.loads(path.read_bytes()) if path.exists() else empty
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError(f'it does not say "format": "{FORMAT}"')
    if document.get("version") != VERSION:  # an OSError, so that `store` leaves it to the release that reads it
        raise OSError(f"it has version {document.get('version')!r}, and this release reads version {VERSION}")
    document = empty | document
    if not all(isinstance(document[section], dict) for section in _PARSERS):
        raise ValueError('its "gemms", "links" and "first_use" must be objects')
    return document


_warned: set[str] = set()


def _warn(path: Path, what: str) -> None:
    if (real := os.path.realpath(path)) not in _warned:
        _warned.add(real)
        warnings.warn(f"the tuning table {path} {what}", stacklevel=2)
