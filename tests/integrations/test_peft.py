"""peft's own calls on a model that is already sharded, against the same calls on the dense model."""

import copy
import dataclasses
import json
import weakref
from collections import OrderedDict
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

import tp_triton as tp
from tests.support.helpers import assert_equal, assert_same_on_all_ranks, mlp_pair
from tests.support.models import (
    VOCAB,
    adam,
    adapted,
    as_loaded,
    assert_close,
    assert_step_as_dense,
    batch,
    build,
    gradients,
    grid,
    pair,
    save_dense,
    sharded_names,
    train,
    wait,
)
from tests.support.ranks import DEVICE
from tests.support.trainers import with_fsdp
from tp_triton.models import gathered

peft = pytest.importorskip("peft")
pytestmark = [pytest.mark.fallback, pytest.mark.filterwarnings("ignore:::peft")]

LINEAR = ["q_proj", "k_proj", "o_proj", "up_proj", "down_proj"]
# On 2 ranks, Llama's 9 heads do not divide, and its embedding is tied. Qwen2's 4 do, and have biases.
CASES = {
    "dora and an embedding's": ("llama", dict(use_dora=True, target_modules=[*LINEAR, "embed_tokens", "lm_head"])),
    "plain": ("llama", {}),
    "rslora, biases and patterns": ("qwen2", dict(use_rslora=True, bias="all", rank_pattern={"v_proj": 5})),
    "dora with biases": ("qwen2", dict(use_dora=True, bias="all")),
    "dora with replicated keys": ("mistral", dict(use_dora=True)),
    "dora on one layer for Q, K and V": ("gpt2", dict(use_dora=True)),
    "dora on packed weights": ("phi3", dict(use_dora=True)),
    "dora on latent attention": ("deepseek_v3", dict(use_dora=True, target_modules=r".*attn\..*_proj(_with_mqa)?")),
    "dora on a convolution": ("vit", dict(use_dora=True, target_modules=r".*(projection|fc1|intermediate.dense)")),
    "a shared expert's gate": ("qwen2_moe", dict(target_modules=["shared_expert_gate", "q_proj"])),
    "a scaled embedding": ("gemma2", dict(target_modules=["embed_tokens", "v_proj"])),
    "copies, untied": ("qwen2", dict(modules_to_save=["embed_tokens", "lm_head", "norm"])),
    "a copy that unties": ("llama", dict(modules_to_save=["lm_head"])),
    "tied copies": ("llama", dict(modules_to_save=["embed_tokens"], ensure_weight_tying=True)),
    "tokens, tied": ("llama", dict(trainable_token_indices=[0, 5, 130, 66])),
    "tokens of one rank": ("qwen2", dict(trainable_token_indices=dict(embed_tokens=[93, 101], lm_head=[3]))),
    "pissa": ("llama", dict(init_lora_weights="pissa")),
}


def seeded(function, *args, **kwargs):
    torch.manual_seed(7)
    return function(*args, **kwargs)


def base_model(family):
    return as_loaded(family).to(DEVICE) if family in ("phi3", "deepseek_v3", "qwen2_moe") else build(family)


def assert_same_state(ours, dense):
    assert_close(tp.full_state_dict(ours), dict(dense.state_dict()))
    assert [(name, p.requires_grad) for name, p in ours.named_parameters()] == [
        (name, p.requires_grad) for name, p in dense.named_parameters()
    ]


def assert_same_logits(ours, dense, family="llama"):
    with torch.no_grad():
        assert_close(ours(**batch(family)).logits, dense(**batch(family)).logits)


def explained(model):
    with tp.explain() as found:
        model(**batch())
    return found


@pytest.mark.parametrize("case", CASES)
def test_an_adapter_is_made_trained_saved_loaded_and_merged_as_on_the_dense_model(mesh, case, tmp_path):
    family, options = CASES[case]
    base = base_model(family)
    dense = seeded(adapted, copy.deepcopy(base), **options)
    ours = seeded(adapted, tp.parallelize(copy.deepcopy(base), mesh), **options)
    early = tp.parallelize(copy.deepcopy(dense), mesh)
    assert_same_state(ours, dense)
    assert (sharded := sharded_names(ours)) == sharded_names(early)
    for name, parameter in ours.named_parameters():
        assert name in sharded or parameter.dim() == 1 or len(parameter) != VOCAB
    assert_step_as_dense(early, copy.deepcopy(dense), batch(family))
    assert_step_as_dense(ours, dense, batch(family))
    for model in (ours, dense):
        train(model, adam(model), [1], family)

    ours.save_pretrained(tmp_path / "ours")
    save_dense(dense, tmp_path / "theirs", mesh)
    assert_close(*(load_file(tmp_path / name / "adapter_model.safetensors") for name in ("ours", "theirs")))
    assert_close(
        peft.get_peft_model_state_dict(ours), {k: v.cpu() for k, v in peft.get_peft_model_state_dict(dense).items()}
    )
    mine, theirs = (json.loads((tmp_path / name / "adapter_config.json").read_text()) for name in ("ours", "theirs"))
    assert mine | {"target_modules": 0} == theirs | {"target_modules": 0}
    assert_same_logits(peft.PeftModel.from_pretrained(tp.parallelize(base, mesh), tmp_path / "theirs"), dense, family)

    for step in ("merge_adapter", "unmerge_adapter", "merge_adapter"):
        for model in (ours, dense):
            getattr(model, step)()
        assert_same_state(ours, dense)
        assert_same_logits(ours, dense, family)
    dense.unmerge_adapter()  # peft would do that layer by layer in the next call, which is too late for a tied head
    with ours.disable_adapter(), dense.disable_adapter():
        assert_same_logits(ours, dense, family)
    ours, dense = ours.merge_and_unload(), dense.merge_and_unload()
    assert_same_state(ours, dense)
    assert_step_as_dense(ours.requires_grad_(), dense.requires_grad_(), batch(family))
    assert ours.config.to_dict() == dense.config.to_dict()
    ours.save_pretrained(tmp_path / "merged")
    assert_same_logits(type(dense).from_pretrained(tmp_path / "merged").to(DEVICE), dense, family)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
