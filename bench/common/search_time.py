"""Host time of planning a layer's chunks for a token count that it has not seen. It uses no GPU."""

from collections.abc import Callable
from functools import partial
from itertools import product
from statistics import median
from time import thread_time

from bench.common.results import Row
from bench.common.shapes import HEADLINE, LLAMA_70B
from tp_triton.schedule import chunks, cost, profiles, search
from tp_triton.schedule.profiles import Profile
from tp_triton.schedule.work import Work

_QKV = Work("column", 8192, (1024, 128, 128), 8)
_CASES = {
    "row": HEADLINE.work("row"),
    "mlp": HEADLINE.work("mlp"),
    "block": LLAMA_70B.work("block"),
    "column, sequence parallel": _QKV._replace(sequence_parallel=True),
    "mlp, sequence parallel": HEADLINE.work("mlp")._replace(sequence_parallel=True),
    "block, sequence parallel": LLAMA_70B.work("block")._replace(sequence_parallel=True),
}
_TOKENS = (8, 200, 520, 1000, 2056, 5000, 8192, 20000, 60000, 250000, 1000000)  # of all ranks
_REPEATS = 5


def _step(work: Work, tokens: int, profile: Profile) -> None:
    """What a training step plans. Inference plans only a forward pass."""
    chunks.plan(work, tokens // work.slices, None, profile, training=True)
    chunks.plan_backward(work, tokens // work.slices, None, profile)


def _forget_layers() -> None:
    chunks.forget()
    search.search_for.cache_clear()
    cost.layer_of.cache_clear()


def _least_us(calls: list[Callable[[], None]], forget: Callable[[], None]) -> list[float]:
    """Of each call. They take turns, so that a busy moment of the machine does not spoil all of one's repeats."""
    least = [float("inf")] * len(calls)
    for _, (number, call) in product(range(_REPEATS), enumerate(calls)):
        forget()
        start = thread_time()
        call()
        least[number] = min(least[number], 1e6 * (thread_time() - start))
    return least


def rows() -> list[Row]:
    """Over token counts and links. `first_us` is the first search for a kind of layer, which prepares the others."""
    found = []
    for case, work in _CASES.items():
        links = [profiles.preset(link, work.ranks) for link in profiles.LINKS]
        (first_us,) = _least_us([partial(_step, work, 8192, links[0])], _forget_layers)
        times = _least_us([partial(_step, work, *given) for given in product(_TOKENS, links)], chunks.forget)
        figures = {"median_us": median(times), "worst_us": max(times), "first_us": first_us}
        found.append({"suite": "schedule-search", "case": case, **figures})
    return found
