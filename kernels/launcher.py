"""Launching a kernel: through Triton the first time, and as a `Resolved` launch when the same call comes again.

Triton binds, specialises and looks up a kernel's arguments at every launch, which takes most of its host time. This is
the one file that goes below `kernel[grid](...)`.
"""

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton.runtime import driver
from triton.tools.tensor_descriptor import TensorDescriptor

from tp_triton.kernels.device import launching_on
from tp_triton.kernels.interpreter import INTERPRETED


class Request(NamedTuple):
    kernel: Any
    blocks: int
    device: torch.device
    arguments: Sequence[Any]
    options: dict[str, int]

    def run(self) -> Any:
        """Returns the compiled kernel."""
        with launching_on(self.device):
            return self.kernel[(self.blocks,)](*self.arguments, **self.options)

    def tensors(self) -> dict[int, Tensor]:
        """By their place among the arguments."""
        found = enumerate(value.base if isinstance(value, TensorDescriptor) else value for value in self.arguments)
        return {place: value for place, value in found if isinstance(value, Tensor)}


class _Thread(threading.local):
    watcher: Any = None  # if there is one, it is handed each `Request` to run


this_thread = _Thread()


def launch(kernel: Any, blocks: int, device: torch.device, *arguments: Any, **options: int) -> None:
    request = Request(kernel, blocks, device, arguments, options)
    request.run() if this_thread.watcher is None else this_thread.watcher.launch(request)


def in_order(kernel: Any, /, **arguments: Any) -> list[Any]:
    """The kernel's arguments, given by name. A replay patches addresses in by their place."""
    if arguments.keys() != set(kernel.arg_names):
        raise TypeError(f"the kernel and its launch differ in {sorted(arguments.keys() ^ set(kernel.arg_names))}")
    return [arguments[name] for name in kernel.arg_names]


def unrepeatable() -> None:
    """Tells a watcher that the call does more than a list of launches can repeat."""
    if this_thread.watcher is not None:
        this_thread.watcher.give_up()


def hooked() -> bool:
    """Whether a tool such as Proton wants to hear of launches, which only Triton's own path tells it of."""
    return bool(getattr(hook := triton.knobs.runtime.launch_enter_hook, "calls", hook))


class _Descriptor:
    """As much of a `TensorDescriptor` as the launcher reads, without its checks, which passed the first time."""

    __slots__ = ("data_ptr", "shape", "strides")
    padding, round_f32_to_tf32 = "zero", False

    def __init__(self, address: int, shape: list[int], strides: list[int]) -> None:
        self.data_ptr, self.shape, self.strides = address.__int__, shape, strides

    @property
    def base(self) -> "_Descriptor":
        return self


class Resolved:
    """A launch that has run once, and can run again on other tensors of the same sizes, strides and alignment."""

    def __init__(self, request: Request, compiled: Any) -> None:
        """It keeps none of the request's tensors."""
        self._places = list(request.tensors())
        self._descriptors = [
            (place, value.shape, value.strides, value.block_shape)
            for place, value in enumerate(request.arguments)
            if isinstance(value, TensorDescriptor)
        ]
        arguments = [None if place in self._places else value for place, value in enumerate(request.arguments)]
        self._request, self._compiled = request._replace(arguments=arguments), compiled
        if not INTERPRETED:
            self._index, self._run = request.device.index, compiled.run

    def at_addresses(self, addresses: Sequence[int]) -> None:
        """They are in the order of `Request.tensors`. The caller is inside `launching_on`."""
        arguments, compiled = list(self._request.arguments), self._compiled
        for place, address in zip(self._places, addresses):
            arguments[place] = address
        for place, shape, strides, _ in self._descriptors:
            arguments[place] = _Descriptor(arguments[place], shape, strides)
        stream, unhooked = driver.active.get_current_stream(self._index), (None, None, None)
        self._run(
            self._request.blocks, 1, 1, stream, compiled.function, compiled.packed_metadata, *unhooked, *arguments
        )

    def on_tensors(self, tensors: Sequence[Tensor]) -> None:
        """For the interpreter, which takes no addresses."""
        arguments = list(self._request.arguments)
        for place, tensor in zip(self._places, tensors):
            arguments[place] = tensor
        for place, *layout in self._descriptors:
            arguments[place] = TensorDescriptor(arguments[place], *layout)
        self._request._replace(arguments=arguments).run()
