"""One rank's shard of an MLP, and of a whole block, beside eager and compiled PyTorch. It needs one GPU."""

from collections.abc import Iterator
from functools import partial

import torch

from bench.common.cases import Case, run_alone
from bench.common.race import DTYPE, Rig, timings
from bench.common.results import Row
from bench.common.shapes import Shape, Sizes
from bench.common.shard import Shard


def measure(layer: str, shape: Shape, tokens: int, train: bool, rig: Rig) -> Iterator[Row]:
    shard = Shard(layer, shape, tokens, train, rig, "eager")
    absent = {"absent": {"compile": "the case ended before it had compiled"}}
    yield timings(rig.time(shard.contenders, graph=False)) | shard.choices | absent
    torch.compiler.reset()  # or past eight shapes it would run eagerly, in silence
    # Inductor's own graphs could not be freed when we choose. The second timing puts every contender in one.
    how = {"backend": "eager"} if rig.dry_run else {"mode": "max-autotune-no-cudagraphs"}
    shard.step(compiled := shard.plain(DTYPE))()  # its first call makes the table of rotary angles
    compiled.compile(fullgraph=True, dynamic=False, **how)
    shard.enter("compile", compiled)
    yield (row := timings(rig.time(shard.contenders, graph=False)) | shard.choices)
    yield row | {"in_graph": timings(rig.time(shard.contenders, graph=True))}


def cases(sizes: Sizes, shape: Shape, tokens: int) -> list[Case]:
    suites = {"mlp": "mlp", "layer": "block"} if shape.heads else {"mlp": "mlp"}
    found = [
        Case(suite, f"{shape.name} {what}", tokens, partial(measure, layer, shape, tokens, train))
        for train, what in ((False, "forward"), (True, "forward + backward"))
        for suite, layer in suites.items()
    ]
    return found if tokens in sizes.tokens else []


if __name__ == "__main__":
    run_alone("mlp", __doc__)
