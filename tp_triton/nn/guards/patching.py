"""The three ways in which a guard is put on PyTorch."""

from collections.abc import Callable
from functools import partial, wraps
from types import FunctionType
from typing import Any

from torch.distributed.tensor import DTensor

from tp_triton import private
from tp_triton.nn.guards.meshes import is_ours


def put_around(function: Any, wrapper: Callable[..., Any]) -> None:
    """Calls go to `wrapper`, with the original first. It changes the function object, which others already hold."""

    def redirected(*args: Any, tp_wrapper: Any = None, **kwargs: Any) -> Any:
        return tp_wrapper(*args, **kwargs)

    original = FunctionType(
        function.__code__, function.__globals__, function.__name__, function.__defaults__, function.__closure__
    )
    original.__kwdefaults__, original.__annotations__ = function.__kwdefaults__, function.__annotations__
    function.__wrapped__, function.__kwdefaults__ = original, {"tp_wrapper": partial(wrapper, original)}
    function.__code__ = redirected.__code__


def guard_method(name: str, guard: Callable[..., Any]) -> None:
    """On our tensors, DTensor's method calls `guard`, with the original first."""
    original = getattr(DTensor, name)

    @wraps(original)
    def method(self: DTensor, *args: Any, **kwargs: Any) -> Any:
        return guard(original, self, *args, **kwargs) if is_ours(self) else original(self, *args, **kwargs)

    private.never_compile(method)
    setattr(DTensor, name, method)


def guard_operator(op: Any, guard: Callable[..., Any]) -> None:
    """With one of our tensors among its arguments, the ATen operator calls `guard`, with itself first."""

    def handler(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return guard(op, *args, **kwargs) if any(map(is_ours, args)) else private.dispatch_as_usual(op, args, kwargs)

    private.never_compile(handler)
    private.handle_operator(op, handler)
