"""`generate()` on graphs that stand in for CUDA's. Every way through it, and out of it, gives the dense result."""

import copy
import gc
import os
import re
import sys
from contextlib import ExitStack
from unittest import mock

import pytest
import torch
from torch.testing import assert_close as assert_equal
from torch.utils.flop_counter import FlopCounterMode

import tp_triton as tp
from bench.common import stub_graphs
from tests.support.graphs import graphs
from tests.support.models import adapted, assert_close, batch, build, pair, transformers
from tests.support.ranks import DEVICE
from tp_triton.models import caches, decoding
from tp_triton.sharding import local

pytestmark = [pytest.mark.fallback]
stand_in = pytest.mark.skipif(DEVICE != "cpu", reason="the stand-in's graphs are of CPU tensors")


def small_buckets():
    exits = ExitStack()
    exits.enter_context(mock.patch.multiple(caches, ROOM=3, _ALIGNMENT=1))
    exits.enter_context(mock.patch.object(decoding, "FEWEST_STEPS", 2))
    return exits


def evaluating(mesh, family="qwen2", **changes):
    return [model.eval() for model in pair(mesh, family, **changes)]


def prompt(rows=2, padded=True):
    ids = batch(rows=rows)["input_ids"]
    mask = torch.ones_like(ids)
    mask[0, : 5 if padded else 0] = 0
    return dict(input_ids=ids, attention_mask=mask)


def generated(model, tokens=6, **options):
    torch.manual_seed(1)
    options = prompt() | options
    return model.generate(max_new_tokens=tokens, output_logits=True, return_dict_in_generate=True, **options)


def cache_of(output):
    return output[caches.name_among(output)]


def assert_as_dense(ours, dense, options=dict, close=assert_close, **plain):
    """Returns what `tp.explain()` says. `options` makes those that differ by the model."""
    with small_buckets(), tp.explain() as trace:
        mine = generated(ours, **plain, **({} if options is dict else options(ours)))
    theirs = generated(dense, **plain, **({} if options is dict else options(dense)))
    assert torch.equal(mine.sequences, theirs.sequences)
    close(mine.logits, theirs.logits)
    for own, other in zip(cache_of(mine).layers, cache_of(theirs).layers, strict=True):
        assert type(own) is type(other) and vars(own).keys() == vars(other).keys()
        assert own.get_seq_length() == other.get_seq_length() and own.keys.shape[2:] == other.keys.shape[2:]
    return trace.decoding


def assert_replayed(said):
    assert said and said[0].replayed, said


@stand_in
@pytest.mark.parametrize("family", ["deepseek_v3", "mixtral", "qwen2_moe", "qwen3_moe", "glm4_moe", "gpt_oss"])
def test_a_step_with_experts_is_captured(mesh, family):
    with graphs():
        assert_replayed(assert_as_dense(*evaluating(mesh, family, eos_token_id=None), tokens=5))


def assert_eager(said, reason):
    assert said and not said[-1].replayed and re.search(reason, said[-1].reason), said


@stand_in
@pytest.mark.long
@pytest.mark.ranks(1, 3)
def test_replayed_steps_give_the_dense_logits_through_several_buckets(mesh):
    """Mistral's window is a ring, Gemma 2 has both kinds of layer, and on 3 ranks one of GPT-2's has no head."""
    for family in ("llama", "mistral", "gemma2", "gpt2"):
        ours, dense = evaluating(mesh, family)
        with graphs() as cuda:
            said = assert_as_dense(ours, dense, tokens=14)
        rooms = [f"generate: steps are replayed as a CUDA graph (room for {room} tokens)" for room in (12, 18, 20)]
        assert [str(each) for each in said] == rooms, said
        assert [graph.replays - 1 for graph in cuda.graphs] == [4, 6, 2]  # all 13 steps but the first
        collectives = ["all_reduce"] * 5 + ["all_gather"] if mesh.size() > 1 else []
        assert all(graph.sent == collectives for graph in cuda.graphs)


@stand_in
@pytest.mark.long
def test_sampling_beams_batches_and_caches_of_every_kind_are_replayed(mesh):
    ours, dense = evaluating(mesh, "mistral", sliding_window=9)

    with graphs():
        for options in (
            dict(do_sample=True),
            dict(num_beams=2),
            prompt(1, False),
            prompt(3),
            dict(prefill_chunk_size=4),
        ):
            assert_replayed(assert_as_dense(ours, dense, **options))
        with small_buckets():  # the cache that a call returns is taken up by the next
            firsts = {model: generated(model) for model in (ours, dense)}

        def resumed(model):
            first = firsts[model]
            mask = torch.nn.functional.pad(prompt()["attention_mask"], (0, 6), value=1)
            return {caches.name_among(first): cache_of(first), "input_ids": first.sequences, "attention_mask": mask}

        assert_replayed(assert_as_dense(ours, dense, resumed))
        ours, dense = evaluating(mesh)
        assert_replayed(assert_as_dense(ours, dense, cache_implementation="static", disable_compile=True))
        with torch.autocast("cpu", torch.bfloat16):
            with small_buckets(), tp.explain() as trace:
                replayed = generated(ours, 4)
            assert_replayed(trace.decoding)
            assert_equal(replayed.logits, generated(ours, 4).logits, rtol=0.05, atol=0.05)


