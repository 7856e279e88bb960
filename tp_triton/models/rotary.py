"""A model's own rotary function: whether it computes what our kernel does, and calling the kernel in its place.

Attention's forward finds that function among its Python module's globals, which dense models read too. So the function
stays, and a `StandIn` is put beside it under another name. A sharded attention runs a copy of its forward that differs
only in that name. The copy has the same globals, so it sees any later patch of them, and the compiler can trace it.
"""

import dis
import inspect
import sys
from dataclasses import dataclass
from functools import cache
from itertools import product
from types import CellType, FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tp_triton import private
from tp_triton.compute import fallback
from tp_triton.models import compat, hints
from tp_triton.models.roles import dense_class_of
from tp_triton.nn.fusion import fuses_unless, is_patched, undecorated
from tp_triton.ops.rotary import TableInputs, rotate_by_tables

_PREFIX = "_tp_triton_"
_AXIS = "unsqueeze_dim"  # the argument that says where the heads are
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_SIZES = (8, 520)  # of a probe's heads: a width that is written into the function cannot suit both


# Recognising it


class Form(NamedTuple):
    """Of a function `(q, k, cos, sin)` or `(x, cos, sin)` that computes what the kernel does."""

    turned: int  # how many tensors
    axis: int  # of the heads, unless the call says
    width: int  # of its tables for each pair of features: 1 or 2
    partial: bool  # it takes tables that cover only the start of a head
    contiguous: bool  # its results are, whatever the order of its inputs' memory
    dtypes: dict[tuple[torch.dtype, ...], torch.dtype]  # of its results, by those of the heads and the tables


def _functions_behind(source: ModuleType, name: str) -> dict[str, Any]:
    """The global of that name, and those that it uses. Raises unless a probe can show all that they do."""
    found, waiting = {}, [name]
    while waiting:
        key = waiting.pop()
        found[key] = value = vars(source).get(key)
        if value is torch:
            continue
        function = compat.hub_function(value)
        if not inspect.isfunction(function):
            raise ValueError(f"it depends on {key}, which is not a plain function")
        if function.__globals__ is not vars(source) or function.__code__.co_qualname != key:
            raise ValueError(f"{key} was patched when the model was sharded")
        for step in dis.get_instructions(function):
            if step.opcode in dis.hasjrel and not step.opname.endswith("_NONE"):
                raise ValueError(f"{key} has branches, which a probe could miss")
            if step.opname == "LOAD_GLOBAL" and step.argval not in found:
                waiting.append(step.argval)
    return found


