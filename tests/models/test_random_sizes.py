"""Hugging Face models of random sizes, under random options, against dense. `--hypothesis-profile long` draws more."""

import copy
import random
from functools import partial

import pytest
import torch
import torch.distributed as dist
from hypothesis import settings
from torch.distributed.device_mesh import init_device_mesh

import tp_triton as tp
from tests.support import models
from tests.support.commands import forked
from tests.support.helpers import fresh_mesh
from tests.support.models import DECODERS, VOCAB, adapted, assert_close, gradients
from tests.support.peers import asking_for
from tests.support.ranks import DEVICE
from tp_triton.cli.check_model import in_float64
from tp_triton.verification import rounding

pytestmark = [pytest.mark.fallback, pytest.mark.slow]
RECOGNISED = {
    "phi3": {},
    "olmo2": {},
    "cohere": {},
    "starcoder2": {},
    "mixtral": dict(num_local_experts=3, intermediate_size=24),  # the dense experts need rows of 16 bytes
    "qwen3_moe": dict(num_experts=3, num_experts_per_tok=2, moe_intermediate_size=12),
}


def drawn(seed):
    draw = random.Random(seed)
    family = draw.choice(DECODERS if draw.random() < 0.65 else list(RECOGNISED))
    kv_heads = draw.randint(1 + (family == "phi3"), 3)  # with one, its attention stays whole
    heads = kv_heads * draw.choice([1, 2, 3])
    sizes = dict(num_attention_heads=heads, hidden_size=8 * heads, num_hidden_layers=draw.randint(1, 2))
    sizes |= {"n_inner" if family == "gpt2" else "intermediate_size": draw.choice([3, 17, 40])}
    sizes |= {} if family.startswith("gpt") else dict(num_key_value_heads=kv_heads, head_dim=8)
    sizes |= dict(tie_word_embeddings=draw.random() < 0.5) | RECOGNISED.get(family, {})
    options = dict(chunks=draw.choice([None, 1, 3]), fused_loss=draw.random() < 0.5)
    options["sequence_parallel"] = draw.random() < 0.5
    habits = {name for name in ("lora", "checkpointing", "padding", "frozen") if draw.random() < 0.3}
    return family, sizes, options, habits, (draw.randint(1, 3), draw.randint(2, 9))


def assert_gradients(found, dense, inputs):
    """Some draws are so ill-conditioned that the dense model's own rounding is past `assert_close`. Float64 decides."""
    plain = gradients(dense)
    try:
        assert_close(found, plain)
    except AssertionError:
        (exact := in_float64(dense)).zero_grad()
        exact(**inputs).loss.backward()
        verdicts = rounding.judge_all(found, plain, gradients(exact))
        assert set(found) == set(plain) and all(verdict.passed for verdict in verdicts.values()), verdicts


def check(mesh, seed, backend=None):
    family, sizes, options, habits, shape = case = drawn(seed)
    torch.manual_seed(seed)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(models.CONFIGS, family, models.CONFIGS.get(family, models.CONFIGS["qwen2"]))
        dense = models.build(family, **sizes).train()
    if "checkpointing" in habits:
        dense.gradient_checkpointing_enable()
    if "lora" in habits:
        dense = adapted(dense)
    for parameter in list(dense.parameters())[1::3] if habits & {"frozen", "lora"} == {"frozen"} else ():
        parameter.requires_grad_(False)
    ids = torch.randint(2, VOCAB, shape).to(DEVICE)
    inputs = dict(input_ids=ids, labels=ids, use_cache=False)
    if "padding" in habits:
        inputs["attention_mask"] = (torch.arange(ids.numel()) < ids.numel() - 1).view(shape).long().to(DEVICE)
    try:
        ours = tp.parallelize(copy.deepcopy(dense), mesh, **options)
        torch.compiler.reset()
        losses = [model(**inputs).loss for model in (torch.compile(ours, backend=backend) if backend else ours, dense)]
        for loss in losses:
            loss.backward()
        assert_close(*losses)
        assert_gradients(gradients(ours), dense, inputs)
    except Exception as error:
        error.add_note(f"seed {seed}: {case}")
        raise


def seeds(start, one_in):
    return range(start, start + max(1, settings().max_examples // one_in))


@pytest.mark.ranks(2, 3, 4)
@pytest.mark.parametrize("transport", ["nccl", "peer"] if DEVICE == "cpu" else ["nccl"])
def test_any_model_trains_as_dense(mesh, transport):
    with asking_for(transport), fresh_mesh(mesh) as fresh:
        for seed in seeds(1000 * mesh.size() + 500 * (transport == "peer"), 60 if transport == "peer" else 15):
            check(fresh, seed)


@pytest.mark.ranks(3)
def test_any_compiled_model_trains_as_dense(mesh):
    for seed in seeds(0, 100):
        check(mesh, seed, "inductor" if seed % 4 == 3 else "aot_eager")


def on_eight_ranks(eager, compiled):
    mesh = init_device_mesh("cpu", (8,))
    for seed in (*eager, *compiled):
        check(mesh, seed, "aot_eager" if seed in compiled else None)
    dist.barrier()


@pytest.mark.skipif(DEVICE == "cuda", reason="it starts 8 ranks")
def test_any_model_trains_as_dense_on_eight_ranks():
    compiled = range(9000, 9000 + settings().max_examples // 500)
    ends = forked(partial(on_eight_ranks, seeds(8000, 50), compiled), 8)
    assert not any(end.status for end in ends), "\n".join(end.err for end in ends)
