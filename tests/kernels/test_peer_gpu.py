"""The loads-and-stores form on one card. Each rank is a stream, and its buffer an ordinary allocation."""

import pytest
import torch

from tests.kernels.test_peer_kernel import expected
from tests.support.helpers import DTYPES, assert_equal, integers
from tp_triton.comm.peer.buffer import Buffer
from tp_triton.comm.peer.memory import Memory
from tp_triton.kernels.barrier import FLAG_BYTES
from tp_triton.kernels.exchange import KINDS, Peers

pytestmark = pytest.mark.gpu


def buffers(ranks):
    owns = [torch.zeros(FLAG_BYTES + 2**24, dtype=torch.uint8, device="cuda") for _ in range(ranks)]
    addresses, reports = tuple(own.data_ptr() for own in owns), torch.zeros(ranks, 4, dtype=torch.int32, device="cuda")
    return [
        Buffer(
            Memory(own, addresses, None, None), Peers(addresses, None, report[:1], rank, 4, 2000, False), range(ranks)
        )
        for rank, (own, report) in enumerate(zip(owns, reports))
    ]


def warm(ranks, dtype):
    """Loading a kernel waits for those that run, so it must not happen while another rank's is waiting."""
    lone = buffers(ranks)[0]
    lone.peers = lone.peers._replace(patience_ms=1)
    slot = lone.slot(0, (8,), dtype)
    lone.send("all_reduce", slot, slot, slot)
    slot.copy_(slot + 1)
    torch.cuda._sleep(1)
    return lone.fault()


def test_a_wait_is_bounded_and_names_the_ranks():
    assert warm(3, torch.float32) == "ranks [1, 2] did not come within 0.001 s"


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("share", [8, 2**19 + 8])
def test_delayed_ranks_get_exact_results_from_replays_of_their_graphs(ranks, dtype, kind, share):
    warm(ranks, dtype)
    group, streams = buffers(ranks), [torch.cuda.Stream() for _ in range(ranks)]
    sources = integers(ranks, share * (1 if kind == "all_gather" else ranks), dtype=dtype)
    outs, graphs = sources.new_empty(ranks, share * (1 if kind == "reduce_scatter" else ranks)), []
    for buffer, stream, out, source in zip(group, streams, outs, sources):
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(graphs[-1], stream=stream):
            buffer.send(kind, out, source, buffer.slot(128, (share * ranks,), dtype))
    for number in range(50):
        sources.copy_(integers(*sources.shape, dtype=dtype))
        torch.cuda.synchronize()
        for rank, (graph, stream) in enumerate(zip(graphs, streams)):
            with torch.cuda.stream(stream):
                torch.cuda._sleep(200_000 * (rank == number % ranks))
                graph.replay()
        torch.cuda.synchronize()
        assert [buffer.fault() for buffer in group] == [None] * ranks
        assert_equal(list(outs), [expected(kind, sources, rank) for rank in range(ranks)])
