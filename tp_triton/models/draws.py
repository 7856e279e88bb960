"""Where a module's own code draws random numbers. The code is read and not run, so a rate of 0 hides nothing."""

import ast
import inspect
import random
import re
import textwrap
from collections.abc import Collection, Iterator
from contextlib import suppress
from types import CodeType, ModuleType
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from tp_triton.models.bytecode import nested

_DRAW = re.compile(
    r"dropout|^rand|bernoulli|multinomial|gumbel|poisson|rrelu|^r?sample$|^(normal|uniform|exponential)_?$"
)
_BY_CHANNEL = re.compile("dropout[123]d|feature_")  # one draw stands for all the features of a token
_OUTSIDE_TORCH = re.compile("^random$")
_MODE = re.compile("^training$")
_LIBRARIES = ("torch", "numpy", "builtins", "tp_triton")  # whose functions are known by their names
_SIZES = ("shape", "size")


def may_draw(module: nn.Module) -> bool:
    """Whether its forward, or a function that this calls, names a way to draw. Its children answer for themselves."""
    return _mentions(_DRAW, _forwards(module), module)


def may_draw_outside_torch(module: nn.Module) -> bool:
    """Whether that code names NumPy's or Python's generator."""
    return _mentions(_OUTSIDE_TORCH, _forwards(module), module)


def reads_mode(module: nn.Module) -> bool:
    """Whether that code asks if it is training. Then it is taken to draw nothing in evaluation."""
    return _mentions(_MODE, _forwards(module), module)


def _forwards(module: nn.Module) -> list[Any]:
    return [vars(kind).get("forward") for kind in type(module).__mro__]


def _mentions(words: re.Pattern[str], waiting: list[Any], module: nn.Module) -> bool:
    seen = set()
    while waiting:
        function = _plain(waiting.pop())
        if not inspect.isfunction(function) or function in seen:
            continue
        seen.add(function)
        names = [name for name in _names(function.__code__) if not isinstance(module._modules.get(name), nn.Module)]
        if any(words.search(name) for name in names):
            return True
        scopes = [vars(module), *map(vars, type(module).__mro__), function.__globals__]
        found = [scope[name] for name in names for scope in scopes if name in scope]
        found += [vars(each).get(name) for each in found if isinstance(each, ModuleType) for name in names]
        if words.search("random") and any(map(_is_of_random, found)):
            return True
        for each in filter(inspect.isroutine, map(_plain, found)):
            if not _of_library(each):
                waiting.append(each)
            elif words.search(getattr(each, "__name__", "")):  # held under another name
                return True
    return False


def _is_of_random(value: Any) -> bool:
    """The module `random` or `numpy.random`, or one of their functions, under any name."""
    if inspect.isroutine(value):
        return isinstance(getattr(value, "__self__", None), random.Random | np.random.RandomState)
    return value is random or value is np.random


def _plain(function: Any) -> Any:
    """Without its decorators, its `self` or a partial's arguments."""
    if isinstance(function, nn.Module | type) or not (callable(function) or isinstance(function, classmethod)):
        return None
    return inspect.unwrap(getattr(function, "__func__", getattr(function, "func", function)))


def _of_library(function: Any) -> bool:
    return (getattr(function, "__module__", None) or "builtins").partition(".")[0] in _LIBRARIES


def _names(code: CodeType) -> Iterator[str]:
    """Of attributes and globals, and of the keywords of calls, which are constants."""
    for each in nested(code):
        yield from each.co_names
        for constant in each.co_consts:
            if isinstance(constant, tuple):
                yield from (item for item in constant if isinstance(item, str))


class Draw(NamedTuple):
    by: Any  # the module or function that is called, if that is known
    on_shard: bool  # for each of a rank's own features, and not for a replicated activation or for each token
    between: bool  # after a column layer, and before the next row layer
    before_row: bool  # before the first one


def read(module: nn.Module, columns: Collection[nn.Module], rows: Collection[nn.Module]) -> list[Draw] | None:
    """The draws of its forward, in order. None if the code cannot be followed from each column layer to a row layer."""
    reader = _Reader(columns, rows)
    try:
        reader.follow_module(module, [], {})
    except (OSError, TypeError, ValueError, SyntaxError):  # it has no source, or none that stands by itself
        return None
    return None if reader.between or reader.uncalled else reader.draws


