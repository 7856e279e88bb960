"""TRL's preference and reinforcement trainers, given a sharded model, against the dense one alone."""

import copy

import pytest
import torch
import torch.distributed as dist

import tp_triton as tp
from tests.support.models import VOCAB, adapted, assert_close, build, save_dense, sharded_names, transformers
from tests.support.ranks import DEVICE
from tests.support.trainers import as_dense, launched, on_all_ranks, shard

peft, trl = pytest.importorskip("peft"), pytest.importorskip("trl")
pytestmark = on_all_ranks
TIMES = ("runtime", "per_second", "_time", "flos")


def tokenizer():
    import tokenizers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(word): word for word in range(VOCAB)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="1")


def dataset(name, count, seed):
    import datasets

    generator = torch.Generator().manual_seed(seed)

    def text(length):
        return "".join(f" {word}" for word in torch.randint(2, VOCAB, (length,), generator=generator).tolist()) + " "

    def row(place):
        prompt = dict(prompt=text(2 + place % 3))
        if name == "SFT":
            return prompt | dict(completion=text(2 + place % 2))
        if name == "KTO":
            return prompt | dict(completion=text(2 + place % 2), label=place % 3 == 0)
        return prompt if name in ("GRPO", "RLOO") else prompt | dict(chosen=text(3), rejected=text(2 + place % 2))

    return datasets.Dataset.from_list([row(place) for place in range(count)])


def reward(completion_ids, **_):
    return [sum(ids) % 7 / 7 for ids in completion_ids]


def config_for(name, folder, groups=1, **changes):
    options = dict(
        per_device_train_batch_size=4 // groups, per_device_eval_batch_size=4 // groups, gradient_accumulation_steps=2,
        max_steps=2, learning_rate=1e-2, adam_epsilon=1e-3, logging_steps=1, save_strategy="no", report_to="none",
        use_cpu=DEVICE == "cpu", disable_tqdm=True, bf16=False,
    )  # fmt: skip
    if name in ("GRPO", "RLOO"):
        options |= dict(num_generations=4, max_completion_length=4, pad_to_multiple_of=None, beta=0.1)
    return getattr(trl, f"{name}Config")(str(folder), **options | changes)


def trainer_for(name, model, config, kind=None, held_out=4, **extra):
    extra |= dict(reward_funcs=reward) if name in ("GRPO", "RLOO") else {}
    return (kind or getattr(trl, f"{name}Trainer"))(
        model=model, args=config, train_dataset=dataset(name, 16, 0), eval_dataset=dataset(name, held_out, 1),
        processing_class=tokenizer(), **extra,
    )  # fmt: skip


def results(trainer, resume=None):
    """All that it logs in training and evaluation, and the weights."""
    trainer.train(resume)
    trainer.evaluate()
    logs = [
        {key: value for key, value in entry.items() if not any(word in key for word in TIMES)}
        for entry in trainer.state.log_history
    ]
    logs[0].pop("rewards/accuracies", None)  # the model is still its reference, so rounding decides each comparison
    return logs, {key: value.cpu() for key, value in tp.full_state_dict(trainer.model).items()}


def stored(mesh, folder, family="llama", task=None, **changes):
    """TRL loads its reference model from the folder that the model came from."""
    save_dense(model := build(family, task, num_hidden_layers=1, **changes), folder / "start", mesh)
    return lambda: type(model).from_pretrained(folder / "start").to(DEVICE)


