"""The styles of an MLP."""

from torch import nn

from tp_triton.kernels.activation import ACTIVATIONS
from tp_triton.models.families import activation_of
from tp_triton.models.plan import MLP, BertMLP, join, matches
from tp_triton.models.probes import is_elementwise
from tp_triton.models.runtime import seeds
from tp_triton.models.runtime.layers import PackedColumn
from tp_triton.models.runtime.mlp import FusedBertLayer, FusedModule, FusedStockLayer
from tp_triton.models.styles import linear
from tp_triton.models.surgery import Surgery
from tp_triton.nn.linear import ColumnParallelLinear

_STOCK = {nn.TransformerEncoderLayer: "dropout2", nn.TransformerDecoderLayer: "dropout3"}  # with what follows the MLP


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
    module, mixin = surgery.get(name), FusedBertLayer if isinstance(style, BertMLP) else FusedModule
    if last := _STOCK.get(type(module)):
        style = MLP(style.first, style.activation, style.out, then=(last,), dropout=("dropout",))
        mixin = FusedStockLayer  # type: ignore[assignment]
    function, activation = _activation(surgery, name, style)
    columns, out = [join(name, key) for key in (style.first, style.up) if key], join(name, style.out)
    shapes = {path: linear.features(surgery, path) for path in (*columns, out)}
    inner, outer = shapes[out]
    if {shapes[path] for path in columns} != {(shapes[columns[0]][0], inner * (1 + style.packed))} or (
        style.packed and style.up
    ):
        hint = ". If the first computes gate and up together, say packed=True" * (shapes[columns[0]][1] == 2 * inner)
        raise ValueError(f"layers with the inputs and outputs {shapes} do not make an MLP{hint}")
    for key in (*style.then, *style.dropout):
        surgery.get(join(name, key))
    if mixin is FusedModule and not style.inline and not isinstance(module, nn.Sequential):
        _require_nothing_skipped(name, module, style)

    firsts = [linear.column(surgery, path, PackedColumn if style.packed else ColumnParallelLinear) for path in columns]
    row = linear.row(surgery, out)
    for key in style.dropout:
        if isinstance(surgery.get(join(name, key)), nn.Module):
            linear.shard_dropout(surgery, join(name, key))
    if any(isinstance(rate := surgery.get(join(name, key)), int | float) and rate for key in style.dropout):
        _own_seed(surgery, firsts, row)
    if activation and not style.inline and shapes[columns[0]][0] == outer:  # as the fused op needs
        surgery.mix_in(name, mixin, tp_mlp=style, tp_activation=(function, activation))
        surgery.fused.add(name)


def _activation(surgery: Surgery, name: str, style: MLP) -> tuple[object, str | None]:
    """The module or function, if the plan names an attribute, and our name for it, if the epilogue has it."""
    if style.activation is None:
        return None, None
    if style.activation in ACTIVATIONS and not hasattr(surgery.get(name), style.activation):
        return None, style.activation
    function = surgery.get(path := join(name, style.activation))
    if (ours := activation_of(function)) is None:
        if not is_elementwise(function):
            raise ValueError(f"{path} is a {type(function).__name__}, which does not treat each feature by itself")
        surgery.summed.add(path)
    return function, ours


def _require_nothing_skipped(name: str, module: nn.Module, style: MLP) -> None:
    parts = {style.first, style.up, style.activation, style.out, *style.then, *style.dropout}
    for key, part in (*module.named_children(), *module.named_parameters(recurse=False)):
        if key not in parts and type(part) is not nn.Identity:
            raise ValueError(
                f"the plan does not say what the MLP does with {join(name, key)}: it would be skipped. List it in "
                "'dropout' or 'then', or say inline=True to keep the module's own forward."
            )


def _own_seed(surgery: Surgery, columns: list[str], row: str) -> None:
    """`F.dropout` between the layers needs a mask of its own for each rank's features."""
    if surgery.group:
        begin, end = seeds.uncompiled(seeds.begin_own), seeds.uncompiled(seeds.end_own)
        surgery.mix_in(columns[0], seeds.BeginsOwnSeed, tp_row=[surgery.layers[row]], tp_begin=begin)
        surgery.mix_in(row, seeds.EndsOwnSeed, tp_end=end)
