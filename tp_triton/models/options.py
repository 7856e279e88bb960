"""The keywords of `parallelize`."""

from typing import NamedTuple

import torch

from tp_triton.nn.base import ParallelModule


class Options(NamedTuple):
    chunks: int | None = None
    sequence_parallel: bool = False
    reduce_dtype: torch.dtype | None = None
    fused_loss: bool = False
    dense_shapes: bool = False

    def check(self) -> None:
        ParallelModule(None, self.chunks, self.sequence_parallel, self.reduce_dtype)
        for name in ("fused_loss", "dense_shapes"):
            if not isinstance(value := getattr(self, name), bool):
                raise ValueError(f"{name} must be True or False, not {value!r}")


DEFAULTS = Options()
