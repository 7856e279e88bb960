"""CUDA graphs for CPU tensors, as strict as the real ones.

A capture writes to no tensor, sends nothing, and fails at a wait for the device. A replay runs no model code:
it repeats the captured operators and collectives, with the captured numbers, on the captured memory.
"""

import warnings
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from bench.common import stub_graphs
from tp_triton import private
from tp_triton.comm import collectives
from tp_triton.compute import grouped_torch
from tp_triton.models import watching
from tp_triton.nn import vocabulary
from tp_triton.ops import inputs, library

_WAITS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def waits(op, arguments):
    if op is torch.ops.aten.index.Tensor:
        return any(index is not None and index.dtype == torch.bool for index in arguments[1])
    return bool(_WAITS & set(op.tags))


def _tensors(result):
    return [x for x in tree_leaves(result) if isinstance(x, torch.Tensor)]


class _Operators(private.Watcher):
    def __init__(self, run):
        super().__init__()
        self.run = run

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        if any(kind is not torch.Tensor for kind in types):
            return NotImplemented
        if op.namespace == "tp_triton":  # and on into it
            layer = library._OPS.get(op.overloadpacket.__name__)
            with self:
                return layer.forward_op.direct(*arguments) if layer else inputs._run(*arguments)
        return self.run(op, arguments, keywords or {})


class Graph(stub_graphs.Graph):
    def capture_begin(self, capture_error_mode):
        super().capture_begin(capture_error_mode)
        self.steps, self.sent, self.exits, start = [], [], ExitStack(), collectives.start

        def send(*arguments):
            self.sent.append(arguments[0])
            self.steps.append(lambda: start(*arguments).wait())

        self.exits.enter_context(mock.patch.object(collectives, "start", send))
        self.exits.enter_context(_Operators(self.record))

    def record(self, op, arguments, keywords):
        assert not waits(op, arguments), f"{op} during a capture"
        if self.cuda.fault == "capture" and len(self.sent) == 2:
            raise torch.OutOfMemoryError("no room for the graph")
        # An alias stays at the address, whatever is later assigned to the tensor's `data`.
        given, named = tree_map_only(torch.Tensor, torch.ops.aten.alias.default, (arguments, keywords))
        if written := private.written_arguments(op, arguments, keywords):
            if torch.Tag.inplace_view not in op.tags:
                self.steps.append(partial(op, *given, **named))
                return written[0] if len(written) == 1 else tuple(written)
            return op(*arguments, **keywords)
        if op is torch.ops.aten._assert_async.msg:
            return self.steps.append(partial(op, *given, **named))
        result = op(*arguments, **keywords)
        read = {x.untyped_storage().data_ptr() for x in _tensors(arguments)}
        outs = [torch.ops.aten.alias(x) for x in _tensors(result) if x.untyped_storage().data_ptr() not in read]
        if outs and "empty" not in op.__name__:
            self.steps.append(lambda: [x.copy_(y) for x, y in zip(outs, _tensors(op(*given, **named)))])
        for x in outs:  # nothing has been computed yet. Zeros are safe as indices.
            x.fill_(torch.nan if x.is_floating_point() else 0)
        return result

    def capture_end(self):
        self.exits.close()
        super().capture_end()
        if self.cuda.fault == "end" and self.steps:
            raise RuntimeError("the capture was invalidated")

    def replay(self):
        assert self.is_alive
        super().replay()
        with torch.autocast("cpu", enabled=False):
            for step in self.steps[:-1] if self.cuda.fault == "replay" else self.steps:
                step()


class Cuda(stub_graphs.Cuda):
    """`fault` is where its graphs go wrong: in the "capture", at its "end", or in a "replay"."""

    def __init__(self, fault=None):
        super().__init__()
        self.fault, self.watcher = fault, _Operators(self.warn)

    def CUDAGraph(self):
        self.graphs.append(Graph(self))
        return self.graphs[-1]

    def set_sync_debug_mode(self, mode):
        self.watcher.__enter__() if mode == "warn" else self.watcher.__exit__()

    def warn(self, op, arguments, keywords):
        if waits(op, arguments):
            warnings.warn("called a synchronizing CUDA operation", stacklevel=1)
        return op(*arguments, **keywords)


def _check_ids_as_on_cuda(ids, valid, what, size):
    private.assert_on_device(valid.all(), what)


@contextmanager
def graphs(fault=None):
    """Yields the stand-in. This file's code does not count as the program's."""
    with (
        Cuda(fault).installed() as cuda,
        mock.patch.object(vocabulary, "check_ids", _check_ids_as_on_cuda),
        mock.patch.object(grouped_torch, "has_kernel", lambda call: True),  # in place of ours, which no mode can see
        mock.patch.object(watching, "_OPS", (*watching._OPS, __name__)),
    ):
        yield cuda
    assert not any(graph.is_alive for graph in cuda.graphs), "a graph has outlived its call"
