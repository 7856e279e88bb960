"""The functions of `nn.init` that go by a tensor's shape, on our parameters. For other tensors they are unchanged."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from tp_triton import private
from tp_triton.nn.guards.meshes import is_ours, require_all_ranks
from tp_triton.nn.guards.patching import put_around
from tp_triton.nn.guards.writes import split_with_axes
from tp_triton.nn.state import fill_from_first_rank
from tp_triton.sharding import Split


@cache
def extend_initialisers() -> None:
    """Once a process."""
    put_around(private.fans, _dense_fans)
    for function in (nn.init.dirac_, nn.init.eye_, nn.init.orthogonal_, nn.init.sparse_, nn.init.trunc_normal_):
        put_around(function, _fill_as_dense)


def _dense_fans(original: Callable[[Tensor], tuple[int, int]], tensor: Tensor) -> tuple[int, int]:
    """Xavier's and Kaiming's functions would take an extra axis for a convolution's."""
    split = split_with_axes(tensor)
    return original(torch.empty(split.dense_shape, device="meta") if split and split.dense_shape else tensor)


def _fill_as_dense(original: Callable[..., Tensor], tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """These look at all of a matrix's entries together, so it is drawn in full and then sliced. A collective."""
    if (split := split_with_axes(tensor)) is None and not is_ours(tensor):
        return original(tensor, *args, **kwargs)
    split = split or Split(tuple(tensor.shape))
    whole = torch.empty(split.dense_shape or split.shape, dtype=tensor.dtype, device=tensor.device)
    original(whole, *args, **kwargs)
    if isinstance(tensor, DTensor):
        require_all_ranks(tensor, f"nn.init.{original.__name__}")
    if not tensor.is_meta:
        fill_from_first_rank(tensor, split.from_dense(whole))
    return tensor
