"""The overlap on real ranks, beside other libraries: torchrun --nproc-per-node N -m bench.overlap

Without a GPU for each rank it does a dry run at tiny sizes on gloo.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

from torch.distributed.device_mesh import DeviceMesh

import tp_triton as tp
from bench.common import layers, peers
from bench.common.overlap_row import PEER, Overlap
from bench.common.race import DTYPE, Contender, Rig, unless_it_fails
from bench.common.real_ranks import Case, over_peer, run_on_ranks
from bench.common.results import Row
from bench.common.shapes import LayerCall
from tp_triton.comm.groups import link_named
from tp_triton.comm.link import Link


def _entered(overlap: Overlap, name: str, build: Callable[[], Any], sliced: bool) -> Contender | str:
    """The checked contender, or why it does not run. A `sliced` one takes and gives this rank's slice of the tokens."""
    mesh = overlap.ours.mesh

    def checked() -> Contender:
        if sliced and not overlap.call.sequence_parallel:
            contender: Contender = layers.inference(build(), tp.split_sequence(overlap.x, mesh))
            overlap.check(name, {"output": tp.gather_sequence(contender()["output"], mesh)})
        else:
            contender = overlap.step(build())
            overlap.check(name, contender())
        return contender

    return unless_it_fails(checked, mesh.get_group())


def _sequence_parallel(ours: Any) -> Any:
    sliced = copy.deepcopy(ours)
    sliced.chunks, sliced.sequence_parallel = None, True
    return sliced


def measure(call: LayerCall, mesh: DeviceMesh, rig: Rig, peer: Link | str | None = None) -> Row:
    call = call._replace(shape=call.shape._replace(ranks=mesh.size()))
    layer, shape, heads = call.layer, call.shape, rig.sizes.heads
    options = {"sequence_parallel": call.sequence_parallel, "device": rig.device, "dtype": DTYPE}
    ours = layers.our_layer(layer, shape, heads, mesh, **options)
    overlap = Overlap(call, ours, link_named(ours.group), rig)
    entrants: list[tuple[dict[str, Contender], str, Callable[[], Any], bool]] = []
    if not call.sequence_parallel:
        entrants.append((overlap.contenders, "dtensor", partial(peers.dtensor, layer, shape, heads, ours), False))
        entrants.append((overlap.contenders, "megatron", partial(peers.megatron, layer, shape, heads, ours), False))
    if call.tokens % mesh.size() == 0 and not call.train:
        if not call.sequence_parallel:
            entrants.append((overlap.variants, "sequence parallel", partial(_sequence_parallel, ours), True))
        if layer == "mlp":
            entrants.append((overlap.contenders, "async-tp", partial(peers.async_tp, shape, ours), True))
    absent = {PEER: peer} if isinstance(peer, str) else {}
    if isinstance(peer, Link):
        overlap.add_variant(PEER, peer)
    for field, name, build, sliced in entrants:
        entry = _entered(overlap, name, build, sliced)
        if isinstance(entry, str):
            absent[name] = entry
        else:
            field[name] = entry
    return overlap.measure() | {"ranks": mesh.size(), "absent": absent}


def cases(mesh: DeviceMesh, rig: Rig) -> list[Case]:
    peer = over_peer(mesh)
    return [("overlap", c.name, c.tokens, partial(measure, c, mesh, rig, peer)) for c in rig.sizes.layer_calls()]


def main() -> None:
    run_on_ranks("overlap", __doc__, cases)


if __name__ == "__main__":
    main()
