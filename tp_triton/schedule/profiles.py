"""What the cost model knows of a machine: the card's rates and the link's curve."""

import json
from dataclasses import asdict, dataclass, replace
from functools import cached_property, lru_cache
from itertools import pairwise
from math import inf
from typing import Any

import numpy as np

from tp_triton.kernels.config import Card
from tp_triton.schedule import cards, public_timings
from tp_triton.schedule.cards import CARDS

Curve = tuple[tuple[int, float], ...]  # (bytes, microseconds), by rising size
Numbers = Any  # one number, or a NumPy array of them

# Nominal gigabytes a second as vendors quote them, and the assumed latency of a collective in microseconds.
LINKS = {"nvlink": (900.0, 20.0), "pcie": (32.0, 30.0), "infiniband": (50.0, 50.0)}

# Nominal gigabytes a second of one NVLink, both ways together as in `LINKS`, by compute capability. An H100 has 18.
_NVLINK_GBPS = {86: 28.0, 100: 100.0, 103: 100.0}
_OTHER_NVLINK_GBPS = 50.0

_CAUTIOUS_RATE = 0.9  # assumed of a GEMM during a transfer, with which it shares the memory and the power

_PEER_LEAD = 1.05  # a smaller one is within a timing's spread
# Of the host's time for a GEMM's launch. `bench.host_time` measured 10 us against a GEMM's 28, up to the driver.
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
    """A machine, as the cost model sees it. A field that a stored table lacks has its default.

    Work in one chunk pays `all_reduce` or `scatter`, and `tflops`. A transfer that overlaps a GEMM pays `capped` or
    `capped_scatter`, and that GEMM has `sms - link_sms` SMs at `beside_rate`. Those three fields hold only for this
    `link_sms`, so whoever changes it must measure them again, or clear the two curves.
    """

    source: str  # where the figures come from, in words
    all_reduce: Curve  # on the group's own communicator, with the card otherwise idle
    scatter: Curve  # likewise a reduce-scatter or an all-gather, by the size of the whole tensor
    sms: int = 132
    link_sms: int = 16  # what the capped communicator holds while it runs
    tflops: float = 700.0  # of the faster of our large 16-bit GEMM and cuBLAS's, on all SMs of an idle card
    memory_gbps: float = 3000.0
    launch_us: float = 45.0  # host time to launch a GEMM
    collective_launch_us: float = 70.0
    confirmed: tuple[tuple[str, tuple[int, ...]], ...] = ()  # measured chunk sizes, by `schedule.key`
    peer: Peer | None = None
    # An all-reduce on the capped communicator, at any sizes. Without it, the cap is taken to cost nothing.
    capped: Curve = ()
    # One SM's rate in our GEMM during a transfer, over its rate in `tflops`. The SMs left to the link are not in it:
    # for a GEMM of many waves it is `(alone_us * sms) / (beside_us * (sms - link_sms))`. More than 1 counts as 1.
    beside_rate: float = 1.0
    # A reduce-scatter on the capped communicator. Without it, the cap slows `scatter` as it slows `all_reduce`.
    capped_scatter: Curve = ()

    def __post_init__(self) -> None:
        optional = [curve for curve in (self.capped, self.capped_scatter) if curve != ()]
        for curve in (self.all_reduce, self.scatter, *optional):
            sizes = [size for size, _ in curve]
            if len(curve) < 2 or sizes != sorted(set(sizes)) or not all(0 < v < inf for point in curve for v in point):
                raise ValueError(f"a link's curve needs two or more positive points by rising size, not {curve}")
        if not (type(self.sms) is type(self.link_sms) is int and 0 <= self.link_sms < self.sms):
            raise ValueError(f"the link cannot hold {self.link_sms!r} of {self.sms!r} SMs")
        for name in ("tflops", "memory_gbps", "launch_us", "collective_launch_us", "beside_rate"):
            if not 0 < getattr(self, name) < inf:
                raise ValueError(f"{name} must be positive, not {getattr(self, name)!r}")
        if not all(sizes and all(type(size) is int and size > 0 for size in sizes) for _, sizes in self.confirmed):
            raise ValueError(f"confirmed chunk sizes must be positive integers, not {self.confirmed}")
        if self.peer and not (0 < self.over_peer.link_sms <= 32 and type(self.peer.multicast) is bool):
            raise ValueError(f"peer memory takes 1 to 32 SMs, and multicast is true or false, not {self.peer}")

    def __hash__(self) -> int:
        """A profile is in a cache key at every call of a layer, so this leaves out the long fields."""
        ends = self.all_reduce[-1], self.capped[-1:]
        return hash((self.source, self.link_sms, self.tflops, self.beside_rate, ends, len(self.confirmed)))

    @cached_property
    def over_peer(self) -> "Profile":
        """The same machine with peer memory as its only link. Its kernel takes as few SMs alone as during a GEMM."""
        peer = self.peer
        assert peer is not None
        link: dict[str, Any] = dict(all_reduce=peer.all_reduce, scatter=peer.scatter, link_sms=peer.sms)
        link.update(capped=(), capped_scatter=())
        return replace(self, source=peer.source, collective_launch_us=_PEER_LAUNCH * self.launch_us, peer=None, **link)

    def by_peer(self, kind: str, nbytes: int, copies: int = 0) -> bool:
        """Whether peer memory should carry a message that is also copied into or out of the buffer `copies` times."""
        if self.peer is None or nbytes > self.peer.nbytes:
            return False
        if self.peer.always:
            return True
        us = self.over_peer.link_us(kind, nbytes) + 2 * copies * nbytes / self.memory_gbps / 1e3
        return nbytes <= self.peer.all_reduce[-1][0] and _PEER_LEAD * us < self.link_us(kind, nbytes)

    def link_us(self, kind: str, nbytes: Numbers, capped: bool = False) -> Numbers:
        """A transfer is `capped` if it overlaps with a GEMM."""
        return self._lines[kind == "all_reduce", capped](nbytes)

    @cached_property
    def _lines(self) -> dict[tuple[bool, bool], "_Lines"]:
        """By whether the transfer is an all-reduce, and whether it is capped."""
        all_reduce, scatter = _Lines(self.all_reduce), _Lines(self.scatter)
        capped, capped_scatter = _Lines(self.capped or self.all_reduce), self.capped_scatter
        if self.capped and not capped_scatter:
            capped_scatter = tuple((size, us * capped(size) / all_reduce(size)) for size, us in self.scatter)
        return {
            (True, False): all_reduce,
            (True, True): capped,
            (False, False): scatter,
            (False, True): _Lines(capped_scatter or self.scatter),
        }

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


