"""Time kernel configurations for a layer's shapes, and under torchrun the link too. Layers then use the results."""

import socket
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from tp_triton.cli import ranks, text
from tp_triton.cli.arguments import MAX_RANKS, MAX_TOKENS, add_sizes, add_transport, count, shard_of
from tp_triton.comm import machine, measuring
from tp_triton.comm.agreement import exchange
from tp_triton.comm.groups import link_named, locate
from tp_triton.comm.peer.memory import Unusable
from tp_triton.kernels.config import SMALL_BATCH
from tp_triton.kernels.device import card_of
from tp_triton.schedule import tables, transports
from tp_triton.schedule.profiles import Profile
from tp_triton.timer import Timer, time_us
from tp_triton.tuning import link, peer, processes, tuner
from tp_triton.tuning.shard import Shard
from tp_triton.tuning.trial import WRONG


def add_arguments(parser: ArgumentParser) -> None:
    add_sizes(parser)
    parser.add_argument(
        "--tp", type=count(MAX_RANKS), metavar="T", help="ranks to tune for (default: torchrun's, or 1)"
    )
    parser.add_argument(
        "--tokens", type=count(MAX_TOKENS), nargs="+", default=[16, 64, 2048, 8192], metavar="M",
        help="tokens a call, over all sequences and ranks (default: 16 64 2048 8192)",
    )  # fmt: skip
    about = f"nccl leaves peer memory untried, and peer fails without it (default: ${transports.TRANSPORT}, or auto)"
    add_transport(parser, about)


def run(arguments: Namespace) -> dict[str, Any] | None:
    with processes.environment({transports.TRANSPORT: arguments.transport} if arguments.transport else {}):
        return _run(arguments, transports.settings()[0])


def _run(arguments: Namespace, transport: str) -> dict[str, Any] | None:
    tp, tokens = arguments.tp or ranks.launched_ranks() or 1, sorted(set(arguments.tokens))
    shard = shard_of(arguments, tp)
    if arguments.model is not None:
        tokens = sorted({count if count <= SMALL_BATCH else shard.padded(count) for count in tokens})
    elif uneven := [count for count in tokens if count != shard.padded(count)]:
        raise ValueError(f"under sequence parallelism, {uneven[0]} tokens do not split evenly over {tp} ranks")
    if not torch.cuda.device_count():
        raise ValueError(
            "tuning times kernels on a CUDA GPU, and there is none here. `estimate` and `check` need none."
        )
    if (ranks.launched_ranks() or 1) > 1:
        if ranks.shares_gpus(tp):
            raise ValueError(
                "ranks that share a GPU cannot time a link: start one rank a GPU, or tune without torchrun"
            )
        return ranks.run(partial(on_ranks, shard, tokens, transport=transport), tp)
    device = torch.device("cuda")
    tuner.check_memory(shard, tokens, device)
    return _report(device, tuner.tune(shard, tokens, device))


def on_ranks(
    shard: Shard, tokens: Sequence[int], mesh: DeviceMesh, timer: Timer | None = None, transport: str = "nccl"
) -> dict[str, Any]:
    """The link comes first, since it decides the chunks, and they the GEMMs' sizes."""
    device, group = torch.device(mesh.device_type), mesh.get_group()
    tuner.check_memory(shard, tokens, device)
    names = exchange(group, socket.gethostname(), "tuning")
    key = machine.survey(group, mesh.device_type)._replace(card=card_of(device)).key
    leads = names.index(names[group.rank()]) == group.rank()  # one rank a host writes its table
    eager = timer or partial(time_us, device=device, graph=False)  # launching is part of what a schedule costs
    queued = timer or partial(measuring.queued_us, device=device)  # a curve has only the device's time
    gemms: list[dict[str, Any]] = []

    def settle(profile: Profile) -> bool:
        stored = not leads or tables.store(links={key: profile})
        if leads:
            gemms.extend(tuner.tune(shard, tokens, device, timer, profile, {row["key"] for row in gemms}))
        dist.all_reduce(torch.zeros(1), group=group)  # on the CPU, so that the waiting ranks leave their GPUs idle
        tables.loaded.cache_clear()
        return stored

    with processes.environment({transports.TRANSPORT: "nccl"}):  # this process never touches peer memory first
        profile = replace(link_named(locate(mesh)[0]).profile, peer=None)
    profile = link.measure_link(mesh, link.measure_link_sms(mesh, shard, max(tokens), profile, eager), queued)
    profile, tried = (profile, {}) if transport == "nccl" else _with_peer(mesh, profile, queued)
    settle(profile)
    profile, schedules = link.confirm_schedules(mesh, shard, tokens, profile, eager)
    stored = settle(profile)  # a winner's chunks may be of a size that is not tuned yet
    # Only rank 0's report is shown, and it answers for the other hosts' tables and kernels too.
    everyone = exchange(group, _report(device, gemms, stored), "tuning")
    verdicts = {name: all(theirs[name] for theirs in everyone) for name in ("passed", "stored")}
    verdicts["passed"] &= not (transport == "peer" and "peer_fault" in tried)
    curves = [
        {"bytes": nbytes, "all_reduce_us": us, "reduce_scatter_us": scatter_us}
        for (nbytes, us), (_, scatter_us) in zip(profile.all_reduce, profile.scatter)
    ]
    return everyone[0] | verdicts | tried | {"link": curves, "link_sms": profile.link_sms, "schedules": schedules}


