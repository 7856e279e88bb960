"""peft's LoRA inside a layer's ops."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import tp_triton as tp
from tests.compute.test_replay import counting
from tests.support.helpers import assert_equal, assert_same_on_all_ranks, fresh_mesh, profile_of, randn, saved_bytes
from tests.support.models import adapted, assert_close, assert_step_as_dense, batch, build, gradients
from tests.support.ranks import DEVICE
from tp_triton.compute import fallback
from tp_triton.kernels.device import card_of
from tp_triton.kernels.lora import MASK_STEPS, Mask
from tp_triton.models.sizes import Sizes
from tp_triton.ops import parallel
from tp_triton.schedule import tables
from tp_triton.tuning import tuner
from tp_triton.tuning.shard import Lora, Shard
from tp_triton.verification import rounding

peft = pytest.importorskip("peft")
RANKS = dict(rank_pattern={"q_proj": 1, "v_proj": 17, "up_proj": 256, "down_proj": 16}, alpha_pattern={"k_proj": 5})


def sharded(dense, mesh, **options):
    return tp.parallelize(copy.deepcopy(dense), mesh, **options)


def traced_step(ours, dense):
    with tp.explain() as trace:
        assert_step_as_dense(ours, dense, batch())
    ours.zero_grad()
    dense.zero_grad()
    return trace


def layers_of(trace):
    return [choice.layer for choice in trace.schedules]


def step(model, scale=1.0, **inputs):
    model.zero_grad()
    out = model(**batch(), **inputs)
    (out.loss * scale).backward()
    return {"logits": out.logits.detach()} | gradients(model)


@pytest.mark.fallback
@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    ("family", "sequence_parallel"),
    [("llama", False), ("llama", True), ("gpt2", True), ("phi3", False), ("gemma2", True), ("gpt_neox", False)],
)
def test_an_adapted_layer_is_fused_and_trains_as_dense(mesh, family, sequence_parallel):
    """Llama's last rank has no heads, and its K and V are replicated. Phi-3 packs gate and up, and Q, K and V."""
    dense = adapted(build(family), **RANKS if family == "llama" else {})
    trace = traced_step(sharded(dense, mesh, chunks=3, sequence_parallel=sequence_parallel), dense)
    parallel_residual = family == "gpt_neox"
    assert {event.reason for event in trace.unfused} <= {"the residual is parallel"}
    assert layers_of(trace).count("mlp" if parallel_residual else "block") == 2
    assert {len(choice.sizes) for choice in trace.schedules if choice.layer in ("mlp backward", "block backward")} == {
        3
    }


@pytest.mark.fallback
@pytest.mark.parametrize(
    ("targets", "frozen"),
    [(["k_proj"], ()), (["o_proj", "up_proj"], ()), (["down_proj"], ()), (["q_proj", "gate_proj"], "lora_A")],
)
def test_any_subset_of_the_layers_and_of_their_factors(mesh, targets, frozen):
    dense = adapted(build("qwen2"), target_modules=targets)
    for name, parameter in dense.named_parameters():
        if frozen and frozen in name:
            parameter.requires_grad_(False)
    assert layers_of(traced_step(sharded(dense, mesh), dense)).count("block") == 2


