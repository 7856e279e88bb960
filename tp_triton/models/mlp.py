"""A model's own MLP: recognising it, sharding its layers, and running them as one op."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Node

from tp_triton.compute.fallback import activate
from tp_triton.kernels.activation import ACTIVATIONS
from tp_triton.kernels.config import cdiv
from tp_triton.models import compat, hints, linear, randomness, replicated, tracing
from tp_triton.models.linear import features_of
from tp_triton.models.norms import add_and_normalise, branch_end
from tp_triton.models.plan import MLP, BertMLP, find, join, matches, part_of
from tp_triton.models.roles import Role, overrides
from tp_triton.models.surgery import Surgery
from tp_triton.models.tracing import arguments_of, is_close, numbers, probe
from tp_triton.nn import arguments
from tp_triton.nn.fusion import Decision, Part, fuses_unless, obstacle, patch_of
from tp_triton.nn.heads import ColumnWithAxes
from tp_triton.nn.linear import ColumnParallelLinear
from tp_triton.nn.mlp import fused_mlp
from tp_triton.ops import mlp
from tp_triton.ops.parallel import Parallel
from tp_triton.sharding import Split

_STOCK = {nn.TransformerEncoderLayer: "dropout2", nn.TransformerDecoderLayer: "dropout3"}  # with what follows the MLP
_HIDDEN, _INNER = 8, 12  # of the layers that stand in for a module's own when it is probed


# Recognising it


def style_of(module: nn.Module) -> MLP | None:
    """One that replaces the module's forward if that is an MLP and no more. Otherwise the forward stays."""
    for first, up, out in hints.MLPS:
        shapes = [features_of(part_of(module, name)) for name in (first, up or first, out)]
        if not (shapes[0] and shapes[2] and shapes[0] == shapes[1]):
            continue
        packed = not up and shapes[0][1] == 2 * shapes[2][0]
        if packed or shapes[0][1] == shapes[2][0]:
            inner = [name for name in hints.INNER_DROPOUTS if type(part_of(module, name)) is nn.Dropout]
            inline = MLP(first, None, out, up, packed=packed, dropout=(*inner, *tracing.rates_of(module)), inline=True)
            return (_bert if "." in first else _alone)(module, inline) or inline
    return None


def _alone(module: nn.Module, names: MLP) -> MLP | None:
    given = list(arguments_of(module))

    def read(result: Any) -> MLP | None:
        then, result = tracing.dropouts(module, result)
        found = _read(module, names, result, given[0])
        return found and replace(found, then=then)

    return tracing.shape_of(module, given, read) if len(given) == 1 else None


def _read(module: nn.Module, names: MLP, result: Any, x: str) -> MLP | None:
    out, hidden = tracing.call(result)
    dropout, hidden = tracing.dropouts(module, hidden)
    factors = tracing.operands(hidden, operator.mul)
    if out != names.out or len(factors) != 1 + bool(names.up or names.packed):
        return None
    for activated, *gated in (factors, factors[::-1]):
        activation, pre = tracing.call(activated)
        if isinstance(pre, Node) and pre.target in (F.gelu, F.relu, F.silu) and not any(pre.kwargs.values()):
            activation, pre = pre.target.__name__, pre.args[0]
        elif activation is None or not is_elementwise(find(module, activation)):
            continue
        sources = [_source(node, x) for node in (pre, *gated)]
        expected = [(names.first, 0), (names.first, 1)] if names.packed else [(names.first, None), (names.up, None)]
        if sources == expected[: len(sources)]:
            functional = not all(isinstance(find(module, name), nn.Module) for name in dropout)
            return replace(names, activation=activation, dropout=dropout, inline=functional)
    return None


def _source(node: Any, x: str) -> tuple[str | None, Any]:
    """The layer that computes `node` from the input, and which half of its output it is."""
    halves, half = tracing.item(node)
    if half is not None:
        if halves.target != "chunk" or (*halves.args[1:], *halves.kwargs.values()) != (2, -1):
            return None, None
        node = halves.args[0]
    layer, argument = tracing.call(node)
    return (layer, half) if tracing.is_input(argument, x) else (None, None)


def _bert(module: nn.Module, names: MLP) -> MLP | None:
    def read(result: Any) -> MLP | None:
        found = _read(module, names, branch_end("output.", "attention_output", result), "attention_output")
        return BertMLP(found.first, found.activation, found.out) if found and not found.dropout else None

    opened = ("intermediate", "output")
    return tracing.shape_of(module, ["attention_output"], read, method="feed_forward_chunk", opened=opened)


