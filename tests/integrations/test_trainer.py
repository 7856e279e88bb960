"""Stock `transformers.Trainer` and TRL's `SFTTrainer`, given a sharded model, against the dense one alone."""

import copy
import json
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

import tp_triton as tp
from tests.released import write_trainer
from tests.support.models import VOCAB, assert_close, batch, build, grid, transformers
from tests.support.ranks import DEVICE
from tests.support.trainers import accelerate, alone, as_dense, launched, on_all_ranks, samples, shard, with_fsdp

peft = pytest.importorskip("peft")
pytestmark = on_all_ranks
TRAIN, HELD_OUT = samples(24), samples(7, seed=1)
TIMES = ("runtime", "per_second", "preparation_time")


def arguments(folder, groups=1, kind=transformers.TrainingArguments, **changes):
    """A step takes 8 samples, in two parts. The eps is large for the reason that `models.adam` gives."""
    options = dict(
        per_device_train_batch_size=4 // groups, per_device_eval_batch_size=4 // groups, gradient_accumulation_steps=2,
        max_steps=4, learning_rate=1e-2, adam_epsilon=1e-3, weight_decay=0.1, max_grad_norm=0.5, logging_steps=1,
        save_steps=2, use_cpu=DEVICE == "cpu", report_to="none", disable_tqdm=True, bf16=False,
        include_num_input_tokens_seen="all",
    )  # fmt: skip
    return kind(str(folder), **options | changes)


def trainer_for(model, folder, groups=1, data=TRAIN, collator=None, **changes):
    return transformers.Trainer(model, arguments(folder, groups, **changes), collator, data, HELD_OUT)


def sft_trainer_for(model, folder, groups=1, **changes):
    import datasets
    import tokenizers
    import trl

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(word): word for word in range(VOCAB)}, "0"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="1")
    train, held_out = (
        datasets.Dataset.from_list([dict(input_ids=row["input_ids"][: 7 - i % 2]) for i, row in enumerate(rows)])
        for rows in (TRAIN, samples(8, seed=1))
    )
    args = arguments(folder, groups, trl.SFTConfig, include_num_input_tokens_seen="no", **changes)
    return trl.SFTTrainer(model, args, train_dataset=train, eval_dataset=held_out, processing_class=tokenizer)


def untimed(metrics):
    return {name: value for name, value in metrics.items() if not any(word in name for word in TIMES)}


def history(trainer, resume=None):
    """Each step's loss, gradient norm, learning rate and token count."""
    trainer.train(resume and str(resume))
    return [untimed(entry) for entry in trainer.state.log_history if "loss" in entry]


def own(tmp_path):
    return tmp_path / f"dense{dist.get_rank()}"


def adapted(model, targets="all-linear"):
    config = peft.LoraConfig(r=3, target_modules=targets, init_lora_weights=False, task_type="CAUSAL_LM")
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize(
    ("family", "groups", "gpu_branch"), [("llama", 1, False), ("gpt2", 1, True), ("llama", 2, True)]
)
@pytest.mark.long
def test_evaluates_predicts_trains_saves_and_resumes_as_dense(mesh, family, groups, gpu_branch, tmp_path):
    """Llama's 9 heads leave one of 4 ranks none. The last batch of the 7 held-out samples is short."""
    start = build(family)
    with alone():
        dense = trainer_for(copy.deepcopy(start), own(tmp_path))
        predicted, steps, evaluated = dense.predict(HELD_OUT), history(dense), dense.evaluate(HELD_OUT[:4])
    with launched(gpu_branch):
        ours = trainer_for(shard(copy.deepcopy(start), mesh, groups), tmp_path, groups, gradient_checkpointing=True)
        mine = ours.predict(HELD_OUT)
        assert_close((mine.predictions, mine.label_ids), (predicted.predictions, predicted.label_ids))
        assert_close(untimed(mine.metrics), untimed(predicted.metrics))
        assert_close(history(ours), steps)
        assert_close(untimed(ours.evaluate(HELD_OUT[:4])), untimed(evaluated))
        assert ours.state.total_flos == dense.state.total_flos
        ours.save_model(str(tmp_path / "final"))
        assert_close(type(start).from_pretrained(tmp_path / "final").to(DEVICE).state_dict(), dense.model.state_dict())
        configs = [
            json.loads((folder / "checkpoint-4/config.json").read_text()) for folder in (tmp_path, own(tmp_path))
        ]
        assert configs[0] == configs[1]

        other = 3 - groups  # a checkpoint resumes on any mesh
        resumed = trainer_for(shard(build(family), mesh, other), tmp_path / "again", other, save_strategy="no")
        assert_close(history(resumed, tmp_path / "checkpoint-2"), steps)
        assert_close(tp.full_state_dict(resumed.model), dict(dense.model.state_dict()))
    saved = [torch.load(folder / "checkpoint-2/optimizer.pt", "cpu") for folder in (tmp_path, own(tmp_path))]
    assert_close(saved[0]["state"], saved[1]["state"])