@pytest.mark.fallback
def test_under_sequence_parallelism_backward_gathers_only_the_gradients(mesh):
    dense = adapted(build("qwen2", num_hidden_layers=1))
    events = traced_step(sharded(dense, mesh, sequence_parallel=True, chunks=1), dense).events
    backward = events[[getattr(event, "layer", None) for event in events].index("block backward") :]
    sent = [(event.kind, event.nbytes // (4 * 14)) for event in backward if hasattr(event, "nbytes")]
    whole = [("all_gather", 32), ("reduce_scatter", 2 * 16), ("reduce_scatter", 32), ("all_gather", 32)]
    assert sent[:6] == [*whole, ("reduce_scatter", 3 * 16), ("all_reduce", 7 * 3 * 32 // 14)]


@pytest.mark.fallback
def test_with_trained_weights_and_the_fused_loss(mesh):
    dense = adapted(build("qwen2")).requires_grad_().train()
    ours = sharded(dense, mesh, sequence_parallel=True, fused_loss=True, reduce_dtype=torch.float32)
    with tp.explain() as trace:
        losses = [model(**batch()).loss for model in (ours, dense)]
        sum(losses).backward()
    assert_close((losses[0], gradients(ours)), (losses[1], gradients(dense)))
    assert not trace.unfused and "head and loss" in layers_of(trace)


def check_accuracy(mesh, dtype, size=1.0, scale=1.0, **options):
    dense = adapted(build("qwen2", num_hidden_layers=1, intermediate_size=48).to(dtype), r=8)
    with torch.no_grad():
        for name, parameter in dense.named_parameters():
            parameter *= size if "lora_B" in name else 1
    ours, plain, exact = (
        step(m, scale) for m in (sharded(dense, mesh, **options), dense, copy.deepcopy(dense).double())
    )
    assert {value.dtype for name, value in ours.items() if name != "logits"} == {torch.float32}
    assert all((value != value.to(dtype)).any() for name, value in ours.items() if name != "logits")
    verdicts = rounding.judge_all(ours, plain, exact, dtype)
    assert not {name: verdict for name, verdict in verdicts.items() if not verdict.passed}


@pytest.mark.long
def test_the_kernels_with_fp32_adapters_on_bf16_are_as_accurate_as_peft(mesh):
    check_accuracy(mesh, torch.bfloat16)


@pytest.mark.long
def test_a_replay_reads_the_factors_and_the_scale_anew():
    model = sharded(adapted(build("qwen2", num_hidden_layers=1), target_modules=["v_proj", "down_proj"]), None)
    layer = model.get_decoder().layers[0]
    for scale in (1.0, 1.0, 1.0, 3.0):
        layer.mlp.down_proj.scaling["default"] = scale
        with torch.no_grad(), counting(parallel, "begin") as calls:
            layer.self_attn.v_proj.lora_B.default.weight.mul_(2)
            found = model(**batch(rows=1)).logits
        with torch.no_grad(), tp.explain():  # a watched call is never replayed
            assert_equal(found, model(**batch(rows=1)).logits)
    assert calls.call_count == 1  # only the block, whose scale is new


@pytest.mark.fallback
def test_in_fp16_a_small_b_does_not_make_the_gradient_of_a_underflow(mesh):
    check_accuracy(mesh, torch.float16, size=1e-4, scale=0.05, sequence_parallel=True)


@pytest.mark.fallback
def test_scattering_a_16_bit_du_keeps_that_accuracy(mesh):
    check_accuracy(mesh, torch.bfloat16, sequence_parallel=True)


class KnownMask(nn.Module):
    """The mask that the ops draw from a seed of 7, for the layer at `place` in its op."""

    def __init__(self, place, ranks):
        super().__init__()
        self.place, self.ranks = place, ranks

    def forward(self, x):
        seed, tokens = torch.tensor([7], device=DEVICE), torch.arange(x[..., 0].numel(), device=DEVICE)
        keep = [
            fallback.kept(Mask(seed, tokens, self.place + 4 * rank, MASK_STEPS // 4), shard.shape[-1])
            for rank, shard in enumerate(x.chunk(self.ranks, -1))
        ]
        return x * torch.cat(keep, 1).view_as(x) / 0.75


def check_dropout(mesh, **options):
    dense = adapted(build("qwen2", num_hidden_layers=1), lora_dropout=0.25).train()
    ours = sharded(dense, mesh, chunks=2, **options)
    places = {"q": 0, "k": 1, "v": 2, "o": 0, "gate": 1, "up": 2, "down": 3}
    for name, module in dense.named_modules():
        if name.endswith("_proj"):
            key = name.rpartition(".")[2].removesuffix("_proj")
            module.lora_dropout["default"] = KnownMask(places[key], mesh.size() if key in ("o", "down") else 1)
    # Only the first rank's seed counts.
    with mock.patch(
        "tp_triton.nn.arguments.draw_seed", lambda device, _: torch.tensor([7 + mesh.get_local_rank()]).to(device)
    ):
        assert not traced_step(ours, dense).unfused


@pytest.mark.fallback
@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_dropout_is_pefts_under_the_same_masks(mesh, sequence_parallel):
    check_dropout(mesh, sequence_parallel=sequence_parallel)


@pytest.mark.long
def test_the_kernels_apply_those_masks_too(mesh):
    check_dropout(mesh)


@pytest.mark.fallback
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_the_masks_and_each_step_has_new_ones(mesh, reentrant):
    model = sharded(adapted(build("qwen2"), lora_dropout=0.25), mesh, sequence_parallel=True, chunks=2).train()
    model.enable_input_require_grads()
    torch.manual_seed(mesh.get_local_rank())
    first, second = step(model), step(model)
    assert_same_on_all_ranks(first["logits"], mesh)
    assert not torch.equal(first["logits"], second["logits"])
    model.gradient_checkpointing_enable(dict(use_reentrant=reentrant))
    torch.manual_seed(mesh.get_local_rank())
    assert_equal(step(model, use_cache=False), first)


@pytest.mark.fallback
@pytest.mark.long
@pytest.mark.oldest
def test_it_compiles_as_one_graph_with_checkpointing(mesh):
    torch.compiler.reset()
    dense = adapted(build("gpt2", num_hidden_layers=1), lora_dropout=0.25, target_modules=["c_attn", "c_fc"])
    model = sharded(dense, mesh, sequence_parallel=True).train()
    model.gradient_checkpointing_enable(dict(use_reentrant=False))
    model.disable_input_require_grads()
    results = []
    for call in (model, torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=False)):
        torch.manual_seed(0)
        model.zero_grad()
        (loss := call(**batch(labels=False), use_cache=False).logits.square().mean()).backward()
        results.append((loss, gradients(model)))
    assert_close(*results)


@pytest.mark.fallback
def test_what_cannot_be_fused_still_runs_and_is_named(mesh):
    dense = adapted(build("qwen2"), target_modules=["q_proj", "down_proj"])
    dense.add_adapter("second", peft.LoraConfig(target_modules=["down_proj"], init_lora_weights=False))
    dense.add_adapter("biased", peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False, lora_bias=True))
    ours = sharded(dense, mesh)
    for active, blocks, reason in [
        (["default", "second"], 0, "mlp.down_proj has 2 active adapters"),
        (["biased"], 2, "self_attn.q_proj has an adapter with lora_bias"),
        (["second"], 2, None),
    ]:
        for model in (ours, dense):
            model.base_model.set_adapter(active)
        trace = traced_step(ours, dense)
        assert layers_of(trace).count("block") == blocks
        assert {event.reason for event in trace.unfused if event.layer == "adapters"} == {reason} - {None}


@pytest.mark.fallback
def test_a_disabled_or_merged_adapter_costs_nothing(mesh):
    dense = adapted(build("qwen2")).eval()
    ours = sharded(dense, mesh)

    def check(count):
        with tp.explain() as trace, torch.no_grad():
            assert_close(ours(**batch()).logits, dense(**batch()).logits)
        assert not trace.unfused and sum(bool(gemm.problem.rank) for gemm in trace.gemms) == count

    check(8)
    with ours.disable_adapter(), dense.disable_adapter():
        check(0)
    ours.merge_adapter()
    check(0)


@pytest.mark.fallback
def test_ranks_of_which_one_has_its_adapters_off_raise(mesh):
    with fresh_mesh(mesh) as own:
        model = sharded(adapted(build("qwen2")), own)
        if own.get_local_rank():
            model.base_model.disable_adapter_layers()
        with pytest.raises(RuntimeError, match="they are off"):
            model(**batch())


@pytest.mark.fallback
def test_nothing_is_saved_or_computed_for_a_gradient_that_nobody_needs(mesh):
    def measure(targets):
        model = sharded(adapted(build("qwen2", num_hidden_layers=1), target_modules=targets), mesh)
        with tp.explain() as trace, FlopCounterMode(display=False) as counter:
            model(**batch()).loss.backward()
        counted = sum(n for op, n in counter.get_flop_counts()["Global"].items() if "block" in str(op))
        return saved_bytes(model, lambda: model(**batch())), trace, counted

    (saved, trace, flops), (more, _, more_flops) = measure(["q_proj"]), measure(["q_proj", "up_proj"])
    tokens, hidden, width = 14, 32, 19
    assert more - saved == 4 * (tokens * (hidden + 16) - 1)  # `u`, and the MLP's input in place of one element
    assert more_flops - flops == 3 * 2 * tokens * 3 * (hidden + width)
    assert sum(gemm.problem.layout == "TN" for gemm in trace.gemms) == 2
    # Only the last layer's output projection is trained, so no gradient goes into the MLP, or is sent from it.
    events = measure(["down_proj"])[1].events
    backward = events[[getattr(event, "layer", None) for event in events].index("block backward") + 1 :]
    assert [event.problem.layout for event in backward[:-1]] == ["NN", "TN", "TN"]
    assert (backward[-1].kind, backward[-1].nbytes) == ("all_reduce", 4 * hidden * 3)


@pytest.mark.fallback
def test_the_tuner_finds_every_gemm_of_an_adapted_model(mesh):
    sizes = dict(hidden_size=64, intermediate_size=96, num_key_value_heads=2, num_hidden_layers=1)
    model = adapted(
        build("qwen2", **sizes).bfloat16(), r=8, target_modules=["q_proj", "v_proj", "up_proj", "down_proj"]
    )
    decoder, x = tp.parallelize(model, mesh, chunks=2).get_decoder(), randn(1, 512, 64, dtype=torch.bfloat16)
    with tp.explain() as trace:
        decoder(inputs_embeds=x.requires_grad_()).last_hidden_state.backward(x)
    lora = Lora(8, ("q", "v", "up", "down"))
    shard = Shard(Sizes(64, 96, 4, 2, 16, 1, 0, "silu", True, False, "rms"), 2, torch.bfloat16, chunks=2, lora=lora)
    card = card_of(x.device)
    found = tuner.problems(shard, [512], card, profile_of(decoder.embed_tokens))
    keys = {tables.gemm_key(card, attempt.problem) for attempt in found.values()}
    assert {tables.gemm_key(card, gemm.problem) for gemm in trace.gemms} < keys
