"""A hand-written Accelerate loop and Lightning's `ModelParallelStrategy`, against the dense model in one process."""

import copy

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import tp_triton as tp
from tests.support.models import VOCAB, adam, assert_close, assert_step_as_dense, batch, build, pair
from tests.support.ranks import DEVICE
from tests.support.trainers import accelerate, alone, launched, on_all_ranks, shard, with_fsdp

pytestmark = on_all_ranks
IDS = torch.randint(2, VOCAB, (16, 7), generator=torch.Generator().manual_seed(0))


def accelerator_for(groups, **options):
    config = accelerate.ParallelismConfig(tp_size=4 // groups, dp_shard_size=groups)
    return accelerate.Accelerator(cpu=DEVICE == "cpu", parallelism_config=config, **options)


def accelerate_loop(accelerator, model, groups, folder, resume=False):
    """Two epochs of two steps, each of two parts, with a checkpoint between them. Then 7 samples' logits."""
    optimizer = adam(model, fused=True)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    train, held_out = DataLoader(IDS, 4 // groups), DataLoader(IDS[:7], 4 // groups)
    model, optimizer, train, held_out = accelerator.prepare(model, optimizer, train, held_out)
    assert [id(p) for p in optimizer.param_groups[0]["params"]] == [id(p) for p in model.parameters()]
    accelerator.register_for_checkpointing(scheduler)
    if resume:
        accelerator.load_state(folder)
    steps = []
    for epoch in range(resume, 2):
        for ids in train:
            with accelerator.accumulate(model):
                loss = model(ids, labels=ids).loss
                accelerator.backward(loss)
                if accelerator.sync_gradients:
                    norm = accelerator.clip_grad_norm_(model.parameters(), 0.5)
                    steps.append((accelerator.reduce(loss.detach(), "mean").item(), norm.item()))
                    assert accelerator.reduce(ids.new_tensor(len(ids))).item() == len(accelerator.gather(ids)) == 4
                    optimizer.step()
                    scheduler.step()
                    optimizer.zero_grad()
        if epoch == 0:
            accelerator.save_state(folder)
    logits, rows = [], []
    for ids in held_out:
        with torch.no_grad():
            logits.append(accelerator.gather_for_metrics(model(ids).logits))
        rows += accelerator.gather_for_metrics(ids.tolist())
    assert rows == IDS[:7].tolist()
    return steps, torch.cat(logits)


@pytest.mark.parametrize(("family", "groups"), [("llama", 1), ("gpt2", 2)])
@pytest.mark.long
def test_an_accelerate_loop_trains_saves_and_resumes_on_another_mesh(mesh, family, groups, tmp_path):
    start, parts = build(family), dict(gradient_accumulation_steps=2)
    with alone():
        accelerator = accelerate.Accelerator(cpu=DEVICE == "cpu", **parts)
        steps, logits = accelerate_loop(accelerator, copy.deepcopy(start), 1, tmp_path / f"dense{mesh.get_rank()}")
    with launched(gpu_branch=True):
        results = accelerate_loop(accelerator_for(groups, **parts), shard(start, mesh, groups), groups, tmp_path)
        assert_close(results, (steps, logits))
    with launched(gpu_branch=True):
        other = 3 - groups
        model = shard(build(family), mesh, other)
        assert_close(
            accelerate_loop(accelerator_for(other, **parts), model, other, tmp_path, True), (steps[2:], logits)
        )


@pytest.mark.parametrize("scheduler_first", [False, True])
def test_accelerate_steps_its_scheduler_once_and_saves_dense_weights(mesh, scheduler_first, tmp_path):
    ours, dense = pair(mesh, "gpt2", tie_word_embeddings=False)
    with launched(gpu_branch=True):
        accelerator, optimizer = accelerator_for(1), adam(ours)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 8)
        if scheduler_first:
            optimizer, scheduler = accelerator.prepare(optimizer, scheduler)
            accelerator.prepare(ours)
        else:
            _, optimizer, scheduler = accelerator.prepare(ours, optimizer, scheduler)
        for step in range(1, 9):
            optimizer.step()
            scheduler.step()
            assert scheduler.get_last_lr() == pytest.approx([1e-2 * (1 - step / 8)])
        if dist.get_rank() == 3:
            accelerator.set_trigger()
        assert accelerator.check_trigger()
        accelerator.save_model(ours, tmp_path)
        accelerator.wait_for_everyone()
    assert_close(load_file(tmp_path / "model.safetensors", DEVICE), dict(dense.state_dict()))


def test_data_parallel_wrappers_over_the_groups_own_ranks_name_the_remedy(mesh):
    for gpu_branch in (False, True):
        ours, dense = pair(mesh, "llama")
        with launched(gpu_branch):
            accelerator = accelerate.Accelerator(cpu=DEVICE == "cpu")
            accelerator.prepare(DataLoader(IDS))  # which gives each rank other batches
            for prepare in (accelerator.prepare, accelerator.prepare_model):
                with pytest.raises(ValueError, match=r"before its data loaders.*tp_size=4, dp_shard_size=1"):
                    prepare(ours)
            assert accelerator.prepare_model(ours, evaluation_mode=True) is ours
    with pytest.raises(ValueError, match=r"DistributedDataParallel cannot.*fully_shard"):
        DistributedDataParallel(ours)
    for module, options in [(ours.model.layers[0], {}), (ours, dict(mesh=mesh)), (tp.ParallelMLP(8, mesh=mesh), {})]:
        with pytest.raises(ValueError, match=r"ranks \[0, 1, 2, 3\].*fully_shard\(module, mesh=mesh\['dp'\]\)"):
            fully_shard(module, **options)
    assert_step_as_dense(ours, dense, batch())


def lightning_run(start, folder, groups=None, resume=None, one_file=False):
    """Each step's loss and gradient norm, each epoch's validation loss, and the model. It is dense with no `groups`."""
    import lightning
    from lightning.pytorch.plugins.environments import TorchElasticEnvironment

    steps, validated = [], []

    class Tuning(lightning.LightningModule):
        def configure_model(self):
            if not self._modules:
                self.model = copy.deepcopy(start)
                if groups:
                    tp.parallelize(self.model, self.device_mesh["tensor_parallel"])
                if groups == 2:
                    with_fsdp(self.model, self.device_mesh["data_parallel"])

        def training_step(self, ids):
            loss = self.model(ids, labels=ids).loss
            steps.append(self.trainer.strategy.reduce(loss.detach().clone()).item())
            return loss

        def on_before_optimizer_step(self, optimizer):
            steps.append(torch.nn.utils.get_total_norm([p.grad for p in self.parameters()]).item())

        def validation_step(self, ids):
            self.log("held_out", self.model(ids, labels=ids).loss, sync_dist=True)

        def on_validation_end(self):
            validated.append(self.trainer.callback_metrics["held_out"].item())

        def configure_optimizers(self):
            return adam(self)

    spread = {}
    if groups:
        strategy = lightning.pytorch.strategies.ModelParallelStrategy(groups, 4 // groups, not one_file)
        spread = dict(strategy=strategy, devices=4, plugins=TorchElasticEnvironment())
    saving = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    trainer = lightning.Trainer(
        accelerator=DEVICE, max_epochs=2, accumulate_grad_batches=2, gradient_clip_val=0.5, callbacks=saving,
        logger=False, enable_progress_bar=False, num_sanity_val_steps=0, use_distributed_sampler=False,
        **dict(devices=1) | spread,
    )  # fmt: skip
    mine = IDS[dist.get_rank() // 2 :: 2] if groups == 2 else IDS
    loaders = (DataLoader(rows, 4 // (groups or 1)) for rows in (mine, mine[: len(mine) // 2]))
    trainer.fit(module := Tuning(), *loaders, ckpt_path=resume, weights_only=True)
    return steps, validated, dict(tp.full_state_dict(module.model))


@pytest.mark.parametrize(("family", "groups", "one_file"), [("llama", 1, False), ("gpt2", 2, False), ("gpt2", 1, True)])
@pytest.mark.long
def test_lightning_trains_validates_saves_and_resumes(mesh, family, groups, one_file, tmp_path):
    pytest.importorskip("lightning")
    start = build(family)
    with alone():
        steps, validated, weights = lightning_run(start, tmp_path / f"dense{mesh.get_rank()}")
    with launched():
        assert_close(lightning_run(start, tmp_path, groups, one_file=one_file), (steps, validated, weights))
        blank = build(family)
        resumed = lightning_run(blank, tmp_path / "again", 3 - groups, tmp_path / "epoch=0.ckpt", one_file)
    assert_close(resumed, (steps[6:], validated[1:], weights))
