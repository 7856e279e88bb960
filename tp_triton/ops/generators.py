"""Giving all ranks of a group the first one's generators: PyTorch's, NumPy's and Python's.

The state goes from host to host at each call, so a program can reseed, resume or draw on one rank at any time, and
activation checkpointing replays as it does on one device. A rank that was seeded apart gets its own state back.
"""

import ctypes
import io
import json
import random
import threading
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch

from tp_triton import private
from tp_triton.comm.announcement import announce
from tp_triton.comm.groups import link_named
from tp_triton.kernels.device import capturing
from tp_triton.ops.dropout import default_generator
from tp_triton.ops.library import register


class _Generator(NamedTuple):
    get: Callable[[], bytes]
    set: Callable[[bytes], Any]


class _Replaced(NamedTuple):
    generator: _Generator
    own: bytes
    first: bytes


class _Thread(threading.local):
    def __init__(self) -> None:
        self.borrowed: dict[str, list[_Replaced]] = {}  # by group


@cache
def _of_torch(device: torch.device) -> _Generator:
    generator = default_generator(device)

    def get() -> bytes:
        state = generator.get_state()
        return ctypes.string_at(state.data_ptr(), state.numel())  # `numpy()` would go through any dispatch mode

    return _Generator(get, lambda state: generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8)))


def _as_json(get_state: Callable[[], Any], set_state: Callable[[Any], None]) -> _Generator:
    """Not a pickle, since whoever reaches the store's port can write to it."""
    return _Generator(
        lambda: json.dumps(get_state(), default=np.ndarray.tolist).encode(), lambda state: set_state(json.loads(state))
    )


def _joined(states: list[bytes]) -> bytes:
    return b"".join(len(state).to_bytes(4) + state for state in states)


def _split(message: bytes) -> Iterator[bytes]:
    stream = io.BytesIO(message)
    while length := stream.read(4):
        yield stream.read(int.from_bytes(length))


_thread = _Thread()
_CPU = _of_torch(torch.device("cpu"))
_OTHERS = (
    _as_json(partial(np.random.get_state, legacy=False), np.random.set_state),
    _as_json(random.getstate, lambda state: random.setstate((state[0], tuple(state[1]), state[2]))),
)


def put_in_step(group: str, others: bool = True) -> list[_Replaced]:
    """All ranks call this together. Returns those of this rank's generators that were not in step already.

    NumPy's and Python's cost ten times as much as PyTorch's, so they are left out unless the first rank says `others`.
    """
    link = link_named(group)
    if link.health is None:
        return []
    generators = [_CPU, _of_torch(link.device)] if link.device.type == "cuda" and not capturing() else [_CPU]
    states = [generator.get() for generator in (*generators, *(_OTHERS if others else ()))] if link.rank == 0 else []
    message = announce(link, _joined(states), "a call of the model")
    if link.rank == 0:
        return []
    found = [_Replaced(each, each.get(), first) for each, first in zip((*generators, *_OTHERS), _split(message))]
    replaced = [each for each in found if each.own != each.first]
    for generator, _, first in replaced:
        generator.set(first)
    return replaced


def borrow(group: str, others: Callable[[], bool] = lambda: True) -> bool:
    """Until `give_back`, this rank draws what the first one does. False if it does already, for an outer call."""
    if group in _thread.borrowed:
        return False
    _thread.borrowed[group] = put_in_step(group, others())
    return True


def give_back(group: str) -> None:
    for generator, own, first in _thread.borrowed.pop(group):
        # A GPU's generator that the call drew from stays in step, since a CUDA graph of the call will draw from it.
        if generator is _CPU or generator in _OTHERS or generator.get() == first:
            generator.set(own)


def _run(group: str, others: bool) -> None:
    if group not in _thread.borrowed and not capturing():  # which the compiler may do more often on one rank
        put_in_step(group, others)


private.never_compile(put_in_step)
private.never_compile(borrow)
private.never_compile(give_back)
# For a compiled graph. Nothing orders its draws before a later op, so there the generators stay in step. The op has no
# tensors, which makes Inductor run it ahead of a CUDA graph and not capture it.
stay_in_step = register("stay_in_step.ordered", "(str group, bool others) -> ()", _run, lambda *_: None)