class _Reader:
    """Goes through the code once, in the order of its text. Its methods return whether a value is a shard."""

    def __init__(self, columns: Collection[nn.Module], rows: Collection[nn.Module]) -> None:
        self.columns, self.rows, self.uncalled = set(columns), set(rows), set(columns)
        self.draws: list[Draw] = []
        self.between, self.before_row = False, True
        self.stack: list[tuple[Any, nn.Module | None]] = []  # functions, each with its `self` if it has one
        self.shards: dict[str, bool] = {}  # the variables of the function on top of the stack, and its "return"

    def follow_module(self, module: nn.Module, args: list[bool], keywords: dict[str, bool]) -> bool:
        if not (isinstance(module, nn.Sequential) and type(module).forward is nn.Sequential.forward):
            return self.follow(inspect.unwrap(type(module).forward), module, args, keywords)
        shard = any(args)
        for child in module:
            shard = self.call_module(child, [shard], {})
        return shard

    def follow(self, function: Any, owner: nn.Module | None, args: list[bool], keywords: dict[str, bool]) -> bool:
        if (function, owner) in self.stack:  # it calls itself
            return any([*args, *keywords.values()])
        (definition,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
        names = function.__code__.co_varnames
        outer, self.shards = self.shards, dict(zip(names if owner is None else names[1:], args)) | keywords
        self.stack.append((function, owner))
        for statement in getattr(definition, "body", ()):
            self.visit(statement)
        self.stack.pop()
        inner, self.shards = self.shards, outer
        return inner.get("return", False)

    def visit(self, node: ast.AST) -> bool:
        match node:
            case ast.Name(name):
                return self.shards.get(name, False)
            case ast.Assign(targets, value):
                shard, sizes = self.visit(value), _is_size(value)
                for target in targets:
                    self.assign(target, shard and not (sizes and isinstance(target, ast.Tuple)))
                return False
            case ast.AnnAssign(target, _, ast.expr() as value) | ast.NamedExpr(target, value):
                return self.assign(target, self.visit(value))
            case ast.AugAssign(target, _, value):
                return self.assign(target, self.visit(value) | self.visit(target))
            case ast.Return(ast.expr() as value):
                self.shards["return"] = self.visit(value) or self.shards.get("return", False)
                return False
            case ast.Attribute(value, name):
                return self.visit(value) and name not in ("dtype", "device", "ndim")
            case ast.Subscript(value) if _is_size(value):  # a batch size, say, is the same on every rank
                return False
            case ast.Call():
                return self.call(node)
        return any([self.visit(child) for child in ast.iter_child_nodes(node)])

    def assign(self, target: ast.AST, shard: bool) -> bool:
        if isinstance(target, ast.Name):
            self.shards[target.id] = shard
        for part in getattr(target, "elts", ()):
            self.assign(part, shard)
        return shard

    def call(self, node: ast.Call) -> bool:
        receiver, args = self.visit(node.func), [self.visit(value) for value in node.args]
        keywords = {keyword.arg or "": self.visit(keyword.value) for keyword in node.keywords}
        given, called = any([*args, *keywords.values()]), self.resolve(node.func)
        name = getattr(node.func, "attr", getattr(node.func, "id", ""))
        if isinstance(called, nn.Module):
            return self.call_module(called, args, keywords)
        function = _plain(called)
        if inspect.ismethod(called) and called.__self__ is self.stack[-1][1]:
            return self.follow(function, self.stack[-1][1], args, keywords)
        helper_draws = not _of_library(function) and _mentions(_DRAW, [function], nn.Module())
        if helper_draws and given and inspect.isfunction(called):  # it may draw for each token, as `drop_path` does
            return self.follow(function, None, args, keywords)
        if name.startswith("new_"):
            return given
        if name in ("to", "type_as", "size"):
            return receiver and not (name == "size" and args)
        drops_weights = name == "scaled_dot_product_attention" and len(args) > 4
        names = " ".join([name, getattr(function, "__name__", ""), *keywords])
        if drops_weights or helper_draws or any(map(_DRAW.search, names.split())):
            self.note(called, (receiver or given) and not (helper_draws or _BY_CHANNEL.search(names)))
        return receiver or given

    def call_module(self, module: nn.Module, args: list[bool], keywords: dict[str, bool]) -> bool:
        inside, shard = set(module.modules()), any([*args, *keywords.values()])
        drawing = [*filter(may_draw, module.modules())]
        if any(type(each) is not nn.Dropout for each in drawing) and (shard or inside & self.columns):
            return self.follow_module(module, args, keywords)
        if inside & self.columns:
            self.uncalled -= inside
            self.between = shard = True
        for each in drawing:
            self.note(each, shard)
        if inside & self.rows:
            self.between = self.before_row = shard = False
        return shard

    def note(self, by: Any, shard: bool) -> None:
        self.draws.append(Draw(by, shard, self.between, self.before_row))

    def resolve(self, node: ast.AST) -> Any:
        """What a name such as `self.layers[0]` or `F.dropout` stands for. None if that depends on the call."""
        function, owner = self.stack[-1]
        with suppress(AttributeError, LookupError, TypeError):
            match node:
                case ast.Name(name) if name not in self.shards:
                    is_self = owner is not None and name == function.__code__.co_varnames[0]
                    return owner if is_self else function.__globals__[name]
                case ast.Attribute(value, name):
                    return getattr(self.resolve(value), name)
                case ast.Subscript(value, ast.Constant(key)):
                    return self.resolve(value)[key]
        return None


def _is_size(node: ast.AST) -> bool:
    """`x.shape` or `x.size()`."""
    return getattr(getattr(node, "func", node), "attr", None) in _SIZES
