"""Installed outside the checkout, every module is there and the command works. The package list is kept by hand."""

import ast
import json
import shutil

import pytest

from tests.support.commands import ROOT, python

MODULES = {
    ".".join(("tp_triton", *path.relative_to(base).with_suffix("").parts)): path
    for base, folder in [(ROOT / "tp_triton", "."), (ROOT, "kernels")]
    for path in (base / folder).rglob("*.py")
    if not path.name.startswith("__")
}
IMPORT_ALL_AND_RUN = f"""
import importlib, os, runpy, sys
for module in {list(MODULES)}:
    assert importlib.import_module(module).__file__.startswith(os.environ["PYTHONPATH"]), module
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_works(source, tmp_path):
    offline = ["--quiet", "--no-deps", "--no-build-isolation", "--no-index"]
    if source == "wheel":
        leftovers = shutil.ignore_patterns(".*", "build", "out", "*.egg-info", "__pycache__")
        python("-m", "pip", "wheel", *offline, shutil.copytree(ROOT, tmp_path / "copy", True, leftovers), cwd=tmp_path)
        (package,) = tmp_path.glob("*.whl")
    elif (ROOT / ".git").exists():
        package = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("not a git checkout")
    site = tmp_path / "site"
    python("-m", "pip", "install", *offline, "--no-compile", "--target", site, package, cwd=tmp_path)
    assert not (site / "kernels").exists()  # it would break transformers
    start = ("-c", IMPORT_ALL_AND_RUN, site / "bin/tp-triton") if source == "wheel" else ("-m", "tp_triton")
    report = json.loads(python(*start, "check", "--tp", 1 + (source == "git"), "--json", cwd=tmp_path, path=site))
    assert report["passed"] and report["backend"].startswith("triton")


LAYERS = (
    "kernels", "private", "imports", "trace", "timer", "sharding", "schedule", "compute", "comm", "ops", "nn",
    "verification", "models", "integrations", "tuning", "cli",
)  # fmt: skip


def test_imports_go_one_way():
    for module, path in MODULES.items():
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("tp_triton"):
                for name in node.names:
                    used = f"{node.module}.{name.name}".split(".")[1]
                    if used in LAYERS:
                        assert LAYERS.index(used) <= LAYERS.index(module.split(".")[1]), f"{module} imports {used}"