class _Lines:
    """Straight lines between a curve's points; flat below the first, and at the last one's rate above it."""

    def __init__(self, curve: Curve) -> None:
        between = [(size, us, next_us - us, next_size - size) for (size, us), (next_size, next_us) in pairwise(curve)]
        lines = [(0, curve[0][1], 0, 1), *between, (0, 0, curve[-1][1], curve[-1][0])]
        self._edges, self._lines = np.array([size for size, _ in curve], float), np.array(lines, float).T.copy()

    def __call__(self, nbytes: Numbers) -> Numbers:
        line = self._lines.take(self._edges.searchsorted(nbytes, "right"), 1)
        start, start_us, rise_us, run = line.tolist() if line.ndim == 1 else line
        return start_us + rise_us * (nbytes - start) / run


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


def preset(link: str, ranks: int, card: str = cards.DEFAULT) -> Profile:
    """One of `LINKS`, between cards of `CARDS`. The link that the card was timed on goes by those timings."""
    if link == CARDS[card].link:
        return on_card(_timed_link(card, ranks, CARDS[card].link_gbps), card)
    if link == "nvlink":
        raise ValueError(f"the {CARDS[card].label} has no NVLink")
    return on_card(flat_link(*LINKS[link], ranks, f"assumed {link} at {LINKS[link][0]:g} GB/s"), card)


