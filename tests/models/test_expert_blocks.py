"""A layer of experts as one block."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import tp_triton as tp
from tests.compute.test_replay import counting
from tests.support.helpers import assert_equal, assert_same_on_all_ranks
from tests.support.model_results import assert_as_dense, results, sharded, tokens
from tests.support.models import adapted, as_loaded, assert_close, gradients, transformers, wait
from tests.support.ranks import DEVICE
from tp_triton.models import experts, layer
from tp_triton.ops import experts as experts_op
from tp_triton.ops import library
from tp_triton.verification import rounding

FAMILIES = ["qwen2_moe", "mixtral", "qwen3_moe", "deepseek_v3", "glm4_moe", "gpt_oss"]
SEVEN = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def model(family, **changes):
    """With an auxiliary loss that shows, a clamp that is reached, and a bias on the choice of experts."""
    dense = as_loaded(family, **changes)
    dense.router_aux_loss_coef = 1.0
    for module in dense.modules():
        if hasattr(module, "limit"):
            module.limit = 0.5
        if hasattr(module, "e_score_correction_bias"):
            module.e_score_correction_bias.normal_(std=0.1)
    return dense


def with_routers(dense, inputs):
    return inputs | dict(output_router_logits=True) if hasattr(dense.config, "output_router_logits") else inputs


def traced(ours, dense, inputs):
    with tp.explain() as trace:
        found = results(ours, inputs)
    assert_as_dense(found, results(dense, inputs))
    return trace


def reasons(trace):
    return {event.reason for event in trace.unfused if event.layer != "rotary"}


def assert_blocks(trace):
    assert not reasons(trace) and has_blocks(trace), reasons(trace)


def has_blocks(trace):
    return any(choice.layer == "block of experts" for choice in trace.schedules)


@pytest.mark.fallback
@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_step_and_its_auxiliary_loss_are_the_dense_ones(mesh, family):
    """On 3 ranks the widths do not divide, a rank has no heads, and the last slice of the tokens is padded."""
    dense = model(family, intermediate_size=20, moe_intermediate_size=20)
    ours = sharded(dense, mesh, chunks=3, sequence_parallel=mesh.size() == 3)
    inputs = with_routers(dense, tokens(2, 35))
    inputs["attention_mask"] = (torch.arange(35, device=DEVICE) < torch.tensor([[35], [30]], device=DEVICE)).long()
    assert_blocks(traced(ours, dense, inputs))
    for name, parameter in ours.named_parameters():
        if name.endswith(("gate.weight", "router.weight")):
            assert_same_on_all_ranks(parameter.grad.to_local(), mesh)
    assert_close(ours(**inputs).get("router_logits"), dense(**inputs).get("router_logits"))
    assert_blocks(traced(ours, dense, tokens(1, 2)))


@pytest.mark.parametrize("family", ["qwen2_moe", "gpt_oss"])
def test_on_the_kernels_with_replays(mesh, family):
    dense = model(family, num_hidden_layers=1, intermediate_size=20, moe_intermediate_size=20)
    ours, ids = sharded(dense, mesh), tokens(2, 5)["input_ids"]
    assert_blocks(traced(ours, dense, with_routers(dense, tokens(1, 5))))
    with torch.no_grad():
        for step in range(4):  # each step picks other experts
            with counting(layer, "expert_block") as worked_out:
                assert_close(ours(ids[:, step, None]).logits, dense(ids[:, step, None]).logits)
    assert not worked_out.called


@pytest.mark.fallback
def test_both_all_reduces_run_beside_compute(mesh):
    dense = model("mixtral", num_hidden_layers=1)
    block, x = sharded(dense, mesh, chunks=3).model.layers[0], torch.ones(1, 6, 32, device=DEVICE)
    with tp.explain() as trace:
        block(x, position_embeddings=dense.model.rotary_emb(x, torch.arange(6, device=DEVICE)[None]))
    assert [(event.kind, event.overlapped) for event in trace.collectives] == [("all_reduce", True)] * 5 + [
        ("all_reduce", False)
    ]


@pytest.mark.fallback
@pytest.mark.ranks(3)
@pytest.mark.parametrize("case", ["all on one expert", "a rank with no width", "one token"])
def test_edge_cases(mesh, case):
    dense = model("gpt_oss", intermediate_size=4 if "width" in case else 8, num_experts_per_tok=1 + ("all" not in case))
    for each in dense.model.layers if "all" in case else ():
        each.mlp.router.bias.data[2] = 100
    inputs = {"input_ids": tokens(1, 1)["input_ids"]} if case == "one token" else tokens()
    assert_blocks(traced(sharded(dense, mesh, chunks=2), dense, inputs))
    unused = dense.model.layers[0].mlp.experts.down_proj.grad.flatten(1).eq(0).all(1).sum()
    assert "width" in case or unused == (3 if "all" in case else 2)


@pytest.mark.fallback
@pytest.mark.parametrize("trained", ["mlp.gate.", "experts.down_proj", "shared_expert_gate", "embed_tokens"])
@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_any_part_may_be_all_that_is_trained(mesh, trained, sequence_parallel):
    dense = model("qwen2_moe")
    for name, parameter in dense.named_parameters():
        parameter.requires_grad_(trained in name)
    ours = sharded(dense, mesh, chunks=2, sequence_parallel=sequence_parallel)
    assert_blocks(traced(ours, dense, with_routers(dense, tokens())))


@pytest.mark.fallback
@pytest.mark.parametrize("family", ["qwen2_moe", "deepseek_v3", "gpt_oss"])
@pytest.mark.parametrize("autocast", [False, True])
def test_16_bits_meet_the_accuracy_rule(mesh, family, autocast):
    """Every token picks every expert, and no clamp is reached, so that no rounding can flip a choice."""
    dense = as_loaded(family, num_experts_per_tok=4, num_hidden_layers=1, first_k_dense_replace=0).bfloat16()
    dense.set_experts_implementation("eager")
    dense, inputs = dense.float() if autocast else dense, with_routers(dense, tokens(4, 32))
    ours, exact = sharded(dense, mesh, chunks=2), results(copy.deepcopy(dense).double(), inputs)
    with torch.autocast(DEVICE, torch.bfloat16, autocast):
        mine, plain = (each(**inputs) for each in (ours, dense))
    assert [x.dtype for x in mine.get("router_logits", ())] == [x.dtype for x in plain.get("router_logits", ())]
    (mine.loss + plain.loss).backward()
    found = [{"output": out.logits.detach()} | gradients(each) for out, each in ((mine, ours), (plain, dense))]
    verdicts = rounding.judge_all(*found, {name: exact[name] for name in found[1]}, torch.bfloat16)
    assert not (failed := {name: verdict for name, verdict in verdicts.items() if not verdict.passed}), failed


@pytest.mark.fallback
@pytest.mark.parametrize("reentrant", [False, True])
def test_with_checkpointing(mesh, reentrant):
    dense = model("qwen2_moe").train()
    dense.gradient_checkpointing_enable(dict(use_reentrant=reentrant))
    ours = sharded(dense, mesh, chunks=2, sequence_parallel=True, fused_loss=False)
    assert_blocks(traced(ours, dense, with_routers(dense, tokens()) | dict(use_cache=False)))


@pytest.mark.fallback
@pytest.mark.long
@pytest.mark.parametrize(("family", "sequence_parallel"), [("qwen2_moe", True), ("gpt_oss", False)])
def test_compiled_as_one_graph(mesh, family, sequence_parallel):
    dense = model(family, num_hidden_layers=1)
    ours, inputs = sharded(dense, mesh, sequence_parallel=sequence_parallel), with_routers(dense, tokens())
    ours(**inputs)  # transformers puts its hooks in
    torch.compiler.reset()
    ours.compile(backend="aot_eager", fullgraph=True)
    assert_blocks(traced(ours, dense, inputs | dict(use_cache=False)))


@pytest.mark.fallback
@pytest.mark.long
@pytest.mark.oldest
def test_lora_compiles_as_one_graph(mesh):
    """With checkpointing too, except from transformers 5.27 on, where the dense model does not compile inside one."""
    dense = adapted(model("qwen2_moe", num_hidden_layers=1)).train()
    if tuple(map(int, transformers.__version__.split(".")[:2])) < (5, 27):
        dense.gradient_checkpointing_enable(dict(use_reentrant=False))
        dense.disable_input_require_grads()
    ours = sharded(dense, mesh, sequence_parallel=True)
    torch.compiler.reset()
    ours.compile(backend="aot_eager", fullgraph=True)
    assert_blocks(traced(ours, dense, tokens() | dict(use_cache=False)))


@pytest.mark.fallback
def test_a_gradient_scaler_skips_the_steps_that_it_skips_for_the_dense_model(mesh):
    """Every token picks every expert, so that no rounding can flip a choice."""
    dense = as_loaded("mixtral", num_experts_per_tok=4, num_hidden_layers=1)
    dense.set_experts_implementation("eager")
    found, inputs = [], tokens()
    for each in (sharded(dense, mesh), dense):
        scaler = torch.amp.GradScaler(DEVICE, init_scale=2.0**40, backoff_factor=2.0**-16)
        optimizer, losses = torch.optim.SGD(each.parameters(), 0.1), []
        for _ in range(4):
            with torch.autocast(DEVICE, torch.float16):
                losses.append(each(**inputs).loss)
            scaler.scale(losses[-1]).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        assert scaler.get_scale() == 2.0**8 and losses[0] == losses[2] > losses[3] + 0.05
        found.append(torch.stack(losses))
    torch.testing.assert_close(*found, rtol=2e-3, atol=0)


@pytest.mark.long
def test_a_rehearsal_that_repeats_the_forward_pass_indexes_by_no_stray_memory(mesh):
    """Backward does repeat it in a compiled checkpoint. The gradients of the experts' biases index by the picks."""
    dense = model("gpt_oss", num_hidden_layers=1, intermediate_size=16)
    ours, apply, new = sharded(dense, mesh), library._Layer.apply, experts_op._new_routing

    def repeating(call, *tensors):
        return apply(call._replace(again=call.op == "expert_block"), *tensors)

    def stray(*arguments):
        (routed := new(*arguments)).indices.fill_(1000)
        return routed

    with mock.patch.object(library._Layer, "apply", repeating), mock.patch.object(experts_op, "_new_routing", stray):
        assert_blocks(traced(ours, dense, tokens(1, 3)))