def activation_in(module: nn.Module, style: MLP) -> str | None:
    """Our name for that MLP's activation. None if the GEMM's epilogue lacks it."""
    held = part_of(module, style.activation)
    return style.activation if held is None else hints.activation_of(held)


def is_elementwise(function: Any) -> bool:
    """Whether an activation treats each feature by itself. It may have parameters that are single numbers."""
    tensors = dict((*function.named_parameters(), *function.named_buffers())) if isinstance(function, nn.Module) else {}
    if any(tensor.numel() != 1 or "." in name for name, tensor in tensors.items()):
        return False
    halves = {name: torch.full(tensor.shape, 0.5, device="cpu") for name, tensor in tensors.items()}
    x = numbers(2, 3, 8)
    pieces = [probe(function, piece.clone(), **halves) for piece in x.split([2, 6], -1)]
    if not all(isinstance(piece, Tensor) for piece in pieces):
        return False
    whole = probe(function, x.clone(), **halves)
    return isinstance(whole, Tensor) and whole.shape == x.shape and is_close(torch.cat(pieces, -1), whole)


def _probed(module: nn.Module, style: MLP, activation: str, features: slice) -> tuple[Any, list[Tensor], Tensor]:
    """The module's forward, on small layers of ours that have only those inner features.

    Returns its result, what it gave its row layer, and the result that the style describes. The rows of the input range
    from small to large, so that a clamp shows.
    """
    x = numbers(2, 3, _HIDDEN) * torch.tensor([[0.1], [1.0], [30.0]], device="cpu")
    first, up, out = numbers(3, _INNER, _HIDDEN)[:, features]
    given: list[Tensor] = []

    def row(hidden: Tensor) -> Tensor:
        given.append(hidden)
        return hidden @ out

    stand_ins: dict[Any, Any] = {"training": False, style.out: row}
    stand_ins[style.first] = partial(F.linear, weight=torch.cat([first, up]) if style.packed else first)
    if style.up:
        stand_ins[style.up] = partial(F.linear, weight=up)
    if part_of(module, style.activation) is not None:
        stand_ins[style.activation] = partial(activate, activation=activation)
    later = [name for name in style.then if isinstance(part_of(module, name), nn.Module)]
    stand_ins |= {name: torch.clone for name in style.dropout if isinstance(part_of(module, name), nn.Module)}
    stand_ins |= dict.fromkeys(later, torch.neg)
    hidden = activate(x @ first.T, activation) * (x @ up.T if style.up or style.packed else 1)
    return probe(module, x, **stand_ins), given, hidden @ out * (-1) ** len(later)


def _require_as_planned(name: str, module: nn.Module, style: MLP, activation: str) -> None:
    """The op is to replace the forward. One that does not run on other sizes than its own is left to `verify`."""
    with torch.autocast("cpu", enabled=False):
        found, _, expected = _probed(module, style, activation, slice(None))
    if isinstance(found, Tensor) and not (
        found.shape == expected.shape and torch.allclose(found, expected, 1e-4, 1e-3)
    ):
        raise ValueError(
            f"the forward of {name or 'the model'} is not out(activation(first(x)) * up(x)) as the plan has it. "
            "Check the activation and which layer it applies to, or say inline=True to keep the module's own forward."
        )