def test_dora_on_a_rank_with_no_heads_under_sequence_parallelism_and_with_dropout(mesh, family):
    """A rate that drops nothing still takes DoRA's other path."""
    ours, dense = pair(mesh, family, options=dict(sequence_parallel=True))
    ours, dense = (
        seeded(adapted, model, use_dora=True, bias="all", lora_dropout=1e-12).train() for model in (ours, dense)
    )
    assert_step_as_dense(ours, dense, batch())


def test_layers_stay_blocks_while_adapters_come_and_go(mesh, tmp_path):
    ours, dense = pair(mesh, "llama", options=dict(sequence_parallel=True, fused_loss=True))
    plain = str(explained(ours.train()))
    ours, dense = (
        seeded(adapted, model, target_modules=["q_proj"], modules_to_save=["lm_head"]) for model in (ours, dense)
    )
    assert not explained(ours.train()).unfused
    second = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    for model in (ours.eval(), dense):
        seeded(model.add_adapter, "second", copy.deepcopy(second))
        model.set_adapter("second")
    assert_same_state(ours, dense)
    assert_step_as_dense(ours, dense, batch())
    ours.save_pretrained(tmp_path, selected_adapters=["second"])
    assert not (tmp_path / "adapter_config.json").exists()
    for model in (ours, dense):
        model.load_adapter(tmp_path / "second", "third", low_cpu_mem_usage=True, ignore_mismatched_sizes=True)
        model.set_adapter("third")
        model.delete_adapter("second")
    assert_same_state(ours, dense)
    assert_same_logits(ours, dense)
    assert str(explained(ours.unload().requires_grad_().train())) == plain


def test_adapters_with_dora_run_together_only_in_the_order_of_their_names(mesh):
    ours, dense = (seeded(adapted, model, use_dora=True) for model in pair(mesh, "qwen2"))
    for model in (ours, dense):
        train(model, adam(model), [1])  # until then, DoRA scales by one
        seeded(model.add_adapter, "second", peft.LoraConfig(target_modules=LINEAR, init_lora_weights=False))
    for model in (ours, dense):
        model.base_model.set_adapter(["second", "default"])
    reversed_logits = dense(**batch()).logits
    with pytest.raises(ValueError, match=r"list them as \['default', 'second'\]"):
        ours(**batch())
    for model in (ours, dense):
        model.base_model.set_adapter(["default", "second"])
    assert_same_logits(ours, dense)
    assert (dense(**batch()).logits - reversed_logits).abs().max() > 1e-3


def test_transformers_own_methods_add_save_and_load_an_adapter(mesh, tmp_path):
    (ours, dense), config = pair(mesh, "llama"), peft.LoraConfig(target_modules=LINEAR, init_lora_weights=False)
    fresh = copy.deepcopy(ours)
    for model in (ours, dense):
        seeded(model.add_adapter, copy.deepcopy(config))
    assert_step_as_dense(ours, dense, batch())
    ours.save_pretrained(tmp_path)
    fresh.load_adapter(str(tmp_path))
    assert_same_logits(fresh, dense)


def test_ranks_that_are_seeded_apart_get_the_first_ones_adapter_in_fp32(mesh):
    ours, dense = (model.bfloat16() for model in pair(mesh, "llama"))
    torch.manual_seed(7 + mesh.get_local_rank())
    options = dict(target_modules=[*LINEAR, "embed_tokens"], lora_dropout=0.5, init_lora_weights=True)
    ours = adapted(ours, **options).train()
    assert_equal(tp.full_state_dict(ours), dict(seeded(adapted, dense, **options).state_dict()))
    train(ours, adam(ours), range(2))
    for value in tp.full_state_dict(ours).values():
        assert_same_on_all_ranks(value, mesh)