@pytest.mark.parametrize(
    ("name", "groups", "options"),
    [
        ("GRPO", 1, dict(scale_rewards="batch", num_iterations=2, max_steps=3, top_entropy_quantile=0.5)),
        ("GRPO", 1, dict(generation_batch_size=32, loss_type="grpo", sync_ref_model=True, ref_model_sync_steps=1)),
        ("RLOO", 1, dict(steps_per_generation=1, normalize_advantages=True)),
        ("DPO", 1, dict(precompute_ref_log_probs=True)),
        ("DPO", 2, dict(precompute_ref_log_probs=True)),
        ("DPO", 2, dict(sync_ref_model=True, ref_model_sync_steps=1)),
        ("KTO", 1, dict(precompute_ref_log_probs=True)),
        ("Reward", 2, dict(center_rewards_coefficient=0.1)),
        ("SFT", 1, dict(packing=True, max_length=12)),
        ("KTO", 1, dict(lora=True)),
        ("DPO", 1, dict(peft_config=dict(modules_to_save=["lm_head"]))),
        ("GRPO", 1, dict(peft_config=dict(use_dora=True))),
        ("DPO", 2, dict(lora=True, precompute_ref_log_probs=True)),
        ("Reward", 1, dict(lora=True)),
    ],
)
@pytest.mark.long
def test_logs_and_weights_are_the_dense_trainers(mesh, name, groups, options, tmp_path):
    """With two groups, the 6 held-out samples leave a batch over."""
    head = dict(task="SequenceClassification", num_labels=1) if name == "Reward" else {}
    start, held_out = stored(mesh, tmp_path, **head)(), 2 + 2 * groups
    if lora := options.pop("lora", False):  # TRL then copies the adapter, as its reference
        start = adapted(start, task_type="SEQ_CLS" if head else "CAUSAL_LM")

    adapter = options.pop("peft_config", None)

    def run(model, groups):
        torch.manual_seed(0)
        extra = dict(peft_config=peft.LoraConfig(target_modules="all-linear", **adapter)) if adapter else {}
        trainer = trainer_for(name, model, config_for(name, tmp_path, groups, **options), held_out=held_out, **extra)
        if getattr(trainer, "ref_model", None) is not None:
            assert sharded_names(trainer.ref_model) == sharded_names(model) or groups > 1
            assert bool(sharded_names(trainer.ref_model)) == dist.is_initialized()
        return results(trainer)

    expected = as_dense(lambda: run(copy.deepcopy(start), 1))
    with launched():
        model = shard(start, mesh, groups) if groups > 1 else tp.from_pretrained(tmp_path / "start", mesh)
        if lora and groups == 1:
            model = adapted(model, task_type=start.peft_config["default"].task_type)
            model.load_state_dict(start.state_dict())
        assert_close(run(model, groups), expected)


@pytest.mark.parametrize("lora", [False, True])
def test_grpo_spreads_a_prompts_completions_over_two_groups(mesh, lora, tmp_path):
    """Each group draws its own samples, so here the completions are the likeliest, but for a first token by row."""

    class Predictable(trl.GRPOTrainer):
        def _generate_single_turn(self, *args, **kwargs):
            completions, *rest = super()._generate_single_turn(*args, **kwargs)
            first = self.accelerator.process_index * len(completions)
            return [[2 + first + row, *ids[1:]] for row, ids in enumerate(completions)], *rest

    start = stored(mesh, tmp_path)()
    start = adapted(start, task_type="CAUSAL_LM") if lora else start
    options = dict(top_k=1, gradient_accumulation_steps=1, scale_rewards="batch")
    options |= dict(num_generations_eval=2)  # so that the third held-out prompt is left over

    def run(model, groups):
        trainer = trainer_for("GRPO", model, config_for("GRPO", tmp_path, groups, **options), Predictable, 3)
        assert torch.initial_seed() == trainer.args.seed + dist.get_rank() // 2
        if groups == 1:  # or accelerate would weigh the last batch's loss by 3 prompts, though it has 2 rows of 6
            trainer.eval_dataset.total_dataset_length = 6
        return results(trainer)

    expected = as_dense(lambda: run(copy.deepcopy(start), 1))
    with launched():
        assert_close(run(shard(start, mesh, 2), 2), expected)


@pytest.mark.long
def test_grpo_resumes_its_samples_its_adapters_and_its_entropy_coefficient(mesh, tmp_path):
    """Each run draws a new adapter, so the checkpoint must also restore the reference's copy."""
    load = stored(mesh, tmp_path, "gpt2")
    options = dict(use_adaptive_entropy=True, entropy_target=9.0, save_strategy="steps", save_steps=1)

    def run(folder, resume=None):
        model = tp.parallelize(adapted(load(), task_type="CAUSAL_LM"), mesh, sequence_parallel=True)
        logs, weights = results(trainer_for("GRPO", model, config_for("GRPO", folder, **options)), resume)
        return logs[1], weights

    with launched():
        unbroken = run(tmp_path)
        assert_close(run(tmp_path / "again", str(tmp_path / "checkpoint-1")), unbroken)


def test_what_trl_would_get_wrong_is_refused(mesh, tmp_path):
    model = tp.parallelize(build("gpt2", num_hidden_layers=1), mesh)
    with launched():
        for options, cause in [
            (dict(use_vllm=True), "use_vllm=True does not work"),
            (dict(cast_lm_head_to_fp32=True), "cast_lm_head_to_fp32=True does not work"),
            (dict(num_generations=16), "generation batch of 8 must be divisible by a prompt's 16"),
        ]:
            with pytest.raises(ValueError, match=cause):
                trainer_for("GRPO", model, config_for("GRPO", tmp_path, **options))
        early = config_for("GRPO", tmp_path, steps_per_generation=4)
        del early.tp_steps_were_derived  # as if it were made before tp_triton was imported
        with pytest.raises(ValueError, match="import tp_triton before making it"):
            trainer_for("GRPO", model, early)