def _require_features_apart(module: nn.Module, style: MLP, activation: str) -> None:
    """For a forward that was patched after sharding, and that now runs on this rank's features."""
    with torch.autocast("cpu", enabled=False):
        whole, half = (_probed(module, style, activation, part)[1] for part in (slice(None), slice(_INNER // 2)))
    if whole and half and not is_close(half[0], whole[0][..., : _INNER // 2]):
        raise ValueError(
            f"the patched forward of {type(module).__name__} mixes the features between its layers, and a rank has "
            "only its own: patch it before parallelize"
        )


# Sharding it


class PackedColumn(ColumnWithAxes):
    """A gated MLP's two projections as one layer. Each half is split alike, as `[2, width, in_features]`."""

    packed = True

    def _splits(self) -> dict[str, Split]:
        halves = (2, self.out_features // 2)
        return {
            "weight": Split((*halves, self.in_features), 1, (self.out_features, self.in_features)),
            "bias": Split(halves, 1, (self.out_features,)),
        }

    def _width(self) -> int:
        return 2 * cdiv(self.out_features // 2, self.ranks)


def shard_stock(surgery: Surgery, name: str) -> None:
    """A module of PyTorch's, whose parts need no naming."""
    module = surgery.get(name)
    if type(module) in _STOCK:
        shard(surgery, name, MLP("linear1", "activation", "linear2"))
        return
    keys = matches(module, "*")  # `named_children` would leave out a module's second use
    if not isinstance(module, nn.Sequential) or type(module).forward is not nn.Sequential.forward or len(keys) < 3:
        raise ValueError(
            f"{name or 'the model'} is a {type(module).__name__}, not an nn.Sequential of a linear layer, an "
            "activation and another: name its parts, as {'style': 'mlp', 'first': ..., 'activation': ..., 'out': ...}"
        )
    if type(module[2]) is nn.Dropout and len(keys) > 3:
        shard(surgery, name, MLP(keys[0], keys[1], keys[3], dropout=(keys[2],), inline=True))
    else:
        shard(surgery, name, MLP(keys[0], keys[1], keys[2]))


def shard(surgery: Surgery, name: str, style: MLP) -> None:
    module = surgery.get(name)
    role: type[FusedMLP] = FusedBertLayer if isinstance(style, BertMLP) else FusedModule
    if last := _STOCK.get(type(module)):
        style = MLP(style.first, style.activation, style.out, then=(last,), dropout=("dropout",))
        role = FusedStockLayer
    function, activation = _activation(surgery, name, style)
    columns, out = [join(name, key) for key in (style.first, style.up) if key], join(name, style.out)
    shapes = {path: linear.features(surgery, path) for path in (*columns, out)}
    inner, outer = shapes[out]
    if {shapes[path] for path in columns} != {(shapes[columns[0]][0], inner * (1 + style.packed))} or (
        style.packed and style.up
    ):
        is_double = shapes[columns[0]][1] == 2 * inner
        hint = ". If the first computes gate and up together, say packed=True" if is_double else ""
        raise ValueError(f"layers with the inputs and outputs {shapes} do not make an MLP{hint}")
    for key in (*style.then, *style.dropout):
        surgery.get(join(name, key))
    if role is FusedModule and not style.inline and not isinstance(module, nn.Sequential):
        _require_nothing_skipped(name, module, style)
        if activation and surgery.checks_plan and not surgery.is_proved(name):
            _require_as_planned(name, module, style, activation)

    firsts = [linear.column(surgery, path, PackedColumn if style.packed else ColumnParallelLinear) for path in columns]
    row = linear.row(surgery, out)
    for key in style.dropout:
        if isinstance(surgery.get(join(name, key)), nn.Module):
            linear.shard_dropout(surgery, join(name, key))
    rates = tuple(key for key in style.dropout if isinstance(surgery.get(join(name, key)), int | float))
    if rates and surgery.group:  # `F.dropout` between the layers needs a mask of its own for each rank's features
        randomness.own_seed(surgery, firsts, [row], randomness.OwnDraws(module, surgery.layers[row], rates))
    if activation and not style.inline and shapes[columns[0]][0] == outer:  # as the fused op needs
        surgery.add(name, role(style, surgery.group, activation, function, Decision(role.method)))
        surgery.fused.add(name)


def _activation(surgery: Surgery, name: str, style: MLP) -> tuple[object, str | None]:
    """The module or function, if the plan names an attribute, and our name for it, if the epilogue has it."""
    if style.activation is None:
        return None, None
    if style.activation in ACTIVATIONS and not hasattr(surgery.get(name), style.activation):
        return None, style.activation
    function = surgery.get(path := join(name, style.activation))
    if (ours := hints.activation_of(function)) is None:
        if not is_elementwise(function):
            raise ValueError(f"{path} is a {type(function).__name__}, which does not treat each feature by itself")
        if isinstance(function, nn.Module):
            replicated.sum_gradients(surgery, path)
    return function, ours


def _require_nothing_skipped(name: str, module: nn.Module, style: MLP) -> None:
    parts = {style.first, style.up, style.activation, style.out, *style.then, *style.dropout}
    for key, part in (*module.named_children(), *module.named_parameters(recurse=False)):
        if key not in parts and type(part) is not nn.Identity:
            raise ValueError(
                f"the plan does not say what the MLP does with {join(name, key)}: it would be skipped. List it in "
                "'dropout' or 'then', or say inline=True to keep the module's own forward."
            )


# Running it


@dataclass(eq=False)
class FusedMLP(Role):
    """Runs the module's MLP as one op. If a part has been hooked, wrapped, patched or replaced, its own code runs."""

    method: ClassVar[str] = "forward"  # that the op stands for
    around: ClassVar[tuple[str, ...]] = ()  # modules around the layers, which the op stands for too

    style: MLP
    group: str
    activation: str  # our name for it
    function: Any  # the module or function, if the style names an attribute
    decision: Decision
    kinds: dict[str, type] = field(default_factory=dict)  # of its linear layers, as `parallelize` left them

    def finish(self, module: nn.Module) -> None:
        names = filter(None, (self.style.first, self.style.up, self.style.out))
        self.kinds = {name: type(compat.core_of(find(module, name))) for name in names}

    def has_activation(self, module: nn.Module) -> bool:
        """Whether that is still the one which the epilogue computes."""
        return self.function is None or part_of(module, self.style.activation) is self.function

    def layers(self, module: nn.Module) -> list[Any]:
        """Its linear layers, or none if they cannot be one op now."""
        layers, reason = self.decision.about(module, self._decide)
        if reason is None and not self.has_activation(module):
            reason = f"{self.style.activation} has been replaced"
        for name in self.style.dropout:
            if reason is None and randomness.drops(module, name):
                reason = f"{name} is on"
        if reason is None and layers[0].weight.dtype != layers[-1].weight.dtype:
            reason = f"{self.style.first} and {self.style.out} differ in dtype"
        return layers if fuses_unless("mlp", reason, module, self.group) else []

    def _decide(self, module: nn.Module) -> tuple[list[Any], str | None]:
        style, layers = self.style, [find(module, name) for name in self.kinds]
        if patch := patch_of(module, self.method):
            if self.group and self.method == "forward" and not torch.compiler.is_compiling():
                _require_features_apart(module, style, self.activation)
            return layers, patch
        for name, layer in zip(self.kinds, layers):
            if not isinstance(layer, nn.Linear):
                return (
                    layers,
                    f"{name} has been replaced or wrapped by a {type(layer).__module__}.{type(layer).__name__}",
                )
        parts = [Part(name, layer, (kind,)) for (name, kind), layer in zip(self.kinds.items(), layers)]
        others = [*self.around, *style.dropout, *([style.activation] if self.function and style.activation else [])]
        return layers, obstacle([*parts, *[Part(name, find(module, name)) for name in others]], layers[-1])

    def own_term(self, layers: list[Any], x: Tensor) -> Tensor:
        """This rank's term of the sum. So is the gradient that it gives `x`."""
        weights, settings = arguments.for_mlp(layers, arguments.tensors_of(layers), self.activation)
        return mlp.mlp(x, weights, mlp.Settings(Parallel("", 1, settings.parallel.widths), self.activation))


class FusedModule(FusedMLP):
    @overrides("forward")
    def forward(self, module: nn.Module, dense: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        layers = self.layers(module) if len(args) == 1 and not kwargs else []
        if not layers:
            return dense(*args, **kwargs)
        y = fused_mlp(args[0], layers, self.activation)
        rest = list(module)[3:] if isinstance(module, nn.Sequential) else [find(module, key) for key in self.style.then]
        for step in rest:
            y = F.dropout(y, step, module.training) if isinstance(step, int | float) else step(y)
        return y


class FusedBertLayer(FusedMLP):
    method, around = "feed_forward_chunk", ("intermediate", "output")

    @overrides("feed_forward_chunk")
    def feed_forward(self, module: Any, dense: Callable[[Tensor], Tensor], /, attention_output: Tensor) -> Tensor:
        if not (layers := self.layers(module)):
            return dense(attention_output)
        y = module.output.dropout(fused_mlp(attention_output, layers, self.activation))
        return add_and_normalise(module.output.LayerNorm, attention_output, y)


class FusedStockLayer(FusedMLP):
    """On PyTorch's own `TransformerEncoderLayer` or `TransformerDecoderLayer`."""

    method = "_ff_block"

    @overrides("_ff_block")
    def feed_forward(self, module: nn.Module, dense: Callable[[Tensor], Tensor], /, x: Tensor) -> Tensor:
        if not (layers := self.layers(module)):
            return dense(x)
        return find(module, self.style.then[0])(fused_mlp(x, layers, self.activation))