@pytest.mark.parametrize(
    ("make", "lora", "groups"),
    [(trainer_for, True, 1), (sft_trainer_for, False, 1), (sft_trainer_for, True, 2)],
)
@pytest.mark.long
def test_lora_and_sft_train_save_and_resume_as_dense(mesh, make, lora, groups, tmp_path):
    if make is sft_trainer_for:
        pytest.importorskip("trl")
    base = build("qwen3")
    start = adapted(copy.deepcopy(base)) if lora else base
    with alone():
        dense = make(copy.deepcopy(start), own(tmp_path))
        steps, evaluated = history(dense), dense.evaluate()
    with launched():
        ours = make(shard(copy.deepcopy(start), mesh, groups), tmp_path, groups)
        assert_close(history(ours), steps)
        assert_close(untimed(ours.evaluate()), untimed(evaluated))
        resumed = make(shard(copy.deepcopy(start), mesh, groups), tmp_path / "again", groups, save_strategy="no")
        assert_close([step["loss"] for step in history(resumed, tmp_path / "checkpoint-2")], [s["loss"] for s in steps])
    folder = tmp_path / "checkpoint-4"
    loaded = peft.PeftModel.from_pretrained(base, folder) if lora else type(base).from_pretrained(folder).to(DEVICE)
    assert_close(loaded(**batch()).logits, dense.model(**batch()).logits)


@pytest.mark.parametrize(
    ("make", "lora", "groups"),
    [(trainer_for, False, 1), (trainer_for, True, 2), (sft_trainer_for, False, 2), (sft_trainer_for, True, 1)],
)
@pytest.mark.long
def test_the_fused_loss_and_sequence_parallelism(mesh, make, lora, groups, tmp_path):
    if make is sft_trainer_for:
        pytest.importorskip("trl")
    start = adapted(build("qwen2")) if lora else build("qwen2")
    with alone():
        dense = make(copy.deepcopy(start), own(tmp_path), max_steps=2)
        steps, evaluated = history(dense), dense.evaluate()
    with launched(), tp.explain() as trace:
        ours = make(shard(start, mesh, groups, sequence_parallel=True, fused_loss=True), tmp_path, groups, max_steps=2)
        for mine, theirs in zip(history(ours), steps, strict=True):
            assert_close((mine["loss"], mine["grad_norm"]), (theirs["loss"], theirs["grad_norm"]))
        assert_close(ours.evaluate()["eval_loss"], evaluated["eval_loss"])
    assert_close(tp.full_state_dict(ours.model), dict(dense.model.state_dict()))
    assert "reduce_scatter" in {event.kind for event in trace.collectives}
    assert any("loss" in choice.layer for choice in trace.schedules) or make is sft_trainer_for  # which has its own


def stored_otherwise(family):
    """Of the families whose checkpoints have other names than their state dicts, or each expert apart."""
    return build(family, num_hidden_layers=1)  # Youtu's initialisation zeroes a row of an embedding that was loaded


