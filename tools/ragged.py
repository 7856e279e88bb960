"""Checks the layers on shapes that fit no tile, forward and backward: alone for compute-sanitizer, or on two ranks."""

import argparse
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

import tp_triton as tp
from bench.common import layers
from bench.common.race import DTYPE, WrongResult
from bench.common.shapes import ROPE_THETA, Shape
from tp_triton.cli import ranks
from tp_triton.verification import reference, rounding, runner

_PLAIN, _GATED = Shape("plain", 200, 664, 1, "gelu"), Shape("gated", 200, 664, 1, "silu", gated=True)
# The layer, its shape, its tokens, and whether it is sequence parallel.
CASES = (
    ("mlp", _PLAIN._replace(hidden=24, intermediate=40), 6, False),  # smaller than a tile
    ("mlp", _PLAIN, 402, False),  # TMA, with every edge cut
    ("block", _GATED, 134, True),
    ("mlp", _GATED._replace(hidden=203, intermediate=331), 134, False),  # rows off 16 bytes, so pointers
    ("mlp", _PLAIN._replace(hidden=2064), 6, True),  # split over K, with vector loads and without
    ("mlp", _GATED._replace(hidden=2056), 6, False),
    ("mlp", _GATED._replace(hidden=264, intermediate=331), 802, False),  # padded rows, and a copied weight
    ("block", _PLAIN, 1030, False),
    ("mlp", _PLAIN._replace(intermediate=4088), 4090, True),  # the largest tile, several times round the SMs
    ("mlp", _GATED._replace(intermediate=4088), 4090, False),
)
_HEADS = 5


def check_case(layer: str, shape: Shape, tokens: int, sequence_parallel: bool, mesh: DeviceMesh | None) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    options: dict[str, Any] = {"chunks": 3, "sequence_parallel": sequence_parallel} if mesh else {}
    ours = layers.our_layer(layer, shape, _HEADS, mesh, device=device, dtype=DTYPE, **options)
    dense: torch.nn.Module = reference.MLP(*shape[1:3], shape.activation, not shape.gated, shape.gated)
    if layer == "block":
        llama: dict[str, Any] = {"bias": False, "rope_theta": ROPE_THETA} if shape.gated else {}
        dense = reference.Block(shape.hidden, _HEADS, shape.intermediate, shape.norm, shape.gated, **llama)
    ours.load_state_dict(dense.to(device, DTYPE).state_dict())
    x, dy = torch.randn(2, 1, tokens, shape.hidden).to(device, DTYPE)

    def whole(x: torch.Tensor) -> torch.Tensor:
        return tp.gather_sequence(ours(tp.split_sequence(x, mesh)), mesh) if ours.sequence_parallel else ours(x)

    exact = runner.results(deepcopy(dense).double(), x.double(), dy)
    plain = runner.results(reference.split_over(dense, ours.ranks), x, dy)
    verdicts = rounding.judge_all(runner.results(ours, x, dy, whole), plain, exact)
    if wrong := {name: verdict for name, verdict in verdicts.items() if not verdict.passed}:
        raise WrongResult(f"the {layer} at {shape} and {tokens} tokens is off: {wrong}")
    print(f"right: {shape.name} {layer}, {shape.hidden} x {shape.intermediate}, {tokens} tokens", flush=True)


def check_cases(count: int, mesh: DeviceMesh | None) -> None:
    for case in CASES[:count]:
        check_case(*case, mesh)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.ragged", description=__doc__)
    parser.add_argument("--backend", choices=("gloo", "nccl"), help="run on two ranks, which may share a card")
    parser.add_argument("--dry-run", action="store_true", help="only the first case")
    arguments = parser.parse_args()
    checks = partial(check_cases, 1 if arguments.dry_run else len(CASES))
    if arguments.backend:
        ranks.run(checks, 2, arguments.backend)
    else:
        checks(None)


if __name__ == "__main__":
    main()
