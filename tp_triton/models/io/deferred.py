"""A tensor that is read only when its values are needed, so that a library can load a dense model in no memory."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tp_triton import private

Read = Callable[[], Tensor]
aten = torch.ops.aten
# These go by the bytes and where they lie, which may differ between the file and the tensor.
_VIEWS_OF_BYTES = (aten.view.dtype, aten.as_strided.default)


@dataclass
class _Memory:
    """What a tensor shares with its views."""

    read: Read  # The dtype may still be the file's.
    stored: bool = True  # False once it has been written to. The values are then in host memory.


def _whole(tensor: Tensor) -> Tensor:
    return tensor


class Deferred(Tensor):
    """Stands for a CPU tensor.

    Views, casts and joins, which are what converts a checkpoint's layout, are noted and give another `Deferred`. Any
    other operator reads the values and gives an ordinary tensor, and one that works in place keeps them in memory.
    """

    _memory: _Memory
    _view: Callable[[Tensor], Tensor]

    @staticmethod
    def __new__(cls, like: Tensor, memory: _Memory, view: Callable[[Tensor], Tensor] = _whole) -> "Deferred":
        self = private.without_storage(cls, like)
        self._memory, self._view = memory, view
        return self

    def reader(self) -> Read:
        """Gives the values as they are now, but for a last cast to `dtype`: that is cheaper on a slice of them."""
        read, view = self._memory.read, self._view
        return lambda: view(read())

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        value = value.detach()
        other = value if isinstance(value, Deferred) else Deferred(value, _Memory(lambda: value, stored=False))
        Tensor.data.__set__(self, other)  # type: ignore[attr-defined]
        self._memory, self._view = other._memory, other._view

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        if isinstance(self, torch.nn.Parameter):
            return torch.nn.Parameter(copy, self.requires_grad)
        return copy

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Deferred(shape={list(self.shape)}, dtype={self.dtype})"

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if (noted := _noted(op, args, kwargs)) is not None:
            return noted
        if torch.Tag.inplace_view in op.tags:
            raise NotImplementedError(f"{op} cannot change the shape of a weight while it is being loaded")
        written = private.written_arguments(op, args, kwargs)
        _each(written, _keep_in_memory)
        result = op(*_each(args, values_of), **{name: _each(value, values_of) for name, value in kwargs.items()})
        return written[0] if len(written) == 1 and isinstance(result, Tensor) else result


def deferred(shape: tuple[int, ...], dtype: torch.dtype, read: Read) -> Tensor:
    return Deferred(torch.empty(shape, dtype=dtype, device="meta"), _Memory(read))


def is_stored(tensor: Any) -> bool:
    """Whether all its values are still to be read from the files, so that every rank will find the same."""
    return isinstance(tensor, Deferred) and tensor._memory.stored


def values_of(tensor: Tensor) -> Tensor:
    return tensor.reader()().to(tensor.dtype) if isinstance(tensor, Deferred) else tensor


def _noted(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The operator's result, if it needs no values."""
    first = args[0] if args else None
    if isinstance(first, Deferred) and op in (aten.detach.default, aten.alias.default):
        return Deferred(first, first._memory, first._view)
    if isinstance(first, Deferred) and (op.is_view or op is aten._unsafe_view.default) and op not in _VIEWS_OF_BYTES:
        return _views(first, lambda tensor: op(tensor, *args[1:], **kwargs))
    if op in (aten.cat.default, aten.stack.default):
        if not all(is_stored(part) and part.dtype == first[0].dtype for part in args[0]):  # type: ignore[index]
            return None
        parts = [part.reader() for part in args[0]]
        like = op(_each(first, _outline), *args[1:], **kwargs)
        return Deferred(like, _Memory(lambda: op([read() for read in parts], *args[1:], **kwargs)))
    if not isinstance(first, Deferred) or not is_stored(first):
        return None
    if op is aten.clone.default or (op is aten._to_copy.default and kwargs.get("device", first.device).type == "cpu"):
        like = torch.empty(first.shape, dtype=kwargs.get("dtype") or first.dtype, device="meta")
        return Deferred(like, _Memory(_copier(first, like.dtype)))
    is_whole = first._view is _whole and first.is_contiguous()
    if op is aten.copy_.default and is_whole and is_stored(args[1]) and first.shape == args[1].shape:
        first._memory.read = _copier(args[1], first.dtype)
        return first
    return None


def _views(base: Deferred, view: Callable[[Tensor], Any]) -> Any:
    before, like = base._view, view(_outline(base))
    if isinstance(like, Tensor):
        return Deferred(like, base._memory, lambda tensor: view(before(tensor)))
    return [
        Deferred(part, base._memory, lambda tensor, place=place: view(before(tensor))[place])  # type: ignore[misc]
        for place, part in enumerate(like)
    ]


def _copier(source: Deferred, dtype: torch.dtype) -> Read:
    """Nothing writes to what is read, so a copy needs no memory of its own. An earlier cast's rounding must stay."""
    read, before = source.reader(), source.dtype
    return lambda: (read() if dtype == before else read().to(before)).contiguous()


def _keep_in_memory(tensor: Deferred) -> None:
    if tensor._memory.stored:
        values = tensor._memory.read().to(tensor.dtype, copy=True)
        tensor._memory.read, tensor._memory.stored = lambda: values, False


def _outline(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _each(argument: Any, function: Callable[[Deferred], Any]) -> Any:
    if isinstance(argument, list | tuple):
        return [_each(item, function) for item in argument]
    return function(argument) if isinstance(argument, Deferred) else argument
