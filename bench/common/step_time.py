"""The host's time for a step of `generate()`, as four ratios. None needs a GPU."""

import os
import time
from collections.abc import Callable, Mapping
from functools import partial
from itertools import pairwise
from statistics import median
from typing import Any
from unittest import mock

import torch
from torch.distributed.device_mesh import DeviceMesh

import tp_triton as tp
from bench.common import llama, results, stub_driver, stub_graphs
from bench.common.link import imaginary_mesh
from bench.common.race import DTYPE
from bench.common.results import Row
from bench.common.shapes import LLAMA_8B, Shape
from tp_triton.compute import backend
from tp_triton.models.compat import import_transformers

TINY, VOCAB, TOKENS = Shape("tiny", 64, 128, 2, "silu", True, 4, 2), 256, 32
GLOO, LAYER, GRAPH, COMPILED = TARGETS = {
    "generate() on 2 gloo ranks, over transformers' own TP": 0.8,
    "an eager layer on the stub driver, over a tiny unsharded Llama's": 1.25,
    "a token on the graph path, 32 layers over 2": 1.3,
    "the same with a compiled static cache": 2.0,
}


def generate(model: Any, rows: int = 1, prompt: int = 8, tokens: int = TOKENS, **options: Any) -> Any:
    ids = torch.arange(3, 3 + rows * prompt, device=model.device).view(rows, prompt) % model.config.vocab_size
    return model.generate(ids, max_new_tokens=tokens, do_sample=False, eos_token_id=None, pad_token_id=0, **options)


def _steps_us(model: Any, **options: Any) -> list[float]:
    """This thread's CPU time from each token to the next. A streamer would count as the program's own code."""
    stamps, update = [], model._update_model_kwargs_for_generation

    def stamped(*args: Any, **kwargs: Any) -> Any:
        stamps.append(time.thread_time())
        return update(*args, **kwargs)

    with mock.patch.object(model, "_update_model_kwargs_for_generation", stamped):
        generate(model, **options)
    return [1e6 * (after - before) for before, after in pairwise(stamps)]


def _in_turns(calls: Mapping[Any, Callable[[], list[float]]], rounds: int) -> dict[Any, list[list[float]]]:
    """The first round is left out."""
    samples = [{name: call() for name, call in calls.items()} for _ in range(1 + rounds)][1:]
    return {name: [sample[name] for sample in samples] for name in calls}


def _typical(calls: list[list[float]]) -> float:
    return median(us for steps in calls for us in steps)


def _row(case: str, ours: float, theirs: float, **more: Any) -> Row:
    return {"suite": "generate-host", "case": case, "ours_us": round(ours), "peers_us": {"base": round(theirs)}} | more


@mock.patch.object(backend, "ON_CPU", backend.FALLBACK)
def on_gloo(rounds: int, mesh: DeviceMesh) -> Row:
    """Whole calls by the clock, for each token. The threads are scheduled as in `host_time`'s batch policy."""
    torch.set_num_threads(1)
    for thread in os.listdir("/proc/self/task"):
        os.sched_setscheduler(int(thread), os.SCHED_BATCH, os.sched_param(0))
    dense = llama.dense(TINY, 4, VOCAB, "cpu", torch.float32).eval()
    expected, theirs = generate(dense), llama.by_transformers(dense, mesh)
    models = {"ours": tp.parallelize(dense, mesh), "theirs": theirs}

    def timed(model: Any) -> list[float]:
        start = time.perf_counter(), time.thread_time()
        torch.testing.assert_close(generate(model), expected)
        return [1e6 * (now - then) / TOKENS for now, then in zip((time.perf_counter(), time.thread_time()), start)]

    samples = _in_turns({name: partial(timed, model) for name, model in models.items()}, rounds)
    (ours, own_cpu), (other, other_cpu) = (map(median, zip(*calls)) for calls in samples.values())
    return _row(GLOO, ours, other, note=f"{own_cpu / other_cpu:.2f} in the calling thread's CPU time")


@mock.patch.object(backend, "ON_CPU", backend.FALLBACK)
def on_graphs(rounds: int, mesh: DeviceMesh, deep: int = 32) -> list[Row]:
    """The stand-in's replay takes no time, where CUDA's takes one launch."""
    models = {n: tp.parallelize(llama.dense(TINY, n, VOCAB, "cpu", torch.float32).eval(), mesh) for n in (deep, 2)}
    config = import_transformers().CompileConfig(backend="eager", mode=None, fullgraph=True)
    config._compile_all_devices = True
    rows = []
    for case, options in ((GRAPH, {}), (COMPILED, dict(cache_implementation="static", compile_config=config))):
        with stub_graphs.Cuda().installed() as cuda:
            samples = _in_turns({n: partial(_steps_us, model, **options) for n, model in models.items()}, rounds)
        if [graph.replays for graph in cuda.graphs] != [TOKENS - 1] * 2 * (1 + rounds):
            raise RuntimeError(f"{case}: the steps were not replayed")
        first = median(sum(steps[:2]) for steps in samples[deep]) / 1e3
        note = f"a call's first two steps take {first:.0f} ms at {deep} layers"
        rows.append(_row(case, _typical(samples[deep]), _typical(samples[2]), note=note))
    return rows


def on_stub(layers: int, mesh: DeviceMesh) -> Any:
    """Llama 3 8B's layers, with weights that were never written, since no kernel reads them."""
    return tp.parallelize(llama.dense(LLAMA_8B, layers, VOCAB, "meta", DTYPE).eval(), mesh).to_empty(device="cpu")


def eager_layer(rounds: int, mesh: DeviceMesh) -> Row:
    """What a token costs more with 6 layers than with 2, for each. Attention's core and the cache run on the CPU."""
    stub_driver.install()
    models = {("ours", n): on_stub(n, mesh) for n in (2, 6)}
    models |= {("dense", n): llama.dense(TINY, n, VOCAB, "cpu", torch.float32).eval() for n in (2, 6)}
    samples = _in_turns({key: partial(_steps_us, model, prompt=1) for key, model in models.items()}, rounds)
    ours, dense = ((_typical(samples[name, 6]) - _typical(samples[name, 2])) / 4 for name in ("ours", "dense"))
    return _row(LAYER, ours, dense)


def alone(rounds: int, deep: int = 32) -> list[Row]:
    """As the first of several ranks. The process is good for nothing else afterwards."""
    torch.set_num_threads(1)
    with imaginary_mesh(torch.device("cpu"), TINY.ranks) as mesh:
        replayed = on_graphs(rounds, mesh, deep)
    with imaginary_mesh(torch.device("cpu"), LLAMA_8B.ranks) as mesh:
        return [eager_layer(rounds, mesh), *replayed]


def table(rows: list[Row]) -> str:
    lines = []
    for row in rows:
        ours, base, target = row["ours_us"], row["peers_us"]["base"], TARGETS[row["case"]]
        verdict = f"at most {target}: {'met' if ours <= target * base else 'missed'}"
        lines.append((row["case"], ours, base, f"{ours / base:.2f}", verdict, row.get("note", "")))
    return results.table(("host time", "µs", "over, µs", "ratio", "target", "also"), lines)
