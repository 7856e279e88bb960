"""Whether a group's ranks are given the same inputs, and take the same paths. If not, their sums are wrong, and nothing
else shows it.

Values are compared at a layer's first calls, and then sampled. What decides the size or the order of the messages
cannot wait for a sample, so a rank meets the others on the host whenever that changes for it. If it changed for one
rank alone, the others pass that meeting by, which `Health` notices.
"""

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch.distributed as dist
from torch import Tensor

from tp_triton import private
from tp_triton.comm import agreement
from tp_triton.comm.checksums import checksum
from tp_triton.comm.samples import FLOATS, Digest, Sample
from tp_triton.kernels.device import capturing

FIRST_CALLS = 3
_LAG = 4  # calls between a sample and its reading, by when the device has long passed it
EVERY_RANK = "Each rank holds a part of the weights, so make this call on all of them, and only print or write on one."
_ONE_BATCH = (
    "The ranks of a tensor-parallel group compute one batch together. Split the data by the data-parallel rank only, "
    "as in DistributedSampler(data, mesh['dp'].size(), mesh['dp'].get_local_rank()), or not at all if there is one "
    "group. Seed shuffling, augmentation and noise alike within a group, and use tp.Dropout between the layers."
)
_ONE_LENGTH = f"Their inputs must have one shape, so sequence slices must be equally long. {_ONE_BATCH}"
_ONE_PATH = (
    "A hook, a wrapper or a setting on a part of a layer changes what the layer sends: make the same change on every "
    "rank, even if only one of them logs."
)


class Pace(NamedTuple):
    period: int  # calls from one reading to the next
    every_call: bool  # is sampled, and not only one in each period


# A prime, so that compiled layers, which share a count, take turns; as do a checkpoint's two passes.
LAYER, MODEL = Pace(43, False), Pace(8, True)


@dataclass(slots=True)
class Site:
    """What is remembered of a module's calls. It is the same on every rank."""

    calls: int = 0
    shape: Any = None
    ripe: int = 0  # the number of the last sample that its next reading covers
    fused: bool = True


class _Taken(NamedTuple):
    number: int
    what: str
    samples: dict[str, Sample]
    shards: bool  # each rank must have other values

    def digests(self) -> dict[str, Digest]:
        with private.unwatched():
            return {name: sample.digest() for name, sample in self.samples.items()}


