"""Run layers or a whole model on real ranks through the Triton kernels, and compare with a float64 dense reference."""

from argparse import ArgumentParser, Namespace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

import tp_triton as tp
from tp_triton.cli import check_speed, outcome, ranks, text
from tp_triton.cli.arguments import DTYPES, MAX_RANKS, add_dtype, add_options, add_transport, count, options_of
from tp_triton.cli.check_layers import check_layers
from tp_triton.comm.agreement import exchange
from tp_triton.comm.groups import link_named, locate
from tp_triton.comm.peer.memory import SHARED_GPU
from tp_triton.compute import first_use
from tp_triton.compute.backend import backend_for, forced_gemm
from tp_triton.models.io.config import on_meta, read_config
from tp_triton.models.io.dense import read_model
from tp_triton.models.plan import DEFAULTS, Options
from tp_triton.schedule import transports
from tp_triton.tuning import processes


def add_arguments(parser: ArgumentParser) -> None:
    about = f"ranks; up to {ranks.MAX_LOCAL_RANKS} without torchrun (default: torchrun's, or one a GPU and at least 2)"
    parser.add_argument("--tp", type=count(MAX_RANKS), metavar="N", help=about)
    parser.add_argument("--model", metavar="NAME", help="a Hugging Face name or folder, in place of the seeded layers")
    add_dtype(parser, None, "default: bfloat16, or float32 for a model")
    add_options(parser)
    add_transport(parser, f"what carries the messages (default: ${transports.TRANSPORT}, or auto)")


def run(arguments: Namespace) -> dict[str, Any] | None:
    count = arguments.tp or ranks.launched_ranks() or max(2, torch.cuda.device_count())
    options = options_of(arguments)
    forced_gemm()  # a bad variable is refused before a model is fetched or any rank starts
    if arguments.model is not None:  # fetched once, and a bad one refused, before any rank starts
        config = read_config(arguments.model)
        if missing := sorted(read_model(arguments.model, output_loading_info=True)[1]["missing_keys"]):
            raise ValueError(f"{arguments.model} lacks tensors such as {missing[:4]}, so two loads of it would differ")
        if options.sequence_parallel or options.fused_loss:
            tp.parallelize(on_meta(config, torch.float32), None, **options._asdict())
    elif given := [f"--{name.replace('_', '-')}" for name, value in options._asdict().items() if value]:
        raise ValueError(f"{given[0]} needs --model: the seeded layers have their own settings")
    dtype = arguments.dtype or ("bfloat16" if arguments.model is None else "float32")
    settings = {transports.TRANSPORT: arguments.transport} if arguments.transport else {}
    with processes.environment(settings | ({SHARED_GPU: "1"} if ranks.shares_gpus(count) else {})):
        transports.settings()  # a bad variable is refused before any rank starts
        return ranks.run(partial(on_ranks, arguments.model, dtype, options=options), count)


def on_ranks(model: str | None, dtype: str, mesh: DeviceMesh, options: Options = DEFAULTS) -> dict[str, Any]:
    device, count = torch.device(mesh.device_type), mesh.size()
    if model is None:
        checks = check_layers(mesh, DTYPES[dtype])
    else:
        from tp_triton.cli.check_model import check_model  # it imports transformers, which is optional

        checks = {model: check_model(model, mesh, DTYPES[dtype], options)}
    own, transport = link_named(locate(mesh)[0]), transports.settings()[0]
    report: dict[str, Any] = {
        "passed": all(check["passed"] for check in checks.values()) and not (transport == "peer" and own.peer_fault),
        "backend": backend_for(torch.empty(0, device=device)).name,
        "gemm": forced_gemm() or "auto",
        "device": torch.cuda.get_device_name() if device.type == "cuda" else "CPU",
        "tp": count,
        "link": "nccl" if "nccl" in dist.get_backend(mesh.get_group()) else "gloo",
        "transport": transport,
        "peer": own.buffer and {"multicast": own.buffer.peers.multicast is not None, "bytes": own.buffer.nbytes},
        "peer_fault": own.peer_fault,
        "shared_gpus": ranks.shares_gpus(count),
        "dtype": dtype,
        "checks": checks,
    }
    if report["passed"] and check_speed.on_gpus(mesh):
        report |= check_speed.measure(mesh, report["shared_gpus"])
    wrong = _wrong_kernels(mesh)  # last, since the timed shapes take kernels of their own
    return report | {"passed": report["passed"] and not wrong, "wrong_kernels": wrong}


def _wrong_kernels(mesh: DeviceMesh) -> dict[str, list[int]]:
    """The ranks that found each. PyTorch runs in a wrong kernel's place, so no result of the layers shows it."""
    everyone = exchange(mesh.get_group(), first_use.faults(), "the check")
    faults = dict.fromkeys(fault for theirs in everyone for fault in theirs)
    return {fault: [rank for rank, theirs in enumerate(everyone) if fault in theirs] for fault in faults}


def render(report: dict[str, Any]) -> str:
    where = f"{report['tp']} rank(s) {'sharing' if report['shared_gpus'] else 'on'} {report['device']}"
    parts = [f"{where}, over {report['link']}; {report['backend']}, {report['dtype']}"]
    if report["gemm"] != "auto":
        parts[0] += f"; TP_TRITON_GEMM={report['gemm']}"
    if peer := report["peer"]:
        form = "multimem" if peer["multicast"] else "loads and stores"
        parts[0] += f"\nPeer memory passed its self-test: {form}, in a buffer of {text.size(peer['bytes'])}"
    if report["peer_fault"]:
        parts[0] += f"\nPeer memory cannot be used: {report['peer_fault']}"
    parts += [outcome.render(name, check) for name, check in report["checks"].items()]
    if "speed" in report:
        parts.append(check_speed.render(report))
    if wrong := report["wrong_kernels"]:
        lines = [f"  {fault} (rank {', '.join(map(str, found_by))})" for fault, found_by in wrong.items()]
        parts.append(
            "\n".join(["These kernels are wrong here, so PyTorch ran in their place. Please report them.", *lines])
        )
    return "\n\n".join([*parts, "PASSED" if report["passed"] else "FAILED"])