def on_card(link: Profile, card: str) -> Profile:
    """That link, with the rates of a card of `CARDS`."""
    tflops, memory_gbps = public_timings.RATES[card]
    return replace(link, sms=CARDS[card].sms, tflops=tflops, memory_gbps=memory_gbps)


def _timed_link(card: str, ranks: int, gbps: float) -> Profile:
    """The curves of the next rank count that was timed, or of the last.

    For other ranks or another bandwidth, all but the latency is scaled by the time that a rank spends sending.
    """
    known, counts = CARDS[card], public_timings.ALL_REDUCE[card]
    timed = min((count for count in counts if count >= ranks), default=max(counts))
    share = ring_bytes("all_reduce", 1, ranks) / ring_bytes("all_reduce", 1, timed) * (known.link_gbps / gbps)

    def curve(times: tuple[float, ...]) -> Curve:
        return tuple((size, us + (us - min(times)) * (share - 1)) for size, us in zip(public_timings.SIZES, times))

    source = f"public NCCL timings of {timed} x {known.label} on {'NVLink' if known.link == 'nvlink' else 'PCIe'}"
    if ranks != timed:
        source += f", scaled to {ranks} rank{'s' if ranks > 1 else ''}"
    if gbps != known.link_gbps:
        source += f", scaled to {gbps:g} GB/s"
    return Profile(source, curve(counts[timed]), curve(public_timings.SCATTER[card][timed]))


def cautious(profile: Profile, card: str, ranks: int) -> Profile:
    """With a price on the two things that no public timing covers, and that can make overlap lose.

    A GEMM slows down during a transfer. And the capped communicator loses bandwidth in proportion to the SMs that NCCL
    would otherwise take on the link that `card` was timed on.
    """
    slowdown, latency = CARDS[card].nccl_sms[ranks >= 8] / profile.link_sms, min(us for _, us in profile.all_reduce)
    capped = tuple((size, latency + (us - latency) * slowdown) for size, us in profile.all_reduce)
    return replace(profile, capped=capped if slowdown > 1 else (), beside_rate=_CAUTIOUS_RATE)


def assumed(card: Card | None, ranks: int, spans_hosts: bool, nvlinks: int = 0) -> Profile:
    """The profile of a machine that has not been measured, where each GPU has `nvlinks` links to the other ranks'.

    It is `cautious`, since nothing will notice a slow schedule. No card means CPUs, where gloo takes the GEMM's cores.
    """
    if card is None:
        cpu = flat_link(1.0, 200.0, ranks, "assumed CPUs with gloo")
        return replace(cpu, sms=2, link_sms=1, tflops=0.2, memory_gbps=20.0)
    like = cards.nearest(card)
    share, (tflops, memory_gbps) = card.sms / CARDS[like].sms, public_timings.RATES[like]

    def on_this_card(link: Profile) -> Profile:
        link_sms = max(1, min(link.link_sms, card.sms // 4))
        return replace(link, sms=card.sms, link_sms=link_sms, tflops=share * tflops, memory_gbps=share * memory_gbps)

    if nvlinks and not spans_hosts:
        timed = like if CARDS[like].link == "nvlink" else "a100"  # the other cards with NVLink are Ampere's
        gbps = nvlinks * _NVLINK_GBPS.get(card.capability, _OTHER_NVLINK_GBPS)
        return cautious(on_this_card(_timed_link(timed, ranks, gbps)), timed, ranks)
    # PCIe's speed is the machine's more than the card's, so one card's timings do not stand in for another's.
    link = preset("infiniband" if spans_hosts else "pcie", ranks, cards.named(card) or cards.DEFAULT)
    return replace(on_this_card(link), beside_rate=_CAUTIOUS_RATE)
