"""What `parallelize` adds to a module that it keeps: one subclass, and one `Sharding` that lists the module's roles.

The subclass has the dense class's name and module, since transformers finds a model's code by those. Each of its
methods goes through the roles that override it, and ends at the dense class's.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, partial, update_wrapper
from typing import Any, ClassVar, TypeVar

from torch import nn

Method = TypeVar("Method", bound=Callable[..., Any])
Kind = TypeVar("Kind", bound="Role")


def overrides(name: str) -> Callable[[Method], Method]:
    """Marks a role's method. It is called with the module, the method that it stands for, and that one's arguments."""

    def mark(method: Any) -> Any:
        method.overrides = name
        return method

    return mark


class Role:
    """One change to the way that a module runs."""

    methods: ClassVar[dict[str, str]] = {}  # for each method of the module that it overrides, the name of its own
    properties: ClassVar[dict[str, property]] = {}  # that it adds to the module's class

    def __init_subclass__(cls) -> None:
        marked = {method.overrides: name for name, method in vars(cls).items() if hasattr(method, "overrides")}
        cls.methods = cls.methods | marked

    def finish(self, module: nn.Module) -> None:
        """Called once the whole model has been changed. It cannot fail."""


@dataclass(eq=False)
class Sharding:
    dense_class: Any
    roles: list[Role]  # the innermost first


class MissingMethodError(RuntimeError):
    """A library is not the one that we were written for."""


def require_methods(kind: Any, names: Iterable[str]) -> None:
    """An override of a method that a library has dropped or renamed would never be called."""
    if missing := [name for name in names if not hasattr(kind, name)]:
        owner = f"{kind.__module__}.{kind.__name__}" if isinstance(kind, type) else kind.__name__
        raise MissingMethodError(
            f"{owner} has no {missing[0]}, which tp-triton overrides for a sharded model: "
            "install a release of that library which this tp-triton supports"
        )


def add_role(module: nn.Module, *added: Role) -> None:
    """They wrap those that the module has. One of a kind that it has already takes that one's place."""
    sharding = vars(module).get("tp_sharding")
    earlier = [] if sharding is None else sharding.roles
    roles = list({type(role): role for role in (*earlier, *added)}.values())
    dense = dense_class_of(module) if sharding is None else sharding.dense_class
    if len(roles) > len(earlier):  # FSDP2's subclass of ours would be lost
        module.__class__ = _subclass(dense, tuple(map(type, roles)))
    vars(module)["tp_sharding"] = Sharding(dense, roles)


def dense_class_of(module: nn.Module) -> Any:
    kind = type(module)
    return kind.__bases__[0] if "tp_sharding" in vars(kind) else kind


def role_of(module: Any, kind: type[Kind]) -> Kind | None:
    """The module's own, and not that of one which it wraps and passes attributes on to."""
    sharding = module.__dict__.get("tp_sharding")
    for role in () if sharding is None else sharding.roles:
        if isinstance(role, kind):
            return role
    return None


def known_role(module: nn.Module, kind: type[Role]) -> Any:
    """One that the module is known to have."""
    return role_of(module, kind)


@cache
def _subclass(dense: Any, roles: tuple[type[Role], ...]) -> Any:
    def overriding(name: str) -> Callable[..., Any]:
        places = [(place, role.methods[name]) for place, role in enumerate(roles) if name in role.methods]

        def method(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            call = getattr(super(subclass, module), name)
            if module.tp_sharding is not None:
                for place, own in places:
                    call = partial(getattr(module.tp_sharding.roles[place], own), module, call)
            return call(*args, **kwargs)

        # transformers and the trainers read a method's signature.
        return method if name == "__getattr__" else update_wrapper(method, getattr(dense, name), updated=())

    # A new instance of the subclass, such as a slice of a Sequential, has no `Sharding`, and is dense.
    members = dict(
        __module__=dense.__module__, __qualname__=dense.__qualname__, tp_sharding=None, __reduce_ex__=_reduce
    )
    for role in roles:
        members |= role.properties
    # Always `forward`, or transformers would fix the dense class's as it is now, and a later patch would be lost.
    members |= {name: overriding(name) for name in {"forward", *(name for role in roles for name in role.methods)}}
    subclass: Any = type(dense.__name__, (dense,), members)
    return subclass


class _CopiedOnly:
    """Holds a class for `copy`. Pickle would look the class up by its name, and find the dense one."""

    def __init__(self, kind: type) -> None:
        self.kind = kind

    def __deepcopy__(self, memo: dict[int, Any]) -> "_CopiedOnly":
        return self

    def __reduce__(self) -> Any:
        raise NotImplementedError(
            "pickling, as in torch.save(model), does not work on a sharded model: call "
            "tp_triton.save_pretrained(model, folder), or save its state dict"
        )


def _new(held: _CopiedOnly) -> Any:
    return object.__new__(held.kind)


def _reduce(module: nn.Module, protocol: int) -> tuple[Any, ...]:
    return _new, (_CopiedOnly(type(module)),), module.__getstate__()


def forward_with(module: Any, stand_ins: dict[str, Any]) -> Callable[..., Any]:
    """The dense class's forward, for a call in which other objects stand for some of the module's attributes."""
    return partial(module.tp_sharding.dense_class.forward, View(module, stand_ins))


class View:
    """A module with other objects in place of some attributes, for one call of its class's code.

    Swapping the attributes would show in other threads, and a compiled checkpoint refuses such a side effect.
    """

    def __init__(self, module: nn.Module, stand_ins: dict[str, Any]) -> None:
        object.__setattr__(self, "_viewed", (module, stand_ins))

    def __getattr__(self, name: str) -> Any:
        module, stand_ins = self._viewed
        return stand_ins[name] if name in stand_ins else getattr(module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._viewed[0], name, value)
