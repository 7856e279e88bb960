"""One row of an overlap suite: a layer's forward pass over a link, real or emulated, beside its two floors."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import tp_triton as tp
from bench import layers
from bench.race import DTYPE, Contender, Rig, check, timings
from bench.results import Row
from bench.shapes import Shape
from tp_triton.comm import link as collectives
from tp_triton.comm.link import Kind, Link


class Silence(Link):
    def send(self, kind: Kind, out: Tensor, source: Tensor) -> None:
        return None


class Overlap:
    def __init__(
        self, layer: str, shape: Shape, tokens: int, ours: Any, link: Link, rig: Rig, exact_link: Link | None
    ) -> None:
        """`exact_link` sums the float64 reference, and is None where the other ranks are imaginary."""
        self.ours, self.link, self.rig, self.real = ours, link, rig, exact_link is not None
        self.messages = 2 if layer == "block" else 1
        self.x = rig.randn(1, tokens, shape.hidden)
        self._zeros = torch.zeros_like(self.x)  # or it would grow with every sum

        def serial(dtype: torch.dtype, link: Link) -> Contender:
            shard = layers.plain_layer(layer, shape, rig.sizes.heads, layers.shard_state(ours, dtype))
            return layers.inference(layers.reducing(shard, partial(link.run, "all_reduce")), self.x.to(dtype))

        self.contenders = {"ours": self.over(link), "cublas+link": serial(DTYPE, link)}
        self.plain = self.contenders["cublas+link"]()
        self.exact = serial(torch.float64, exact_link or Silence(link.group))()
        # Fixed chunk counts show what the schedule's choice was worth.
        self.variants = {f"chunks={n}": self.over(link, n) for n in ((2,) if rig.rehearsal else (1, 2, 4))}
        for name, contender in (self.contenders | self.variants).items():
            check(name, contender(), self.plain, self.exact)

    def over(self, link: Link, chunks: int | None = None) -> Contender:
        forward = layers.inference(self.ours, self.x)

        def call() -> list[Tensor]:
            if self.ours.chunks != chunks:  # setting it walks the modules, which a user would not do on every call
                self.ours.chunks = chunks
            with collectives.substitute(self.ours.group, link):
                return forward()

        return call

    def link_alone(self) -> None:
        for _ in range(self.messages):
            self.link.run("all_reduce", self._zeros)

    def measure(self) -> Row:
        with tp.explain() as trace:
            self.contenders["ours"]()
        floors: dict[str, Callable[[], object]] = {
            "compute": self.over(Silence(self.link.group), 1),
            "link": self.link_alone,
        }
        times = self._worst(self.rig.time({**self.contenders, **self.variants, **floors}, graph=False))
        row = timings({name: times[name] for name in self.contenders}) | {
            "compute_us": times["compute"],
            "link_us": times["link"],
            "hidden_share": round(1 - (times["ours"] - times["compute"]) / times["link"], 3),
            "variants_us": {name: times[name] for name in self.variants},
            "chunks": trace.schedules[-1].sizes,
            "schedule": trace.schedules[-1].reason,
        }
        if self.x.is_cuda:
            row["peak_bytes"] = self._worst({name: _peak_bytes(call) for name, call in self.contenders.items()})
        return row

    def _worst(self, figures: Mapping[str, float]) -> dict[str, float]:
        """A layer is as slow as its slowest rank."""
        values = torch.tensor(list(figures.values()), dtype=torch.float64)
        if self.real:
            dist.all_reduce(values, dist.ReduceOp.MAX, self.link.group)
        return dict(zip(figures, values.tolist()))


def _peak_bytes(call: Contender) -> int:
    """What a call allocates on top of its weights and input."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before
