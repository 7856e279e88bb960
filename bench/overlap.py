"""The overlap on real ranks, beside other libraries: torchrun --nproc-per-node N -m bench.overlap

Without a GPU for each rank it does a dry run at tiny sizes on gloo.
"""

import argparse
import copy
import gc
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

import tp_triton as tp
from bench import all_reduce, layers, peers, results, summary
from bench.overlap_row import PEER, Overlap
from bench.race import DTYPE, Contender, Rig, unless_it_fails
from bench.results import Row
from bench.shapes import FULL, LayerCall
from tp_triton.cli import ranks
from tp_triton.comm.groups import link_named, locate
from tp_triton.comm.link import Link
from tp_triton.schedule import transports
from tp_triton.tuning import processes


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


def over_peer(mesh: DeviceMesh) -> Link | str:
    """A second link of the group, which sends through peer memory; or why there can be none. A collective."""
    with processes.environment({transports.TRANSPORT: "nccl"}):
        link, nbytes = copy.copy(link_named(locate(mesh)[0])), transports.settings()[1]
    link.replays = {}
    if not link.open_peer(nbytes):
        return str(link.peer_fault)
    assert link.buffer is not None
    link.profile = transports.in_use(link.profile, "peer", nbytes, link.buffer.peers.multicast is not None)
    return link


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


def run(out: Path, dry_run: bool, mesh: DeviceMesh) -> tuple[Path, dict[str, Any]]:
    rig = Rig(torch.empty(0, device=mesh.device_type).device, dry_run)
    document = results.new(f"{mesh.size()} x {rig.name}", results.PIPELINE, dry_run)
    path = out / results.file_name(document)
    peer = over_peer(mesh)
    cases = [("overlap", c.name, c.tokens, partial(measure, c, mesh, rig, peer)) for c in rig.sizes.layer_calls()]
    if isinstance(peer, Link):
        for tokens in all_reduce.token_counts(peer, rig):
            cases.append(("all-reduce", all_reduce.name(rig), tokens, partial(all_reduce.measure, tokens, peer, rig)))
    for suite, name, tokens, measured in cases:
        document["rows"].append({"suite": suite, "case": name, "tokens": tokens} | measured())
        gc.collect()  # the case's closures hold its tensors in cycles
        if mesh.get_local_rank() == 0:
            results.save(path, document)
            print(f"measured {name} at {tokens} tokens", file=sys.stderr)
    return path, document


def main() -> None:
    parser = argparse.ArgumentParser(prog="torchrun --nproc-per-node N -m bench.overlap", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("out"), help="the folder for the result file")
    parser.add_argument(
        "--dry-run", "--rehearse", action="store_true", help="tiny sizes, whose figures count for nothing"
    )
    arguments = parser.parse_args()
    count = ranks.launched_ranks() or 1
    if count not in (2, 4, 8):
        parser.error(f"start it by torchrun on 2, 4 or 8 ranks, which split {FULL.heads} heads evenly, not on {count}")
    dry_run = arguments.dry_run or not torch.cuda.is_available() or ranks.shares_gpus(count)
    if finished := ranks.run(partial(run, arguments.out, dry_run), count):
        path, document = finished
        rows = document["rows"]
        tables = [f"{suite}\n{summary.table(suite, rows)}" for suite in dict.fromkeys(row["suite"] for row in rows)]
        print(f"Measured on {document['device']}", *tables, f"Saved in {path}", sep="\n\n")


if __name__ == "__main__":
    main()
