"""One row of an overlap suite: a layer over a link, real or emulated, beside its baselines and its two floors."""

from collections.abc import Callable
from typing import Any

import torch

import tp_triton as tp
from bench.common import layers, plain
from bench.common.race import DTYPE, Contender, Results, Rig, check, slowest, timings
from bench.common.results import Row
from bench.common.shapes import LayerCall
from tp_triton.comm.groups import substitute
from tp_triton.comm.link import Link, SilentLink

PLAIN, PEER = "cublas+link", "peer memory"


class Overlap:
    def __init__(self, call: LayerCall, ours: Any, link: Link, rig: Rig) -> None:
        self.call, self.ours, self.link, self.rig = call, ours, link, rig
        self.x, self.dy = rig.randn(2, 1, call.tokens, call.shape.hidden)
        if call.sequence_parallel:
            self.x, self.dy = (t.chunk(link.ranks, 1)[link.rank].clone() for t in (self.x, self.dy))

        def by_hand(dtype: torch.dtype) -> Contender:
            shard = layers.plain_shard(call.layer, call.shape, rig.sizes.heads, ours, dtype)
            return self.step(plain.over(link, shard, call.sequence_parallel), dtype)

        self.contenders = {"ours": self.over(link), PLAIN: by_hand(DTYPE)}
        self.plain, self.exact = self.contenders[PLAIN](), by_hand(torch.float64)()
        self.serial = self.over(link, 1, serial=True)
        self.check("ours", self.contenders["ours"]())
        with tp.explain() as trace:
            self.check("ours with nothing overlapped", self.serial())
        self.messages: list[Any] = trace.collectives
        # Zeros, or they would grow with every sum.
        self._whole = self.x.new_zeros(max(message.nbytes for message in self.messages) // DTYPE.itemsize)
        self._slice = torch.zeros_like(self._whole[: len(self._whole) // link.ranks])
        self.variants: dict[str, Contender] = {}
        for chunks in (2,) if rig.dry_run else (1, 2, 4):  # they show what the schedule's choice was worth
            self.add_variant(f"chunks={chunks}", link, chunks)

    def step(self, layer: Any, dtype: torch.dtype = DTYPE) -> Contender:
        return layers.step(layer, self.x.to(dtype), self.dy.to(dtype), self.call.train)

    def check(self, name: str, results: Results) -> None:
        check(name, results, self.plain, self.exact)

    def add_variant(self, name: str, link: Link, chunks: int | None = None) -> None:
        self.variants[name] = self.over(link, chunks)
        self.check(name, self.variants[name]())

    def over(self, link: Link, chunks: int | None = None, serial: bool = False) -> Contender:
        step = self.step(self.ours)

        def call() -> Results:
            if self.ours.chunks != chunks:  # setting it walks the modules, which a user would not do on every call
                self.ours.chunks = chunks
            link.serial = serial
            try:
                with substitute(self.ours.group, link):
                    return step()
            finally:
                link.serial = False

        return call

    def link_alone(self) -> None:
        """The layer's messages, each in one piece."""
        for message in self.messages:
            whole = self._whole[: message.nbytes // DTYPE.itemsize]
            part = self._slice[: len(whole) // self.link.ranks]
            ends = {"all_gather": (whole, part), "reduce_scatter": (part, whole)}.get(message.kind, (whole, whole))
            self.link.run(message.kind, *ends)

    def measure(self) -> Row:
        with tp.explain() as trace:
            self.contenders["ours"]()
        baselines: dict[str, Callable[[], object]] = {
            "serial": self.serial,
            "compute": self.over(SilentLink(self.link.rank, self.link.ranks, self.link.profile), 1, serial=True),
            "link": self.link_alone,
        }
        times = slowest(self.rig.time({**self.contenders, **self.variants, **baselines}, graph=False), self.link.group)
        row = timings({name: times[name] for name in self.contenders}) | {
            "serial_us": times["serial"],
            "fusion_gain": round(times[PLAIN] / times["serial"], 3),
            "overlap_gain": round(times["serial"] / times["ours"], 3),
            "compute_us": times["compute"],
            "link_us": times["link"],
            "hidden_share": round(1 - (times["ours"] - times["compute"]) / times["link"], 3),
            "variants_us": {name: times[name] for name in self.variants},
        }
        if PEER in times:
            row["peer_speedup"] = round(min(times[name] for name in self.contenders if name != "ours") / times[PEER], 3)
        forward = next(choice for choice in trace.schedules if choice.layer == self.call.layer)
        row |= {"chunks": forward.sizes, "schedule": forward.reason, "schedules": list(map(str, trace.schedules))}
        if self.x.is_cuda:
            peaks = {name: self.rig.peak_bytes(call) for name, call in self.contenders.items()}
            row["peak_bytes"] = slowest(peaks, self.link.group)
        return row
