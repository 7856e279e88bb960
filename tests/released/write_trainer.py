"""Wrote the folder `trainer` beside it, with the code of commit ec151ca. It stands for what users have stored, so never
write it again with later code. With a checkout of that commit in PYTHONPATH, and from this folder:

    torchrun --nproc-per-node 2 write_trainer.py

It is step 2 of 4 of a random Mixtral, whose experts are stored apart, and what the unbroken run went on to.
"""

import json
import shutil
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from safetensors.torch import save_file
from torch.distributed.device_mesh import init_device_mesh

import tp_triton as tp


def trainer_for(mesh, folder, **options):
    config = transformers.MixtralConfig(
        vocab_size=19, hidden_size=16, intermediate_size=8, num_attention_heads=4, num_key_value_heads=2,
        num_hidden_layers=1, num_local_experts=3, initializer_range=0.3,
    )  # fmt: skip
    model = tp.parallelize(transformers.MixtralForCausalLM(config), mesh)
    ids = torch.randint(19, (8, 5), generator=torch.Generator().manual_seed(0))
    arguments = transformers.TrainingArguments(
        folder, per_device_train_batch_size=2, max_steps=4, learning_rate=5e-2, adam_epsilon=1e-3, logging_steps=1,
        use_cpu=mesh.device_type == "cpu", report_to="none", disable_tqdm=True, **options,
    )  # fmt: skip
    return transformers.Trainer(model, arguments, train_dataset=[dict(input_ids=row, labels=row) for row in ids])


def losses(trainer):
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


if __name__ == "__main__":
    torch.manual_seed(0)
    mesh, scratch = init_device_mesh("cpu", (2,)), [tempfile.mkdtemp()]
    dist.broadcast_object_list(scratch)
    trainer = trainer_for(mesh, scratch[0], save_steps=2)
    trainer.train()
    weights = tp.full_state_dict(trainer.model)
    if mesh.get_rank() == 0:
        # The arguments name a folder of this machine, and resuming does not read them.
        shutil.copytree(
            f"{scratch[0]}/checkpoint-2", "trainer/checkpoint-2", ignore=shutil.ignore_patterns("*args.bin")
        )
        save_file({key: value.contiguous() for key, value in weights.items()}, "trainer/expected.safetensors")
        Path("trainer/losses.json").write_text(json.dumps(losses(trainer)) + "\n")
    dist.destroy_process_group()
