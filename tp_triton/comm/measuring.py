"""Timing a group's link: its collectives on both communicators, one GEMM during a transfer, and the launches.

A group does this when it first opens on a machine, and `tp-triton tune` does it at more length. Every rank calls it.
Each decision is made from figures that all ranks hold, so they run the same collectives and end with the same profile.
"""

import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import pairwise
from math import ceil, inf
from statistics import median
from typing import Any

import torch
from torch import Tensor

from tp_triton import private, trace
from tp_triton.comm import agreement, nccl
from tp_triton.comm.link import Link
from tp_triton.comm.machine import Machine
from tp_triton.comm.pipeline import Pipeline, Transfer, streams_for
from tp_triton.compute.matmul import matmul
from tp_triton.kernels.device import capturing
from tp_triton.schedule import profiles, tables
from tp_triton.schedule.profiles import Curve, Profile
from tp_triton.schedule.work import Kind
from tp_triton.timer import Call, Timer, time_us

SECONDS = 3.0  # for the timings at a first opening, after NCCL has connected and the GEMM has compiled
MESSAGE_BYTES = (*(2**power for power in range(12, 20, 2)), *(2**power for power in range(20, 28)))
FREE_BYTES = 3 * 2**29  # for the scratch tensors, and for what NCCL allocates outside PyTorch as it connects
SOURCE = "link measured at first use"

_CURVES_SHARE = 0.8  # of the time. The rest is kept for the GEMMs.
_REPEATS = 7
_HEAD_START_CYCLES = 4_000_000  # about 2 ms, in which the host queues all of a timing's calls
_OUTLASTS = 1.5  # the transfers that overlap a GEMM last this many times as long as cuBLAS takes for it
_GRACE_SECONDS = 3.0  # after one rank has failed, for the others to end the same timing
_WHAT = "timing the link"
# The fields of a profile, each with its collective and whether that goes by the capped communicator.
_CURVES: dict[str, tuple[Kind, bool]] = {
    "all_reduce": ("all_reduce", False),
    "scatter": ("reduce_scatter", False),
    "capped": ("all_reduce", True),
    "capped_scatter": ("reduce_scatter", True),
}


class Unmeasured(RuntimeError):
    """Why there is no measured profile. All ranks raise it together, and the group can still be used."""


def measure_once(link: Link, machine: Machine) -> None:
    """A collective. Unless some rank's table has this machine's link, it is measured and stored."""
    group = link.group
    assert group is not None
    if machine.card is None or any(agreement.exchange(group, machine.stored() is not None, _WHAT)):
        return
    if not (reason := agreement.first_fault(group, _objection(link, machine), _WHAT)):
        try:
            found = measure(link, partial(queued_us, device=link.device), MESSAGE_BYTES, SECONDS)
        except Unmeasured as error:
            reason = str(error)
            warnings.warn(
                f"tp-triton could not time the link of process group {group.group_name!r} ({reason}). It uses "
                "published figures, and tries again in the next run.",
                stacklevel=2,
            )
        else:  # if another group has stored its own meanwhile, that is what later runs will go by
            kept = tables.remember_link(machine.key, found).encode() if link.rank == 0 else None
            stored = profiles.decode(agreement.exchange(group, kept, _WHAT)[0])
            link.profile = stored if stored.link_sms == found.link_sms else found
            return
    link.profile = replace(link.profile, source=f"{link.profile.source}, not measured ({reason})")


def _objection(link: Link, machine: Machine) -> str | None:
    """Why nothing may be timed now, as far as this rank knows."""
    if capturing():
        return "a CUDA graph is being captured"
    if torch.are_deterministic_algorithms_enabled():
        return "deterministic algorithms are on"
    if machine.shared:
        return "ranks share a GPU"
    if machine.backend not in ("nccl", "gloo"):
        return f"the backend is {machine.backend}"
    if machine.backend == "nccl" and link.capped is None:
        return "there is no capped communicator"
    if (free := _free_bytes(link.device)) < FREE_BYTES:
        return f"{free / 2**20:.0f} MiB are free, and it needs {FREE_BYTES >> 20}"
    return None


def _free_bytes(device: torch.device) -> float:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else inf


def measure(link: Link, timer: Timer, sizes: Sequence[int], seconds: float = inf) -> Profile:
    """A collective. The link's profile with what `timer` finds, for as many of the rising `sizes` as fit in `seconds`.

    A failure that leaves a collective waiting on the group's own communicator breaks the group. Any other raises
    `Unmeasured`.
    """
    probe = _Probe(link, timer)
    try:
        with _untraced():
            return probe.profile(sizes, seconds)
    finally:
        probe.scratch.clear()
        if link.device.type == "cuda" and link.health and not link.health.broken:
            torch.cuda.empty_cache()  # or NCCL could not have that memory


