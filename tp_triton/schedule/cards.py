"""The cards that have public timings, and which of them stands in for the card that a program runs on."""

import re
from typing import NamedTuple

from tp_triton.kernels.config import Card


class KnownCard(NamedTuple):
    """The A100, H100, H200 and B200 were timed as SXM modules on NVSwitch, and the others on PCIe."""

    label: str  # as it stands in CUDA's name for the device
    capability: int
    sms: int
    link: str  # a key of `profiles.LINKS`
    link_gbps: float  # nominal, as vendors quote it: both ways together for NVLink, and one way for PCIe
    # The SMs that an uncapped NCCL takes for a large all-reduce, on fewer than 8 ranks and on 8, where a switch may do
    # the sums. They are assumed from NCCL 2.28's defaults. Over PCIe it takes fewer than we leave it.
    nccl_sms: tuple[int, int] = (0, 0)


CARDS = {
    "a100": KnownCard("A100", 80, 108, "nvlink", 600.0, (24, 24)),
    "h100": KnownCard("H100", 90, 132, "nvlink", 900.0, (24, 16)),
    "h200": KnownCard("H200", 90, 132, "nvlink", 900.0, (24, 16)),
    "b200": KnownCard("B200", 100, 148, "nvlink", 1800.0, (32, 24)),
    "l40s": KnownCard("L40S", 89, 142, "pcie", 32.0),
    "rtx-pro-6000": KnownCard("RTX PRO 6000", 120, 188, "pcie", 64.0),
}
DEFAULT = "h100"

_BY_CAPABILITY = {80: "a100", 90: "h100", 100: "b200", 103: "b200", 120: "rtx-pro-6000"}
_SLOWEST = "l40s"  # by the SM


def named(card: Card) -> str | None:
    """Its key in `CARDS`. A MIG slice or a cut-down version has the name and fewer SMs, so it is another card."""
    for key, known in CARDS.items():
        if card.sms == known.sms and re.search(rf"\b{known.label}\b", card.name, re.IGNORECASE):
            return key
    return None


def nearest(card: Card) -> str:
    """The card itself, or else one with the same kind of SM, or else the slowest."""
    return named(card) or _BY_CAPABILITY.get(card.capability, _SLOWEST)
