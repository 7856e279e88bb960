"""Every causal language model of the installed transformers, and some other kinds, on two ranks with no plan.

What this finds is pinned as the census, from which the manual's list of families and the README's count are written.
`pytest` on this file with `--write-docs` renews all three. With `-k manual` too, it only rewrites the two pages.
"""

import json
import re
import tempfile
import warnings
from functools import cache
from pathlib import Path

import pytest
from torch import nn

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
README, README_COUNT = ROOT / "README.md", re.compile(r"\d+ of \d+ causal")
MOST = 0.65  # of the weights on one of two ranks, for a type to count as sharded and not as partly sharded
LAYERS = ("block", "some blocks", "experts", "fused MLP", "unfused")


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
    report, layers = tp.sharding_report(ours), _layers(ours, trace)
    details = pins.digest([pins.layout(ours), pins.work(trace)])
    blocks = any(role_of(module, BlockLayer) for module in ours.modules())
    tp.save_pretrained(ours, saved := Path(folder, "model"))
    asked = [name for name in OPTIONS if task == "CausalLM" and (blocks or name == "fused_loss")]
    ours, supported = _loaded(saved, mesh, type(dense), asked)
    ours.training = "fused_loss" in supported  # and not its modules, so there is no dropout
    loaded = type(dense).from_pretrained(saved).to(DEVICE)  # which for Youtu zeroes the padding row, as ours must
    found, expected = results(ours, inputs), results(loaded, inputs)
    assert ("output" in found) != ours.training
    assert_as_dense(found, {name: value for name, value in expected.items() if name != "output" or not ours.training})
    if mesh.get_local_rank() == 0:
        dense.save_pretrained(plain := Path(folder, "dense"))
        assert_equal(loaded.state_dict(), type(dense).from_pretrained(plain).to(DEVICE).state_dict())
    whole = sorted({re.split(r"\.\d+\.", name)[-1] for name in report.whole})
    share = report.nbytes / report.dense_nbytes
    found = dict(share=round(share, 4), layers=layers, options=supported, whole=whole, details=details)
    return _record(mesh, folder, outcome="sharded", **found)


def _layers(model, trace):
    """How its layers ran, as one of LAYERS. A first dense layer among layers of another kind does not make "block"."""
    ops = {choice.layer for choice in trace.schedules}
    if ops & {"block", "block of experts"}:
        stacks = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
        mixed = any(len({role_of(layer, BlockLayer) is None for layer in stack}) > 1 for stack in stacks)
        fell_back = any(event.layer in ("layer", "block", "block of experts") for event in trace.unfused)
        return "some blocks" if mixed or fell_back else "block"
    if any(role_of(module, ShardedExperts) for module in model.modules()):
        return "experts"
    return "fused MLP" if "mlp" in ops else "unfused"


def _loaded(folder, mesh, kind, asked):
    """With those of the options that the model supports. Its error for any other must name that option."""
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
    assert "block" not in pinned["layers"] or found["layers"] in ("block", pinned["layers"]), found
    assert found == pinned or transformers.__version__ != census["transformers"], (found, pinned)


@pytest.mark.parametrize(
    "worse", [dict(outcome="not built"), dict(share=0.9), dict(options=[]), dict(layers="some blocks")]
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
    if task == "ImageTextToText":  # whose vision encoder may be replicated
        assert found["layers"] == "block", found
    assert task in ("CausalLM", "ImageTextToText") or found.get("share", 1) < 0.7, found


def test_the_census_has_what_was_found(request):
    if not request.config.getoption("--write-docs") and pins.read("census")["transformers"] != transformers.__version__:
        pytest.skip("the census was taken with another release of transformers")
    found = {"transformers": transformers.__version__} | {f"{name}-{task}": finding(name, task) for name, task in KINDS}
    if request.config.getoption("--write-docs"):
        pins.write("census", found)
    assert found == pins.read("census")


def _names(names):
    return ", ".join(f"`{name}`" for name in names)


def _grouped(types):
    """One row for all the types that get the same."""
    groups = {}
    for name, found in types.items():
        groups.setdefault((LAYERS.index(found["layers"]), -len(found["options"]), *found["options"]), []).append(name)
    rows = [f"| {LAYERS[key[0]]} | {_names(key[2:])} | {_names(names)} |" for key, names in sorted(groups.items())]
    return "\n".join(["| Layers | Options | Types |", "|---|---|---|", *rows])


def _partly_sharded(types):
    """A low share is not enough: at these sizes, replicated experts can weigh nothing next to a dense MLP."""
    return {name: found for name, found in types.items() if found["share"] >= MOST or found["whole"]}


def _replicated(types):
    partly = _partly_sharded(types).items()
    rows = [f"| `{name}` | {found['share']:.0%} | {_names(found['whole'])} |" for name, found in partly]
    return "\n".join(["| Type | Weights | Replicated modules |", "|---|--:|---|", *rows])


def _page_and_count(census):
    version, causal, others = census.pop("transformers"), {}, {}
    for key, found in census.items():
        name, _, task = key.rpartition("-")
        (causal if task == "CausalLM" else others)[name] = found

    def those(outcome):
        return {name: found for name, found in causal.items() if found["outcome"] == outcome}

    accepted, refused, untested = map(those, ("sharded", "refused", "not built"))
    count = len(accepted) - len(_partly_sharded(accepted))
    page = f"""
## Causal language models

transformers {version} has {len(causal)} types.

- **{count} are sharded** throughout.
- {len(accepted) - count} more give the right results, but are only [partly sharded](#partly-sharded).
- {len(refused)} are refused: {_names(refused)}.
- {len(untested)} are [untested](#untested).

{_grouped(accepted)}

### Partly sharded

These types have a module that every rank computes in full, or leave {MOST:.0%} or more of their weights on a rank.

{_replicated(accepted)}

### Untested

transformers does not build or run these types at the test's sizes. Like any model, each is verified when you \
shard it, and may then be refused or be partly sharded: {_names(untested)}.

## Other kinds of model

These are examples of encoders, encoder-decoders, and vision and speech models.

{_grouped(others)}

{_replicated(others)}
"""
    return page, f"{count} of {len(causal)} causal"


def test_the_manual_lists_the_census(request):
    page, count = _page_and_count(pins.read("census"))
    if request.config.getoption("--write-docs"):
        PAGE.write_text(PAGE.read_text(encoding="utf-8").partition(MARK)[0] + MARK + page, encoding="utf-8")
        README.write_text(README_COUNT.sub(count, README.read_text(encoding="utf-8")), encoding="utf-8")
    assert PAGE.read_text(encoding="utf-8").partition(MARK)[2] == page, "renew the page with --write-docs"
    assert README_COUNT.findall(README.read_text(encoding="utf-8")) == [count]
