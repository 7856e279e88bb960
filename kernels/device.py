"""The card behind a tensor, and the guard that every launch runs under."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from triton.runtime import driver

from tp_triton.kernels.config import Card

# Hopper's paths, on few enough SMs that small tests go round the persistent loop.
INTERPRETER = Card("interpreter", 90, 4, 232448)

_thread = threading.local()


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


@contextmanager
def launching_on(device: torch.device) -> Iterator[None]:
    """Triton launches on the current device, whichever holds the tensors."""
    if device.type != "cuda":
        yield
        return
    with torch.cuda.device(device):
        # Encoding a descriptor is a driver call that needs a context, and the backward thread may have none yet.
        # Unlike the guard, set_device makes the context current even where the index is unchanged.
        if getattr(_thread, "device", None) != device:
            torch.cuda.set_device(device)
            _thread.device = device
        yield