@pytest.mark.parametrize(
    ("family", "targets", "groups"),
    [
        ("mixtral", None, 1),
        ("qwen3_moe", None, 2),
        ("gpt_neox", None, 1),
        ("youtu", None, 1),
        ("mixtral", ["q_proj", "o_proj"], 2),
    ],
)
def test_resuming_and_the_best_model_restore_every_weight(mesh, family, targets, groups, tmp_path):
    """Against the unbroken run, since the dense trainer loses these weights too."""
    start = adapted(stored_otherwise(family), targets) if targets else stored_otherwise(family)
    weights = {}

    class Remembers(transformers.TrainerCallback):
        def on_save(self, args, state, control, model, **_):
            weights[state.global_step] = copy.deepcopy(tp.full_state_dict(model))

    def run(folder, resume=None, **changes):
        trainer = trainer_for(shard(copy.deepcopy(start), mesh, groups), folder, groups, **changes)
        trainer.add_callback(Remembers)
        return history(trainer, resume), tp.full_state_dict(trainer.model)

    first_is_best = dict(eval_strategy="steps", eval_steps=2, metric_for_best_model="epoch", greater_is_better=False)
    with launched(), mock.patch.object(transformers.Trainer, "evaluate", with_epoch(transformers.Trainer.evaluate)):
        steps, best = run(tmp_path, load_best_model_at_end=True, **first_is_best)
        torch.testing.assert_close(best, weights[2], rtol=0, atol=0)
        resumed = run(tmp_path / "again", tmp_path / "checkpoint-2", save_strategy="no")
    assert_close(resumed, (steps, weights[4]))


def with_epoch(evaluate):
    return lambda self, **options: evaluate(self, **options) | dict(eval_epoch=self.state.epoch)


def test_a_checkpoint_of_the_last_release_resumes_whole(mesh, tmp_path):
    folder = Path(write_trainer.__file__).parent / "trainer"
    with launched():
        trainer = write_trainer.trainer_for(mesh, tmp_path, save_strategy="no")
        trainer.train(str(folder / "checkpoint-2"))
    assert_close(write_trainer.losses(trainer), json.loads((folder / "losses.json").read_text()))
    assert_close(tp.full_state_dict(trainer.model), load_file(folder / "expected.safetensors", DEVICE))


def test_a_trainer_that_is_written_for_data_parallelism(mesh, tmp_path):
    """It seeds by process, draws on one rank alone, and counts, sums and gathers in each of accelerate's ways."""
    from accelerate.utils import gather, gather_object, reduce, set_seed

    class Counting(transformers.Trainer):
        def __init__(self, *args):
            super().__init__(*args)
            set_seed(7, device_specific=True)
            self.seen = []

        def compute_loss(self, model, inputs, **_):
            ids, accelerator = inputs["input_ids"][torch.randperm(4)], self.accelerator
            rows = torch.tensor(len(ids), device=ids.device)
            with accelerator.split_between_processes([1, 2, 3]) as part:
                self.seen.append([
                    gather(ids).tolist(), gather_object(part), reduce(rows, "sum").item(), reduce(rows / 1).item(),
                    accelerator.gather_for_metrics(ids).tolist(), self.args.world_size, self.args.process_index,
                ])  # fmt: skip
            return model(ids, labels=ids).loss * accelerator.num_processes / accelerator.gather(rows).sum()

        def log(self, *args):
            if self.is_world_process_zero():
                torch.rand(1)
            super().log(*args)

    def run(model, folder):
        trainer = Counting(model, arguments(folder, max_steps=2), None, TRAIN)
        steps = history(trainer)
        assert (trainer.args.should_save, trainer.is_world_process_zero()) == (dist.get_rank() == 0,) * 2
        return steps, trainer.seen, sorted(path.name for path in (folder / "checkpoint-2").iterdir())

    start = build("gpt2", num_hidden_layers=1)
    steps, *rest = as_dense(lambda: run(copy.deepcopy(start), own(tmp_path)))
    with launched():
        mine, *my_rest = run(shard(copy.deepcopy(start), mesh), tmp_path)
        assert_close(mine, steps)
        assert my_rest == rest
        dense = transformers.Trainer(start, torch.load(tmp_path / "checkpoint-2/training_args.bin", weights_only=False))
        assert dense.accelerator.gather(torch.tensor([dist.get_rank()], device=DEVICE)).tolist() == [0, 1, 2, 3]


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows=TRAIN):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def test_two_groups_and_streams_that_do_not_divide(mesh, tmp_path):
    """The first group's file has two batches more than the second's. The dense trainer reads what both reach."""
    datasets = pytest.importorskip("datasets")

    def read(files):
        for rows in files:
            yield from rows

    def run(model, groups, data):
        trainer = trainer_for(model, tmp_path, groups, data, per_device_eval_batch_size=2, save_strategy="no")
        predicted = trainer.predict(Stream(HELD_OUT))
        return predicted.predictions, predicted.metrics["test_loss"], history(trainer)[0]

    start = build("gpt2", num_hidden_layers=1)
    expected = as_dense(lambda: run(copy.deepcopy(start), 1, Stream(TRAIN[:4] + TRAIN[8:12])))
    with launched():
        files = datasets.IterableDataset.from_generator(read, gen_kwargs=dict(files=[TRAIN[:8], TRAIN[8:12]]))
        assert_close(run(shard(start, mesh, 2), 2, files), expected)


