"""Works a call out once for each kind of input, and from then on only repeats what it did.

At a few tokens, choosing configurations and binding kernels' arguments takes the host several times as long as the
card takes to run them. So the second time that a function sees tensors of the same sizes, strides and alignment, its
allocations, launches and collectives are recorded, with each tensor as a place in an input or in an allocation. Later
calls run that list. Unlike a CUDA graph it holds no memory and no address.

The function must depend on nothing but those properties, `what`, and the settings in `_key`.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import Tensor

from tp_triton import private, trace
from tp_triton.compute import backend
from tp_triton.compute.recording import Recording
from tp_triton.kernels import launcher
from tp_triton.schedule import tables

Replays = dict[Hashable, Any]  # a `Replay`; or `_SEEN`; or None where the function cannot be recorded
_NEW, _SEEN = object(), object()
_MOST = 4096


def launches_kernels(tensor: Tensor) -> bool:
    return (tensor.is_cuda or tensor.is_cpu) and backend.backend_for(tensor) is backend.TRITON


def _key(what: Hashable, tensors: Sequence[Any]) -> Hashable:
    kinds = [
        (t.shape, t.stride(), t.dtype, t.data_ptr() & 15, t.get_device(), t.is_neg()) if t is not None else None
        for t in tensors
    ]
    return what, tables.loaded(), backend.forced_gemm(), private.sm_carveout(), private.fp32_precision(), *kinds


def _watched() -> bool:
    return bool(trace.open_traces or private.dispatch_modes() or launcher.hooked())


def recorded(replays: Replays, what: Hashable, tensors: Sequence[Any]) -> Any:
    """The replay that `run` would use now, or None."""
    known = replays.get(_key(what, tensors))
    return None if known is _SEEN or _watched() else known


def run(
    replays: Replays,
    what: Hashable,
    tensors: Sequence[Any],
    function: Callable[[], list[Tensor]],
    first: Callable[[], object] | None = None,
    repeatable: bool = True,
) -> list[Tensor]:
    """`function()`, which uses no tensors but `tensors`. The first of those is not None.

    `first` is called before it, once for each kind of input.
    """
    if not launches_kernels(tensors[0]):
        return function()
    return run_on_any_backend(replays, what, tensors, function, first, repeatable)


def run_on_any_backend(
    replays: Replays,
    what: Hashable,
    tensors: Sequence[Any],
    function: Callable[[], list[Tensor]],
    first: Callable[[], object] | None = None,
    repeatable: bool = True,
) -> list[Tensor]:
    """For a function with so much Python that a replay is quicker even where PyTorch computes."""
    known = replays.get(key := _key(what, tensors), _NEW)
    if known is _NEW:  # most token counts of a prefill never come again, and recording is slow
        if first:
            launcher.unrepeatable()  # of a caller that is being recorded
            first()
        if len(replays) >= _MOST:
            replays.clear()
        replays[key] = _SEEN
    elif known is not None and repeatable and not _watched():
        if known is not _SEEN:
            return known(tensors)
        with Recording(tensors) as recording:
            results = function()
        replays[key] = recording.replay(results)
        return results
    return function()
