"""A test that takes `mesh` runs on each rank of a real process group: two ranks, unless marked `ranks(1, 3)`.

Without a GPU the kernels run under Triton's interpreter. A test marked `fallback` uses their PyTorch fallbacks instead.
"""

import gc
import os
import shutil
import tempfile
from contextlib import suppress

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # NumPy's threads would spin against the other ranks'
os.environ["GLOO_SOCKET_IFNAME"] = "lo"  # the host's name may not resolve

import pytest
import torch
from hypothesis import settings

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads it on import
    # Inductor would probe each instruction set, and keep a pool of compilers, in processes that each import torch.
    os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
os.environ["TP_TRITON_CACHE"] = (_cache := tempfile.TemporaryDirectory()).name  # never the user's tables
torch.set_num_threads(1)
with suppress(OSError):  # only for speed: gloo's threads would preempt each other, and spin. Children inherit it.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

from tests.support import ranks  # noqa: E402
from tp_triton.schedule import tables  # noqa: E402


def pytest_addoption(parser):
    parser.addoption("--write-docs", action="store_true", help="renew the parts of the manual that tests write")
    parser.addoption("--part", choices=["quick", "rest"], help="only what `make test` runs, or only the other tests")
    parser.addoption("--one-case", action="append", default=[], metavar="FILE", help="one case of each test in it")


def pytest_generate_tests(metafunc):
    if "mesh" in metafunc.fixturenames:
        marker = metafunc.definition.get_closest_marker("ranks")
        metafunc.parametrize("mesh", marker.args if marker else [2], ids=lambda count: f"{count}ranks")


def first_cases(items):
    """One case of every test: its first on two ranks, if it has one."""
    chosen = {}
    for item in sorted(items, key=lambda item: "2ranks" not in item.name):
        chosen.setdefault((item.path, item.originalname), item)
    return set(chosen.values())


def pytest_collection_modifyitems(config, items):
    """Files with slow tests go first, so that the short ones even out the workers' ends."""
    sampled = [item for item in items if item.nodeid.partition("::")[0] in config.getoption("--one-case")]
    left_out = set(sampled) - first_cases(sampled)
    if part := config.getoption("--part"):
        quick = first_cases(item for item in items if not any(map(item.get_closest_marker, ("slow", "long", "hub"))))
        left_out |= set(items) - quick if part == "quick" else quick
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]
    slow = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: item.path not in slow)


@pytest.fixture(scope="session", autouse=True)
def fork_servers(request):
    """A fixture, so that the servers and their children inherit pytest's capture of their output."""
    gc.freeze()  # or each full collection walks all that was imported
    items = request.session.items
    counts = [item.callspec.params["mesh"] for item in items if "mesh" in item.fixturenames]
    if counts or any(item.get_closest_marker("slow") for item in items):
        ranks.start_servers(max(counts, default=1))


@pytest.fixture(scope="module", autouse=True)
def no_proofs_from_other_files():
    """A stored proof would pass over a planted fault, or keep it, and timing decides which files share a worker."""
    shutil.rmtree(f"{_cache.name}/proofs", ignore_errors=True)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    arguments = {name: pyfuncitem.funcargs[name] for name in pyfuncitem._fixtureinfo.argnames}
    fallback = pyfuncitem.get_closest_marker("fallback") is not None
    if "mesh" in arguments:
        ranks.pool.run(pyfuncitem.module.__name__, pyfuncitem.originalname, arguments, fallback)
    else:
        torch.manual_seed(0)  # as the ranks do, so that a test's data does not depend on the tests before it
        with ranks.kernels(fallback):
            pyfuncitem.obj(**arguments)
    return True


def pytest_sessionfinish():
    ranks.pool.stop(grace=10)  # time to write their coverage


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty folder as the user's cache."""
    monkeypatch.setenv("TP_TRITON_CACHE", str(tmp_path))
    tables.loaded.cache_clear()
    yield tmp_path
    tables.loaded.cache_clear()


# The same examples on every run. `--hypothesis-profile long` searches further.
settings.register_profile("long", max_examples=1000, **ranks.SEEDED)
settings.register_profile("quick", max_examples=30, **ranks.SEEDED)
settings.load_profile("quick")
