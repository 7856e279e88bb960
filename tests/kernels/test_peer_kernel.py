"""The all-reduce over peer memory, under the interpreter, between real processes."""

import ctypes
import os
import random
import time
from datetime import timedelta
from itertools import product
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import triton.language as tl
from torch.distributed.device_mesh import init_device_mesh
from triton.runtime.interpreter import TensorHandle

from tests.support.commands import forked
from tests.support.helpers import DTYPES, assert_equal, from_all_ranks
from tests.support.peers import asking_for, link_of, on_cpus, peer_mesh
from tp_triton.kernels import barrier
from tp_triton.kernels.exchange import KINDS

pytestmark = [on_cpus, pytest.mark.oldest]


def send(link, kind, mine, offset=0, inside=True):
    """The result, copied at once. If `inside`, the whole end of the message lies in the buffer, as a GEMM's would."""
    whole = len(mine) * link.ranks if kind == "all_gather" else len(mine)
    slot = link.slot(offset, (whole,), mine.dtype, mine.device)
    source = slot.copy_(mine) if inside and kind != "all_gather" else mine
    out = mine.new_empty(whole // link.ranks) if kind == "reduce_scatter" else slot if inside else mine.new_empty(whole)
    return link.run_through(kind, out, source, slot).clone()


def expected(kind, everyone, rank):
    """Summed in fp32 in the order of the ranks, and rounded once."""
    if kind == "all_gather":
        return torch.cat(list(everyone))
    total = sum(part.float() for part in everyone).to(everyone[0].dtype)
    return total.chunk(len(everyone))[rank] if kind == "reduce_scatter" else total


def check_every_kind(link):
    for (kind, dtype), (count, inside) in zip(product(KINDS, DTYPES), [(8, True), (2056, False), (4104, True)] * 3):
        ragged = 3 * (kind == "all_reduce")
        everyone = torch.randn(link.ranks, count * link.ranks + ragged).to(dtype)
        everyone = everyone[:, :count].contiguous() if kind == "all_gather" else everyone
        found = send(link, kind, everyone[link.rank], 128 * count % 1024, inside)
        assert_equal(found, expected(kind, everyone, link.rank))


@pytest.mark.ranks(2, 3)
def test_sums_are_in_fp32_and_have_the_same_bits_on_every_rank(mesh):
    with peer_mesh(mesh) as fresh:
        check_every_kind(link := link_of(fresh))
        for count, dtype in product((1, 70_001), DTYPES[::2]):  # PyTorch copies the larger in and out
            everyone = torch.randn(link.ranks, count).to(dtype)
            assert_equal(send(link, "all_reduce", everyone[link.rank], 0, False), expected("", everyone, 0))
        unaligned = torch.ones(8 * link.ranks + 1)[1:]
        assert_equal(send(link, "all_gather", unaligned), torch.ones(8 * link.ranks**2))


def switch(buffers, multicast):
    """What an NVSwitch does, in place of the inline PTX, which the interpreter cannot run."""

    def vector(rank, address):
        return np.ctypeslib.as_array((ctypes.c_int32 * 4).from_address(buffers[rank] + int(address) - multicast))

    def run(asm, constraints, arguments, dtypes, *_):
        asm, (*operands, mask) = str(getattr(asm, "value", asm)), (value.handle.data for value in arguments)
        words = np.zeros((len(mask), 4), np.int32)
        for lane in np.flatnonzero(mask) if "multimem" in asm else ():
            copies = [vector(rank, operands[0][lane]) for rank in range(len(buffers))]
            if "ld_reduce" in asm:
                dtype = torch.bfloat16 if "bf16" in asm else torch.float16 if "f16" in asm else torch.float32
                words[lane] = expected("", [torch.from_numpy(c).view(dtype) for c in copies], 0).view(torch.int32)
            for copy in copies if "multimem.st" in asm else ():
                copy[:] = [word[lane] for word in operands[1:]]
        return [tl.tensor(TensorHandle(w.copy(), tl.int32), tl.block_type(tl.int32, [len(w)])) for w in words.T]

    return mock.patch.object(tl, "inline_asm_elementwise", run)


@pytest.mark.ranks(3)
def test_the_multimem_form_addresses_and_packs_its_vectors_rightly(mesh):
    with peer_mesh(mesh) as fresh:
        buffer = (link := link_of(fresh)).buffer
        buffer.peers = buffer.peers._replace(multicast=2**45)
        with switch(buffer.peers.buffers, 2**45):
            check_every_kind(link)


def wrong_rounds(link, rounds, without=None):
    """Every rank sleeps at random before its message and after each barrier. `without` is a barrier's number."""
    meet, chance, wrong = barrier.meet, random.Random(link.rank), 0

    def delayed(*arguments):
        first = arguments[-1]
        faults = tl.zeros((), tl.int32) if without == (1 if first else 2) else meet(*arguments)
        time.sleep(chance.choice([0, 0, 0.03]))
        return faults

    with mock.patch.object(barrier, "meet", delayed):
        for number in range(rounds):
            kind = KINDS[number % 3] if without is None else KINDS[0]
            everyone = torch.randint(-8, 9, (link.ranks, 8 * link.ranks)).bfloat16()
            time.sleep(chance.choice([0, 0, 0.03]))
            found = send(link, kind, everyone[link.rank], inside=number % 2 == 0)
            wrong += not torch.equal(found, expected(kind, everyone, link.rank))
    return wrong


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("without", [None, 1, 2])
def test_sums_are_exact_under_random_delays_and_wrong_without_either_barrier(mesh, without):
    with peer_mesh(mesh) as fresh:
        wrong = wrong_rounds(link_of(fresh), 24, without)
        assert (sum(from_all_ranks(torch.tensor(wrong), mesh)) > 0) == (without is not None)


def test_the_count_of_barriers_may_wrap(mesh):
    with peer_mesh(mesh) as fresh:
        link = link_of(fresh)
        link.buffer.memory.own[: barrier.FLAG_BYTES].view(torch.int64).fill_(2**63 - 3 * barrier.TAGS)
        dist.barrier(mesh.get_group())
        assert wrong_rounds(link, 6) == 0


@pytest.mark.ranks(3)
def test_a_rank_that_never_comes_is_named_and_the_group_stays_broken(mesh):
    with peer_mesh(mesh) as fresh:
        link = link_of(fresh)
        link.buffer.peers = link.buffer.peers._replace(patience_ms=300)
        for _ in range(2 * (link.rank != 1)):
            with pytest.raises(RuntimeError, match=r"ranks \[1\] did not come within 0.3 s"):
                send(link, "all_reduce", torch.ones(8))


@pytest.mark.parametrize("other", [torch.ones(16), torch.ones(16).half()], ids=["size", "dtype"])
def test_ranks_that_send_different_messages_get_an_error_and_no_sum(mesh, other):
    with peer_mesh(mesh) as fresh:
        link = link_of(fresh)
        with pytest.raises(RuntimeError, match=rf"ranks \[{1 - link.rank}\] sent a message of another size"):
            send(link, "all_reduce", other if link.rank else torch.ones(8))


def outlive_the_second_rank():
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    with asking_for():
        link = link_of(init_device_mesh("cpu", (3,)))
    assert link.buffer.peers.patience_ms == 120_000
    link.buffer.peers = link.buffer.peers._replace(patience_ms=1000)
    if link.rank == 1:
        os.kill(os.getpid(), 9)
    send(link, "all_reduce", torch.ones(8))


@pytest.mark.slow
def test_a_rank_that_is_killed_is_named_and_leaves_no_file():
    before = set(Path("/dev/shm").iterdir())
    first, killed, last = forked(outlive_the_second_rank, 3)
    assert (first.status, killed.status, last.status) == (1, -9, 1)
    assert all("ranks [1] did not come" in end.err for end in (first, last))
    assert not [path for path in set(Path("/dev/shm").iterdir()) - before if not path.name.startswith("sem.")]
