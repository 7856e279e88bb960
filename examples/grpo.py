"""Rewards a model for writing digits, by GRPO. One line differs from a dense script, and the reference is sharded too.

torchrun --nproc-per-node 2 examples/grpo.py --out runs/grpo
"""

import argparse

import torch
import transformers
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

import tp_triton as tp

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
parser.add_argument("--out", required=True)
parser.add_argument("--steps", type=int, default=10)
arguments = parser.parse_args()
transformers.set_seed(0)


def digits(completions: list[str], **_: object) -> list[float]:
    return [sum(map(str.isdigit, text)) / max(len(text), 1) for text in completions]


model = tp.from_pretrained(arguments.model, dtype="float32")  # for transformers.AutoModelForCausalLM.from_pretrained
prompts = Dataset.from_list([dict(prompt=f"{number} times {number} is") for number in range(32)])
settings = GRPOConfig(
    arguments.out,
    max_steps=arguments.steps,
    beta=0.04,
    max_completion_length=8,
    learning_rate=1e-4,
    adam_epsilon=1e-5,
    disable_dropout=True,
    bf16=torch.cuda.is_available(),
    logging_steps=1,
    save_strategy="no",
)
GRPOTrainer(model, digits, settings, prompts).train()
model.save_pretrained(f"{arguments.out}/model")
