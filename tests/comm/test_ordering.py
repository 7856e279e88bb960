"""The real pipeline on the stand-in GPU of `hostile`, and proof that each of its waits is needed and is checked."""

import ast
import contextlib
import inspect
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import tp_triton as tp
from tests.support.helpers import DEVICE, assert_equal
from tests.support.hostile import NEVER_RECORDED, Gpu, OrderingError
from tests.support.scenarios import COLLECTIVES, LAYERS, PROFILE, FormulaLink, Scenario, at_once
from tp_triton.comm import pipeline
from tp_triton.comm.groups import substitute
from tp_triton.comm.pipeline import Transfer
from tp_triton.kernels.launch import describe
from tp_triton.ops import flow, mlp
from tp_triton.schedule import chunks, cost
from tp_triton.schedule.work import Mixture, Needed, Work

pytestmark = [
    pytest.mark.fallback,
    pytest.mark.skipif(DEVICE == "cuda", reason="test_streams_gpu has the real streams"),
]
SEEDS = range(12)


@contextlib.contextmanager
def on(gpu):
    with mock.patch.object(pipeline, "streams_for", lambda device: gpu.streams), gpu:
        yield flow.Pipeline(FormulaLink(gpu.send), torch.device("cpu"))
    gpu.drain()


def check_layer(seed, *arguments, **options):
    scenario = Scenario(*arguments, **options)
    serial = scenario.run(serial=True)
    assert all(tensor.isfinite().all() for tensor in serial)
    with on(gpu := Gpu(seed)):
        found = scenario.run(gpu.send)
    assert_equal(found, serial)


def check_dropped_references(seed):
    """The chunks keep nothing of what they send."""
    x, out = torch.arange(8.0).view(4, 2), torch.zeros(4, 4)

    def program(row):
        runner.before_gemm()
        yield Transfer("all_gather", out[row], x[row] + 1, Needed.LAST)

    with on(Gpu(seed)) as runner:
        runner.run([program(row) for row in range(4)])
        found = out + 0
    assert_equal(found, torch.stack([COLLECTIVES["all_gather"](row + 1) for row in x]))


def check_an_error_in_flight(seed):
    """The buffers are freed as soon as the error is out, so the caller's stream must be behind all that uses them."""

    def program(buffer, row):
        runner.before_gemm()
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


@pytest.mark.parametrize("layer", [*LAYERS, "head and loss", "experts"])
@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_any_legal_order_gives_the_serial_result(layer, sequence_parallel):
    for seed in SEEDS:
        wider = dict(dtype=torch.bfloat16, reduce_dtype=torch.float32) if seed % 3 == 0 else {}
        check_layer(seed, layer, sequence_parallel, chunks=1 + seed % 5, **wider)


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_with_adapters_too(layer, sequence_parallel):
    for seed, rate in enumerate((0.0, 0.0, 0.5)):
        check_layer(seed, layer, sequence_parallel, chunks=1 + seed, lora=rate)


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
            elif ast.unparse(node) == "self._flying.append(flight)":
                instead = (
                    f"({ast.unparse(node)}, setattr(flight, 'transfer', Transfer('', 0, 0, flight.transfer.needed)))"
                )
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
            check_dropped_references(seed)
            check_an_error_in_flight(seed)
            for layer, sequence_parallel, count in [("mlp", True, 2), ("column", True, 2), ("mlp", False, 1)]:
                check_layer(seed, layer, sequence_parallel, count)


def test_the_pipeline_as_it_is_passes_all_of_them():
    check_all(inspect.getsource(pipeline.Pipeline))


@pytest.mark.parametrize("source", list(mutants()))
def test_taking_out_any_wait_event_or_reference_is_caught(source):
    with pytest.raises(AssertionError):
        check_all(source)


def test_the_stand_in_refuses_a_host_wait():
    with pytest.raises(OrderingError, match="host waits"), Gpu(0):
        torch.ones(1).item()


