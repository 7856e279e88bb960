"""A rank's end of a tensor-parallel group. There is one `Link` for each group, and it lasts as long as the group."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tp_triton import trace
from tp_triton.comm import agreement, collectives, nccl
from tp_triton.comm.health import Health
from tp_triton.kernels.launcher import this_thread, unrepeatable
from tp_triton.schedule.profiles import Profile
from tp_triton.schedule.work import Kind


class Link:
    """Owns the profile that the ranks agreed on, the capped communicator, and whether the ranks are still in step.

    With no group it is one rank alone. Tests and benchmarks stand in for the wire by overriding `send`.
    """

    serial = False  # if true, no transfer runs beside compute: the baseline that overlap is measured against

    def __init__(self, group: dist.ProcessGroup | None, profile: Profile) -> None:
        self.replays: dict[Any, Any] = {}  # of the group's layers, for `compute.replay`
        self.group, self.profile = group, profile
        self.rank, self.ranks = (0, 1) if group is None else (group.rank(), group.size())
        self.health: Health | None = None
        self.capped: dist.ProcessGroup | None = None  # for transfers beside compute, where the group is NCCL's
        self._device = torch.device("cpu")
        self.compared_calls: dict[str, int] = {}  # of compiled models, which cannot count their own
        self._compared_slices = False

    @property
    def profile(self) -> Profile:
        return self._profile

    @profile.setter
    def profile(self, profile: Profile) -> None:
        self._profile = profile
        self.replays.clear()

    def connect(self, device: torch.device) -> None:
        """A collective, for a link to real peers."""
        assert self.group is not None
        self.health, self._device = Health(self.group), device
        if nccl.carries(self.group, device.type):
            self._cap()

    def _cap(self) -> None:
        assert self.group is not None
        profile = self.profile
        self.capped = nccl.capped_communicator(self.group, self._device, max(1, profile.link_sms))
        if self.capped is None:  # schedules that were measured with one no longer hold
            source = f"{profile.source}, with no capped communicator"
            self.profile = replace(profile, source=source, link_sms=nccl.uncapped_sms(profile), confirmed=())

    def close(self) -> None:
        self.replays.clear()
        communicator, self.capped = self.capped, None
        if communicator is not None:  # a broken group's last transfers never end, and shutting down waits for them
            communicator.abort() if self.health and self.health.broken else communicator.shutdown()

    @contextmanager
    def under(self, profile: Profile) -> Iterator[None]:
        """Inside, layers go by another profile. A collective, since other `link_sms` need another communicator."""
        before, capped = self.profile, self.capped
        self.profile = profile
        try:
            if capped is not None and profile.link_sms != before.link_sms:
                self._cap()
            yield
        finally:
            if self.capped is not capped:
                self.close()
            self.profile, self.capped = before, capped

    def start(self, kind: Kind, out: Tensor, source: Tensor, capped: bool = False) -> Any:
        """On CUDA, queues the collective on the current stream. On the CPU, starts it and returns what to wait for.

        Gathering and scattering are along dim 0. For an all-reduce or a broadcast, `out` is `source`. A `capped`
        transfer runs beside GEMMs, and keeps to the `profile.link_sms` SMs that they leave it.
        """
        if not (out.is_contiguous() and source.is_contiguous()):  # gloo would send the wrong memory, in silence
            raise ValueError(f"{kind} needs contiguous tensors, not strides {out.stride()} and {source.stride()}")
        if self.health:
            self.health.step()
        if trace.open_traces:
            trace.record((trace.Overlapped if capped else trace.Collective)(kind, max(out.nbytes, source.nbytes)))
        return self.send(kind, out, source, capped) if out.numel() else None

    def send(self, kind: Kind, out: Tensor, source: Tensor, capped: bool) -> Any:
        group = self.capped if capped and self.capped is not None else self.group
        return collectives.start(kind, out, source, group, self._watch)

    def run(self, kind: Kind, out: Tensor, source: Tensor | None = None) -> Tensor:
        """Runs the collective at full width, and waits for it."""
        if this_thread.watcher is not None:
            return this_thread.watcher.call(self.run, kind, out, source)
        if work := self.start(kind, out, out if source is None else source):
            work.wait()
        return out

    def _watch(self) -> None:
        if self.health:
            self.health.watch()

    def compare(
        self, what: str, facts: dict[str, Any], replicated: dict[str, Tensor | None], sliced: Tensor | None = None
    ) -> None:
        """In debug mode, raises on every rank if they differ in `facts` or in the `replicated` tensors.

        A rank cannot tell by itself whether its slice of a sequence, `sliced`, is as long as the others'. So facts
        about one are also compared outside debug mode: always on CPUs, and on GPUs once, since it holds the hosts in
        step.
        """
        if self.health is None:
            return
        if agreement.debugging():
            facts = facts | {f"the checksum of {name}": checksum(tensor) for name, tensor in replicated.items()}
        elif sliced is None or (sliced.is_cuda and self._compared_slices):
            return
        else:
            self._compared_slices = True
        self.require_alike(what, facts)

    def require_alike(self, what: str, facts: dict[str, Any], remedy: str = "") -> None:
        """Raises on every rank if they differ in `facts`. The hosts wait for each other."""
        assert self.group is not None
        everyone = self.exchange(what, {name: str(fact) for name, fact in facts.items()})
        for name in dict.fromkeys(name for theirs in everyone for name in theirs):
            agreement.require_alike(self.group, f"{name} in {what}", [theirs.get(name) for theirs in everyone], remedy)

    def exchange(self, what: str, value: Any) -> list[Any]:
        """`agreement.exchange`, as one of the group's steps. For a link to real peers."""
        assert self.group is not None and self.health is not None
        if agreement.debugging():
            _refuse_capture()
        unrepeatable()
        self.health.step()
        return agreement.exchange(self.group, value, what, self._watch)


class SilentLink(Link):
    """One of several ranks, which sends nothing. For finding a layer's GEMMs, or timing them alone."""

    def __init__(self, rank: int, ranks: int, profile: Profile) -> None:
        super().__init__(None, profile)
        self.rank, self.ranks = rank, ranks

    def send(self, kind: Kind, out: Tensor, source: Tensor, capped: bool) -> None:
        return None


def capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _refuse_capture() -> None:
    if capturing():
        raise RuntimeError("TP_TRITON_DEBUG reads tensors on the host, so it cannot be captured in a CUDA graph")


def checksum(tensor: Tensor | None) -> int | None:
    if tensor is None or not tensor.numel():
        return None
    _refuse_capture()
    flat = tensor.new_empty(tensor.numel(), device="cpu")  # a copy: one element can be contiguous at any stride
    flat.view(tensor.shape).copy_(tensor.detach())
    return zlib.crc32(flat.view(torch.uint8).numpy().data)