@stand_in
def test_a_large_limit_takes_no_memory_and_a_short_call_captures_nothing(mesh):
    ours, dense = evaluating(mesh)
    end = int(generated(dense, 4, **prompt(1)).sequences[0, -1])
    with graphs() as cuda, tp.explain() as trace:
        layer = cache_of(generated(ours, 10**9, eos_token_id=end, **prompt(1))).layers[0]
        assert layer.keys.untyped_storage().nbytes() == 272 * layer.keys[:, :, 0].nbytes
        generated(ours, 17)
    assert len(cuda.graphs) == 1
    assert_eager(trace.decoding, "fewer than 16 steps are left")


@stand_in
@pytest.mark.long
def test_all_ranks_go_on_eagerly_if_a_graph_fails_on_one(mesh):
    ours, dense = evaluating(mesh)
    reasons = {
        "capture": "on rank 1, the capture failed with OutOfMemoryError: no room",
        "end": "on rank 1, the capture failed with RuntimeError: the capture was invalidated",
        "replay": "on rank 1, the first replay's logits differ from the eager step's",
    }
    for fault, reason in reasons.items():
        for options in ({}, dict(cache_implementation="static", disable_compile=True)):
            with graphs(fault if mesh.get_local_rank() else None):
                assert_eager(assert_as_dense(ours, dense, **options), reason)
    with graphs():
        assert_replayed(assert_as_dense(ours, dense))


@stand_in
@pytest.mark.long
def test_a_step_that_a_replay_cannot_repeat_runs_eagerly(mesh):
    ours, dense = evaluating(mesh)
    second, calls, source = mesh.get_local_rank() == 1, [], sys.modules[type(dense).__module__]
    attend = source.eager_attention_forward

    def spy(*args, **kwargs):
        calls.append("attention")
        return attend(*args, **kwargs)

    with graphs() as cuda:
        with ExitStack() as exits:
            if second:
                exits.enter_context(ours.model.norm.register_forward_hook(lambda *_: calls.append(None)))
            assert_eager(assert_as_dense(ours, dense), "on rank 1, model.norm has a hook")
        assert len(calls) == (6 if second else 0)
        with mock.patch.dict(os.environ, TP_TRITON_GRAPHS="0" if second else "1"):
            assert_eager(assert_as_dense(ours, dense), "on rank 1, TP_TRITON_GRAPHS=0")
        with mock.patch.dict(os.environ, TP_TRITON_GRAPHS="off"), pytest.raises(ValueError, match="must be 0 or 1"):
            generated(ours)
        with FlopCounterMode(display=False):
            assert_eager(assert_as_dense(ours, dense, tokens=4), "all modules|a dispatch mode")
        assert_eager(assert_as_dense(ours, dense, prompt_lookup_num_tokens=2, **prompt(1)), "assisted_generation")
        assert_eager(assert_as_dense(ours, dense, output_hidden_states=True), "returns more than tensors")
        ours, dense = evaluating(mesh, attn_implementation="eager")
        with mock.patch.object(source, "eager_attention_forward", spy):
            assert_eager(assert_as_dense(ours, dense), r"the step calls tests\..*spy")
        assert calls.count("attention") == 2 * 2 * 6  # models, layers and tokens
        ours, dense = (model.train() for model in pair(mesh, "gpt2", embd_pdrop=0.5))
        with small_buckets(), tp.explain() as trace:
            generated(ours)
        assert_eager(trace.decoding, "draws random numbers")
        rope = dict(rope_type="dynamic", factor=2.0, rope_theta=1e4)
        assert_eager(assert_as_dense(*evaluating(mesh, rope_parameters=rope)), "the step waits for the device")
    assert not cuda.graphs


