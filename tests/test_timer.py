from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tp_triton import timer


def test_the_cpu_form_takes_the_median_after_a_warm_up():
    call = mock.Mock()
    with mock.patch.object(timer, "time") as clock:
        clock.perf_counter.side_effect = [0, 1, 0, 9, 0, 2]
        assert timer.time_us(call, "cpu", repeats=3) == 2e6
    assert call.call_count == 4


class Card:
    """Stands in for `torch.cuda`, with a clock for the host and one for the card, which runs what is queued in turn."""

    def __init__(self):
        self.host_us = self.busy_until_us = 0
        self.cached, self.capturing, self.graphs = False, None, []
        self.cuda = mock.MagicMock(
            Event=self.event, CUDAGraph=self.new_graph, graph=self.capture, synchronize=self.wait
        )

    def queue(self, us):
        self.busy_until_us = max(self.busy_until_us, self.host_us) + us

    def wait(self):
        self.host_us = max(self.host_us, self.busy_until_us)

    def evict(self):
        self.queue(70)
        self.cached = False

    def kernel(self):
        self.queue(1 if self.cached else 10)
        self.cached = True

    def call(self):
        """40 µs on the host, and then 10 on the card from a cold cache."""
        self.host_us += 40
        self.capturing.kernels.append(self.kernel) if self.capturing else self.kernel()

    def event(self, enable_timing):
        def record():
            self.queue(0)
            event.us = self.busy_until_us

        event = SimpleNamespace(
            record=record, synchronize=self.wait, elapsed_time=lambda end: (end.us - event.us) / 1e3
        )
        return event

    def new_graph(self):
        def replay():
            self.host_us += 5
            for kernel in kernels:
                kernel()

        kernels = []
        self.graphs.append(SimpleNamespace(kernels=kernels, replay=replay, reset=kernels.clear))
        return self.graphs[-1]

    @contextmanager
    def capture(self, graph, **options):
        self.capturing = graph
        yield
        self.capturing = None


@pytest.fixture
def card():
    card = Card()
    with mock.patch.multiple(torch, cuda=card.cuda, ones=lambda *_, **__: SimpleNamespace(sum=card.evict)):
        yield card
    timer._workbench.cache_clear()


@pytest.mark.parametrize(("graph", "us"), [(True, 10), (False, 50)])
def test_host_time_counts_unless_the_call_is_in_a_graph(card, graph, us):
    assert timer.samples_us(card.call, "cuda", 3, graph) == pytest.approx([us] * 3)


@pytest.mark.parametrize("failing", [None, "capture", "replay"])
def test_no_graph_outlives_a_timing(card, failing):
    def fail():
        raise RuntimeError("a CUDA error")

    def call():
        card.call()
        if card.capturing and failing:
            fail() if failing == "capture" else card.capturing.kernels.append(fail)

    with pytest.raises(RuntimeError, match="a CUDA error") if failing else nullcontext():
        timer.time_us(call, "cuda")
    assert [graph.kernels for graph in card.graphs] == [[]]


@pytest.mark.parametrize(("us", "rounds"), [(10, 10), (3000, 3), (30_000, 1)])
def test_a_race_takes_device_time_from_a_cold_cache_and_keeps_to_its_budget(card, us, rounds):
    def slow():
        card.host_us += 200
        card.queue(us)

    rival, card.cuda._sleep = mock.Mock(side_effect=slow), lambda cycles: card.queue(cycles / 2000)
    with (
        mock.patch.object(torch, "empty", torch.ones),
        mock.patch.object(timer.time, "perf_counter", lambda: card.host_us / 1e6),
    ):
        assert timer.racer(torch.device("cuda"))([card.call, rival], 12_000) == pytest.approx([10, us])
    assert rival.call_count == rounds and (card.host_us <= 12_000 or rounds == 1)
    assert timer.racer(torch.device("cpu")) is None


@pytest.mark.gpu
@pytest.mark.parametrize("graph", [True, False])
def test_the_cuda_form_runs_the_call(graph):
    count = torch.zeros(1, device="cuda")
    samples = timer.samples_us(lambda: count.add_(1), "cuda", 5, graph)
    assert len(samples) == 5 and min(samples) > 0 and count.item() == (11 if graph else 8)