def _with_peer(mesh: DeviceMesh, profile: Profile, timer: Timer) -> tuple[Profile, dict[str, Any]]:
    """`profile`, with peer memory's curves if it is right and wins at some size; and what the report says of it."""
    own, nbytes = link_named(locate(mesh)[0]), transports.settings()[1]
    try:
        found = peer.try_in_children(mesh, nbytes, timer)
    except Unusable as error:
        return profile, {"peer_fault": str(error)}
    measured = replace(profile, peer=replace(found, nbytes=nbytes))
    used = transports.in_use(measured, "auto", nbytes)
    if used.peer and not own.open_peer(nbytes):  # the schedules are raced in this process
        return profile, {"peer_fault": own.peer_fault}
    points = [
        {"bytes": size, "all_reduce_us": us, "reduce_scatter_us": scatter_us}
        | {"wins": [kind for kind in ("all_reduce", "reduce_scatter") if measured.by_peer(kind, size)]}
        for (size, us), (_, scatter_us) in zip(found.all_reduce, found.scatter)
    ]
    return used, {"peer": {"multicast": found.multicast, "sms": found.sms, "link": points}}


def _report(device: torch.device, gemms: list[dict[str, Any]], stored: bool = True) -> dict[str, Any]:
    stored = stored and all(row["stored"] for row in gemms)
    right = not any(why.startswith(WRONG) for row in gemms for why in row["rejected"].values())
    found = {"device": card_of(device).name, "table": str(tables.user_path()), "stored": stored, "gemms": gemms}
    return {"passed": stored and right, **found}


def _curve(points: list[dict[str, Any]]) -> str:
    kinds = ("all_reduce", "reduce_scatter")
    rows = [
        (
            text.size(point["bytes"]),
            *(f"{'*' if kind in point.get('wins', ()) else ''}{point[kind + '_us']:.0f}" for kind in kinds),
        )
        for point in points
    ]
    return text.table([("message", "all-reduce", "reduce-scatter"), *rows], ">>>")


def render(report: dict[str, Any]) -> str:
    rows: list[Sequence[object]] = [("m x n x k", "layout", "epilogue", "SMs", "default", "tuned", "cuBLAS", "in use")]
    wrong = []
    for row in report["gemms"]:
        shape = f"{row['m']} x {row['n']} x {row['k']}"
        epilogue = row["epilogue"] + (" (gate, up)" if row["ways"] > 1 else "")
        times = ["" if row[name] is None else f"{row[name]:.1f}" for name in ("default_us", "tuned_us", "cublas_us")]
        rows.append(
            (shape, row["layout"], epilogue, row["sms"], *times, "cuBLAS" if row["use_cublas"] else row["tuned"])
        )
        wrong += [
            f"{shape} {epilogue}, {name}: {why}" for name, why in row["rejected"].items() if why.startswith(WRONG)
        ]
    parts = [f"GEMMs with their epilogues, measured on {report['device']}, in us\n{text.table(rows, '><<>>>><')}"]
    if "link" in report:
        parts.append(f"The link, measured, in us. GEMMs leave it {report['link_sms']} SMs.\n{_curve(report['link'])}")
        if tried := report.get("peer"):
            form = f"{'multimem' if tried['multicast'] else 'loads and stores'} on {tried['sms']} SMs"
            parts.append(f"Peer memory ({form}), measured, in us. It is used where starred.\n{_curve(tried['link'])}")
        if "peer_fault" in report:
            parts.append(f"Peer memory cannot be used: {report['peer_fault']}")
        parts.append(f"What overlap gains forward, measured on the slowest rank\n{text.overlap(report['schedules'])}")
    if wrong:
        parts.append("\n  ".join(["These configurations were left out. That is a bug in tp-triton or Triton:", *wrong]))
    parts.append(f"{'Saved to' if report['stored'] else 'NOT SAVED: could not write'} {report['table']}")
    return "\n\n".join(parts)