@stand_in
@pytest.mark.long
def test_changes_between_calls_and_between_steps_take_effect(mesh):
    torch.manual_seed(0)
    dense = adapted(build("qwen2"), target_modules=["q_proj", "down_proj"])
    dense.add_adapter("other", copy.deepcopy(dense.peft_config["default"]))
    ours, dense = tp.parallelize(copy.deepcopy(dense), mesh).eval(), dense.eval()

    def head(model):
        return model.get_output_embeddings()

    def scale(model):
        local(head(model).weight).mul_(1.5)

    def move(model):
        head(model).weight.data = head(model).weight.data * 0.5

    def switch(model):
        model.set_adapter("other" if model.active_adapter == "default" else "default")

    def hook(model):
        head(model).register_forward_hook(lambda module, inputs, logits: logits.flip(-1))

    def in_mid_call(change):
        def options(model):
            def processor(ids, scores):
                if ids.shape[1] == 10:
                    change(model)
                return scores

            return dict(logits_processor=[processor])

        return options

    with graphs(), torch.no_grad():
        said = assert_as_dense(ours, dense, in_mid_call(scale))
        assert said[0].replayed and "changed" not in said[-1].reason
        for change in (
            lambda model: model.add_adapter("third", copy.deepcopy(model.peft_config["default"])),
            lambda model: model.set_adapter("third"),
            lambda model: model.merge_adapter(),
            lambda model: model.unmerge_adapter(),
            lambda model: model.resize_token_embeddings(140, mean_resizing=False),
        ):
            for model in (ours, dense):
                torch.manual_seed(0)
                change(model)
            assert_replayed(assert_as_dense(ours, dense, tokens=4))
        for change in (move, switch, hook):
            assert_replayed(assert_as_dense(ours, dense))  # after the change before
            said = assert_as_dense(ours, dense, in_mid_call(change))
            assert_replayed(said)
            assert_eager(said, "the model has changed in mid-call")


@stand_in
def test_hooks_on_the_model_itself_see_every_step_and_an_ordinary_cache(mesh):
    ours, dense = evaluating(mesh)
    seen = {ours: [], dense: []}

    def note(model, inputs, output):
        cache = copy.deepcopy(cache_of(output))
        seen[model].append((output.logits, cache.get_seq_length(), type(cache.layers[0]) is transformers.DynamicLayer))

    for model in seen:
        model.register_forward_hook(note)
    with graphs():
        assert_replayed(assert_as_dense(ours, dense))
    assert_close(seen[ours], seen[dense])


@stand_in
def test_no_graph_outlives_a_call_that_raises(mesh):
    ours, dense = evaluating(mesh)

    def fails(ids, scores):
        if ids.shape[1] == 10:
            raise KeyError("the processor's")
        return scores

    with graphs() as cuda:
        with small_buckets(), pytest.raises(KeyError, match="the processor's"):
            generated(ours, logits_processor=[fails])
        assert [(graph.replays, graph.is_alive) for graph in cuda.graphs] == [(3, False)]
        assert_replayed(assert_as_dense(ours, dense))


@stand_in
@pytest.mark.long
def test_a_compiled_step_is_replayed_past_its_guards(mesh):
    ours, dense = evaluating(mesh, num_hidden_layers=1)
    runs = []

    def backend(graph, inputs, **options):
        assert not options  # such as the mode in which the compiler would make graphs of its own
        return lambda *arguments: runs.append(None) or graph(*arguments)

    config = transformers.CompileConfig(backend=backend, fullgraph=True)
    config._compile_all_devices = True
    torch.compiler.reset()
    with graphs() as cuda:
        options = lambda model: dict(compile_config=config) if model is ours else {}  # noqa: E731
        assert_replayed(assert_as_dense(ours, dense, options, tokens=9, cache_implementation="static"))
    assert (len(runs), cuda.graphs[0].replays) == (3, 8)


@stand_in
@pytest.mark.ranks(1)
def test_a_replayed_token_takes_as_many_calls_whatever_the_depth(mesh):
    def calls(model, tokens):
        """Of this thread, with no finalisers. From Python 3.12 on, cProfile would count other groups' threads too."""
        modules = []
        with stub_graphs.Cuda().installed(), ExitStack() as exits:
            exits.callback(gc.enable)
            exits.callback(sys.setprofile, None)
            gc.disable()
            sys.setprofile(lambda frame, event, _: event == "call" and modules.append(frame.f_globals.get("__name__")))
            generated(model, tokens)
        return sum(str(name).startswith("tp_triton.") for name in modules)

    models = [evaluating(mesh, num_hidden_layers=layers)[0] for layers in (1, 3)]
    counts = [[calls(model, tokens) for tokens in (20, 20, 20, 30)] for model in models]  # the first two record
    assert 0 < counts[0][-1] - counts[0][-2] == counts[1][-1] - counts[1][-2]


@pytest.mark.gpu
@pytest.mark.ranks(1, 2)
def test_real_graphs_give_the_dense_logits(mesh):
    over_gloo = torch.cuda.device_count() < 4 and mesh.size() > 1  # where the test ranks share a card
    for family in ("llama", "mistral"):
        said = assert_as_dense(*evaluating(mesh, family), tokens=14)
        assert_eager(said, "backend is gloo") if over_gloo else assert_replayed(said)