def _form_of(function: Any) -> Form:
    """Raises if it has none."""
    parameters = inspect.signature(function).parameters
    names = list(parameters)
    count = names.index("cos") if "cos" in names else 0
    if count not in (1, 2) or names[count + 1 : count + 2] != ["sin"]:
        raise ValueError("it takes other arguments than the kernel")
    axis = parameters[_AXIS].default if _AXIS in parameters else 1

    def probe(size: int, columns: int, width: int, dtypes: Any = (torch.float32,) * 2, axis: int = 1) -> Any:
        """Its first result, if they are all the kernel's. Small integers times powers of two keep every sum exact."""
        generator = torch.Generator().manual_seed(0)
        most = 2.0**20 if dtypes == (torch.float32,) * 2 else 1.0
        scales = torch.tensor([1 / most, 1.0, most], dtype=torch.float32, device="cpu")

        def integers(*shape: int) -> Tensor:
            return torch.randint(-7, 8, shape, generator=generator, device="cpu")

        given = [(integers(2, 3, heads, size) * scales[:, None, None]).to(dtypes[0]) for heads in (4, 2)[:count]]
        cos, sin = [integers(2, 3, columns).to(dtypes[1]) for _ in range(2)]
        heads = [x.transpose(1, 2) for x in given]
        expected = [torch.empty_like(x, dtype=torch.float32) for x in heads]
        for x, out in zip(heads, expected):
            fallback.rotary_tables(x, None, out, None, cos, sin, columns // width, False)
        try:
            found = function(*(heads if axis == 1 else given), cos, sin, **({_AXIS: axis} if _AXIS in names else {}))
            found = [y if axis == 1 else y.transpose(1, 2) for y in ([found] if count == 1 else found)]
            pairs = zip(found, expected, strict=True)
            same = all(y.dtype == found[0].dtype and torch.equal(y.float(), z) for y, z in pairs)
        except Exception:  # the model's own code, which need not take such inputs
            return None
        return found[0] if same else None

    def holds(width: int, covered: float) -> bool:
        cases = product(_SIZES, (1, 2) if _AXIS in names else (1,))
        return all(probe(n, int(n * covered) * width // 2, width, axis=each) is not None for n, each in cases)

    width = next((width for width in (2, 1) if holds(width, 1)), None)
    results = {pair: probe(8, 4 * width, width, pair) for pair in product(_DTYPES, repeat=2)} if width else {}
    if width is None or any(result is None for result in results.values()):
        raise ValueError("it does not compute what the kernel does")
    contiguous = results[torch.float32, torch.float32].is_contiguous()
    return Form(count, axis, width, holds(width, 0.5), contiguous, {pair: y.dtype for pair, y in results.items()})


def _put_stand_in(source: ModuleType, name: str) -> None:
    """One that earlier models use is kept, unless the functions have changed into others that have a form."""
    earlier = vars(source).get(_PREFIX + name)
    if earlier is not None and earlier.form is not None and earlier.patch() is None:
        return
    try:
        functions = _functions_behind(source, name)
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            new = StandIn(source, name, functions, _form_of(compat.hub_function(functions[name])))
    except ValueError as error:
        new = StandIn(source, name, {}, None, str(error))
    if earlier is None or earlier.form is None or new.form is not None:
        setattr(source, _PREFIX + name, new)


# Putting ours in its place


@dataclass(eq=False)
class Rewritten:
    """The forward of an attention's class, calling stand-ins."""

    original: Any  # or None if it was patched
    forward: Any

    def holds_for(self, module: Any) -> bool:
        reason = None
        if module.tp_sharding.dense_class.forward is not self.original:
            reason = f"{type(module).__name__} has a patched forward"
        elif compat.has_hub_kernel(module):
            reason = f"{type(module).__name__} has a kernel from the Hub"
        return fuses_unless("rotary", reason)


def rewrite(module: nn.Module) -> Rewritten | None:
    """None if the module's forward calls no rotary function by a global name. The module is not touched."""
    kind = dense_class_of(module)
    inner = inspect.unwrap(kind.forward)
    if not inspect.isfunction(inner) or not (names := _rotary_names(inner)):
        return None
    if is_patched(kind):
        return Rewritten(None, None)
    source = sys.modules.get(inner.__globals__["__name__"])
    if source is None or vars(source) is not inner.__globals__ or not (forward := _renamed(kind.forward, names)):
        return None
    for name in names:
        _put_stand_in(source, name)
    return Rewritten(kind.forward, forward)


@cache
def _rotary_names(function: Any) -> tuple[str, ...]:
    """Code has one list of names for its globals and its attributes, so a name that is both cannot be changed."""
    steps = [step for step in dis.get_instructions(function) if step.opcode in dis.hasname]
    attributes = {step.argval for step in steps if step.opname != "LOAD_GLOBAL"}
    return tuple(name for name in function.__code__.co_names if hints.ROTARY.fullmatch(name) and name not in attributes)


@cache
def _renamed(function: Any, names: tuple[str, ...]) -> Any:
    """A copy that reads the stand-ins, inside copies of its decorators. None if one of them cannot be copied."""
    code, cells = function.__code__, function.__closure__ or ()
    if undecorated(function) is function:
        code = code.replace(co_names=tuple(_PREFIX + name if name in names else name for name in code.co_names))
    else:
        held, inner = CellType(function.__wrapped__), _renamed(function.__wrapped__, names)
        if inner is None or held not in cells:
            return None
        cells = tuple(CellType(inner) if cell == held else cell for cell in cells)
    copy = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


# Running it


@dataclass(eq=False)
class StandIn:
    """Takes a rotary function's arguments. It runs the kernel, or else whatever now has that function's name."""

    source: ModuleType
    name: str
    functions: dict[str, Any]  # by their names in `source`, as they were probed
    form: Form | None
    unfit: str | None = None  # why it has no form

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        form = self.form
        reason = self.unfit if form is None else self.patch() or _obstacle_to_call(form, args, kwargs)
        if form is None or reason is not None:
            fuses_unless("rotary", f"{self.name}: {reason}")
            return getattr(self.source, self.name)(*args, **kwargs)
        swapped = kwargs.get(_AXIS, form.axis) == 2
        heads = [x.transpose(1, 2) for x in args[:-2]] if swapped else args[:-2]
        q, k, cos, sin = heads[0], heads[1] if form.turned == 2 else None, args[-2], args[-1]
        # The model may go on to view a result, so its memory is in the order that the function's would be.
        by_token = swapped if form.contiguous else bool(q.stride(1) < q.stride(2))
        results = rotate_by_tables(TableInputs(q, k, cos, sin), form.width, by_token, form.dtypes[q.dtype, cos.dtype])
        results = [y.transpose(1, 2) for y in results] if swapped else results
        return tuple(results) if form.turned == 2 else results[0]

    def patch(self) -> str | None:
        for name, function in self.functions.items():
            if getattr(self.source, name) is not function:
                return f"{name} has been patched"
            if not isinstance(function, nn.Module):
                continue
            if "forward" in function.__dict__ or private.has_hooks(function) or private.has_global_hooks():
                return f"{name} has a hook or a patched forward"
        return None


def _obstacle_to_call(form: Form, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    axis = kwargs.get(_AXIS, form.axis)
    if len(args) != form.turned + 2 or len(kwargs) > (1 if _AXIS in kwargs else 0) or axis not in (1, 2):
        return "it is given other arguments than the kernel takes"
    if not all([isinstance(x, Tensor) for x in args]):
        return "an argument is not a tensor"
    q, k, cos, sin = args[0], args[-3], args[-2], args[-1]
    if torch.is_grad_enabled() and (cos.requires_grad or sin.requires_grad):
        return "the cosines or the sines need a gradient"
    if q.dtype != k.dtype or cos.dtype != sin.dtype or (q.dtype, cos.dtype) not in form.dtypes:
        return f"the kernel does not take {q.dtype} and {k.dtype} with tables of {cos.dtype} and {sin.dtype}"
    if not q.device == k.device == cos.device == sin.device:
        return "its arguments are on different devices"
    if not _shapes_fit(form, q.shape, k.shape, cos.shape, 3 - axis) or cos.shape != sin.shape:
        return "the tables are not [batch, sequence, features] of those heads"
    return None


def _shapes_fit(form: Form, q: torch.Size, k: torch.Size, table: torch.Size, tokens: int) -> bool:
    """`tokens` is the sequence's axis in `q` and `k`."""
    if len(q) != 4 or len(k) != 4 or len(table) != 3 or table[2] % form.width:
        return False
    covered = table[2] // form.width * 2
    if not (covered == q[3] or (form.partial and 0 < covered < q[3])):
        return False
    return q[0] == k[0] and q[3] == k[3] and q[tokens] == k[tokens] == table[1] and (table[0] == 1 or table[0] == q[0])
