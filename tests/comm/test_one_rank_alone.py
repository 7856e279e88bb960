"""A call that a dense program leaves to one rank, or to several threads, raises. It neither hangs nor sums wrongly."""

import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch.distributed as dist

import tp_triton as tp
from tests.support.helpers import fresh_mesh
from tests.support.models import batch, pair, wait
from tp_triton.comm import health
from tp_triton.comm.groups import link_named

pytestmark = [pytest.mark.fallback, pytest.mark.oldest]
CALLS = {
    "generate": lambda model, _: model.generate(**batch(labels=False), max_new_tokens=2),
    "save_pretrained": tp.save_pretrained,
    "full_state_dict": lambda model, _: tp.full_state_dict(model),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("other", ["waits at a barrier", "ends"])
def test_a_call_on_the_first_rank_alone_names_the_other(mesh, tmp_path, name, other):
    with fresh_mesh(mesh) as fresh, mock.patch.object(health, "STUCK_SECONDS", 0):
        model, _ = pair(fresh, "llama")
        if mesh.get_local_rank() == 0:
            with pytest.raises(RuntimeError, match=rf"rank 0 came to .*{name}\(\), but rank 1 .* on all of them"):
                CALLS[name](model, tmp_path)
        elif other == "ends":
            link_named(model.lm_head.group).close()
        wait(mesh if other == "ends" else fresh)
    assert not any(tmp_path.iterdir())


def test_a_rank_that_is_only_late_is_waited_for(mesh):
    with fresh_mesh(mesh) as fresh, mock.patch.object(health, "STUCK_SECONDS", 0):
        model, dense = pair(fresh, "llama")
        dist.barrier(fresh.get_group())
        threading.Event().wait(3 * mesh.get_local_rank())
        assert tp.full_state_dict(model).keys() == dense.state_dict().keys()


def test_two_threads_at_once_on_one_rank_raise_on_all(mesh):
    with fresh_mesh(mesh) as fresh, ThreadPoolExecutor(1) as thread:
        model, inputs = pair(fresh, "llama")[0], batch()
        thread.submit(model, **inputs).result()  # one after the other is fine
        model(**inputs)
        if mesh.get_local_rank() == 0:
            model.model.norm.register_forward_hook(lambda *_: thread.submit(model, **inputs).result())
        with pytest.raises(RuntimeError, match="on rank 0, two threads called a model at once"):
            model(**inputs)
