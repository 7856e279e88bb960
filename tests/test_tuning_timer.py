from unittest import mock

import pytest
import torch

from tp_triton.tuning import timer


def test_the_cpu_form_takes_the_median_after_a_warm_up():
    call = mock.Mock()
    with mock.patch.object(timer, "time") as clock:
        clock.perf_counter.side_effect = [0, 1, 0, 9, 0, 2]
        assert timer.time_us(call, "cpu", repeats=3) == 2e6
    assert call.call_count == 4


@pytest.mark.parametrize("graph", [True, False])
def test_the_cuda_form_on_a_stand_in(graph):
    """Each timed call lies alone between its events, right after an eviction, and the warm-ups do not count."""
    log = mock.MagicMock()
    log.cuda.get_device_properties.return_value.L2_cache_size = 8
    log.cuda.Event.return_value.elapsed_time.side_effect = [0.001, 0.009, 0.002]
    with mock.patch.multiple(torch, cuda=log.cuda, ones=log.ones):
        try:
            assert timer.time_us(log.work, "cuda", repeats=3, graph=graph) == 2
        finally:
            timer._workbench.cache_clear()
    names = [name.rpartition(".")[2] for name, *_ in log.mock_calls]
    timed = [name for name in names[names.index("sum") :] if name != "__exit__"]
    one = ["sum", "record", "replay" if graph else "work", "record"]
    assert timed == [*one * 6, "synchronize", *["elapsed_time"] * 3]
    if graph:
        assert names[: names.index("graph")].count("work") == 3


@pytest.mark.gpu
@pytest.mark.parametrize("graph", [True, False])
def test_the_cuda_form_runs_the_call(graph):
    count = torch.zeros(1, device="cuda")
    samples = timer.samples_us(lambda: count.add_(1), "cuda", 5, graph)
    assert len(samples) == 5 and min(samples) > 0 and count.item() == (11 if graph else 8)
