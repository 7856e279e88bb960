"""`check` without a model: seeded layers, at the token counts that take each family of kernels."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

import tp_triton as tp
from tp_triton.cli import outcome
from tp_triton.kernels.config import cdiv
from tp_triton.verification import reference, rounding, runner

Batch = tuple[int, int]  # sequences, and their length
_INFERRED = "output under no_grad"


class Shapes(NamedTuple):
    hidden: int
    heads: int
    vocabulary: int
    mid: Batch  # one chunk of it is past the small-batch kernels' rows, and too few for the training tiles
    training: Batch  # the MLP's. Each of its two chunks fills the card with the widest tiles.
    chunked: Batch  # that of the other layers in two chunks


# The interpreter stands for a card of four SMs, and is slow. No batch is a whole number of tiles.
SHAPES = {
    "cpu": Shapes(64, 4, 250, mid=(2, 34), training=(6, 130), chunked=(2, 18)),
    "cuda": Shapes(2048, 16, 8200, mid=(2, 72), training=(15, 520), chunked=(15, 520)),
}


class Case(NamedTuple):
    ours: Any
    dense: nn.Module
    batch: Batch
    trains: bool = True
    call: Callable[[Tensor], Tensor] | None = None  # in place of `ours`


def cases(mesh: DeviceMesh, dtype: torch.dtype, shapes: Shapes) -> dict[str, Case]:
    hidden, heads, vocabulary, mid, training, (rows, length) = shapes
    chunked = rows, cdiv(length, mesh.size()) * mesh.size()
    llama: dict[str, Any] = dict(norm="rms", gated=True, num_kv_heads=heads // 2, rope_theta=1e4, bias=False)
    shared: dict[str, Any] = dict(mesh=mesh, device=mesh.device_type, dtype=dtype)

    def swiglu(**options: Any) -> tuple[nn.Module, nn.Module]:
        ours = tp.ParallelBlock(hidden, heads, 3 * hidden, **llama, **options, **shared)
        return ours, reference.Block(hidden, heads, 3 * hidden, **llama)

    head = tp.ColumnParallelLinear(hidden, vocabulary, bias=False, chunks=2, **shared)
    target = torch.randint(vocabulary, chunked).to(mesh.device_type)
    return {
        "MLP": Case(
            tp.ParallelMLP(hidden, 8 * hidden, chunks=2, **shared), reference.MLP(hidden, 8 * hidden), training
        ),
        "block": Case(
            tp.ParallelBlock(hidden, heads, chunks=2, **shared), reference.Block(hidden, heads, 4 * hidden), chunked
        ),
        "SwiGLU block, sequence parallel": Case(*swiglu(chunks=2, sequence_parallel=True), chunked),
        "SwiGLU block, mid-sized batch": Case(*swiglu(), mid),
        "SwiGLU block, decoding": Case(*swiglu(), (1, 1), trains=False),
        "head and fused loss": Case(
            head,
            reference.HeadLoss(hidden, vocabulary, target),
            chunked,
            call=lambda x: tp.linear_cross_entropy(x, head, target, reduction="none"),
        ),
    }


def check_layers(mesh: DeviceMesh, dtype: torch.dtype) -> dict[str, dict[str, Any]]:
    torch.manual_seed(0)  # the dense layers and the data are drawn on the CPU, alike on every rank
    shapes = SHAPES[mesh.device_type]
    return {name: _check(case, shapes.hidden, mesh, dtype) for name, case in cases(mesh, dtype, shapes).items()}


def _check(case: Case, hidden: int, mesh: DeviceMesh, dtype: torch.dtype) -> dict[str, Any]:
    """Every call has new inputs, so that a result that is left over from an earlier one is wrong."""
    ours, dense = case.ours, reference.split_over(case.dense.to(mesh.device_type, dtype), mesh.size())
    exact = reference.split_over(copy.deepcopy(dense).double(), 1)
    ours.load_state_dict(dense.state_dict())
    marks: dict[str, int] = {}  # where the layer's own collectives start and stop, in the first call's trace

    def mark(name: str) -> None:
        marks.setdefault(name, len(trace.collectives))

    def run(x: Tensor) -> Tensor:
        x = tp.split_sequence(x, mesh) if ours.sequence_parallel else x.view_as(x)
        mark("forward")
        y = (case.call or ours)(x)
        mark("forward ends")
        if y.requires_grad:
            y.register_hook(lambda _: mark("backward"))
            x.register_hook(lambda _: mark("backward ends"))
        return tp.gather_sequence(y, mesh) if ours.sequence_parallel else y

    calls, traces = [], []
    for call in range(runner.CALLS):
        x, dy = torch.randn(2, *case.batch, hidden).to(mesh.device_type, dtype)
        dy = dy[..., 0] if isinstance(dense, reference.HeadLoss) else dy
        with runner.explaining(call) as trace:
            mine = runner.results(ours, x, dy, run, mesh) if case.trains else {}
            with torch.no_grad():  # which saves nothing, and so takes other kernels
                mine[_INFERRED] = run(x)
        plain, truth = _dense_results(dense, x, dy, case.trains), _dense_results(exact, x.double(), dy, case.trains)
        calls.append(rounding.judge_all(mine, plain, truth, dtype))
        traces.append(trace)
    sent = traces[0].collectives
    phases = {name: sent[marks[name] : marks.get(f"{name} ends")] for name in marks if not name.endswith("ends")}
    found = outcome.gather(mesh, outcome.by_result(calls), ours, dense, traces[0].gemms, phases)
    return found | {"tokens": case.batch[0] * case.batch[1]}


def _dense_results(layer: nn.Module, x: Tensor, dy: Tensor, trains: bool) -> dict[str, Tensor]:
    found = runner.results(layer, x, dy)
    layer.zero_grad()
    return {_INFERRED: found["output"]} | (found if trains else {})
