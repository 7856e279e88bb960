"""What the cost model knows of a machine: the card's rates and the link's curve."""

import json
from dataclasses import asdict, dataclass, replace
from functools import cached_property, lru_cache
from itertools import pairwise
from math import inf
from typing import Any

import numpy as np

from tp_triton.kernels.config import Card

Curve = tuple[tuple[int, float], ...]  # (bytes, microseconds), by rising size
Numbers = Any  # one number, or a NumPy array of them

# 8 x H100 on NVLink, bf16, 1 to 512 MiB, measured by the authors of TokenWeave (microsoft/tokenweave, figure 5).
_NVLINK_ALL_REDUCE = (36, 56, 67, 94, 137, 219, 348, 646, 1231, 2405)
_NVLINK_REDUCE_SCATTER = (29, 36, 56, 64, 91, 126, 208, 392, 735, 1420)

# Nominal gigabytes a second as vendors quote them, and the assumed latency of a collective in microseconds.
LINKS = {"nvlink": (900.0, 20.0), "pcie": (32.0, 30.0), "infiniband": (50.0, 50.0)}

# Nominal gigabytes a second of one NVLink, both ways together as in `LINKS`, by compute capability. An H100 has 18.
_NVLINK_GBPS = {86: 28.0, 100: 100.0, 103: 100.0}
_OTHER_NVLINK_GBPS = 50.0

# Assumed 16-bit TFLOP/s an SM, and memory gigabytes a second, by compute capability.
_CARD_RATES = {80: (2.4, 1700.0), 90: (5.3, 3000.0), 100: (9.5, 7000.0)}
_OTHER_CARD_RATES = (1.3, 800.0)

_PEER_LEAD = 1.05  # a smaller one is within a timing's spread
# Of the host's time for a GEMM's launch. `bench.launch_path` measured 10 us against a GEMM's 28, up to the driver.
# The 17 us that `launch_us` assumes on top of that are added to both.
_PEER_LAUNCH = 0.6


@dataclass(frozen=True)
class Peer:
    """Transfers through peer memory, where `Profile` has those of the process group."""

    source: str
    all_reduce: Curve
    scatter: Curve
    sms: int
    multicast: bool
    # These two are the user's settings, and are not stored.
    nbytes: int = 0  # of the group's buffer
    always: bool = False  # it carries whatever fits, and not only the sizes at which it is faster


