"""One rank's shard of an MLP at a few tokens, in a CUDA graph, beside cuBLAS. It needs one GPU."""

from collections.abc import Iterator
from functools import cache, partial

import torch

from bench.common.cases import Case, run_alone
from bench.common.race import DTYPE, Rig, timings
from bench.common.results import Row
from bench.common.shapes import Shape, Sizes
from bench.common.shard import Shard


@cache
def _copy_gbps(rig: Rig) -> float:
    """The card's memory bandwidth, as a large copy's bytes read and written."""
    source = rig.randn(2**12 if rig.dry_run else 2**29)
    us = rig.time({"copy": partial(torch.empty_like(source).copy_, source)}, graph=True)["copy"]
    return 2e-3 * source.nbytes / us


def measure(shape: Shape, tokens: int, rig: Rig) -> Iterator[Row]:
    shard = Shard("mlp", shape, tokens, False, rig, "cublas")
    row: Row = timings(rig.time(shard.contenders, graph=True)) | shard.choices
    gbps = 1e-3 * (2 + shape.gated) * shape.hidden * shape.width * DTYPE.itemsize / row["ours_us"]
    yield row | {"bandwidth_share": round(gbps / _copy_gbps(rig), 3), "copy_gbps": round(_copy_gbps(rig))}


def cases(sizes: Sizes, shape: Shape, tokens: int) -> list[Case]:
    return (
        [Case("decode", shape.name, tokens, partial(measure, shape, tokens))] if tokens in sizes.decode_tokens else []
    )


if __name__ == "__main__":
    run_alone("decode", __doc__)
