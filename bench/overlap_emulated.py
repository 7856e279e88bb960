"""The overlap on one GPU, with a kernel that stands for the link to seven more."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from bench.common import layers
from bench.common.cases import Case, run_alone
from bench.common.link import EmulatedLink, imaginary_mesh, nvlink_profile
from bench.common.overlap_row import PEER, Overlap
from bench.common.overlap_row import PLAIN as PLAIN_PEER
from bench.common.race import DTYPE, Rig, WrongResult, timings
from bench.common.results import Row
from bench.common.shapes import LayerCall, Shape, Sizes
from tp_triton.schedule import transports

_UNCAPPED = {"NCCL's defaults": False, "NCCL's ring": True}  # whether all-reduces go round a ring too


def emulated_overlap(call: LayerCall, mesh: Any, rig: Rig) -> Overlap:
    options = {"sequence_parallel": call.sequence_parallel, "device": rig.device, "dtype": DTYPE}
    ours = layers.our_layer(call.layer, call.shape, rig.sizes.heads, mesh, **options)
    link = EmulatedLink(call.shape.ranks, nvlink_profile(rig.device, call.shape.ranks))
    overlap = Overlap(call, ours, link, rig)
    for name, ring in _UNCAPPED.items():
        overlap.add_variant(name, link.uncapped(ring))
    overlap.add_variant(PEER, link.over_peer(rig.device, 2**20 if rig.dry_run else transports.settings()[1]))
    return overlap


def measure(call: LayerCall, rig: Rig) -> Iterator[Row]:
    with imaginary_mesh(rig.device, call.shape.ranks) as mesh:
        overlap = emulated_overlap(call, mesh, rig)
        curve_us = sum(overlap.link.profile.link_us(message.kind, message.nbytes) for message in overlap.messages)
        row: Row = overlap.measure() | {"emulated": True, "curve_us": round(curve_us, 1)}
        for name, key in zip(_UNCAPPED, ("default_nccl_speedup", "ring_speedup")):
            row[key] = round(row["peers_us"][PLAIN_PEER] / row["variants_us"][name], 3)
        yield row
        others = {"serial_us": overlap.serial, "link_us": overlap.link_alone, "peer_us": overlap.variants[PEER]}
        in_graph = rig.time(overlap.contenders | others, graph=True)
        link_us, apart = in_graph["link_us"], {name: in_graph.pop(name) for name in others}
        yield row | {"in_graph": timings(in_graph) | apart}
        if not rig.dry_run and abs(link_us - curve_us) > 0.05 * curve_us + 10 * len(overlap.messages):
            raise WrongResult(f"the emulated link took {link_us} us, where the curve says {curve_us:.0f}")


def cases(sizes: Sizes, shape: Shape, tokens: int, sequence_parallel: bool | None = None) -> list[Case]:
    """By default, both with sequence parallelism and without."""
    calls = sorted(sizes.layer_calls(), key=lambda call: (call.train, call.layer != "mlp"))
    return [
        Case("overlap-emulated", call.name, tokens, partial(measure, call))
        for call in calls
        if (call.shape, call.tokens) == (shape, tokens) and sequence_parallel in (None, call.sequence_parallel)
    ]


if __name__ == "__main__":
    run_alone("overlap_emulated", __doc__)
