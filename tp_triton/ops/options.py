"""Everything about a layer's call that is not a tensor."""

from collections.abc import Sequence
from typing import NamedTuple

import torch


class Options(NamedTuple):
    """All but `windows` are the same on every rank."""

    group: str = ""  # the process group's name; empty for one rank
    ranks: int = 1
    profile: str = ""  # the group's agreed `Profile`, encoded. As an argument, it is the same in backward.
    chunks: int | None = None
    sequence_parallel: bool = False
    reduce_dtype: torch.dtype | None = None
    widths: Sequence[int] = (0,)  # the largest rank's stripes, which the schedule goes by
    activation: str | None = None
    eps: float = 0.0  # of the norm
    centre: bool = False  # LayerNorm, not RMSNorm
    windows: Sequence[int] = ()  # see `column`

    @property
    def scattered(self) -> bool:
        """Whether a rank holds only a slice of the tokens."""
        return self.sequence_parallel and self.ranks > 1

    @property
    def fan(self) -> int:
        """The tokens of a stripe for each one that a rank holds at full width."""
        return self.ranks if self.sequence_parallel else 1


SCHEMA = (
    "str group, int ranks, str profile, int? chunks, bool sequence_parallel, ScalarType? reduce_dtype, "
    "int[] widths, str? activation, float eps, bool centre, int[] windows"
)
