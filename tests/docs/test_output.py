"""The manual's page of commands and reports shows what its examples print. `--write-docs` renews it."""

import re

import pytest

from tests.support.commands import ROOT, script
from tests.support.ranks import DEVICE
from tp_triton.cli.main import main

PAGE = ROOT / "docs/commands.md"
EXAMPLE = re.compile(r"^## (\w+)\n(?:(?!^## ).)*?^```(sh|python)\n([^`]*)^```\n\n```text\n(.*?)^```", re.S | re.M)
NAMES = ["check", "estimate", "sharding_report", "explain", "verify"]


def printed(kind, source, folder, capfd):
    if kind == "sh":
        assert main(source.split()[1:]) == 0
        return capfd.readouterr().out
    (path := folder / "program.py").write_text(source, encoding="utf-8")
    return re.sub(r"^\[Gloo\].*\n", "", script(path, count=2, cwd=folder), flags=re.M)


def without_rounding(text):
    """Which of several rounding errors is the largest depends on the CPU too."""
    return re.sub(r"(?<=The largest error is ).*;|\d\.\de-\d\d", "", re.sub(r" +\n", "\n", text))


@pytest.mark.slow
@pytest.mark.skipif(DEVICE == "cuda", reason="the page shows a CPU's output")
@pytest.mark.parametrize("name", NAMES)
def test_the_page_shows_what_the_example_prints(name, request, tmp_path, capfd):
    page = PAGE.read_text(encoding="utf-8")
    example = next(found for found in EXAMPLE.finditer(page) if found[1] == name)
    output = printed(example[2], example[3], tmp_path, capfd)
    if name == "check":
        parts = output.split("\n\n")
        output = "\n\n".join([*parts[:2], "...", parts[-1]])
    if request.config.getoption("--write-docs"):
        PAGE.write_text(page[: example.start(4)] + output + page[example.end(4) :], encoding="utf-8")
    else:
        assert without_rounding(output) == without_rounding(example[4]), "renew the page with --write-docs"
