"""The host's time for one token through a Llama 3 8B layer on 4 ranks, as far as CUDA's driver."""

import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

import tp_triton as tp
from bench.common import results, stub_driver
from bench.common.link import imaginary_mesh, imaginary_peers
from bench.common.race import DTYPE
from bench.common.results import Row
from tp_triton.comm.link import SilentLink
from tp_triton.comm.peer.buffer import Buffer
from tp_triton.compute.matmul import matmul
from tp_triton.schedule import profiles

HIDDEN, INTERMEDIATE, RANKS = 4096, 14336, 4
TARGETS = {"mlp": 4, "block": 16}  # ours over the yardstick's, at most
_CALLS = 50  # in a sample


class Yardstick(nn.Module):
    """A SwiGLU so small that its time is all the host's. It makes figures from different machines comparable."""

    def __init__(self) -> None:
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(16, 32, False), nn.Linear(16, 32, False), nn.Linear(32, 16, False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


def llama(mesh: DeviceMesh) -> dict[str, nn.Module]:
    """With weights that were never written, since no kernel reads them."""
    shared: dict[str, Any] = dict(mesh=mesh, bias=False, device="meta", dtype=DTYPE)
    block = tp.ParallelBlock(HIDDEN, 32, INTERMEDIATE, num_kv_heads=8, norm="rms", gated=True, rope_theta=5e5, **shared)
    return {"mlp": block.to_empty(device="cpu").mlp, "block": block}


def _sample_us(call: Callable[[], object]) -> float:
    start = time.thread_time()
    for _ in range(_CALLS):
        call()
    return (time.thread_time() - start) / _CALLS * 1e6


@torch.no_grad()
def measure(rounds: int) -> list[Row]:
    stub_driver.install()
    torch.set_num_threads(1)
    with imaginary_mesh(torch.device("cpu"), RANKS) as mesh:
        x = torch.zeros(1, 1, HIDDEN, dtype=DTYPE)
        calls = {name: partial(layer, x) for name, layer in llama(mesh).items()}
        calls["eager"], launches = partial(Yardstick(), torch.zeros(1, 1, 16)), {}
        for name, call in calls.items():
            _sample_us(call)
            with stub_driver.watching() as launches[name]:
                call()
        samples = [{name: _sample_us(call) for name, call in calls.items()} for _ in range(rounds)]
    us = {name: round(median(sample[name] for sample in samples), 1) for name in calls}
    return [
        {"suite": "launch-path", "case": case, "tokens": 1, "ours_us": us[case], "peers_us": {"eager": us["eager"]}}
        | {"triton_launches": len(launches[case])}
        for case in TARGETS
    ]


def peer_link() -> SilentLink:
    """It launches the real all-reduce over peer memory, among imaginary ranks."""
    link = SilentLink(0, RANKS, profiles.preset("nvlink", RANKS))
    link.buffer = Buffer(*imaginary_peers(2**24, RANKS, "cpu"), range(RANKS))
    return link


def measure_transfer(rounds: int) -> Row:
    """Launching an all-reduce over peer memory, beside launching the GEMM that wrote its message."""
    stub_driver.install()
    link, (x, weight) = peer_link(), (torch.empty(rows, 1024, dtype=DTYPE) for rows in (512, HIDDEN))

    def send() -> None:
        slot = link.slot(0, (512, HIDDEN), DTYPE, x.device)
        link.run_through("all_reduce", slot, slot, slot)

    calls: dict[str, Any] = {"peer": send, "gemm": partial(matmul, x, weight.T, x.new_empty(512, HIDDEN))}
    samples = [{name: _sample_us(call) for name, call in calls.items()} for _ in range(1 + rounds)][1:]
    us = {name: round(median(sample[name] for sample in samples), 1) for name in calls}
    return {"suite": "transfer-launch", "case": "peer", "ours_us": us.pop("peer"), "peers_us": us}


def transfer_table(rows: list[Row]) -> str:
    lines = [(f"{row['ours_us']:.0f}", f"{row['peers_us']['gemm']:.0f}") for row in rows]
    return results.table(("an all-reduce over peer memory, µs", "a GEMM, µs"), lines)


def table(rows: list[Row]) -> str:
    lines = []
    for row in rows:
        ours, eager, target = row["ours_us"], row["peers_us"]["eager"], TARGETS[row["case"]]
        verdict = f"at most {target}: {'met' if ours <= target * eager else 'missed'}"
        lines.append((row["case"], row["triton_launches"], round(ours), round(eager), f"{ours / eager:.1f}", verdict))
    return results.table(("layer", "Triton launches", "ours, µs", "yardstick, µs", "ratio", "target"), lines)