def test_saving_on_the_first_rank_alone_raises_and_writes_nothing(mesh, tmp_path):
    with launched():
        trainer = trainer_for(shard(build("gpt2", num_hidden_layers=1), mesh), tmp_path)
        if trainer.is_world_process_zero():
            with (
                mock.patch("tp_triton.comm.meeting.FIRST_RANKS_PATIENCE_SECONDS", 0.1),
                pytest.raises(RuntimeError, match=r"ranks \[1, 2, 3\] did not call.*on every rank"),
            ):
                trainer.save_model()
            assert not list(tmp_path.iterdir())
        dist.barrier()
        trainer.save_model()
        assert (tmp_path / "model.safetensors").is_file()


def masking(rows):
    inputs = transformers.default_data_collator(rows)
    return inputs | dict(labels=inputs["labels"].masked_fill(torch.rand(len(rows), 7) < 0.3, -100))


@pytest.mark.parametrize(
    "options",
    [
        dict(data=Stream()),
        dict(collator=masking, dataloader_num_workers=1, dataloader_multiprocessing_context="fork"),
        dict(eval_strategy="steps", eval_steps=1, save_steps=1, load_best_model_at_end=True, greater_is_better=True),
        dict(label_smoothing_factor=0.1, neftune_noise_alpha=5, max_grad_norm=0.0),
        dict(average_tokens_across_devices=False, train_sampling_strategy="batch_rebalance"),
        *[
            dict(optim=name, learning_rate=1e-3, optim_args="eps=0.001")
            for name in ("adamw_torch", "sgd", "adagrad", "rmsprop")
        ],
    ],
    ids=["stream", "workers", "best", "noise", "rebalance", "adamw", "sgd", "adagrad", "rmsprop"],
)
def test_training_arguments(mesh, options, tmp_path):
    start, options = build("gpt2", num_hidden_layers=1), options | dict(max_steps=2)
    with alone():
        steps = history(dense := trainer_for(copy.deepcopy(start), own(tmp_path), **options))
    with launched():
        assert_close(history(ours := trainer_for(shard(start, mesh), tmp_path, **options)), steps)
    assert_close(tp.full_state_dict(ours.model), dict(dense.model.state_dict()))


