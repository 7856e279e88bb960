"""Continues a prompt with a Hugging Face model. Each rank reads only its own slices of the weights.

torchrun --nproc-per-node 2 examples/generate.py --model HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse
import os

from transformers import AutoTokenizer

import tp_triton as tp


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--prompt", default="The three largest cities in Europe are")
    parser.add_argument("--tokens", type=int, default=20)
    arguments = parser.parse_args()

    model = tp.from_pretrained(arguments.model)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    inputs = tokenizer(arguments.prompt, return_tensors="pt").to(model.device)
    tokens = model.generate(**inputs, max_new_tokens=arguments.tokens)  # on every rank
    if int(os.environ.get("RANK", 0)) == 0:
        print(tp.sharding_report(model))
        print(tokenizer.decode(tokens[0]))


if __name__ == "__main__":
    main()