@contextmanager
def _untraced() -> Iterator[None]:
    """`tp.explain()` is about the user's calls."""
    hidden, trace.open_traces[:] = list(trace.open_traces), []
    try:
        yield
    finally:
        trace.open_traces[:0] = hidden


class _Probe:
    def __init__(self, link: Link, timer: Timer) -> None:
        assert link.group is not None
        self.link, self.group, self.device, self.timer = link, link.group, link.device, timer
        self.api = torch.get_device_module(self.device)
        self.wire = Link(link.group, link.profile)  # a failure here must not upset the count that `Health` keeps
        self.wire.capped = link.capped
        self.sms = max(2, link.profile.sms - private.sm_carveout())
        self.spare_sms = min(link.profile.link_sms, self.sms - 1)
        self.scratch: dict[str, Tensor] = {}

    def profile(self, sizes: Sequence[int], seconds: float) -> Profile:
        self._on_all_ranks(partial(self._prepare, max(sizes)))
        if nccl.carries(self.group, self.device.type):
            self._on_all_ranks(partial(nccl.try_out, self.group, self.device), self.group)
        deadline = time.monotonic() + _CURVES_SHARE * seconds
        launch_us = self._slowest(partial(host_us, self._our_gemm))
        collective_launch_us = self._slowest(partial(self._collective_launch_us, sizes[0]), self.group)
        curves = self._curves(sizes, deadline)
        cublas_us = self._slowest(partial(self.timer, self._cublas_gemm))
        capped = curves.get("capped", curves["all_reduce"])
        nbytes, us = next((point for point in capped if point[1] >= _OUTLASTS * cublas_us), capped[-1])
        beside = partial(self._beside_us, nbytes, ceil(_OUTLASTS * cublas_us / us))
        beside_us = self._slowest(beside, self.link.capped or self.group)
        alone = self._sm_tflops(self.sms, cublas_us)
        fields: dict[str, Any] = {"capped": (), "capped_scatter": ()} | curves
        return replace(
            self.link.profile, source=SOURCE, tflops=alone * self.link.profile.sms, launch_us=launch_us,
            collective_launch_us=collective_launch_us,
            beside_rate=self._sm_tflops(self.sms - self.spare_sms, beside_us) / alone, **fields,
        )  # fmt: skip

    def _curves(self, sizes: Sequence[int], deadline: float) -> dict[str, Curve]:
        """Size by size, until the next one would pass the deadline if its time grew as its bytes do."""
        names = [name for name, (_, capped) in _CURVES.items() if self.link.capped or not capped]
        curves: dict[str, Curve] = dict.fromkeys(names, ())
        for nbytes, following in pairwise([*sizes, 0]):
            began = time.monotonic()
            for name in names:
                kind, capped = _CURVES[name]
                timing = partial(self._collective_us, kind, nbytes, capped)
                curves[name] += ((nbytes, self._slowest(timing, self.link.capped if capped else self.group)),)
            now = time.monotonic()
            late = now + (now - began) * following / nbytes > deadline
            if following and any(agreement.exchange(self.group, late, _WHAT)):
                # A curve goes on at its last point's rate, which is far too slow while latency is most of the time.
                if any(curve[-1][1] < 4 * curve[0][1] for curve in curves.values()):
                    raise Unmeasured(f"the time ran out at {nbytes:,} bytes, too few to show the link's bandwidth")
                break
        return curves

    def _slowest(self, timing: Callable[[], float], communicator: Any = None) -> float:
        found: list[float] = []

        def work() -> None:
            if not 0 < (us := timing()) < inf:
                raise ValueError(f"a timing gave {us} microseconds")
            found.append(us)

        self._on_all_ranks(work, communicator)
        return max(agreement.exchange(self.group, found[0], _WHAT))

    def _on_all_ranks(self, work: Callable[[], None], communicator: Any = None) -> None:
        """`work` sends on `communicator`, if any. Its thread has none of the caller's modes, such as autocast."""
        ended = threading.Event()

        def run() -> None:
            self.api.set_device(self.device)
            # A collective that never ends must not hold up the default stream. cuBLAS keeps a workspace for any other.
            with self.api.stream(self.api.Stream() if communicator else self.api.current_stream(self.device)):
                try:
                    work()
                finally:
                    self.api.synchronize(self.device)
                    ended.set()

        if not (fault := agreement.attempt(self.group, _WHAT, run, nccl.PATIENCE_SECONDS)):
            return
        # Once every rank's device is idle, no collective is left waiting for a rank that skipped it.
        if communicator is self.group and not all(agreement.exchange(self.group, ended.wait(_GRACE_SECONDS), _WHAT)):
            assert self.link.health is not None
            self.link.health.broken = (
                f"a collective failed on process group {self.group.group_name!r} while tp-triton timed its link "
                f"({fault}), so its ranks are out of step. Run with NCCL_DEBUG=INFO for the cause."
            )
            raise RuntimeError(self.link.health.broken)
        if communicator not in (None, self.group):
            self.link.abandon_capped()
        raise Unmeasured(fault)

    def _prepare(self, nbytes: int) -> None:
        """All that allocates or compiles, so that a rank which cannot has sent nothing."""
        generator = torch.Generator(self.device).manual_seed(0)
        options: dict[str, Any] = {"dtype": torch.bfloat16, "device": self.device}
        m, n, k = self._sides(self.sms)
        self.scratch.update(
            message=torch.zeros(nbytes // 2, **options),
            part=torch.zeros(nbytes // 2 // self.link.ranks, **options),
            x=torch.randn(m, k, generator=generator, **options),  # zeros would draw less power, and run faster
            weight=torch.randn(n, k, generator=generator, **options),
            out=torch.empty(m, n, **options),
        )
        self._cublas_gemm()
        self._our_gemm()

    def _sides(self, sms: int) -> tuple[int, int, int]:
        """M, N and K of a GEMM that is four full waves of 128 x 256 tiles on `sms` SMs. A CPU gets a token one."""
        return 128 * max(1, sms // 2), *((2048, 4096) if self.device.type == "cuda" else (16, 16))

    def _sm_tflops(self, sms: int, us: float) -> float:
        m, n, k = self._sides(sms)
        return 2 * m * n * k / us / 1e6 / sms

    def _cublas_gemm(self) -> None:
        torch.mm(self.scratch["x"], self.scratch["weight"].T, out=self.scratch["out"])

    def _our_gemm(self) -> None:
        m, scratch = self._sides(self.sms - self.spare_sms)[0], self.scratch
        matmul(scratch["x"][:m], scratch["weight"].T, scratch["out"][:m], spare_sms=self.spare_sms)

    def _ends(self, kind: Kind, nbytes: int) -> tuple[Tensor, Tensor]:
        """A collective's result and its source."""
        ranks, width = self.link.ranks, nbytes // 2 // self.link.ranks
        whole = self.scratch["message"][: ranks * width].view(ranks, width)
        return whole if kind == "all_reduce" else self.scratch["part"][None, :width], whole

    def _collective_us(self, kind: Kind, nbytes: int, capped: bool) -> float:
        ends = self._ends(kind, nbytes)

        def send() -> None:
            if work := self.wire.start(kind, *ends, capped):
                work.wait()

        return self.timer(send)

    def _collective_launch_us(self, nbytes: int) -> float:
        """With the events and the changes of stream that a layer's transfer has."""
        transfer = Transfer("all_reduce", *self._ends("all_reduce", nbytes))
        return host_us(lambda: Pipeline(self.wire, self.device).run([(each for each in [transfer])]))

    def _beside_us(self, nbytes: int, count: int) -> float:
        """The GEMM's own time. Nothing waits for the transfers until the end, so one is always running."""
        (api, stream), ends, started = streams_for(self.device), self._ends("all_reduce", nbytes), list[Any]()

        def both() -> None:
            stream.wait_stream(api.current_stream(self.device))
            with api.stream(stream):
                started.extend(self.wire.start("all_reduce", *ends, capped=True) for _ in range(count))
            self._our_gemm()

        try:
            return self.timer(both)
        finally:
            for work in filter(None, started):
                work.wait()


def queued_us(call: Call, device: torch.device) -> float:
    """The device's median time for `call`, among calls that are all queued before the first one starts.

    So the host's time is left out without a CUDA graph, inside which NCCL would take other paths. The first call is
    not counted, since a collective waits in it for the last rank.
    """
    if device.type != "cuda":
        return time_us(call, device, _REPEATS)
    events = [torch.cuda.Event(enable_timing=True) for _ in range(1 + _REPEATS)]
    private.spin(_HEAD_START_CYCLES)
    for event in events:
        call()
        event.record()
    events[-1].synchronize()
    return median(1e3 * start.elapsed_time(end) for start, end in pairwise(events))


def host_us(call: Call) -> float:
    """The host's least time to launch `call`. The thread that waits for this one takes the interpreter now and then."""
    marks = [time.perf_counter()]
    for _ in range(2 * _REPEATS):
        call()
        marks.append(time.perf_counter())
    return min(1e6 * (end - start) for start, end in pairwise(marks))