@dataclass(frozen=True)
class Profile:
    """The defaults describe an H100."""

    source: str  # where the figures come from, in words
    all_reduce: Curve
    scatter: Curve  # a reduce-scatter or an all-gather, by the size of the whole tensor
    sms: int = 132
    link_sms: int = 16  # what NCCL holds while it runs
    tflops: float = 700.0  # of 16-bit GEMMs on all SMs
    memory_gbps: float = 3000.0
    launch_us: float = 45.0  # host time to launch a GEMM
    collective_launch_us: float = 70.0
    confirmed: tuple[tuple[str, tuple[int, ...]], ...] = ()  # measured chunk sizes, by `schedule.key`
    peer: Peer | None = None

    def __post_init__(self) -> None:
        for curve in (self.all_reduce, self.scatter):
            sizes = [size for size, _ in curve]
            if len(curve) < 2 or sizes != sorted(set(sizes)) or not all(0 < v < inf for point in curve for v in point):
                raise ValueError(f"a link's curve needs two or more positive points by rising size, not {curve}")
        if not (type(self.sms) is type(self.link_sms) is int and 0 <= self.link_sms < self.sms):
            raise ValueError(f"the link cannot hold {self.link_sms!r} of {self.sms!r} SMs")
        for name in ("tflops", "memory_gbps", "launch_us", "collective_launch_us"):
            if not 0 < getattr(self, name) < inf:
                raise ValueError(f"{name} must be positive, not {getattr(self, name)!r}")
        if not all(sizes and all(type(size) is int and size > 0 for size in sizes) for _, sizes in self.confirmed):
            raise ValueError(f"confirmed chunk sizes must be positive integers, not {self.confirmed}")
        if self.peer and not (0 < self.over_peer.link_sms <= 32 and type(self.peer.multicast) is bool):
            raise ValueError(f"peer memory takes 1 to 32 SMs, and multicast is true or false, not {self.peer}")

    def __hash__(self) -> int:
        """A profile is in a cache key at every call of a layer, so this leaves out the long fields."""
        return hash((self.source, self.link_sms, self.tflops, self.all_reduce[-1], len(self.confirmed)))

    @cached_property
    def over_peer(self) -> "Profile":
        """The same machine with peer memory as its only link."""
        peer = self.peer
        assert peer is not None
        link: dict[str, Any] = dict(all_reduce=peer.all_reduce, scatter=peer.scatter, link_sms=peer.sms)
        return replace(self, source=peer.source, collective_launch_us=_PEER_LAUNCH * self.launch_us, peer=None, **link)

    def by_peer(self, kind: str, nbytes: int, copies: int = 0) -> bool:
        """Whether peer memory should carry a message that is also copied into or out of the buffer `copies` times."""
        if self.peer is None or nbytes > self.peer.nbytes:
            return False
        if self.peer.always:
            return True
        us = self.over_peer.link_us(kind, nbytes) + 2 * copies * nbytes / self.memory_gbps / 1e3
        return nbytes <= self.peer.all_reduce[-1][0] and _PEER_LEAD * us < self.link_us(kind, nbytes)

    def link_us(self, kind: str, nbytes: Numbers) -> Numbers:
        """Straight lines between the curve's points; flat below the first, and at the last one's rate above it."""
        edges, lines = self._lines[kind != "all_reduce"]
        line = lines.take(edges.searchsorted(nbytes, "right"), 1)
        start, start_us, rise_us, run = line.tolist() if line.ndim == 1 else line
        return start_us + rise_us * (nbytes - start) / run

    @cached_property
    def _lines(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Of each curve: the sizes at which a new line starts, and each line's start and slope."""
        found = []
        for curve in (self.all_reduce, self.scatter):
            between = [
                (size, us, next_us - us, next_size - size) for (size, us), (next_size, next_us) in pairwise(curve)
            ]
            lines = [(0, curve[0][1], 0, 1), *between, (0, 0, curve[-1][1], curve[-1][0])]
            found.append((np.array([size for size, _ in curve], float), np.array(lines, float).T.copy()))
        return found

    def encode(self) -> str:
        return json.dumps(self.to_json())

    def to_json(self) -> dict[str, Any]:
        fields = asdict(self)
        if peer := fields.pop("peer"):
            fields["peer"] = {name: value for name, value in peer.items() if name not in ("nbytes", "always")}
        return fields

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Profile":
        def frozen(value: Any) -> Any:
            return tuple(map(frozen, value)) if isinstance(value, list | tuple) else value

        def parsed(given: dict[str, Any]) -> dict[str, Any]:
            return {name: frozen(value) for name, value in given.items()}

        found = parsed(fields)
        if found.get("peer") is not None:  # a table cannot set the user's two settings
            found["peer"] = Peer(**parsed(found["peer"]), nbytes=0, always=False)
        return cls(**found)


@lru_cache(maxsize=64)
def decode(text: str) -> Profile:
    return Profile.from_json(json.loads(text))


def ring_bytes(kind: str, nbytes: float, ranks: int) -> float:
    """What one rank sends on a ring."""
    return (2 if kind == "all_reduce" else 1) * nbytes * (ranks - 1) / ranks


def flat_link(gbps: float, latency_us: float, ranks: int, source: str) -> Profile:
    """A ring that moves `gbps` gigabytes a second, after a fixed latency."""

    def curve(kind: str) -> Curve:
        return tuple((size, latency_us + ring_bytes(kind, size, ranks) / gbps / 1e3) for size in (1, 2**40))

    return Profile(source, curve("all_reduce"), curve("reduce_scatter"))


def preset(link: str, ranks: int) -> Profile:
    """One of `LINKS`, between H100s."""
    if link != "nvlink":
        return flat_link(*LINKS[link], ranks, f"assumed {link} at {LINKS[link][0]:g} GB/s")
    return _nvlink(LINKS[link][0], ranks)


def _nvlink(gbps: float, ranks: int) -> Profile:
    """The published curve, with all but its latency scaled by the bytes that a rank sends and by its bandwidth."""
    published_gbps, latency = LINKS["nvlink"]
    share = ring_bytes("all_reduce", 1, ranks) / ring_bytes("all_reduce", 1, 8) * (published_gbps / gbps)

    def curve(times: tuple[int, ...]) -> Curve:
        return ((1, latency), *((2 ** (20 + i), latency + (us - latency) * share) for i, us in enumerate(times)))

    source = "published NVLink curve" + f", scaled to {gbps:g} GB/s" * (gbps != published_gbps)
    return Profile(source, curve(_NVLINK_ALL_REDUCE), curve(_NVLINK_REDUCE_SCATTER))


def assumed(card: Card | None, ranks: int, spans_hosts: bool, nvlinks: int = 0) -> Profile:
    """The profile of a machine that nobody has measured, where each GPU has `nvlinks` links to the other ranks'.

    No card means CPUs, where gloo takes cores from the GEMM.
    """
    if card is None:
        cpu = flat_link(1.0, 200.0, ranks, "assumed CPUs with gloo")
        return replace(cpu, sms=2, link_sms=1, tflops=0.2, memory_gbps=20.0)
    if nvlinks and not spans_hosts:
        link = _nvlink(nvlinks * _NVLINK_GBPS.get(card.capability, _OTHER_NVLINK_GBPS), ranks)
    else:
        link = preset("infiniband" if spans_hosts else "pcie", ranks)
    sm_tflops, memory_gbps = _CARD_RATES.get(card.capability, _OTHER_CARD_RATES)
    link_sms = max(1, min(link.link_sms, card.sms // 4))
    return replace(link, sms=card.sms, link_sms=link_sms, tflops=sm_tflops * card.sms, memory_gbps=memory_gbps)
