"""Every causal language model of the installed transformers, and some other kinds, on two ranks with no plan.

What this finds is the manual's list of families, and is pinned. `pytest` on this file with `--write-docs` renews both.
"""

import json
import re
import tempfile
import warnings
from functools import cache
from pathlib import Path

import pytest

import tp_triton as tp
from tests.support import pins, ranks
from tests.support.commands import ROOT
from tests.support.helpers import assert_equal
from tests.support.model_results import assert_as_dense, inputs_for, results, sharded
from tests.support.models import OTHER_KINDS, as_loaded, transformers
from tests.support.ranks import DEVICE
from tp_triton.models.experts import ShardedExperts
from tp_triton.models.layer import BlockLayer
from tp_triton.models.roles import role_of

pytestmark = pytest.mark.slow

CAUSAL = sorted(transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
KINDS = [(family, "CausalLM") for family in CAUSAL] + list(OTHER_KINDS)
OPTIONS = ("sequence_parallel", "fused_loss")
PAGE, MARK = ROOT / "docs/families.md", "<!-- The rest is written by tests/models/test_every_family.py. -->\n"


def examine(mesh, family, task, folder):
    """On each rank. It raises if a model that was accepted then fails, or differs from the dense one."""
    warnings.simplefilter("ignore")
    try:
        dense = as_loaded(family, task)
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
    details = pins.digest([pins.layout(ours), pins.work(trace)])
    blocks = any(role_of(module, BlockLayer) for module in ours.modules())
    tp.save_pretrained(ours, saved := Path(folder, "model"))
    asked = [name for name in OPTIONS if task == "CausalLM" and (blocks or name == "fused_loss")]
    ours, honoured = _loaded(saved, mesh, type(dense), asked)
    ours.training = "fused_loss" in honoured  # and not its modules, so there is no dropout
    loaded = type(dense).from_pretrained(saved).to(DEVICE)  # which for Youtu zeroes the padding row, as ours must
    found, expected = results(ours, inputs), results(loaded, inputs)
    assert ("output" in found) != ours.training
    assert_as_dense(found, {name: value for name, value in expected.items() if name != "output" or not ours.training})
    if mesh.get_local_rank() == 0:
        dense.save_pretrained(plain := Path(folder, "dense"))
        assert_equal(loaded.state_dict(), type(dense).from_pretrained(plain).to(DEVICE).state_dict())
    experts = any(role_of(module, ShardedExperts) for module in ours.modules())
    layers = "block" if "block" in ops else "experts" if experts else "fused MLP" if "mlp" in ops else "unfused"
    whole = sorted({re.split(r"\.\d+\.", name)[-1] for name in report.whole})
    share = report.nbytes / report.dense_nbytes
    found = dict(share=round(share, 4), layers=layers, options=honoured, whole=whole, details=details)
    return _record(mesh, folder, outcome="sharded", **found)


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


def assert_no_worse(found, key):
    """Another release of transformers may rename a type's parts, but the type must go on working."""
    census = pins.read("census")
    if (pinned := census.get(key, {})).get("outcome") != "sharded":
        return
    assert found["outcome"] == "sharded", f"{key} was sharded, and is now {found['outcome']}"
    assert found["share"] <= pinned["share"] + 0.02 and set(found["options"]) >= set(pinned["options"]), (found, pinned)
    assert pinned["layers"] != "block" or found["layers"] == "block", found
    assert found == pinned or transformers.__version__ != census["transformers"], (found, pinned)


@pytest.mark.parametrize(
    "worse", [dict(outcome="not built"), dict(share=0.9), dict(options=[]), dict(layers="unfused")]
)
def test_a_type_that_stops_working_fails(worse):
    pinned = pins.read("census")["llama-CausalLM"]
    assert_no_worse(pinned, "llama-CausalLM")
    with pytest.raises(AssertionError):
        assert_no_worse(pinned | worse, "llama-CausalLM")


@pytest.mark.parametrize(("family", "task"), KINDS, ids=[f"{family}-{task}" for family, task in KINDS])
def test_a_type_is_refused_or_matches_dense_and_saves_and_loads(family, task, request):
    found = finding(family, task)
    if not request.config.getoption("--write-docs"):
        assert_no_worse(found, f"{family}-{task}")
    if found["outcome"] == "not built" and task == "CausalLM":
        pytest.skip("transformers does not build or run it at these sizes")
    if task == "ImageTextToText":  # whose vision encoder may stay whole
        assert found["layers"] == "block", found
    assert task in ("CausalLM", "ImageTextToText") or found.get("share", 1) < 0.7, found


def _under(share):
    return [family for family in CAUSAL if finding(family, "CausalLM").get("share", 1) < share]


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
        findings = {f"{family}-{task}": finding(family, task) for family, task in KINDS}
        pins.write("census", {"transformers": transformers.__version__} | findings)
    if f"transformers {transformers.__version__}," not in generated:
        pytest.skip("the list was written with another release of transformers")
    assert generated == _page()
