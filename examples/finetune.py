"""Fine-tunes a Hugging Face model on a text. Run again, on any number of ranks, it resumes from its last checkpoint.

torchrun --nproc-per-node 2 examples/finetune.py --out runs/first --steps 10
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from transformers import AutoTokenizer

import tp_triton as tp

TEXT = "Each rank takes a shard of the weights, and the sum of their parts travels while the next part is made. " * 9
BATCH, LENGTH = 2, 16


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--out", type=Path, required=True, help="for the checkpoints, and the model in OUT/model")
    parser.add_argument("--steps", type=int, default=10, help="in all, counting those of earlier runs")
    parser.add_argument("--save-every", type=int, default=5)
    arguments = parser.parse_args()
    if "WORLD_SIZE" not in os.environ:
        parser.error("start it with torchrun")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    mesh = init_device_mesh(device, (int(os.environ["WORLD_SIZE"]),))

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    ids = tokenizer(TEXT, return_tensors="pt").input_ids[0]
    model = tp.from_pretrained(arguments.model, mesh, dtype=torch.float32).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    def state() -> dict:
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer)))

    # A checkpoint's .metadata is written last, so one that was interrupted is passed over. It is a pickle: resume only
    # from folders of your own.
    done = max((int(path.parent.name) for path in arguments.out.glob("steps/*/.metadata")), default=0)
    if done:
        dcp.load(saved := state(), checkpoint_id=arguments.out / "steps" / str(done))
        set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])

    for step in range(done + 1, arguments.steps + 1):
        torch.manual_seed(step)  # every rank reads the same batch, and a resumed run repeats the dropout
        batch = ids[torch.randint(len(ids) - LENGTH, (BATCH, 1)) + torch.arange(LENGTH)].to(device)
        loss = model(batch, labels=batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if mesh.get_rank() == 0:
            print(f"step {step:3}  loss {loss.item():.6f}", flush=True)
        if step % arguments.save_every == 0 or step == arguments.steps:
            dcp.save(state(), checkpoint_id=arguments.out / "steps" / str(step))

    model.save_pretrained(arguments.out / "model")
    if mesh.get_rank() == 0:
        tokenizer.save_pretrained(arguments.out / "model")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