def test_merging_holds_one_layer_at_a_time_and_a_broken_adapter_raises_on_every_rank(mesh):
    model, alive, held, whole = adapted(pair(mesh, "qwen2")[0]), weakref.WeakSet(), [], gathered.whole

    def watched(*arguments):
        alive.add((tensor := whole(*arguments)).untyped_storage())
        held.append(sum(storage.nbytes() for storage in alive))
        return tensor

    with mock.patch.object(gathered, "whole", watched):
        model.merge_adapter()
    assert 38 * 32 * 4 < max(held) < 1.5 * 38 * 32 * 4
    model.unmerge_adapter()
    with torch.no_grad():
        model.get_submodule("base_model.model.model.layers.0.self_attn.q_proj.lora_B.default").weight[-1] = torch.nan
    before = tp.full_state_dict(model)
    with pytest.raises(ValueError, match="NaNs detected"):
        model.merge_adapter(safe_merge=True)
    torch.testing.assert_close(tp.full_state_dict(model), before, rtol=0, atol=0, equal_nan=True)


@pytest.mark.ranks(4)
@pytest.mark.long
def test_under_fsdp2_an_adapter_is_added_and_merged(mesh):
    whole = grid("dp", "tp")
    ours, dense = pair(whole["tp"], "llama")
    with_fsdp(ours, whole["dp"])(**batch())
    ours, dense = (seeded(adapted, model, modules_to_save=["lm_head"]) for model in (ours, dense))
    assert_step_as_dense(ours, dense, batch())
    assert_same_logits(ours.merge_and_unload(), dense.merge_and_unload())


def test_our_own_layers_take_an_adapter(mesh):
    config = peft.LoraConfig(target_modules=["fc1", "fc2"], init_lora_weights=False)
    dense = torch.nn.Sequential(
        OrderedDict(fc1=torch.nn.Linear(8, 11), act=torch.nn.GELU(), fc2=torch.nn.Linear(11, 8))
    )
    ours, x = tp.ParallelMLP.from_dense(dense.to(DEVICE).fc1, dense.fc2, mesh), torch.randn(4, 8, device=DEVICE)
    ours, dense = (seeded(peft.get_peft_model, model, copy.deepcopy(config)) for model in (ours, dense))
    for model in (ours, dense):
        model(x).square().mean().backward()
    assert_close(gradients(ours), gradients(dense))


def test_what_a_sharded_model_cannot_have_is_refused_before_it_is_changed(mesh, tmp_path):
    @dataclasses.dataclass
    class Newer(peft.LoraConfig):
        use_novelty: bool = False

    model = pair(mesh, "llama")[0]
    modules = list(model.modules())
    for config, cause in [
        (Newer(use_novelty=True), "use_novelty=True, which a sharded model does not support"),
        (peft.LoraConfig(alora_invocation_tokens=[3], task_type="CAUSAL_LM"), "alora_invocation_tokens"),
        (peft.LoraConfig(layer_replication=[(0, 2), (1, 2)]), "needs the dense model"),
        (peft.LoraConfig(init_lora_weights="mica"), "mica"),
        (peft.LoraConfig(target_modules=["embed_tokens"], ensure_weight_tying=True), "ensure_weight_tying"),
        (peft.LoraConfig(modules_to_save=["o_proj"]), "modules_to_save cannot copy"),
        (peft.LoraConfig(trainable_token_indices=dict(up_proj=[1])), "an embedding or a head"),
        (peft.LoraConfig(trainable_token_indices=[3, -1]), "a negative id"),
        (peft.IA3Config(), "IA3Config: only LoRA"),
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "PromptTuningConfig: only LoRA"),
    ]:
        with pytest.raises(ValueError, match=cause):
            peft.get_peft_model(model, config)
        assert list(model.modules()) == modules and all(parameter.requires_grad for parameter in model.parameters())
    for dense, cause in [
        (peft.get_peft_model(build("llama"), Newer(use_novelty=True)), "use_novelty"),
        (peft.get_peft_model(build("llama"), peft.IA3Config()), "IA3Config"),
    ]:
        with pytest.raises(ValueError, match=cause):
            tp.parallelize(dense, mesh)
    with pytest.raises(ValueError, match="sequence_parallel=True"):
        peft.get_peft_model(mlp_pair(mesh, sequence_parallel=True)[0], peft.LoraConfig(target_modules=["fc1"]))
    with pytest.raises(ValueError, match="only from get_peft_model"):
        peft.tuners.lora.Linear(model.model.layers[0].mlp.up_proj, "mine", peft.LoraConfig(), r=2)

    save_dense(adapted(build("llama", intermediate_size=19), target_modules=["up_proj"]), tmp_path, mesh)
    with pytest.raises(RuntimeError, match="size mismatch"):  # though it has the size of a shard
        peft.PeftModel.from_pretrained(model, tmp_path)
    wait(mesh)
