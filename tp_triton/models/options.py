"""The keywords of `parallelize`."""

from typing import NamedTuple

import torch

from tp_triton.nn.base import ParallelModule


class Options(NamedTuple):
    chunks: int | None = None
    sequence_parallel: bool = False
    reduce_dtype: torch.dtype | None = None
    fused_loss: bool = False

    def check(self) -> None:
        ParallelModule(None, self.chunks, self.sequence_parallel, self.reduce_dtype)
        if not isinstance(self.fused_loss, bool):
            raise ValueError(f"fused_loss must be True or False, not {self.fused_loss!r}")


DEFAULTS = Options()
