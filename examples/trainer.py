"""Fine-tunes a sharded model with transformers' own Trainer. Run again, it resumes from its last checkpoint.

torchrun --nproc-per-node 2 examples/trainer.py --out runs/trainer --steps 10
"""

import argparse
import os

import torch
from transformers import AutoTokenizer, Trainer, TrainingArguments, default_data_collator
from transformers.trainer_utils import get_last_checkpoint

import tp_triton as tp

TEXT = "Each rank takes a shard of the weights, and the sum of their parts travels while the next part is made. " * 9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--out", required=True, help="for the checkpoints and the model")
    parser.add_argument("--steps", type=int, default=10, help="in all, counting those of earlier runs")
    arguments = parser.parse_args()

    model = tp.from_pretrained(arguments.model, dtype=torch.float32, sequence_parallel=True, fused_loss=True)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    rows = [dict(input_ids=ids, labels=ids) for ids in torch.tensor(tokenizer(TEXT).input_ids).unfold(0, 16, 16)]
    settings = TrainingArguments(
        arguments.out,
        max_steps=arguments.steps,
        per_device_train_batch_size=2,  # for all the ranks of the group together
        logging_steps=1,
    )
    trainer = Trainer(model, settings, default_data_collator, rows, processing_class=tokenizer)
    trainer.train(get_last_checkpoint(arguments.out) if os.path.isdir(arguments.out) else None)
    trainer.save_model()  # an ordinary checkpoint, which plain transformers loads


if __name__ == "__main__":
    main()
