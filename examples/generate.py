"""Continues a prompt with a Hugging Face model. Each rank reads only its own slices of the weights.

torchrun --nproc-per-node 2 examples/generate.py --model HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from transformers import AutoTokenizer

import tp_triton as tp


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--prompt", default="The three largest cities in Europe are")
    parser.add_argument("--tokens", type=int, default=20)
    arguments = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    mesh = init_device_mesh(device, (int(os.environ["WORLD_SIZE"]),))

    model = tp.from_pretrained(arguments.model, mesh)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    inputs = tokenizer(arguments.prompt, return_tensors="pt").to(device)
    tokens = model.generate(**inputs, max_new_tokens=arguments.tokens)  # on every rank
    if mesh.get_rank() == 0:
        print(tp.sharding_report(model))
        print(tokenizer.decode(tokens[0]))
    # With a static cache, generate() captures CUDA graphs. The group cannot be destroyed while they hold its sums.
    torch.compiler.reset()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
