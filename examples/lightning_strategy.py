"""Fine-tunes a sharded model with Lightning's ModelParallelStrategy. Run again, it resumes from its last checkpoint.

torchrun --nproc-per-node 2 examples/lightning_strategy.py --out runs/lightning --epochs 2
"""

import argparse
import os
from pathlib import Path

import lightning
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.utils.data import DataLoader
from transformers import AutoTokenizer

import tp_triton as tp

TEXT = "Each rank takes a shard of the weights, and the sum of their parts travels while the next part is made. " * 3


class FineTuning(lightning.LightningModule):
    def __init__(self, source: str) -> None:
        super().__init__()
        self.source = source

    def configure_model(self) -> None:
        if not hasattr(self, "model"):  # Lightning calls this again for each stage
            mesh = self.device_mesh["tensor_parallel"]
            self.model = tp.from_pretrained(self.source, mesh, dtype=torch.float32, fused_loss=True).train()

    def training_step(self, ids: torch.Tensor) -> torch.Tensor:
        loss = self.model(ids, labels=ids).loss
        self.print(f"step {self.global_step + 1:3}  loss {loss.item():.6f}")
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-4)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--out", type=Path, required=True, help="for the checkpoint, and the model in OUT/model")
    parser.add_argument("--epochs", type=int, default=2, help="in all, counting those of earlier runs")
    arguments = parser.parse_args()
    if "WORLD_SIZE" not in os.environ:
        parser.error("start it with torchrun")
    ranks, checkpoint = int(os.environ["WORLD_SIZE"]), arguments.out / "last.ckpt"

    lightning.seed_everything(0)  # so that the ranks shuffle alike
    ids = torch.tensor(AutoTokenizer.from_pretrained(arguments.model)(TEXT).input_ids).unfold(0, 16, 16)
    trainer = lightning.Trainer(
        strategy=ModelParallelStrategy(data_parallel_size=1, tensor_parallel_size=ranks),
        accelerator="cuda" if torch.cuda.is_available() else "cpu",
        devices=ranks,
        max_epochs=arguments.epochs,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    module = FineTuning(arguments.model)
    trainer.fit(module, DataLoader(ids, 2), ckpt_path=checkpoint if checkpoint.exists() else None, weights_only=True)
    trainer.save_checkpoint(checkpoint)
    tp.save_pretrained(module.model, arguments.out / "model")


if __name__ == "__main__":
    main()
