"""Several tensor-parallel groups with no FSDP2, whose gradients the trainer or the accelerator averages."""

import copy

import pytest
import torch
import torch.distributed as dist

import tp_triton as tp
from tests.integrations.test_accelerate_and_lightning import accelerate_loop
from tests.integrations.test_trainer import adapted, history, own, trainer_for
from tests.support.helpers import assert_same_on_all_ranks
from tests.support.models import adam, assert_close, batch, build, gradients, grid
from tests.support.ranks import DEVICE
from tests.support.trainers import accelerate, as_dense, launched, on_all_ranks, with_fsdp

pytestmark = on_all_ranks


def in_two_groups(model):
    return tp.parallelize(copy.deepcopy(model), grid("dp", "tp")["tp"])


@pytest.mark.parametrize("kind", ["full", "lora", "lora on fsdp2"])
@pytest.mark.long
def test_a_trainer_trains_saves_and_resumes_as_dense(mesh, kind, tmp_path):
    """The groups draw different adapters, and must all take the first one's."""
    start = build("llama", num_hidden_layers=1)

    def run(model, folder, groups, resume=None):
        if kind.endswith("fsdp2") and groups > 1:
            with_fsdp(model, grid("dp", "tp")["dp"])
        torch.manual_seed(dist.get_rank() if groups > 1 else 0)
        model = model if kind == "full" else adapted(model)
        steps = history(trainer_for(model, folder, groups, gradient_checkpointing=True), resume)
        return steps, {name: value.cpu() for name, value in tp.full_state_dict(model).items()}

    expected = as_dense(lambda: run(copy.deepcopy(start), own(tmp_path), 1))
    with launched(gpu_branch=True):
        assert_close(run(in_two_groups(start), tmp_path, 2), expected)
        if kind == "full":
            assert_close(run(in_two_groups(start), tmp_path / "again", 2, tmp_path / "checkpoint-2"), expected)


@pytest.mark.long
def test_an_accelerate_loop_needs_no_config(mesh, tmp_path):
    start = build("gpt2", num_hidden_layers=1)

    def run(model, groups, folder):
        accelerator = accelerate.Accelerator(cpu=DEVICE == "cpu", gradient_accumulation_steps=2)
        return accelerate_loop(accelerator, model, groups, folder)

    steps, logits = as_dense(lambda: run(copy.deepcopy(start), 1, own(tmp_path)))
    with launched():
        assert_close(run(in_two_groups(start), 2, tmp_path), (steps, logits.to(DEVICE)))


def test_parameters_that_one_group_or_none_uses_and_a_backward_pass_that_averages_nothing(mesh):
    dense = build("qwen2", num_hidden_layers=1)
    dense.unused = torch.nn.Linear(2, 2).to(DEVICE)

    def loss(model, group):
        if group == 0:
            return model(**batch(seed=0)).loss
        return model.model(**batch(seed=1, labels=False)).last_hidden_state.square().mean()

    with launched():
        accelerator, model = accelerate.Accelerator(cpu=DEVICE == "cpu"), in_two_groups(dense)
        model, optimizer = accelerator.prepare(model, adam(model))
        for frozen in ("", "", "model.norm.weight"):  # DDP orders its buckets anew after the first step
            for each in (model, dense):
                each.zero_grad()
                if frozen:
                    each.get_parameter(frozen).requires_grad_(False)
            accelerator.backward(loss(model, accelerator.process_index))
            ((loss(dense, 0) + loss(dense, 1)) / 2).backward()
            assert_close(gradients(model), gradients(dense))
        assert_same_on_all_ranks(gradients(model)["model.layers.0.input_layernorm.weight"], mesh)
        loss(model, 0).backward()
        with pytest.raises(RuntimeError, match=r"accelerator.backward\(loss\)"):
            optimizer.step()
        accelerator.free_memory()
        with pytest.raises(RuntimeError, match="prepare the model again"):
            accelerator.backward(loss(model, 0))


@pytest.mark.long
def test_a_model_that_an_evaluation_or_an_earlier_run_has_compiled_is_averaged(mesh, tmp_path):
    model = in_two_groups(build("qwen2", num_hidden_layers=1))
    with launched(), torch.compiler.set_stance("force_eager"):
        trainer = trainer_for(model, tmp_path, 2, max_steps=1, save_strategy="no", torch_compile_backend="eager")
        trainer.evaluate()
        for _ in range(2):
            trainer.train()
            assert_same_on_all_ranks(tp.full_state_dict(model)["lm_head.weight"], mesh)
