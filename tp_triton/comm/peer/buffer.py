"""A rank's buffer in peer memory, and the transfers through it.

A message has a *slot*: a tensor in the buffer, at the same offset on every rank. A transfer's kernel ends only when no
rank reads or writes this rank's slot any more, and no rank touches it before this rank's kernel has started. So the
order of this rank's own streams is all that guards a slot.
"""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from tp_triton.comm.peer.memory import Memory
from tp_triton.kernels import barrier, exchange, launcher
from tp_triton.kernels.device import capturing, launching_on
from tp_triton.kernels.exchange import VECTOR_BYTES, Peers
from tp_triton.kernels.interpreter import INTERPRETED
from tp_triton.schedule.transports import IN_KERNEL_BYTES

ALIGNMENT = 128  # of slots, in bytes
_MOST_KEPT = 4096


def suits(kind: str, nbytes: int, dtype: torch.dtype, ranks: int) -> bool:
    """Whether the kernel can carry such a message. A gather or a scatter needs slices of whole vectors."""
    whole = kind == "all_reduce" or nbytes % (ranks * VECTOR_BYTES) == 0
    return nbytes > 0 and whole and kind in exchange.KINDS and dtype in exchange.DTYPES


def _in_vectors(tensor: Tensor) -> bool:
    return tensor.data_ptr() % VECTOR_BYTES == 0 and tensor.nbytes % VECTOR_BYTES == 0


class Buffer:
    def __init__(self, memory: Memory, peers: Peers, members: Sequence[int]) -> None:
        """`members` are the ranks' global numbers, for errors."""
        self.memory, self.peers, self.members = memory, peers, members
        self.device, self._data = memory.own.device, memory.own[barrier.FLAG_BYTES :]
        self.nbytes = len(self._data)
        self._unused = {dtype: torch.empty(8, dtype=dtype, device=self.device) for dtype in exchange.DTYPES}
        self._api = torch.get_device_module(self.device)
        self._stream = self._api.current_stream(self.device)
        self._views: dict[Any, Tensor] = {}
        self._launches: dict[Any, launcher.Resolved] = {}

    def slot(self, offset: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """For work on the current stream, which first waits for any other that a layer last ran on."""
        if (stream := self._api.current_stream(self.device)) != self._stream:
            if not capturing():  # a capture may not wait for work outside it, and starts on an idle device
                stream.wait_stream(self._stream)
            self._stream = stream
        if (view := self._views.get(key := (offset, shape, dtype))) is None:
            with torch.inference_mode(False):  # or a later call outside that mode could not write to it
                view = self._data[offset : offset + prod(shape) * dtype.itemsize].view(dtype).view(shape)
            _keep(self._views, key, view)
        return view

    def send(self, kind: str, out: Tensor, source: Tensor, slot: Tensor) -> None:
        """On the current stream. Either tensor may be `slot` itself, if it is as large as the full message."""
        address, small = slot.data_ptr(), slot.nbytes <= IN_KERNEL_BYTES
        reads: Tensor | None = None  # what the kernel reads or writes outside the buffer
        writes: Tensor | None = None
        if kind == "all_gather":
            reads = source if _in_vectors(source) else source.clone()
        elif source.data_ptr() != address:
            if small and _in_vectors(source):
                reads = source
            else:
                slot.view(source.shape).copy_(source)
        if kind == "reduce_scatter":
            writes = out if _in_vectors(out) else torch.empty_like(out)
        elif out.data_ptr() != address and small and _in_vectors(out):
            writes = out
        self.exchange(kind, writes, reads, slot)
        if (result := slot if writes is None else writes).data_ptr() != out.data_ptr():
            out.copy_(result.view(out.shape))

    def exchange(self, kind: str, out: Tensor | None, source: Tensor | None, slot: Tensor) -> None:
        """Launches the kernel. None stands for the slot."""
        copies = source is not None and kind != "all_gather", out is not None and kind != "reduce_scatter"
        ends = [self._unused[slot.dtype] if tensor is None else tensor for tensor in (source, out)]
        message = slot.data_ptr() - self._data.data_ptr(), slot.nbytes, *copies
        known = self._launches.get(key := (kind, slot.dtype, self.peers.fatal, *message))
        if known is not None and not launcher.hooked():
            with launching_on(self.device):
                return known.at_addresses([ends[0].data_ptr(), ends[1].data_ptr(), self.peers.report.data_ptr()])
        request = exchange.request(self.peers, kind, ends[0], ends[1], *message)
        compiled = request.run()
        if not INTERPRETED:
            _keep(self._launches, key, launcher.Resolved(request, compiled))

    def fault(self) -> str | None:
        """Why a barrier has failed, if one has. The host waits for the device."""
        late, other = ([self.members[r] for r in found] for found in barrier.decode(int(self.peers.report)))
        if other:
            return f"ranks {other} sent a message of another size, dtype or kind than this rank's"
        return f"ranks {late} did not come within {self.peers.patience_ms / 1e3:g} s" if late else None


def _keep(kept: dict[Any, Any], key: Any, value: Any) -> None:
    if len(kept) >= _MOST_KEPT:
        kept.clear()
    kept[key] = value
