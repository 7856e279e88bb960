"""Our kernel runs in place of a model's rotary function where a probe shows them to be the same, and only there."""

import copy
import importlib
from contextlib import contextmanager
from functools import wraps
from types import ModuleType
from unittest import mock

import pytest
import torch

import tp_triton as tp
from tests.ops.test_compile import compiled
from tests.support.helpers import assert_accurate, randn
from tests.support.models import assert_close, assert_step_as_dense, batch, pair, transformers
from tests.support.ranks import DEVICE
from tp_triton.compute import checked
from tp_triton.models import rotary

NAME, LLAMA = "apply_rotary_pos_emb", transformers.models.llama.modeling_llama


def source_of(family):
    return importlib.import_module(f"transformers.models.{family}.modeling_{family}")


def stand_in(source):
    rotary._put_stand_in(source, NAME)
    return getattr(source, rotary._PREFIX + NAME)


@contextmanager
def watched():
    """Yields a function that returns how often ours has run forward, and the reasons why it has not."""
    with mock.patch.object(rotary, "rotate_by_tables", wraps=rotary.rotate_by_tables) as ours, tp.explain() as trace:
        yield lambda: (ours.call_count, {event.reason for event in trace.unfused if event.layer == "rotary"})


@pytest.mark.parametrize(
    ("family", "columns", "dtype", "table_dtype", "axis"),
    [
        ("llama", 12, torch.float32, torch.float32, 1),
        ("llama", 12, torch.bfloat16, torch.float32, 1),  # as under autocast, where the result is fp32
        ("qwen3", 12, torch.float16, torch.float16, 2),
        ("olmo2", 12, torch.bfloat16, torch.float32, 1),  # which casts the result back
        ("gpt_neox", 6, torch.bfloat16, torch.bfloat16, 1),
        ("phi3", 4, torch.float16, torch.float32, 2),
        ("gpt_oss", 6, torch.float32, torch.bfloat16, 1),  # one column for each pair
        ("gemma3n", 12, torch.bfloat16, torch.bfloat16, 2),  # one tensor at a time
    ],
)
def test_it_has_the_functions_values_gradients_dtype_and_layout(family, columns, dtype, table_dtype, axis):
    source, counts = source_of(family), (5,) if family == "gemma3n" else (5, 2)
    given = [randn(3, 7, count, 16, dtype=dtype)[..., :12].transpose(axis, 2) for count in counts]
    grads = [randn(*x.shape, dtype=dtype) for x in given]

    def results(function, tables, wide=None):
        leaves = [x.to(wide or dtype).detach().requires_grad_() for x in given]
        outs = function(*leaves, *tables.to(wide or table_dtype), unsqueeze_dim=axis)
        outs = outs if len(leaves) == 2 else (outs,)
        return *outs, *torch.autograd.grad(outs, leaves, [dy.to(y.dtype) for dy, y in zip(grads, outs)])

    for rows in (1, 3):
        tables, own = randn(2, rows, 7, columns, dtype=table_dtype), getattr(source, NAME)
        with watched() as seen:
            ours, plain = results(stand_in(source), tables), results(own, tables)
        assert seen() == (1, set()) and [y.dtype for y in ours] == [y.dtype for y in plain]
        assert ours[0].stride() == plain[0].stride()
        for found in zip(ours, plain, results(own, tables, torch.float64)):
            assert_accurate(*found)


@pytest.mark.parametrize("family", ["cohere", "glm", "ernie4_5", "helium", "gptj", "nanochat"])
def test_a_function_that_pairs_or_turns_in_another_way_is_kept(family):
    assert stand_in(source_of(family)).form is None


@pytest.mark.parametrize(
    ("result", "reason"),
    [
        ("y", None),
        ("y.clamp(-1e4, 1e4)", "does not compute"),
        ("torch.cat([y[..., :64], x[..., 64:]], -1)", "does not compute"),
        ("y if x.shape[2] < 4096 else x", "has branches"),
        ("y * SCALE", "depends on SCALE"),
    ],
)
def test_the_probe_finds_what_usual_inputs_would_not(result, reason):
    source = ModuleType("brought")
    text = f"""
import torch
SCALE = 1
def {NAME}(x, cos, sin):
    first, second = x.chunk(2, -1)
    y = x * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]
    return {result}
"""
    exec(text, vars(source))
    found = stand_in(source)
    assert found.form is not None if reason is None else reason in found.unfit


def test_a_call_that_the_kernel_cannot_take_runs_the_models_code():
    q, table = randn(2, 3, 5, 8), randn(2, 5, 8)
    for arguments, reason in [
        ((q, q, table.clone().requires_grad_(), table), "need a gradient"),
        ((q.double(), q.double(), table, table), "float64"),
        ((q, q.half(), table, table), "float16"),
        ((q, q, table[:, :1], table[:, :1]), "are not [batch, sequence, features]"),
        ((q, q, table, table, 1), "other arguments"),
    ]:
        with watched() as seen:
            ours, theirs = stand_in(LLAMA)(*arguments), LLAMA.apply_rotary_pos_emb(*arguments)
        assert seen()[0] == 0 and reason in seen()[1].pop()
        assert torch.equal(ours[1], theirs[1]) and ours[0].requires_grad == theirs[0].requires_grad
    with pytest.raises(RuntimeError, match="must match"):
        stand_in(LLAMA)(q, q, table[..., :4], table[..., :4])


