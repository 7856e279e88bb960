"""As much of `torch.cuda` as a capture takes, for CPU tensors."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any
from unittest import mock

import torch

from tp_triton.comm import capture


class Cuda:
    """Its graphs run their function while it is captured, and a replay does nothing."""

    def __init__(self) -> None:
        self.graphs: list[Any] = []
        self.capturing, self.sync_debug_mode = False, "default"
        self.Stream = self.synchronize = self.empty_cache = lambda *_: None
        self.device = self.stream = nullcontext

    def CUDAGraph(self) -> "Graph":
        self.graphs.append(Graph(self))
        return self.graphs[-1]

    def get_sync_debug_mode(self) -> str:
        return self.sync_debug_mode

    def set_sync_debug_mode(self, mode: str) -> None:
        self.sync_debug_mode = mode

    @contextmanager
    def installed(self) -> Iterator[Any]:
        asks = partial(getattr, self, "capturing")  # not a Python function, which would count as the program's code
        capturing: dict[str, Any] = dict(is_initialized=asks, is_current_stream_capturing=asks)
        with mock.patch.object(capture, "api_for", lambda device: self), mock.patch.multiple(torch.cuda, **capturing):
            yield self


class Graph:
    def __init__(self, cuda: Cuda) -> None:
        self.cuda, self.replays, self.is_alive = cuda, 0, False

    def capture_begin(self, capture_error_mode: str) -> None:
        self.cuda.capturing = True

    def capture_end(self) -> None:
        self.cuda.capturing, self.is_alive = False, True

    def replay(self) -> None:
        self.replays += 1

    def reset(self) -> None:
        self.is_alive = False
