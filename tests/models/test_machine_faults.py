"""A proof that fails for want of memory or of a compiler says so, and does not blame the model."""

import os
import tempfile
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from torch.distributed.tensor import DTensor
from triton.runtime import build

import tp_triton as tp
from tests.support.models import as_loaded
from tp_triton.models import trial
from tp_triton.ops import flow

pytestmark = pytest.mark.fallback


def out_of_memory(*_, **__):
    raise torch.OutOfMemoryError("CUDA out of memory")


def building(**environment):
    """Triton's own builder, in that environment."""

    def run(*_, **__):
        getattr(getattr(build, "_find_compiler", None), "cache_clear", int)()
        with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, environment, clear=True):
            try:
                build._build("launcher", f"{folder}/launcher.c", folder, [], [], [], [])
            finally:
                getattr(getattr(build, "_find_compiler", None), "cache_clear", int)()

    return run


CASES = {
    "memory in a shard": (flow, "matmul", out_of_memory, torch.OutOfMemoryError, "Free some"),
    "memory in the dense step": (trial, "seeded_step", out_of_memory, torch.OutOfMemoryError, "Free some"),
    "memory in an optional check": (trial, "_generate", out_of_memory, torch.OutOfMemoryError, "Free some"),
    "no compiler": (flow, "matmul", building(PATH="/none"), RuntimeError, "Failed to find C compiler.*python3-dev"),
    "a compiler that fails": (flow, "matmul", building(CC="/bin/false"), RuntimeError, "CalledProcessError.*Python.h"),
}


@pytest.mark.parametrize("case", CASES)
def test_the_cause_is_raised_on_every_rank_and_the_model_is_left_dense(mesh, case):
    owner, name, fault, kind, message = CASES[case]
    model = as_loaded("phi3", "CausalLM")
    with (
        mock.patch.object(owner, name, fault) if mesh.get_rank() == 1 else nullcontext(),
        pytest.raises(kind, match=f"rank 1 could not run the small copy.*{message}"),
    ):
        tp.parallelize(model, mesh)
    assert not any(isinstance(parameter, DTensor) for parameter in model.parameters())


def test_a_wrapped_cause_counts_and_a_models_own_error_does_not():
    wrapped = ValueError("in a hook")
    wrapped.__cause__ = RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")
    assert trial.lacking(wrapped) == "memory" and trial.lacking(RuntimeError("shapes cannot be multiplied")) is None
