"""Our GEMM beside cuBLAS, on the three products of an MLP's first layer. It needs one GPU."""

from collections.abc import Callable, Iterator
from functools import partial

import torch

from bench.common.cases import Case, run_alone
from bench.common.race import Rig, check, timings
from bench.common.results import Row
from bench.common.shapes import Shape, Sizes
from tp_triton.compute.matmul import PLAIN
from tp_triton.kernels.device import card_of
from tp_triton.kernels.launch import describe, launch_gemm
from tp_triton.kernels.tilings import defaults
from tp_triton.schedule import tables


def measure(m: int, n: int, k: int, layout: str, rig: Rig) -> Iterator[Row]:
    """Our kernel, even where a table would give the product to cuBLAS."""
    a = rig.randn(m, k) if layout[0] == "N" else rig.randn(k, m).T
    b = rig.randn(1, k, n)[0] if layout[1] == "N" else rig.randn(1, n, k)[0].T
    out, theirs = a.new_full((m, n), torch.nan), a.new_empty((m, n))
    problem, card = describe(a, b, PLAIN), card_of(rig.device)
    tuned = tables.loaded().gemm(card, problem)
    config = tuned[0].config if tuned else defaults(problem, card, card.sms)[0]
    contenders: dict[str, Callable[[], object]] = {
        "ours": partial(launch_gemm, a, b, out, PLAIN, None, problem, config, card.sms),
        "cublas": partial(torch.mm, a, b, out=theirs),
    }
    for call in contenders.values():
        call()
    check("ours", *({"output": product} for product in (out, theirs, a.double() @ b.double())))
    row = timings(rig.time(contenders, graph=True))
    yield row | {"config": str(config), "tuned": bool(tuned), "tflops": round(2e-6 * m * n * k / row["ours_us"], 1)}


def cases(sizes: Sizes, shape: Shape, tokens: int) -> list[Case]:
    """Forward, the input's gradient and the weight's."""
    hidden, width = shape.hidden, shape.width
    products = {"NT": (tokens, width, hidden), "NN": (tokens, hidden, width), "TN": (width, hidden, tokens)}
    found = [
        Case("gemm", f"{m}x{n}x{k} {layout}", tokens, partial(measure, m, n, k, layout))
        for layout, (m, n, k) in products.items()
    ]
    return found if tokens in sizes.tokens else []


if __name__ == "__main__":
    run_alone("gemm", __doc__)
