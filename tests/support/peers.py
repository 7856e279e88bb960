"""Groups whose messages go through peer memory, which on CPUs is memory shared between the ranks' processes."""

import contextlib
import os
from unittest import mock

import pytest

from tests.support.helpers import fresh_mesh
from tests.support.ranks import DEVICE
from tp_triton.comm.groups import link_named, locate

on_cpus = pytest.mark.skipif(DEVICE == "cuda", reason="test_peer_gpu and `check --transport peer` cover a GPU")


def asking_for(transport="peer", mib=1):
    return mock.patch.dict(os.environ, TP_TRITON_TRANSPORT=transport, TP_TRITON_PEER_MIB=str(mib))


def link_of(mesh):
    return link_named(locate(mesh)[0])


@contextlib.contextmanager
def peer_mesh(mesh):
    with asking_for(), fresh_mesh(mesh) as fresh:
        assert link_of(fresh).buffer, link_of(fresh).peer_fault
        yield fresh


def no_process_group():
    return mock.patch("tp_triton.comm.collectives.start", side_effect=AssertionError("a collective went by gloo"))
