"""A stand-in GPU for CPU tensors. It queues every operation on a stream, and later runs them in a hostile legal order.

- New memory holds NaN, and so does a transfer's output while it is in flight.
- As in PyTorch's allocator, freed memory is reused by the next work on the stream that allocated it. Work that
  touches it after that point raises.
- The host cannot read a tensor, and no stream may wait for one that a graph capture would not have taken in.
"""

import random
import weakref
from collections import deque
from contextlib import contextmanager
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tp_triton.comm.pipeline import Streams

NEVER_RECORDED = object()  # CUDA lets a stream wait for such an event, and nothing happens


class OrderingError(AssertionError):
    pass


class Stream:
    def __init__(self, captured=False):
        self.tasks, self.queued, self.finished, self.captured = deque(), 0, 0, captured

    def put(self, run, after=None):
        self.tasks.append((run, after))
        self.queued += 1

    def record_event(self):
        return SimpleNamespace(stream=self, count=self.queued, captured=self.captured)

    def wait_event(self, event):
        if event is NEVER_RECORDED:
            return
        if self.captured and not event.captured:
            raise OrderingError("a wait for a stream outside the capture")
        self.captured = event.captured
        self.put(lambda: None, event)

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def ready(self):
        return self.tasks and ((event := self.tasks[0][1]) is None or event.stream.finished >= event.count)


class Gpu(TorchDispatchMode):
    def __init__(self, seed):
        super().__init__()
        self.random = random.Random(seed)
        self.current = Stream(captured=True)
        self.streams = Streams(self, Stream())
        self.backend_stream = Stream() if seed % 2 else None  # as gloo does, half the runs send in the background
        self.blocks, self.live_bytes, self.peak_bytes = {}, 0, 0

    def current_stream(self, device):
        return self.current

    @contextmanager
    def stream(self, stream):
        before, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = before

    @torch.no_grad()
    def drain(self):
        """Runs one stream as far ahead of the others as it may go, changing which at random."""
        streams = [s for s in (self.current, self.streams.link, self.backend_stream) if s]
        self.random.shuffle(streams)
        restless = self.random.choice([0, 0, 0.05, 0.5])
        while any(stream.tasks for stream in streams):
            if self.random.random() < restless:
                self.random.shuffle(streams)
            stream = next(stream for stream in streams if stream.ready())
            stream.tasks.popleft()[0]()
            stream.finished += 1

    def defer(self, function, *arguments):
        """Queues `function(*arguments)`. Like a kernel, it keeps the tensors' addresses and not the tensors."""

        def address(tensor):
            block = self.blocks.get(tensor.untyped_storage().data_ptr())
            return _Address(block, tensor) if block else tensor

        addresses = tree_map_only(torch.Tensor, address, arguments)
        self.current.put(lambda: function(*tree_map_only(_Address, _Address.load, addresses)))

    def send(self, collective, out, source):
        """A transfer takes time: it starts, other work may run, and it ends."""
        in_place, sent = out is source, []

        def start(out):
            sent.append(out.clone())
            out.fill_(torch.nan)

        stream = self.backend_stream or self.current
        stream.wait_stream(self.current)
        with self.stream(stream):
            self.defer(start, out)
            self.defer(lambda out, source: out.copy_(collective(sent[0] if in_place else source)), out, source)
        done = stream.record_event()
        return SimpleNamespace(wait=lambda: self.current.wait_event(done)) if self.backend_stream else None

    def _free(self, block, stream):
        self.live_bytes -= len(block.memory)
        stream.put(lambda: setattr(block, "reused", True))

    def _allocate(self, like):
        if not like.numel():
            return torch.empty_like(like, device="cpu")
        memory = torch.full((like.untyped_storage().nbytes(),), 255, dtype=torch.uint8)
        self.blocks[memory.data_ptr()] = block = SimpleNamespace(memory=memory, reused=False)
        owner = memory.numpy()  # dies with the last tensor that the host holds
        weakref.finalize(owner, self._free, block, self.current)
        self.live_bytes += len(memory)
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)
        storage = torch.from_numpy(owner).untyped_storage()
        return torch.empty(0, dtype=like.dtype).set_(storage, 0, like.shape, like.stride())

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        keywords = keywords or {}
        if op.namespace == "tp_triton":
            with self:
                return op.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *arguments, **keywords)
        if op is torch.ops.aten._local_scalar_dense.default:
            raise OrderingError("the host waits for the device")
        if op.is_view:  # `reshape` and `to` call themselves views, but may copy
            with self:
                if (result := op.decompose(*arguments, **keywords)) is not NotImplemented:
                    return result
        if op.is_view or op in (torch.ops.aten._unsafe_view.default, torch.ops.aten.promote_types.default):
            return op(*arguments, **keywords)
        if op._schema.is_mutable:
            self.defer(lambda arguments, keywords: op(*arguments, **keywords), arguments, keywords)
            return keywords.get("out", arguments[0])
        on_meta = keywords | ({"device": "meta"} if "device" in keywords else {})
        outline = op(*tree_map_only(torch.Tensor, lambda t: torch.empty_like(t, device="meta"), arguments), **on_meta)
        results = tree_map_only(torch.Tensor, self._allocate, outline)

        def compute(results, arguments):
            for result, value in zip(tree_leaves(results), tree_leaves(op(*arguments, **keywords))):
                result.copy_(value)

        if "empty" not in op.name():
            self.defer(compute, results, arguments)
        return results


class _Address:
    def __init__(self, block, tensor):
        self.block, self.dtype, self.place = (
            block,
            tensor.dtype,
            (tensor.storage_offset(), tensor.shape, tensor.stride()),
        )

    def load(self):
        if self.block.reused:
            raise OrderingError("memory is used after it was freed and reused")
        return torch.empty(0, dtype=self.dtype).set_(self.block.memory.untyped_storage(), *self.place)