class Lockstep:
    def __init__(self, group: dist.ProcessGroup, exchange: Callable[[str, Any, str], list[Any]]) -> None:
        """`exchange` is the link's."""
        self._group, self._exchange = group, exchange
        self.in_use = threading.RLock()  # held during a model's call
        self.compares_values = True  # off while the caller compares every rank's results with the dense model's
        self.restart()

    def restart(self) -> None:
        """The next calls are first calls. After an error, the ranks may have counted to different places."""
        self._modules: WeakKeyDictionary[Any, Site] = WeakKeyDictionary()
        self._names: dict[str, Site] = {}
        self._changes: dict[Any, Any] = {}  # each shape that the ranks last agreed to change to, with the one before
        self._taken: list[_Taken] = []
        self._count = 0

    def site(self, owner: Any) -> Site:
        """`owner` is a module, or the name of a place that has none."""
        sites: Any = self._names if type(owner) is str else self._modules
        return sites.get(owner) or sites.setdefault(owner, Site())

    def call(
        self, site: Site, what: str, inputs: Callable[[], Mapping[str, Tensor]], shape: Any, pace: Pace, shards: bool
    ) -> bool:
        """Counts a call, and returns whether its inputs were looked at. Their tokens have that `shape`."""
        calls, phase = site.calls, site.calls % pace.period
        first = calls < FIRST_CALLS or agreement.debugging()
        sampled = first or pace.every_call or phase == 0
        if (sampled or phase == _LAG or shape != site.shape) and capturing() and not agreement.debugging():
            return False
        if first:
            self.compare(what, inputs(), shape, shards)
        else:
            if shape != site.shape:
                self._change_shape(what, site.shape, shape)
            if sampled:
                self.sample(what, inputs(), shards)
            if phase == 1:
                site.ripe = self._count
            elif phase == _LAG:
                self.read(site.ripe)
        site.calls, site.shape = calls + 1, shape
        return sampled

    def compare(self, what: str, inputs: Mapping[str, Tensor], shape: Any = None, shards: bool = False) -> None:
        """At once, so the host waits for the device. In debug mode it compares every bit."""
        if not self.compares_values:
            return
        with private.unwatched():
            exact = {name: checksum(x) for name, x in inputs.items()} if agreement.debugging() else {}
        taken = self._take(what, inputs, shards)
        digests = taken.digests()
        everyone, sums, shapes = zip(*self._exchange(what, (digests, exact, str(shape)), EVERY_RANK))
        self._judge(taken, everyone)
        self._require(f"the shape of the tokens in {what}", shapes, _ONE_LENGTH)
        for name in () if shards else exact:
            self._require(f"the checksum of {name} in {what}", [theirs[name] for theirs in sums], _ONE_BATCH)

    def sample(self, what: str, inputs: Mapping[str, Tensor], shards: bool = False) -> None:
        if self.compares_values and (taken := self._take(what, inputs, shards)).samples:
            self._taken.append(taken)

    def read(self, ripe: int | None = None) -> None:
        """Compares the samples up to that number, or all. One meeting reads those of all the layers."""
        due = [taken for taken in self._taken if ripe is None or taken.number <= ripe]
        if not due:
            return
        del self._taken[: len(due)]
        digests = [taken.digests() for taken in due]
        everyone = self._exchange(f"the comparison of {len(due)} samples of earlier inputs", digests, _ONE_BATCH)
        for taken, theirs in zip(due, zip(*everyone)):
            self._judge(taken._replace(what=f"{taken.what}, a few calls ago"), theirs)

    def choose(self, site: Site, layer: str, reason: str | None) -> None:
        """Call before a layer that may be fused, with the reason if it is not."""
        if site.fused != (reason is None):
            self._exchange(f"{layer}, not fused because {reason}" if reason else f"{layer}, fused", None, _ONE_PATH)
            site.fused = reason is None

    def _take(self, what: str, inputs: Mapping[str, Tensor], shards: bool) -> _Taken:
        self._count += 1
        with private.unwatched():
            if shards:  # full rows, to tell whether each holds only one value
                inputs = {name: x[: max(FLOATS // max(x.shape[1], 1), 1), :FLOATS] for name, x in inputs.items()}
            return _Taken(self._count, what, {name: Sample(x, self._count) for name, x in inputs.items()}, shards)

    def _change_shape(self, what: str, before: Any, after: Any) -> None:
        """Only the first layer to see a new shape meets for it."""
        if self._changes.get(after) != before:
            shapes = self._exchange(f"{what}, with a new shape", str(after), _ONE_LENGTH)
            self._require(f"the shape of the tokens in {what}", shapes, _ONE_LENGTH)
            self._changes.pop(before, None)
            self._changes[after] = before

    def _judge(self, taken: _Taken, everyone: Any) -> None:
        for name in dict.fromkeys(name for theirs in everyone for name in theirs):
            digests: list[Any] = [Digest(*theirs[name]) if name in theirs else None for theirs in everyone]
            if not taken.shards:
                self._require(f"the shape of {name} in {taken.what}", [d and d.layout for d in digests], _ONE_BATCH)
                alike = [next(other for other in digests if other.matches(digest)) for digest in digests]
                self._require(f"the checksum of {name} in {taken.what}", [str(d.sums[0]) for d in alike], _ONE_BATCH)
            elif all(digest == digests[0] for digest in digests) and not digests[0].flat:  # as a head of zeros gives
                self.restart()
                raise ValueError(
                    f"all {len(digests)} ranks passed the same {name} to {taken.what}, but each must pass only its own "
                    "classes. Build the head with gather_output=False, or give gathered logits to F.cross_entropy."
                )

    def _require(self, what: str, values: Any, remedy: str) -> None:
        if len(set(values)) > 1:
            self.restart()
            agreement.require_alike(self._group, what, values, remedy)
