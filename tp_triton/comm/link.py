"""A rank's end of a tensor-parallel group. There is one `Link` for each group, and it lasts as long as the group."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tp_triton import trace
from tp_triton.comm import agreement, collectives, graphs, nccl
from tp_triton.comm.checksums import checksum, refuse_capture
from tp_triton.comm.health import Health
from tp_triton.comm.lockstep import Lockstep
from tp_triton.comm.peer import memory, opening
from tp_triton.comm.peer.buffer import Buffer, suits
from tp_triton.kernels import barrier
from tp_triton.kernels.device import capturing
from tp_triton.kernels.launcher import this_thread, unrepeatable
from tp_triton.schedule import transports
from tp_triton.schedule.profiles import Profile
from tp_triton.schedule.work import Kind


class Link:
    """Owns the profile that the ranks agreed on, the capped communicator, the peer buffer, and the group's health.

    With no group it is one rank alone. Tests and benchmarks stand in for the wire by overriding `send`.
    """

    serial = False  # if true, no transfer overlaps with compute: the baseline that overlap is measured against

    def __init__(self, group: dist.ProcessGroup | None, profile: Profile) -> None:
        self.replays: dict[Any, Any] = {}  # of the group's layers, for `compute.replay`
        self.group, self.profile = group, profile
        self.rank, self.ranks = (0, 1) if group is None else (group.rank(), group.size())
        self.health: Health | None = None
        self.lockstep: Lockstep | None = None  # like `health`, only with real peers
        self.capped: dist.ProcessGroup | None = None  # for overlapped transfers, where the group is NCCL's
        self.buffer: Buffer | None = None  # wherever the profile has a `peer`
        self.peer_fault: str | None = None  # why there is none, though one was wanted
        self.device = torch.device("cpu")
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
        self.health, self.device = Health(self.group), device
        self.lockstep = Lockstep(self.group, self.exchange)
        self.health.answer_in_background()
        asked = agreement.exchange(self.group, transports.asked(), "the group's first layer")
        for name, values in zip((transports.TRANSPORT, transports.BUFFER), zip(*asked)):
            agreement.require_alike(self.group, name, values)
        transports.settings()  # raises for a bad value, before anything is made
        if nccl.carries(self.group, device.type):
            nccl.guard_graph_capture(self.group)
            self._cap()

    def choose_transport(self) -> None:
        """A collective, once the link is connected and its profile settled."""
        assert self.group is not None
        transport, nbytes = transports.settings()
        if transports.in_use(self.profile, transport, nbytes).peer and not self.open_peer(nbytes):
            warnings.warn(
                f"tp-triton cannot use peer memory for process group {self.group.group_name!r} ({self.peer_fault}). "
                "All transfers go by the process group. Results are the same.",
                stacklevel=2,
            )
        multicast = self.buffer is not None and self.buffer.peers.multicast is not None
        self.profile = transports.in_use(self.profile, transport if self.buffer else "nccl", nbytes, multicast)

    def open_peer(self, nbytes: int) -> bool:
        """A collective. Makes the buffer and tests it. If that fails on any rank, `peer_fault` says why on all."""
        assert self.group is not None
        try:
            self.buffer = opening.open_buffer(self.group, self.device, nbytes, self.profile)
        except memory.Unusable as error:
            self.peer_fault = str(error)
        return self.buffer is not None

    def _cap(self) -> None:
        assert self.group is not None
        sms = nccl.sms_taken(self.group, self.profile.link_sms)
        if sms != self.profile.link_sms:
            self._leave_free(sms, f"{sms} SMs for the link by NCCL's settings")
        self.capped = nccl.capped_communicator(self.group, self.device, sms)
        if self.capped is None:
            self.abandon_capped()

    def abandon_capped(self) -> None:
        """From now on, all transfers use the group's own communicator. All ranks call this together."""
        communicator, self.capped = self.capped, None
        if communicator is not None:
            nccl.abandon(communicator)
        self._leave_free(nccl.uncapped_sms(self.profile), "no capped communicator")

    def _leave_free(self, sms: int, why: str) -> None:
        """What was measured with another number of SMs no longer holds."""
        profile, source = self.profile, f"{self.profile.source}, with {why}"
        sms = min(sms, profile.sms - 1)
        self.profile = replace(profile, source=source, link_sms=sms, capped=(), capped_scatter=(), confirmed=())

    def close(self, streams: Sequence[Any] = ()) -> None:
        """`streams` are the CUDA streams on which transfers may still be queued."""
        self.replays.clear()
        self.buffer = None
        if self.health:
            self.health.close()
        self._close_capped(streams)

    def failed(self, error: BaseException) -> None:
        """Tells the group's other ranks that this one is leaving a layer early."""
        if self.health and self.lockstep:
            self.health.failed(error)
            self.lockstep.restart()

    def _close_capped(self, streams: Sequence[Any] = ()) -> None:
        communicator, self.capped = self.capped, None
        if communicator is None:
            return
        if self.health and self.health.broken:  # its last transfers will never end
            nccl.abandon(communicator)
        else:
            nccl.close(communicator, streams)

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
                self._close_capped()
            self.profile, self.capped = before, capped

    def slot(self, offset: int, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        """A message's place in the peer buffer. It is the caller's until its run of the pipeline ends."""
        if this_thread.watcher is not None:
            return this_thread.watcher.borrow(self.slot, offset, shape, dtype, device)
        if self.buffer is None:  # a stand-in link
            return torch.empty(shape, dtype=dtype, device=device)
        return self.buffer.slot(offset, shape, dtype)

    def start(self, kind: Kind, out: Tensor, source: Tensor, capped: bool = False, slot: Tensor | None = None) -> Any:
        """On CUDA, queues the collective on the current stream. On the CPU, starts it and returns what to wait for.

        Gathering and scattering are along dim 0. With a `slot` it goes through peer memory. Without, an all-reduce's or
        a broadcast's `out` is `source`, and a `capped` transfer takes only `profile.link_sms` SMs.
        """
        if not (out.is_contiguous() and source.is_contiguous()):  # gloo would send the wrong memory, in silence
            raise ValueError(f"{kind} needs contiguous tensors, not strides {out.stride()} and {source.stride()}")
        if self.health:
            self.health.step()
        if trace.open_traces:
            transport = "peer" if slot is not None else self.backend(out.device)
            trace.record(trace.Collective(kind, max(out.nbytes, source.nbytes), transport, capped))
        if slot is not None:
            return self.send_by_peer(kind, out, source, slot)
        return self.send(kind, out, source, capped) if out.numel() else None

    def backend(self, device: torch.device) -> str:
        """The name of what carries the process group's messages. A stand-in link stands for NCCL."""
        return "nccl" if self.group is None else nccl.backend_name(self.group, device.type)

    def send(self, kind: Kind, out: Tensor, source: Tensor, capped: bool) -> Any:
        group = self.capped if capped and self.capped is not None else self.group
        if self.group is not None and capturing():
            graphs.note_captured(self.group)  # ours is closed with it
        return collectives.start(kind, out, source, group, self._watch)

    def send_by_peer(self, kind: Kind, out: Tensor, source: Tensor, slot: Tensor) -> None:
        """On CUDA a failed barrier stops the device. On the CPU the kernel has ended on return, and it raises here."""
        assert self.buffer is not None and self.health is not None
        barrier.host.watch = self._watch_from_kernel
        try:
            self.buffer.send(kind, out, source, slot)
            if out.is_cpu and (fault := self.buffer.fault()):
                raise RuntimeError(fault)
        except BaseException as error:  # the ranks' counts of barriers may now differ
            self.health.broken = self.health.broken or (
                f"a transfer through peer memory failed among ranks {self.buffer.members} "
                f"({agreement.describe(error)}). Restart from a checkpoint."
            )
            if isinstance(error, Exception):
                raise RuntimeError(self.health.broken) from error
            raise
        finally:
            barrier.host.watch = None

    def run(self, kind: Kind, out: Tensor, source: Tensor | None = None) -> Tensor:
        """Runs the collective and waits for it. For a message outside the pipeline, when no slot is in use."""
        source, slot = out if source is None else source, None
        if self.profile.peer and (self.buffer is None or out.device == self.buffer.device):
            whole = out if kind == "all_gather" else source
            copies = (1 + (kind == "all_reduce")) * (whole.nbytes > transports.IN_KERNEL_BYTES)
            if suits(kind, whole.nbytes, out.dtype, self.ranks) and self.profile.by_peer(kind, whole.nbytes, copies):
                slot = self.slot(0, tuple(whole.shape), out.dtype, out.device)
        return self.run_through(kind, out, source, slot)

    def run_through(self, kind: Kind, out: Tensor, source: Tensor, slot: Tensor | None) -> Tensor:
        """`start`, on all the SMs that it wants, and the wait for it."""
        if this_thread.watcher is not None:
            return this_thread.watcher.call(self.run_through, kind, out, source, slot)
        if work := self.start(kind, out, source, False, slot):
            work.wait()
        return out

    def _watch_from_kernel(self) -> None:
        with suppress(dist.DistError):  # the store's host has died, and the barrier will name it
            self._watch()

    def _watch(self) -> None:
        if self.health:
            self.health.watch()

    def compare(
        self, what: str, facts: dict[str, Any], replicated: dict[str, Tensor | None], sliced: Tensor | None = None
    ) -> None:
        """In debug mode, raises on every rank if they differ in `facts` or in the `replicated` tensors.

        A rank cannot tell by itself whether its slice of a sequence, `sliced`, is as long as the others'. So facts
        about one are also compared outside debug mode: always on CPUs, and on GPUs once, since it holds the hosts in
        step. After that, `Lockstep` sees it when a length changes.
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

    def exchange(self, what: str, value: Any, remedy: str = "") -> list[Any]:
        """`agreement.exchange`, as one of the group's steps. For a link to real peers.

        `remedy` is for the error, if some rank does not come.
        """
        assert self.group is not None and self.health is not None
        if agreement.debugging():
            refuse_capture()
        unrepeatable()
        step, watch = self.health.meet(), partial(self.health.wait, what, remedy)
        try:
            steps, values = zip(*agreement.exchange(self.group, (step, value), what, watch))
        except ValueError as error:  # they came for different things, and perhaps after different collectives
            self.failed(error)
            raise
        if len(set(steps)) > 1:
            self.health.part_ways(f"its ranks came to {what} after {list(steps)} collectives. {remedy}".strip())
        return list(values)


class SilentLink(Link):
    """One of several ranks, which sends nothing. For finding a layer's GEMMs, or timing them alone."""

    def __init__(self, rank: int, ranks: int, profile: Profile) -> None:
        super().__init__(None, profile)
        self.rank, self.ranks = rank, ranks

    def send(self, kind: Kind, out: Tensor, source: Tensor, capped: bool) -> None:
        return None

    def send_by_peer(self, kind: Kind, out: Tensor, source: Tensor, slot: Tensor) -> None:
        if self.buffer:
            self.buffer.send(kind, out, source, slot)