def check_model(ours, dense):
    positions = torch.stack([torch.arange(7), 3 * torch.arange(7) + 2]).to(DEVICE)
    inputs = batch() | dict(position_ids=positions, attention_mask=torch.ones_like(positions))
    with watched() as seen:
        assert_step_as_dense(ours, dense, inputs)
    assert seen() == (2, set())  # once in each of our layers, and never in the dense model


@pytest.mark.long
@pytest.mark.fallback
@pytest.mark.parametrize("family", ["qwen3", "gemma2", "gpt_neox", "phi3", "mixtral", "gpt_oss"])
def test_a_family_runs_it_with_positions_for_each_row(family):
    check_model(*pair(None, family))


@pytest.mark.long
@pytest.mark.ranks(4)
@pytest.mark.fallback
def test_training_with_checkpoints_and_decoding_where_a_rank_has_no_heads(mesh):
    ours, dense = pair(mesh, "llama")
    check_model(ours, dense)
    for cache in ("dynamic", "static"):
        options = dict(max_new_tokens=3, cache_implementation=cache, disable_compile=True, do_sample=False)
        options |= dict(output_logits=True, return_dict_in_generate=True)
        with watched() as seen:
            assert_close(*[model.generate(batch()["input_ids"], **options).logits for model in (ours, dense)])
        assert seen() == (6, set())
    ours.gradient_checkpointing_enable()
    with watched() as seen:
        assert_step_as_dense(ours.train(), dense, batch())
    assert seen() == (4, set())


@pytest.mark.fallback
@pytest.mark.parametrize("family", ["llama", "gpt_neox"])
def test_a_model_under_autocast_keeps_its_dtypes_and_its_accuracy(family):
    ours, dense = pair(None, family, num_hidden_layers=1)
    exact = copy.deepcopy(dense).double()(**batch(), use_cache=True)
    with torch.autocast(DEVICE, torch.bfloat16), watched() as seen:
        found = [model(**batch(), use_cache=True) for model in (ours, dense)]
    keys = [out.past_key_values.layers[0].keys for out in (*found, exact)]
    assert seen() == (1, set()) and keys[0].dtype == keys[1].dtype
    assert_accurate(*keys)


def test_steps_of_decoding_are_replayed_with_their_own_tables_even_on_slices_of_one_projection():
    source = source_of("gpt_neox")
    with mock.patch.object(checked, "launch_rotary_tables", wraps=checked.launch_rotary_tables) as launch:
        for step in range(4):
            given = *randn(2, 1, 3, 24).transpose(1, 2).chunk(3, -1)[:2], *randn(2, 2, 1, 4)
            launch.reset_mock()
            assert_close(stand_in(source)(*given), source.apply_rotary_pos_emb(*given))
            assert launch.called == (step < 2)


def doubled(function):
    @wraps(function)
    def patch(*args, **kwargs):
        out = function(*args, **kwargs)
        return (2 * out[0], *out[1:]) if isinstance(out, tuple) else 2 * out

    return patch


@pytest.mark.long
@pytest.mark.fallback
@pytest.mark.parametrize(
    ("owner", "name"), [(LLAMA, NAME), (LLAMA, "rotate_half"), (LLAMA.LlamaAttention, "forward")], ids=lambda x: ""
)
def test_a_patch_takes_effect_before_or_after_sharding(owner, name):
    earlier, dense = pair(None, "llama")
    with mock.patch.object(owner, name, doubled(getattr(owner, name))):
        for ours in (earlier, tp.parallelize(copy.deepcopy(dense), None)):
            with watched() as seen:
                assert_close(ours(**batch()).logits, dense(**batch()).logits)
            assert seen()[0] == 0 and "patched" in seen()[1].pop()
    check_model(earlier, dense)


@pytest.mark.fallback
def test_so_does_a_patch_of_another_global_of_the_forward():
    ours, dense = pair(None, "llama", attn_implementation="eager")
    before = dense(**batch()).logits
    with mock.patch.object(LLAMA, "eager_attention_forward", doubled(LLAMA.eager_attention_forward)):
        check_model(ours, dense)
        assert not torch.allclose(ours(**batch()).logits, before, atol=1e-2)


@pytest.mark.fallback
def test_so_does_a_kernel_from_the_hub():
    ours, dense = pair(None, "llama", num_hidden_layers=1)
    if not hasattr(dense.model.layers[0].self_attn, "_kernel_funcs"):
        pytest.skip("needs the kernels package")
    for model in (ours, dense):  # as `kernelize` does
        function = model.model.layers[0].self_attn._kernel_funcs["rotary_pos_emb"]
        function.forward = (lambda self, q, k, cos, sin: (2 * q, k)).__get__(function)
    with watched() as seen:
        assert_step_as_dense(ours, dense, batch())
    assert seen() == (0, {"LlamaAttention has a kernel from the Hub"})


@pytest.mark.long
@pytest.mark.oldest
@pytest.mark.fallback
def test_it_compiles_whole_and_a_later_patch_still_takes_effect():
    from torch._dynamo.backends.debugging import aot_eager

    (ours, dense), graphs = pair(None, "llama", num_hidden_layers=1), []
    call = compiled(ours, lambda graph, inputs: graphs.append(graph.print_readable(False)) or aot_eager(graph, inputs))
    assert_step_as_dense(ours, dense, batch(), call)
    with mock.patch.object(LLAMA, "rotate_half", doubled(LLAMA.rotate_half)):
        assert_step_as_dense(ours, dense, batch(), call)
    assert ["tp_triton.rotary_tables" in graph for graph in graphs] == [True, False]
