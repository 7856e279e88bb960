"""Teaches a model a new token with LoRA, and saves the adapter and the merged model.

One line differs from a dense script.

torchrun --nproc-per-node 2 examples/lora.py --out runs/lora
"""

import argparse

import transformers
from peft import LoraConfig, get_peft_model

import tp_triton as tp

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
parser.add_argument("--out", required=True)
parser.add_argument("--steps", type=int, default=10)
arguments = parser.parse_args()
transformers.set_seed(0)

model = tp.from_pretrained(arguments.model, dtype="float32")  # for transformers.AutoModelForCausalLM.from_pretrained
tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
tokenizer.add_tokens("<sum>")
model.resize_token_embeddings(len(tokenizer))
lora = LoraConfig(target_modules="all-linear", trainable_token_indices=[len(tokenizer) - 1], task_type="CAUSAL_LM")
model = get_peft_model(model, lora)

sums = [tokenizer(f"{a}+{b}<sum>{a + b:02}").input_ids for a in range(10) for b in range(10)]
settings = transformers.TrainingArguments(
    arguments.out, max_steps=arguments.steps, learning_rate=1e-3, adam_epsilon=1e-5, logging_steps=1, save_strategy="no"
)
rows = [dict(input_ids=ids, labels=ids) for ids in sums]
transformers.Trainer(model, settings, transformers.DataCollatorForSeq2Seq(tokenizer, padding=False), rows).train()

model.save_pretrained(f"{arguments.out}/adapter")
model.merge_and_unload().save_pretrained(f"{arguments.out}/merged")