def traced(scenario):
    """The call's schedules; and forward and backward, each GEMM's size and SMs, and each transfer's kind and bytes."""
    gemms = []

    def matmul(a, b, out, epilogue, b_up, spare_sms, joined, launch=flow.matmul):
        launch(a, b, out, epilogue, b_up, 0, joined)
        problem = describe(a, b, epilogue, b_up, joined)
        gemms.append((sorted([problem.m, problem.n * problem.ways, problem.k + problem.rank]), PROFILE.sms - spare_sms))

    with (
        mock.patch.object(flow, "matmul", matmul),
        mock.patch.object(flow, "_shares_sms", lambda tensor: True),
        tp.explain() as trace,
    ):
        scenario.run()
    return trace, gemms


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("sequence_parallel", [False, True])
@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("lora", [None, 0.0])
def test_the_cost_model_plays_the_gemms_and_transfers_that_the_pipeline_issues(layer, sequence_parallel, count, lora):
    scenario = Scenario(layer, sequence_parallel, count, tokens=7, lora=lora)
    trace, gemms = traced(scenario)
    work = Work(layer, 8, tuple(scenario.parallel.widths), 2, layer in ("mlp", "block"), sequence_parallel, 4, 4)
    work = work._replace(frozen=lora is not None, adapters=(16,) * (scenario.factors // 2))
    forward, backward = ([size * work.slices for size in choice.sizes] for choice in trace.schedules)
    beside, modelled, messages = chunks.plan_backward(work, 14, count, PROFILE).beside, [], []
    with (
        mock.patch.object(cost, "gemm_us", lambda m, n, k, _, sms, __: modelled.append((sorted([m, n, k]), sms)) or 1),
        mock.patch.object(type(PROFILE), "link_us", lambda _, *message: messages.append(message) or 1),
    ):
        cost.timeline(work, forward, PROFILE)
        cost.timeline(work, backward, PROFILE, beside)
    assert modelled == gemms
    norms_gradients = ("all_reduce", 2 * 8 * 4)
    sent = [message for message in trace.collectives if (message.kind, message.nbytes) != norms_gradients]
    assert messages == [(message.kind, message.nbytes, message.overlapped) for message in sent]


@pytest.mark.parametrize("sequence_parallel", [False, True])
@pytest.mark.parametrize("count", [1, 3])
def test_the_cost_model_plays_the_transfers_of_a_block_of_experts(sequence_parallel, count):
    trace, _ = traced(Scenario("experts", sequence_parallel, count, tokens=7))
    work = Work("block", 8, (8, 8), 2, True, sequence_parallel, 4, 4, mixture=Mixture(3, 2, 2))
    forward, backward = ([size * work.slices for size in choice.sizes] for choice in trace.schedules)
    beside, messages = chunks.plan_backward(work, 14, count, PROFILE).beside, []
    with mock.patch.object(
        type(PROFILE), "link_us", lambda _, kind, nbytes, capped: messages.append((kind, capped)) or 1
    ):
        cost.timeline(work, forward, PROFILE)
        cost.timeline(work, backward, PROFILE, beside)
    sent = [message for message in trace.collectives if (message.kind, message.nbytes) != ("all_reduce", 2 * 8 * 4)]
    assert messages == [(message.kind, message.overlapped) for message in sent]


@pytest.mark.parametrize("layer", [*LAYERS, "head and loss"])
@pytest.mark.parametrize("sequence_parallel", [False, True])
@pytest.mark.parametrize("count", [1, 2, 4])
def test_a_transfer_is_capped_exactly_when_a_gemm_runs_beside_it(layer, sequence_parallel, count):
    """Beside it means launched after it, and before the wait for it. Such a GEMM leaves SMs free, and no other does."""
    flights, gemms = [], []

    def send(self, kind, out, source, capped):
        at_once(COLLECTIVES[kind], out, source)
        flights.append(flight := SimpleNamespace(capped=capped, gemms=0, flying=True))
        return SimpleNamespace(wait=lambda: setattr(flight, "flying", False))

    def matmul(a, b, out, epilogue, b_up, spare_sms, joined):
        flying = [flight for flight in flights if flight.flying]
        gemms.append((spare_sms, PROFILE.link_sms if flying else 0))
        for flight in flying:
            flight.gemms += 1

    with (
        mock.patch.object(FormulaLink, "send", send),
        mock.patch.multiple(flow, matmul=matmul, _shares_sms=torch.is_tensor),
    ):
        Scenario(layer, sequence_parallel, count).run()
    assert all(spared == wanted for spared, wanted in gemms)
    assert [flight.capped for flight in flights] == [flight.gemms > 0 for flight in flights]
    assert not any(flight.flying for flight in flights)
    assert count == 1 or any(flight.capped for flight in flights)


def test_inference_holds_one_chunk_of_the_hidden_shard():
    layer, x = tp.ParallelMLP(4, 1000, chunks=8), torch.ones(64, 4)
    scenario = Scenario("mlp", False, chunks=8, tokens=32, size=4)
    weights = layer._weights()
    gpu = Gpu(0)
    with on(gpu), torch.no_grad(), substitute("formula", FormulaLink(gpu.send)):
        mlp.mlp(x, weights, mlp.Settings(scenario.parallel, "relu"))
    shard = 64 * 1000 * 4
    assert shard / 8 <= gpu.peak_bytes < 3.2 * shard / 8  # the fallback has two temporaries that the kernel does not


@pytest.mark.parametrize("layer", LAYERS)
def test_ten_times_the_tokens_take_at_most_ten_times_the_memory(layer):
    peaks = []
    for tokens in (60, 600):
        scenario = Scenario(layer, True, tokens=tokens)
        with on(gpu := Gpu(0)):
            scenario.run(gpu.send)
        peaks.append(gpu.peak_bytes)
    assert 5 * peaks[0] < peaks[1] <= 10 * peaks[0]
