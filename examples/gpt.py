"""Trains a small character-level GPT made of tp-triton's layers, on GPUs if there are any and otherwise on CPUs.

torchrun --nproc-per-node 2 examples/gpt.py
"""

import argparse
import os
from collections.abc import Iterator

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

import tp_triton as tp

TEXT = "each rank takes a shard of the weights, and the sum of their parts travels while the next part is made. " * 9
ALPHABET = sorted(set(TEXT))
HIDDEN, HEADS, LAYERS, LENGTH, BATCH = 64, 4, 2, 48, 8


class GPT(nn.Module):
    """Between the embedding and the head, each rank holds only its slice of the sequence."""

    def __init__(self, mesh: DeviceMesh) -> None:
        super().__init__()
        self.embedding = tp.VocabParallelEmbedding(len(ALPHABET), HIDDEN, mesh=mesh, sequence_parallel=True)
        self.blocks = nn.Sequential(
            *(tp.ParallelBlock(HIDDEN, HEADS, rope_theta=1e4, mesh=mesh, sequence_parallel=True) for _ in range(LAYERS))
        )
        self.head = tp.ColumnParallelLinear(HIDDEN, len(ALPHABET), bias=False, mesh=mesh, sequence_parallel=True)
        self.embedding.weight = self.head.weight

    def forward(self, ids: Tensor, targets: Tensor) -> Tensor:
        hidden = F.layer_norm(self.blocks(self.embedding(ids)), (HIDDEN,))
        return tp.linear_cross_entropy(hidden, self.head, targets)


def train(model: nn.Module, steps: int, device: str) -> Iterator[float]:
    """A plain PyTorch loop. Every rank of a tensor-parallel group reads the same batches."""
    ids = torch.tensor([ALPHABET.index(letter) for letter in TEXT], device=device)
    order = torch.Generator().manual_seed(0)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for _ in range(steps):
        starts = torch.randint(len(ids) - LENGTH, (BATCH, 1), generator=order)
        batch = ids[starts + torch.arange(LENGTH + 1)]
        loss = model(batch[:, :-1], batch[:, 1:])
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        yield loss.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=40)
    steps = parser.parse_args().steps
    if "WORLD_SIZE" not in os.environ:
        parser.error("start it with torchrun")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    mesh = init_device_mesh(device, (int(os.environ["WORLD_SIZE"]),))
    torch.manual_seed(0)
    for step, loss in enumerate(train(GPT(mesh), steps, device)):
        if mesh.get_rank() == 0:
            print(f"step {step:3}  loss {loss:.6f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