@pytest.mark.fallback
def test_the_bias_on_the_choice_may_change_before_backward():
    dense = model("deepseek_v3", num_hidden_layers=1, first_k_dense_replace=0)
    for each in (ours := sharded(dense, None), dense):
        loss = each(**tokens()).loss
        each.model.layers[0].mlp.gate.e_score_correction_bias[::2] += 1
        loss.backward()
    assert_as_dense(gradients(ours), gradients(dense))


def gated_otherwise(mixture):
    mixture.experts._apply_gate = lambda both: both.chunk(2, -1)[0].tanh()


CHANGES = {
    "top_k of MixtralTopKRouter has changed": lambda mixture: setattr(mixture.gate, "top_k", 3),
    "the experts' activation has been replaced": gated_otherwise,
    "mlp.experts.act_fn has been replaced or wrapped by a torch.nn.modules.activation.Tanh": lambda mixture: setattr(
        mixture.experts, "act_fn", nn.Tanh()
    ),
    "mlp.gate has a hook": lambda mixture: mixture.gate.register_forward_hook(lambda _, x, y: (y[0], 2 * y[1], y[2])),
}


@pytest.mark.fallback
@pytest.mark.parametrize("reason", CHANGES)
def test_a_change_after_sharding_takes_effect(mesh, reason):
    ours = sharded(dense := model("mixtral"), mesh, sequence_parallel=True)
    for each in (ours, dense):
        with torch.no_grad():
            for _ in range(3):
                each(tokens(1, 1)["input_ids"])
        CHANGES[reason](each.model.layers[0].mlp)
    with torch.no_grad():
        assert_close(*(each(tokens(1, 1)["input_ids"]).logits for each in (ours, dense)))
    assert reason in reasons(traced(ours, dense, with_routers(dense, tokens())))


