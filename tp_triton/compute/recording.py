"""Watching a function's allocations, PyTorch ops, launches and collectives, and running them again. See `replay`."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from tp_triton import private
from tp_triton.kernels import launcher
from tp_triton.kernels.device import launching_on
from tp_triton.kernels.interpreter import INTERPRETED

Roots = list[Any]  # the function's tensors, and then those that it has allocated
Step = Callable[[Roots], object]

_MOST_BYTES = 2**28  # that a recording keeps alive. A call that allocates more is not bound by the host.
_ALLOCATIONS = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")


class _Place(NamedTuple):
    root: int
    offset: int  # in bytes
    layout: tuple[Sequence[int], Sequence[int]] | None  # shape and strides, unless it is the root itself

    def tensor(self, roots: Roots) -> Tensor:
        root = roots[self.root]
        if self.layout is None:
            return root
        return root.as_strided(*self.layout, root.storage_offset() + self.offset // root.itemsize)


class Replay(NamedTuple):
    steps: list[Step]
    results: list[_Place]
    device: torch.device

    def __call__(self, tensors: Sequence[Any]) -> list[Tensor]:
        roots = list(tensors)
        with launching_on(self.device):
            for step in self.steps:
                step(roots)
        return [place.tensor(roots) for place in self.results]


class _Unrecordable(Exception):
    pass


class Recording(private.Watcher):
    """Tensors are told apart by address. So all that is allocated is kept until the end, and inputs may not overlap."""

    def __init__(self, tensors: Sequence[Any]) -> None:
        super().__init__()
        self._roots, self._spans = list(tensors), [_span(tensor) for tensor in tensors]
        self._inputs, self._device = len(tensors), tensors[0].device
        self._steps: list[Step] = []
        self._last_use: dict[int, int] = {}  # the step, by root
        self._deaf = self._failed = False
        spans = sorted(filter(None, self._spans), key=lambda span: span.start)
        if any(before.stop > after.start for before, after in pairwise(spans)):
            self.give_up()

    def __enter__(self) -> Self:
        launcher.this_thread.watcher = None if self._failed else self
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        launcher.this_thread.watcher = None
        super().__exit__(*error)

    def give_up(self) -> None:
        """The function does something that a list of steps cannot repeat. It goes on unwatched."""
        self._failed, self._roots, launcher.this_thread.watcher = True, [], None

    def launch(self, request: launcher.Request) -> None:
        resolved = launcher.Resolved(request, self._unwatched(request.run))
        self._add(lambda: _launching(resolved, [self._place(tensor) for tensor in request.tensors().values()]))

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """One step, whatever it does inside. It allocates nothing that outlives it."""
        result = self._unwatched(partial(function, *arguments))
        self._add(lambda: self._calling(function, arguments, {}))
        return result

    def borrow(self, function: Callable[..., Tensor], *arguments: Any) -> Tensor:
        """A step that gives a tensor in memory that is not the call's, which may be an earlier such tensor's."""
        result = self._unwatched(partial(function, *arguments))
        self._add(lambda: _appending(self._calling(function, arguments, {})))
        self._spans.append(_span(result))
        self._roots.append(result)
        return result

    def __torch_dispatch__(self, op: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        result = op(*arguments, **(keywords := keywords or {}))
        if self._deaf or self._failed:
            return result
        if not isinstance(result, Tensor):
            # The host may go on to branch on a tensor's values.
            if not op.is_view and any(isinstance(value, Tensor) for value in arguments):
                self.give_up()
        elif self._root_of(result) is None:
            if op.overloadpacket.__name__ in _ALLOCATIONS:
                self._add(lambda: _allocating(result))
            else:
                self._add(lambda: _appending(self._calling(op, arguments, keywords)))
            self._spans.append(_span(result))
            self._roots.append(result)
            if sum(map(len, self._spans[self._inputs :])) > _MOST_BYTES:
                self.give_up()
        elif private.mutates(op):  # and otherwise it is a view, which a `_Place` stands for
            self._add(lambda: self._calling(op, arguments, keywords))
        return result

    def replay(self, results: Sequence[Tensor]) -> Replay | None:
        try:
            places = [self._place(result) for result in results]
        except _Unrecordable:
            return None
        steps: list[Step] = []
        for count, step in enumerate(self._steps):  # free early, or a replay could need more memory than the call
            dead = [root for root, last in self._last_use.items() if last == count - 1 and root >= self._inputs]
            steps += [*(partial(_free, root) for root in dead), step]
        return None if self._failed else Replay(steps, places, self._device)

    def _unwatched(self, function: Callable[[], Any]) -> Any:
        self._deaf, launcher.this_thread.watcher = True, None
        try:
            return function()
        finally:
            self._deaf, launcher.this_thread.watcher = False, self

    def _add(self, make: Callable[[], Step]) -> None:
        try:
            self._steps.append(make())
        except _Unrecordable:
            self.give_up()

    def _root_of(self, tensor: Tensor) -> int | None:
        if not tensor.numel():  # it has no address
            return next((number for number, root in enumerate(self._roots) if root is tensor), None)
        address = tensor.data_ptr()
        return next((root for root in reversed(range(len(self._spans))) if address in self._spans[root]), None)

    def _place(self, tensor: Tensor) -> _Place:
        if self._failed or (number := self._root_of(tensor)) is None or self._roots[number].dtype != tensor.dtype:
            raise _Unrecordable
        root, layout = self._roots[number], (tensor.shape, tensor.stride())
        self._last_use[number], offset = len(self._steps), tensor.data_ptr() - root.data_ptr()
        return _Place(number, offset, None if (offset, *layout) == (0, root.shape, root.stride()) else layout)

    def _calling(self, function: Callable[..., Any], arguments: Sequence[Any], keywords: dict[str, Any]) -> Step:
        def stored(value: Any) -> Any:
            if isinstance(value, list | tuple) and any(isinstance(item, Tensor) for item in value):
                raise _Unrecordable
            return self._place(value) if isinstance(value, Tensor) else value

        return partial(_call, function, list(map(stored, arguments)), {k: stored(v) for k, v in keywords.items()})


def _span(tensor: Tensor | None) -> range:
    if tensor is None or not tensor.numel():
        return range(0)
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize)


def _call(function: Callable[..., Any], arguments: list[Any], keywords: dict[str, Any], roots: Roots) -> Any:
    if keywords:
        keywords = {name: v.tensor(roots) if type(v) is _Place else v for name, v in keywords.items()}
    return function(*[v.tensor(roots) if type(v) is _Place else v for v in arguments], **keywords)


def _free(root: int, roots: Roots) -> None:
    roots[root] = None


def _appending(step: Step) -> Step:
    return lambda roots: roots.append(step(roots))


def _allocating(like: Tensor) -> Step:
    shape, strides, dtype, device = like.shape, like.stride(), like.dtype, like.device
    return lambda roots: roots.append(torch.empty_strided(shape, strides, dtype=dtype, device=device))


def _launching(resolved: launcher.Resolved, places: list[_Place]) -> Step:
    if INTERPRETED:
        return lambda roots: resolved.on_tensors([place.tensor(roots) for place in places])
    return lambda roots: resolved.at_addresses([roots[root].data_ptr() + offset for root, offset, _ in places])
