"""What `check` measures on GPUs: our MLP against plain PyTorch's, and what overlap gains."""

from collections import Counter
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
import triton
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

import tp_triton as tp
from tp_triton.cli import text
from tp_triton.comm.agreement import exchange
from tp_triton.comm.groups import link_named, locate
from tp_triton.kernels.config import cdiv
from tp_triton.models.sizes import Sizes
from tp_triton.schedule import chunks as schedule
from tp_triton.sharding import local
from tp_triton.timer import time_us
from tp_triton.trace import Trace
from tp_triton.tuning import link
from tp_triton.tuning.shard import Shard

_SIZES, _TOKENS = Sizes(8192, 32768, 64, 64, 128, 1, 0, "gelu", False, True, "layer"), 8192
_DTYPE = torch.bfloat16
_KERNELS = {"triton-cuda": "Triton", "cublas": "cuBLAS"}


def on_gpus(mesh: DeviceMesh) -> bool:
    return mesh.device_type == "cuda"


def _free_bytes() -> int:
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[0]


def measure(mesh: DeviceMesh, shared_gpus: bool) -> dict[str, Any]:
    """The report's `speed` and `overlap`. Ranks that share a GPU take turns on it, so there the first runs alone."""
    group, ranks = mesh.get_group(), mesh.size()
    hidden, shard = _SIZES.hidden, cdiv(_SIZES.intermediate, ranks)
    speed: dict[str, Any] = dict(hidden=hidden, intermediate=_SIZES.intermediate, versions=_versions(), rows=[])
    # The weights and two sides' gradients; and a step's activations, with room to spare.
    needed = _DTYPE.itemsize * (6 * hidden * shard + _TOKENS * (4 * shard + 8 * hidden))
    if (free := min(exchange(group, _free_bytes(), "the timing"))) < needed:
        return {"speed": speed | {"skipped": f"it needs {text.size(needed)} a GPU, and {text.size(free)} are free"}}
    if shared_gpus:
        rows = None if mesh.get_local_rank() else _rows(None, shard, mesh.device_type)
        return {"speed": speed | {"rows": exchange(group, rows, "the timing")[0]}}
    report = {"speed": speed | {"rows": _rows(mesh, _SIZES.intermediate, mesh.device_type)}}
    return report | ({"overlap": overlap_gain(mesh, Shard(_SIZES, ranks, _DTYPE), _TOKENS)} if ranks > 1 else {})


def _versions() -> dict[str, str]:
    nccl = ".".join(map(str, torch.cuda.nccl.version())) if dist.is_nccl_available() else None
    found = {"tp-triton": tp.__version__, "torch": torch.__version__, "Triton": triton.__version__}
    return {
        name: str(version) for name, version in (found | {"CUDA": torch.version.cuda, "NCCL": nccl}).items() if version
    }


def _rows(mesh: DeviceMesh | None, inner: int, device: str) -> list[dict[str, Any]]:
    """Both sides read the same weights. Each is timed twice, in mirrored order, since a card slows as it warms."""
    torch.manual_seed(0)
    ours = tp.ParallelMLP(_SIZES.hidden, inner, mesh=mesh, device=device, dtype=_DTYPE)
    layers = (ours.fc1, ours.fc2)
    weights = [local(p).detach().requires_grad_() for layer in layers for p in (layer.weight, layer.bias)]
    group = mesh.get_group() if mesh is not None and mesh.size() > 1 else None
    rows = []
    for name, tokens, trains in (("decoding", 1, False), ("forward", _TOKENS, False), ("training step", _TOKENS, True)):
        x, dy = torch.randn(2, tokens, _SIZES.hidden, device=device, dtype=_DTYPE)
        given = x, dy if trains else None
        calls = partial(_our_step, ours, *given), partial(_plain_step, weights, group, *given)
        with torch.set_grad_enabled(trains):
            us = [time_us(call, device, graph=False) for call in (*calls, *calls[::-1])]
            with tp.explain() as trace:
                calls[0]()
        mine = (us[0] + us[3]) / 2, (us[1] + us[2]) / 2, dict(Counter(gemm.backend for gemm in trace.gemms))
        ours_us, plain_us, gemms = zip(*([mine] if group is None else exchange(group, mine, "a timing")))
        row = dict(case=name, tokens=tokens, ours_us=max(ours_us), pytorch_us=max(plain_us), gemms=list(gemms))
        rows.append(row | _schedule(trace))
    return rows


def _our_step(ours: tp.ParallelMLP, x: Tensor, dy: Tensor | None) -> tuple[Tensor, Tensor | None]:
    if dy is None:
        return ours(x), None
    ours.zero_grad()
    (y := ours(x := x.detach().requires_grad_())).backward(dy)
    return y, x.grad


def _plain_step(
    weights: list[Tensor], group: dist.ProcessGroup | None, x: Tensor, dy: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """This rank's shard by cuBLAS, and then a blocking all-reduce, in each direction."""
    first, first_bias, second, second_bias = weights
    x = x if dy is None else x.detach().requires_grad_()
    y = F.linear(F.gelu(F.linear(x, first, first_bias)), second, None if group and group.rank() else second_bias)
    if group:
        dist.all_reduce(y.detach(), group=group)
    if dy is None:
        return y, None
    dx = torch.autograd.grad(y, [x, *weights], dy, allow_unused=True)[0]
    if group:
        dist.all_reduce(dx, group=group)
    return y, dx


def _schedule(trace: Trace) -> dict[str, Any]:
    return {
        "chunks": [list(choice.sizes) for choice in trace.schedules],  # forward, and then backward
        "overlapped": any(event.overlapped for event in trace.collectives),
        "transports": sorted({event.transport for event in trace.collectives}),
    }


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


def _cells(row: dict[str, Any]) -> tuple[object, ...]:
    """A GEMM's choice is a rank's own, so ranks that differ are shown apart."""
    kinds = (" + ".join(f"{n} {_KERNELS.get(name, name)}" for name, n in sorted(each.items())) for each in row["gemms"])
    chunks = ", back ".join("+".join(map(str, sizes)) for sizes in row["chunks"])
    how = [*row["transports"], "overlapped" if row["overlapped"] else "serial"] if row["transports"] else ["no link"]
    times = f"{row['ours_us']:.0f}", f"{row['pytorch_us']:.0f}", f"{row['pytorch_us'] / row['ours_us']:.2f}x"
    return row["case"], row["tokens"], *times, " / ".join(dict.fromkeys(kinds)), f"{chunks}; {', '.join(how)}"


def render(report: dict[str, Any]) -> str:
    speed, parts = report["speed"], []
    if "skipped" in speed:
        return f"Speed was not measured: {speed['skipped']}"
    if "overlap" in report:
        parts.append(f"What overlap gains forward at hidden {speed['hidden']}\n{text.overlap(report['overlap'])}")
    where = f"one rank of {report['tp']}, alone on" if report["shared_gpus"] else f"{report['tp']} x"
    header = ("", "tokens", "ours, us", "PyTorch, us", "speed-up", "GEMMs", "schedule")
    lines = [
        f"Measured against plain PyTorch: an MLP of {speed['hidden']} x {speed['intermediate']} in bfloat16, eager",
        f"  {where} {report['device']}; {', '.join(' '.join(pair) for pair in speed['versions'].items())}",
        text.table([header, *map(_cells, speed["rows"])], "<>>>><<"),
    ]
    return "\n\n".join([*parts, "\n".join(lines)])
