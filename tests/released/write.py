"""Wrote the files beside it, with the code of the two releases that were numbered 0.1.0. They stand for what users have
stored, so never write them again with later code. With a checkout of the commit in PYTHONPATH, and from this folder:

    torchrun --nproc-per-node 2 write.py checkpoints dc8f8a2
    torchrun --nproc-per-node 2 write.py checkpoints ec151ca
    TRITON_INTERPRET=1 python write.py table    # at dc8f8a2: once under Triton 3.6, and once under 3.8

The weights are random. Every figure in the table is invented, and none was measured.
"""

import os
import sys
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import save_file
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh

import tp_triton as tp

RELEASES = {"dc8f8a2": ("block", "gpt2", "llama"), "ec151ca": ("gpt2_square", "gpt_oss", "phi3", "qwen2")}
NAMES = tuple(name for names in RELEASES.values() for name in names)


def build(name, mesh, **options):
    """On two ranks, the block's one KV head is shared, Llama's two are not, and Qwen2's three heads split unevenly."""
    if name == "block":
        return tp.ParallelBlock(16, 4, 22, num_kv_heads=1, gated=True, rope_theta=1e4, mesh=mesh, **options)
    sizes = dict(vocab_size=19, hidden_size=16, num_attention_heads=4, num_hidden_layers=1, max_position_embeddings=8)
    own = {
        "gpt2": dict(n_inner=22, attn_pdrop=0.0, resid_pdrop=0.0, embd_pdrop=0.0),
        "llama": dict(intermediate_size=22, num_key_value_heads=2),
        "gpt2_square": dict(n_inner=16, attn_pdrop=0.0, resid_pdrop=0.0, embd_pdrop=0.0),
        "gpt_oss": dict(
            intermediate_size=8, num_key_value_heads=2, head_dim=4, num_local_experts=2, num_experts_per_tok=2
        ),
        "phi3": dict(intermediate_size=10, num_key_value_heads=2, pad_token_id=0),
        "qwen2": dict(intermediate_size=10, hidden_size=12, num_attention_heads=3, num_key_value_heads=3),
    }
    family = name.removesuffix("_square")
    config = transformers.AutoConfig.for_model(family, bos_token_id=1, eos_token_id=2, **sizes | own[name])
    return tp.parallelize(transformers.AutoModelForCausalLM.from_config(config), mesh, **options)


def adam(model):
    """A large eps, or a gradient that is zero but for rounding would move its weight by the whole rate."""
    return torch.optim.AdamW(model.parameters(), lr=5e-2, eps=1e-3)


def output(model, x):
    return model(x) if x.is_floating_point() else model(x).logits


def step(model, optimizer, x):
    output(model, x).sin().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def write_checkpoints(commit):
    mesh = init_device_mesh("cpu", (2,))
    for name in RELEASES[commit]:
        torch.manual_seed(0)
        model, x = build(name, mesh), torch.randn(2, 5, 16) if name == "block" else torch.randint(19, (2, 5))
        optimizer = adam(model)
        for _ in range(2):
            step(model, optimizer, x)
        # The path is relative, since the checkpoint's .metadata records it.
        dcp.save(dict(zip(("model", "optimizer"), get_state_dict(model, optimizer))), checkpoint_id=name)
        expected = {f"dense.{key}": value.clone() for key, value in tp.full_state_dict(model).items()}
        expected |= {"input": x, "output": output(model, x).detach()}
        step(model, optimizer, x)
        expected["output after a step"] = output(model, x).detach()
        if mesh.get_rank() == 0:
            save_file({key: value.contiguous() for key, value in expected.items()}, f"{name}/expected.safetensors")
    dist.destroy_process_group()


def write_table():
    from tp_triton import cost, profiles, schedule, tables
    from tp_triton.kernels.config import Config, Problem
    from tp_triton.kernels.device import INTERPRETER
    from tp_triton.kernels.offline import CARDS

    ours = tables.Tuned(Config(64, 32, 32, 4, 2, subtiles=2, group_m=4, tma=True), False, 1.5, 2.5)
    hopper = tables.Tuned(Config(128, 128, 64, 4, 3, subtiles=4, blocks_per_sm=2, tma=True), False, 700.0, 720.0)
    gemms = {
        (INTERPRETER, Problem(80, 48, 128, "bfloat16", "NT")): ours,
        (INTERPRETER, Problem(80, 48, 256, "bfloat16", "NT")): ours._replace(use_cublas=True, cublas_us=1.0),
        (CARDS["sm90"], Problem(8192, 4096, 8192, "bfloat16", "NT")): hopper,
    }
    confirmed = (
        (schedule.key(cost.Work("mlp", 16, (20,), 2, itemsize=4, reduce_itemsize=4), 512), (384, 128)),
        (schedule.key(cost.Work("block", 16, (8, 11), 2, True, itemsize=4, reduce_itemsize=4), 512), (128, 384)),
    )
    link = replace(profiles.preset("pcie", 2), source="invented for a test", link_sms=1, sms=4, confirmed=confirmed)
    os.environ["TP_TRITON_CACHE"] = "."
    assert tables.store(
        {tables.gemm_key(*key): tuned for key, tuned in gemms.items()}, {tables.link_key(INTERPRETER, 2, 1): link}
    )
    Path("table.lock").unlink(missing_ok=True)


if __name__ == "__main__":
    {"checkpoints": write_checkpoints, "table": write_table}[sys.argv[1]](*sys.argv[2:])