@pytest.mark.fallback
def test_a_parameter_that_only_chooses_the_experts_gets_no_gradient(mesh):
    """With zeros, weight decay would move it."""
    router = (dense := model("glm4_moe")).model.layers[1].mlp.gate
    router.e_score_correction_bias = nn.Parameter(router._buffers.pop("e_score_correction_bias"))
    assert_blocks(traced(ours := sharded(dense, mesh), dense, tokens()))
    assert ours.model.layers[1].mlp.gate.e_score_correction_bias.grad is None


@pytest.mark.fallback
def test_noise_in_training_is_left_to_the_models_own_code(mesh):
    ours = sharded(dense := model("mixtral", router_jitter_noise=1e-7), mesh)
    assert_blocks(traced(ours, dense, tokens()))
    (reason,) = reasons(traced(ours.train(), dense.train(), tokens()))
    assert "in training mode" in reason


def router_that(change):
    class Router(transformers.models.mixtral.modeling_mixtral.MixtralTopKRouter):
        def forward(self, x):
            return super_forward(self, change(self, x))

    super_forward = Router.__base__.forward
    return Router(as_loaded("mixtral").config)


@pytest.mark.parametrize(
    ("change", "fits"),
    [
        (lambda router, x: 2 * x, True),
        (lambda router, x: x - x.mean(0), False),
        (lambda router, x: x + 1e-9 * torch.randn_like(x), False),
        (lambda router, x: 2 * x if getattr(router, "training", False) else x, False),
        (lambda router, x: setattr(router, "seen", len(x)) or x, False),
        (lambda router, x: x.mul_(2), False),
    ],
)
def test_a_router_runs_inside_the_op_only_if_it_treats_each_token_by_itself_and_keeps_no_state(change, fits):
    state = torch.get_rng_state()
    with torch.random.fork_rng([]):
        router = router_that(change)
    assert (experts._routing_of(router) is not None) == fits
    assert_equal(torch.get_rng_state(), state)


