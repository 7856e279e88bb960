"""`gpu_pass`'s tuning: what `tp-triton tune` does, for the chunks that the emulated link's profile leads to."""

from collections.abc import Iterator
from functools import partial
from math import gcd

from bench.common.launches import meta
from bench.common.link import nvlink_profile
from bench.common.race import DTYPE, Rig, WrongResult
from bench.common.results import Row
from bench.common.shapes import Shape
from tp_triton.compute.matmul import PLAIN
from tp_triton.compute.operands import Gemm
from tp_triton.kernels.config import SMALL_BATCH, cdiv
from tp_triton.kernels.device import card_of
from tp_triton.kernels.grouped import Grouped
from tp_triton.models.sizes import Sizes
from tp_triton.schedule import tables
from tp_triton.schedule.profiles import Profile
from tp_triton.timer import time_us
from tp_triton.tuning import tuner
from tp_triton.tuning.shard import Shard
from tp_triton.tuning.trial import WRONG


class _Alone(Shard):
    """A shard with no link. The `gemm` suite also times fc1's product without its activation, which no layer runs."""

    def gemms(self, tokens: int, profile: Profile) -> list[Gemm | Grouped]:
        hidden, width = self.sizes.hidden, self.sizes.intermediate
        bare = Gemm(meta(tokens, hidden), meta(width, hidden).T, meta(tokens, width), PLAIN, None, 0)
        return super().gemms(tokens, profile) + ([bare] if tokens > SMALL_BATCH else [])


def shards(shape: Shape, sequence_parallel: bool) -> list[Shard]:
    """One rank's shard with no link, as all but the overlap suite run it, and then as one of the ranks."""
    head_dim, kind = gcd(shape.hidden, 128), (shape.activation, shape.gated, not shape.gated, shape.norm)

    def sizes(parts: int) -> Sizes:
        heads = cdiv(shape.hidden // head_dim, parts)
        kv_heads = cdiv(heads * shape.kv_heads, shape.heads) if shape.kv_heads else heads
        return Sizes(shape.hidden, shape.intermediate // parts, heads, kv_heads, head_dim, 1, 0, *kind)

    linked = Shard(sizes(1), shape.ranks, DTYPE, sequence_parallel)
    return [linked] if sequence_parallel else [_Alone(sizes(shape.ranks), 1, DTYPE), linked]


def tune(shape: Shape, tokens: int, sequence_parallel: bool, rig: Rig) -> Iterator[Row]:
    """It has no rows, since its results are in the table. What is there stays, so a cut-off call loses one GEMM."""
    profile, rows = nvlink_profile(rig.device, shape.ranks), []
    timer = partial(time_us, device=rig.device, repeats=1) if rig.dry_run else None
    for shard in shards(shape, sequence_parallel):
        skip = set(tables.read(tables.user_path()).gemms)
        if rig.dry_run:  # one GEMM stands for all
            skip |= set(list(tuner.problems(shard, [tokens], card_of(rig.device), profile))[0 if skip else 1 :])
        rows += tuner.tune(shard, [tokens], rig.device, timer, profile, skip)
    if wrong := [(row["key"], *item) for row in rows for item in row["rejected"].items() if item[1].startswith(WRONG)]:
        raise WrongResult(f"{len(wrong)} configurations gave wrong results, and were left out: {wrong}")
    if not all(row["stored"] for row in rows):
        raise OSError(f"{tables.user_path()} cannot be written")
    yield from ()