class Regression(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(VOCAB, 8)
        self.mlp = nn.Sequential(nn.Linear(8, 10), nn.ReLU(), nn.Linear(10, 8))

    def forward(self, input_ids, labels):
        return dict(loss=(self.mlp(self.tokens(input_ids)).sum(-1) - labels / 100).square().mean())


def test_a_model_of_ones_own(mesh, tmp_path):
    start, plan = Regression().to(DEVICE), {"tokens": "embedding", "mlp": "mlp"}
    with alone():
        steps = history(trainer_for(copy.deepcopy(start), own(tmp_path)))
    with launched():
        assert_close(history(trainer_for(shard(start, mesh, plan=plan), tmp_path)), steps)
        resumed = trainer_for(shard(Regression(), mesh, plan=plan), tmp_path / "again")
        assert_close(history(resumed, tmp_path / "checkpoint-2"), steps)


def test_groups_of_one_rank(mesh, tmp_path):
    start, whole = build("gpt2"), DeviceMesh(DEVICE, torch.arange(4).view(4, 1), mesh_dim_names=("dp", "tp"))
    with alone():
        steps = history(trainer_for(copy.deepcopy(start), own(tmp_path), max_steps=2))
        assert_close(history(trainer_for(shard(copy.deepcopy(start), None), own(tmp_path), max_steps=2)), steps)
    with launched():
        model = with_fsdp(tp.parallelize(start, whole["tp"]), whole["dp"])
        assert_close(history(trainer_for(model, tmp_path, 4, max_steps=2)), steps)


def test_with_no_launcher_a_trainer_takes_one_of_several_gpus(tmp_path):
    with alone():
        args = arguments(tmp_path)
        args._n_gpu = 8
        with pytest.warns(UserWarning, match="one of the 8 GPUs") as caught:
            trainer = transformers.Trainer(tp.parallelize(build("gpt2"), None), args)
        assert caught.pop(UserWarning).filename == __file__
        assert trainer._wrap_model(trainer.model) is trainer.model and args.train_batch_size == 4


def summed(tokens):
    if dist.get_world_size() > 1:
        dist.all_reduce(tokens)


class SumsOverRanks(transformers.Trainer):
    def count(self, counts):
        return [summed(tokens) for tokens in counts]


class AveragesOverRanks(transformers.Trainer):
    def mean(self, loss):
        dist.all_reduce(loss)
        return loss / dist.get_world_size()


def test_what_would_train_wrongly_is_refused_and_no_class_is_patched(mesh, tmp_path):
    classes = transformers.Trainer, accelerate.Accelerator
    model, config = shard(build("gpt2"), mesh), accelerate.ParallelismConfig(tp_size=2, dp_shard_size=2)
    with_plain_head = copy.deepcopy(model)
    with_plain_head.lm_head = nn.Linear(32, VOCAB)
    with launched(gpu_branch=True):
        before = [dict(vars(kind)) for kind in classes]
        for sharded, options, cause in [
            (model, dict(fsdp=True), "fsdp does not work.*fully_shard"),
            (model, dict(optim="adafactor"), "optim='adafactor'.*adamw_torch"),
            (model, dict(save_on_each_node=True), "save_on_each_node"),
            (model, dict(accelerator_config=dict(dispatch_batches=True)), "dispatch_batches"),
            (model, dict(parallelism_config=config), r"(?s)sharded over 4 ranks.*tp_size=4"),
            (shard(build("gpt2"), grid("tp", "dp")["tp"]), {}, "the mesh's last"),
            (with_plain_head, {}, "lm_head.weight is a DTensor neither.*before parallelize"),
        ]:
            with pytest.raises(ValueError, match=cause):
                trainer_for(sharded, tmp_path, **options).train()
        with pytest.raises(ValueError, match="not model_init"):
            transformers.Trainer(args=arguments(tmp_path), model_init=lambda: model, train_dataset=TRAIN).train()
        with pytest.raises(ValueError, match=r"SumsOverRanks.count sums.*in summed.*accelerator.reduce"):
            SumsOverRanks(model, arguments(tmp_path))
        assert AveragesOverRanks(model, arguments(tmp_path)).mean(torch.ones(1, device=DEVICE)) == 1
        assert type(trainer_for(build("gpt2"), tmp_path)) is transformers.Trainer
        assert before == [dict(vars(kind)) for kind in classes]