@pytest.mark.fallback
def test_flops_are_a_ranks_share_of_the_picks():
    ours = tp.parallelize(model("mixtral", num_hidden_layers=1), None)
    with FlopCounterMode(display=False) as counter:
        ours(**tokens()).loss.backward()
    counts, weights = counter.get_flop_counts()["Global"], 32 * 32 + 4 * 32 + 2 * 3 * 48 * 32
    assert counts[torch.ops.tp_triton.expert_block] == 2 * 27 * weights
    assert counts[torch.ops.tp_triton.expert_block_backward] == 4 * 27 * weights


@pytest.mark.fallback
@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("family", FAMILIES)
def test_lora_gives_the_dense_results(mesh, family):
    """On 2 ranks it has all the linear layers and comes after sharding. On 3 it has seven names and comes before."""
    dense = model(family, intermediate_size=20, moe_intermediate_size=20)
    options = dict(target_modules="all-linear" if mesh.size() == 2 else SEVEN)
    if family == "gpt_oss":  # whose experts no name of a module reaches
        options["target_parameters"] = ["experts.gate_up_proj", "experts.down_proj", "router.weight"]
    ours = sharded(dense, mesh, chunks=2) if mesh.size() == 2 else None
    torch.manual_seed(1)
    dense = adapted(dense, **options)
    torch.manual_seed(1)
    ours = sharded(dense, mesh, sequence_parallel=True) if ours is None else adapted(ours, **options)
    assert_blocks(traced(ours, dense, inputs := with_routers(dense, tokens())))
    reaches = (family, mesh.size()) != ("mixtral", 3)  # peft knows Mixtral's experts as w1, w2 and w3
    assert any(".experts." in name for name in gradients(ours)) == reaches
    for each in (ours, dense):
        each.base_model.model.model.layers[1].mlp.register_forward_hook(lambda *_: None)
    assert "mlp has a hook" in reasons(traced(ours, dense, inputs))


@pytest.mark.fallback
@pytest.mark.parametrize("family", ["mixtral", "qwen2_moe"])
def test_adapters_on_experts_switch_save_load_and_merge(mesh, family, tmp_path):
    peft = pytest.importorskip("peft")
    base = model(family)
    models, ids = [], tokens()["input_ids"]

    def assert_alike():
        with torch.no_grad():
            for given in (ids, *[ids[:, :1]] * 3):
                assert_close(*(each(given).logits for each in models))

    for each in (sharded(base, mesh), copy.deepcopy(base)):
        torch.manual_seed(1)
        models.append(adapted(each))
        models[-1].add_adapter("other", peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))
    assert_alike()
    with models[0].disable_adapter(), models[1].disable_adapter():
        assert_alike()
    models[0].save_pretrained(tmp_path)
    wait(mesh)
    for name in ("other", ["default", "other"]):
        for each in models:
            each.base_model.set_adapter(name)
        assert_alike()
    models = [peft.PeftModel.from_pretrained(each, tmp_path) for each in (sharded(base, mesh), copy.deepcopy(base))]
    assert_alike()
    before = models[1](ids).logits
    models = [each.merge_and_unload() for each in models]
    assert_close(tp.full_state_dict(models[0]), {name: value.cpu() for name, value in models[1].state_dict().items()})
    assert_close(models[0](ids).logits, before)
    assert_blocks(traced(*(each.requires_grad_() for each in models), tokens()))


@pytest.mark.fallback
def test_a_wrong_block_fails_the_proof_and_the_experts_keep_their_own_code(mesh):
    right = experts.Routed.record
    with mock.patch.object(experts.Routed, "record", lambda self, module, logits: right(self, module, 2 * logits)):
        ours = sharded(dense := model("mixtral", rms_norm_eps=3e-6), mesh)  # whose proof no other test has stored
    trace = traced(ours, dense, with_routers(dense, tokens()))
    assert not has_blocks(trace)
