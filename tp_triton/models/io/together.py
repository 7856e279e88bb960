"""Work on files, which can fail on one rank and not on another."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from tp_triton.comm.agreement import has_peers


@contextmanager
def failing_together(mesh: DeviceMesh | None, what: str, kind: type[Exception] | None = None) -> Iterator[None]:
    """If the body raises on any rank of the mesh, the others raise OSError. A collective, so the body may have none.

    The rank that failed raises its own error, as a `kind` if that is given.
    """
    try:
        yield
    except Exception as error:  # whatever it is, the other ranks are waiting to hear
        _first_failure(mesh, cause := f"{type(error).__name__}: {error}")
        if kind:
            raise kind(f"cannot {what}: {cause}") from error
        raise
    if failure := _first_failure(mesh, None):
        raise OSError(f"cannot {what}: {failure}")


def _first_failure(mesh: DeviceMesh | None, own: str | None) -> str | None:
    if mesh is None:
        return own
    failure = own and f"on rank {mesh.get_rank()}, {own}"
    for group in filter(has_peers, mesh.get_all_groups()):
        failures: list[Any] = [None] * group.size()
        dist.all_gather_object(failures, failure, group=group)
        failure = next(filter(None, failures), None)
    return failure
