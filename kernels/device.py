"""The card behind a tensor, and the guard that every launch runs under."""

import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
import triton
from triton.runtime import driver

from tp_triton.kernels.config import Card

# Hopper's paths, on few enough SMs that small tests go round the persistent loop.
INTERPRETER = Card("interpreter", 90, 4, 232448)

_thread = threading.local()
_UNGUARDED = nullcontext()


def card_of(device: torch.device) -> Card:
    if device.type == "cuda":
        return _cuda_card(torch.cuda.current_device() if device.index is None else device.index)
    if device.type == "meta":  # only under `offline.compiling_for`
        return driver.active.card
    return INTERPRETER


@cache
def _cuda_card(index: int) -> Card:
    card: Any = torch.cuda.get_device_properties(index)
    if torch.version.hip or card.major < 8:
        raise RuntimeError(f"tp-triton needs an NVIDIA GPU of compute capability 8.0 or later, and {card.name} is not")
    return Card(card.name, 10 * card.major + card.minor, card.multi_processor_count, card.shared_memory_per_block_optin)


def miscompiles_gemms(card: Card) -> bool:
    """Triton 3.6 can do so for Blackwell, with wrong results and no error (triton-lang/triton issue 9871)."""
    return card.capability >= 100 and triton.__version__.startswith("3.6.")


def capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def free_bytes(device: torch.device) -> int:
    """The card's, and what PyTorch's allocator holds unused. The CPU's memory is taken to have no end."""
    if device.type != "cuda":
        return sys.maxsize
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def launching_on(device: torch.device) -> AbstractContextManager[None]:
    """Triton launches on the current device, whichever holds the tensors."""
    if device.type != "cuda" or getattr(_thread, "index", None) == torch.cuda.current_device() == device.index:
        return _UNGUARDED
    return _guard(device)


@contextmanager
def _guard(device: torch.device) -> Iterator[None]:
    with torch.cuda.device(device):
        # Encoding a descriptor is a driver call that needs a context, and the backward thread may have none yet.
        # Unlike the guard, set_device makes the context current even where the index is unchanged.
        if getattr(_thread, "index", None) != device.index:
            torch.cuda.set_device(device)
            _thread.index = device.index
        yield
