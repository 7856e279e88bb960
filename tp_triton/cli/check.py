"""Run layers or a whole model on real ranks through the Triton kernels, and compare with a float64 dense reference."""

import copy
from argparse import ArgumentParser, Namespace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

import tp_triton as tp
from tp_triton.cli import outcome, ranks, text
from tp_triton.cli.arguments import DTYPES, MAX_RANKS, add_dtype, add_options, add_transport, count, options_of
from tp_triton.comm.groups import link_named, locate
from tp_triton.comm.peer.memory import SHARED_GPU
from tp_triton.compute.backend import backend_for
from tp_triton.kernels.config import cdiv
from tp_triton.models.io.config import on_meta, read_config
from tp_triton.models.io.files import locate_checkpoint, read_index
from tp_triton.models.options import DEFAULTS, Options
from tp_triton.models.sizes import Sizes
from tp_triton.nn import reference
from tp_triton.schedule import chunks as schedule
from tp_triton.schedule import transports
from tp_triton.tuning import link, processes
from tp_triton.tuning.shard import Shard
from tp_triton.tuning.timer import time_us

# Hidden size, heads and sequence length. The smaller has two chunks that are past the small-batch kernels' rows.
_SHAPES = {"cpu": (128, 8, 72), "cuda": (1024, 16, 520)}
_TIMED, _TIMED_TOKENS = Sizes(8192, 32768, 64, 64, 128, 1, 0, "gelu", False, True, "layer"), 8192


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
    if arguments.model is not None:  # fetched once, and a bad one refused, before any rank starts
        config = read_config(arguments.model)
        read_index(locate_checkpoint(arguments.model))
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
        checks = _layers(mesh, DTYPES[dtype])
    else:
        from tp_triton.cli.check_model import check_model  # it imports transformers, which is optional

        checks = {model: check_model(model, mesh, DTYPES[dtype], options)}
    own, transport = link_named(locate(mesh)[0]), transports.settings()[0]
    report = {
        "passed": all(check["passed"] for check in checks.values()) and not (transport == "peer" and own.peer_fault),
        "backend": backend_for(torch.empty(0, device=device)).name,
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
    if report["passed"] and report["link"] == "nccl" and count > 1 and not report["shared_gpus"]:
        report["overlap"] = overlap_gain(mesh, Shard(_TIMED, count, torch.bfloat16), _TIMED_TOKENS)
    return report


def overlap_gain(mesh: DeviceMesh, shard: Shard, tokens: int) -> list[dict[str, Any]]:
    """The schedule that `chunks=None` takes on this machine, against one chunk."""
    profile = link_named(locate(mesh)[0]).profile
    timer, rows = partial(time_us, device=mesh.device_type, graph=False), []
    for layer in ("mlp", "block"):
        chosen = schedule.plan(shard.work(layer), tokens, None, profile)
        row = link.race(mesh, shard, layer, tokens, [chosen.sizes], profile, timer, chosen.way)
        if (us := row["times_us"].get(str(list(chosen.sizes)))) is not None:  # a loss is reported too
            row |= {"chunks": list(chosen.sizes), "us": us}
        rows.append(row)
    return rows


def _layers(mesh: DeviceMesh, dtype: torch.dtype) -> dict[str, dict[str, Any]]:
    hidden, heads, length = _SHAPES[mesh.device_type]
    llama: dict[str, Any] = dict(norm="rms", gated=True, num_kv_heads=heads // 2, rope_theta=1e4, bias=False)
    shared: dict[str, Any] = dict(mesh=mesh, chunks=2, device=mesh.device_type, dtype=dtype)
    torch.manual_seed(0)  # the dense layers and the data are drawn on the CPU, alike on every rank
    x, dy = torch.randn(2, 2, cdiv(length, mesh.size()) * mesh.size(), hidden).to(mesh.device_type, dtype)
    dense = [
        reference.MLP(hidden, 4 * hidden),
        reference.Block(hidden, heads, 4 * hidden),
        reference.Block(hidden, heads, 3 * hidden, **llama),
    ]
    ours = {
        "MLP": tp.ParallelMLP(hidden, **shared),
        "block": tp.ParallelBlock(hidden, heads, **shared),
        "SwiGLU block, sequence parallel": tp.ParallelBlock(
            hidden, heads, 3 * hidden, sequence_parallel=True, **llama, **shared
        ),
    }
    return {name: _compare(ours[name], layer.to(x.device, dtype), x, dy, mesh) for name, layer in zip(ours, dense)}


def _compare(ours: Any, dense: nn.Module, x: Tensor, dy: Tensor, mesh: DeviceMesh) -> dict[str, Any]:
    ours.load_state_dict(dense.state_dict())
    marks: list[int] = []

    def mark(*_: Tensor) -> None:
        marks.append(len(trace.collectives))

    def call(x: Tensor) -> Tensor:
        """Marks where the layer's own collectives start and stop, forward and then backward."""
        x = tp.split_sequence(x, mesh) if ours.sequence_parallel else x.view_as(x)
        mark()
        y = ours(x)
        mark()
        y.register_hook(mark)
        x.register_hook(mark)
        return tp.gather_sequence(y, mesh) if ours.sequence_parallel else y

    with tp.explain() as trace:
        mine = reference.results(ours, x, dy, call)
    plain = reference.results(reference.split_over(dense, mesh.size()), x, dy)
    exact = reference.results(reference.split_over(copy.deepcopy(dense).double(), 1), x.double(), dy)
    forward, backward = (trace.collectives[start:stop] for start, stop in (marks[:2], marks[2:]))
    return outcome.gather(
        mesh, reference.judge_all(mine, plain, exact), ours, dense, forward=forward, backward=backward
    )


def render(report: dict[str, Any]) -> str:
    where = f"{report['tp']} rank(s) {'sharing' if report['shared_gpus'] else 'on'} {report['device']}"
    parts = [f"{where}, over {report['link']}; {report['backend']}, {report['dtype']}"]
    if peer := report["peer"]:
        form = "multimem" if peer["multicast"] else "loads and stores"
        parts[0] += f"\nPeer memory passed its self-test: {form}, in a buffer of {text.size(peer['bytes'])}"
    if report["peer_fault"]:
        parts[0] += f"\nPeer memory cannot be used: {report['peer_fault']}"
    parts += [outcome.render(name, check) for name, check in report["checks"].items()]
    if "overlap" in report:
        parts.append(
            f"What overlap gains forward at hidden {_TIMED.hidden}, measured\n{text.overlap(report['overlap'])}"
        )
    return "\n\n".join([*parts, "PASSED" if report["passed"] else "FAILED"])
