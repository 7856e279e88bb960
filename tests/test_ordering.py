"""The real pipeline on the stand-in GPU of `hostile`, and proof that each of its waits is needed and is checked."""

import ast
import contextlib
import inspect
from unittest import mock

import pytest
import torch

import tp_triton as tp
from tests.helpers import DEVICE, assert_equal
from tests.hostile import NEVER_RECORDED, Gpu, OrderingError
from tests.scenarios import COLLECTIVES, LAYERS, FormulaLink, Scenario
from tp_triton.comm import link as collectives
from tp_triton.comm import pipeline
from tp_triton.comm.pipeline import HAND_OVER, Needed, Transfer
from tp_triton.ops import flow
from tp_triton.ops.mlp import mlp
from tp_triton.schedule import cost, profiles

pytestmark = [
    pytest.mark.fallback,
    pytest.mark.skipif(DEVICE == "cuda", reason="test_streams_gpu has the real streams"),
]
SEEDS = range(12)


@contextlib.contextmanager
def on(gpu):
    with mock.patch.object(pipeline, "streams_for", lambda device: gpu.streams), gpu:
        yield flow.Pipeline(FormulaLink(gpu.send).start, torch.device("cpu"))
    gpu.drain()


def check_layer(seed, *arguments, **options):
    scenario = Scenario(*arguments, **options)
    with mock.patch.object(flow.Pipeline, "run", flow.Pipeline.run_serial):
        serial = scenario.run()
    assert all(tensor.isfinite().all() for tensor in serial)
    with on(gpu := Gpu(seed)):
        found = scenario.run(gpu.send)
    assert_equal(found, serial)


def check_dropped_references(seed):
    """The chunks keep nothing of what they send."""
    x, out = torch.arange(8.0).view(4, 2), torch.zeros(4, 4)

    def program(row):
        yield Transfer("all_gather", out[row], x[row] + 1, Needed.LAST)

    with on(Gpu(seed)) as runner:
        runner.run([program(row) for row in range(4)])
        found = out + 0
    assert_equal(found, torch.stack([COLLECTIVES["all_gather"](row + 1) for row in x]))


def check_an_error_in_flight(seed):
    """The buffers are freed as soon as the error is out, so the caller's stream must be behind all that uses them."""

    def program(buffer, row):
        if row == 2:
            raise MemoryError
        yield Transfer("all_reduce", part := buffer[row].fill_(1), part, Needed.LAST)

    gpu = Gpu(2 * seed)  # sends on the link stream, as NCCL does
    with on(gpu) as runner, pytest.raises(MemoryError):
        buffer = torch.empty(3, 2)
        try:
            runner.run([program(buffer, row) for row in range(3)])
        finally:
            seen = buffer + 0
    assert_equal(seen[:2], torch.full((2, 2), 2.0))


def check_turns(seed, hand_over=True):
    """A chunk starts only once the one before has reached its last GEMM."""
    gpu, log = Gpu(seed), []

    def program(number):
        gpu.defer(log.append, f"first {number}")
        if hand_over:
            yield HAND_OVER
        gpu.defer(log.append, f"last {number}")

    with on(gpu) as runner:
        runner.run([program(number) for number in range(4)])
    assert [step for step in log if "first" in step] == [f"first {number}" for number in range(4)]
    return log


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_any_legal_order_gives_the_serial_result(layer, sequence_parallel):
    for seed in SEEDS:
        wider = dict(dtype=torch.bfloat16, reduce_dtype=torch.float32) if seed % 3 == 0 else {}
        check_layer(seed, layer, sequence_parallel, chunks=1 + seed % 5, **wider)


def test_a_chunk_may_start_beside_the_last_gemm_before_it_and_no_sooner():
    logs = [check_turns(seed) for seed in SEEDS]
    assert all(check_turns(seed, hand_over=False) == sorted(logs[0], key=lambda step: step[-1]) for seed in SEEDS)
    assert any(log.index("first 1") < log.index("last 0") for log in logs)


def mutants():
    """`Pipeline`'s source without one of its waits, its events or its held reference."""
    source = inspect.getsource(pipeline.Pipeline)
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Call):
            name, lines = getattr(node.func, "attr", None) or node.func.id, source.splitlines()
            if name in ("wait", "wait_event", "wait_stream", "_land"):
                instead = "None"
            elif name == "record_event":
                instead = "NEVER_RECORDED"
            elif name == "_Flight":
                instead = ast.unparse(node).replace("transfer", "transfer._replace(out=None, source=None)")
            else:
                continue
            line = lines[node.lineno - 1]
            lines[node.lineno - 1] = line[: node.col_offset] + instead + line[node.end_col_offset :]
            yield pytest.param("\n".join(lines), id=f"{node.lineno}: {ast.unparse(node)}")


def check_all(source):
    scope = vars(pipeline) | {"streams_for": lambda device: pipeline.streams_for(device)}
    scope["NEVER_RECORDED"] = NEVER_RECORDED
    exec(source, scope)
    with mock.patch.object(flow, "Pipeline", scope["Pipeline"]):
        for seed in SEEDS:
            check_turns(seed)
            check_turns(seed, hand_over=False)
            check_dropped_references(seed)
            check_an_error_in_flight(seed)
            for layer, sequence_parallel, chunks in [("mlp", True, 2), ("column", True, 2), ("mlp", False, 1)]:
                check_layer(seed, layer, sequence_parallel, chunks)


def test_the_pipeline_as_it_is_passes_all_of_them():
    check_all(inspect.getsource(pipeline.Pipeline))


@pytest.mark.parametrize("source", list(mutants()))
def test_taking_out_any_wait_event_or_reference_is_caught(source):
    with pytest.raises(AssertionError):
        check_all(source)


def test_the_stand_in_refuses_a_host_wait():
    with pytest.raises(OrderingError, match="host waits"), Gpu(0):
        torch.ones(1).item()


@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_the_cost_model_plays_the_order_that_the_pipeline_issues(sequence_parallel):
    with tp.explain() as trace:
        Scenario("block", sequence_parallel, tokens=7).run()
    sizes = [size * (1 + sequence_parallel) for size in trace.schedules[0].sizes]
    work = cost.Work("block", 8, (8, 8), 2, True, sequence_parallel, 4, 4)
    spans = [span for span in cost.timeline(work, sizes, profiles.preset("nvlink", 2)) if span.lane == "link"]
    assert [c.nbytes for c in trace.collectives[: len(spans)]] == [sizes[span.chunk] * 8 * 4 for span in spans]


def test_inference_holds_one_chunk_of_the_hidden_stripe():
    layer, x = tp.ParallelMLP(4, 1000, chunks=8), torch.ones(64, 4)
    scenario = Scenario("mlp", False, chunks=8, tokens=32, size=4)
    weights = layer._weights()
    gpu = Gpu(0)
    with on(gpu), torch.no_grad(), collectives.substitute("formula", FormulaLink(gpu.send)):
        mlp(x, weights, scenario.options)
    stripe = 64 * 1000 * 4
    assert stripe / 8 <= gpu.peak_bytes < 3.2 * stripe / 8  # the fallback has two temporaries that the kernel does not


@pytest.mark.parametrize("layer", LAYERS)
def test_ten_times_the_tokens_take_at_most_ten_times_the_memory(layer):
    peaks = []
    for tokens in (60, 600):
        scenario = Scenario(layer, True, tokens=tokens)
        with on(gpu := Gpu(0)):
            scenario.run(gpu.send)
        peaks.append(gpu.peak_bytes)
    assert 5 * peaks[0] < peaks[1] <= 10 * peaks[0]
