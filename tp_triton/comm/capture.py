"""Capturing a function of a group's layers as a CUDA graph, in such a way that one rank can fail and all can go on.

Nothing is sent or counted until a replay. A wait for the device would spoil a capture, and with it PyTorch's generator,
so the function is first run once to look for one.
"""

import os
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor

from tp_triton.comm.groups import link_named, substitute
from tp_triton.comm.link import Link, SilentLink
from tp_triton.comm.nccl import GRAPH_REGISTER

SETTING = "TP_TRITON_GRAPHS"
_WAIT = "called a synchronizing CUDA operation"


class Uncapturable(Exception):
    """Its message is a reason for `tp.explain()`."""


def api_for(device: torch.device) -> Any:
    """`torch.cuda`, or None for a device that has no graphs."""
    return torch.cuda if device.type == "cuda" else None


def turned_off() -> bool:
    value = os.environ.get(SETTING) or "1"
    if value not in ("0", "1"):
        raise ValueError(f"{SETTING} must be 0 or 1, not {value!r}")
    return value == "0"


def can_carry(link: Link, device: torch.device) -> bool:
    """gloo takes CUDA tensors through the host."""
    return device.type != "cuda" or link.backend(device) in ("nccl", "fake")


class _Unsupervised(SilentLink):
    """A link without its health and its lockstep. If it `sends`, that is into the graph."""

    def __init__(self, link: Link, sends: bool) -> None:
        super().__init__(link.rank, link.ranks, link.profile)
        self.link, self.sends, self.thread = link, sends, threading.get_ident()
        self.serial, self.buffer = link.serial, link.buffer if sends else None

    def backend(self, device: torch.device) -> str:
        return self.link.backend(device)

    def start(self, *arguments: Any, **named: Any) -> Any:
        if threading.get_ident() != self.thread:
            raise RuntimeError("two threads called a model at once. Make a group's calls one at a time.")
        return super().start(*arguments, **named)

    def send(self, kind: Any, out: Tensor, source: Tensor, capped: bool) -> Any:
        return self.link.send(kind, out, source, capped) if self.sends else None


@contextmanager
def _unsupervised(group: str, sends: bool) -> Iterator[None]:
    """Autocast would otherwise hand the graph a cast of a weight, which it frees later and never renews."""
    cached = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        with substitute(group, _Unsupervised(link_named(group), sends) if group else link_named(group)):
            yield
    finally:
        torch.set_autocast_cache_enabled(cached)


@cache
def _stream(api: Any, device: torch.device) -> Any:
    """One for good, since cuBLAS keeps a workspace for each stream that it has run on."""
    return api.Stream(device)


@contextmanager
def _aside(api: Any, device: torch.device) -> Iterator[None]:
    """The default stream cannot be captured. The device is idle on both sides, so the streams need no other order."""
    api.synchronize(device)
    try:
        with api.device(device), api.stream(_stream(api, device)):
            yield
    finally:
        api.synchronize(device)


def _refuse_waits(api: Any, function: Callable[[], Any]) -> None:
    before = api.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        api.set_sync_debug_mode("warn")
        try:
            function()
        finally:
            api.set_sync_debug_mode(before)
    if waits := [warning for warning in caught if _WAIT in str(warning.message)]:
        raise Uncapturable(f"the step waits for the device, at {waits[0].filename}:{waits[0].lineno}")


def _record(api: Any, graph: Any, function: Callable[[], Any]) -> Any:
    graph.capture_begin(capture_error_mode="thread_local")  # NCCL's watchdog and a data loader call CUDA meanwhile
    try:
        return function()
    finally:
        try:
            graph.capture_end()
        except RuntimeError:
            with suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
                empty = api.CUDAGraph()  # the generator refuses to draw until some capture has ended well
                empty.capture_begin(capture_error_mode="thread_local")
                empty.capture_end()
                empty.reset()
            raise


def replay(graph: Any, device: torch.device) -> None:
    """transformers' continuous batching turns mixing off. NCCL may then start nothing while a graph is running."""
    graph.replay()
    if os.environ.get("NCCL_GRAPH_MIXING_SUPPORT") == "0":
        api_for(device).synchronize(device)


def capture(group: str, device: torch.device, function: Callable[[], Any], compiles: bool = False) -> tuple[Any, Any]:
    """The graph, and the function's result, which each replay fills. Any error is this rank's alone.

    The function runs before that with nothing sent, so what it writes then is garbage. If it `compiles`, it runs twice.
    """
    api = api_for(device)
    # To register a captured buffer, NCCL waits for the other ranks, which may have failed. Small messages gain nothing.
    os.environ.setdefault(GRAPH_REGISTER, "0")
    with _aside(api, device):
        with _unsupervised(group, sends=False):
            if compiles:
                function()
            _refuse_waits(api, function)
        api.empty_cache()  # the graph has a pool of its own, and the allocator can free nothing during a capture
        graph = api.CUDAGraph()
        try:
            with _unsupervised(group, sends=True):
                return graph, _record(api, graph, function)
        except BaseException:
            graph.reset()
            raise
