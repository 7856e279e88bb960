"""The manual's programs run, and its links lead somewhere."""

import inspect
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tp_triton as tp
from examples import gpt
from tests.support.commands import ROOT, script, torchrun
from tests.support.helpers import DEVICE
from tools import pictures
from tp_triton.verification import reference

PAGES = {page: page.read_text(encoding="utf-8") for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
PROGRAMS = [
    pytest.param(page.name, program, id=f"{page.name}-{number}", marks=[pytest.mark.hub] * ("HuggingFaceTB" in program))
    for page, text in PAGES.items()
    if page.name != "commands.md"  # which has a test of its own
    for number, program in enumerate(re.findall(r"^```python\n(.*?)^```", text, re.S | re.M))
]


@pytest.mark.slow
@pytest.mark.parametrize(("page", "program"), PROGRAMS)
def test_a_program_in_the_manual_runs(page, program, tmp_path):
    (path := tmp_path / "program.py").write_text(program, encoding="utf-8")
    if page == "README.md":  # a user's first program, so it gets the real launcher
        torchrun(path, cwd=tmp_path)
    else:
        script(path, count=2 if re.search("init_device_mesh|tp.from_pretrained", program) else 1, cwd=tmp_path)


def test_the_guides_excerpts_are_from_the_examples():
    """The examples run in CI, so an excerpt needs no run of its own."""
    examples = [{line.strip() for line in path.read_text().splitlines()} for path in ROOT.glob("examples/*.py")]
    excerpts = re.findall(r"^```py\n(.*?)^```", PAGES[ROOT / "docs/guide.md"], re.S | re.M)
    assert excerpts
    for excerpt in excerpts:
        assert any(set(excerpt.splitlines()) - {"..."} <= lines for lines in examples), excerpt


def anchors(text):
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall(r"^#+ (.*)", text, re.M)}


def test_links_lead_somewhere():
    links = [(page, link) for page, text in PAGES.items() for link in re.findall(r"\]\((?!http)([^)]+)", text)]
    targets = set()
    for page, link in links:
        file, _, anchor = link.partition("#")
        targets.add(target := (page.parent / file).resolve() if file else page)
        assert target.exists() and (not anchor or anchor in anchors(PAGES[target])), (page.name, link)
    assert set(PAGES) <= targets


def test_the_pages_that_the_code_names_exist():
    sources = [path for folder in ("tp_triton", "kernels", "tools") for path in (ROOT / folder).rglob("*.py")]
    named = {name for path in sources for name in re.findall(r"docs/[\w-]+\.md", path.read_text(encoding="utf-8"))}
    assert named and {ROOT / name for name in named} <= set(PAGES)


def test_every_public_name_is_in_the_reference():
    assert not [name for name in tp.__all__ if f"tp.{name}" not in PAGES[ROOT / "docs/api.md"]]


@pytest.mark.parametrize("name", tp.__all__)
def test_a_public_names_docstring_explains_each_argument(name):
    value = getattr(tp, name)
    explained = ", ".join(re.findall(r"^    (\w[\w, ]*): \S", inspect.getdoc(value), re.M)).split(", ")
    assert value.__doc__ and set(inspect.signature(value).parameters) == set(explained) - {""}
    if from_dense := getattr(value, "from_dense", None):
        assert all(f"`{argument}`" in from_dense.__doc__ for argument in inspect.signature(from_dense).parameters)


def test_the_pictures_are_drawn_from_the_cost_model(tmp_path):
    pytest.importorskip("matplotlib")
    pictures.draw(tmp_path)
    for path in tmp_path.iterdir():
        drawn, kept = (re.findall(r">([^<]+)</text>", p.read_text()) for p in (path, ROOT / "docs/plots" / path.name))
        assert drawn == kept and len(drawn) > 10, "renew them with python -m tools.report"


class DenseGPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(len(gpt.ALPHABET), gpt.HIDDEN)
        shape = gpt.HIDDEN, gpt.HEADS, 4 * gpt.HIDDEN
        self.blocks = nn.Sequential(*(reference.Block(*shape, rope_theta=1e4) for _ in range(gpt.LAYERS)))
        self.head = nn.Linear(gpt.HIDDEN, len(gpt.ALPHABET), bias=False)
        self.embedding.weight = self.head.weight

    def forward(self, ids, targets):
        logits = self.head(F.layer_norm(self.blocks(self.embedding(ids)), (gpt.HIDDEN,)))
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


@pytest.mark.slow
def test_the_gpt_example_follows_the_dense_loss_curve():
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", script("examples/gpt.py", "--steps", 20, count=2))]
    torch.manual_seed(0)
    assert losses == pytest.approx(list(gpt.train(DenseGPT().to(DEVICE), 20, DEVICE)), rel=1e-4)
    assert losses[-1] < 0.7 * losses[0]
