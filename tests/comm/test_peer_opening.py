"""First contact with peer memory: what the ranks agree on beforehand, the self-test, and falling back."""

import contextlib
import os
import warnings
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import tp_triton as tp
from tests.support.helpers import assert_as_dense, fresh_mesh, mlp_pair, randn
from tests.support.peers import asking_for, link_of, on_cpus
from tp_triton import private
from tp_triton.comm import machine
from tp_triton.comm.peer import memory, opening
from tp_triton.comm.peer.buffer import Buffer
from tp_triton.kernels.barrier import FLAG_BYTES
from tp_triton.schedule import profiles
from tp_triton.schedule.profiles import Peer

pytestmark = [on_cpus, pytest.mark.fallback]


def _wrong_in_fp16(self, kind, out, source, slot, send=Buffer.send):
    send(self, kind, out, source, slot)
    out[-1:] += out.dtype == torch.float16


FAULTS = {
    "several hosts: .*, far": lambda: mock.patch.object(memory.socket, "gethostname", lambda: "far"),
    "rank 1: OSError: full": lambda: mock.patch.object(torch, "from_file", side_effect=OSError("full")),
    "rank 1: in its self-test, 2 values .* torch.float16": lambda: mock.patch.object(Buffer, "send", _wrong_in_fp16),
    r"rank 0: in its self-test, ranks \[1\] did not come": lambda: mock.patch.object(
        Buffer, "exchange", side_effect=RuntimeError("ptxas")
    ),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_fault_on_one_rank_makes_all_fall_back_with_one_warning(mesh, cause):
    with (
        asking_for(),
        fresh_mesh(mesh) as fresh,
        mock.patch.object(opening, "TEST_SECONDS", 5 if "come" in cause else 60),
    ):
        if "hosts" in cause:  # or the group's own warning about several hosts would count too
            patch = mock.patch.object(machine, "socket", SimpleNamespace(gethostname=str))
        else:
            patch = contextlib.nullcontext()
        fault = FAULTS[cause]() if mesh.get_local_rank() else contextlib.nullcontext()
        with patch, fault, pytest.warns(UserWarning, match=cause) as caught, tp.explain() as trace:
            for _ in range(2):
                assert_as_dense(*mlp_pair(fresh, chunks=2), randn(6, 16))
        assert len(caught) == 1 and {message.transport for message in trace.collectives} == {"gloo"}


@pytest.mark.parametrize(
    ("transport", "mib", "cause"),
    [
        (("peer", "nccl"), (1, 1), r"disagree on TP_TRITON_TRANSPORT \(rank 0: peer; rank 1: nccl\)"),
        (("peer", "peer"), (1, "2GB"), "disagree on TP_TRITON_PEER_MIB"),
        (("Peer", "Peer"), (1, 1), "must be one of auto, nccl, peer, not 'Peer'"),
        (("auto", "auto"), (0, 0), "whole number of MiB from 1 to 16384, not '0'"),
    ],
)
def test_a_bad_setting_is_named_on_every_rank(mesh, transport, mib, cause):
    rank = mesh.get_local_rank()
    with asking_for(transport[rank], mib[rank]), fresh_mesh(mesh) as fresh, pytest.raises(ValueError, match=cause):
        tp.ParallelMLP(8, mesh=fresh)(torch.ones(2, 8))


@pytest.mark.parametrize(
    ("transport", "stored_us", "multicast", "expected"),
    [
        ("auto", None, False, ["gloo", "gloo"]),
        ("auto", (1, 1e9), False, ["peer", "gloo"]),
        ("auto", (1e9, 1e9), False, ["gloo", "gloo"]),
        ("auto", (1, 1), True, ["gloo", "gloo"]),  # measured with a multicast that the group does not have
        ("nccl", (1, 1), False, ["gloo", "gloo"]),
        ("peer", (1e9, 1e9), False, ["peer", "peer"]),
    ],
)
def test_auto_takes_peer_memory_only_at_sizes_where_it_was_measured_faster(
    mesh, transport, stored_us, multicast, expected
):
    curve = stored_us and tuple(zip((2**10, 2**16), stored_us))
    profile = replace(profiles.assumed(None, 2, False), peer=curve and Peer("measured", curve, curve, 1, multicast))
    with (
        asking_for(transport),
        fresh_mesh(mesh) as fresh,
        mock.patch.object(machine, "agreed_profile", lambda *_: profile),
        tp.explain() as trace,
        warnings.catch_warnings(action="error"),
    ):
        for tokens in (4, 1024):
            tp.ParallelMLP(16, mesh=fresh, chunks=1)(torch.ones(tokens, 16))
        assert link_of(fresh).buffer is None or "peer" in expected or multicast
    assert [message.transport for message in trace.collectives if message.kind == "all_reduce"] == expected


@pytest.mark.parametrize(
    ("gpus", "shared", "cause"),
    [
        ([(0, "a"), (1, "b")], "", None),
        ([(0, "a"), (2, "c")], "", "GPU 0 has no peer access to GPU 2"),
        ([(0, "a"), (0, "b")], "", "CUDA_VISIBLE_DEVICES"),
        ([(0, "a"), (3, "d")], "", "CUDA_VISIBLE_DEVICES"),
        ([(0, "a"), (0, "a")], "", "ranks share a GPU"),
        ([(0, "a"), (0, "a")], "1", None),
    ],
)
def test_gpus_that_cannot_reach_each_other_are_found_before_the_rendezvous(gpus, shared, cause):
    with (
        mock.patch.multiple(
            torch.cuda,
            device_count=lambda: 3,
            get_device_properties=lambda index: SimpleNamespace(uuid="abc"[index]),
            can_device_access_peer=lambda one, other: other != 2,
        ),
        mock.patch.dict(os.environ, {memory.SHARED_GPU: shared}),
    ):
        found = memory._out_of_reach(0, gpus)
    assert found is None if cause is None else cause in found


@pytest.mark.parametrize("case", ["multicast", "no multicast on one rank", "offsets", "out of memory"])
def test_symmetric_memory_gives_each_ranks_address(mesh, case):
    """A stand-in for PyTorch's, whose tensor lies at an offset in a block of its pool."""
    rank, block = mesh.get_local_rank(), torch.ones(FLAG_BYTES + 2048, dtype=torch.uint8)
    offsets, met = (512, 1024) if case == "offsets" else (0, 0), []
    starts = [block.data_ptr() if peer == rank else 2**40 for peer in range(2)]

    def empty(nbytes, device):
        if case == "out of memory" and rank:
            raise torch.OutOfMemoryError("full")
        return block[offsets[rank] :][:nbytes]

    def rendezvous(tensor, group):
        met.append(group)
        return SimpleNamespace(buffer_ptrs=starts, multicast_ptr=0 if "no multicast" in case and rank else 2**41)

    with (
        mock.patch.multiple(torch.cuda, set_device=mock.DEFAULT, synchronize=mock.DEFAULT),
        mock.patch.multiple(private, symmetric_empty=empty, symmetric_rendezvous=rendezvous),
        mock.patch.multiple(memory, _uuid=str, _out_of_reach=lambda *_: None),
    ):
        if case == "out of memory":
            with pytest.raises(memory.Unusable, match="rank 1: OutOfMemoryError: full"):
                memory.share(mesh.get_group(), torch.device("cuda", rank), 1024)
            assert not met
            return
        found = memory.share(mesh.get_group(), torch.device("cuda", rank), 1024)
    assert found.addresses == tuple(map(sum, zip(starts, offsets)))
    assert found.multicast == (2**41 if case == "multicast" else None)
    assert found.own.tolist() == [0] * FLAG_BYTES + [1] * 1024


@pytest.mark.oldest
def test_pytorch_has_the_symmetric_memory_that_is_asked_for():
    from torch.distributed import _symmetric_memory as symmetric

    assert all(hasattr(symmetric._SymmetricMemory, name) for name in ("buffer_ptrs", "multicast_ptr"))
    with (
        mock.patch.object(symmetric, "empty", autospec=True) as empty,
        mock.patch.object(symmetric, "rendezvous", autospec=True) as rendezvous,
    ):
        assert private.symmetric_empty(8, torch.device("cuda")) is empty.return_value
        assert private.symmetric_rendezvous(torch.ones(1), mock.Mock()) is rendezvous.return_value


def test_the_self_test_runs_its_gemms_on_the_callers_stream_and_its_transfers_beside_them(mesh):
    """cuBLAS keeps a workspace of 32 MiB for each stream that it has run on."""
    own, gemms, transfers, send = torch.cpu.current_stream(), [], [], Buffer.send

    def noting(*arguments):
        transfers.append(torch.cpu.current_stream())
        send(*arguments)

    with (
        asking_for(),
        fresh_mesh(mesh) as fresh,
        mock.patch.object(opening, "_busy", lambda _: gemms.append(torch.cpu.current_stream())),
        mock.patch.object(Buffer, "send", noting),
    ):
        assert link_of(fresh).buffer is not None
    assert gemms == [own] * 10 and len(transfers) == 20 and own not in transfers
