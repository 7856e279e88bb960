"""The real compiler without a GPU: launches on meta tensors compile as on the card, and run nothing."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from tp_triton.kernels.config import Card
from tp_triton.kernels.interpreter import INTERPRETED

CARDS = {
    "sm80": Card("A100", 80, 108, 166912),
    "sm89": Card("L40S", 89, 142, 101376),
    "sm90": Card("H100", 90, 132, 232448),
    "sm100": Card("B200", 100, 148, 232448),
    "sm120": Card("RTX 5090", 120, 170, 101376),
}


class Launch(NamedTuple):
    metadata: Any  # Triton's: name, hash, shared, num_warps and so on
    cubin: bytes
    blocks: int


class _Driver:
    """As much of a Triton driver as compiling asks for."""

    def __init__(self, card: Card) -> None:
        self.card = card
        self.utils = self
        self.launched: list[Launch] = []

    def get_current_target(self) -> Any:
        return GPUTarget("cuda", self.card.capability, 32)

    def get_current_device(self) -> Card:
        return self.card  # Triton keeps its kernels by device, and takes any key

    def get_current_stream(self, device: Card) -> int:
        return 0

    def get_device_properties(self, device: Card) -> dict[str, int]:
        return {"max_shared_mem": device.shared_memory, "multiprocessor_count": device.sms}

    def load_binary(self, name: str, cubin: bytes, shared: int, device: Card) -> tuple[Any, ...]:
        return None, cubin, 0, 0, 1024  # no module, so there is none to unload

    def launcher_cls(self, source: Any, metadata: Any) -> Any:
        def launch(x: int, y: int, z: int, stream: int, cubin: bytes, *arguments: Any) -> None:
            driver.active.launched.append(Launch(metadata, cubin, x * y * z))

        return launch


@contextmanager
def compiling_for(card: Card) -> Iterator[list[Launch]]:
    """Yields the list that each launch inside is added to. A kernel past the card's limits raises `OutOfResources`."""
    if INTERPRETED:
        raise RuntimeError("kernels cannot be compiled under TRITON_INTERPRET=1: unset it")
    before, stand_in = driver._active, _Driver(card)  # reading `driver.active` would look for a GPU
    driver.set_active(stand_in)
    try:
        yield stand_in.launched
    finally:
        driver.set_active(before)
