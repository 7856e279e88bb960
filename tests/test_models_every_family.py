"""Every causal language model of the installed transformers, and some other kinds, on two ranks with no plan.

What this finds is the manual's list of families. `pytest tests/test_models_every_family.py --write-docs` renews it.
"""

import json
import re
import tempfile
import warnings
from functools import cache
from pathlib import Path

import pytest

import tp_triton as tp
from tests import ranks
from tests.commands import ROOT
from tests.every_family import OTHER_KINDS, assert_as_dense, build_any, inputs_for, results, sharded
from tests.helpers import assert_equal
from tests.tiny_models import transformers

pytestmark = pytest.mark.slow

CAUSAL = sorted(transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
KINDS = [(family, "CausalLM") for family in CAUSAL] + list(OTHER_KINDS)
OPTIONS = ("sequence_parallel", "fused_loss")
PAGE, MARK = ROOT / "docs/families.md", "<!-- The rest is written by tests/test_models_every_family.py. -->\n"


def examine(mesh, family, task, folder):
    """On each rank. It raises if a model that was accepted then fails, or differs from the dense one."""
    warnings.simplefilter("ignore")
    try:
        dense = build_any(family, task)
        expected = results(dense, inputs := inputs_for(dense))
        assert all(value.isfinite().all() for value in expected.values())
    except Exception:  # transformers' own code, on sizes that do not suit this type
        return _record(mesh, folder, outcome="not built")
    try:
        ours = sharded(dense, mesh)
    except ValueError as error:
        assert "plan" in str(error)
        return _record(mesh, folder, outcome="refused")
    with tp.explain() as trace:
        assert_as_dense(results(ours, inputs), expected)
    report, ops = tp.sharding_report(ours), {choice.layer for choice in trace.schedules}
    blocks = any(hasattr(module, "tp_layer") for module in ours.modules())
    tp.save_pretrained(ours, saved := Path(folder, "model"))
    asked = [name for name in OPTIONS if task == "CausalLM" and (blocks or name == "fused_loss")]
    ours, honoured = _loaded(saved, mesh, type(dense), asked)
    ours.training = "fused_loss" in honoured  # and not its modules, so there is no dropout
    found = results(ours, inputs)
    assert ("output" in found) != ours.training
    assert_as_dense(found, {name: value for name, value in expected.items() if name != "output" or not ours.training})
    if mesh.get_local_rank() == 0:
        dense.save_pretrained(plain := Path(folder, "dense"))
        assert_equal(*(type(dense).from_pretrained(source).state_dict() for source in (saved, plain)))
    experts = any(hasattr(module, "tp_experts_class") for module in ours.modules())
    layers = "block" if "block" in ops else "experts" if experts else "fused MLP" if "mlp" in ops else "unfused"
    whole = sorted({re.split(r"\.\d+\.", name)[-1] for name in report.whole})
    share = report.nbytes / report.dense_nbytes
    return _record(mesh, folder, outcome="sharded", share=share, layers=layers, options=honoured, whole=whole)


def _loaded(folder, mesh, kind, asked):
    """With those of the options that the model honours. It must refuse the others by name."""
    try:
        return tp.from_pretrained(folder, mesh, model_class=kind, **dict.fromkeys(asked, True)), asked
    except ValueError as error:
        if (refused := str(error).partition("=True")[0]) not in asked:
            raise
        return _loaded(folder, mesh, kind, [name for name in asked if name != refused])


def _record(mesh, folder, **found):
    if mesh.get_local_rank() == 0:  # which holds the most
        Path(folder, "found.json").write_text(json.dumps(found))


@cache
def finding(family, task):
    with tempfile.TemporaryDirectory() as folder:
        ranks.pool.run(__name__, "examine", dict(mesh=2, family=family, task=task, folder=folder), fallback=True)
        return json.loads(Path(folder, "found.json").read_text())


@pytest.mark.parametrize(("family", "task"), KINDS, ids=[f"{family}-{task}" for family, task in KINDS])
def test_a_type_is_refused_or_matches_dense_and_saves_and_loads(family, task):
    if (found := finding(family, task))["outcome"] == "not built" and task == "CausalLM":
        pytest.skip("transformers does not build or run it at these sizes")
    if task == "ImageTextToText":  # whose vision encoder may stay whole
        assert found["layers"] == "block", found
    assert task in ("CausalLM", "ImageTextToText") or found.get("share", 1) < 0.7, found


def _under(share):
    return [family for family in CAUSAL if finding(family, "CausalLM").get("share", 1) < share]


def test_eighty_types_hold_under_65_percent_of_their_weights():
    named = "gemma2 gemma3_text phi3 olmo2 granite cohere starcoder2 opt mixtral qwen3_moe gpt_oss deepseek_v3"
    assert len(_under(0.65)) >= 80 and set(named.split()) <= set(_under(0.65))


def _table(kinds):
    rows = ["| Type | Weights | Layers | Options | Stays whole |", "|---|--:|---|---|---|"]
    for family, task in kinds:
        if (found := finding(family, task))["outcome"] == "sharded":
            options, whole = (", ".join(f"`{name}`" for name in found[key]) for key in ("options", "whole"))
            rows.append(f"| `{family}` | {found['share']:.0%} | {found['layers']} | {options} | {whole} |")
    return "\n".join(rows)


def _page():
    def those(outcome):
        return [f"`{family}`" for family in CAUSAL if finding(family, "CausalLM")["outcome"] == outcome]

    return f"""
## Causal language models

Of the {len(CAUSAL)} types in transformers {transformers.__version__}, {len(those("sharded"))} are sharded at these \
sizes, and {len(_under(0.65))} of those keep under 65% of their weights on a rank.

{_table(KINDS[: len(CAUSAL)])}

These are refused: {", ".join(those("refused"))}.

transformers does not build or run these at the test's sizes, so they are verified only at the call: \
{", ".join(those("not built"))}.

## Other kinds of model

These are examples. Others of their kinds are recognised in the same way.

{_table(OTHER_KINDS)}
"""


def test_the_manual_lists_what_was_found(request):
    written, _, generated = PAGE.read_text(encoding="utf-8").partition(MARK)
    if request.config.getoption("--write-docs"):
        PAGE.write_text(written + MARK + (generated := _page()), encoding="utf-8")
    if f"transformers {transformers.__version__}," not in generated:
        pytest.skip("the list was written with another release of transformers")
    assert generated == _page()
